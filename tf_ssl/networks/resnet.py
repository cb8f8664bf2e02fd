"""Post-activation ResNets (He et al. 2016), with the stride on the 3x3 convolution."""

import re
from collections.abc import Sequence

import keras
from keras import KerasTensor as Tensor
from keras import layers, ops

from tf_ssl.networks import catalog
from tf_ssl.networks.blocks import batch_norm, convolution, normalized_pixels
from tf_ssl.networks.wide_resnet import wide_resnet_body


def resnet(
    name: str,
    image_size: int | None = None,
    *,
    small_stem: bool | None = None,
    normalization: str | tuple[Sequence[float], ...] = "imagenet",
    channels: int = 3,
) -> keras.Model:
    """Returns an encoder from pixels 0-255, [B, H, W, C], to pooled features, [B, D].

    Args:
        name: `resnet8`, `20` or `32` (for small images), or `resnet18`, `34`, `50`, `101`, `152`
            or `200`. A suffix `x2`, `x3` or `x4` multiplies every channel count. Or `wrn40_2`, the
            WideResNet-40-2 for small images.
        image_size: Side of the input, or None for any size.
        small_stem: Open with a 3x3 convolution at full resolution, instead of a 7x7 one and a
            pool that divide the side by 4. The default is yes for `resnet8`, `20` and `32`, and
            for the others up to 64 pixels.
        normalization: `imagenet` for ImageNet's channel statistics, `symmetric` for -1 to 1, or
            the channels' means and deviations as shares of white.
        channels: Of the input.

    >>> resnet("resnet20", image_size=32).output_shape
    (None, 64)
    """
    design = catalog.architecture(name)
    if small_stem is None:
        is_small = image_size is not None and image_size <= catalog.LARGEST_SIDE_FOR_SMALL_STEM
        small_stem = design.for_cifar or is_small

    pixels, x = normalized_pixels(image_size, normalization, channels)
    if design.preactivation:
        x = wide_resnet_body(x, design.blocks, design.channels)
    else:
        x = _body(_stem(x, design.channels, small_stem), design)
    return keras.Model(pixels, layers.GlobalAveragePooling2D(name="pool")(x), name=name)


def _body(x: Tensor, design: catalog.Architecture) -> Tensor:
    for stage, count in enumerate(design.blocks):
        for block in range(count):
            stride = 2 if stage > 0 and block == 0 else 1
            x = _block(x, design, design.channels << stage, stride, f"stage{stage}_block{block}")
    return x


def _stem(x: Tensor, channels: int, small: bool) -> Tensor:
    kernel, stride = (3, 1) if small else (7, 2)
    x = layers.ReLU(name="stem_relu")(_conv_norm(x, channels, kernel, stride, "stem"))
    if small:
        return x
    # After a ReLU, padding with zeros cannot change a maximum.
    x = layers.ZeroPadding2D(1, name="stem_pool_pad")(x)
    return layers.MaxPooling2D(3, strides=2, name="stem_pool")(x)


def _block(x: Tensor, design: catalog.Architecture, width: int, stride: int, name: str) -> Tensor:
    if design.bottleneck:
        convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
    else:
        convolutions = [(width, 3, stride), (width, 3, 1)]
    y = x
    for i, (channels, kernel, step) in enumerate(convolutions):
        if i > 0:
            y = layers.ReLU(name=f"{name}_relu{i}")(y)
        y = _conv_norm(y, channels, kernel, step, f"{name}_{i}")

    added_channels = y.shape[-1] - x.shape[-1]
    if added_channels and design.for_cifar:
        x = layers.MaxPooling2D(1, strides=stride, name=f"{name}_subsample")(x)
        x = ops.pad(x, [(0, 0), (0, 0), (0, 0), (0, added_channels)])
    elif added_channels:
        x = _conv_norm(x, y.shape[-1], 1, stride, f"{name}_shortcut")
    return layers.ReLU(name=f"{name}_out")(layers.Add(name=f"{name}_add")([x, y]))


def _conv_norm(x: Tensor, channels: int, kernel: int, stride: int, name: str) -> Tensor:
    return batch_norm(f"{name}_norm")(convolution(x, channels, kernel, stride, name))


def by_name(name: str, size: int, any_size: bool, normalization: str, channels: int) -> keras.Model:
    """Builds a run's encoder. Its stem suits `size`, even if it takes any."""
    is_small = size <= catalog.LARGEST_SIDE_FOR_SMALL_STEM or catalog.spec_of(name).is_small
    side = None if any_size else size
    return resnet(name, side, small_stem=is_small, normalization=normalization, channels=channels)


def with_third_stage(model: keras.Model) -> keras.Model:
    """Returns a ResNet that gives its pooled features, and the map that its third stage ends in."""
    *_, last = (each for each in model.layers if each.name.startswith("stage2_"))
    return keras.Model(model.input, [model.output, last.output], name=model.name)


def silence_branches(model: keras.Model) -> None:
    """Sets the last batch-norm scale of each block to 0, so that it starts as its shortcut."""
    found = ((re.fullmatch(r"(stage\d+_block\d+)_\d_norm", x.name), x) for x in model.layers)
    for norm in {match[1]: layer for match, layer in found if match}.values():
        norm.gamma.assign(ops.zeros(norm.gamma.shape))
