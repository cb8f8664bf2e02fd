"""What a model takes as its input, and the settings of reading images."""

import math
import re
from typing import Any

from tf_ssl.core.errors import UsageError
from tf_ssl.core.settings import Settings, setting

Range = tuple[float, float]

DIGITS, TFDS_PREFIX = "sklearn:digits", "tfds:"
# A table's file, and what is to be read from it: FILE.csv, or FILE.csv:COLUMN.
TABLE = re.compile(r"(?!pattern:)(.+?\.(?:[ct]sv|txt|xlsx))(?::(.*))?", re.IGNORECASE | re.DOTALL)

FULL_RANGES = {"integer_range": (0.0, 65535.0), "float_range": (0.0, 1.0)}
LIGHT_INK = 224  # from this level in every channel, a colour is lost on white
DRAFT_FACTOR = 4  # a JPEG is decoded at a reduced size that is still this many times the model's
# The largest photos, from pixel-shift cameras, have about 400 million.
MOST_PIXELS = 500_000_000
MOST_CHANNELS = 64
SAMPLE_RATE, LONGEST_SECONDS = 16_000, 300


class CacheSettings(Settings):
    """The cache of decoded images."""

    cache_dir: str | None = setting(
        "Where it is kept, best on a local disk. By default, tf_ssl in your cache folder."
    )
    cache_gb: float = setting(
        "Its largest size. Images that do not fit are decoded each time they are used.", 20.0, low=0
    )


