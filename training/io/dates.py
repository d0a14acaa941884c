"""Parse dates in common formats. An ambiguous order of day and month is an error."""

import re
from datetime import UTC, datetime
from typing import TypeVar

import numpy as np
import polars as pl

from pdscore.scoring.errors import SettingsError
from pdscore.training.io.numbers import MISSING
from pdscore.training.io.table import Table
from pdscore.training.io.texts import parse_text

_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_YEAR = r"(?:19|20|21)\d\d"
_TIME = (
    r"(?i)[T :]\s*(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))?\s*([ap]m)?"
    r"\s*(?:Z|UTC|([-+])(\d\d):?(\d\d)?)?$"
)
_DATE_FORMATS = {
    rf"{_YEAR}-\d\d?-\d\d?": ["%Y-%m-%d"],
    rf"\d\d?-\d\d?-{_YEAR}": ["%d-%m-%Y", "%m-%d-%Y"],
    r"\d\d?-\d\d?-\d\d": ["%d-%m-%y", "%m-%d-%y"],
    rf"\d\d?-?{_MONTH}-?{_YEAR}": ["%d-%b-%Y", "%d%b%Y"],
    rf"\d\d?-?{_MONTH}-?\d\d": ["%d-%b-%y", "%d%b%y"],
    rf"{_MONTH}-\d\d?-{_YEAR}": ["%b-%d-%Y"],
    rf"{_MONTH}-{_YEAR}": ["%b-%Y"],
    rf"{_MONTH}-\d\d": ["%b-%y"],
    rf"{_YEAR}-\d\d?": ["%Y-%m"],
    rf"\d\d?-{_YEAR}": ["%m-%Y"],
    rf"{_YEAR}\d{{4}}": ["%Y%m%d"],
}
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
SERIAL_DAYS = (20_000, 80_000)
"""The numbers that are parsed as spreadsheet day numbers: 1954 to 2119."""
_MIN_YEAR = 1971
"""Earlier dates are placeholders (1900-01-01, 1970-01-01) or were counted from the wrong epoch."""
_DATETIME_DTYPE = pl.Datetime("us")
_Text = TypeVar("_Text", pl.Series, pl.Expr)
_FORMAT_HINT = "Give --date-format, such as %d/%m/%Y, %m/%d/%y or %y%m%d."


def is_date_like(text: pl.Series) -> bool:
    patterns = "|".join(_DATE_FORMATS).removesuffix(rf"|{_YEAR}\d{{4}}")
    non_missing = text.filter(~text.str.strip_chars().str.to_lowercase().is_in(MISSING))
    is_date = _normalize_date_text(non_missing).str.contains(f"^(?:{patterns})$")
    return is_date.sum() > 0.9 * len(non_missing)


def parse_dates(table: Table, name: str) -> pl.Series:
    """Parse column `name` as naive datetimes: UTC if a cell has an offset, and null if blank."""
    dates = _parse_column(table, name)
    validate_years(table, name, dates)
    return dates


def validate_years(table: Table, name: str, dates: pl.Series) -> None:
    """Raise DataError if `dates`, parsed from the column `name`, has an implausible year."""
    years, max_year = dates.dt.year(), datetime.now(UTC).year + 1
    is_implausible = ~years.is_between(_MIN_YEAR, max_year).fill_null(True)
    if is_implausible.any():
        table.reject_cells(
            name,
            is_implausible.to_numpy(),
            f"is read as the year {years.filter(is_implausible)[0]}, "
            f"outside {_MIN_YEAR} to {max_year}",
            "Correct the cell, or give --date-format (%y is a two-digit year, %Y a four-digit "
            "one). Export SAS and Stata day numbers as dates.",
        )


def _parse_column(table: Table, name: str) -> pl.Series:
    cells = table.get_cells(name)
    if cells.dtype in (pl.Date, pl.Datetime):
        return cells.cast(_DATETIME_DTYPE)
    text = parse_text(table, name)
    text = text.set(text.str.to_lowercase().is_in(MISSING).fill_null(False), None)
    distinct = text.drop_nulls().unique()
    candidates = [
        text.replace_strict(distinct, datetimes, default=None, return_dtype=_DATETIME_DTYPE)
        for datetimes in _parse_candidates(
            distinct, table.options.date_format, table.allows_serial_dates
        )
    ]
    best, *others = sorted(candidates, key=pl.Series.null_count)
    table.reject_cells(
        name, (best.is_null() & text.is_not_null()).to_numpy(), "is not a date", _FORMAT_HINT
    )
    for other in others:
        if other.null_count() == best.null_count():
            differs = best.ne_missing(other).to_numpy()
            table.reject_cells(name, differs, "could have the day or the month first", _FORMAT_HINT)
    return best


