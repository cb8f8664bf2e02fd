"""Semantic segmentation with a fully convolutional head (Long et al. 2015)."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment.windows import Window
from tf_ssl.data.annotations.kind import NO_CLASS
from tf_ssl.methods.dense.base import DenseMethod
from tf_ssl.methods.table import SegmentationSettings
from tf_ssl.networks.dense_heads import fcn, upsampled

_LEAST_SHARE = 1e-3  # or a few stray pixels would outweigh all others
_LONGEST_SIDE_OF_LOGITS = 2048  # beyond it they would take gigabytes, so the mask is enlarged


@keras.saving.register_keras_serializable("tf_ssl")
class Segmentation(DenseMethod):
    """Its targets are class indices, [B, H, W], with -1 for pixels that do not count.

    Args:
        mask_values: What a predicted mask holds for each class.
        pixel_shares: Each class's share of the training pixels.
        favour_rare: The power of that share which divides the loss.
    """

    def __init__(
        self,
        encoder: keras.Model,
        mask_values: Sequence[int],
        pixel_shares: Sequence[float],
        favour_rare: float = SegmentationSettings.favour_rare,
        **kwargs: Any,
    ) -> None:
        super().__init__(encoder, **kwargs)
        self.mask_values, self.pixel_shares = tuple(mask_values), tuple(pixel_shares)
        self.favour_rare = favour_rare
        self.head = fcn(self.channels, len(mask_values))
        self.build((None, *self.image_shape))

    def logits(self, images: Tensor, size: tuple[Any, Any], training: bool) -> Tensor:
        coarse = self.head(self(images, training=training), training=training)
        return upsampled(coarse, self.stride, ops.shape(images)[1:3], size)

    def objective(self, images: Tensor, targets: Tensor) -> Tensor:
        logits = self.logits(images, images.shape[1:3], training=True)
        classes = ops.maximum(targets, 0)
        losses = ops.sparse_categorical_crossentropy(classes, logits, from_logits=True)
        weights = np.maximum(self.pixel_shares, _LEAST_SHARE, dtype=np.float32) ** -self.favour_rare
        return self.mean_over(
            losses, ops.where(targets > NO_CLASS, ops.take(weights, classes), 0.0)
        )

    def answer(self, images: Tensor, size: tuple[Any, Any]) -> dict[str, Tensor]:
        longest = max(_LONGEST_SIDE_OF_LOGITS, self.image_size)
        height, width = (ops.minimum(side, longest) for side in size)
        classes = ops.argmax(self.logits(images, (height, width), training=False), axis=-1)
        mask = ops.take(ops.array(self.mask_values, "int32"), classes)
        for axis, side, wanted in ((1, height, size[0]), (2, width, size[1])):
            mask = ops.take(mask, (2 * ops.arange(wanted) + 1) * side // (2 * wanted), axis)
        return {"mask": mask}

    def annotated(self, images: Tensor, targets: Tensor) -> Tensor:
        return targets > NO_CLASS

    def moved(self, targets: Tensor, window: Window) -> Tensor:
        return window.of_maps(ops.cast(targets, "int32"), outside=NO_CLASS)

    def get_config(self) -> dict[str, Any]:
        lists = {"mask_values": list(self.mask_values), "pixel_shares": list(self.pixel_shares)}
        return {**super().get_config(), **lists, "favour_rare": self.favour_rare}
