"""Compares our ResNets, with the hub's weights, against timm's own features.

TORCH_PYTHON scripts/check_timm.py theirs F.npz    # in an environment with torch and timm
python scripts/check_timm.py ours F.npz
"""

import sys

import numpy as np
from PIL import Image

MODELS = ("resnet18.a1_in1k", "resnet50.a1_in1k")
SIZES = (224, 75)


def pixels(size: int) -> np.ndarray:
    rng = np.random.default_rng(size)
    coarse = [rng.integers(0, 256, (side, side, 3), np.uint8) for side in (3, 8, 30, size)]
    return np.array([Image.fromarray(each).resize((size, size)) for each in coarse], np.float32)


def theirs(path: str) -> None:
    import timm
    import torch

    features = {}
    for name in MODELS:
        model = timm.create_model(name, pretrained=True, num_classes=0).eval()
        mean, deviation = (np.array(model.pretrained_cfg[key]) for key in ("mean", "std"))
        for size in SIZES:
            inputs = torch.tensor((pixels(size) / 255 - mean) / deviation).float()
            features[f"{name} at {size}"] = model(inputs.permute(0, 3, 1, 2)).detach().numpy()
    np.savez(path, **features)


def ours(path: str) -> None:
    import tf_ssl

    for name in MODELS:
        model = tf_ssl.pretrained(f"hf:timm/{name}")
        for size in SIZES:
            expected = np.load(path)[f"{name} at {size}"]
            difference = np.abs(model(pixels(size)).numpy() - expected).max()
            print(f"{name} at {size}: differs by {difference:.1e}, of up to {expected.max():.1f}")


if __name__ == "__main__":
    {"theirs": theirs, "ours": ours}[sys.argv[1]](sys.argv[2])
