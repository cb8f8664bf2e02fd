"""Writes the files that users ship.

SavedModels are made from reloaded copies, which leaves the training devices out of them.
"""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from tf_ssl import storage
from tf_ssl.methods import serving
from tf_ssl.methods.classifier import Classifier


def save_encoder(encoder: keras.Model, values: Mapping[str, Any], run_dir: Path) -> None:
    """Writes `encoder.keras`, fixed to the size that it was scored at, and `saved_model/`."""
    saved = _saved(at_size(encoder, values["image_size"]), run_dir / "encoder.keras")
    serving.export_encoder(saved, run_dir / "saved_model", _input_rule(values))


def save_classifier(model: Classifier, head: str, values: Mapping[str, Any], run_dir: Path) -> None:
    """Writes the encoder, the whole model, and `head` as `classifier.keras` and `saved_model/`."""
    saved = _saved(model, run_dir / "model.keras")
    save_whole(at_size(saved.encoder, saved.image_shape[0]), run_dir / "encoder.keras")
    save_whole(saved.classifier(head), run_dir / "classifier.keras")
    serving.export_classifier(
        saved.features_and_logits(head),
        saved.class_names,
        run_dir / "saved_model",
        _input_rule(values),
    )


def save_whole(model: keras.Model, path: Path) -> None:
    """Saves `model` so that `path` never holds a part of it."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(draft := Path(folder, path.name))
        with draft.open("rb") as source, storage.replacing(path) as file:
            shutil.copyfileobj(source, file)


def _input_rule(values: Mapping[str, Any]) -> serving.InputRule:
    return serving.InputRule(values["centre_crop"], values["integer_range"])


def _saved(model: keras.Model, path: Path) -> keras.Model:
    save_whole(model, path)
    return keras.saving.load_model(path, compile=False)


def at_size(encoder: keras.Model, image_size: int) -> keras.Model:
    shape = (image_size, image_size, 3)
    if encoder.input_shape[1:] == shape:
        return encoder
    pixels = keras.Input(shape, name="pixels")
    return keras.Model(pixels, encoder(pixels), name=f"{encoder.name}_at_{image_size}")
