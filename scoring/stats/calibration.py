"""Calibration statistics, which compare PDs with observed default rates.

Jeffreys' test and concentration follow the ECB's instructions for reporting validation (2019).
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.stats.estimate import Estimate, compute_design_effect, compute_variance
from pdscore.scoring.stats.histogram import ScoreHistogram
from pdscore.scoring.values import Bools, Floats, Ints

_MIN_VARIANCE = 1e-12
_MIN_LEVERAGE_COMPLEMENT = 0.05


@dataclass(frozen=True)
class DefaultRate:
    """An observed default rate and mean PD, with Jeffreys' interval and test.

    Weights and groups enter through effective sizes: the numbers of independent, unweighted loans
    that would give the same linearised variance. Without either, both are the number of loans.
    """

    loans: float
    """A count, or a sum of weights; as is `defaults`."""
    defaults: float
    mean_pd: float
    effective_loans: float
    """The effective size for the default rate's interval."""
    effective_loans_for_test: float
    """The effective size for the rate's gap from the mean PD, itself an estimate under weights."""

    @property
    def rate(self) -> float:
        return self.defaults / self.loans

    def compute_interval(self, confidence: float = 0.95) -> tuple[float, float]:
        return compute_jeffreys_interval(
            self.effective_loans, self.effective_loans * self.rate, confidence
        )

    def compute_p_too_low(self, tolerance: float = 1.0) -> float:
        """Return the p-value for default odds above `tolerance` times the PD's odds."""
        pd = float(sigmoid(logit(self.mean_pd) + math.log(tolerance)))
        loans = self.effective_loans_for_test
        return compute_jeffreys_p_value(loans, loans * self.rate, pd)

    def compute_p_too_high(self, tolerance: float = 1.0) -> float:
        """Return the p-value for PD odds above `tolerance` times the default odds."""
        return 1 - self.compute_p_too_low(1 / tolerance)


def compute_histogram_rates(
    histogram: ScoreHistogram, bins: Ints, bin_count: int, effect: float = 1.0
) -> list[DefaultRate]:
    """Return the default rate in each of `bin_count` bins, under the design effect `effect`."""
    return _compute_rates(histogram.pd, histogram.sums, bins, np.full((bin_count, 2), effect))


def compute_row_rates(
    pd: Floats,
    defaults: Bools,
    weights: Floats | None,
    groups: Ints | None,
    bins: Ints,
    bin_count: int,
) -> list[DefaultRate]:
    """Return the default rate in each of `bin_count` bins of rows, with per-bin design effects."""
    weights = np.ones(len(pd)) if weights is None else weights
    effects = np.ones((bin_count, 2))
    if groups is not None:
        # A bin with one outcome cannot estimate correlation, so it keeps the overall effects.
        effects[:] = _compute_design_effects(pd, defaults, weights, groups)
        ends = np.cumsum(np.bincount(bins, minlength=bin_count))
        for index, rows in enumerate(np.split(np.argsort(bins, kind="stable"), ends[:-1])):
            if 0 < defaults[rows].sum() < len(rows):
                bin_groups = np.unique(groups[rows], return_inverse=True)[1]
                effects[index] = _compute_design_effects(
                    pd[rows], defaults[rows], weights[rows], bin_groups
                )
    sums = (weights * ~defaults, weights * defaults)
    return _compute_rates(pd, (*sums, *(values * weights for values in sums)), bins, effects)


def _compute_design_effects(
    pd: Floats, defaults: Bools, weights: Floats, groups: Ints
) -> tuple[float, float]:
    """Return the design effects of the default rate, and of its gap from the mean PD."""
    rate = np.average(defaults, weights=weights)
    # Scaled to the observed rate, or PDs that are all too low would be mistaken for correlation.
    expected = pd * rate / np.average(pd, weights=weights)
    rate_effect, gap_effect = (
        compute_design_effect(weights * (defaults - e), groups) for e in (rate, expected)
    )
    return rate_effect, gap_effect


def _compute_rates(
    pd: Floats, sums: tuple[Floats, ...], bins: Ints, effects: Floats
) -> list[DefaultRate]:
    """Return each bin's default rate from `sums`, as in `ScoreHistogram.sums`."""

    def sum_by_bin(values: Floats) -> Floats:
        return np.bincount(bins, values, len(effects)).astype(np.float64)

    def divide(numerator: Floats, denominator: Floats) -> Floats:
        return numerator / np.where(denominator > 0, denominator, 1.0)

    goods, defaults, goods_squared, defaults_squared = binned = [
        sum_by_bin(values) for values in sums
    ]
    loans, score_loans = goods + defaults, sums[0] + sums[1]
    # An outcome's typical weight is Σ w² / Σ w. A small bin may contain no large weights,
    # so the dataset's typical weight, scaled to the bin's weights, is a lower bound.
    typical_good, typical_default = ScoreHistogram(np.zeros(len(loans)), *binned).typical_weights
    weight_scale = divide(
        goods_squared + defaults_squared, goods * typical_good + defaults * typical_default
    )
    good_weight = np.maximum(divide(goods_squared, goods), weight_scale * typical_good)
    default_weight = np.maximum(divide(defaults_squared, defaults), weight_scale * typical_default)
    # A loan with PD p adds p(1 − p) × ((1 − p) × default + p × good) to the variance.
    variances = score_loans * np.maximum(pd * (1 - pd), _MIN_VARIANCE)
    rates = (divide(defaults, loans), divide(sum_by_bin(variances * pd), sum_by_bin(variances)))
    effective = [
        divide(loans, (1 - p) * default_weight + p * good_weight) for p in rates
    ] / effects.T
    columns = (loans, defaults, divide(sum_by_bin(score_loans * pd), loans), *effective)
    return [DefaultRate(*row) for row in np.column_stack(columns).tolist()]


