"""Locate the header and footer of a table within a sheet or a text file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from pdscore.scoring.errors import DataError
from pdscore.training.io.names import build_column_names, normalize_column_name
from pdscore.training.io.numbers import MISSING, is_numeric_text
from pdscore.training.io.table import Table

HEAD_ROWS = 100
"""The number of leading rows to search for the header."""
FOOT_ROWS = 50
"""The number of trailing rows to search for a footer."""

_TOTALS = re.compile(r"(?i)(grand |sub-? ?)?totals?:?|(sum|average|mean|count):?")
_FOOTNOTE = re.compile(
    r"(?i)\W*(\d[\d,.]* (rows?|records?|loans?)"
    r"|(grand |sub-? ?)?total|end of|generated|exported|printed|sources?|notes?)\b"
)

Row = Sequence[str]
"""Cells stripped of surrounding whitespace."""


@dataclass(frozen=True)
class Layout:
    names: list[str]
    start: int
    """The index of the first data row."""
    notes: tuple[str, ...]


def find_layout(rows: Sequence[Row], expected: Sequence[str], header_row: int | None) -> Layout:
    """Return the column names and the first data row, from a file's leading `rows`."""
    if not any(map(any, rows)):
        raise DataError("It is empty.")
    if header_row and header_row > len(rows):
        raise DataError(f"--header-row is {header_row}, but it has only {len(rows)} rows.")
    header = header_row - 1 if header_row else _find_header(rows, expected)
    if not any(rows[header]):
        raise DataError(f"--header-row is {header_row}, but that row is empty.")
    names, notes = build_column_names(rows[header]), []
    if not header_row and any(map(any, rows[:header])):
        notes.append(f"Took row {header + 1} for the header, and skipped what is above it.")
    has_second_header = _is_second_header(rows[header + 1 :], len(names))
    if has_second_header:
        notes.append(f"Skipped row {header + 2}, which holds units or a second header.")
    return Layout(names, header + 1 + has_second_header, tuple(notes))


def _find_header(rows: Sequence[Row], expected: Sequence[str]) -> int:
    """Return the first row with most `expected` names, or else the fullest before any number."""
    cell_counts = [sum(map(bool, row)) for row in rows]
    half = max(cell_counts) / 2
    has_numbers = [any(map(is_numeric_text, row)) for row in rows]
    first_data = next(
        (n for n, x in enumerate(has_numbers) if x and cell_counts[n] > half), len(rows)
    )
    keys = set(map(normalize_column_name, expected))
    # Below the first numbers, a cell such as the Y of a yes-or-no column is no name.
    match_counts = [
        0
        if n > first_data and has_numbers[n]
        else len(keys.intersection(map(normalize_column_name, row)))
        for n, row in enumerate(rows)
    ]
    if any(match_counts):
        return max(range(len(rows)), key=lambda n: (match_counts[n], cell_counts[n] > half))
    if max(cell_counts[:first_data], default=0) > half:
        return max(range(first_data), key=lambda n: len(set(rows[n]) - {""}))
    if expected and _is_data_row(rows[first_data:]):
        raise DataError(
            f"It seems to have no header: row {first_data + 1} looks like data, and no row has the "
            f"name {expected[0]}. Add a row of column names above it."
        )
    return first_data


def _is_data_row(rows: Sequence[Row]) -> bool:
    """Return whether the first of `rows` has no name above any numeric column."""
    first, *rest = (row for row in rows if len(row) == len(rows[0]))
    return not any(
        cell.lower() not in MISSING
        and not is_numeric_text(cell)
        and all(map(is_numeric_text, below))
        for cell, below in zip(first, zip(*rest, strict=True), strict=False)
    )


def _is_second_header(rows: Sequence[Row], width: int) -> bool:
    """Return whether the first of `rows` is a rule, or has text where the others have numbers."""
    if rows and re.fullmatch(r"[-=_+]+", "".join(rows[0])):  # A rule, as database clients print.
        return True
    rest = [row for row in rows[1:] if len(row) == width and any(row)]
    if not rest or len(rows[0]) != width or any(map(is_numeric_text, rows[0])):
        return False
    over_numbers, over_text = [], []
    for cell, below in zip(rows[0], zip(*rest, strict=True), strict=True):
        if 2 * sum(map(is_numeric_text, below)) > sum(x.lower() not in MISSING for x in below):
            over_numbers.append(cell.lower() not in MISSING)
        elif cell and cell in below:
            return False
        else:
            over_text.append(cell.lower() not in MISSING)
    label_count = sum(over_numbers)
    if over_text and not any(over_text):
        return label_count > 0
    return label_count > 1 and 2 * label_count >= len(over_numbers)


def find_footer(rows: Sequence[Row], width: int) -> int:
    """Return the index in `rows` where totals or footnotes start, or `len(rows)` if none do."""
    start = len(rows)
    for row_index in reversed(range(len(rows))):
        if not any(rows[row_index]):
            continue
        if not (_is_totals_row(rows, row_index) or _is_footnote(rows, row_index, width)):
            break
        start = row_index
    return start


def describe_footer(noun: str, first: int, count: int) -> str:
    if count == 1:
        return f"Skipped {noun} {first}, which holds totals or a footnote."
    return f"Skipped {noun}s {first} to {first + count - 1}, which hold totals or footnotes."


def _is_totals_row(rows: Sequence[Row], row_index: int) -> bool:
    """Return whether the row has a label such as Total, which is not a level, and then numbers."""
    (column_index, label), *sums = [
        (column_index, cell) for column_index, cell in enumerate(rows[row_index]) if cell
    ]
    return (
        bool(_TOTALS.fullmatch(label))
        and all(is_numeric_text(cell) or cell.lower() in MISSING for _, cell in sums)
        and not any(label in row[column_index : column_index + 1] for row in rows[:row_index])
    )


def _is_footnote(rows: Sequence[Row], row_index: int, width: int) -> bool:
    """Return whether the row has only a phrase, and is not a truncated data row."""
    phrase, *others = filter(None, rows[row_index])
    # In a narrow table, a loan with one value is as likely as a footnote.
    could_be_a_loan = len(rows[row_index]) == width and (width < 4 or not rows[row_index][0])
    if others or could_be_a_loan or " " not in phrase:
        return False
    above = row_index - 1
    while above >= 0 and sum(map(bool, rows[above])) == 1:
        above -= 1
    return bool(_FOOTNOTE.match(phrase)) or (above >= 0 and not any(rows[above]))


def reject_repeated_header(table: Table) -> None:
    """Raise DataError if a row repeats the header, as in concatenated files.

    The second header may be in a different order, and then every row below it would be misread.
    """
    columns = table.frame.get_columns()
    if len(columns) < 2 or any(cells.dtype != pl.String for cells in columns):
        return
    names = [name.lower() for name in (*table.names, *table.unread)]
    is_header = np.ones(len(table), bool)
    for cells in columns:
        if not cells.name.startswith("unnamed column"):
            normalized = cells.str.strip_chars(' "\ufeff').str.to_lowercase()
            is_header &= normalized.is_in(names).fill_null(False).to_numpy()
            if not is_header.any():
                return
    # Levels may be spelt like columns, as grades in columns A and B, but other rows have them too.
    row = int(is_header.argmax())
    is_elsewhere = (cells[row] in cells.filter(~is_header) for cells in columns)
    if not is_header.all() and not all(is_elsewhere):
        location = table.describe_row(row)
        raise DataError(
            f"{location[0].upper()}{location[1:]} repeats the header, as where two files were "
            "joined. "
            "Remove it, and check that the columns below it are in the same order as those above."
        )
