"""Labelled images, split once for everything that is fitted and compared on them."""

from typing import Any, NamedTuple, Self

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log, report_left_out
from tf_ssl.data import sources, splits
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.data.listing import Source
from tf_ssl.data.splits import Splits
from tf_ssl.evaluation import calibration, metrics
from tf_ssl.methods.balance import Balance
from tf_ssl.runs import manifest, request
from tf_ssl.runs.finished import Run
from tf_ssl.tasks import imbalance
from tf_ssl.workflows.protocol_settings import EvaluateConfig


class LabeledSplits(NamedTuple):
    data: sources.Decoded
    splits: Splits
    train: Dataset
    validation: Dataset  # chooses settings
    test: Dataset  # chooses nothing, unless it is `validation` itself
    metric: str
    seed: int
    is_balanced: bool = False  # if so, all classes weigh the same in training

    @property
    def class_names(self) -> list[str]:
        return self.data.single_labels

    @property
    def is_multi_label(self) -> bool:
        return self.data.is_multi_label

    def targets(self, images: Dataset) -> np.ndarray:
        return self.data.targets(images, self.class_names)

    @property
    def balance(self) -> Balance | None:
        counts = np.bincount(self.train.labels, minlength=len(self.class_names))
        return Balance(counts.clip(1).tolist()) if self.is_balanced else None

    def score(self, logits_qn: np.ndarray, images: Dataset) -> float:
        return metrics.METRICS[self.metric](np.nan_to_num(logits_qn), self.targets(images))

    def merit(self, logits_qn: np.ndarray, images: Dataset) -> tuple[float, float]:
        """Returns what settings are chosen by: the score, and for a tie the likelihood."""
        weights = metrics.balancing_weights(images.labels) if self.is_balanced else None
        loss = calibration.log_loss(
            np.nan_to_num(logits_qn), self.targets(images), weights_q=weights
        )
        return self.score(logits_qn, images), -loss

    @property
    def typical_class_size(self) -> float:
        return float(np.median(np.unique(self.train.labels, return_counts=True)[1]))

    def limited(self, per_class: int | None, fraction: float | None = None) -> Self:
        """Keeps fewer training images; a smaller set lies within a larger."""
        count: Any = per_class
        if fraction:
            count = np.maximum(np.round(fraction * np.bincount(self.train.strata)), 1)[
                self.train.strata
            ]
        if count is None:
            return self
        return self._replace(train=splits.per_class(self.train, count, self.seed))

    @classmethod
    def of(cls, run: Run, source: Source, config: EvaluateConfig, *, needs_test: bool) -> Self:
        """Without `needs_test`, data that has no test split is scored on its validation images."""
        data = sources.read(source, run.config.input, config)
        if not data.class_names:
            raise UsageError(
                f"{source.name} has one class or none. Put the images of each class in a "
                "subfolder, or give a CSV file of paths and labels."
            )
        if data.is_multi_label and config.balance == "weights":
            raise UsageError("`balance=weights` needs one label an image. Leave it out.")
        seed = run.config.split_seed if config.seed is None else config.seed
        parts = _partition(run, data, config, seed, needs_test)
        train, validation = parts.train.labeled(), parts.validation
        counts = np.unique(train.labels, return_counts=True)[1]
        is_balanced = not data.is_multi_label and (
            (config.balance or imbalance.default_balance(counts, "weights")) == "weights"
        )
        metric = config.metric or ("mean_per_class" if is_balanced else None)
        metric = metrics.chosen(metric, data.targets(validation, data.single_labels))
        return cls(
            data, parts, train, validation, parts.test or validation, metric, seed, is_balanced
        )


def _partition(
    run: Run, data: sources.Decoded, config: EvaluateConfig, seed: int, needs_test: bool
) -> Splits:
    groups = Groups(config.group_by or run.config.group_by, data.class_names)
    share = config.held_out or (0.2 if needs_test else splits.SHARE_OF_FEW_LABELS)
    stock = request.with_encoder_file({"encoder": config.stock, "framing": run.config.framing})[
        "encoder"
    ]
    before = manifest.encoder_trained_on(run.encoder_file) | manifest.encoder_trained_on(stock)
    first = parts = splits.partition(
        data, share, seed, groups, needs_validation=True, before=before
    )
    if needs_test and not parts.test:
        rest = data._replace(splits={"train": parts.train, "test": parts.validation})
        parts = splits.partition(
            rest, share, seed + 1, groups, needs_validation=True, before=before
        )
        if "val" not in data.splits:  # the first held out may have chosen the run's weights
            parts = parts._replace(validation=parts.test, test=parts.validation)
    if not parts.validation or (needs_test and not parts.test):
        raise UsageError(
            f"{data.name} has too few images to hold some out. Give at least three of each class "
            "whose labels the run has not been trained on."
        )
    if parts.only_copies:
        raise UsageError(f"Every held-out image of {data.name} is a copy of a training image.")
    for note in first.notes:
        log.info(note)
    report_left_out(len(first.copies), first.related, data.unknown_classes)
    return parts._replace(copies=first.copies)
