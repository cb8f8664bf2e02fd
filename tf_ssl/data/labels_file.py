"""Lists the images that a CSV file of paths and labels names."""

import collections
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

from tf_ssl.data import folders, layout, table
from tf_ssl.data.listing import Source, label_set
from tf_ssl.errors import UsageError

_LABEL_HEADINGS = ("label", "labels", "class", "classes", "classname", "category", "target")


def open_csv(name: str) -> Source:
    """An image has several labels if it has several rows, or `|` or `;` between them."""
    path = Path(name).expanduser()
    rows = table.read_columns(path, table.PATH_HEADINGS, _LABEL_HEADINGS, optional=[["split"]])
    find = _finder(path)
    cells = [[label.strip() for label in re.split("[|;]", row[1])] for row in rows]
    spelling = _commonest_spellings(label for labels in cells for label in labels)

    labels_of: dict[str, set[str]] = collections.defaultdict(set)
    split_of: dict[str, str] = {}
    listed_as: dict[str, str] = {}
    for (listed, cell, split), labels in zip(rows, cells, strict=True):
        if not listed:
            raise UsageError(f"{path} has a row with the label {cell!r} and no path.")
        file = find(listed)
        if _folded(first := listed_as.setdefault(file, listed)) != _folded(listed):
            raise UsageError(
                f"{path} lists {first} and {listed}, which both lead to {file}. Add the file that "
                "is missing, or write both alike."
            )
        labels_of[file] |= {spelling[_folded(label)] for label in labels if label}
        if split and not layout.is_split_name(split):
            raise UsageError(f"{path} has the split {split!r}. Use train, val or test.")
        if split_of.setdefault(file, ours := layout.split_named(split or "train")) != ours:
            raise UsageError(f"{path} lists {listed} in two splits. Keep it in one.")
    if "train" not in split_of.values():
        raise UsageError(f"{path} lists no training image.")

    splits = {}
    for split in sorted(set(split_of.values()), key=("train", "val", "test").index):
        names = sorted(file for file in labels_of if split_of[file] == split)
        listed_split = folders.split_of(
            path.parent, names, [label_set(labels_of[n]) for n in names]
        )
        splits[split] = listed_split._replace(origin=f"{path.resolve()}#{split}")
    several = [file for file, labels in labels_of.items() if len(labels) > 1]
    note = f"{len(several):,} images have several labels, such as {''.join(several[:1])!r}."
    return Source(name, splits, [note] * bool(several))


def _finder(path: Path) -> Callable[[str], str]:
    """Returns a function from a listed path to that of the file, both from the CSV's folder."""
    by_ending: list[table.ByEnding] = []

    def find(listed: str) -> str:
        plain = listed if (path.parent / listed).is_file() else listed.replace("\\", "/")
        if (path.parent / plain).is_file():
            if not Path(plain).is_absolute():
                return Path(plain).as_posix()
            return os.path.relpath(
                Path(plain).parent.resolve() / Path(plain).name, path.parent.resolve()
            )
        if not by_ending:  # written on another system, or without the folder
            names = folders.open_whole(str(path.parent)).splits["all"].names
            by_ending.append(table.ByEnding((name, name) for name in names))
        found = by_ending[0].matches(listed)
        if len(found) > 1:
            raise UsageError(
                f"{path} lists {listed}, which could be {' or '.join(sorted(found)[:2])}. Give "
                "paths from the file's own folder."
            )
        return found.pop() if found else plain  # a missing file is reported when it is read

    return find


def _commonest_spellings(labels: Iterable[str]) -> dict[str, str]:
    by_count = collections.Counter(unicodedata.normalize("NFC", label) for label in labels)
    return {_folded(label): label for label, _ in reversed(by_count.most_common())}


def _folded(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold()
