"""Lists a folder of images: flat, in class subfolders, or as `train/` with `val/` or `test/`."""

import os
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

from tf_ssl.data.listing import Item, Source, Split
from tf_ssl.errors import UsageError

_SPLIT_BY_FOLDER = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"}


def open_folder(name: str) -> Source:
    root = Path(name).expanduser()
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise UsageError(f"{name} {problem}. Give a folder of images, or tfds:NAME.")
    entries = _entries(root)
    # An unpacked archive often wraps everything in one more folder.
    while len(entries) == 1 and _is_wrapper(entries[0]):
        root = Path(entries[0])
        entries = _entries(root)

    folders = _split_folders(root, entries)
    splits = {split: _list_split(folder) for split, folder in (folders or {"train": root}).items()}
    if not splits["train"].size:
        raise UsageError(f"{folders.get('train', name)} is empty. Give a folder that holds images.")
    unused = [entry.name for entry in entries if folders and Path(entry) not in folders.values()]
    listed = ", ".join(unused[:5]) + (", ..." if len(unused) > 5 else "")
    return Source(name, splits, [f"Not used, being outside train/: {listed}"] if unused else [])


def open_whole(name: str) -> Source:
    """Lists one file, or all files in a folder whatever its layout."""
    path = Path(name).expanduser()
    if not path.exists():
        raise UsageError(f"{name} does not exist. Give an image, or a folder of images.")
    single = [Item(str(path), path, None)]
    split = _list_split(path) if path.is_dir() else Split(1, lambda: single, lambda: single)
    return Source(name, {"all": split})


def _is_wrapper(entry: os.DirEntry) -> bool:
    return entry.is_dir() and not entry.is_symlink() and entry.name.lower() not in _SPLIT_BY_FOLDER


def _split_folders(root: Path, entries: list[os.DirEntry]) -> dict[str, Path]:
    named = [Path(e) for e in entries if e.is_dir() and e.name.lower() in _SPLIT_BY_FOLDER]
    folders = {_SPLIT_BY_FOLDER[folder.name.lower()]: folder for folder in named}
    if named and ("train" not in folders or len(folders) < len(named)):
        raise UsageError(
            f"{root} holds {', '.join(folder.name + '/' for folder in named)}, so it is unclear "
            "which images may be trained on. Keep one train/, with at most one val/ and one "
            "test/ beside it, or name the folder of training images itself."
        )
    return folders


def _list_split(folder: Path) -> Split:
    files: list[tuple[str, str | None]] = []
    for entry in _entries(folder):
        class_name = entry.name if entry.is_dir() else None
        files += ((path, class_name) for path in _files(entry, frozenset([folder.resolve()])))

    def items(chosen: Iterable[tuple[str, str | None]]) -> Iterator[Item]:
        return (Item(path, Path(path), class_name) for path, class_name in chosen)

    return Split(
        len(files), lambda: items(files), lambda: items(random.Random(0).sample(files, len(files)))
    )


def _files(entry: os.DirEntry, parents: frozenset[Path]) -> Iterator[str]:
    if entry.is_dir():
        real = Path(entry).resolve()
        # A link to a folder above would lead round in a circle, or into another split.
        if not any(parent.is_relative_to(real) for parent in parents):
            for child in _entries(Path(entry)):
                yield from _files(child, parents | {real})
    elif entry.is_file() or entry.is_symlink():  # a broken link is reported when it is read
        yield entry.path


def _entries(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            visible = [e for e in entries if not e.name.startswith(".") and e.name not in _CLUTTER]
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Check its access.") from error
    return sorted(visible, key=lambda entry: entry.name)
