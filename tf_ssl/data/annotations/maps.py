"""Masks and depth maps: annotations with a value for each pixel."""

import collections
import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import names_text
from tf_ssl.data.annotations.kind import NO_CLASS, Kind
from tf_ssl.data.annotations.objects import Boxes
from tf_ssl.data.annotations.settings import DepthMapSettings, MaskSettings
from tf_ssl.data.annotations.turning import Size, turned_map
from tf_ssl.data.decoders import decoding
from tf_ssl.data.decoders.decoding import UnreadableImage
from tf_ssl.data.layouts import files, layout

_MOST_CLASSES, _MOST_IN_A_MASK, _WHITE = 1000, 64, 255
_VOID = ("void", "ignore", "ignored", "unlabeled", "unlabelled")
_VOC_BOUNDARY = (224, 224, 192)
_LEGEND = re.compile(r"(^|/)[^/]*(label|class|colou?r)[^/]*\.(txt|csv)$", re.IGNORECASE)
_RARE = 0.05  # share of the masks

Shares = dict[Any, float]  # of a mask's pixels, by value or by the name of their class


Colour = tuple[int, ...]


class Map(NamedTuple):
    values: np.ndarray  # [H, W]
    is_upright: bool  # for certain, as its own EXIF has turned it
    flaws: tuple[str, ...] = ()
    names: Sequence[str] = ()  # of the values from 0, if the files say; others have no class

    @classmethod
    def read(cls, source: Path | bytes, legend: Mapping[Colour, str] | None = None) -> Self:
        values, orientation = decoding.read_values(source)
        names = [name for name in (legend or {}).values() if name.lower() not in _VOID]
        if legend:
            values = _by_legend(np.atleast_3d(values), legend, names)
        elif values.ndim == 3:
            raise UnreadableImage("colours, and no label map such as labelmap.txt to explain them")
        return cls(turned_map(values, orientation), orientation != 1, names=names)

    @classmethod
    def drawn(cls, boxes: Boxes, upright: Size) -> Self:
        """Fills the outlines, the smaller over the larger. Crowds are filled like any other."""
        (width, height), names = boxes.size or upright, ["background", *boxes.class_names]
        if not all(box.outline for box in boxes.boxes):
            raise UnreadableImage("a box without an outline, where masks need polygons")
        values = np.zeros((height, width), np.int32)
        for code, box in sorted(
            ((_encoded(box.outline, height, width), box) for box in boxes.boxes),
            key=lambda each: -int(coco_mask.area(each[0])),
        ):
            values[coco_mask.decode(code) > 0] = names.index(box.name)
        return cls(values, boxes.is_upright, boxes.flaws, names)

    @property
    def size(self) -> Size:
        return self.values.shape[1], self.values.shape[0]

    def turned(self, orientation: int, upright: Size) -> Self:
        return self._replace(values=turned_map(self.values, orientation))

    def content(self) -> bytes:
        return self.values.tobytes()


class Masks(Kind):
    """The truth is a class index for each pixel, or NO_CLASS."""

    def __init__(self, settings: MaskSettings) -> None:
        self._is_told = settings.ignore_label is not None
        self._settings = settings if self._is_told else settings.replace(ignore_label=_WHITE)
        self.settled, self._names = {"ignore_label": self._settings.ignore_label}, list[str]()

    def checked(self, found: Map | Boxes, upright: Size) -> Map:
        mask = Map.drawn(found, upright) if isinstance(found, Boxes) else found
        if mask.values.dtype.kind == "f":
            raise UnreadableImage("fractions, where class numbers are needed")
        if (mask.values == (NO_CLASS if mask.names else self._settings.ignore_label)).all():
            raise UnreadableImage("every pixel has the `ignore_label`")
        return mask

    def gist(self, mask: Map) -> Shares:
        values, counts = np.unique(mask.values, return_counts=True)
        shares = dict(zip(values.tolist(), (counts / counts.sum()).tolist(), strict=True))
        return {name: shares.get(mask.names.index(name), 0) for name in mask.names} or shares

    def labels(self, gist: Shares) -> set[Any]:
        return {label for label, share in gist.items() if share} - {self._settings.ignore_label}

    def revised(self, train: Mapping[str, Shares]) -> dict[str, Any]:
        """In masks of black and white alone, white is the object."""
        values = set().union(*train.values())
        is_binary = len(values) == 2 and _WHITE in values and not self._is_told
        return {"ignore_label": -1} if is_binary else {}

    def learn(self, train: Mapping[str, Shares], others: Mapping[str, Shares]) -> list[str]:
        if isinstance(next(iter(first := next(iter(train.values())))), str):
            return self._learn_named(list(first), train, others)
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
                    "mask, give that label as `ignore_label`, or give the `classes`."
                )
        if len(names) > _MOST_CLASSES:
            raise UsageError(f"Segmentation takes up to {_MOST_CLASSES:,} classes. Merge some.")
        self._values = sorted(names)
        self.facts = {"mask_values": self._values, "pixel_shares": _mean(train, self._values)}
        return [names[value] for value in self._values]

    def truth(self, mask: Map) -> np.ndarray:
        if mask.names:
            numbers = [self._names.index(n) if n in self._names else NO_CLASS for n in mask.names]
            return np.array([*numbers, NO_CLASS], np.int32)[mask.values]
        classes = np.searchsorted(self._values, mask.values).astype(np.int32)
        return np.where(mask.values == self._settings.ignore_label, NO_CLASS, classes)

    def target(self, truth: np.ndarray, own: Size, size: Size, canvas: Size) -> np.ndarray:
        return _laid_on(resized(truth, size), canvas, NO_CLASS).astype(np.int16)

    def _learn_named(
        self, order: list[str], train: Mapping[str, Shares], others: Mapping[str, Shares]
    ) -> list[str]:
        trained, later = (set().union(*map(self.labels, each.values())) for each in (train, others))
        if len(trained) < 2 or self._settings.classes:
            raise UsageError(
                f"The annotations name their own classes, and show {names_text(sorted(trained))}. "
                "Segmentation needs two or more, and no `classes`."
            )
        self._names = [
            name for name in dict.fromkeys([*order, *sorted(trained)]) if name in trained
        ]
        self.unknown, values = sorted(later - trained), list(range(len(trained)))
        self.facts = {"mask_values": values, "pixel_shares": _mean(train, self._names)}
        return self._names

    def _check_holds_classes(
        self, train: Mapping[str, Shares], present: list[int], usual: Collection[int]
    ) -> None:
        ignored, fullest = self._settings.ignore_label, max(train, key=lambda k: len(train[k]))
        if len(train[fullest]) > _MOST_IN_A_MASK and not self._settings.classes:
            raise UsageError(
                f"{fullest} holds {len(train[fullest]):,} values, as a mask with soft edges does. "
                "Save the masks with a class number for each pixel, or give the `classes`."
            )
        has_ignored = any(ignored in values for values in train.values())
        are_shades = len(present) < 2 or max(usual, default=0) > 10 * len(usual)
        if has_ignored and are_shades and not self._is_told:
            raise UsageError(
                f"The masks hold {', '.join(map(str, present))} and {ignored}. If {ignored} "
                f"is a class, give `ignore_label=-1`, and otherwise `ignore_label={ignored}`."
            )
        if len(present) < 2:
            raise UsageError(
                f"Segmentation needs two classes, and the masks, such as {fullest}, hold one. "
                "Check them, and `ignore_label`."
            )


