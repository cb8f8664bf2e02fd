"""Several worker processes, on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import assert_all_close

from tf_ssl import train
from tf_ssl.core.errors import UsageError


@contextlib.contextmanager
def two_workers(*arguments, cwd=None):
    with socket.socket() as one, socket.socket() as other:
        for each in (one, other):
            each.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other)]}
    processes = []
    for index in range(2):
        config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
        environment = os.environ | {"TF_CONFIG": json.dumps(config), "no_proxy": "127.0.0.1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *arguments]
        processes.append(subprocess.Popen(command, env=environment, cwd=cwd, **pipes))
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def finish(processes):
    outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    return [stdout for stdout, _ in outputs]


def ending(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    losses = [line["loss"] for line in lines if line["kind"] == "train"]
    return [*keras.saving.load_model(folder / "encoder.keras").get_weights(), losses]


def test_two_workers_resume_after_one_dies_and_equal_one_device(run, tiny, tmp_path):
    flags = [
        tiny,
        "--steps=40",
        "--optimizer=sgd",
        "--batch_size=16",
        "--precision=float32",
    ]
    command = ["-m", "tf_ssl.train", *flags, f"--run_dir={tmp_path}", "--checkpoint_seconds=0"]
    with two_workers(*command) as (chief, other):
        while chief.poll() is None and not list(tmp_path.glob("checkpoints/step-00000001?.npz")):
            time.sleep(0.01)
        other.kill()
        chief.communicate(timeout=300)
        assert chief.returncode != 0
    with two_workers(*command) as processes:
        assert ["Verdict" in output for output in finish(processes)] == [True, False]
    assert json.loads((tmp_path / "summary.json").read_text())["resumed_from_step"] >= 10
    assert_all_close(ending(tmp_path), ending(run(*flags).folder), atol=1e-4)


def test_two_workers_fit_a_classifier_to_the_clock(run, tiny, tmp_path):
    flags = [tiny, "--method=sla", "--cutmix=0.5", "--batch_size=16", "--precision=float32"]
    with two_workers(
        "-m", "tf_ssl.train", *flags, "--minutes=0.01", f"--run_dir={tmp_path}"
    ) as both:
        finish(both)
    steps = json.loads((tmp_path / "config.json").read_text())["steps"]
    assert_all_close(ending(tmp_path), ending(run(*flags, f"--steps={steps}").folder), atol=1e-4)


FIT = """
import sys, tf_ssl, keras, numpy as np, tensorflow as tf
from helpers import pixels, tiny_encoder

def fit(strategy, folder):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = tf_ssl.Supervised(tiny_encoder(), 3, augment=tf_ssl.Augment(8), seed=1)
        model.compile(tf_ssl.SGD(0.1))
    images, labels, rows = pixels(24), np.arange(24) % 3, set()
    read = lambda indices, places: rows.add(len(indices)) or images[indices]
    batches = tf_ssl.data.batching.Batches(read, 24, labels, 8)
    model.fit(batches, callbacks=[tf_ssl.Resume(folder)], verbose=0)
    dataset = tf.data.Dataset.from_tensor_slices((images, labels)).batch(8)
    history = model.fit(dataset, validation_data=(images[:7], labels[:7]), verbose=0).history
    return [*model.get_weights(), history["loss"], history["val_loss"]], rows

together, rows = fit(tf.distribute.MultiWorkerMirroredStrategy(), sys.argv[1] + "/together")
assert 4 in rows, rows
if tf.distribute.cluster_resolver.TFConfigClusterResolver().task_id == 0:
    np.savez(sys.argv[1] + "/together.npz", *together)
"""


def test_fit_runs_under_the_stock_strategy(tmp_path):
    with two_workers("-c", FIT, tmp_path, cwd=Path(__file__).parent) as processes:
        finish(processes)
    scope = {}
    exec(FIT.partition("together, rows =")[0], scope)
    alone, _ = scope["fit"](scope["tf"].distribute.get_strategy(), tmp_path / "alone")
    assert_all_close(np.load(tmp_path / "together.npz").values(), alone, atol=1e-4)


@pytest.mark.parametrize(
    "config",
    ["{", '{"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 1}}'],
)
def test_a_wrong_tf_config_is_a_usage_error(config, tmp_path, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(UsageError, match="TF_CONFIG"):
        train.main([f"--run_dir={tmp_path}"])
