"""The affine map from raw to calibrated log-odds."""

import numpy as np

from pdscore.model_store.pipeline import Calibrator
from pdscore.scoring.odds import logit
from pdscore.scoring.values import Floats
from pdscore.training.data.dataset import Outcomes
from pdscore.training.fitting.logistic import DenseMatrix, RidgeLogistic, solve

_SLOPE_PRIOR_STD = 0.25
"""The standard deviation of the slope's prior, centred on 1. It matters only with few defaults."""
_MIN_SLOPE = 0.05
"""A slope below zero would invert the model."""
_MAX_MEDIAN_DISTANCE = 15.0
"""Log-odds further than this from the median are clipped."""


def fit_calibrator(
    raw_log_odds: Floats,
    outcomes: Outcomes,
    slope: float | None = None,
    offset: Floats | float = 0.0,
) -> Calibrator:
    """Fit an affine map to `raw_log_odds`, or only its intercept if `slope` is given.

    `offset` is added after the map. The rows must be out of sample, and neither resampled nor
    class-weighted.
    """
    raw_log_odds = _clip_outliers(raw_log_odds)
    centre = float(np.median(raw_log_odds))
    terms = np.stack([np.ones(len(raw_log_odds)), raw_log_odds - centre])

    def fit_coefficients(column_count: int, slope: float) -> Floats:
        problem = RidgeLogistic(
            DenseMatrix(terms[:column_count]),
            outcomes.defaults,
            outcomes.loan_weights,
            penalty=_SLOPE_PRIOR_STD**-2,
            offset=slope * terms[1] + offset,
        )
        return solve(problem, np.r_[logit(outcomes.rate), 0.0][:column_count], tolerance=1e-8)

    if slope is None:
        level, slope_change = fit_coefficients(2, 1.0)
        if 1 + slope_change > _MIN_SLOPE:
            return Calibrator(slope=1 + slope_change, intercept=level - (1 + slope_change) * centre)
        slope = _MIN_SLOPE
    (level,) = fit_coefficients(1, slope)
    return Calibrator(slope=slope, intercept=level - slope * centre)


def compute_calibrated_losses(raw_log_odds: Floats, outcomes: Outcomes) -> Floats:
    """Return each row's weighted log-loss after calibration, which removes resampling's shift."""
    calibrator = fit_calibrator(raw_log_odds, outcomes)
    negative_margins = np.where(outcomes.defaults, -1, 1) * (
        calibrator.slope * _clip_outliers(raw_log_odds) + calibrator.intercept
    )
    losses: Floats = outcomes.loan_weights * np.logaddexp(0.0, negative_margins)
    return losses


def _clip_outliers(raw_log_odds: Floats) -> Floats:
    """Clip outlying log-odds from the linear basis: a single one would flatten every PD."""
    centre = np.median(raw_log_odds)
    return raw_log_odds.clip(centre - _MAX_MEDIAN_DISTANCE, centre + _MAX_MEDIAN_DISTANCE)
