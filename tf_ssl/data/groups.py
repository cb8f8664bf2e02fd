"""Names the group that an image belongs to: a patient, a video, a burst."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from tf_ssl.data import table
from tf_ssl.data.image_set import ImageSet
from tf_ssl.data.settings import IN_A_TABLE
from tf_ssl.errors import UsageError

ALONE = -1

# Takes an image's path below its split's folder, and that folder.
Namer = Callable[[str, str], str | None]


class Groups:
    """Numbers groups, in the same way for every set of images that it is asked about.

    A first folder with one of `class_names` is no group, nor is one of `not_groups` at any depth.
    """

    def __init__(
        self, group_by: str, class_names: Collection[str], not_groups: Collection[str] = ()
    ) -> None:
        self.is_guess, self.is_by_folder = group_by == "auto", group_by == "folder"
        self._name, self._numbers = namer(group_by, class_names, not_groups), dict[str, int]()

    def of(self, images: ImageSet) -> np.ndarray:
        split = images.store.split

        def number(row: int) -> int:
            group = self._name(*split.home(row) if split.home else (split.names[row], split.origin))
            return ALONE if group is None else self._numbers.setdefault(group, len(self._numbers))

        return np.fromiter(map(number, images.rows.tolist()), int, len(images))

    def are_generic(self, images: ImageSet, others: ImageSet) -> bool:
        """Guessed groups that are all on both sides are names such as day/ and night/."""
        if not (self.is_guess and images and others):
            return False
        own = np.setdiff1d(self.of(images), [ALONE])
        return len(own) > 0 and bool(np.isin(own, self.of(others)).all())

    def among(self, images: ImageSet, others: ImageSet) -> np.ndarray:
        """Says for each of `images` whether `others` has one of its group."""
        if not (images and others):
            return np.zeros(len(images), bool)
        own = self.of(images)
        return (own != ALONE) & np.isin(own, self.of(others))


def namer(
    group_by: str, class_names: Collection[str] = (), not_groups: Collection[str] = ()
) -> Namer:
    if group_by == "none":
        return lambda name, folder: None
    if group_by in ("auto", "folder"):
        return _by_folder(set(class_names), set(not_groups))
    if group_by.startswith("pattern:"):
        return _by_pattern(group_by.removeprefix("pattern:"))
    if match := IN_A_TABLE.fullmatch(group_by):
        return _by_column(Path(match[1]).expanduser(), match[2])
    raise UsageError(
        "--group_by must be auto, none, folder, pattern:REGEX or FILE.csv:COLUMN. "
        f"Received: {group_by!r}."
    )


def _by_folder(classes: set[str], not_groups: set[str]) -> Namer:
    def group(name: str, folder: str) -> str | None:
        folders = name.split("/")[:-1]
        below_class = folders[1:] if folders and folders[0] in classes else folders
        return next((each for each in below_class if each not in not_groups), None)

    return group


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
    rows = table.read_columns(path, table.PATH_HEADINGS, [column])
    cells = table.ByEnding((listed, cell.casefold()) for listed, cell in rows if cell)

    def group(name: str, folder: str) -> str:
        forms = (f"{folder}/{name}", name, str(Path(name).with_suffix("")))
        found = next(filter(None, (cells.matches(form) for form in forms)), set[str]())
        if len(found) != 1:
            count = "more than one" if found else "no"
            raise UsageError(f"{path} gives {count} {column!r} for {name}. Give it exactly one.")
        return found.pop()

    return group
