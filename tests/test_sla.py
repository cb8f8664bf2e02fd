"""The maths of SLA and its baselines, against the paper's formulas in NumPy."""

import inspect
import textwrap

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_all_close, numeric_gradient, pixels, tiny_encoder, values
from keras import layers, ops
from scipy.special import log_softmax, softmax

import tf_ssl
from tf_ssl.augment import transform_sets, transforms
from tf_ssl.methods import sla
from tf_ssl.methods.classifier import Classifier

IMAGES, LABELS = pixels(5, 2), np.array([0, 2, 1, 2, 0])
N, M = 3, 4


@pytest.mark.parametrize(
    ("options", "loss"),
    [
        ({"distill": False}, 1.468517),
        ({"beta": 0}, 1.468517 + 0.252642),
        ({}, 2.128766),
        ({"large_loss": True}, 3.597283),
    ],
)
def test_the_test_vectors(options, loss):
    # The features are (1, 0) for the image and (0, 1) for its half turn: kernel rows are logits.
    encoder = keras.Sequential(
        [keras.Input((1, 2, 1)), layers.Rescaling(1 / 255), layers.Flatten()]
    )
    model = tf_ssl.SLA(encoder, 3, "rotation2", **options)
    model.joint_head.kernel.assign([[2, 0, 1, -1, 0, 0.5], [0, 1, -1, 3, 0.5, 0]])
    if model.distill:
        model.class_head.kernel.assign([[1, 0, -1], [9, 9, 0]])
    image = np.uint8([255, 0]).reshape(1, 1, 2, 1)
    model.compile("sgd")

    scores = model.evaluate(image, np.array([0]), return_dict=True, verbose=0)

    expected = {"loss": loss, "si": 1, "ag": 0} | ({"sd": 1} if model.distill else {})
    assert scores == pytest.approx(expected, abs=1e-5)
    logits = {"si": [2, 1, 0], "ag": [1.5, 2, 0], "sd": [1, 0, -1]}
    for head in model.heads:
        np.testing.assert_allclose(
            model.classifier(head)(image)[0], softmax(logits[head]), atol=1e-6
        )


def dense_encoder():
    keras.utils.set_random_seed(0)
    stack = [layers.Flatten(), layers.Dense(4), layers.BatchNormalization(epsilon=1e-5)]
    return keras.Sequential([keras.Input((2, 2, 3)), layers.Rescaling(1 / 255), *stack])


def numpy_features(weights, turns, statistics=None):
    """Returns [image, transform, D]."""
    kernel, bias, scale, offset = weights[:4]
    x = np.array([[np.rot90(image, j).ravel() / 255 for j in range(turns)] for image in IMAGES])
    x = x @ kernel + bias
    mean, variance = statistics or (x.mean(axis=(0, 1)), x.var(axis=(0, 1)))
    return (x - mean) / np.sqrt(variance + 1e-5) * scale + offset


def numpy_aggregate(weights, features):
    joint = features @ weights[4] + weights[5]
    return np.array(
        [[np.mean([row[j, i * M + j] for j in range(M)]) for i in range(N)] for row in joint]
    )


def numpy_loss(method, weights, teacher=None):
    features = numpy_features(weights, 1 if method == "supervised" else M)
    first = log_softmax(features @ weights[4] + weights[5], axis=-1)
    second = log_softmax(features @ weights[6] + weights[7], axis=-1) if weights[6:] else None
    losses = []
    for b, y in enumerate(LABELS):
        if method == "sla":
            student = log_softmax(second[b, 0] / 2)
            kl = np.sum(teacher[b] * (np.log(teacher[b]) - student))
            joint = -np.mean([first[b, j, y * M + j] for j in range(M)])
            losses.append(joint + 4 * kl - 0.5 * second[b, 0, y])
        else:
            losses.append(
                -first[b, :, y].mean() - (np.diag(second[b]).mean() if method == "mt" else 0)
            )
    return np.mean(losses)


def check_one_step(method):
    kinds = {"supervised": tf_ssl.Supervised, "da": tf_ssl.DataAugmentation, "mt": tf_ssl.MultiTask}
    if method == "sla":
        model = tf_ssl.SLA(dense_encoder(), N, temperature=2, beta=0.5)
    else:
        model = kinds[method](dense_encoder(), N)
    model.compile(tf_ssl.SGD(1.0), run_eagerly=True)
    weights = [np.float64(value) for value in values(model.trainable_weights)]
    teacher = None
    if method == "sla":
        teacher = softmax(numpy_aggregate(weights, numpy_features(weights, M)) / 2, axis=1)

    def loss():
        return numpy_loss(method, weights, teacher)

    logged = model.fit(IMAGES, LABELS, shuffle=False, verbose=0).history["loss"][0]
    assert logged == pytest.approx(loss(), abs=1e-5)
    stepped = [weight - numeric_gradient(loss, weight) for weight in weights]
    assert_all_close(values(model.trainable_weights), stepped, atol=1e-5)
    if method == "sla":
        features = numpy_features(stepped, M, values(model.encoder.non_trainable_weights))
        expected = softmax(numpy_aggregate(stepped, features), axis=1)
        np.testing.assert_allclose(model.classifier("ag")(IMAGES), expected, atol=1e-5)


