"""Convert columns to text, labels and category levels."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import normalize_level
from pdscore.scoring.values import Floats
from pdscore.training.io.names import normalize_unicode
from pdscore.training.io.table import Table

_INTEGER_PATTERN = re.compile(r"(?=.*\d)(-?(?:0|[1-9]\d*)?)(?:[.,]0{1,2}|\.0+)")


def is_text(cells: pl.Series) -> bool:
    return cells.dtype in (pl.String, pl.Categorical, pl.Enum)


def is_opaque(cells: pl.Series) -> bool:
    """Return whether the dtype of `cells` has no text form, such as lists or bytes."""
    return cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary, pl.Duration)


def parse_text(table: Table, name: str) -> pl.Series:
    """Return column `name` as stripped text, null where blank. A stored 17.0 becomes "17"."""
    cells = table.get_cells(name)
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if is_opaque(cells):
        raise DataError(f"Column {name} holds {cells.dtype} values, where text is needed.")
    return cells.cast(pl.String).str.strip_chars().replace("", None)


def normalize_label(label: str) -> str:
    """Return the comparison key of `label`, ignoring case, spacing and zero decimals (`1.00`)."""
    text = " ".join(normalize_unicode("NFKC", label).casefold().split())
    match = _INTEGER_PATTERN.fullmatch(text)
    return (match[1] or "0") if match else text


def normalize_label_loosely(label: str) -> str:
    """Return a key that also ignores probable typos in punctuation, as in `Charged-Off.`."""
    return re.sub(r"[.,;!*'\"]+$|(?<=[^\W\d])[-_. ]+(?=[^\W\d])", "", normalize_label(label))


def parse_labels(table: Table, name: str) -> pl.Series:
    """Return `normalize_label` of each cell in column `name`, and null where it is blank."""
    text = parse_text(table, name)
    distinct = text.drop_nulls().unique()
    keys = pl.Series([normalize_label(label) for label in distinct], dtype=pl.String)
    return text.replace(distinct, keys)


def count_levels(cells: pl.Series) -> dict[str, int]:
    """Return the row count of each level, by its most frequent variant, sorted by key."""
    variants: dict[str, Counter[str]] = {}
    for value, count in (
        _cast_to_primitive(cells).drop_nulls().rename("").value_counts().iter_rows()
    ):
        if not isinstance(value, str) and not np.isfinite(value):
            continue
        if key := normalize_level(value):
            text = normalize_unicode("NFC", value.strip()) if isinstance(value, str) else key
            use_key = key in ("true", "false") or key != text.casefold()
            variants.setdefault(key, Counter())[key if use_key else text] += count
    return {
        max(sorted(counts), key=counts.__getitem__): counts.total()
        for _, counts in sorted(variants.items())
    }


def map_distinct(
    cells: pl.Series, encode: Callable[[object], float], likely: Sequence[str] = ()
) -> Floats:
    """Apply `encode` to `cells`, calling it once for each distinct value.

    A text column that has only `likely` values skips the search for distinct values.
    """
    if cells.dtype == pl.String and 0 < len(likely) < len(cells):
        known = cells.cast(pl.Enum(likely), strict=False)
        cells = known if known.null_count() == cells.null_count() else cells
    if isinstance(cells.dtype, pl.Enum) and len(cells.dtype.categories) < len(cells):
        lookup = np.array(
            [encode(x) for x in (*cells.dtype.categories.to_list(), None)], np.float64
        )
        indices = cells.to_physical().cast(pl.Int64)
        return lookup.take((indices.fill_null(-1) if indices.has_nulls() else indices).to_numpy())
    cells = _cast_to_primitive(cells)
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Null):
        return np.array([encode(cell) for cell in cells.to_list()], np.float64)
    distinct = cells.unique()
    codes = pl.Series([encode(value) for value in distinct.to_list()], dtype=pl.Float64)
    return cells.replace_strict(distinct, codes, return_dtype=pl.Float64).to_numpy()


def _cast_to_primitive(cells: pl.Series) -> pl.Series:
    if cells.dtype.is_decimal():
        return cells.cast(pl.String).cast(pl.Float64)
    if cells.dtype in (pl.Categorical, pl.Enum, pl.Date, pl.Datetime, pl.Time):
        return cells.cast(pl.String)
    return cells
