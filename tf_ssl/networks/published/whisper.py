"""The encoder of Whisper (Radford et al. 2022), on the spectrograms of `data/decoders/`."""

import keras
from keras import layers, ops

from tf_ssl.augment.settings import DECADES
from tf_ssl.networks.published import vit

BANDS = 80
_USUAL_PEAK = 1.0  # the log power of loud speech


def whisper(design: vit.Architecture) -> keras.Model:
    """Returns an encoder from a spectrogram, [B, 80, T, 1], to the mean of its frames' features."""
    pixels = keras.Input((BANDS, None, 1), name="pixels")
    offset = (_USUAL_PEAK - DECADES + 4) / 4
    x = layers.Rescaling(DECADES / 255 / 4, offset, dtype="float32", name="normalize")(pixels)
    x = layers.Permute((2, 1))(ops.flip(x[..., 0], axis=1))
    for number in (1, 2):  # which is also the stride
        convolve = layers.Conv1D(design.width, 3, number, activation="gelu", name=f"conv{number}")
        x = convolve(layers.ZeroPadding1D(1)(x))
    places = ops.cumsum(ops.ones_like(x[:1, :, 0], "int32"), axis=1) - 1
    x += layers.Embedding(design.grid, design.width, name="positions")(places)
    for number in range(design.depth):
        x = vit.block(x, design, f"block{number}")
    x = layers.LayerNormalization(epsilon=design.epsilon, name="tokens")(x)
    return keras.Model(pixels, layers.GlobalAveragePooling1D()(x), name="whisper")
