"""Stores which images a model has learned the labels of, so that no later score rests on them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tf_ssl import storage
from tf_ssl.data.leaks import NOTHING, TrainedOn
from tf_ssl.runs import directory

_RECORDS = {
    "encoder.keras": directory.TRAINED_ON,
    directory.START_ENCODER: directory.START_TRAINED_ON,
}


def taught_to(encoder: str) -> TrainedOn:
    """Returns the record of a run's encoder, or of its start."""
    path = Path(encoder)
    return read(path.with_name(_RECORDS[path.name])) if path.name in _RECORDS else NOTHING


def read(path: Path) -> TrainedOn:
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


def write(record: TrainedOn, path: Path) -> None:
    if not len(record.digests) or path.exists():
        return
    texts = {"groups": sorted(record.groups), "group_by": [record.group_by], "paths": record.paths}
    arrays = {name: _bytes(each) for name, each in texts.items()}
    with storage.replacing(path.with_suffix(".npz")) as file:
        np.savez_compressed(
            file, allow_pickle=False, copies=record.copies, originals=record.originals, **arrays
        )
    with storage.replacing(path) as file:
        np.save(file, record.digests)


def _bytes(texts: Iterable[str]) -> np.ndarray:
    joined = "".join(f"{text}\0" for text in texts)
    return np.frombuffer(joined.encode(errors="surrogateescape"), np.uint8)


def _texts(array: np.ndarray) -> list[str]:
    return array.tobytes().decode(errors="surrogateescape").split("\0")[:-1]
