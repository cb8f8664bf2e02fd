"""Holds the package to the table of docs/internals.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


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
