"""Holds the package to the table of docs/internals.md."""

import ast
import collections
import re
from pathlib import Path

import keras

from tf_ssl.core import keras_compat
from tf_ssl.methods.table import ENTRIES
from tf_ssl.runs.config import all_groups

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "tf_ssl"


def test_imports_run_down_the_table():
    table = (ROOT / "docs" / "internals.md").read_text().partition("|---|---|")[2].split("\n\n")[0]
    cells = [row.split("|")[1] for row in table.strip().splitlines()]
    level = {name: i for i, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}
    upward = []
    for path in (ROOT / "tf_ssl").rglob("*.py"):
        own = level.get(path.relative_to(ROOT / "tf_ssl").parts[0].removesuffix(".py"), 0)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    parts = f"{getattr(node, 'module', '')}.{alias.name}.".strip(".").split(".")
                    if parts[0] == "tf_ssl" and level.get("".join(parts[1:2]), 0) < own:
                        upward.append((path.name, alias.name))
    assert not upward


def modules_below_the_commands():
    return [path for path in PACKAGE.rglob("*.py") if path.parent.name not in ("tf_ssl", "cli")]


def test_only_commands_print_or_name_a_flag():
    found = []
    for path in [*modules_below_the_commands(), PACKAGE / "api.py"]:
        found += re.findall(r".*(?:\bprint\(|--[a-z]{2}).*", path.read_text())
    assert not found


def test_no_setting_is_read_by_a_string_key():
    """`runs/` and the report turn settings into JSON and back."""
    names = {name for group in all_groups(ENTRIES) for name in group.fields()}
    found = [
        (path.name, match)
        for path in PACKAGE.rglob("*.py")
        if path.parent.name not in ("runs", "report")
        for match in re.findall(
            r'(?:config|values|settings)(?:\[|\.get\()"(\w+)"', path.read_text()
        )
        if match in names
    ]
    assert not found


def test_no_folder_is_crowded():
    counts = collections.Counter(p.parent for p in PACKAGE.rglob("[a-z]*.py"))
    assert max(counts.values()) <= 15


def test_private_names_of_keras_are_in_one_module():
    private = {
        re.sub(r"def |self\.|[( ]", "", n) for names in keras_compat._NAMES.values() for n in names
    }
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "core" / "keras_compat.py"}:
        used = set(re.findall(r"(?:\.|def |\")(_\w+)", path.read_text()))
        assert used & private <= ({"_variables"} if path.name == "checkpoints.py" else set())


def test_a_private_name_that_keras_lacks_is_noticed(monkeypatch):
    monkeypatch.setitem(keras_compat._NAMES, keras.Layer, ["def _flatten_all_layers("])
    assert keras_compat.missing_names() == ["def _flatten_all_layers("]
