"""Refits the level of a term structure's hazards to loans of any age.

Each is a logistic regression on loan-months, with the model's own monthly log-odds as the offset.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pdscore.model_store.pipeline import Calibrator
from pdscore.scoring.model import Hazard, Model, TermStructure
from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.target import Event
from pdscore.scoring.term_structure import (
    MIN_SURVIVAL,
    Curves,
    TermScorer,
    clip_score,
    compute_log_age,
)
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.dataset import Dataset, create_generator
from pdscore.training.evaluation.assess import EvaluationRows
from pdscore.training.fitting.logistic import DenseMatrix, RidgeLogistic, solve
from pdscore.training.fitting.term_structure import MAX_ANCHOR_ROWS, fit_anchor_line
from pdscore.training.recalibration.change_points import EventSeries

_MAX_SAMPLED_MONTHS = 500_000
"""The most loan-months without an event in a regression."""
_MIN_PREPAYMENTS = 25
_SLOPE_PRIOR_STD = 0.25
_MAX_SLOPE_STD = 0.1
"""The slope is refitted only if its standard error is at most this."""
_MIN_SLOPE = 0.05
_MIN_HAZARD = 1e-12


@dataclass(frozen=True)
class LoanMonths:
    """A sample of the months in which loans were at risk of one event."""

    rows: Ints
    ages: Ints
    has_event: Bools
    weights: Floats
    log_odds: Floats
    """Of the event, under the model."""

    def to_event_series(self, vintages: Ints) -> list[EventSeries]:
        """Return the events by vintage and by calendar month, given each loan's month."""
        start = vintages[self.rows]
        counts = self.weights * self.has_event, self.weights * sigmoid(self.log_odds)
        return [EventSeries(start, periods, *counts) for periods in (start, start + self.ages - 1)]

    def fit_level(self, score_term: Floats | None = None) -> tuple[Floats, Floats]:
        """Return the shift in log-odds and any weight of `score_term`, with standard errors."""
        columns = [np.ones(len(self.rows)), *([] if score_term is None else [score_term])]
        design = DenseMatrix(np.stack(columns))
        problem = RidgeLogistic(
            design, self.has_event, self.weights, _SLOPE_PRIOR_STD**-2, offset=self.log_odds
        )
        coefficients = solve(problem, np.zeros(len(columns)), tolerance=1e-8)
        hessian = problem.compute_hessian(design.multiply(coefficients) + self.log_odds)
        return coefficients, np.linalg.inv(hessian + 1e-9 * np.eye(len(columns))).diagonal() ** 0.5


@dataclass(frozen=True)
class HazardFit:
    structure: TermStructure
    """With the new hazards, and the parent's `score_scale`."""
    line: Calibrator
    """From the parent's log-odds at the horizon to those of the new hazards."""
    notes: tuple[str, ...]


def sample_loan_months(model: Model, rows: EvaluationRows) -> list[LoanMonths]:
    """Return the loan-months at risk of default, then those of prepayment if `model` has it."""
    outcomes, generator = rows.scored.outcomes, create_generator("recalibration")
    duration, loan_events = outcomes.target.duration, outcomes.target.event
    assert duration is not None
    assert model.term_structure
    events = [Event.DEFAULT, *([Event.PREPAID] if model.term_structure.prepayment else [])]
    fraction = min(_MAX_SAMPLED_MONTHS / duration.sum(), 1.0)
    # In units of a typical default's weight, on which the standard errors depend.
    loan_weights = outcomes.loan_weights
    if outcomes.defaults.any():
        loan_weights = loan_weights / loan_weights[outcomes.defaults].mean()
    chunks: list[list[tuple[Ints, Ints, Bools, Floats, Floats]]] = [[] for _ in events]
    for indices, curves in TermScorer(model).iter_curves(rows.coded, rows.scored.log_odds):
        hazards = _compute_hazards(curves)
        ages = np.arange(1, len(curves.default))[:, None]
        is_at_risk = ages <= np.minimum(duration[indices], curves.terms)
        for event, hazard, samples in zip(events, hazards, chunks, strict=False):
            has_event = (ages == duration[indices]) & (loan_events[indices] == event)
            is_sampled = is_at_risk & (has_event | (generator.random(hazard.shape) < fraction))
            months, columns = np.nonzero(is_sampled)
            loans, is_event = indices[columns], has_event[is_sampled]
            weights = loan_weights[loans] / np.where(is_event, 1, fraction)
            log_odds = logit(hazard[is_sampled].clip(_MIN_HAZARD, 1 - _MIN_HAZARD))
            samples.append((loans, months + 1, is_event, weights, log_odds))
            # A default's month, and the last month of the term, are not at risk of prepayment.
            is_at_risk &= ~has_event & (ages < curves.terms)
    return [LoanMonths(*map(np.concatenate, zip(*x, strict=True))) for x in chunks]


