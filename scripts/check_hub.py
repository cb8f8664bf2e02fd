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
PUBLISHED += ["timm/mobilenetv3_small_100.lamb_in1k"]
WHISPER = "openai/whisper-tiny"
SIZES = (224, 112)
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pixels(size: int) -> np.ndarray:
    rng = np.random.default_rng(size)
    coarse = [rng.integers(0, 256, (side, side, 3), np.uint8) for side in (5, 30)]
    return np.array([Image.fromarray(each).resize((size, size)) for each in coarse], np.float32)


def sound() -> np.ndarray:
    """A rising tone in noise, which fades in and out, as the two pad its ends differently."""
    times = np.arange(16_000) / 16_000
    noise = np.random.default_rng(0).normal(0, 0.1, len(times))
    return ((np.sin(9000 * times**2) + noise) * np.sin(np.pi * times) ** 8).astype(np.float32)


def their_whisper() -> list[Any]:
    """Returns the spectrogram at our fixed peak and in whole levels, and the features of that."""
    import torch
    import transformers

    front = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    bands = front(sound(), sampling_rate=16_000).input_features[0][:, :100]
    levels = np.round(255 + (bands - bands.max()) * 255 / 2)
    encoder = transformers.WhisperModel.from_pretrained(WHISPER).encoder
    encoder.config.max_source_positions = 50  # it would insist on 30 seconds
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[:50]
    )
    features = encoder(torch.tensor(levels * 2 / 255 - 0.75)[None]).last_hidden_state.mean(1)
    return [levels.tolist(), features.tolist()]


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
            if "mobilenet" in name:  # ours ends at the pooled map
                found = model.forward_features(inputs.permute(0, 3, 1, 2)).mean((2, 3))
            if "timm" not in name:
                found = found.pooler_output if "resnet" in name else found.last_hidden_state[:, 0]
            features[f"{name} {size}"] = found.flatten(1).tolist()
    (folder / "whisper.json").write_text(json.dumps(their_whisper()))
    (folder / "features.json").write_text(json.dumps(features))


def ours(folder: Path) -> None:
    import tf_ssl
    from tf_ssl.data.decoders import spectrogram

    levels, expected = map(np.array, json.loads((folder / "whisper.json").read_text()))
    own = spectrogram.to_pixels(sound(), tf_ssl.InputSpec(image_size=80))[::-1, :100, 0]
    found = tf_ssl.pretrained(f"hf:{WHISPER}")(levels[None, ::-1, :, None]).numpy()
    gaps = np.abs(own - levels).max(), np.abs(found - expected).max()
    print(
        "{}: the spectrogram differs by {:g} levels, the features by {:.1e}".format(WHISPER, *gaps)
    )
    features = json.loads((folder / "features.json").read_text())
    for name in dict.fromkeys(key.rpartition(" ")[0] for key in features):
        model = tf_ssl.pretrained(f"hf:{name}")
        for size in SIZES:
            expected = np.array(features[f"{name} {size}"])
            gap = np.abs(model(pixels(size)).numpy() - expected).max()
            print(f"{name} at {size}: differs by {gap:.1e}, of up to {expected.max():.1f}")


if __name__ == "__main__":
    {"theirs": theirs, "ours": ours}[sys.argv[1]](Path(sys.argv[2]))
