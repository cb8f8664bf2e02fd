"""The settings of a training run: one class for each family of methods. Loads without Keras."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

from tf_ssl.augment import transform_sets
from tf_ssl.augment.settings import AugmentSettings, ViewSettings, WindowSettings
from tf_ssl.core.errors import UsageError
from tf_ssl.core.settings import Config, Settings, setting
from tf_ssl.data import class_splits
from tf_ssl.data.annotations.settings import AnnotationSettings, DepthMapSettings, MaskSettings
from tf_ssl.data.spec import DIGITS, CacheSettings, InputSpec
from tf_ssl.methods import table
from tf_ssl.methods.table import ENTRIES, METHODS
from tf_ssl.networks import catalog

LENGTHS = ("steps", "epochs", "minutes")
# They say where and how a run is carried out, so they can change while it stays the same run.
RUNTIME = ("run_dir", "devices", "xla", "checkpoint_seconds", "cache_dir", "cache_gb")
# These may move; what they hold is compared instead.
SOURCES = ("data", "labeled")


class DataSettings(Settings):
    """Data and network."""

    method: str = setting("How to learn.", "byol", choices=METHODS)
    data: str = setting(
        "A folder or zip archive of images (flat, in class subfolders, or train/ beside val/ or "
        "test/), a table of paths and labels, or tfds:NAME. A dense task needs annotations too.",
        DIGITS,
    )
    run_dir: str = setting(
        "Where the results go: a new or empty folder, or a run to resume. By default, under runs/."
    )
    encoder: str = setting(
        f"Pretrained: a run, a .keras file, {catalog.STOCK}, {catalog.DINOV2} or the like, "
        f"or keras:NAME from keras.applications. New: one of {catalog.NAMES}."
    )
    normalization: str = setting(
        "How a new encoder scales its input: by ImageNet's channel statistics, or to -1..1.",
        "imagenet", choices=catalog.NORMALIZATIONS,
    )  # fmt: skip
    zero_init: bool = setting(
        "Start each block of a new ResNet as its shortcut, as the code of BYOL's paper does.", False
    )
    held_out: float = setting(
        "Share of each class that is kept out of training for scoring, if the data has no split "
        "for that. It is at most 5,000 images.",
        low=0.001, high=0.9,
    )  # fmt: skip
    group_by: str = setting(
        "Keeps images that belong together on one side of every split. folder: the subfolder "
        "below the class; pattern:REGEX: what it matches in the file's name; FILE.csv:COLUMN; "
        "none; or auto: folder, where that is possible.",
        "auto",
    )
    seed: int = setting("Fixes weights, splits, order and augmentation.", 0, low=0, high=2**31 - 1)
    split_seed: int = setting("Fixes the held-out images, if not by `seed`.", low=0)


class TrainingSettings(Settings):
    """Length, evaluation and hardware."""

    batch_size: int = setting("Images per step, over all devices together.", low=2)
    steps: int = setting("Length of the run, in optimizer steps.", low=1)
    epochs: float | None = setting("Length of the run, in passes over the data.", low=0.001)
    minutes: float | None = setting(
        "Length of the run, in minutes from start to export. The schedule is fitted to it.",
        low=0.001,
    )
    evaluations: int = setting(
        "How often the run is scored after its start. The default is lower in a very short run.",
        5, low=1,
    )  # fmt: skip
    keep_best: bool = setting(
        "Keep the weights that score best on validation images, instead of the last. It is on for "
        "continued pretraining, where the starting weights compete too."
    )
    checkpoint_seconds: float = setting("Time between checkpoints.", 120.0, low=0)
    devices: str = setting(
        "auto (every GPU, or else the CPU), cpu, gpu:N (the first N) or cpu:N (N replicas).", "auto"
    )
    xla: bool = setting(
        "On one GPU, compile the step. Without that it is slower, but its bits repeat exactly.",
        True,
    )
    precision: str = setting(
        "auto takes a mixed precision where the hardware is faster with it. Saved models are "
        "always float32.",
        "auto", choices=("auto", "float32", "mixed_bfloat16", "mixed_float16"),
    )  # fmt: skip


class OptimizerSettings(Settings):
    """Optimizer."""

    optimizer: str = setting(
        "Each has its own default rate.", choices=("muon", "lars", "sgd", "adamw")
    )
    learning_rate: float = setting(
        "Peak of the schedule. A rate that you give is used as it is, whatever the batch size.",
        low=0,
    )
    weight_decay: float = setting(
        "On every weight with sgd; with the others, not on biases and batch norm.", low=0
    )
    accumulate: int = setting(
        "Take each batch in this many parts, to fit it in memory. Batch norm sees one at a time.",
        1, low=1,
    )  # fmt: skip
    encoder_rate: float = setting(
        "The encoder's learning rate, as a share of the heads'. Continued pretraining lowers it.",
        1.0, low=0, high=1,
    )  # fmt: skip
    layer_decay: float = setting(
        "In a transformer, each block's learning rate as a share of that of the block above.",
        1.0, low=0, high=1,
    )  # fmt: skip
    head_warmup: float = setting(
        "Share of the run in which only the heads learn. Continued pretraining raises it.",
        0.0, low=0, high=1,
    )  # fmt: skip
    freeze_batch_norm: bool = setting(
        "Leave the encoder's batch norm as it is. Continued pretraining turns it on, since the "
        "statistics of the views would spoil the features.",
        False,
    )
    schedule: str = setting("How the rate falls after warm-up.", choices=("cosine", "drops"))
    drops: tuple[float, ...] = setting(
        "With `schedule=drops`: the shares of the run at which the rate falls.",
        (0.5, 0.75), low=0, high=1,
    )  # fmt: skip
    drop_factors: tuple[float, ...] = setting(
        "What the rate is multiplied by at each drop; the last serves for the rest.",
        (0.1,), low=0, high=1,
    )  # fmt: skip
    nesterov: bool = setting("With `optimizer=sgd`: Nesterov's momentum.", False)
    warmup: float = setting(
        "Share of the run in which the rate rises from 0; unless it is 0, at least 20 steps.",
        low=0, high=0.99,
    )  # fmt: skip
    shortest_warmup: int = setting(
        "In steps. A new network's first gradients are mostly noise.", 20, internal=True
    )


class RunConfig(
    CacheSettings, OptimizerSettings, TrainingSettings, InputSpec, DataSettings, Config
):
    """What every run has. `config_of` gives the subclass for a method's family."""

    method_settings: table.MethodSettings = dataclasses.field(default_factory=table.MethodSettings)

    @property
    def input(self) -> InputSpec:
        return InputSpec.pick(self)

    @property
    def entry(self) -> table.Entry:
        return ENTRIES[self.method]

    @property
    def encoder_spec(self) -> catalog.EncoderSpec:
        return catalog.spec_of(self.encoder)

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | self.method_settings.as_dict()

    def with_defaults(self, **chosen: Any) -> Self:
        left_open = {name: value for name, value in chosen.items() if name not in self.given}
        own = self.method_settings.pick(self.method_settings.as_dict() | left_open)
        return super().with_defaults(**chosen).replace(method_settings=own)


