"""The augmentation policies that a search can try, as values of `ViewSettings`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from tf_ssl.runs.config import PretrainingConfig

Policy = dict[str, Any]

# Coarse steps: short runs cannot tell finer ones apart.
SPACE: dict[str, BaseDistribution] = {
    "crop_area": FloatDistribution(0.1, 0.9, step=0.1),
    "flip": CategoricalDistribution([0.0, 0.5]),
    "turn": CategoricalDistribution([0.0, 1.0]),
    "brightness": FloatDistribution(0.0, 0.6, step=0.2),
    "contrast": FloatDistribution(0.0, 0.6, step=0.2),
    "saturation": FloatDistribution(0.0, 0.6, step=0.2),
    "hue": FloatDistribution(0.0, 0.15, step=0.05),
    "gray": FloatDistribution(0.0, 0.4, step=0.2),
    "blur": CategoricalDistribution([0.0, 0.5]),
    "solarize": CategoricalDistribution([0.0, 0.2]),
    "channel_gain": FloatDistribution(0.0, 0.6, step=0.2),
    "channel_dropout": FloatDistribution(0.0, 0.3, step=0.1),
    "mix": FloatDistribution(0.0, 0.6, step=0.2),
    "stretch": FloatDistribution(1.1, 1.7, step=0.2),
}
_OF_COLOUR, _OF_BANDS = {"saturation", "hue", "gray"}, {"channel_gain", "channel_dropout"}
_OF_SOUND = {"mix", "stretch"}

_PHOTOS = {"crop_area": 0.2, "flip": 0.5, "turn": 0.0, "brightness": 0.4, "contrast": 0.4}
_PHOTOS |= {"saturation": 0.4, "hue": 0.1, "gray": 0.4, "blur": 0.0, "solarize": 0.0}
_PHOTOS |= {"channel_gain": 0.2, "channel_dropout": 0.1, "mix": 0.4, "stretch": 1.3}
_KEEPS_COLOUR = {"brightness": 0.2, "contrast": 0.2, "saturation": 0.0, "hue": 0.0, "gray": 0.0}
_KEEPS_COLOUR |= {"channel_gain": 0.0, "channel_dropout": 0.0, "mix": 0.0}
# Tried first, after the default: a short search would not come upon them by chance.
STARTS = [
    _PHOTOS | _KEEPS_COLOUR | {"crop_area": 0.5, "turn": 1.0},  # cells, and views from above
    _PHOTOS | _KEEPS_COLOUR | {"crop_area": 0.7, "flip": 0.0, "stretch": 1.1},  # signs and scans
    _PHOTOS | {"crop_area": 0.3, "turn": 1.0, "stretch": 1.7},  # textures
    _PHOTOS,
]


def searched(views: PretrainingConfig) -> Policy:
    """Returns those of a run's settings that the search is about."""
    unread = _OF_SOUND | (_OF_BANDS if views.channel_count in (1, 3) else _OF_COLOUR)
    if not np.any(views.jitter):
        unread |= {"brightness", "contrast", "saturation", "hue", *_OF_BANDS}
    if views.is_sound:
        unread = SPACE.keys() - _OF_SOUND
    return {name: getattr(views, name) for name in SPACE if name not in unread}


def nearest_parameters(policy: Policy) -> dict[str, float]:
    """Returns the point of the space that stands for `policy`, for the search to learn from."""

    def nearest(axis: Any, value: float) -> float:
        is_list = isinstance(axis, CategoricalDistribution)
        points = axis.choices if is_list else np.arange(axis.low, axis.high + 1e-9, axis.step)
        return round(float(min(points, key=lambda point: abs(point - value))), 2)

    return {name: nearest(SPACE[name], np.max(value)) for name, value in policy.items()}


def from_parameters(parameters: Mapping[str, float]) -> Policy:
    policy: Policy = {name: round(value, 2) for name, value in parameters.items()}
    if policy.get("solarize"):
        policy["solarize"] = (0.0, policy["solarize"])  # the second view alone, as in the paper
    return policy
