"""Turns; and crop, flip and blur, each as two matrix products per image.

Images are channels-first, [B, C, H, W], so that every product and every later per-image factor
runs over contiguous memory. Parameters hold one value per image, [B].
"""

import math
from typing import NamedTuple

from keras import KerasTensor as Tensor
from keras import ops


class Box(NamedTuple):
    """In pixels, as float32."""

    top: Tensor
    left: Tensor
    height: Tensor
    width: Tensor


def random_box(
    draws_b4: Tensor,
    height: Tensor,
    width: Tensor,
    min_area: float,
    max_ratio: float,
    aspect: float = 1,
) -> Box:
    """Turns uniform draws into boxes of uniform area and log-uniform shape around `aspect`."""
    height, width = ops.cast(height, "float32"), ops.cast(width, "float32")
    area_draw, ratio_draw, top_draw, left_draw = ops.unstack(draws_b4, num=4, axis=1)
    area = (min_area + (1 - min_area) * area_draw) * height * width
    ratio = aspect * ops.exp(math.log(max_ratio) * (2 * ratio_draw - 1))
    box_height = ops.clip(ops.round(ops.sqrt(area / ratio)), 1.0, height)
    box_width = ops.clip(ops.round(ops.sqrt(area * ratio)), 1.0, width)
    top = ops.floor(top_draw * (height - box_height + 1))
    left = ops.floor(left_draw * (width - box_width + 1))
    return Box(top, left, box_height, box_width)


def stretching_box(images: Tensor, draws_b4: Tensor, most: float) -> tuple[Tensor, Box]:
    """BYOL-A's crop: returns the spectrograms with silence around them, and boxes in those."""
    height, width = images.shape[2:]
    margin = round(width * (most - 1) / 2)
    factors = 1 / most + (most - 1 / most) * draws_b4[:, :2]
    sides = ops.minimum(ops.round(factors * [height, width]), [height, width + 2 * margin])
    corners = ops.floor(draws_b4[:, 2:] * ([height, width + 2 * margin] - sides + 1))
    padded = ops.pad(images, [(0, 0), (0, 0), (0, 0), (margin, margin)])
    return padded, Box(corners[:, 0], corners[:, 1], sides[:, 0], sides[:, 1])


def resized_crop(images: Tensor, box: Box, size: tuple[int, int], flip: Tensor) -> Tensor:
    """Cuts out each box, resizes it as Pillow's bicubic filter does, and mirrors where `flip`."""
    _, _, height, width = ops.shape(images)
    rows = _bicubic_weights(box.top, box.height, height, size[0], ops.zeros_like(flip))
    columns = _bicubic_weights(box.left, box.width, width, size[1], flip)
    return ops.clip(filtered(images, rows, columns), 0.0, 1.0)


def quarter_turns(images: Tensor, turns: Tensor) -> Tensor:
    """Turns each square image counter-clockwise, 0 to 3 times."""
    turns = turns[:, None, None, None]
    images = ops.where(ops.equal(turns % 2, 1), ops.flip(ops.swapaxes(images, 2, 3), 2), images)
    return ops.where(turns >= 2, ops.flip(ops.flip(images, 2), 3), images)


def gaussian_blur(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Blurs with `2 * radius + 1` taps that sum to 1, taking black beyond the border."""
    _, _, height, width = ops.shape(images)
    sigma = sigma[:, None, None]

    def bell(offset: Tensor) -> Tensor:
        return ops.where(ops.abs(offset) <= radius, ops.exp(-0.5 * ops.square(offset / sigma)), 0.0)

    total = ops.sum(bell(positions(2 * radius + 1) - radius), axis=-1, keepdims=True)
    rows, columns = (
        bell(positions(side)[:, None] - positions(side)) / total for side in (height, width)
    )
    return filtered(images, rows, columns)


def filtered(images: Tensor, rows_bsh: Tensor, columns_bsw: Tensor) -> Tensor:
    return ops.matmul(
        ops.matmul(rows_bsh[:, None], images), ops.swapaxes(columns_bsw, 1, 2)[:, None]
    )


def _bicubic_weights(
    start: Tensor, length: Tensor, side: Tensor, size: int, flip: Tensor
) -> Tensor:
    """Returns [B, size, side]: the share of each source pixel in each output pixel."""
    start, length = start[:, None, None], length[:, None, None]
    fraction = ((positions(size) + 0.5) / size)[:, None]
    centre = start + length * ops.where(flip[:, None, None], 1 - fraction, fraction)
    source = positions(side) + 0.5
    # A shrinking crop widens the filter, or it would alias.
    x = ops.abs(source - centre) / ops.maximum(length / size, 1.0)
    x = ops.minimum(x, 2.0)
    keys = ops.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights = keys * ops.cast(ops.logical_and(source > start, source < start + length), "float32")
    return weights / ops.sum(weights, axis=-1, keepdims=True)


def linear_weights(places_1: Tensor, count: Tensor) -> Tensor:
    """Returns [..., count]: each pixel's share when interpolating at `places_1`, [..., 1]."""
    return ops.relu(1 - ops.abs(places_1 - positions(count)))


def positions(count: Tensor) -> Tensor:
    return ops.cast(ops.arange(count), "float32")
