"""Turns the cells of a table into labels: lists, one-hot columns, and the marks for "no label"."""

import ast
import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

from tf_ssl.core.errors import UsageError
from tf_ssl.data.layouts import spelling
from tf_ssl.data.layouts.table import STARTS_A_FORMULA, Column

_MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "-", "?", "unlabeled", "unlabelled"}
_MISSING |= {"#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}  # a formula that failed
_TRUTH = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_PAIRS_FOR_CASE = 5  # fewer letters in both cases are more likely slips, as with y and Y


def truth(column: Column) -> list[bool] | None:
    """Returns the column's values if it holds nothing but yes and no."""
    values = [_TRUTH.get(spelling.key(cell)) for cell in column.cells]
    return None if None in values else [*map(bool, values)]


def from_one_hot(columns: Sequence[Column]) -> list[list[str]]:
    rows = zip(*(truth(column) or () for column in columns), strict=True)
    return [[c.heading for c, is_on in zip(columns, row, strict=True) if is_on] for row in rows]


def from_column(column: Column) -> list[list[str]]:
    """Commas and spaces also occur within names, so they divide only what is plainly a mixture."""
    distinct = {cell for cell in column.cells if cell}
    separators = "|;"
    for separator in ", ":
        parts = [{*map(spelling.key, cell.split(separator))} - {""} for cell in distinct]
        atoms, mixtures = set().union(*parts), {frozenset(each) for each in parts}
        if len(mixtures) > len(atoms) and any(len(each) == 1 for each in mixtures):
            separators += separator
            break
    by_cell = {cell: _listed(cell) or re.split(f"[{separators}]", cell) for cell in distinct}
    return [by_cell.get(cell, []) for cell in column.cells]


def cleaned(rows: list[list[str]], path: Path, missing: str | None) -> tuple[list[set[str]], str]:
    """Returns each row's labels in one spelling, and a note on those that stand for no label."""
    rows = [[unicodedata.normalize("NFC", each.strip()) for each in row] for row in rows]
    keys = {spelling.key(label) for row in rows for label in row} - {"", "[]"}
    blanks = _no_labels(keys, path) if missing is None else {spelling.key(missing)} & keys
    kept = [[_unguarded(e) for e in row if spelling.key(e) in keys - blanks] for row in rows]
    spelled = spelling.unified((label for row in kept for label in row), _PAIRS_FOR_CASE)
    note = (
        f"Rows with {' or '.join(map(repr, sorted(blanks)))} have no label. If that is a class, "
        f"name the table as {path}:missing="
    )
    return [{*map(spelled, row)} for row in kept], note * bool(blanks)


def _no_labels(keys: Collection[str], path: Path) -> set[str]:
    others = set(keys) - _MISSING - {"-1"}
    are_codes = len(others) > 1 and all(re.fullmatch("[a-z]{2}", each) for each in others)
    blanks = (_MISSING - ({"na"} if are_codes else set())).intersection(keys)  # as beside EU and AS
    if "-1" in keys and others == {"0", "1"}:
        raise UsageError(
            f"{path} has the labels -1, 0 and 1, so -1 may be a class or stand for no label. Give "
            f"`data={path}:missing=-1` if it is no label, or else `data={path}:missing=`"
        )
    are_numbers = all(map(_NUMBER.fullmatch, others))
    is_a_class = are_numbers and (len(others) < 2 or any(each[0] == "-" for each in others))
    return blanks if is_a_class else blanks | {"-1"}.intersection(keys)


def _listed(cell: str) -> list[str]:
    """Reads a list as JSON or Python writes it, and Label Studio's {"choices": [...]}."""

    def labels(value: object) -> list[str]:
        if isinstance(value, dict):
            return labels(value.get("choices", list(value.values())))
        is_list = isinstance(value, list | tuple | set)
        return [e for each in value for e in labels(each)] if is_list else [str(value)]  # type: ignore[attr-defined]

    if cell[0] + cell[-1] not in ("[]", "{}", "()"):
        return []
    try:
        return labels(ast.literal_eval(re.sub(r"(?<=['\d]) +(?=['\d])", ",", cell))) or [""]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell[1:-1].split(",") if cell[0] == "[" else []


def _unguarded(label: str) -> str:
    """Undoes what keeps a spreadsheet from running a cell of our own tables."""
    return label[1:] if label[0] == "'" and label[1:].startswith(STARTS_A_FORMULA) else label
