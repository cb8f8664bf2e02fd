import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_all_close, pixels, values
from keras import layers

import tf_ssl
from tf_ssl.training import winograd


def direct_sum(images, kernel):
    padded = np.pad(np.float64(images), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    return np.einsum("bhwcij,ijck->bhwk", windows, kernel)


@pytest.mark.parametrize("size", [(1, 1), (2, 2), (3, 3), (4, 4), (7, 5), (8, 8), (2, 9)])
def test_it_is_the_same_convolution(size):
    rng = np.random.default_rng(0)
    images = rng.normal(size=(3, *size, 32)).astype(np.float32)
    kernel = rng.normal(0, 1 / 17, (3, 3, 32, 5)).astype(np.float32)
    result = winograd.convolve(tf.constant(images), tf.constant(kernel))
    np.testing.assert_allclose(result, direct_sum(images, kernel), atol=3e-5)


@pytest.mark.parametrize(("size", "is_used"), [((1, 1), True), ((2, 9), True), ((3, 3), False)])
def test_maps_smaller_than_the_kernel_always_get_it(size, is_used, monkeypatch):
    images = tf.ones((2, *size, 128))
    model = keras.Sequential([keras.Input(images.shape[1:]), layers.Conv2D(128, 3, padding="same")])
    calls, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *both: calls.append(1) or convolve(*both))
    with winograd.fast_convolutions(model):
        fast = model(images)
    assert bool(calls) == is_used
    np.testing.assert_allclose(fast, model(images), atol=1e-4)


def test_training_uses_it_where_it_is_right_and_gets_the_same_weights(monkeypatch):
    def train():
        keras.utils.set_random_seed(0)
        stack = [keras.Input((4, 4, 3)), layers.Rescaling(1 / 255), layers.Conv2D(128, 1)]
        others = [{"dilation_rate": 2}, {"groups": 2}, {"strides": (1, 2)}]
        stack += [layers.Conv2D(128, 3, padding="same", **each) for each in [{}, *others]]
        model = tf_ssl.BYOL(keras.Sequential(stack), hidden_size=16, seed=0)
        model.compile(tf_ssl.SGD(0.01))
        model.fit(pixels(64, 4), batch_size=32, verbose=0)
        assert not any("convolution_op" in vars(layer) for layer in stack[1:])
        return values(model.weights)

    calls, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *both: calls.append(1) or convolve(*both))
    fast = train()
    assert len(calls) == 4  # one layer, in two views, online and in the target
    monkeypatch.setattr(winograd, "_FEWEST_CHANNELS", 10**6)
    assert_all_close(fast, train(), atol=1e-5)
    assert len(calls) == 4
