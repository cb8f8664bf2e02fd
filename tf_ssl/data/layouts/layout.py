"""What the names of files and folders say: the split of an image, and which files annotate it."""

import collections
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from tf_ssl.core.errors import UsageError
from tf_ssl.data.decoders import decoding
from tf_ssl.data.layouts import files

IMAGE, MASK, DEPTH, DRAWING, BOXES = "image", "mask", "depth", "drawing", "boxes"

_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "eval"], "val"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_BY_WORD)})(?:set)?(?![a-z])")
_WORDS_OF_ROLE = {  # a name that has several takes the last of these
    IMAGE: "image img jpegimage photo rgb",
    MASK: "mask label annotation annot anno ann gt truth groundtruth seg segmentation trimap",
    DEPTH: "depth",
    DRAWING: "visualization visualisation viz vis overlay preview",
}
_ROLE_BY_WORD = {w: role for role, words in _WORDS_OF_ROLE.items() for w in words.split()}
_FILLERS = {"class", "object", "ground", "jpeg", "png", "npy", "binary", "semantic", "map", "tr"}
_WORD = re.compile(r"(?i:train|val|test)(?=annot)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W_A-Za-z]+")
_SIDECARS = (".xml", ".json", ".txt", ".npy")
_COCO_FILE = re.compile(r"(^|/)instances[^/]*\.json$")


def is_split_name(name: str) -> bool:
    return name.lower() in _SPLIT_BY_WORD


def split_in(name: str) -> str | None:
    """
    >>> split_in("instances_val2017"), split_in("PublicTest"), split_in("latest")
    ('val', 'test', None)
    """
    word = _SPLIT_WORD.search(" ".join(_WORD.findall(unicodedata.normalize("NFKC", name))).lower())
    return word and _SPLIT_BY_WORD[word[1]]


def splits_among(folders: Iterable[str], parent: Path | str) -> dict[str, str]:
    """Returns the folders that are train, val and test, if there is a train and another.

    Their names must differ in that word alone, so `seg_train` and `seg_test` are splits, while
    `bullet_train` and `test_tube` are classes.
    """
    families = collections.defaultdict(list)
    for folder in folders:
        if word := _SPLIT_WORD.search(name := folder.lower()):
            families[_SPLIT_WORD.sub("*", name, count=1)].append((_SPLIT_BY_WORD[word[1]], folder))
    found = [each for each in families.values() if len(each) > 1 and "train" in dict(each)]
    if len(found) > 1 or (found and len(dict(found[0])) < len(found[0])):
        raise unclear([folder for family in found for _, folder in family], parent)
    return dict(found[0]) if found else {}


def split_folders(names: Iterable[str], parent: Path | str) -> dict[str, str | None]:
    """Returns the split of each folder, at any depth in `names`, that is named for one."""
    bare = {each: parse(each)[1] for name in names for each in name.split("/")[:-1]}
    plain = {each for each in bare.values() if is_split_name(each.rstrip("0123456789_"))}
    named = plain.union(splits_among(sorted(set(bare.values()) - plain), parent).values())
    return {folder: split_in(rest) for folder, rest in bare.items() if rest in named}


def unclear(folders: Sequence[str], parent: Path | str) -> UsageError:
    return UsageError(
        f"{parent} holds {', '.join(folder + '/' for folder in folders)}, so it is "
        "unclear which images may be trained on. Give a folder that directly holds one train/, "
        "with at most one val/ and one test/, or give the folder of training images itself."
    )


@functools.lru_cache(2**16)
def parse(part: str) -> tuple[tuple[str, ...], str]:
    """Returns the roles that the words of a folder or file name give it, and its other words.

    >>> parse("train_masks"), parse("SegmentationClass"), parse("Cat 1")
    ((('mask',), 'train'), (('mask',), ''), ((), 'Cat 1'))
    """
    words = [word.lower() for word in _WORD.findall(part)]
    found = [_ROLE_BY_WORD.get(word) or _ROLE_BY_WORD.get(word.removesuffix("s")) for word in words]
    if not (roles := tuple(filter(None, found))):
        return (), part
    rest = [w for w, role in zip(words, found, strict=True) if not role and w not in _FILLERS]
    return roles + (DRAWING,) * (MASK in roles and "object" in words), "_".join(rest)


def key(name: str) -> str:
    """Returns what an image shares with an annotation of the same name in another folder.

    >>> key("train/images/day/a.jpg"), key("train/masks/day/a.png")
    ('train/day/a', 'train/day/a')
    """
    *folders, file = name.split("/")
    return "/".join([*filter(None, (parse(each)[1] for each in folders)), _stem(file)])


