"""The one way out for a model: it is written, run in its own runtime, and compared with Keras."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from sklearn.preprocessing import normalize

from tf_ssl.core.errors import UsageError, full_disk_explained
from tf_ssl.core.outputs import Output
from tf_ssl.data import leaks, sources
from tf_ssl.data.decoders.bands import resized
from tf_ssl.data.listing import Source
from tf_ssl.data.spec import InputSpec
from tf_ssl.evaluation.inference import Batched
from tf_ssl.serving import formats, metadata
from tf_ssl.training.processor import pad_lone_image

_CALIBRATED, _CHECKED, _CHECKED_IN_INT8, _BATCH = 200, 64, 2000, 16
_FLOAT_TOLERANCE = 1e-3
_SOUND_TOLERANCE = 1e-2  # a rounding error can move a point of the spectrogram by a level
_INT8_MOST_LOST, _INT8_LEAST_COSINE = 0.01, 0.95
# A rounding error can change the class of a pixel, or which of two boxes is suppressed.
_DENSE_MOST_DIFFERENT = 0.1


class _Samples(NamedTuple):
    pixels: np.ndarray  # uint8, at the model's size
    labels: np.ndarray  # -1 where there is none, or where the model was trained on the image
    calibration: np.ndarray | None = None


def export(
    model: Any,
    path: str | Path,
    format: str | None,
    int8: bool,
    data: str | Path | None,
    overwrite: bool,
) -> str:
    """Does what `Predictor.export` describes, for a `Predictor` or a `DensePredictor`."""
    format = metadata.format_of(path, format, int8)
    output = Output(path, overwrite, is_folder=format == "saved_model")
    own = model.metadata.data if model.metadata else ""
    name = str(data or (own if own and sources.exists(own) else ""))
    if int8 and model.input.is_sound:
        raise UsageError("A waveform has far more than 8 bits of range. Leave out `int8`.")
    if int8 and not name:
        raise UsageError("`int8` needs images like the model's own, which are gone. Give `data`.")
    with full_disk_explained(output.path), output.writing() as draft:
        return write(model, format, draft, sources.open_source(name) if name else None, int8)


def write(
    model: Any, format: str, path: Path, source: Source | None = None, int8: bool = False
) -> str:
    """Returns how the file was checked, or raises `UsageError` if it fails the check."""
    source = None if model.input.is_sound else source
    samples = _samples_of(model, source, int8) if source else _generated(model.input)

    def outputs(apply: formats.Runner) -> np.ndarray:
        batches = (samples.pixels[i : i + _BATCH] for i in range(0, len(samples.pixels), _BATCH))
        return np.concatenate([pad_lone_image(apply, each) for each in batches])

    with _in_full_float32():
        expected = outputs(model.reference)
        actual = outputs(formats.WRITERS[format](model, path, samples.calibration))
    finding = _check_int8(actual, expected, samples) if int8 else _check(actual, expected, model)
    kind = "images" if source else f"generated {'sounds' if model.input.is_sound else 'images'}"
    return f"Checked against Keras on {len(actual):,} {kind}: {finding}."


@contextlib.contextmanager
def _in_full_float32() -> Iterator[None]:
    """Recent GPUs otherwise round to 10 bits, which would fail a correct export."""
    was_on = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_on)


def _generated(spec: InputSpec) -> _Samples:
    rng = np.random.default_rng(0)
    if spec.is_sound:  # noise that swells and fades, over more than one window
        swell = np.sin(np.arange(3 * spec.width * spec.hop // 2) * rng.random((4, 1)) / 300) ** 4
        return _Samples(np.float32(0.1 * swell * rng.normal(size=swell.shape)), np.full(4, -1))  # type: ignore[arg-type]
    coarse = rng.integers(0, 256, (4, 6, 6, spec.channel_count), np.uint8)
    return _Samples(np.array([resized(each, spec.shape[1::-1]) for each in coarse]), np.full(4, -1))


def _samples_of(model: Any, source: Source, int8: bool) -> _Samples:
    names = [] if model.metadata and model.metadata.is_multi_label else model.class_names
    data = sources.read(source, model.input, model.reading, names, is_quiet=True)
    name = [name for name, images in data.splits.items() if images][-1]
    images, framed = data.splits[name], Batched(lambda pixels: pixels, model.input)
    is_new = np.zeros(len(images), bool)
    if int8:
        is_new = ~leaks.in_split(data.splits, name, model.trained_on, names).any
    images = (images[is_new] or images).sample(_CHECKED_IN_INT8 if int8 else _CHECKED, seed=0)
    return _Samples(
        framed(images).round().astype(np.uint8),
        images.labels if is_new.any() else np.full(len(images), -1),
        framed(data.splits["train"].sample(_CALIBRATED, seed=1)).round() if int8 else None,
    )


def _check(actual: np.ndarray, expected: np.ndarray, model: Any) -> str:
    differences = np.abs(actual - expected)
    tolerance = _SOUND_TOLERANCE if model.input.is_sound else _FLOAT_TOLERANCE
    is_wrong = ~(differences <= tolerance * max(np.abs(expected).max(), 1))
    finding = f"the largest difference is {differences.max():.1e}"
    is_dense = model.main_output not in ("probabilities", "embedding")
    if is_wrong.mean() > _DENSE_MOST_DIFFERENT * is_dense:
        raise UsageError(f"The export differs from the Keras model, and is not kept: {finding}.")
    return finding


def _check_int8(actual: np.ndarray, expected: np.ndarray, samples: _Samples) -> str:
    cosine = np.mean(np.sum(normalize(actual) * normalize(expected), axis=1))
    finding, is_good = f"the mean cosine is {cosine:.4f}", cosine >= _INT8_LEAST_COSINE
    if (labeled := samples.labels >= 0).any():
        after, before = (
            1.0 * (each.argmax(axis=1) == samples.labels)[labeled] for each in (actual, expected)
        )
        finding += f", and accuracy goes from {before.mean():.1%} to {after.mean():.1%}"
        noise = 2 * np.std(before - after) / np.sqrt(len(after))
        is_good &= np.mean(before - after) <= max(_INT8_MOST_LOST, noise)
    if not is_good:
        raise UsageError(
            f"In int8 this model loses too much, so it is not kept: {finding}. Leave out `int8`."
        )
    return finding
