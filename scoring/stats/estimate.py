"""Estimates with their sampling variance, and how groups of rows change that variance.

Weights are sampling weights throughout: their scale changes nothing, and they may depend on the
outcome. A group is a set of rows that are not independent, such as one borrower's loans.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from pdscore.scoring.values import Floats, Ints


@dataclass(frozen=True)
class Estimate:
    """An approximately normal estimate and its variance."""

    value: float
    variance: float

    def compute_interval(self, confidence: float = 0.95) -> tuple[float, float]:
        margin = NormalDist().inv_cdf((1 + confidence) / 2) * math.sqrt(self.variance)
        return self.value - margin, self.value + margin

    def compute_p_below(self, level: float) -> float:
        """Return the one-sided p-value for a true value below `level`."""
        if not self.variance:
            return float(self.value >= level)
        return math.erfc((level - self.value) / math.sqrt(2 * self.variance)) / 2

    def compute_p_above(self, level: float) -> float:
        """Return the one-sided p-value for a true value above `level`."""
        return Estimate(-self.value, self.variance).compute_p_below(-level)

    def compute_p_two_sided(self, level: float) -> float:
        return min(1.0, 2 * min(self.compute_p_below(level), self.compute_p_above(level)))


def compute_variance(influence: Floats, groups: Ints | None = None) -> float:
    """Return the linearised variance of a statistic from each row's `influence`.

    With groups it is the cluster-robust variance, at least that of independent rows, and
    inflated so that a normal 95% interval equals Student's with groups − 1 degrees of freedom.
    """
    from scipy.special import stdtrit

    independent = float(np.square(influence).sum())
    if groups is None:
        return independent
    group_count = np.count_nonzero(np.bincount(groups))
    if group_count < 2:  # Influences sum to zero, so assume perfect correlation in one group.
        return independent * len(influence)
    inflation = (
        group_count
        / (group_count - 1)
        * (stdtrit(group_count - 1, 0.975) / NormalDist().inv_cdf(0.975)) ** 2
    )
    return max(independent, float(np.square(np.bincount(groups, influence)).sum() * inflation))


def compute_design_effect(influence: Floats, groups: Ints | None) -> float:
    """Return the factor by which `groups` inflate the variance: 1 for independent rows."""
    independent = compute_variance(influence)
    return compute_variance(influence, groups) / independent if independent else 1.0


def estimate_weighted_mean(values: Floats, weights: Floats | None, groups: Ints | None) -> Estimate:
    """Estimate the mean, with the ratio variance Σ w²(x − x̄)² / (Σ w)², summed by group."""
    fractions = (
        np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    )
    mean = float(fractions @ values)
    return Estimate(mean, compute_variance(fractions * (values - mean), groups))
