"""Writes CSV files in which users' text stays text."""

import csv
import io
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TextIO

from tf_ssl import storage

_STARTS_A_FORMULA = tuple("=+-@\t\r")

Rows = Iterable[Sequence[str]]


def check_output(path: Path, columns: Sequence[str], replace: bool = True) -> None:
    header = ",".join(columns).encode()
    storage.check_output(path, lambda file: replace and file.readline(200).strip() == header)


def write(path: Path, columns: Sequence[str], rows: Rows, encoding: str = "utf-8") -> None:
    with (
        storage.replacing(path) as raw,
        io.TextIOWrapper(raw, encoding, "surrogateescape", "") as file,
    ):
        write_to(file, columns, rows)


def write_to(file: TextIO, columns: Sequence[str], rows: Rows) -> None:
    writer = csv.writer(file, lineterminator="\r\n")  # so that either in a name is quoted
    writer.writerow(columns)
    writer.writerows(map(as_text, row) for row in rows)


def as_text(cell: str) -> str:
    return "'" * cell.startswith(_STARTS_A_FORMULA) + cell


def path_writer(output: Path | None) -> Callable[[str], str]:
    """Returns a function that names files as a table at `output` must, to be read back."""

    def named(path: str) -> str:
        if output and Path(path).is_file() and not Path(path).is_absolute():
            path = os.path.relpath(path, output.parent.resolve())
        return "./" * path.startswith(_STARTS_A_FORMULA) + path

    return named