class PretrainingConfig(ViewSettings, RunConfig):
    """Learning without labels."""

    labeled: str | None = setting(
        "A small labelled set to score against, in any form that `data` takes. Its labels are "
        "never trained on."
    )
    view_size: int = setting(
        "Height of the training views. Crops enlarge what they show, so views can be smaller than "
        "`image_size`, and train much faster.",
        low=4, high=4096,
    )  # fmt: skip

    @property
    def needs_any_size(self) -> bool:
        """Whether the encoder trains on other sizes than the one that it is scored at."""
        has_small_views = getattr(self.method_settings, "small_views", 0) > 0
        return has_small_views or self.view_size != self.image_size

    @property
    def view_shape(self) -> tuple[int, int]:
        return self.view_size, round(self.view_size * self.width / self.height)


class ClassificationConfig(AugmentSettings, ViewSettings, RunConfig):
    """Learning from labels."""

    per_class: int | None = setting(
        "Train on this many images of each class: the same ones for every method at one seed.",
        low=1,
    )
    imbalance: float | None = setting(
        "Train on a long-tailed subset, whose first class has this many times the last's images.",
        low=1,
    )
    balance: str = setting(
        "Help for rare classes: class-balanced weights, those late in the run (drw), wider margins "
        "(ldam), or both. It is on if a class has over three times the images of another.",
        choices=("none", "weights", "drw", "ldam", "ldam_drw"),
    )
    reweight_from: float = setting(
        "With drw: the share of the run after which the weights apply.", 0.75, low=0, high=1
    )


