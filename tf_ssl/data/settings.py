"""The settings of reading images."""

import dataclasses
import re

from tf_ssl.errors import UsageError
from tf_ssl.settings import Settings, setting

Range = tuple[float, float]

DIGITS = "sklearn:digits"
# A table's file, and what is to be read from it: FILE.csv, or FILE.csv:COLUMN.
TABLE = re.compile(r"(?!pattern:)(.+?\.(?:[ct]sv|txt|xlsx))(?::(.*))?", re.IGNORECASE | re.DOTALL)

FULL_RANGES = {"integer_range": (0.0, 65535.0), "float_range": (0.0, 1.0)}
LIGHT_INK = 224  # from this level in every channel, a colour is lost on white
# The largest photos, from pixel-shift cameras, have about 400 million.
MOST_PIXELS = 500_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheSettings(Settings):
    """The cache of decoded images."""

    cache_dir: str | None = setting(
        "Where it is kept, best on a local disk. By default, tf_ssl in your cache folder.", None
    )
    cache_gb: float = setting(
        "Its largest size. Images that do not fit are decoded each time they are used; with 0, "
        "all are.",
        20.0, low=0,
    )  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ranges(Settings):
    """Images of more than 8 bits. By default, the ranges are a run's, or fitted to the data."""

    integer_range: Range | None = setting("The 16- and 32-bit values of black and white.", None)
    float_range: Range | None = setting("The floating-point values of black and white.", None)

    def __post_init__(self) -> None:
        for name in FULL_RANGES:
            value = getattr(self, name)
            is_pair = isinstance(value, tuple) and len(value) == 2
            if value is not None and not (is_pair and value[0] < value[1]):
                raise UsageError(f"--{name} takes LOW,HIGH, such as 0,4095. Received: {value}.")
        super().__post_init__()


@dataclasses.dataclass(frozen=True, kw_only=True)
class PixelRule(Ranges):
    """How the values in a file become 8-bit colours. A model keeps the rule that it learned by."""

    pixel_rule: int = setting(
        "1 lays everything on white, heeds no mark for missing data, takes any fourth band for "
        "alpha, and reads the first page of a stack.",
        2,
    )
