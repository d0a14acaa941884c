"""Parse formatted numbers, and detect numeric columns."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl

from pdscore.scoring.values import Bools, Floats
from pdscore.training.io.names import split_name
from pdscore.training.io.options import Mark, ReadOptions
from pdscore.training.io.table import Table
from pdscore.training.io.texts import is_text

MISSING = (
    *("", "?", ".", "-", "--", "–", "—", "\\n"),
    *("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "(null)", "none", "missing", "(blank)"),
)
"""Lower-case markers of a missing number. In a category they are ordinary levels."""

_CURRENCIES = "AUD|BRL|CAD|CHF|CNY|CZK|DKK|EUR|GBP|HKD|HUF|INR|JPY|MXN|NOK|NZD|PLN|SEK|SGD|USD|ZAR"
_UNIT = rf"%|[A-Z]{{0,2}}\p{{Sc}}|\b(?:{_CURRENCIES}|kr|zł|Kč)\b"
_NUMBER_PATTERNS = {
    ".": r"(?:\d*|[1-9]\d{0,2}(?:(?:[, '’]\d{3})+|(?:,\d\d)+,\d{3}))(?:\.\d*)?",
    ",": r"(?:\d*|[1-9]\d{0,2}(?:[. '’]\d{3})+)(?:,\d*)?",
}
_NUMERIC_TEXT = re.compile(r"[-+−(]?[$€£¥]?\s?[-+]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[%$€£¥)]?")

DECIMAL_ROWS = 200
"""If this many rows determine the decimal mark, the other rows are not read."""
_MAX_VOTES_PER_COLUMN = 5
"""A cap, so that a column of references such as 12.345.678 cannot outvote the amounts."""
_LOW_CARDINALITY = 20
_MAX_TYPO_FRACTION = 0.02


@dataclass(frozen=True)
class Numbers:
    values: Floats
    """NaN where a cell is missing, and infinity where it is not numeric."""
    units: dict[str, Bools]
    """The mask of cells that have each percent or currency sign."""


def is_numeric_text(cell: str) -> bool:
    return bool(_NUMERIC_TEXT.fullmatch(cell))


def is_separator_ambiguous(cells: pl.Series, marks: str) -> pl.Series:
    """Mask the `cells` where one of `marks` could be a decimal or a thousands separator."""
    pattern = rf"^\s*\D{{0,5}}[1-9]\d{{0,2}}[{marks}]\d{{3}}\D{{0,5}}\s*$"
    return cells.str.contains(pattern).fill_null(False)


def find_decimal(
    frames: Iterable[pl.DataFrame], options: ReadOptions, *, assume_point: bool
) -> Mark | None:
    """Return the decimal mark of a source, regardless of how `frames` partition it.

    Unambiguous cells, such as 12,5 or 1,234.5, vote. With no majority, the result is None if any
    cell is ambiguous. `assume_point` makes 1.234 unambiguous, as in comma-separated files.
    """
    if options.decimal:
        return options.decimal
    default_mark = options.default_decimal
    ambiguous_marks = ".," if not assume_point else "." if default_mark == "," else ","
    votes = {".": Counter[str](), ",": Counter[str]()}

    def compute_point_margin() -> int:
        point, comma = (
            sum(min(n, _MAX_VOTES_PER_COLUMN) for n in counts.values()) for counts in votes.values()
        )
        return point - comma

    row_count, is_ambiguous = 0, False
    for frame in frames:
        head = max(DECIMAL_ROWS - row_count, 0)
        is_ambiguous |= _count_votes(frame.head(head), votes, ambiguous_marks)
        # One column is enough for a point, but not for a comma: it may hold references.
        if (
            0 < head <= len(frame)
            and not -_MAX_VOTES_PER_COLUMN <= compute_point_margin() < _MAX_VOTES_PER_COLUMN
        ):
            break
        is_ambiguous |= _count_votes(frame.slice(head), votes, ambiguous_marks)
        row_count += len(frame)
    if margin := compute_point_margin():
        return "." if margin > 0 else ","
    if default_mark and ambiguous_marks != ".":
        return default_mark
    return None if is_ambiguous else default_mark or "."


def _count_votes(frame: pl.DataFrame, votes: dict[str, Counter[str]], ambiguous_marks: str) -> bool:
    """Add the cells that require each mark to `votes`. Return whether any cell is ambiguous."""
    texts = [cells for cells in frame.get_columns() if is_text(cells)]
    if not texts or not len(frame):
        return False
    cells = pl.concat([cells.cast(pl.String) for cells in texts], rechunk=False)
    marked = cells.str.contains(r"[.,]\d")
    cells, columns = cells.filter(marked), marked.arg_true().to_numpy() // len(frame)
    affix = rf"[-+−()\s]*(?:{_UNIT})?[-+−()\s]*"
    point, comma = (
        cells.str.contains(rf"^{affix}{pattern}(?:[eE][-+]?\d+)?{affix}$").to_numpy()
        for pattern in (_NUMBER_PATTERNS[mark].replace(" ", r"\s") for mark in ".,")
    )
    for mark, needed in ((".", point & ~comma), (",", comma & ~point)):
        counts = np.bincount(columns[needed], minlength=len(texts)).tolist()
        votes[mark].update(dict(zip((column.name for column in texts), counts, strict=True)))
    return bool(is_separator_ambiguous(cells, ambiguous_marks).any())


def convert_to_numbers(table: Table, name: str) -> Numbers:
    """Convert column `name`, of any type, to numbers. Raise DataError for ambiguous text."""
    coded_column = table.get_coded_column(name)
    cells = coded_column.get_amounts() if coded_column else table.get_cells(name)
    if cells.dtype.is_numeric() and not cells.dtype.is_decimal():
        return Numbers(cells.cast(pl.Float64).to_numpy(), {})
    if cells.dtype.is_decimal():  # Via text, which rounds as a file's or a request's does.
        return parse_numbers(cells.cast(pl.String), ".")
    if not is_text(cells):
        return Numbers(np.where(cells.is_null().to_numpy(), np.nan, np.inf), {})
    cells = cells.cast(pl.String)
    if table.decimal is None:
        table.reject_cells(
            name,
            is_separator_ambiguous(cells, ".,").to_numpy(),
            "could have a decimal mark or a thousands separator",
            "Give --decimal . or --decimal , to say which mark comes before decimals.",
        )
    return parse_numbers(cells, table.decimal or ".", table.options.percent == "fraction")


def format_numbers(numbers: pl.Series, decimal: Mark | None) -> pl.Series:
    """Format `numbers` as text that `convert_to_numbers` parses exactly."""
    text = numbers.cast(pl.String).str.strip_suffix(".0")
    if decimal is None:  # So that 1.234 cannot be taken for thousands.
        return text.str.replace(r"\.\d{3}$", "${0}0")
    return text.str.replace(".", decimal, literal=True)


def parse_numbers(cells: pl.Series, decimal: Mark, fractions: bool = False) -> Numbers:
    normalized = cells if decimal == "." else cells.str.replace_many([".", ","], ["_", "."])
    parsed = normalized.cast(pl.Float64, strict=False)
    if parsed.null_count() == cells.null_count():
        return Numbers(parsed.to_numpy(), {})
    values = parsed.to_numpy(writable=True)
    rows = (parsed.is_null() & cells.is_not_null()).arg_true().to_numpy()
    formatted = _parse_formatted(cells.gather(rows), decimal, fractions)
    values[rows] = formatted["value"].to_numpy()
    units = {}
    for unit in formatted["unit"].drop_nulls().unique().sort():
        units[unit] = np.zeros(len(values), bool)
        units[unit][rows] = formatted["unit"].eq_missing(unit).to_numpy()
    return Numbers(values, units)


def _parse_formatted(cells: pl.Series, decimal: Mark, fractions: bool) -> pl.DataFrame:
    """Return the value and unit of `cells` that have spaces, signs, separators or markers."""
    text, unit, bare, digits = map(pl.col, ("text", "unit", "bare", "digits"))
    unit_affix = rf"^([-+(]?)(?:{_UNIT})\s*|\s*(?:{_UNIT})([-)]?)$"
    unsigned = text.str.replace("−", "-", literal=True).str.replace(unit_affix, "${1}${2}")
    normalized = bare.str.replace_all("[, '’]" if decimal == "." else "[. '’]", "").str.replace(
        ",", "."
    )
    # Moving the point in the text gives exactly the float of 0.837; dividing may not.
    scaled = pl.when(unit.eq_missing("%") & fractions).then(digits + "e-2").otherwise(digits)
    value = scaled.cast(pl.Float64, strict=False)
    distinct = cells.unique().to_frame("cell").lazy()
    parsed = (
        distinct.with_columns(text=pl.col("cell").str.normalize("NFKC").str.strip_chars())
        .with_columns(
            unit=text.str.extract(_UNIT, 0),
            bare=unsigned.str.replace(r"^\((.*)\)$|^(.*\d)-$", "-${1}${2}"),
        )
        .with_columns(
            digits=pl.when(
                bare.str.contains(rf"^[-+]?{_NUMBER_PATTERNS[decimal]}(?:[eE][-+]?\d+)?$")
            ).then(normalized)
        )
        .select(
            "cell",
            value=pl.when(text.str.to_lowercase().is_in(MISSING))
            .then(np.nan)
            .otherwise(value.fill_null(np.inf)),
            unit=pl.when(value.is_not_null()).then(unit),
        )
    )
    return cells.to_frame("cell").lazy().join(parsed, "cell", maintain_order="left").collect()


def holds_numbers(table: Table, name: str) -> bool:
    """Return whether column `name` is numeric, treating rare non-numeric cells as typos."""
    cells = table.get_cells(name)
    if cells.dtype != pl.String:
        return cells.dtype.is_numeric() and not _are_codes(name, convert_to_numbers(table, name))
    counts = cells.drop_nulls().rename("cell").value_counts()
    text, row_counts = counts["cell"], counts["count"].to_numpy()
    if not text.str.contains(r"\p{N}").any():
        return False
    point, comma = (parse_numbers(text, mark) for mark in (".", ","))
    is_number = np.isfinite(point.values) | np.isfinite(comma.values)
    is_invalid = ~is_number & ~np.isnan(point.values)
    numeric_count, invalid_count = row_counts[is_number].sum(), row_counts[is_invalid].sum()
    if numeric_count <= invalid_count:
        return False
    if not invalid_count:
        is_padded = _are_zero_padded(
            text.filter(is_number).str.strip_chars(), row_counts[is_number]
        )
        return not is_padded and not _are_codes(name, point)
    if invalid_count <= max(2, _MAX_TYPO_FRACTION * numeric_count):
        return True
    # 0, 1, 2 and 3+ are levels, and so are codes that sometimes have a letter.
    has_rare_text = is_invalid.sum() <= _LOW_CARDINALITY or invalid_count < 0.1 * numeric_count
    return bool(is_number.sum() > _LOW_CARDINALITY and has_rare_text)


def _are_zero_padded(text: pl.Series, row_counts: np.ndarray) -> bool:
    """Return whether `text` has digit strings with leading zeros, more often than typos would."""
    if not text.str.contains(r"^\d+$").all():
        return False
    padded_count = row_counts[text.str.contains(r"^0\d").to_numpy()].sum()
    has_fixed_width = text.str.len_bytes().n_unique() == 1
    return bool(
        padded_count > (0 if has_fixed_width else max(1, _MAX_TYPO_FRACTION * row_counts.sum()))
    )


def _are_codes(name: str, numbers: Numbers) -> bool:
    """Return whether `numbers` are integers in a column named like `branch_id`."""
    values = numbers.values
    return split_name(name)[-1:] == ["id"] and not np.any(values[np.isfinite(values)] % 1)
