"""Images of more than 8 bits. Pillow clips them, or keeps only the top 8 bits of colour."""

import logging
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from tf_ssl.data.settings import Range, Ranges

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # damage is reported as a skipped file

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_USUAL_WHITES = {
    "integer_range": [2**bits - 1 for bits in (8, 10, 12, 14, 16)],
    "float_range": [1, 255],
}
KINDS = tuple(_USUAL_WHITES)


class DeepImage(NamedTuple):
    size: tuple[int, int]
    # Returns values [H, W, C] and the EXIF orientation. With C = 2 or 4, the last is alpha.
    read: Callable[[], tuple[np.ndarray, int]]


class Extent(NamedTuple):
    kind: int  # an index into KINDS
    low: float
    median: float
    high: float


def open_tiff(file: BinaryIO) -> DeepImage | None:
    """Returns the first page, if `file` is a gray or RGB TIFF of more than 8 bits."""
    if file.read(4) not in _TIFF_SIGNATURES:
        return None
    file.seek(0)
    page = tifffile.TiffFile(file).pages.first
    kinds = tifffile.PHOTOMETRIC
    is_gray = page.photometric in (kinds.MINISWHITE, kinds.MINISBLACK)
    colours = 1 if is_gray else 3 if page.photometric == kinds.RGB else None
    if page.bitspersample <= 8 or not colours:
        return None
    has_alpha = page.extrasamples in ((1,), (2,))
    channels = page.samplesperpixel * page.imagedepth
    if channels not in (colours + has_alpha, 3):
        raise ValueError(f"{channels} channels, where gray or RGB is needed")

    def read() -> tuple[np.ndarray, int]:
        planes, _, height, width, _ = page.shaped
        values = page.asarray(maxworkers=1).reshape(planes, height, width, -1)
        values = np.concatenate(list(values), axis=-1)
        if page.photometric == kinds.MINISWHITE:
            white = 1 if values.dtype.kind == "f" else 2**page.bitspersample - 1
            values[..., 0] = white - values[..., 0]
        return values, int(page.tags.valueof("Orientation", 1))

    return DeepImage((page.imagewidth, page.imagelength), read)


def read_png(file: BinaryIO) -> np.ndarray:
    file.seek(0)
    return np.atleast_3d(imagecodecs.png_decode(file.read()))


def from_pillow(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def to_eight_bits(values: np.ndarray, ranges: Ranges) -> tuple[np.ndarray, Extent]:
    """Returns uint8 [H, W] or [H, W, C], in which NaN is black, and the extent of the values."""
    is_float, has_alpha = values.dtype.kind == "f", values.shape[-1] in (2, 4)
    colour = values[..., : values.shape[-1] - has_alpha]
    finite = colour[np.isfinite(colour)] if is_float else colour.ravel()
    if not finite.size:
        raise ValueError("no pixel has a finite value")
    median = np.median(finite[:: 1 + finite.size // 100_000])
    extent = Extent(int(is_float), float(finite.min()), float(median), float(finite.max()))

    parts = [_scaled(colour, getattr(ranges, KINDS[extent.kind]))]
    if has_alpha:
        parts.append(_scaled(values[..., -1:], (0, 1 if is_float else np.iinfo(values.dtype).max)))
    eight_bits = np.concatenate(parts, axis=-1)
    return eight_bits[..., 0] if eight_bits.shape[-1] == 1 else eight_bits, extent


def fitting_range(kind: str, low: float, high: float) -> Range:
    """Returns the usual range that values from `low` to `high` fill, or else just their own.

    >>> fitting_range("integer_range", 12, 3900), fitting_range("integer_range", 29_000, 31_000)
    ((0.0, 4095.0), (29000.0, 31000.0))
    """
    white = next((white for white in _USUAL_WHITES[kind] if high <= white), None)
    if white and low >= 0 and (high - low >= white / 4 or low == high):
        return 0.0, float(white)
    return float(low), float(high if high > low else low + 1)


def _scaled(values: np.ndarray, black_and_white: Range) -> np.ndarray:
    black, white = black_and_white
    shares = (np.clip(values.astype(np.float32), black, white) - black) / (white - black)
    return np.rint(255 * np.nan_to_num(shares)).astype(np.uint8)
