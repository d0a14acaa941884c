"""The prepayment score: a second sum of curves, which shapes the term structure but not `pd`."""

from dataclasses import replace

import numpy as np

from pdscore.model_store.pipeline import Calibrator
from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.model import Model
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.target import Event
from pdscore.scoring.values import Floats, Ints
from pdscore.training.data.dataset import Dataset
from pdscore.training.fitting.candidate import fit_initial_candidate
from pdscore.training.fitting.collapse import collapse
from pdscore.training.fitting.hazards import build_risk_rows, compute_exposure
from pdscore.training.fitting.resample import scale_to_effective_size
from pdscore.training.settings import FitSettings

_MIN_PREPAYMENTS = 100
_MAX_FIT_ROWS, _MAX_SCREENING_ROWS = 50_000, 10_000
_MAX_ADDED_FIELDS = 3
_EFFECT_RANGE = (0.2, 1.5)
"""The standard deviation of log hazard at which a field is added. More suggests a leak."""
_MIN_Z_SCORE = 8.0
_QUANTILES = np.linspace(0, 1, 9)[1:-1]


def fit_prepayment_model(dataset: Dataset) -> Model | None:
    """Fit a curve to each field of `dataset`, or return None if it has too few prepayments."""
    sample = dataset.sample(_MAX_FIT_ROWS)
    if np.count_nonzero(sample.outcomes.target.event == Event.PREPAID) < _MIN_PREPAYMENTS:
        return None
    rows = build_risk_rows(sample, Event.PREPAID, compute_exposure(sample.outcomes, Event.PREPAID))
    fields = tuple(map(_remove_default_constraints, rows.fields))
    rows, settings = (
        scale_to_effective_size(replace(rows, fields=fields)),
        FitSettings(unknown="average"),
    )
    fit = fit_initial_candidate(rows, np.empty(0, np.intp), settings, 0)
    if len(fit.columns.names) < len(fields):
        return None
    identity = Calibrator(slope=1, intercept=0)
    model = collapse(fit.columns, {}, fit.coefficients, identity, sample, settings)
    return model.model_copy(update={"baseline": 0.0})


def _remove_default_constraints(field: Field) -> Field:
    """A direction and points are declared for default, and say nothing of prepayment."""
    constraints = field.constraints.model_copy(update={"points": {}})
    return field.model_copy(update={"direction": None, "constraints": constraints})


def find_prepayment_fields(candidates: Dataset, model: Model, max_count: int) -> list[str]:
    """Return the names of further fields that strongly affect prepayment, and so later PDs."""
    sample = candidates.sample(_MAX_SCREENING_ROWS)
    weights = sample.outcomes.loan_weights
    observed = weights * (sample.outcomes.target.event == Event.PREPAID)
    if max_count < 1 or np.count_nonzero(observed) < _MIN_PREPAYMENTS:
        return []
    scorer = Scorer(model)
    score = np.nan_to_num(scorer.score(sample.select(model.fields).coded).log_odds)
    expected = (
        weights * compute_exposure(sample.outcomes, Event.PREPAID) * np.exp(score.clip(-5, 5))
    )
    event_count = observed.sum() ** 2 / np.sum(observed**2)
    observed, expected = (values * event_count / values.sum() for values in (observed, expected))
    bins = {
        field.name: _assign_bins(field, values)
        for field, values in zip(sample.fields, sample.coded, strict=True)
        if field.name not in scorer.names
    }
    names: list[str] = []
    while bins and len(names) < min(_MAX_ADDED_FIELDS, max_count):
        effects = {name: _measure_effect(bins[name], observed, expected) for name in bins}
        name = max(effects, key=effects.__getitem__)
        if not effects[name]:
            break
        names.append(name)
        indices = bins.pop(name)
        ratios = (np.bincount(indices, observed) + 1) / (np.bincount(indices, expected) + 1)
        expected = expected * ratios[indices]
    return names


def _assign_bins(field: Field, values: Floats) -> Ints:
    values = np.nan_to_num(values, nan=np.finfo(np.float64).max)
    if not isinstance(field, CategoryField):
        values = (
            np.quantile(values, _QUANTILES, method="lower").searchsorted(values).astype(np.float64)
        )
    return np.unique(values, return_inverse=True)[1]


def _measure_effect(bins: Ints, observed: Floats, expected: Floats) -> float:
    """Estimate the standard deviation of log hazard across `bins`; 0 unless it is material."""
    observed, expected = (
        np.bincount(bins, values).astype(np.float64) for values in (observed, expected)
    )
    excess = np.sum((observed - expected) ** 2 / (expected + 1)) - len(expected)
    effect = float(np.sqrt(max(excess, 0) / expected.sum()))
    is_significant = excess > _MIN_Z_SCORE * np.sqrt(2 * len(expected))
    return effect if is_significant and _EFFECT_RANGE[0] <= effect <= _EFFECT_RANGE[1] else 0.0
