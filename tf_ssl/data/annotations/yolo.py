"""Reads YOLO's labels: a text file of boxes or polygons for each image, and `data.yaml`."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from tf_ssl.core import storage
from tf_ssl.data.annotations.objects import Box, Boxes
from tf_ssl.data.annotations.turning import Size
from tf_ssl.data.decoders.decoding import UnreadableImage
from tf_ssl.data.layouts import files, table

_LISTS_OF_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


class Project:
    """What a folder says about its classes and splits."""

    def __init__(self, root: Path, names: Sequence[str]) -> None:
        self._root, self._names = root, sorted(names, key=lambda name: name.count("/"))

    def boxes(self, name: str | None, size: Size) -> Boxes:
        """Coordinates are shares of the upright image's `size`."""
        found = []
        try:
            for label, *numbers in filter(None, map(str.split, self._lines(name) if name else ())):
                found.append(self._box(int(float(label)), np.array(numbers, float), size))
        except (ValueError, OverflowError) as error:
            raise UnreadableImage(f"not in YOLO's format: {error}") from error
        return Boxes.of(
            found, size, [*self._classes.values()] or [box.name for box in found]
        )._replace(is_upright=True)

    def splits_of(self, images: Sequence[str]) -> dict[str, str]:
        """Follows the folders and lists of `data.yaml`, which may start from another place."""
        places = [*images, *{image.rpartition("/")[0] for image in images}] if self._config else []
        by_ending, splits = table.ByEnding((each, each) for each in places), dict[str, str]()
        lists = {Path(name).name: name for name in self._names[::-1] if name.endswith(".txt")}
        for split in ("train", "val", "test"):  # a set without validation images repeats train
            entry = self._config.get(split) or []
            for path in entry if isinstance(entry, list) else [entry]:
                for each in (
                    self._lines(lists[name]) if (name := Path(path).name) in lists else [path]
                ):
                    for place in by_ending.matches(each.replace("../", "")):
                        splits.setdefault(place, split)
        found = {each: splits.get(each) or splits.get(each.rpartition("/")[0]) for each in images}
        return {image: split for image, split in found.items() if split}

    def _box(self, label: int, numbers: np.ndarray, size: Size) -> Box:
        is_polygon = len(numbers) >= 6 and len(numbers) % 2 == 0
        points = (numbers if is_polygon else numbers[:4]).reshape(-1, 2)
        if len(points) < 2 or points.max() > 1.5:
            raise ValueError("a line needs a class, and then shares of the image from 0 to 1")
        if not is_polygon:
            points = points[0] + np.array([[-0.5], [0.5]]) * points[1]
        points = points * size
        name = self._classes.get(label, "") if self._classes else str(label)
        corners = (*points.min(axis=0).tolist(), *points.max(axis=0).tolist())
        return Box(corners, name, outline=[points.ravel().tolist()] * is_polygon)

    @functools.cached_property
    def _classes(self) -> Mapping[int, str]:
        lists = [name for name in self._names if Path(name).name in _LISTS_OF_NAMES]
        names = self._config.get("names") or (self._lines(lists[0]) if lists else [])
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(number): str(name) for number, name in numbered}

    @functools.cached_property
    def _config(self) -> dict[str, Any]:
        for name in filter(re.compile(r"\.ya?ml$").search, self._names):
            content = files.read_text(self._root / name)
            if re.search(r"^names *:", content, re.MULTILINE):
                with storage.reading(self._root / name, "Mend it."):
                    return yaml.load(content, yaml.BaseLoader)  # as text: a class may be "no"
        return {}

    def _lines(self, name: str) -> list[str]:
        return [*filter(None, map(str.strip, files.read_text(self._root / name).splitlines()))]
