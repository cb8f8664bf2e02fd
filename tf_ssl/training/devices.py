"""Finds the devices to train on, and the precision that is fastest on them."""

import contextlib
import os
from typing import NamedTuple

import joblib
import tensorflow as tf

from tf_ssl.core.errors import UsageError
from tf_ssl.training import processor


class Devices(NamedTuple):
    strategy: tf.distribute.Strategy
    on_gpu: bool
    fastest_precision: str
    description: str

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def uses_xla(self) -> bool:
        """On a CPU, XLA is slower than oneDNN; under a strategy, Keras turns it off."""
        return self.on_gpu and self.replicas == 1


def set_up(request: str, workers: int = 1, batch_size: int | None = None) -> Devices:
    """Takes `auto`, `cpu`, `gpu`, `cpu:N` or `gpu:N`. Call it before TensorFlow computes.

    With several `workers`, it waits for the others. With a `batch_size`, it uses only as many
    devices as can share that evenly.
    """
    kind, _, number = request.partition(":")
    cores = joblib.cpu_count()  # those that a container or a scheduler allows
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(cores))  # TensorFlow counts the host's
    gpus = tf.config.list_physical_devices("GPU")
    if kind == "gpu" and len(gpus) < int(number or 1):
        raise UsageError(
            f"`devices={request}` needs more than the {len(gpus)} GPUs that TensorFlow finds. "
            "Install the package's gpu extra and check the driver, or use `devices=auto`."
        )
    on_gpu = bool(gpus) and kind != "cpu"
    count = int(number or (len(gpus) if on_gpu else 1))
    while batch_size and count > 1 and batch_size % (count * workers):
        count -= 1
    if (used := gpus[:count] if on_gpu else []) != gpus:
        tf.config.set_visible_devices(used, "GPU")

    if on_gpu:
        # Or TensorFlow takes all of the memory. A program that has used the GPU has chosen already.
        with contextlib.suppress(RuntimeError):
            for gpu in used:
                tf.config.experimental.set_memory_growth(gpu, True)
        name = tf.config.experimental.get_device_details(used[0]).get("device_name", "GPU")
        description, precision = f"{count} x {name}", _gpu_precision(used)
    else:
        if count > 1 and workers > 1:
            raise UsageError("A worker on a CPU is one replica. Leave out `devices`.")
        cpu = tf.config.list_physical_devices("CPU")[0]
        if count > len(tf.config.get_logical_device_configuration(cpu) or [cpu]):
            tf.config.set_logical_device_configuration(
                cpu, [tf.config.LogicalDeviceConfiguration()] * count
            )
        description = f"{cores} CPU core" + "s" * (cores > 1)
        description += f" as {count} replicas" * (count > 1)
        precision = processor.fastest_precision()
    if workers > 1:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        return Devices(strategy, on_gpu, precision, f"{description}, on each of {workers} workers")
    return Devices(_strategy("GPU" if on_gpu else "CPU", count), on_gpu, precision, description)


def _strategy(kind: str, count: int) -> tf.distribute.Strategy:
    if count == 1:
        return tf.distribute.get_strategy()
    # The default all-reduce is NCCL, which only GPUs have.
    reduction = tf.distribute.ReductionToOneDevice() if kind == "CPU" else None
    return tf.distribute.MirroredStrategy([f"{kind}:{i}" for i in range(count)], reduction)


def _gpu_precision(gpus: list[tf.config.PhysicalDevice]) -> str:
    details = map(tf.config.experimental.get_device_details, gpus)
    oldest = min(each.get("compute_capability") or (0, 0) for each in details)
    return (
        "mixed_bfloat16" if oldest >= (8, 0) else "mixed_float16" if oldest >= (7, 0) else "float32"
    )
