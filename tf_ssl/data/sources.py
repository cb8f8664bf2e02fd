"""Opens a SOURCE, and decodes it once, in parallel."""

import concurrent.futures
import contextlib
import itertools
import os
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from tf_ssl.data import catalogs, folders
from tf_ssl.data.decoding import FORMATS, UnreadableImage, read_image
from tf_ssl.data.image_set import NO_LABEL, ImageSet
from tf_ssl.data.listing import Item, Source, Split
from tf_ssl.data.store import PixelStore
from tf_ssl.errors import UsageError

_SAMPLE_SIZE = 15
_IMAGES_PER_TASK = 16
_WORKERS = min(os.cpu_count() or 1, 16)


class Decoded(NamedTuple):
    name: str
    splits: dict[str, ImageSet]
    class_names: list[str]  # those of the training split; empty if it has fewer than two
    unknown_classes: list[str]  # only in other splits, where their images count as unlabelled
    skipped: list[dict[str, str]]  # path, reason

    @property
    def only_split(self) -> ImageSet:
        (images,) = self.splits.values()
        return images


def open_source(name: str) -> Source:
    """Lists a folder, `tfds:NAME` or the digits."""
    if name == catalogs.DIGITS:
        return catalogs.open_digits()
    if name.startswith(catalogs.TFDS_PREFIX):
        return catalogs.open_tfds(name)
    return folders.open_folder(name)


def open_whole(name: str) -> Source:
    """Lists everything in a source, or one file, as a single split."""
    if not name.startswith((catalogs.DIGITS, catalogs.TFDS_PREFIX)):
        return folders.open_whole(name)
    splits = open_source(name).splits.values()

    def items() -> Iterable[Item]:
        return itertools.chain.from_iterable(split.items() for split in splits)

    return Source(name, {"all": Split(sum(split.size for split in splits), items, items)})


def open_held_out(name: str) -> Source:
    """Lists a source's first split with labels among test and val, or else its only one."""
    splits = open_source(name).splits
    for split in ("test", "val"):
        if split in splits and any(item.class_name for item in splits[split].items()):
            return Source(name, {split: splits[split]})
    return Source(name, {"train": splits["train"]})


def typical_side(source: Source) -> int:
    """Returns the median shorter side of a few training images; refuses fewer than two."""
    sides: list[int] = []
    for item in source.splits["train"].sample():
        with contextlib.suppress(UnreadableImage):
            sides.append(min(read_image(item.image).shape[:2]))
        if len(sides) == _SAMPLE_SIZE:
            break
    if len(sides) < 2:
        raise UsageError(
            f"{source.name} has {'only one' if sides else 'no'} readable training image, and at "
            f"least 2 are needed. Add images in one of these formats: {', '.join(FORMATS)}."
        )
    return statistics.median_low(sides)


def decode(
    source: Source, side: int, scratch: Path, class_names: list[str] | None = None
) -> Decoded:
    """Decodes every split to the shorter side `side`, into a temporary file in `scratch`.

    Labels index `class_names`, which by default are those of the training split.
    """
    read: list[tuple[str, str, str | None]] = []
    skipped: list[dict[str, str]] = []

    def images(progress: tqdm) -> Iterator[np.ndarray]:
        for split_name, split in source.splits.items():
            for item, result in _read_in_parallel(split.items(), side):
                progress.update()
                if isinstance(result, str):
                    skipped.append({"path": item.path, "reason": result})
                else:
                    read.append((split_name, item.path, item.class_name))
                    yield result

    total = sum(split.size for split in source.splits.values())
    with tqdm(desc="Reading", total=total, unit=" images", leave=False, disable=None) as progress:
        store = PixelStore(images(progress), side, scratch)

    if not read:
        raise UsageError(f"{source.name} has no readable image. Use {', '.join(FORMATS)}.")
    splits, paths, names = np.array(read, object).T
    if class_names is None:
        found = sorted(set(names[splits == "train"]) - {None})
        class_names = found if len(found) > 1 else []
    index = {name: i for i, name in enumerate(class_names)}
    labels = np.array([index.get(name, NO_LABEL) for name in names])
    everything = ImageSet(store, np.arange(len(read)), paths, labels)
    unknown = sorted(set(names) - {None, *class_names}) if class_names else []
    by_split = {name: everything[splits == name] for name in source.splits}
    return Decoded(source.name, by_split, class_names, unknown, skipped)


def _read_in_parallel(items: Iterable[Item], side: int) -> Iterator[tuple[Item, np.ndarray | str]]:
    """Yields each item, in order, with its pixels or the reason why it cannot be read."""

    def read(item: Item) -> np.ndarray | str:
        try:
            return read_image(item.image, side)
        except UnreadableImage as error:
            return str(error)

    remaining = iter(items)
    # Threads suffice, as Pillow releases the interpreter lock. Rounds keep the queue short.
    with concurrent.futures.ThreadPoolExecutor(_WORKERS) as pool:
        while work := list(itertools.islice(remaining, 4 * _WORKERS * _IMAGES_PER_TASK)):
            tasks = [work[i : i + _IMAGES_PER_TASK] for i in range(0, len(work), _IMAGES_PER_TASK)]
            results = pool.map(lambda task: [read(item) for item in task], tasks)
            yield from zip(work, itertools.chain.from_iterable(results), strict=True)