class Listing(NamedTuple):
    """The files below a folder."""

    root: Path
    names: list[str]
    annotations: dict[str, tuple[str, str | None]]  # by name: the role, and its photo's `key`

    @classmethod
    def of(cls, root: Path) -> Self:
        names = files.names_in(root)
        return cls(root, names, _annotations(root, names))

    @property
    def others(self) -> list[str]:
        return [name for name in self.names if name not in self.annotations]

    @property
    def photos(self) -> list[str]:
        return list(filter(decoding.has_image_suffix, self.others))

    @property
    def notes(self) -> list[str]:
        maps = list(filter(decoding.has_image_suffix, self.annotations))
        text = "Passed over {:,} masks and other annotations, such as {!r}."
        return [text.format(len(maps), first) for first in maps[:1]]

    @property
    def is_beside_annotations(self) -> bool:
        """Whether the photos lie in one folder such as `images/`, or one for each split."""
        if not (self.annotations or any(_COCO_FILE.search(name) for name in self.names)):
            return False
        one_each = {name.rpartition("/")[0]: name for name in self.photos}.values()
        if any(
            split_in(name.split("/")[0]) == "train" and not is_in(name, IMAGE) for name in one_each
        ):
            return False
        parents = {parent for name in one_each for parent in _role_folders(name, {IMAGE})}
        places = {tuple(itertools.filterfalse(split_in, each.split("/"))) for each in parents}
        return len(places) == 1 or any("/jpegimages/" in f"/{name.lower()}" for name in one_each)


def _annotations(root: Path, names: Sequence[str]) -> dict[str, tuple[str, str | None]]:
    """Finds the files that are no photos.

    A word such as "mask" is not enough, since it may name a class. The file must also pair with a
    photo, or share its kind with files that do, or lie in `masks/` beside `images/`.
    """
    marks = {name: _marks(name) for name in names}
    if len(set(marks.values())) < 2:
        return {}
    images = sorted(filter(decoding.has_image_suffix, names), key=lambda name: -len(marks[name]))
    by_key = {each: name for name in images for each in (_loose_keys(name)[0], key(name))}
    holders = {place for name in images for place in _role_folders(name, {IMAGE})}

    kinds = collections.defaultdict[object, dict[str, str | None]](dict)
    for name in (name for name in names if marks[name]):
        partners = (by_key.get(each, name) for each in (key(name), *_loose_keys(name)))
        photo = next((each for each in partners if len(marks[each]) < len(marks[name])), None)
        kinds[name.rpartition("/")[0], marks[name]][name] = photo

    found = {}
    for members in kinds.values():
        first, paired = next(iter(members)), [name for name in members if members[name]]
        role = max(marks[first], key=[*_WORDS_OF_ROLE, BOXES].index)
        is_set_apart = not holders.isdisjoint(_role_folders(first, {MASK, DEPTH, DRAWING}))
        samples = (files.fetch(root / name) for name in paired[:3])
        if is_set_apart or (paired and (role != MASK or all(map(decoding.is_flat, samples)))):
            for name in members if is_set_apart or 2 * len(paired) > len(members) else paired:
                found[name] = role, (photo := members[name]) and key(photo)
    return found


def _marks(name: str) -> tuple[str, ...]:
    """Returns the roles, other than that of a photo, that the path and the suffix speak for."""
    roles = [role for part in _stem(name).split("/") for role in parse(part)[0] if role != IMAGE]
    return (*roles, BOXES) if name.lower().endswith(_SIDECARS) else tuple(roles)


def is_in(name: str, role: str) -> bool:
    """Says whether one of the file's folders is named for `role` alone."""
    return bool(_role_folders(name, {role}))


def _role_folders(name: str, roles: set[str]) -> list[str]:
    """Returns the parents of the folders in `name` that are named for one of `roles` alone."""
    parts = name.split("/")[:-1]
    named = (i for i, (own, rest) in enumerate(map(parse, parts)) if own and not rest)
    return ["/".join(parts[:i]) for i in named if parse(parts[i])[0][-1] in roles]


def _loose_keys(name: str) -> list[str]:
    """Leaves the role's word out of the file's name too; and then also what follows that word."""
    folder, _, stem = key(name).rpartition("/")
    words = [word.lower() for word in _WORD.findall(stem)]
    end = next((i for i, word in enumerate(words) if parse(word)[0]), len(words))
    return [f"{folder}|{parse('_'.join(each))[1]}" for each in (words, words[:end])]


def _stem(name: str) -> str:
    return re.sub(r"\.[^./]*$", "", name)
