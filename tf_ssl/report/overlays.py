"""Draws masks, boxes and depth maps. Class names stay out of the pixels."""

import matplotlib as mpl
import numpy as np
from PIL import Image, ImageDraw

from tf_ssl.data.annotations import maps
from tf_ssl.data.annotations.objects import PLAIN
from tf_ssl.data.annotations.turning import Size

_TAB20 = mpl.color_sequences["tab20"]
_COLOURS = (255 * np.array([*_TAB20[::2], *_TAB20[1::2]])).round().astype(np.uint8)


def colours(classes: np.ndarray | int) -> np.ndarray:
    return _COLOURS[np.asarray(classes) % len(_COLOURS)]


def mask(pixels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Pixels without a class are black."""
    classes = maps.resized(classes.astype(np.int32), _size(pixels))
    blend = (0.3 * pixels + 0.7 * colours(classes)).astype(np.uint8)
    return blend * (classes >= 0)[..., None]


def depth(pixels: np.ndarray, metres: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Runs from yellow at the truth's nearest to purple at its farthest; black is no reading."""
    scale = mpl.colors.Normalize(*np.percentile(truth[truth > 0], (1, 99)))
    metres = maps.resized(metres, _size(pixels))
    return mpl.colormaps["viridis_r"](scale(metres), bytes=True)[..., :3] * (metres > 0)[..., None]


def boxes(pixels: np.ndarray, rows: np.ndarray, own: Size) -> np.ndarray:
    """`rows` are (left, top, right, bottom, class, kind) in an image of the size `own`."""
    image = Image.fromarray(pixels)
    scale, draw = np.divide(image.size * 2, own * 2), ImageDraw.Draw(image)
    for row in rows:
        colour, width = tuple(colours(int(row[4])).tolist()), 2 if row[5] == PLAIN else 1
        draw.rectangle((row[:4] * scale).tolist(), outline=colour, width=width)
    return np.asarray(image)


def _size(pixels: np.ndarray) -> Size:
    return pixels.shape[1], pixels.shape[0]
