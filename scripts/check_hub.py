"""Compares our networks, with the hub's weights, against the features of timm and transformers.

TORCH_PYTHON scripts/check_hub.py theirs FOLDER    # with torch, timm and transformers installed
python scripts/check_hub.py ours FOLDER

Two more formats are checked with random weights, which `theirs` saves in FOLDER.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

PUBLISHED = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50"]
PUBLISHED += ["facebook/dinov2-small", "google/vit-base-patch16-224"]
SIZES = (224, 112)
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pixels(size: int) -> np.ndarray:
    rng = np.random.default_rng(size)
    coarse = [rng.integers(0, 256, (side, side, 3), np.uint8) for side in (5, 30)]
    return np.array([Image.fromarray(each).resize((size, size)) for each in coarse], np.float32)


def theirs(folder: Path) -> None:
    import timm
    import torch
    import transformers

    small = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 14}
    config = transformers.Dinov2WithRegistersConfig(**small, initializer_range=0.2)
    registers = transformers.Dinov2WithRegistersModel(config)
    torch.nn.init.normal_(registers.embeddings.register_tokens)
    registers.save_pretrained(folder / "registers")
    steps = {"image_mean": MEAN, "image_std": DEVIATION, "size": 224}
    (folder / "registers" / "preprocessor_config.json").write_text(json.dumps(steps))
    tiny = timm.create_model("vit_tiny_patch16_224", num_classes=0, dynamic_img_size=True)
    torch.nn.init.normal_(tiny.pos_embed)
    timm.models._hub.save_for_hf(tiny, folder / "timm_vit", safe_serialization=True)

    features = {}
    for name in [*PUBLISHED, str(folder / "registers"), str(folder / "timm_vit")]:
        mean, deviation = np.array(
            [[0.5], [0.5]] if "vit" in Path(name).name else [MEAN, DEVIATION]
        )
        model: Any = tiny
        if name.startswith("timm/"):
            model = timm.create_model(Path(name).name, pretrained=True, num_classes=0)
        elif "timm_vit" not in name:
            model = transformers.AutoModel.from_pretrained(name)
        options = {"interpolate_pos_encoding": True} if "google" in name else {}
        for size in SIZES:
            inputs = torch.tensor((pixels(size) / 255 - mean) / deviation).float()
            found = model.eval()(inputs.permute(0, 3, 1, 2), **options)
            if "timm" not in name:
                found = found.pooler_output if "resnet" in name else found.last_hidden_state[:, 0]
            features[f"{name} {size}"] = found.flatten(1).tolist()
    (folder / "features.json").write_text(json.dumps(features))


def ours(folder: Path) -> None:
    import tf_ssl

    features = json.loads((folder / "features.json").read_text())
    for name in dict.fromkeys(key.rpartition(" ")[0] for key in features):
        model = tf_ssl.pretrained(f"hf:{name}")
        for size in SIZES:
            expected = np.array(features[f"{name} {size}"])
            gap = np.abs(model(pixels(size)).numpy() - expected).max()
            print(f"{name} at {size}: differs by {gap:.1e}, of up to {expected.max():.1f}")


if __name__ == "__main__":
    {"theirs": theirs, "ours": ours}[sys.argv[1]](Path(sys.argv[2]))
