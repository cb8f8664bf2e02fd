"""The parts of a training step that need TensorFlow: the tape, and the other replicas."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from tf_ssl.training.batch_norm import training_batch_norm
from tf_ssl.training.collectives import ready_for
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
    return _uniform(shape, key)[context.replica_id_in_sync_group]


def shared_draws(count: tf.Tensor, key: tuple[int, tf.Tensor]) -> tf.Tensor:
    """Returns `count` numbers in [0, 1), the same on every replica."""
    return _uniform([count], key)


def _uniform(shape: Any, key: tuple[int, tf.Tensor]) -> tf.Tensor:
    """XLA makes other floats of the same random bits than TensorFlow's kernels do."""
    bits = tf.random.stateless_uniform(shape, tf.stack(key), None, None, tf.int32, alg="philox")
    return tf.cast(tf.bitwise.bitwise_and(bits, 2**23 - 1), tf.float32) / 2**23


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


def minimize(model: Any, objective: Callable[[], Any], pace: tuple[list[float], int] | None) -> Any:
    """Takes a step. `pace` has each encoder weight's share of it, and the updates without any."""
    if pace is None:
        return _step(model, objective)
    shares, after_updates = pace
    paced = zip(model.encoder.weights, shares, strict=True)
    before = [(each, ops.copy(each), share) for each, share in paced if "float" in each.dtype]
    has_begun = ops.cast(model.optimizer.iterations >= after_updates, "float32")
    result = _step(model, objective)
    for weight, old, share in before:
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
    optimizer.apply(ready_for(optimizer, tape.gradient(scaled_loss, weights)), weights)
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
