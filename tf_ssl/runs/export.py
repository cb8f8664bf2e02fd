"""Writes the files that users ship.

SavedModels are made from reloaded copies, which leaves the training devices out of them.
"""

from pathlib import Path

import keras

from tf_ssl.methods import serving
from tf_ssl.methods.classifier import Classifier


def save_encoder(encoder: keras.Model, image_size: int, centre_crop: float, run_dir: Path) -> None:
    """Writes `encoder.keras`, fixed to the size that it was scored at, and `saved_model/`."""
    saved = _saved(_at_size(encoder, image_size), run_dir / "encoder.keras")
    serving.export_encoder(saved, run_dir / "saved_model", centre_crop)


def save_classifier(model: Classifier, head: str, centre_crop: float, run_dir: Path) -> None:
    """Writes the encoder, the whole model, and `head` as `classifier.keras` and `saved_model/`."""
    saved = _saved(model, run_dir / "model.keras")
    _at_size(saved.encoder, saved.image_shape[0]).save(run_dir / "encoder.keras")
    saved.classifier(head).save(run_dir / "classifier.keras")
    serving.export_classifier(
        saved.features_and_logits(head), saved.class_names, run_dir / "saved_model", centre_crop
    )


def _saved(model: keras.Model, path: Path) -> keras.Model:
    model.save(path)
    return keras.saving.load_model(path, compile=False)


def _at_size(encoder: keras.Model, image_size: int) -> keras.Model:
    shape = (image_size, image_size, 3)
    if encoder.input_shape[1:] == shape:
        return encoder
    pixels = keras.Input(shape, name="pixels")
    return keras.Model(pixels, encoder(pixels), name=f"{encoder.name}_at_{image_size}")
