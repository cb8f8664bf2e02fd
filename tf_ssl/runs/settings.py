"""The settings of a training run, and the checks that need no data."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_ssl.augment.settings import ViewSettings
from tf_ssl.errors import UsageError
from tf_ssl.methods.table import METHODS
from tf_ssl.networks import catalog
from tf_ssl.settings import Settings, setting

LENGTHS = ("steps", "epochs", "minutes")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """Data, network and length."""

    method: str = setting("How to learn.", "byol", choices=METHODS)
    data: str = setting(
        "A folder of images (flat, in class subfolders, or train/ beside val/ or test/), or "
        "tfds:NAME.",
        "sklearn:digits",
    )
    run_dir: str = setting("Where the results go: a new or empty folder. By default, under runs/.")
    encoder: str = setting(f"A .keras file, or one of {catalog.NAMES}.")
    image_size: int = setting("Side of the encoder's input, in pixels.", low=4, high=4096)
    batch_size: int = setting("Images per step, over all devices together.", low=2)
    steps: int = setting("Length of the run, in optimizer steps.", low=1)
    epochs: float | None = setting("Length of the run, in passes over the data.", None, low=0.001)
    minutes: float | None = setting(
        "Length of the run, in minutes from start to export. The schedule is fitted to it.",
        None, low=0.01,
    )  # fmt: skip
    held_out: float = setting(
        "Share of each class kept out of training, for scoring, when the data has no split for "
        "that. At most 5,000 images are.",
        0.2, low=0.001, high=0.9,
    )  # fmt: skip
    evaluations: int = setting("How often the run is scored after its start.", 5, low=1)
    checkpoint_seconds: float = setting("Time between checkpoints.", 120.0, low=0)
    seed: int = setting("Fixes weights, splits, order and augmentation.", 0, low=0, high=2**31 - 1)
    devices: str = setting(
        "auto (every GPU, or else the CPU), cpu, gpu:N (the first N) or cpu:N (N replicas).", "auto"
    )
    precision: str = setting(
        "auto takes a mixed precision where the hardware is faster with it. Saved models are "
        "always float32.",
        "auto", choices=("auto", "float32", "mixed_bfloat16", "mixed_float16"),
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    """Optimizer."""

    optimizer: str = setting("Each has its own default rate.", choices=("lars", "sgd", "adamw"))
    learning_rate: float = setting(
        "Peak of the schedule. A rate that you give is used as it is, whatever the batch size.",
        low=0,
    )
    weight_decay: float = setting(
        "On every weight with sgd; with lars and adamw, not on biases and batch norm.", low=0
    )
    warmup: float = setting(
        "Share of the run in which the rate rises from 0; unless it is 0, at least 20 steps.",
        low=0,
        high=0.99,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainingSettings(Settings):
    """Learning without labels."""

    labeled: str | None = setting(
        "A small labelled set to score against, in any form that --data takes. Its labels are "
        "never trained on.",
        None,
    )
    view_size: int = setting(
        "Side of the training views. Crops enlarge what they show, so views can be smaller than "
        "--image_size, and train much faster.",
        low=4, high=4096,
    )  # fmt: skip


def groups_of(method: str) -> list[type[Settings]]:
    """Returns the groups of settings that `method` reads."""
    entry = METHODS[method]
    return [RunSettings, OptimizerSettings, PretrainingSettings, ViewSettings, entry.settings]


def all_groups() -> list[type[Settings]]:
    return list(dict.fromkeys(group for method in METHODS for group in groups_of(method)))


def check_request(request: Mapping[str, Any]) -> None:
    """Refuses what is wrong with the settings that a user gave, before any slow work."""
    method = request.get("method", RunSettings.method)
    known = {field.name for group in groups_of(method) for field in dataclasses.fields(group)}
    if ignored := [name for name in request if name not in known]:
        raise UsageError(f"--method={method} does not use --{ignored[0]}. Leave it out.")
    if len(lengths := [name for name in LENGTHS if name in request]) > 1:
        raise UsageError(f"--{lengths[0]} and --{lengths[1]} both set the length. Give only one.")
    if not re.fullmatch(r"auto|[cg]pu(:[1-9]\d?)?", request.get("devices", "auto")):
        raise UsageError(
            f"--devices must be auto, cpu, gpu, cpu:N or gpu:N. Received: {request['devices']!r}."
        )
    encoder = request.get("encoder")
    if encoder is not None and not is_file(encoder):
        catalog.architecture(encoder)
    elif encoder is not None and not Path(encoder).expanduser().is_file():
        raise UsageError(f"{encoder} does not exist. Give --encoder a .keras file or a name.")


def is_file(encoder: str) -> bool:
    return encoder.endswith(".keras")
