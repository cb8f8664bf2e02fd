"""What a source holds, before any of it is decoded."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

# Joins the labels of an image that has several. No name of a folder can hold it.
LABEL_SEPARATOR = "\0"

Encoded = Path | bytes | np.ndarray | Image.Image


class Annotation(NamedTuple):
    """Where an image's mask, boxes or depth map are."""

    path: str  # to name it by
    source: Callable[[tuple[int, int]], Any] | None  # reads it, given the upright image's size
    trouble: str = ""  # why there is none


class Split(NamedTuple):
    """Images that can be fetched by number, in any order."""

    root: str  # what comes before each name in a path
    origin: str  # names its place in the cache from any working directory; if empty, it has none
    names: Sequence[str]
    class_names: Sequence[str | None]
    fetch: Callable[[int], Encoded]
    stamp: Callable[[int], object]  # changes when the image does
    # If it is pooled from others: the name that an image had there, and that split's origin.
    home: Callable[[int], tuple[str, str]] | None = None
    annotation: Callable[[int], Annotation] | None = None
    is_files: bool = False  # if so, root and name make a path

    @property
    def size(self) -> int:
        return len(self.names)

    def part(self, rows: np.ndarray) -> "Split":
        """Returns the images at `rows`, with a place of their own in the cache."""
        chosen = rows.tolist()
        return self._replace(
            origin=self.origin and f"{self.origin}#{digest(rows.tobytes())}",
            names=[self.names[row] for row in chosen],
            class_names=[self.class_names[row] for row in chosen],
            fetch=lambda i: self.fetch(chosen[i]),
            stamp=lambda i: self.stamp(chosen[i]),
            home=lambda i: (
                self.home(chosen[i]) if self.home else (self.names[chosen[i]], self.origin)
            ),
            annotation=None,
        )


class Source(NamedTuple):
    name: str
    splits: dict[str, Split]  # "train", and perhaps "val" and "test"
    notes: Sequence[str] = ()  # to tell the user
    skipped: Sequence[dict[str, str]] = ()  # the path and reason of entries that name no image


def label_set(labels: Iterable[str]) -> str | None:
    """Returns one class name for all of an image's labels."""
    return LABEL_SEPARATOR.join(sorted(set(labels))) or None


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
