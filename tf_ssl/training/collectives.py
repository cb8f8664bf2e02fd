"""Sums over replicas."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


def all_sum(local: tf.Tensor) -> tf.Tensor:
    """Returns the sum of `local` over all replicas; gradients flow back to each of them.

    `ReplicaContext.all_reduce` does the same, but searches the whole graph for variables on every
    call, so that tracing takes time in the square of the number of batch-norm layers.
    """

    @tf.custom_gradient
    def with_gradient(_: tf.Tensor, total: tf.Tensor) -> Any:
        return tf.identity(total), lambda upstream: (_sums([upstream])[0], None)

    return with_gradient(local, tf.stop_gradient(_sums([local])[0]))


def ready_for(optimizer: keras.Optimizer, gradients: Sequence[Any]) -> Sequence[Any]:
    """Keras clips, and looks for overflow, before it sums gradients over replicas.

    Such an optimizer gets the sums on one replica and 0 on the others, so that its own sum changes
    nothing. An overflow still shows on every replica, as NaN.
    """
    context = tf.distribute.get_replica_context()
    scales_loss = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    clips = any((optimizer.clipnorm, optimizer.global_clipnorm, optimizer.clipvalue))
    if context.num_replicas_in_sync == 1 or not (scales_loss or clips):
        return gradients
    totals = iter(_sums([tf.convert_to_tensor(each) for each in gradients if each is not None]))
    is_first = tf.equal(context.replica_id_in_sync_group, 0)
    return [None if x is None else next(totals) * tf.cast(is_first, x.dtype) for x in gradients]


def _sums(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    def merge(strategy: tf.distribute.Strategy, values: Any) -> Any:
        return strategy.extended.batch_reduce_to("SUM", [(each, each) for each in values])

    return tf.distribute.get_replica_context().merge_call(merge, args=(tensors,))
