"""Lists a folder of annotated images: which file belongs to which, and to which split.

Only files that the folder's own listing holds are ever opened, whatever an annotation names.
"""

import collections
import functools
import posixpath
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tf_ssl.core.errors import UsageError
from tf_ssl.data.annotations import coco, maps, objects, yolo
from tf_ssl.data.annotations.turning import Size
from tf_ssl.data.decoders.decoding import UnreadableImage, has_image_suffix
from tf_ssl.data.layouts import files, layout
from tf_ssl.data.layouts.layout import Listing
from tf_ssl.data.listing import Annotation, Source, Split

_EXPECTED = {
    "segmentation": "masks/ beside images/, Pascal VOC's folders, or COCO or YOLO polygons",
    "depth": "depth/ beside images/",
    "detection": "a Pascal VOC XML or YOLO text file for each image, or a COCO JSON file",
}
_FORMS: dict[str | None, tuple[str, ...]] = {
    "segmentation": (layout.MASK, ".txt"),
    "depth": (layout.DEPTH,),
    "detection": (".xml", ".txt"),
}
_VOC_LIST = re.compile(r"(.*)ImageSets/(Main|Segmentation)/(\w+)\.txt", re.IGNORECASE)
_SBD_MASK = re.compile(r"(.*)SegmentationClassAug/(.*)\.png")
_HELD_OUT, _BOTH = ("val", "test"), "trainval"

SplitOf = Mapping[str, str | None]  # by file


class _Pair(NamedTuple):
    image: str  # below the root
    annotation: Annotation
    split: str | None
    exists: bool = True


def list_splits(
    name: str, listing: Listing, task: str | None, trainval: bool = False, train_aug: bool = False
) -> Source:
    """Lists the images with their annotations for `task`; or, without one, the images alone."""
    root, images = listing.root, listing.photos
    images = [image for image in images if layout.is_in(image, layout.IMAGE)] or images
    folders, project = layout.split_folders(listing.names, root), yolo.Project(root, listing.names)
    split_of = {
        file: next(filter(None, map(folders.get, file.split("/")[:-1])), None)
        for file in listing.names
    }
    split_of |= project.splits_of(images)
    annotation_of = _by_name(listing, images, task, project)
    pairs = [_Pair(image, annotation_of(image), split_of[image]) for image in images]
    if task in ("detection", "segmentation") and not any(pair.annotation.source for pair in pairs):
        pairs = _from_coco(root, _coco_files(split_of), split_of, images)
    else:
        pairs = _listed_by_voc(root, listing.names, task, pairs)
    if train_aug:
        pairs = _with_augmented_masks(listing, pairs)
    if task is None:
        pairs = _held_out_by_coco(root, split_of, pairs)

    splits = collections.defaultdict(list)
    for pair in pairs:
        splits[pair.split].append(pair)
    unplaced, notes = splits.pop(None, []), []
    if "train" not in splits:
        splits["train"] = unplaced
    elif unused := len(set(images) - {pair.image for each in splits.values() for pair in each}):
        notes.append(f"Not used, being in no split: {unused:,} images")
    for split in list(splits) if task else ():
        if not any(pair.annotation.source is not None for pair in splits[split]):
            if split == "train":
                raise UsageError(
                    f"{name} has no annotated training image. For {task}, give a folder with "
                    f"{_EXPECTED[str(task)]}."
                )
            notes.append(f"Not used, having no annotations: {len(splits.pop(split)):,} of {split}")
    if trainval and "test" in splits:
        splits["train"] += splits.pop("val", [])
    order = [split for split in ("train", "val", "test") if split in splits]
    return Source(name, {split: _split(root, split, splits[split]) for split in order}, notes)


