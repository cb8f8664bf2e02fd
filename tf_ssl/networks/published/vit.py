"""Vision transformers (Dosovitskiy et al. 2021) and DINOv2, of stock Keras layers, at any size.

Shapes: B images, H x W patches, T tokens, D features, G cells along a side of the position grid.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import layers, ops

from tf_ssl.core.keras_compat import all_layers
from tf_ssl.networks.blocks import normalized_pixels

MARGIN = 2  # cells around the position grid, which the bicubic filter reaches into


class Architecture(NamedTuple):
    patch: int
    width: int
    depth: int
    heads: int
    hidden: int  # width of each block's MLP
    grid: int  # patches along a side of the images that it was trained on
    epsilon: float = 1e-6
    registers: int = 0
    has_layer_scale: bool = False
    antialias: bool = False  # when the position embeddings are resized


def vit(design: Architecture, normalization: tuple[Sequence[float], ...]) -> keras.Model:
    """Returns an encoder from pixels 0-255 to the class token. It sees whole patches only."""
    pixels, x = normalized_pixels(None, normalization)
    patches_bhwd = layers.Conv2D(design.width, design.patch, design.patch, name="patches")(x)
    ones_1hw1 = ops.ones_like(patches_bhwd[:1, :, :, :1])
    rows, columns = (_resizing_weights(ones_1hw1, axis, design) for axis in (1, 2))
    cells = ops.expand_dims(rows, -1) * ops.expand_dims(columns, -2)  # [1, H, W, G, G]
    cells = layers.Reshape((-1, rows.shape[-1] ** 2), dtype="float32")(cells)
    x = layers.Reshape((-1, design.width))(patches_bhwd)
    x += layers.Dense(design.width, use_bias=False, name="positions")(cells)

    # A dense layer on a constant 1 is the stock way to hold learned tokens.
    count = 1 + design.registers
    learned = layers.Dense(count * design.width, use_bias=False, name="learned_tokens")
    first = layers.Reshape((count, design.width))(learned(ops.ones_like(x[:, 0, :1])))
    x = layers.Concatenate(axis=1)([first, x])
    for number in range(design.depth):
        x = block(x, design, f"block{number}")
    tokens_btd = layers.LayerNormalization(epsilon=design.epsilon, name="tokens")(x)
    return keras.Model(pixels, tokens_btd[:, 0], name="vit")


def with_patch_tokens(encoder: keras.Model) -> keras.Model:
    """Returns a transformer that gives its class token, its patch tokens, and earlier ones.

    The earlier ones have passed three quarters of the blocks, and then a copy of the last norm.
    """
    norm = encoder.get_layer("tokens")
    first = encoder.get_layer("learned_tokens").units // norm.output.shape[-1]
    starts = [each.input for each in encoder.layers if each.name.endswith("_norm1")]
    copy = layers.LayerNormalization(epsilon=norm.epsilon, name="earlier_tokens")
    earlier_btd = copy(starts[3 * len(starts) // 4])
    copy.set_weights(norm.get_weights())
    outputs = [norm.output[:, 0], norm.output[:, first:], earlier_btd[:, first:]]
    return keras.Model(encoder.input, outputs, name=encoder.name)


def found_in(model: keras.Model, layer: str = "learned_tokens") -> keras.Model | None:
    """Returns the model that has this `layer`, at any depth: by default, one of `vit`."""
    inner = (each for each in all_layers(model) if isinstance(each, keras.Model))
    return next((m for m in inner if layer in {x.name for x in m.layers}), None)


def patch_map(encoder: keras.Model) -> keras.Model:
    """Returns a transformer that gives its patch tokens as a feature map, [B, H, W, D].

    Its input is padded, so that a feature is centred on the pixel at its place times the stride,
    as a convolutional network's is.
    """
    patches, tokens_btd = encoder.get_layer("patches"), encoder.get_layer("tokens").output
    first = encoder.get_layer("learned_tokens").units // tokens_btd.shape[-1]
    ones_hw = ops.ones_like(patches.output[0, :, :, 0], "int32")
    rows, columns = ops.cumsum(ones_hw, axis=0) - 1, ops.cumsum(ones_hw, axis=1) - 1
    places_hw = first + rows * ops.sum(ones_hw, axis=1, keepdims=True) + columns
    inner = keras.Model(encoder.input, ops.take(tokens_btd, places_hw, axis=1), name=encoder.name)
    pixels, side = keras.Input((None, None, 3), name="pixels"), patches.strides[0]
    padded = layers.ZeroPadding2D([(side // 2, (side - 1) // 2)] * 2)(pixels)
    return keras.Model(pixels, {f"stride_{side}": inner(padded)}, name=f"{encoder.name}_backbone")


def blocks_above(encoder: keras.Model) -> list[int]:
    """Counts, for each of `encoder.weights`, the blocks that follow its own. Others have none."""
    above, transformer = dict[int, int](), found_in(encoder, "tokens")
    names = [re.match(r"block(\d+)", x.name) for x in transformer.layers] if transformer else []
    depth = max((int(name[1]) + 1 for name in names if name), default=0)
    for layer, name in zip(transformer.layers if transformer else [], names, strict=True):
        count = depth - 1 - int(name[1]) if name else 0 if layer.name == "tokens" else depth
        above |= dict.fromkeys(map(id, layer.weights), count)
    return [above.get(id(weight), 0) for weight in encoder.weights]


def block(x: Tensor, design: Architecture, name: str) -> Tensor:
    def scaled(y: Tensor, number: int) -> Tensor:
        scale = layers.DepthwiseConv1D(1, use_bias=False, name=f"{name}_scale{number}")
        return scale(y) if design.has_layer_scale else y

    y = layers.LayerNormalization(epsilon=design.epsilon, name=f"{name}_norm1")(x)
    size = design.width // design.heads
    x += scaled(layers.MultiHeadAttention(design.heads, size, name=f"{name}_attention")(y, y), 1)
    y = layers.LayerNormalization(epsilon=design.epsilon, name=f"{name}_norm2")(x)
    y = layers.Dense(design.hidden, "gelu", name=f"{name}_hidden")(y)
    return x + scaled(layers.Dense(design.width, name=f"{name}_output")(y), 2)


def _resizing_weights(ones_1hw1: Tensor, axis: int, design: Architecture) -> Tensor:
    """Returns each grid cell's share in each patch along `axis`, by PyTorch's bicubic filter.

    The number of patches is counted from a tensor, as a stock model cannot read its shapes.
    """
    ones = ops.cast(ones_1hw1[:, :, :1] if axis == 1 else ones_1hw1[:, :1], "float32")
    step = design.grid / ops.sum(ones)
    cells = np.arange(-MARGIN, design.grid + MARGIN, dtype=np.float32) + 0.5
    x = ops.abs((ops.cumsum(ones, axis=axis) - 0.5) * step - cells)
    a, x = (-0.5, x / ops.maximum(step, 1.0)) if design.antialias else (-0.75, x)
    x = ops.minimum(x, 2.0)
    weights = ops.where(x < 1, ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4))
    if design.antialias:  # which leaves the margin out
        weights *= np.float32((cells > 0) & (cells < design.grid))
    return weights / ops.sum(weights, axis=-1, keepdims=True)
