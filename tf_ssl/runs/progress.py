"""Watches the steps of a run: their speed, their loss, and whether it is finite."""

import math
import sys
from typing import Any

import keras
from tqdm import tqdm

from tf_ssl.runs.budget import StepTimer, Timetable
from tf_ssl.runs.log import MetricsLog
from tf_ssl.runs.messages import duration_text, say

_LOG_EVERY = 20
_BAD_STEPS_ALLOWED = 10


class Progress(keras.callbacks.Callback):
    """Shows a bar and logs the loss. Stops the run if the loss stays non-finite."""

    checkpoint_key, remembered = "Progress", ("_bad_steps",)

    def __init__(
        self,
        log: MetricsLog,
        timer: StepTimer,
        timetable: Timetable,
        batch_size: int,
        estimated: bool,
    ) -> None:
        super().__init__()
        self._log, self._timer, self._batch_size = log, timer, batch_size
        self._timetable, self._estimated = timetable, estimated
        self._bad_steps = 0  # in a row, up to now

    @property
    def is_well(self) -> bool:
        return not self._bad_steps

    @property
    def first_bad_step(self) -> int:
        return self._timetable.steps_done - max(self._bad_steps - 1, 0)

    def on_train_begin(self, logs: Any = None) -> None:
        # In a log file every refresh stays, so there they are rare.
        self._bar = tqdm(
            total=self._timetable.steps,
            initial=self._timetable.position,
            bar_format="{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}",
            mininterval=0.2 if sys.stderr.isatty() else 30,
            maxinterval=60,
            miniters=1,
            leave=False,
        )

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._timetable.is_within_a_step:
            return
        step, position = self._timetable.steps_done, self._timetable.position
        total = self._timetable.steps
        images_per_second = self._batch_size / self._timer.seconds_per_step
        left = duration_text((total - position) * self._timer.seconds_per_step)
        self._bar.set_postfix_str(
            f"loss {logs['loss']:.3f}, {images_per_second:,.0f} images/s, {left} left",
            refresh=False,
        )
        self._bar.update(position - self._bar.n)
        if not self._estimated and (self._timer.seconds > 2 or position == total):
            say(f"At {images_per_second:,.0f} images/s, the remaining steps take about {left}.")
            self._estimated = True

        self._bad_steps = 0 if math.isfinite(logs["loss"]) else self._bad_steps + 1
        self.model.stop_training |= self._bad_steps >= _BAD_STEPS_ALLOWED
        if step % _LOG_EVERY == 0 or position == total or self._bad_steps:
            rate = float(self.model.optimizer.learning_rate)
            speed = {"learning_rate": rate, "images_per_second": images_per_second}
            self._log.write("train", step, {**logs, **speed})
            self.model.reset_metrics()  # so that each line is the mean since the last

    def on_train_end(self, logs: Any = None) -> None:
        self._bar.close()
