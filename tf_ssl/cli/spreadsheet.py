"""Writes CSV files in which users' text stays text."""

import csv
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TextIO

from tf_ssl.core.outputs import Output
from tf_ssl.data.layouts import files
from tf_ssl.data.layouts.table import STARTS_A_FORMULA

Rows = Iterable[Sequence[str]]


def write(output: Output, columns: Sequence[str], rows: Rows, encoding: str = "utf-8") -> None:
    with output.writing() as draft, draft.open("w", -1, encoding, "surrogateescape", "") as file:
        write_to(file, columns, rows)


def write_to(file: TextIO, columns: Sequence[str], rows: Rows) -> None:
    writer = csv.writer(file, lineterminator="\r\n")  # so that either in a name is quoted
    writer.writerow(columns)
    writer.writerows(map(as_text, row) for row in rows)


def as_text(cell: str) -> str:
    return "'" * cell.startswith(STARTS_A_FORMULA) + cell


def path_writer(output: Output | None) -> Callable[[str], str]:
    """Returns a function that names files so that a table at `output` finds them from anywhere.

    A relative path starts from the table's folder if the file lies below it, and else is absolute.
    """
    folder = output and output.path.parent.resolve()

    def named(path: str) -> str:
        if folder and not Path(path).is_absolute() and files.is_file(path):
            file = Path(path).absolute()
            path = str(file.relative_to(folder) if file.is_relative_to(folder) else file)
        return "./" * path.startswith(STARTS_A_FORMULA) + path

    return named
