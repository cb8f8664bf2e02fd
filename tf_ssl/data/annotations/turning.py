"""EXIF's eight orientations, for arrays and boxes."""

import numpy as np

Size = tuple[int, int]  # width, height


def turned_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if _steps(orientation)[0] else size


def turned_map(values: np.ndarray, orientation: int) -> np.ndarray:
    transposes, mirrors, upends = _steps(orientation)
    return (values.T if transposes else values)[:: -1 if upends else 1, :: -1 if mirrors else 1]


def turned_boxes(corners: np.ndarray, orientation: int, upright: Size) -> np.ndarray:
    transposes, *flips = _steps(orientation)
    points = corners.reshape(-1, 2, 2)[:, :, :: -1 if transposes else 1]
    return np.sort(np.where(flips, upright - points, points), axis=1).reshape(-1, 4)


def _steps(orientation: int) -> tuple[bool, bool, bool]:
    """Whether to transpose, then to mirror left and right, and top and bottom."""
    return orientation in (5, 6, 7, 8), orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)
