"""Exports a transfer, whose SavedModel is ready as it is."""

import json
import shutil
import tempfile
from pathlib import Path

import tf_ssl
from tf_ssl.errors import UsageError
from tf_ssl.runs.finished import Run
from tf_ssl.shipping import marks


def copy_saved_model(run: Run, format: str, path: Path) -> str:
    """Adds the class names, and returns what was written."""
    task = run.config["method"]
    if format != "saved_model":
        raise UsageError(f"A {task} model ships as a SavedModel. Leave out --format.")
    marks.check_output(format, path)
    about = {"tf_ssl": tf_ssl.__version__, "task": task, "class_names": run.config["class_names"]}
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export") as folder:
        draft = shutil.copytree(run.path / "saved_model", Path(folder, path.name))
        (draft / marks.SAVED_MODEL_METADATA).parent.mkdir()
        (draft / marks.SAVED_MODEL_METADATA).write_text(json.dumps(about, indent=2))
        if path.is_dir():
            shutil.rmtree(path)
        draft.replace(path)
    return f"Wrote the {task} model to {path}"
