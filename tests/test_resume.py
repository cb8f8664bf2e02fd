"""Runs of the train command that are stopped, damaged, moved or asked to change."""

import errno
import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import Crash, assert_all_close, write_images
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tf_ssl import train
from tf_ssl.core import storage
from tf_ssl.core.errors import Stopped, UsageError
from tf_ssl.training.checkpoints import Checkpointing

FLAGS = ["--method=sla", "--steps=50", "--batch_size=8", "--accumulate=2", "--keep_best"]


def weights(folder, name="model.keras"):
    return keras.saving.load_model(folder / name, compile=False).get_weights()


def logged(result):
    return [line | {"images_per_second": None} for line in result.metrics]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for seed, name in enumerate("abc"):
        write_images(root / name, 20, size=(12, 15), seed=seed)
    return root


@pytest.fixture(scope="module")
def whole(run, tiny, data):
    return run(tiny, f"--data={data}", *FLAGS)


@pytest.fixture(scope="module")
def stopped_once(run, tiny, data, tmp_path_factory):
    """Stopped in the middle of step 34, with its checkpoints at 30 and 33 and a half."""
    folder = tmp_path_factory.mktemp("stopped")
    encoder = shutil.copy(tiny.partition("=")[2], folder)

    def crash(self, batch, logs=None):
        if batch == 67:
            self.save()
            raise Crash

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpointing, "on_train_batch_begin", crash)
        with pytest.raises(Crash):
            run(f"--encoder={encoder}", f"--data={data}", *FLAGS, folder=folder / "run")
    Path(encoder).unlink()
    return folder / "run"


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "moved run")


def test_a_moved_run_with_moved_data_ends_as_an_unbroken_one(whole, stopped, data, run, tmp_path):
    moved = shutil.copytree(data, tmp_path / "moved data")
    resumed = run(f"--data={moved}", *FLAGS, "--cache_gb=0", folder=stopped)
    assert resumed.summary["resumed_from_step"] == 33
    assert_all_close(weights(stopped), weights(whole.folder), atol=0)
    assert logged(resumed) == logged(whole)
    for name in ("before", "after", "weights_of_step", "steps"):
        assert resumed.summary[name] == whole.summary[name]
    board = EventAccumulator(str(stopped / "tensorboard")).Reload()
    assert [event.step for event in board.Tensors("evaluation/ag")] == list(range(0, 51, 10))


