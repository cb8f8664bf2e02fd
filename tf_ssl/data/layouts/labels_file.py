"""Lists the images that a table names, with their labels and splits."""

import collections
import functools
import os
import posixpath
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path

from tf_ssl.core.errors import UsageError
from tf_ssl.data.decoders.kinds import has_known_suffix
from tf_ssl.data.layouts import files, label_cells, layout, spelling, table
from tf_ssl.data.layouts.table import Column
from tf_ssl.data.listing import Source, Split, label_set

_LABEL_HEADINGS = (
    "label",
    "labels",
    "class",
    "classes",
    "classname",
    "category",
    "target",
    "choice",
)
_SUBFOLDER = "subfolder"  # where an image lies below its split, from which its group follows
_SPLIT_HEADINGS = ("split", "subset", "set", "partition")


def open_table(name: str, path: Path, options: str) -> Source:
    """`options` has, between commas, the columns to use and perhaps `missing=VALUE`."""
    named = [each for each in options.split(",") if each and not each.startswith("missing=")]
    missing = re.search(r"(?:^|,)missing=([^,]*)", options)
    finder = _Finder(path)
    lines, paths, columns = table.read(path, (finder.direct, finder.find), named or _LABEL_HEADINGS)
    for heading in named:
        if not any(each.is_called(heading) for each in (paths, *columns)):
            listed = ", ".join(repr(each.heading) for each in (paths, *columns))
            raise UsageError(f"{path} has no column {heading!r}. It has {listed}.")
    subfolders = next((each for each in columns if each.is_called(_SUBFOLDER)), None)
    if _SUBFOLDER in named or not any(each.is_called(*_LABEL_HEADINGS) for each in columns):
        subfolders = None  # it holds the labels
    splits, columns = _splits(path, [each for each in columns if each is not subfolders], named)
    splits = splits or [""] * len(lines)
    labels, note = label_cells.cleaned(
        _labels(path, columns, named) or [[]] * len(lines), path, missing and missing[1]
    )

    labels_of, split_of = collections.defaultdict[str, set[str]](set), dict[str, str]()
    listed_as, skipped = dict[str, str](), []
    found = finder.choose(paths.cells, splits)
    for line, listed, file, own, split in zip(
        lines, paths.cells, found, labels, splits, strict=True
    ):
        if not listed:
            skipped.append({"path": f"{path}, line {line}", "reason": "the row has no path"})
            continue
        if spelling.key(first := listed_as.setdefault(file, listed)) != spelling.key(listed):
            raise UsageError(
                f"{path} lists {first} and {listed}, which both lead to {file}. Add the file that "
                "is missing, or write both alike."
            )
        labels_of[file] |= own
        if split and split_of.setdefault(file, split) != split:
            raise UsageError(f"{path} lists {listed} in two splits. Keep it in one.")

    homes = _homes(path, {file: own for file, own in labels_of.items() if file not in split_of})
    for file, folder in zip(found, subfolders.cells if subfolders else (), strict=False):
        homes[file] = homes.get(file, ("train",))[0], posixpath.join(folder, Path(file).name)
    members = collections.defaultdict(list)
    for file in sorted(labels_of):
        members[split_of.get(file) or homes.get(file, ("train",))[0]].append(file)
    if "train" not in members:
        raise UsageError(f"{path} lists no training image.")
    notes = [note] * bool(note)
    if several := [file for file, own in labels_of.items() if len(own) > 1]:
        notes.append(f"{len(several):,} images have several labels, such as {several[0]!r}.")

    def listed_split(split: str, names: list[str]) -> Split:
        def home(i: int) -> tuple[str, str]:  # groups are the folders below that of the split
            below = homes.get(names[i], ("", names[i]))[1]
            return below, str(path.parent / names[i].removesuffix(below))

        made = files.split_of(path.parent, names, [label_set(labels_of[each]) for each in names])
        return made._replace(origin=f"{path.resolve()}#{split}", home=home)

    order = [split for split in ("train", "val", "test") if split in members]
    return Source(name, {s: listed_split(s, members[s]) for s in order}, notes, skipped)


def _splits(path: Path, columns: list[Column], named: list[str]) -> tuple[list[str], list[Column]]:
    """Returns each row's split, or "" if it has none; and the columns that hold something else."""
    found = [(each, splits) for each in columns if (splits := _as_splits(path, each))]
    others = [each for each in columns if not any(each is column for column, _ in found)]
    for headings in (named, _SPLIT_HEADINGS[:1]):
        found = [each for each in found if each[0].is_called(*headings)] or found
    rows = [set(row) - {""} for row in zip(*(splits for _, splits in found), strict=True)]
    if any(len(row) > 1 for row in rows):
        raise table.ambiguous(path, "the splits", [column for column, _ in found])
    return ["".join(row) for row in rows], others


