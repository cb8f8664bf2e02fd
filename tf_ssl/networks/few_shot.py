"""The two usual encoders of few-shot learning. Both flatten their last map."""

import keras
from keras import KerasTensor as Tensor
from keras import layers, ops

from tf_ssl.networks import encoders
from tf_ssl.networks.blocks import batch_norm, convolution, normalized_pixels

DROP_BLOCKS = "drop_blocks"  # ends the name of the layer that applies them
_DROP_RATE = 0.1


def conv4(image_size: int, normalization: str = "imagenet") -> keras.Model:
    """Returns four layers of 64 channels, each of which halves the side. It suits a CPU.

    Args:
        image_size: Side of the input, 16 or more.
        normalization: `imagenet` for ImageNet's channel statistics, or `symmetric` for -1 to 1.

    >>> conv4(32).output_shape
    (None, 256)
    """
    pixels, x = _input(image_size, normalization)
    for name in (f"block{i}" for i in range(4)):
        x = batch_norm(f"{name}_norm")(convolution(x, 64, 3, 1, name))
        # The usual order is ReLU, then pool. This gives the same, from a quarter of the values.
        x = layers.ReLU(name=f"{name}_relu")(layers.MaxPooling2D(name=f"{name}_pool")(x))
    return keras.Model(pixels, layers.Flatten(name="flatten")(x), name="conv4")


def resnet12(image_size: int, normalization: str = "imagenet") -> keras.Model:
    """Returns MetaOptNet's ResNet-12.

    Args:
        image_size: Side of the input, 16 or more.
        normalization: `imagenet` for ImageNet's channel statistics, or `symmetric` for -1 to 1.

    >>> resnet12(32).output_shape
    (None, 2560)
    """
    pixels, x = _input(image_size, normalization)
    for stage, channels in enumerate((64, 160, 320, 640)):
        name = f"block{stage}"
        shortcut = batch_norm(f"{name}_shortcut_norm")(
            convolution(x, channels, 1, 1, f"{name}_shortcut")
        )
        for i in range(3):
            x = layers.LeakyReLU(0.1)(x) if i else x
            x = batch_norm(f"{name}_{i}_norm")(convolution(x, channels, 3, 1, f"{name}_{i}"))
        x = layers.MaxPooling2D()(layers.LeakyReLU(0.1)(layers.Add()([x, shortcut])))
        if stage < 2:
            x = layers.Dropout(_DROP_RATE)(x)
        else:
            x = drop_blocks(x, _DROP_RATE, min(2 if image_size <= 32 else 5, x.shape[1]), name)
    return keras.Model(pixels, layers.Flatten(name="flatten")(x), name="resnet12")


def by_name(name: str, size: int, any_size: bool, normalization: str, channels: int) -> keras.Model:
    model = {"conv4": conv4, "resnet12": resnet12}[name](size, normalization)
    return encoders.with_channels(model, channels)


def drop_blocks(x: Tensor, rate: float, size: int, name: str = "") -> Tensor:
    """DropBlock (Ghiasi et al. 2018) in stock layers: blanks squares of a channel in training."""
    side = x.shape[1]
    corners = side - size + 1
    is_corner = layers.Dropout(rate * side**2 / (size * corners) ** 2)(
        ops.ones_like(x[:, :corners, :corners])
    )
    dropped = layers.ZeroPadding2D(size - 1)(1 - ops.sign(is_corner))
    kept = 1 - layers.MaxPooling2D(size, strides=1)(dropped)
    scales = kept / ops.maximum(ops.mean(kept), 1e-3)
    return layers.Multiply(name=f"{name}_{DROP_BLOCKS}")([x, scales])


def _input(image_size: int, normalization: str) -> tuple[Tensor, Tensor]:
    if not image_size or image_size < 16:
        raise ValueError(
            f"This encoder needs an `image_size` of 16 or more. Received: {image_size}."
        )
    return normalized_pixels(image_size, normalization)
