"""AutoAugment's CIFAR-10 policy (Cubuk et al. 2019), with Pillow's arithmetic.

Images are channels-last, with whole values in 0-255. Parameters hold one value per image, [B].
"""

import math

import numpy as np
from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment.color import per_image
from tf_ssl.augment.patches import affine

OPERATIONS = (
    "none", "shear_y", "translate_x", "translate_y", "rotate", "color", "contrast", "sharpness",
    "brightness", "invert", "posterize", "solarize", "autocontrast", "equalize",
)  # fmt: skip

# Each image takes one row and runs its two steps: operation, chance, level from 0 to 9.
POLICY = (
    (("invert", 0.1, 0), ("contrast", 0.2, 6)),
    (("rotate", 0.7, 2), ("translate_x", 0.3, 9)),
    (("sharpness", 0.8, 1), ("sharpness", 0.9, 3)),
    (("shear_y", 0.5, 8), ("translate_y", 0.7, 9)),
    (("autocontrast", 0.5, 0), ("equalize", 0.9, 0)),
    (("shear_y", 0.2, 7), ("posterize", 0.3, 7)),
    (("color", 0.4, 3), ("brightness", 0.6, 7)),
    (("sharpness", 0.3, 9), ("brightness", 0.7, 9)),
    (("equalize", 0.6, 0), ("equalize", 0.5, 0)),
    (("contrast", 0.6, 7), ("sharpness", 0.6, 5)),
    (("color", 0.7, 7), ("translate_x", 0.5, 8)),
    (("equalize", 0.3, 0), ("autocontrast", 0.4, 0)),
    (("translate_y", 0.4, 3), ("sharpness", 0.2, 6)),
    (("brightness", 0.9, 6), ("color", 0.2, 8)),
    (("solarize", 0.5, 2), ("invert", 0.0, 0)),
    (("equalize", 0.2, 0), ("autocontrast", 0.6, 0)),
    (("equalize", 0.2, 0), ("equalize", 0.6, 0)),
    (("color", 0.9, 9), ("equalize", 0.6, 0)),
    (("autocontrast", 0.8, 0), ("solarize", 0.2, 8)),
    (("brightness", 0.1, 3), ("color", 0.7, 0)),
    (("solarize", 0.4, 5), ("autocontrast", 0.9, 0)),
    (("translate_y", 0.9, 9), ("translate_y", 0.7, 9)),
    (("autocontrast", 0.9, 0), ("solarize", 0.8, 3)),
    (("equalize", 0.8, 0), ("invert", 0.1, 0)),
    (("translate_y", 0.7, 9), ("autocontrast", 0.9, 0)),
)
DRAWS = 5  # the row; then, for each step, whether and in which direction


def autoaugment(images: Tensor, draws_b5: Tensor) -> Tensor:
    table = [[(OPERATIONS.index(name), *numbers) for name, *numbers in row] for row in POLICY]
    rows = ops.cast(draws_b5[:, 0] * len(POLICY), "int32")
    steps = ops.take(np.array(table, np.float32), rows, axis=0)
    images = ops.round(images)
    for turn in (0, 1):
        operation, chance, level = ops.unstack(steps[:, turn], num=3, axis=1)
        operation = ops.where(draws_b5[:, 1 + turn] < chance, operation, 0.0)
        images = operate(images, operation, ops.where(draws_b5[:, 3 + turn] < 0.5, -level, level))
    return images


def operate(images: Tensor, operation: Tensor, signed_level: Tensor) -> Tensor:
    """Gives each image its own one of `OPERATIONS`, by index; the others pass it unchanged."""
    chosen = {name: ops.equal(operation, index) for index, name in enumerate(OPERATIONS)}
    strength = {name: ops.where(chosen[name], signed_level / 9, 0.0) for name in OPERATIONS}
    images = affine(images, _geometry(strength, *images.shape[1:3]), fill=128.0)

    gray = _gray(images)
    mean = ops.floor(ops.mean(gray, axis=(1, 2), keepdims=True) + 0.5)
    plain = images
    for name, version in (("color", gray), ("contrast", mean), ("sharpness", _smooth(images))):
        plain = ops.where(per_image(chosen[name]), version, plain)
    plain = ops.where(per_image(chosen["brightness"]), 0.0, plain)
    images = ops.floor(
        ops.clip(plain + per_image(1 + 0.1 * signed_level) * (images - plain), 0, 255)
    )

    share = per_image(ops.abs(signed_level) / 9)
    step = 2 ** (8 - ops.round(8 - 4 * share))
    results = {
        "invert": 255 - images,
        "posterize": ops.floor(images / step) * step,
        "solarize": ops.where(images >= 256 * (1 - share), 255 - images, images),
        "autocontrast": _autocontrast(images),
        "equalize": _equalize(images),
    }
    for name, result in results.items():
        images = ops.where(per_image(chosen[name]), result, images)
    return images


def _geometry(strength: dict[str, Tensor], height: int, width: int) -> Tensor:
    angle = math.radians(30) * strength["rotate"]
    cos, sin, x, y = ops.cos(angle), ops.sin(angle), width / 2, height / 2
    shift_x = x - cos * x + sin * y + 0.453 * width * strength["translate_x"]
    shift_y = y - sin * x - cos * y + 0.453 * height * strength["translate_y"]
    return ops.stack([cos, -sin, shift_x, sin + 0.3 * strength["shear_y"], cos, shift_y], axis=1)


def _gray(images: Tensor) -> Tensor:
    if images.shape[-1] != 3:
        return ops.round(ops.mean(images, axis=-1, keepdims=True))
    shares = ops.array([19595, 38470, 7471], "float32") / 2**16  # Pillow's, and exact in float32
    return ops.floor(ops.sum(images * shares, axis=-1, keepdims=True) + 0.5)


def _smooth(images: Tensor) -> Tensor:
    """Filters with 3x3 ones around a 5, over 13. The border stays."""
    rows = images[:, :-2] + images[:, 1:-1] + images[:, 2:]
    inner = images[:, 1:-1, 1:-1]
    smooth = (rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:] + 4 * inner) / 13
    return images + ops.pad(ops.round(smooth) - inner, [(0, 0), (1, 1), (1, 1), (0, 0)])


def _autocontrast(images: Tensor) -> Tensor:
    low, high = ops.min(images, (1, 2), keepdims=True), ops.max(images, (1, 2), keepdims=True)
    stretched = ops.floor((images - low) * 255 / ops.maximum(high - low, 1))
    return ops.where(high > low, stretched, images)


def _equalize(images: Tensor) -> Tensor:
    count, height, width, channels = ops.shape(images)
    planes = ops.reshape(ops.arange(count * channels), (-1, 1, 1, channels))
    bins = ops.reshape(256 * planes + ops.cast(images, "int32"), (-1,))
    histograms = ops.segment_sum(ops.ones_like(bins, "float32"), bins, count * channels * 256)
    histograms = ops.reshape(histograms, (-1, 256))
    darker = ops.reshape(ops.cumsum(histograms, axis=1) - histograms, (-1,))
    darker = ops.reshape(ops.take(darker, bins), (-1, height, width, channels))
    step = ops.floor(ops.max(darker, (1, 2), keepdims=True) / 255)  # leaves out the brightest
    equalized = ops.floor((darker + ops.floor(step / 2)) / ops.maximum(step, 1))
    return ops.where(step > 0, ops.minimum(equalized, 255), images)
