"""Winograd's convolution F(4x4, 3x3) (Lavin and Gray 2016), swapped in for one training step.

It needs a quarter of the multiplications, and three matrix products are all of it, so its gradient
comes for free. That pays on a CPU for wide layers on small maps. It rounds about ten times as much
as the direct sum, which float32 can bear and bfloat16 cannot.

Shapes: B images, C and K channels in and out, T tiles of an image, and 36 points in a tile.
"""

import contextlib
import functools
import math
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Conv2D

from tf_ssl.core.keras_compat import all_layers

_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5)  # and infinity; these round less than the usual -2
_FEWEST_CHANNELS, _FEWEST_TILES = 128, 32  # below these, moving memory costs more than is saved


@contextlib.contextmanager
def fast_convolutions(model: keras.Model) -> Iterator[None]:
    """Like the swap of batch norm, this leaves no trace. GPUs choose their own algorithm."""
    has_replicas = tf.distribute.get_strategy().num_replicas_in_sync > 1
    with contextlib.ExitStack() as undo:
        if not (has_replicas or tf.config.get_visible_devices("GPU")):
            for layer in filter(_is_plain_3x3, all_layers(model)):
                vars(layer)["convolution_op"] = functools.partial(_the_faster, layer)
                undo.callback(vars(layer).pop, "convolution_op")
        yield


def convolve(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Equals `tf.nn.conv2d(images, kernel, 1, "SAME")` for a 3x3 kernel."""
    (_, height, width, channels), filters = images.shape, kernel.shape[-1]
    (rows_in, rows_out), (columns_in, columns_out) = _tiling(height), _tiling(width)
    inward = np.einsum("ath,buw->abtuhw", rows_in, columns_in).reshape(-1, height * width)
    outward = np.einsum("hat,wbu->hwabtu", rows_out, columns_out).reshape(height * width, -1)

    def times(matrix: np.ndarray, rows: tf.Tensor) -> tf.Tensor:
        return tf.constant(matrix, images.dtype) @ tf.reshape(rows, (matrix.shape[1], -1))

    kernel_36ck = tf.reshape(times(np.kron(_powers(3), _powers(3)), kernel), (36, -1, filters))
    tiles_36tbc = times(inward, tf.transpose(images, (1, 2, 0, 3)))
    outputs_hwbk = times(outward, tf.reshape(tiles_36tbc, (36, -1, channels)) @ kernel_36ck)
    return tf.transpose(tf.reshape(outputs_hwbk, (height, width, -1, filters)), (2, 0, 1, 3))


def _is_plain_3x3(layer: keras.Layer) -> bool:
    return (
        type(layer) is Conv2D
        and (layer.kernel_size, layer.strides, layer.dilation_rate) == ((3, 3), (1, 1), (1, 1))
        and (layer.padding, layer.data_format, layer.groups) == ("same", "channels_last", 1)
        and layer.compute_dtype == "float32"
        and "convolution_op" not in vars(layer)
    )


def _the_faster(layer: Conv2D, images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    (batch, height, width, channels), filters = images.shape, layer.filters
    if height and width and min(channels, filters) >= _FEWEST_CHANNELS:
        tiles, pixels = math.ceil(height / 4) * math.ceil(width / 4), height * width
        products = 36 * tiles * (channels * filters + pixels * (channels + filters))
        is_cheaper = 2 * products < 9 * pixels * channels * filters
        # On AVX2, oneDNN has only slow reference code for the gradient on so small a map.
        is_tiny = min(height, width) < 3
        if is_tiny or (is_cheaper and (batch is None or batch * tiles >= _FEWEST_TILES)):
            # Or every layer's kernel would be transformed, to four times its size, at the start.
            with tf.control_dependencies([images]):
                return convolve(images, tf.convert_to_tensor(kernel))
    return Conv2D.convolution_op(layer, images, kernel)


def _tiling(side: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the maps from a line of pixels to its tiles' points, [6, T, side], and back."""
    tiles = math.ceil(side / 4)
    inward, outward = np.zeros((6, tiles, 4 * tiles + 2)), np.zeros((4 * tiles, 6, tiles))
    for tile in range(tiles):
        inward[:, tile, 4 * tile : 4 * tile + 6] = np.linalg.inv(_powers(6)).T
        outward[4 * tile : 4 * tile + 4, :, tile] = _powers(4).T
    return inward[:, :, 1 : side + 1], outward[:side]  # the padding is zeros, and drops out


def _powers(count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` coefficients at the six points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])
