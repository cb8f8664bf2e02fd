"""A run's images: opening them, recording which they are, and noticing when they change."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tf_ssl import storage
from tf_ssl.data import class_splits, sources
from tf_ssl.data.dense import annotations
from tf_ssl.data.listing import Source, names_text
from tf_ssl.data.sampling import Episode
from tf_ssl.methods.table import METHODS, TASKS
from tf_ssl.runs.messages import say
from tf_ssl.runs.request import Request
from tf_ssl.runs.settings import RunSettings, declared_defaults

_FILE = "images.npz"

Manifest = dict[str, np.ndarray]


class Listed(NamedTuple):
    data: Source
    labeled: Source | None
    side: int  # the shorter side of a typical image; for a dense task, the longer
    class_names: list[str] | None = None  # if they are not those of the training images
    task: str | None = None  # if they are annotated


class Inputs(NamedTuple):
    data: sources.Decoded
    labeled: sources.Decoded | None

    @property
    def class_names(self) -> list[str]:
        """Those that the run is scored on."""
        return (self.labeled or self.data).class_names

    def manifest(self) -> Manifest:
        """Returns the name, label and digest of every image, by source and split."""
        manifest = {}
        for source, decoded in self._asdict().items():
            if decoded:
                manifest[f"{source}.classes"] = np.array(decoded.class_names, str)
            for split, images in decoded.splits.items() if decoded else ():
                names = "\0".join(images.names).encode(errors="surrogateescape")
                manifest[f"{source}.{split}.names"] = np.frombuffer(names, np.uint8)
                manifest[f"{source}.{split}.labels"] = images.labels
                manifest[f"{source}.{split}.digests"] = images.fingerprints
        return manifest


def open_sources(values: Mapping[str, Any]) -> Listed:
    if (method := values.get("method", RunSettings.method)) in TASKS:
        data = annotations.open_source(values["data"], method, values)
        return Listed(data, None, sources.typical_side(data, max), task=method)
    data = sources.open_source(values.get("data", RunSettings.data))
    side = sources.typical_side(data)
    if METHODS[method].has_episodes:
        values = declared_defaults(method) | dict(values)
        seed = values.get("split_seed", values["seed"])
        data = class_splits.shared_out(data, values["class_split"], Episode.of(values), seed)
        return Listed(data, None, side, class_splits.class_names(data))
    labeled = sources.open_source(values["labeled"]) if "labeled" in values else None
    if labeled:
        sources.typical_side(labeled)  # refuses a set without images
    return Listed(data, labeled, side)


def read(listed: Listed, side: int, request: Request) -> Inputs:
    """Decodes the images, and refuses them if the run exists and has others."""
    data = sources.decode(listed.data, side, request.values, listed.class_names)
    if listed.task:
        data = annotations.annotate(data, listed.task, request.values)
    labeled = listed.labeled and sources.decode(
        listed.labeled, side, request.values | vars(data.ranges)
    )
    inputs = Inputs(data, labeled)
    recorded = _recorded(request)
    if recorded and (changes := ", and ".join(_changes(recorded, inputs.manifest()))):
        raise request.refusal(f"its data has changed: {changes}")
    for note in dict.fromkeys([*data.notes, *(labeled.notes if labeled else ())]):
        say(note)
    return inputs


def check_trained_on(rows: np.ndarray, request: Request) -> None:
    recorded = _recorded(request)
    if recorded and not np.array_equal(recorded["trained_on"], rows):
        raise request.refusal("other images would now be held out, as with changed groups")


def record(inputs: Inputs, trained_on: np.ndarray, request: Request) -> None:
    if not (request.run_dir / _FILE).exists():
        with storage.replacing(request.run_dir / _FILE) as file:
            np.savez_compressed(
                file, allow_pickle=False, trained_on=trained_on, **inputs.manifest()
            )


def _recorded(request: Request) -> Manifest | None:
    path = request.run_dir / _FILE
    if request.config is None or not path.exists():
        return None
    remedy = "If the images are the same as before, delete it."
    with storage.reading(path, remedy), np.load(path) as archive:
        # Format 1 has the classes in config.json alone, and none for --labeled.
        return {"data.classes": np.array(request.config["class_names"], str)} | dict(archive)


def _changes(before: Manifest, now: Manifest) -> Iterator[str]:
    def by_name(manifest: Manifest) -> dict[str, tuple[int, int]]:
        images: dict[str, tuple[int, int]] = {}
        for key in (name.removesuffix("names") for name in manifest if name.endswith(".names")):
            names = manifest[key + "names"].tobytes().decode(errors="surrogateescape").split("\0")
            where = "{1} of --{0}".format(*key.split("."))
            entries = zip(manifest[key + "digests"], manifest[key + "labels"], strict=True)
            images |= {
                f"{name!r} in {where}": each for name, each in zip(names, entries, strict=False)
            }
        return images

    for key in (key for key in now if key.endswith(".classes") and key in before):
        old_names, new_names = before[key].tolist(), now[key].tolist()
        if len(old_names) == len(new_names) and old_names != new_names:
            gone, added = (
                sorted({*a} - {*b}) for a, b in ((old_names, new_names), (new_names, old_names))
            )
            yield f"the classes {names_text(gone, 5)} are now {names_text(added, 5)}"
    before, now = ({k: v for k, v in each.items() if k.count(".") == 2} for each in (before, now))
    if set(before) == set(now) and all(np.array_equal(before[k], now[k]) for k in now):
        return
    old, new = by_name(before), by_name(now)
    kinds = {
        "new": [name for name in new if name not in old],
        "gone or unreadable": [name for name in old if name not in new],
        "different": [name for name in new if name in old and new[name][0] != old[name][0]],
    }
    if not any(kinds.values()):
        kinds = {"in another class": [name for name in new if new[name] != old[name]]}
    for kind, names in kinds.items():
        if names:
            others = f" and {len(names) - 1:,} more are" if len(names) > 1 else " is"
            yield f"{names[0]}{others} {kind}"
