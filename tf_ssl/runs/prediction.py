"""Applies finished runs to new images."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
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
from tf_ssl.runs.log import report_skipped

_CHUNK = 1024  # bounds the memory for probabilities when there are many classes


class Predictions(NamedTuple):
    data: sources.Decoded  # with one split, labelled by the runs' class names
    classes: np.ndarray
    probabilities: np.ndarray  # of those classes
    trained_on: np.ndarray  # whether any of the runs saw the image in training


def predict(runs: Sequence[FinishedRun], source: Source, ten_crop: bool) -> Predictions:
    """Classifies the one split of `source`, decoded as each run's own images were."""
    names, scratch = runs[0].config["class_names"], Path(tempfile.gettempdir())
    sides = {run.config["decoded_side"] for run in runs}
    decoded = {side: sources.decode(source, side, scratch, names) for side in sides}
    members = [
        (_logits(run, ten_crop), decoded[run.config["decoded_side"]].only_split) for run in runs
    ]
    data = decoded[min(sides)]
    report_skipped(data.skipped)

    classes, probabilities = [], []
    for start in tqdm(
        range(0, len(members[0][1]), _CHUNK), "Predicting", leave=False, disable=None
    ):
        logits = [frozen(images[start : start + _CHUNK]) for frozen, images in members]
        probabilities_bn = voting.ensemble(logits).numpy()
        classes.append(probabilities_bn.argmax(axis=1))
        probabilities.append(probabilities_bn.max(axis=1))
    seen = [
        np.isin(images.digests, np.load(run.path / "trained_on.npy"))
        for run, (_, images) in zip(runs, members, strict=True)
    ]
    return Predictions(
        data, np.concatenate(classes), np.concatenate(probabilities), np.any(seen, axis=0)
    )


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
