"""Exports a transfer, whose SavedModel is ready as it is."""

import shutil

from tf_ssl import storage
from tf_ssl.errors import UsageError
from tf_ssl.outputs import Output
from tf_ssl.runs.finished import Run
from tf_ssl.shipping import marks
from tf_ssl.version import VERSION


def copy_saved_model(run: Run, format: str, output: Output) -> str:
    """Adds the class names, and returns what was written."""
    task = run.config["method"]
    if format != "saved_model":
        raise UsageError(f"A {task} model ships as a SavedModel. Leave out --format.")
    import tensorflow as tf

    with storage.reading(run.path / "saved_model"):
        tf.saved_model.load(str(run.path / "saved_model"))
    about = {"tf_ssl": VERSION, "task": task, "class_names": run.config["class_names"]}
    with output.writing() as draft:
        marks.mark(shutil.copytree(run.path / "saved_model", draft), about)
    return f"Wrote the {task} model to {output.path}"
