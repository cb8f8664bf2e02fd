"""Reads one image as upright 8-bit RGB."""

import contextlib
import io
import math
import struct
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngImageFile

from tf_ssl.data import deep
from tf_ssl.data.listing import Encoded
from tf_ssl.data.settings import MOST_PIXELS, Ranges

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MOST_PIXELS  # Pillow's own limit refuses a phone's 200 megapixels
warnings.simplefilter("error", Image.DecompressionBombWarning)

# Told apart by content, not by extension. Pillow knows more, but some start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM")
# Of a longer image only the middle is kept.
LONGEST_ASPECT = 2

_TURN_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Each image above this size needs gigabytes, so threads take turns with them.
_HUGE = 64_000_000
_HUGE_IMAGES = threading.Lock()


class UnreadableImage(Exception):
    """The message is the reason, without the path."""


class Picture(NamedTuple):
    pixels: np.ndarray  # uint8 [H, W, 3]
    extent: deep.Extent | None  # of the file's own values, if they have more than 8 bits


def has_image_suffix(name: str) -> bool:
    return Image.registered_extensions().get(Path(name).suffix.lower()) in FORMATS


def geometry(source: Encoded) -> tuple[tuple[int, int], int]:
    """Returns the stored width and height, and the EXIF orientation."""
    with _opened(source) as image:
        if isinstance(image, deep.DeepImage):
            return image.size, image.read()[1]
        return image.size, _png_orientation(image) if image.format == "PNG" else _orientation(image)


def stored_size(source: Encoded) -> tuple[int, int]:
    with _opened(source) as image:
        return image.size


def read_image(source: Encoded, side: int | None = None, ranges: Ranges | None = None) -> Picture:
    """Decodes an image, and brings its shorter side to `side` if that is given."""
    with _upright(source, side, ranges or Ranges()) as (image, extent):
        return Picture(np.asarray(_resize(image, side) if side else image), extent)


def read_whole(source: Encoded, size: tuple[int, int] | None, ranges: Ranges) -> np.ndarray:
    """Decodes an image, and stretches all of it to the width and height `size` if that is given."""
    with _upright(source, size and min(size), ranges) as (image, _):
        return np.asarray(image.resize(size or image.size, Image.Resampling.BICUBIC))


def read_values(source: Encoded) -> tuple[np.ndarray, int]:
    """Returns the numbers in a file of one channel, [H, W], as stored, and its EXIF orientation.

    Those of a palette image are its indices.
    """
    with _opened(source) as image:
        if isinstance(image, deep.DeepImage):
            values, orientation = image.read()
        elif image.format in ("JPEG", "MPO"):
            raise ValueError("JPEG, which does not keep values exactly; save it as PNG")
        else:
            stretch = _gray_stretch(image)
            values, orientation = (
                np.atleast_3d(np.asarray(image, np.uint8)) // stretch,
                _orientation(image),
            )
            values = values.clip(0, 1) if image.mode == "1" else values
        if values.shape[-1] > 2 and (values[..., 1:3] != values[..., :1]).any():
            raise ValueError("colours, where one number a pixel is needed: use gray or a palette")
        return values[..., 0], orientation


@contextlib.contextmanager
def _upright(
    source: Encoded, side: int | None, ranges: Ranges
) -> Iterator[tuple[Image.Image, deep.Extent | None]]:
    with _opened(source) as image, contextlib.ExitStack() as turn:
        if math.prod(image.size) > _HUGE:
            turn.enter_context(_HUGE_IMAGES)
        if isinstance(image, deep.DeepImage):
            values, orientation = image.read()
            eight_bits, extent = deep.to_eight_bits(values, ranges)
            image = Image.fromarray(eight_bits)
        else:
            if side:
                image.draft(None, (4 * side, 4 * side))  # large JPEGs decode faster at 1/2 to 1/8
            if image.mode == "L" and "transparency" in image.info:
                image.info["transparency"] *= _gray_stretch(image)  # Pillow leaves that one out
            image.load()
            orientation, extent = _orientation(image), None
        if orientation in _TURN_BY_ORIENTATION:
            image = image.transpose(_TURN_BY_ORIENTATION[orientation])
        yield _to_rgb(image), extent


@contextlib.contextmanager
def _opened(source: Encoded) -> Iterator[Image.Image | deep.DeepImage]:
    """Reads the header. Any failure, then or in the block, becomes `UnreadableImage`."""
    try:
        if isinstance(source, np.ndarray):
            yield Image.fromarray(source)
            return
        with _as_file(source) as file:
            image = deep.open_tiff(file) or _open_with_pillow(file)
            if math.prod(image.size) > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.UnidentifiedImageError:
        raise UnreadableImage("not an image, or in a format that is not supported") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnreadableImage(f"more than the limit of {MOST_PIXELS:,} pixels") from None
    except Exception as error:  # decoders raise all kinds on damaged files
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise UnreadableImage(reason) from error


def _as_file(source: Path | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if source.is_symlink() and source.exists() and not source.is_file():
        raise ValueError("a link to something that is no file")  # a pipe would never end
    return source.open("rb")


def _open_with_pillow(file: BinaryIO) -> Image.Image | deep.DeepImage:
    image = Image.open(file, formats=FORMATS)
    if isinstance(image, PngImageFile) and "16" in str(image.tile[0].args):
        return deep.DeepImage(image.size, lambda: (deep.read_png(file), _png_orientation(image)))
    if image.mode.startswith(("I", "F")):  # PGM and PFM
        return deep.DeepImage(image.size, lambda: (deep.from_pillow(image), 1))
    return image


def _png_orientation(image: Image.Image) -> int:
    image.load()  # EXIF may follow the pixels, and this also finds a truncated file
    return _orientation(image)


def _orientation(image: Image.Image) -> int:
    """Reads EXIF alone, as browsers and our export do; `getexif` would add XMP's orientation.

    Pillow turns TIFF upright as it loads, and so does the HEIC plugin.
    """
    exif = Image.Exif()
    with contextlib.suppress(
        SyntaxError, struct.error
    ):  # a damaged block leaves the pixels readable
        exif.load(image.info.get("exif") or b"")
    return exif.get(ExifTags.Base.Orientation, 1)


def _gray_stretch(image: Image.Image) -> int:
    """Returns the factor by which Pillow will bring 2- and 4-bit PNG grays to 8 bits."""
    packing = str(image.tile[0].args) if isinstance(image, PngImageFile) else ""
    return {"L;2": 85, "L;4": 17}.get(packing, 1)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:  # on white, black ink on a clear background stays visible
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _resize(image: Image.Image, side: int) -> Image.Image:
    """Scales about the centre, so that the middle square of the result is that of `image`."""
    short = min(image.size)
    width, height = (
        side + 2 * int(side * (min(length / short, LONGEST_ASPECT) - 1) / 2)
        for length in image.size
    )
    left = max(image.width - width * short / side, 0) / 2
    top = max(image.height - height * short / side, 0) / 2
    box = (left, top, image.width - left, image.height - top)
    return image.resize((width, height), Image.Resampling.BICUBIC, box)
