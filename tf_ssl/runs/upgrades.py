"""Brings what an earlier release stored into today's form. The files stay as they are."""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 2

# For each format version, the settings that came with it, and the value of each that gives what
# earlier runs did. That is often not today's default.
_ADDED: dict[int, dict[str, Any]] = {
    2: {"pixel_rule": 1, "framing": "crop", "image_width": None, "train_aug": False, "xla": True}
    | {"freeze_batch_norm": False, "shortest_warmup": 20, "zero_init": False, "layer_decay": 1.0}
    | {"channels": None, "channel_count": 3, "file_channels": None, "channel_ranges": ()}
    | {"seconds": None, "channel_gain": 0.0, "channel_dropout": 0.0, "mix": 0.0, "stretch": 1.0}
    | {"label_smoothing": 0.0, "head_scale": 1.0, "whiten_targets": False, "small_views": 0},
}


def upgraded(settings: Mapping[str, Any], format_version: int) -> dict[str, Any]:
    added = (each for version, each in _ADDED.items() if version > format_version)
    return {name: value for each in added for name, value in each.items()} | dict(settings)
