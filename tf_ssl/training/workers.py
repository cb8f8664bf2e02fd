"""What the processes of a MultiWorkerMirroredStrategy need, to act as one."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf


def count(strategy: tf.distribute.Strategy) -> int:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 1
    return strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    return count(strategy) == 1 or strategy.extended.should_checkpoint


def from_each(strategy: tf.distribute.Strategy, *values: float) -> np.ndarray:
    """Returns every worker's `values`, a row each. All must call it at the same point."""
    own = np.array([values], np.float64)
    return own if count(strategy) == 1 else _gatherer(strategy)(own).numpy()


def largest(strategy: tf.distribute.Strategy, value: float) -> float:
    """Settles a choice that depends on the clock, which differs from worker to worker."""
    return float(from_each(strategy, value).max())


@functools.cache
def _gatherer(strategy: tf.distribute.Strategy) -> Callable[[np.ndarray], tf.Tensor]:
    def gather(own: tf.Tensor) -> tf.Tensor:
        return strategy.gather(strategy.run(tf.identity, (own,)), axis=0)

    return tf.function(gather, autograph=False)
