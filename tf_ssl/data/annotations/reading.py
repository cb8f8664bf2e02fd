"""Checks every image against its annotation, before training starts."""

import collections
import contextlib
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, cast

import numpy as np

from tf_ssl.core.errors import UsageError
from tf_ssl.data import sources
from tf_ssl.data.annotations import pairing
from tf_ssl.data.annotations.examples import AnnotatedSet, Examples, Seen
from tf_ssl.data.annotations.kind import Kind
from tf_ssl.data.annotations.maps import Depths, Masks
from tf_ssl.data.annotations.objects import Objects
from tf_ssl.data.annotations.settings import AnnotationSettings
from tf_ssl.data.annotations.turning import turned_size
from tf_ssl.data.decoders import decoding
from tf_ssl.data.decoders.decoding import UnreadableImage
from tf_ssl.data.layouts import catalogs, files
from tf_ssl.data.layouts.layout import Listing
from tf_ssl.data.listing import Source, Split, digest
from tf_ssl.data.store import POOL

_KINDS: dict[str, Any] = {"segmentation": Masks, "detection": Objects, "depth": Depths}


def open_source(name: str, task: str, settings: AnnotationSettings) -> Source:
    if not name.startswith(catalogs.TFDS_PREFIX):
        if not files.is_folder(root := sources.path_of(name)):
            raise UsageError(f"{name} is no folder. Give the one with images and annotations.")
        return pairing.list_splits(
            name, Listing.of(root), task, settings.trainval, settings.train_aug
        )
    if task == "depth" and (source := catalogs.open_tfds(name)).splits["train"].annotation:
        return source
    raise UsageError(f"Of TFDS, only depth maps are read, as in nyu_depth_v2. Received: {name}.")


def annotate(data: sources.Decoded, task: str, settings: AnnotationSettings) -> sources.Decoded:
    """Returns `data` as `AnnotatedSet`s, without the images whose annotation cannot be used."""
    kind: Kind = _KINDS[task](settings)
    readers = {name: _Reader(images.store.split, kind) for name, images in data.splits.items()}
    frame, notes = _usual_frame(data, readers, settings.annotated)
    skipped, splits = list(data.skipped), dict(data.splits)
    gists: dict[str, dict[str, Any]] = {name: {} for name in splits}
    for name, images in data.splits.items():
        reader, rows = readers[name], images.rows.tolist()
        seen, failures = dict[int, Seen](), {}
        for row, look in zip(rows, POOL.map(partial(reader.look, frame), rows), strict=True):
            path = reader.listed(row).path
            if isinstance(look, str):
                failures[path] = look
                continue
            seen[row], gists[name][path] = look, look.gist
            if look.flaws:
                reason = f"{', and '.join(look.flaws)}; the rest is used"
                skipped.append({"path": path, "reason": reason})
        if sources.are_too_many(len(failures), len(rows)) or (name == "train" and not seen):
            path, reason = next(iter(failures.items()))
            raise UsageError(
                f"{len(failures):,} of the {len(rows):,} {name} images have no usable annotation, "
                f"such as {path}: {reason}. Mend them, or move them away."
            )
        skipped += ({"path": path, "reason": reason} for path, reason in failures.items())
        examples = Examples(images.store, kind, partial(reader.upright, frame), seen)
        kept = np.array(list(seen), int)
        splits[name] = AnnotatedSet(images.store, kept, np.zeros_like(kept), examples=examples)
    if revised := kind.revised(gists["train"]):
        return annotate(data, task, settings.replace(**revised))
    known = cast(AnnotatedSet, splits["train"]).classes
    for name in [name for name in splits if name != "train" and known]:
        if known.isdisjoint(cast(AnnotatedSet, splits[name]).classes):
            count = len(splits.pop(name))
            notes.append(f"Not used, showing none of the training classes: {count:,} of {name}")
    others = {k: v for name in splits if name != "train" for k, v in gists[name].items()}
    return data._replace(
        splits=splits,
        class_names=kind.learn(gists["train"], others),
        unknown_classes=list(kind.unknown),
        skipped=skipped,
        notes=[*data.notes, *notes],
    )


class _Reader:
    """Reads a split's annotations. A frame is "upright" or "stored": what was annotated."""

    def __init__(self, split: Split, kind: Kind) -> None:
        assert split.annotation, "open_source gives every split its annotations"
        self.listed, self._kind = split.annotation, kind
        self._geometry = cache(lambda row: decoding.geometry(split.fetch(row)))

    def upright(self, usual_frame: str, row: int) -> Any:
        (annotation, frames), (stored, orientation) = self._read(row), self._geometry(row)
        frame = usual_frame if usual_frame in frames else frames[0]
        size = turned_size(stored, orientation)
        return annotation.turned(orientation if frame == "stored" else 1, size)

    def look(self, usual_frame: str, row: int) -> Seen | str:
        """A string says why the annotation cannot be used."""
        try:
            each = self.upright(usual_frame, row)
        except (UnreadableImage, OSError) as error:
            return str(error)
        return Seen(each.size, self._kind.gist(each), digest(each.content()), each.flaws)

    def evidence(self, row: int) -> tuple[str, ...]:
        """Returns the frames that fit, if EXIF turns the image and not its annotation."""
        with contextlib.suppress(UnreadableImage, OSError):
            if self._geometry(row)[1] != 1:
                annotation, frames = self._read(row)
                return () if annotation.is_upright else frames
        return ()

    def _read(self, row: int) -> tuple[Any, tuple[str, ...]]:
        if (listed := self.listed(row)).source is None:
            raise UnreadableImage(listed.trouble)
        stored, orientation = self._geometry(row)
        sizes = {"upright": (upright := turned_size(stored, orientation))}
        annotation = self._kind.checked(listed.source(upright), upright)
        if orientation != 1 and not annotation.is_upright:
            sizes["stored"] = stored
        if frames := tuple(name for name, size in sizes.items() if annotation.size in (None, size)):
            return annotation, frames
        mismatch = "it is for {} x {} pixels, and its image has {} x {}"
        raise UnreadableImage(mismatch.format(*annotation.size, *sizes["upright"]))


def _usual_frame(
    data: sources.Decoded, readers: Mapping[str, _Reader], given: str
) -> tuple[str, list[str]]:
    """Settles how images that EXIF turns were annotated, where both ways have the same size."""
    if given != "auto":
        return given, []
    paths = collections.defaultdict(list)
    for name, images in data.splits.items():
        found = POOL.map(readers[name].evidence, images.rows.tolist())
        for path, frames in zip(images.paths, found, strict=True):
            paths[frames].append(path)
    frame = "stored" if len(paths[("stored",)]) > len(paths[("upright",)]) else "upright"
    if not (unclear := paths["upright", "stored"]):
        return frame, []
    return frame, [
        f"EXIF turns {len(unclear):,} images, such as {unclear[0]!r}, whose annotations would fit "
        f"either way. They are taken to be for the {frame} image (`annotated`)."
    ]
