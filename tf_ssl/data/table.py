"""Reads CSV files as spreadsheets save them."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tf_ssl.errors import UsageError

PATH_HEADINGS = ("path", "file", "filename", "filepath", "imagepath", "image", "img", "imageid")
_HEADER_WITHIN = 20  # lines; a title may stand above it


def read_columns(
    path: Path, *columns: Sequence[str], optional: Sequence[Sequence[str]] = ()
) -> list[tuple[str, ...]]:
    """Returns the rows that are not blank. Each column is given by the headings it may have."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    for delimiter in ",;\t":
        try:
            reader = csv.reader(
                io.StringIO(text.replace("\0", ""), newline=""), delimiter=delimiter
            )
            rows = [[cell.strip() for cell in row] for row in reader]
        except csv.Error as error:
            raise UsageError(f"Cannot read {path}: {error}. Look for an unclosed quote.") from error
        for number, header in enumerate(rows[:_HEADER_WITHIN]):
            places = [_place(header, headings) for headings in (*columns, *optional)]
            if None not in places[: len(columns)]:
                cells = (dict[int | None, str](enumerate(row)) for row in rows[number + 1 :])
                chosen = (tuple(row.get(place, "") for place in places) for row in cells)
                return list(filter(any, chosen))
    wanted = " and ".join(repr(headings[0]) for headings in columns)
    raise UsageError(f"{path} needs a header row with the columns {wanted}.")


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


def _endings(path: str) -> Iterator[str]:
    """Yields the path, longest first, without more and more of its folders."""
    plain = unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
    parts = [part for part in plain.split("/") if part not in ("", ".")]
    return ("/".join(parts[i:]) for i in range(len(parts)))


def _place(header: Sequence[str], headings: Sequence[str]) -> int | None:
    names = [_plain(cell) for cell in header]
    return next((names.index(each) for each in map(_plain, headings) if each in names), None)


def _plain(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.casefold()))
