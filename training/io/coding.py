"""Encode a table's columns as the matrix that the scorer takes.

This module parses cell formats. Each field defines what its values mean.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import CategoryField, Field, NumberField
from pdscore.scoring.values import Bools, Floats
from pdscore.training.io.frames import NARROW_FLOATS
from pdscore.training.io.names import (
    find_matching_column,
    format_count,
    format_list,
    format_suggestion,
)
from pdscore.training.io.numbers import convert_to_numbers
from pdscore.training.io.table import ColumnSelection, Table
from pdscore.training.io.texts import is_text, map_distinct

_CELLS_PER_CHUNK = 2_000_000


def select_columns(
    fields: Sequence[Field],
    other_numbers: Sequence[str] = (),
    carried: Sequence[str] = (),
    unused: Sequence[str] = (),
) -> ColumnSelection:
    """Return the columns to read for `fields`, as `other_numbers`, and for passing through."""
    numbers = (*(f.name for f in fields if isinstance(f, NumberField)), *other_numbers)
    texts = (*(f.name for f in fields if isinstance(f, CategoryField)), *carried)
    return ColumnSelection(numbers + texts, True, numbers, texts, tuple(unused))


def iter_chunks(tables: Iterable[Table], column_count: int) -> Iterator[Table]:
    """Split `tables` into chunks that amortize thread overhead, and are small as `column_count`
    columns of floats."""
    for table in tables:
        row_count = max(_CELLS_PER_CHUNK // column_count, 1_000)
        # A sheet's percentages are validated over the entire column.
        yield from [table] if table.from_workbook else table.split_rows(row_count)


def encode_table(
    table: Table, fields: Sequence[Field], errors: dict[str, Bools] | None = None
) -> Floats:
    """Return an array of shape (fields, rows). Non-numeric cells are infinity, which is invalid.

    A percent sign that training did not have raises DataError. For a chunk that must not abort the
    other chunks, pass `errors`, which then maps each message to the mask of its rows.
    """
    coded = np.empty((len(fields), len(table)))
    names = find_field_columns([*table.names, *table.unread], [field.name for field in fields])
    for row, field, name in zip(coded, fields, names, strict=True):
        row[:] = encode_column(table, name, field, errors)
    return coded


def find_field_columns(names: Sequence[str], fields: Sequence[str]) -> list[str]:
    """Return the element of `names` that matches each of `fields`, or raise DataError."""
    present = set(names)
    matches = [
        field if field in present else find_matching_column(names, field) for field in fields
    ]
    exact = set(fields)
    absent = [
        field
        for field, name in zip(fields, matches, strict=True)
        if name is None or (name != field and name in exact)
    ]
    if absent:
        unmatched = sorted(present.difference(matches))
        raise DataError(
            f"The table lacks {format_count(len(absent), 'field')} of the model: "
            f"{format_list(absent)}." + format_suggestion(absent[0], unmatched)
        )
    return [name for name in matches if name]


def encode_column(
    table: Table, name: str, field: Field, errors: dict[str, Bools] | None = None
) -> Floats:
    cells, coded_column = table.get_cells(name), table.get_coded_column(name)
    if isinstance(field, CategoryField):
        if coded_column:
            return coded_column.encode_levels(field)
        return map_distinct(cells, field.encode, field.levels)
    if type(cells.dtype) in NARROW_FLOATS:
        return field.encode_numbers(cells.to_numpy())
    numbers = convert_to_numbers(table, name)
    values = field.encode_numbers(numbers.values)
    if coded_column:
        values = coded_column.restore_special_codes(values, field.special)
    if field.missing and is_text(cells) and (is_invalid := np.isinf(values)).any():
        values = np.where(is_invalid, map_distinct(cells, field.encode), values)
    for unit, has_unit in numbers.units.items():
        if unit == "%" == field.unit and table.options.percent == "fraction":
            table.reject_cells(
                name, has_unit, "was read in points in training", "Leave out --percent."
            )
        elif unit == "%" and field.unit is None and table.options.percent is None:
            cause = "has a percent sign, which training's cells did not"
            hint = "Give --percent points if 50% was 50 in training, or --percent fraction if 0.5."
            if errors is not None:
                errors[f"{field.name} {cause}. {hint}"] = has_unit
            elif 2 * has_unit.sum() > np.isfinite(values).sum():
                table.reject_cells(name, has_unit, cause, hint)
            values = np.where(has_unit, np.inf, values)
        elif field.unit not in (None, unit):
            values = np.where(has_unit, np.inf, values)
    if table.from_workbook and field.unit == "%" and not numbers.units:
        _reject_fractions(table, name, field, values)
    return values


def _reject_fractions(table: Table, name: str, field: NumberField, values: Floats) -> None:
    """Reject formatted percentages: a spreadsheet stores 83.70% as 0.837, without the sign."""
    magnitudes = np.abs(np.where(np.isfinite(values) & ~np.isin(values, field.special), values, 0))
    max_magnitude = max(map(abs, field.training_range or (0,)))
    if table.options.percent != "points" and magnitudes.max(initial=0) < max_magnitude / 50:
        table.reject_cells(
            name,
            magnitudes > 0,
            "looks like a fraction shown as a percentage, where training read 50% as 50",
            "Save the sheet as CSV, which keeps the signs; or give --percent points to take it so.",
        )
