"""Serves annotated images: whole to be scored, and on one canvas to be trained on."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.data.annotations.kind import Kind
from tf_ssl.data.annotations.turning import Size
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.decoders import decoding
from tf_ssl.data.store import POOL, PixelStore

_BYTES_KEPT = 2e9  # of examples in memory; the others are decoded each time


class Seen(NamedTuple):
    """What is kept of an annotation."""

    size: Size  # of the upright image
    gist: Any
    digest: int
    flaws: tuple[str, ...]


class Examples(NamedTuple):
    """The annotations of a store's images, by row."""

    store: PixelStore
    kind: Kind
    read: Callable[[int], Any]
    seen: Mapping[int, Seen]

    def truth(self, row: int) -> np.ndarray:
        return self.kind.truth(self._unchanged(row, self.read))

    def pixels(self, row: int, size: Size | None = None) -> np.ndarray:
        split, spec = self.store.split, self.store.spec
        return self._unchanged(row, lambda _: decoding.read_whole(split.fetch(row), size, spec))

    def _unchanged(self, row: int, read: Callable[[int], Any]) -> Any:
        try:
            return read(row)
        except decoding.UnreadableImage as error:
            raise UsageError(
                f"{self.store.split.root}{self.store.split.names[row]} or its annotation changed "
                f"while in use: {error}. Put it back, and start again."
            ) from error


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnnotatedSet(Dataset):
    """All its labels are 0. The store's small squares serve to find copies."""

    examples: Examples
    example: Any = None  # from a row to its image and target: see `on_canvas`

    @property
    def fingerprints(self) -> np.ndarray:
        return self.digests ^ np.array([each.digest for each in self._seen], np.uint64)

    @property
    def targets(self) -> Callable[[np.ndarray], np.ndarray]:
        return functools.partial(self._stacked, 1)

    @property
    def labels_of_each(self) -> list[set[Any]]:
        return [self.examples.kind.labels(each.gist) for each in self._seen]

    @property
    def classes(self) -> set[Any]:
        return set().union(*self.labels_of_each)

    def differs_from(self, other: Any) -> np.ndarray:
        """A fixed camera's frames can differ in one small object, which their annotations show."""
        pairs = zip(self._seen, other._seen, strict=True)
        return np.array([a.size == b.size and a.digest != b.digest for a, b in pairs])

    def windows(self, indices: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self._stacked(0, indices)

    def on_canvas(self, longer_side: int) -> Self:
        """Returns the set, with each image scaled and laid on a black canvas that fits them all."""
        examples = self.examples
        sizes = {row: scaled(examples.seen[row].size, longer_side) for row in self.rows.tolist()}
        width, height = map(max, zip(*sizes.values(), strict=True))

        @functools.lru_cache(int(_BYTES_KEPT / (7 * width * height)))
        def example(row: int) -> tuple[np.ndarray, np.ndarray]:
            size, truth = sizes[row], examples.truth(row)
            gaps = [(0, height - size[1]), (0, width - size[0]), (0, 0)]
            target = examples.kind.target(truth, examples.seen[row].size, size, (width, height))
            return np.pad(examples.pixels(row, size), gaps), target

        return dataclasses.replace(self, example=example)

    @property
    def _seen(self) -> list[Seen]:
        return [self.examples.seen[row] for row in self.rows.tolist()]

    def _stacked(self, part: int, indices: np.ndarray) -> np.ndarray:
        return np.stack(
            [each[part] for each in POOL.map(self.example, self.rows[indices].tolist())]
        )


def scaled(size: Size, longer_side: int) -> Size:
    """
    >>> scaled((640, 480), 320)
    (320, 240)
    """
    width, height = (max(round(side * longer_side / max(size)), 1) for side in size)
    return width, height
