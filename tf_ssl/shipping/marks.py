"""Tells our exports from other files, so that only they are replaced. Loads without Keras."""

import contextlib
import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tf_ssl import storage
from tf_ssl.errors import UsageError

METADATA = "tf_ssl.json"
SAVED_MODEL_METADATA = Path("assets.extra", METADATA)
_MODULES = {"saved_model": [], "litert": ["ai_edge_litert"], "onnx": ["tf2onnx", "onnxruntime"]}
FORMATS = tuple(_MODULES)


def check_installed(format: str) -> None:
    if not all(map(importlib.util.find_spec, _MODULES[format])):
        raise UsageError(
            f'--format={format} needs an extra. In the clone: pip install ".[{format}]"'
        )


def check_output(format: str, path: Path) -> None:
    check_installed(format)
    if format != "saved_model":
        storage.check_output(path, _is_our_file)
    elif not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise UsageError(f"Cannot write {path}. Give --output a name in a folder that exists.")
    elif path.exists() and not _is_our_folder(path):
        raise UsageError(f"{path} holds something else, so it stays. Choose another --output.")


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yields a place to write to, which replaces `path` if the block raises nothing."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export") as folder:
        yield (draft := Path(folder, path.name))
        if path.is_dir():
            shutil.rmtree(path)
        draft.replace(path)


def mark(saved_model: Path, about: Mapping[str, Any]) -> None:
    (saved_model / SAVED_MODEL_METADATA).parent.mkdir()
    (saved_model / SAVED_MODEL_METADATA).write_text(json.dumps(about, indent=2))


def _is_our_file(file: BinaryIO) -> bool:
    content = file.read()
    is_model = content[4:8] == b"TFL3" or b"tf2onnx" in content[:16]
    return is_model and METADATA.encode() in content


def _is_our_folder(path: Path) -> bool:
    """Or an empty one. Anything that the user has added makes it theirs."""
    names = {each.relative_to(path).as_posix() for each in path.rglob("*") if not each.is_dir()}
    is_marked = SAVED_MODEL_METADATA.as_posix() in names
    ours = {"saved_model.pb", "fingerprint.pb", SAVED_MODEL_METADATA.as_posix()}
    others = [name for name in names - ours if not name.startswith("variables/variables.")]
    return path.is_dir() and not others and (is_marked or not names)
