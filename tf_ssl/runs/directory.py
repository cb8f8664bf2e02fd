"""The run directory and its JSON files."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.methods.table import TASKS
from tf_ssl.runs.upgrades import FORMAT_VERSION, upgraded
from tf_ssl.version import VERSION

ENCODER, START_ENCODER, TRANSFERS = "encoder.keras", "start.keras", "transfers"
# Digests of the images whose labels the encoder has learned: in all, and before the run.
TRAINED_ON, START_TRAINED_ON = "trained_on.npy", "start_trained_on.npy"

_LEFT_BY_AN_EARLY_DEATH = (storage.LOCK, storage.SCRATCH_PREFIX)


def check_writable(path: Path) -> None:
    """Refuses a place where no run can be started or taken up."""
    parent = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not (parent.is_dir() and os.access(parent, os.R_OK | os.W_OK | os.X_OK)):
        raise UsageError(
            f"{parent} is not a folder that can be written to. Choose another `run_dir`."
        )
    names = [each.name for each in path.glob("*")]
    if not all(name.startswith(_LEFT_BY_AN_EARLY_DEATH) for name in names) and not read_config(
        path
    ):
        raise UsageError(
            f"{path} holds files that are no run, and they are never overwritten. Choose a new "
            "`run_dir`."
        )


def read_config(path: Path) -> dict[str, Any] | None:
    """Returns the run's settings, or None if `path` holds no run."""
    config = read_json(path / "config.json")
    if not isinstance(config, dict) or not isinstance(config.get("format_version"), int):
        return None
    if config["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{path} was written by a newer tf_ssl: its format is {config['format_version']}, and "
            f"this version reads up to {FORMAT_VERSION}. Upgrade to open it."
        )

    def with_tuples(values: dict[str, Any]) -> dict[str, Any]:
        return {
            name: tuple(value) if isinstance(value, list) and name != "class_names" else value
            for name, value in values.items()
        }

    config = with_tuples(config) | {"requested": with_tuples(config["requested"])}
    return upgraded(config, config["format_version"])


def config_of_encoder(file: Path) -> dict[str, Any] | None:
    """Returns the settings of the run whose encoder `file` is, if it is one's."""
    return read_config(file.parent) if file.name == ENCODER else None


def refuse_transfer(path: Path, config: Mapping[str, Any]) -> None:
    if config["method"] in TASKS:
        raise UsageError(
            f"{path} holds a {config['method']} model, which tf_ssl.predict and tf_ssl.export "
            "take. Give the run that its encoder came from."
        )


def read_summary(path: Path) -> dict[str, Any] | None:
    """Returns the result, or None if the run is not finished."""
    return read_json(path / "summary.json")


def write_config(
    path: Path, settings: Mapping[str, Any], requested: Mapping[str, Any], class_names: list[str]
) -> None:
    packages = ("tensorflow", "keras", "numpy", "pillow")
    versions = {"tf_ssl": VERSION, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in packages}
    config = {"format_version": FORMAT_VERSION, **settings, "class_names": class_names}
    write_json(path / "config.json", config | {"requested": requested, "versions": versions})


def finish(path: Path, summary: Mapping[str, Any]) -> None:
    """Writes `summary.json`, which marks the run as finished, once the exports are on the disk."""
    for file in filter(Path.is_file, [*path.glob("*.*"), *path.glob("saved_model/**/*")]):
        if file.name != storage.LOCK:  # on some file systems, closing it would lift the lock
            storage.sync(file)
    write_json(path / "summary.json", summary)


@contextlib.contextmanager
def adding_evaluation(path: Path, protocol: str, result: Mapping[str, Any]) -> Iterator[str]:
    """Keeps `result` under `evaluations/`, and yields its name. The numbers give the order.

    Other evaluations of the run wait until the block ends.
    """
    (folder := path / "evaluations").mkdir(exist_ok=True)
    with filelock.FileLock(folder / storage.LOCK):
        name = f"{protocol}-{next(numbers_after(folder))}"
        write_json(folder / f"{name}.json", result)
        yield name


def read_evaluations(path: Path) -> dict[str, dict[str, Any]]:
    """Returns the results by name, oldest first."""
    return {each.stem: read_json(each) for each in in_order(path.glob("evaluations/*.json"))}


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Sorts names such as `knn-3` by their number, and leaves out any others."""
    numbered = ((re.fullmatch(r"\w+-(\d+)", path.stem), path) for path in paths)
    return [path for _, path in sorted((int(m[1]), path) for m, path in numbered if m)]


def numbers_after(folder: Path) -> Iterator[int]:
    """Counts on from the last of the folder's names, so that deleting some keeps the order."""
    last = in_order(folder.iterdir())[-1:]
    return itertools.count(1 + sum(int(each.stem.rpartition("-")[2]) for each in last))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with storage.replacing(path) as file:
        file.write(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> Any:
    if not path.is_file():
        return None
    with storage.reading(path):
        return json.loads(path.read_bytes())
