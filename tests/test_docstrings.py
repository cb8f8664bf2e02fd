"""Runs the examples of the docstrings, and holds the API reference to them."""

import doctest
import importlib
import inspect
from pathlib import Path

import numpy as np
import pytest
import write_api_reference
from helpers import pixels, tiny_encoder
from PIL import Image

import tf_ssl

PACKAGE = Path(tf_ssl.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """What docs/api.md says that the examples can use."""
    folder, labels = tmp_path_factory.mktemp("examples"), np.arange(24) % 2
    images = pixels(24) // 4 + np.uint8(190 * labels)[:, None, None, None]
    for name in ("photos/dark", "photos/light", "new"):
        (folder / name).mkdir(parents=True)
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        name = f"photos/{('dark', 'light')[label]}/{i}" if i > 1 else f"new/{'ab'[i]}"
        Image.fromarray(image).save(folder / f"{name}.png")
    tiny_encoder().save(encoder_file := folder / "encoder.keras")
    photos, run_dir = folder / "photos", folder / "run"
    tf_ssl.fit(photos, run_dir=run_dir, method="supervised", encoder=encoder_file, steps=80)
    files = {"photos": photos, "run_dir": run_dir, "encoder_file": encoder_file}
    return files | {"tf_ssl": tf_ssl, "images": images, "labels": labels}


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_run(module, names, monkeypatch):
    monkeypatch.chdir(names["photos"].parent)
    more = names | {"encoder": tiny_encoder()}
    assert not doctest.testmod(
        importlib.import_module(module), extraglobs=more, verbose=False
    ).failed


@pytest.mark.parametrize("name", sorted(tf_ssl.__all__))
def test_a_public_name_has_its_arguments_and_an_example(name):
    text = inspect.getdoc(getattr(tf_ssl, name))
    assert "Args:" in text
    assert ">>> " in text
    assert f"### `{name}" in write_api_reference.PAGE.read_text()


def test_the_reference_is_up_to_date():
    assert write_api_reference.PAGE.read_text() == write_api_reference.page()
