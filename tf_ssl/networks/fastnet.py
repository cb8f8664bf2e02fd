"""A wide, shallow network that learns small images in a few epochs (after Jordan 2024)."""

import keras
import numpy as np
from keras import KerasTensor as Tensor
from keras import layers
from scipy import fft

from tf_ssl.networks.blocks import batch_norm, normalized_pixels

_WIDTHS = (32, 128, 128)


def by_name(name: str, size: int, any_size: bool, normalization: str, channels: int) -> keras.Model:
    """Builds `fastnet`, or one such as `fastnetx2` that is that many times as wide."""
    pixels, x = normalized_pixels(None if any_size else size, normalization, channels)
    x = _whitened_patches(x)
    for group, width in enumerate(each * int(name.partition("x")[2] or 1) for each in _WIDTHS):
        x = layers.MaxPooling2D(2, name=f"group{group}_pool")(
            _convolved(x, width, f"group{group}_0")
        )
        x = layers.ReLU(name=f"group{group}_0_relu")(batch_norm(f"group{group}_0_norm")(x))
        x = batch_norm(f"group{group}_1_norm")(_convolved(x, width, f"group{group}_1"))
        x = layers.ReLU(name=f"group{group}_1_relu")(x)
    return keras.Model(pixels, layers.GlobalMaxPooling2D(name="pool")(x), name=name)


def _whitened_patches(x: Tensor) -> Tensor:
    """The principal directions of 2 x 2 patches are close to cosines, so no data is needed."""
    across, colours = (fft.dct(np.eye(n), norm="ortho") for n in (2, x.shape[-1]))
    filters = np.kron(np.kron(across, across), colours).reshape(2, 2, x.shape[-1], -1)
    layer = layers.Conv2D(2 * filters.shape[-1], 2, use_bias=False, trainable=False, name="patches")
    x = layer(x)
    layer.set_weights([np.concatenate([filters, -filters], axis=-1)])  # ReLU then loses nothing
    # The large epsilon keeps the faintest directions, which are noise, from being blown up.
    whiten = layers.BatchNormalization(-1, 0.9, 2e-3, center=False, scale=False, name="whiten")
    return layers.ReLU(name="patches_relu")(whiten(x))


def _convolved(x: Tensor, width: int, name: str) -> Tensor:
    """The first filters start by passing their input on."""
    layer = layers.Conv2D(width, 3, padding="same", use_bias=False, name=f"{name}_conv")
    y, count = layer(x), min(x.shape[-1], width)
    (kernel,) = layer.get_weights()
    kernel[..., :count] = 0
    kernel[1, 1, range(count), range(count)] = 1
    layer.set_weights([kernel])
    return y
