"""Turns arrays into batches that are a function of (seed, step)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_ssl.data.sampling import Episode, Episodes, Labels, Order

# Returns the images at the given indices. A number in [0, 1) for each may choose a part of it.
Reader = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Batches(NamedTuple):
    """An endless series of full batches of images, or of (images, labels).

    An epoch is `size // batch_size` steps. The few images that do not fill a batch sit out that
    epoch, because batch norm over a small remainder would spoil a step.
    """

    read: Reader
    size: int
    labels: Labels | None
    batch_size: int
    shuffle: bool = True
    episode: Episode | None = None  # if a batch holds episodes of this kind

    @property
    def steps_per_epoch(self) -> int:
        return max(self.size // self.batch_size, 1)

    def dataset(self, seed: int, first_step: int = 0, rows: slice = slice(None)) -> tf.data.Dataset:
        """Returns the batches from `first_step` on. Only `rows` of each are read."""
        order: Order | Episodes = Order(seed, self.size, self.batch_size, self.shuffle)
        if self.episode and isinstance(self.labels, np.ndarray):
            order = Episodes(seed, self.labels, self.episode, self.batch_size)

        def batch(step: int) -> tuple[np.ndarray, ...]:
            indices = order.rows(int(step))[rows]
            places = np.random.default_rng([seed, 1, int(step)]).random(self.batch_size)
            images = self.read(indices, places[rows])
            if self.labels is None:
                return (images,)
            return images, self.labels(indices) if callable(self.labels) else self.labels[indices]

        size = len(range(self.batch_size)[rows])
        return _dataset(batch, first_step, np.iinfo(np.int64).max, size)


def one_pass(images: np.ndarray, labels: np.ndarray | None, batch_size: int) -> tf.data.Dataset:
    """Returns every image once, in order; the last batch may be short."""

    def batch(step: int) -> tuple[np.ndarray, ...]:
        rows = slice(step * batch_size, (step + 1) * batch_size)
        return (images[rows],) if labels is None else (images[rows], labels[rows])

    return _dataset(batch, 0, -(-len(images) // batch_size), None)


def _dataset(
    batch: Callable[[int], tuple[np.ndarray, ...]], start: int, stop: int, size: int | None
) -> tf.data.Dataset:
    example = batch(start)

    def load(step: tf.Tensor) -> Any:
        parts = tf.numpy_function(batch, [step], [tf.as_dtype(part.dtype) for part in example])
        return tuple(
            tf.ensure_shape(part, (size, *like.shape[1:]))
            for part, like in zip(tf.nest.flatten(parts), example, strict=True)
        )

    load = tf.autograph.experimental.do_not_convert(load)
    # Nothing needs tuning, and under a strategy `fit` waits up to a minute for the tuner to end.
    options = tf.data.Options()
    options.autotune.enabled = False
    return tf.data.Dataset.range(start, stop).map(load).prefetch(2).with_options(options)