def _by_name(
    listing: Listing, images: list[str], task: str | None, project: yolo.Project
) -> Callable[[str], Annotation]:
    """Takes the first format of the task that the folder has."""
    root, legend = listing.root, maps.legend_in(listing) if task == "segmentation" else None
    readers: dict[str, Callable[[str], Callable[[Size], Any]]] = {
        layout.MASK: lambda file: lambda _: maps.Map.read(files.fetch(root / file), legend),
        layout.DEPTH: lambda file: lambda _: maps.Map.read(files.fetch(root / file)),
        ".xml": lambda file: lambda _: objects.read_voc(files.fetch(root / file)),
        ".txt": lambda file: functools.partial(project.boxes, file),
    }
    found = collections.defaultdict[str, dict[str | None, list[str]]](dict)
    for file, (role, key) in listing.annotations.items():
        form = role if has_image_suffix(file) else PurePosixPath(file).suffix.lower()
        found[form].setdefault(key, []).append(file)
    form = next((each for each in _FORMS.get(task, ()) if set(found[each]) - {None}), "")
    namesakes = collections.Counter(map(layout.key, images))

    def annotation_of(image: str) -> Annotation:
        own = found[form].get(key := layout.key(image), [])
        if len(own) > 1 or (own and namesakes[key] > 1):
            trouble = f"it is unclear which image goes with {' and '.join(own)}"
            return Annotation(str(root / image), None, trouble)
        if own:
            return Annotation(str(root / own[0]), readers[form](own[0]))
        if form == ".txt":  # YOLO needs no file for an image without objects
            return Annotation(str(root / image), functools.partial(project.boxes, None))
        return Annotation(str(root / image), None, "it has no annotation of the same name")

    return annotation_of


def _listed_by_voc(
    root: Path, names: list[str], task: str | None, pairs: list[_Pair]
) -> list[_Pair]:
    """Shares the pairs out as `ImageSets/` says. With no training list, the rest trains."""
    lists = [match for file in names if (match := _VOC_LIST.fullmatch(file))]
    lists = [each for each in lists if each[3].lower() == _BOTH or layout.is_split_name(each[3])]
    own = "segmentation" if task == "segmentation" else "main"
    by_key, keys = (
        {layout.key(pair.image): pair for pair in pairs},
        collections.defaultdict[str, list[str]](list),
    )
    for each in [each for each in lists if each[2].lower() == own] or lists:
        lines = files.read_text(root / each[0]).splitlines()
        paths = (each[1] + line.strip().replace("\\", "/") for line in lines if line.strip())
        listed = [layout.key(path if has_image_suffix(path) else f"{path}.jpg") for path in paths]
        if listed and by_key.keys().isdisjoint(listed):
            raise UsageError(f"{root / each[0]} names none of the images. Give it one name a line.")
        keys[layout.split_in(each[3]) or _BOTH] += listed
    if not keys:
        return pairs
    whole, held = keys.pop(_BOTH, by_key), {*keys.get("val", ()), *keys.get("test", ())}
    keys.setdefault("train", [key for key in whole if key not in held])
    return [
        by_key.get(key, _absent(key))._replace(split=split)
        for split, listed in keys.items()
        for key in dict.fromkeys(listed)
    ]


def _with_augmented_masks(listing: Listing, pairs: list[_Pair]) -> list[_Pair]:
    """Adds VOC's `train_aug`: every image with a mask from SBD that is in no split yet."""
    placed, images = {layout.key(pair.image) for pair in pairs}, set(listing.photos)
    if not (masks := [match for file in listing.names if (match := _SBD_MASK.fullmatch(file))]):
        raise UsageError(f"`train_aug` needs SegmentationClassAug/ in {listing.root}.")

    def pair(image: str, mask: Path) -> _Pair:
        read = Annotation(str(mask), lambda _: maps.Map.read(files.fetch(mask)))
        return _Pair(image, read, "train")

    named = {f"{each[1]}JPEGImages/{each[2]}.jpg": listing.root / each[0] for each in masks}
    new = (image for image in named if image in images and layout.key(image) not in placed)
    return pairs + [pair(image, named[image]) for image in new]


