"""Opens a SOURCE, and reads it into labelled images."""

import itertools
import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from tf_ssl.core.errors import UsageError
from tf_ssl.core.messages import log, report_skipped
from tf_ssl.data import cache
from tf_ssl.data.annotations import pairing
from tf_ssl.data.dataset import NO_LABEL, Dataset
from tf_ssl.data.decoders import deep, kinds
from tf_ssl.data.decoders.decoding import (
    FORMATS,
    UnreadableImage,
    has_image_suffix,
    read_bands,
    stored_size,
)
from tf_ssl.data.layouts import catalogs, files, folders, labels_file, layout, spelling
from tf_ssl.data.listing import LABEL_SEPARATOR, Source, Split, label_set
from tf_ssl.data.spec import (
    DIGITS,
    FULL_RANGES,
    TABLE,
    TFDS_PREFIX,
    CacheSettings,
    InputSpec,
    Range,
    Ranges,
    ReadingSettings,
)
from tf_ssl.data.store import PixelStore

Images: TypeAlias = str | os.PathLike | Image.Image | np.ndarray | Iterable[Any]

_GIVEN, _CHANNELS = "the list", ((), (1,), (3,), (4,))
_SAMPLE_SIZE = 15
USUAL_BANDS = 32  # of a spectrogram for a new network
# A split is refused when both are exceeded.
_MOST_FAILURES, _LARGEST_FAILING_SHARE = 5, 0.25


class Decoded(NamedTuple):
    name: str
    splits: dict[str, Dataset]
    class_names: list[str]  # those of the training split; empty if it has fewer than two
    unknown_classes: list[str]  # only in other splits, where their images count as unlabelled
    skipped: list[dict[str, str]]  # path, reason
    spec: InputSpec  # with the ranges that were fitted
    notes: list[str]  # to tell the user

    @property
    def is_multi_label(self) -> bool:
        """If so, each of `class_names` is a set of labels, from any split."""
        return any(LABEL_SEPARATOR in name for name in self.class_names)

    @property
    def paths(self) -> list[str]:
        return [path for images in self.splits.values() for path in images.paths]

    @property
    def single_labels(self) -> list[str]:
        return sorted(set().union(*map(labels_in, self.class_names)))

    def sets(self, labels: Sequence[str]) -> np.ndarray:
        """Returns which of `labels` each of `class_names` holds: bool [sets, labels]."""
        sets = [*map(labels_in, self.class_names)]
        return np.array([[label in each for label in labels] for each in sets])

    def targets(self, images: Dataset, labels: Sequence[str]) -> np.ndarray:
        """Returns class indices; or with several labels an image, bool [images, labels]."""
        return self.sets(labels)[images.labels] if self.is_multi_label else images.labels


def labels_in(class_name: str | None) -> set[str]:
    return set(class_name.split(LABEL_SEPARATOR) if class_name else ())


def is_catalog(name: str) -> bool:
    return name.startswith((DIGITS, TFDS_PREFIX))


def path_of(name: str) -> Path:
    """Returns the file or folder of a source, without what follows a table's name."""
    return Path(table[1] if (table := TABLE.fullmatch(name)) else name).expanduser()


def lasting_name(name: str) -> str:
    """Returns a name by which a source is found from any working directory."""
    file = table[1] if (table := TABLE.fullmatch(name)) else name
    return name if is_catalog(name) else f"{path_of(name).absolute()}{name[len(file) :]}"


def exists(name: str) -> bool:
    return is_catalog(name) or files.is_folder(path_of(name)) or files.is_file(path_of(name))


