import numpy as np
import pytest
from helpers import assert_all_close, pixels, tiny_encoder, values
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import tf_ssl
from tf_ssl.evaluation import collapse, probes, scoring
from tf_ssl.evaluation.features import Frozen
from tf_ssl.evaluation.verdict import Scores, verdict


def clusters(count, seed):
    labels = np.arange(count) % 4 * 2  # with gaps, as when a class is missing
    noise = np.random.default_rng(seed).normal(size=(count, 8))
    return noise + 2 * np.eye(8)[labels], labels


def test_knn_agrees_with_scikit_learn():
    (bank, labels), (queries, _) = clusters(300, 0), clusters(1100, 1)
    reference = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.1))
    expected = reference.fit(bank, labels).predict(queries)
    np.testing.assert_array_equal(probes.knn(bank, labels, queries), expected)


def test_few_label_is_the_nearest_class_mean_of_three():
    (bank, labels), (queries, truth) = clusters(12, 0), clusters(200, 1)
    unit = bank / np.linalg.norm(bank, axis=1, keepdims=True)
    means = np.array([unit[labels == label].mean(axis=0) for label in (0, 2, 4, 6)])
    expected = 2 * (queries @ means.T / np.linalg.norm(means, axis=1)).argmax(axis=1) == truth
    np.testing.assert_array_equal(probes.few_label(bank, labels, queries, truth), expected)


def test_few_label_gains_nothing_from_a_larger_bank():
    def accuracy(labels_per_class):
        return probes.few_label(*clusters(2000, 0), *clusters(500, 1), labels_per_class).mean()

    assert accuracy(1) + 0.03 < accuracy(3) < accuracy(500) - 0.03


def test_spread_and_rank_tell_the_kinds_of_collapse_apart():
    healthy = np.random.default_rng(0).normal(size=(5000, 16))
    assert collapse.spread(healthy) == pytest.approx(1, abs=0.01)
    assert collapse.effective_rank(healthy) == pytest.approx(16, abs=0.1)
    on_a_line = np.repeat(healthy[:, :1], 16, axis=1)
    assert collapse.spread(on_a_line) == pytest.approx(1, abs=0.01)
    for features in (on_a_line, np.ones((9, 4)), np.zeros((9, 4)), np.full((9, 4), np.nan)):
        assert Scores(scoring.health(features), np.zeros(0)).collapsed


@pytest.mark.parametrize("name", ["resnet8", "resnet32", "resnet50"])
def test_untrained_encoders_do_not_count_as_collapsed(name):
    digits = np.uint8(load_digits().images[:64, ..., None].repeat(3, axis=-1) * 15)
    features = Frozen(tf_ssl.resnet(name, 16), 16)(digits)
    assert not Scores(scoring.health(features), np.zeros(0)).collapsed


@pytest.mark.parametrize(
    ("count", "starts", "after", "expected"),
    [
        (1000, [0.5], 0.6, "learned"),
        (1000, [0.5], 0.4, "worse than its start"),
        (1000, [0.5], 0.51, "no gain"),
        (10, [0.5], 0.6, "no gain"),
        (1000, [0.4, 0.6], 0.6, "no gain"),
        (1000, [0.6, 0.4], 0.4, "no gain"),
    ],
)
def test_a_verdict_needs_a_clear_change_from_every_start(count, starts, after, expected):
    def scores(accuracy):
        return Scores({"spread": 0.5, "rank": 9}, 1.0 * (np.arange(count) < accuracy * count))

    assert verdict(scores(after), [scores(start) for start in starts]) == expected


def test_borrowed_statistics_are_the_batches_and_are_given_back():
    encoder, batches = tiny_encoder(), [np.float32(pixels(4, seed=seed)) for seed in range(3)]
    rescale, convolution, norm = encoder.layers[:3]
    before = values(encoder.weights)
    with scoring.statistics_of(batches, encoder):
        expected = np.mean(convolution(rescale(np.concatenate(batches))), axis=(0, 1, 2))
        np.testing.assert_allclose(norm.moving_mean.numpy(), expected, atol=1e-5)
    assert_all_close(values(encoder.weights), before, atol=0)
    assert norm.momentum == 0.9