def fit_hazard_levels(model: Model, loans: Dataset, *, level_only: bool) -> HazardFit:
    """Fit both hazards' levels to `loans`, and the risk score's slope if they identify it."""
    structure, rows = model.term_structure, EvaluationRows.from_dataset(model, loans)
    assert structure
    defaults, *prepayments = sample_loan_months(model, rows)
    (shift,), _ = defaults.fit_level()
    slope, notes = 1.0, []
    if not level_only:
        score_term = _compute_score_term(model, rows.scored.log_odds[defaults.rows], defaults.ages)
        (sloped_shift, change), (_, error) = defaults.fit_level(score_term)
        if error <= _MAX_SLOPE_STD and 1 + change > _MIN_SLOPE:
            shift, slope = sloped_shift, 1 + change
        else:
            notes.append("The slope is kept, since these loans do not identify a positive one.")
    prepayment_shift, prepayment_count = 0.0, np.sum(loans.outcomes.target.event == Event.PREPAID)
    if prepayments and prepayment_count >= _MIN_PREPAYMENTS:
        (prepayment_shift,), _ = prepayments[0].fit_level()
    elif prepayments:
        notes.append(f"Prepayment is kept, since under {_MIN_PREPAYMENTS} loans were prepaid.")
    elif prepayment_count:
        notes.append(
            "The model has no prepayment hazard, so prepaid loans are censored, which overstates "
            "later PDs. Training again would add one."
        )
    notes.insert(
        0,
        f"The monthly odds of default are multiplied by {np.exp(shift):.2f} at the mean score"
        + (f", and those of prepayment by {np.exp(prepayment_shift):.2f}" * bool(prepayment_shift))
        + f". That is fitted to months 1 to {defaults.ages.max()}, and applied to all.",
    )

    sample = EvaluationRows.from_dataset(model, loans.sample(MAX_ANCHOR_ROWS))
    pd = np.empty(len(sample.scored))
    for indices, values in _iter_horizon_pds(model, sample, shift, slope, prepayment_shift):
        pd[indices] = values
    line = fit_anchor_line(
        sample.scored.log_odds, pd, sample.scored.outcomes.loan_weights, 1.0 if slope == 1 else None
    )
    hazards = {
        "default": _shift_hazard(structure.default, shift, slope),
        "prepayment": structure.prepayment
        and _shift_hazard(structure.prepayment, prepayment_shift),
    }
    return HazardFit(structure.model_copy(update=hazards), line, tuple(notes))


def _compute_hazards(curves: Curves) -> tuple[Floats, Floats]:
    """Return the hazards from month 1: of default, and of prepayment if there is no default."""
    survival = np.maximum(1 - curves.default - curves.prepayment, MIN_SURVIVAL)[:-1]
    defaults, prepayments = (np.diff(x, axis=0) for x in (curves.default, curves.prepayment))
    return defaults / survival, prepayments / np.maximum(survival - defaults, MIN_SURVIVAL)


def _compute_score_term(model: Model, log_odds: Floats, ages: Ints) -> Floats:
    """Return the risk score's term in the monthly log-odds of default."""
    structure = model.term_structure
    assert structure
    weight, fading = structure.default.default_score
    score = clip_score((log_odds - model.baseline) * structure.score_scale)
    return score * (weight + fading * compute_log_age(ages, structure.age_knots))


def _iter_horizon_pds(
    model: Model, rows: EvaluationRows, shift: float, slope: float, prepayment_shift: float
) -> Iterator[tuple[Ints, Floats]]:
    """Yield row indices, and their PDs at the horizon once the hazards of `model` are changed."""
    log_odds = rows.scored.log_odds
    for indices, curves in TermScorer(model).iter_curves(rows.coded, log_odds):
        default, prepayment = (
            logit(hazard[: model.horizon_months].clip(_MIN_HAZARD, 1 - _MIN_HAZARD))
            for hazard in _compute_hazards(curves)
        )
        ages = np.arange(1, len(default) + 1)[:, None]
        score_term = _compute_score_term(model, log_odds[indices], ages)
        default_odds = np.exp(default + shift + (slope - 1) * score_term)
        survival = np.cumprod(sigmoid(-prepayment - prepayment_shift) / (1 + default_odds), axis=0)
        at_risk = np.vstack([np.ones(len(indices)), survival[:-1]])
        yield indices, np.sum(at_risk * default_odds / (1 + default_odds), axis=0)


def _shift_hazard(hazard: Hazard, shift: float, slope: float = 1.0) -> Hazard:
    return hazard.model_copy(
        update={
            "age_log_odds": tuple(float(value + shift) for value in hazard.age_log_odds),
            "default_score": tuple(float(slope * value) for value in hazard.default_score),
        }
    )