def open_source(name: str) -> Source:
    """Lists a folder, a zip archive, a table, `tfds:NAME` or the digits."""
    if name == DIGITS:
        return catalogs.open_digits()
    if name.startswith(TFDS_PREFIX):
        return catalogs.open_tfds(name)
    if not files.is_folder(root := path_of(name)):
        if table := TABLE.fullmatch(name):
            return _in_one_spelling(labels_file.open_table(name, root, table[2] or ""))
        problem = "is a file" if root.exists() else "does not exist"
        raise UsageError(
            f"{name} {problem}. Give a folder or zip archive of images, a table of paths and "
            "labels (.csv, .tsv, .txt or .xlsx), or tfds:NAME."
        )
    listing = layout.Listing.of(root)
    if listing.is_beside_annotations:  # images/ and masks/ are no classes
        return pairing.list_splits(name, listing, task=None)
    splits, notes = folders.list_splits(root, listing.others)
    return _in_one_spelling(Source(name, splits, listing.notes + notes))


def open_images(images: Images, spec: InputSpec | None = None) -> Source:
    """Lists all photos in a source, whatever its layout; or one file; or a program's own images."""
    if not isinstance(images, str | os.PathLike):
        return _given_one_by_one(images, spec or InputSpec())
    if files.is_folder(path := path_of(name := os.fspath(images))):
        listing = layout.Listing.of(path)
        return Source(name, {"all": folders.by_class_folder(path, listing.others)}, listing.notes)
    if is_catalog(name) or TABLE.fullmatch(name):
        return open_source(name)
    if not (path.exists() or files.is_file(path)):
        raise UsageError(f"{name} does not exist. Give an image, or a folder of images.")
    single = files.split_of(path.parent, [path.name], [None])
    return Source(name, {"all": single._replace(origin=str(path.resolve()))})


def spelled_like(source: Source, class_names: Sequence[str]) -> Source:
    return _respelled(source, spelling.like(class_names))


