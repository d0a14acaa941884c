"""The expected cash flows of an annuity loan, from its monthly default and prepayment curves.

A default in month t misses that month's instalment and recovers (1 − lgd) of the balance before it.
A prepayment pays that month's instalment and the balance after it. Annual rates are nominal.
Matrices are months × loans, with month 0 in row 0.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pdscore.scoring.term_structure import TermScorer
from pdscore.scoring.values import Floats, Ints

_MIN_MONTHLY_RATE = 1e-14
"""Stands in for a rate of 0, at which the annuity's formulas are 0 / 0."""
_MAX_SECANT_STEPS = 40
_STEP_TOLERANCE = 1e-7
"""The secant method converges superlinearly, so the error after such a step is far smaller."""


class LoanValue(NamedTuple):
    """Present values for each loan, per unit of its amount."""

    pd: Floats
    """Within the term."""
    expected_profit: Floats
    expected_loss: Floats
    default_profit: Floats
    """The part of `expected_profit` that comes from outcomes in which the loan defaults."""


class CashFlows:
    """The discounted probabilities of each payment, which do not depend on the interest rate."""

    def __init__(
        self,
        cumulative_pd: Floats,
        cumulative_prepayment: Floats,
        terms: Ints,
        lgd: Floats,
        discount_rate: Floats,
        cost: Floats,
    ) -> None:
        """`cost` is per unit of the amount. The curves may continue beyond `terms`."""
        month_count = int(terms.max(initial=1))
        months = np.arange(month_count + 1.0)[:, None]
        self._negative_terms, self._outlay, self._lgd = -terms.astype(np.float64), 1 + cost, lgd
        self._months_from_end = np.minimum(months[:-1] + self._negative_terms, 0)
        self._pd = cumulative_pd[terms, np.arange(len(terms))]
        default, prepayment = (
            cumulative_pd[: month_count + 1],
            cumulative_prepayment[: month_count + 1],
        )
        discount = np.exp(months[1:] * -np.log1p(discount_rate / 12))
        discount *= self._months_from_end < 0
        self._instalments = _sum_months(discount * (1 - default[1:] - prepayment[:-1]))
        self._instalments_before_default = _sum_months(discount * (self._pd - default[1:]))
        # Row t of these multiplies the scheduled balance after month t.
        self._defaulted = discount * (default[1:] - default[:-1])
        self._recovered = self._defaulted * (1 - lgd)
        self._recovered[1:] += discount[:-1] * (prepayment[1:-1] - prepayment[:-2])

    def compute_value(self, annual_rate: Floats) -> LoanValue:
        instalment, balances = self._compute_schedule(annual_rate / 12)
        defaulted_balance = _sum_months(self._defaulted * balances)
        default_profit = (
            instalment * self._instalments_before_default
            + (1 - self._lgd) * defaulted_balance
            - self._outlay * self._pd
        )
        profit = self._compute_profit(instalment, balances)
        return LoanValue(self._pd, profit, self._lgd * defaulted_balance, default_profit)

    def find_break_even_rate(self, annual_rate: Floats, expected_profit: Floats) -> Floats:
        """Return the annual rate at which expected profit is 0, given its value at one rate.

        Each loan takes its own number of secant steps, so its result does not depend on the others.
        """
        rate, profit = annual_rate / 12, expected_profit
        # Profit rises by about the mean balance for each month in which an instalment is paid.
        step = -profit / (0.7 * self._instalments + 1e-12)
        for _ in range(_MAX_SECANT_STEPS):
            step = np.maximum(step, -rate)
            rate, is_moving = rate + step, abs(step) > _STEP_TOLERANCE * (0.1 + rate)
            if not np.count_nonzero(is_moving):
                break
            previous_profit, profit = profit, self._compute_profit(*self._compute_schedule(rate))
            is_moving &= profit != previous_profit
            step = np.divide(
                step * profit, previous_profit - profit, np.zeros(len(step)), where=is_moving
            )
        return 12 * rate

    def _compute_schedule(self, monthly_rate: Floats) -> tuple[Floats, Floats]:
        """Return the instalment, and the balance after each month but the last."""
        monthly_rate = np.maximum(monthly_rate, _MIN_MONTHLY_RATE)
        log_growth = np.log1p(monthly_rate)
        scale = 1 / np.expm1(self._negative_terms * log_growth)
        return -monthly_rate * scale, np.expm1(self._months_from_end * log_growth) * scale

    def _compute_profit(self, instalment: Floats, balances: Floats) -> Floats:
        return (
            instalment * self._instalments + _sum_months(self._recovered * balances) - self._outlay
        )


def iter_cash_flows(
    term_scorer: TermScorer, coded: Floats, log_odds: Floats, loans: Mapping[str, Floats]
) -> Iterator[tuple[Ints, CashFlows]]:
    """Yield row indices and their cash flows, in bounded memory.

    `loans` has the pricing's keys. Its `term_months` must equal the model's term field, if any.
    """
    terms = loans["term_months"].astype(np.intp)
    cost = loans["cost"] / loans["amount"] if "cost" in loans else np.zeros(len(terms))
    field_terms = terms if term_scorer.structure.term else None
    for rows, curves in term_scorer.iter_curves(coded, log_odds, field_terms):
        values = (x[rows] for x in (loans["lgd"], loans["discount_rate"], cost))
        yield rows, CashFlows(curves.default, curves.prepayment, terms[rows], *values)


def _sum_months(values: Floats) -> Floats:
    """Sum in order of month. numpy would sum a single column pairwise, which rounds differently."""
    total: Floats = np.add.reduce(values) if values.shape[1] > 1 else np.add.accumulate(values)[-1]
    return total
