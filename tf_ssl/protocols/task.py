"""Labelled images, split once for everything that is fitted and compared on them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tf_ssl.data import sources, splits
from tf_ssl.data.groups import Groups
from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.listing import Source
from tf_ssl.errors import UsageError
from tf_ssl.evaluation import calibration, metrics
from tf_ssl.methods.balance import Balance
from tf_ssl.protocols.settings import LabelSettings
from tf_ssl.runs import messages, prediction, request, skew
from tf_ssl.runs.finished import Run
from tf_ssl.runs.taught import taught_to


class Task(NamedTuple):
    data: sources.Decoded
    parts: splits.Parts
    train: ImageSet
    validation: ImageSet  # chooses settings
    test: ImageSet  # chooses nothing, unless it is `validation` itself
    metric: str
    seed: int
    is_balanced: bool = False  # if so, all classes weigh the same in training

    @property
    def class_names(self) -> list[str]:
        return self.data.single_labels

    @property
    def is_multi_label(self) -> bool:
        return self.data.is_multi_label

    def targets(self, images: ImageSet) -> np.ndarray:
        return self.data.targets(images, self.class_names)

    @property
    def balance(self) -> Balance | None:
        counts = np.bincount(self.train.labels, minlength=len(self.class_names))
        return Balance(counts.clip(1).tolist()) if self.is_balanced else None

    def score(self, logits_qn: np.ndarray, images: ImageSet) -> float:
        return metrics.METRICS[self.metric](np.nan_to_num(logits_qn), self.targets(images))

    def merit(self, logits_qn: np.ndarray, images: ImageSet) -> tuple[float, float]:
        """Returns what settings are chosen by: the score, and for a tie the likelihood."""
        weights = metrics.balancing_weights(images.labels) if self.is_balanced else None
        loss = calibration.log_loss(
            np.nan_to_num(logits_qn), self.targets(images), weights_q=weights
        )
        return self.score(logits_qn, images), -loss

    @property
    def typical_class_size(self) -> float:
        return float(np.median(np.unique(self.train.labels, return_counts=True)[1]))

    def with_labels(self, per_class: int | None, fraction: float | None = None) -> "Task":
        """Returns the task with fewer training images; a smaller set lies within a larger."""
        if fraction:
            counts = np.maximum(np.round(fraction * np.bincount(self.train.strata)), 1)
            return self._replace(
                train=splits.per_class(self.train, counts[self.train.strata], self.seed)
            )
        if per_class:
            return self._replace(train=splits.per_class(self.train, per_class, self.seed))
        return self


def make(run: Run, source: Source, values: Mapping[str, Any], *, needs_test: bool) -> Task:
    """Without `needs_test`, data that has no test split is scored on its validation images."""
    settings = LabelSettings.pick(values)
    data = prediction.decode(source, run.config, values)
    if not data.class_names:
        raise UsageError(
            f"{source.name} has one class or none. Put the images of each class in a subfolder, or "
            "give a CSV file of paths and labels."
        )
    seed = run.config["split_seed"] if settings.seed is None else settings.seed
    groups = Groups(settings.group_by or run.config["group_by"], data.class_names)
    share = settings.held_out or (0.2 if needs_test else splits.SHARE_OF_FEW_LABELS)

    stock = request.with_encoder_file({"encoder": values.get("stock", "")})
    taught = taught_to(run.encoder_file) | taught_to(stock["encoder"])
    parts = splits.partition(data, share, seed, groups, needs_validation=True, taught=taught)
    notes, copies, related = parts.notes, parts.copies, parts.related
    if needs_test and not parts.test:
        rest = data._replace(splits={"train": parts.train, "test": parts.validation})
        parts = splits.partition(
            rest, share, seed + 1, groups, needs_validation=True, taught=taught
        )
        if "val" not in data.splits:  # the first held out may have chosen the run's weights
            parts = parts._replace(validation=parts.test, test=parts.validation)
    if not parts.validation or (needs_test and not parts.test):
        raise UsageError(
            f"{source.name} has too few images to hold some out. Give at least three of each class "
            "whose labels the run has not been trained on."
        )
    if parts.only_copies:
        raise UsageError(f"Every held-out image of {source.name} is a copy of a training image.")
    validation, test = parts.validation, parts.test

    for note in notes:
        messages.say(note)
    messages.report_unknown(data.unknown_classes)
    messages.report_left_out(len(copies), related)
    train, targets = parts.train.labeled(), data.targets(validation, data.single_labels)
    if data.is_multi_label and settings.balance == "weights":
        raise UsageError("--balance=weights needs one label an image. Leave it out.")
    counts = np.unique(train.labels, return_counts=True)[1]
    is_balanced = not data.is_multi_label and (
        (settings.balance or skew.default_balance(counts, "weights")) == "weights"
    )
    metric = chosen_metric(values.get("metric", "mean_per_class" if is_balanced else None), targets)
    return Task(
        data,
        parts._replace(copies=copies),
        train,
        validation,
        test or validation,
        metric,
        seed,
        is_balanced,
    )


def chosen_metric(metric: str | None, targets: np.ndarray) -> str:
    names = metrics.applicable(targets)
    if metric and metric not in names:
        kind = "several labels" if targets.ndim == 2 else "one label"
        raise UsageError(f"With {kind} an image, --metric can be {', '.join(names)}.")
    return metric or names[0]
