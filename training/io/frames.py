"""Read pandas and polars frames, whose columns are typed.

pandas is optional, and needs no pyarrow.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from importlib import import_module
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from pdscore.scoring.errors import DataError
from pdscore.training.io.names import build_column_names, filter_matching_names
from pdscore.training.io.numbers import find_decimal, format_numbers
from pdscore.training.io.options import Mark, ReadOptions
from pdscore.training.io.table import ColumnSelection, Table

FRAME_LOCATION = "row {} (counting from 0)"
NARROW_FLOATS = {pl.Float32, pl.Float16}
MAX_SMALL_FRAME_ROWS = 64
"""Up to this many rows are faster to process as Python values than as columns."""

Frame = Any
"""A pandas or polars DataFrame. pandas is optional, so its type cannot be named."""


def is_pandas(frame: object) -> bool:
    return hasattr(frame, "iloc") and hasattr(frame, "columns")


def read_frame(source: Frame, options: ReadOptions, selection: ColumnSelection) -> Table:
    if isinstance(source, pl.LazyFrame):
        source = source.collect()
    if not isinstance(source, pl.DataFrame) and not is_pandas(source):
        kind = type(source).__name__
        raise DataError(f"A table must be a path, or a pandas or polars DataFrame, not {kind}.")
    labels = dict(zip(build_column_names(source.columns), source.columns, strict=True))
    names, unread = selection.split(list(labels))
    category_names = set(filter_matching_names(names, selection.texts)) - set(
        filter_matching_names(names, selection.numbers)
    )
    columns, numbers = {}, {}
    for name in names:
        cells = source[labels[name]]
        if not isinstance(cells, pl.Series):
            cells = _from_pandas(cells, name in category_names)
        if cells.dtype == pl.Object:
            cells, numbers[name] = _split_objects(cells.to_list())
        columns[name] = cells
    decimal = detect_decimal_mark([pl.DataFrame(columns)], options, selection)
    for name, numeric_cells in numbers.items():
        columns[name] = merge_numbers(
            columns[name], numeric_cells, "." if name in category_names else decimal
        )
    lines = np.arange(len(source))
    return Table(pl.DataFrame(columns), lines, FRAME_LOCATION, options, decimal, unread=unread)


def extract_small_frame(
    frame: Frame, expect_text: bool
) -> tuple[tuple[object, ...], Sequence[Sequence[object]]] | None:
    """Return the labels and rows of `frame`, or None if it is large or has floats under 64 bits."""
    from_polars = isinstance(frame, pl.DataFrame)
    if not (from_polars or is_pandas(frame)) or not 0 < len(frame) <= MAX_SMALL_FRAME_ROWS:
        return None
    if from_polars:
        has_narrow_floats = not NARROW_FLOATS.isdisjoint(map(type, frame.dtypes))
        return None if has_narrow_floats else (tuple(frame.columns), frame.rows())
    labels = tuple(frame.columns.tolist())
    # pandas gives one row of mixed types in half the time, and each cell keeps its own type.
    if expect_text and len(frame) == 1 and (row := frame.iloc[0]).dtype == object:
        return labels, [row.tolist()]
    has_narrow_floats = any(
        x.kind == "f" and getattr(x, "itemsize", 0) < 8 for x in frame.dtypes.tolist()
    )
    return None if has_narrow_floats else (labels, frame.to_numpy(object).tolist())


def detect_decimal_mark(
    frames: Iterable[pl.DataFrame], options: ReadOptions, selection: ColumnSelection
) -> Mark | None:
    """Return the decimal mark of the numbers that `frames` store as text."""
    if selection.only:
        frames = (
            pl.DataFrame(
                [frame[name] for name in filter_matching_names(frame.columns, selection.numbers)]
            )
            for frame in frames
        )
    return find_decimal(frames, options, assume_point=True)


def merge_numbers(texts: pl.Series, numbers: pl.Series, decimal: Mark | None) -> pl.Series:
    """Merge a column's `texts` and `numbers`, each of which is null where the other is not."""
    return texts.fill_null(format_numbers(numbers, decimal)) if texts.count() else numbers


def to_text_series(values: Sequence[object]) -> pl.Series:
    """Convert `values` of mixed types to a string series."""
    try:
        return pl.Series([None if x is None else str(x) for x in values], dtype=pl.String)
    except UnicodeError as error:
        raise DataError("A cell holds text that is not valid Unicode.") from error


def _split_objects(values: list[Any]) -> tuple[pl.Series, pl.Series]:
    """Split `values` into a text series and a numeric series, with complementary nulls."""
    texts, numbers = list(values), np.full(len(values), np.nan)
    for row, value in enumerate(values):
        is_inexact = isinstance(value, int | np.integer) and abs(int(value)) > 2**53
        if isinstance(value, Real | Decimal) and not isinstance(value, bool) and not is_inexact:
            texts[row], numbers[row] = None, float(value)
    return to_text_series(texts), pl.Series(numbers, nan_to_null=True)


def _from_pandas(column: Any, as_levels: bool) -> pl.Series:
    if column.dtype == object:
        is_text = import_module("pandas").api.types.infer_dtype(column) == "string"
        column = column if is_text else column.infer_objects()
        if column.dtype == object and not is_text:
            return pl.Series(column.to_numpy(na_value=None).tolist(), dtype=pl.Object)
    kind = column.dtype.kind
    if kind == "M":
        datetimes = column.dt.tz_convert(None) if column.dt.tz else column
        return pl.Series(datetimes.to_numpy("datetime64[us]"))
    if kind == "m":
        return pl.Series(column.to_numpy("timedelta64[us]"))
    if kind in "biuf":
        if isinstance(column.dtype, np.dtype):
            return pl.Series(column.to_numpy())
        filled = column.to_numpy(getattr(column.dtype, "numpy_dtype", f"{kind}8"), na_value=0)
        return pl.Series(filled).set(pl.Series(column.isna().to_numpy()), None)
    # Python's strings are factorized twice as fast from a bare array.
    is_python = getattr(column.dtype, "storage", None) == "python"
    codes, distinct = import_module("pandas").factorize(np.asarray(column) if is_python else column)
    levels = to_text_series([*distinct.tolist(), None])
    if as_levels or column.dtype == "category":
        levels = levels.cast(pl.Enum(levels.drop_nulls().unique()))
    return levels.gather(codes)
