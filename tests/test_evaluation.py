import tracemalloc

import keras
import numpy as np
import pytest
from helpers import assert_all_close, pixels, tiny_encoder, values
from scipy.special import expit, softmax
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, top_k_accuracy_score
from sklearn.neighbors import KNeighborsClassifier

import tf_ssl
from tf_ssl.analysis import neighbours
from tf_ssl.data.spec import InputSpec
from tf_ssl.evaluation import calibration, collapse, linear, logistic, metrics, probes, scoring
from tf_ssl.evaluation.inference import Batched
from tf_ssl.evaluation.verdict import Scores, over_chance, verdict


def clusters(count, seed):
    labels = np.arange(count) % 4 * 2  # with gaps, as when a class is missing
    noise = np.random.default_rng(seed).normal(size=(count, 8))
    return noise + 2 * np.eye(8)[labels], labels


def test_knn_agrees_with_scikit_learn():
    (bank, labels), (queries, _) = clusters(300, 0), clusters(1100, 1)
    reference = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.1))
    expected = reference.fit(bank, labels).predict(queries)
    np.testing.assert_array_equal(probes.knn(bank, labels, queries).argmax(axis=1), expected)
    shares = probes.knn(bank, labels, queries)[:, ::2]
    np.testing.assert_allclose(shares, reference.predict_proba(queries), atol=1e-5)


def test_knn_on_a_large_bank_needs_little_memory():
    bank = np.random.default_rng(0).random((100_000, 16), np.float32)
    tracemalloc.start()
    probes.knn(bank, np.arange(len(bank)) % 10, bank[:3000], k=200)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5e9  # all the cosines at once would take 1.2e9


@pytest.mark.parametrize("classes", [(0, 2, 4, 6), (2, 4)])
def test_logistic_regression_agrees_with_scikit_learn(classes):
    features, labels = clusters(200, 0)
    features, labels = (each[np.isin(labels, classes)] for each in (features + 5, labels))
    reference = LogisticRegression(C=1 / (0.05 * len(labels)), tol=1e-8, max_iter=5000)
    ours = softmax(logistic.fit(features, labels, 8, penalty=0.05)(features), axis=1)
    expected = reference.fit(features, labels).predict_proba(features)
    np.testing.assert_allclose(ours[:, classes], expected, atol=2e-3)


def test_logistic_regression_fits_each_of_several_labels_alone():
    features, _ = clusters(100, 0)
    targets = np.stack([features[:, 0] > 0, np.zeros(100, bool), np.ones(100, bool)], axis=1)
    ours = expit(logistic.fit(features, targets, 3, penalty=0.1)(features))
    expected = LogisticRegression(C=0.1).fit(features, targets[:, 0]).predict_proba(features)
    np.testing.assert_allclose(ours[:, 0], expected[:, 1], atol=2e-3)
    np.testing.assert_allclose(ours[:, 1:], targets[:, 1:], atol=1e-6)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_the_penalty_suits_features_of_any_scale(scale):
    features, labels = clusters(400, 0)
    few = (labels == 0) | (np.arange(400) < 60)  # one class is far larger
    queries, truth = clusters(400, 1)

    def merit(head):
        return (-calibration.log_loss(head(scale * queries), truth),)

    penalty = logistic.choose_penalty(scale * features[few], labels[few], 7, merit)
    head = logistic.fit(scale * features[few], labels[few], 7, penalty)
    assert metrics.top1(head(scale * queries), truth) > 0.7


def test_the_linear_layer_follows_nesterov_sgd():
    features, labels = clusters(16, 0)
    batches = [(np.float32(features), labels)] * 5
    heads = linear.fit(batches, (8, 7), steps=5, learning_rates=[0.1, 0.4])
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(7, kernel_initializer="zeros")])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf_ssl.SGD(tf_ssl.warmup_cosine(0.4, 5), nesterov=True), loss)
    model.fit(features, labels, epochs=5, verbose=0)
    assert_all_close(heads[1], model.get_weights(), atol=1e-5)


