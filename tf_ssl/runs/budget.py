"""Turns minutes into steps, by timing a trial on a model that is thrown away, and keeps to them."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

# The first step traces the graph, and the next few fill caches.
_WARM_UP_STEPS = 3
# For the drift in speed between the trial and the run.
_MARGIN = 0.04
# How far a run may lag at its start, as a share of its time; this shrinks to 0 at the deadline.
_GRACE = 0.1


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
        if batch >= _WARM_UP_STEPS:
            self.steps += 1
            self.seconds += self._latest


class Pace(NamedTuple):
    seconds_to_start: float  # building the model and tracing its step
    seconds_per_step: float

    def steps_in(self, seconds: float) -> int:
        return int((seconds - self.seconds_to_start) * (1 - _MARGIN) / self.seconds_per_step)

    def seconds_for(self, steps: int) -> float:
        return self.seconds_to_start + steps * self.seconds_per_step


def measure(train: Callable[[Sequence[keras.callbacks.Callback]], Any], minutes: float) -> Pace:
    """Runs `train` with callbacks that time it and stop it; longer runs get a longer trial."""
    timer, began = StepTimer(), time.perf_counter()
    trial_seconds = min(max(0.015 * 60 * minutes, 1), 30)

    class Stop(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            self.model.stop_training = timer.seconds >= trial_seconds

    train([timer, Stop()])
    return Pace(time.perf_counter() - began - timer.seconds, timer.seconds_per_step)


class Timetable(keras.callbacks.Callback):
    """Ends a schedule of `steps` by `deadline`, a `time.monotonic()`, even if the machine slows.

    A run that falls behind skips steps of the schedule, by advancing the optimizer's count, which
    the learning rate and BYOL's target follow.
    """

    def __init__(self, steps: int, deadline: float = math.inf) -> None:
        super().__init__()
        self.steps, self._deadline = steps, deadline
        self.position = self.skipped = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        now = time.monotonic()
        if batch == 0:
            self._began = now
        self.position += 1
        used = (now - self._began) / max(self._deadline - self._began, 1)
        due = min(int(self.steps * (used - _GRACE) / (1 - _GRACE)), self.steps)
        if due > self.position:
            self.model.optimizer.iterations.assign_add(due - self.position)
            self.skipped += due - self.position
            self.position = due
        self.model.stop_training |= self.position >= self.steps
