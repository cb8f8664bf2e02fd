"""A run that learns without labels, and is scored by what its features can do."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.data import splits
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.data.leaks import TrainedOn
from tf_ssl.evaluation import scoring
from tf_ssl.evaluation.inference import Batched
from tf_ssl.evaluation.verdict import Scores
from tf_ssl.methods.two_views import TwoViews
from tf_ssl.report import pictures
from tf_ssl.runs import manifest, models
from tf_ssl.runs.config import PretrainingConfig
from tf_ssl.tasks import building, defaults, initial_encoder
from tf_ssl.tasks.task import Evaluator, Task

_MOST_SCORED, _SCORED_PER_MINUTE = 10_000, 2000  # in the bank, and among the queries
_MOST_MATCHED = 500


class Pretraining(Task[PretrainingConfig]):
    def split(self) -> None:
        # A labelled set is small, and its size limits the score's precision.
        self.config = config = self.config.with_defaults(
            held_out=0.5 if self.config.labeled else 0.2
        )
        self.splits = parts = splits.partition(
            self.data,
            config.held_out,
            seed := config.split_seed,
            Groups(config.group_by, self.data.class_names),
            needs_validation=config.keep_best,
            before=manifest.encoder_trained_on(config.encoder),
        )
        self.train, self.has_labels = parts.train, bool(parts.validation or parts.test)
        if config.labeled:
            if not self.has_labels:
                raise UsageError(
                    f"`labeled={config.labeled}` has nothing to score on. It needs two or more "
                    "class subfolders, with at least two images in each."
                )
            self.train = pool = self.inputs["data"].splits["train"]
            for scored in (parts.validation, parts.test):
                self.train = splits.apart_from(self.train, scored, parts.groups)
            if left_out := len(pool) - len(self.train):
                log.info(f"Not trained on, as they or their group are scored: {left_out:,} images")
        if config.keep_best and parts.test and not parts.validation:
            raise UsageError(
                "Choosing the best weights needs validation images, and every training class has "
                "one image. Add images or a val/ folder, or give `keep_best=False`."
            )
        self.scored = self.watched = self.train
        self.scored_on = "training images, without labels"
        if self.has_labels:
            self.scored = self.watched = (parts.test or parts.validation).sample(
                self.most_scored, seed
            )
            self.scored_on = parts.describe_scored(len(self.scored))
        if parts.test and parts.validation:
            self.watched = parts.validation.sample(self.most_scored, seed)

    @property
    def most_scored(self) -> int:
        """A run of a few minutes would otherwise spend them on its scores."""
        minutes = max(self.config.minutes or math.inf, 1)
        return int(min(_MOST_SCORED, _SCORED_PER_MINUTE * minutes))

    def trained_on(self) -> TrainedOn:
        return TrainedOn()

    def with_recipe(self) -> PretrainingConfig:
        return defaults.pretraining(self.config, self.devices.on_gpu, self.is_pretrained)

    def model(self) -> TwoViews:
        encoder = initial_encoder.make(self.config, self.config.needs_any_size)
        return building.method(self.config, encoder)

    def evaluator(self, model: TwoViews) -> "_Evaluator":
        return _Evaluator(self, model)


class _Evaluator(Evaluator[Pretraining]):
    def __init__(self, task: Pretraining, model: TwoViews) -> None:
        config = task.config
        self._encode = Batched(model.encoder, config)
        if task.has_labels:
            self._bank = task.splits.train.labeled().sample(task.most_scored, config.split_seed)
        else:
            self._bank = task.train.sample(task.most_scored, config.seed)
            matched = self._bank.sample(_MOST_MATCHED, config.seed)
            views = building.views(config, config.shape[:2])
            self._views = [np.concatenate([*scoring.views_of(matched, view)]) for view in views]
        super().__init__(task, model, kept=model.encoder)
        self.best.note(self.merit(self.before), step=0)  # a pretrained start may be the best

    def measure(self, images: Dataset) -> Scores:
        if self.task.has_labels:
            return scoring.with_labels(self._encode, self._bank, images)
        return scoring.without_labels(self._encode, self._bank, self._views)

    def merit(self, scores: Scores) -> float:
        return -1.0 if scores.collapsed else super().merit(scores)

    def training_batches(self) -> Iterator[np.ndarray]:
        sample = self.task.train.sample(256, self.config.seed)
        for view in building.views(self.config, self.config.view_shape):
            yield from (batch.astype(np.float32) for batch in scoring.views_of(sample, view))

    def details(self) -> dict[str, Any]:
        return {}

    def save(self) -> dict[str, np.ndarray]:
        models.save_encoder(self.model.encoder, self.config.input, Path(self.config.run_dir))
        return pictures.views(self.task.train, building.views(self.config, self.config.view_shape))
