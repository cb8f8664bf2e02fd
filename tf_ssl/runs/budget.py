"""Turns minutes into steps, by timing a short trial on a model that is then thrown away."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras

from tf_ssl.runs.progress import StepTimer

# For the drift in speed between the trial and the run.
_MARGIN = 0.03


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
