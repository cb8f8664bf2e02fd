"""Decoded images in a temporary file, so that memory does not grow with their number."""

import array
import hashlib
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tf_ssl.errors import UsageError


class PixelStore:
    """Images whose shorter side is `side`, read back as squares."""

    def __init__(self, images: Iterable[np.ndarray], side: int, folder: Path) -> None:
        sizes = array.array("q")
        digests = bytearray()
        try:
            with tempfile.TemporaryFile(dir=folder) as file:  # nameless: no crash leaves it behind
                for image in images:
                    file.write(content := image.tobytes())
                    digests += hashlib.blake2b(content, digest_size=8).digest()
                    sizes.extend(image.shape[:2])
                file.flush()
                self._pixels = np.asarray(np.memmap(file, np.uint8, "r") if sizes else [])
        except OSError as error:
            raise UsageError(
                f"Cannot keep the decoded images in {folder}: {error.strerror}. "
                "Put --run_dir on a disk with room, or lower --image_size."
            ) from error
        self.side = side
        self.digests = np.frombuffer(digests, "<u8")  # equal for equal pixels
        self._sizes = np.array(sizes).reshape(-1, 2)
        self._starts = np.concatenate([[0], np.cumsum(3 * self._sizes.prod(axis=1))])
        self._all_square = bool((self._sizes == side).all())

    def squares(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Returns [B, side, side, 3], cut at `places` in [0, 1) along each longer side."""
        side = self.side
        if self._all_square:
            return self._pixels.reshape(-1, side, side, 3)[rows]
        corners = (places[:, None] * (self._sizes[rows] - side + 1)).astype(int)
        squares = np.empty((len(rows), side, side, 3), np.uint8)
        for square, row, (top, left) in zip(squares, rows, corners, strict=True):
            flat = self._pixels[self._starts[row] : self._starts[row + 1]]
            square[:] = flat.reshape(*self._sizes[row], 3)[top : top + side, left : left + side]
        return squares
