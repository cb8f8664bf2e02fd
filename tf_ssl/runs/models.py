"""Saves the models of a run, and loads them as predictors.

SavedModels are made from reloaded copies, which leaves the training devices out of them.
"""

import contextlib
import functools
import os
import pkgutil
import shutil
from pathlib import Path
from typing import Any, cast

import keras

from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.data.spec import InputSpec
from tf_ssl.methods.classifier import Classifier
from tf_ssl.methods.table import ENTRIES
from tf_ssl.networks import encoders
from tf_ssl.runs import directory, manifest
from tf_ssl.runs.config import DenseConfig
from tf_ssl.runs.finished import MODEL, Run, StoredClassifier
from tf_ssl.serving import export
from tf_ssl.serving.dense import DensePredictor
from tf_ssl.serving.metadata import Metadata
from tf_ssl.serving.predictor import Predictor


def encoder_of(run: Run) -> Predictor:
    return _encoder(run.path, run.config.input)


def classifier_of(stored: StoredClassifier, run: Run | None = None) -> Predictor:
    trained_on = manifest.read_trained_on(stored.folder / directory.TRAINED_ON)
    if run and not trained_on.group_by:  # format 1 has the rule in config.json alone
        trained_on |= TrainedOn(group_by=run.config.group_by)
    return Predictor(
        lambda: load(stored.folder / MODEL).inference_model(stored.metadata),
        stored.input,
        stored.metadata,
        trained_on,
        encoder=run and encoder_of(run),
    )


def transfer_of(run: Run) -> DensePredictor:
    return _transfer(run.path, cast(DenseConfig, run.config), run.class_names)


def save_encoder(encoder: keras.Model, spec: InputSpec, run_dir: Path) -> None:
    """Writes `encoder.keras`, fixed to the size that it was scored at, and `saved_model/`."""
    save(encoders.at_shape(encoder, spec.shape), run_dir / directory.ENCODER)
    _write_saved_model(_encoder(run_dir, spec), run_dir)


def save_own_classifier(model: Classifier, about: Metadata, spec: InputSpec, run_dir: Path) -> None:
    """Writes the encoder, the whole model, and a head as `classifier.keras` and `saved_model/`."""
    save(encoders.at_shape(model.encoder, spec.shape), run_dir / directory.ENCODER)
    _write_saved_model(
        _save_classifier(model, StoredClassifier(run_dir, about, spec, True)), run_dir
    )


def save_transfer(model: keras.Model, config: DenseConfig, class_names: list[str]) -> None:
    save(model, Path(config.run_dir, MODEL))
    _write_saved_model(_transfer(Path(config.run_dir), config, class_names), Path(config.run_dir))


def add_classifier(
    model: Classifier, stored: StoredClassifier, trained_on: TrainedOn, protocol: str
) -> str | None:
    """Keeps a fitted classifier under `classifiers/` of `stored.folder`, unless it is read-only."""
    if not os.access(stored.folder, os.W_OK):
        return None
    (parent := stored.folder / "classifiers").mkdir(exist_ok=True)
    for number in directory.numbers_after(parent):
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"{protocol}-{number}").mkdir()
            break
    manifest.write_trained_on(trained_on, folder / directory.TRAINED_ON)
    _save_classifier(model, stored._replace(folder=folder))
    return folder.name


def save(model: keras.Model, path: Path) -> None:
    """Saves `model` so that `path` never holds a part of it."""
    with storage.drafting(path) as draft:
        model.save(draft)


def load(path: Path) -> Any:
    for entry in ENTRIES.values():  # importing a class registers it with Keras
        pkgutil.resolve_name(entry.model)
    pkgutil.resolve_name("tf_ssl.augment.supervised")
    with storage.reading(path):
        return encoders.load(path)


def _encoder(run_dir: Path, spec: InputSpec) -> Predictor:
    def build() -> keras.Model:
        pixels = keras.Input(spec.shape, name="pixels")
        return keras.Model(pixels, {"embedding": load(run_dir / directory.ENCODER)(pixels)})

    return Predictor(build, spec)


def _transfer(run_dir: Path, config: DenseConfig, class_names: list[str]) -> DensePredictor:
    build = functools.partial(load, run_dir / MODEL)
    return DensePredictor(build, config.input, config.method, class_names, config.depth_scale)


def _save_classifier(model: Classifier, stored: StoredClassifier) -> Predictor:
    save(model, stored.folder / MODEL)
    predictor = Predictor(
        lambda: model.inference_model(stored.metadata), stored.input, stored.metadata
    )
    save(predictor.keras_model, stored.folder / "classifier.keras")
    stored.write()
    return classifier_of(stored)


def _write_saved_model(predictor: Predictor | DensePredictor, run_dir: Path) -> None:
    shutil.rmtree(folder := run_dir / "saved_model", ignore_errors=True)
    try:
        export.write(predictor, "saved_model", folder)
    except UsageError as error:  # as with weights that have blown up; the run still has its result
        shutil.rmtree(folder)
        log.warning(f"The run has no saved_model/. {error}")
