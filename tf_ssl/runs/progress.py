"""Callbacks that watch the steps of a run: their speed, their loss, and whether it is finite."""

import math
import sys
import time
from typing import Any

import keras
from tqdm import tqdm

from tf_ssl.runs.log import MetricsLog, duration_text, say

# The first step traces the graph, and the next few fill caches.
WARM_UP_STEPS = 3
_LOG_EVERY = 20
_BAD_STEPS_ALLOWED = 10


class StepTimer(keras.callbacks.Callback):
    """Times the steps after warm-up. Callbacks that follow it in the list are not counted."""

    def __init__(self) -> None:
        super().__init__()
        self.steps, self.seconds = 0, 0.0
        self._latest = math.nan

    @property
    def seconds_per_step(self) -> float:
        return self.seconds / self.steps if self.steps else self._latest

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._latest = time.perf_counter() - self._began
        if batch >= WARM_UP_STEPS:
            self.steps += 1
            self.seconds += self._latest


class Progress(keras.callbacks.Callback):
    """Shows a bar and logs the loss. Stops the run if the loss stays non-finite."""

    def __init__(self, log: MetricsLog, timer: StepTimer, batch_size: int, estimated: bool) -> None:
        super().__init__()
        self._log, self._timer, self._batch_size = log, timer, batch_size
        self._estimated = estimated
        self.bad_steps = 0  # in a row, up to now
        self.steps_done = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.steps_done = step = batch + 1
        total = self.params["steps"]
        if step == 1:
            # In a log file every refresh stays, so there they are rare.
            self._bar = tqdm(
                total=total,
                bar_format="{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}",
                mininterval=0.2 if sys.stderr.isatty() else 30,
                maxinterval=60,
                miniters=1,
                delay=0.01,
                leave=False,
            )
        images_per_second = self._batch_size / self._timer.seconds_per_step
        left = duration_text((total - step) * self._timer.seconds_per_step)
        self._bar.set_postfix_str(
            f"loss {logs['loss']:.3f}, {images_per_second:,.0f} images/s, {left} left",
            refresh=False,
        )
        self._bar.update()
        if not self._estimated and (self._timer.seconds > 2 or step == total):
            say(f"At {images_per_second:,.0f} images/s, the remaining steps take about {left}.")
            self._estimated = True

        self.bad_steps = 0 if math.isfinite(logs["loss"]) else self.bad_steps + 1
        self.model.stop_training |= self.bad_steps >= _BAD_STEPS_ALLOWED
        if step % _LOG_EVERY == 0 or step == total or self.bad_steps:
            rate = float(self.model.optimizer.learning_rate)
            speed = {"learning_rate": rate, "images_per_second": images_per_second}
            self._log.write("train", step, {**logs, **speed})
            self.model.reset_metrics()  # so that each line is the mean since the last

    def on_train_end(self, logs: Any = None) -> None:
        self._bar.close()
