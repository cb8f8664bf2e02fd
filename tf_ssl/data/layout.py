"""Tells split folders from class folders, by name."""

import re
from collections.abc import Sequence
from pathlib import Path

from tf_ssl.errors import UsageError

_SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "eval"], "val"),
    **dict.fromkeys(["test", "testing", "holdout"], "test"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_BY_WORD)})(?:set)?(?![a-z])")


def is_split_name(name: str) -> bool:
    return name.lower() in _SPLIT_BY_WORD


def split_named(name: str) -> str:
    return _SPLIT_BY_WORD[name.lower()]


def split_in(name: str) -> str | None:
    """
    >>> split_in("instances_val2017"), split_in("latest")
    ('val', None)
    """
    word = _SPLIT_WORD.search(name.lower())
    return word and _SPLIT_BY_WORD[word[1]]


def splits_among(folders: Sequence[Path]) -> dict[str, Path]:
    """Returns the folders that are train, val and test, if there is a train and another.

    Their names must differ in that word alone, so `seg_train` and `seg_test` are splits, while
    `bullet_train` and `test_tube` are classes.
    """
    families: dict[str, list[tuple[str, Path]]] = {}
    for folder in folders:
        if word := _SPLIT_WORD.search(name := folder.name.lower()):
            family = families.setdefault(_SPLIT_WORD.sub("*", name, count=1), [])
            family.append((_SPLIT_BY_WORD[word[1]], folder))
    found = [each for each in families.values() if len(each) > 1 and "train" in dict(each)]
    if len(found) > 1 or (found and len(dict(found[0])) < len(found[0])):
        raise unclear([folder for family in found for _, folder in family])
    return dict(found[0]) if found else {}


def unclear(folders: Sequence[Path]) -> UsageError:
    return UsageError(
        f"{folders[0].parent} holds {', '.join(folder.name + '/' for folder in folders)}, so it is "
        "unclear which images may be trained on. Give a folder that directly holds one train/, "
        "with at most one val/ and one test/, or give the folder of training images itself."
    )
