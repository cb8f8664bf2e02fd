"""Shares out the classes of a source, so that few-shot learning is scored on ones it never saw."""

import bisect
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.data.listing import LABEL_SEPARATOR, Source, Split, digest
from tf_ssl.data.sampling import Episode

# CIFAR-100's classes for validation and test; the others train. CIFAR-FS is by Bertinetto et al.
# (2019), and FC100, which keeps superclasses whole, by Oreshkin et al. (2018).
STANDARD = {
    "cifar_fs": {
        "val": "beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree "
        "motorcycle otter sea shark television tractor",
        "test": "baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose "
        "snail sweet_pepper table telephone wardrobe whale woman worm",
    },
    "fc100": {
        "val": "bear leopard lion tiger wolf camel cattle chimpanzee elephant kangaroo crab "
        "lobster snail spider worm hamster mouse rabbit shrew squirrel",
        "test": "beaver dolphin otter seal whale bee beetle butterfly caterpillar cockroach fox "
        "porcupine possum raccoon skunk baby boy girl man woman",
    },
}
_SHARES = {"val": 0.16, "test": 0.2}  # as in mini-ImageNet and CIFAR-FS


def class_names(source: Source) -> list[str]:
    names = {name for split in source.splits.values() for name in split.class_names if name}
    if any(LABEL_SEPARATOR in name for name in names):
        raise UsageError(f"Episodes take one label an image, and {source.name} has several.")
    return sorted(names)


def shared_out(source: Source, scheme: str, episode: Episode, seed: int) -> Source:
    """Returns train, val and test with no class in common. A class brings all its images."""
    names, notes = class_names(source), list(source.notes)
    held = standard(source, scheme) if scheme in STANDARD else held_out_by_folders(source)
    if not held:
        sizes = Counter(name for split in source.splits.values() for name in split.class_names)
        usable = [name for name in names if sizes[name] > episode.shots]
        held = _at_random(usable, episode, seed, source.name)
        counts = " and ".join(f"{len(each):,} for {name}" for name, each in held.items())
        notes.append(f"Of the {len(names):,} classes, {counts} are held out, at random.")
    train = set(names).difference(*held.values())
    return pooled(source, {"train": train, **held})._replace(notes=notes)


def held_out_by_folders(source: Source) -> dict[str, Collection]:
    """Returns the classes of val/ and test/, if train/ has none of them. Test gets any in both."""
    own = {name: set(split.class_names) - {None} for name, split in source.splits.items()}
    test = own.get("test", set())
    held = {"val": own.get("val", set()) - test, "test": test}
    is_apart = not own["train"] & (held["val"] | test)
    return {name: classes for name, classes in held.items() if classes and is_apart}


def standard(source: Source, scheme: str) -> dict[str, Collection]:
    held: dict[str, Collection] = {name: text.split() for name, text in STANDARD[scheme].items()}
    if missing := sorted(set().union(*held.values()) - set(class_names(source))):
        raise UsageError(
            f"`class_split={scheme}` needs CIFAR-100; {source.name} has no class {missing[0]!r}."
        )
    return held


def pooled(source: Source, classes: Mapping[str, Collection]) -> Source:
    """Returns a split for each set of `classes`, with their images from all of the source's."""
    parts = list(source.splits.values())
    levels = zip(*(part.root.split("/")[:-1] for part in parts), strict=False)
    root = "".join(f"{each[0]}/" for each in itertools.takewhile(lambda x: len({*x}) == 1, levels))
    starts = np.cumsum([0, *(part.size for part in parts)]).tolist()
    labels = [label for part in parts for label in part.class_names]

    def split(wanted: set[str]) -> Split:
        rows = [row for row, label in enumerate(labels) if label in wanted]

        def place(i: int) -> tuple[Split, int]:
            number = bisect.bisect_right(starts, rows[i]) - 1
            return parts[number], rows[i] - starts[number]

        def of(field: str, i: int) -> Any:
            part, row = place(i)
            return getattr(part, field)(row)

        def home(i: int) -> tuple[str, str]:
            part, row = place(i)
            return part.home(row) if part.home else (part.names[row], part.origin)

        places = map(place, range(len(rows)))
        return Split(
            root,
            f"{parts[0].origin}#{digest(ascii(sorted(wanted)).encode())}",
            [part.root.removeprefix(root) + part.names[row] for part, row in places],
            [labels[row] for row in rows],
            fetch=functools.partial(of, "fetch"),
            stamp=functools.partial(of, "stamp"),
            home=home,
            is_files=parts[0].is_files,
        )

    return source._replace(splits={name: split(set(each)) for name, each in classes.items()})


def _at_random(names: list[str], episode: Episode, seed: int, source: str) -> dict[str, Collection]:
    """With too few classes for three parts, the validation classes give the final score."""
    if len(names) < 2 * (ways := episode.ways):
        fewer = f"lower `ways` to {len(names) // 2}" if len(names) >= 4 else "lower `shots`"
        raise UsageError(
            f"{ways}-way episodes need {2 * ways} classes of at least {episode.shots + 1} images, "
            f"half of them to score on, and {source} has {len(names)}. Add images, {fewer}, or "
            "train with `method=sla`."
        )
    # Added classes leave the order of the others as it is, so that few change sides.
    left, held = sorted(names, key=lambda name: digest(ascii((seed, name)).encode())), {}
    for name, share in _SHARES.items():
        count = max(round(share * len(names)), ways)
        if len(left) - count >= ways:
            held[name], left = left[:count], left[count:]
    return dict(held)
