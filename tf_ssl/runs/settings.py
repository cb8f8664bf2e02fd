"""The settings of a training run, and the checks that need no data."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tf_ssl.augment import transform_sets
from tf_ssl.augment.settings import AugmentSettings, ViewSettings, WindowSettings
from tf_ssl.data import class_splits
from tf_ssl.data.dense.settings import AnnotationSettings, DepthMapSettings, MaskSettings
from tf_ssl.data.settings import DIGITS, CacheSettings, Ranges
from tf_ssl.errors import UsageError
from tf_ssl.methods.table import ENTRIES, METHODS, TASKS
from tf_ssl.networks import catalog
from tf_ssl.settings import Settings, setting

LENGTHS = ("steps", "epochs", "minutes")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    """Data and network."""

    method: str = setting("How to learn.", "byol", choices=METHODS)
    data: str = setting(
        "A folder of images (flat, in class subfolders, or train/ beside val/ or test/), a CSV "
        "file of paths and labels, or tfds:NAME.",
        DIGITS,
    )
    run_dir: str = setting(
        "Where the results go: a new or empty folder, or a run to resume. By default, under runs/."
    )
    encoder: str = setting(
        f"Trained: a run, a .keras file, {catalog.STOCK} or another of timm's ResNets, or "
        f"keras:NAME from keras.applications. New: one of {catalog.NAMES}."
    )
    image_size: int = setting("Side of the encoder's input, in pixels.", low=4, high=4096)
    centre_crop: float = setting(
        "Share of the shorter side that scoring and the SavedModel look at; 0.875 for ImageNet.",
        1.0, low=0.1, high=1,
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseSettings(Settings):
    """Data and network."""

    data: str = setting(
        "A folder with masks/ or depth/ beside images/, Pascal VOC's folders, or images with COCO "
        "JSON; or tfds:nyu_depth_v2."
    )
    encoder: str = setting(f"In place of a run: {catalog.STOCK}, or any that tf_ssl.train takes.")
    image_size: int = setting(
        "The longer side that images are brought to. Raise it for small objects.", low=16, high=4096
    )
    freeze: bool = setting("Train the head alone.", False)
    random_start: bool = setting("Forget what the encoder has learned, for comparison.", False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CourseSettings(Settings):
    """The course of the run."""

    normalization: str = setting(
        "Of a named encoder's input: by ImageNet's channel statistics, or to -1..1.",
        "imagenet", choices=catalog.NORMALIZATIONS,
    )  # fmt: skip
    batch_size: int = setting("Images per step, over all devices together.", low=2)
    steps: int = setting("Length of the run, in optimizer steps.", low=1)
    epochs: float | None = setting("Length of the run, in passes over the data.", None, low=0.001)
    minutes: float | None = setting(
        "Length of the run, in minutes from start to export. The schedule is fitted to it.",
        None, low=0.01,
    )  # fmt: skip
    held_out: float = setting(
        "Share of each class kept out of training, for scoring, when the data has no split for "
        "that: 0.2 for byol and simclr, 0.5 of --labeled, 0.1 otherwise, and at most 5,000 images.",
        low=0.001, high=0.9,
    )  # fmt: skip
    group_by: str = setting(
        "Keeps images that belong together on one side of every split. folder: the subfolder "
        "below the class; pattern:REGEX: what it matches in the file's name; FILE.csv:COLUMN; "
        "none; or auto: folder, where that is possible.",
        "auto",
    )
    evaluations: int = setting("How often the run is scored after its start.", 5, low=1)
    keep_best: bool = setting(
        "Keep the weights of the best evaluation on validation images, instead of the last. It is "
        "on when byol or simclr go on from a trained encoder, whose start then competes too."
    )
    checkpoint_seconds: float = setting("Time between checkpoints.", 120.0, low=0)
    seed: int = setting("Fixes weights, splits, order and augmentation.", 0, low=0, high=2**31 - 1)
    split_seed: int = setting(
        "Fixes which images are held out or chosen, where that should not follow --seed.", low=0
    )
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
    accumulate: int = setting(
        "Take each batch in this many parts, to fit it in memory. Batch norm sees one at a time.",
        1, low=1,
    )  # fmt: skip
    encoder_rate: float = setting(
        "The encoder's learning rate, as a share of the heads'. Below 1 when byol or simclr go "
        "on from a trained encoder.",
        low=0, high=1,
    )  # fmt: skip
    head_warmup: float = setting(
        "Share of the run in which only the heads learn. Above 0 when byol or simclr go on from a "
        "trained encoder.",
        low=0, high=1,
    )  # fmt: skip
    schedule: str = setting("How the rate falls after warm-up.", choices=("cosine", "drops"))
    drops: tuple[float, ...] = setting(
        "With --schedule=drops: the shares of the run at which the rate falls.",
        (0.5, 0.75), low=0, high=1,
    )  # fmt: skip
    drop_factors: tuple[float, ...] = setting(
        "What the rate is multiplied by at each drop; the last serves for the rest.",
        (0.1,), low=0, high=1,
    )  # fmt: skip
    nesterov: bool = setting("With --optimizer=sgd: Nesterov's momentum.", False)
    warmup: float = setting(
        "Share of the run in which the rate rises from 0; unless it is 0, at least 20 steps.",
        low=0,
        high=0.99,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassificationSettings(Settings):
    """Learning from labels."""

    per_class: int | None = setting(
        "Train on this many images of each class: the same ones for every method at one seed.",
        None, low=1,
    )  # fmt: skip
    imbalance: float | None = setting(
        "Train on a long-tailed subset, whose first class has this many times the last's images.",
        None, low=1,
    )  # fmt: skip
    balance: str = setting(
        "Help for rare classes: class-balanced weights, those late in the run (drw), wider margins "
        "(ldam), or both. It is on if a class has over three times the images of another.",
        choices=("none", "weights", "drw", "ldam", "ldam_drw"),
    )
    reweight_from: float = setting(
        "With drw: the share of the run after which the weights apply.", 0.75, low=0, high=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassSplitSettings(Settings):
    """Learning from episodes."""

    class_split: str = setting(
        "Which classes are held out. auto takes those of val/ and test/ if train/ has none of "
        "them, and otherwise draws some. The others are the standard splits of CIFAR-100.",
        "auto", choices=("auto", *class_splits.STANDARD),
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainingSettings(Settings):
    """Learning without labels."""

    labeled: str | None = setting(
        "A small labelled set to score against, in any form that --data takes. Its labels are "
        "never trained on.",
        None,
    )
    freeze_batch_norm: bool = setting(
        "Leave the encoder's batch norm as it is. It is on for a trained encoder, whose features "
        "the statistics of the views would spoil."
    )
    view_size: int = setting(
        "Side of the training views. Crops enlarge what they show, so views can be smaller than "
        "--image_size, and train much faster.",
        low=4, high=4096,
    )  # fmt: skip


_ANNOTATIONS: dict[str, list[type[Settings]]] = {
    "segmentation": [AnnotationSettings, MaskSettings],
    "detection": [AnnotationSettings],
    "depth": [AnnotationSettings, DepthMapSettings],
}


def groups_of(method: str) -> list[type[Settings]]:
    """Returns the groups of settings that `method` reads."""
    entry = ENTRIES[method]
    if entry.is_dense:
        own = [WindowSettings, Ranges, CacheSettings, *_ANNOTATIONS[method], entry.settings]
        return [DenseSettings, CourseSettings, OptimizerSettings, *own]
    shared: list[type[Settings]] = [RunSettings, CourseSettings, OptimizerSettings, ViewSettings]
    shared += [Ranges, CacheSettings]
    if entry.has_episodes:
        return [*shared, ClassSplitSettings, AugmentSettings, entry.settings]
    if entry.needs_labels:
        return [*shared, ClassificationSettings, AugmentSettings, entry.settings]
    return [*shared, PretrainingSettings, entry.settings]


def all_groups(methods: Collection[str] = METHODS) -> list[type[Settings]]:
    groups = [group for method in methods for group in groups_of(method)]
    # A group follows those that it extends, so that help lists each flag under its widest use.
    return sorted(dict.fromkeys(groups), key=lambda group: len(group.__mro__))


def names_read_by(method: str) -> set[str]:
    names = {field.name for group in groups_of(method) for field in dataclasses.fields(group)}
    return (names - {"held_out"} if ENTRIES[method].has_episodes else names) | {"method", "run_dir"}


def declared_defaults(method: str) -> dict[str, Any]:
    """Returns the settings whose default does not depend on the data or the hardware."""
    fields = (field for group in groups_of(method) for field in dataclasses.fields(group))
    return {each.name: each.default for each in fields if each.default is not dataclasses.MISSING}


def _unread(request: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yields each setting that another makes pointless, that other, and a message."""
    method = request.get("method", RunSettings.method)
    for name in request:
        if name not in names_read_by(method):
            yield name, "method", f"--method={method} does not use --{name}. Leave it out."
    for name, other in itertools.permutations([name for name in LENGTHS if name in request], 2):
        yield name, other, f"--{name} and --{other} both set the length. Give only one."

    is_classifier = ENTRIES[method].needs_labels and method not in TASKS
    dependants, descent = [], ENTRIES[method].recipe | dict(request)
    if descent["schedule"] != "drops":
        dependants.append((["drops", "drop_factors"], "schedule", "=drops"))
    if descent["optimizer"] != "sgd":
        dependants.append((["nesterov"], "optimizer", "=sgd"))
    if not request.get("balance", "").endswith("drw"):
        dependants.append((["reweight_from"], "balance", "=drw or ldam_drw"))
    if not request.get("distill", True):
        dependants.append((["temperature", "beta"], "distill", ""))
    if not request.get("jitter", not is_classifier):
        dependants.append((["brightness", "contrast", "saturation", "hue"], "jitter", " above 0"))
    for names, cause, value in dependants:
        for name in filter(request.get, names):
            yield name, cause, f"--{name} is read only with --{cause}{value}. Give both or neither."


