"""Boxes around objects, and Pascal VOC's files of them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import defusedxml.ElementTree
import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.data.annotations.kind import IGNORED, NO_CLASS, Kind
from tf_ssl.data.annotations.turning import Size, turned_boxes
from tf_ssl.data.decoders.decoding import UnreadableImage

PLAIN, DIFFICULT, CROWD = range(3)
_MOST_XML_BYTES = 20_000_000
_USUAL_MOST_BOXES = 100  # as COCO scores


class Box(NamedTuple):
    corners: tuple[float, ...]  # the left, top, right and bottom edge, in pixels from 0
    name: str
    kind: int = PLAIN
    outline: Any = None  # COCO's `segmentation`: polygons, or a run-length code


class Boxes(NamedTuple):
    """Those of one image."""

    boxes: list[Box]
    size: Size | None  # of the image, if the file says
    flaws: tuple[str, ...] = ()  # boxes that were left out
    is_upright: bool = False
    class_names: Sequence[str] = ()  # of the whole set, if it lists them

    @classmethod
    def of(cls, found: Iterable[Box], size: Size, class_names: Sequence[str] = ()) -> Self:
        boxes, flaws = [], []
        for box in found:
            left, top, right, bottom = box.corners
            if not box.name:
                flaws.append("a box without a class")
            elif not (left < right and top < bottom and np.isfinite(box.corners).all()):
                flaws.append(f"an empty or inverted box of {box.name!r}")
            else:
                boxes.append(box)
        return cls(boxes, size if all(size) else None, tuple(flaws), class_names=class_names)

    def at(self, upright: Size) -> Self:
        """Gives boxes that have been read the form of a reader, which is told the image's size."""
        return self

    def turned(self, orientation: int, upright: Size) -> Self:
        """Also cuts the boxes to the image."""
        corners = turned_boxes(np.array([box.corners for box in self.boxes]), orientation, upright)
        boxes, flaws = [], list(self.flaws)
        for box, cut in zip(self.boxes, corners.clip(0, upright * 2), strict=True):
            if (cut[:2] < cut[2:]).all():
                boxes.append(box._replace(corners=tuple(cut.tolist())))
            else:
                flaws.append(f"a box of {box.name!r} outside the image")
        return self._replace(boxes=boxes, size=upright, flaws=tuple(flaws))

    def content(self) -> bytes:
        """Stored runs hold a digest of this text."""
        texts = (f"Box(corners={b.corners}, name={b.name!a}, kind={b.kind})" for b in self.boxes)
        return f"[{', '.join(texts)}]".encode()


class Objects(Kind):
    """The truth is (left, top, right, bottom, class, kind) for each box."""

    def __init__(self, settings: object) -> None:
        """It has no settings."""

    def checked(self, boxes: Boxes, upright: Size) -> Boxes:
        return boxes

    def gist(self, boxes: Boxes) -> list[Box]:
        return boxes.boxes

    def labels(self, gist: list[Box]) -> set[str]:
        return {box.name for box in gist if box.kind == PLAIN}

    def learn(self, train: Mapping[str, list[Box]], others: Mapping[str, list[Box]]) -> list[str]:
        names = sorted(set().union(*map(self.labels, train.values())))
        if not names:
            raise UsageError(f"No training image has a box, as in {next(iter(train))}. Add some.")
        self._index = {name: i for i, name in enumerate(names)}
        self.unknown = sorted({box.name for each in others.values() for box in each} - {*names})
        self._slots = max(map(len, train.values()))
        self.facts = {"class_names": names, "most_boxes": max(self._slots, _USUAL_MOST_BOXES)}
        return names

    def truth(self, boxes: Boxes) -> np.ndarray:
        rows = [
            (*box.corners, self._index[box.name], box.kind)
            for box in boxes.boxes
            if box.name in self._index
        ]
        return np.array(rows, np.float32).reshape(-1, 6)

    def target(self, truth: np.ndarray, own: Size, size: Size, canvas: Size) -> np.ndarray:
        target = np.tile(
            np.array([0, 0, 0, 0, NO_CLASS], np.float32), (max(self._slots, len(truth)), 1)
        )
        target[: len(truth), :4] = truth[:, :4] * np.divide(size * 2, own * 2)
        target[: len(truth), 4] = np.where(truth[:, 5] == PLAIN, truth[:, 4], IGNORED)
        return target


def read_voc(file: Path | bytes) -> Boxes:
    """Entities are refused, and the file names inside are not read."""

    def number(element: Any, name: str, default: str = "nan") -> float:
        return float((element.findtext(name) or "").strip() or default)

    def box(element: Any) -> Box:
        names = ("xmin", "ymin", "xmax", "ymax")
        left, top, right, bottom = (number(element, f"bndbox/{name}") for name in names)
        # VOC counts pixels from 1, and includes the last. Equal ends are a stray click.
        corners = (left - (left < right), top - (top < bottom), right, bottom)
        is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
        return Box(corners, (element.findtext("name") or "").strip(), DIFFICULT * is_difficult)

    try:
        if isinstance(file, Path) and file.is_file() and file.stat().st_size <= _MOST_XML_BYTES:
            file = file.read_bytes()
        if isinstance(file, Path) or len(file) > _MOST_XML_BYTES:
            raise ValueError(f"not a file of at most {_MOST_XML_BYTES:,} bytes")
        root = defusedxml.ElementTree.fromstring(file)
        if root.tag != "annotation":
            raise ValueError("no Pascal VOC <annotation>")
        width, height = (round(number(root, f"size/{side}", "0")) for side in ("width", "height"))
        return Boxes.of(map(box, root.findall("object")), (width, height))
    except defusedxml.DefusedXmlException as error:
        raise UnreadableImage("it declares XML entities, which are never expanded") from error
    except (OSError, SyntaxError, ValueError, LookupError, OverflowError) as error:
        raise UnreadableImage(str(error)) from error
