"""Infer the settings for training on durations from a table's column names, labels and values.

A name alone is weak evidence: `duration` is often the term, and `end_date` the scheduled maturity.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pdscore.scoring.errors import DataError
from pdscore.scoring.model import MAX_TERM_MONTHS
from pdscore.scoring.values import Bools, Floats
from pdscore.training.data import kept_out
from pdscore.training.data.inferred import read_fit_only_mask
from pdscore.training.data.target import to_days
from pdscore.training.data.vintages import DAYS_PER_MONTH, read_dates
from pdscore.training.io.names import filter_matching_names
from pdscore.training.io.numbers import MISSING, convert_to_numbers, holds_numbers
from pdscore.training.io.table import Table
from pdscore.training.io.terms import parse_term
from pdscore.training.io.texts import is_opaque, normalize_label, parse_labels, parse_text
from pdscore.training.io.vocabulary import (
    Vocabulary,
    is_closed_label,
    is_open_label,
    is_unbooked_label,
    normalize_text,
)
from pdscore.training.settings import Settings, load_settings

_MIN_EVIDENCE_ROWS = 20
_TOLERANCE_MONTHS = 3
_OTHER_DATE_PATTERN = re.compile(
    r"\b(last|next|earliest|oldest|first|end|due|clos|matur|pay|pymnt|repa|settle|hardship|employ"
    r"|regist|expir|updat|default|charge|writ)"
)


@dataclass(frozen=True)
class InferredSettings:
    settings: Settings
    """The given settings, completed with those that were inferred."""
    notes: tuple[str, ...] = ()
    """Why a column that is named like a duration was not used."""


def infer_duration_settings(table: Table, settings: Settings) -> InferredSettings:
    """Complete `settings` with the labels and columns for durations, if `table` has any."""
    labels = _StatusLabels(table, settings)
    values = settings.model_dump(exclude_unset=True) | {"bad": labels.bad}
    finder = _ColumnFinder(table, labels, settings)
    if columns := finder.find_columns():
        values |= columns | {"good": labels.good, "prepaid": labels.prepaid}
    return InferredSettings(load_settings(None, **values), () if columns else tuple(finder.notes))


def rank_start_dates(names: list[str], vocabulary: Vocabulary) -> list[str]:
    """Return the date columns in `names` that could be when loans began, the likeliest first."""
    candidates = [
        name
        for name in names
        if not _OTHER_DATE_PATTERN.search(normalize_text(name))
        and not kept_out.find_reason_by_name(name, vocabulary)
    ]
    return sorted(candidates, key=lambda name: not vocabulary.has_term("start_date", name))


class _StatusLabels:
    """The target's labels, classified by the settings and then by the vocabulary."""

    def __init__(self, table: Table, settings: Settings) -> None:
        name, vocabulary = table.find(settings.target, "--target"), Vocabulary(settings.vocabulary)
        self._keys = parse_labels(table, name)
        texts = sorted(parse_text(table, name).drop_nulls().unique())
        by_key = {normalize_label(text): text for text in texts}
        labels = [text for key, text in by_key.items() if key not in MISSING]
        booked = [label for label in labels if not is_unbooked_label(label, vocabulary)]
        others = _remove_labels(booked, [*settings.bad, *settings.good])
        self.bad = list(settings.bad) or [
            label for label in others if vocabulary.is_term("default_labels", label)
        ]
        others = _remove_labels(booked, self.bad)
        self.prepaid = list(settings.prepaid) or [
            label for label in others if vocabulary.is_term("prepaid_labels", label)
        ]
        others = _remove_labels(others, self.prepaid)
        open_labels = [label for label in others if is_open_label(label, vocabulary)]
        closed_labels = [label for label in others if is_closed_label(label, vocabulary)]
        good = [*settings.good, *_remove_labels(open_labels + closed_labels, list(settings.good))]
        # A label that --good omits is left out, so an unknown one must reach `read_labels`' error.
        is_complete = settings.good or not _remove_labels(others, good)
        self.good = _remove_labels(good, self.prepaid) if is_complete else []
        self.is_loan = self._match_labels([*booked, *self.bad, *self.good])
        self.is_default = self._match_labels(self.bad or ["1", "true"])
        self.is_open = self._match_labels(open_labels)
        self.is_repaid = self._match_labels(closed_labels)

    def _match_labels(self, labels: list[str]) -> Bools:
        return self._keys.is_in([*map(normalize_label, labels)]).fill_null(False).to_numpy()


