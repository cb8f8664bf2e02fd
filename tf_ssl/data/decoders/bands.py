"""Images of any number of channels: satellite bands, microscope stacks and NumPy arrays."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import tifffile
from PIL import Image

from tf_ssl.data.decoders import deep
from tf_ssl.data.spec import MOST_CHANNELS, MOST_PIXELS, InputSpec, Range

_NUMPY_SIGNATURE = b"\x93NUMPY"
_MOST_VALUES = MOST_PIXELS // 2  # over all channels; each takes four bytes, several times


def read(file: BinaryIO) -> np.ndarray | None:
    """Returns a TIFF or .npy file as float32 [H, W, C] with NaN for no data; or None for others."""
    signature = file.read(len(_NUMPY_SIGNATURE))
    file.seek(0)
    if signature == _NUMPY_SIGNATURE:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        header = (
            np.lib.format.read_array_header_1_0
            if is_first_version
            else np.lib.format.read_array_header_2_0
        )
        _check_size(header(file)[0])
        file.seek(0)
        return from_array(np.load(file, allow_pickle=False))
    return _read_tiff(tifffile.TiffFile(file)) if signature[:4] in deep.TIFF_SIGNATURES else None


def from_array(array: np.ndarray) -> np.ndarray:
    """The channels are the last axis, unless the first is shorter."""
    if array.ndim not in (2, 3) or array.dtype.kind not in "buif" or not array.size:
        raise ValueError(
            f"an array of shape {array.shape} and type {array.dtype}, which is no image"
        )
    is_first = (
        array.ndim == 3 and array.shape[0] < array.shape[2] and array.shape[0] <= array.shape[1]
    )
    return _checked(np.moveaxis(array, 0, -1) if is_first else np.atleast_3d(array))


def extents(values: np.ndarray) -> np.ndarray:
    """Returns each channel's lowest and highest value, [C, 2], without hot pixels and no data."""
    found = np.full((values.shape[-1], 2), np.nan)
    for channel in range(values.shape[-1]):
        with contextlib.suppress(ValueError):  # it has no data at all
            found[channel] = deep.extent_of(values[..., channel, None], None)[::2]
    return found


def fitting_ranges(extents_nc2: np.ndarray) -> tuple[Range, ...]:
    """Returns a range for each channel that all but the most extreme few files lie within."""
    ranges = []
    for extents_n2 in extents_nc2.swapaxes(0, 1):
        lows, highs = extents_n2[np.isfinite(extents_n2[:, 0])].T
        if (lows < highs).any():  # a tile may hold nothing but a mark for no data
            lows, highs = lows[lows < highs], highs[lows < highs]
        low = float(np.quantile(lows, 0.02, method="lower")) if len(lows) else 0.0
        high = float(np.quantile(highs, 0.98, method="higher")) if len(lows) else 0.0
        ranges.append((low, high if high > low else low + max(abs(low), 1)))
    return tuple(ranges)


def to_pixels(values: np.ndarray, spec: InputSpec) -> np.ndarray:
    """Picks the channels, and maps each one's range to 0-255. Missing data is black."""
    if values.shape[-1] != spec.file_channels:
        raise ValueError(f"{values.shape[-1]} channels, where the others have {spec.file_channels}")
    black, white = np.array(spec.channel_ranges, np.float32).T
    shares = (values[..., spec.channel_indices] - black) / (white - black)
    if np.mean(shares > 2) > 0.5:
        raise ValueError("most values are far above the ranges of the run's channels")
    return np.rint(255 * np.nan_to_num(shares).clip(0, 1)).astype(np.uint8)


def resized(pixels: np.ndarray, size: Any, box: Any = None) -> np.ndarray:
    """Resizes each channel of uint8 [H, W, C], or its `box`, to a width and height."""
    planes = (Image.fromarray(pixels[..., channel]) for channel in range(pixels.shape[-1]))
    return np.dstack([np.asarray(x.resize(size, Image.Resampling.BICUBIC, box)) for x in planes])


def _read_tiff(tiff: tifffile.TiffFile) -> np.ndarray:
    series, page = tiff.series[0], tiff.pages.first
    alike = [
        each for each in tiff.series if each.shape == series.shape and not each.keyframe.is_mask
    ]
    _check_size((len(alike), *series.shape))
    sizes = dict(zip(series.axes, series.shape, strict=True))
    if sizes.get("C", 1) * sizes.get("S", 1) > 1 and sizes.get("Z", 1) * sizes.get("T", 1) > 1:
        raise ValueError("channels at several depths or times; save one of them, or a projection")
    if len(alike) == 1 and series.axes == "QYX":  # an array that was saved without naming its axes
        return from_array(series.asarray(maxworkers=1))
    places = [1 + series.axes.index(axis) for axis in "YX"]
    stored = np.moveaxis(np.stack([each.asarray(maxworkers=1) for each in alike]), places, (0, 1))
    values = _checked(stored := stored.reshape(*stored.shape[:2], -1))
    if "GDAL_NODATA" in page.tags:
        values[stored == page.nodata] = np.nan
    return values


def _check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > _MOST_VALUES:
        raise ValueError(f"more than the limit of {_MOST_VALUES:,} values")


def _checked(values: np.ndarray) -> np.ndarray:
    if values.shape[-1] > MOST_CHANNELS:
        raise ValueError(f"{values.shape[-1]} channels or slices, and the limit is {MOST_CHANNELS}")
    with np.errstate(over="ignore"):
        return values.astype(np.float32)
