"""Chooses the settings that the user left open, from the data and the hardware."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tf_ssl.augment.settings import LARGEST_SIDE_WITHOUT_BLUR, NO_COLOR_CHANGES, WHOLE_IMAGE
from tf_ssl.data.sampling import Episode
from tf_ssl.data.settings import DIGITS
from tf_ssl.errors import UsageError
from tf_ssl.methods.table import ENTRIES, METHODS
from tf_ssl.networks import catalog, pretrained

Values = Mapping[str, Any]


class Rates(NamedTuple):
    learning_rate: float  # at a batch of 256
    batch_exponent: float  # the rate grows with this power of the batch size
    weight_decay: float


_PRETRAINING_RATES = {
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
_LARGE_SET = 100_000


def network(request: Values, side: int, count: int, on_gpu: bool) -> dict[str, Any]:
    """Returns `encoder` and `image_size` for `count` images whose shorter side is about `side`."""
    is_large = count >= _LARGE_SET and side > catalog.LARGEST_SIDE_FOR_SMALL_STEM
    usual = ("resnet50" if is_large else "resnet18") if on_gpu else "resnet8"
    if METHODS[request.get("method", "byol")].has_episodes:
        usual = "resnet12" if on_gpu else "conv4"
    encoder = request.get("encoder", usual)
    return {
        "encoder": encoder,
        "image_size": request.get("image_size") or image_size(encoder, side, on_gpu),
    }


def image_size(encoder: str, side: int, on_gpu: bool) -> int:
    if catalog.is_published(encoder):
        # Enlarged further, small images cost a CPU much more and gain little.
        trained = pretrained.trained_size(encoder)
        return trained if on_gpu else min(max(side, 96), trained)
    if encoder == "resnet12":
        return min(max(side, 16), 84)
    return min(max(side, 16), 48 if catalog.is_small(encoder) else 224 if on_gpu else 96)


def stored_side(image_size: int, side: int) -> int:
    """Returns the side to decode to: above `image_size` if the files allow, so crops stay sharp."""
    return max(image_size, min(side, 2 * image_size, image_size + 32))


def batch_size(request: Values, image_size: int, count: int, on_gpu: bool, replicas: int) -> int:
    """Returns a batch that the replicas share evenly, and no larger than the `count` images."""
    parts = request.get("accumulate", 1)
    unit = replicas * parts
    fewest = max(replicas, 2) * parts
    if request.get("batch_size", fewest) % unit or request.get("batch_size", fewest) < fewest:
        ways = [f"by {replicas} devices"] * (replicas > 1) + [f"in {parts} parts"] * (parts > 1)
        raise UsageError(
            f"--batch_size={request['batch_size']} cannot be shared evenly {' and '.join(ways)}. "
            f"Choose a multiple of {unit}, from {fewest} up."
        )
    if count < fewest:
        raise UsageError(
            f"Training needs at least {fewest} images, and {count} are left after "
            "holding some out for scoring. Add images."
        )
    if on_gpu:
        suited = min(replicas * (256 if image_size <= 128 else 64), max(count // 8, 32))
    else:
        suited = min(128 if image_size <= 64 else 32, max(count // 8, 32))
    size = min(request.get("batch_size", suited * parts), count)
    if size != request.get("batch_size"):  # a round size suits other numbers of devices too
        unit = math.lcm(replicas, 8 if size >= 8 * unit else 2 if size >= 2 * unit else 1) * parts
    return max(size // unit * unit, fewest)


def episodes_batch_size(values: Values, on_gpu: bool, replicas: int) -> int:
    """Returns a batch of whole episodes that the replicas share evenly."""
    episode = Episode.of(values).size
    unit = math.lcm(episode, replicas) * values["accumulate"]
    size = values.get("batch_size", max(8 * episode // unit, 1) * unit if on_gpu else unit)
    if size % unit:
        raise UsageError(
            f"--batch_size={size} must hold whole episodes of {episode} images, shared evenly by "
            f"the devices and parts. Choose a multiple of {unit}."
        )
    return size


def pretraining(values: Values, on_gpu: bool, is_trained: bool) -> dict[str, Any]:
    """Returns the views, heads and optimizer that suit the network and batch in `values`."""
    size, encoder = values["image_size"], values["encoder"]
    is_small_net = catalog.is_small(encoder)
    chosen: dict[str, Any] = {"view_size": size, "warmup": 0.05} | _recipe(values)
    chosen |= METHODS[values["method"]].settings.views(values.get("view_size", size))
    chosen["freeze_batch_norm"] = is_trained
    if is_trained:  # gentle, to keep what it has learned
        chosen |= {"encoder_rate": 0.1, "head_warmup": 0.1}
        chosen |= {"crop_area": 0.3, "brightness": 0.2, "solarize": 0.0}
    if is_small_net and not on_gpu:
        # Runs on a CPU are short: smaller views, gentler crops and a quicker target learn sooner.
        view_size = max(min(size, 16), size * 2 // 3 // 4 * 4)
        chosen |= {"view_size": view_size, "crop_area": 0.2, "target_decay": 0.95}
        # A small network settles for matching colours unless the views make that hard.
        chosen |= {"gray": 0.35, "saturation": 0.4, "solarize": 0.0}
    if is_small_net or not on_gpu:
        chosen |= {"hidden_size": 512, "projection_size": 128}
    if values["data"] == DIGITS:
        chosen |= _FOR_DIGITS | {"view_size": size}
    if values.get("view_size", chosen["view_size"]) <= LARGEST_SIDE_WITHOUT_BLUR:
        chosen["blur"] = 0.0
    rates = _PRETRAINING_RATES[values.get("optimizer", chosen["optimizer"])]
    return chosen | _scaled(rates, values["batch_size"])


def classification(values: Values, is_trained: bool) -> dict[str, Any]:
    """Returns the SLA paper's recipe for images of this size."""
    size = values["image_size"]
    chosen: dict[str, Any] = {"warmup": 0.0, "padding": 0} | _recipe(values)
    if size <= catalog.LARGEST_SIDE_FOR_SMALL_STEM:
        chosen |= WHOLE_IMAGE | {"padding": size // 8}
    if values["data"] == DIGITS:
        chosen["flip"] = 0.0
    if "ldam" in values.get("balance", ""):  # its large first gradients do lasting harm
        chosen["warmup"] = 0.025
    rates = _CLASSIFIER_RATES[values.get("optimizer", chosen["optimizer"])]
    if is_trained:  # gentler, to keep what it has learned
        rates = rates._replace(learning_rate=rates.learning_rate / 5)
    return chosen | NO_COLOR_CHANGES | _scaled(rates, values["batch_size"])


def few_shot(values: Values, is_trained: bool) -> dict[str, Any]:
    chosen = classification(values, is_trained) | {"warmup": 0.02}
    if values["method"] == "metaoptnet" and values.get("optimizer", chosen["optimizer"]) == "adamw":
        # Adam moves a weight too slowly to grow the scale from 1 to what these heads need.
        chosen["initial_scale"] = 20.0 if values.get("solver") == "ridge" else 10.0
    return chosen


def dense_network(request: Values, side: int, on_gpu: bool) -> dict[str, Any]:
    """Returns the sizes for images whose longer side is about `side`."""
    size = request.get("image_size", min(max(side, 16), 800 if on_gpu else 320))
    # The cache holds only small squares, by which copies and changes are found.
    return {"encoder": request["encoder"], "image_size": size, "decoded_side": 64}


def dense_batch_size(request: Values, count: int, on_gpu: bool, replicas: int) -> int:
    """A few images hold many pixels, and short runs gain more from steps than from batches."""
    usual = (8 * replicas if on_gpu else math.lcm(4, 2 * replicas)) * request.get("accumulate", 1)
    return batch_size({"batch_size": usual, **request}, 0, count, on_gpu, replicas)


def dense(values: Values) -> dict[str, Any]:
    """Returns one recipe for any start, so that starts can be compared."""
    chosen = {"warmup": 0.03, "zoom": _ZOOMS[values["method"]]} | _recipe(values)
    rates = _DENSE_RATES[values.get("optimizer", chosen["optimizer"])]
    return chosen | _scaled(rates, values["batch_size"])


def length(values: Values, steps_per_epoch: int, on_gpu: bool) -> tuple[int, float]:
    """Returns the steps that a run of no stated length wants, and the minutes it may take."""
    steps = max(200 * steps_per_epoch, 3000)
    return steps, 1.75 if values["data"] == DIGITS else 8 * 60 if on_gpu else 20


def _recipe(values: Values) -> dict[str, Any]:
    return {**ENTRIES[values["method"]].recipe, "encoder_rate": 1.0, "head_warmup": 0.0}


def _scaled(rates: Rates, batch_size: int) -> dict[str, float]:
    learning_rate = rates.learning_rate * (batch_size / 256) ** rates.batch_exponent
    return {"learning_rate": float(f"{learning_rate:.3g}"), "weight_decay": rates.weight_decay}
