"""The one place that decides which images a model may not be scored on."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from tf_ssl.data.dataset import Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.data.layouts import files
from tf_ssl.data.spec import CacheSettings
from tf_ssl.data.store import PixelStore

ORIGINAL = np.dtype([("digest", "<u8"), ("thumbnail", "u1", 16)])
_CANDIDATES = 3
_PIXELS_PER_CHUNK = 2**20
# In levels of 255. JPEG keeps brightness far better than colour.
_THUMBNAIL_TOLERANCE, _BRIGHTNESS_TOLERANCE, _COLOUR_TOLERANCE = 4, 8, 40
_NOISE_TOLERANCE = 0.25  # of the image's own contrast
_BRIGHTNESS = np.array([0.299, 0.587, 0.114], np.float32)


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
    def of(cls, images: Dataset, groups: Groups, copies: ArrayLike = ()) -> Self:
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


def find(images: Dataset, groups: Groups, *training: Dataset, before: TrainedOn = NOTHING) -> Leaks:
    """Holds `images` against the sets in `training`, and against what was trained on `before`."""
    is_related = related(images, groups, *training, before=before)
    is_copy = np.isin(images.digests, np.union1d(before.digests, before.copies))
    for others in (*training, _lookalikes(images, before, training)):
        is_copy |= has_copy_in(images, others)
    return Leaks(is_copy & ~is_related, is_related)


def in_split(
    splits: Mapping[str, Dataset],
    name: str,
    before: TrainedOn,
    classes: Collection[str],
    group_by: str | None = None,
) -> Leaks:
    """Applies the rules of a fitted model's own score, wherever its training images lie now."""
    images, train = splits[name], splits["train"]
    is_trained_on = np.isin(train.digests, before.digests)
    # If these are the model's own splits, the groups that validated it are left out as well.
    training = train if name != "train" and is_trained_on.any() else train[is_trained_on]
    groups = Groups(group_by or before.group_by or "none", classes, lenient=group_by is None)
    is_related = related(images, groups, training, before=before)
    is_copy = find(images, Groups("none"), train[is_trained_on], before=before).any
    return Leaks(is_copy & ~is_related, is_related)


def related(
    images: Dataset, groups: Groups, *training: Dataset, before: TrainedOn = NOTHING
) -> np.ndarray:
    """The half of `find` that needs no pixels."""
    others = images and before.groups.union(*map(groups.present, training))
    if not others or groups.are_generic(groups.present(images), others):
        return np.zeros(len(images), bool)
    return np.array([name in others for name in groups.names(images)])


def _lookalikes(images: Dataset, before: TrainedOn, at_hand: Sequence[Dataset]) -> Dataset:
    """Reads the originals that may have a copy among `images`, unless they are `at_hand`."""
    rows = np.arange(len(before.paths))
    for others in at_hand:
        rows = rows[~np.isin(before.originals["digest"][rows], others.digests)]
    pairs = _candidates(images.thumbnails, before.originals["thumbnail"][rows])
    paths = [before.paths[row] for row in rows[np.unique(pairs[:, 1])]]
    split, like = files.split_of(Path(), paths, [None] * len(paths)), images.store
    store = PixelStore(split, like.spec, CacheSettings(cache_gb=0))
    readable = np.setdiff1d(np.arange(len(paths)), list(store.failures))
    return Dataset(store, readable, np.zeros_like(readable))


def has_copy_in(images: Dataset, others: Dataset) -> np.ndarray:
    """Says for each of `images` whether `others` has a copy of it, under any name."""
    found = np.isin(images.digests, others.digests)
    rows = np.flatnonzero(~found)
    pairs = _candidates(images[rows].thumbnails, others.thumbnails)
    step = max(_PIXELS_PER_CHUNK // images.store.side**2, 1)
    for chunk in (pairs[start : start + step] for start in range(0, len(pairs), step)):
        own, other = rows[chunk[:, 0]], chunk[:, 1]
        is_alike = _look_the_same(images[own].centres(), others[other].centres())
        found[own[is_alike & ~images[own].differs_from(others[other])]] = True
    return found


def _candidates(thumbnails: np.ndarray, others: np.ndarray) -> np.ndarray:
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
    rows, columns = first.shape[1] // 4, first.shape[2] // 4
    by_block = difference[:, : 4 * rows, : 4 * columns].reshape(len(first), rows, 4, columns, 4, -1)
    count = first.shape[-1]
    brightness = _BRIGHTNESS if count == 3 else np.full(count, 1 / count, np.float32)
    # Bands are not compressed as colours are, and one of them may be all that differs.
    tolerance = _COLOUR_TOLERANCE if count == 3 else _BRIGHTNESS_TOLERANCE
    block_means = by_block.mean(axis=(2, 4))
    noise = np.sqrt(np.square(difference @ brightness).mean(axis=(1, 2)))
    return (
        (np.abs(block_means @ brightness).max(axis=(1, 2)) <= _BRIGHTNESS_TOLERANCE)
        & (np.abs(block_means).max(axis=(1, 2, 3)) <= tolerance)
        & (noise <= _NOISE_TOLERANCE * (first @ brightness).std(axis=(1, 2)))
    )
