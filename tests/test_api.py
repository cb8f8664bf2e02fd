"""`fit`, `load` and `Predictor`; and the one rule by which a file becomes a model's input."""

import csv
import json
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from helpers import (
    CLASSES,
    Crash,
    assert_all_close,
    difference,
    evaluated,
    pixels,
    smooth_picture,
    tiny_encoder,
)
from PIL import Image, ImageOps

import tf_ssl
from tf_ssl import embed, predict
from tf_ssl.__main__ import COMMANDS
from tf_ssl.data.decoders import decoding, in_graph
from tf_ssl.training.checkpoints import Checkpointing


@pytest.fixture(scope="module")
def model(colours, tiny, tmp_path_factory):
    folder, encoder = tmp_path_factory.mktemp("fitted"), tiny.partition("=")[2]
    fitted = tf_ssl.fit(colours, run_dir=folder, method="sla", encoder=Path(encoder), steps=30)
    fitted.folder = folder
    return fitted


def test_every_form_of_images_gives_the_answers_of_the_commands(model, colours, tmp_path):
    flags = [f"--run_dir={model.folder}", f"--data={colours / 'test'}"]
    predict.main([*flags, f"--output={tmp_path / 'p.csv'}"])
    embed.main([*flags, f"--output={tmp_path / 'e.npz'}"])
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    paths = [row["path"] for row in rows]
    pictures = [Image.open(path) for path in paths]
    arrays = [np.asarray(each) for each in pictures]
    for images in (colours / "test", paths, map(Path, paths), pictures, arrays, np.stack(arrays)):
        answers = model.predict(images)
        assert answers.labels == [row["label"].removeprefix("'") for row in rows]
        assert answers.unsure.tolist() == [row["unsure"] == "yes" for row in rows]
        expected = [float(row["probability"]) for row in rows]
        np.testing.assert_allclose(answers.probabilities.max(axis=1), expected, atol=1e-5)
    assert len(model.predict(pictures[0])) == len(model.predict(arrays[0])) == 1
    np.testing.assert_allclose(
        model.embed(pictures), np.load(tmp_path / "e.npz")["embeddings"], atol=1e-5
    )
    np.testing.assert_allclose(
        model.keras_model(np.stack(arrays)), answers.probabilities, atol=1e-5
    )
    score = evaluated(run_dir=[model.folder], data=colours)["score"]
    assert model.evaluate(colours / "test")["score"] == score


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (np.zeros((2, 8, 8, 3)), "uint8"),
        (np.zeros((2, 3, 8, 8), np.uint8), r"shape \(3, 8, 8\)"),
        ([], "no readable image"),
        ([pixels(1)[0], "missing.png"], "Cannot read the image missing.png"),
        ("missing", "does not exist"),
    ],
)
def test_bad_images_are_an_ordinary_exception(model, images, message):
    with pytest.raises(ValueError, match=message):
        model.predict(images)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"minutes": "five"}, "`minutes` takes no text"),
        ({"method": "byol", "steps": 2.5}, "`steps` must be a whole number"),
        ({"method": "byol", "pixel_rule": 1}, "no setting 'pixel_rule'"),
        ({"method": "byol", "channels": 1}, "`channels` takes a list"),
        ({"method": "depth"}, "needs an `encoder`"),
        ({"epoch": 3}, "no setting 'epoch'"),
        ({"method": "byol", "cutout": 3}, "does not use `cutout`"),
        ({"method": "dino"}, "`method` must be one of"),
    ],
)
def test_a_mistake_names_the_argument_and_no_flag(settings, message, colours, tmp_path):
    with pytest.raises(tf_ssl.UsageError, match=message):
        tf_ssl.fit(colours, run_dir=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_a_notebook_shows_the_verdict_as_text(model):
    assert "Verdict:" in model._repr_html_()
    assert CLASSES[0][:8] in repr(model)
    assert "<script>" not in model._repr_html_()


def test_a_run_without_classes_embeds_and_learns_from_support(byol_run, colours):
    encoder = tf_ssl.load(byol_run)
    assert encoder.embed(pixels(3)).shape == (3, 8)
    with pytest.raises(tf_ssl.UsageError, match="`support`"):
        encoder.predict(pixels(3))
    assert set(tf_ssl.load(byol_run, support=colours).predict(colours / "test").labels) == {
        *CLASSES
    }


def test_the_library_logs_and_prints_nothing(model, colours, caplog, capsys):
    with caplog.at_level(logging.INFO, "tf_ssl"):
        tf_ssl.fit(colours, run_dir=model.folder, method="sla")
    assert "already finished" in caplog.text
    assert tuple(capsys.readouterr()) == ("", "")


def test_pillow_is_left_as_it_was_and_the_console_command_lists_the_commands(model, colours):
    script = f"""
from PIL import Image
Image.init()
state = lambda: (Image.MAX_IMAGE_PIXELS, dict(Image.OPEN), dict(Image.EXTENSION))
before = state()
from tf_ssl.data.decoders import decoding
decoding.read_image(__import__("pathlib").Path({str(next(colours.rglob("0.png")))!r}))
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    for program in ([sys.executable, "-m", "tf_ssl"], [Path(sys.executable).with_name("tf_ssl")]):
        listed = subprocess.check_output([*program, "--help"], text=True)
        assert all(f"\n  {name} " in listed for name in COMMANDS)
        assert "--protocol" in subprocess.check_output([*program, "evaluate", "--help"], text=True)
    assert subprocess.run([*program, "trian"], capture_output=True).returncode == 2


def by_the_written_rule(image, rule):
    """Follows the `steps` of tf_ssl.json, by running the Pillow call of each that resizes."""
    for step in rule["steps"]:
        if step.startswith("Resize"):
            call = step.partition(": ")[2].rstrip(".")
            image = eval(call, {"image": image, "Image": Image, "ImageOps": ImageOps})
    return np.float32(image)


@pytest.mark.parametrize("size", [(40, 90), (91, 37), (20, 20), (9, 14)])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"image_width": 24},
        {"framing": "crop", "decoded_side": 16},
        {"framing": "crop", "decoded_side": 32, "centre_crop": 0.875},
    ],
)
def test_the_cache_the_graph_and_the_written_rule_give_the_same_pixels(fields, size):
    spec, picture = tf_ssl.InputSpec(image_size=16, **fields), smooth_picture(*size)
    decoded = decoding.read_image(picture, spec).pixels[None]
    ours = in_graph.centre(decoded, spec.shape[:2], spec.centre_crop)[0]
    assert difference(ours, in_graph.framed(np.asarray(picture)[None], spec)[0]).max() <= 3
    assert (
        difference(ours, by_the_written_rule(picture, spec.described())).max()
        <= 3 * spec.is_cropped
    )


@pytest.mark.parametrize("width", [None, 12])
def test_an_object_at_the_edge_is_seen_by_training_and_by_every_export(width, tmp_path):
    for i, frame in enumerate(pixels(80, (36, 64)) // 2 + 60):
        frame[8:28, 1:12] = ((255, 0, 0), (0, 0, 255))[i % 2]
        (folder := tmp_path / "photos" / ("red", "blue")[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(folder / f"{i}.png")
    tiny_encoder(None).save(tmp_path / "any.keras")
    settings = {"encoder": tmp_path / "any.keras", "image_size": 8, "image_width": width}
    model = tf_ssl.fit(
        tmp_path / "photos", run_dir=tmp_path / "run", method="supervised", steps=150, **settings
    )
    answers = model.predict(tmp_path / "photos")
    assert answers.labels == [Path(path).parent.name for path in answers.paths]

    assert "Checked against Keras" in model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    rule = json.loads(session.get_modelmeta().custom_metadata_map["tf_ssl.json"])["input"]
    batch = [by_the_written_rule(Image.open(path), rule) for path in answers.paths]
    np.testing.assert_allclose(
        session.run(None, {"pixels": batch})[0], answers.probabilities, atol=1e-4
    )
    saved = tf.saved_model.load(tmp_path / "run" / "saved_model")
    served = saved.from_bytes([Path(path).read_bytes() for path in answers.paths])
    np.testing.assert_allclose(served["probabilities"], answers.probabilities, atol=0.02)
    assert (tmp_path / "run" / "saved_model" / "assets.extra" / "tf_ssl.json").exists()


def test_fine_tuning_resumes_exactly_and_on_two_replicas_agrees(
    byol_run, colours, monkeypatch, caplog
):
    def finetune(**more):
        settings = {"protocol": "finetune", "learning_rates": [0.003], "steps": 6, "data": colours}
        name = evaluated(run_dir=[byol_run], **settings, **more)["classifier"]
        return tf_ssl.load(byol_run, classifier=name).keras_model.get_weights()

    def save_and_crash(self, batch, logs=None):
        if batch == 2 and self.save():
            raise Crash

    whole = finetune()
    with monkeypatch.context() as patch:
        patch.setattr(Checkpointing, "on_train_batch_end", save_and_crash)
        with pytest.raises(Crash):
            finetune()
    with caplog.at_level(logging.INFO, "tf_ssl"):
        assert_all_close(finetune(), whole, atol=0)
    assert "Resuming a candidate from step 3" in caplog.text
    assert not list(byol_run.glob("finetuning-*"))
    assert_all_close(finetune(devices="cpu:2"), whole, atol=1e-3)


@pytest.mark.parametrize("other", [{"framing": "crop"}, {"centre_crop": 0.9}])
def test_no_other_framing_hides_the_images_that_were_trained_on(model, colours, tmp_path, other):
    with pytest.raises(tf_ssl.UsageError, match="`framing=stretch`"):
        tf_ssl.fit(colours, run_dir=tmp_path, method="byol", encoder=model.folder, **other)


def test_a_model_that_overflows_is_not_exported(model, tmp_path):
    broken = tf_ssl.load(model.folder)
    broken.network.set_weights([each * np.nan for each in broken.network.get_weights()])
    with pytest.raises(tf_ssl.UsageError, match="not kept"):
        broken.export(tmp_path / "saved")
