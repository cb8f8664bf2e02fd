"""The heads of dense tasks. Each takes a feature map of any size with `channels`."""

import keras
from keras import KerasTensor as Tensor
from keras import layers, ops

from tf_ssl.augment.spatial import linear_weights, positions
from tf_ssl.networks.blocks import batch_norm

_WIDEST = 256


def fcn(channels: int, classes: int) -> keras.Model:
    """Returns two 3x3 convolutions with dilation 6, and a classifier for each place."""
    x = features = keras.Input((None, None, channels))
    for i in range(2):
        x = _convolved(x, min(channels, _WIDEST), 3, f"fcn{i}", dilation_rate=6)
    return keras.Model(features, _last(classes, 1, "logits")(x), name="fcn")


def up_projections(channels: int, blocks: int) -> keras.Model:
    """Returns the decoder of Laina et al. 2016: each block doubles the map and halves its width."""
    x = features = keras.Input((None, None, channels))
    for i in range(blocks):
        width, name = max(channels >> (i + 2), 16), f"up{i}"
        main, shortcut = (_unpooled(x, width, f"{name}_{part}") for part in ("main", "shortcut"))
        main = layers.Conv2D(width, 3, padding="same", use_bias=False)(layers.ReLU()(main))
        x = layers.ReLU()(layers.Add()([batch_norm(f"{name}_norm")(main), shortcut]))
    return keras.Model(features, _last(1, 3, "depth")(x), name="up_projections")


def proposal_network(channels: int, anchors: int) -> keras.Model:
    """Returns, for each place and anchor, a logit for "an object" and four box offsets."""
    features = keras.Input((None, None, channels))
    x = _convolved(features, min(channels, _WIDEST), 3, "proposals")
    return keras.Model(features, _last(5 * anchors, 1, "anchors")(x), name="proposal_network")


def narrowing(channels: int, width: int) -> keras.Model:
    features = keras.Input((None, None, channels))
    return keras.Model(features, _convolved(features, width, 1, "narrow"), name="narrowing")


def light_box_head(side: int, channels: int) -> keras.Model:
    """Returns two dense layers over a box's crop, in place of the encoder's last stage."""
    hidden = [layers.Dense(width, activation="relu") for width in (512, 256)]
    return keras.Sequential([keras.Input((side, side, channels)), layers.Flatten(), *hidden])


def upsampled(maps: Tensor, stride: float, seen: tuple, size: tuple) -> Tensor:
    """Interpolates `maps` of an input of the size `seen` bilinearly, to `size`: float32.

    A feature is centred on the pixel at `stride` times its place. Stretching the map to fit would
    shift it by an amount that depends on the input's size.
    """

    def weights(axis: int) -> Tensor:
        count, scale = ops.shape(maps)[axis + 1], ops.divide(seen[axis], size[axis])
        centres = (positions(size[axis]) + 0.5) * scale - 0.5
        places = ops.clip(centres / stride, 0.0, ops.cast(count - 1, "float32"))
        return linear_weights(places[:, None], count)

    across = ops.matmul(weights(1), ops.cast(maps, "float32"))
    return ops.einsum("yh,bhxc->byxc", weights(0), across)


def _convolved(x: Tensor, width: int, kernel: int, name: str, dilation_rate: int = 1) -> Tensor:
    x = layers.Conv2D(
        width, kernel, padding="same", dilation_rate=dilation_rate, use_bias=False, name=name
    )(x)
    return layers.ReLU(name=f"{name}_relu")(batch_norm(f"{name}_norm")(x))


def _unpooled(x: Tensor, width: int, name: str) -> Tensor:
    """Unpooling and a 5x5 convolution are one transposed convolution, which skips the zeros."""
    x = layers.Conv2DTranspose(width, 5, 2, use_bias=False, name=name)(x)
    # "same" would centre place i on 2i + 1, and the blocks would add that shift up.
    return batch_norm(f"{name}_norm")(layers.Cropping2D(((2, 1), (2, 1)), name=f"{name}_cut")(x))


def _last(outputs: int, kernel: int, name: str) -> layers.Conv2D:
    small = keras.initializers.RandomNormal(stddev=0.01)
    return layers.Conv2D(outputs, kernel, padding="same", kernel_initializer=small, name=name)
