"""A run that learns without labels, and is judged by what its features can do."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tf_ssl.data import splits
from tf_ssl.data.groups import Groups
from tf_ssl.data.sources import Decoded
from tf_ssl.errors import UsageError
from tf_ssl.evaluation import scoring
from tf_ssl.evaluation.features import Frozen
from tf_ssl.evaluation.verdict import Scores, verdict
from tf_ssl.methods.method import Method
from tf_ssl.networks.encoders import batch_norms
from tf_ssl.report import pictures
from tf_ssl.runs import assembly, defaults, export, starts
from tf_ssl.runs.best import Best
from tf_ssl.runs.defaults import Values
from tf_ssl.runs.messages import say
from tf_ssl.runs.taught import taught_to

_MOST_SCORED = 10_000  # in the bank, and among the queries
_MOST_MATCHED = 500


class Pretraining:
    """A `Job`."""

    def __init__(self, data: Decoded, labeled: Decoded | None, values: Values) -> None:
        seed = values["split_seed"]
        # A labelled set is small, and its size limits the score's precision.
        share = values.get("held_out", 0.5 if labeled else 0.2)
        self.settled: dict[str, Any] = {"held_out": share}
        groups = Groups(values["group_by"], (labeled or data).class_names)
        self.parts = parts = splits.partition(
            labeled or data,
            share,
            seed,
            groups,
            needs_validation=values["keep_best"],
            taught=taught_to(values["encoder"]),
        )
        self.train = parts.train
        if labeled:
            if not (parts.validation or parts.test):
                raise UsageError(
                    f"--labeled={labeled.name} has nothing to score on. It needs two or more "
                    "class subfolders, with at least two images in each."
                )
            self.train = data.splits["train"]
            for scored in (parts.validation, parts.test):
                self.train = splits.apart_from(self.train, scored, parts.groups)
            if left_out := len(data.splits["train"]) - len(self.train):
                say(f"Not trained on, being scored or in a group that is: {left_out:,} images")
        self.bank = parts.train.labeled().sample(_MOST_SCORED, seed)
        self.final = (parts.test or parts.validation).sample(_MOST_SCORED, seed)
        self.watched = parts.validation.sample(_MOST_SCORED, seed) if parts.test else self.final
        self.watched = self.watched or self.final
        if values["keep_best"] and parts.test and not parts.validation:
            raise UsageError(
                "Choosing the best weights needs validation images, and every training class has "
                "one image. Add images or a val/ folder, or give --nokeep_best."
            )
        self.scored = self.final or self.train
        self.scored_on = "training images, without labels"
        if self.final:
            self.scored_on = parts.describe_scored(len(self.final))

    def defaults(self, values: Values, on_gpu: bool, is_trained: bool) -> dict[str, Any]:
        return defaults.pretraining(values, on_gpu, is_trained)

    def model(self, values: Values) -> Method:
        encoder = starts.encoder(values, any_size=values["view_size"] != values["image_size"])
        if values["freeze_batch_norm"]:
            for norm in batch_norms(encoder):
                norm.trainable = False
        return assembly.method(values, encoder)

    def judge(self, model: Method, values: Values) -> "_Judge":
        return _Judge(self, model, values)


class _Judge:
    def __init__(self, job: Pretraining, model: Method, values: Values) -> None:
        self._encoder, self._size = model.encoder, values["image_size"]
        self._model, self._values, self._shown = model, values, job.train
        frozen = Frozen(model.encoder, self._size, values["centre_crop"])
        self._final: Callable[[], Scores]
        if job.final:
            self._final = functools.partial(scoring.with_labels, frozen, job.bank, job.final)
        else:
            images = job.train.sample(_MOST_SCORED, values["seed"])
            matched = images.sample(_MOST_MATCHED, values["seed"])
            views = [
                np.concatenate([*scoring.views_of(matched, view)])
                for view in assembly.views(self._size, values)
            ]
            self._final = functools.partial(scoring.without_labels, frozen, images, views)
        self._watched = self._final
        if job.watched is not job.final:
            self._watched = functools.partial(scoring.with_labels, frozen, job.bank, job.watched)

        self._start = self._final()
        self.before = self._latest = (
            self._start if self._watched is self._final else self._watched()
        )
        self.final_share = 0.5
        self.best = Best(model.encoder, values["keep_best"])
        self._note_if_best()
        sample = job.train.sample(256, values["seed"])
        batches = (
            b
            for view in assembly.views(values["view_size"], values)
            for b in scoring.views_of(sample, view)
        )
        with scoring.statistics_of((b.astype(np.float32) for b in batches), model.encoder):
            self._start_with_statistics = self._final()

    def progress(self) -> Scores:
        self._latest = self._watched()
        self._note_if_best()
        return self._latest

    def _note_if_best(self) -> None:
        score = -1.0 if self._latest.collapsed else float(self._latest.per_image.mean())
        self.best.note(score, self._model.steps_done)

    def conclude(self) -> dict[str, Any]:
        is_scored = not self.best.restore() and self._watched is self._final
        after = self._latest if is_scored else self._final()
        return {
            "before": self._start.values,
            "before_with_statistics": self._start_with_statistics.values,
            "after": after.values,
            "verdict": verdict(after, [self._start, self._start_with_statistics]),
            "weights_of_step": self.best.step,
        }

    def export(self, run_dir: Path) -> None:
        if self._values["freeze_batch_norm"]:  # that was for this run alone
            for norm in batch_norms(self._encoder):
                norm.trainable = True
        export.save_encoder(self._encoder, self._values, run_dir)

    def pictures(self) -> dict[str, np.ndarray]:
        return pictures.views(self._shown, assembly.views(self._values["view_size"], self._values))
