"""Sources that are no folder: scikit-learn's digits, and TensorFlow Datasets."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tf_ssl.data.listing import Item, Source, Split
from tf_ssl.errors import UsageError

DIGITS = "sklearn:digits"
TFDS_PREFIX = "tfds:"


def open_digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    items = [Item(f"{DIGITS}/{i}", pixels[i], str(label)) for i, label in enumerate(digits.target)]
    note = (
        "Using the handwritten digits that ship in scikit-learn. Pass --data for your own images."
    )
    return Source(DIGITS, {"train": Split(len(items), lambda: items, lambda: items)}, [note])


def open_tfds(name: str) -> Source:
    """Opens `tfds:NAME`, downloading it if it is not in `TFDS_DATA_DIR` yet."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import downloader

    downloader.MAX_RETRIES = 3  # its ten take over three minutes to find that there is no network

    try:
        builder = tfds.builder(name.removeprefix(TFDS_PREFIX))
        features = dict(builder.info.features.items())
        if not isinstance(features.get("image"), tfds.features.Image):
            raise UsageError(f"{name} has no feature named 'image'. Choose an image data set.")
        builder.download_and_prepare()
    except UsageError:
        raise
    except tfds.core.registered.DatasetNotFoundError as error:
        raise UsageError(
            f"TensorFlow Datasets has no {name}. Check the name against its catalog."
        ) from error
    except Exception as error:  # each builder fails in its own way
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise UsageError(
            f"Could not download and prepare {name} ({cause}). Check the network, set "
            "TFDS_DATA_DIR to a prepared copy, or give a folder of images."
        ) from error

    if "train" not in builder.info.splits:
        raise UsageError(f"{name} has no 'train' split. Choose a data set that has one.")
    label = features.get("label")
    names = label.names if isinstance(label, tfds.features.ClassLabel) else []
    splits = {
        ours: _tfds_split(name, builder, theirs, names)
        for ours, theirs in (("train", "train"), ("val", "validation"), ("test", "test"))
        if theirs in builder.info.splits
    }
    return Source(name, splits)


def _tfds_split(name: str, builder: Any, split: str, class_names: list[str]) -> Split:
    def items() -> Iterator[Item]:
        for i, example in enumerate(builder.as_dataset(split=split)):
            label = int(example["label"]) if class_names else -1  # hidden test labels are -1 too
            class_name = class_names[label] if label >= 0 else None
            yield Item(f"{name}/{split}/{i}", example["image"].numpy(), class_name)

    return Split(builder.info.splits[split].num_examples, items, items)  # TFDS stores it shuffled
