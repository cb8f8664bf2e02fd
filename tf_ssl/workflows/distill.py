"""Turns a run into a run with a small network."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tf_ssl.core.budget import Budget
from tf_ssl.core.settings import Settings, setting
from tf_ssl.report import outcome
from tf_ssl.runs.config import LENGTHS
from tf_ssl.runs.directory import read_config
from tf_ssl.runs.finished import Run
from tf_ssl.runs.request import run_dir_of
from tf_ssl.workflows.train import train

_USUAL_MINUTES = 10.0


class DistillCommand(Settings):
    """From where, and to where."""

    run_dir: str = setting("The finished run to imitate.", required=True)
    output: str | None = setting(
        "The student's run: a new or empty folder, or one to resume. By default, under runs/."
    )
    data: str | None = setting("Images to learn on, without labels. By default, those of the run.")


def distill(values: Mapping[str, Any], budget: Budget) -> tuple[Path, str]:
    """`teacher` is a run. Returns the student's run, and the result in words."""
    given = {name: value for name, value in values.items() if value is not None}
    teacher = Run.open(given["teacher"])
    given |= {"method": "distill", "teacher": str(teacher.path.absolute())}
    if teacher.classifiers():  # a later round or evaluation then gets a student of its own
        given["classifier"] = teacher.classifier(given.get("classifier")).name
    if not read_config(run_dir := run_dir_of({"data": teacher.config.data} | given)):
        given = {"data": teacher.config.data} | given
        given |= {"minutes": _USUAL_MINUTES} if given.keys().isdisjoint(LENGTHS) else {}
    summary = train(given | {"run_dir": run_dir}, budget)[1]
    return run_dir, outcome.describe(summary, run_dir)
