"""Scores a model as it trains."""

from collections.abc import Callable
from typing import Any

import keras

from tf_ssl.evaluation.verdict import Scores
from tf_ssl.report.wording import score_text
from tf_ssl.runs.budget import Timetable
from tf_ssl.runs.job import Judge
from tf_ssl.runs.log import MetricsLog
from tf_ssl.runs.messages import say


class Evaluations(keras.callbacks.Callback):
    """Scores at the end of each of `count` equal parts of the run but the last.

    It first calls `save`, so that a signal need not wait for the score; if that fails, the model is
    not finite and goes unscored.
    """

    checkpoint_key, remembered = "Evaluations", ("_parts_scored",)

    def __init__(
        self,
        judge: Judge,
        log: MetricsLog,
        timetable: Timetable,
        count: int,
        save: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._judge, self._log, self._timetable = judge, log, timetable
        self._count, self._save, self._parts_scored = count, save, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._score_if_due()  # the run may have been stopped while it was scored

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._score_if_due()

    def record(self, step: int, scores: Scores) -> None:
        self._log.write("evaluation", step, scores.values)
        text = ", ".join(f"{name} {score_text(name, v)}" for name, v in scores.values.items())
        alarm = "\nThe features have collapsed: all images look alike to the encoder."
        say(f"Step {step:,}: {text}{alarm if scores.collapsed else ''}")

    def _score_if_due(self) -> None:
        parts_done = self._timetable.position * self._count // self._timetable.steps
        if self._parts_scored < parts_done < self._count and self._save():
            self.record(self._timetable.steps_done, self._judge.progress())
            self._parts_scored = parts_done
