"""Estimates from censored loans."""

import numpy as np

from pdscore.scoring.target import Event, Target
from pdscore.scoring.values import Floats

_MIN_COMPLETE_LOANS = 10
_CENSORING_QUANTILE = 0.99


def can_estimate_at(target: Target, months: int | None) -> bool:
    """Return whether censoring weights can estimate the outcomes within `months`.

    The censored loans must be represented by enough loans that reached `months`, or that were
    repaid at a term which those had not reached. Otherwise only early exits have a known outcome.
    """
    if target.duration is None or months is None:
        return True
    censored_months = target.duration[~target.is_known_at(months)]
    if not len(censored_months):
        return True
    outlasts_censored = target.duration > np.quantile(censored_months, _CENSORING_QUANTILE)
    is_complete = (target.duration >= months) | (outlasts_censored & (target.event == Event.REPAID))
    return bool(is_complete.sum() >= min(_MIN_COMPLETE_LOANS, len(censored_months)))


def estimate_cumulative_incidence(target: Target, weights: Floats) -> Floats:
    """Return the Aalen–Johansen curves of default and of prepayment, by month from 0."""
    at_risk = target.sum_at_risk(weights)
    exit_rates = target.sum_by_month(weights * (target.event != Event.CENSORED)) / at_risk
    survival = np.r_[1.0, np.cumprod(1 - exit_rates)[:-1]]
    events = (Event.DEFAULT, Event.PREPAID)
    counts = [target.sum_by_month(weights * (target.event == event)) for event in events]
    curves: Floats = np.cumsum(survival * counts / at_risk, axis=1)
    return curves
