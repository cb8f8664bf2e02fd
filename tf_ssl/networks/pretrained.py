"""Pretrained networks: timm's ResNets from the Hugging Face hub, and keras.applications."""

import json
import re
from pathlib import Path
from typing import Any

import keras
import safetensors.numpy

from tf_ssl.core.errors import UsageError, first_line
from tf_ssl.core.keras_compat import all_layers
from tf_ssl.networks import catalog, encoders
from tf_ssl.networks.resnet import resnet

_TIMM_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_TIMM_WEIGHTS = {
    keras.layers.Conv2D: ("weight",),
    keras.layers.BatchNormalization: ("weight", "bias", "running_mean", "running_var"),
}


class Unavailable(UsageError):
    """The weights could not be fetched."""


def pretrained(name: str) -> keras.Model:
    """Returns an encoder from pixels 0-255 of any size to pooled features, [B, D].

    Args:
        name: `hf:timm/resnet18.a1_in1k` or another of timm's plain ResNets; `hf:FOLDER`, with the
            `config.json` and `model.safetensors` of one; or `keras:MobileNetV2`, or another network
            of `keras.applications`.

    >>> encoder = pretrained("hf:timm/resnet18.a1_in1k")  # doctest: +SKIP
    """
    return (from_applications if name.startswith(catalog.APPLICATIONS_PREFIX) else from_hub)(name)


def from_file(name: str) -> keras.Model:
    try:
        model = encoders.load(Path(name).expanduser())
        shape = encoders.declared_shape(model) or (None, None, 3)
        if shape[2] != 3 or (shape[0] is None) != (shape[1] is None):
            raise ValueError(f"it takes images of shape {shape}, not RGB ones")
        model = encoders.as_encoder(model, shape)
    except Exception as error:  # Keras raises many kinds for a model that it cannot build
        raise UsageError(
            f"Cannot use {name} as the encoder: {first_line(error)}. Give a whole .keras image "
            "model made of stock Keras layers."
        ) from error
    for layer in all_layers(model):
        layer.dtype_policy = "float32"  # a run's precision decides, and only for training
    return model


def from_hub(name: str) -> keras.Model:
    config = _timm_config(name)
    statistics = config["mean"], config["std"]
    model = resnet(config["architecture"], small_stem=False, normalization=statistics)
    path = _fetch(name, "model.safetensors")
    try:
        tensors = safetensors.numpy.load_file(path)
        for layer in model.layers:
            if parts := _TIMM_WEIGHTS.get(type(layer)):
                values = (tensors[f"{_timm_name(layer.name)}.{part}"] for part in parts)
                layer.set_weights([v.transpose(2, 3, 1, 0) if v.ndim == 4 else v for v in values])
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UsageError(f"{path} holds no {config['architecture']}: {error}.") from error
    return model


def trained_size(name: str) -> int:
    """Returns the side of the images that the network was trained on."""
    if name.startswith(catalog.APPLICATIONS_PREFIX):
        return 224  # true of most, and all take it
    return _timm_config(name)["input_size"][-1]


def _timm_config(name: str) -> dict[str, Any]:
    path = _fetch(name, "config.json")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"The config.json of {name} is damaged: {error}.") from error
    config = config if isinstance(config, dict) else {}
    if config.get("architecture") not in _TIMM_RESNETS or config.get("model_args"):
        raise UsageError(
            f"{name} is none of timm's {', '.join(_TIMM_RESNETS)}. Choose one of those, such as "
            f"{catalog.STOCK}, or give a .keras file."
        )
    config |= config.get("pretrained_cfg") or {}  # older files have these at the top
    if missing := [key for key in ("mean", "std", "input_size") if not config.get(key)]:
        raise UsageError(
            f"The config.json of {name} has no pretrained_cfg with {', '.join(missing)}, so the "
            "network's input is unknown. Copy the whole file from the model's page."
        )
    return config


def _timm_name(ours: str) -> str:
    """
    >>> [_timm_name(name) for name in ("stem_norm", "stage0_block1_2_conv")]
    ['bn1', 'layer1.1.conv3']
    """
    *place, kind = ours.split("_")
    word = {"conv": "conv", "norm": "bn"}[kind]
    if place == ["stem"]:
        return f"{word}1"
    stage, block = (int(re.sub(r"\D", "", part)) for part in place[:2])
    is_shortcut = place[2] == "shortcut"
    part = f"downsample.{int(kind == 'norm')}" if is_shortcut else f"{word}{int(place[2]) + 1}"
    return f"layer{stage + 1}.{block}.{part}"


def _fetch(name: str, file: str) -> Path:
    place = name.removeprefix(catalog.HUB_PREFIX)
    if (folder := Path(place).expanduser()).is_dir():
        if not (folder / file).is_file():
            raise UsageError(f"{folder} has no {file}. Copy it there from the model's page.")
        return folder / file
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(place, file))
    except Exception as error:  # the client and its transports raise many kinds
        raise Unavailable(
            f"Cannot get {file} of {name} ({first_line(error)}). Check the name and the network, "
            "or give a folder that holds the model's config.json and model.safetensors."
        ) from error


def from_applications(name: str) -> keras.Model:
    builders = {key: value for key, value in vars(keras.applications).items() if callable(value)}
    build = builders.get(name.removeprefix(catalog.APPLICATIONS_PREFIX))
    if build is None:
        raise UsageError(f"keras.applications has no {name}. Choose from {', '.join(builders)}.")
    try:
        network = build(include_top=False, weights="imagenet", input_shape=(None, None, 3))
    except Exception as error:  # Keras reports a failed download as a plain Exception
        raise Unavailable(f"Cannot get the weights of {name} ({first_line(error)}).") from error
    return encoders.as_encoder(network, (None, None, 3))
