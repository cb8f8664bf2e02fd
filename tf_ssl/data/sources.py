"""Opens a SOURCE, and reads it into labelled images."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tf_ssl.data import cache, catalogs, deep, folders, labels_file
from tf_ssl.data.decoding import FORMATS, UnreadableImage, has_image_suffix, stored_size
from tf_ssl.data.dense import pairing
from tf_ssl.data.dense.names import is_annotated
from tf_ssl.data.image_set import NO_LABEL, ImageSet
from tf_ssl.data.listing import LABEL_SEPARATOR, Source
from tf_ssl.data.settings import DIGITS, CacheSettings, Ranges
from tf_ssl.data.store import PixelStore
from tf_ssl.errors import UsageError

_SAMPLE_SIZE = 15
# A split is refused when both are exceeded.
_MOST_FAILURES, _LARGEST_FAILING_SHARE = 5, 0.25


class Decoded(NamedTuple):
    name: str
    splits: dict[str, ImageSet]
    class_names: list[str]  # those of the training split; empty if it has fewer than two
    unknown_classes: list[str]  # only in other splits, where their images count as unlabelled
    skipped: list[dict[str, str]]  # path, reason
    ranges: Ranges
    notes: list[str]  # to tell the user

    @property
    def is_multi_label(self) -> bool:
        """If so, each of `class_names` is a set of labels, from any split."""
        return any(LABEL_SEPARATOR in name for name in self.class_names)

    @property
    def single_labels(self) -> list[str]:
        return sorted(set().union(*map(labels_in, self.class_names)))

    def sets(self, labels: Sequence[str]) -> np.ndarray:
        """Returns which of `labels` each of `class_names` holds: bool [sets, labels]."""
        sets = [*map(labels_in, self.class_names)]
        return np.array([[label in each for label in labels] for each in sets])

    def targets(self, images: ImageSet, labels: Sequence[str]) -> np.ndarray:
        """Returns class indices; or with several labels an image, bool [images, labels]."""
        return self.sets(labels)[images.labels] if self.is_multi_label else images.labels


def labels_in(class_name: str | None) -> set[str]:
    return set(class_name.split(LABEL_SEPARATOR) if class_name else ())


def is_catalog(name: str) -> bool:
    return name.startswith((DIGITS, catalogs.TFDS_PREFIX))


def open_source(name: str) -> Source:
    """Lists a folder, a CSV file, `tfds:NAME` or the digits."""
    if name == DIGITS:
        return catalogs.open_digits()
    if name.startswith(catalogs.TFDS_PREFIX):
        return catalogs.open_tfds(name)
    if is_annotated(Path(name).expanduser()):  # images/ and masks/ are no classes
        return pairing.open_folder(name, task=None)
    return labels_file.open_csv(name) if _is_table(name) else folders.open_folder(name)


def open_whole(name: str) -> Source:
    """Lists everything in a source, whatever its layout, or one file."""
    return open_source(name) if is_catalog(name) or _is_table(name) else folders.open_whole(name)


def open_held_out(name: str) -> Source:
    """Lists a source's first split with labels among test and val, or else its only one."""
    splits = open_source(name).splits
    for split in ("test", "val"):
        if split in splits and any(splits[split].class_names):
            return Source(name, {split: splits[split]})
    return Source(name, {"train": splits["train"]})


def typical_side(source: Source, which: Callable[[tuple[int, int]], int] = min) -> int:
    """Returns the median shorter, or `max`, side of a few training images; refuses under two."""
    train, sides, failure = source.splits["train"], [], ""
    for row in np.random.default_rng(0).permutation(train.size):
        try:
            sides.append(which(stored_size(train.fetch(row))))
        except UnreadableImage as error:
            failure = f" ({train.root}{train.names[row]}: {error})"
        if len(sides) == _SAMPLE_SIZE:
            break
    if len(sides) < 2:
        raise UsageError(
            f"{source.name} has {'only one' if sides else 'no'} readable training image{failure}, "
            f"and at least 2 are needed, in one of these formats: {', '.join(FORMATS)}."
        )
    return statistics.median_low(sides)


