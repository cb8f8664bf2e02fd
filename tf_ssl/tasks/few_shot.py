"""A run that learns from episodes, and is scored on classes that it has never seen."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log, names_text
from tf_ssl.data import leaks
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.data.splits import Splits, per_class
from tf_ssl.evaluation import episodes, scoring
from tf_ssl.evaluation.solvers import FewShotHead
from tf_ssl.evaluation.verdict import Scores
from tf_ssl.methods.few_shot import ProtoNet
from tf_ssl.methods.table import MetaOptNetSettings
from tf_ssl.report import pictures
from tf_ssl.runs import manifest, models
from tf_ssl.runs.config import FewShotConfig
from tf_ssl.tasks import building, defaults, initial_encoder, new_classes
from tf_ssl.tasks.classification import with_distinct_transforms
from tf_ssl.tasks.task import Evaluator, Task

_EPISODES, _QUERIES, _MOST_PER_CLASS = 200, 15, 100  # in the run's own scores


class FewShot(Task[FewShotConfig]):
    """The splits of its data have no class in common."""

    def split(self) -> None:
        config, names, train = self.config, self.data.class_names, self.data.splits["train"]
        trained, groups = config.method_settings.episode, Groups(config.group_by, names)
        self.episode = episode = trained._replace(queries=_QUERIES)
        self.train = new_classes.usable_in_episodes(train, names, trained, "training")
        before, held, copied = manifest.encoder_trained_on(config.encoder), {}, train.digests[:0]
        for name, words in (("val", "validation"), ("test", "test")):
            held[name] = images = self.data.splits.get(name, train[:0])
            if images:
                is_trained_on = np.isin(images.digests, before.digests)
                old = new_classes.trained_classes(images.labels, is_trained_on)
                known = [names[label] for label in old]
                _report_known(known, len(np.unique(images.labels)), episode.ways, name)
                is_copy = leaks.find(images, Groups("none"), train, before=before).any
                copied = np.append(copied, images.digests[is_copy])
                images = images[~is_copy & ~np.isin(images.labels, old)]
                held[name] = new_classes.usable_in_episodes(images, names, episode, words, known)
        validation, test = held.values()
        if config.keep_best and not validation:
            raise UsageError("`keep_best` needs validation classes. Add a val/ folder of some.")
        self.splits = Splits(self.train, validation, test, copied, 0, False, groups, [])
        most = max(_MOST_PER_CLASS, episode.shots + _QUERIES)
        self.scored = per_class(test or validation, most, 0)
        self.watched = per_class(validation, most, 0) if test and validation else self.scored
        self.scored_on = (
            f"{_EPISODES} {episode.ways}-way {episode.shots}-shot episodes of "
            f"{len(np.unique(self.scored.labels)):,} {'test' if test else 'held-out'} classes"
        )
        new_classes.report_groups(self.scored, groups, names, episode.shots)
        self.config = with_distinct_transforms(config, self.train)

    def choose_batch_size(self) -> int:
        """Returns a batch of whole episodes that the replicas share evenly."""
        episode = self.config.method_settings.episode.size
        unit = math.lcm(episode, self.devices.replicas) * self.config.accumulate
        size = self.config.batch_size or max(8 * episode // unit * self.devices.on_gpu, 1) * unit
        if size % unit:
            raise UsageError(
                f"`batch_size={size}` must hold whole episodes of {episode} images, shared evenly "
                f"by the devices and parts. Choose a multiple of {unit}."
            )
        return size

    def with_recipe(self) -> FewShotConfig:
        config = defaults.classification(self.config, self.is_pretrained, warmup=0.02)
        own = config.method_settings
        if isinstance(own, MetaOptNetSettings) and config.optimizer == "adamw":
            # Adam moves a weight too slowly to grow the scale from 1 to what these heads need.
            return config.with_defaults(initial_scale=20.0 if own.solver == "ridge" else 10.0)
        return config

    def model(self) -> ProtoNet:
        return building.method(self.config, initial_encoder.make(self.config))

    def evaluator(self, model: ProtoNet) -> "_Evaluator":
        return _Evaluator(self, model)


def _report_known(known: list[str], classes: int, ways: int, split: str) -> None:
    if known and classes - len(known) < ways:
        raise UsageError(
            f"`encoder` was trained on {len(known):,} of the {classes:,} {split} classes, so too "
            f"few are new. Put {ways} new ones in {split}/, or start from a run without labels."
        )
    if known:
        names = names_text(known)
        log.info(f"Left out of the {split} classes, as `encoder` was trained on them: {names}")


class _Evaluator(Evaluator[FewShot]):
    def __init__(self, task: FewShot, model: ProtoNet) -> None:
        self._head = FewShotHead(model.solver, list(model.transforms))
        self._encode = episodes.under_transforms(model.encoder, self._head, task.config)
        self._augment = building.augment(task.config)
        super().__init__(task, model)

    def measure(self, images: Dataset) -> Scores:
        features, episode = self._encode(images), self.task.episode
        groups = new_classes.groups_of(images, self.task.splits.groups)
        usual, one_shot = (
            episodes.accuracies(features, images.labels, self._head, each, _EPISODES, 0, groups)
            for each in (episode, episode._replace(shots=1))
        )
        values = {"accuracy": float(usual.mean()), "one_shot": float(one_shot.mean())}
        values |= scoring.collapse_metrics(features[:, 0])
        return Scores(values, usual, usual - 1 / episode.ways)

    def training_batches(self) -> Iterator[np.ndarray]:
        sample = self.task.train.sample(256, self.config.seed)
        return (self._augment(sample[i::4].centres()) for i in range(4))

    def details(self) -> dict[str, Any]:
        labels = np.union1d(self.task.train.labels, self.task.splits.validation.labels)
        used = [self.task.data.class_names[label] for label in labels]
        return {"classes_used": used, "scale": float(self.model.scale.numpy())}

    def save(self) -> dict[str, np.ndarray]:
        models.save_encoder(self.model.encoder, self.config.input, Path(self.config.run_dir))
        return pictures.views(self.task.train, [self._augment])
