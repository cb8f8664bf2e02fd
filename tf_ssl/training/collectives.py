"""Sums over replicas."""

from typing import Any

import tensorflow as tf


def all_sum(local: tf.Tensor) -> tf.Tensor:
    """Returns the sum of `local` over all replicas; gradients flow back to each of them.

    `ReplicaContext.all_reduce` does the same, but searches the whole graph for variables on every
    call, so that tracing takes time in the square of the number of batch-norm layers.
    """

    @tf.custom_gradient
    def with_gradient(_: tf.Tensor, total: tf.Tensor) -> Any:
        return tf.identity(total), lambda upstream: (_sum(upstream), None)

    return with_gradient(local, tf.stop_gradient(_sum(local)))


def on_first_replica(total: tf.Tensor) -> tf.Tensor:
    """Gives one replica `total` and the others 0, so that Keras's own sum changes nothing.

    An overflow still shows on every replica, as NaN.
    """
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    return total * tf.cast(tf.equal(replica, 0), total.dtype)


def _sum(local: tf.Tensor) -> tf.Tensor:
    def merge(strategy: tf.distribute.Strategy, values: Any) -> Any:
        return strategy.extended.batch_reduce_to("SUM", [(values, values)])[0]

    return tf.distribute.get_replica_context().merge_call(merge, args=(local,))
