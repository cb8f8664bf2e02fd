"""Writes CSV files in which users' text stays text."""

import csv
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tf_ssl.errors import UsageError

_STARTS_A_FORMULA = tuple("=+-@\t\r")


def check_output(path: Path, columns: Sequence[str]) -> None:
    """Refuses a path that cannot be written, or that holds anything but an earlier such file."""
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}. Give --output a file in a folder that exists.")
    if path.is_file():
        with path.open("rb") as file:
            header = file.readline(200).strip()
        if header not in (b"", ",".join(columns).encode()):
            raise UsageError(f"{path} holds something else, so it stays. Choose another --output.")


def write(path: Path, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        for row in rows:
            writer.writerow("'" * cell.startswith(_STARTS_A_FORMULA) + cell for cell in row)
