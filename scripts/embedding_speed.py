"""Times DINOv2-small at 224 pixels, and prints images a second.

  python scripts/embedding_speed.py ours|theirs [float32|bfloat16] [BATCH]

`ours` runs on TensorFlow, or with KERAS_BACKEND=jax on JAX. `theirs` needs only PyTorch, and is its
own encoder layers with fused attention. The weights are random, so no network is needed.
"""

import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

PATCH, WIDTH, DEPTH, HEADS, SIDE = 14, 384, 12, 6, 224


def ours(precision: str, pixels: np.ndarray) -> Callable[[], Any]:
    from tf_ssl.networks.precision import computing_in  # first, as tf_ssl must load before Keras

    # isort: split
    import keras

    from tf_ssl.networks.catalog import NORMALIZATIONS
    from tf_ssl.networks.published import vit

    design = vit.Architecture(PATCH, WIDTH, DEPTH, HEADS, 4 * WIDTH, 37, has_layer_scale=True)
    model = vit.vit(design, NORMALIZATIONS["imagenet"])
    model.jit_compile = keras.backend.backend() == "jax"
    with computing_in(precision.replace("bfloat", "mixed_bfloat"), model):
        model.predict_on_batch(pixels)
    return lambda: model.predict_on_batch(pixels)


def theirs(precision: str, pixels: np.ndarray) -> Callable[[], Any]:
    import torch

    device, kind = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, precision)
    block = torch.nn.TransformerEncoderLayer(
        WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
    )
    blocks = torch.nn.TransformerEncoder(block, DEPTH, enable_nested_tensor=False)
    patches = torch.nn.Conv2d(3, WIDTH, PATCH, PATCH).to(device, kind)
    blocks.to(device, kind).eval()

    @torch.inference_mode()
    def embed() -> Any:
        images = torch.from_numpy(pixels).to(device, kind).permute(0, 3, 1, 2) / 255
        tokens = patches(images).flatten(2).transpose(1, 2)
        return blocks(torch.cat([tokens[:, :1], tokens], 1))[:, 0].float().cpu()

    return embed


def main(side: str, precision: str = "float32", batch: str = "16") -> None:
    pixels = np.random.default_rng(0).uniform(0, 255, (int(batch), SIDE, SIDE, 3))
    embed = {"ours": ours, "theirs": theirs}[side](precision, pixels.astype(np.float32))
    print(
        f"{side}: {int(batch) / min(timeit.repeat(embed, number=1, repeat=3)):.1f} images a second"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
