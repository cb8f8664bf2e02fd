"""Depth from one image, by up-projections and the reverse Huber loss (Laina et al. 2016)."""

from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment.windows import Window
from tf_ssl.losses import reverse_huber
from tf_ssl.methods.dense.base import DenseMethod
from tf_ssl.networks.dense_heads import up_projections, upsampled


@keras.saving.register_keras_serializable("tf_ssl")
class Depth(DenseMethod):
    """Its targets are metres, [B, H, W], with 0 for pixels that have no reading.

    Args:
        typical_depth: The unit of the head, which starts out predicting it everywhere.
    """

    def __init__(self, encoder: keras.Model, typical_depth: float, **kwargs: Any) -> None:
        super().__init__(encoder, **kwargs)
        self.typical_depth, self.blocks = typical_depth, max(self.stride.bit_length() - 2, 0)
        self.head = up_projections(self.channels, self.blocks)  # up to a stride of 2
        self.build((None, *self.image_shape))

    def metres(self, images: Tensor, size: tuple[Any, Any], training: bool) -> Tensor:
        coarse = self.head(self(images, training=training), training=training)
        offsets = upsampled(coarse, self.stride / 2**self.blocks, ops.shape(images)[1:3], size)
        return self.typical_depth * (1 + offsets[..., 0])

    def objective(self, images: Tensor, targets: Tensor) -> Tensor:
        is_valid = targets > 0
        predicted = self.metres(images, images.shape[1:3], training=True)
        errors = ops.where(is_valid, ops.abs(predicted - targets), 0.0)
        largest, _ = self.across_replicas(ops.stop_gradient(ops.max(errors, axis=(1, 2))))
        return self.mean_over(reverse_huber(errors, 0.2 * ops.max(largest)), is_valid)

    def answer(self, images: Tensor, size: tuple[Any, Any]) -> dict[str, Tensor]:
        nearest = 0.01 * self.typical_depth
        return {"depth": ops.maximum(self.metres(images, size, training=False), nearest)}

    def annotated(self, images: Tensor, targets: Tensor) -> Tensor:
        return targets > 0

    def moved(self, targets: Tensor, window: Window) -> Tensor:
        """What is enlarged looks nearer by that much."""
        return window.of_maps(targets, outside=0.0) / window.zoom[:, None, None]

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "typical_depth": self.typical_depth}