def decode(
    source: Source, side: int, values: Mapping[str, Any], class_names: list[str] | None = None
) -> Decoded:
    """Reads every split at the shorter side `side`.

    `values` may hold `CacheSettings` and `Ranges`; a range that it lacks is fitted to the training
    split. Labels index `class_names`, which by default are those of the training split.
    """
    settings, ranges = CacheSettings.pick(values), Ranges.pick(values)
    stores, notes = {}, []
    if "train" in source.splits:
        stores["train"] = PixelStore(source.splits["train"], side, ranges, settings)
        fitted = _fitted_ranges(stores["train"], [k for k in deep.KINDS if k not in values])
        for kind, (black, white) in fitted.items():
            notes.append(f"Values from {black:g} to {white:g} are black to white (--{kind}).")
        if ranges != (ranges := dataclasses.replace(ranges, **fitted)):
            stores.clear()
    for name, split in source.splits.items():
        stores[name] = stores.get(name) or PixelStore(split, side, ranges, settings)

    readable, skipped = {}, list[dict[str, str]]()
    for name, store in stores.items():
        failures = store.failures | _out_of_range(store)
        _refuse_many(failures, store, is_catalog(source.name))
        readable[name] = np.delete(np.arange(store.split.size), list(failures))
        root, names = store.split.root, store.split.names
        skipped += ({"path": root + names[i], "reason": failures[i]} for i in sorted(failures))
    if not any(map(len, readable.values())):
        first = " {path}: {reason}.".format(**skipped[0]) if skipped else ""
        raise UsageError(f"{source.name} has no readable image.{first} Use {', '.join(FORMATS)}.")

    classes = {
        name: [source.splits[name].class_names[i] for i in map(int, rows)]
        for name, rows in readable.items()
    }
    everywhere = {name for each in classes.values() for name in each if name}
    if class_names is None:
        has_sets = any(LABEL_SEPARATOR in name for name in everywhere) or "train" not in classes
        found = everywhere if has_sets else {name for name in classes["train"] if name}
        class_names = sorted(found) if len(found) > 1 else []
    index: dict[str | None, int] = {name: i for i, name in enumerate(class_names)}
    splits = {
        name: ImageSet(
            stores[name],
            rows,
            np.array([index.get(c, NO_LABEL) for c in classes[name]], int),
            has_label_sets=any(LABEL_SEPARATOR in each for each in class_names),
        )
        for name, rows in readable.items()
    }
    unknown = sorted(everywhere - set(class_names)) if class_names else []
    notes += _streaming_notes(sum(store.streamed for store in stores.values()), settings)
    return Decoded(source.name, splits, class_names, unknown, skipped, ranges, notes)


def are_too_many(failures: int, total: int) -> bool:
    return failures > max(_MOST_FAILURES, _LARGEST_FAILING_SHARE * total)


def _is_table(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv"))


def _fitted_ranges(store: PixelStore, kinds: list[str]) -> dict[str, Any]:
    fitted = {}
    for kind in kinds:
        rows = (store.records["kind"] == deep.KINDS.index(kind)) & store.records["shape"].any(1)
        if rows.any():
            low, high = store.records["low"][rows].min(), store.records["high"][rows].max()
            fitted[kind] = deep.fitting_range(kind, float(low), float(high))
    return fitted


def _out_of_range(store: PixelStore) -> dict[int, str]:
    """Finds images on another scale than the run's, which would come out blank."""
    failures: dict[Any, str] = {}
    for number, kind in enumerate(deep.KINDS):
        black, white = getattr(store.ranges, kind)
        far = (store.records["kind"] == number) & (store.records["median"] > 2 * white - black)
        reason = f"most values are far above the run's range of {black:g} to {white:g}"
        failures |= dict.fromkeys(np.flatnonzero(far & store.records["shape"].any(1)), reason)
    return failures


def _refuse_many(failures: Mapping[int, str], store: PixelStore, all_are_images: bool) -> None:
    """Files that do not claim to be images, such as annotations, do not count."""
    split = store.split
    rows = [row for row in failures if all_are_images or has_image_suffix(split.names[row])]
    total = split.size - len(failures) + len(rows)
    if are_too_many(len(rows), total):
        raise UsageError(
            f"{len(rows):,} of the {total:,} images in {split.root or '.'} cannot be read, such as "
            f"{split.names[rows[0]]}: {failures[rows[0]]}. Check that they were copied whole, or "
            "move them away."
        )


def _streaming_notes(streamed: int, settings: CacheSettings) -> list[str]:
    if not (streamed and settings.cache_gb):
        return []
    cause = "has no room (--cache_gb)" if cache.is_usable(settings) else "cannot be written to"
    return [
        f"{streamed:,} images are decoded each time they are used, as the cache in "
        f"{cache.folder(settings)} {cause}."
    ]
