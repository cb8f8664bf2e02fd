"""BYOL's maths, against the paper's formulas in NumPy."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_all_close, largest_change, numeric_gradient, pixels, tiny_encoder, values
from keras import layers

import tf_ssl
from tf_ssl.losses import byol_loss


def small_byol(**options):
    return tf_ssl.BYOL(tiny_encoder(), hidden_size=8, projection_size=4, seed=0, **options)


def trainable_pairs(model):
    pairs = [pair for pair in model.target.pairs() if pair[0].trainable]
    return [values(side) for side in zip(*pairs, strict=True)]


def test_loss_matches_the_test_vector():
    loss = byol_loss([[3.0, 4.0]], [[4.0, 3.0]]) + byol_loss([[1.0, 0.0]], [[0.0, 2.0]])
    assert loss.numpy() == pytest.approx([2.08], abs=1e-5)


def test_loss_survives_zeros_and_spares_the_target():
    prediction, target = tf.Variable(tf.zeros((1, 3))), tf.Variable(tf.ones((1, 3)))
    with tf.GradientTape() as tape:
        loss = byol_loss(prediction, target)
    to_prediction, to_target = tape.gradient(loss, [prediction, target])
    assert np.isfinite(to_prediction).all()
    assert to_target is None


def test_tau_matches_the_test_vector():
    taus = map(tf_ssl.TargetEMA(0.996, total_steps=1000).tau, (0, 250, 500, 750, 1000))
    assert list(taus) == pytest.approx([0.996, 0.99658579, 0.998, 0.99941421, 1], abs=1e-8)


def numpy_whitened(z):
    left, values, right = np.linalg.svd((z - z.mean(0)) / np.sqrt(z.var(0) + 1e-5), False)
    values /= np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def numpy_loss(online, target, view1, view2, whiten):
    def dense_norm_relu(x, kernel, bias, scale, offset):
        x = x @ kernel + bias
        return np.maximum((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * scale + offset, 0)

    def head(x, weights):
        return dense_norm_relu(x, *weights[:4]) @ weights[4]

    def project(view, weights):
        return head(dense_norm_relu(view.reshape(len(view), -1) / 255, *weights[:4]), weights[4:9])

    def cosine(a, b):
        return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)

    p1, p2 = (head(project(view, online), online[9:]) for view in (view1, view2))
    z1, z2 = (project(view, target) for view in (view1, view2))
    z1, z2 = (numpy_whitened(z) if whiten else z for z in (z1, z2))
    return np.mean(4 - 2 * cosine(p1, z2) - 2 * cosine(p2, z1))


@pytest.mark.parametrize("whiten", [False, True])
def test_steps_match_numpy(whiten):
    encoder = keras.Sequential(
        [
            keras.Input((2, 2, 3)),
            layers.Rescaling(1 / 255),
            layers.Flatten(),
            layers.Dense(6),
            layers.BatchNormalization(epsilon=1e-5),
            layers.ReLU(),
        ]
    )
    views = [layers.Identity(), layers.Lambda(lambda x: x[:, :, ::-1] * 0.5)]
    model = tf_ssl.BYOL(
        encoder, views, hidden_size=16, projection_size=3, target_decay=0.6, whiten_targets=whiten
    )
    model.compile(tf_ssl.LARS(0.2, weight_decay=0.1, trust=0.1))
    parts = (model.encoder, model.projector, model.predictor)
    weights = [weight for part in parts for weight in part.trainable_weights]
    online = [np.float64(value) for value in values(weights)]
    target, momenta, losses = [each.copy() for each in online[:9]], [0] * len(online), []
    images = pixels(8, 2)

    history = model.fit(images, epochs=3, verbose=0).history

    for k in range(3):

        def loss(target=target):
            return numpy_loss(online, target, images, images[:, :, ::-1] * 0.5, whiten)

        losses.append(loss())
        for i, step in enumerate([numeric_gradient(loss, weight) for weight in online]):
            if step.ndim > 1:
                step = step + 0.1 * online[i]
                step *= 0.1 * np.linalg.norm(online[i]) / np.linalg.norm(step)
            momenta[i] = 0.9 * momenta[i] + step
            online[i] -= 0.2 * momenta[i]
        tau = 1 - 0.4 * (1 + math.cos(math.pi * k / 3)) / 2
        target = [tau * old + (1 - tau) * new for old, new in zip(target, online[:9], strict=True)]

    assert history["loss"] == pytest.approx(losses, abs=1e-5)
    assert_all_close(values(weights), online, atol=1e-5)
    assert_all_close(trainable_pairs(model)[1], target, atol=1e-5)


@pytest.mark.parametrize("count", [1, 3])
def test_small_views_predict_both_targets_and_every_prediction_counts_alike(count):
    model = tf_ssl.BYOL(tiny_encoder(None), tf_ssl.view_pair(10), hidden_size=8, small_views=count)
    model.build((None, 12, 12, 3))
    images = pixels(4, 12)
    large, small = ([view(images) for view in each] for each in (model.views, model.smaller))
    assert [each.shape[1:3] for each in small] == [(6, 6)] * count

    def unit(x):
        return np.asarray(x) / np.linalg.norm(x, axis=1, keepdims=True)

    z = [unit(model.target(view)) for view in large]
    p = [unit(model.predictor(model.projector(model.encoder(view)))) for view in large + small]
    wanted = [z[1], z[0], *[(z[0] + z[1]) / 2] * count]
    expected = 2 * np.mean([2 - 2 * (a * b).sum(1) for a, b in zip(p, wanted, strict=True)], 0)
    np.testing.assert_allclose(model.objective(*large, False, small), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("size", "views", "cause"), [(8, None, "cannot take"), (None, layers.Identity(), "View")]
)
def test_small_views_that_cannot_be_made_or_taken_are_refused(size, views, cause):
    with pytest.raises(tf_ssl.UsageError, match=cause):
        tf_ssl.BYOL(tiny_encoder(size), views, small_views=2).build((None, 8, 8, 3))


def test_the_target_keeps_statistics_of_its_own_and_is_not_trained():
    model = small_byol()
    start = trainable_pairs(model)[1]
    model.compile(tf_ssl.SGD(0.5))
    model.fit(pixels(16), epochs=3, callbacks=[tf_ssl.TargetEMA(1.0)], verbose=0)
    online, target = trainable_pairs(model)
    assert_all_close(target, start, atol=0)
    assert largest_change(online, start) > 0.01
    mean, target_mean = next(p for p in model.target.pairs() if p[0].name == "moving_mean")
    assert np.abs(target_mean.numpy()).max() > 0
    assert not np.allclose(mean.numpy(), target_mean.numpy())


class RecordingEMA(tf_ssl.TargetEMA):
    def __init__(self):
        super().__init__(0.5)
        self.taus = []

    def tau(self, update):
        self.taus.append(super().tau(update))
        return self.taus[-1]


def cosine_taus(updates, total):
    return pytest.approx([1 - 0.25 * (1 + math.cos(math.pi * k / total)) for k in updates])


def test_the_target_moves_once_per_update_under_accumulation():
    model, ema = small_byol(), RecordingEMA()
    model.compile(tf_ssl.SGD(gradient_accumulation_steps=2))
    model.fit(pixels(16), batch_size=4, epochs=2, callbacks=[ema], verbose=0)
    assert ema.taus == cosine_taus(range(4), 4)


def test_the_schedule_carries_on_in_a_later_fit():
    model, ema = small_byol(), RecordingEMA()
    model.compile("sgd")
    model.fit(pixels(8), batch_size=4, verbose=0)
    model.fit(pixels(8), batch_size=4, initial_epoch=1, epochs=3, callbacks=[ema], verbose=0)
    assert ema.taus == cosine_taus(range(2, 6), 6)


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_the_schedule_learns_an_unknown_length_in_one_epoch():
    model, ema = small_byol(), RecordingEMA()
    model.compile("sgd")
    dataset = tf.data.Dataset.from_tensor_slices(pixels(8)).filter(lambda _: True).batch(4)
    model.fit(dataset, epochs=3, callbacks=[ema], verbose=0)
    assert ema.taus[:2] == [0.5, 0.5]
    assert ema.taus[2:] == cosine_taus(range(2, 6), 6)


def test_the_target_starts_from_weights_loaded_after_construction():
    model = small_byol()
    model.encoder.set_weights(tiny_encoder().get_weights())
    model.compile(tf_ssl.SGD(0.0))
    model.fit(pixels(4), verbose=0)
    assert_all_close(*trainable_pairs(model), atol=0)


def test_several_steps_per_execution_are_refused():
    model = small_byol()
    model.compile("sgd", steps_per_execution=2)
    with pytest.raises(ValueError, match="steps_per_execution=1"):
        model.fit(pixels(4))
