"""What our augmentation layers share: they are pure functions of images and draws."""

from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import ops


class Augmentation(keras.Layer):
    """A layer whose randomness is a table of uniform numbers with one row per image.

    A method derives the table from its seed and step, so that the result does not depend on the
    number of replicas or on a restart. Called without one, the layer draws its own.
    """

    draws_per_image: int

    def __init__(self, seed: int | None = None, name: str | None = None) -> None:
        super().__init__(name=name, dtype="float32")
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.built = True

    def transform(self, images: Tensor, draws: Tensor) -> Tensor:
        """Maps float32 pixels 0-255 and `draws` [B, draws_per_image] in [0, 1) to pixels."""
        raise NotImplementedError

    def plain(self, images: Tensor) -> Tensor:
        """Returns what the layer gives outside training."""
        raise NotImplementedError

    def call(self, images: Tensor, draws: Tensor | None = None, training: bool = True) -> Tensor:
        images = ops.cast(images, "float32")
        if not training:
            return self.plain(images)
        if draws is None:
            shape = (ops.shape(images)[0], self.draws_per_image)
            draws = keras.random.uniform(shape, dtype="float32", seed=self.seed_generator)
        return self.transform(images, draws)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "seed": self.seed}