def label_matrix(images: Dataset, class_names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Returns which of `class_names` each image has, as bool [N, classes], and its other labels."""
    sets = [labels_in(images.store.split.class_names[row]) for row in images.rows]
    matrix = np.zeros((len(sets), len(class_names)), bool)
    columns = {name: i for i, name in enumerate(class_names)}
    for row, labels in zip(matrix, sets, strict=True):
        row[[columns[label] for label in labels if label in columns]] = True
    return matrix, sorted(set().union(*sets) - columns.keys())


def _respelled(source: Source, spelled: Callable[[str], str]) -> Source:
    def split_of(split: Split) -> Split:
        names = {name: label_set(map(spelled, labels_in(name))) for name in {*split.class_names}}
        return split._replace(class_names=[names[name] for name in split.class_names])

    return source._replace(splits={name: split_of(each) for name, each in source.splits.items()})


def typical_side(
    source: Source,
    which: Callable[[tuple[int, int]], int] = min,
    fewest: int = 2,
    spec: InputSpec | None = None,
) -> int:
    """Returns the median shorter, or `max`, side of a few training images. Refuses too few."""
    train, sides, failure = source.splits["train"], [], ""
    if spec and spec.is_sound:
        return USUAL_BANDS
    for row in np.random.default_rng(0).permutation(train.size):
        try:
            file, has_bands = train.fetch(row), spec and spec.file_channels
            sides.append(which(read_bands(file).shape[:2] if has_bands else stored_size(file)))
        except (UnreadableImage, OSError) as error:
            failure = f" ({train.root}{train.names[row]}: {error})"
        if len(sides) == _SAMPLE_SIZE:
            break
    if len(sides) < fewest:
        raise UsageError(
            f"{source.name} has {'only one' if sides else 'no'} readable training image{failure}, "
            f"and at least {fewest} are needed, in one of these formats: {', '.join(FORMATS)}."
        )
    return statistics.median_low(sides)


def read(
    source: Source,
    spec: InputSpec,
    settings: ReadingSettings,
    class_names: list[str] | None = None,
    is_quiet: bool = False,
) -> Decoded:
    """Decodes `source` for a fitted model, and logs what was skipped."""
    data = decode(source, spec.with_ranges(settings), settings, class_names)
    if data.skipped and source.name == _GIVEN:  # the answers must match the list, one for one
        raise UsageError("Cannot read the image {path}: {reason}.".format(**data.skipped[0]))
    if not is_quiet:
        for note in data.notes:
            log.info(note)
        report_skipped(data.skipped)
    return data


def decode(
    source: Source, spec: InputSpec, settings: CacheSettings, class_names: list[str] | None = None
) -> Decoded:
    """Reads every split.

    A range that `spec` lacks is fitted to the training images, or else to the others. Labels index
    `class_names`, which by default are those of the training split.
    """
    stores, notes = dict[str, PixelStore](), list(source.notes)
    kinds.check_can_read(spec, source.name)

    def store_of(name: str) -> PixelStore:
        if name not in stores or stores[name].spec != spec:
            stores[name] = PixelStore(source.splits[name], spec, settings)
        return stores[name]

    for chosen in (source.splits.keys() & {"train"}, source.splits):
        for kind, (black, white) in _fitted_ranges([*map(store_of, chosen)], spec).items():
            notes.append(f"Values from {black:g} to {white:g} are black to white (`{kind}`).")
            spec = spec.replace(**{kind: (black, white)})
    stores = {name: store_of(name) for name in [*stores]}
    if not is_catalog(source.name) and source.name != _GIVEN:
        path, used = path_of(source.name), [store.cache_file for store in stores.values()]
        cache.forget_deleted(path.parent if TABLE.fullmatch(source.name) else path, settings, used)

    rows_of, skipped = {}, list(source.skipped)
    for name, store in stores.items():
        failures = store.failures | _out_of_range(store)
        _refuse_many(failures, store, is_catalog(source.name))
        rows_of[name], unreadable = _sorted_out(store, failures)
        skipped += unreadable
    if not any(map(len, rows_of.values())):
        first = " {path}: {reason}.".format(**skipped[0]) if skipped else ""
        raise UsageError(f"{source.name} has no readable image.{first} Use {', '.join(FORMATS)}.")

    classes = {
        name: [source.splits[name].class_names[i] for i in map(int, rows)]
        for name, rows in rows_of.items()
    }
    everywhere = {name for each in classes.values() for name in each if name}
    if class_names is None:
        has_sets = any(LABEL_SEPARATOR in name for name in everywhere) or "train" not in classes
        found = everywhere if has_sets else {name for name in classes["train"] if name}
        class_names = sorted(found) if len(found) > 1 else []
    index: dict[str | None, int] = {name: i for i, name in enumerate(class_names)}
    splits = {
        name: Dataset(
            stores[name],
            rows,
            np.array([index.get(c, NO_LABEL) for c in classes[name]], int),
            has_label_sets=any(LABEL_SEPARATOR in each for each in class_names),
        )
        for name, rows in rows_of.items()
    }
    unknown = sorted(everywhere - set(class_names)) if class_names else []
    notes += _streaming_notes(sum(store.streamed for store in stores.values()), settings)
    return Decoded(source.name, splits, class_names, unknown, skipped, spec, notes)


def readable(
    split: Split, spec: InputSpec, settings: CacheSettings
) -> tuple[Dataset, list[dict[str, str]]]:
    """Reads a part of a source for a settled `spec`. Returns its images, and what was skipped."""
    store = PixelStore(split, spec, settings)
    rows, skipped = _sorted_out(store, store.failures | _out_of_range(store))
    return Dataset(store, rows, np.full(len(rows), NO_LABEL)), skipped


def _sorted_out(
    store: PixelStore, failures: Mapping[int, str]
) -> tuple[np.ndarray, list[dict[str, str]]]:
    root, names = store.split.root, store.split.names
    skipped = [{"path": root + names[i], "reason": failures[i]} for i in sorted(failures)]
    return np.delete(np.arange(store.split.size), list(failures)), skipped


def are_too_many(failures: int, total: int) -> bool:
    return failures > max(_MOST_FAILURES, _LARGEST_FAILING_SHARE * total)


def _given_one_by_one(images: Any, spec: InputSpec) -> Source:
    """Takes paths, PIL images and uint8 arrays. Nothing of them goes into the cache on disk."""
    shape = getattr(images, "shape", ())
    is_one = isinstance(images, Image.Image) or shape[2:] in ((3,), (4,))
    if spec.like():
        is_one = (
            len(shape) == 1
            if spec.is_sound
            else len(shape) == 3 and spec.file_channels in shape[::2]
        )
    items, names = [images] if is_one else list(images), []
    for i, item in enumerate(items):
        names.append(os.fspath(item) if isinstance(item, str | os.PathLike) else str(i))
        if isinstance(item, Image.Image):
            item.load()  # here, as a thread could not do it safely
        elif isinstance(item, str | os.PathLike):
            items[i] = Path(item).expanduser()
        elif spec.like():
            items[i] = np.asarray(item)
        else:
            array = np.asarray(item)
            if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in _CHANNELS:
                raise UsageError(
                    "Give paths, PIL images, or uint8 arrays [H, W, 3] of pixels 0-255. "
                    f"Received: an image of type {array.dtype} and shape {array.shape}."
                )
            items[i] = array[..., 0] if array.shape[2:] == (1,) else array

    def fetch(row: int) -> Any:
        return files.fetch(items[row]) if isinstance(items[row], Path) else items[row]

    return Source(_GIVEN, {"all": Split("", "", names, [None] * len(names), fetch, int)})


def _in_one_spelling(source: Source) -> Source:
    """The training images' spelling of a class goes before that of the others."""
    labels = {
        name: [label for each in split.class_names for label in labels_in(each)]
        for name, split in source.splits.items()
    }
    trained, known = spelling.unified(labels["train"]), set(labels["train"])
    anywhere = spelling.unified(itertools.chain(*labels.values()))
    return _respelled(
        source, lambda name: trained(name) if trained(name) in known else anywhere(name)
    )


def _fitted_ranges(stores: list[PixelStore], given: Ranges) -> dict[str, Range]:
    fitted = {}
    for number, kind in enumerate(deep.KINDS):
        found = [store.records[store.records["kind"] == number] for store in stores]
        records = np.concatenate([np.zeros(0, cache.RECORD), *found])
        records = records[records["shape"].any(axis=1)]
        if len(records) and not getattr(given, kind):
            varies = records["low"] < records["high"]  # a tile may hold nothing but "no data"
            records = records[varies] if varies.any() else records
            fitted[kind] = deep.fitting_range(kind, records["low"].min(), records["high"].max())
    return fitted


def _out_of_range(store: PixelStore) -> dict[int, str]:
    """Finds images on another scale than the run's, which would come out blank."""
    failures: dict[Any, str] = {}
    for number, kind in enumerate(deep.KINDS):
        black, white = getattr(store.spec, kind) or FULL_RANGES[kind]
        far = (store.records["kind"] == number) & (store.records["median"] > 2 * white - black)
        reason = f"most values are far above the run's range of {black:g} to {white:g}"
        failures |= dict.fromkeys(np.flatnonzero(far & store.records["shape"].any(1)), reason)
    return failures


def _refuse_many(failures: Mapping[int, str], store: PixelStore, all_are_images: bool) -> None:
    """Files that do not claim to be images, such as annotations, do not count."""
    split = store.split
    claims = kinds.kind_of if store.spec.like() else has_image_suffix
    rows = [row for row in failures if all_are_images or claims(split.names[row])]
    total = split.size - len(failures) + len(rows)
    if are_too_many(len(rows), total):
        raise UsageError(
            f"{len(rows):,} of the {total:,} images in {split.root or '.'} cannot be read, such as "
            f"{split.names[rows[0]]}: {failures[rows[0]]}. Replace or convert them, or move "
            "them away."
        )


def _streaming_notes(streamed: int, settings: CacheSettings) -> list[str]:
    if not (streamed and settings.cache_gb):
        return []
    cause = "has no room (`cache_gb`)" if cache.is_usable(settings) else "cannot be written to"
    return [
        f"{streamed:,} images are decoded each time they are used, as the cache in "
        f"{cache.folder(settings)} {cause}."
    ]
