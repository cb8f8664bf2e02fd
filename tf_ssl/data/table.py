"""Reads CSV files as spreadsheets save them."""

import csv
import io
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from tf_ssl.errors import UsageError

PATH_HEADINGS = ("path", "file", "filename", "filepath", "imagepath", "image", "img", "imageid")
_HEADER_WITHIN = 20  # lines; a title may stand above it


def read_columns(path: Path, *columns: Sequence[str]) -> list[tuple[str, ...]]:
    """Returns the rows that are not blank. Each column is given by the headings it may have."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    for delimiter in ",;\t":
        try:
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
            rows = [[cell.strip() for cell in row] for row in reader]
        except csv.Error as error:
            raise UsageError(f"Cannot read {path}: {error}. Look for an unclosed quote.") from error
        for number, header in enumerate(rows[:_HEADER_WITHIN]):
            if places := _places(header, columns):
                padded = (row + [""] * len(header) for row in rows[number + 1 :])
                return [cells for row in padded if any(cells := tuple(row[i] for i in places))]
    wanted = " and ".join(repr(headings[0]) for headings in columns)
    raise UsageError(f"{path} needs a header row with the columns {wanted}.")


def path_key(path: str) -> str:
    """Returns a path in a form that is the same from Windows, macOS and Linux.

    >>> path_key(".\\\\Photos\\\\A.JPG")
    'photos/a.jpg'
    """
    parts = unicodedata.normalize("NFC", path).casefold().replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))


def _places(header: Sequence[str], columns: Sequence[Sequence[str]]) -> list[int]:
    names = [_plain(cell) for cell in header]
    found = [[names.index(_plain(h)) for h in each if _plain(h) in names] for each in columns]
    return [places[0] for places in found] if all(found) else []


def _plain(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.casefold()))
