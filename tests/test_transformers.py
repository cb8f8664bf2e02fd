import json
import zipfile

import keras
import numpy as np
import pytest
from helpers import assert_all_close, pixels
from scenes import write_scenes
from transformers_format import tokens, write_dinov2

import tf_ssl
from tf_ssl import transfer
from tf_ssl.networks import catalog, encoders, pretrained
from tf_ssl.networks.published import hub, vit


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    return folder, write_dinov2(folder), tf_ssl.pretrained(f"hf:{folder}")


@pytest.mark.parametrize("size", [(20, 20), (8, 8), (36, 14)])
def test_the_tokens_equal_those_of_numpy_at_any_size(dinov2, size):
    _, tensors, encoder = dinov2
    expected = tokens(tensors, images := pixels(2, size))
    np.testing.assert_allclose(encoder(images), expected[:, 0], atol=1e-4)
    earlier = tokens(tensors, images, blocks=0)
    parts = expected[:, 0], expected[:, 1:], earlier[:, 1:]
    assert_all_close(vit.with_patch_tokens(encoder)(images), parts, atol=1e-4)


def test_autos_features_are_the_means_that_the_manual_names(dinov2, monkeypatch):
    convolutional, images = tf_ssl.resnet("resnet18", small_stem=False), pixels(2, 96)
    monkeypatch.setattr(
        hub, "load", {catalog.DINOV2: dinov2[2], catalog.RESNET50: convolutional}.get
    )
    model, kinds = pretrained.dinov2_with_resnet(96)
    last, earlier = (tokens(dinov2[1], images[:, 6:90, 6:90], blocks) for blocks in (1, 0))
    maps = tf_ssl.backbone(convolutional)(keras.ops.image.resize(np.float32(images), (80, 80)))
    expected = [
        last[:, 0],
        last[:, 1:].mean(axis=1),
        np.mean(maps["stride_32"], axis=(1, 2)),
        earlier[:, 1:].reshape(2, 21, 21, -1)[:, 5:16, 5:16].mean(axis=(1, 2)),
        np.mean(maps["stride_16"][:, 1:4, 1:4], axis=(1, 2)),
    ]
    assert [width for width, _ in kinds] == [each.shape[1] for each in expected]
    np.testing.assert_allclose(model(images), np.hstack(expected), atol=1e-3, rtol=1e-4)


def test_it_trains_with_byol_and_sla_and_ships_as_stock_keras_in_every_format(
    dinov2, colours, tmp_path
):
    first, second = tmp_path / "byol", tmp_path / "sla"
    sizes = {"image_size": 12, "view_size": 8, "keep_best": False}
    tf_ssl.fit(colours, run_dir=first, method="byol", encoder=dinov2[0], steps=3, **sizes)
    with zipfile.ZipFile(first / "encoder.keras") as archive:
        assert b"tf_ssl" not in archive.read("config.json")
    trained = keras.saving.load_model(first / "encoder.keras").get_weights()
    assert all((a != b).any() for a, b in zip(trained[:3], dinov2[2].get_weights(), strict=False))
    model = tf_ssl.fit(colours, run_dir=second, method="sla", encoder=first, steps=3)
    for name in ("model.onnx", "model.tflite"):
        assert "Checked against Keras" in model.export(tmp_path / name)


@pytest.mark.parametrize("size", [(20, 20), (9, 14)])
def test_the_backbone_lays_the_patch_tokens_out_as_a_map(dinov2, size):
    images, rows, columns = pixels(2, size), *(-(-side // 4) for side in size)
    expected = tokens(dinov2[1], np.pad(images, [(0, 0), (2, 1), (2, 1), (0, 0)]))[:, 1:]
    maps = tf_ssl.backbone(encoders.at_shape(dinov2[2], (8, 8, 3)))(images)
    np.testing.assert_allclose(maps["stride_4"], expected.reshape(2, rows, columns, -1), atol=1e-4)


def test_each_block_learns_more_slowly_than_the_one_above(dinov2):
    def changes(*pace):
        keras.utils.set_random_seed(0)
        model = tf_ssl.Supervised(encoder := tf_ssl.pretrained(f"hf:{dinov2[0]}"), 2)
        model.build((None, 8, 8, 3))
        model.class_head.set_weights([np.eye(encoder.output_shape[1], 2), np.zeros(2)])
        model.compile(tf_ssl.SGD(1.0))
        model.pace_encoder(*pace)
        model.fit(pixels(4), np.arange(4) % 2, verbose=0)
        names = ("patches", "block0_output", "tokens")
        pairs = (
            [m.get_layer(name).get_weights()[0] for m in (encoder, dinov2[2])] for name in names
        )
        return np.array([np.linalg.norm(new - old) for new, old in pairs])

    np.testing.assert_allclose(changes(0.8, 0, 0.5) / changes(), [0.4, 0.8, 0.8], rtol=1e-3)


def test_what_cannot_be_built_is_refused(tmp_path):
    image = keras.Input((4, 4, 3))
    foreign = keras.Model(image, keras.layers.MultiHeadAttention(1, 2)(image, image))
    with pytest.raises(ValueError, match="A transformer must be"):
        tf_ssl.backbone(foreign)
    write_dinov2(tmp_path)
    for change in ({"use_swiglu_ffn": True}, {"hidden_act": "relu"}, {"model_type": "swin"}):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "dinov2"} | change))
        with pytest.raises(tf_ssl.UsageError, match="no ResNet, ViT, DINOv2"):
            tf_ssl.pretrained(f"hf:{tmp_path}")


def test_a_download_can_be_pinned(dinov2, monkeypatch):
    def download(repository, file, revision):
        asked.add((repository, revision))
        return dinov2[0] / file

    asked = set()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    tf_ssl.pretrained("hf:some/model@abc123")
    assert asked == {("some/model", "abc123")}


@pytest.mark.parametrize("task", ["segmentation", "detection", "depth"])
def test_it_is_the_backbone_of_every_dense_task(task, dinov2, tmp_path):
    write_scenes(tmp_path / "data", range(6))
    flags = [f"--encoder={dinov2[0]}", f"--data={tmp_path}/data", f"--output={tmp_path}/run"]
    assert transfer.main([*flags, f"--task={task}", "--steps=2", "--evaluations=1"]) == 0
    config = json.loads((tmp_path / "run" / "config.json").read_text())
    assert (config["optimizer"], config["layer_decay"]) == ("adamw", 0.8)
    assert (tmp_path / "run" / "saved_model").is_dir()
