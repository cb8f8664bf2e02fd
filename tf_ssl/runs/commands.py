"""Writes settings as the flags and commands that give them."""

import shlex
from collections.abc import Mapping
from typing import Any

from tf_ssl.methods.table import TASKS


def as_flags(values: Mapping[str, Any]) -> list[str]:
    return [
        f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in values.items()
    ]


def to_start(values: Mapping[str, Any]) -> str:
    """Returns the command line that starts a run with these settings."""
    if values.get("method") not in TASKS:
        return shlex.join(["python", "-m", "tf_ssl.train", *as_flags(values)])
    renamed = {{"method": "task", "run_dir": "output"}.get(k, k): v for k, v in values.items()}
    return shlex.join(["python", "-m", "tf_ssl.transfer", *as_flags(renamed)])
