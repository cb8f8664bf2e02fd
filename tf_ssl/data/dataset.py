"""Decoded images with their paths and labels."""

import dataclasses
from collections.abc import Iterator
from typing import Self

import numpy as np

from tf_ssl.data.sampling import Labels
from tf_ssl.data.spec import InputSpec
from tf_ssl.data.store import PixelStore

NO_LABEL = -1
_SMALLEST_STRATUM = 10


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Some of the images of one split."""

    store: PixelStore
    rows: np.ndarray  # in the store
    labels: np.ndarray  # indices into the source's class names, or NO_LABEL
    has_label_sets: bool = False  # if so, each class is a set of labels

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> Self:
        return dataclasses.replace(self, rows=self.rows[which], labels=self.labels[which])

    def __add__(self, other: Self) -> Self:
        """Joins two sets from one store."""
        rows, labels = np.append(self.rows, other.rows), np.append(self.labels, other.labels)
        return dataclasses.replace(self, rows=rows, labels=labels)

    @property
    def names(self) -> Iterator[str]:
        """Each image's path below the folder of its split."""
        return map(self.store.split.names.__getitem__, self.rows)

    @property
    def paths(self) -> Iterator[str]:
        return (self.store.split.root + name for name in self.names)

    @property
    def digests(self) -> np.ndarray:
        return self.store.records["digest"][self.rows]

    @property
    def fingerprints(self) -> np.ndarray:
        """They change with anything that is trained on, but the label."""
        return self.digests

    @property
    def identity(self) -> bytes:
        """Equal for sets of the same images, in the same order and with the same labels."""
        return self.fingerprints.tobytes() + self.labels.tobytes()

    @property
    def targets(self) -> Labels:
        return self.labels

    @property
    def thumbnails(self) -> np.ndarray:
        """Each of `centres` as 4 x 4 grays: uint8 [N, 16]."""
        return self.store.records["thumbnail"][self.rows]

    @property
    def strata(self) -> np.ndarray:
        """The labels, for sharing images out by class. Rare sets of labels count as one class."""
        if not self.has_label_sets:
            return self.labels
        _, places, counts = np.unique(self.labels, return_inverse=True, return_counts=True)
        is_rare = (counts[places] < _SMALLEST_STRATUM) & (self.labels != NO_LABEL)
        return np.where(is_rare, self.labels[is_rare].max(initial=0), self.labels)

    def differs_from(self, other: Self) -> np.ndarray:
        """Says for each pair whether more than its pixels tells it apart."""
        return np.zeros(len(self), bool)

    def decoded_for(self, spec: InputSpec) -> Self:
        """Returns the same images as another model sees them, but in the same ranges."""
        if (spec := spec.with_ranges(self.store.spec)).decoding == self.store.spec.decoding:
            return self
        store = self.store.part_at(self.rows, spec)
        return dataclasses.replace(self, store=store, rows=np.arange(len(self)))

    def labeled(self) -> Self:
        return self[self.labels != NO_LABEL]

    def sample(self, count: int, seed: int) -> Self:
        """Returns at most `count` images, chosen at random."""
        return self[np.sort(np.random.default_rng(seed).permutation(len(self))[:count])]

    def centres(self) -> np.ndarray:
        """Returns the images as uint8 [N, H, W, C]; if they are cropped, their middle squares."""
        return self.store.windows(self.rows, np.full(len(self), 0.5))

    def all_windows(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns evenly spaced windows that cover each recording, and how many each has."""
        spare = self.store.records["shape"][self.rows, 1].astype(int) - (
            width := self.store.shape[1]
        )
        counts = 1 + -(-spare // width)
        owners = np.repeat(np.arange(len(self)), counts)
        numbers = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        starts = numbers * spare[owners] // np.maximum(counts[owners] - 1, 1)
        return self.store.windows(self.rows[owners], (starts + 0.5) / (spare[owners] + 1)), counts

    def windows(self, indices: np.ndarray, places: np.ndarray) -> np.ndarray:
        """As `centres`, but cropped at `places` in [0, 1), so that training sees every part."""
        return self.store.windows(self.rows[indices], places)
