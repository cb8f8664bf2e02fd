"""Lists a folder of images: flat, in class subfolders, or as `train/` with `val/` or `test/`."""

import collections
import sys
from collections.abc import Sequence
from pathlib import Path

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import names_text
from tf_ssl.data.decoders.kinds import kind_of
from tf_ssl.data.layouts import files, layout
from tf_ssl.data.listing import Split


def list_splits(root: Path, names: list[str]) -> tuple[dict[str, Split], list[str]]:
    """Shares out the files `names` below `root`. Returns the splits, and notes for the user."""
    root, names = _unwrapped(root, names)
    if not (folders := _split_folders(root, names)):
        _refuse_inner_splits(root, names)
        return {"train": by_class_folder(root, names)}, []
    splits = {}
    for split, name in folders.items():
        folder, own = root / name, _below(names, name)
        if all(each.startswith(f"{name}/") for each in own):  # an archive of one split, unpacked
            folder, own = folder / name, _below(own, name)
        if split == "train":
            _refuse_inner_splits(folder, own)
        splits[split] = by_class_folder(folder, own)
    unused = sorted({name.partition("/")[0] for name in names} - set(folders.values()))
    return splits, [f"Not used, being outside train/: {names_text(unused, 5)}"] * bool(unused)


def by_class_folder(folder: Path, names: Sequence[str]) -> Split:
    classes = [sys.intern(name.partition("/")[0]) if "/" in name else None for name in names]
    return files.split_of(folder, names, classes)


def _unwrapped(root: Path, names: list[str]) -> tuple[Path, list[str]]:
    """Steps into the extra folders that an unpacked archive often has around everything."""
    while len(folders := _subfolders(names)) == 1 and not layout.is_split_name(folders[0]):
        inner = _below(names, folders[0])
        if not _subfolders(inner) or any(
            "/" not in n and kind_of(n) in ("photo", "sound") for n in names
        ):
            break
        root, names = root / folders[0], inner
    if not names:
        raise UsageError(f"{root} is empty. Give a folder that holds images.")
    return root, names


def _split_folders(root: Path, names: list[str]) -> dict[str, str]:
    """Returns the folder of each split, or nothing if `root` is itself the training images."""
    folders = _subfolders(names)
    if splits := layout.splits_among(folders, root):
        return splits
    if named := list(filter(layout.is_split_name, folders)):  # beside train/, test1/ is no class
        named = [each for each in folders if layout.is_split_name(each.rstrip("0123456789_"))]
    if any(layout.split_in(folder) != "train" for folder in named):
        raise layout.unclear(named, root)
    # A folder of images called "train", beside other folders, is a class: the vehicle.
    is_split = named and (len(folders) == 1 or _subfolders(_below(names, named[0])))
    return {"train": named[0]} if is_split else {}


def _refuse_inner_splits(root: Path, names: list[str]) -> None:
    children = collections.defaultdict(set)
    for folder in {Path(name.rpartition("/")[0]) for name in names}:
        for each in (folder, *folder.parents):
            children[each.parent].add(each.name)
    for parent, folders in children.items():
        if splits := layout.splits_among(sorted(folders), root / parent):
            raise layout.unclear(list(splits.values()), root / parent)


def _subfolders(names: list[str]) -> list[str]:
    return sorted({name.partition("/")[0] for name in names if "/" in name})


def _below(names: list[str], folder: str) -> list[str]:
    return [name[len(folder) + 1 :] for name in names if name.startswith(f"{folder}/")]