def _parse_candidates(
    text: pl.Series, date_format: str | None, allows_serial: bool
) -> list[pl.Series]:
    """Parse `text` with `date_format`, or else once day-first and once month-first."""
    if date_format:
        if re.fullmatch("(%[Yymd])+", date_format):  # A numeric column drops leading zeros.
            text = text.str.zfill(len(date_format) + 2 * date_format.count("Y"))
        try:
            parsed = _parse_with_format(text, date_format)
        except pl.exceptions.PolarsError as error:
            raise SettingsError(f"--date-format {date_format} cannot be used: {error}") from error
        # A workbook's true dates arrive as ISO text, whatever the format of those typed as text.
        return [parsed.fill_null(_parse_with_format(text, "%Y-%m-%d %H:%M:%S"))]
    days = pl.col("days")
    serial = pl.col("text").cast(pl.Float64, strict=False)
    is_serial = serial.is_between(*SERIAL_DAYS) & ~pl.col("text").str.starts_with("0")
    from_serial = pl.when(is_serial & allows_serial).then(
        _SPREADSHEET_EPOCH
        + pl.duration(seconds=(serial * 86_400).round().cast(pl.Int64, strict=False))
    )
    frame = pl.DataFrame(
        {"text": text, "days": _normalize_date_text(text), "time": _parse_time_of_day(text)}
    )
    return [
        frame.select(
            pl.coalesce(
                *(
                    pl.when(days.str.contains(f"^{pattern}$")).then(
                        _parse_with_format(days, format_string) + pl.col("time")
                    )
                    for pattern, format_strings in _DATE_FORMATS.items()
                    for format_string in format_strings
                    if not format_string.startswith(skipped_prefix)
                ),
                from_serial,
            )
        ).to_series()
        for skipped_prefix in ("%m-%d", "%d-%m")
    ]


def _parse_with_format(text: _Text, format_string: str) -> _Text:
    """Parse `text`. The day defaults to 1 if `format_string` has none."""
    if not re.search("%-?[dejsDF]", format_string):
        text, format_string = text + "|1", f"{format_string}|%d"
    return text.str.to_datetime(format_string, time_unit="us", strict=False).cast(_DATETIME_DTYPE)


def _normalize_date_text(text: pl.Series) -> pl.Series:
    """Return the date in each cell of `text`, hyphen-separated, with three-letter months."""
    days = text.str.strip_chars().str.replace(_TIME, "").str.to_lowercase()
    days = days.str.replace(rf"({_MONTH})[a-z]*", "${1}").str.replace_all(r"[-/., ]+", "-")
    for quarter, month in enumerate(("01", "04", "07", "10"), 1):
        days = days.str.replace(
            rf"^(\d{{4}})-?q{quarter}$|^q{quarter}-?(\d{{4}})$", f"${{1}}${{2}}-{month}"
        )
    return days


def _parse_time_of_day(text: pl.Series) -> pl.Series:
    hour, minute, second, meridiem, sign, *zone = text.str.extract_groups(_TIME).struct.unnest()
    hours, minutes, seconds, zone_hours, zone_minutes = (
        component.cast(pl.Float64).fill_null(0).to_numpy()
        for component in (hour, minute, second, *zone)
    )
    is_pm = meridiem.str.to_lowercase().eq_missing("pm").to_numpy()
    hours = np.where(meridiem.is_null().to_numpy(), hours, hours % 12 + 12 * is_pm)
    offset_minutes = np.where(sign.eq_missing("-").to_numpy(), -1, 1) * (
        zone_hours * 60 + zone_minutes
    )
    micros = ((hours * 60 + minutes - offset_minutes) * 60 + seconds) * 1e6
    return pl.Series(micros.round().astype(np.int64)).cast(pl.Duration("us"))
