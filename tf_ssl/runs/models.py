"""Saves the models of a run, and loads them as predictors.

SavedModels are made from reloaded copies, which leaves the training devices out of them.
"""

import contextlib
import functools
import os
import pkgutil
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import keras
import numpy as np

from tf_ssl.analysis.familiarity import Familiar
from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.data.spec import InputSpec
from tf_ssl.evaluation.logistic import Head
from tf_ssl.methods.baselines import with_head
from tf_ssl.methods.classifier import Classifier
from tf_ssl.methods.table import ENTRIES
from tf_ssl.networks import encoders
from tf_ssl.runs import directory, manifest
from tf_ssl.runs.config import DenseConfig, FrozenConfig
from tf_ssl.runs.finished import MODEL, Run, StoredClassifier
from tf_ssl.serving import export
from tf_ssl.serving.dense import DensePredictor
from tf_ssl.serving.metadata import Metadata
from tf_ssl.serving.predictor import Predictor, one_output

_HEAD, _FAMILIAR = "head.npz", "familiar.npz"


def encoder_of(run: Run) -> Predictor:
    predictor = _encoder(run.path, run.config.input)
    if isinstance(config := run.config, FrozenConfig) and config.features_key:
        predictor.cached_as = config.cached_as("float32")
    return predictor


def classifier_of(
    stored: StoredClassifier, run: Run | None = None, encoder: Callable[[], Any] | None = None
) -> Predictor:
    """A head that `auto` fitted sits on the run's encoder, which `encoder` may have at hand."""
    folder, about = stored.folder, stored.metadata
    trained_on = manifest.read_trained_on(folder / directory.TRAINED_ON)
    if run and not trained_on.group_by:  # format 1 has the rule in config.json alone
        trained_on |= TrainedOn(group_by=run.config.group_by)
    head = _read_arrays(Head, folder / _HEAD)

    def build() -> keras.Model:
        if not head:
            return load(folder / MODEL).inference_model(about)
        network = encoder() if encoder else load(folder.parents[1] / directory.ENCODER)
        return with_head(network, head, about.class_names).inference_model(about)

    predictor = Predictor(build, stored.input, about, trained_on, run and encoder_of(run))
    predictor.familiar = _read_arrays(Familiar, folder / _FAMILIAR)
    if head and predictor.encoder:
        predictor.head, predictor.cached_as = head, predictor.encoder.cached_as
    return predictor


def megabytes(model: keras.Model) -> float:
    """Returns the size of its weights in float32, which is about that of any export."""
    return 4 * model.count_params() / 1e6


def transfer_of(run: Run) -> DensePredictor:
    return _transfer(run.path, cast(DenseConfig, run.config), run.class_names)


def save_encoder(encoder: keras.Model, spec: InputSpec, run_dir: Path) -> None:
    """Writes `encoder.keras`, fixed to the size that it was scored at, and `saved_model/`."""
    save(encoders.at_shape(encoder, spec.shape), run_dir / directory.ENCODER)
    _write_saved_model(_encoder(run_dir, spec), run_dir)


def save_own_classifier(
    model: Classifier, about: Metadata, spec: InputSpec, run_dir: Path, familiar: Familiar | None
) -> None:
    """Writes the encoder, the whole model, and a head as `classifier.keras` and `saved_model/`."""
    save(encoders.at_shape(model.encoder, spec.shape), run_dir / directory.ENCODER)
    _save_classifier(model, stored := StoredClassifier(run_dir, about, spec, True), familiar)
    _write_saved_model(classifier_of(stored), run_dir)


def save_transfer(model: keras.Model, config: DenseConfig, class_names: list[str]) -> None:
    save(model, Path(config.run_dir, MODEL))
    _write_saved_model(_transfer(Path(config.run_dir), config, class_names), Path(config.run_dir))


def add_classifier(
    model: Classifier | Head,
    stored: StoredClassifier,
    trained_on: TrainedOn,
    protocol: str,
    familiar: Familiar | None,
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
    _save_classifier(model, stored._replace(folder=folder), familiar)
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


def as_predictor(encoder: Callable[[], keras.Model], spec: InputSpec) -> Predictor:
    def build() -> keras.Model:
        pixels = keras.Input(spec.shape, name="pixels")
        return keras.Model(pixels, {"embedding": encoder()(pixels)})

    return Predictor(build, spec)


def _encoder(run_dir: Path, spec: InputSpec) -> Predictor:
    return as_predictor(lambda: load(run_dir / directory.ENCODER), spec)


def _transfer(run_dir: Path, config: DenseConfig, class_names: list[str]) -> DensePredictor:
    build = functools.partial(load, run_dir / MODEL)
    return DensePredictor(build, config.input, config.method, class_names, config.depth_scale)


def _save_classifier(
    model: Classifier | Head, stored: StoredClassifier, familiar: Familiar | None
) -> None:
    _write_arrays(familiar, stored.folder / _FAMILIAR)
    if isinstance(model, Head):
        _write_arrays(model, stored.folder / _HEAD)
    else:
        save(model, stored.folder / MODEL)
        plain = one_output(model.inference_model(stored.metadata), "probabilities")
        save(plain, stored.folder / "classifier.keras")
    stored.write()


def _write_arrays(arrays: Head | Familiar | None, path: Path) -> None:
    if arrays:
        with storage.replacing(path) as file:
            np.savez(file, *arrays, allow_pickle=False)


def _read_arrays(kind: Any, path: Path) -> Any:
    if not path.exists():
        return None
    with storage.reading(path), np.load(path) as arrays:
        return kind(*arrays.values())


def _write_saved_model(predictor: Predictor | DensePredictor, run_dir: Path) -> None:
    shutil.rmtree(folder := run_dir / "saved_model", ignore_errors=True)
    try:
        export.write(predictor, "saved_model", folder)
    except UsageError as error:  # as with weights that have blown up; the run still has its result
        shutil.rmtree(folder, ignore_errors=True)
        log.warning(f"The run has no saved_model/. {error}")
