"""Colour changes, as in the official BYOL code.

Images are channels-first RGB in [0, 1], [B, 3, H, W]. Parameters hold one value per image, [B].
"""

import math

from keras import KerasTensor as Tensor
from keras import ops

from tf_ssl.augment.settings import DECADES

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
_LOG_SPAN = DECADES * math.log(10)  # of a spectrogram's power


def jitter(images: Tensor, amounts_b4: Tensor, order_b4: Tensor) -> Tensor:
    """Changes brightness, contrast, saturation and hue, each image in its own order.

    `amounts_b4` holds the four changes, 0 for none; `order_b4` is a permutation of their indices.
    Every turn runs all four with three amounts set to 0, which keeps the batch in one piece.
    """
    for turn in range(4):
        amounts = amounts_b4 * ops.one_hot(order_b4[:, turn], 4, dtype="float32")
        images = _shift_and_stretch(images, amounts[:, BRIGHTNESS], 1 + amounts[:, CONTRAST])
        images = _saturate_and_turn(images, 1 + amounts[:, SATURATION], amounts[:, HUE])
    return images


def jitter_bands(
    images: Tensor,
    draws_b4: Tensor,
    brightness: float,
    contrast: float,
    gain: float,
    dropout: float,
) -> Tensor:
    """Scales each channel, makes some flat, and changes brightness and contrast."""
    # A draw has far more bits than one choice needs, so its multiples serve every channel.
    multiples = (
        97.0 * ops.sqrt(math.pi + ops.arange(images.shape[1], dtype="float32"))[:, None, None]
    )
    gains, chances = ((per_image(draws_b4[:, i]) * multiples) % 1 for i in (2, 3))
    images = ops.where(chances < dropout, 0.5, images * (1 + gain * (2 * gains - 1)))
    signed_b4 = 2 * draws_b4 - 1
    return _shift_and_stretch(images, brightness * signed_b4[:, 0], 1 + contrast * signed_b4[:, 1])


def mixed_in_power(spectrograms: Tensor, shares: Tensor) -> Tensor:
    """Mixes each log spectrogram with its neighbour in the batch (Niizumi et al. 2021).

    Rows 0 and 1 are neighbours, and so on, so that replicas need nothing of each other.
    """
    rows = ops.arange(count := ops.shape(spectrograms)[0])
    power = ops.exp(_LOG_SPAN * (spectrograms - 1))
    others = ops.take(power, ops.minimum(rows + 1 - 2 * (rows % 2), count - 1), axis=0)
    return 1 + ops.log(power + per_image(shares) * (others - power)) / _LOG_SPAN


def grayscale(images: Tensor) -> Tensor:
    """Returns the luma, [B, 1, H, W]."""
    red, green, blue = ops.split(images, 3, axis=1)
    return 0.2989 * red + 0.5870 * green + 0.1140 * blue


def solarize(images: Tensor) -> Tensor:
    """Returns `x` below one half and `1 - x` above."""
    return ops.minimum(images, 1 - images)


def per_image(values_b: Tensor) -> Tensor:
    return values_b[:, None, None, None]


def _shift_and_stretch(images: Tensor, shift: Tensor, factor: Tensor) -> Tensor:
    """Adds `shift`, and scales each channel about its own mean."""
    mean, factor = ops.mean(images, axis=(2, 3), keepdims=True), per_image(factor)
    return ops.clip(images * factor + (mean * (1 - factor) + per_image(shift)), 0.0, 1.0)


def _saturate_and_turn(images: Tensor, factor: Tensor, turns: Tensor) -> Tensor:
    """Scales HSV saturation and shifts the hue."""
    red, green, blue = ops.split(images, 3, axis=1)
    value = ops.maximum(ops.maximum(red, green), blue)
    chroma = value - ops.minimum(ops.minimum(red, green), blue)
    hue_times_chroma = ops.where(
        ops.equal(value, red),
        green - blue,
        ops.where(ops.equal(value, green), blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    hue = hue_times_chroma / ops.maximum(chroma, 1e-12) + 6 * per_image(turns)  # in sixths
    hue -= 6 * ops.floor(hue / 6)
    chroma = ops.minimum(chroma * per_image(factor), value)
    # How far each channel lies below the value: a trapezoid over the hue circle.
    dips = (2 - ops.abs(hue - 3), ops.abs(hue - 2) - 1, ops.abs(hue - 4) - 1)
    return ops.concatenate([value - chroma * ops.clip(dip, 0.0, 1.0) for dip in dips], axis=1)
