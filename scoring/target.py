"""Loan events and durations, and the calendar rules that convert dates to months."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pdscore.scoring.values import Bools, Floats, Ints

Days = NDArray[np.datetime64]
_DAY, _MONTH = np.timedelta64(1, "D"), np.timedelta64(1, "M")


class Event(IntEnum):
    """How the observation of a loan ended."""

    CENSORED = 0
    """The loan was still open, or its table does not say how it ended without a default."""
    DEFAULT = 1
    REPAID = 2
    """Repaid at its term, or at a time that is not known to be early."""
    PREPAID = 3


@dataclass(frozen=True)
class Target:
    """The outcomes of some loans. Without durations, each event is that within the horizon."""

    event: NDArray[np.uint8]
    """An `Event` for each loan."""
    duration: Ints | None = None
    """The month of the event, counted from 1; or the complete months for which an open loan was
    observed."""

    @classmethod
    def from_defaults(cls, defaults: Bools) -> Self:
        """Build a target without durations, from whether each loan defaulted."""
        return cls(np.asarray(defaults, np.uint8))

    @classmethod
    def from_dates(cls, event: NDArray[np.uint8], start: Days, end: Days) -> Self:
        """Build a target from the date of each event, or the last date at which a loan was open."""
        complete_months = count_months(start, end)
        event_month = np.maximum(complete_months + (add_months(start, complete_months) < end), 1)
        return cls(event, np.where(event == Event.CENSORED, complete_months, event_month))

    def __len__(self) -> int:
        return len(self.event)

    @property
    def defaults(self) -> Bools:
        is_default: Bools = self.event == Event.DEFAULT
        return is_default

    def take(self, rows: Ints | Bools) -> "Target":
        return Target(self.event[rows], None if self.duration is None else self.duration[rows])

    def censor(self, months: int | Ints) -> "Target":
        """Return the outcomes as they were known after `months`, for all loans or for each."""
        if self.duration is None:
            return self
        return Target(self.event * (self.duration <= months), np.minimum(self.duration, months))

    def is_known_at(self, months: int) -> Bools:
        """Return whether it is known, for each loan, if it defaulted within `months`."""
        if self.duration is None:
            return np.ones(len(self), bool)
        is_known: Bools = (self.event != Event.CENSORED) | (self.duration >= months)
        return is_known

    def sum_by_month(self, weights: Floats) -> Floats:
        """Return the sum of `weights` for each duration from 0 to the longest."""
        assert self.duration is not None
        return np.bincount(self.duration, weights).astype(np.float64)

    def sum_at_risk(self, weights: Floats) -> Floats:
        """Return the sum of `weights` over the loans observed in each month from 0."""
        return self.sum_by_month(weights)[::-1].cumsum()[::-1]

    def estimate_uncensored(self, weights: Floats) -> Floats:
        """Return the Kaplan–Meier probability that observation reaches each month from 0."""
        censored = self.sum_by_month(weights * (self.event == Event.CENSORED))[:-1]
        continuing = self.sum_at_risk(weights)[1:]
        return np.cumprod(np.r_[1.0, continuing / (continuing + censored)], dtype=np.float64)


def add_months(days: Days, months: int | Ints) -> Days:
    """Return the same day of the month `months` later, or the last day of a shorter month."""
    start_months = days.astype("M8[M]")
    end_months = start_months + months * _MONTH
    same_day = end_months.astype("M8[D]") + (days - start_months)
    end_days: Days = np.minimum(same_day, (end_months + _MONTH).astype("M8[D]") - _DAY)
    return end_days


def count_months(start: Days, end: Days | np.datetime64) -> Ints:
    """Return the number of complete months from `start` to `end`."""
    months = (end.astype("M8[M]") - start.astype("M8[M]")).astype(np.intp)
    complete_months: Ints = months - (add_months(start, months) > end)
    return complete_months
