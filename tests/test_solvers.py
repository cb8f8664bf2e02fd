import numpy as np
import pytest
import tensorflow as tf
from helpers import numeric_gradient
from scipy import optimize, special

from tf_ssl.evaluation import solvers
from tf_ssl.losses import cross_entropy

SUPPORT = np.float32([[[0, 0], [2, 0], [0, 2], [2, 4]]])
TARGETS = np.eye(2, dtype=np.float32)[[0, 0, 1, 1]]
QUERIES = np.float32([[1, 1], [2, 2]])


def logits(solver, support=SUPPORT, targets=TARGETS, queries=QUERIES):
    kernel, bias = solver(tf.constant(support), targets)
    return queries @ kernel.numpy()[0] + bias.numpy()[0]


def test_the_protonet_vector():
    divided = logits(solvers.prototypes)
    distances = 2 * divided - np.sum(QUERIES**2, axis=1, keepdims=True)
    np.testing.assert_allclose(distances, [[-1, -4], [-5, -2]], atol=1e-5)
    assert np.mean(cross_entropy(distances, np.eye(2))) == pytest.approx(0.048587, abs=1e-5)
    assert np.mean(cross_entropy(divided, np.eye(2))) == pytest.approx(0.201413, abs=1e-5)


def test_the_ridge_vector():
    np.testing.assert_allclose(logits(solvers.ridge)[0], [0.031031, 0.106106], atol=1e-5)


def problem(seed, classes, shots, width, scale):
    rng = np.random.default_rng(seed)
    labels = np.arange(classes).repeat(shots)
    features = np.abs(
        rng.normal(size=(classes, width))[labels] + rng.normal(size=(len(labels), width))
    )
    return scale * features, np.eye(classes)[labels]


def dual(features, targets):
    hessian = features @ tf.transpose(features) + np.eye(len(targets))
    return solvers.svm_dual(hessian[None], targets)[0]


# From all constraints binding to none, and with one example a class.
@pytest.mark.parametrize(
    "shape", [(3, 4, 6, 0.3), (3, 4, 6, 1), (5, 5, 20, 1), (4, 1, 50, 1), (5, 3, 256, 3)]
)
def test_the_svm_matches_an_independent_qp_solver(shape):
    features, targets = problem(0, *shape)
    hessian, (count, classes) = features @ features.T + np.eye(len(features)), targets.shape
    unit = np.trace(hessian) / count  # SLSQP needs variables of about 1
    big = np.kron(hessian / unit, np.eye(classes))
    expected = optimize.minimize(
        lambda a: (a @ big @ a / 2 - a @ targets.ravel(), big @ a - targets.ravel()),
        np.zeros(targets.size),
        jac=True,
        method="SLSQP",
        bounds=optimize.Bounds(-np.inf, 0.1 * unit * targets.ravel()),
        constraints=optimize.LinearConstraint(np.kron(np.eye(count), np.ones(classes)), 0, 0),
        options={"ftol": 1e-14, "maxiter": 1000},
    ).x.reshape(targets.shape)
    actual = unit * dual(tf.constant(features), targets).numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("scale", [0.7, 3])
def test_the_svms_gradient_matches_finite_differences(scale):
    features, targets = problem(1, 3, 2, 4, scale)
    direction = np.random.default_rng(2).normal(size=targets.shape)
    loss = tf.function(lambda x: tf.reduce_sum(dual(x, targets) * direction), autograph=False)
    with tf.GradientTape() as tape:
        tape.watch(watched := tf.constant(features))
        value = tf.reduce_sum(dual(watched, targets) * direction)
    expected = numeric_gradient(lambda: loss(features).numpy(), features)
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(tape.gradient(value, watched), expected, atol=1e-5)


@pytest.mark.parametrize("name", solvers.SOLVERS)
def test_equal_or_empty_features_give_finite_logits(name):
    for value in (0, 100):
        assert np.isfinite(logits(solvers.SOLVERS[name], np.full_like(SUPPORT, value))).all()


@pytest.mark.parametrize("name", solvers.SOLVERS)
def test_features_that_are_not_finite_show_in_the_logits_and_raise_nothing(name):
    assert not np.isfinite(logits(solvers.SOLVERS[name], SUPPORT * np.nan)).any()


def test_with_sla_each_class_and_transform_has_a_prototype_and_logits_are_averaged():
    features = np.random.default_rng(0).normal(size=(2, 3, 5, 4, 6)).astype(np.float32)
    joint, aggregated = solvers.episode_logits(tf.constant(features), 2, solvers.prototypes)
    means = features[:, :, :2].mean(axis=2)  # episode, class, transform
    for e, n, q in np.ndindex(2, 3, 3):
        gaps = features[e, n, 2 + q][:, None, None] - means[e]  # applied, class, guessed
        expected = -np.mean(gaps**2, axis=-1)
        for ours, theirs, axis in (
            (joint[e, n, q], expected, (1, 2)),
            (aggregated[e, n, q], np.einsum("jij->i", expected) / 4, 0),
        ):
            np.testing.assert_allclose(
                *(special.softmax(x, axis) for x in (ours, theirs)), atol=1e-5
            )
