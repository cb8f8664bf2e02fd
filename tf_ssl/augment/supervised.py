"""The random augmentation of classifiers."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment import autoaugment, patches
from tf_ssl.augment.settings import NO_COLOR_CHANGES, WHOLE_IMAGE, AugmentSettings
from tf_ssl.augment.views import View
from tf_ssl.core.errors import UsageError


@keras.saving.register_keras_serializable("tf_ssl")
class Augment(View):
    """A view, then a shift, AutoAugment and Cutout. By default, CIFAR's shift and flip alone.

    Args:
        size: Side of the result, or (height, width).
        fill: Cutout's colour in 0-255, one value or three. The paper's zero after normalisation
            is the mean that the encoder subtracts.
        **settings: Any field of `AugmentSettings`, such as `cutout=16`, or of `ViewSettings`. For
            ImageNet's crops pass `crop_area=0.08, crop_ratio=4 / 3, padding=0`.

    >>> Augment(32, autoaugment=True, cutout=16)(ops.zeros((5, 32, 32, 3))).shape
    TensorShape([5, 32, 32, 3])
    """

    draws_per_image = View.draws_per_image + 4 + autoaugment.DRAWS

    def __init__(
        self, size: int | tuple[int, int], fill: float | Sequence[float] = 127.5, **settings: Any
    ) -> None:
        own = AugmentSettings.pick(settings)
        for_view: dict[str, Any] = WHOLE_IMAGE | NO_COLOR_CHANGES
        for_view |= {name: value for name, value in settings.items() if name not in own.fields()}
        if pairs := [name for name, value in for_view.items() if isinstance(value, tuple | list)]:
            raise UsageError(f"A classifier sees one view, so `{pairs[0]}` takes one number.")
        super().__init__(size, **for_view)
        self.extras, self.fill = own, fill

    def transform(self, images: Tensor, draws: Tensor) -> Tensor:
        images, draws = super().transform(images, draws), draws[:, View.draws_per_image :]
        if self.extras.padding:
            images = patches.pad_and_crop(images, draws[:, 0:2], self.extras.padding)
        if self.extras.autoaugment:
            images = autoaugment.autoaugment(images, draws[:, 4:])
        if self.extras.cutout:
            fill = ops.array(self.fill, "float32")
            images = patches.cutout(images, draws[:, 2:4], self.extras.cutout, fill)
        return images

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.extras.as_dict(), "fill": self.fill}
