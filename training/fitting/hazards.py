"""Learn from durations: the rows on which a risk score is fitted, and the monthly hazards."""

from dataclasses import dataclass

import numpy as np

from pdscore.scoring.model import Hazard, TermField
from pdscore.scoring.odds import logit
from pdscore.scoring.target import Event, Target
from pdscore.scoring.term_structure import build_term_covariates, compute_log_age
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.dataset import Dataset, Outcomes, create_generator
from pdscore.training.fitting.logistic import DenseMatrix, RidgeLogistic, solve

MIN_EVENTS = 10
MIN_LOANS_AT_RISK = 30
_EXPOSURE_WEIGHT = 10.0
"""Logistic regression approaches the efficient Poisson fit as the exposure rows' weight grows."""
_AGE_KNOTS = (1, 2, 3, 4, 6, 9, 12, 18, 24, 30, 36, 48, 60, 84, 120, 180, 240, 360)
_MIN_LATER_DEFAULTS = 20
_MAX_SAMPLED_MONTHS = 150_000
"""The maximum loan-months with an event, and without one, in a hazard regression."""

# Prior standard deviations of the weights.
_EARLY_STEP_PRIOR, _STEP_PRIOR = 2.0, 0.5
"""Of a random walk's change in log-odds per unit of ln(age). Hazards rise steeply at first."""
_EARLY_MONTHS = 6
_SCORE_PRIOR, _FADING_PRIOR = 1.0, 0.25
_TERM_PRIORS = (0.5, 0.5, 0.5, 1.5)


def compute_exposure(outcomes: Outcomes, event: Event, horizon_months: int = 0) -> Floats:
    """Return each loan's expected number of `event`s under the pooled monthly hazards.

    Up to `horizon_months`, a loan that ended otherwise stays at risk with Fine and Gray's censoring
    weights. A score fitted to this exposure then ranks the cumulative incidence at the horizon.
    """
    target, weights = outcomes.target, outcomes.loan_weights
    assert target.duration is not None
    has_ended = (target.event != Event.CENSORED) & (target.event != event)
    uncensored = target.estimate_uncensored(weights)
    months = np.arange(len(uncensored))
    is_retained = months <= horizon_months
    ended = target.sum_by_month(weights * has_ended) / uncensored
    retained = (ended.cumsum() - ended) * uncensored * is_retained
    at_risk = target.sum_at_risk(weights) + retained
    hazards = target.sum_by_month(weights * (target.event == event)) / at_risk
    retained_hazards = (hazards * uncensored * is_retained).cumsum()
    after_end = (retained_hazards[-1] - retained_hazards) / uncensored
    exposure: Floats = hazards.cumsum()[target.duration] + has_ended * after_end[target.duration]
    return exposure.clip(1e-6 * exposure.mean())


def build_risk_rows(dataset: Dataset, event: Event, exposure: Floats) -> Dataset:
    """Return a negative row for each loan, weighted by `exposure`, then a positive for each event.

    A logistic fit to them estimates log hazard ratios, at a cost that does not grow with durations.
    """
    outcomes, loan_count = dataset.outcomes, len(dataset)
    rows: Ints = np.r_[np.arange(loan_count), np.flatnonzero(outcomes.target.event == event)]
    weights = outcomes.loan_weights[rows]
    weights[:loan_count] *= _EXPOSURE_WEIGHT * exposure
    groups = rows if outcomes.groups is None else outcomes.groups[rows]
    fit_only = None if outcomes.fit_only is None else outcomes.fit_only[rows]
    is_event = np.arange(len(rows)) >= loan_count
    risk_outcomes = Outcomes(is_event, weights, groups=groups, fit_only=fit_only)
    return Dataset(dataset.fields, dataset.coded.take(rows, axis=1), risk_outcomes)


def count_observed_months(target: Target) -> int:
    """Return the last month that at least `MIN_LOANS_AT_RISK` loans reached."""
    return int(np.count_nonzero(target.sum_at_risk(np.ones(len(target)))[1:] >= MIN_LOANS_AT_RISK))