class Ranges(Settings):
    """Images of more than 8 bits. By default, the ranges are a run's, or fitted to the data."""

    integer_range: Range | None = setting("The 16- and 32-bit values of black and white.")
    float_range: Range | None = setting("The floating-point values of black and white.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in zip(FULL_RANGES, (self.integer_range, self.float_range), strict=True):
            is_pair = isinstance(value, tuple) and len(value) == 2
            if value is not None and not (is_pair and value[0] < value[1]):
                raise UsageError(f"`{name}` takes LOW,HIGH, such as 0,4095. Received: {value}.")


class ReadingSettings(Ranges, CacheSettings):
    """How a fitted model reads new images."""


class InputSpec(Ranges):
    """The model's input, and how an image file becomes that.

    Every model carries one, and every export holds it in `tf_ssl.json`.

    Args:
        image_size: The height in pixels, and the width too unless `image_width` is given.
        image_width: The width, if the input is no square.
        centre_crop: With "crop", the share of the middle that is seen.
        framing: "stretch" resizes the whole image to the input, and "crop" takes its middle.
        channels: Which channels of multi-band files are used, counted from 1.

    >>> InputSpec(image_size=96, image_width=128).shape
    (96, 128, 3)
    """

    image_size: int = setting(
        "Height of the encoder's input in pixels, and by default its width. For a dense task, the "
        "longer side that images are brought to.",
        low=4, high=4096,
    )  # fmt: skip
    image_width: int | None = setting("Width of the input, if it is no square.", low=4, high=4096)
    framing: str = setting(
        "stretch resizes the whole image to the input. crop takes its middle, as the papers do.",
        "stretch", choices=("stretch", "crop"),
    )  # fmt: skip
    centre_crop: float = setting(
        "Share of the middle that is seen outside training; 0.875 for ImageNet. It implies crop.",
        1.0, low=0.1, high=1,
    )  # fmt: skip
    channels: tuple[int, ...] | None = setting(
        "Which channels of multi-band images to use, in order and counted from 1. By default, all.",
        low=1, high=MOST_CHANNELS,
    )  # fmt: skip
    channel_count: int = setting("Of the model's input: 3 for RGB, 1 for gray.", 3, internal=True)
    file_channels: int | None = setting("Those of each file, if they are bands.", internal=True)
    channel_ranges: tuple[Range, ...] = setting("Black and white of each band.", (), internal=True)
    seconds: float | None = setting("The length of a window, if the input is sound.", internal=True)
    decoded_side: int | None = setting("With crop: the shorter side to decode to.", internal=True)
    pixel_rule: int = setting(
        "1 lays everything on white, heeds no mark for missing data, takes any fourth band for "
        "alpha, and reads the first page of a stack.",
        2, internal=True,
    )  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.channels, tuple | None):
            raise UsageError(
                f"`channels` takes a list, such as [4, 3, 2]. Received: {self.channels}."
            )

    @property
    def height(self) -> int:
        return self.image_size

    @property
    def width(self) -> int:
        if self.seconds and self.image_size and not self.image_width:
            return 4 * math.ceil(self.seconds * SAMPLE_RATE / self.hop / 4)
        return self.image_width or self.image_size

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channel_count

    @property
    def is_sound(self) -> bool:
        return bool(self.seconds)

    @property
    def noun(self) -> str:
        """What the inputs are called, in the plural."""
        return "recordings" if self.is_sound else "images"

    @property
    def hop(self) -> int:
        """The samples between two frames of a spectrogram. Fewer bands take fewer frames."""
        return round(160 * 80 / self.height)

    @property
    def channel_indices(self) -> list[int]:
        return [each - 1 for each in self.channels or range(1, 1 + (self.file_channels or 3))]

    @property
    def decoded_channels(self) -> int:
        """Photos are decoded in colour, even for a model that takes gray."""
        return self.channel_count if self.file_channels or self.is_sound else 3

    @property
    def is_cropped(self) -> bool:
        return self.framing == "crop"

    @property
    def decoded_shape(self) -> tuple[int, int]:
        """The height and width of what the cache serves, from which views are cut."""
        side = self.decoded_side or (self.height and max(self.height, self.width))
        return (side, side) if self.is_cropped else (self.height, self.width)

    @property
    def decoding(self) -> tuple[Any, ...]:
        """Equal for two specs if the same decoded pixels serve both."""
        return (
            self.decoded_shape,
            self.framing,
            self.integer_range,
            self.float_range,
            self.pixel_rule,
            *((self.channels, self.channel_ranges, self.is_sound) if self.like() else ()),
        )

    def like(self) -> dict[str, Any]:
        """Returns what another model needs to read the same bands or sound. Photos need nothing."""
        names = "channels", "channel_count", "file_channels", "channel_ranges", "seconds"
        return {name: getattr(self, name) for name in names if self.file_channels or self.is_sound}

    def with_ranges(self, ranges: Ranges) -> "InputSpec":
        """Returns the spec with those of `ranges` that are set."""
        return InputSpec.pick(self).replace(
            integer_range=ranges.integer_range or self.integer_range,
            float_range=ranges.float_range or self.float_range,
        )

    def described(self) -> dict[str, Any]:
        """Returns the fields, and the steps by which any program gets the same pixels."""
        size, side = f"({self.width}, {self.height})", max(self.decoded_shape)
        paper = (
            f", or on gray 128 if over a quarter of its opacity has every channel >= {LIGHT_INK}"
        )
        steps = [
            f"Optional, for speed: image.draft(None, ({DRAFT_FACTOR * side},) * 2).",
            "Turn the image upright by its EXIF orientation: ImageOps.exif_transpose(image).",
            f"If it has transparency, lay it on white{paper * (self.pixel_rule > 1)}.",
            "Map 16-bit or float values to 0-255 by integer_range or float_range. Convert to RGB.",
        ]
        if self.file_channels:
            steps = [
                f"Of [H, W, {self.file_channels}], take the indices {self.channel_indices}.",
                "Map each one's channel_ranges to 0-255, clip and round. Missing data is 0.",
                "Do what follows to each channel, as an 8-bit gray image.",
            ]
        if self.is_cropped and self.decoded_side:
            steps.append(f"Resize the middle square: ImageOps.fit(image, ({side}, {side})).")
        if self.is_cropped:
            steps.append(
                f"Resize the middle {self.centre_crop:g} of that, without rounding its edges: "
                f"ImageOps.fit(image, {size}, bleed={(1 - self.centre_crop) / 2:g})."
            )
        else:
            steps.append(f"Resize the whole image: image.resize({size}, Image.BICUBIC).")
        pixels = f"float32 in 0-255, of shape [B, {', '.join(map(str, self.shape))}]"
        own = {"height": self.height, "width": self.width, "pixels": pixels, "steps": steps}
        if self.is_sound:
            own = {"waveform": "float32, of shape [B, samples]", "sample_rate": SAMPLE_RATE}
            own["steps"] = [f"Average the channels, and resample to {SAMPLE_RATE} Hz."]
        return InputSpec.pick(self).as_dict() | own


def drawn_channels(count: int) -> list[int]:
    """Returns those that stand for red, green and blue. With 12 or 13, those of Sentinel-2."""
    return [3, 2, 1] if count in (12, 13) else [each % count for each in range(3)]
