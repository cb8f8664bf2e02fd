"""The train command, from flags to the run directory."""

import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from helpers import assert_all_close, pixels, tiny_encoder, write_images
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tf_ssl
from tf_ssl import train
from tf_ssl.core import budget
from tf_ssl.networks.encoders import batch_norms
from tf_ssl.tasks import steps
from tf_ssl.training.callbacks import TimeLimit


@pytest.fixture(scope="module")
def digits_run(run):
    return run("--steps=150", "--batch_size=64", "--evaluations=2")


def encoder_weights(result):
    return keras.saving.load_model(result.folder / "encoder.keras").get_weights()


def test_it_learns_the_digits(digits_run):
    summary = digits_run.summary
    assert (digits_run.status, summary["verdict"]) == (0, "learned")
    assert summary["after"]["few_label"] > summary["before"]["few_label"] + 0.1
    assert (summary["images"], summary["images_trained_on"], summary["steps"]) == (1797, 1438, 150)
    assert summary["images_per_second"] > 0


def test_the_run_directory_is_complete(digits_run):
    assert {path.name for path in digits_run.folder.iterdir()} == {
        "config.json", "metrics.jsonl", "summary.json", "tensorboard", "checkpoints",
        "encoder.keras", "saved_model", "images.npz", ".lock", "pictures", "report.html",
    }  # fmt: skip
    config = digits_run.config
    assert (config["format_version"], config["class_names"]) == (2, list("0123456789"))
    assert (config["encoder"], config["image_size"], config["flip"]) == ("resnet8", 16, 0)
    scored = [line for line in digits_run.metrics if line["kind"] == "evaluation"]
    assert [line["step"] for line in scored] == [0, 75, 150]
    assert scored[-1]["knn"] == digits_run.summary["after"]["knn"]
    board = EventAccumulator(str(digits_run.folder / "tensorboard")).Reload()
    assert [event.step for event in board.Tensors("evaluation/knn")] == [0, 75, 150]


def test_the_exports_work_without_this_package(digits_run, tmp_path):
    np.save(tmp_path / "images.npy", pixels(5, 16))
    script = """
import sys
sys.modules["tf_ssl"] = None
import numpy as np, tensorflow as tf
images, served = np.load("images.npy"), tf.saved_model.load(sys.argv[1] + "/saved_model").signatures
results = []
for batch in (images[:1], images):
    results.append(served["serving_default"](images=batch)["embedding"])
    results.append(served["from_bytes"](encoded=tf.io.encode_png(batch))["embedding"])
import keras
expected = keras.saving.load_model(sys.argv[1] + "/encoder.keras")(images).numpy()
assert np.abs(expected[0] - expected[1]).max() > 1e-2
for result in results:
    np.testing.assert_allclose(result, expected[: len(result)], atol=1e-4, rtol=0)
"""
    subprocess.run([sys.executable, "-c", script, digits_run.folder], cwd=tmp_path, check=True)


def test_a_learning_rate_of_zero_is_no_gain(run):
    assert run("--learning_rate=0", "--steps=60", "--evaluations=1").summary["verdict"] == "no gain"


def test_a_constant_encoder_is_collapsed(run, tmp_path, capsys):
    encoder = keras.Sequential([tiny_encoder(), keras.layers.Rescaling(0.0, offset=1.0)])
    encoder.save(tmp_path / "constant.keras")
    result = run(f"--encoder={tmp_path / 'constant.keras'}", "--steps=5")
    assert result.summary["verdict"] == "collapsed"
    output = capsys.readouterr()
    assert "Verdict: collapsed" in output.out
    assert "have collapsed" in output.err


def test_a_lasting_non_finite_loss_stops_and_keeps_the_last_good_state(run, tiny, capsys):
    flags = ["--optimizer=sgd", "--learning_rate=1e9", "--weight_decay=1", "--checkpoint_seconds=0"]
    result = run(tiny, "--steps=500", *flags)
    assert result.status == 1
    assert 0 < result.summary["steps"] < result.summary["diverged_at_step"] < 50
    assert result.metrics[-2]["loss"] is None
    assert all(np.isfinite(weight).all() for weight in encoder_weights(result))
    assert "last good state" in capsys.readouterr().out


