"""BYOL's two view distributions (Grill et al. 2020, appendix B)."""

from typing import Any

import keras
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment import color, spatial
from tf_ssl.augment.layer import Augmentation
from tf_ssl.augment.settings import LARGEST_SIDE_WITHOUT_BLUR, ViewSettings
from tf_ssl.core.errors import UsageError

_STEPS = ("flip", "jitter", "gray", "blur", "solarize")


@keras.saving.register_keras_serializable("tf_ssl")
class View(Augmentation):
    """Crop, flip, turn, jitter, gray, blur and solarise, with separate draws for each image.

    Takes pixels 0-255, [B, H, W, C], and returns float32 pixels of the given size.

    Args:
        size: Side of the view, or (height, width).
        view: 0 or 1: which of the two distributions this is.
        seed: Seeds the draws when the layer is used alone. A method brings its own.
        **settings: Any field of `ViewSettings`, such as `flip=0`. The defaults are the paper's.

    >>> View(24, flip=0)(ops.zeros((5, 32, 48, 3))).shape
    TensorShape([5, 24, 24, 3])
    """

    draws_per_image = 18

    def __init__(
        self,
        size: int | tuple[int, int],
        view: int = 0,
        seed: int | None = None,
        name: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(seed=seed, name=name)
        self.height, self.width = (size, size) if isinstance(size, int) else size
        self.view = view
        self.settings = ViewSettings(**settings)
        if self.settings.chance("turn", view) and self.height != self.width:
            raise UsageError(f"`turn` needs square views. Received: size={size}.")

    def transform(self, images: Tensor, draws: Tensor) -> Tensor:
        settings = self.settings
        box_draws, amount_draws, order_draws = draws[:, 0:4], draws[:, 4:8], draws[:, 8:12]
        sigma = 0.1 + 1.9 * draws[:, 12]
        chance = {step: settings.chance(step, self.view) for step in _STEPS}
        chosen = {step: draws[:, 13 + i] < chance[step] for i, step in enumerate(_STEPS)}

        _, height, width, channels = ops.shape(images)
        x = ops.transpose(images, (0, 3, 1, 2)) / 255
        box = spatial.random_box(
            box_draws,
            height,
            width,
            settings.crop_area,
            settings.crop_ratio,
            self.width / self.height,
        )
        if settings.mix:
            x = color.mixed_in_power(x, settings.mix * amount_draws[:, 0])
        if settings.stretch > 1:
            x, box = spatial.stretching_box(x, box_draws, settings.stretch)
        x = spatial.resized_crop(x, box, (self.height, self.width), chosen["flip"])
        if turn := settings.chance("turn", self.view):
            share = (1024 * draws[:, 12]) % 1 / turn  # the low bits give an independent draw
            x = spatial.quarter_turns(x, ops.where(share < 1, ops.floor(4 * share), 0.0))
        if channels == 1:
            x = ops.repeat(x, 3, axis=1)
        if channels not in (1, 3):
            chance["gray"] = 0  # and the jitter below is that of bands
        if chance["jitter"] and channels not in (1, 3):
            amounts = (
                settings.brightness,
                settings.contrast,
                settings.channel_gain,
                settings.channel_dropout,
            )
            x = ops.where(
                color.per_image(chosen["jitter"]), color.jitter_bands(x, amount_draws, *amounts), x
            )
        elif chance["jitter"]:
            limits = [settings.brightness, settings.contrast, settings.saturation, settings.hue]
            amounts = (2 * amount_draws - 1) * ops.array(limits, "float32")
            amounts = ops.where(chosen["jitter"][:, None], amounts, 0.0)
            x = color.jitter(x, amounts, ops.argsort(order_draws, axis=1))
        if chance["gray"]:
            x = ops.where(color.per_image(chosen["gray"]), color.grayscale(x), x)
        if chance["blur"]:
            blurred = spatial.gaussian_blur(x, sigma, radius=min(self.height, self.width) // 20)
            x = ops.where(color.per_image(chosen["blur"]), ops.minimum(blurred, 1.0), x)
        if chance["solarize"]:
            x = ops.where(color.per_image(chosen["solarize"]), color.solarize(x), x)
        return ops.transpose(x[:, :channels] * 255, (0, 2, 3, 1))

    def plain(self, images: Tensor) -> Tensor:
        """Returns the middle of each image at the view's size."""
        if tuple(images.shape[1:3]) == (self.height, self.width):
            return images
        height, width = (ops.cast(side, "float32") for side in ops.shape(images)[1:3])
        scale = ops.minimum(height / self.height, width / self.width)
        sides = scale * self.height, scale * self.width
        ones = ops.ones_like(images[:, 0, 0, 0])
        box = spatial.Box(
            *(ones * x for x in ((height - sides[0]) / 2, (width - sides[1]) / 2, *sides))
        )
        planes = ops.transpose(images, (0, 3, 1, 2)) / 255
        planes = spatial.resized_crop(planes, box, (self.height, self.width), flip=ones < 0)
        return ops.transpose(planes * 255, (0, 2, 3, 1))

    def smaller(self) -> "View":
        """Returns this view at about 0.6 of the side, with crops down to half of the area."""
        size = max(2 * round(0.3 * self.height), 2), max(2 * round(0.3 * self.width), 2)
        area = self.settings.crop_area
        settings = self.settings.replace(crop_area=area / 2 if area < 1 else area)
        return View(size, self.view, self.seed, **settings.as_dict())

    def compute_output_shape(self, input_shape: tuple) -> tuple:
        return (input_shape[0], self.height, self.width, input_shape[3])

    def get_config(self) -> dict[str, Any]:
        own = {"size": (self.height, self.width), "view": self.view}
        return {**super().get_config(), **own, **self.settings.as_dict()}


def view_pair(size: int | tuple[int, int], **settings: Any) -> tuple[View, View]:
    """Returns BYOL's two views: the paper's, less the blur at 64 pixels or fewer.

    Args:
        size: Side of the views, or (height, width).
        **settings: Any field of `ViewSettings`. A chance is one number, or one for each view.

    >>> first, second = view_pair(32, flip=0, gray=(0.2, 0.5))
    """
    if (size if isinstance(size, int) else min(size)) <= LARGEST_SIDE_WITHOUT_BLUR:
        settings.setdefault("blur", 0.0)
    return View(size, view=0, **settings), View(size, view=1, **settings)
