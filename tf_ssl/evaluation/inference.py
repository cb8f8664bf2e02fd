"""Runs a model over many images, in inference mode."""

import itertools
import math
import timeit
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tf_ssl.data.dataset import Dataset
from tf_ssl.data.decoders.in_graph import centre
from tf_ssl.data.spec import InputSpec
from tf_ssl.training.processor import pad_lone_image

_PIXELS_PER_BATCH = 256 * 32 * 32


class Batched:
    """Applies `function` to decoded images, at `scale` times the size of `spec`, in batches.

    It follows a model's weights as they change, and keeps the precision that the model had when
    this was made.
    """

    def __init__(self, function: Callable[[Any], Any], spec: InputSpec, scale: float = 1) -> None:
        shape = round(scale * spec.height), round(scale * spec.width)
        self._blank = np.zeros((1, *shape, spec.decoded_channels), np.uint8)
        self._batch_size = max(_PIXELS_PER_BATCH // math.prod(shape), 32)
        self._apply = tf.function(
            lambda images: function(centre(images, shape, spec.centre_crop)), autograph=False
        ).get_concrete_function(tf.TensorSpec((None, None, None, spec.decoded_channels), tf.uint8))

    def __call__(
        self, images: Dataset | np.ndarray, reduce: Callable[[Any], Any] = np.asarray
    ) -> Any:
        """A recording gets the mean over its windows. `reduce` is then applied to each batch."""
        starts = range(0, len(images), self._batch_size)
        batches: Any = (images[start : start + self._batch_size] for start in starts)
        if isinstance(images, Dataset) and images.store.spec.is_sound:
            found = (self._over_windows(*each.all_windows()) for each in batches)
        else:
            pixels = _read_ahead(batches) if isinstance(images, Dataset) else batches
            found = (pad_lone_image(self._apply, each) for each in pixels)
        outputs = [keras.tree.map_structure(reduce, each) for each in found]
        return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *outputs)

    def _over_windows(self, windows: np.ndarray, counts: np.ndarray) -> Any:
        def means(outputs: np.ndarray) -> np.ndarray:
            sums = np.add.reduceat(outputs, counts.cumsum() - counts)
            return (sums.T / counts).T.astype(outputs.dtype)

        return keras.tree.map_structure(means, self(windows))

    def milliseconds(self) -> float:
        """Measures the latency of one image."""
        return milliseconds(lambda: self(self._blank))


def milliseconds(call: Callable[[], Any]) -> float:
    """The first call warms up, and the fastest is the least disturbed."""
    return 1000 * min(timeit.repeat(call, number=1, repeat=3))


def _read_ahead(batches: Iterable[Any]) -> Iterator[np.ndarray]:
    """Reads the next batch while the model works on this one."""
    with ThreadPoolExecutor(1) as reader:
        readings = itertools.chain((reader.submit(each.centres) for each in batches), [None])
        yield from (this.result() for this, _ in itertools.pairwise(readings) if this)


def ten_crop_logits(logits: Callable[[Any], Any], images: Any, size: tuple[int, ...]) -> Any:
    """Returns the log of the mean softmax over four corners, the centre and their mirrors."""
    down, across = images.shape[1] - size[0], images.shape[2] - size[1]
    corners = [(0, 0), (0, across), (down, 0), (down, across), (down // 2, across // 2)]
    crops = [images[:, top : top + size[0], left : left + size[1]] for top, left in corners]
    crops += [ops.flip(crop, axis=2) for crop in crops]
    log_probabilities = ops.log_softmax(logits(ops.concatenate(crops)))
    by_crop = ops.reshape(log_probabilities, (10, -1, log_probabilities.shape[-1]))
    return ops.logsumexp(by_crop, axis=0) - ops.log(10.0)
