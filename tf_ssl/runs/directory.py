"""The run directory and its JSON files."""

import importlib.metadata
import itertools
import json
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tf_ssl
from tf_ssl.errors import UsageError

FORMAT_VERSION = 1


def choose(run_dir: str | None, method: str, data: str) -> Path:
    """Returns where a new run can go, without making anything yet."""
    if run_dir is None:
        stem = "-".join([method, *re.findall(r"\w+", Path(data.split(":")[-1]).resolve().name)])
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        path = next(path for name in names if not (path := Path("runs", name)).exists())
    else:
        path = Path(run_dir).expanduser()
    parent = nearest_existing(path)
    if not (parent.is_dir() and os.access(parent, os.R_OK | os.W_OK | os.X_OK)):
        raise UsageError(
            f"{parent} is not a folder that can be written to. Choose another --run_dir."
        )
    if path.exists() and any(path.iterdir()):
        raise _taken(path)
    return path


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())


def start(path: Path, settings: Mapping[str, Any], class_names: list[str]) -> None:
    """Claims `path` by writing `config.json`."""
    packages = ("tensorflow", "keras", "numpy", "pillow")
    versions = {"tf_ssl": tf_ssl.__version__, "python": platform.python_version()}
    versions |= {name: importlib.metadata.version(name) for name in packages}
    config = {"format_version": FORMAT_VERSION, **settings, "class_names": class_names}
    path.mkdir(parents=True, exist_ok=True)
    try:
        write_json(path / "config.json", config | {"versions": versions})
    except FileExistsError:
        raise _taken(path) from None


def add_evaluation(path: Path, protocol: str, result: Mapping[str, Any]) -> None:
    """Keeps `result` under `evaluations/`, unless the run is read-only."""
    if os.access(path, os.W_OK):
        (path / "evaluations").mkdir(exist_ok=True)
        names = (path / "evaluations" / f"{protocol}-{n}.json" for n in itertools.count(1))
        write_json(next(name for name in names if not name.exists()), result)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes a new file; it never replaces one."""
    with path.open("x") as file:
        print(json.dumps(content, indent=2, allow_nan=False), file=file)


def _taken(path: Path) -> UsageError:
    return UsageError(
        f"{path} is not empty, and a run is never overwritten. Choose a new --run_dir."
    )
