"""Fit a model's term structure, and anchor its log-odds to the horizon."""

import numpy as np
from scipy.optimize import brentq

from pdscore.model_store.pipeline import Calibrator
from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import CategoryField
from pdscore.scoring.model import Model, TermField, TermStructure
from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.target import Event
from pdscore.scoring.term_structure import TermScorer, clip_score, read_terms
from pdscore.scoring.values import Floats
from pdscore.training.data.dataset import Dataset
from pdscore.training.fitting.hazards import (
    MIN_EVENTS,
    MIN_LOANS_AT_RISK,
    HazardData,
    count_observed_months,
    select_age_knots,
)
from pdscore.training.io.terms import parse_term

MAX_ANCHOR_ROWS = 20_000
_MAX_COMMON_TERMS = 5
_MIN_SLOPE = 0.05


def validate_horizon(dataset: Dataset, term_name: str | None, horizon_months: int) -> None:
    """Raise `DataError` unless enough loans show what happens within `horizon_months`."""
    target, term = dataset.outcomes.target, _describe_term(dataset, term_name)
    observed_months = count_observed_months(target)
    if observed_months < min(horizon_months, term.median if term else horizon_months):
        raise DataError(
            f"Fewer than {MIN_LOANS_AT_RISK} training loans were observed for the horizon of "
            f"{horizon_months} months; that many reached {observed_months}. Give a shorter "
            "--horizon-months, or check the durations and --as-of."
        )
    if (default_count := int(target.censor(horizon_months).defaults.sum())) < MIN_EVENTS:
        raise DataError(
            f"Only {default_count} training loans defaulted within the horizon of {horizon_months} "
            f"months, and at least {MIN_EVENTS} must. Give a longer --horizon-months."
        )


def fit_term_structure(
    model: Model,
    prepayment_model: Model | None,
    dataset: Dataset,
    log_odds: Floats,
    term_name: str | None,
) -> tuple[TermStructure, Calibrator]:
    """Fit the hazards, and the line from `model`'s log-odds to those at its horizon.

    Args:
        model: The risk score, with `horizon_months` set.
        prepayment_model: The prepayment score on the same fields, if any.
        dataset: The training loans, with exactly the fields of `model`.
        log_odds: Each loan's risk score, out of fold where possible.
        term_name: The field that holds the term, if any.

    Returns:
        The term structure of the model that the line gives, and the line.
    """
    target, term = dataset.outcomes.target, _describe_term(dataset, term_name)
    prepayment_score = np.zeros(len(dataset))
    if prepayment_model:
        prepayment_score = np.nan_to_num(Scorer(prepayment_model).score(dataset.coded).log_odds)
    data = HazardData(
        dataset.outcomes,
        clip_score(log_odds - model.baseline),
        clip_score(prepayment_score),
        read_terms(term, dataset.fields, dataset.coded),
        term,
        select_age_knots(target),
    )
    structure = TermStructure(
        age_knots=data.age_knots,
        default=data.fit_hazard(Event.DEFAULT),
        prepayment=data.fit_hazard(Event.PREPAID)
        if np.any(target.event == Event.PREPAID)
        else None,
        score_scale=1.0,
        prepayment_curves=prepayment_model.curves if prepayment_model else (),
        term=term,
        observed_months=count_observed_months(target),
    )
    model = model.model_copy(update={"term_structure": structure})
    line = _fit_anchor(model, dataset.sample(MAX_ANCHOR_ROWS))
    return structure.model_copy(update={"score_scale": 1 / line.slope}), line


def _fit_anchor(model: Model, sample: Dataset) -> Calibrator:
    score = Scorer(model).score(sample.coded).log_odds
    pd = TermScorer(model).predict_unanchored_pd(sample.coded, score)
    return fit_anchor_line(score, pd, sample.outcomes.loan_weights)


def fit_anchor_line(
    score: Floats, pd: Floats, weights: Floats, slope: float | None = None
) -> Calibrator:
    """Fit a line in `score` to the log-odds of `pd`, at the same mean PD. `slope` may be fixed."""
    pd = pd.clip(1e-12, 1 - 1e-12)
    covariance = np.cov(score, logit(pd), aweights=weights * pd * (1 - pd))
    slope = slope or max(covariance[0, 1] / (covariance[0, 0] + 1e-12), _MIN_SLOPE)
    intercept = brentq(lambda shift: weights @ (sigmoid(slope * score + shift) - pd), -200, 200)
    return Calibrator(slope=slope, intercept=intercept)


def _describe_term(dataset: Dataset, name: str | None) -> TermField | None:
    field = next((field for field in dataset.fields if field.name == name), None)
    if field is None:
        return None
    levels = field.levels if isinstance(field, CategoryField) else ()
    term = TermField(
        name=field.name, median=1, training_range=(1, 1), level_months=[*map(parse_term, levels)]
    )
    terms = read_terms(term, dataset.fields, dataset.coded)
    low, median, high = np.quantile(terms, [0, 0.5, 1], method="lower").tolist()
    values, counts = np.unique(terms, return_counts=True)
    common_terms = tuple(
        sorted(values[np.argsort(-counts, kind="stable")[:_MAX_COMMON_TERMS]].tolist())
    )
    return term.model_copy(
        update={"median": median, "training_range": (low, high), "common_terms": common_terms}
    )
