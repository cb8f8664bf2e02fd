"""Reads networks in the formats of timm and of transformers."""

import functools
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from tf_ssl.core.errors import UsageError, first_line
from tf_ssl.networks import catalog
from tf_ssl.networks.published import vit, whisper
from tf_ssl.networks.published.mobilenet import mobilenet
from tf_ssl.networks.resnet import resnet

Config = dict[str, Any]
Tensors = Mapping[str, np.ndarray]

_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_MOBILENET = "mobilenetv3_small_100"
_TIMM_VIT = re.compile(r"vit_(tiny|small|base|large)_patch(\d+)_\d+")
_TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16}
_TRANSFORMERS = ("vit", "dinov2", "dinov2_with_registers")
# What is built here. A config that says otherwise is of another network.
_ASSUMED: Config = {"num_channels": 3, "in_chans": 3, "use_swiglu_ffn": False, "qkv_bias": True}
_ASSUMED |= {"downsample_in_first_stage": False, "downsample_in_bottleneck": False}
_ASSUMED_OF_RESNETS = {"hidden_act": "relu", "global_pool": "avg"}
_ASSUMED_OF_TRANSFORMERS = {"hidden_act": "gelu", "global_pool": "token"}
_PARTS = ("weight", "bias", "running_mean", "running_var")
# From the names of transformers to those of timm.
_RENAMED = {
    r"^model\.encoder\.layers": "blocks",  # this and the next nine are Whisper's
    r"^model\.encoder\.layer_norm": "norm",
    r"^model\.encoder\.": "",
    r"self_attn_layer_norm": "norm1",
    r"final_layer_norm": "norm2",
    r"self_attn\.q_proj": "attn.query",
    r"self_attn\.k_proj": "attn.key",
    r"self_attn\.v_proj": "attn.value",
    r"self_attn\.out_proj": "attn.proj",
    r"(?<=\d)\.fc": ".mlp.fc",
    r"^(resnet|vit|dinov2|dinov2_with_registers)\.": "",
    r"embedder\.embedder\.convolution": "conv1",
    r"embedder\.embedder\.normalization": "bn1",
    r"encoder\.stages\.(\d)\.layers": lambda found: f"layer{int(found[1]) + 1}",
    r"\.layer\.(\d)\.convolution": lambda found: f".conv{int(found[1]) + 1}",
    r"\.layer\.(\d)\.normalization": lambda found: f".bn{int(found[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^layernorm\.": "norm.",
    r"encoder\.layer\.": "blocks.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention\.": "attn.",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


class Unavailable(UsageError):
    """The weights could not be fetched."""


def load(name: str) -> keras.Model:
    config, path = read_config(name), _fetch(name, "model.safetensors")
    try:
        tensors = {
            _as_in_timm(key): each for key, each in safetensors.numpy.load_file(path).items()
        }
        builders = dict.fromkeys(_RESNETS, _resnet) | {_MOBILENET: _mobilenet, "whisper": _whisper}
        return builders.get(config["architecture"], _transformer)(config, tensors)
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise UsageError(f"{path} holds no {config['architecture']}: {error}.") from error


def read_config(name: str) -> Config:
    """Returns the model's config, with its `architecture`, `mean`, `std`, `side` and `patch`."""
    config = _read_json(name, "config.json")
    kind = config.get("model_type")
    if kind == "whisper" and config.get("num_mel_bins") == whisper.BANDS:
        return config | {"architecture": kind, "side": whisper.BANDS, "patch": 2}
    if kind == "resnet":
        own = tuple(config.get("depths", ())), config.get("layer_type") == "bottleneck"
        designs = {each: catalog.architecture(each) for each in _RESNETS}
        kind = next((k for k, v in designs.items() if (v.blocks, v.bottleneck) == own), None)
    architecture = str(kind or config.get("architecture"))
    is_convolutional = architecture in (*_RESNETS, _MOBILENET)
    assumed = _ASSUMED | (_ASSUMED_OF_RESNETS if is_convolutional else _ASSUMED_OF_TRANSFORMERS)
    arguments = config.get("model_args") or {}
    is_usual = all((config | arguments).get(key, value) == value for key, value in assumed.items())
    is_usual &= arguments.keys() <= {*assumed, "num_classes", "img_size", "dynamic_img_size"}
    is_known = (
        is_convolutional or architecture in _TRANSFORMERS or _TIMM_VIT.fullmatch(architecture)
    )
    if not (is_known and is_usual):
        raise UsageError(
            f"{name} is no ResNet, ViT, DINOv2 or other network that tf_ssl can build. Choose "
            f"{catalog.STOCK} or {catalog.DINOV2}, or give a .keras file."
        )
    if kind:
        steps = _read_json(name, "preprocessor_config.json")
        side = steps.get("crop_size") or steps.get("size")
        found = {"mean": steps.get("image_mean"), "std": steps.get("image_std")}
        found["input_size"] = [*side.values()] if isinstance(side, dict) else side and [side]
    else:
        found = config.get("pretrained_cfg") or {}  # older files have these at the top
    config |= found
    if missing := [key for key in ("mean", "std", "input_size") if not config.get(key)]:
        raise UsageError(
            f"The config of {name} has no {', '.join(missing)}, so the network's input is unknown. "
            "Copy the whole file from the model's page."
        )
    timm = _TIMM_VIT.fullmatch(architecture)
    sizes = {
        "side": config["input_size"][-1],
        "patch": int(timm[2]) if timm else config.get("patch_size", 1),
    }
    return config | sizes | {"architecture": architecture}


def _resnet(config: Config, tensors: Tensors) -> keras.Model:
    statistics = config["mean"], config["std"]
    model = resnet(config["architecture"], small_stem=False, normalization=statistics)
    return _filled(model, tensors, _timm_name)


def _mobilenet(config: Config, tensors: Tensors) -> keras.Model:
    return _filled(mobilenet((config["mean"], config["std"])), tensors, str)


def _filled(model: keras.Model, tensors: Tensors, name_of: Callable[[str], str]) -> keras.Model:
    for layer in (each for each in model.layers if each.weights):
        for variable, part in zip(layer.weights, _PARTS, strict=False):
            value = tensors[f"{name_of(layer.name)}.{part}"]
            value = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value
            variable.assign(value.reshape(variable.shape))
    return model


def _transformer(config: Config, tensors: Tensors) -> keras.Model:
    kernel, positions = tensors["patch_embed.proj.weight"], tensors["pos_embed"][0]
    width, timm = len(kernel), _TIMM_VIT.fullmatch(config["architecture"])
    registers = tensors.get("register_tokens", np.zeros((1, 0, width), np.float32))[0]
    design = vit.Architecture(
        patch=kernel.shape[-1],
        width=width,
        depth=sum(key.endswith("norm1.weight") for key in tensors),
        heads=_TIMM_HEADS[timm[1]] if timm else config["num_attention_heads"],
        hidden=len(tensors["blocks.0.mlp.fc1.bias"]),
        grid=math.isqrt(len(positions) - 1),
        epsilon=config.get("layer_norm_eps", 1e-6),
        registers=len(registers),
        has_layer_scale="blocks.0.layer_scale1.lambda1" in tensors,
        antialias=bool(timm) or config["architecture"] == "dinov2_with_registers",
    )

    grid = positions[1:].reshape(design.grid, design.grid, width)
    weights = {
        "patches": [kernel.transpose(2, 3, 1, 0), tensors["patch_embed.proj.bias"]],
        "positions": [np.pad(grid, [(vit.MARGIN,) * 2] * 2 + [(0, 0)], "edge")],
        "learned_tokens": [np.concatenate([tensors["cls_token"][0] + positions[:1], registers])],
        "tokens": _pair(tensors, "norm"),
    }
    model = vit.vit(design, (config["mean"], config["std"]))
    return _with_blocks(model, weights, design, tensors)


def _whisper(config: Config, tensors: Tensors) -> keras.Model:
    width, hidden = config["d_model"], config["encoder_ffn_dim"]
    depth, heads = config["encoder_layers"], config["encoder_attention_heads"]
    design = vit.Architecture(2, width, depth, heads, hidden, config["max_source_positions"], 1e-5)
    weights = {name: _pair(tensors, name) for name in ("conv1", "conv2")}
    weights |= {"positions": [tensors["embed_positions.weight"]], "tokens": _pair(tensors, "norm")}
    no_bias = {f"blocks.{i}.attn.key.bias": np.zeros(width) for i in range(depth)}
    return _with_blocks(whisper.whisper(design), weights, design, {**no_bias, **tensors})


def _pair(tensors: Tensors, name: str) -> list[np.ndarray]:
    return [tensors[f"{name}.weight"].T, tensors[f"{name}.bias"]]


def _with_blocks(
    model: keras.Model, weights: dict[str, list[Any]], design: vit.Architecture, tensors: Tensors
) -> keras.Model:
    """Gives `model` these `weights`, and those of its blocks."""
    pair = functools.partial(_pair, tensors)
    for ours, theirs in ((f"block{i}_", f"blocks.{i}.") for i in range(design.depth)):
        if f"{theirs}attn.qkv.weight" in tensors:
            thirds: Any = zip(*(np.split(x, 3, -1) for x in pair(f"{theirs}attn.qkv")), strict=True)
        else:
            thirds = (pair(f"{theirs}attn.{part}") for part in ("query", "key", "value"))
        weights[f"{ours}attention"] = [x for third in thirds for x in third] + pair(
            f"{theirs}attn.proj"
        )
        names = {"norm1": "norm1", "norm2": "norm2", "hidden": "mlp.fc1", "output": "mlp.fc2"}
        weights |= {ours + name: pair(theirs + other) for name, other in names.items()}
        for number in (1, 2) if design.has_layer_scale else ():
            weights[f"{ours}scale{number}"] = [tensors[f"{theirs}layer_scale{number}.lambda1"]]
    for name, values in weights.items():
        for variable, value in zip(model.get_layer(name).weights, values, strict=True):
            variable.assign(value.reshape(variable.shape).astype(np.float32))
    return model


def _as_in_timm(key: str) -> str:
    """
    >>> _as_in_timm("resnet.encoder.stages.1.layers.0.layer.2.convolution.weight")
    'layer2.0.conv3.weight'
    """
    for pattern, replacement in _RENAMED.items():
        key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
    return key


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


def _read_json(name: str, file: str) -> Config:
    path = _fetch(name, file)
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"The {file} of {name} is damaged: {error}.") from error
    return content if isinstance(content, dict) else {}


def _fetch(name: str, file: str) -> Path:
    place = name.removeprefix(catalog.HUB_PREFIX)
    if (folder := Path(place).expanduser()).is_dir():
        if not (folder / file).is_file():
            raise UsageError(f"{folder} has no {file}. Copy it there from the model's page.")
        return folder / file
    import huggingface_hub

    repository, _, revision = place.partition("@")
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision or None))
    except Exception as error:  # the client and its transports raise many kinds
        raise Unavailable(
            f"Cannot get {file} of {name} ({first_line(error)}). Check the name and the network, "
            "or give a folder that holds the model's JSON files and model.safetensors."
        ) from error
