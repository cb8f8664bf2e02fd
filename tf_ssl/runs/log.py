"""Records a run's numbers."""

import json
import math
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from tf_ssl import storage


class MetricsLog:
    """Appends to `metrics.jsonl`, and gives TensorBoard the same. Only the chief's writes."""

    checkpoint_key, remembered = "MetricsLog", ("length",)

    def __init__(self, run_dir: Path, writes: bool) -> None:
        self._path, self._board_folder = run_dir / "metrics.jsonl", run_dir / "tensorboard"
        self._writes, self._length = writes, 0

    @property
    def length(self) -> int:
        """In bytes, all of which are on the disk by the time that this returns."""
        if self._writes:
            storage.sync(self._path)
        return self._length

    @length.setter
    def length(self, length: int) -> None:
        self._length = length

    def start(self) -> None:
        """Drops whatever was logged after the checkpoint that set `length`."""
        if not self._writes:
            return
        self._path.touch()
        kept = self._path.read_bytes()[: self._length]
        kept = kept[: kept.rfind(b"\n") + 1]  # a copy of a running run can be shorter
        os.truncate(self._path, len(kept))
        self._length = len(kept)
        shutil.rmtree(self._board_folder, ignore_errors=True)
        self._board = tf.summary.create_file_writer(str(self._board_folder), max_queue=1000)
        for line in map(json.loads, kept.splitlines()):
            self._show(line.pop("kind"), line.pop("step"), line)
        self._board.flush()

    def write(self, kind: str, step: int, values: Mapping[str, float]) -> None:
        if not self._writes:
            return
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self._path.open("ab") as file:
            file.write(json.dumps({"kind": kind, "step": step, **finite}).encode() + b"\n")
            self._length = file.tell()
        self._show(kind, step, finite)
        self._board.flush()

    def _show(self, kind: str, step: int, values: Mapping[str, float | None]) -> None:
        with self._board.as_default(step):
            for name, value in values.items():
                tf.summary.scalar(f"{kind}/{name}", math.nan if value is None else value)
