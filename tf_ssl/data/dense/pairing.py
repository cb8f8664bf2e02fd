"""Lists a folder of annotated images: which file belongs to which, and to which split.

Only files that the folder's own listing holds are ever opened, whatever an annotation names.
"""

import collections
import posixpath
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tf_ssl.data import folders, layout
from tf_ssl.data.decoding import UnreadableImage, has_image_suffix
from tf_ssl.data.dense import coco, names
from tf_ssl.data.listing import Annotation, Source, Split, file_stamp
from tf_ssl.errors import UsageError

_EXPECTED = {
    "segmentation": "masks/ beside images/, or Pascal VOC's folders",
    "depth": "depth/ beside images/",
    "detection": "a Pascal VOC XML file for each image, or a COCO JSON file",
}
_VOC_LIST = re.compile(r"(.*)ImageSets/(Main|Segmentation)/(\w+)\.txt", re.IGNORECASE)
_HELD_OUT, _BOTH = ("val", "test"), "trainval"

SplitOf = Mapping[str, str | None]  # by file


class _Pair(NamedTuple):
    image: str  # below the root
    annotation: Annotation
    split: str | None
    exists: bool = True


def open_folder(name: str, task: str | None, trainval: bool = False) -> Source:
    """Lists the images with their annotations for `task`; or, without one, the images alone."""
    root = Path(name).expanduser()
    if not root.is_dir():
        raise UsageError(f"{name} is no folder. Give the one that holds images and annotations.")
    files = folders.files_in(root)
    split_of, images = names.splits_of(files), names.images_among(files)
    annotation_of = _by_name(root, files, images, task)
    pairs = [_Pair(image, annotation_of(image), split_of[image]) for image in images]
    if task == "detection" and not any(pair.annotation.source for pair in pairs):
        pairs = _from_coco(root, _coco_files(split_of), split_of, images)
    else:
        pairs = _listed_by_voc(root, files, task, pairs)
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
    root: Path, files: list[str], images: list[str], task: str | None
) -> Callable[[str], Annotation]:
    candidates = collections.defaultdict(list)
    for file in files if task else ():
        is_map = has_image_suffix(file) and names.is_in(file, names.ANNOTATION_FOLDERS[str(task)])
        if file.lower().endswith(".xml") if task == "detection" else is_map:
            candidates[names.key(file)].append(file)
    namesakes = collections.Counter(map(names.key, images))

    def annotation_of(image: str) -> Annotation:
        key = names.key(image)
        longer = [key + ending for ending in ("_mask", "_depth") if not namesakes[key + ending]]
        if not (found := next(filter(None, map(candidates.get, [key, *longer])), None)):
            return Annotation(str(root / image), None, "it has no annotation of the same name")
        if len(found) > 1 or namesakes[key] > 1:
            return Annotation(str(root / image), None, "two files differ only in their extension")
        return Annotation(str(root / found[0]), root / found[0])

    return annotation_of


def _listed_by_voc(
    root: Path, files: list[str], task: str | None, pairs: list[_Pair]
) -> list[_Pair]:
    """Shares the pairs out as `ImageSets/` says. With no training list, the rest trains."""
    lists = [match for file in files if (match := _VOC_LIST.fullmatch(file))]
    lists = [each for each in lists if each[3].lower() == _BOTH or layout.is_split_name(each[3])]
    own = "segmentation" if task == "segmentation" else "main"
    by_key, keys = (
        {names.key(pair.image): pair for pair in pairs},
        collections.defaultdict[str, list[str]](list),
    )
    for each in [each for each in lists if each[2].lower() == own] or lists:
        lines = (root / each[0]).read_text("utf-8-sig", "surrogateescape").splitlines()
        paths = (each[1] + line.strip().replace("\\", "/") for line in lines if line.strip())
        listed = [names.key(path if has_image_suffix(path) else f"{path}.jpg") for path in paths]
        if listed and by_key.keys().isdisjoint(listed):
            raise UsageError(
                f"{root / each[0]} names none of the images. Give it one name a line, in UTF-8."
            )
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
    return PurePosixPath(file).name.startswith(names.COCO_PREFIX)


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
                annotation = Annotation(f"{root / file}: {listed}", boxes)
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
    def fetch(i: int) -> Path:
        if not pairs[i].exists:
            raise UnreadableImage("it is listed, and the folder has no single image of that name")
        return root / pairs[i].image

    return folders.split_of(root, [pair.image for pair in pairs], [None] * len(pairs))._replace(
        origin=f"{root.resolve()}#{name}",
        fetch=fetch,
        stamp=lambda i: file_stamp(root / pairs[i].image) if pairs[i].exists else (),
        home=lambda i: (pairs[i].image, str(root.resolve())),
        annotation=lambda i: pairs[i].annotation,
    )
