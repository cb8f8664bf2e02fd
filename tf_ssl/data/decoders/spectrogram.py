"""The log-mel front end, which turns sound into gray pixels. Decoding and exports share it.

At a height of 80 it has the bands and frames of Whisper. It uses only operations that LiteRT and
ONNX have. Shapes: B clips, H bands, T frames.
"""

import functools
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import signal

from tf_ssl.augment.settings import DECADES
from tf_ssl.data.spec import SAMPLE_RATE, InputSpec


def log_mel(waveforms: tf.Tensor, spec: InputSpec) -> tf.Tensor:
    """Returns whole levels 0-255, [B, H, T], with high notes at the top and T >= the width.

    A clip's loudest point is white, so its volume does not matter.
    """
    length = max(400, spec.hop)
    missing = tf.maximum((spec.width - 1) * spec.hop - tf.shape(waveforms)[1], 0)
    padded = tf.pad(waveforms, [[0, 0], [length // 2, length - length // 2 + missing]])
    starts = spec.hop * tf.range(1 + (tf.shape(padded)[1] - length) // spec.hop)
    frames = tf.gather(padded, starts[:, None] + tf.range(length), axis=1)
    fourier, filters = _matrices(length, spec.height)
    power_bth = tf.square(frames @ fourier) @ filters
    shares = power_bth / (tf.reduce_max(power_bth, axis=(1, 2), keepdims=True) + 1e-20)
    decades = tf.math.log(tf.maximum(shares, 10.0**-DECADES)) / np.log(10)
    return tf.transpose(tf.round(255 * (1 + decades / DECADES)), (0, 2, 1))


def windows(levels: tf.Tensor, width: int) -> tf.Tensor:
    """Covers [B, H, T] with the fewest evenly spaced windows: [B, count, H, width]."""
    frames = tf.shape(levels)[2]
    count = (frames + width - 1) // width
    starts = tf.range(count) * (frames - width) // tf.maximum(count - 1, 1)
    cut = tf.gather(levels, starts[:, None] + tf.range(width), axis=2)
    return tf.transpose(cut, (0, 2, 1, 3))


def to_pixels(waveform: np.ndarray, spec: InputSpec) -> np.ndarray:
    with tf.device("CPU"):  # a GPU would round otherwise, and pixels identify a file
        return (
            _traced(spec.height, spec.width)(waveform[None])[0].numpy().astype(np.uint8)[..., None]
        )


@functools.cache
def _traced(height: int, width: int) -> Any:
    spec = InputSpec(image_size=height, image_width=width)
    function = tf.function(lambda waveforms: log_mel(waveforms, spec), autograph=False)
    return function.get_concrete_function(tf.TensorSpec((1, None)))


def _matrices(length: int, bands: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the maps from a frame to its cosines and sines, and from their squares to bands."""
    spectra = np.fft.rfft(np.diag(signal.get_window("hann", length)))
    # Slaney's mel scale is linear up to 1 kHz, which is 15 mel, and logarithmic above.
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    hertz = np.fft.rfftfreq(length, 1 / SAMPLE_RATE)
    triangles = [
        np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0])
        for i in reversed(range(bands))
    ]
    fourier = np.hstack([spectra.real, spectra.imag])
    return fourier.astype(np.float32), np.tile(triangles, 2).T.astype(np.float32)
