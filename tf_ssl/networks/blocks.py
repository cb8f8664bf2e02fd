"""Keras layers, set up as the papers' PyTorch code has them."""

import statistics
from collections.abc import Sequence

import keras
from keras import KerasTensor as Tensor
from keras import layers

from tf_ssl.networks import catalog


def batch_norm(name: str) -> layers.BatchNormalization:
    """Returns batch norm with the papers' constants; Keras's own are 0.99 and 1e-3."""
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=name)


def convolution(x: Tensor, channels: int, kernel: int, stride: int, name: str) -> Tensor:
    # With a stride, "same" pads the bottom and right only, one pixel off from the shortcut.
    pads_first = stride > 1 and kernel > 1
    if pads_first:
        x = layers.ZeroPadding2D(kernel // 2, name=f"{name}_pad")(x)
    return layers.Conv2D(
        channels,
        kernel,
        strides=stride,
        padding="valid" if pads_first else "same",
        use_bias=False,
        kernel_initializer=keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal"),
        name=f"{name}_conv",
    )(x)


def normalized_pixels(
    image_size: int | None, normalization: str | tuple[Sequence[float], ...], channels: int = 3
) -> tuple[Tensor, Tensor]:
    """Returns an input for pixels 0-255, and that input normalised."""
    pixels = keras.Input((image_size, image_size, channels), name="pixels")
    if isinstance(normalization, str):
        if normalization not in catalog.NORMALIZATIONS:
            raise ValueError(
                f"`normalization` must be imagenet or symmetric. Received: {normalization!r}."
            )
        normalization = catalog.NORMALIZATIONS[normalization]
    means, deviations = (
        each if len(each) == channels else [statistics.mean(each)] * channels
        for each in normalization
    )
    x = layers.Rescaling(
        scale=[1 / (255 * deviation) for deviation in deviations],
        offset=[-mean / deviation for mean, deviation in zip(means, deviations, strict=True)],
        dtype="float32",
        name="normalize",
    )(pixels)
    return pixels, x
