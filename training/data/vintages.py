"""Parse date columns, and compute the default rate by vintage."""

import datetime
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from pdscore.model_store.provenance import Vintage
from pdscore.scoring.errors import DataError
from pdscore.scoring.values import Bools, Floats
from pdscore.training.data.dataset import Outcomes
from pdscore.training.io.dates import SERIAL_DAYS, parse_dates, validate_years
from pdscore.training.io.numbers import convert_to_numbers
from pdscore.training.io.table import Table
from pdscore.training.io.texts import is_text, parse_text

EPOCH = datetime.date(1970, 1, 1)
DAYS_PER_MONTH = 365.25 / 12
_MAX_VINTAGES = 48


@dataclass(frozen=True)
class Timeline:
    """The unit of a table's dates, and the dates of its unresolved loans."""

    is_calendar: bool = False
    """True if dates are days since 1970, and False if they are periods in an arbitrary unit."""
    unresolved: Floats = field(default_factory=lambda: np.empty(0))
    """The dates of the loans that were left out because they have no outcome."""


def read_dates(table: Table, name: str, *, need_calendar: bool = False) -> tuple[Floats, bool]:
    """Return the dates in column `name`, NaN where blank, and whether they are days since 1970."""
    numbers = _parse_numeric_column(table, name)
    if numbers is None:
        return _to_epoch_days(parse_dates(table, name)), True
    non_missing = numbers[~np.isnan(numbers)]
    if (days := parse_numeric_dates(numbers)) is not None:
        validate_years(table, name, pl.Series(days, nan_to_null=True).cast(pl.Int32).cast(pl.Date))
        return days, True
    if need_calendar and np.all((SERIAL_DAYS[0] <= non_missing) & (non_missing <= SERIAL_DAYS[1])):
        return _to_epoch_days(parse_dates(table, name)), True
    if need_calendar:
        raise DataError(
            f"{name} is numeric, but a horizon in months needs calendar dates. Give "
            "--date-format, such as %y%m%d for 930705; convert them; or leave out --as-of and "
            "--default-date."
        )
    return numbers, False


def parse_numeric_dates(numbers: Floats) -> Floats | None:
    """Convert `numbers` such as 20240131, 202401 or 2024 to days since 1970, or return None."""
    non_missing = numbers[~np.isnan(numbers)]
    if not len(non_missing) or np.any(non_missing != np.rint(non_missing)):
        return None
    for scale, first_day in ((1, 0), (100, 1), (10_000, 1_01)):
        if non_missing.min() * scale >= 1900_00_00 and non_missing.max() * scale <= 2100_12_31:
            digits = pl.Series(numbers * scale + first_day, nan_to_null=True).cast(pl.Int64)
            dates = digits.cast(pl.String).str.to_date("%Y%m%d", strict=False)
            return _to_epoch_days(dates) if dates.count() == len(non_missing) else None
    return None


def read_valid_dates(table: Table, name: str, *, need_calendar: bool = False) -> Floats:
    """Return the non-missing dates in column `name`, or an empty array if parsing fails."""
    with suppress(DataError):
        dates, _ = read_dates(table, name, need_calendar=need_calendar)
        return dates[np.isfinite(dates)]
    return np.empty(0)


def build_vintage_table(
    outcomes: Outcomes, timeline: Timeline, held_out: Bools, immature_from: float | None
) -> tuple[Vintage, ...]:
    """Return default rates by month, quarter or year: the finest within `_MAX_VINTAGES` rows."""
    if outcomes.dates is None:
        return ()
    dates, weights = outcomes.dates, outcomes.loan_weights
    starts, names = build_periods(dates, timeline.is_calendar)

    def sum_by_period(row_dates: Floats, values: Floats | Bools | None = None) -> Floats:
        periods = starts.searchsorted(row_dates, "right") - 1
        return np.bincount(periods, values, len(starts)).astype(np.float64)

    is_in_range = (timeline.unresolved >= starts[0]) & (timeline.unresolved <= dates.max())
    columns = {
        "period": names,
        "loans": sum_by_period(dates),
        "defaults": sum_by_period(dates, outcomes.defaults),
        "default_rate": sum_by_period(dates, weights * outcomes.defaults)
        / sum_by_period(dates, weights),
        "held_out": sum_by_period(dates, held_out),
        "unresolved": sum_by_period(timeline.unresolved[is_in_range]),
        "immature": sum_by_period(
            dates, dates >= (np.inf if immature_from is None else immature_from)
        )
        > 0,
    }
    return tuple(Vintage(**row) for row in pl.DataFrame(columns).iter_rows(named=True))


def build_periods(
    dates: Floats, is_calendar: bool, max_count: int = _MAX_VINTAGES
) -> tuple[Floats, list[str]]:
    """Return the start and the label of each non-empty vintage."""
    distinct = np.unique(np.floor(dates) if is_calendar else dates)
    if not is_calendar:
        chunks = np.array_split(distinct, min(len(distinct), max_count))
        ends = [dict.fromkeys(f"{x:.10g}" for x in (chunk[0], chunk[-1])) for chunk in chunks]
        return np.array([chunk[0] for chunk in chunks]), [" to ".join(bounds) for bounds in ends]
    for interval, date_format in (("1mo", "%Y-%m"), ("1q", "%Y Q%q"), ("1y", "%Y")):  # noqa: B007
        starts = _to_date_series(distinct).dt.truncate(interval).unique().sort()
        if len(starts) <= max_count:
            break
    return _to_epoch_days(starts), starts.dt.to_string(date_format).to_list()


def _parse_numeric_column(table: Table, name: str) -> Floats | None:
    cells = table.get_cells(name)
    if table.options.date_format and (is_text(cells) or cells.dtype.is_numeric()):
        return None
    if cells.dtype.is_numeric():
        return convert_to_numbers(table, name).values
    if is_text(cells) and (text := parse_text(table, name)).str.contains(r"^-?\d+([.,]0+)?$").all():
        return text.str.replace(",", ".").cast(pl.Float64, strict=False).to_numpy()
    return None


def _to_epoch_days(datetimes: pl.Series) -> Floats:
    days: Floats = datetimes.cast(pl.Datetime("us")).dt.epoch("us").to_numpy() / 86_400e6
    return days


def _to_date_series(days: Floats) -> pl.Series:
    return pl.Series(np.floor(days).astype(np.int32)).cast(pl.Date)
