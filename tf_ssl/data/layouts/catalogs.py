"""Sources that are no folder: scikit-learn's digits, and TensorFlow Datasets."""

import array
import struct
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tf_ssl.core.errors import UsageError, first_line
from tf_ssl.data.layouts import files
from tf_ssl.data.listing import Annotation, Source, Split, label_set
from tf_ssl.data.spec import DIGITS, TFDS_PREFIX


def open_digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    split = Split(
        f"{DIGITS}/",
        DIGITS,
        names=[str(i) for i in range(len(pixels))],
        class_names=[str(label) for label in digits.target],
        fetch=pixels.__getitem__,
        stamp=lambda i: pixels[i].tobytes(),
    )
    note = (
        "Using the handwritten digits that ship in scikit-learn. Give `data` for your own images."
    )
    return Source(DIGITS, {"train": split}, [note])


def open_tfds(name: str) -> Source:
    """Opens `tfds:NAME`, downloading it if it is not in `TFDS_DATA_DIR` yet."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import downloader

    try:
        builder = tfds.builder(name.removeprefix(TFDS_PREFIX))
        features = dict(builder.info.features.items())
        image = features.get("image")
        if not isinstance(image, tfds.features.Image) or np.dtype(image.np_dtype).kind != "u":
            raise UsageError(
                f"{name} has no 'image' feature of 8 or 16 bits. Choose an image data set."
            )
        if builder.name == "sun397" and not (builder.is_prepared() or find_spec("cv2")):
            raise UsageError(  # TFDS would find that out after downloading 39 GB
                f"{name} needs OpenCV to be prepared: pip install opencv-python-headless"
            )
        # Its own ten tries take over three minutes to find that there is no network.
        with mock.patch.object(downloader, "MAX_RETRIES", 3):
            builder.download_and_prepare()
    except UsageError:
        raise
    except tfds.core.registered.DatasetNotFoundError as error:
        raise UsageError(
            f"TensorFlow Datasets has no {name}. Check the name against its catalog."
        ) from error
    except Exception as error:  # each builder fails in its own way
        cause = first_line(error)
        raise UsageError(
            f"Could not download and prepare {name} ({cause}). Check the network, set "
            "TFDS_DATA_DIR to a prepared copy, or give a folder of images."
        ) from error

    if "train" not in builder.info.splits:
        raise UsageError(f"{name} has no 'train' split. Choose a data set that has one.")
    if builder.info.file_format != tfds.core.FileFormat.TFRECORD:
        raise UsageError(
            f"{builder.data_dir} is not in TFRecord format. Point TFDS_DATA_DIR to another folder."
        )
    key = "label" if "label" in features else "labels"  # several an image, as in Pascal VOC
    label = getattr(features.get(key), "feature", features.get(key))
    names = label.names if isinstance(label, tfds.features.ClassLabel) else []
    depth = getattr(features.get("depth"), "shape", None)
    splits = {
        ours: _tfds_split(f"{name}/{theirs}/", builder.info.splits[theirs], key, names, depth)
        for ours, theirs in (("train", "train"), ("val", "validation"), ("test", "test"))
        if theirs in builder.info.splits
    }
    return Source(name, splits)


def _tfds_split(
    root: str, info: Any, key: str, class_names: list[str], depth_shape: tuple[int, ...] | None
) -> Split:
    """Reads the shards directly, because TFDS cannot fetch one TFRecord example by its number."""
    import tensorflow as tf

    def features(record: bytes) -> Any:
        return tf.train.Example.FromString(record).features.feature

    shards = [Path(path) for path in info.filepaths]
    stamps = [files.stamp(shard) for shard in shards]
    shard_of, starts = array.array("q"), array.array("q")
    classes: list[str | None] = []
    for number, shard in enumerate(shards):
        try:
            for start, record in _records(shard):
                labels = features(record)[key].int64_list.value if class_names else ()
                classes.append(label_set(class_names[i] for i in labels if i >= 0))  # -1 is hidden
                shard_of.append(number)
                starts.append(start)
        except Exception as error:  # a damaged record can fail in many ways
            raise UsageError(
                f"Cannot read {shard} ({error}). Delete its folder, so that it is prepared again."
            ) from error

    def feature(i: int, name: str) -> Any:
        _, record = next(_records(shards[shard_of[i]], starts[i]))
        return features(record)[name]

    def depth(i: int) -> Annotation:
        metres = np.array(feature(i, "depth").float_list.value, np.float32)
        if not metres.size:
            return Annotation(f"{root}{i}", None, "its depth is not stored as plain numbers")
        return Annotation(f"{root}{i}", lambda _: metres.reshape((depth_shape or ())[:2]))

    return Split(
        root,
        origin=str(shards[0].resolve()) if shards else root,
        names=[str(i) for i in range(len(starts))],
        class_names=classes,
        fetch=lambda i: feature(i, "image").bytes_list.value[0],
        stamp=lambda i: stamps[shard_of[i]],
        annotation=depth if depth_shape and all(depth_shape) else None,
    )


def _records(shard: Path, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yields each record's place and content. It lies between its length and two checksums."""
    with shard.open("rb") as file:
        file.seek(start)
        while header := file.read(12):
            (length,) = struct.unpack("<Q4x", header)
            yield start, file.read(length + 4)[:-4]
            start += length + 16