@pytest.mark.parametrize("method", ["sla", "supervised", "da", "mt"])
def test_one_step_matches_numpy(method):
    check_one_step(method)


ONE_PASS = (Classifier, "features_of_all", "return fixed.features(")
SILENT_MISTAKES = {
    "averaging probabilities in AG": (
        sla.SLA, "forward", "ops.mean(matched_bnm, axis=2)",
        "ops.log(ops.mean(ops.softmax(matched_bnm, axis=1), axis=2))",
    ),
    "summing over k": (
        sla.SLA, "forward", "matched(joint_bmnm)", "ops.swapaxes(ops.sum(joint_bmnm, 3), 1, 2)",
    ),
    "transform-major rows": (transforms, "expand", "axis=1", "axis=0"),
    "one transform per image": (
        sla.SLA, "objective", "ops.mean(loss_bm, axis=1)",
        "ops.sum(loss_bm * ops.one_hot([1, 3, 0, 2, 1], 4), axis=1)",
    ),
    "one pass per transform": (
        *ONE_PASS,
        "return ops.stack([self.encoder(fixed.apply(t, images), training=training) "
        "for t in self.transforms], axis=1)\n    (",
    ),
    "no stop-gradient": (sla.SLA, "objective", "ops.stop_gradient", ""),
    "no cross-entropy for SD": (sla.SLA, "objective", "self.beta *", "0 *"),
    "KL reversed": (sla.SLA, "objective", "(teacher_bn, student_bn)", "(student_bn, teacher_bn)"),
    "KL averaged over classes": (sla.SLA, "objective", "* kl_divergence", "/ 3 * kl_divergence"),
    "B counted after expansion": (sla.SLA, "objective", "return loss_b,", "return loss_b / 4,"),
}  # fmt: skip


@pytest.mark.parametrize("mistake", SILENT_MISTAKES)
def test_each_silent_mistake_fails_the_numpy_check(mistake, monkeypatch):
    owner, name, right, wrong = SILENT_MISTAKES[mistake]
    function = getattr(owner, name)
    source, scope = textwrap.dedent(inspect.getsource(function)), dict(function.__globals__)
    assert source.count(right) == 1
    exec(source.replace(right, wrong), scope)
    monkeypatch.setattr(owner, name, scope[name])
    with pytest.raises(AssertionError):
        check_one_step("sla")


CYCLES, ORDERS = ["RGB", "GBR", "BRG"], ["RGB", "RBG", "GRB", "GBR", "BRG", "BGR"]


@pytest.mark.parametrize(
    ("name", "turns", "orders"),
    [
        ("rotation", range(4), ["RGB"]),
        ("rotation2", [0, 2], ["RGB"]),
        ("color_perm3", [0], CYCLES),
        ("color_perm", [0], ORDERS),
        ("rot_color_perm6", [0, 2], CYCLES),
        ("rot_color_perm12", range(4), CYCLES),
        ("rot_color_perm24", range(4), ORDERS),
    ],
)
def test_transform_sets_are_in_the_papers_order(name, turns, orders):
    images = pixels(2, 3)
    expected = [
        np.rot90(image, turn)[..., ["RGB".index(channel) for channel in order]]
        for image in images
        for turn in turns
        for order in orders
    ]
    actual = transforms.expand(images, transform_sets.members(name), (3, 3, 3))
    np.testing.assert_array_equal(actual, expected)


def test_own_transforms_are_trained_saved_and_exported(tmp_path):
    own = [lambda x: x, lambda x: ops.flip(x, axis=1), "GBR", layers.Rescaling(-1.0, 255.0)]
    model = tf_ssl.SLA(tiny_encoder(), 3, own, class_names=["ant", "bée", "cat"])
    model.compile("adam")
    images = pixels(5)
    model.fit(images, LABELS, verbose=0)
    model.save(tmp_path / "model.keras")
    for head in ("si", "sd", "ag"):
        classifier = model.classifier(head)
        classifier.export(tmp_path / head)
        served = tf.saved_model.load(tmp_path / head).signatures["serving_default"](images=images)
        np.testing.assert_allclose(served["probabilities"], classifier(images), atol=1e-5)
        np.testing.assert_allclose(served["embedding"], model.encoder(images), atol=1e-5)
        names = [model.class_names[i].encode() for i in np.argmax(classifier(images), axis=1)]
        assert list(served["label"]) == names
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded.predict(images, verbose=0), classifier(images), atol=1e-6)


