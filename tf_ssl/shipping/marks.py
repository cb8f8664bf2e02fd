"""What is known of the export formats before Keras loads."""

import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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


def mark(saved_model: Path, about: Mapping[str, Any]) -> None:
    (saved_model / SAVED_MODEL_METADATA).parent.mkdir()
    (saved_model / SAVED_MODEL_METADATA).write_text(json.dumps(about, indent=2))
