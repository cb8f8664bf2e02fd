"""Runs a model over many images, in inference mode."""

import math
from collections.abc import Callable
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
        self._batch_size = max(_PIXELS_PER_BATCH // math.prod(shape), 32)
        self._apply = tf.function(
            lambda images: function(centre(images, shape, spec.centre_crop)), autograph=False
        ).get_concrete_function(tf.TensorSpec((None, None, None, 3), tf.uint8))

    def __call__(self, images: Dataset | np.ndarray) -> Any:
        outputs = []
        for start in range(0, len(images), self._batch_size):
            batch = images[start : start + self._batch_size]
            pixels = batch.centres() if isinstance(batch, Dataset) else batch
            outputs.append(pad_lone_image(self._apply, pixels))
        return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *outputs)


def ten_crop_logits(logits: Callable[[Any], Any], images: Any, size: tuple[int, ...]) -> Any:
    """Returns the log of the mean softmax over four corners, the centre and their mirrors."""
    down, across = images.shape[1] - size[0], images.shape[2] - size[1]
    corners = [(0, 0), (0, across), (down, 0), (down, across), (down // 2, across // 2)]
    crops = [images[:, top : top + size[0], left : left + size[1]] for top, left in corners]
    crops += [ops.flip(crop, axis=2) for crop in crops]
    log_probabilities = ops.log_softmax(logits(ops.concatenate(crops)))
    by_crop = ops.reshape(log_probabilities, (10, -1, log_probabilities.shape[-1]))
    return ops.logsumexp(by_crop, axis=0) - ops.log(10.0)
