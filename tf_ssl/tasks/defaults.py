"""Chooses the settings that the user left open, from the data and the hardware."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from tf_ssl.augment import transform_sets
from tf_ssl.augment.settings import LARGEST_SIDE_WITHOUT_BLUR, NO_COLOR_CHANGES, WHOLE_IMAGE
from tf_ssl.core.errors import UsageError
from tf_ssl.data.spec import DIGITS
from tf_ssl.networks import catalog, pretrained
from tf_ssl.runs.config import (
    ClassificationConfig,
    DenseConfig,
    FewShotConfig,
    PretrainingConfig,
    RunConfig,
)

C = TypeVar("C", bound=RunConfig)


class Rates(NamedTuple):
    learning_rate: float  # at a batch of 256
    batch_exponent: float  # the rate grows with this power of the batch size
    weight_decay: float


_PRETRAINING_RATES = {
    "muon": Rates(0.12, 0.5, 0.05),
    "lars": Rates(4.0, 1.0, 1e-5),
    "sgd": Rates(0.06, 1.0, 5e-4),
    "adamw": Rates(4e-3, 0.5, 0.05),
}
# The SLA paper's SGD, at every batch size.
_CLASSIFIER_RATES = _PRETRAINING_RATES | {"sgd": Rates(0.1, 0.0, 1e-4)}
_DENSE_RATES = _PRETRAINING_RATES | {"sgd": Rates(0.16, 0.5, 1e-4), "adamw": Rates(8e-3, 0.5, 0.01)}
_ZOOMS = {"segmentation": (0.8, 1.4), "detection": (0.8, 1.25), "depth": (1.0, 1.0)}
# A mirrored digit is another sign, and a small part of one is any digit.
_FOR_DIGITS = {"flip": 0.0, "crop_area": 0.5, "solarize": 0.0}
_OF_AN_OPTIMIZER = (
    "learning_rate",
    "weight_decay",
    "nesterov",
    "schedule",
    "drops",
    "drop_factors",
)
_LARGE_SET, _FEWEST_FOR_FASTNET = 100_000, 1000
# What an AVX2 core trains `fastnetx2` on, and a guess at the images that it needs to be the better.
_WIDE_PIXELS_A_SECOND, _IMAGES_FOR_WIDTH = 100 * 32**2, 400_000
# With AdamW, the top block then learns at about 5e-5. Much more undoes the pretraining.
TRANSFORMER_PACE = {"encoder_rate": 0.03, "layer_decay": 0.8}


def with_encoder(config: C, side: int, count: int, on_gpu: bool, speed: float = 0) -> C:
    """Chooses a network for `count` images whose shorter side is about `side`.

    `speed` is the number of AVX2 cores that a CPU is worth.
    """
    is_small = side <= catalog.LARGEST_SIDE_FOR_SMALL_STEM
    is_large = count >= _LARGE_SET and not is_small
    usual = ("resnet50" if is_large else "resnet18") if on_gpu else "resnet8"
    if isinstance(config, ClassificationConfig) and (config.image_size or 16) >= 16:
        if not on_gpu:
            usual = "fastnetx2" if _has_time_for_width(config, side, speed) else "fastnet"
        elif is_small:
            usual = "fastnetx2"
    if isinstance(config, PretrainingConfig) and not on_gpu and _suits_fastnet(config, side, count):
        usual = "fastnet"
    if isinstance(config, FewShotConfig):
        usual = "resnet12" if on_gpu else "conv4"
    return config.with_defaults(encoder=usual)


def _suits_fastnet(config: PretrainingConfig, side: int, count: int) -> bool:
    """Its steps cost twice those of ResNet-8, which stays ahead in the shortest runs."""
    has_room = min(config.image_size or side, 2 * (config.view_size or side)) >= 32
    is_long = count >= _FEWEST_FOR_FASTNET and (config.minutes or math.inf) >= 3
    is_measured = config.method == "byol" and _allows_muon(config) and not config.is_sound
    return has_room and is_long and is_measured


def _has_time_for_width(config: RunConfig, side: int, speed: float) -> bool:
    """Twice the width costs three times as much, which only a long run repays."""
    size = config.image_size or image_size("fastnetx2", side, on_gpu=False)
    passes = len(transform_sets.members(getattr(config.method_settings, "transforms", "0")))
    pixels = 60 * (config.minutes or 0) * speed * _WIDE_PIXELS_A_SECOND
    return pixels / size**2 / passes >= _IMAGES_FOR_WIDTH


def for_transformer(config: C) -> C:
    return _settled(config, optimizer="adamw", schedule="cosine", warmup=0.05, **TRANSFORMER_PACE)


def image_size(encoder: str, side: int, on_gpu: bool) -> int:
    if (spec := catalog.spec_of(encoder)).weights == "published":
        # Enlarged further, small images cost a CPU much more and gain little.
        trained, patch = pretrained.input_sizes(encoder)
        size = trained if on_gpu else min(max(side, 96), trained)
        return max(round(size / patch), 1) * patch
    return min(max(side, 16), spec.usual_sides[on_gpu])


def decoded_side(image_size: int, side: int) -> int:
    """Returns the side to decode to: above `image_size` if the files allow, so crops stay sharp."""
    return max(image_size, min(side, 2 * image_size, image_size + 32))


def batch_size(config: RunConfig, count: int, on_gpu: bool, replicas: int) -> int:
    """Returns a batch that the replicas share evenly, and no larger than the `count` images."""
    parts, asked = config.accumulate, config.batch_size
    unit, fewest = replicas * parts, max(replicas, 2) * parts
    if asked and (asked % unit or asked < fewest):
        ways = [f"by {replicas} devices"] * (replicas > 1) + [f"in {parts} parts"] * (parts > 1)
        raise UsageError(
            f"`batch_size={asked}` cannot be shared evenly {' and '.join(ways)}. "
            f"Choose a multiple of {unit}, from {fewest} up."
        )
    if count < fewest:
        raise UsageError(
            f"Training needs at least {fewest} images, and {count} are left after "
            "holding some out for scoring. Add images."
        )
    if on_gpu:
        suited = min(replicas * (256 if config.image_size <= 128 else 64), max(count // 8, 32))
    else:
        usual = 64 if isinstance(config, PretrainingConfig) else 128
        suited = min(usual if config.image_size <= 64 else 32, max(count // 8, 32))
    if (size := min(asked or suited * parts, count)) != asked:
        # A round size suits other numbers of devices too.
        unit = math.lcm(replicas, 8 if size >= 8 * unit else 2 if size >= 2 * unit else 1) * parts
    return max(size // unit * unit, fewest)


def pretraining(config: PretrainingConfig, on_gpu: bool, is_pretrained: bool) -> PretrainingConfig:
    """Chooses the views, heads and optimizer that suit the network and the batch."""
    size, is_small_net = config.image_size, config.encoder_spec.is_small
    chosen: dict[str, Any] = {"view_size": size, "warmup": 0.05, "freeze_batch_norm": is_pretrained}
    chosen |= config.method_settings.views(config.view_size or size)
    if is_pretrained:  # continued pretraining must keep what the encoder has learned
        chosen |= {"encoder_rate": 0.1, "head_warmup": 0.1}
        chosen |= {"crop_area": 0.3, "brightness": 0.2, "solarize": 0.0}
    if is_small_net and not on_gpu:
        # Runs on a CPU are short: smaller views, larger crops and a lower EMA decay learn sooner.
        view_size = max(min(size, 16), size * 2 // 3 // 4 * 4)
        chosen |= {"view_size": view_size, "crop_area": 0.2, "target_decay": 0.95}
        # A small network settles for matching colours unless the views make that hard.
        chosen |= {"gray": 0.35, "saturation": 0.4, "solarize": 0.0}
        has_room = config.encoder.startswith("fastnet") and (config.view_size or view_size) >= 16
        small_views = 2 * (has_room and not config.is_sound)
        config = _with_muon(config, whiten_targets=True, target_decay=0.8, small_views=small_views)
    if is_small_net or not on_gpu:
        chosen |= {"hidden_size": 512, "projection_size": 128}
    if config.data == DIGITS:
        chosen |= _FOR_DIGITS | {"view_size": size}
    if (config.view_size or chosen["view_size"]) <= LARGEST_SIDE_WITHOUT_BLUR:
        chosen["blur"] = 0.0
    if config.is_sound:
        chosen |= for_sound(config) | {"view_size": size, "mix": 0.4, "stretch": 1.5}
    return _with_optimizer(config.with_defaults(**chosen), _PRETRAINING_RATES)


def classification(config: C, is_pretrained: bool, warmup: float = 0.0) -> C:
    """Chooses Muon for a new network, and otherwise the SLA paper's recipe."""
    chosen: dict[str, Any] = {"warmup": warmup, "padding": 0} | NO_COLOR_CHANGES
    if config.image_size <= catalog.LARGEST_SIDE_FOR_SMALL_STEM:
        chosen |= WHOLE_IMAGE | {"padding": config.image_size // 8}
    if config.data == DIGITS:
        chosen["flip"] = 0.0
    chosen |= for_sound(config)
    if not is_pretrained and isinstance(config, ClassificationConfig):
        # Smoothing would undo the margins and weights that favour rare classes.
        smoothing = 0.2 * (config.balance == "none")
        # AdamW's small steps would take hundreds of updates to undo a head of the usual size.
        config = _with_muon(config, label_smoothing=smoothing, head_scale=0.1)
    if config.optimizer == "muon" and chosen["padding"]:
        chosen["padding"] = config.image_size // 16
    # Fine-tuning takes a lower rate, to keep what the encoder has learned.
    return _with_optimizer(config.with_defaults(**chosen), _CLASSIFIER_RATES, 1 + 4 * is_pretrained)


def distillation(config: C, is_pretrained: bool, has_up: bool) -> C:
    """The student sees a mild crop of the view that the teacher has answered."""
    chosen: dict[str, Any] = NO_COLOR_CHANGES | {"crop_area": 0.6, "padding": 0, "warmup": 0.05}
    chosen |= {"turn": float(not has_up and config.height == config.width)} | for_sound(config)
    if config.data == DIGITS:
        chosen["flip"] = 0.0
    config = config if is_pretrained else _with_muon(config)
    return _with_optimizer(config.with_defaults(**chosen), _PRETRAINING_RATES)


def dense(config: DenseConfig) -> DenseConfig:
    """Chooses one recipe for any encoder, so that encoders can be compared."""
    config = config.with_defaults(warmup=0.03, zoom=_ZOOMS[config.method])
    return _with_optimizer(config, _DENSE_RATES)


def length(config: RunConfig, steps_per_epoch: int, on_gpu: bool) -> tuple[int, float]:
    """Returns the steps that a run of no stated length wants, and the minutes it may take."""
    steps = max(200 * steps_per_epoch, 3000)
    return steps, 1.75 if config.data == DIGITS else 8 * 60 if on_gpu else 20


def for_sound(config: RunConfig) -> dict[str, Any]:
    """Sound is another sound when it is mirrored, cropped or turned."""
    return WHOLE_IMAGE | NO_COLOR_CHANGES | {"flip": 0.0, "turn": 0.0} if config.is_sound else {}


def _allows_muon(config: RunConfig) -> bool:
    """A rate that is given without an optimizer is not Muon's."""
    if "optimizer" in config.given:
        return config.optimizer == "muon"
    return config.given.isdisjoint(_OF_AN_OPTIMIZER)


def _with_muon(config: C, **more: Any) -> C:
    """For a network of ours that starts from scratch, or wherever the user asks for Muon."""
    if not _allows_muon(config) or (
        config.encoder_spec.weights and "optimizer" not in config.given
    ):
        return config
    chosen = {"optimizer": "muon", "schedule": "cosine", "warmup": 0.05, **more}
    if not config.given.isdisjoint(("drops", "drop_factors")):
        del chosen["schedule"]
    return _settled(config, **chosen)


def _settled(config: C, **chosen: Any) -> C:
    """Takes defaults that no later default may replace."""
    return config.with_defaults(**chosen).replace(given=config.given | chosen.keys())


def _with_optimizer(config: C, by_optimizer: Mapping[str, Rates], divisor: int = 1) -> C:
    config = config.with_defaults(**config.entry.recipe)
    rates = by_optimizer[config.optimizer]
    rate = rates.learning_rate / divisor * (config.batch_size / 256) ** rates.batch_exponent
    return config.with_defaults(learning_rate=float(f"{rate:.3g}"), weight_decay=rates.weight_decay)
