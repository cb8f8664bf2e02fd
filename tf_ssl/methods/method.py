"""What every method shares: an encoder, random draws and an optimizer step."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment.layer import Augmentation
from tf_ssl.core import keras_compat
from tf_ssl.data.sampling import Episode
from tf_ssl.networks import encoders
from tf_ssl.networks.published import vit

# The objectives run on other backends too; `fit` does not.
if ON_TENSORFLOW := keras.backend.backend() == "tensorflow":
    from tf_ssl.training import fitting, replicas


class _BuildsEarly(type):
    """Builds a new method at once if its encoder fixes its input; otherwise the first data does."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        model = super().__call__(*args, **kwargs)
        if (shape := encoders.declared_shape(model.encoder)) and None not in shape:
            model.build((None, *shape))
        return model


class Method(keras_compat.Model, metaclass=_BuildsEarly):
    """A `keras.Model` that trains an encoder with its own loss.

    Most new methods subclass `TwoViews` or `Classifier`. A direct subclass adds its heads in
    `build_heads` and writes `train_step`, which gets `(images,)`; or `(images, labels)` if it sets
    `label_count`.

    Args:
        encoder: Any Keras image model. Feature maps are averaged to one vector per image.
        preprocess: A layer or function from pixels 0-255 to what `encoder` expects. It becomes
            part of `self.encoder`. Networks from `keras.applications` get theirs by default.
        seed: Fixes the augmentation and the order of array data.

    >>> class PredictBrightness(Method):
    ...     def build_heads(self, size, features):
    ...         self.head = keras.Sequential([keras.Input((features,)), keras.layers.Dense(1)])
    ...
    ...     def train_step(self, data):
    ...         pixels = self.pixels(data[0])
    ...         truth = ops.mean(pixels / 255, axis=(1, 2, 3))
    ...         loss = self.minimize(lambda: (self.head(self.encoder(pixels))[:, 0] - truth) ** 2)
    ...         self.loss_tracker.update_state(loss)
    ...         return self.get_metrics_result()
    >>> model = PredictBrightness(encoder)
    >>> model.compile("sgd")
    >>> list(model.fit(images, verbose=0).history)
    ['loss']
    """

    label_count: int | None = None  # if it takes labels: they lie below this, unless it is 0
    episode: Episode | None = None  # if its batches are episodes
    augment: keras.Layer | None = None  # if it has one random view
    encoder: keras.Model
    image_shape: tuple[Any, Any, int]  # of what the encoder is shown
    _preprocess: encoders.Preprocess | None
    _encoder_pace: tuple[list[float], int] | None = None

    if ON_TENSORFLOW:
        fit, evaluate, predict_step = fitting.fit, fitting.evaluate, replicas.predict_step

    def __init__(
        self,
        encoder: keras.Model,
        preprocess: encoders.Preprocess | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        if not isinstance(encoder, keras.Model):
            raise TypeError(f"`encoder` must be a keras.Model. Received: {encoder!r}.")
        # Keras would save the bare encoder beside the one that `build` makes of these two.
        self.set_untracked(encoder=encoder, _preprocess=preprocess)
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

    def build(self, input_shape: Sequence[Any]) -> None:
        if self.built:
            return
        declared = encoders.declared_shape(self.encoder)
        fixed = declared or (None, None, None)
        shape: Any = (
            fixed[0] or input_shape[1],
            fixed[1] or input_shape[2],
            fixed[2] or input_shape[3],
        )
        if view := self.augment or next(iter(getattr(self, "views", ())), None):
            shape = (*view(keras.Input(shape), training=True).shape[1:3], shape[2])
        self.encoder = encoders.as_encoder(self.encoder, declared or shape, self._preprocess)
        self._preprocess, self.image_shape = None, shape
        self.add_parts(shape[:2], self.encoder(keras.Input(shape)).shape[-1])

    def add_parts(self, size: tuple[int, int], features: int) -> None:
        """Lets a base class add its own parts around those of `build_heads`."""
        self.build_heads(size, features)

    def call(self, images: Tensor, training: bool = False) -> Tensor:
        """Returns the encoder's features, [B, D]."""
        return self.encoder(self.pixels(images), training=training)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [self.loss_tracker]

    def pixels(self, images: Tensor) -> Tensor:
        """Returns float32 images with as many channels as the encoder takes."""
        images = ops.cast(images, "float32")
        return (
            ops.repeat(images, 3, axis=-1)
            if images.shape[-1] < self.image_shape[2] == 3
            else images
        )

    def augmented(
        self, layer: keras.Layer | None, images: Tensor, stream: int = 0, training: bool = True
    ) -> Tensor:
        """Applies `layer`, if any. Ours get draws that follow from (seed, step, place in batch)."""
        if not isinstance(layer, Augmentation):
            return layer(self.pixels(images), training=True) if layer else self.pixels(images)
        draws = self.draws(images, layer.draws_per_image, stream, training)
        return layer(self.pixels(images), draws, training=True)

    def plain(self, images: Tensor) -> Tensor:
        """Returns the images as the encoder is shown them outside training."""
        images = self.pixels(images)
        return self.augment(images, training=False) if self.augment else images

    def draws(self, batch: Tensor, count: int, stream: int, training: bool = True) -> Tensor:
        """Returns `count` numbers in [0, 1) for each row of `batch`. Streams 0 to 7 differ."""
        return replicas.uniform_draws(batch, count, replicas.key(self, stream, training))

    def minimize(self, objective: Callable[[], Any]) -> Any:
        """Takes one optimizer step on `objective()`: a loss per image, or that and more."""
        result = replicas.minimize(self, objective, self._encoder_pace)
        self.step.assign_add(1)
        return result

    def pace_encoder(
        self, share: float = 1.0, after_updates: int = 0, layer_decay: float = 1.0
    ) -> None:
        """Gives the encoder `share` of the heads' learning rate, and none for `after_updates`.

        Each block of a transformer gets `layer_decay` times the rate of the one above it.
        """
        shares = [share * layer_decay**count for count in vit.blocks_above(self.encoder)]
        is_paced = after_updates or any(each != 1 for each in shares)
        pace = (shares, after_updates) if is_paced else None
        self.set_untracked(_encoder_pace=pace, train_function=None)

    def across_replicas(self, local: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rows of all replicas, with their gradients, and the places of our own."""
        if not ON_TENSORFLOW:
            return local, ops.arange(local.shape[0])
        return replicas.global_batch(local), replicas.own_places(local)

    def inspect(self, images: Any) -> None:
        """Looks at the first training images, to warn of a poor fit to the method."""

    def required_callbacks(self, given: Sequence[Any]) -> list[keras.callbacks.Callback]:
        """Returns the callbacks to train with, given those of the user."""
        return list(given)

    def get_config(self) -> dict[str, Any]:
        config = {"name": self.name, "dtype": self.dtype_policy.name, "seed": self.seed}
        return {**config, "encoder": self.encoder, "preprocess": self._preprocess}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config, custom_objects))
