"""Decides which images are trained on and which are held out."""

from typing import NamedTuple

import numpy as np

from tf_ssl.data.image_set import NO_LABEL, ImageSet
from tf_ssl.data.sources import Decoded

_MOST_HELD_OUT = 5000


class Parts(NamedTuple):
    train: ImageSet
    validation: ImageSet  # labelled; may be empty
    test: ImageSet  # likewise
    copies: int  # of training images, left out of the two

    def describe_scored(self, count: int) -> str:
        """Names `count` images of the final score: test if there are any, else validation."""
        is_leak = not (self.test or self.validation).without(self.train)
        kind = "copies of training" if is_leak else "test" if self.test else "held-out"
        return f"{count:,} {kind} images"


def partition(data: Decoded, share: float, seed: int, *, needs_validation: bool = False) -> Parts:
    """Returns the source's own splits; if those leave nothing to score on, holds out `share`."""
    train = data.splits["train"]
    validation, test = (data.splits.get(name, train[:0]).labeled() for name in ("val", "test"))
    if not validation and (needs_validation or not test):
        train, validation = hold_out(train, share, seed)
    # If nothing else is left the copies stay, and the score says what it rests on.
    clean = [images.without(train) or images for images in (validation, test)]
    return Parts(train, clean[0], clean[1], len(validation) + len(test) - sum(map(len, clean)))


def hold_out(images: ImageSet, share: float, seed: int) -> tuple[ImageSet, ImageSet]:
    """Splits off `share` of each class: at least one image, and never its only one."""
    labeled = images.labels != NO_LABEL
    share = min(share, _MOST_HELD_OUT / max(labeled.sum(), 1))
    counts = np.bincount(images.labels[labeled], minlength=1)
    quota = np.minimum(np.maximum(np.round(share * counts), 1), counts - 1)
    ranks = rank_in_class(images.labels, np.random.default_rng(seed))
    held = labeled & (ranks < quota[images.labels])
    return images[~held], images[held]


def per_class(images: ImageSet, count: int, seed: int) -> ImageSet:
    """Returns `count` images of each class; at one seed, a smaller set lies within a larger."""
    return images[rank_in_class(images.labels, np.random.default_rng([seed, 1])) < count]


def rank_in_class(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Numbers each class's images from 0 in random order; `rank < n` picks n of each class."""
    order = np.lexsort((rng.random(len(labels)), labels))
    ranks = np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks
