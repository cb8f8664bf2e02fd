"""Lists a folder of images: flat, in class subfolders, or as `train/` with `val/` or `test/`."""

import os
import random
from collections.abc import Iterable, Iterator
from pathlib import Path

from tf_ssl.data import layout
from tf_ssl.data.decoding import has_image_suffix
from tf_ssl.data.listing import Item, Source, Split
from tf_ssl.errors import UsageError

_CLUTTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"}


def open_folder(name: str) -> Source:
    root = Path(name).expanduser()
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise UsageError(f"{name} {problem}. Give a folder of images, or tfds:NAME.")
    root = _unwrapped(root)
    entries, folders = _entries(root), _split_folders(root)
    splits = {
        split: _list_split(folder, refuse_splits=split == "train")
        for split, folder in (folders or {"train": root}).items()
    }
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
    split = (
        _list_split(path, refuse_splits=False)
        if path.is_dir()
        else Split(1, lambda: single, lambda: single)
    )
    return Source(name, {"all": split})


def _unwrapped(root: Path) -> Path:
    """Steps into the extra folders that an unpacked archive often has around everything."""
    while len(inner := _subfolders(root)) == 1 and _subfolders(inner[0]):
        has_images = any(
            entry.is_file() and has_image_suffix(entry.name) for entry in _entries(root)
        )
        if (
            has_images
            or layout.is_split_name(inner[0].name)
            or root.resolve().is_relative_to(inner[0].resolve())
        ):
            break
        root = inner[0]
    return root


def _split_folders(root: Path) -> dict[str, Path]:
    """Returns the folder of each split, or nothing if `root` is itself the training images."""
    folders = _subfolders(root)
    if splits := layout.splits_among(folders):
        return splits
    named = [folder for folder in folders if layout.is_split_name(folder.name)]
    if any(not folder.name.lower().startswith("train") for folder in named):
        raise layout.unclear(named)
    # A folder of images called "train", beside other folders, is a class: the vehicle.
    return {"train": named[0]} if named and (len(folders) == 1 or _subfolders(named[0])) else {}


def _list_split(folder: Path, refuse_splits: bool) -> Split:
    files: list[tuple[str, str | None]] = []
    for entry in _entries(folder, refuse_splits):
        class_name = entry.name if entry.is_dir() else None
        paths = _files(entry, frozenset([folder.resolve()]), refuse_splits)
        files += ((path, class_name) for path in paths)

    def items(chosen: Iterable[tuple[str, str | None]]) -> Iterator[Item]:
        return (Item(path, Path(path), class_name) for path, class_name in chosen)

    return Split(
        len(files), lambda: items(files), lambda: items(random.Random(0).sample(files, len(files)))
    )


def _files(entry: os.DirEntry, parents: frozenset[Path], refuse_splits: bool) -> Iterator[str]:
    if entry.is_dir():
        real = Path(entry).resolve()
        # A link to a folder above would lead round in a circle, or into another split.
        if not any(parent.is_relative_to(real) for parent in parents):
            for child in _entries(Path(entry), refuse_splits):
                yield from _files(child, parents | {real}, refuse_splits)
    elif entry.is_file() or entry.is_symlink():  # a broken link is reported when it is read
        yield entry.path


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _entries(folder) if entry.is_dir()]


def _entries(folder: Path, refuse_splits: bool = False) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            visible = [e for e in entries if not e.name.startswith(".") and e.name not in _CLUTTER]
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}. Check its access.") from error
    if refuse_splits and (splits := layout.splits_among([Path(e) for e in visible if e.is_dir()])):
        raise layout.unclear(list(splits.values()))
    return sorted(visible, key=lambda entry: entry.name)
