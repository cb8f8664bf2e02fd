"""Trains as `tf_ssl.train` does, less scoring and export. Takes a JSON object of settings."""

import json
import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tf_ssl  # noqa: F401  (it must come before TensorFlow, to turn oneDNN on)

# isort: split
import keras
import tensorflow as tf

from sides.stopwatch import Stopwatch
from tf_ssl.core import messages
from tf_ssl.core.keras_compat import all_layers
from tf_ssl.runs import request
from tf_ssl.tasks import factory, inputs, steps
from tf_ssl.training import devices
from tf_ssl.training.callbacks import MetricsLog, Progress, StepTimer, TimeLimit
from tf_ssl.training.checkpoints import Checkpointing

_STEPS = 100_000
_STEPS_PER_TURN, _FEWEST_TURNS = 10, 10


class Timing(keras.callbacks.Callback):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.stopwatch = Stopwatch(seconds)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.model.stop_training |= self.stopwatch.tick()


class BesideBareSteps(Timing):
    """Takes turns with steps on one fixed batch, so that both meet the same machine."""

    def __init__(self, seconds: float, batch: Any) -> None:
        super().__init__(seconds)
        self._batch, self.ratios, self._turn_began = batch, list[float](), math.nan

    def on_train_begin(self, logs: Any = None) -> None:
        self._bare_step = tf.function(self.model.train_step, autograph=False)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.model.stop_training = self.stopwatch.tick() and len(self.ratios) >= _FEWEST_TURNS
        if batch % _STEPS_PER_TURN == 0:
            began = time.perf_counter()
            for _ in range(_STEPS_PER_TURN):
                self._bare_step(self._batch)
            if batch > _STEPS_PER_TURN:
                self.ratios.append((time.perf_counter() - began) / (began - self._turn_began))
            self._turn_began = time.perf_counter()


def operations_per_image(model: Any) -> int:
    """Counts those of the encoder's convolutions, as direct sums; going back costs two passes."""
    layers = [each for each in all_layers(model.encoder) if isinstance(each, keras.layers.Conv2D)]
    areas = (math.prod(layer.output.shape[1:3]) for layer in layers)
    forward = sum(
        2 * a * math.prod(each.kernel.shape) for a, each in zip(areas, layers, strict=True)
    )
    return forward * {"BYOL": 2 * 4, "SimCLR": 2 * 3, "SLA": 4 * 3}[type(model).__name__]


def matmul_peak(dtype: str) -> float:
    """Returns the operations a second of the fastest of some large matrix products."""

    def seconds(product: Callable[[], Any]) -> float:
        began = time.perf_counter()
        product().numpy()
        return time.perf_counter() - began

    matrix, multiply = tf.ones((2048, 2048), dtype), tf.function(tf.matmul)
    return 2 * 2048**3 / min(seconds(lambda: multiply(matrix, matrix)) for _ in range(15))


def main(seconds: float, beside_bare_steps: bool = False, **given: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        asked = request.make(given | {"run_dir": folder, "cache_dir": f"{folder}/cache"})
        task = factory.make(asked, inputs.open_sources(asked.config), devices.set_up("auto"))
        config, size = task.config, task.config.batch_size
        model = steps.new_model(task.model, config, task.devices)
        steps.compile(model, config, task.devices, _STEPS)
        log, timer, limit = MetricsLog(Path(folder), writes=True), StepTimer(), TimeLimit(_STEPS)
        checkpoints = Checkpointing(Path(folder, "kept"), 120)
        usual = [timer, limit, Progress(log, timer, limit, size, True), checkpoints]
        callbacks = model.required_callbacks(usual)
        checkpoints.open(model, [*callbacks, log])
        log.start()
        batch = (tf.constant(task.train[:size].centres()),)
        timing = BesideBareSteps(seconds, batch) if beside_bare_steps else Timing(seconds)
        with messages.showing():
            steps.fit(model, config, task.train, _STEPS, [*callbacks, timing])
        cached = sum(path.stat().st_size for path in Path(folder, "cache").rglob("*")) / 1e6
    if isinstance(timing, BesideBareSteps):
        timing.stopwatch.report(size, share_of_bare_step=sum(timing.ratios) / len(timing.ratios))
        return
    rate = operations_per_image(model) * size * timing.stopwatch.steps_per_second()
    peak = matmul_peak(config.precision.removeprefix("mixed_"))
    timing.stopwatch.report(
        size, share_of_peak=rate / peak, peak_gigaflops=peak / 1e9, mapped_megabytes=cached
    )


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
