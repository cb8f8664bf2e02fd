"""Writes the files that users ship.

SavedModels are made from reloaded copies, which leaves the training devices out of them.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from tf_ssl import storage
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.data.settings import PixelRule
from tf_ssl.methods import serving
from tf_ssl.methods.classifier import Classifier
from tf_ssl.methods.dense import serving as dense_serving
from tf_ssl.methods.dense.task import Task
from tf_ssl.runs import directory, finished, taught
from tf_ssl.runs.finished import Card


def save_encoder(encoder: keras.Model, values: Mapping[str, Any], run_dir: Path) -> None:
    """Writes `encoder.keras`, fixed to the size that it was scored at, and `saved_model/`."""
    saved = _saved(at_size(encoder, values["image_size"]), run_dir / "encoder.keras")
    write_saved_model(saved, values, None, run_dir / "saved_model")


def save_own_classifier(model: Classifier, card: Card, run_dir: Path) -> None:
    """Writes the encoder, the whole model, and a head as `classifier.keras` and `saved_model/`."""
    saved = _save_classifier(model, card, run_dir)
    save_whole(at_size(saved.encoder, saved.image_shape[0]), run_dir / "encoder.keras")
    write_saved_model(predictor(saved, card), card.input, card.class_names, run_dir / "saved_model")


def save_dense(model: Task, values: Mapping[str, Any], run_dir: Path) -> None:
    saved = _saved(model, run_dir / "model.keras")
    dense_serving.export(saved, run_dir / "saved_model", PixelRule.pick(values))


def add_classifier(
    model: Classifier, card: Card, trained_on: TrainedOn, run_dir: Path, protocol: str
) -> Path | None:
    """Keeps a fitted classifier under `classifiers/`, unless the run is read-only."""
    if not os.access(run_dir, os.W_OK):
        return None
    folder = run_dir / "classifiers"
    folder.mkdir(exist_ok=True)
    for number in directory.numbers_after(folder):
        with contextlib.suppress(FileExistsError):
            (folder := run_dir / "classifiers" / f"{protocol}-{number}").mkdir()
            break
    taught.write(trained_on, folder / directory.TRAINED_ON)
    _save_classifier(model, card, folder)
    return folder


def predictor(model: Classifier, card: Card) -> keras.Model:
    """Returns a stock model from pixels to features and calibrated probabilities."""
    activation = "sigmoid" if card.is_multi_label else "softmax"
    return model.predictor(card.head, card.temperature, activation)


def write_saved_model(
    model: keras.Model, values: Mapping[str, Any], class_names: list[str] | None, path: Path
) -> None:
    """`model` is an encoder, or with `class_names` a `predictor`."""
    rule = serving.InputRule(values["centre_crop"], PixelRule.pick(values), values["decoded_side"])
    if class_names:
        serving.export_classifier(model, class_names, path, rule)
    else:
        serving.export_encoder(model, path, rule)


def _save_classifier(model: Classifier, card: Card, folder: Path) -> Any:
    """Returns the model as loaded again. The card comes last, and marks the folder as whole."""
    saved = _saved(model, folder / "model.keras")
    inner = predictor(saved, card)
    save_whole(
        keras.Model(inner.input, inner.outputs[1], name=inner.name), folder / "classifier.keras"
    )
    directory.write_json(folder / finished.CARD, card._asdict())
    return saved


def save_whole(model: keras.Model, path: Path) -> None:
    """Saves `model` so that `path` never holds a part of it."""
    with storage.drafting(path) as draft:
        model.save(draft)


def _saved(model: keras.Model, path: Path) -> keras.Model:
    save_whole(model, path)
    return keras.saving.load_model(path, compile=False)


def at_size(encoder: keras.Model, image_size: int) -> keras.Model:
    shape = (image_size, image_size, 3)
    if encoder.input_shape[1:] == shape:
        return encoder
    pixels = keras.Input(shape, name="pixels")
    return keras.Model(pixels, encoder(pixels), name=f"{encoder.name}_at_{image_size}")
