"""Predicts and scores with one classifier, or with an ensemble."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import progress_bar, report_left_out
from tf_ssl.data import leaks, sources
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.listing import Source
from tf_ssl.data.sources import Decoded
from tf_ssl.evaluation import calibration, metrics
from tf_ssl.serving.metadata import Metadata

if TYPE_CHECKING:
    from tf_ssl.serving.predictor import Predictor

_CHUNK = 1024  # bounds the memory for probabilities when there are many classes


@dataclasses.dataclass(frozen=True)
class Predictions:
    """What `Predictor.predict` returns, in the order of the images.

    Args:
        paths: Each image's file, or its number if it was given in memory.
        labels: Each image's class name. A multi-label model gives a list of the likely ones.
        probabilities: Calibrated, [images, classes].
        unsure: True for the images that deserve a second look.
        unfamiliar: True for those that are unlike all that the model has seen. They are unsure too.
        class_names: The classes, in the order of `probabilities`.

    >>> answers = tf_ssl.load(run_dir).predict("new")
    >>> dict(zip(answers.paths, answers.labels))
    {'new/a.png': 'dark', 'new/b.png': 'light'}
    """

    paths: list[str]
    labels: list[Any]
    probabilities: np.ndarray
    unsure: np.ndarray
    unfamiliar: np.ndarray
    class_names: list[str]

    def __len__(self) -> int:
        return len(self.paths)


class Scored(NamedTuple):
    result: dict[str, Any]
    data: Decoded
    images: Dataset
    targets: np.ndarray
    probabilities: np.ndarray


def predict(
    ensemble: Sequence["Predictor"], source: Source, ten_crop: bool, unsure_below: float | None
) -> Iterator[Predictions]:
    """Classifies all of `source`, some images at a time."""
    about = metadata_of(ensemble)
    threshold = usual_threshold(ensemble) if unsure_below is None else unsure_below
    names = np.array(about.class_names, object)
    for images, probabilities, unfamiliar in _answers(ensemble, _read(ensemble, source), ten_crop):
        labels = names[probabilities.argmax(axis=1)].tolist()
        if about.is_multi_label:
            rows = zip(probabilities, labels, strict=True)
            labels = [names[row >= 0.5].tolist() or [best] for row, best in rows]
        unsure, paths = unfamiliar | (probabilities.max(axis=1) < threshold), list(images.paths)
        yield Predictions(paths, labels, probabilities, unsure, unfamiliar, about.class_names)


def usual_threshold(ensemble: Sequence["Predictor"]) -> float:
    return statistics.mean(metadata_of([each]).unsure_below for each in ensemble)


def score(
    ensemble: Sequence["Predictor"],
    source: Source,
    metric: str | None = None,
    group_by: str | None = None,
    ten_crop: bool = False,
) -> Scored:
    """Scores classifiers on the first of test, val and train that has labels."""
    about = metadata_of(ensemble)
    labelled = [name for name, split in source.splits.items() if any(split.class_names)]
    name = next((each for each in ("test", "val") if each in labelled), "train")
    source = source._replace(splits={each: source.splits[each] for each in ("train", name)})
    decoded = _read(ensemble, sources.spelled_like(source, about.class_names))
    images = decoded[0].splits[name]
    targets, unknown = sources.label_matrix(images, about.class_names)
    if not about.is_multi_label and targets.sum(axis=1).max(initial=0) > 1:
        raise UsageError(
            f"{source.name} has several labels an image, and the classifier gives one."
        )
    if not (labeled := targets.any(axis=1)).any():
        raise UsageError(f"{source.name} has no image of any of the classifier's classes.")

    classes = [*about.class_names, *decoded[0].class_names, *unknown]
    found = [
        leaks.in_split(data.splits, name, each.trained_on, classes, group_by)
        for each, data in zip(ensemble, decoded, strict=True)
    ]
    is_copy, is_related = np.any(found, axis=0) & labeled
    if not (kept := labeled & ~is_copy & ~is_related).any():
        advice = ", or `group_by=none` if they are no groups" if is_related.any() else ""
        raise UsageError(
            f"The run was trained on every image in {source.name}, or on a copy or the group of "
            f"it. Give other images{advice}."
        )
    report_left_out(copies := int(is_copy.sum()), related := int(is_related.sum()), unknown)
    targets = targets[kept] if about.is_multi_label else targets[kept].argmax(axis=1)
    unseen = [each._replace(splits={name: each.splits[name][kept]}) for each in decoded]
    probabilities = np.concatenate([each for _, each, _ in _answers(ensemble, unseen, ten_crop)])
    result = metrics.summary(
        metrics.chosen(metric, targets), probabilities, targets, about.class_names
    )
    result |= {"copies_of_training_images": copies, "in_groups_of_training_images": related}
    result |= {"ten_crop": ten_crop, "unknown_classes": unknown}
    return Scored(result, decoded[0], images[kept], targets, probabilities)


def metadata_of(ensemble: Sequence["Predictor"]) -> Metadata:
    if not ensemble[0].metadata:
        raise UsageError(
            "This model is an encoder without classes. Use its embeddings, or load it with a few "
            "examples of each class as `support`."
        )
    if any(each.class_names != ensemble[0].class_names for each in ensemble):
        raise UsageError("The runs have different classes, so they are no ensemble.")
    return ensemble[0].metadata


def _read(ensemble: Sequence["Predictor"], source: Source) -> list[Decoded]:
    decoded = [
        sources.read(source, each.input, each.reading, is_quiet=each is not ensemble[0])
        for each in ensemble
    ]
    if any(each.skipped != decoded[0].skipped for each in decoded):
        raise UsageError("The runs take images on different scales, so they are no ensemble.")
    return decoded


def _answers(
    ensemble: Sequence["Predictor"], decoded: Sequence[Decoded], ten_crop: bool
) -> Iterator[tuple[Dataset, np.ndarray, np.ndarray]]:
    """Yields images, probabilities and unfamiliar marks. An ensemble averages calibrated logits."""
    about = metadata_of(ensemble)
    for views in in_chunks(decoded, "Predicting"):
        logits, marks = [], []
        for model, images in zip(ensemble, views, strict=True):
            found = model.outputs(images)
            logits.append(model.ten_crop_logits(images) if ten_crop else found["logits"])
            marks.append(np.asarray(model.is_unfamiliar(found["embedding"])))
        probabilities = calibration.probabilities(np.mean(logits, axis=0), about.is_multi_label)
        yield views[0], probabilities, np.any(marks, axis=0)


def in_chunks(decoded: Sequence[Decoded], activity: str) -> Iterator[list[Dataset]]:
    chunks = [
        [each.splits[name][start : start + _CHUNK] for each in decoded]
        for name, images in decoded[0].splits.items()
        for start in range(0, len(images), _CHUNK)
    ]
    yield from progress_bar(chunks, desc=activity)
