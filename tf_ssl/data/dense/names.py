"""What the names of files and folders say about annotated images."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from tf_ssl.data import layout
from tf_ssl.data.decoding import has_image_suffix
from tf_ssl.data.folders import folders_in, undoubled, unwrapped

COCO_PREFIX = "instances"  # of its files of boxes
_IMAGE_FOLDERS = ("images", "JPEGImages")
ANNOTATION_FOLDERS = {
    "segmentation": ("masks", "SegmentationClass"),
    "depth": ("depth",),
    "detection": ("annotations",),
}
_OF_ANY_TASK = [name for names in ANNOTATION_FOLDERS.values() for name in names]
_ROLES = {name.lower() for name in (*_IMAGE_FOLDERS, *_OF_ANY_TASK)}


def is_annotated(root: Path) -> bool:
    """Looks for images beside annotations: in `root`, in its training split, or in VOC's years."""
    if not root.is_dir():
        return False
    inner = folders_in(top := unwrapped(root))
    parts = [
        undoubled(each)
        for each in inner
        if layout.split_in(each.name) == "train" or (each / "JPEGImages").is_dir()
    ]
    return _has_both(top, inner) or any(_has_both(each, folders_in(each)) for each in parts)


def is_annotation(name: str) -> bool:
    return is_in(name, [*_OF_ANY_TASK, "SegmentationObject"]) or name.endswith((".xml", ".json"))


def images_among(names: Sequence[str]) -> list[str]:
    """Returns those in a folder of images, if there is one."""
    images = [name for name in names if has_image_suffix(name) and not is_annotation(name)]
    return [name for name in images if is_in(name, _IMAGE_FOLDERS)] or images


def is_in(name: str, folders: Iterable[str]) -> bool:
    return not {each.lower() for each in folders}.isdisjoint(_folders(name.lower()))


def key(name: str) -> str:
    """Returns what an image and its annotation have in common.

    >>> key("train/images/day/a.jpg"), key("train/masks/day/a.png")
    ('train/day/a', 'train/day/a')
    """
    folders = [each for each in _folders(name) if each.lower() not in _ROLES]
    return "/".join([*folders, PurePosixPath(name).stem])


def splits_of(names: Sequence[str]) -> dict[str, str | None]:
    """Returns the split of each file, by its outermost folder that is named for one."""
    splits = _split_folders(names)
    return {name: next(filter(None, map(splits.get, _folders(name))), None) for name in names}


def not_groups(names: Sequence[str]) -> set[str]:
    """Returns the folders that say nothing of which images belong together."""
    every = [set(_folders(name)) for name in names]
    roles = {each for each in set().union(*every) if each.lower() in _ROLES}
    return roles | set(_split_folders(names)) | set.intersection(*every)


def _has_both(folder: Path, inner: Sequence[Path]) -> bool:
    """Says whether `folder`, with the subfolders `inner`, holds images and annotations."""
    path = "".join(f"{each.name}/" for each in inner)
    return is_in(path, _IMAGE_FOLDERS) and (
        is_in(path, _OF_ANY_TASK) or any(folder.glob(f"{COCO_PREFIX}*.json"))
    )


def _split_folders(names: Sequence[str]) -> dict[str, str | None]:
    folders = sorted({each for name in names for each in _folders(name)})
    plain = [each for each in folders if layout.is_split_name(each.rstrip("0123456789_"))]
    alike = layout.splits_among([Path(each) for each in folders if each not in plain]).values()
    return {each: layout.split_in(each) for each in (*plain, *map(str, alike))}


def _folders(name: str) -> list[str]:
    return name.split("/")[:-1]