class FewShotConfig(AugmentSettings, ViewSettings, RunConfig):
    """Learning from episodes."""

    method_settings: table.EpisodeSettings = dataclasses.field(
        default_factory=table.EpisodeSettings
    )
    class_split: str = setting(
        "Which classes are held out. auto takes those of val/ and test/ if train/ has none of "
        "them, and otherwise draws some. The others are the standard splits of CIFAR-100.",
        "auto", choices=("auto", *class_splits.STANDARD),
    )  # fmt: skip


class DistillationConfig(AugmentSettings, ViewSettings, RunConfig):
    """Learning from a teacher."""

    teacher: str = setting("The run to imitate, or a pretrained network.")
    classifier: str | None = setting("Which of the teacher's classifiers. By default, the usual.")
    max_mb: float | None = setting("The largest student to choose, in megabytes.", low=0.5)
    views: int = setting(
        "The most views of an image that the teacher answers, if there is time.", 5, low=1, high=9
    )
    teacher_passes: int | None = setting("The views that it did answer.", internal=True)


class DenseConfig(DepthMapSettings, MaskSettings, AnnotationSettings, WindowSettings, RunConfig):
    """Dense tasks."""

    method: str = setting("What to predict.", choices=table.TASKS)
    freeze: bool = setting("Train the head alone.", False)
    random_start: bool = setting("Forget what the encoder has learned, for comparison.", False)


class FrozenConfig(ViewSettings, RunConfig):
    """Pretrained networks as they are."""

    method: str = setting("How to learn.", choices=[table.FROZEN])
    labeled: str | None = setting("The labelled images, if they are not those of `data`.")
    kinds: tuple[tuple[int, float], ...] = setting(
        "The width and the weight of each kind of features.", (), internal=True
    )
    features_key: str = setting("Names the network in the cache of features.", "", internal=True)

    @property
    def feature_count(self) -> int:
        return sum(width for width, _ in self.kinds)

    def cached_as(self, precision: str = "", view: str = "") -> tuple[int, str]:
        """Returns the width and the key of the features in the cache."""
        return self.feature_count, f"{self.features_key} {precision or self.precision}{view}"


_CONFIGS: dict[str, type[RunConfig]] = {
    "pretraining": PretrainingConfig,
    "classification": ClassificationConfig,
    "few_shot": FewShotConfig,
    "distillation": DistillationConfig,
    "dense": DenseConfig,
    table.FROZEN: FrozenConfig,
}
_WHOLE_IMAGES = {"image_width", "framing", "centre_crop", "channels"}
_NOT_READ_BY = {
    "protonet": {"held_out"},
    "metaoptnet": {"held_out"},
    "distill": {"group_by", "split_seed"},
    "segmentation": {*_WHOLE_IMAGES, *DepthMapSettings.fields()},
    "detection": {*_WHOLE_IMAGES, *DepthMapSettings.fields(), *MaskSettings.fields()},
    "depth": {*_WHOLE_IMAGES, *MaskSettings.fields()},
}


