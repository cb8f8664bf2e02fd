"""Names the group that an image belongs to: a patient, a video, a burst."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from tf_ssl.data import table
from tf_ssl.data.image_set import ImageSet
from tf_ssl.errors import UsageError

ALONE = -1

# Takes an image's path below its split's folder, and that folder.
Namer = Callable[[str, str], str | None]


class Groups:
    """Numbers groups, in the same way for every set of images that it is asked about."""

    def __init__(self, group_by: str, class_names: Collection[str]) -> None:
        self.is_guess, self.is_by_folder = group_by == "auto", group_by == "folder"
        self._name, self._numbers = namer(group_by, class_names), dict[str, int]()

    def of(self, images: ImageSet) -> np.ndarray:
        def number(name: str) -> int:
            group = self._name(name, images.store.split.origin)
            return ALONE if group is None else self._numbers.setdefault(group, len(self._numbers))

        return np.fromiter(map(number, images.names), int, len(images))

    def among(self, images: ImageSet, others: ImageSet) -> np.ndarray:
        """Says for each of `images` whether `others` has one of its group."""
        if not (images and others):
            return np.zeros(len(images), bool)
        own = self.of(images)
        return (own != ALONE) & np.isin(own, self.of(others))


def namer(group_by: str, class_names: Collection[str] = ()) -> Namer:
    if group_by == "none":
        return lambda name, folder: None
    if group_by in ("auto", "folder"):
        classes = set(class_names)
        return lambda name, _: next((p for p in name.split("/")[:-1] if p not in classes), None)
    if group_by.startswith("pattern:"):
        return _by_pattern(group_by.removeprefix("pattern:"))
    if match := re.fullmatch(r"(.+\.[ct]sv):(.+)", group_by, re.IGNORECASE):
        return _by_column(Path(match[1]).expanduser(), match[2])
    raise UsageError(
        "--group_by must be auto, none, folder, pattern:REGEX or FILE.csv:COLUMN. "
        f"Received: {group_by!r}."
    )


def _by_pattern(text: str) -> Namer:
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise UsageError(f"--group_by has no valid regular expression: {error}.") from error

    def group(name: str, folder: str) -> str:
        match = pattern.search(name.rpartition("/")[2]) or pattern.search(name)
        if not match:
            raise UsageError(f"{name} does not match --group_by, so its group is unknown.")
        return match[min(pattern.groups, 1)]

    return group


def _by_column(path: Path, column: str) -> Namer:
    """Matches an image with the rows whose path ends most like its own."""
    by_ending: dict[str, str | None] = {}  # None where rows disagree
    for listed, cell in table.read_columns(path, table.PATH_HEADINGS, [column]):
        for ending in _endings(listed):
            agrees = by_ending.get(ending, cell.casefold()) == cell.casefold()
            by_ending[ending] = cell.casefold() if agrees else None

    def group(name: str, folder: str) -> str:
        endings = (*_endings(f"{folder}/{name}"), table.path_key(Path(name).stem))
        found = next((by_ending[ending] for ending in endings if ending in by_ending), "")
        if not found:
            count = "no" if found == "" else "more than one"
            raise UsageError(f"{path} gives {count} {column!r} for {name}. Give it exactly one.")
        return found

    return group


def _endings(path: str) -> Iterator[str]:
    """Yields the path, longest first, without more and more of its folders."""
    parts = table.path_key(path).split("/")
    return ("/".join(parts[i:]) for i in range(len(parts)))
