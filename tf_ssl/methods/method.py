"""What every method shares: taking an encoder, taking data, and drawing random numbers."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment.layer import Augmentation
from tf_ssl.data.sampling import Episode
from tf_ssl.networks import encoders

if keras.backend.backend() == "tensorflow":  # the objectives run on other backends; `fit` does not
    from tf_ssl.methods import feeding, replicas, workers
    from tf_ssl.methods.resume import Resume

DEFAULT_BATCH_SIZE = 128


class Method(keras.Model):
    """A `keras.Model` that trains an encoder with its own loss.

    A subclass adds its heads in `build_heads` and writes `train_step` and `test_step`. They get
    `(images,)`, or `(images, labels)` if it has a `label_count`.
    """

    num_classes: int | None = None  # if the method takes labels
    episode: Episode | None = None  # if its batches are episodes
    augment: keras.Layer | None = None  # if it has one random view
    encoder: keras.Model
    image_shape: tuple[Any, Any, int]  # of what the encoder is shown
    _preprocess: encoders.Preprocess | None
    _encoder_pace: tuple[float, int] = (1, 0)

    def __init__(
        self,
        encoder: keras.Model,
        preprocess: encoders.Preprocess | None,
        seed: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        if not isinstance(encoder, keras.Model):
            raise TypeError(f"`encoder` must be a keras.Model. Received: {encoder!r}.")
        # Untracked until `build` joins the two: Keras saves layers by order, and forgets none.
        self.__dict__.update(encoder=encoder, _preprocess=preprocess)
        # Without a seed, follow keras.utils.set_random_seed as every layer does.
        self.seed = int(keras.random.SeedGenerator(seed).state.numpy()[0]) % 2**31
        # Batches trained on so far: with `seed`, all that the next batch and its draws depend on.
        self.step = self.add_weight(
            shape=(), dtype="int64", initializer="zeros", trainable=False, name="step"
        )
        self.loss_tracker = keras.metrics.Mean(name="loss")

    def build_heads(self, size: tuple[int, int], features: int) -> None:
        """Adds what the method needs beside an encoder from `size` to `features` dimensions."""
        raise NotImplementedError

    def encoder_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Returns the size of what the encoder is shown, given that of the images."""
        return self.size_after(self.augment, height, width) if self.augment else (height, width)

    def build_if_size_is_known(self) -> None:
        """Builds at once if the encoder fixes its input; otherwise the first data decides."""
        shape = encoders.declared_shape(self.encoder)
        if shape and None not in shape:
            self.build((None, *shape))

    def build(self, input_shape: Sequence[Any]) -> None:
        if self.built:
            return
        declared = encoders.declared_shape(self.encoder)
        fixed = declared or (None, None, None)
        size = self.encoder_input_size(fixed[0] or input_shape[1], fixed[1] or input_shape[2])
        shape = (*size, fixed[2] or input_shape[3])
        self.encoder = encoders.as_encoder(self.encoder, declared or shape, self._preprocess)
        self._preprocess = None
        self.image_shape = shape
        self.build_heads(size, self.encoder(keras.Input(shape)).shape[-1])

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        """Returns the encoder's features, [B, D]."""
        return self.encoder(self.pixels(images), training=training)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [self.loss_tracker]

    @property
    def needs_labels(self) -> bool:
        return self.label_count is not None

    @property
    def label_count(self) -> int | None:
        return self.num_classes

    @property
    def batches_per_update(self) -> int:
        batches = 1
        optimizer: Any = getattr(self, "optimizer", None)
        while optimizer is not None:  # one may wrap another
            batches *= getattr(optimizer, "batches", optimizer.gradient_accumulation_steps or 1)
            optimizer = getattr(optimizer, "inner_optimizer", None)
        return batches

    @property
    def steps_done(self) -> int:
        return int(self.step.numpy()) // self.batches_per_update

    def pixels(self, images: Tensor) -> Tensor:
        """Returns float32 images with as many channels as the encoder takes."""
        images = ops.cast(images, "float32")
        return ops.repeat(images, 3, axis=-1) if images.shape[-1] < self.image_shape[2] else images

    def plain(self, images: Tensor) -> Tensor:
        """Returns the images as the encoder is shown them outside training."""
        images = self.pixels(images)
        return self.augment(images, training=False) if self.augment else images

    def key(self, stream: int, training: bool = True) -> tuple[int, Tensor]:
        """Returns the seed of this step's draws; each `stream`, 0 to 7, has its own.

        Outside training the step counts as fixed, so that validation losses can be compared.
        """
        step = ops.cast(self.step, "int32") if training else -1
        return self.seed, 8 * step + stream

    def augmented(
        self, layer: keras.Layer, images: Tensor, stream: int, training: bool = True
    ) -> Tensor:
        """Applies `layer`. Ours get draws that follow from (seed, step, place in the batch)."""
        if not isinstance(layer, Augmentation):
            return layer(self.pixels(images), training=True)
        draws = self.draws(images, layer.draws_per_image, stream, training)
        return layer(self.pixels(images), draws, training=True)

    def draws(self, batch: Tensor, count: int, stream: int, training: bool = True) -> Tensor:
        """Returns `count` numbers in [0, 1) for each row of `batch`."""
        return replicas.uniform_draws(batch, count, self.key(stream, training))

    def size_after(self, layer: keras.Layer, height: int, width: int) -> tuple[int, int]:
        """Returns the size of what an augmentation layer makes of images of the given size."""
        channels = (encoders.declared_shape(self.encoder) or [3])[-1]
        return layer(keras.Input((height, width, channels)), training=True).shape[1:3]

    def descend(self, objective: Callable[[], Any]) -> Any:
        """Takes one optimizer step on `objective()`: a loss per image, or that and more."""
        share, after_updates = self._encoder_pace
        if (share, after_updates) == (1, 0):
            result = replicas.descend(self, objective)
        else:
            weights = [weight for weight in self.encoder.weights if "float" in weight.dtype]
            before = [ops.copy(weight) for weight in weights]
            has_begun = ops.cast(self.optimizer.iterations >= after_updates, "float32")
            result = replicas.descend(self, objective)
            for weight, old in zip(weights, before, strict=True):
                kept = has_begun * (share if weight.trainable else 1)  # statistics keep their pace
                weight.assign(old + ops.cast(kept, weight.dtype) * (weight - old))
        self.step.assign_add(1)
        return result

    def pace_encoder(self, share: float = 1.0, after_updates: int = 0) -> None:
        """Has a pretrained encoder wait for the new heads, and then learn at `share` of their rate.

        Its weights and statistics stay as they are for the first `after_updates`.
        """
        self.__dict__["_encoder_pace"], self.train_function = (share, after_updates), None

    def across_replicas(self, local: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows of all replicas, with their gradients, and the places of our own."""
        if keras.backend.backend() != "tensorflow":
            return local, ops.arange(local.shape[0])
        return replicas.global_batch(local), replicas.own_places(local)

    def inspect(self, images: Any) -> None:
        """Looks at the first training images, to warn of a poor fit to the method."""

    def on_every_replica(self, update: Callable[..., None]) -> Callable[..., None]:
        """Returns `update`, compiled for use in a callback."""
        return replicas.on_every_replica(self, update)

    def required_callbacks(self, given: Sequence[Any]) -> list[keras.callbacks.Callback]:
        """Returns the callbacks to train with, given those of the user."""
        # Stock callbacks know which way is better only for metrics that were passed to `compile`.
        accuracies = {prefix + each.name for each in self.metrics[1:] for prefix in ("", "val_")}
        for callback in given:
            if (
                getattr(callback, "monitor", None) in accuracies
                and vars(callback).get("mode") == "auto"
            ):
                callback.mode = "max"
        return list(given)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: str | int = "auto",
        callbacks: Sequence[Any] | None = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """Trains as `keras.Model.fit` does, on arrays or any dataset of pixels 0-255."""
        self._check_can_fit(kwargs)
        batch_size = batch_size or self._usual_batch_size
        if validation_split and validation_data is None:
            (x, y), validation_data = feeding.split_off(x, y, validation_split)
        feed = feeding.TrainingFeed(self, x, y, batch_size, shuffle)
        validation_size = kwargs.pop("validation_batch_size", None) or feed.batch_size
        if validation_data is not None:
            images, labels, _ = keras.utils.unpack_x_y_sample_weight(validation_data)
            validation_data = feeding.checked(self, images, labels, validation_size)
        callbacks = self.required_callbacks(keras.tree.flatten(callbacks or []))
        callbacks.sort(key=lambda callback: isinstance(callback, Resume))  # it saves the others
        resume = callbacks[-1] if callbacks and isinstance(callbacks[-1], Resume) else None
        steps = kwargs.pop("steps_per_epoch", None) or feed.steps_per_epoch(count=bool(resume))

        with contextlib.ExitStack() as stack:
            if resume:
                arguments = {"epochs": epochs, "initial_epoch": kwargs.get("initial_epoch", 0)}
                arguments |= {"steps_per_epoch": steps, **feed.description()}
                stack.enter_context(resume.around_fit(self, callbacks, arguments))
                kwargs["initial_epoch"] = resume.epoch
            return super().fit(
                feed.dataset(resume.batches_done if resume else None),
                epochs=epochs,
                verbose=verbose,
                callbacks=callbacks,
                validation_data=validation_data,
                shuffle=False,
                steps_per_epoch=steps,
                **kwargs,
            )

    def evaluate(
        self, x: Any = None, y: Any = None, batch_size: int | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Evaluates as `keras.Model.evaluate` does, on the kinds of data that `fit` takes."""
        if not kwargs.get("_use_cached_eval_dataset"):  # `fit` has prepared its validation data
            x = feeding.checked(self, x, y, batch_size or self._usual_batch_size)
        return super().evaluate(x, None, None, *args, **kwargs)

    def predict_step(self, *args: Any) -> Any:
        is_tensorflow = keras.backend.backend() == "tensorflow"
        return replicas.predict_step(self, *args) if is_tensorflow else super().predict_step(*args)

    def build_optimizer(self) -> None:
        optimizer = getattr(self, "optimizer", None)
        if optimizer is not None and not optimizer.built:
            with self.distribute_strategy.scope():
                optimizer.build(self.trainable_variables)

    def get_config(self) -> dict[str, Any]:
        config = {"name": self.name, "dtype": self.dtype_policy.name, "seed": self.seed}
        return {**config, "encoder": self.encoder, "preprocess": self._preprocess}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config, custom_objects))

    @property
    def _usual_batch_size(self) -> int:
        replicas = self.distribute_strategy.num_replicas_in_sync
        return self.episode.size * replicas if self.episode else DEFAULT_BATCH_SIZE

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        """Keras's own averages a batch over the replicas, which several workers cannot do."""
        self.build_optimizer()

    def _make_function(self, step_function: Callable[[Any], Any]) -> Any:
        if workers.count(self.distribute_strategy) == 1:
            return super()._make_function(step_function)
        # Keras averages the workers' logs along an axis, which plain numbers lack.
        return super()._make_function(
            lambda data: {name: value[None] for name, value in step_function(data).items()}
        )

    def _check_can_fit(self, arguments: dict[str, Any]) -> None:
        for name in ("sample_weight", "class_weight"):
            if arguments.get(name) is not None:
                raise ValueError(f"{type(self).__name__} does not take `{name}`. Leave it out.")
        if not self.compiled:
            raise ValueError("Call `compile(optimizer=...)` before `fit`.")
        optimizer: Any = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        joins_batches = optimizer.gradient_accumulation_steps or self.steps_per_execution > 1
        if joins_batches and self.distribute_strategy.num_replicas_in_sync > 1:
            raise ValueError(
                "Keras cannot run `gradient_accumulation_steps` or `steps_per_execution` on "
                "several replicas. Leave them out; `tf_ssl.Accumulate` can replace the first."
            )
