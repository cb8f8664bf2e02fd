"""Reads one image as upright 8-bit RGB; or bands or sound, as 8-bit channels."""

import contextlib
import functools
import io
import math
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from unittest import mock

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps
from PIL.PngImagePlugin import PngImageFile

from tf_ssl.data.decoders import bands, deep, sound
from tf_ssl.data.listing import Encoded
from tf_ssl.data.spec import DRAFT_FACTOR, LIGHT_INK, MOST_PIXELS, InputSpec

# Told apart by content, not by extension. Pillow knows more, but some start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM")
_SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in FORMATS}
_SUFFIXES |= {".heic", ".heics", ".heif", ".heifs", ".hif"}
# When cropping, only the middle of a longer image is kept.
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
_HUGE_IMAGES = threading.RLock()
_TOO_LARGE = f"more than the limit of {MOST_PIXELS:,} pixels"


class UnreadableImage(Exception):
    """The message is the reason, without the path."""


class Picture(NamedTuple):
    pixels: np.ndarray  # uint8 [H, W, C]
    extent: deep.Extent | None  # of the file's own values, if they have more than 8 bits


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _SUFFIXES


def geometry(source: Encoded) -> tuple[tuple[int, int], int]:
    """Returns the stored width and height, and the EXIF orientation."""
    with _opened(source) as image:
        if isinstance(image, deep.DeepImage):
            return image.size, image.read()[1]
        return image.size, _png_orientation(image) if image.format == "PNG" else _orientation(image)


def stored_size(source: Encoded) -> tuple[int, int]:
    with _opened(source) as image:
        return image.size


def read_image(source: Encoded, spec: InputSpec | None = None) -> Picture:
    """Decodes an image for the cache; or at its own size, if `spec` has none."""
    spec = spec or InputSpec()
    height, width = spec.decoded_shape
    if spec.is_sound:
        from tf_ssl.data.decoders import spectrogram

        return Picture(spectrogram.to_pixels(read_sound(source), spec), None)
    if spec.file_channels:
        with _unreadable_on_failure():
            pixels = bands.to_pixels(read_bands(source), spec)
        size, box = (
            _shorter_side(pixels.shape[1::-1], height)
            if spec.is_cropped
            else ((width, height), None)
        )
        return Picture(bands.resized(pixels, size, box), None)
    with _upright(source, height and max(height, width), spec) as (image, extent):
        if height and spec.is_cropped:
            size, box = _shorter_side(image.size, height)
            image = image.resize(size, Image.Resampling.BICUBIC, box)
        elif height:
            image = image.resize((width, height), Image.Resampling.BICUBIC)
        return Picture(np.asarray(image), extent)


def read_bands(source: Encoded) -> np.ndarray:
    """Returns all that an image holds as float32 [H, W, C], with NaN for no data."""
    with _unreadable_on_failure():
        if isinstance(source, np.ndarray):
            return bands.from_array(source)
        if not isinstance(source, Image.Image):
            with _as_file(source) as file:
                if (values := bands.read(file)) is not None:
                    return values
    with _opened(source) as image:
        if isinstance(image, deep.DeepImage):
            return image.read()[0].astype(np.float32)
        image = ImageOps.exif_transpose(image)
        return np.atleast_3d(
            np.asarray(image if image.mode in ("L", "RGBA") else image.convert("RGB"), np.float32)
        )


def read_sound(source: Encoded) -> np.ndarray:
    """Returns a mono waveform at `SAMPLE_RATE`. An array is taken to be one already."""
    with _unreadable_on_failure():
        if not isinstance(source, Path | bytes):
            return sound.checked(np.asarray(source))
        with _as_file(source) as file:
            return sound.read(file)


def read_whole(source: Encoded, size: tuple[int, int] | None, spec: InputSpec) -> np.ndarray:
    """Decodes an image, and stretches all of it to the width and height `size` if that is given."""
    with _upright(source, size and min(size), spec) as (image, _):
        return np.asarray(image.resize(size or image.size, Image.Resampling.BICUBIC))


