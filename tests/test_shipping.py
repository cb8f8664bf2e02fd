"""embed, similar and export."""

import csv
import io
import json
import shutil
import zipfile

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from google.protobuf import text_format
from helpers import CLASSES, decoded
from PIL import Image
from tensorboard.plugins.projector import ProjectorConfig

from tf_ssl import embed, evaluate, export, similar
from tf_ssl.core.errors import UsageError
from tf_ssl.serving import formats


def test_embed_writes_the_encoders_output_and_a_projector(byol_run, colours, tmp_path):
    flags = [f"--run_dir={byol_run}", f"--data={colours}", f"--output={tmp_path / 'e.npz'}"]
    for _ in range(2):
        embed.main([*flags, f"--projector={tmp_path / 'board'}"])
    with np.load(tmp_path / "e.npz") as arrays:
        paths, embeddings = arrays["paths"], arrays["embeddings"]
    images = np.array([Image.open(path) for path in paths])
    expected = keras.saving.load_model(byol_run / "encoder.keras")(images)
    np.testing.assert_allclose(embeddings, expected, atol=1e-5)
    assert len(paths) == 180

    text = (tmp_path / "board" / "projector_config.pbtxt").read_text()
    (entry,) = text_format.Parse(text, ProjectorConfig()).embeddings
    np.testing.assert_allclose(np.loadtxt(tmp_path / "board" / entry.tensor_path), embeddings, 1e-4)
    assert len((tmp_path / "board" / entry.metadata_path).read_text().splitlines()) == 181

    np.savez(tmp_path / "e.npz", precious=1)
    with pytest.raises(UsageError, match="was edited"):
        embed.main(flags)


def test_similar_answers_its_three_questions(byol_run, colours, tmp_path, capsys, monkeypatch):
    def ask(*flags):
        similar.main([f"--run_dir={byol_run}", "--data=photos", *flags])
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    monkeypatch.chdir(tmp_path)
    shutil.copytree(colours / "test", "photos")
    shutil.copy(original := f"photos/{CLASSES[2]}/3.png", "photos/copy.png")
    first, second, third = ask("--query=photos/copy.png", "--count=3")
    assert {first["path"], second["path"]} == {original, "photos/copy.png"}
    assert float(third["similarity"]) <= float(second["similarity"]) == 1
    assert {row["path"] for row in ask("--duplicates", "--threshold=0.9999")} == {
        original,
        "photos/copy.png",
    }

    (tmp_path / "sheets").mkdir()
    ask("--to_label=6", "--output=sheets/todo.csv")
    assert len(decoded("sheets/todo.csv").splits["train"]) == 6
    (sheet := tmp_path / "sheets/todo.csv").write_bytes(sheet.read_bytes().replace(b",\r", b",x\r"))
    with pytest.raises(UsageError, match="was edited"):
        ask("--to_label=6", "--output=sheets/todo.csv")
    for flags in ([], ["--duplicates", "--to_label=1"], ["--duplicates", "--count=3"]):
        with pytest.raises(UsageError):
            ask(*flags)


@pytest.fixture(scope="module")
def sla_run(run, tiny, colours):
    return run(
        "--method=sla", tiny, f"--data={colours}", "--steps=100", "--transforms=rot_color_perm6"
    )


def run_elsewhere(format, path, pixels):
    """Returns the file's output and its description, without tf_ssl's help."""
    if format == "onnx":
        session = onnxruntime.InferenceSession(path)
        about = session.get_modelmeta().custom_metadata_map["tf_ssl.json"]
        return session.run(None, {"pixels": np.float32(pixels)})[0], json.loads(about)
    if format == "litert":
        about = json.loads(zipfile.ZipFile(path).read("tf_ssl.json"))
        found = Interpreter(str(path)).get_signature_runner()(pixels=np.float32(pixels))
        return found[about["output"]], about
    about = json.loads((path / "assets.extra" / "tf_ssl.json").read_text())
    served = tf.saved_model.load(path).signatures["serving_default"](images=pixels)
    return served[about["output"]], about


@pytest.mark.parametrize("format", ["saved_model", "litert", "onnx"])
def test_an_export_matches_keras_and_carries_its_classes(format, sla_run, colours, tmp_path):
    pixels, path = decoded(colours, 8).splits["test"].centres()[::7], tmp_path / "model"
    flags = [f"--run_dir={sla_run.folder}", f"--format={format}", f"--output={path}"]
    export.main([*flags, "--head=ag"])
    output, about = run_elsewhere(format, path, pixels)
    assert (about["class_names"], about["input"]["image_size"]) == (CLASSES, 8)
    temperature = json.loads((sla_run.folder / "classifier.json").read_text())["calibration"]["ag"][
        0
    ]
    model = keras.saving.load_model(sla_run.folder / "model.keras", compile=False)
    expected = keras.ops.softmax(model.infer(np.float32(pixels), "ag")[1] / temperature)
    np.testing.assert_allclose(output, expected, atol=1e-3)

    export.main([*flags, "--embedding"])  # which replaces the first
    np.testing.assert_allclose(
        run_elsewhere(format, path, pixels)[0], model.encoder(pixels), atol=1e-3
    )


def test_int8_keeps_the_answers_of_a_fitted_classifier(byol_run, colours, tmp_path, capsys):
    evaluate.main([f"--run_dir={byol_run}", f"--data={colours}", "--protocol=logistic"])
    export.main(
        [f"--run_dir={byol_run}", "--format=litert", "--int8", f"--output={tmp_path / 'm'}"]
    )
    assert "on 60 images" in capsys.readouterr().out.splitlines()[-1]
    types = {each["dtype"] for each in Interpreter(str(tmp_path / "m")).get_tensor_details()}
    assert np.int8 in types
    test = decoded(colours, 8).splits["test"]
    assert (
        np.mean(run_elsewhere("litert", tmp_path / "m", test.centres())[0].argmax(1) == test.labels)
        > 0.7
    )


def test_a_wrong_export_is_not_handed_over_and_nothing_is_lost(byol_run, tmp_path, monkeypatch):
    def faulty(*arguments):
        runner = formats.saved_model(*arguments)
        return lambda pixels: runner(pixels[..., ::-1])

    monkeypatch.setitem(formats.WRITERS, "saved_model", faulty)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("precious")
    for flags, message in [
        ([f"--output={tmp_path / 'new'}"], "differs from the Keras model"),
        ([f"--output={tmp_path / 'mine'}"], "holds something else"),
        ([f"--output={tmp_path / 'mine' / 'notes.txt'}", "--format=onnx"], "holds something else"),
        ([f"--output={tmp_path / 'new'}", "--int8"], "only with --format=litert"),
    ]:
        with pytest.raises(UsageError, match=message):
            export.main([f"--run_dir={byol_run}", *flags])
    assert {path.name for path in tmp_path.iterdir()} == {"run", "mine"}
    assert (tmp_path / "mine" / "notes.txt").read_text() == "precious"
