"""What a user asked for, checked as far as it can be before TensorFlow loads."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tf_ssl.data import sources
from tf_ssl.data.listing import Source
from tf_ssl.runs import directory
from tf_ssl.runs.settings import RunSettings


class Request(NamedTuple):
    values: Mapping[str, Any]  # only the settings that were given
    method: str
    run_dir: Path
    source: Source
    side: int  # the shorter side of a typical image
    labeled: Source | None


def make(values: Mapping[str, Any]) -> Request:
    method, data = values.get("method", RunSettings.method), values.get("data", RunSettings.data)
    run_dir = directory.choose(values.get("run_dir"), method, data)
    source = sources.open_source(data)
    side = sources.typical_side(source)
    labeled = sources.open_source(values["labeled"]) if "labeled" in values else None
    if labeled:
        sources.typical_side(labeled)  # refuses a set without images
    return Request(values, method, run_dir, source, side, labeled)
