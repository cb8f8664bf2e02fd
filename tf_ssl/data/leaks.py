"""The one place that decides which images a model may not be scored on."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from tf_ssl.data import copies, files
from tf_ssl.data.groups import Groups
from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.settings import CacheSettings
from tf_ssl.data.store import PixelStore

ORIGINAL = np.dtype([("digest", "<u8"), ("thumbnail", "u1", 16)])


@dataclasses.dataclass(frozen=True)
class TrainedOn:
    """What is kept of the images whose labels a model has learned."""

    # Of their pixels.
    digests: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    # Of copies that were found at the time, which are then known even if the originals move.
    copies: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    groups: frozenset[str] = frozenset()
    group_by: str = ""  # the rule that named the groups
    # Those that are files. One is read again only if an image resembles its thumbnail.
    paths: Sequence[str] = ()
    originals: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, ORIGINAL))

    @classmethod
    def of(cls, images: ImageSet, groups: Groups, copies: ArrayLike = ()) -> Self:
        on_disk = images[: None if images.store.split.is_files else 0]
        originals = np.zeros(len(on_disk), ORIGINAL)
        originals["digest"], originals["thumbnail"] = on_disk.digests, on_disk.thumbnails
        return cls(
            np.unique(images.digests),
            np.array(copies, np.uint64),
            groups.present(images),
            groups.rule,
            [*map(os.path.abspath, on_disk.paths)],
            originals,
        )

    def __or__(self, other: Self) -> Self:
        return type(self)(
            np.union1d(self.digests, other.digests),
            np.union1d(self.copies, other.copies),
            self.groups | other.groups,
            other.group_by or self.group_by,
            [*self.paths, *other.paths],
            np.concatenate([self.originals, other.originals]),
        )


NOTHING = TrainedOn()


class Leaks(NamedTuple):
    """Says for each image why a score must leave it out. An image has at most one reason."""

    is_copy: np.ndarray  # of a training image; also resized or compressed again
    is_related: np.ndarray  # to one, by its group

    @property
    def any(self) -> np.ndarray:
        return self.is_copy | self.is_related


def find(
    images: ImageSet, groups: Groups, *training: ImageSet, before: TrainedOn = NOTHING
) -> Leaks:
    """Holds `images` against the sets in `training`, and against what was trained on `before`."""
    is_related = related(images, groups, *training, before=before)
    is_copy = np.isin(images.digests, np.union1d(before.digests, before.copies))
    for others in (*training, _lookalikes(images, before, training)):
        is_copy |= copies.among(images, others)
    return Leaks(is_copy & ~is_related, is_related)


def related(
    images: ImageSet, groups: Groups, *training: ImageSet, before: TrainedOn = NOTHING
) -> np.ndarray:
    """The half of `find` that needs no pixels."""
    others = images and before.groups.union(*map(groups.present, training))
    if not others or groups.are_generic(groups.present(images), others):
        return np.zeros(len(images), bool)
    return np.array([name in others for name in groups.names(images)])


def _lookalikes(images: ImageSet, before: TrainedOn, at_hand: Sequence[ImageSet]) -> ImageSet:
    """Reads the originals that may have a copy among `images`, unless they are `at_hand`."""
    rows = np.arange(len(before.paths))
    for others in at_hand:
        rows = rows[~np.isin(before.originals["digest"][rows], others.digests)]
    pairs = copies.candidates(images.thumbnails, before.originals["thumbnail"][rows])
    paths = [before.paths[row] for row in rows[np.unique(pairs[:, 1])]]
    split, like = files.split_of(Path(), paths, [None] * len(paths)), images.store
    store = PixelStore(split, like.side, like.ranges, CacheSettings(cache_gb=0))
    readable = np.setdiff1d(np.arange(len(paths)), list(store.failures))
    return ImageSet(store, readable, np.zeros_like(readable))
