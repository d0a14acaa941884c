"""Build the `Target` of a table, and apply the horizon to it."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from pdscore.scoring.errors import DataError
from pdscore.scoring.target import Days, Event, Target, count_months
from pdscore.scoring.values import Bools, Floats
from pdscore.training.data.vintages import DAYS_PER_MONTH, read_dates
from pdscore.training.io.names import format_count
from pdscore.training.io.table import Table
from pdscore.training.settings import Settings


def has_matured(dates: Floats, settings: Settings) -> Bools:
    """Return whether each loan was observed for `horizon_months` by `as_of`."""
    if settings.as_of is None:
        return np.ones(len(dates), bool)
    observed_months = count_months(to_days(dates), np.datetime64(settings.as_of))
    return observed_months >= (settings.horizon_months or 0)


def build_target(
    table: Table, name: str, dates: Floats, defaults: Bools, settings: Settings
) -> tuple[Target, list[str]]:
    """Return the target at `horizon_months`, from the default dates in `name`, and notes."""
    horizon = settings.horizon_months or 0
    column = table.select_column(name)
    defaulted = column.filter(defaults)
    days = np.floor(read_dates(defaulted, name, need_calendar=True)[0])
    hint = "Each default needs one, to tell whether it came within the horizon."
    defaulted.reject_cells(name, np.isnan(days), "is not a date", hint)
    too_early = days < np.floor(dates[defaults]) - DAYS_PER_MONTH  # It may name only a month.
    defaulted.reject_cells(
        name, too_early, "is before the loan began", "Check the two date columns."
    )
    is_within = defaults.copy()
    is_within[defaults] = _is_within_horizon(dates[defaults], days, horizon)
    notes = []
    if late_count := int(np.sum(defaults & ~is_within)):
        months = format_count(horizon, "month")
        notes.append(
            f"Counted {format_count(late_count, 'default')} after the first {months} as good."
        )
    return Target.from_defaults(is_within), notes


def iter_cure_notes(
    table: Table, name: str, dates: Floats, defaults: Bools, horizon: int
) -> Iterator[str]:
    """Yield a note if loans with a good label have a default date in `name` within `horizon`."""
    column = table.select_column(name)
    with suppress(DataError):  # Good loans may have any filler, such as 0.
        days = np.floor(read_dates(column.filter(~defaults), name, need_calendar=True)[0])
        starts = np.floor(dates[~defaults])
        dated = np.isfinite(days) & (days >= starts)
        if cured_count := int(_is_within_horizon(starts[dated], days[dated], horizon).sum()):
            yield (
                f"Counted {format_count(cured_count, 'loan')} as good by their label, although "
                f"{name} has a date within the horizon. If they defaulted and recovered, "
                "give them a --bad label."
            )


def _is_within_horizon(starts: Floats, default_dates: Floats, horizon: int) -> Bools:
    events = np.full(len(starts), Event.DEFAULT, np.uint8)
    target = Target.from_dates(events, to_days(starts), to_days(default_dates))
    return target.censor(horizon).defaults


def to_days(days_since_epoch: Floats) -> Days:
    return np.floor(days_since_epoch).astype(np.int64).astype("M8[D]")
