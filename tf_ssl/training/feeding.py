"""Turns what `fit` and `evaluate` are given into the dataset that a method's steps take."""

import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from tf_ssl.data import batching
from tf_ssl.networks import encoders
from tf_ssl.training import user_input, workers

_FEWEST_EPISODES = 20  # batches of them, in an evaluation


class TrainingFeed:
    """Checks the training data and builds the model for it. `x` may also be `Batches`."""

    def __init__(self, model: Any, x: Any, y: Any, batch_size: int, shuffle: bool) -> None:
        self._model = model
        self._arrays: tuple[Any, ...] = ()
        if not user_input.is_dataset(x) and not isinstance(x, batching.Batches):
            self._arrays = images, labels = user_input.arrays(x, y, model.label_count is not None)
            batch_size = batch_size if model.episode else min(batch_size, len(images))
            if batch_size < 2:
                raise ValueError("Batch norm needs batches of at least 2 images. Received: 1.")
            x = _of_arrays(model, images, labels, batch_size)._replace(shuffle=shuffle)
            y = None
        self._batches = x if isinstance(x, batching.Batches) else None
        self.batch_size = x.batch_size if self._batches else batch_size
        self._dataset = checked(model, x, y, self.batch_size, training=True)

    def steps_per_epoch(self, count: bool) -> int | None:
        """A dataset needs none, unless asked to `count`; one of unknown length is then read."""
        if self._batches:
            return self._batches.steps_per_epoch
        if not count:
            return None
        if self._dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError("An endless dataset needs `steps_per_epoch`.")
        if self._dataset.cardinality() == tf.data.UNKNOWN_CARDINALITY:
            length = sum(1 for _ in self._dataset)
            self._dataset = self._dataset.apply(tf.data.experimental.assert_cardinality(length))
        return len(self._dataset)

    def description(self) -> dict[str, Any]:
        """Returns what must stay the same if training is to be taken up again."""
        if not self._batches:
            first = next(self._dataset.as_numpy_iterator())[0]
            return {"batch_shape": str(first.shape), "first_batch": zlib.crc32(first.tobytes())}
        described: dict[str, Any] = {
            "batch_size": self.batch_size,
            "shuffle": self._batches.shuffle,
        }
        for name, array in zip(("images", "labels"), self._arrays, strict=False):
            if array is not None:
                sample = np.ascontiguousarray(array[:: 1 + array.nbytes // 10**9])
                described[name] = f"{array.shape} with checksum {zlib.crc32(sample.data):08x}"
        return described

    def dataset(self, batches_done: int | None) -> Any:
        """Returns the data from the model's step on; a user's dataset, after `batches_done`."""
        if self._batches:
            return self._from_step(self._batches, int(self._model.step.numpy()))
        if batches_done is None:
            return self._dataset
        if self._dataset.cardinality() < 0:
            return self._dataset.repeat().skip(batches_done)
        # Each pass over a shuffled dataset moves its seed on, so finished ones are merely begun.
        passes, batches = divmod(batches_done, len(self._dataset))

        def one_pass(number: tf.Tensor) -> tf.data.Dataset:
            return self._dataset.take(tf.where(number < passes, np.int64(1), np.int64(-1)))

        every_pass = tf.data.Dataset.counter().flat_map(
            tf.autograph.experimental.do_not_convert(one_pass)
        )
        return every_pass.skip(passes + batches).with_options(self._dataset.options())

    def _from_step(self, batches: batching.Batches, step: int) -> Any:
        model, strategy = self._model, self._model.distribute_strategy
        replicas, size = strategy.num_replicas_in_sync, self.batch_size
        if workers.count(strategy) == 1 or size % replicas:
            return _standardized(model, batches.dataset(model.seed, step), size)

        def own_share(context: tf.distribute.InputContext) -> tf.data.Dataset:
            share = size // context.num_input_pipelines
            first = share * context.input_pipeline_id
            own = batches.dataset(model.seed, step, slice(first, first + share))
            own = user_input.standardize(own, model.label_count, share, replicas=1)
            return own.rebatch(size // replicas, drop_remainder=True)

        return strategy.distribute_datasets_from_function(own_share)


def checked(model: Any, x: Any, y: Any, batch_size: int, training: bool = False) -> tf.data.Dataset:
    """Returns arrays or a dataset in the form that the steps take, and builds the model for it."""
    if isinstance(x, batching.Batches):
        x = x.dataset(model.seed, int(model.step.numpy()))
    elif model.episode:
        if user_input.is_dataset(x):
            raise ValueError("Episodes are drawn from arrays of images and labels, not a dataset.")
        episodes = _of_arrays(model, *user_input.arrays(x, y, True), batch_size)
        x = episodes.dataset(seed=0).take(max(episodes.steps_per_epoch, _FEWEST_EPISODES))
    elif not user_input.is_dataset(x):
        x = batching.one_pass(*user_input.arrays(x, y, model.label_count is not None), batch_size)
    elif y is not None:
        raise ValueError("A dataset carries its own labels, so `y` must be None.")
    x = _standardized(model, user_input.as_dataset(x), batch_size)
    images = user_input.first_batch(x)[0]
    own = (encoders.declared_shape(model.encoder) or (None, None, None))[2]
    if images.shape[-1] not in {1: [1], 3: [1, 3], None: [1, 3]}.get(own, [own]):
        kind = {1: "gray images", 3: "RGB or gray images"}.get(own or 3, f"{own} channels")
        raise ValueError(f"The encoder takes {kind}. Received: images of shape {images.shape}.")
    with model.distribute_strategy.scope():
        model.build(images.shape)
    if training:
        model.inspect(images)
    return x


def split_off(x: Any, y: Any, share: float) -> list[tuple[Any, Any]]:
    """Returns (images, labels) to train on, and the last `share` of them to validate on."""
    if user_input.is_dataset(x):
        raise ValueError("`validation_split` needs arrays. With a dataset, give `validation_data`.")
    cut = int(len(x) * (1 - share))
    return [(x[part], None if y is None else y[part]) for part in (slice(cut), slice(cut, None))]


def _of_arrays(model: Any, images: np.ndarray, labels: Any, batch_size: int) -> batching.Batches:
    if model.episode and batch_size % (replicas := model.distribute_strategy.num_replicas_in_sync):
        raise ValueError(f"{replicas} replicas cannot share `batch_size={batch_size}`. Double it.")
    return batching.Batches(
        lambda rows, _: images[rows], len(images), labels, batch_size, episode=model.episode
    )


def _standardized(model: Any, dataset: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
    replicas = model.distribute_strategy.num_replicas_in_sync
    # Sharing out whole files would give the workers batches of unequal size.
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    standard = user_input.standardize(dataset, model.label_count, batch_size, replicas)
    return standard.with_options(options)