def config_of(values: Mapping[str, Any]) -> Any:
    """Returns the `RunConfig` of the method in `values`. Those that are not None count as given."""
    values = {name: value for name, value in values.items() if value is not None}
    entry = ENTRIES[values.get("method", DataSettings.method)]
    config = _CONFIGS[entry.family].pick(values)
    config = config.replace(method_settings=entry.settings.pick(values), given=frozenset(values))
    framing = "crop" if config.centre_crop < 1 else config.framing
    return config.with_defaults(split_seed=config.seed, framing=framing)


def all_groups(methods: Collection[str] = METHODS) -> list[type[Settings]]:
    entries = [ENTRIES[method] for method in methods]
    return [*(_CONFIGS[each.family] for each in entries), *(each.settings for each in entries)]


def names_read_by(method: str) -> set[str]:
    names = {name for group in all_groups([method]) for name in group.fields()}
    return names - _NOT_READ_BY.get(method, set())


def without_overridden(values: Mapping[str, Any], typed: Collection[str]) -> dict[str, Any]:
    """Drops the settings of a flag file that the flags `typed` after it make pointless."""
    dropped = {name for name, cause, _ in _unread(values) if name not in typed and cause in typed}
    return {name: value for name, value in values.items() if name not in dropped}


def check_given(values: Mapping[str, Any]) -> None:
    """Refuses what is wrong with the settings that a user gave, before any slow work."""
    if values.get("method", DataSettings.method) not in METHODS | table.TASKS:
        DataSettings.pick(values)
    for _, _, message in _unread(values):
        raise UsageError(message)
    config = config_of(values)
    for name in (name for name in values if name in config.fields()):
        if config.fields()[name].metadata["internal"]:
            raise UsageError(f"There is no setting {name!r}.")
    if config.method in table.TASKS and not config.encoder:
        raise UsageError("A dense task needs an `encoder`.")
    if isinstance(config, DistillationConfig) and not config.teacher:
        raise UsageError("`method=distill` needs a `teacher`.")
    check_devices(config.devices)
    if transforms := getattr(config.method_settings, "transforms", None):
        transform_sets.members(transforms)
    if config.encoder and (config.image_size or 4096) < (side := config.encoder_spec.smallest_side):
        raise UsageError(f"{config.encoder} needs an `image_size` of {side} or more.")


def check_devices(devices: str) -> None:
    if not re.fullmatch(r"auto|[cg]pu(:[1-9]\d?)?", devices):
        raise UsageError(
            f"`devices` must be auto, cpu, gpu, cpu:N or gpu:N. Received: {devices!r}."
        )


def _unread(values: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yields each setting that another makes pointless, that other, and a message."""
    entry = ENTRIES[method := values.get("method", DataSettings.method)]
    for name in values:
        if name not in names_read_by(method):
            yield name, "method", f"`method={method}` does not use `{name}`. Leave it out."
    for name, other in itertools.permutations([name for name in LENGTHS if name in values], 2):
        yield name, other, f"`{name}` and `{other}` both set the length. Give only one."

    usual = {"balance": "none", "distill": True, "jitter": entry.family == "pretraining"}
    now: dict[str, Any] = usual | entry.recipe | {"framing": "crop"} | dict(values)
    for names, cause, wanted, holds in (
        ("drops drop_factors", "schedule", "=drops`", now["schedule"] == "drops"),
        ("nesterov", "optimizer", "=sgd`", now["optimizer"] == "sgd"),
        ("reweight_from", "balance", "=drw` or ldam_drw", now["balance"].endswith("drw")),
        ("temperature beta", "distill", "`", now["distill"]),
        ("brightness contrast saturation hue", "jitter", "` above 0", now["jitter"]),
        ("centre_crop", "framing", "=crop`", now["framing"] == "crop"),
    ):
        for name in filter(values.get, () if holds else names.split()):
            yield name, cause, f"`{name}` is read only with `{cause}{wanted}. Give both or neither."
