"""The outputs of the term structure: whole curves for JSON rows, and chosen months for tables."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from pdscore.scoring.errors import SettingsError
from pdscore.scoring.model import MAX_TERM_MONTHS, Model
from pdscore.scoring.term_structure import Curves, TermScorer
from pdscore.scoring.values import Floats, Ints


@dataclass(frozen=True)
class MonthSelection:
    """The periods for which a table gets cumulative probabilities."""

    months: tuple[int, ...]
    months_on_book: Ints | None = None
    """If given, each period starts after these months, for a loan that is then still open."""


def describe_single_horizon(model: Model) -> str:
    """Return the cause, as a clause, for which `model` has no term structure."""
    horizon = f"{model.horizon_months} months" if model.horizon_months else "one horizon"
    return f"gives a PD for {horizon} only, because it was trained without durations"


def validate_months(model: Model, months: Iterable[Any]) -> tuple[int, ...]:
    """Return `months` as a tuple, or raise SettingsError if `model` has no PD for one of them."""
    months = tuple(months)
    if not months:
        raise SettingsError("months is empty. Give at least one number of months.")
    for month in months:
        is_integer = isinstance(month, Integral) and not isinstance(month, bool)
        if not (is_integer and 1 <= month <= MAX_TERM_MONTHS):
            raise SettingsError(
                f"months must be integers from 1 to {MAX_TERM_MONTHS}; got {month!r}."
            )
        if month != model.horizon_months:
            require_term_structure(model, f"a PD for {month} months")
    return tuple(map(int, months))


def require_term_structure(model: Model, output: str) -> None:
    """Raise SettingsError, naming the requested `output`, if `model` has a single horizon."""
    if model.term_structure is None:
        raise SettingsError(
            f"Cannot compute {output}: the model {describe_single_horizon(model)}. "
            "Train with --duration or --end-date to get a PD for every month."
        )


class MonthlyScorer:
    """Computes the outputs of a model that has a term structure, in bounded memory.

    Each method takes `coded` (fields × applications) with those applications' `log_odds` and `pd`.
    """

    def __init__(self, model: Model) -> None:
        self.term_scorer = TermScorer(model)
        structure = self.term_scorer.structure
        assert model.horizon_months is not None
        self._horizon_months = model.horizon_months
        self._observed_months = structure.observed_months
        self.has_lifetime_pd = structure.term is not None

    def iter_score_keys(
        self, coded: Floats, log_odds: Floats, pd: Floats
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each application's index, and the keys that `term_structure` adds to its score."""
        observed_months = self._observed_months
        max_months = (
            MAX_TERM_MONTHS if self.has_lifetime_pd else max(observed_months, self._horizon_months)
        )
        for rows, curves in self._iter_curves(coded, log_odds, pd):
            for index, (row, term) in enumerate(
                zip(rows.tolist(), curves.terms.tolist(), strict=True)
            ):
                months = slice(1, min(term, max_months) + 1)
                cumulative_pd = curves.default[months, index].tolist()
                is_extrapolated = len(cumulative_pd) > observed_months
                keys = {
                    "lifetime_pd": cumulative_pd[-1] if self.has_lifetime_pd else None,
                    "first_extrapolated_month": observed_months + 1 if is_extrapolated else None,
                    "cumulative_pd": cumulative_pd,
                    "cumulative_prepayment": curves.prepayment[months, index].tolist(),
                }
                yield row, keys

    def predict_months(
        self,
        coded: Floats,
        log_odds: Floats,
        pd: Floats,
        selection: MonthSelection,
        is_prepayment: bool = False,
    ) -> Floats:
        """Return applications × months cumulative probabilities of default or of prepayment."""
        result = np.empty((len(pd), len(selection.months)), order="F")
        ages, terms = selection.months_on_book, None
        if not (self.has_lifetime_pd or is_prepayment) and ages is None:
            # Without a term field, a PD does not depend on later months, so they are skipped.
            terms = np.full(len(pd), max(self._horizon_months, *selection.months))
        for rows, curves in self._iter_curves(coded, log_odds, pd, terms):
            chunk_ages = None if ages is None else ages[rows]
            read_month = _read_prepayment if is_prepayment else _read_pd
            for index, month_count in enumerate(selection.months):
                result[rows, index] = read_month(curves, chunk_ages, month_count)
        return result

    def find_first_extrapolated_months(self, coded: Floats, selection: MonthSelection) -> Floats:
        """Return the first extrapolated month of each loan, or NaN if no output depends on it."""
        last_months = self.term_scorer.read_terms(coded)
        if not self.has_lifetime_pd:
            ages = 0 if selection.months_on_book is None else selection.months_on_book
            last_months = np.minimum(last_months, ages + max(selection.months))
        return np.where(last_months > self._observed_months, self._observed_months + 1, np.nan)

    def _iter_curves(
        self, coded: Floats, log_odds: Floats, pd: Floats, terms: Ints | None = None
    ) -> Iterator[tuple[Ints, Curves]]:
        """Yield chunks of curves that equal `pd` at the horizon, without rounding error."""
        horizon = self._horizon_months
        for rows, curves in self.term_scorer.iter_curves(coded, log_odds, terms):
            chunk_pd, default = pd[rows], curves.default
            np.minimum(default[:horizon], chunk_pd, out=default[:horizon])
            np.maximum(default[horizon:], chunk_pd, out=default[horizon:])
            default[horizon : horizon + 1] = chunk_pd
            if (is_short := curves.terms <= horizon).any():
                is_matured = np.arange(len(default))[:, None] >= curves.terms
                np.copyto(default, chunk_pd, where=is_short & is_matured)
            np.minimum(curves.prepayment, 1 - default[-1], out=curves.prepayment)
            yield rows, curves


def _read_pd(curves: Curves, months_on_book: Ints | None, month_count: int) -> Floats:
    if months_on_book is None:
        return curves.get_default_at(month_count)
    return curves.compute_remaining_pd(months_on_book, month_count)


def _read_prepayment(curves: Curves, months_on_book: Ints | None, month_count: int) -> Floats:
    """Apply the PD's formula with the risks swapped. Rounding must not take their sum above 1."""
    swapped = Curves(curves.prepayment, curves.default, curves.terms)
    max_prepayment = 1 - _read_pd(curves, months_on_book, MAX_TERM_MONTHS)
    return np.minimum(_read_pd(swapped, months_on_book, month_count), max_prepayment)
