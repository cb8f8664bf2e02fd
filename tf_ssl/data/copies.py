"""Finds images that are copies of others, also resized or compressed again."""

import numpy as np
from scipy.spatial import KDTree

from tf_ssl.data.image_set import ImageSet

_CANDIDATES = 3
_PIXELS_PER_CHUNK = 2**20
# In levels of 255. JPEG keeps brightness far better than colour.
_THUMBNAIL_TOLERANCE, _BRIGHTNESS_TOLERANCE, _COLOUR_TOLERANCE = 4, 8, 40
_NOISE_TOLERANCE = 0.25  # of the image's own contrast
_BRIGHTNESS = np.array([0.299, 0.587, 0.114], np.float32)


def among(images: ImageSet, others: ImageSet) -> np.ndarray:
    """Says for each of `images` whether `others` has a copy of it, under any name."""
    found = np.isin(images.digests, others.digests)
    rows = np.flatnonzero(~found)
    pairs = candidates(images[rows].thumbnails, others.thumbnails)
    step = max(_PIXELS_PER_CHUNK // images.store.side**2, 1)
    for chunk in (pairs[start : start + step] for start in range(0, len(pairs), step)):
        own, other = rows[chunk[:, 0]], chunk[:, 1]
        is_alike = _look_the_same(images[own].centres(), others[other].centres())
        found[own[is_alike & ~images[own].differs_from(others[other])]] = True
    return found


def candidates(thumbnails: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Returns the pairs of rows, [P, 2], that are close enough to be worth a look at the pixels."""
    if not (len(thumbnails) and len(others)):
        return np.zeros((0, 2), int)
    _, nearest = KDTree(others, balanced_tree=False).query(
        thumbnails, _CANDIDATES, p=np.inf, distance_upper_bound=_THUMBNAIL_TOLERANCE + 0.5
    )
    rows, places = np.nonzero(nearest < len(others))
    return np.column_stack([rows, nearest[rows, places]])


def _look_the_same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Allows the faint noise of compression everywhere, and a real difference nowhere."""
    difference = first.astype(np.float32) - second
    blocks = first.shape[1] // 4
    by_block = difference[:, : 4 * blocks, : 4 * blocks].reshape(-1, blocks, 4, blocks, 4, 3)
    block_means = by_block.mean(axis=(2, 4))
    noise = np.sqrt(np.square(difference @ _BRIGHTNESS).mean(axis=(1, 2)))
    return (
        (np.abs(block_means @ _BRIGHTNESS).max(axis=(1, 2)) <= _BRIGHTNESS_TOLERANCE)
        & (np.abs(block_means).max(axis=(1, 2, 3)) <= _COLOUR_TOLERANCE)
        & (noise <= _NOISE_TOLERANCE * (first @ _BRIGHTNESS).std(axis=(1, 2)))
    )
