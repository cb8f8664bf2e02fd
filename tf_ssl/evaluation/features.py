"""Runs a frozen model over images."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.in_graph import centre
from tf_ssl.methods.processor import never_alone

_PIXELS_PER_BATCH = 256 * 32 * 32


class Frozen:
    """Applies `model`, in inference mode, to the middle squares of images at one size.

    It follows the model's weights as they change, and keeps the precision that the model had when
    this was made.
    """

    def __init__(self, model: Callable[..., Any], side: int, centre_crop: float = 1.0) -> None:
        self._batch_size = max(_PIXELS_PER_BATCH // side**2, 32)
        self._apply = tf.function(
            lambda images: model(centre(images, (side, side), centre_crop), training=False),
            autograph=False,
        ).get_concrete_function(tf.TensorSpec((None, None, None, 3), tf.uint8))

    def __call__(self, images: ImageSet | np.ndarray) -> Any:
        outputs = []
        for start in range(0, len(images), self._batch_size):
            batch = images[start : start + self._batch_size]
            pixels = batch.centres() if isinstance(batch, ImageSet) else batch
            outputs.append(never_alone(self._apply, pixels))
        return keras.tree.map_structure(lambda *parts: np.concatenate(parts), *outputs)
