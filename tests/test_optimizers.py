import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_ssl


def descend(optimizer, weight, gradients, rates):
    variable, path = keras.Variable(np.float32(weight)), []
    for gradient, rate in zip(gradients, rates, strict=True):
        optimizer.learning_rate = rate
        optimizer.apply([tf.constant(gradient, tf.float32)], [variable])
        path.append(variable.numpy().copy())
    return np.array(path)


def test_lars_matches_the_test_vector():
    path = descend(tf_ssl.LARS(1, weight_decay=0.1), [[3, 4]], [[[0.8, -0.6]]] * 2, [1.0, 0.5])
    expected = [[2.99508065, 4.00089443], [2.99040837, 4.00174393]]
    np.testing.assert_allclose(path[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(5,), (4, 3), (3, 3, 2, 4)])
@pytest.mark.parametrize("kind", [tf_ssl.LARS, tf_ssl.SGD])
def test_steps_match_numpy(kind, shape):
    rng = np.random.default_rng(0)
    start, gradients, rates = rng.normal(size=shape), rng.normal(size=(4, *shape)), rng.random(4)
    weight, momentum = start, 0
    for gradient, rate in zip(gradients, rates, strict=True):
        step = gradient if kind is tf_ssl.LARS and len(shape) == 1 else gradient + 0.3 * weight
        if kind is tf_ssl.LARS and len(shape) > 1:
            step = step * 0.001 * np.linalg.norm(weight) / np.linalg.norm(step)
        momentum = 0.9 * momentum + step
        weight = weight - rate * momentum
    actual = descend(kind(weight_decay=0.3), start, gradients, rates)[-1]
    np.testing.assert_allclose(actual, weight, atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 3, 2, 4), (1, 1, 2, 6)])
def test_muon_moves_a_kernel_as_numpy_does_through_singular_values(shape):
    rng = np.random.default_rng(0)
    start, gradients, rates = rng.normal(size=shape), rng.normal(size=(4, *shape)), rng.random(4)
    weight, momentum, size = start, 0, np.linalg.norm(start)
    for gradient, rate in zip(gradients, rates, strict=True):
        momentum = 0.8 * momentum + gradient
        left, values, right = np.linalg.svd(
            (gradient + 0.8 * momentum).reshape(-1, shape[3]), False
        )
        values /= np.linalg.norm(values)
        for _ in range(3):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        weight = weight - rate * size / shape[3] ** 0.5 * (left * values @ right).reshape(shape)
        weight *= size / np.linalg.norm(weight)
    actual = descend(tf_ssl.Muon(weight_decay=0.3), start, gradients, rates)[-1]
    np.testing.assert_allclose(actual, weight, atol=1e-4)


@pytest.mark.parametrize(("shape", "decay"), [((5,), 0), ((4, 3), 0.3), ((3, 3, 2, 1), 0.3)])
def test_muon_moves_other_weights_as_adamw_does(shape, decay):
    rng = np.random.default_rng(0)
    start, gradients, rates = rng.normal(size=shape), rng.normal(size=(4, *shape)), rng.random(4)
    expected = descend(keras.optimizers.AdamW(1.0, decay, beta_2=0.99), start, gradients, rates / 4)
    actual = descend(tf_ssl.Muon(weight_decay=0.3, adam_share=0.25), start, gradients, rates)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("weight", "gradient", "expected"), [(0, 2, -2), (3, 0, 3), (0, 0, 0)])
def test_lars_skips_its_ratio_when_a_norm_is_zero(weight, gradient, expected):
    assert descend(tf_ssl.LARS(), [[weight]], [[[gradient]]], [1.0]).item() == expected


@pytest.mark.parametrize("kind", [tf_ssl.LARS, tf_ssl.SGD, tf_ssl.Muon])
def test_optimizers_train_a_stock_model_and_round_trip(kind):
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(4, 1)])
    optimizer = kind(tf_ssl.warmup_cosine(0.5, 10), weight_decay=0.01, momentum=0.5)
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    assert copy.get_config() == optimizer.get_config()
    model.compile(copy, "mse")
    losses = model.fit(np.arange(4), np.ones(4), epochs=3, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


def test_weights_can_be_excluded_from_decay():
    optimizer, kept = tf_ssl.SGD(1.0, weight_decay=0.5), keras.Variable([1.0], name="kept")
    optimizer.exclude_from_weight_decay(var_names=["kept"])
    optimizer.apply([tf.zeros(1)], [kept])
    assert kept.numpy() == 1


@pytest.mark.parametrize("warmup", [0, 1, 7])
def test_schedule_is_the_papers(warmup):
    schedule = tf_ssl.warmup_cosine(0.3, 20, warmup)
    for k in range(21):
        share = k / warmup if k < warmup else (1 + np.cos(np.pi * (k - warmup) / (20 - warmup))) / 2
        assert float(schedule(k)) == pytest.approx(0.3 * share, abs=1e-6)
