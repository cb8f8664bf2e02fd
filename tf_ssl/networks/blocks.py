"""Keras layers, set up as the papers' PyTorch code has them."""

import keras
from keras import KerasTensor as Tensor
from keras import layers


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
