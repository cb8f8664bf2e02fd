"""What is known of a classifier and of the export formats, before Keras loads."""

import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

from tf_ssl.core.errors import UsageError

EXPORTED = "tf_ssl.json"
SUFFIXES = {"saved_model": "", "litert": ".tflite", "onnx": ".onnx"}
_MODULES = {"saved_model": [], "litert": ["ai_edge_litert"], "onnx": ["tf2onnx", "onnxruntime"]}


class Metadata(NamedTuple):
    """All that must be known to use a classifier, beyond its weights and its input."""

    description: str
    class_names: list[str]
    head: str
    calibration: dict[str, Any]  # by head: the temperature, and below what probability it is unsure
    data: str = ""  # that it was trained on
    is_multi_label: bool = False
    padding: int = 0  # of its training images, which ten-crop repeats

    @property
    def temperature(self) -> float:
        return self.calibration[self.head][0]

    @property
    def unsure_below(self) -> float:
        return self.calibration[self.head][1]


def format_of(path: Path | str, format: str | None = None, int8: bool = False) -> str:
    """Returns `format`, or else the one that the suffix stands for, once it is installed."""
    by_suffix = {suffix: name for name, suffix in SUFFIXES.items()}
    format = format or by_suffix.get(Path(path).suffix.lower(), "saved_model")
    if format not in SUFFIXES:
        raise UsageError(f"`format` must be one of {', '.join(SUFFIXES)}. Received: {format!r}.")
    if int8 and format != "litert":
        raise UsageError("`int8` is read only with `format=litert`. Give both or neither.")
    if not all(map(importlib.util.find_spec, _MODULES[format])):
        raise UsageError(
            f'`format={format}` needs an extra. In the clone: pip install ".[{format}]"'
        )
    return format