def test_the_metrics_match_their_definitions():
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=(300, 9)), rng.integers(0, 9, 300) ** 2 % 9
    assert metrics.measure(scores, labels) == pytest.approx(
        {
            "top1": accuracy_score(labels, scores.argmax(1)),
            "top5": top_k_accuracy_score(labels, scores, k=5, labels=range(9)),
            "mean_per_class": np.mean(
                [np.mean(scores[labels == c].argmax(1) == c) for c in {*labels}]
            ),
        }
    )
    targets, precisions = scores + rng.normal(size=scores.shape) > 1, []
    for column, truth in zip(scores.T, targets.T, strict=True):
        found = np.cumsum(truth[np.argsort(-column)])
        precision = found / np.arange(1, 301)
        precisions += [precision[10 * found >= level * truth.sum()].max() for level in range(11)]
    assert metrics.measure(scores, targets) == pytest.approx({"map": np.mean(precisions)})


@pytest.mark.parametrize("exaggeration", [0.2, 5])
def test_calibration_undoes_a_wrong_temperature(exaggeration):
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(8000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    fitted = calibration.fit(exaggeration * logits[:4000], labels[:4000])
    assert fitted.temperature == pytest.approx(exaggeration, rel=0.06)
    probabilities = softmax(exaggeration * logits[4000:] / fitted.temperature, axis=1)
    hits = (probabilities.argmax(1) == labels[4000:])[probabilities.max(1) >= fitted.unsure_below]
    assert hits.mean() == pytest.approx(calibration.WANTED_ACCURACY, abs=0.02)


def test_a_few_right_answers_prove_no_certainty():
    logits = 50.0 * np.eye(2)[[0, 1, 0, 1]]
    assert (
        softmax(logits / calibration.fit(logits, np.array([0, 1, 0, 1])).temperature, 1).max()
        < 0.95
    )


def test_near_duplicates_are_grouped_despite_a_dominant_direction():
    rng = np.random.default_rng(0)
    features = 20 + rng.normal(size=(300, 64)) * np.array([10, *[1] * 63])
    features[[10, 20]] = features[5] + 0.1 * rng.normal(size=(2, 64))
    features[200] = features[100]
    groups = neighbours.near_duplicates(features, 0.9)
    assert [group.tolist() for group in groups] == [[5, 10, 20], [100, 200]]
    assert [len(group) for group in neighbours.near_duplicates(np.ones((30, 4)), 0.9)] == [30]


def test_proposals_cover_the_clusters_that_have_no_label():
    labels = np.repeat(np.arange(6), [200, 100, 50, 20, 20, 10])
    features = 10 * np.eye(8)[labels] + np.random.default_rng(0).normal(size=(400, 8)) / 2
    assert labels[neighbours.most_useful(features, 6, features[:0], 0)].tolist()[:3] == [0, 1, 2]
    assert sorted(labels[neighbours.most_useful(features, 4, features[[0, 399]], 0)]) == [
        1,
        2,
        3,
        4,
    ]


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
        assert Scores(scoring.collapse_metrics(features), np.zeros(0)).collapsed


@pytest.mark.parametrize("name", ["resnet8", "resnet32", "resnet50"])
def test_untrained_encoders_do_not_count_as_collapsed(name):
    digits = np.uint8(load_digits().images[:64, ..., None].repeat(3, axis=-1) * 15)
    features = Batched(tf_ssl.resnet(name, 16), InputSpec(image_size=16))(digits)
    assert not Scores(scoring.collapse_metrics(features), np.zeros(0)).collapsed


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


def test_a_guess_that_ignores_the_images_has_not_learned():
    labels = np.repeat([1, 2], [150, 50])  # the start guesses the class 0, which is not scored
    start = Scores({}, np.zeros(200))
    for guesses in (np.ones(200), np.arange(200) % 2 + 1, labels):
        hits = 1.0 * (guesses == labels)
        found = verdict(Scores({}, hits, over_chance(hits, labels)), [start])
        assert found == ("learned" if guesses is labels else "no gain")


def test_near_duplicates_are_found_in_a_set_too_large_to_compare_in_full():
    features = np.random.default_rng(0).standard_normal((8000, 64), np.float32)
    features[:100] = features[100:200] + 0.1 * features[:100]
    features[200:2300] = features[200]  # more than a leaf holds
    large, *pairs = neighbours.near_duplicates(features, 0.9)
    assert large.tolist() == [*range(200, 2300)]
    assert sorted(each.tolist() for each in pairs) == [[i, i + 100] for i in range(100)]
