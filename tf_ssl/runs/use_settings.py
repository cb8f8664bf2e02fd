"""The settings of using a finished run, and which of them go together."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from tf_ssl.errors import UsageError
from tf_ssl.runs.finished import Run
from tf_ssl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class SupportSettings(Settings):
    """New classes."""

    support: str | None = setting(
        "A few examples of each class, in class subfolders or a CSV file. A classifier is made "
        "from them at once, with no training. It works with any run.",
        None,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class VotingSettings(Settings):
    """More passes, for more accuracy."""

    ten_crop: bool = setting("Average over four corner crops, the centre and their mirrors.", False)


def check_support(values: Mapping[str, Any]) -> None:
    for name in ("classifier", "head", "embedding"):
        if values.get(name):
            raise UsageError(f"--support makes a classifier of its own. Leave out --{name}.")


def check_transfer(run: Run, values: Mapping[str, Any], read: Collection[str]) -> None:
    """Refuses the flags of predict or export that are not `read` for a transfer."""
    for name in set(values) - {"run_dir", "output", "overwrite", *read}:
        raise UsageError(f"{run.path} holds a {run.config['method']} model. Leave out --{name}.")