def _coco_files(split_of: SplitOf) -> SplitOf:
    """Returns the JSON files that may hold boxes, each with its split."""
    files = [file for file in split_of if file.lower().endswith(".json")]
    files = [file for file in files if _is_surely_coco(file)] or files
    named = {file: layout.split_in(PurePosixPath(file).stem) for file in files}
    divided = {posixpath.dirname(file) for file in files if named[file] == "train"}

    def split(file: str) -> str | None:
        # In train/, val.json beside train.json is a split; test_tubes.json alone is not.
        if split_of[file] == "train" and posixpath.dirname(file) in divided:
            return named[file] or "train"
        return split_of[file] or named[file]

    return {file: split(file) for file in files}


def _is_surely_coco(file: str) -> bool:
    return PurePosixPath(file).name.startswith("instances")


def _held_out_by_coco(root: Path, split_of: SplitOf, pairs: list[_Pair]) -> list[_Pair]:
    """Moves the images that COCO files hold out, unless none would be left to train on."""
    held, images = dict[str, str](), [pair.image for pair in pairs]
    for file, split in _coco_files(split_of).items():
        if split not in _HELD_OUT or split == split_of[file]:
            continue
        try:
            listed = _from_coco(root, {file: split}, split_of, images)
        except UsageError:
            if _is_surely_coco(file):
                raise
        else:
            held |= {pair.image: split for pair in listed}
    moved = [pair._replace(split=held.get(pair.image, pair.split)) for pair in pairs]
    return pairs if all(pair.split in _HELD_OUT for pair in moved) else moved


def _from_coco(root: Path, files: SplitOf, split_of: SplitOf, images: list[str]) -> list[_Pair]:
    by_file_name = collections.defaultdict(list)
    for image in images:
        by_file_name[PurePosixPath(image).name].append(image)

    pairs = []
    for file, split in files.items():
        home = split_of[file]
        for listed, boxes in coco.read(root / file):
            path = PurePosixPath(listed.replace("\\", "/"))
            found = by_file_name.get(path.name, [])
            found = [each for each in found if not home or split_of[each] in (home, split, None)]
            found = [each for each in found if f"/{each}".endswith(f"/{path}")] or found
            found = _nearest([each for each in found if split_of[each] == split] or found, file)
            if len(found) == 1:
                annotation = Annotation(f"{root / file}: {listed}", boxes.at)
                pairs.append(_Pair(found[0], annotation, split or split_of[found[0]]))
            else:
                pairs.append(_absent(listed)._replace(split=split))
    counts = collections.Counter((pair.image, pair.split) for pair in pairs if pair.exists)
    for image, _ in (listed for listed, count in counts.items() if count > 1):
        raise UsageError(f"{root / image} is listed twice in {', '.join(files)}. Keep one.")
    return pairs


def _nearest(images: list[str], file: str) -> list[str]:
    """Returns those that have the most folders in common with `file`."""
    shared = {each: len(posixpath.commonpath([each, file])) for each in images}
    most = max(shared.values(), default=0)
    return [each for each in images if shared[each] == most]


def _absent(name: str) -> _Pair:
    return _Pair(name, Annotation(name, None), None, exists=False)


def _split(root: Path, name: str, pairs: list[_Pair]) -> Split:
    def fetch(i: int) -> Path | bytes:
        if not pairs[i].exists:
            raise UnreadableImage("it is listed, and the folder has no single image of that name")
        return files.fetch(root / pairs[i].image)

    return files.split_of(root, [pair.image for pair in pairs], [None] * len(pairs))._replace(
        origin=f"{root.resolve()}#{name}",
        fetch=fetch,
        stamp=lambda i: files.stamp(root / pairs[i].image) if pairs[i].exists else (),
        home=lambda i: (pairs[i].image, str(root.resolve())),
        annotation=lambda i: pairs[i].annotation,
    )
