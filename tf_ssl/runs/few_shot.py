"""A run that learns from episodes, and is judged on classes that it has never seen."""

from pathlib import Path
from typing import Any

import numpy as np

from tf_ssl.data import leaks
from tf_ssl.data.groups import Groups
from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.listing import names_text
from tf_ssl.data.sampling import Episode
from tf_ssl.data.sources import Decoded
from tf_ssl.data.splits import Parts, per_class
from tf_ssl.errors import UsageError
from tf_ssl.evaluation import episodes, scoring
from tf_ssl.evaluation.features import Frozen
from tf_ssl.evaluation.verdict import Scores, verdict
from tf_ssl.methods.few_shot import ProtoNet
from tf_ssl.methods.support import Learner
from tf_ssl.report import pictures
from tf_ssl.runs import assembly, defaults, export, starts
from tf_ssl.runs.best import Best
from tf_ssl.runs.classification import distinct_transforms
from tf_ssl.runs.defaults import Values
from tf_ssl.runs.messages import say
from tf_ssl.runs.new_classes import fit_for_episodes, groups_of, report_groups, taught_classes
from tf_ssl.runs.taught import taught_to

_EPISODES, _QUERIES, _MOST_PER_CLASS = 200, 15, 100  # in the run's own scores


class FewShot:
    """A `Job`. The splits of `data` have no class in common."""

    def __init__(self, data: Decoded, values: Values) -> None:
        names, self.episode = data.class_names, Episode.of(values)._replace(queries=_QUERIES)
        self.groups, train = Groups(values["group_by"], names), data.splits["train"]
        self.train = fit_for_episodes(train, names, Episode.of(values), "training")
        taught, held, copied = taught_to(values["encoder"]), {}, train.digests[:0]
        for name, words in (("val", "validation"), ("test", "test")):
            held[name] = images = data.splits.get(name, train[:0])
            if images:
                is_taught = np.isin(images.digests, taught.digests)
                old = taught_classes(images.labels, is_taught)
                known = [names[label] for label in old]
                _report_known(known, len(np.unique(images.labels)), self.episode.ways, name)
                is_copy = leaks.find(images, Groups("none"), train, before=taught).any
                copied = np.append(copied, images.digests[is_copy])
                images = images[~is_copy & ~np.isin(images.labels, old)]
                held[name] = fit_for_episodes(images, names, self.episode, words, ignored=known)
        if values["keep_best"] and not held["val"]:
            raise UsageError("--keep_best needs validation classes. Add a val/ folder of some.")
        self.parts = Parts(self.train, held["val"], held["test"], copied, 0, False, self.groups, [])
        most = max(_MOST_PER_CLASS, self.episode.shots + _QUERIES)
        self.scored = per_class(held["test"] or held["val"], most, 0)
        self.watched = per_class(held["val"], most, 0) if held["test"] else self.scored
        kind = "test" if held["test"] else "held-out"
        self.scored_on = (
            f"{_EPISODES} {self.episode.ways}-way {self.episode.shots}-shot episodes of "
            f"{len(np.unique(self.scored.labels)):,} {kind} classes"
        )
        self.classes_used = [names[i] for i in np.union1d(self.train.labels, held["val"].labels)]
        report_groups(self.scored, self.groups, names, self.episode.shots)
        self.settled: dict[str, Any] = {"transforms": distinct_transforms(self.train, values)}

    def defaults(self, values: Values, on_gpu: bool, is_trained: bool) -> dict[str, Any]:
        return defaults.few_shot(values, is_trained)

    def model(self, values: Values) -> ProtoNet:
        return assembly.method(values, starts.encoder(values, any_size=False))

    def judge(self, model: ProtoNet, values: Values) -> "_Judge":
        return _Judge(self, model, values)


def _report_known(known: list[str], classes: int, ways: int, split: str) -> None:
    if known and classes - len(known) < ways:
        raise UsageError(
            f"--encoder was taught {len(known):,} of the {classes:,} {split} classes, so too few "
            f"are new to it. Put {ways} new ones in {split}/, or start from a run without labels."
        )
    if known:
        say(f"Left out of the {split} classes, as --encoder was taught them: {names_text(known)}")


class _Judge:
    def __init__(self, job: FewShot, model: ProtoNet, values: Values) -> None:
        self._job, self._model, self._values = job, model, values
        self._learner, size = Learner(model.solver, list(model.transforms)), values["image_size"]
        features = episodes.under_transforms(model.encoder, self._learner, size)
        self._frozen, self._augment = (
            Frozen(features, size, values["centre_crop"]),
            assembly.augment(values),
        )
        self.final_share = 0.5
        self.best = Best(model, values["keep_best"])
        self._start = self._score(job.scored)
        self.before = self._score(job.watched) if job.watched and job.parts.test else self._start
        sample = job.train.sample(256, values["seed"])
        batches = (self._augment(sample[i::4].centres()) for i in range(4))
        with scoring.statistics_of(batches, model.encoder):
            self._start_with_statistics = self._score(job.scored)

    def progress(self) -> Scores:
        scores = self._score(self._job.watched or self._job.scored)
        self.best.note(scores.values["accuracy"], self._model.steps_done)
        return scores

    def conclude(self) -> dict[str, Any]:
        self.best.restore()
        after = self._score(self._job.scored)
        return {
            "before": self._start.values,
            "after": after.values,
            "verdict": verdict(after, [self._start, self._start_with_statistics]),
            "weights_of_step": self.best.step,
            "classes_used": self._job.classes_used,
            "scale": float(self._model.scale.numpy()),
        }

    def export(self, run_dir: Path) -> None:
        export.save_encoder(self._model.encoder, self._values, run_dir)

    def pictures(self) -> dict[str, np.ndarray]:
        return pictures.views(self._job.train, [self._augment])

    def _score(self, images: ImageSet) -> Scores:
        features, groups = self._frozen(images), groups_of(images, self._job.groups)
        episode = self._job.episode
        usual, one_shot = (
            episodes.accuracies(features, images.labels, self._learner, each, _EPISODES, 0, groups)
            for each in (episode, episode._replace(shots=1))
        )
        values = {"accuracy": float(usual.mean()), "one_shot": float(one_shot.mean())}
        return Scores(values | scoring.health(features[:, 0]), usual, usual - 1 / episode.ways)