def test_two_replicas_give_the_same_run(run):
    flags = ["--steps=3", "--optimizer=sgd", "--batch_size=16", "--evaluations=1"]
    one, two = (run(*flags, f"--devices={devices}") for devices in ("cpu", "cpu:2"))
    assert_all_close(encoder_weights(one), encoder_weights(two), atol=1e-4)
    assert one.metrics[1]["loss"] == pytest.approx(two.metrics[1]["loss"], abs=1e-4)


@pytest.mark.parametrize(
    ("precision", "optimizer"), [("mixed_bfloat16", "lars"), ("mixed_float16", "adamw")]
)
def test_mixed_precision_trains_and_saves_float32(run, tiny, precision, optimizer):
    result = run(tiny, "--steps=20", f"--precision={precision}", f"--optimizer={optimizer}")
    encoder = keras.saving.load_model(result.folder / "encoder.keras")
    assert {layer.compute_dtype for layer in encoder.layers} == {"float32"}
    start = keras.saving.load_model(tiny.partition("=")[2])
    assert not np.allclose(encoder.get_weights()[0], start.get_weights()[0])


def test_test_images_change_nothing_that_is_learned(run, tiny, tmp_path):
    results = []
    for seed, root in enumerate([tmp_path / "one", tmp_path / "other"]):
        for i, name in enumerate("ab"):
            write_images(root / "train" / name, 5, seed=i)
            write_images(root / "test" / name, 3, seed=10 * seed + i + 2)
        results.append(run(tiny, f"--data={root}", "--epochs=4"))
    assert_all_close(*map(encoder_weights, results), atol=0)
    summary = results[0].summary
    assert (summary["images"], summary["steps"], summary["scored_on"]) == (10, 4, "6 test images")


def test_a_small_flat_folder_of_mixed_sizes_trains(run, tmp_path, capsys):
    write_images(tmp_path, 2, size=(70, 50))
    Image.fromarray(pixels(1, (30, 90))[0]).save(tmp_path / "wide.jpg")
    (tmp_path / "broken.jpg").write_text("no image")
    result = run(f"--data={tmp_path}", "--steps=2", "--batch_size=64")
    assert result.config["batch_size"] == 2
    assert result.config["view_size"] < result.config["image_size"]
    assert set(result.summary["after"]) == {"view_match", "spread", "rank"}
    assert [each["path"] for each in result.summary["skipped"]] == [str(tmp_path / "broken.jpg")]
    assert "broken.jpg" in capsys.readouterr().err


def test_a_labeled_set_scores_and_its_queries_leave_the_pool(run, tiny, tmp_path):
    write_images(tmp_path / "pool", 10)
    for i, name in enumerate("ab"):
        write_images(tmp_path / "labeled" / name, 6, seed=i + 1)
    shutil.copytree(tmp_path / "labeled", tmp_path / "pool" / "copies")
    result = run(
        tiny, f"--data={tmp_path / 'pool'}", f"--labeled={tmp_path / 'labeled'}", "--steps=2"
    )
    assert result.summary["scored_on"] == "6 held-out images"
    assert result.summary["images_trained_on"] == 10 + 6


def test_a_trained_encoder_waits_for_the_heads_and_then_moves_gently(run, tiny):
    new = run(tiny, "--steps=4", "--evaluations=1")
    assert (new.config["encoder_rate"], new.config["keep_best"]) == (1, False)
    flags = [
        f"--encoder={new.folder}",
        "--steps=4",
        "--nokeep_best",
        "--warmup=0",
        "--evaluations=1",
    ]
    start = encoder_weights(new)
    assert_all_close(encoder_weights(run(*flags, "--head_warmup=1")), start, atol=0)
    gentle, full = run(*flags), run(*flags, "--encoder_rate=1")
    moved = [np.abs(encoder_weights(each)[0] - start[0]).mean() for each in (gentle, full)]
    assert 0 < moved[0] < moved[1] / 5
    assert_all_close(encoder_weights(gentle)[1:], start[1:], atol=0)  # batch norm
    assert keras.saving.load_model(gentle.folder / "encoder.keras").layers[2].trainable


