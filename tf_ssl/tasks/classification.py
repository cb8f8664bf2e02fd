"""A run that learns from labels, and is scored by its accuracy."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from keras import ops

from tf_ssl.analysis.familiarity import Familiar
from tf_ssl.augment import transform_sets, transforms
from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log
from tf_ssl.data import sources, splits
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.evaluation import calibration, metrics, scoring
from tf_ssl.evaluation.inference import Batched
from tf_ssl.evaluation.verdict import Scores, over_chance
from tf_ssl.methods.balance import Balance
from tf_ssl.methods.classifier import Classifier
from tf_ssl.methods.sla import SLA
from tf_ssl.methods.table import EpisodeSettings, TransformSettings
from tf_ssl.report import pictures
from tf_ssl.runs import manifest, models
from tf_ssl.runs.config import ClassificationConfig, FewShotConfig
from tf_ssl.serving.metadata import Metadata
from tf_ssl.tasks import building, defaults, imbalance, initial_encoder
from tf_ssl.tasks.task import Evaluator, Task

C = TypeVar("C", ClassificationConfig, FewShotConfig)


class Classification(Task[ClassificationConfig]):
    def split(self) -> None:
        data, config = self.data, self.config.with_defaults(held_out=0.1)
        if not data.class_names:
            raise UsageError(
                f"`method={config.method}` needs labels, and {data.name} has one class or none. "
                "Put the images of each class in a subfolder, or learn without labels with "
                "`method=byol`."
            )
        if data.is_multi_label:
            raise UsageError(
                f"`method={config.method}` takes one label an image, and {data.name} has "
                "several. Train with `method=byol`, then fit a classifier with tf_ssl.evaluate."
            )
        seed, groups = config.split_seed, Groups(config.group_by, data.class_names)
        before = manifest.encoder_trained_on(config.encoder)
        parts = splits.partition(
            data, config.held_out, seed, groups, needs_validation=True, before=before
        )
        if not parts.validation:
            raise UsageError(
                f"Every class in {data.name} has one image, or only ones that `encoder` was "
                "trained on, so none can be held out for validation. Add images, or a val/ folder."
            )
        if unlabeled := len(parts.train) - len(parts.train.labeled()):
            log.info(f"Not used, as they are in no class subfolder: {unlabeled:,} images")
        parts = parts._replace(train=parts.train.labeled())
        if limit := config.per_class:
            parts = parts._replace(train=splits.per_class(parts.train, limit, seed))
            if short := int(np.sum(np.bincount(parts.train.labels) < limit)):
                log.info(f"{short:,} classes have fewer than {limit:,} images left to train on.")
        if ratio := config.imbalance:
            # Held-out images that give the final score must all stay.
            pool = data.splits["train"].labeled() if parts.test and not limit else parts.train
            parts = imbalance.long_tailed(parts, pool, data.class_names, ratio, seed)
        imbalance.report_unvalidated(parts, data.class_names)

        self.splits, self.train, self.watched = parts, parts.train, parts.validation
        self.scored = parts.test or parts.validation
        self.scored_on = parts.describe_scored(len(self.scored))
        self.counts = np.bincount(self.train.labels, minlength=len(data.class_names))
        balance = config.balance or imbalance.default_balance(self.counts, "drw")
        self.config = with_distinct_transforms(config.replace(balance=balance), self.train)

    def with_recipe(self) -> ClassificationConfig:
        warmup = 0.025 * (
            "ldam" in self.config.balance
        )  # its large first gradients do lasting harm
        return defaults.classification(self.config, self.is_pretrained, warmup)

    def model(self) -> Classifier:
        kind, names = self.config.balance, self.data.class_names
        # For drw, the step is set once the run's length is known.
        balance = Balance(self.counts.tolist(), "ldam" in kind, 0 if kind == "weights" else None)
        return building.method(
            self.config,
            initial_encoder.make(self.config),
            num_classes=len(names),
            class_names=names,
            balance=None if kind == "none" else balance,
        )

    def evaluator(self, model: Classifier) -> "_Evaluator":
        return _Evaluator(self, model)


class _Hits(NamedTuple):
    by_head: dict[str, np.ndarray]  # per image
    labels: np.ndarray
    weights: np.ndarray  # of each image, in choices and verdicts
    collapse_metrics: dict[str, float]


class _Evaluator(Evaluator[Classification]):
    """Chooses the head on validation images. A balanced model is scored by balanced accuracy."""

    most_at_start = 2000  # a new head can only guess

    def __init__(self, task: Classification, model: Classifier) -> None:
        self._sample = task.train.sample(256, task.config.seed)
        self._augment = building.augment(task.config)
        self._logits = Batched(model.infer_all, task.config)
        self._features = Batched(model.encoder, task.config)
        super().__init__(task, model)

    @property
    def head(self) -> str:
        """The best on validation images. A tie goes to the cheapest."""
        hits, weights = self.latest.by_head, self.latest.weights
        return max(hits, key=lambda head: np.mean(hits[head] * weights))

    def measure(self, images: Dataset) -> _Hits:
        predictions, labels = (
            self._logits(images, lambda logits: logits.argmax(axis=1)),
            images.labels,
        )
        hits = {head: 1.0 * (predictions[head] == labels) for head in self.model.heads}
        weights = metrics.balancing_weights(labels) if self.model.balance else np.ones(len(labels))
        # On training images, since one or two held-out ones would always look collapsed.
        return _Hits(hits, labels, weights, scoring.collapse_metrics(self._features(self._sample)))

    def scores(self, measured: _Hits) -> Scores:
        hits, labels = measured.by_head[self.head], measured.labels
        values = {"accuracy": float(hits.mean())}
        values["balanced"] = float(np.mean(hits * metrics.balancing_weights(labels)))
        values |= {head: float(each.mean()) for head, each in measured.by_head.items()}
        values |= measured.collapse_metrics
        return Scores(values, hits * measured.weights, over_chance(hits, labels))

    def training_batches(self) -> Iterator[np.ndarray]:
        sample = self._sample
        return (self._augment(sample[i::4].centres()) for i in range(min(4, len(sample))))

    def guesses(self) -> list[Scores]:
        return [Scores({}, self.final.weights * (self.final.labels == self.task.counts.argmax()))]

    def details(self) -> dict[str, Any]:
        hits, names = self.final.by_head[self.head], self.model.class_names
        recalls = zip(
            metrics.recalls(hits, self.final.labels, names), self.task.counts, strict=True
        )
        return {
            "validation": self.scores(self.latest).values,
            "classes": [each | {"trained_on": int(count)} for each, count in recalls],
            "balance": self.config.balance,
            "head": self.head,
            "passes_per_image": self.model.passes(self.head),
            "transforms_not_told_apart": self._not_told_apart(),
        }

    def save(self) -> dict[str, np.ndarray]:
        config, names = self.config, list(self.model.class_names)
        logits, most = self._logits, min(2000, 2**23 // len(names))
        validation, shown = self.task.watched.sample(most, 0), self.task.scored.sample(most, 0)
        by_head = {k: calibration.fit(v, validation.labels) for k, v in logits(validation).items()}
        description, data = f"the run's own {config.method} classifier", config.data
        about = Metadata(
            description,
            names,
            self.head,
            by_head,
            sources.lasting_name(data),
            False,
            config.padding,
        )
        familiar = Familiar.of(self._features, self.task.watched, self.task.train)
        models.save_own_classifier(self.model, about, config.input, Path(config.run_dir), familiar)
        probabilities = calibration.probabilities(
            logits(shown)[self.head] / about.temperature, False
        )
        errors = pictures.errors(shown, shown.labels, probabilities, names)
        return pictures.views(self._sample, [self._augment]) | errors

    def _not_told_apart(self) -> list[str]:
        if not isinstance(model := self.model, SLA):
            return []
        evidence = Batched(lambda x: ops.logsumexp(model.forward(x, False)[1], axis=2), self.config)
        evidence_bmm = evidence(self.task.watched.sample(1000, seed=0))  # summed over the classes
        return [str(model.transforms[j]) for j in scoring.taken_for_the_original(evidence_bmm)]


def with_distinct_transforms(config: C, images: Dataset) -> C:
    """Drops the transforms that repeat others on this data."""
    if not isinstance(own := config.method_settings, TransformSettings | EpisodeSettings):
        return config
    if config.is_sound and isinstance(own, TransformSettings) and "transforms" not in config.given:
        config = config.replace(method_settings=(own := own.replace(transforms="sound")))
    members = transform_sets.members(own.transforms)
    transforms.checked(members, config.shape)
    if config.turn and any(transform_sets.parse(each).quarter_turns for each in members):
        raise UsageError("`turn` would hide the rotations of `transforms`. Leave it out.")
    sample = images.sample(max(2**20 // images.store.side**2, 16), seed=0).centres()
    repeats = [members[j] for j in transforms.repeats(members, sample)]
    if not repeats:
        return config
    kept = [member for member in members if member not in repeats]
    outcome = (
        f"Training with {','.join(kept)}."
        if len(kept) > 1
        else "What is left is ordinary training; try `transforms=rotation`."
    )
    log.info(
        f"These images cannot tell {','.join(repeats)} from other transforms, as happens with "
        f"colour orders on gray images. {outcome}"
    )
    return config.replace(method_settings=own.replace(transforms=",".join(kept)))