def is_flat(source: Encoded) -> bool:
    """Tells a mask from a photo: it has few colours, or mostly even areas."""
    try:
        with _opened(source) as image:
            is_deep = isinstance(image, deep.DeepImage)
            values = image.read()[0] if is_deep else np.asarray(image.convert("RGB"))  # type: ignore[union-attr]
    except UnreadableImage:
        return True
    rows = values[:: 1 + len(values) // 100].astype(np.float32)
    is_even = (np.abs(np.diff(rows, axis=1)) <= 1).all(axis=2)
    return len(np.unique(rows.reshape(-1, rows.shape[2]), axis=0)) <= 64 or is_even.mean() > 0.8


def read_values(source: Encoded) -> tuple[np.ndarray, int]:
    """Returns the numbers in a file as stored, and its EXIF orientation.

    They are [H, W], or [H, W, 3] if it has colours. Those of a palette image are its indices.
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
        has_colours = values.shape[-1] > 2 and (values[..., 1:3] != values[..., :1]).any()
        return values[..., :3] if has_colours else values[..., 0], orientation


@contextlib.contextmanager
def _upright(
    source: Encoded, side: int | None, spec: InputSpec
) -> Iterator[tuple[Image.Image, deep.Extent | None]]:
    is_first_rule = spec.pixel_rule == 1
    with _opened(source, refuse_bands=not is_first_rule) as image:
        if isinstance(image, deep.DeepImage):
            values, orientation = image.read()
            # Each form of a large image is let go before the one after next is made.
            values, extent = deep.to_eight_bits(
                values, spec, None if is_first_rule else image.no_data
            )
            image = Image.fromarray(values)
            del values
        else:
            if side:
                image.draft(None, (DRAFT_FACTOR * side,) * 2)
            if image.mode == "L" and "transparency" in image.info:
                image.info["transparency"] *= _gray_stretch(image)  # Pillow leaves that one out
            image.load()
            if image.format == "TIFF" and image.mode in ("RGBA", "LA") and not is_first_rule:
                deep.check_is_alpha(np.asarray(image.getchannel("A")))
            orientation, extent = _orientation(image), None
        if orientation in _TURN_BY_ORIENTATION:
            image = image.transpose(_TURN_BY_ORIENTATION[orientation])
        yield _to_rgb(image, is_first_rule), extent


@contextlib.contextmanager
def _opened(source: Encoded, refuse_bands: bool = False) -> Iterator[Image.Image | deep.DeepImage]:
    """Reads the header. Any failure, then or in the block, becomes `UnreadableImage`."""
    with _unreadable_on_failure():
        if isinstance(source, np.ndarray):
            yield Image.fromarray(source)
            return
        if isinstance(source, Image.Image):
            yield _deep_if_it_is(source.copy())  # since decoding changes it
            return
        with _as_file(source) as file, contextlib.ExitStack() as turn:
            image = deep.open_tiff(file, refuse_bands) or _open_with_pillow(file)
            if math.prod(image.size) > MOST_PIXELS:
                raise ValueError(_TOO_LARGE)
            if math.prod(image.size) > _HUGE:
                turn.enter_context(_with_our_limit())
            yield image


@contextlib.contextmanager
def _with_our_limit() -> Iterator[None]:
    """Pillow's own limit would refuse a phone's 200 megapixels, in some formats at the header."""
    with _HUGE_IMAGES, mock.patch.object(Image, "MAX_IMAGE_PIXELS", MOST_PIXELS):
        try:
            yield
        except Image.DecompressionBombError as error:
            raise ValueError(_TOO_LARGE) from error


@contextlib.contextmanager
def _unreadable_on_failure() -> Iterator[None]:
    try:
        yield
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
    image = _identified(file)
    if isinstance(image, PngImageFile) and "16" in str(image.tile[0].args):
        return deep.DeepImage(image.size, lambda: (deep.read_png(file), _png_orientation(image)))
    return _deep_if_it_is(image)


def _identified(file: BinaryIO) -> Image.Image:
    """Does what `Image.open` does, which has a global limit and needs a global HEIF plugin."""
    file.seek(0)
    prefix, heif = file.read(16), (pillow_heif.HeifImageFile, pillow_heif.is_supported)
    for factory, accepts in (heif if name == "HEIF" else Image.OPEN[name] for name in FORMATS):
        with contextlib.suppress(SyntaxError, IndexError, TypeError, struct.error):
            if accepts and accepts(prefix) is True:
                file.seek(0)
                with _with_our_limit():
                    return factory(file, "")
    raise ValueError("not an image, or in a format that is not supported")


def _deep_if_it_is(image: Image.Image) -> Image.Image | deep.DeepImage:
    if image.mode.startswith(("I", "F")):  # as from PGM and PFM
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


def _to_rgb(image: Image.Image, always_on_white: bool) -> Image.Image:
    """What is clear becomes white, like paper; or gray, where white would hide much of the ink."""
    if image.has_transparency_data:
        image, paper = image.convert("RGBA"), 255
        if not always_on_white:
            pixels = np.asarray(image)
            alpha, darkest = pixels[..., 3], functools.reduce(np.minimum, pixels.T[:3]).T
            if not alpha.any():  # some programs leave the alpha of an opaque image at 0
                return image.convert("RGB")
            paper = 128 if 4 * alpha[darkest >= LIGHT_INK].sum() > alpha.sum() else 255
        image = Image.alpha_composite(Image.new("RGBA", image.size, (paper,) * 3), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _shorter_side(
    size: Any, side: int
) -> tuple[tuple[int, int], tuple[float, float, float, float]]:
    """Returns a size, and the box to resize to it so that the middle square stays the same."""
    short = min(size)
    width, height = (
        side + 2 * int(side * (min(length / short, LONGEST_ASPECT) - 1) / 2) for length in size
    )
    left, top = (
        max(old - new * short / side, 0) / 2 for old, new in zip(size, (width, height), strict=True)
    )
    return (width, height), (left, top, size[0] - left, size[1] - top)
