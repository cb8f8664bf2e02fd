"""Students, and the marks for unfamiliar images."""

import csv
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import CLASSES, Crash, assert_all_close, pixels, tiny_encoder, values, write_colours
from PIL import Image
from scipy import special

import tf_ssl
from tf_ssl import distill, embed, predict, similar
from tf_ssl.analysis.familiarity import Familiar
from tf_ssl.tasks.distillation.evaluator import StudentEvaluator


def test_the_loss_is_byols_and_the_divergence_and_the_teacher_stays_as_it_is():
    image = keras.Input((8, 8, 3))
    features = tiny_encoder()(image)
    teacher = keras.Model(image, {"embedding": features, "logits": keras.layers.Dense(3)(features)})
    model, images = tf_ssl.Distill(tiny_encoder(), teacher, hidden_size=5), pixels(6)
    own, taught = (keras.tree.map_structure(np.array, f(images)) for f in (model.outputs, teacher))
    a, b = own["prediction"], taught["embedding"]
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    divergences = special.rel_entr(*(special.softmax(x["logits"], 1) for x in (taught, own))).sum(1)
    np.testing.assert_allclose(model.objective(images, False), 2 - 2 * cosines + divergences, 1e-4)

    before = values(teacher.weights)
    model.compile("adamw")
    model.fit(images, verbose=0)
    assert_all_close(values(teacher.weights), before, atol=0)
    assert {*map(id, teacher.weights)}.isdisjoint(map(id, model.variables))


@pytest.mark.parametrize("count", [60, 600])
def test_about_one_in_fifty_of_the_same_kind_is_unfamiliar(count):
    shares = []
    for rng in map(np.random.default_rng, range(8)):
        centres = rng.normal(size=(6, 40))
        own, new = (
            centres[rng.integers(5, size=n)] + rng.normal(0, 0.4, (n, 40)) for n in (count, 500)
        )
        familiar = Familiar.fit(np.float32(own))
        shares.append(np.mean(familiar.is_unfamiliar(np.float32(new))))
        assert (
            np.mean(familiar.is_unfamiliar(np.float32(centres[5] + rng.normal(0, 0.4, (50, 40)))))
            > 0.9
        )
    assert 0.003 < np.mean(shares) < 0.035
    assert Familiar.fit(np.ones((48, 4))) is None
    assert not np.any(Familiar.fit(same := np.ones((99, 4), np.float32)).is_unfamiliar(same))


@pytest.fixture(scope="module")
def teacher(run, tiny, colours):
    return run(tiny, "--method=supervised", f"--data={colours}", "--steps=80").folder


def test_every_export_and_the_table_mark_unfamiliar_images_as_predict_does(
    teacher, colours, tmp_path
):
    usual = [np.asarray(Image.open(path)) for path in sorted(colours.glob("test/*/*"))[::5]]
    images = np.array([*usual, *255 * (pixels(4) > 9) * np.uint8([1, 0, 1])], np.uint8)
    answers = (model := tf_ssl.load(teacher)).predict(images)
    assert answers.unfamiliar[-4:].all()
    assert answers.unsure[-4:].all()
    assert answers.unfamiliar[:-4].mean() < 0.2
    for name in ("m.onnx", "m.tflite"):
        model.export(tmp_path / name)
    model.export(tmp_path / "int8.tflite", int8=True)
    feed, session = (
        {"pixels": np.float32(images)},
        onnxruntime.InferenceSession(tmp_path / "m.onnx"),
    )
    assert [each.name for each in session.get_outputs()] == ["probabilities", "unfamiliar"]
    saved = tf.saved_model.load(teacher / "saved_model").signatures["serving_default"]
    found = [session.run(["unfamiliar"], feed)[0], saved(images=images)["unfamiliar"]]
    for name in ("m.tflite", "int8.tflite"):
        lite = Interpreter(str(tmp_path / name))
        assert [each["dtype"] for each in lite.get_output_details()] == [np.float32, np.bool_]
        found.append(lite.get_signature_runner()(**feed)["unfamiliar"])
    for each in found[:3]:
        np.testing.assert_array_equal(each, answers.unfamiliar)
    assert np.mean(found[3] == answers.unfamiliar) > 0.85

    Image.fromarray(images[-1]).save(tmp_path / "odd.png")
    predict.main(
        [f"--run_dir={teacher}", f"--data={tmp_path}/odd.png", f"--output={tmp_path}/p.csv"]
    )
    (row,) = csv.DictReader((tmp_path / "p.csv").read_text().splitlines())
    assert (row["unsure"], row["unfamiliar"]) == ("yes", "yes")


