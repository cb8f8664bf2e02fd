"""What released versions wrote still opens, predicts the same, and resumes.

`scripts/write_stored_files.py` made each archive with the release that it is named after.
"""

import csv
import importlib
import json
import tarfile
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import assert_all_close
from PIL import Image
from write_stored_files import encoder

import tf_ssl
from tf_ssl import auto, embed, evaluate, export, predict, train, transfer
from tf_ssl.core.errors import UsageError
from tf_ssl.runs import config as configs
from tf_ssl.runs import directory

ARCHIVES = sorted((Path(__file__).parent / "stored").glob("format-*.tar.xz"))
DATA = {
    "byol": "photos",
    "sla": "photos",
    "scans": "scans",
    "few_shot": "kinds",
    "transfer": "scenes",
}
METHODS = "BYOL SimCLR SLA Supervised DataAugmentation MultiTask ProtoNet MetaOptNet"

pytestmark = pytest.mark.filterwarnings("error:The checkpoint")


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0], autouse=True)
def _unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sla", "--run_dir=finished/sla"),
        ("logistic", "--run_dir=finished/sla --classifier=logistic-1"),
        ("scans", "--run_dir=finished/scans"),
        ("auto", "--run_dir=finished/auto"),
        ("few_shot", "--run_dir=finished/few_shot --support=kinds"),
    ],
)
def test_a_classifier_predicts_the_same(name, flags):
    predict.main([*flags.split(), "--data=new", "--output=now.csv"])
    for now, then in zip(rows("now.csv"), rows(f"expected/{name}.csv"), strict=True):
        assert float(now.pop("probability")) == pytest.approx(
            float(then.pop("probability")), abs=1e-3
        )
        assert now.items() >= then.items()


def test_an_encoder_embeds_the_same():
    embed.main(["--run_dir=finished/byol", "--data=new", "--output=now.npz"])
    with np.load("now.npz") as now, np.load("expected/byol.npz") as then:
        assert now["paths"].tolist() == then["paths"].tolist()
        np.testing.assert_allclose(now["embeddings"], then["embeddings"], atol=1e-5)


def test_a_transfer_draws_the_same_masks():
    predict.main(["--run_dir=finished/transfer", "--data=new", "--output=now"])
    paths = sorted(Path("expected/masks").iterdir())
    assert len(paths) == 14
    for path in paths:
        assert np.mean(np.array(Image.open(path)) == Image.open(Path("now", path.name))) > 0.995


@pytest.mark.parametrize("name", DATA)
def test_a_stopped_run_ends_as_it_would_have(name):
    stopped, whole = Path("stopped", name), Path("finished", name)
    if name == "transfer":
        flags = ["--task=segmentation", "--encoder=tiny.keras", f"--output={stopped}"]
        transfer.main([*flags, "--data=scenes"])
    else:
        train.main([f"--run_dir={stopped}", f"--data={DATA[name]}"])
    assert summary(stopped)["resumed_from_step"] == 5
    for key in ("steps", "weights_of_step", "images_trained_on", "scored_on"):
        assert summary(stopped)[key] == summary(whole)[key]
    with (
        np.load(max(stopped.glob("checkpoints/*"))) as now,
        np.load(max(whole.glob("checkpoints/*"))) as then,
    ):
        # Adam turns another processor's rounding into steps of a bias that batch norm cancels.
        kernels = [k for k in then if k.startswith(("encoder", "model")) and then[k].ndim > 1]
        assert len(kernels) > 0
        assert_all_close([now[k] for k in kernels], [then[k] for k in kernels], atol=2e-3)


@pytest.mark.parametrize("name", DATA)
def test_an_upgraded_run_has_every_setting_that_its_method_reads(name):
    config = directory.read_config(Path("stopped", name))
    assert configs.names_read_by(config["method"]) <= set(config)


def test_a_finished_run_is_scored_exported_and_trained_on(capsys):
    evaluate.main(["--run_dir=finished/sla", "--data=photos", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["score"] == summary("finished/sla")["after"]["accuracy"]
    assert "logistic-1" in Path("finished/sla/report.html").read_text()
    assert export.main(["--run_dir=finished/sla", "--format=onnx", "--output=model.onnx"]) == 0
    assert train.main(["--encoder=finished/sla", "--data=photos", "--steps=1"]) == 0


def test_auto_exports_the_winner_on_its_own_labels(capsys):
    """A later comparison on other data is simulated, as a real one takes a minute."""
    evaluate.main(["--run_dir=finished/auto", "--data=kinds", "--protocol=logistic"])
    later = Path("finished/auto/evaluations/logistic-2.json")
    later.write_text(json.dumps(json.loads(later.read_text()) | {"protocol": "compare"}))
    flags = "--data=photos --labeled=photos --encoder=tiny.keras --minutes=0.01 --overwrite"
    auto.main([*flags.split(), "--run_dir=finished/auto"])
    about = json.loads(Path("finished/auto/export/assets.extra/tf_ssl.json").read_text())
    assert about["class_names"] == ["cat", "dog", "émeu"]


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("predict", "config.json"),
        ("predict", "summary.json"),
        ("predict", "classifier.json"),
        ("predict", "model.keras"),
        ("embed", "encoder.keras"),
        ("evaluate", "trained_on.npy"),
        ("evaluate", "metrics.jsonl"),
        ("evaluate", "pictures/run.npz"),
        ("evaluate", "evaluations/logistic-1.json"),
        ("train", "images.npz"),
        ("train", "start.keras"),
    ],
)
def test_a_truncated_file_is_named(command, file):
    path = Path("stopped" if command == "train" else "finished", "sla", file)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 - 7])
    flags = [f"--run_dir={Path(*path.parts[:2])}", "--data=photos"]
    flags += ["--output=out"] * (command in ("predict", "embed"))
    with pytest.raises(UsageError, match=f"{file} is damaged or cut short"):
        importlib.import_module(f"tf_ssl.{command}").main(flags)


def test_auto_finds_its_finished_run(capsys):
    before = directory.read_evaluations(Path("finished/auto"))
    flags = "--data=photos --labeled=photos --encoder=tiny.keras --minutes=0.01"
    assert auto.main([*flags.split(), "--run_dir=finished/auto"]) == 0
    assert directory.read_evaluations(Path("finished/auto")) == before
    assert before["compare-1"]["verdict"] in capsys.readouterr().out


@pytest.mark.parametrize("name", METHODS.split())
def test_a_keras_file_predicts_the_same_and_trains_on(name):
    model = keras.saving.load_model(f"models/{name}.keras")
    with np.load("models/data.npz") as data, np.load(f"expected/{name}.npz") as then:
        np.testing.assert_allclose(model(data["images"]), then["outputs"], atol=1e-5)
        model.fit(data["images"], data["labels"], batch_size=8, verbose=0)
        np.testing.assert_allclose(model.encoder(data["images"]), then["features"], 1e-3, 1e-3)


@pytest.mark.parametrize("folder", ["stopped/fit", "finished/fit"])
def test_a_resume_folder_goes_on(folder):
    model = tf_ssl.BYOL(encoder(), hidden_size=8, projection_size=4, seed=5)
    model.compile(tf_ssl.Accumulate(tf_ssl.SGD(0.1), 2))
    slower = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)
    with np.load("models/data.npz") as data, np.load("expected/fit.npz") as then:
        callbacks = [slower, tf_ssl.Resume(folder, 0)]
        history = model.fit(data["images"], batch_size=8, epochs=4, callbacks=callbacks, verbose=0)
        assert 0 not in history.epoch
        np.testing.assert_allclose(model.encoder(data["images"]), then["features"], atol=1e-4)
