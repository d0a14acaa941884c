"""Read SAS, Stata and SPSS files."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import polars as pl

from pdscore.scoring.errors import DataError
from pdscore.training.io.codebook import TAG_CODES, CodedColumn, StoredValue
from pdscore.training.io.frames import read_frame
from pdscore.training.io.names import build_column_names
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.statistical_dates import convert_dates
from pdscore.training.io.table import ColumnSelection, Table

STATISTICAL_READERS = {
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
    ".dta": "read_dta",
    ".sav": "read_sav",
}


def read_statistical(path: Path, options: ReadOptions, selection: ColumnSelection) -> Table:
    """Read a whole file, with its dates, value labels and user-defined missing values."""
    stored_columns, metadata = _load_file(path, options)
    columns, coded_columns = {}, {}
    for name, stored_name in zip(build_column_names(stored_columns), stored_columns, strict=True):
        column = _build_column(stored_name, stored_columns[stored_name], metadata)
        cells = column.get_valid_values()
        display_format = metadata.original_variable_types.get(stored_name) or ""
        dates = None
        if cells.dtype != pl.String:
            dates = convert_dates(cells, display_format, path.suffix.lower())
        if dates is not None:
            cells = dates
        elif column.labels or column.missing_codes:
            cells, coded_columns[name] = column.infer_cells(), column
        if cells.dtype.is_float() and "int" in metadata.readstat_variable_types[stored_name]:
            cells = cells.cast(pl.Int64)
        columns[name] = cells
    table = read_frame(pl.DataFrame(columns), options, selection)
    return replace(
        table,
        lines=table.lines + 1,
        location="row {}",
        coded_columns=coded_columns,
        allows_serial_dates=False,
    )


def _load_file(path: Path, options: ReadOptions) -> tuple[dict[str, list[Any]], Any]:
    try:
        pyreadstat = import_module("pyreadstat")
    except ImportError as error:
        raise DataError(
            "SAS, Stata and SPSS files need an extra: pip install 'pdscore[sas]'. "
            "Or save it as CSV."
        ) from error
    suffix = path.suffix.lower()
    try:
        columns, metadata = getattr(pyreadstat, STATISTICAL_READERS[suffix])(
            str(path),
            # The file declares its own encoding.
            encoding=None if options.encoding == "utf-8" else options.encoding,
            output_format="dict",
            disable_datetime_conversion=True,  # pyreadstat recognises only some date formats.
            **({} if suffix == ".xpt" else {"user_missing": True}),
        )
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError) as error:
        cause = str(error).rstrip(".")
        raise DataError(f"It is not a valid {path.suffix} file: {cause}. Try it as CSV.") from error
    return columns, metadata


def _build_column(name: str, cells: list[Any], metadata: Any) -> CodedColumn:
    """In a numeric column, pyreadstat gives a tagged missing value such as `.a` as its letter."""
    labels = metadata.variable_value_labels.get(name, {})
    missing_codes: set[StoredValue] = set()
    if metadata.readstat_variable_types[name] == "string":
        values = pl.Series(name, cells, pl.String)
    else:
        if tags := metadata.missing_user_values.get(name):
            missing_codes.update(map(_to_number, tags))
            cells = [None if cell is None else _to_number(cell) for cell in cells]
        values = pl.Series(name, cells, pl.Float64).fill_nan(None)
        labels = {_to_number(code): label for code, label in labels.items()}
    for bounds in metadata.missing_ranges.get(name, ()):
        missing_codes.update(x for x in values.drop_nulls() if bounds["lo"] <= x <= bounds["hi"])
    return CodedColumn(values, labels, frozenset(missing_codes))


def _to_number(value: StoredValue) -> float:
    return TAG_CODES[value.lower()] if isinstance(value, str) else float(value)