def test_a_student_is_a_run_that_resumes_and_knows_what_its_teacher_learned(
    teacher, colours, tmp_path, monkeypatch, capsys
):
    def crash(*_):
        raise Crash

    tiny_encoder(None).save(any_size := tmp_path / "student.keras")  # as published networks are
    flags = [
        f"--run_dir={teacher}",
        f"--output={tmp_path / 'small'}",
        f"--encoder={any_size}",
        "--steps=150",
    ]
    pool = shutil.copytree(colours / "train", tmp_path / "pool")
    shutil.copytree(colours / "test", pool / "copies")  # which the student must not learn from
    flags += [f"--data={pool}", "--views=2", "--learning_rate=0.02", "--evaluations=1"]
    with monkeypatch.context() as patch:
        patch.setattr(StudentEvaluator, "details", crash)
        with pytest.raises(Crash):
            distill.main(flags)
    assert distill.main(flags) == 0
    assert "student in int8" in capsys.readouterr().out
    summary = json.loads((tmp_path / "small" / "summary.json").read_text())
    assert (summary["resumed_from_step"], summary["images_trained_on"]) == (150, 2 * 108)
    assert [row["accuracy"] > 0.9 for row in summary["sizes"]] == [True] * 3
    assert "Size and speed" in (tmp_path / "small" / "report.html").read_text()
    student = tf_ssl.load(tmp_path / "small")
    assert student.class_names == sorted(CLASSES)
    assert student.evaluate(colours / "train")["images"] == 12  # those that the teacher held out


def test_an_encoder_without_classes_is_distilled_from_python(byol_run, tiny, colours, tmp_path):
    student = tf_ssl.load(byol_run).distill(
        run_dir=tmp_path / "s", encoder=tiny[10:], steps=30, views=1
    )
    assert (student.class_names, student.embed(colours / "test").shape) == ([], (60, 8))
    assert "cosine" in student.verdict


@pytest.mark.usefixtures("tiny_networks")
def test_auto_ends_with_a_student_if_its_model_is_too_large(colours, monkeypatch):
    monkeypatch.setattr(
        "tf_ssl.runs.models.megabytes", lambda model: 9.0 if "dinov2" in model.name else 0.3
    )
    monkeypatch.setattr("tf_ssl.tasks.distillation.evaluator.find_spec", lambda name: None)
    write_colours(Path("labelled"), 5, 20)
    model = tf_ssl.fit(colours, "labelled", 0.01, "run", image_size=16, max_mb=1, format="onnx")
    assert "a student of auto's" in repr(model)
    assert Path("run/export.onnx").stat().st_size < 1e6
    assert "Size and speed" in Path("run/report.html").read_text()


def test_embed_and_similar_need_only_an_encoder(tiny, colours, tmp_path, capsys):
    shutil.copytree(colours / "test", tmp_path / "new")
    embed.main([tiny, f"--data={tmp_path / 'new'}", f"--output={tmp_path / 'e.npz'}"])
    stored = np.load(tmp_path / "e.npz")
    expected = keras.saving.load_model(tiny[10:])(np.array([Image.open(stored["paths"][0])]))
    np.testing.assert_allclose(stored["embeddings"][:1], expected, atol=1e-4)
    similar.main([tiny, f"--data={tmp_path / 'new'}", "--to_label=3"])
    assert len(capsys.readouterr().out.splitlines()) == 1 + 4
    with pytest.raises(tf_ssl.UsageError, match="no trained weights"):
        similar.main(["--encoder=resnet8", f"--data={tmp_path / 'new'}", "--duplicates"])
