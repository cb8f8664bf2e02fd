"""Exports a transfer, whose SavedModel is ready as it is."""

import shutil
from pathlib import Path

from tf_ssl.errors import UsageError
from tf_ssl.runs.finished import Run
from tf_ssl.shipping import marks
from tf_ssl.version import VERSION


def copy_saved_model(run: Run, format: str, path: Path) -> str:
    """Adds the class names, and returns what was written."""
    task = run.config["method"]
    if format != "saved_model":
        raise UsageError(f"A {task} model ships as a SavedModel. Leave out --format.")
    marks.check_output(format, path)
    about = {"tf_ssl": VERSION, "task": task, "class_names": run.config["class_names"]}
    with marks.drafted(path) as draft:
        marks.mark(shutil.copytree(run.path / "saved_model", draft), about)
    return f"Wrote the {task} model to {path}"