class _ColumnFinder:
    """Finds the columns of start dates, durations, end dates and terms."""

    def __init__(self, table: Table, labels: _StatusLabels, settings: Settings) -> None:
        is_loan = labels.is_loan & ~read_fit_only_mask(table, settings)
        self._table, self._settings = table.filter(is_loan), settings
        self._is_default, self._is_open, self._is_repaid = (
            mask[is_loan] for mask in (labels.is_default, labels.is_open, labels.is_repaid)
        )
        self._vocabulary = Vocabulary(settings.vocabulary)
        roles = settings.get_columns("target", "id", "group", "weight", "fit_only", "term")
        reserved = filter_matching_names(table.names, [*roles, *settings.exclude])
        self._names = [
            name
            for name in table.names
            if name not in reserved and not is_opaque(table.get_cells(name))
        ]
        self.notes: list[str] = []

    def find_columns(self) -> dict[str, object]:
        """Return the settings that give durations, or an empty dict if no column does."""
        settings, table = self._settings, self._table
        if not (self._is_default.any() or settings.has_durations):
            return {}
        durations, end_dates = list(self._iter_durations()), list(self._iter_end_dates())
        duration = settings.duration or (None if settings.end_date else next(iter(durations), None))
        end_date = None if duration else settings.end_date or next(iter(end_dates), None)
        if not (source := duration or end_date):
            return {}
        source = table.find(source, "--duration" if duration else "--end-date")
        redundant = [name for name in durations + end_dates if name != source]
        months = self._numbers.get(source) if duration else self._compute_months_until(source)
        return {
            "date": self._start_name,
            "duration": duration,
            "end_date": end_date,
            "as_of": settings.as_of or (end_date and self._find_latest_date(source)),
            "term": settings.term or self._find_term(months, [source, *redundant]),
            "exclude": (*settings.exclude, *redundant),
        }

    @cached_property
    def _numbers(self) -> dict[str, Floats]:
        """The values of each numeric column that could be in months."""
        columns = {}
        for name in self._names:
            with suppress(DataError):
                if holds_numbers(self._table, name) and not self._has_other_unit(name):
                    values = convert_to_numbers(self._table, name).values
                    if np.mean((values >= 0) & (values <= MAX_TERM_MONTHS)) > 0.9:
                        columns[name] = np.where(np.isfinite(values), values, np.nan)
        return columns

    @cached_property
    def _dates(self) -> dict[str, Floats]:
        """The days since 1970 in each column of calendar dates, NaN where blank."""
        declared = [name for name in (self._settings.date, self._settings.end_date) if name]
        columns = {}
        for name in self._names:
            is_end_date = kept_out.has_name_in("end_date", name, self._vocabulary)
            try:
                if is_end_date or filter_matching_names([name], declared) or self._has_dates(name):
                    columns[name] = np.floor(read_dates(self._table, name, need_calendar=True)[0])
            except DataError as error:
                if is_end_date:
                    self.notes.append(f"{name} gives no durations. {error}")
        return columns

    def _has_dates(self, name: str) -> bool:
        table, vocabulary = self._table, self._vocabulary
        if holds_numbers(table, name):
            values = convert_to_numbers(table, name).values
            return kept_out.find_reason_by_numbers(name, values, vocabulary) == kept_out.DATE
        return kept_out.find_reason_by_levels(table.get_cells(name), vocabulary) == kept_out.DATE

    @cached_property
    def _start_name(self) -> str | None:
        if self._settings.date:
            return self._table.find(self._settings.date, "--date")
        complete = [name for name, days in self._dates.items() if np.isfinite(days).all()]
        names = rank_start_dates(complete, self._vocabulary)
        is_certain = len(names) == 1 or (
            names and self._vocabulary.has_term("start_date", names[0])
        )
        return names[0] if is_certain else None

    @property
    def _start_days(self) -> Floats | None:
        return self._dates.get(self._start_name or "")

    def _iter_durations(self) -> Iterator[str]:
        """Yield the columns of observed months, those named as such first."""
        vocabulary = self._vocabulary
        for name in sorted(
            self._numbers, key=lambda name: not kept_out.has_name_in("duration", name, vocabulary)
        ):
            months = self._numbers[name]
            is_named = kept_out.has_name_in("duration", name, vocabulary)
            is_age = kept_out.has_name_in("loan_age", name, vocabulary)
            is_probable = is_age or kept_out.is_elapsed_time(name, months, vocabulary)
            if not (is_named or is_probable or self._has_single_end_date(months, self._is_open)):
                continue
            if self._has_single_end_date(months, self._is_default):
                self.notes.append(f"{name} gives no durations: it does not stop at a default.")
            elif is_age and not self._is_open.any():
                self.notes.append(
                    f"If {name} is the months until each loan ended, give init --duration {name}."
                )
            else:
                yield name

    def _has_single_end_date(self, months: Floats, rows: Bools) -> bool:
        """Return whether `months` lead from the varied start dates of `rows` to a common date."""
        if self._start_days is None:
            return False
        rows = rows & np.isfinite(months + self._start_days)
        if rows.sum() < _MIN_EVIDENCE_ROWS:
            return False
        starts = self._start_days[rows] / DAYS_PER_MONTH
        return _compute_spread(starts + months[rows]) < min(
            _TOLERANCE_MONTHS, _compute_spread(starts) / 3
        )

    def _iter_end_dates(self) -> Iterator[str]:
        """Yield the columns of actual end dates: for open loans, blank or the extraction date."""
        for name, days in self._dates.items():
            is_named = kept_out.has_name_in("end_date", name, self._vocabulary)
            is_blank = np.isnan(days)
            is_blank_if_open = is_blank.any() and np.array_equal(is_blank, self._is_open)
            if name == self._start_name or not (is_named or is_blank_if_open):
                continue
            open_months = days[self._is_open & ~is_blank] / DAYS_PER_MONTH
            if self._start_days is None:
                problem = "no start dates were found. Give init --date, or --date-format"
            elif is_blank[self._is_default].mean() > 0.5:
                problem = "most defaults have no date in it"
            elif len(open_months) and _compute_spread(open_months) > _TOLERANCE_MONTHS:
                problem = "open loans have varied dates in it, as scheduled maturities do"
            elif not (is_blank.any() or self._is_open.any()):
                problem = f"no loan is open. If loans ended then, give init --end-date {name}"
            else:
                yield name
                continue
            self.notes.append(f"{name} gives no durations: {problem}.")

    def _compute_months_until(self, name: str) -> Floats | None:
        if name not in self._dates or self._start_days is None:
            return None
        return (self._dates[name] - self._start_days) / DAYS_PER_MONTH

    def _find_latest_date(self, end_name: str) -> str:
        """Return the latest start or end date, which is a lower bound of the as-of date."""
        days = [
            read_dates(self._table, name, need_calendar=True)[0]
            for name in (self._start_name, end_name)
            if name
        ]
        return str(to_days(np.array([np.nanmax(days)]))[0])

    def _find_term(self, months: Floats | None, skipped: list[str]) -> str | None:
        """Return the column that bounds `months`: by its name, or because repaid loans reach it."""
        if months is None:
            return None
        ranks = {}
        for name in self._names:
            if name in skipped or self._has_other_unit(name):
                continue
            is_term = kept_out.has_name_in("term", name, self._vocabulary)
            is_named = is_term or self._vocabulary.has_term("duration_or_term", name)
            if not (is_named or name in self._numbers):
                continue
            terms = self._numbers[name] if name in self._numbers else self._parse_terms(name)
            months_left = terms - months
            is_bound = np.all(terms >= 1) and np.mean(months_left < -_TOLERANCE_MONTHS) < 0.1
            is_reached = (
                self._is_repaid.sum() >= _MIN_EVIDENCE_ROWS
                and np.mean(np.abs(months_left[self._is_repaid]) < 2) > 0.7
                and np.mean(months_left[self._is_default] >= 2) > 0.5
            )
            if is_bound and (is_named or is_reached):
                ranks[name] = (is_reached, is_term)
        return max(ranks, key=ranks.__getitem__, default=None)

    def _parse_terms(self, name: str) -> Floats:
        texts = parse_text(self._table, name).fill_null("")
        terms = np.array([parse_term(text) for text in texts], np.float64)
        return np.where(terms <= MAX_TERM_MONTHS, terms, np.nan)

    def _has_other_unit(self, name: str) -> bool:
        return self._vocabulary.has_term("other_time_units", name)


def _remove_labels(labels: list[str], removed: list[str]) -> list[str]:
    keys = set(map(normalize_label, removed))
    return [label for label in labels if normalize_label(label) not in keys]


def _compute_spread(values: Floats) -> float:
    """Return the distance between the first and the ninth decile of `values`."""
    return float(np.ptp(np.quantile(values, [0.1, 0.9])))
