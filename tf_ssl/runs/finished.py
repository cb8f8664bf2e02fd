"""Opens finished runs that hold a classifier. Loads without Keras."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from tf_ssl.data.settings import Ranges
from tf_ssl.errors import UsageError
from tf_ssl.runs import directory
from tf_ssl.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierChoice(Settings):
    """Which classifier."""

    run_dir: list[str] = setting("A finished run. Repeat the flag for an ensemble of several.")
    head: str | None = setting(
        "For SLA runs. The default is the one that did best on the run's validation images.",
        None, choices=("si", "ag", "sd"),
    )  # fmt: skip
    ten_crop: bool = setting("Average over four corner crops, the centre and their mirrors.", False)


class FinishedRun(NamedTuple):
    path: Path
    config: dict[str, Any]
    head: str

    @property
    def ranges(self) -> dict[str, Any]:
        return vars(Ranges.pick(self.config))


def open_runs(choice: ClassifierChoice) -> list[FinishedRun]:
    runs = [_open(Path(name).expanduser(), choice.head) for name in choice.run_dir]
    for run in runs[1:]:
        if run.config["class_names"] != runs[0].config["class_names"]:
            raise UsageError(
                f"{run.path} and {runs[0].path} have different classes. An ensemble needs runs "
                "that were trained on the same ones."
            )
    return runs


def _open(path: Path, head: str | None) -> FinishedRun:
    config, summary = directory.read_config(path), directory.read_summary(path)
    if not (config and summary):
        raise UsageError(
            f"{path} is not a finished run. Give --run_dir a folder that tf_ssl.train has "
            "completed; the same train command resumes one that was stopped."
        )
    if "head" not in summary:
        raise UsageError(
            f"{path} is a {config['method']} run, which has no classifier. Train one from it: "
            "tf_ssl.train --method=sla --data=LABELLED_FOLDER, with this run as --encoder."
        )
    if head and head not in summary["after"]:
        raise UsageError(f"{path}, a {config['method']} run, has no {head} head. Leave out --head.")
    return FinishedRun(path, config, head or summary["head"])
