"""Names the group that an image belongs to: a patient, a video, a burst."""

import re
from collections.abc import Callable, Collection, Iterator, Set
from pathlib import Path

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.data.dataset import Dataset
from tf_ssl.data.decoders.kinds import has_known_suffix
from tf_ssl.data.layouts import spelling, table
from tf_ssl.data.spec import TABLE

ALONE = -1

# Takes an image's path below its split's folder, and that folder.
Namer = Callable[[str, str], str | None]


class Groups:
    """Names and numbers groups, in the same way for every set of images that it is asked about.

    Args:
        rule: A value of `group_by`.
        class_names: A first folder with one of these names is no group.
        not_groups: Nor is one of these, at any depth.
        lenient: An image that a pattern or table misses is alone, rather than an error.
    """

    def __init__(
        self,
        rule: str,
        class_names: Collection[str] = (),
        not_groups: Collection[str] = (),
        lenient: bool = False,
    ) -> None:
        self.rule, self.is_guess, self.is_by_folder = rule, rule == "auto", rule == "folder"
        self._name, self._lenient = _namer(rule, class_names, not_groups), lenient
        self._numbers = dict[str, int]()

    def names(self, images: Dataset) -> Iterator[str | None]:
        split = images.store.split
        for row in images.rows.tolist():
            try:
                yield self._name(
                    *split.home(row) if split.home else (split.names[row], split.origin)
                )
            except UsageError:
                if not self._lenient:
                    raise
                yield None

    def present(self, images: Dataset) -> frozenset[str]:
        return frozenset(name for name in self.names(images) if name is not None)

    def of(self, images: Dataset) -> np.ndarray:
        numbers, names = self._numbers, self.names(images)
        found = (ALONE if n is None else numbers.setdefault(n, len(numbers)) for n in names)
        return np.fromiter(found, int, len(images))

    def with_singles(self, images: Dataset) -> np.ndarray:
        """As `of`, but an image that has no group gets a negative number of its own."""
        numbers = self.of(images)
        return np.where(numbers == ALONE, -1 - np.arange(len(images)), numbers)

    def are_generic(self, names: Set[str], others: Set[str]) -> bool:
        """Guessed groups that are all on both sides are kinds, such as day/ and night/.

        Names with a number in them, such as patient7/, are taken for individuals all the same.
        """
        is_numbered = any(re.search(r"\d", name) for name in names)
        return self.is_guess and bool(names) and names <= others and not is_numbered


def _namer(rule: str, class_names: Collection[str], not_groups: Collection[str]) -> Namer:
    if rule == "none":
        return lambda name, folder: None
    if rule in ("auto", "folder"):
        return _by_folder({*map(spelling.key, class_names)}, set(not_groups))
    if rule.startswith("pattern:"):
        return _by_pattern(rule.removeprefix("pattern:"))
    if (match := TABLE.fullmatch(rule)) and match[2]:
        return _by_column(Path(match[1]).expanduser(), match[2])
    raise UsageError(
        "`group_by` must be auto, none, folder, pattern:REGEX or FILE.csv:COLUMN. "
        f"Received: {rule!r}."
    )


def _by_folder(classes: set[str], not_groups: set[str]) -> Namer:
    def group(name: str, folder: str) -> str | None:
        folders = name.split("/")[:-1]
        below_class = folders[1:] if folders and spelling.key(folders[0]) in classes else folders
        return next((each for each in below_class if each not in not_groups), None)

    return group


def _by_pattern(text: str) -> Namer:
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise UsageError(f"`group_by` has no valid regular expression: {error}.") from error

    def group(name: str, folder: str) -> str:
        match = pattern.search(name.rpartition("/")[2]) or pattern.search(name)
        if not match:
            raise UsageError(f"{name} does not match `group_by`, so its group is unknown.")
        return match[min(pattern.groups, 1)]

    return group


def _by_column(path: Path, column: str) -> Namer:
    """Matches an image with the rows whose path ends most like its own."""
    _, paths, columns = table.read(path, [has_known_suffix], [column])
    named = [each for each in (paths, *columns) if each.is_called(column)]
    if not named:
        raise UsageError(f"{path} needs a header row with the column {column!r}.")
    rows = zip(paths.cells, map(spelling.key, named[0].cells), strict=True)
    cells = table.ByEnding((listed, cell) for listed, cell in rows if cell)

    def group(name: str, folder: str) -> str:
        forms = (f"{folder}/{name}", name, str(Path(name).with_suffix("")))
        found = next(filter(None, (cells.matches(form) for form in forms)), set[str]())
        if len(found) != 1:
            count = "more than one" if found else "no"
            raise UsageError(f"{path} gives {count} {column!r} for {name}. Give it exactly one.")
        return found.pop()

    return group
