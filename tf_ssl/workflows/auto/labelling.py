"""Proposes images to label, and writes the page on which to label them."""

import os
import posixpath
from pathlib import Path
from typing import Any

import numpy as np

from tf_ssl.analysis import neighbours
from tf_ssl.core import storage
from tf_ssl.data.listing import Source, Split
from tf_ssl.evaluation.logistic import Head
from tf_ssl.report import page, pictures
from tf_ssl.workflows.auto.embedding import Embedded
from tf_ssl.workflows.auto.settings import AutoConfig

PAGE = "label.html"
_PROPOSED = "proposed.npy"
_FIRST_COUNT, _LATER_COUNT = 50, 20


def proposed_in(run_dir: Path) -> np.ndarray:
    """Returns the digests of all images that the run has proposed for being hard."""
    if not (path := run_dir / _PROPOSED).exists():
        return np.zeros(0, np.uint64)
    with storage.reading(path):
        return np.load(path)


def next_table(run_dir: Path) -> str:
    """Each round's has a new name, or the browser would save it under yet another."""
    return f"labels-{1 + len(list(run_dir.glob('classifiers/auto-*')))}.csv"


def write_page(
    run_dir: Path,
    labeled: Source,
    pool: Embedded,
    head: Head | None,
    classes: list[str],
    call: AutoConfig,
    command: str,
) -> int:
    """Returns how many images it proposes. The table that it saves has the old labels too."""
    splits = [*labeled.splits.values(), *(part.store.split for part in pool.parts)]
    if not (pool and all(each.is_files for each in splits)):
        (run_dir / PAGE).unlink(missing_ok=True)
        return 0
    table = next_table(run_dir)
    if head:
        logits, count = head(pool.features), call.to_label or _LATER_COUNT
        rows = neighbours.most_doubtful(pool.features, logits, count, call.seed)
        with storage.replacing(run_dir / _PROPOSED) as file:
            np.save(file, np.union1d(proposed_in(run_dir), pool.digests[rows]))
    else:
        count = call.to_label or _FIRST_COUNT
        rows = neighbours.most_useful(pool.features, count, pool.features[:0], call.seed)
    images: list[dict[str, Any]] = [
        _cells(each.store.split, each.rows[0], "train")
        | pictures.to_label(each)
        | {"guesses": np.argsort(-logits[row])[:9].tolist() if head else []}
        for row, each in zip(rows, pool.each(rows), strict=True)
    ]
    known = [
        _cells(split, row, name) | {"label": label}
        for name, split in labeled.splits.items()
        for row, label in enumerate(split.class_names)
        if label and head
    ]
    with storage.replacing(run_dir / PAGE) as file:
        file.write(page.for_labelling(images, known, classes, table, command))
    return len(images)


def _cells(split: Split, row: int, name: str) -> dict[str, str]:
    """`subfolder` keeps the image's group, wherever the table is saved."""
    below = split.home(row)[0] if split.home else split.names[row]
    path = os.path.abspath(split.root + split.names[row])  # noqa: PTH100  (links stay links)
    return {"path": path, "split": name, "subfolder": posixpath.dirname(below)}