@pytest.mark.parametrize("devices", ["cpu:2", "cpu:3"])
def test_the_number_of_devices_can_change(devices, whole, stopped, run):
    resumed = run(f"--devices={devices}", folder=stopped)  # three cannot share the batch; two do
    assert_all_close(weights(stopped), weights(whole.folder), atol=1e-4)
    assert resumed.metrics[-2]["loss"] == pytest.approx(whole.metrics[-2]["loss"], abs=1e-4)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_newest_checkpoint_is_passed_over(damage, whole, stopped, run):
    newest = max((stopped / "checkpoints").iterdir())
    content = bytearray(newest.read_bytes())
    content[content.index(b"NUMPY", 300) + 200] ^= 1
    newest.write_bytes(content[: len(content) // 2] if damage == "cut" else content)
    with (stopped / "metrics.jsonl").open("a") as log:
        log.write('{"kind": "train", "st')
    with pytest.warns(UserWarning, match="Passing over"):
        resumed = run(folder=stopped)
    assert resumed.summary["resumed_from_step"] == 30
    assert_all_close(weights(stopped), weights(whole.folder), atol=0)
    assert logged(resumed) == logged(whole)


def test_a_full_disk_leaves_the_checkpoints_as_they_were(stopped, run, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK half an archive")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(stopped / "checkpoints")
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(Stopped, match="The disk is full"):
        run(folder=stopped)
    assert contents(stopped / "checkpoints") == before


@pytest.mark.filterwarnings("ignore:Passing over")
def test_no_good_checkpoint_is_no_reason_to_start_again(stopped, run):
    for path in (stopped / "checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(UsageError, match="Every checkpoint"):
        run(folder=stopped)


def test_a_finished_run_says_so_and_changes_nothing(whole, tiny, data, run, capsys):
    before = contents(whole.folder)
    assert run(tiny, f"--data={data}", *FLAGS, folder=whole.folder).status == 0
    output = capsys.readouterr()
    assert "already finished" in output.err
    assert "Verdict" in output.out
    assert contents(whole.folder) == before


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--learning_rate=0.5", "--learning_rate=0.5 differs from its --learning_rate=0.1"),
        ("--minutes=5", "--minutes=5.0 differs"),
        ("--method=byol", "--method=byol differs from its --method=sla"),
        (lambda data: write_images(data / "b" / "more", 2), "'b/more/000.png' .* 1 more are new"),
        (lambda data: (data / "a" / "003.png").unlink(), "'a/003.png' .* is gone"),
        (lambda data: write_images(data / "c", 1, seed=7), "'c/000.png' .* is different"),
        (lambda data: (data / "a" / "003.png").rename(data / "b" / "x.png"), "new.*gone"),
    ],
)
def test_a_change_is_refused_by_name(change, message, is_finished, whole, stopped, data, tmp_path):
    folder, copy = (
        whole.folder if is_finished else stopped,
        shutil.copytree(data, tmp_path / "copy"),
    )
    before, flags = contents(folder), [f"--run_dir={folder}", f"--data={copy}"]
    if callable(change):
        change(copy)
    with pytest.raises(UsageError, match=message):
        train.main(flags if callable(change) else [*flags, change])
    assert contents(folder) == before


def test_the_refusal_gives_a_command_that_starts_from_an_unfinished_run(stopped):
    with pytest.raises(UsageError) as refusal:
        train.main([f"--run_dir={stopped}", "--steps=1", "--learning_rate=0"])
    command = shlex.split(str(refusal.value).splitlines()[-1])
    assert command[:3] == ["python", "-m", "tf_ssl.train"]
    assert train.main(command[3:]) == 0
    with np.load(max((stopped / "checkpoints").iterdir())) as checkpoint:
        first_kernel = checkpoint["encoder/0"]
    np.testing.assert_array_equal(
        weights(Path(f"{stopped}-more"), "encoder.keras")[0], first_kernel
    )


def test_a_run_from_a_newer_version_is_refused(stopped, run):
    config = json.loads((stopped / "config.json").read_text())
    (stopped / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    for flags in ([f"--run_dir={stopped}"], [f"--encoder={stopped}"]):
        with pytest.raises(UsageError, match="newer tf_ssl"):
            train.main(flags)


def test_a_second_process_is_refused(stopped):
    with storage.claimed(stopped):
        command = [sys.executable, "-m", "tf_ssl.train", f"--run_dir={stopped}"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Another process" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_current_step(number, tiny, tmp_path):
    command = [sys.executable, "-m", "tf_ssl.train", tiny, "--steps=99999", f"--run_dir={tmp_path}"]
    log = tmp_path / "metrics.jsonl"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (log.exists() and "train" in log.read_text()):
            time.sleep(0.05)
        process.send_signal(number)
        assert "same command again" in process.communicate()[1]
    assert process.returncode == 128 + number
    last_logged = json.loads(log.read_text().splitlines()[-1])["step"]
    assert int(max((tmp_path / "checkpoints").iterdir()).stem[5:]) >= last_logged >= 20


@pytest.mark.parametrize("method", ["byol", "sla"])
def test_sigkill_changes_nothing(method, tiny):
    script = Path(__file__).parents[1] / "scripts" / "check_resume.py"
    flags = [f"--method={method}", tiny, "--steps=600", "--batch_size=16"]
    command = [sys.executable, script, "--kills=2", "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.count("identical") == 3, done.stdout + done.stderr


@pytest.mark.parametrize("flag", ["--data", "--labeled"])
def test_renamed_labels_are_noticed_though_their_order_stays(flag, run, tiny, data, tmp_path):
    def write(names):
        rows = (f"{path},{names[path.parent.name]}" for path in data.rglob("*.png"))
        (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))

    flags = [tiny, f"--data={data}", f"{flag}={tmp_path / 'labels.csv'}", "--steps=1"]
    write({"a": "ant", "b": "bee", "c": "cat"})
    folder = run(*flags).folder
    write({"a": "ant", "b": "bug", "c": "cat"})
    with pytest.raises(UsageError, match="the classes 'bee' are now 'bug'"):
        run(*flags, folder=folder)
