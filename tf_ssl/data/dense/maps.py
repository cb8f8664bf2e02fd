"""Masks and depth maps: annotations with a value for each pixel."""

import collections
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from tf_ssl.data import decoding
from tf_ssl.data.decoding import UnreadableImage
from tf_ssl.data.dense.kind import Kind
from tf_ssl.data.dense.settings import DepthMapSettings, MaskSettings
from tf_ssl.data.dense.targets import NO_CLASS
from tf_ssl.data.dense.turning import Size, turned_map
from tf_ssl.errors import UsageError

_MOST_CLASSES, _MOST_IN_A_MASK, _WHITE = 1000, 64, 255
_RARE = 0.05  # share of the masks

Shares = dict[int, float]  # of a mask's pixels, by value


class Map(NamedTuple):
    values: np.ndarray  # [H, W]
    is_upright: bool  # for certain, as its own EXIF has turned it
    flaws: tuple[str, ...] = ()

    @classmethod
    def read(cls, source: Path | np.ndarray) -> Self:
        if isinstance(source, np.ndarray):
            return cls(source, False)
        values, orientation = decoding.read_values(source)
        return cls(turned_map(values, orientation), orientation != 1)

    @property
    def size(self) -> Size:
        return self.values.shape[1], self.values.shape[0]

    def turned(self, orientation: int, upright: Size) -> Self:
        return self._replace(values=turned_map(self.values, orientation))

    def content(self) -> bytes:
        return self.values.tobytes()


class Masks(Kind):
    """The truth is a class index for each pixel, or NO_CLASS."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._settings, self._is_told = MaskSettings.pick(values), "ignore_label" in values

    def read(self, source: Path) -> Map:
        mask = Map.read(source)
        if mask.values.dtype.kind == "f":
            raise UnreadableImage("fractions, where class numbers are needed")
        if (mask.values == self._settings.ignore_label).all():
            raise UnreadableImage("every pixel has the --ignore_label")
        return mask

    def gist(self, mask: Map) -> Shares:
        values, counts = np.unique(mask.values, return_counts=True)
        return dict(zip(values.tolist(), (counts / counts.sum()).tolist(), strict=True))

    def labels(self, gist: Shares) -> set[int]:
        return set(gist) - {self._settings.ignore_label}

    def learn(self, train: Mapping[str, Shares], others: Mapping[str, Shares]) -> list[str]:
        ignored, given = self._settings.ignore_label, self._settings.classes
        labels = [{k: self.labels(v) for k, v in each.items()} for each in (train, others)]
        present = sorted(set().union(*labels[0].values()))
        self._check_holds_classes(train, present, found := _found(*labels))
        names = _listed(given) if given else found
        if given and present[-1] == _WHITE and len(present) == len(names):  # as in 0 and 255
            names = dict(zip(present, names.values(), strict=True))
        names.pop(ignored, None)
        for path, values in (labels[0] | labels[1]).items():
            if strays := values - set(names):
                raise UsageError(
                    f"{path} holds the label {min(strays)}, which is none of the {len(names):,} "
                    f"classes from {min(names, default=0)} to {max(names, default=0)}. Mend the "
                    "mask, give that label as --ignore_label, or give the --classes."
                )
        if len(names) > _MOST_CLASSES:
            raise UsageError(f"Segmentation takes up to {_MOST_CLASSES:,} classes. Merge some.")
        self._values = sorted(names)
        shares = [sum(each.get(v, 0) for each in train.values()) / len(train) for v in self._values]
        self.facts = {"mask_values": self._values, "pixel_shares": shares}
        return [names[value] for value in self._values]

    def truth(self, mask: Map) -> np.ndarray:
        classes = np.searchsorted(self._values, mask.values).astype(np.int32)
        return np.where(mask.values == self._settings.ignore_label, NO_CLASS, classes)

    def target(self, truth: np.ndarray, own: Size, size: Size, canvas: Size) -> np.ndarray:
        return _laid_on(resized(truth, size), canvas, NO_CLASS).astype(np.int16)

    def _check_holds_classes(
        self, train: Mapping[str, Shares], present: list[int], usual: Collection[int]
    ) -> None:
        ignored, fullest = self._settings.ignore_label, max(train, key=lambda k: len(train[k]))
        if len(train[fullest]) > _MOST_IN_A_MASK and not self._settings.classes:
            raise UsageError(
                f"{fullest} holds {len(train[fullest]):,} values, as a mask with soft edges does. "
                "Save the masks with a class number for each pixel, or give the --classes."
            )
        has_ignored = any(ignored in values for values in train.values())
        are_shades = len(present) < 2 or max(usual, default=0) > 10 * len(usual)
        if has_ignored and are_shades and not self._is_told:
            raise UsageError(
                f"The masks hold {', '.join(map(str, present))} and {ignored}. If {ignored} "
                f"is a class, give --ignore_label=-1, and otherwise --ignore_label={ignored}."
            )
        if len(present) < 2:
            raise UsageError(
                f"Segmentation needs two classes, and the masks, such as {fullest}, hold one. "
                "Check them, and --ignore_label."
            )


class Depths(Kind):
    """The truth is metres for each pixel, or 0 where there is no reading."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._scale = DepthMapSettings.pick(values).depth_scale

    def read(self, source: Path | np.ndarray) -> Map:
        depth = Map.read(source)
        if (values := depth.values).dtype.itemsize == 1:
            raise UnreadableImage("8 bits, where 16 are needed")
        if values.dtype.kind != "f":  # sensors mark a miss with 0 or with the largest value
            values = np.where(values == 2**16 - 1, 0, values) / self._scale
        metres = np.where(np.isfinite(values) & (values > 0), values, 0).astype(np.float32)
        if not metres.any():
            raise UnreadableImage("no pixel has a valid depth")
        return depth._replace(values=metres)

    def gist(self, depth: Map) -> float:
        return float(np.median(depth.values[depth.values > 0]))

    def learn(self, train: Mapping[str, float], others: Mapping[str, float]) -> list[str]:
        self.facts = {"typical_depth": float(np.median(list(train.values())))}
        return []

    def truth(self, depth: Map) -> np.ndarray:
        return depth.values

    def target(self, truth: np.ndarray, own: Size, size: Size, canvas: Size) -> np.ndarray:
        return _laid_on(resized(truth, size), canvas, 0)


def resized(values: np.ndarray, size: Size) -> np.ndarray:
    """Takes the nearest of int32 or float32 `values`."""
    return np.asarray(Image.fromarray(values).resize(size, Image.Resampling.NEAREST))


def _laid_on(values: np.ndarray, canvas: Size, fill: int) -> np.ndarray:
    gaps = [(0, canvas[1] - values.shape[0]), (0, canvas[0] - values.shape[1])]
    return np.pad(values, gaps, constant_values=fill)


def _listed(classes: str) -> dict[int, str]:
    numbers = range(min(int(classes), _MOST_CLASSES + 2)) if classes.isdecimal() else ()
    return dict(enumerate(map(str, numbers) if numbers else map(str.strip, classes.split(","))))


def _found(train: Mapping[str, set[int]], others: Mapping[str, set[int]]) -> dict[int, str]:
    """Leaves out a rare value that stands apart above the rest: it is more likely a slip."""
    counts = collections.Counter(value for values in train.values() for value in values)
    rare = max(_RARE * len(train), len(train) > 2)
    highest = max((value for value, count in counts.items() if count > rare), default=0)
    while highest + 1 in counts:
        highest += 1
    everywhere = set(counts).union(*others.values())
    return {value: str(value) for value in everywhere if 0 <= value <= highest}
