import keras
import numpy as np
import pytest
from helpers import pixels
from keras import layers
from scenes import strided_encoder

import tf_ssl
from tf_ssl.networks import fastnet
from tf_ssl.networks.dense_heads import up_projections, upsampled
from tf_ssl.networks.encoders import at_shape

IMAGES = pixels(2, (70, 90)).astype(np.float32)


def test_maps_are_the_ends_of_the_stages_and_dilation_keeps_their_values():
    encoder = tf_ssl.resnet("resnet18")
    names = ["stem_relu", *(f"stage{i}_block1_out" for i in range(4))]
    expected = keras.Model(encoder.input, [encoder.get_layer(n).output for n in names])(IMAGES)
    maps = tf_ssl.backbone(at_shape(encoder, (64, 64, 3)), output_stride=8)(IMAGES)
    assert set(maps) == {"stride_2", "stride_4", "stride_8"}
    np.testing.assert_allclose(maps["stride_2"], expected[0], atol=1e-4)
    np.testing.assert_allclose(maps["stride_4"], expected[1], atol=1e-4)
    np.testing.assert_allclose(maps["stride_8"][:, ::4, ::4], expected[4], rtol=1e-3, atol=1e-3)
    assert encoder.get_layer("stage3_block0_0_conv").strides == (2, 2)


@pytest.mark.parametrize(
    ("make", "strides"),
    [
        (lambda: tf_ssl.resnet("resnet8", 32), {1, 2, 4}),
        (lambda: tf_ssl.resnet12(16), {1, 2, 4, 8, 16}),
        (lambda: tf_ssl.conv4(32), {1, 2, 4, 8, 16}),
        (lambda: keras.Sequential([layers.Resizing(16, 16), strided_encoder()]), {2, 4}),
    ],
)
def test_a_backbone_takes_any_size_and_is_stock_keras(make, strides, tmp_path):
    model = tf_ssl.backbone(make())
    model.save(tmp_path / "backbone.keras")
    assert "tf_ssl" not in model.to_json()
    maps = keras.saving.load_model(tmp_path / "backbone.keras")(IMAGES[:, :64, :80])
    assert {name: each.shape[1:3] for name, each in maps.items()} == {
        f"stride_{stride}": (64 // stride, 80 // stride) for stride in strides
    }


def test_what_has_no_maps_is_refused():
    flat = keras.Sequential([keras.Input((8, 8, 3)), layers.Flatten(), layers.Dense(4)])
    with pytest.raises(ValueError, match="with convolutions"):
        tf_ssl.backbone(flat)
    with pytest.raises(ValueError, match="power of two"):
        tf_ssl.backbone(strided_encoder(), output_stride=12)


@pytest.mark.parametrize("size", [(33, 50), (40, 41)])
def test_upsampling_puts_each_feature_on_its_own_pixel_at_any_size(size):
    coarse = np.random.default_rng(0).random((2, -(-size[0] // 8), -(-size[1] // 8), 3), np.float32)
    fine = upsampled(coarse, 8, size, size).numpy()
    np.testing.assert_allclose(fine[:, ::8, ::8], coarse, atol=1e-6)
    np.testing.assert_allclose(fine[:, 4, 0], coarse[:, :2, 0].mean(axis=1), atol=1e-6)


def test_an_up_projection_is_unpooling_and_a_5x5_convolution():
    decoder = up_projections(2, blocks=1)
    layer, cut = decoder.get_layer("up0_main"), decoder.get_layer("up0_main_cut")
    features = np.random.default_rng(0).random((3, 4, 2), np.float32)
    unpooled = np.zeros((6 + 4, 8 + 4, 2))
    unpooled[2:-2:2, 2:-2:2] = features
    patches = np.lib.stride_tricks.sliding_window_view(unpooled, (5, 5), axis=(0, 1))
    expected = np.einsum("hwcij,ijkc->hwk", patches, layer.kernel.numpy()[::-1, ::-1])
    np.testing.assert_allclose(cut(layer(features[None]))[0], expected, atol=1e-5)


@pytest.mark.parametrize("output_stride", [None, 4])
def test_fastnets_maps_cover_the_whole_image(output_stride):
    encoder = fastnet.by_name("fastnet", 16, True, "imagenet", 3)
    maps = tf_ssl.backbone(encoder, output_stride)(np.zeros((2, 16, 24, 3), "float32"))
    strides = [1, 2, 4, 8][: 3 if output_stride else 4]
    assert {name: each.shape[1:3] for name, each in maps.items()} == {
        f"stride_{stride}": (16 // stride, 24 // stride) for stride in strides
    }
