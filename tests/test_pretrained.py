"""Published weights, from files made here in their formats."""

import json

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from helpers import pixels

import tf_ssl
from tf_ssl.core.errors import UsageError
from tf_ssl.runs import request
from tf_ssl.tasks import defaults

MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


def timm_resnet(images, blocks, is_bottleneck):
    """Returns random weights under timm's names, and what timm's network would make of `images`."""
    rng, tensors = np.random.default_rng(0), {}

    def conv_norm(x, conv, norm, channels, size, stride=1):
        shape = (channels, x.shape[-1], size, size)
        kernel = tensors[f"{conv}.weight"] = np.float32(
            rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5
        )
        parts = np.float32(rng.uniform(-0.2, 0.2, (4, channels)) + np.array([[1], [0], [0], [1]]))
        names = ("weight", "bias", "running_mean", "running_var")
        tensors.update({f"{norm}.{name}": part for name, part in zip(names, parts, strict=True)})
        padding = [[0, 0], [size // 2] * 2, [size // 2] * 2, [0, 0]]
        x = tf.nn.conv2d(x, kernel.transpose(2, 3, 1, 0), stride, padding)
        return (x - parts[2]) / np.sqrt(parts[3] + 1e-5) * parts[0] + parts[1]

    x = tf.nn.relu(
        conv_norm(np.float32((images / 255 - MEAN) / DEVIATION), "conv1", "bn1", 64, 7, 2)
    )
    x = tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 1], [1, 1], [0, 0]])
    for stage, count in enumerate(blocks):
        for block in range(count):
            name, width = f"layer{stage + 1}.{block}", 64 << stage
            stride = 2 if stage and not block else 1
            plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            y = x
            for i, step in enumerate(plan if is_bottleneck else [plan[1], (width, 3, 1)], start=1):
                y = conv_norm(tf.nn.relu(y), f"{name}.conv{i}", f"{name}.bn{i}", *step)
            if y.shape != x.shape:
                x = conv_norm(
                    x, f"{name}.downsample.0", f"{name}.downsample.1", y.shape[-1], 1, stride
                )
            x = tf.nn.relu(x + y)
    return tensors, np.mean(x, axis=(1, 2))


def write_model(folder, architecture, tensors):
    settings = {"mean": MEAN, "std": DEVIATION, "input_size": [3, 160, 160]}
    config = {"architecture": architecture, "pretrained_cfg": settings}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(("depth", "blocks"), [(18, (2, 2, 2, 2)), (50, (3, 4, 6, 3))])
def test_timm_weights_give_timm_features(depth, blocks, tmp_path, monkeypatch):
    images = pixels(2, 45)
    tensors, expected = timm_resnet(images, blocks, is_bottleneck=depth == 50)
    write_model(tmp_path, f"resnet{depth}", tensors)
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda repo, file, revision: tmp_path / file
    )
    np.testing.assert_allclose(
        tf_ssl.pretrained("hf:timm/any")(images), expected, atol=1e-3, rtol=1e-4
    )

    local = request.with_encoder_file({"encoder": str(tmp_path)})["encoder"]
    assert local == f"hf:{tmp_path}"
    sizes = [
        defaults.image_size(local, side, on_gpu) for side, on_gpu in ((32, 1), (32, 0), (999, 0))
    ]
    assert sizes == [160, 96, 160]


@pytest.mark.usefixtures("no_hub")
def test_weights_that_cannot_be_used_are_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"Cannot get config\.json .*no network"):
        tf_ssl.pretrained("hf:timm/resnet18.a1_in1k")
    for architecture, message in (
        ("vit_base", "no ResNet, ViT, DINOv2"),
        ("resnet18", "holds no resnet18"),
    ):
        write_model(tmp_path, architecture, {"other": np.zeros(1)})
        with pytest.raises(UsageError, match=message):
            tf_ssl.pretrained(f"hf:{tmp_path}")


def test_a_config_without_its_pretrained_part_is_read_from_the_top_or_refused(tmp_path):
    config = {"architecture": "resnet18", "mean": MEAN, "std": DEVIATION}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="has no input_size"):
        tf_ssl.pretrained(f"hf:{tmp_path}")
    (tmp_path / "config.json").write_text(json.dumps(config | {"input_size": [3, 99, 99]}))
    assert defaults.image_size(f"hf:{tmp_path}", 32, on_gpu=True) == 99


def test_an_application_gets_its_own_input_scaling(monkeypatch):
    network = keras.applications.MobileNet((None, None, 3), 0.25, include_top=False, weights=None)
    monkeypatch.setattr(keras.applications, "MobileNet", lambda **options: network)
    images = np.float32(pixels(2, 32))
    expected = np.mean(network(images / 127.5 - 1), axis=(1, 2))
    np.testing.assert_allclose(tf_ssl.pretrained("keras:MobileNet")(images), expected, rtol=1e-3)
    assert expected.max() > 0
