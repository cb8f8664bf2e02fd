"""Decoded images with their paths and labels."""

import dataclasses
from typing import Self

import numpy as np

from tf_ssl.data.store import PixelStore

NO_LABEL = -1


@dataclasses.dataclass(frozen=True)
class ImageSet:
    store: PixelStore
    rows: np.ndarray  # in the store
    paths: np.ndarray
    labels: np.ndarray  # indices into the source's class names, or NO_LABEL

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> Self:
        return dataclasses.replace(
            self, rows=self.rows[which], paths=self.paths[which], labels=self.labels[which]
        )

    @property
    def digests(self) -> np.ndarray:
        return self.store.digests[self.rows]

    def without(self, other: Self) -> Self:
        """Leaves out the images that `other` has too, under any name."""
        return self[~np.isin(self.digests, other.digests)]

    def labeled(self) -> Self:
        return self[self.labels != NO_LABEL]

    def sample(self, count: int, seed: int) -> Self:
        """Returns at most `count` images, chosen at random."""
        return self[np.sort(np.random.default_rng(seed).permutation(len(self))[:count])]

    def centres(self) -> np.ndarray:
        """Returns the middle square of every image: uint8 [N, side, side, 3]."""
        return self.store.squares(self.rows, np.full(len(self), 0.5))

    def windows(self, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns a random square of each image named, so that training sees all of it."""
        return self.store.squares(self.rows[indices], rng.random(len(indices)))
