"""Checkpoints on disk: NumPy archives named by their step. Loading one runs no code."""

import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tf_ssl import storage
from tf_ssl.errors import UsageError

FORMAT_VERSION = 1

Arrays = Mapping[str, np.ndarray]


class CheckpointFiles:
    """Keeps the newest checkpoint, and the good one before it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._good: list[Path] = []

    def write(self, step: int, arrays: Arrays) -> None:
        path = self.folder / f"step-{step:09}.npz"
        self.folder.mkdir(parents=True, exist_ok=True)
        with storage.replacing(path) as file:
            np.savez(file, allow_pickle=False, format_version=FORMAT_VERSION, **arrays)
        self._good = [*(each for each in self._good if each != path), path][-2:]
        for other in set(self.folder.glob("step-*.npz*")) - set(self._good):
            other.unlink()

    def newest(self) -> Arrays | None:
        """Returns the newest checkpoint that is whole, or None if training has not begun."""
        paths = sorted(self.folder.glob("step-*.npz"), reverse=True)
        for path in paths:
            with path.open("rb") as file:  # a file that cannot be opened may well be whole
                try:
                    arrays = _read(zipfile.ZipFile(file))
                    version = arrays["format_version"]
                except Exception as error:  # a damaged archive can fail in many ways
                    warnings.warn(f"Passing over the damaged {path}: {error}", stacklevel=2)
                    continue
            if version > FORMAT_VERSION:
                raise UsageError(f"{path} was written by a newer tf_ssl. Upgrade to open it.")
            self._good = self._good or [path]
            return arrays
        if any(path.stem.strip("step-0") for path in paths):
            raise UsageError(
                f"Every checkpoint in {self.folder} is damaged. Put a copy back, or delete that "
                "folder to train from the start."
            )
        return None


def numbered(arrays: Arrays, name: str) -> list[np.ndarray]:
    """Returns `name/0`, `name/1` and so on."""
    return [arrays[f"{name}/{i}"] for i in range(sum(k.startswith(f"{name}/") for k in arrays))]


def _read(archive: zipfile.ZipFile) -> Arrays:
    if damaged := archive.testzip():
        raise ValueError(f"wrong checksum for {damaged}")
    return {
        name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name), allow_pickle=False)
        for name in archive.namelist()
    }
