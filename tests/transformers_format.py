"""A tiny DINOv2 in the files of transformers, and a NumPy version of what it computes."""

import json

import numpy as np
import safetensors.numpy
from scipy import special

WIDTH, HEADS, PATCH, GRID = 12, 3, 4, 5
MEAN, DEVIATION = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


def write_dinov2(folder):
    rng, block = np.random.default_rng(0), "encoder.layer.0."
    shapes = {"embeddings.cls_token": (1, 1, WIDTH)}
    shapes["embeddings.position_embeddings"] = (1, 1 + GRID**2, WIDTH)
    shapes |= {f"{block}layer_scale{i}.lambda1": (WIDTH,) for i in (1, 2)}
    layers = {"embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH, PATCH)}
    layers |= dict.fromkeys(["layernorm", f"{block}norm1", f"{block}norm2"], (WIDTH,))
    for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
        layers[f"{block}attention.{name}"] = (WIDTH, WIDTH)
    layers |= {f"{block}mlp.fc1": (20, WIDTH), f"{block}mlp.fc2": (WIDTH, 20)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    tensors = {name: np.float32(rng.normal(0, 0.4, shape)) for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "dinov2", "num_attention_heads": HEADS, "patch_size": PATCH}
    (folder / "config.json").write_text(json.dumps(config))
    steps = {"image_mean": MEAN, "image_std": DEVIATION, "crop_size": {"height": 20, "width": 20}}
    (folder / "preprocessor_config.json").write_text(json.dumps(steps))
    return tensors


def bicubic(size):
    """PyTorch's `interpolate(mode="bicubic")` from GRID to `size`, as a matrix."""
    matrix, a = np.zeros((size, GRID)), -0.75
    for i in range(size):
        place = (i + 0.5) * GRID / size - 0.5
        for j in range(int(np.floor(place)) - 1, int(np.floor(place)) + 3):
            x = abs(place - j)
            near, far = (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4)
            matrix[i, np.clip(j, 0, GRID - 1)] += near if x <= 1 else far
    return matrix


def tokens(tensors, images, blocks=1):
    def dense(x, name):
        return x @ tensors[f"{name}.weight"].reshape(-1, x.shape[-1]).T + tensors[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    count, (h, w), block = len(images), np.array(images.shape[1:3]) // PATCH, "encoder.layer.0."
    x = ((images / 255 - MEAN) / DEVIATION)[:, : h * PATCH, : w * PATCH]
    x = (
        x.reshape(count, h, PATCH, w, PATCH, 3)
        .transpose(0, 1, 3, 5, 2, 4)
        .reshape(count, h * w, -1)
    )
    positions = tensors["embeddings.position_embeddings"][0]
    grid = np.einsum(
        "hi,wj,ijd->hwd", bicubic(h), bicubic(w), positions[1:].reshape(GRID, GRID, -1)
    )
    x = dense(x, "embeddings.patch_embeddings.projection") + grid.reshape(h * w, -1)
    x = np.concatenate([(tensors["embeddings.cls_token"] + positions[0]).repeat(count, 0), x], 1)
    if not blocks:
        return norm(x, "layernorm")
    q, k, v = (
        dense(norm(x, f"{block}norm1"), f"{block}attention.attention.{name}").reshape(
            count, -1, HEADS, WIDTH // HEADS
        )
        for name in ("query", "key", "value")
    )
    shares = special.softmax(np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(WIDTH // HEADS), -1)
    attended = np.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape)
    x += dense(attended, f"{block}attention.output.dense") * tensors[f"{block}layer_scale1.lambda1"]
    y = dense(norm(x, f"{block}norm2"), f"{block}mlp.fc1")
    x += dense(y * special.ndtr(y), f"{block}mlp.fc2") * tensors[f"{block}layer_scale2.lambda1"]
    return norm(x, "layernorm")
