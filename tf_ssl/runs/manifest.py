"""Records which images a run has: to notice when they change, and to keep them out of scores."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from tf_ssl.core import storage
from tf_ssl.core.messages import names_text
from tf_ssl.data.leaks import NOTHING, TrainedOn
from tf_ssl.data.sources import Decoded
from tf_ssl.runs import directory
from tf_ssl.runs.request import Request

_IMAGES = "images.npz"
_RECORD_OF = {
    directory.ENCODER: directory.TRAINED_ON,
    directory.START_ENCODER: directory.START_TRAINED_ON,
}

Manifest = dict[str, np.ndarray]
Inputs = Mapping[str, Decoded]  # by the setting that names the source


def write_images(inputs: Inputs, trained_rows: np.ndarray, run_dir: Path) -> None:
    if not (run_dir / _IMAGES).exists():
        with storage.replacing(run_dir / _IMAGES) as file:
            np.savez_compressed(file, allow_pickle=False, trained_on=trained_rows, **_of(inputs))


def check_images(inputs: Inputs, request: Request) -> None:
    """Refuses the images if the run exists and has others."""
    if (recorded := _read(request)) and (changes := [*_changes(recorded, _of(inputs))]):
        raise request.refusal(f"its data has changed: {', and '.join(changes)}")


def check_trained_rows(rows: np.ndarray, request: Request) -> None:
    if (recorded := _read(request)) and not np.array_equal(recorded["trained_on"], rows):
        raise request.refusal("other images would now be held out, as with changed groups")


def encoder_trained_on(encoder: str) -> TrainedOn:
    """Returns the images whose labels a run's encoder, or its start, has learned."""
    path = Path(encoder)
    is_of_a_run = path.name in _RECORD_OF
    return read_trained_on(path.with_name(_RECORD_OF[path.name])) if is_of_a_run else NOTHING


def read_trained_on(path: Path) -> TrainedOn:
    """`path` holds the digests. The rest lies beside it, from format 2 on."""
    if not path.exists():
        return NOTHING
    with storage.reading(path):
        digests = np.load(path)
    if not (details := path.with_suffix(".npz")).exists():
        return TrainedOn(digests)
    with storage.reading(details), np.load(details) as arrays:
        groups, (group_by,), paths = (_texts(arrays[k]) for k in ("groups", "group_by", "paths"))
        return TrainedOn(
            digests, arrays["copies"], frozenset(groups), group_by, paths, arrays["originals"]
        )


def write_trained_on(record: TrainedOn, path: Path) -> None:
    if not len(record.digests) or path.exists():
        return
    texts = {"groups": sorted(record.groups), "group_by": [record.group_by], "paths": record.paths}
    arrays = {name: _bytes([*each, ""]) for name, each in texts.items()}
    with storage.replacing(path.with_suffix(".npz")) as file:
        np.savez_compressed(
            file, allow_pickle=False, copies=record.copies, originals=record.originals, **arrays
        )
    with storage.replacing(path) as file:
        np.save(file, record.digests)


def _of(inputs: Inputs) -> Manifest:
    manifest = {}
    for source, decoded in inputs.items():
        manifest[f"{source}.classes"] = np.array(decoded.class_names, str)
        for split, images in decoded.splits.items():
            manifest[f"{source}.{split}.names"] = _bytes(images.names)
            manifest[f"{source}.{split}.labels"] = images.labels
            manifest[f"{source}.{split}.digests"] = images.fingerprints
    return manifest


def _read(request: Request) -> Manifest | None:
    path, remedy = request.run_dir / _IMAGES, "If the images are the same as before, delete it."
    if request.stored is None or not path.exists():
        return None
    with storage.reading(path, remedy), np.load(path) as archive:
        # Format 1 has the classes of the data in config.json, and none of the labelled set.
        return {"data.classes": np.array(request.stored["class_names"], str)} | dict(archive)


def _changes(before: Manifest, now: Manifest) -> Iterator[str]:
    def by_name(manifest: Manifest) -> dict[str, tuple[int, int]]:
        images: dict[str, tuple[int, int]] = {}
        for key in (name.removesuffix("names") for name in manifest if name.endswith(".names")):
            names = _texts(np.append(manifest[key + "names"], np.uint8(0)))
            entries = zip(manifest[key + "digests"], manifest[key + "labels"], strict=True)
            where = "{1} of `{0}`".format(*key.split("."))
            images |= {f"{n!r} in {where}": each for n, each in zip(names, entries, strict=False)}
        return images

    for key in (key for key in now if key.endswith(".classes") and key in before):
        old_names, new_names = {*before[key].tolist()}, {*now[key].tolist()}
        if len(old_names) == len(new_names) and old_names != new_names:
            gone, added = sorted(old_names - new_names), sorted(new_names - old_names)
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


def _bytes(texts: Iterable[str]) -> np.ndarray:
    return np.frombuffer("\0".join(texts).encode(errors="surrogateescape"), np.uint8)


def _texts(array: np.ndarray) -> list[str]:
    return array.tobytes().decode(errors="surrogateescape").split("\0")[:-1]
