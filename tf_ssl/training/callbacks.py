"""The callbacks of a run: timing its steps, ending it on time, and recording its progress."""

import json
import math
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_ssl.core import storage
from tf_ssl.core.budget import Budget
from tf_ssl.core.messages import duration_text, log, progress_bar
from tf_ssl.training import workers

# The first step traces the graph, and the next few fill caches.
_WARM_UP_STEPS = 3
# How far a run may lag at its start, as a share of its time; this shrinks to 0 at the deadline.
_GRACE = 0.1
_LOG_EVERY, _BAD_STEPS_ALLOWED = 20, 10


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


class TimeLimit(keras.callbacks.Callback):
    """Ends a schedule of `steps` within `budget`, even if the machine slows.

    A run that falls behind skips steps of the schedule, by advancing the optimizer's count, which
    the learning rate and BYOL's target follow. A step is `parts` batches. Only the time
    from the end of the first counts, if `budget` is a number of seconds.
    """

    checkpoint_key, remembered = "Timetable", ("_batches", "skipped")

    def __init__(self, steps: int, budget: Budget | float = math.inf, parts: int = 1) -> None:
        super().__init__()
        self.steps, self._budget, self._parts = steps, budget, parts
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
        if batch == 0:
            self._rest = Budget(
                self._budget.left if isinstance(self._budget, Budget) else self._budget
            )
        self._batches += 1
        if self._rest.seconds < math.inf and not self.is_within_a_step:
            used = self._rest.spent / max(self._rest.seconds, 1)
            used = workers.largest(self.model.distribute_strategy, used)
            due = min(int(self.steps * (used - _GRACE) / (1 - _GRACE)), self.steps)
            if due > self.position:
                self.model.optimizer.iterations.assign_add(due - self.position)
                self.skipped += due - self.position
        self.model.stop_training |= self.batches_left <= 0


class MetricsLog:
    """Appends to `metrics.jsonl`, and gives TensorBoard the same. Only the chief's writes."""

    checkpoint_key, remembered = "MetricsLog", ("length",)

    def __init__(self, run_dir: Path, writes: bool) -> None:
        self._path, self._board_folder = run_dir / "metrics.jsonl", run_dir / "tensorboard"
        self._writes, self._length = writes, 0

    @property
    def length(self) -> int:
        """In bytes, all of which are on the disk by the time that this returns."""
        if self._writes:
            storage.sync(self._path)
        return self._length

    @length.setter
    def length(self, length: int) -> None:
        self._length = length

    def start(self) -> None:
        """Drops whatever was logged after the checkpoint that set `length`."""
        if not self._writes:
            return
        self._path.touch()
        kept = self._path.read_bytes()[: self._length]
        kept = kept[: kept.rfind(b"\n") + 1]  # a copy of a running run can be shorter
        os.truncate(self._path, len(kept))
        self._length = len(kept)
        shutil.rmtree(self._board_folder, ignore_errors=True)
        self._board = tf.summary.create_file_writer(str(self._board_folder), max_queue=1000)
        for line in map(json.loads, kept.splitlines()):
            self._show(line.pop("kind"), line.pop("step"), line)
        self._board.flush()

    def write(self, kind: str, step: int, values: Mapping[str, float]) -> None:
        if not self._writes:
            return
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._path.open("ab") as file:
            file.write(json.dumps({"kind": kind, "step": step, **finite}).encode() + b"\n")
            self._length = file.tell()
        self._show(kind, step, finite)
        self._board.flush()

    def _show(self, kind: str, step: int, values: Mapping[str, float | None]) -> None:
        with self._board.as_default(step):
            for name, value in values.items():
                tf.summary.scalar(f"{kind}/{name}", math.nan if value is None else value)


class Progress(keras.callbacks.Callback):
    """Shows a bar and logs the loss. Stops the run if the loss stays non-finite."""

    checkpoint_key, remembered = "Progress", ("_bad_steps",)

    def __init__(
        self,
        metrics: MetricsLog,
        timer: StepTimer,
        limit: TimeLimit,
        batch_size: int,
        estimated: bool,
    ) -> None:
        super().__init__()
        self._metrics, self._timer, self._batch_size = metrics, timer, batch_size
        self._limit, self._estimated = limit, estimated
        self._bad_steps = 0  # in a row, up to now

    @property
    def is_finite(self) -> bool:
        return not self._bad_steps

    @property
    def first_bad_step(self) -> int:
        return self._limit.steps_done - max(self._bad_steps - 1, 0)

    def on_train_begin(self, logs: Any = None) -> None:
        self._bar = progress_bar(
            in_logs=True,
            total=self._limit.steps,
            initial=self._limit.position,
            bar_format="{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}",
        )

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._limit.is_within_a_step:
            return
        step, position = self._limit.steps_done, self._limit.position
        total = self._limit.steps
        images_per_second = self._batch_size / self._timer.seconds_per_step
        left = duration_text((total - position) * self._timer.seconds_per_step)
        self._bar.set_postfix_str(
            f"loss {logs['loss']:.3f}, {images_per_second:,.0f} images/s, {left} left",
            refresh=False,
        )
        self._bar.update(position - self._bar.n)
        if not self._estimated and (self._timer.seconds > 2 or position == total):
            log.info(
                f"At {images_per_second:,.0f} images/s, the remaining steps take about {left}."
            )
            self._estimated = True

        self._bad_steps = 0 if math.isfinite(logs["loss"]) else self._bad_steps + 1
        self.model.stop_training |= self._bad_steps >= _BAD_STEPS_ALLOWED
        if step % _LOG_EVERY == 0 or position == total or self._bad_steps:
            rate = float(self.model.optimizer.learning_rate)
            speed = {"learning_rate": rate, "images_per_second": images_per_second}
            self._metrics.write("train", step, {**logs, **speed})
            self.model.reset_metrics()  # so that each line is the mean since the last

    def on_train_end(self, logs: Any = None) -> None:
        self._bar.close()
