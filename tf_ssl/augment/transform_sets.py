"""The fixed transforms that SLA turns into labels, by name. Loads without Keras.

A transform is written as a counter-clockwise angle, an order of output channels, or both: `90`,
`GBR`, `180BRG`. A spectrogram can be `reversed` in time, or be `higher` or `lower` in pitch.
"""

import re
from typing import NamedTuple

from tf_ssl.core.errors import UsageError

_QUARTERS, _HALVES = ("0", "90", "180", "270"), ("0", "180")
_CYCLES, _ORDERS = ("RGB", "GBR", "BRG"), ("RGB", "RBG", "GRB", "GBR", "BRG", "BGR")

SETS = {
    "rotation": _QUARTERS,
    "rotation2": _HALVES,
    "color_perm3": _CYCLES,
    "color_perm": _ORDERS,
    "rot_color_perm6": tuple(angle + order for angle in _HALVES for order in _CYCLES),
    "rot_color_perm12": tuple(angle + order for angle in _QUARTERS for order in _CYCLES),
    "rot_color_perm24": tuple(angle + order for angle in _QUARTERS for order in _ORDERS),
    "sound": ("0", "reversed", "higher", "lower"),
}


class Transform(NamedTuple):
    quarter_turns: int
    channels: tuple[int, ...]
    of_sound: str = ""


def parse(text: str) -> Transform:
    """Reads one transform.

    >>> parse("90GBR")
    Transform(quarter_turns=1, channels=(1, 2, 0), of_sound='')
    """
    if text in SETS["sound"][1:]:
        return Transform(0, (0, 1, 2), text)
    match = re.fullmatch(f"({'|'.join(_QUARTERS)})?({'|'.join(_ORDERS)})?", text)
    if not text or not match:
        raise UsageError(
            f"Unknown transform {text!r}. `transforms` takes one of {', '.join(SETS)}, or a list "
            "such as 0,90,180GBR."
        )
    return Transform(int(match[1] or 0) // 90, tuple(map("RGB".index, match[2] or "RGB")))


def members(name: str) -> list[str]:
    """Returns the transforms of a named set, or of a list with commas."""
    texts = list(SETS.get(name) or name.split(","))
    transforms = [parse(text) for text in texts]
    if transforms[0] != parse("0") or len(set(transforms)) < len(transforms):
        raise UsageError(f"`transforms` must start with 0 and repeat nothing. Received: {name}.")
    return texts