def _as_splits(path: Path, column: Column) -> list[str] | None:
    """Reads a column of train, val and test, or one of yes and no such as `is_valid`."""
    flag = re.fullmatch(
        r"(?i)(?:i[sn][\W_]?)?(train|val|test)(id|ing|idation)?([\W_].*)?", column.heading
    )
    if flag and (flag[1].lower() != "train" or flag.start(1)) and label_cells.truth(column):
        own = flag[1].lower()
        return [own if on else "test" * (own == "train") for on in label_cells.truth(column) or ()]
    values = set(column.cells) - {""}
    if not 0 < len(values) < 8 or column.is_called(*_LABEL_HEADINGS):
        return None
    splits = {cell: "val" if cell.lower() == "dev" else layout.split_in(cell) for cell in values}
    strays = sorted(cell for cell in values if not splits[cell] or len(cell.split()) > 2)
    if not strays:
        return [splits.get(cell) or "" for cell in column.cells]
    is_meant = 2 * len(strays) < len(values) or column.is_called(*_SPLIT_HEADINGS)
    if is_meant and len(strays) < 4:
        raise UsageError(f"{path} has the split {strays[0]!r}. Use train, val or test.")
    return None


def _labels(path: Path, columns: list[Column], named: list[str]) -> list[list[str]] | None:
    """A column of labels has values that recur, and more than one."""
    chosen = [each for each in columns if each.is_called(*named)]
    chosen = chosen or [c for name in _LABEL_HEADINGS for c in columns if c.is_called(name)][:1]
    filled = [each for each in columns if any(each.cells)]
    flags = [each for each in filled if label_cells.truth(each)]
    varied = [c for c in filled if 1 < len({*c.cells} - {""}) < 0.9 * sum(map(bool, c.cells))]
    candidates = chosen or [c for c in filled if c in varied or (c in flags and len(flags) > 1)]
    if len(candidates := candidates or filled) < 2:
        return label_cells.from_column(candidates[0]) if candidates else None
    if all(map(label_cells.truth, candidates)):
        return label_cells.from_one_hot(candidates)
    raise table.ambiguous(path, "the labels", candidates)


def _homes(path: Path, labels_of: dict[str, set[str]]) -> dict[str, tuple[str, str]]:
    """Returns the split of each file that lies in a folder named for one, and its path below."""
    folders, homes = layout.split_folders(labels_of, path.parent), {}
    for file, labels in labels_of.items():
        parts = file.split("/")
        for i, part in enumerate(parts[:-1]):
            if (split := folders.get(part)) and spelling.key(part) not in map(spelling.key, labels):
                homes[file] = split, "/".join(parts[i + 1 :])
    splits = {homes.get(file, ("train",))[0] for file in labels_of}
    return homes if len(splits) > 1 and "train" in splits else {}


class _Finder:
    """Leads from what a table lists to files, by their paths from the table's folder."""

    def __init__(self, path: Path) -> None:
        self._path, self.find = path, functools.cache(self._find)

    def choose(self, cells: Sequence[str], splits: Sequence[str]) -> list[str]:
        """Among namesakes, takes the one in the row's split, or in the folder that has all."""
        found, chosen = [self.find(cell) if cell else () for cell in cells], []
        folders = [{file.rpartition("/")[0] for file in each} for each in found if each]
        everywhere = set.intersection(*folders or [set()])
        for cell, options, split in zip(cells, found, splits, strict=True):
            if len(options) > 1:
                wanted = split or layout.split_in(self._path.stem) or "train"
                homes = {each: each.rpartition("/")[0] for each in options}
                in_split = [each for each in options if layout.split_in(homes[each]) == wanted]
                with_all = [each for each in options if homes[each] in everywhere]
                options = tuple(in_split or with_all or options)
            if len(options) > 1:
                raise UsageError(
                    f"{self._path} lists {cell}, which could be {' or '.join(options[:2])}. Give "
                    "paths from the file's own folder."
                )
            chosen.append(options[0] if options else cell.replace("\\", "/"))  # reported when read
        return chosen

    def direct(self, cell: str) -> tuple[str, ...]:
        """Finds a path that is right as it stands, which spares listing the folder."""
        for form in (cell, cell.replace("\\", "/")):
            if files.is_file(self._path.parent / form):
                path = Path(form)
                return (self._from_the_table(form) if path.is_absolute() else path.as_posix(),)
        return ()

    def _find(self, cell: str) -> tuple[str, ...]:
        if found := self.direct(cell):
            return found
        # Label Studio writes URLs, and puts a code before the name of what is uploaded.
        name = urllib.parse.unquote(re.sub(r".*[?&]d=|^/data/upload/\d+/([\da-f]{8}-)?", "", cell))
        for form in (cell, name.partition("?")[0], spelling.key(cell)):
            if matches := self._by_ending.matches(form):
                return tuple(sorted(matches))
        is_in_working_folder = has_known_suffix(cell) and files.is_file(cell)
        return (self._from_the_table(cell),) * is_in_working_folder

    def _from_the_table(self, path: str) -> str:
        file = Path(path).parent.resolve() / Path(path).name
        return os.path.relpath(file, self._path.parent.resolve())

    @functools.cached_property
    def _by_ending(self) -> table.ByEnding:
        """For paths that were written on another system, or without the folder or extension."""
        photos = (listing := layout.Listing.of(self._path.parent)).photos
        if 2 * len(photos) < len(known := [*filter(has_known_suffix, listing.others)]):
            photos = known  # which are mostly recordings or arrays, and no sidecars
        stems = [name.rpartition(".")[0] for name in photos]
        numbers = [re.sub(r"(^|/)0+(?=\d+$)", r"\1", stem) for stem in stems]  # Excel drops zeros
        return table.ByEnding(zip([*photos, *stems, *numbers], photos * 3, strict=True))
