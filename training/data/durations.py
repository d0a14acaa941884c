"""Read how each loan ended and after how many months, from a column of durations or from dates."""

import numpy as np
from numpy.typing import NDArray

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.model import MAX_TERM_MONTHS
from pdscore.scoring.target import Days, Event, Target, count_months
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.target import to_days
from pdscore.training.data.vintages import read_dates
from pdscore.training.io.names import format_count
from pdscore.training.io.numbers import convert_to_numbers, holds_numbers
from pdscore.training.io.table import Table
from pdscore.training.io.terms import parse_terms
from pdscore.training.io.texts import normalize_label, parse_labels
from pdscore.training.io.vocabulary import Vocabulary, is_closed_label, is_open_label
from pdscore.training.settings import Settings

_MONTH_RANGE_HINT = f"Give whole or fractional months, up to {MAX_TERM_MONTHS}."


def read_target(
    table: Table, defaults: Bools, dates: Floats | None, settings: Settings
) -> tuple[Target, list[str]]:
    """Return each loan's event and duration, and notes. A loan with no observed month has 0."""
    events, is_open = _read_events(table, defaults, settings)
    start = None if dates is None else to_days(dates)
    if settings.duration:
        target = _read_durations(table, events, start, settings)
    elif start is None or settings.as_of is None:
        raise SettingsError(
            "--end-date needs --as-of, the date of the outcomes, to age open loans."
        )
    else:
        target = _read_end_dates(table, events, is_open, start, settings)
    return apply_terms(table, target, settings)


def apply_terms(table: Table, target: Target, settings: Settings) -> tuple[Target, list[str]]:
    """Return `target` limited to the terms in the column `settings.term`, if set, and notes."""
    if not settings.term:
        return target, []
    terms = _read_term_column(table, table.find(settings.term, "--term"))
    return limit_to_terms(target, terms, settings.horizon_months or 0)


def reject_open_loans(table: Table, settings: Settings, absent_columns: list[str]) -> None:
    """Raise `DataError` if `table`, which has no durations, has a loan that is labelled open."""
    _, is_open = _read_events(table, np.zeros(len(table), bool), settings)
    hint = f"Add the column {' and '.join(absent_columns)}, as in training."
    table.reject_cells(table.find(settings.target), is_open, "is an open loan of unknown age", hint)


def _read_events(
    table: Table, defaults: Bools, settings: Settings
) -> tuple[NDArray[np.uint8], Bools]:
    """Return the event that each label implies, and which labels explicitly mean open."""
    labels, vocabulary = (
        parse_labels(table, table.find(settings.target)),
        Vocabulary(settings.vocabulary),
    )
    keys = labels.unique().drop_nulls().to_list()

    def match_labels(selected: list[str]) -> Bools:
        return labels.is_in(selected).fill_null(False).to_numpy()

    is_closed = match_labels([key for key in keys if is_closed_label(key, vocabulary)])
    events = np.select(
        [defaults, match_labels([*map(normalize_label, settings.prepaid)]), is_closed],
        # Unless --prepaid says which repayments were early, their durations do.
        [Event.DEFAULT, Event.PREPAID, Event.REPAID if settings.prepaid else Event.PREPAID],
    ).astype(np.uint8)
    return events, match_labels([key for key in keys if is_open_label(key, vocabulary)])


def _read_durations(
    table: Table, events: NDArray[np.uint8], start: Days | None, settings: Settings
) -> Target:
    name = table.find(settings.duration or "", "--duration")
    months = convert_to_numbers(table, name).values
    hint = "Each loan needs the months for which it was observed, open loans included."
    table.reject_cells(name, ~np.isfinite(months), "is not a duration", hint)
    table.reject_cells(name, months < 0, "is a negative duration", _MONTH_RANGE_HINT)
    table.reject_cells(name, months > MAX_TERM_MONTHS, "is too long for months", _MONTH_RANGE_HINT)
    rounded = np.where(events == Event.CENSORED, np.floor(months), np.ceil(months))
    target = Target(events, np.maximum(rounded, 1).astype(np.intp))
    if start is not None and settings.as_of:
        # Durations often count the month that is still in progress.
        max_months = np.maximum(count_months(start, np.datetime64(settings.as_of)) + 1, 0)
        _reject_after_as_of(table, name, np.floor(months) > max_months, events, settings)
        return target.censor(max_months)
    return target


