"""Fused or synchronised batch norm, swapped in for the length of one training step.

The swap uses the layers' own variables and leaves no trace, so a saved encoder is stock Keras.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf
from keras.layers import BatchNormalization

from tf_ssl.core.keras_compat import all_layers
from tf_ssl.training.collectives import all_sum

Normalized = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # outputs, mean, variance


@contextlib.contextmanager
def training_batch_norm(model: keras.Model) -> Iterator[None]:
    """Synchronises batch norm over several replicas, or fuses it on one.

    Replicas take turns between all-reduces. The first one in makes the swap and undoes it, and by
    then the others have passed their last batch norm too.
    """
    has_replicas = tf.distribute.get_strategy().num_replicas_in_sync > 1
    normalize = _synchronized if has_replicas else _fused
    with contextlib.ExitStack() as undo:
        for layer in all_layers(model):
            if type(layer) is BatchNormalization and "call" not in vars(layer):
                vars(layer)["call"] = functools.partial(_call, layer, normalize)
                undo.callback(vars(layer).pop, "call")
            # The unusual layers that `_call` leaves to Keras must be synchronised too.
            if has_replicas and isinstance(layer, BatchNormalization) and not layer.synchronized:
                layer.synchronized = True
                undo.callback(setattr, layer, "synchronized", False)
        yield


def _call(
    layer: BatchNormalization,
    normalize: Callable[..., Normalized],
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    rank = len(inputs.shape)
    is_usual = rank in (2, 4) and layer.axis in (-1, rank - 1) and inputs.dtype != tf.float64
    if not (training and layer.trainable and is_usual) or layer.renorm or mask is not None:
        return BatchNormalization.call(layer, inputs, training=training, mask=mask)

    channels = inputs.shape[-1]
    outputs, mean, variance = normalize(
        inputs if rank == 4 else tf.reshape(inputs, (-1, 1, 1, channels)),
        layer.gamma if layer.scale else tf.ones(channels),
        layer.beta if layer.center else tf.zeros(channels),
        layer.epsilon,
    )
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(moving * layer.momentum + value * (1 - layer.momentum))
    outputs = outputs if rank == 4 else tf.reshape(outputs, (-1, channels))
    return tf.cast(outputs, layer.compute_dtype)


def _fused(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, epsilon: float) -> Normalized:
    y, mean, unbiased_variance = tf.compat.v1.nn.fused_batch_norm(x, scale, offset, epsilon=epsilon)
    count = tf.cast(tf.reduce_prod(tf.shape(x)[:-1]), tf.float32)
    return y, mean, unbiased_variance * (count - 1) / count  # Keras keeps the biased one


def _synchronized(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, epsilon: float) -> Normalized:
    """Needs one all-reduce where Keras needs three, given that replicas hold equal shares."""
    x = tf.cast(x, tf.float32)
    # E[x^2] - E[x]^2 cancels badly in float32; on one number per channel, float64 is cheap.
    mean, variance = (tf.cast(moment, tf.float64) for moment in tf.nn.moments(x, (0, 1, 2)))
    local = tf.stack([mean, variance + tf.square(mean)])
    mean, square = tf.unstack(all_sum(local) / tf.distribute.get_strategy().num_replicas_in_sync)
    mean, variance = (tf.cast(each, tf.float32) for each in (mean, square - tf.square(mean)))
    return (x - mean) * (scale * tf.math.rsqrt(variance + epsilon)) + offset, mean, variance
