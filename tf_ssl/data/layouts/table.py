"""Reads tables as spreadsheets save them, and looks up the paths in them."""

import csv
import functools
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tf_ssl.core import storage
from tf_ssl.core.errors import UsageError
from tf_ssl.data.decoders.kinds import has_known_suffix
from tf_ssl.data.layouts import files

STARTS_A_FORMULA = tuple("=+-@\t\r")
PATH_HEADINGS = ("path", "file", "filename", "filepath", "imagepath", "image", "img", "imageid")
_SAMPLED_ROWS = 200

Rows = dict[int, list[str]]  # by line, counted from 1
Form = Callable[[], Iterable[tuple[int, list[str]]]]  # yields the rows that are not blank
IsImage = Callable[[str], object]


class Column(NamedTuple):
    heading: str  # or its number from 1, in a table without a header
    cells: list[str]

    def is_called(self, *headings: str) -> bool:
        return _plain(self.heading) in map(_plain, headings)


class Table(NamedTuple):
    lines: list[int]
    paths: Column
    others: list[Column]


def read(path: Path, tests: Sequence[IsImage], headings: Iterable[str]) -> Table:
    """Finds the separator or sheet, the header and the paths by where the cells name images.

    Args:
        path: A text file or a workbook.
        tests: Ways to tell such a cell. The first that any cell passes is used.
        headings: Those that the caller looks for. One that holds paths is taken for the paths.
    """

    def merit(cells: Iterable[str], heading: str = "") -> tuple[int, ...]:
        found = {cell for cell in cells if cell and is_image(cell)}
        named = sum(map(has_known_suffix, found))  # row numbers can pass for the ids of images
        return bool(named) and _plain(heading) in wanted, named, len(found)

    def merit_of_form(form: Form) -> tuple[int, ...]:
        cells = samples[form]
        return merit(cells)[2], len(wanted.intersection(map(_plain, cells))), len(cells)

    wanted = {*map(_plain, headings)}
    samples = {
        form: [cell for _, row in itertools.islice(form(), _SAMPLED_ROWS) for cell in row if cell]
        for form in _forms(path)
    }
    passed = (test for test in tests if any(any(map(test, each)) for each in samples.values()))
    is_image = next(passed, tests[-1])
    rows = dict(max(samples, key=merit_of_form)())
    width = max(map(len, rows.values()), default=0)
    rows = {line: row + [""] * (width - len(row)) for line, row in rows.items()}
    _refuse_swallowed_rows(path, rows, is_image)

    first = next((line for line in rows if any(map(is_image, rows[line]))), len(rows) + 1)
    above = [line for line in rows if line < first][-_SAMPLED_ROWS:]
    known = [line for line in above if wanted.intersection(map(_plain, rows[line]))]
    body = {cell for line in rows if line >= first for cell in rows[line]} - {""}
    # A row whose image is missing is no header: it has a file's name, or a label that recurs.
    fitting = [
        line
        for line in above
        if not any(map(has_known_suffix, rows[line]))
        and len(set(rows[line]) - body - {""}) >= min(width, 2)
    ]
    top = max(reversed(known or fitting), key=lambda n: sum(map(bool, rows[n])), default=0)
    header = rows.get(top, [""] * width)
    lines = [line for line in rows if line > top and rows[line] != header]
    columns = [
        Column(heading or str(i + 1), [rows[line][i] for line in lines])
        for i, heading in enumerate(header)
    ]
    merits = [merit(each.cells[:_SAMPLED_ROWS], each.heading) for each in columns]
    best = [each for each, own in zip(columns, merits, strict=True) if own == max(merits)]
    best = [each for each in best if each.is_called(*PATH_HEADINGS)][:1] or best
    if not best or not (any(max(merits)) or best[0].is_called(*PATH_HEADINGS)):
        raise UsageError(
            f"No column of {path} names an image in its folder or below. Move the table beside "
            "the images, or give their paths from its own folder."
        )
    if len({tuple(map(is_image, each.cells[:_SAMPLED_ROWS])) for each in best}) > 1:
        raise ambiguous(path, "the images", best)
    return Table(lines, best[0], [each for each in columns if each not in best])


def ambiguous(path: Path, what: str, candidates: list[Column]) -> UsageError:
    names = [each.heading for each in candidates]
    return UsageError(
        f"In {path}, {what} could be in the columns {', '.join(map(repr, names))}. Add the right "
        f"one to the file's name, as in `data={path}:{names[-1]}` or the same for `labeled`."
    )


class ByEnding:
    r"""Looks up paths by how they end, whichever system wrote them, and in any letter case.

    >>> ByEnding([("photos/a.jpg", "one"), ("old/a.jpg", "two")]).matches(r"C:\Photos\A.JPG")
    {'one'}
    """

    def __init__(self, entries: Iterable[tuple[str, str]]) -> None:
        self._values: dict[str, list[str]] = {}
        self._whole: set[str] = set()
        for path, value in entries:
            self._whole.add(next(_endings(path), ""))
            for ending in _endings(path):
                self._values.setdefault(ending, []).append(value)

    def matches(self, path: str) -> set[str]:
        """Returns the values of the entries that share the longest ending with `path`.

        That ending must be all of one of the two, so `cats/1.jpg` is no `dogs/1.jpg`.
        """
        for cut, ending in enumerate(_endings(path)):
            if ending in self._values and (not cut or ending in self._whole):
                return set(self._values[ending])
        return set()


def _forms(path: Path) -> list[Form]:
    """Returns a reader for each sheet, or for each separator."""
    if path.suffix.lower() != ".xlsx":
        text = files.read_text(path).replace("\0", "")
        return [functools.partial(_separated, text, separator) for separator in ",;\t| "]
    import openpyxl

    content, sheets = io.BytesIO(files.read_bytes(path)), []
    with storage.reading(path, "Save it again, without a password."):
        for sheet in openpyxl.load_workbook(content, read_only=True, data_only=True):
            sheet.reset_dimensions()  # some writers state a wrong size
            rows = (["" if c is None else str(c).strip() for c in row] for row in sheet.values)
            sheets.append({line: row for line, row in enumerate(rows, 1) if any(row)})
    return [sheet.items for sheet in sheets]


def _separated(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(io.StringIO(text, ""), delimiter=separator, skipinitialspace=True), 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:  # a cell too long to be one, which `_refuse_swallowed_rows` reports
        yield line, [text.split("\n", line - 1)[-1]]


def _refuse_swallowed_rows(path: Path, rows: Rows, is_image: IsImage) -> None:
    for line, row in rows.items():
        for _, *later in (cell.splitlines() for cell in row if "\n" in cell or "\r" in cell):
            pieces = (re.split(r"\s*[,;\t|]\s*", each.strip('"')) for each in later)
            if any(len(each) > 1 and any(map(is_image, each)) for each in pieces):
                raise UsageError(
                    f"In {path}, line {line} opens a quote that swallows the rows after it. Close "
                    "the quote, or remove it."
                )


def _endings(path: str) -> Iterator[str]:
    """Yields the path, longest first, without more and more of its folders."""
    plain = unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
    parts = [part for part in plain.split("/") if part not in ("", ".")]
    return ("/".join(parts[i:]) for i in range(len(parts)))


def _plain(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.casefold()))
