"""Takes a model's training steps: for runs, for fine-tuning and for the trials of a search."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_ssl.core.errors import Stopped, UsageError, full_disk_explained
from tf_ssl.core.keras_compat import all_layers
from tf_ssl.data.batching import Batches
from tf_ssl.data.dataset import Dataset
from tf_ssl.networks.encoders import batch_norms, momentum_for
from tf_ssl.networks.precision import computing_in
from tf_ssl.runs.config import ClassificationConfig, RunConfig
from tf_ssl.tasks import building
from tf_ssl.tasks.task import Task
from tf_ssl.training import workers
from tf_ssl.training.accumulation import Accumulate
from tf_ssl.training.callbacks import StepTimer
from tf_ssl.training.devices import Devices

_ENDLESS = 1_000_000  # steps
_MARGIN = 0.04  # for the drift in speed between a trial and the run


def new_model(build: Callable[[], Any], config: RunConfig, devices: Devices) -> Any:
    keras.utils.set_random_seed(config.seed)
    with devices.strategy.scope():
        model = build()
    freeze_batch_norm(model, config, True)
    return model


def freeze_batch_norm(model: Any, config: RunConfig, is_frozen: bool) -> None:
    for norm in batch_norms(model.encoder) if config.freeze_batch_norm else ():
        norm.trainable = not is_frozen


def compile(model: Any, config: RunConfig, devices: Devices, steps: int) -> None:
    """Prepares `model` for a schedule of `steps`."""
    with devices.strategy.scope():
        optimizer = building.optimizer(config, steps)
        if config.accumulate > 1:
            optimizer = Accumulate(optimizer, config.accumulate)
        model.compile(optimizer, jit_compile=config.xla and devices.uses_xla and model.supports_jit)
    if devices.on_gpu and can_repeat_exactly(model):
        tf.config.experimental.enable_op_determinism()
    # With Keras's momentum, a short run would be scored with the statistics that it began with.
    for norm in batch_norms(model.encoder):
        norm.momentum = min(norm.momentum, momentum_for(steps))
    model.pace_encoder(config.encoder_rate, round(config.head_warmup * steps), config.layer_decay)
    if isinstance(config, ClassificationConfig) and config.balance.endswith("drw"):
        model.balance.reweight_from = round(config.reweight_from * steps)


def can_repeat_exactly(model: Any) -> bool:
    """Whether a GPU has deterministic kernels for the step. If not, asking for them would fail.

    It has none for the gradient of a detector's crops, or under XLA for that of max pooling.
    """
    pools = any(isinstance(each, keras.layers.MaxPooling2D) for each in all_layers(model))
    return model.supports_jit and not (model.jit_compile and pools)


def fit(
    model: Any, config: RunConfig, images: Dataset, batches: int, callbacks: Sequence[Any]
) -> None:
    labels = None if model.label_count is None else images.targets
    size = config.batch_size // config.accumulate
    data = Batches(images.windows, len(images), labels, size, episode=model.episode)
    with computing_in(config.precision, model):
        if batches:
            model.fit(data, steps_per_epoch=batches, callbacks=callbacks, verbose=0)


class Pace(NamedTuple):
    seconds_to_start: float  # building the model and tracing its step
    seconds_per_step: float

    def steps_in(self, seconds: float) -> int:
        return int((seconds - self.seconds_to_start) * (1 - _MARGIN) / self.seconds_per_step)

    def seconds_for(self, steps: int) -> float:
        return self.seconds_to_start + steps * self.seconds_per_step


def measure_pace(task: Task[Any], minutes: float) -> Pace:
    """Times a model that is thrown away, for long enough to plan `minutes` of training."""
    timer, began = StepTimer(task.config.accumulate), time.perf_counter()
    model = new_model(task.model, task.config, task.devices)

    def stop_in_time(batch: int, logs: Any) -> None:
        seconds = workers.largest(task.devices.strategy, timer.seconds)
        model.stop_training = seconds >= min(max(0.015 * 60 * minutes, 1), 30)

    compile(model, task.config, task.devices, _ENDLESS)
    stop = keras.callbacks.LambdaCallback(on_train_batch_end=stop_in_time)
    fit(model, task.config, task.train, _ENDLESS, [timer, stop])
    return Pace(time.perf_counter() - began - timer.seconds, timer.seconds_per_step)


@contextlib.contextmanager
def failures_explained(folder: Path, devices: Devices, for_less_memory: str) -> Iterator[None]:
    """Turns the failures that TensorFlow reports at length into their cause."""
    try:
        with full_disk_explained(folder):
            yield
    except tf.errors.OpError as error:
        if raised_while_reading := re.search(r"UsageError: (.*)", error.message):
            raise UsageError(raised_while_reading[1]) from error
        if re.search(r"\bOOM\b|[Oo]ut of memory", error.message):  # the second is XLA's
            raise UsageError(f"The batch does not fit in memory. {for_less_memory}") from error
        if workers.count(devices.strategy) > 1:
            cause = error.message.strip().splitlines()[-1][:200]
            raise Stopped(f"Another worker has failed, or cannot be reached ({cause}).") from error
        raise
