"""Chooses images, with NumPy alone."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# Class indices; or a function from indices of images to their masks, boxes or depth maps.
Labels = np.ndarray | Callable[[np.ndarray], np.ndarray]


class Order:
    """Says which of `count` images each step takes. Each epoch has an order of its own."""

    def __init__(self, seed: int, count: int, batch_size: int, shuffle: bool = True) -> None:
        self._batch_size, self._steps_per_epoch = batch_size, max(count // batch_size, 1)

        def of_epoch(epoch: int) -> np.ndarray:
            shuffled = np.random.default_rng([seed, 0, epoch]).permutation(count)
            return shuffled if shuffle else np.arange(count)

        self._of_epoch = functools.lru_cache(maxsize=1)(of_epoch)

    def rows(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self._steps_per_epoch)
        places = position * self._batch_size + np.arange(self._batch_size)
        return self._of_epoch(epoch).take(places, mode="wrap")


def rank_in_class(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Numbers each class's images from 0 in random order; `rank < n` picks n of each class."""
    order = np.lexsort((rng.random(len(labels)), labels))
    ranks = np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


class Episode(NamedTuple):
    ways: int
    shots: int
    queries: int

    @property
    def size(self) -> int:
        return self.ways * (self.shots + self.queries)


class Episodes:
    """Says which images each step takes: episode by episode, class by class, support first.

    A class needs more images than `shots`. If it has too few for its queries, they repeat. With
    `groups`, no query shares a group with its support, wherever the class can spare one.
    """

    def __init__(
        self,
        seed: int,
        labels: np.ndarray,
        episode: Episode,
        batch_size: int,
        groups: np.ndarray | None = None,
    ) -> None:
        self._seed, self._episode, self._groups = seed, episode, groups
        self._per_step, remainder = divmod(batch_size, episode.size)
        if remainder:
            raise ValueError(
                f"`batch_size` must be a multiple of an episode's {episode.size} images. "
                f"Received: batch_size={batch_size}."
            )
        order = np.argsort(labels.ravel(), kind="stable")
        members = np.split(order, np.unique(labels, return_counts=True)[1].cumsum()[:-1])
        self._members = [rows for rows in members if len(rows) > episode.shots]
        if len(self._members) < episode.ways:
            raise ValueError(
                f"Episodes need {episode.ways} classes with more than {episode.shots} images. "
                f"Received: {len(self._members)}."
            )

    def rows(self, step: int) -> np.ndarray:
        rng, count = np.random.default_rng([self._seed, 2, step]), len(self._members)
        episodes = [
            rng.choice(count, self._episode.ways, replace=False) for _ in range(self._per_step)
        ]
        return np.concatenate([self._draw(self._members[i], rng) for i in np.ravel(episodes)])

    def _draw(self, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        _, shots, queries = self._episode
        rows = rng.permutation(members)
        others = rows[shots:]
        if self._groups is not None and (spare := can_be_spared(self._groups[rows], shots)).any():
            is_spared = self._groups[rows] == self._groups[rows[spare][-1]]  # to draw queries from
            rows = rows[~is_spared][:shots]
            others = rng.permutation(members[~np.isin(self._groups[members], self._groups[rows])])
        return np.concatenate([rows[:shots], np.resize(others, queries)])


def can_be_spared(groups: np.ndarray, shots: int) -> np.ndarray:
    """Says for each image of a class whether `shots` others lie outside its group."""
    _, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return len(groups) - sizes[places] >= shots


def long_tail(largest: int, classes: int, ratio: float) -> np.ndarray:
    """Returns class sizes that fall by a constant factor, as in the long-tailed CIFAR sets.

    >>> long_tail(5000, 10, 100).tolist()
    [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50]
    """
    sizes = largest / ratio ** (np.arange(classes) / (classes - 1))
    return np.maximum(np.floor(sizes + 1e-9), 1).astype(int)