def select_age_knots(target: Target) -> tuple[int, ...]:
    """Return the knots that enough defaults followed. The last sets every later month's level.

    Defaults expected at the pooled hazard count too, so that a hazard can fall to nearly 0.
    """
    later_defaults = target.sum_at_risk(target.defaults.astype(np.float64))[1:]
    later_months = target.sum_at_risk(np.ones(len(target.defaults)))[:0:-1].cumsum()[::-1]
    later_defaults = np.maximum(later_defaults, later_months * later_defaults[0] / later_months[0])
    last_month = max(int(np.sum(later_defaults >= _MIN_LATER_DEFAULTS)), 1)
    return tuple(knot for knot in _AGE_KNOTS if knot <= last_month)


@dataclass(frozen=True)
class HazardData:
    """The per-loan inputs of both hazard regressions."""

    outcomes: Outcomes
    default_score: Floats
    prepayment_score: Floats
    terms: Ints
    term: TermField | None
    age_knots: tuple[int, ...]

    def fit_hazard(self, event: Event) -> Hazard:
        """Regress `event` on age, both scores and the term, over a sample of loan-months."""
        rows, ages, is_event, weights = self._sample_loan_months(event)
        log_age, log_knots = compute_log_age(ages, self.age_knots), np.log(self.age_knots)
        mean_log_age = np.average(log_age[is_event], weights=weights[is_event])
        columns, priors = [np.ones(len(rows))], [1.0]
        for start, end, knot in zip(log_knots, log_knots[1:], self.age_knots[1:], strict=False):
            columns.append(((log_age - start) / (end - start)).clip(0, 1))
            step_prior = _EARLY_STEP_PRIOR if knot <= _EARLY_MONTHS else _STEP_PRIOR
            priors.append(step_prior * np.sqrt(end - start))
        for score in (self.default_score[rows], self.prepayment_score[rows]):
            columns += [score, score * (log_age - mean_log_age)]
            priors += [_SCORE_PRIOR, _FADING_PRIOR]
        if self.term:
            columns += build_term_covariates(ages, self.terms[rows], self.term)
            priors += _TERM_PRIORS
        design = np.stack(columns)
        design *= np.array(priors)[:, None]
        start = np.zeros(len(priors))
        start[0] = logit(np.average(is_event, weights=weights))
        problem = RidgeLogistic(DenseMatrix(design), is_event, weights, penalty=1.0)
        steps, score_weights, term_weights = np.split(
            solve(problem, start, tolerance=1e-4) * priors, len(log_knots) + np.array([0, 4])
        )
        default_score, prepayment_score = (
            (slope - fading * mean_log_age, fading) for slope, fading in score_weights.reshape(2, 2)
        )
        return Hazard(
            age_log_odds=steps.cumsum().tolist(),
            default_score=default_score,
            prepayment_score=prepayment_score,
            term_weights=term_weights.tolist(),
        )

    def _sample_loan_months(self, event: Event) -> tuple[Ints, Ints, Bools, Floats]:
        """Return the loan, age, outcome and weight of loan-months, sampled by age and outcome."""
        target = self.outcomes.target
        assert target.duration is not None
        has_event = target.event == event
        # The last month in which each loan was at risk and had no `event`.
        last_month = target.duration - (has_event | target.defaults)
        if event == Event.PREPAID:
            last_month = np.minimum(last_month, self.terms - 1)
        generator, oldest_first = create_generator("loan-months"), np.argsort(-last_month)
        counts = np.bincount(last_month)[::-1].cumsum()[::-1][1:]
        strata = [(np.flatnonzero(has_event), 0, _MAX_SAMPLED_MONTHS)]
        limits = np.ceil(_MAX_SAMPLED_MONTHS * counts**0.5 / np.sum(counts**0.5)).astype(np.intp)
        for age, (count, limit) in enumerate(zip(counts, limits, strict=True), 1):
            strata.append((oldest_first[:count], age, limit))
        samples = []
        for population, age, limit in strata:
            rows = generator.choice(population, min(len(population), limit), replace=False)
            ages = np.full(len(rows), age) if age else target.duration[rows]
            weights = np.full(len(rows), len(population) / len(rows))
            samples.append((rows, ages, np.full(len(rows), not age), weights))
        rows, ages, is_event, weights = map(np.concatenate, zip(*samples, strict=True))
        loan_weights = self.outcomes.loan_weights
        return rows, ages, is_event, weights * loan_weights[rows] / loan_weights[has_event].mean()
