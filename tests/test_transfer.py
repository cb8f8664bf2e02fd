import contextlib
import csv
import io
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Crash, CrashAt, assert_all_close, largest_change
from PIL import Image
from scenes import HEIGHT, NAMES, WIDTH, put, scene, strided_encoder, write_scenes

from tf_ssl import embed, export, predict, transfer
from tf_ssl.core.errors import UsageError
from tf_ssl.methods.method import Method
from tf_ssl.runs import config as configs
from tf_ssl.workflows.train import transfer_as_training

RECIPES = sorted((Path(__file__).parents[1] / "flags" / "transfer").glob("*.cfg"))
STILL = ("--zoom=1,1", "--flip=0", "--color_jitter=0")


def call(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert transfer.main([*flags, "--json", "--precision=float32", "--evaluations=1"]) == 0
    return json.loads(printed.getvalue())


def weights(result, part=lambda model: model):
    return part(
        keras.saving.load_model(Path(result["run_dir"], "model.keras"), compile=False)
    ).get_weights()


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    root = tmp_path_factory.mktemp("four")
    for split in ("train", "test"):
        write_scenes(root / split, range(4))
    for seed in range(4):  # lighter, as copies would not be scored
        put(root / "test" / "images" / f"{seed}.png", scene(seed)[0].clip(0, 248) + 7)
    return root


@pytest.fixture(scope="module")
def start(run, four, tmp_path_factory):
    keras.utils.set_random_seed(0)
    strided_encoder().save(path := tmp_path_factory.mktemp("strided") / "encoder.keras")
    return run(f"--encoder={path}", f"--data={four}", "--steps=1", "--evaluations=1").folder


@pytest.mark.parametrize("task", ["segmentation", "detection", "depth"])
def test_a_head_fits_four_images_and_predicts_and_ships_at_their_own_size(
    task, start, four, tmp_path
):
    source = shutil.copytree(start, tmp_path / "run")
    flags = f"--run_dir={source}", f"--data={four}", f"--task={task}", *STILL
    result = call(*flags, "--steps=150", "--learning_rate=0.01")
    assert result["score"] > 0.95
    assert (result["verdict"], result["scored_on"]) == ("learned", "4 test images")
    page = Path(result["run_dir"], "report.html").read_text()
    assert (page.count('alt="prediction"'), NAMES[0] in page) == (4, False)
    assert "python -m tf_ssl.transfer --task=" in page

    image, mask, depth, boxes = scene(1)
    large = put(tmp_path / "new" / "in" / "large.png", image.repeat(3, 0).repeat(3, 1))
    put(tmp_path / "new" / "broken.png", "no image")
    put(large.with_suffix(".xmp"), "a sidecar")
    flags = [f"--run_dir={source}", f"--data={tmp_path / 'new'}", f"--output={tmp_path / 'out'}"]
    assert predict.main(flags) == 0
    export.main([f"--run_dir={result['run_dir']}", f"--output={tmp_path / 'shipped'}"])
    shipped = tf.saved_model.load(tmp_path / "shipped")
    served = shipped.signatures["from_bytes"](encoded=[large.read_bytes()])
    if task == "detection":
        rows = [
            row for row in csv.reader((tmp_path / "out").read_text().splitlines()) if row[3] == "no"
        ]
        corners = np.float32([row[4:] for row in rows])
        np.testing.assert_allclose(served["boxes"][0, :2], corners, atol=0.06)
        np.testing.assert_allclose(sorted(corners.tolist()), 3 * np.array(boxes)[:, :4], atol=5)
        assert sorted(row[1] for row in rows) == [f"'{NAMES[1]}", NAMES[0]]
        assert sorted(served["labels"].numpy()[0, :2]) == [name.encode() for name in NAMES]
        return
    written = np.array(Image.open(tmp_path / "out" / "in" / "large.png"))
    assert written.shape == (3 * HEIGHT, 3 * WIDTH)
    truth, own = (depth, 1000 * served["depth"]) if task == "depth" else (mask, served["mask"])
    np.testing.assert_allclose(own[0], written, atol=0.51)
    assert np.isclose(written[1::3, 1::3], truth, rtol=0.2).mean() > 0.9
    with pytest.raises(UsageError, match="is one of the images"):
        predict.main([*flags[:2], f"--output={tmp_path / 'new'}", "--overwrite"])
    put(tmp_path / "out" / "in" / "large.png", mask)
    with pytest.raises(UsageError, match="was edited"):
        predict.main(flags)
    with pytest.raises(UsageError, match=f"holds a {task} model"):
        embed.main([f"--run_dir={result['run_dir']}", *flags[1:]])


def test_a_transfer_resumes_exactly_and_notices_a_changed_annotation(start, tmp_path, monkeypatch):
    data = write_scenes(tmp_path / "data", range(9))
    flags = (
        f"--run_dir={start}",
        f"--data={data}",
        "--task=detection",
        "--steps=6",
        "--checkpoint_seconds=0",
    )
    unbroken = call(*flags, f"--output={tmp_path / 'a'}")
    flags += (f"--output={tmp_path / 'b'}",)
    with monkeypatch.context() as patch, pytest.raises(Crash):  # noqa: PT012
        patch.setattr(Method, "required_callbacks", lambda _, given: [*given, CrashAt(3)])
        call(*flags)
    text = (path := data / "annotations" / "0.xml").read_text()
    path.write_text(text.replace("<xmin>", "<xmin>0.", 1))
    with pytest.raises(UsageError, match=r"0\.png.* is different.*new --output"):
        call(*flags)
    path.write_text(text)
    resumed = call(*flags)
    assert resumed["resumed_from_step"] == 3
    assert_all_close(weights(resumed), weights(unbroken), atol=0)


def test_a_frozen_encoder_stays_and_a_random_start_forgets(start, four, tmp_path):
    flags = f"--run_dir={start}", f"--data={four}", "--task=depth", "--steps=2", "--freeze"
    before = keras.saving.load_model(start / "encoder.keras").get_weights()
    kept, forgotten = (
        weights(call(*flags, f"--output={tmp_path / flag}", flag), lambda model: model.encoder)
        for flag in ("--norandom_start", "--random_start")
    )
    assert_all_close(kept, before, atol=0)
    assert largest_change(forgotten, before) > 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data=x --encoder=resnet8", "--task is missing"),
        ("--task=depth --encoder=resnet8", "--data is missing"),
        ("--task=depth --data=x", "either --run_dir"),
        ("--task=depth --data=x --run_dir=.", "is no run"),
        ("--task=depth --data=x --encoder=resnet8 --nms=0.3", "--task=depth does not use --nms"),
        ("--task=depth --data=x --encoder=resnet8 --zoom=2", "LEAST,MOST"),
        ("--task=detection --data=x --encoder=resnet8 --anchors=1,2,3", "even number"),
        ("--task=depth --data=. --encoder=resnet8", "depth/ beside images/"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        transfer.main(flags.split())
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_recipes_are_valid_and_say_how_to_run_them(recipe):
    flags = [f"--flagfile={recipe}", "--data=x", "--encoder=resnet50"]
    configs.check_given(transfer_as_training(transfer.parse(flags)))
    assert f"--flagfile=flags/transfer/{recipe.name}" in recipe.read_text()
