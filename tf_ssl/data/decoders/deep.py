"""Images of more than 8 bits. Pillow clips them, or keeps only the top 8 bits of colour."""

from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from tf_ssl.data.spec import FULL_RANGES, Range, Ranges

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ONLY_RGB = "among gray or RGB images"
USUAL_WHITES = {
    "integer_range": [2**bits - 1 for bits in (8, 10, 12, 14, 16)],
    "float_range": [1, 255],
}
KINDS = tuple(USUAL_WHITES)
_VALUES_PER_BAND = 2**21  # large images are converted in bands of rows, to spare memory


class MoreBands(ValueError):
    """Reading the file as a photo would leave out some of its data."""


class DeepImage(NamedTuple):
    size: tuple[int, int]
    # Returns values [H, W, C] and the EXIF orientation. With C = 2 or 4, the last is alpha.
    read: Callable[[], tuple[np.ndarray, int]]
    no_data: float | None = None  # the value that the file declares for missing pixels


class Extent(NamedTuple):
    kind: int  # an index into KINDS
    low: float
    median: float
    high: float


def open_tiff(file: BinaryIO, refuse_bands: bool) -> DeepImage | None:
    """Returns the first page, if `file` is a gray or RGB TIFF of more than 8 bits.

    With `refuse_bands`, a TIFF of any depth is refused if that would leave out some of its data.
    """
    if file.read(4) not in TIFF_SIGNATURES:
        return None
    file.seek(0)
    tiff, kinds = tifffile.TiffFile(file), tifffile.PHOTOMETRIC
    page = tiff.pages.first
    is_gray = page.photometric in (kinds.MINISWHITE, kinds.MINISBLACK)
    colours = 1 if is_gray else 3 if page.photometric == kinds.RGB else None
    is_deep, channels = page.bitspersample > 8, page.samplesperpixel * page.imagedepth
    if not (colours and (is_deep or refuse_bands)):
        return None
    has_alpha = page.extrasamples in ((1,), (2,))
    if channels not in (colours + has_alpha, 3):
        raise MoreBands(f"{channels} channels or bands, {_ONLY_RGB}")
    if refuse_bands and is_gray and page.bitspersample > 1 and (count := _planes(tiff)) > 1:
        raise MoreBands(f"a stack of {count} channels or slices as pages, {_ONLY_RGB}")
    if not (is_deep or (is_gray and channels == 3)):  # Pillow cannot read three gray bands
        return None

    def read() -> tuple[np.ndarray, int]:
        planes, _, height, width, _ = page.shaped
        values = page.asarray(maxworkers=1, buffersize=2**24).reshape(planes, height, width, -1)
        values = values[0] if planes == 1 else np.moveaxis(values[..., 0], 0, -1)
        if page.photometric == kinds.MINISWHITE:
            white = 1 if values.dtype.kind == "f" else 2**page.bitspersample - 1
            np.subtract(white, values[..., 0], out=values[..., 0], casting="unsafe")
        if refuse_bands and has_alpha:
            check_is_alpha(values[..., -1])
        return values, int(page.tags.valueof("Orientation", 1))

    no_data = page.nodata if "GDAL_NODATA" in page.tags else None
    return DeepImage((page.imagewidth, page.imagelength), read, no_data)


