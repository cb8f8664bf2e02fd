"""Runs the Python of the manual, and checks the flags of its commands."""

import importlib
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import CLASSES, pixels, write_colours

from tf_ssl import auto, resnet, transfer
from tf_ssl.cli import command_line
from tf_ssl.runs import config as configs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_keras_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"images": pixels(20, 32), "labels": np.arange(20) % 10}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "keras.md").read_text(), re.S):
        exec(block, scope)
    assert (tmp_path / "saved_model" / "saved_model.pb").exists()


def test_the_new_method_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope, text = {"images": pixels(8, 32)}, (ROOT / "docs" / "extending.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", text, re.S)).replace('"simsiam"', '"x"'), scope)
    assert (tmp_path / "encoder.keras").exists()


def test_the_backbone_fits_into_the_model_of_the_transfer_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs/byol").mkdir(parents=True)
    resnet("resnet8", 32).save("runs/byol/encoder.keras")
    text, scope = (ROOT / "docs" / "transfer.md").read_text(), {}
    exec(*re.findall(r"```python\n(.*?)```", text, re.S), scope)
    assert scope["model"](pixels(1, (96, 128))).shape == (1, 96, 128, 5)


@pytest.mark.usefixtures("no_hub")
def test_the_walkthrough_runs(colours, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, split in {"photos": "train", "labelled": "test", "new_photos": "test"}.items():
        shutil.copytree(colours / split, name)
    for name in ("photos", "new_photos"):
        shutil.copy(next(Path("labelled").rglob("*.png")), f"{name}/example.jpg")
    write_colours(tmp_path / "test", 2, 40)
    text = (ROOT / "docs" / "walkthrough.md").read_text().replace("--minutes=15", "--minutes=0.01")
    for module, flags in re.findall(r"^python -m (\S+) (.*)", text, re.M):
        assert importlib.import_module(module).main(flags.split()) == 0
    scope = {}
    exec(*re.findall(r"```python\n(.*?)```", text, re.S), scope)
    assert scope["answer"]["label"].numpy()[0].decode() in CLASSES
    assert "Starting from scratch" in capsys.readouterr().err

    for page in ("python", "using"):
        code = "".join(
            re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.S)
        )
        exec(code.replace("minutes=15", "minutes=0.01"), scope)
    assert scope["about"]["class_names"] == scope["answers"].class_names == sorted(CLASSES)

    auto.main(re.findall(r"tf_ssl\.auto (.*)", text)[0].split())
    assert len(list(Path("runs/photos/evaluations").glob("compare-*"))) == 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_train_flags_exist(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = page.read_text()
    for link, anchor in re.findall(r"\]\(([\w/]+\.md)(?:#([\w-]+))?\)", text):
        headings = re.findall(r"^#+ (.*)", (page.parent / link).read_text().lower(), re.M)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings)]
    for flags in re.findall(r"-m tf_ssl\.train([^`\n]*)", text):
        flags = re.sub(r"--flagfile=\w+\.cfg", "", flags)  # one of the reader's own
        values = command_line.parse(flags.split(), configs.all_groups(), "")
        assert set(values) <= configs.names_read_by(values.get("method", "byol"))
    for flags in re.findall(r"-m tf_ssl\.transfer([^`\n]*)", text):
        values = transfer.parse(flags.split())
        assert set(values) - {"task", "output"} <= configs.names_read_by(values["task"])
