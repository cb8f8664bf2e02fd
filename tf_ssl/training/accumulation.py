"""Gradient accumulation that also runs on several replicas, where Keras's own cannot."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import tensorflow as tf

from tf_ssl.core import keras_compat
from tf_ssl.training.collectives import ready_for


@keras.saving.register_keras_serializable("tf_ssl")
class Accumulate(keras_compat.Optimizer):
    """Gradient accumulation: makes one update from the mean gradient of several batches.

    Schedules and BYOL's target follow its count of updates. Batch norm sees one batch at a time.

    Args:
        inner_optimizer: Makes the updates.
        batches: How many batches go into one update.
        name: The optimizer's name.

    >>> optimizer = Accumulate(tf_ssl.LARS(0.1), batches=4)
    """

    def __init__(self, inner_optimizer: keras.Optimizer, batches: int, name: str | None = None):
        if batches < 1:
            raise ValueError(f"`batches` must be 1 or more. Received: batches={batches}.")
        super().__init__(learning_rate=0.0, name=name)
        self.inner_optimizer, self.batches = inner_optimizer, batches

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            # Each replica keeps its own. A checkpoint reads their total, which suits any number.
            own: Any = {"trainable": False, "aggregation": "sum", "synchronization": "on_read"}
            self._sums = [keras.Variable("zeros", v.shape, v.dtype, **own) for v in variables]
            self.inner_optimizer.build(variables)

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        weights = trainable_variables or self.trained_variables
        self.build(weights)
        pairs = [(g, weight) for g, weight in zip(grads, weights, strict=True) if g is not None]
        sums = [self._sums[self.index_of(weight)] for _, weight in pairs]
        for total, (gradient, _) in zip(sums, pairs, strict=True):
            total.assign_add(tf.convert_to_tensor(gradient) / self.batches)
        self.batch_count.assign_add(1)

        def update() -> None:
            means = ready_for(self.inner_optimizer, [*map(tf.convert_to_tensor, sums)])
            self.inner_optimizer.apply(means, [weight for _, weight in pairs])
            for total in sums:
                total.assign(tf.zeros(total.shape, total.dtype))

        def update_if_due(strategy: tf.distribute.Strategy) -> None:
            # An update joins the replicas, which a branch inside one replica cannot do.
            is_due = tf.equal(self.batch_count % self.batches, 0)
            tf.cond(is_due, lambda: strategy.extended.call_for_each_replica(update), lambda: None)

        tf.distribute.get_replica_context().merge_call(update_if_due)

    @property
    def variables(self) -> list[keras.Variable]:
        return self.own_variables + self.inner_optimizer.variables

    @property
    def iterations(self) -> keras.Variable:
        return self.inner_optimizer.iterations

    @property
    def learning_rate(self) -> Any:
        return self.inner_optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: Any) -> None:
        self.inner_optimizer.learning_rate = rate

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return self.inner_optimizer.scale_loss(loss)

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        self.inner_optimizer.finalize_variable_values(var_list)

    def get_config(self) -> dict[str, Any]:
        inner = keras.optimizers.serialize(self.inner_optimizer)
        return {"inner_optimizer": inner, "batches": self.batches, "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config, custom_objects))