def _planes(tiff: tifffile.TiffFile) -> int:
    """Counts the pages like the first. Previews and the levels of a pyramid are smaller."""
    first = tiff.pages.first
    is_repeated = any(page.shape == first.shape and not page.is_mask for page in tiff.pages[1:2])  # type: ignore[union-attr]
    return max(tiff.series[0].size // first.size, len(tiff.pages) if is_repeated else 1)


def check_is_alpha(band: np.ndarray) -> None:
    """Writers tag any fourth band as alpha. Real alpha is mostly opaque, where it is not clear."""
    opaque = 1 if band.dtype.kind == "f" else np.iinfo(band.dtype).max
    if 4 * np.count_nonzero(band == opaque) < np.count_nonzero(band):
        raise MoreBands(f"a further band that is no transparency, such as infrared, {_ONLY_RGB}")


def read_png(file: BinaryIO) -> np.ndarray:
    file.seek(0)
    return np.atleast_3d(imagecodecs.png_decode(file.read()))


def from_pillow(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def to_eight_bits(
    values: np.ndarray, ranges: Ranges, no_data: float | None
) -> tuple[np.ndarray, Extent | None]:
    """Returns uint8 [H, W] or [H, W, C], in which missing data is black, and the values' extent."""
    if values.dtype == np.uint8:
        return np.ascontiguousarray(values), None
    is_float, channels = values.dtype.kind == "f", values.shape[-1]
    has_alpha = channels in (2, 4)
    colour, kind = (
        values[..., : channels - has_alpha],
        "float_range" if is_float else "integer_range",
    )
    extent = Extent(int(is_float), *extent_of(colour, no_data))
    eight_bits = np.empty(values.shape, np.uint8)
    for rows, band in _bands(colour, no_data):
        black_and_white = getattr(ranges, kind) or FULL_RANGES[kind]
        eight_bits[rows, :, : colour.shape[-1]] = _scaled(band, black_and_white)
        if has_alpha:
            opaque = 1 if is_float else np.iinfo(values.dtype).max
            eight_bits[rows, :, -1] = _scaled(values[rows, :, -1].astype(np.float32), (0, opaque))
    return eight_bits[..., 0] if channels == 1 else eight_bits, extent


def fitting_range(kind: str, low: float, high: float) -> Range:
    """Returns the usual range that values from `low` to `high` fill, or else just their own.

    >>> fitting_range("integer_range", 12, 3900), fitting_range("integer_range", 29_000, 31_000)
    ((0.0, 4095.0), (29000.0, 31000.0))
    """
    white = next((white for white in USUAL_WHITES[kind] if high <= white), None)
    if white and low >= 0 and (high - low >= white / 4 or low == high):
        return 0.0, float(white)
    return float(low), float(high if high > low else low + 1)


def extent_of(values: np.ndarray, no_data: float | None) -> tuple[float, float, float]:
    """Returns the lowest, median and highest value, without hot pixels and marks for no data."""

    def extremes(low: float, high: float, opened: bool = False) -> tuple[float, float]:
        """Of the values from `low` to `high`; if `opened`, of those that fill a 2 x 2 square."""
        lowest, highest = np.float32(np.inf), np.float32(-np.inf)
        for _, band in _bands(values, no_data):
            dark = bright = np.where((low <= band) & (band <= high), band, np.nan)
            if opened:
                dark, bright = _over_squares(np.maximum, dark), _over_squares(np.minimum, bright)
            lowest = np.fmin.reduce(dark, None, initial=lowest)
            highest = np.fmax.reduce(bright, None, initial=highest)
        return float(lowest), float(highest)

    low, high = extremes(-(largest := float(np.finfo(np.float32).max)), largest)
    if low > high:
        raise ValueError("no pixel has a finite value")
    # A mark for no data is one value, farther from the others than they are from each other.
    ends = np.array([low, high], np.float32)
    inner_low, inner_high = extremes(*np.nextafter(ends, ends[::-1]))
    if (width := inner_high - inner_low) > 0:
        low = inner_low if inner_low - low > width else low
        high = inner_high if high - inner_high > width else high
    # Hot and dead pixels lie alone, and far beyond all that covers an area.
    dark, bright = extremes(low, high, opened=True)
    if (width := bright - dark) > 0 and (low < dark - 2 * width or high > bright + 2 * width):
        low, high = extremes(max(low, dark - 2 * width), min(high, bright + 2 * width))
    step = 1 + int((values.size / 100_000) ** 0.5)
    _, sample = next(_bands(values[::step, ::step], no_data))
    usual = sample[(low <= sample) & (sample <= high)]
    return low, float(np.median(usual)) if usual.size else low, high


def _over_squares(pick: np.ufunc, values: np.ndarray) -> np.ndarray:
    rows = pick(values[1:], values[:-1])
    return pick(rows[:, 1:], rows[:, :-1])


def _bands(values: np.ndarray, no_data: float | None) -> Iterator[tuple[slice, np.ndarray]]:
    """Yields some rows at a time as float32, with NaN for `no_data`."""
    count = max(_VALUES_PER_BAND // values[0].size, 2)
    for rows in (slice(top, top + count) for top in range(0, len(values), count)):
        with np.errstate(over="ignore"):
            band = values[rows].astype(np.float32)
        if no_data is not None:
            band[values[rows] == no_data] = np.nan
        yield rows, band


def _scaled(values: np.ndarray, black_and_white: Range) -> np.ndarray:
    black, white = black_and_white
    shares = (np.clip(values, black, white) - black) / (white - black)
    return np.rint(255 * np.nan_to_num(shares)).astype(np.uint8)