def without_overridden(request: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
    """Drops the settings of a flag file that the flags `typed` after it make pointless."""
    dropped = {name for name, cause, _ in _unread(request) if name not in typed and cause in typed}
    return {name: value for name, value in request.items() if name not in dropped}


def check_request(request: Mapping[str, Any]) -> None:
    """Refuses what is wrong with the settings that a user gave, before any slow work."""
    for _, _, message in _unread(request):
        raise UsageError(message)
    if not re.fullmatch(r"auto|[cg]pu(:[1-9]\d?)?", request.get("devices", "auto")):
        raise UsageError(
            f"--devices must be auto, cpu, gpu, cpu:N or gpu:N. Received: {request['devices']!r}."
        )
    if "transforms" in request:
        transform_sets.members(request["transforms"])
    if request.get("encoder") in catalog.FLATTENING:
        if request.get("image_size", 16) < 16:
            raise UsageError(f"{request['encoder']} needs an --image_size of 16 or more.")
    elif "encoder" in request and not catalog.has_weights(request["encoder"]):
        catalog.architecture(request["encoder"])
    if len(request.get("anchors", ())) % 2:
        raise UsageError("--anchors takes a width and a height for each, so an even number.")
    WindowSettings.pick({"zoom": request.get("zoom", (1, 1))})
    Ranges.pick(request)
