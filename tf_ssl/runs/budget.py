"""Turns minutes into steps, by timing a trial on a model that is thrown away, and keeps to them."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from tf_ssl.methods import workers

# The first step traces the graph, and the next few fill caches.
_WARM_UP_STEPS = 3
# For the drift in speed between the trial and the run.
_MARGIN = 0.04
# How far a run may lag at its start, as a share of its time; this shrinks to 0 at the deadline.
_GRACE = 0.1


class StepTimer(keras.callbacks.Callback):
    """Times steps of `parts` batches, after warm-up. Later callbacks in the list do not count."""

    checkpoint_key, remembered = "StepTimer", ("batches", "seconds", "_latest")

    def __init__(self, parts: int = 1) -> None:
        super().__init__()
        self._parts, self.batches, self.seconds = parts, 0, 0.0
        self._latest = math.nan

    @property
    def seconds_per_step(self) -> float:
        return self._parts * (self.seconds / self.batches if self.batches else self._latest)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._latest = time.perf_counter() - self._began
        if batch >= _WARM_UP_STEPS:
            self.batches += 1
            self.seconds += self._latest


class Pace(NamedTuple):
    seconds_to_start: float  # building the model and tracing its step
    seconds_per_step: float

    def steps_in(self, seconds: float) -> int:
        return int((seconds - self.seconds_to_start) * (1 - _MARGIN) / self.seconds_per_step)

    def seconds_for(self, steps: int) -> float:
        return self.seconds_to_start + steps * self.seconds_per_step


def measure(train: Callable[[Sequence[Any]], Any], minutes: float, parts: int) -> Pace:
    """Runs `train` with callbacks that time it and stop it; longer runs get a longer trial."""
    timer, began = StepTimer(parts), time.perf_counter()
    trial_seconds = min(max(0.015 * 60 * minutes, 1), 30)

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            seconds = workers.largest(self.model.distribute_strategy, timer.seconds)
            self.model.stop_training = seconds >= trial_seconds

    train([timer, Stop()])
    return Pace(time.perf_counter() - began - timer.seconds, timer.seconds_per_step)


class Timetable(keras.callbacks.Callback):
    """Ends a schedule of `steps` by `deadline`, a `time.monotonic()`, even if the machine slows.

    A run that falls behind skips steps of the schedule, by advancing the optimizer's count, which
    the learning rate and BYOL's target follow. A step is `parts` batches. With `seconds`, the
    deadline is at most that long after the first.
    """

    checkpoint_key, remembered = "Timetable", ("_batches", "skipped")

    def __init__(
        self, steps: int, deadline: float = math.inf, parts: int = 1, seconds: float = math.inf
    ) -> None:
        super().__init__()
        self.steps, self._deadline, self._parts, self._seconds = steps, deadline, parts, seconds
        self._batches = self.skipped = 0

    @property
    def steps_done(self) -> int:
        return self._batches // self._parts

    @property
    def position(self) -> int:
        return self.steps_done + self.skipped

    @property
    def batches_left(self) -> int:
        return (self.steps - self.skipped) * self._parts - self._batches

    @property
    def is_within_a_step(self) -> bool:
        return self._batches % self._parts > 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        now = time.monotonic()
        if batch == 0:
            self._began, self._deadline = now, min(self._deadline, now + self._seconds)
        self._batches += 1
        if self._deadline < math.inf and not self.is_within_a_step:
            used = (now - self._began) / max(self._deadline - self._began, 1)
            used = workers.largest(self.model.distribute_strategy, used)
            due = min(int(self.steps * (used - _GRACE) / (1 - _GRACE)), self.steps)
            if due > self.position:
                self.model.optimizer.iterations.assign_add(due - self.position)
                self.skipped += due - self.position
        self.model.stop_training |= self.batches_left <= 0
