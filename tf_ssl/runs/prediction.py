"""Applies finished runs to new images."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from tqdm import tqdm

import tf_ssl.augment.supervised
import tf_ssl.methods.baselines
import tf_ssl.methods.sla  # noqa: F401  (importing registers the classes that model.keras names)
from tf_ssl import storage
from tf_ssl.data import sources
from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.listing import Source
from tf_ssl.data.settings import PixelRule
from tf_ssl.errors import UsageError
from tf_ssl.evaluation import calibration, voting
from tf_ssl.evaluation.features import Frozen
from tf_ssl.runs.finished import Kept, Run
from tf_ssl.runs.messages import report_skipped, say

_CHUNK = 1024  # bounds the memory for probabilities when there are many classes


class Chunk(NamedTuple):
    images: ImageSet
    probabilities: np.ndarray  # [B, N], calibrated


class Embedded(NamedTuple):
    data: sources.Decoded
    paths: list[str]
    features: np.ndarray


def decode(
    source: Source,
    values: Mapping[str, Any],
    given: Mapping[str, Any],
    class_names: list[str] | None = None,
    is_quiet: bool = False,
) -> sources.Decoded:
    """Reads `source` as the images of a run or a classifier with these `values` were read.

    `given` may hold the settings of the cache, and ranges that go before the model's.
    """
    settings = {**vars(PixelRule.pick(values)), **given}
    data = sources.decode(source, values["decoded_side"], settings, class_names)
    if not is_quiet:
        for note in data.notes:
            say(note)
        report_skipped(data.skipped)
    return data


def embedder(run: Run) -> Callable[[Source, Mapping[str, Any]], Embedded]:
    """Returns a function of a source and the cache's settings."""
    encoder = load_model(run.path / "encoder.keras")
    frozen = Frozen(encoder, run.config["image_size"], run.config["centre_crop"])

    def embed(source: Source, cache: Mapping[str, Any]) -> Embedded:
        data = decode(source, run.config, cache)
        features = [frozen(images) for (images,) in _chunks([data], "Embedding")]
        paths = [path for images in data.splits.values() for path in images.paths]
        return Embedded(data, paths, np.concatenate(features))

    return embed


def read_for(
    members: Sequence[Kept], source: Source, given: Mapping[str, Any]
) -> list[sources.Decoded]:
    """Returns `source` as each classifier of an ensemble reads it."""
    decoded = [
        decode(source, each.card.input, given, is_quiet=each is not members[0]) for each in members
    ]
    if any(each.skipped != decoded[0].skipped for each in decoded):
        raise UsageError("The runs take images on different scales, so they are no ensemble.")
    return decoded


def predict(
    members: Sequence[Kept], decoded: Sequence[sources.Decoded], ten_crop: bool
) -> Iterator[Chunk]:
    """Classifies all images, split by split. An ensemble averages calibrated logits."""
    for folder, card in members:
        is_passing = folder.name.startswith("support-")
        say(f"Using {card.description}, from {card.data if is_passing else folder}")
    models = [_logits(member, ten_crop) for member in members]

    def chunk(views: list[ImageSet]) -> Chunk:
        logits = np.mean([model(images) for model, images in zip(models, views, strict=True)], 0)
        return Chunk(views[0], calibration.probabilities(logits, members[0].card.is_multi_label))

    return map(chunk, _chunks(decoded, "Predicting"))


def load_model(path: Path) -> Any:
    with storage.reading(path):
        zipfile.ZipFile(path).close()  # Keras calls a truncated archive a missing file
        return keras.saving.load_model(path, compile=False, safe_mode=True)


def _chunks(decoded: Sequence[sources.Decoded], activity: str) -> Iterator[list[ImageSet]]:
    chunks = [
        [each.splits[name][start : start + _CHUNK] for each in decoded]
        for name, images in decoded[0].splits.items()
        for start in range(0, len(images), _CHUNK)
    ]
    yield from tqdm(chunks, activity, leave=False, disable=None)


def _logits(member: Kept, ten_crop: bool) -> Frozen:
    model, card = load_model(member.folder / "model.keras"), member.card
    side, padding = card.input["image_size"], card.input["padding"]
    if ten_crop and card.is_multi_label:
        raise UsageError("--ten_crop needs a classifier with one label an image. Leave it out.")

    def logits(pixels: Any, training: bool = False) -> Any:
        return model.infer(pixels, card.head)[1] / card.temperature

    def of_ten_crops(pixels: Any, training: bool) -> Any:
        padded = ops.pad(pixels, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
        return voting.ten_crop(logits, padded, side)

    if not ten_crop:
        return Frozen(logits, side, card.input["centre_crop"])
    # The crops come from a padded image if training's did, and otherwise from a larger one.
    return Frozen(of_ten_crops, side if padding else round(side * 256 / 224))
