"""Shifts, Cutout and CutMix. Images are channels-last; draws are uniform in [0, 1).

Shapes: B images, N classes.
"""

from keras import KerasTensor as Tensor
from keras import ops


def pad_and_crop(images: Tensor, draws_b2: Tensor, padding: int) -> Tensor:
    """Pads with black and crops back at a random place: a shift of up to `padding` each way."""
    shifts_b2 = ops.floor(draws_b2 * (2 * padding + 1)) - padding
    ones, zeros = ops.ones_like(shifts_b2[:, 0]), ops.zeros_like(shifts_b2[:, 0])
    matrices = ops.stack([ones, zeros, shifts_b2[:, 0], zeros, ones, shifts_b2[:, 1]], axis=1)
    return affine(images, matrices, fill=0.0)


def affine(images: Tensor, matrices_b6: Tensor, fill: float) -> Tensor:
    """Gives the pixel centred on (x, y) the value at `(a x + b y + c, d x + e y + f)`."""
    _, height, width, channels = images.shape
    a, b, c, d, e, f = (m[:, None, None] for m in ops.unstack(matrices_b6, num=6, axis=1))
    y, x = (
        ops.arange(height, dtype="float32")[:, None] + 0.5,
        ops.arange(width, dtype="float32") + 0.5,
    )
    column, row = ops.floor(a * x + b * y + c), ops.floor(d * x + e * y + f)
    kept_column, kept_row = ops.clip(column, 0, width - 1), ops.clip(row, 0, height - 1)
    outside = ops.logical_or(ops.not_equal(column, kept_column), ops.not_equal(row, kept_row))
    first_pixels = ops.arange(ops.shape(images)[0])[:, None, None] * (height * width)
    sources = first_pixels + ops.cast(kept_row * width + kept_column, "int32")
    moved = ops.take(ops.reshape(images, (-1, channels)), sources, axis=0)
    return ops.where(outside[..., None], fill, moved)


def cutout(images: Tensor, draws_b2: Tensor, side: int, fill: Tensor) -> Tensor:
    """Fills one square per image. Its centre is uniform; the border clips it, never shifts it."""
    return ops.where(_box(images, draws_b2, side, side), fill, images)


def cutmix(
    images: Tensor, targets_bn: Tensor, draws: Tensor, chance: float
) -> tuple[Tensor, Tensor]:
    """Fills one box of every image from a shuffled batch, and mixes the targets by area.

    `draws` is [4 + B]. As in the official code, the batch shares one choice and one box.
    """
    _, height, width, _ = images.shape
    side = ops.where(draws[0] < chance, ops.sqrt(1 - draws[1]), 0.0)  # Beta(1, 1) is uniform
    sides = (2 * ops.floor(side * length / 2) for length in (height, width))
    inside = _box(images, draws[None, 2:4], *sides)
    share, partners = ops.mean(ops.cast(inside, "float32")), ops.argsort(draws[4:])
    mixed = ops.where(inside, ops.take(images, partners, axis=0), images)
    return mixed, (1 - share) * targets_bn + share * ops.take(targets_bn, partners, axis=0)


def _box(images: Tensor, centre_draws_b2: Tensor, box_height: Tensor, box_width: Tensor) -> Tensor:
    """Returns a mask, [B, H, W, 1]."""

    def span(draws_b: Tensor, size: int, length: Tensor) -> Tensor:
        offsets = (
            ops.arange(size, dtype="float32") - ops.floor(draws_b[:, None] * size) + length // 2
        )
        return ops.logical_and(offsets >= 0, offsets < length)

    rows = span(centre_draws_b2[:, 0], images.shape[1], box_height)
    columns = span(centre_draws_b2[:, 1], images.shape[2], box_width)
    return ops.logical_and(rows[:, :, None, None], columns[:, None, :, None])