def test_an_encoder_that_validates_worse_than_its_start_is_not_handed_back(run, digits_run, capsys):
    ruinous = [
        "--steps=4",
        "--warmup=0",
        "--learning_rate=0.5",
        "--encoder_rate=1",
        "--batch_size=16",
    ]
    result = run("--method=simclr", f"--encoder={digits_run.folder}", *ruinous)
    assert (result.summary["weights_of_step"], result.summary["steps"]) == (0, 4)
    assert result.summary["after"] == result.summary["before"]
    assert_all_close(encoder_weights(result), encoder_weights(digits_run), atol=0)
    assert "Nothing beat the starting encoder" in capsys.readouterr().out


def test_minutes_become_steps_once(run, tiny, monkeypatch):
    monkeypatch.setattr(steps, "measure_pace", lambda *_: steps.Pace(600, 600))
    result = run(tiny, "--minutes=335")  # less 15 to start and export, in steps of 10, less 4%
    assert result.config["steps"] == result.summary["steps"] == 30


@pytest.mark.parametrize(("length", "count"), [("--minutes=0.01", 12), ("--steps=2", 60)])
def test_a_short_run_is_scored_on_fewer_images(length, count, run, tiny, colours, monkeypatch):
    monkeypatch.setattr("tf_ssl.tasks.pretraining._SCORED_PER_MINUTE", 12)
    monkeypatch.setattr(steps, "measure_pace", lambda *_: steps.Pace(1, 1))
    assert run(tiny, f"--data={colours}", length).summary["scored_on"].startswith(f"{count} test")


def test_slow_reading_does_not_shorten_a_run_of_no_stated_length(run, tiny, monkeypatch):
    monkeypatch.setattr(steps, "measure_pace", lambda *_: steps.Pace(0, 2))
    monkeypatch.setattr(train, "Budget", lambda: budget.Budget(began=time.monotonic() - 3600))
    assert run(tiny).summary["steps"] > 20


@pytest.mark.parametrize(("seconds_per_step", "steps_done"), [(1, 100), (2, 53)])
def test_the_schedule_ends_on_time_when_the_machine_slows(
    seconds_per_step, steps_done, monkeypatch
):
    clock = SimpleNamespace(monotonic=lambda: seconds_per_step * int(model.step.numpy()))
    monkeypatch.setattr(budget, "time", clock)
    model = tf_ssl.Supervised(tiny_encoder(), 2)
    model.compile(tf_ssl.SGD(tf_ssl.warmup_cosine(0.1, 100)))
    limit = TimeLimit(100, 104.0)
    model.fit(pixels(2), [0, 1], steps_per_epoch=100, callbacks=[limit], verbose=0)
    assert model.step.numpy() == steps_done == 100 - limit.skipped
    assert float(model.optimizer.learning_rate) == pytest.approx(0, abs=1e-7)


def test_the_trial_leaves_no_mark_on_the_run(run, tiny):
    timed = run(tiny, "--minutes=0.01")
    counted = run(tiny, f"--steps={timed.config['steps']}")
    assert_all_close(encoder_weights(timed), encoder_weights(counted), atol=0)


@pytest.mark.parametrize("method", ["supervised", "byol"])
def test_slow_batch_norm_ends_a_short_run_with_the_datas_statistics(method, run, colours, tmp_path):
    norm = keras.layers.BatchNormalization(momentum=0.999, name="slow")
    stack = [keras.Input((8, 8, 3)), norm, keras.layers.Conv2D(4, 3)]
    keras.Sequential(stack).save(path := tmp_path / "slow.keras")
    flags = f"--method={method}", f"--encoder={path}", f"--data={colours}"
    done = run(*flags, "--steps=40", "--evaluations=1")
    (norm,) = batch_norms(keras.saving.load_model(done.folder / "encoder.keras"))
    assert norm.moving_mean.numpy().min() > 40  # of pixels; its own pace would reach 10 at most


def test_a_very_short_run_is_scored_once_unless_more_is_asked_for(run, tiny, colours):
    for flags, scored in (([], [0, 4]), (["--evaluations=2"], [0, 2, 4])):
        lines = run(tiny, f"--data={colours}", "--steps=4", *flags).metrics
        assert [line["step"] for line in lines if line["kind"] == "evaluation"] == scored
