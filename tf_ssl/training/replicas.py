"""The parts of a training step that need TensorFlow: the tape, and the other replicas."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from tf_ssl.training.batch_norm import training_batch_norm
from tf_ssl.training.collectives import all_sum, on_first_replica
from tf_ssl.training.winograd import fast_convolutions


def key(model: Any, stream: int, training: bool = True) -> tuple[int, tf.Tensor]:
    """Returns the seed of this step's draws; each `stream`, 0 to 7, has its own.

    Outside training the step counts as fixed, so that validation losses can be compared.
    """
    return model.seed, 8 * (ops.cast(model.step, "int32") if training else -1) + stream


def uniform_draws(images: tf.Tensor, count: int, key: tuple[int, tf.Tensor]) -> tf.Tensor:
    """Returns `count` numbers in [0, 1) per image: this replica's rows of the global table."""
    context = tf.distribute.get_replica_context()
    shape = (context.num_replicas_in_sync, tf.shape(images)[0], count)
    return tf.random.stateless_uniform(shape, tf.stack(key))[context.replica_id_in_sync_group]


def shared_draws(count: tf.Tensor, key: tuple[int, tf.Tensor]) -> tf.Tensor:
    """Returns `count` numbers in [0, 1), the same on every replica."""
    return tf.random.stateless_uniform([count], tf.stack(key))


def global_batch(local: tf.Tensor) -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    if context.num_replicas_in_sync == 1:
        return local
    return tf.ensure_shape(context.all_gather(local, axis=0), (None, *local.shape[1:]))


def own_places(local: tf.Tensor) -> tf.Tensor:
    """Returns where the rows of `local` lie in the global batch."""
    size, context = tf.shape(local)[0], tf.distribute.get_replica_context()
    return tf.range(size) + size * tf.cast(context.replica_id_in_sync_group, tf.int32)


def own_rows(batch: tf.Tensor) -> tf.Tensor:
    """Undoes `global_batch`."""
    context = tf.distribute.get_replica_context()
    shares = tf.reshape(batch, (context.num_replicas_in_sync, -1, *batch.shape[1:]))
    return shares[context.replica_id_in_sync_group]


def minimize(model: Any, objective: Callable[[], Any], share: float, after_updates: int) -> Any:
    """Takes a step, of which the encoder keeps `share`, and nothing for `after_updates`."""
    if (share, after_updates) == (1, 0):
        return _step(model, objective)
    weights = [weight for weight in model.encoder.weights if "float" in weight.dtype]
    before = [ops.copy(weight) for weight in weights]
    has_begun = ops.cast(model.optimizer.iterations >= after_updates, "float32")
    result = _step(model, objective)
    for weight, old in zip(weights, before, strict=True):
        kept = has_begun * (share if weight.trainable else 1)  # statistics keep their pace
        weight.assign(old + ops.cast(kept, weight.dtype) * (weight - old))
    return result


def _step(model: keras.Model, objective: Callable[[], Any]) -> Any:
    """Takes one optimizer step on the global batch's mean of `objective()`, a loss per image.

    Returns that loss, with the model's regularisation terms added. If `objective` returns a pair,
    the first is the loss and the second is passed on.
    """
    context = tf.distribute.get_replica_context()
    optimizer, weights = model.optimizer, model.trainable_weights
    with training_batch_norm(model), fast_convolutions(model), tf.GradientTape() as tape:
        result = objective()
        loss_b = result[0] if isinstance(result, tuple) else result
        loss_b += sum(tf.cast(penalty, tf.float32) for penalty in model.losses)
        # Replicas hold equal shares of the batch, and their gradients are summed.
        scaled_loss = optimizer.scale_loss(tf.reduce_mean(loss_b) / context.num_replicas_in_sync)
    gradients = tape.gradient(scaled_loss, weights)
    if context.num_replicas_in_sync > 1 and _inspects_gradients(optimizer):
        gradients = [
            None if each is None else on_first_replica(all_sum(tf.convert_to_tensor(each)))
            for each in gradients
        ]
    optimizer.apply(gradients, weights)
    return (loss_b, result[1]) if isinstance(result, tuple) else loss_b


def predict_step(model: keras.Model, data: Any) -> Any:
    """A short last batch can leave a replica without images, which a convolution cannot take."""
    images, _, _ = keras.utils.unpack_x_y_sample_weight(data)
    if model.distribute_strategy.num_replicas_in_sync == 1:
        return model(images, training=False)
    outputs = model(tf.pad(images, [(0, 1), (0, 0), (0, 0), (0, 0)]), training=False)
    return tf.nest.map_structure(lambda each: each[:-1], outputs)


def on_every_replica(model: keras.Model, update: Callable[..., None]) -> Callable[..., None]:
    """Compiles `update` into one graph that each replica runs on its own copy of the weights."""
    strategy = model.distribute_strategy
    return tf.function(lambda *args: strategy.run(update, args), autograph=False)


def _inspects_gradients(optimizer: keras.Optimizer) -> bool:
    """Keras clips, and looks for overflow, before it sums gradients over replicas."""
    scales_loss = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return scales_loss or any((optimizer.clipnorm, optimizer.global_clipnorm, optimizer.clipvalue))
