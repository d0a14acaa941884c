"""Discrimination statistics. Each requires loans of both outcomes.

The AUC's variance is that of DeLong, DeLong and Clarke-Pearson (1988).
"""

import math

import numpy as np

from pdscore.scoring.stats.estimate import Estimate, compute_variance
from pdscore.scoring.stats.histogram import ScoreHistogram
from pdscore.scoring.values import Bools, Floats, Ints


def compute_auc(scores: Floats, defaults: Bools, weights: Floats | None = None) -> float:
    """Return the probability that a default outscores a good loan, with ties counting half."""
    histogram = ScoreHistogram.from_rows(scores, defaults, weights)
    return float(np.average(_compute_fraction_below(histogram.goods), weights=histogram.defaults))


def estimate_auc(histogram: ScoreHistogram) -> Estimate:
    """Estimate the AUC of independent loans, with its variance."""
    value, good_influence, default_influence = _compute_placements(histogram)
    return Estimate(value, histogram.compute_variance(good_influence, default_influence))


def compute_auc_influence(
    scores: Floats, defaults: Bools, weights: Floats | None = None
) -> tuple[float, Floats]:
    """Return the AUC and each row's influence on it."""
    value, good_influence, default_influence = _compute_placements(
        ScoreHistogram.from_rows(scores, defaults, weights)
    )
    _, entry = np.unique(scores, return_inverse=True)
    influence = np.where(defaults, default_influence[entry], good_influence[entry])
    return value, influence if weights is None else influence * weights


def estimate_auc_difference(
    scores: Floats,
    other_scores: Floats,
    defaults: Bools,
    weights: Floats | None = None,
    groups: Ints | None = None,
) -> Estimate:
    """Estimate the AUC of `scores` minus that of `other_scores`, paired by row."""
    auc, influence = compute_auc_influence(scores, defaults, weights)
    other_auc, other_influence = compute_auc_influence(other_scores, defaults, weights)
    return Estimate(auc - other_auc, compute_variance(influence - other_influence, groups))


def compute_auc_decline_p_value(current: Estimate, initial: float) -> float:
    """Return the ECB's p-value for a decrease from the `initial` AUC, which is taken as exact."""
    return current.compute_p_below(initial)


def estimate_trend(scores: Floats, loans: Floats, defaults: Floats) -> Estimate:
    """Return the Cochran–Armitage statistic of the bins, with its variance under equal rates.

    It is above 0 where default rates rise with the bins' scores.
    """
    total = loans.sum() or 1.0
    rate, centred = defaults.sum() / total, scores - scores @ loans / total
    return Estimate(float(centred @ defaults), float(rate * (1 - rate) * (loans @ centred**2)))


def compute_roc_curve(histogram: ScoreHistogram) -> tuple[Floats, Floats]:
    """Return the false and true positive rates at decreasing thresholds, starting at (0, 0)."""
    goods, defaults = _count_declined(histogram)
    return np.r_[0.0, goods / goods[-1]], np.r_[0.0, defaults / defaults[-1]]


def compute_pr_curve(histogram: ScoreHistogram) -> tuple[Floats, Floats]:
    """Return recall and precision at decreasing thresholds."""
    goods, defaults = _count_declined(histogram)
    return defaults / defaults[-1], defaults / (goods + defaults)


def compute_pr_area(histogram: ScoreHistogram) -> float:
    """Return the average precision. Linear interpolation would overstate the area."""
    recall, precision = compute_pr_curve(histogram)
    return float((np.diff(recall, prepend=0.0) * precision).sum())


def compute_ks(histogram: ScoreHistogram) -> float:
    """Return the Kolmogorov–Smirnov distance between the two outcomes' score distributions."""
    false_positive_rate, recall = compute_roc_curve(histogram)
    return float(np.abs(recall - false_positive_rate).max())


def _count_declined(histogram: ScoreHistogram) -> tuple[Floats, Floats]:
    is_nonempty = histogram.loans > 0
    return np.cumsum(histogram.goods[is_nonempty][::-1]), np.cumsum(
        histogram.defaults[is_nonempty][::-1]
    )


def _compute_fraction_below(counts: Floats) -> Floats:
    fraction: Floats = (np.cumsum(counts) - counts / 2) / counts.sum()
    return fraction


def _compute_placements(histogram: ScoreHistogram) -> tuple[float, Floats, Floats]:
    """Return the AUC, and the influence on it of a good loan and of a default at each score."""
    goods_below, defaults_above = (
        _compute_fraction_below(histogram.goods),
        1 - _compute_fraction_below(histogram.defaults),
    )
    value = float(np.average(goods_below, weights=histogram.defaults))
    return (
        value,
        (defaults_above - value) / _compute_normalizer(histogram.goods, histogram.goods_squared),
        (goods_below - value) / _compute_normalizer(histogram.defaults, histogram.defaults_squared),
    )


def _compute_normalizer(weights: Floats, squared: Floats) -> float:
    """Return the weighted form of √(n(n − 1)), without the correction for a single loan."""
    return math.sqrt(max(weights.sum() ** 2 - squared.sum(), squared.sum()))
