"""MobileNetV3-Small (Howard et al. 2019) up to its pooled map, with the layer names of timm."""

from collections.abc import Sequence

import keras
from keras import KerasTensor as Tensor
from keras import layers

from tf_ssl.networks.blocks import batch_norm, normalized_pixels

# Each block's kernel, stride, and its hidden, squeezed and output channels.
_STAGES = (
    [(3, 2, 16, 8, 16)],
    [(3, 2, 72, 0, 24), (3, 1, 88, 0, 24)],
    [(5, 2, 96, 24, 40), (5, 1, 240, 64, 40), (5, 1, 240, 64, 40)],
    [(5, 1, 120, 32, 48), (5, 1, 144, 40, 48)],
    [(5, 2, 288, 72, 96), (5, 1, 576, 144, 96), (5, 1, 576, 144, 96)],
)


def mobilenet(normalization: tuple[Sequence[float], ...]) -> keras.Model:
    pixels, x = normalized_pixels(None, normalization)
    x = layers.Conv2D(16, 3, 2, use_bias=False, name="conv_stem")(layers.ZeroPadding2D(1)(x))
    x = layers.Activation("hard_silu")(batch_norm("bn1")(x))
    for stage, blocks in enumerate(_STAGES):
        for number, sizes in enumerate(blocks):
            x = _block(x, sizes, "relu" if stage < 2 else "hard_silu", f"blocks.{stage}.{number}.")
    x = layers.Activation("hard_silu")(_pointwise(x, 576, "blocks.5.0.conv", "blocks.5.0.bn1"))
    return keras.Model(pixels, layers.GlobalAveragePooling2D(name="pool")(x), name="mobilenetv3")


def _block(x: Tensor, sizes: tuple[int, ...], activation: str, name: str) -> Tensor:
    kernel, stride, hidden, squeezed, width = sizes
    y, expands = x, hidden != x.shape[-1]
    if expands:
        y = layers.Activation(activation)(_pointwise(y, hidden, f"{name}conv_pw", f"{name}bn1"))
    y = layers.ZeroPadding2D(kernel // 2)(y)
    y = layers.DepthwiseConv2D(kernel, stride, use_bias=False, name=f"{name}conv_dw")(y)
    y = layers.Activation(activation)(batch_norm(f"{name}bn{1 + expands}")(y))
    if squeezed:
        gate = layers.GlobalAveragePooling2D()(y)
        gate = layers.Dense(squeezed, "relu", name=f"{name}se.conv_reduce")(gate)
        gate = layers.Dense(hidden, "hard_sigmoid", name=f"{name}se.conv_expand")(gate)
        y = layers.Multiply()([y, layers.Reshape((1, 1, hidden))(gate)])
    y = _pointwise(
        y, width, name + ("conv_pwl" if expands else "conv_pw"), f"{name}bn{2 + expands}"
    )
    return layers.Add()([x, y]) if stride == 1 and width == x.shape[-1] else y


def _pointwise(x: Tensor, width: int, name: str, norm: str) -> Tensor:
    return batch_norm(norm)(layers.Conv2D(width, 1, use_bias=False, name=name)(x))
