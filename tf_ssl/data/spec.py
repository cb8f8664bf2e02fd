"""What a model takes as its input, and the settings of reading images."""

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
    channels: int = setting("3 for RGB, or 1 for gray.", 3, internal=True)
    decoded_side: int | None = setting("With crop: the shorter side to decode to.", internal=True)
    pixel_rule: int = setting(
        "1 lays everything on white, heeds no mark for missing data, takes any fourth band for "
        "alpha, and reads the first page of a stack.",
        2, internal=True,
    )  # fmt: skip

    @property
    def height(self) -> int:
        return self.image_size

    @property
    def width(self) -> int:
        return self.image_width or self.image_size

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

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
        )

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
        sizes = {"height": self.height, "width": self.width}
        return InputSpec.pick(self).as_dict() | sizes | {"pixels": pixels, "steps": steps}
