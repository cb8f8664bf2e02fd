"""Classifiers from the command line: train, predict and evaluate."""

import csv
import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import CLASSES, assert_all_close, decoded, write_colours, write_images
from PIL import Image
from scipy.special import softmax

from tf_ssl import evaluate, predict
from tf_ssl.core.errors import UsageError
from tf_ssl.data import splits
from tf_ssl.tasks import classification


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("colours")
    write_colours(root / "train", 200, 0)
    write_colours(root / "test", 30, 10, [*CLASSES[1:], "stranger"])
    return root


@pytest.fixture(scope="module")
def sla_run(run, tiny, data):
    return run(
        "--method=sla", tiny, f"--data={data}", "--steps=150", "--held_out=0.5", "--padding=1"
    )


@pytest.fixture(scope="module")
def short_run(run, tiny, data):
    flags = ["--per_class=5", "--steps=4", "--evaluations=4", "--keep_best", "--devices=cpu:2"]
    return run("--method=supervised", tiny, f"--data={data}", "--padding=1", *flags)


def predictions(tmp_path, *flags):
    predict.main([*flags, f"--output={tmp_path / 'out.csv'}"])
    with (tmp_path / "out.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_sla_learns_and_exports_the_head_that_validates_best(sla_run):
    summary = sla_run.summary
    assert (summary["verdict"], summary["scored_on"]) == ("learned", "60 test images")
    assert summary["images_trained_on"] == 300
    validation, head = summary["validation"], summary["head"]
    assert validation[head] == max(validation[name] for name in ("si", "ag", "sd"))
    assert summary["after"]["accuracy"] == summary["after"][head] > 0.9  # with a class missing
    assert summary["passes_per_image"] == (4 if head == "ag" else 1)


def test_the_start_is_scored_on_a_sample_of_many_test_images(run, tiny, data, monkeypatch):
    monkeypatch.setattr(classification._Evaluator, "most_at_start", 25)
    summary = run("--method=supervised", tiny, f"--data={data}", "--steps=60").summary
    assert (summary["verdict"], summary["scored_on"]) == ("learned", "60 test images")
    assert 20 * summary["before"]["accuracy"] == pytest.approx(
        round(20 * summary["before"]["accuracy"])
    )


def test_rotations_of_images_without_an_up_are_noticed(sla_run):
    assert sla_run.summary["transforms_not_told_apart"] == ["90", "180", "270"]


def test_repeated_transforms_are_dropped_and_real_ones_are_told_apart(run, capsys):
    result = run("--method=sla", "--transforms=rot_color_perm6", "--steps=150", "--batch_size=16")
    assert result.config["transforms"] == "0RGB,180RGB"
    assert "cannot tell 0GBR,0BRG,180GBR,180BRG" in capsys.readouterr().err
    assert result.summary["transforms_not_told_apart"] == []


def test_predict_the_saved_model_and_the_stock_file_agree(sla_run, data, tmp_path):
    rows = predictions(tmp_path, f"--run_dir={sla_run.folder}", f"--data={data / 'test'}")
    assert len(rows) == 90
    assert {row["label"] for row in rows} == {CLASSES[0], "'=1+1", "bleu é"}
    files = tf.stack([tf.io.read_file(row["path"]) for row in rows])
    served = tf.saved_model.load(sla_run.folder / "saved_model").signatures["from_bytes"](
        encoded=files
    )
    assert [name.decode() for name in served["label"].numpy()] == [
        r["label"].lstrip("'") for r in rows
    ]
    expected = [float(row["probability"]) for row in rows]
    np.testing.assert_allclose(np.max(served["probabilities"], axis=1), expected, atol=1e-4)

    np.save(tmp_path / "x.npy", [np.asarray(Image.open(row["path"])) for row in rows])
    script = """
import sys
sys.modules["tf_ssl"] = None
import keras, numpy as np
np.save("y.npy", keras.saving.load_model(sys.argv[1])(np.load("x.npy")))
"""
    command = [sys.executable, "-c", script, sla_run.folder / "classifier.keras"]
    subprocess.run(command, cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), served["probabilities"], atol=1e-4)


def test_ten_crop_and_ensembles_match_numpy(sla_run, short_run, data, tmp_path):
    path = data / "test" / "bleu é" / "0.png"
    image = np.asarray(Image.open(path))
    plain, joint = (
        keras.saving.load_model(r.folder / "classifier.keras") for r in (short_run, sla_run)
    )

    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    crops = [padded[y : y + 8, x : x + 8] for y, x in ((0, 0), (0, 2), (2, 0), (2, 2), (1, 1))]
    expected = np.mean(plain(np.array(crops + [crop[:, ::-1] for crop in crops])), axis=0)
    (row,) = predictions(tmp_path, f"--run_dir={short_run.folder}", f"--data={path}", "--ten_crop")
    assert float(row["probability"]) == pytest.approx(expected.max(), abs=1e-5)

    expected = softmax(np.mean([np.log(model(image[None])[0]) for model in (plain, joint)], axis=0))
    both = [f"--run_dir={result.folder}" for result in (short_run, sla_run)]
    (row,) = predictions(tmp_path, *both, f"--data={path}")
    assert float(row["probability"]) == pytest.approx(expected.max(), abs=1e-5)


