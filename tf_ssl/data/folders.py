"""Lists a folder of images: flat, in class subfolders, or as `train/` with `val/` or `test/`."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tf_ssl.data import layout
from tf_ssl.data.decoding import has_image_suffix
from tf_ssl.data.listing import Source, Split, file_stamp
from tf_ssl.errors import UsageError

_CLUTTER = {
    "__MACOSX",
    "Thumbs.db",
    "desktop.ini",
    "@eaDir",
    "lost+found",
    "System Volume Information",
    "$RECYCLE.BIN",
}


class _Contents(NamedTuple):
    folders: list[Path]
    files: list[str]  # names alone, as there may be millions


def open_folder(name: str) -> Source:
    root = Path(name).expanduser()
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise UsageError(f"{name} {problem}. Give a folder of images, a CSV file or tfds:NAME.")
    root = unwrapped(root)
    folders = _split_folders(root)
    splits = {
        split: _list_split(undoubled(folder), refuse_splits=split == "train")
        for split, folder in (folders or {"train": root}).items()
    }
    if not splits["train"].size:
        raise UsageError(f"{folders.get('train', name)} is empty. Give a folder that holds images.")
    if not folders:
        return Source(name, splits)
    contents = _contents(root)
    unused = [each.name for each in contents.folders if each not in folders.values()]
    unused += contents.files
    listed = ", ".join(unused[:5]) + (", ..." if len(unused) > 5 else "")
    return Source(name, splits, [f"Not used, being outside train/: {listed}"] if unused else [])


def open_whole(name: str) -> Source:
    """Lists one file, or all files in a folder whatever its layout."""
    path = Path(name).expanduser()
    if not path.exists():
        raise UsageError(f"{name} does not exist. Give an image, or a folder of images.")
    if path.is_dir():
        return Source(name, {"all": _list_split(path, refuse_splits=False)})
    single = split_of(path.parent, [path.name], [None])
    return Source(name, {"all": single._replace(origin=str(path.resolve()))})


def files_in(folder: Path) -> list[str]:
    """Returns the path below `folder` of every file at any depth, but hidden ones and clutter."""
    return list(_files(folder, "", frozenset(), refuse_splits=False))


def folders_in(folder: Path) -> list[Path]:
    return _contents(folder).folders


def split_of(folder: Path, names: Sequence[str], class_names: Sequence[str | None]) -> Split:
    root = "" if folder == Path() else f"{folder}/"
    return Split(
        root,
        str(folder.resolve()),
        names,
        class_names,
        fetch=lambda i: Path(root + names[i]),
        stamp=lambda i: file_stamp(root + names[i]),
    )


def unwrapped(root: Path) -> Path:
    """Steps into the extra folders that an unpacked archive often has around everything."""
    while True:
        folders, files = _contents(root)
        if (
            len(folders) != 1
            or any(map(has_image_suffix, files))
            or not _contents(folders[0]).folders
            or layout.is_split_name(folders[0].name)
            or root.resolve().is_relative_to(folders[0].resolve())
        ):
            return root
        root = folders[0]


def undoubled(folder: Path) -> Path:
    """Steps from train/ into train/train/, which is how an archive of one split unpacks."""
    inner = folder / folder.name
    return inner if inner.is_dir() and _contents(folder) == ([inner], []) else folder


def _split_folders(root: Path) -> dict[str, Path]:
    """Returns the folder of each split, or nothing if `root` is itself the training images."""
    folders = _contents(root).folders
    if splits := layout.splits_among(folders):
        return splits
    named = [folder for folder in folders if layout.is_split_name(folder.name)]
    if named:  # beside train/, test1/ is no class
        named = [each for each in folders if layout.is_split_name(each.name.rstrip("0123456789_"))]
    if any(not folder.name.lower().startswith("train") for folder in named):
        raise layout.unclear(named)
    # A folder of images called "train", beside other folders, is a class: the vehicle.
    is_split = named and (len(folders) == 1 or _contents(named[0]).folders)
    return {"train": named[0]} if is_split else {}


def _list_split(folder: Path, refuse_splits: bool) -> Split:
    names = list(_files(folder, "", frozenset(), refuse_splits))
    classes = [sys.intern(name.partition("/")[0]) if "/" in name else None for name in names]
    return split_of(folder, names, classes)


def _files(folder: Path, prefix: str, above: frozenset[Path], refuse_splits: bool) -> Iterator[str]:
    real = folder.resolve()
    # A link to a folder above would lead round in a circle, or into another split.
    if any(parent.is_relative_to(real) for parent in above):
        return
    folders, files = _contents(folder)
    if refuse_splits and (splits := layout.splits_among(folders)):
        raise layout.unclear(list(splits.values()))
    yield from (prefix + name for name in files)
    for inner in folders:
        yield from _files(inner, f"{prefix}{inner.name}/", above | {real}, refuse_splits)


def _contents(folder: Path) -> _Contents:
    folders, files = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _CLUTTER:
                    continue
                # A link that is broken, or leads to itself, is reported when it is read.
                if Path(entry).is_dir() if entry.is_symlink() else entry.is_dir():
                    folders.append(entry.name)
                elif entry.is_symlink() or entry.is_file():
                    files.append(entry.name)
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Check its access.") from error
    return _Contents([folder / name for name in sorted(folders)], sorted(files))
