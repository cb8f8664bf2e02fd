"""Applies finished runs to new images."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from tqdm import tqdm

import tf_ssl.augment.supervised
import tf_ssl.methods.baselines
import tf_ssl.methods.sla  # noqa: F401  (importing registers the classes that model.keras names)
from tf_ssl.data import sources
from tf_ssl.data.listing import Source
from tf_ssl.errors import UsageError
from tf_ssl.evaluation import voting
from tf_ssl.evaluation.features import Frozen
from tf_ssl.runs.finished import FinishedRun
from tf_ssl.runs.messages import report_skipped

_CHUNK = 1024  # bounds the memory for probabilities when there are many classes


class Predictions(NamedTuple):
    data: sources.Decoded  # labelled by the runs' class names; the rest follows its splits in turn
    classes: np.ndarray
    probabilities: np.ndarray  # of those classes
    trained_on: np.ndarray  # whether any of the runs saw the image in training


def predict(
    runs: Sequence[FinishedRun], source: Source, ten_crop: bool, cache: Mapping[str, Any]
) -> Predictions:
    """Classifies all of `source`, decoded as each run's own images were."""
    decoded = [
        sources.decode(
            source, run.config["decoded_side"], run.ranges | dict(cache), run.config["class_names"]
        )
        for run in runs
    ]
    if any(each.skipped != decoded[0].skipped for each in decoded):
        raise UsageError("The runs take images on different scales, so they are no ensemble.")
    report_skipped(decoded[0].skipped)
    models = [_logits(run, ten_crop) for run in runs]
    trained_on = [np.load(run.path / "trained_on.npy") for run in runs]

    chunks = [
        [each.splits[name][start : start + _CHUNK] for each in decoded]
        for name, images in decoded[0].splits.items()
        for start in range(0, len(images), _CHUNK)
    ]
    results = []
    for per_run in tqdm(chunks, "Predicting", leave=False, disable=None):
        logits = [model(images) for model, images in zip(models, per_run, strict=True)]
        probabilities_bn = voting.ensemble(logits).numpy()
        seen = [np.isin(i.digests, known) for i, known in zip(per_run, trained_on, strict=True)]
        results.append((probabilities_bn.argmax(1), probabilities_bn.max(1), np.any(seen, axis=0)))
    return Predictions(decoded[0], *map(np.concatenate, zip(*results, strict=True)))


def _logits(run: FinishedRun, ten_crop: bool) -> Frozen:
    path, side, padding = run.path / "model.keras", run.config["image_size"], run.config["padding"]
    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # a damaged archive can fail anywhere in Keras
        raise UsageError(f"Cannot load {path}: {str(error)[:200]}") from error

    def logits(pixels: Any, training: bool = False) -> Any:
        return model.infer(pixels, run.head)[1]

    def of_ten_crops(pixels: Any, training: bool) -> Any:
        padded = ops.pad(pixels, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
        return voting.ten_crop(logits, padded, side)

    if not ten_crop:
        return Frozen(logits, side, run.config["centre_crop"])
    # The crops come from a padded image if training's did, and otherwise from a larger one.
    return Frozen(of_ten_crops, side if padding else round(side * 256 / 224))