class Depths(Kind):
    """The truth is metres for each pixel, or 0 where there is no reading."""

    def __init__(self, settings: DepthMapSettings) -> None:
        self._scale = settings.depth_scale

    def checked(self, found: Map | np.ndarray, upright: Size) -> Map:
        depth = found if isinstance(found, Map) else Map(found, is_upright=False)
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


def legend_in(listing: layout.Listing) -> dict[Colour, str] | None:
    """Reads the class of each colour, if the masks have colours and a file explains them.

    A line holds a name and a colour in either order, as in CVAT's labelmap.txt and CamVid's files.
    """
    masks = [name for name, (role, _) in listing.annotations.items() if role == layout.MASK]
    for name in filter(_LEGEND.search, listing.others):
        legend = {}
        for line in files.read_text(listing.root / name).splitlines():
            rgb = r"(?<![^\s,;:(])(\d{1,3})[ ,;\t]+(\d{1,3})[ ,;\t]+(\d{1,3})(?![^\s,;:)])"
            if (found := re.match(rf"(?!#)(.*){rgb}(.*)", line)) and (found[1] or found[5]):
                label = (found[1] or found[5]).strip(' \t,;:("')
                legend[tuple(map(int, found.group(2, 3, 4)))] = label
        if legend and any(_has_colours(listing.root / n) for n in masks[:: 1 + len(masks) // 50]):
            return legend
    return None


def _has_colours(path: Path) -> bool:
    with contextlib.suppress(UnreadableImage, OSError):
        return decoding.read_values(files.fetch(path))[0].ndim == 3
    return False


def _by_legend(pixels: np.ndarray, legend: Mapping[Colour, str], names: list[str]) -> np.ndarray:
    packed = (pixels.astype(np.int64) << np.array([16, 8, 0])).sum(axis=2)
    codes, places = np.unique(packed, return_inverse=True)
    colours = [tuple(int(code).to_bytes(3)) if code < 2**24 else (code,) for code in codes]
    for stray in (each for each in colours if each not in legend and each != _VOC_BOUNDARY):
        raise UnreadableImage(f"the colour {stray}, which the label map does not list")
    numbers = [names.index(legend[c]) if legend.get(c) in names else NO_CLASS for c in colours]
    return np.array(numbers, np.int32)[places.reshape(packed.shape)]


def _encoded(outline: Any, height: int, width: int) -> dict[str, Any]:
    """Returns COCO's run-length code. pycocotools trusts its input, so that is checked first."""
    try:
        if isinstance(outline, list):
            polygons = [np.clip(each, 0, max(height, width)).tolist() for each in outline]
            if not np.isfinite(np.concatenate(polygons)).all():
                raise ValueError("a point is no number")
            polygons = [each for each in polygons if len(each) >= 6] or [[0] * 6]
            return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
        if list(outline["size"]) != [height, width]:
            raise ValueError("it has another size than its image")
        is_plain = isinstance(outline["counts"], list)
        code = coco_mask.frPyObjects(outline, height, width) if is_plain else outline
        coco_mask.decode(code)
        return code
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise UnreadableImage(f"an outline that cannot be read: {error}") from error


def _mean(gists: Mapping[str, Shares], labels: Sequence[Any]) -> list[float]:
    return [sum(each.get(label, 0) for each in gists.values()) / len(gists) for label in labels]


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
