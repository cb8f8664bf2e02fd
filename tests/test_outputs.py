"""Outputs never cost the user a file, and leave nothing behind."""

import concurrent.futures
import errno
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from helpers import CLASSES, decoded

from tf_ssl import embed, export, predict, similar
from tf_ssl.core import storage
from tf_ssl.core.errors import Stopped, UsageError
from tf_ssl.core.outputs import Output
from tf_ssl.runs import directory
from tf_ssl.serving import formats


@pytest.fixture(scope="module")
def classifier(run, tiny, colours):
    return run("--method=supervised", tiny, f"--data={colours}", "--steps=30").folder


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        (predict, "--data={}"),
        (embed, "--data={}"),
        (similar, "--data={} --duplicates"),
        (export, ""),
    ],
)
def test_every_command_replaces_only_its_own_unedited_output(
    command, flags, classifier, colours, tmp_path
):
    flags = [*flags.format(colours).split(), f"--run_dir={classifier}", f"--output={tmp_path}/out"]
    for _ in range(2):
        assert command.main(flags) == 0
    file = next(path for path in sorted(tmp_path.rglob("*")) if path.is_file())
    file.write_bytes(edited := file.read_bytes() + b"mine")
    with pytest.raises(UsageError, match=r"was edited.*--overwrite"):
        command.main(flags)
    assert file.read_bytes() == edited
    command.main([*flags, "--overwrite"])
    assert file.read_bytes() != edited
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_folder_loses_no_other_file_and_an_edit_during_the_work_counts(tmp_path):
    def write(output, edit=lambda: None):
        with output.writing() as draft:
            draft.mkdir()
            (draft / "ours").write_text("new")
            edit()

    (tmp_path / "notes").write_text("precious")
    with pytest.raises(UsageError, match="notes holds something else"):
        Output(tmp_path, is_folder=True)
    write(Output(tmp_path, overwrite=True, is_folder=True))
    output = Output(tmp_path, is_folder=True, files=[Path("ours")])
    with pytest.raises(UsageError, match="ours was edited"):
        write(output, lambda: (tmp_path / "ours").write_text("mine"))
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"notes": "precious", "ours": "mine"}


@pytest.mark.parametrize("output", ["p.csv", "sheets/p.csv", "-photos/p.csv"])
@pytest.mark.parametrize("data", ["-photos", "photos.zip"])
def test_predictions_are_a_label_table_from_any_folder(
    output, data, classifier, colours, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.make_archive("photos", "zip", shutil.copytree(colours / "test", "-photos"))
    Path("sheets").mkdir()
    predict.main([f"--run_dir={classifier}", f"--data={data}", f"--output={output}"])
    monkeypatch.chdir(colours)
    table = decoded(tmp_path / output)
    assert (len(table.splits["train"]), table.class_names, table.skipped) == (60, CLASSES, [])


def test_evaluations_at_the_same_time_are_all_kept(tmp_path):
    def add(number):
        with (
            directory.adding_evaluation(tmp_path, "knn", {"number": number}),
            storage.replacing(tmp_path / "report.html") as file,
        ):
            file.write(json.dumps(list(directory.read_evaluations(tmp_path))).encode())

    list(concurrent.futures.ThreadPoolExecutor(4).map(add, range(12)))
    assert len(json.loads((tmp_path / "report.html").read_text())) == 12


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_scratch_folder_of_a_killed_command_is_removed_and_one_in_use_is_not(number, tmp_path):
    script = """
import sys
sys.argv[0], sys.orig_argv = "-m", ["tf_ssl.x"]  # spares loading Keras
from tf_ssl.cli import command_line
from tf_ssl.core import storage
def main(_):
    with storage.scratch(".") as folder:
        print(folder, flush=True)
        input()
command_line.run(main)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=tmp_path, text=True, **pipes
    ) as other:
        folder = Path(other.stdout.readline().strip())
        with storage.scratch(tmp_path):
            assert folder.is_dir()
        other.send_signal(number)
        other.wait()
    assert folder.exists() == (number == signal.SIGKILL)
    with storage.replacing(tmp_path / "next"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["next"]


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, "No space left on device"),
        tf.errors.ResourceExhaustedError(None, None, "variables.data; No space left on device"),
    ],
)
def test_a_full_disk_is_named(error, classifier, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setitem(formats.WRITERS, "saved_model", fail)
    with pytest.raises(Stopped, match="disk is full"):
        export.main([f"--run_dir={classifier}", f"--output={tmp_path / 'model'}"])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["onnx", "litert"])
def test_gelu_is_exported_and_what_cannot_be_is_named(format, byol_run, tmp_path):
    def exported(activation):
        pixels = keras.Input((8, 8, 3))
        features = keras.layers.Dense(4)(keras.layers.Flatten()(pixels / 99))
        keras.Model(pixels, activation(features)).save(byol_run / "encoder.keras")
        return export.main([f"--run_dir={byol_run}", f"--format={format}", f"--output={output}"])

    output = tmp_path / "model"
    assert exported(keras.layers.Activation("gelu")) == 0
    with pytest.raises(UsageError, match=r"has no form for .*: Erfinv\. .*saved_model"):
        exported(lambda features: keras.ops.erfinv(keras.ops.tanh(features) / 2))
