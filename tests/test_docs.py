"""Runs the Python of the manual, and checks the flags of its commands."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import pixels

from tf_ssl import command_line
from tf_ssl.runs import settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_keras_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"images": pixels(10, 32), "labels": np.arange(10)}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "keras.md").read_text(), re.S):
        exec(block, scope)
    assert (tmp_path / "saved_model" / "saved_model.pb").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_train_flags_exist(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = page.read_text()
    for link in re.findall(r"\]\(([\w/]+\.md)\)", text):
        assert (page.parent / link).exists()
    for flags in re.findall(r"-m tf_ssl\.train([^`\n]*)", text):
        values = command_line.parse(flags.split(), settings.all_groups(), "")
        assert set(values) <= settings.names_read_by(values.get("method", "byol"))