def test_evaluation_counts_every_image_once_on_two_replicas(two_replicas):
    with two_replicas.scope():
        model = tf_ssl.SLA(dense_encoder(), N)
        model.compile("sgd")
    alone = tf_ssl.SLA(dense_encoder(), N)
    alone.compile("sgd")
    alone.set_weights(model.get_weights())
    scores = model.evaluate(IMAGES, LABELS, batch_size=3, return_dict=True, verbose=0)
    assert scores == pytest.approx(alone.evaluate(IMAGES, LABELS, return_dict=True, verbose=0))
    for head in model.heads:
        hits = np.argmax(model.classifier(head)(IMAGES), axis=1) == LABELS
        assert scores[head] == pytest.approx(hits.mean())


@pytest.mark.parametrize("classes", [1000, 8142])
def test_many_classes_need_no_tensor_beyond_the_joint_logits(classes):
    model, images, labels = tf_ssl.SLA(tiny_encoder(), classes), pixels(16), np.arange(16) * 60
    model.compile("sgd")
    assert model.fit(images, labels, verbose=0).history["loss"][0] > np.log(4 * classes)
    assert set(model.evaluate(images, labels, return_dict=True, verbose=0)) == {
        "loss",
        *model.heads,
    }
    graph = tf.function(model.train_step).get_concrete_function((images, labels)).graph
    shapes = [output.shape for op in graph.get_operations() for output in op.outputs]
    assert max(shape.num_elements() or 0 for shape in shapes) == 16 * 4 * classes * 4


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 12, 3), {}, "Quarter turns need square images"),
        ((8, 8, 1), {"transforms": "color_perm"}, "need RGB"),
        ((8, 8, 3), {"transforms": ["90", "0"]}, "must leave images as they are"),
        ((8, 8, 3), {"transforms": ["0", lambda x: x[:, :4]]}, "must keep the shape"),
        ((8, 8, 3), {"num_classes": 1}, "at least 2 classes"),
    ],
)
def test_unfit_arguments_are_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        tf_ssl.SLA(
            keras.Sequential([keras.Input(shape), layers.Flatten()]), **{"num_classes": 3} | options
        )


@pytest.mark.parametrize(
    ("labels", "message"),
    [(None, "5 labels"), (np.eye(5), "0 to 2"), (LABELS + 1, "0 to 2"), (LABELS / 2, "whole")],
)
def test_unfit_labels_are_refused(labels, message):
    model = tf_ssl.SLA(dense_encoder(), N)
    model.compile("sgd")
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        model.fit(IMAGES, labels, verbose=0)


def test_colour_orders_on_gray_images_are_pointed_out():
    model = tf_ssl.SLA(dense_encoder(), N, "color_perm3")
    model.compile("sgd", run_eagerly=True)
    with pytest.warns(UserWarning, match=r"transforms \[1, 2\]"):
        model.fit(IMAGES[..., :1], LABELS, verbose=0)


@pytest.mark.parametrize("kind", [tf_ssl.SLA, tf_ssl.MultiTask])
def test_images_of_another_size_are_refused(kind):
    model = kind(tiny_encoder(size=None), N)
    model.compile("sgd", run_eagerly=True)
    model.build((None, 8, 8, 3))
    with pytest.raises(ValueError, match="built for images of shape"):
        model.evaluate(pixels(5, 16), LABELS, verbose=0)


@pytest.mark.parametrize(("kind", "metric"), [(tf_ssl.SLA, "ag"), (tf_ssl.Supervised, "accuracy")])
def test_stock_callbacks_know_that_higher_accuracy_is_better(kind, metric):
    model, stopping = kind(dense_encoder(), N), keras.callbacks.EarlyStopping(f"val_{metric}")
    model.compile("sgd", run_eagerly=True)
    model.fit(IMAGES, LABELS, validation_data=(IMAGES, LABELS), callbacks=[stopping], verbose=0)
    assert stopping.monitor_op(1, 0)


def test_label_smoothing_spreads_a_share_over_all_labels_in_training_alone():
    model = tf_ssl.Supervised(tiny_encoder(), 3, label_smoothing=0.3)
    logs = np.log(np.float32([[0.5, 0.3, 0.2]]))
    losses = [model.class_loss(logs, np.eye(1, 3, dtype="f"), each)[0] for each in (True, False)]
    np.testing.assert_allclose(losses, [-logs[0] @ [0.8, 0.1, 0.1], -logs[0, 0]], 1e-5)


@pytest.mark.parametrize("kind", [tf_ssl.Supervised, tf_ssl.MultiTask, tf_ssl.SLA])
def test_head_scale_shrinks_every_heads_first_weights_and_nothing_else(kind):
    def weights(**options):
        keras.utils.set_random_seed(0)
        model = kind(tiny_encoder(), N, **options)
        model.build((None, 8, 8, 3))
        return {each.path: each.numpy() for each in model.weights}

    usual, small = weights(), weights(head_scale=0.1)
    assert any("head" in name for name in usual)
    for (name, before), after in zip(usual.items(), small.values(), strict=True):
        np.testing.assert_allclose(after, before * (0.1 if "head" in name else 1), atol=1e-7)
