"""Fused or synchronised batch norm, swapped in for the length of one training step.

The swap uses the layers' own variables and leaves no trace, so a saved encoder is stock Keras.
"""

import contextlib
import functools
from collections.abc import Iterator

import keras
import tensorflow as tf
from keras.layers import BatchNormalization

from tf_ssl.networks.encoders import all_layers


@contextlib.contextmanager
def training_batch_norm(model: keras.Model) -> Iterator[None]:
    """Synchronises batch norm over several replicas, or fuses it on one."""
    layers = [layer for layer in all_layers(model) if isinstance(layer, BatchNormalization)]
    with contextlib.ExitStack() as undo:
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            # Replicas take turns between all-reduces. The first one in makes and undoes the swap,
            # and by then the others have passed their last batch norm too.
            for layer in layers:
                if not layer.synchronized:
                    layer.synchronized = True
                    undo.callback(setattr, layer, "synchronized", False)
        else:
            for layer in layers:
                if type(layer) is BatchNormalization and not layer.renorm:
                    vars(layer)["call"] = functools.partial(_fused_call, layer)
                    undo.callback(vars(layer).pop, "call")
        yield


def _fused_call(
    layer: BatchNormalization,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    rank = len(inputs.shape)
    can_fuse = rank in (2, 4) and layer.axis in (-1, rank - 1) and inputs.dtype != tf.float64
    if not (training and layer.trainable and can_fuse and mask is None):
        return BatchNormalization.call(layer, inputs, training=training, mask=mask)

    channels = inputs.shape[-1]
    outputs, mean, unbiased_variance = tf.compat.v1.nn.fused_batch_norm(
        inputs if rank == 4 else tf.reshape(inputs, (-1, 1, 1, channels)),
        scale=layer.gamma if layer.scale else tf.ones(channels),
        offset=layer.beta if layer.center else tf.zeros(channels),
        epsilon=layer.epsilon,
    )
    count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:-1]), tf.float32)
    variance = unbiased_variance * (count - 1) / count  # Keras keeps the biased one
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + value * (1 - layer.momentum))
    outputs = outputs if rank == 4 else tf.reshape(outputs, (-1, channels))
    return tf.cast(outputs, layer.compute_dtype)