def compute_log_loss(
    log_odds: Floats, defaults: Bools | Floats, weights: Floats | None = None
) -> float:
    """Return the mean log-loss. `defaults` may be bin default rates, with sizes as `weights`."""
    return float(np.average(compute_log_losses(log_odds, defaults), weights=weights))


def compute_log_losses(log_odds: Floats, defaults: Bools | Floats) -> Floats:
    """Return each loan's log-loss."""
    softplus = np.maximum(log_odds, 0.0) + np.log1p(np.exp(-np.abs(log_odds)))
    losses: Floats = softplus - defaults * log_odds
    return losses


def compute_brier_score(histogram: ScoreHistogram) -> float:
    """Return the mean squared difference between PD and outcome."""
    errors = histogram.goods * histogram.pd**2 + histogram.defaults * (1 - histogram.pd) ** 2
    return float(errors.sum() / histogram.loans.sum())


def estimate_calibration_slope(histogram: ScoreHistogram) -> Estimate | None:
    """Estimate the slope of a logistic regression of the outcome on the log-odds.

    A slope below 1 means overconfidence. Return None if the scores are constant or separate the
    outcomes.
    """
    if not (fit := _fit_calibration(histogram)):
        return None
    slope, pd, sensitivity, _ = fit
    return Estimate(slope, histogram.compute_variance(pd * sensitivity, (1 - pd) * sensitivity))


def estimate_row_slope(
    log_odds: Floats, defaults: Bools, weights: Floats | None, groups: Ints | None
) -> Estimate | None:
    """Estimate the calibration slope of rows, with the jackknife sandwich variance (HC3).

    The HC0 variance is too small when a few heavily weighted rows have high leverage.
    """
    if not (fit := _fit_calibration(ScoreHistogram.from_rows(log_odds, defaults, weights))):
        return None
    _, entry = np.unique(log_odds, return_inverse=True)
    pd, sensitivity, leverage = (values[entry] for values in fit[1:])
    row_weights = 1.0 if weights is None else weights
    influence = (
        row_weights
        * (defaults - pd)
        * sensitivity
        / np.maximum(1 - row_weights * leverage, _MIN_LEVERAGE_COMPLEMENT)
    )
    return Estimate(fit[0], compute_variance(influence, groups))


def _fit_calibration(histogram: ScoreHistogram) -> tuple[float, Floats, Floats, Floats] | None:
    """Return the slope and, per score, the fitted PD, the slope's sensitivity and leverage."""
    goods, defaults = (
        histogram.log_odds[histogram.goods > 0],
        histogram.log_odds[histogram.defaults > 0],
    )
    if not histogram.has_both_outcomes or goods[-1] <= defaults[0] or defaults[-1] <= goods[0]:
        return None
    centred = histogram.log_odds - np.average(histogram.log_odds, weights=histogram.loans)
    spread = math.sqrt(np.average(centred**2, weights=histogram.loans))
    terms = np.stack([np.ones(len(centred)), centred / spread])
    coefficients, hessian = _fit_line(histogram, terms)
    pd, solved = sigmoid(coefficients @ terms), np.linalg.pinv(hessian) @ terms
    leverage = pd * (1 - pd) * (solved * terms).sum(axis=0)
    return float(coefficients[1] / spread), pd, solved[1] / spread, leverage


def _fit_line(histogram: ScoreHistogram, terms: Floats) -> tuple[Floats, Floats]:
    """Fit by damped Newton steps. Return the coefficients and the last Hessian."""
    coefficients = np.array([math.log(histogram.defaults.sum() / histogram.goods.sum()), 0.0])
    for _ in range(200):
        pd = sigmoid(coefficients @ terms)
        hessian = (terms * (histogram.loans * pd * (1 - pd))) @ terms.T
        step = np.linalg.pinv(hessian) @ (terms @ (histogram.defaults - histogram.loans * pd))
        size = np.abs(step).max()
        coefficients += step / max(1.0, size)
        if size < 1e-9:
            break
    return coefficients, hessian


def compute_jeffreys_p_value(loans: float, defaults: float, pd: float) -> float:
    """Return the p-value of Jeffreys' test, which is small if `pd` is too low."""
    from scipy.special import betainc

    return float(betainc(defaults + 0.5, loans - defaults + 0.5, pd))


def compute_jeffreys_interval(
    loans: float, defaults: float, confidence: float = 0.95
) -> tuple[float, float]:
    """Return Jeffreys' interval for a default rate."""
    from scipy.special import betaincinv

    tail = (1 - confidence) / 2
    low, high = betaincinv(defaults + 0.5, loans - defaults + 0.5, [tail, 1 - tail])
    return float(low) if defaults else 0.0, float(high) if defaults < loans else 1.0


def compute_concentration(loans_by_grade: ArrayLike) -> tuple[float, float]:
    """Return the coefficient of variation and the Herfindahl index (0 uniform, 1 one grade)."""
    loans = np.asarray(loans_by_grade, np.float64)
    grades = len(loans)
    variation = math.sqrt(grades * np.square(loans / loans.sum() - 1 / grades).sum())
    if grades == 1:
        return variation, 1.0
    return variation, 1 + math.log((variation**2 + 1) / grades) / math.log(grades)


def compute_excess_p_value(count: float, size: float, rate: float, reference_size: float) -> float:
    """Return the Jeffreys p-value of `count / size` exceeding `rate`.

    `rate` is itself estimated from `reference_size` rows, so the sample is shrunk to the size whose
    variance equals that of both samples combined.
    """
    shrinkage = reference_size / (size + reference_size)
    return compute_jeffreys_p_value(size * shrinkage, count * shrinkage, rate)