@pytest.mark.parametrize("head", ["si", "ag", "sd"])
def test_evaluate_repeats_the_summary_from_a_moved_run(head, sla_run, data, tmp_path, capsys):
    moved = shutil.copytree(sla_run.folder, tmp_path / "moved")
    evaluate.main([f"--run_dir={moved}", f"--data={data}", f"--head={head}", "--json"])
    output = capsys.readouterr()
    result = json.loads(output.out)
    assert (result["score"], result["images"]) == (sla_run.summary["after"][head], 60)
    assert "'stranger'" in output.err
    assert json.loads((moved / "evaluations" / "accuracy-1.json").read_text()) == result


def test_evaluate_leaves_out_what_was_trained_on(short_run, data, tmp_path, capsys):
    shutil.copytree(data / "train" / "bleu é", tmp_path / "bleu é")
    evaluate.main([f"--run_dir={short_run.folder}", f"--data={tmp_path}", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (result["images"], result["copies_of_training_images"]) == (195, 5)


def test_keep_best_keeps_the_best_step(short_run):
    scored = [line for line in short_run.metrics if line["kind"] == "evaluation"][1:]
    best = max(scored, key=lambda line: (line["accuracy"], line["step"]))
    assert short_run.summary["weights_of_step"] == best["step"]
    assert short_run.summary["validation"]["accuracy"] == best["accuracy"]
    model = keras.saving.load_model(short_run.folder / "model.keras", compile=False)
    assert model.step.numpy() == best["step"]
    assert short_run.summary["images_trained_on"] == 15


def test_per_class_subsets_follow_the_seed_and_nest(data):
    images = decoded(data, 8).splits["train"]
    small, large, other = (splits.per_class(images, *each) for each in ((3, 0), (9, 0), (3, 1)))
    assert np.bincount(small.labels).tolist() == [3, 3, 3]
    assert set(small.rows) < set(large.rows)
    assert set(small.rows) != set(other.rows)


def test_one_test_image_is_no_collapse(run, tiny, tmp_path):
    write_colours(tmp_path / "train", 6, 0)
    write_colours(tmp_path / "test", 1, 10, CLASSES[:1])
    result = run("--method=da", tiny, f"--data={tmp_path}", "--steps=2")
    assert result.summary["verdict"] == "no gain"


def test_a_classifier_starts_from_a_byol_run(run, tiny, data, tmp_path):
    pretrained = run(tiny, f"--data={write_images(tmp_path, 8)}", "--steps=3")
    flags = [f"--data={data}", "--steps=2", "--learning_rate=0", "--autoaugment", "--cutmix=1"]
    chained = run("--method=mt", f"--encoder={pretrained.folder}", *flags)
    first, second = (
        keras.saving.load_model(r.folder / "encoder.keras") for r in (pretrained, chained)
    )
    assert_all_close(first.get_weights()[:3], second.get_weights()[:3], atol=0)
    assert chained.summary["verdict"] == "no gain"
    with pytest.raises(UsageError, match="has no classifier"):
        predictions(tmp_path, f"--run_dir={pretrained.folder}", f"--data={data}")


def test_mistakes_in_predict_are_named_and_lose_nothing(short_run, data, tmp_path):
    (tmp_path / "labels.csv").write_text("path,label\nprecious,cat\n")
    (tmp_path / "empty").mkdir()
    good = {"run_dir": short_run.folder, "data": data, "output": tmp_path / "out.csv"}
    for change, message in [
        ({"output": tmp_path / "labels.csv"}, "holds something else"),
        ({"output": tmp_path / "no" / "out.csv"}, "Cannot write"),
        ({"run_dir": tmp_path}, "not a finished run"),
        ({"data": tmp_path / "missing"}, "does not exist"),
        ({"data": tmp_path / "empty"}, "no readable image"),
        ({"head": "ag"}, "no ag head"),
        ({"data": None}, "--data is missing"),
    ]:
        with pytest.raises(UsageError, match=message):
            predict.main([f"--{name}={value}" for name, value in (good | change).items() if value])
    assert {path.name for path in tmp_path.iterdir()} == {"labels.csv", "empty"}
    assert "precious" in (tmp_path / "labels.csv").read_text()
