"""Embeds the labelled images and the unlabelled pool, for as long as there is time."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tf_ssl.analysis.propagation import can_tell_apart
from tf_ssl.core.budget import Budget
from tf_ssl.core.messages import progress_bar
from tf_ssl.data import sources, splits
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.groups import Groups
from tf_ssl.data.listing import Split
from tf_ssl.data.sampling import rank_in_class
from tf_ssl.runs.config import FrozenConfig
from tf_ssl.workflows.auto.networks import Network

_CHUNK, _DECODED_AT_ONCE, _LARGEST_POOL = 32, 128, 20_000
# Images that are embedded before any is turned; that show if they have an up; that are turned
# before the rest of the pool is embedded; and that are turned in all.
_BEFORE_TURNS, _TESTED, _FIRST_TURNS, _ALL_TURNS = 768, 64, 256, 992


@dataclasses.dataclass(frozen=True)
class Embedded:
    """Images from several stores, and their features in the same order."""

    parts: list[Dataset]
    features: np.ndarray

    def __len__(self) -> int:
        return len(self.features)

    @property
    def labels(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, int), *(part.labels for part in self.parts)])

    @property
    def digests(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.uint64), *(part.digests for part in self.parts)])

    def each(self, rows: Iterable[int]) -> list[Dataset]:
        """Returns a set of one image for each row."""
        places = [(part, i) for part in self.parts for i in range(len(part))]
        return [part[i : i + 1] for part, i in map(places.__getitem__, rows)]

    def only(self, is_kept: np.ndarray) -> "Embedded":
        masks = np.split(is_kept, np.cumsum([*map(len, self.parts)], dtype=int))
        parts = [part[mask] for part, mask in zip(self.parts, masks, strict=False)]
        return Embedded(parts, self.features[is_kept])


class Pool(NamedTuple):
    images: Embedded
    has_up: bool | None = None  # if that was tested
    turn_changes: np.ndarray | None = None  # of some images' features, if they have no up


class Embedder:
    """Each call embeds at least one chunk of images. `is_cut_short` says if any ran out of time."""

    def __init__(self, network: Network) -> None:
        self.network, self.is_cut_short, self.skipped = network, False, list[dict[str, str]]()
        self._turns_done = 0

    @property
    def _config(self) -> FrozenConfig:
        return self.network.config

    def labeled(self, sets: list[Dataset], budget: Budget) -> Embedded:
        """Takes the classes in turn, so that each has its share, and at least two images."""
        found = []
        for images in sets:
            rank = rank_in_class(images.labels, np.random.default_rng(self._config.seed))
            found.append(
                self._in_order(images[np.argsort(rank, kind="stable")], sum(rank < 2), budget)
            )
        return self._joined(found)

    def scored(self, images: Dataset, budget: Budget) -> Embedded:
        order = np.random.default_rng(self._config.seed).permutation(len(images))
        return self._in_order(images[order], 0, budget)

    def pool(self, split: Split, test: Dataset, groups: Groups, budget: Budget) -> Pool:
        """Decodes as it goes, and leaves out what would leak into `test`.

        The order does not depend on the labels, so a later round finds all of this in the cache.
        """
        total, chunks = min(split.size, _LARGEST_POOL), self._decoded(split, test, groups)
        first = self._within(budget, chunks, min(total, _BEFORE_TURNS), "unlabelled images")
        has_up, can_turn = (
            None,
            self._config.height == self._config.width and not self._config.is_sound,
        )
        if can_turn and len(first) >= _TESTED and budget.left > 0:
            turned = self._turned(first, _TESTED, budget)
            if len(turned) > _TESTED // 2:
                has_up = can_tell_apart(first.features[: len(turned)], turned)
        if has_up is False:
            self._turned(first, _FIRST_TURNS, budget)
        images = first
        if total > _BEFORE_TURNS and not self._is_over(budget):
            rest = self._within(budget, chunks, total - _BEFORE_TURNS, "unlabelled images")
            images = self._joined([first, rest])
        if has_up is not False:
            return Pool(images, has_up)
        turned = self._turned(images, _ALL_TURNS, budget)
        return Pool(images, False, turned - images.features[: len(turned)])

    def _decoded(self, split: Split, test: Dataset, groups: Groups) -> Iterator[Dataset]:
        order = np.random.default_rng(self._config.seed).permutation(split.size)[:_LARGEST_POOL]
        for start in range(0, len(order), _DECODED_AT_ONCE):
            part = split.part(order[start : start + _DECODED_AT_ONCE])
            images, skipped = sources.readable(part, self._config.input, self._config)
            self.skipped += skipped
            images = splits.apart_from(images, test, groups) if test and images else images
            yield from (images[i : i + _CHUNK] for i in range(0, part.size, _CHUNK))

    def _turned(self, images: Embedded, count: int, budget: Budget) -> np.ndarray:
        """What has been turned before costs no time, and so is always used."""
        embed, done = self.network.turned_features, self._turns_done
        turned = self._within(budget, iter(images.parts), count, "turned images", done, embed)
        self._turns_done = len(turned)
        return turned.features

    def _in_order(self, images: Dataset, fewest: int, budget: Budget) -> Embedded:
        chunks = (images[i : i + _CHUNK] for i in range(0, len(images), _CHUNK))
        features = self._within(budget, chunks, len(images), "labelled images", fewest).features
        return Embedded([images[: len(features)]], features)

    def _within(
        self,
        budget: Budget,
        chunks: Iterator[Dataset],
        total: int,
        kind: str,
        fewest: int = 0,
        embed: Callable[[Dataset], np.ndarray] | None = None,
    ) -> Embedded:
        found, done = list[Embedded](), 0
        with progress_bar(in_logs=total > 0, total=total, desc=f"Embedding {kind}") as bar:
            while done < total and (chunk := next(chunks, None)) is not None:
                found.append(Embedded([chunk], (embed or self.network.features)(chunk)))
                bar.update(min(_CHUNK, total - done))
                if fewest <= (done := done + _CHUNK) < total and self._is_over(budget):
                    break
        return self._joined(found)

    def _is_over(self, budget: Budget) -> bool:
        self.is_cut_short |= (is_over := budget.left <= 0)
        return is_over

    def _joined(self, sets: list[Embedded]) -> Embedded:
        nothing = np.zeros((0, self._config.feature_count), np.float32)
        parts = [part for each in sets for part in each.parts]
        return Embedded(parts, np.concatenate([nothing, *(each.features for each in sets)]))
