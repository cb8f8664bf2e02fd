"""Reads boxes and outlines in COCO's JSON format."""

import collections
import json
from pathlib import Path
from typing import Any

from tf_ssl.core.errors import UsageError
from tf_ssl.data.annotations.objects import CROWD, Box, Boxes
from tf_ssl.data.layouts import files


def read(path: Path) -> list[tuple[str, Boxes]]:
    """Returns each image's `file_name` and boxes; or nothing, if the file is other JSON."""
    try:
        content = json.loads(files.read_bytes(path)) if files.is_file(path) else None
        if not (isinstance(content, dict) and {"images", "annotations"} <= set(content)):
            return []
        names = {each["id"]: str(each["name"]) for each in content["categories"]}
        boxes = collections.defaultdict(list)
        for each in content["annotations"]:
            boxes[each["image_id"]].append(_box(each, names))
        classes = [name for _, name in sorted(names.items())]
        numbers = [each["id"] for each in content["images"]]
        if len(set(numbers)) < len(numbers) or set(boxes) - set(numbers):
            raise ValueError("every annotation needs exactly one image with its image_id")
        return [
            (str(each["file_name"]), Boxes.of(boxes[each["id"]], _size(each), classes))
            for each in content["images"]
        ]
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"Cannot read {path} as COCO boxes: {cause}. Mend or move it.") from error


def _box(annotation: dict[str, Any], names: dict[Any, str]) -> Box:
    left, top, width, height = map(float, annotation.get("bbox") or (0, 0, 0, 0))
    name, kind = names.get(annotation["category_id"], ""), CROWD * (annotation.get("iscrowd") == 1)
    return Box((left, top, left + width, top + height), name, kind, annotation.get("segmentation"))


def _size(image: dict[str, Any]) -> tuple[int, int]:
    return int(image.get("width") or 0), int(image.get("height") or 0)
