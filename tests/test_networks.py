import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_all_close, pixels, tiny_encoder, values
from keras import applications, layers

import tf_ssl
from tf_ssl.networks import fastnet
from tf_ssl.networks.encoders import as_encoder
from tf_ssl.networks.resnet import silence_branches
from tf_ssl.training.batch_norm import training_batch_norm


@pytest.mark.parametrize(
    ("name", "size", "count"),
    [
        ("resnet32", 32, 463_504),
        ("wrn40_2", 32, 2_242_256),
        ("resnet18", 32, 11_168_832),
        ("resnet18", 224, 11_176_512),
        ("resnet34", 224, 21_284_672),
        ("resnet50", 224, 23_508_032),
        ("resnet50x2", 224, 93_907_072),
        ("resnet50x3", 224, 211_197_120),
        ("resnet50x4", 224, 375_378_176),
        ("resnet101", 224, 42_500_160),
        ("resnet152x3", 224, 522_329_280),
        ("resnet200x2", 224, 250_128_512),
    ],
)
def test_parameter_counts_are_the_papers(name, size, count):
    with keras.StatelessScope(initialize_variables=False):  # shapes without the memory
        model = tf_ssl.resnet(name, size)
    keras.utils.clear_session(free_memory=False)  # forgets the variables left uninitialised
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == count


def test_resnet8_matches_numpy_at_an_odd_size():
    model, images = tf_ssl.resnet("resnet8"), pixels(2, (10, 13))
    kernels = iter(layer.kernel.numpy() for layer in model.layers if hasattr(layer, "kernel"))

    def conv_norm(x, stride=1):
        padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
        y = np.einsum("bhwcij,ijcd->bhwd", windows[:, ::stride, ::stride], next(kernels))
        return (y - y.mean(axis=(0, 1, 2))) / np.sqrt(y.var(axis=(0, 1, 2)) + 1e-5)

    x = np.maximum(conv_norm((images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]), 0)
    for stride in (1, 2, 2):
        y = conv_norm(np.maximum(conv_norm(x, stride), 0))
        y[..., : x.shape[-1]] += x[:, ::stride, ::stride]
        x = np.maximum(y, 0)
    np.testing.assert_allclose(model(images, training=True), x.mean(axis=(1, 2)), atol=1e-4)


@pytest.mark.parametrize("name", ["resnet", "resnet19", "resnet50x5", "vit"])
def test_unknown_names_list_the_choices(name):
    with pytest.raises(ValueError, match="resnet8, resnet20"):
        tf_ssl.resnet(name)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3, 4, 4, 5), {}),
        ((3, 5), {}),
        ((3, 5), {"center": False, "scale": False}),
        ((3, 4, 5), {}),
        ((3, 4, 4, 5), {"axis": 1}),
        ((3, 4, 4, 5), {"trainable": False}),
    ],
)
def test_fused_batch_norm_equals_stock_and_leaves_no_trace(shape, options):
    x, mix = np.random.default_rng(0).normal(2, 3, (2, *shape)).astype(np.float32)
    x = tf.constant(x)

    def step(layer):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
            loss = tf.reduce_sum(y * mix)
        return [y, *tape.gradient(loss, [x, *layer.trainable_weights]), *values(layer.weights)]

    stock, fused = (layers.BatchNormalization(momentum=0.5, **options) for _ in range(2))
    with training_batch_norm(fused):
        result = step(fused)
    assert_all_close(result, step(stock), atol=1e-4)
    assert "call" not in vars(fused)


def test_training_uses_the_fused_operation():
    model = tf_ssl.BYOL(tiny_encoder(), hidden_size=8, projection_size=4)
    model.compile("sgd")
    graph = tf.function(model.train_step).get_concrete_function(pixels(4)).graph
    assert [op.type for op in graph.get_operations()].count("FusedBatchNormV3") == 2 * (3 + 2)


@pytest.mark.parametrize(
    ("family", "name", "size"),
    [
        (applications.resnet, "ResNet50", 32),
        (applications.resnet_v2, "ResNet50V2", 32),
        (applications.vgg16, "VGG16", 32),
        (applications.densenet, "DenseNet121", 32),
        (applications.mobilenet, "MobileNet", 32),
        (applications.mobilenet_v2, "MobileNetV2", 32),
        (applications, "MobileNetV3Small", 32),
        (applications.efficientnet, "EfficientNetB0", 32),
        (applications.xception, "Xception", 71),
        (applications.inception_v3, "InceptionV3", 75),
        (applications.inception_resnet_v2, "InceptionResNetV2", 75),
        (applications.nasnet, "NASNetMobile", 32),
    ],
)
def test_applications_get_their_own_preprocessing(family, name, size):
    shape, images = (size, size, 3), np.float32(pixels(1, size))
    network = getattr(family, name)(include_top=False, weights=None, input_shape=shape, name="mine")
    encoder = as_encoder(network, shape)
    fed = keras.Model(encoder.input, encoder.layers[-2]._inbound_nodes[-1].input_tensors[0])
    expected = getattr(family, "preprocess_input", np.copy)(images.copy())
    np.testing.assert_allclose(fed(images), expected, atol=1e-4)


def test_preprocessing_is_added_once_and_only_to_raw_input():
    shape, images = (32, 32, 3), np.float32(pixels(2, 32))
    network = applications.MobileNet(
        shape, alpha=0.25, include_top=False, weights=None, pooling="avg"
    )
    expected = network(images / 127.5 - 1, training=True)
    nested = keras.Sequential([keras.Input(shape), network])
    scaled = keras.Sequential([keras.Input(shape), layers.Rescaling(1 / 127.5, -1), network])
    no_turn = keras.Sequential([layers.RandomRotation(0.0), layers.RandomZoom(0.0, 0.0)])
    augmented = keras.Sequential([keras.Input(shape), no_turn, network])
    for model in (nested, scaled, augmented, as_encoder(network, shape)):
        np.testing.assert_allclose(
            as_encoder(model, shape)(images, training=True), expected, atol=0.05
        )
    assert as_encoder(scaled, shape) is scaled
    own = keras.Sequential([layers.Conv2D(2, 3, name="block1_conv1"), layers.Flatten()])
    assert as_encoder(own, shape) is own


def test_with_zero_init_each_block_starts_as_its_shortcut():
    model = tf_ssl.resnet("resnet20", 8)
    silence_branches(model)
    names = ("stem_relu", "stage0_block2_out")
    first, last = keras.Model(model.input, [model.get_layer(x).output for x in names])(pixels(2))
    np.testing.assert_array_equal(first, last)


def test_fastnet_starts_from_orthogonal_patches_of_both_signs():
    model = fastnet.by_name("fastnetx2", 16, False, "imagenet", 3)
    filters = model.get_layer("patches").kernel.numpy().reshape(12, 24)
    np.testing.assert_allclose(
        filters.T @ filters, np.kron([[1, -1], [-1, 1]], np.eye(12)), atol=1e-6
    )
    assert model(pixels(2, 16)).shape == (2, 256)
