"""Turns the failures that TensorFlow reports at length into their cause."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from tf_ssl.errors import Stopped, UsageError, full_disk_explained
from tf_ssl.methods import workers
from tf_ssl.runs.plan import Plan


@contextlib.contextmanager
def explained(plan: Plan, for_less_memory: str) -> Iterator[None]:
    try:
        with full_disk_explained(plan.run_dir):
            yield
    except tf.errors.OpError as error:
        if raised_while_reading := re.search(r"UsageError: (.*)", error.message):
            raise UsageError(raised_while_reading[1]) from error
        if isinstance(error, tf.errors.ResourceExhaustedError) and "OOM" in error.message:
            raise UsageError(f"The batch does not fit in memory. {for_less_memory}") from error
        if workers.count(plan.devices.strategy) > 1:
            cause = error.message.strip().splitlines()[-1][:200]
            raise Stopped(f"Another worker has failed, or cannot be reached ({cause}).") from error
        raise
