"""Exports a model, and hands the file over only if it behaves as the Keras model does."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from PIL import Image
from sklearn.preprocessing import normalize

from tf_ssl.data import leaks
from tf_ssl.data.groups import Groups
from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.listing import Source
from tf_ssl.errors import UsageError, full_disk_explained
from tf_ssl.evaluation.features import Frozen
from tf_ssl.methods.processor import never_alone
from tf_ssl.outputs import Output
from tf_ssl.runs import export, finished, prediction, taught
from tf_ssl.shipping import formats
from tf_ssl.version import VERSION

_CALIBRATED, _CHECKED, _CHECKED_IN_INT8, _BATCH = 200, 64, 2000, 16
_FLOAT_TOLERANCE = 1e-3
_INT8_MOST_LOST, _INT8_LEAST_COSINE = 0.01, 0.95


class _Samples(NamedTuple):
    calibration: np.ndarray | None
    pixels: np.ndarray  # uint8, at the model's size
    labels: np.ndarray  # -1 where there is none, or where the model was trained on the image


def write(
    run: finished.Run,
    kept: finished.Kept | None,
    format: str,
    output: Output,
    source: Source | None = None,
    int8: bool = False,
    cache: Mapping[str, Any] | None = None,
) -> str:
    """Exports the classifier `kept`, or else the run's encoder. Returns how it was checked."""
    if kept:
        model = export.predictor(prediction.load_model(kept.folder / "model.keras"), kept.card)
    else:
        model = prediction.load_model(run.path / "encoder.keras")
    about = _about(run, kept)
    samples = _samples(source, about, kept, int8, cache or {})

    def outputs(apply: formats.Runner) -> np.ndarray:
        starts = range(0, len(samples.pixels), _BATCH)
        return np.concatenate([never_alone(apply, samples.pixels[i : i + _BATCH]) for i in starts])

    expected = outputs(
        lambda pixels: keras.tree.flatten(model.predict_on_batch(np.float32(pixels)))[-1]
    )
    with full_disk_explained(output.path), output.writing() as draft:
        actual = outputs(formats.WRITERS[format](model, about, draft, samples.calibration))
        finding = (
            _judge_int8(actual, expected, samples.labels)
            if int8
            else _judge_float(actual, expected)
        )
    kind = "images" if source else "generated images"
    return f"Checked against Keras on {len(actual):,} {kind}: {finding}."


def _about(run: finished.Run, kept: finished.Kept | None) -> dict[str, Any]:
    values = kept.card.input if kept else run.config
    rule = {name: values[name] for name in finished.INPUT_SETTINGS if name != "padding"}
    rule["pixels"] = (
        "float32 RGB in 0-255, [B, image_size, image_size, 3]. Turn the image upright, lay it on "
        "white (with pixel_rule 2, on gray 128 if over a quarter of its opacity is 224 or more), "
        "take centre_crop of its middle square, and resize that with antialiased bicubic."
    )
    about = {"tf_ssl": VERSION, "input": rule, "output": "embedding"}
    if kept:
        names = ("description", "class_names", "is_multi_label", "unsure_below")
        about |= {"output": "probabilities"} | {name: getattr(kept.card, name) for name in names}
    return about


def _samples(
    source: Source | None,
    about: Mapping[str, Any],
    kept: finished.Kept | None,
    int8: bool,
    cache: Mapping[str, Any],
) -> _Samples:
    rule, size = about["input"], about["input"]["image_size"]
    if source is None:
        coarse = np.random.default_rng(0).integers(0, 256, (_BATCH, 6, 6, 3), np.uint8)
        pixels = np.array([Image.fromarray(each).resize((size, size)) for each in coarse])
        return _Samples(None, pixels, np.full(len(pixels), -1))

    def resized(images: ImageSet) -> np.ndarray:
        frozen = Frozen(lambda pixels, training: pixels, size, rule["centre_crop"])
        return frozen(images).round().astype(np.uint8)

    names = kept.card.class_names if kept and not kept.card.is_multi_label else []
    splits = [*filter(None, prediction.decode(source, rule, cache, names, True).splits.values())]
    images = splits[-1]
    before = taught.read(kept.trained_on_file) if kept and int8 else leaks.NOTHING
    groups = Groups(before.group_by or "none", names, lenient=True)
    is_new = ~leaks.find(images, groups, before=before).any
    images = (images[is_new] or images).sample(_CHECKED_IN_INT8 if int8 else _CHECKED, seed=0)
    calibration = resized(splits[0].sample(_CALIBRATED, seed=1)) if int8 else None
    return _Samples(
        calibration, resized(images), images.labels if is_new.any() else np.full(len(images), -1)
    )


def _judge_float(actual: np.ndarray, expected: np.ndarray) -> str:
    difference = np.abs(actual - expected).max()
    finding = f"the largest difference is {difference:.1e}"
    if not difference <= _FLOAT_TOLERANCE * max(np.abs(expected).max(), 1):
        raise UsageError(f"The export differs from the Keras model, and is not kept: {finding}.")
    return finding


def _judge_int8(actual: np.ndarray, expected: np.ndarray, labels: np.ndarray) -> str:
    cosine = np.mean(np.sum(normalize(actual) * normalize(expected), axis=1))
    finding, is_good = f"the mean cosine is {cosine:.4f}", cosine >= _INT8_LEAST_COSINE
    if (labeled := labels >= 0).any():
        after, before = (
            1.0 * (each.argmax(axis=1) == labels)[labeled] for each in (actual, expected)
        )
        finding += f", and accuracy goes from {before.mean():.1%} to {after.mean():.1%}"
        noise = 2 * np.std(before - after) / np.sqrt(len(after))
        is_good &= np.mean(before - after) <= max(_INT8_MOST_LOST, noise)
    if not is_good:
        raise UsageError(
            f"In int8 this model loses too much, so it is not kept: {finding}. Leave out --int8."
        )
    return finding