def _read_end_dates(
    table: Table, events: NDArray[np.uint8], is_open: Bools, start: Days, settings: Settings
) -> Target:
    as_of, defaults = np.datetime64(settings.as_of), events == Event.DEFAULT
    end = np.full(len(table), as_of)
    if settings.end_date:
        rows = ~defaults if settings.default_date else np.ones(len(table), bool)
        name = table.find(settings.end_date, "--end-date")
        end[rows] = _read_date_column(table, name, rows, events, start, settings)
        if not settings.prepaid:
            events = np.where(~defaults & ~is_open & (end < as_of), Event.PREPAID, events)
    else:  # With default dates alone, nothing tells when a good loan ended.
        events = events * defaults
    if settings.default_date:
        name = table.find(settings.default_date, "--default-date")
        end[defaults] = _read_date_column(table, name, defaults, events, start, settings)
    # An event in a month that is incomplete at `as_of` would have no exposure to set against it.
    observed_months = np.maximum(count_months(start, as_of), 0)
    end = np.maximum(end, start)
    return Target.from_dates(events.astype(np.uint8), start, end).censor(observed_months)


def _read_date_column(
    table: Table, name: str, rows: Bools, events: NDArray[np.uint8], start: Days, settings: Settings
) -> Days:
    """Return the end dates of `rows`. An open loan's is at most `as_of`, and may be blank."""
    column, events, start = table.select_column(name).filter(rows), events[rows], start[rows]
    days = read_dates(column, name, need_calendar=True)[0]
    is_blank, as_of = np.isnan(days), np.datetime64(settings.as_of)
    hint = "Each loan that has ended needs the date on which it did."
    column.reject_cells(name, is_blank & (events != Event.CENSORED), "is not a date", hint)
    end = np.where(is_blank, as_of, to_days(np.nan_to_num(days)))
    names_start_month = end == start.astype("M8[M]")
    is_early = ~is_blank & (end < start) & ~names_start_month
    column.reject_cells(name, is_early, "is before the loan began", "Check the two date columns.")
    _reject_after_as_of(column, name, end > as_of, events, settings)
    end_days: Days = np.minimum(end, as_of)
    return end_days


def _reject_after_as_of(
    table: Table, name: str, is_after: Bools, events: NDArray[np.uint8], settings: Settings
) -> None:
    for event in (Event.DEFAULT, Event.PREPAID):
        noun = "default" if event == Event.DEFAULT else "repayment"
        table.reject_cells(
            name,
            is_after & (events == event),
            f"puts a {noun} after the as-of date, {settings.as_of}",
            "Correct the cell, or give --as-of the date on which the outcomes were taken.",
        )


def _read_term_column(table: Table, name: str) -> Ints:
    if holds_numbers(table, name):
        months = convert_to_numbers(table, name).values
    else:
        months = parse_terms(table, name)
    is_valid = (months >= 1) & (months <= MAX_TERM_MONTHS)
    hint = f"Each loan needs its term in months, from 1 to {MAX_TERM_MONTHS}."
    table.reject_cells(name, ~is_valid, "is not a term", hint)
    return np.ceil(months).astype(np.intp)


def limit_to_terms(target: Target, terms: Ints, horizon_months: int) -> tuple[Target, list[str]]:
    """End every loan by its term. A later default counts in the last month, when it fell due.

    The exception is a default that this would move into the horizon.
    """
    assert target.duration is not None
    is_late = target.defaults & (target.duration > terms)
    is_omitted = is_late & (terms <= horizon_months) & (target.duration > horizon_months)
    if np.mean(target.duration > 2 * terms) > 0.5:
        raise DataError(
            "Most loans were observed for over twice their term. Both --duration and --term must "
            "be in months."
        )
    has_matured = (target.duration >= terms) & (~target.defaults | is_omitted)
    events = np.where(has_matured, Event.REPAID, target.event).astype(np.uint8)
    notes = []
    if late_count := int(np.sum(is_late & ~is_omitted)):
        notes.append(
            f"Counted {format_count(late_count, 'default')} after the term in its last month."
        )
    if omitted_count := int(is_omitted.sum()):
        notes.append(
            f"Loans no longer than the horizon have {format_count(omitted_count, 'default')} after "
            "it, which no PD counts. To count them, date each default by its first missed payment."
        )
    return Target(events, np.minimum(target.duration, terms)), notes
