"""Loans counted by score and outcome, from which the statistics are computed.

A histogram of rows has an entry for each distinct score, and gives exact metrics. Merged into fine
bins it is small enough to store, and gives nearly the same metrics.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.values import Bools, Floats, Ints

BINS_PER_LOG_ODDS = 100
"""A fine bin spans 1% in odds."""
_MAX_LOG_ODDS = 15.0
_MAX_PD = np.nextafter(1.0, 0.0)


def assign_fine_bins(log_odds: Floats) -> Ints:
    """Return bin k for log-odds in ((k − 1)/100, k/100], after clipping them to ±15."""
    return np.ceil(np.clip(log_odds, -_MAX_LOG_ODDS, _MAX_LOG_ODDS) * BINS_PER_LOG_ODDS).astype(
        np.intp
    )


@dataclass(frozen=True)
class ScoreHistogram:
    """Arrays with an entry for each score, lowest first."""

    log_odds: Floats
    goods: Floats
    """A count of loans, or the sum of their weights; as is `defaults`."""
    defaults: Floats
    goods_squared: Floats
    """The sum of their squared weights, which variances need; as is `defaults_squared`."""
    defaults_squared: Floats

    @classmethod
    def from_rows(
        cls, log_odds: Floats, defaults: Bools, weights: Floats | None = None
    ) -> "ScoreHistogram":
        """Build a histogram from each loan's score, outcome and weight."""
        distinct, entry = np.unique(log_odds, return_inverse=True)
        cell = entry + len(distinct) * np.asarray(defaults, np.intp)

        def sum_by_cell(values: Floats | None) -> Floats:
            return np.bincount(cell, values, 2 * len(distinct)).reshape(2, -1).astype(np.float64)

        totals = sum_by_cell(weights)
        return cls(distinct, *totals, *(totals if weights is None else sum_by_cell(weights**2)))

    @classmethod
    def from_counts(
        cls, log_odds: Floats, goods: Floats | Ints, defaults: Floats | Ints
    ) -> "ScoreHistogram":
        """Build a histogram from unweighted counts at increasing `log_odds`."""
        counts = np.array([goods, defaults], np.float64)
        return cls(np.asarray(log_odds, np.float64), *counts, *counts)

    @cached_property
    def pd(self) -> Floats:
        return sigmoid(self.log_odds)

    @cached_property
    def loans(self) -> Floats:
        return self.goods + self.defaults

    @property
    def has_both_outcomes(self) -> bool:
        return bool(self.goods.any() and self.defaults.any())

    @property
    def mean_pd(self) -> float:
        return float(np.average(self.pd, weights=self.loans))

    @property
    def observed_rate(self) -> float:
        return float(self.defaults.sum() / self.loans.sum())

    @property
    def effective_loans(self) -> float:
        """The number of unweighted loans that give an equally precise default rate."""
        goods, defaults = self.typical_weights
        rate = self.observed_rate
        return float(self.loans.sum() / ((1 - rate) * defaults + rate * goods))

    @property
    def typical_weights(self) -> tuple[float, float]:
        """Σ w² / Σ w for good loans and for defaults. An absent outcome takes the other's."""
        sides = ((self.goods, self.goods_squared), (self.defaults, self.defaults_squared))
        weights = [float(squared.sum() / totals.sum()) for totals, squared in sides if totals.any()]
        return (weights[0], weights[-1]) if weights else (1.0, 1.0)

    def compute_variance(self, good_influence: Floats, default_influence: Floats) -> float:
        """Return a statistic's variance from the influence of a unit weight at each score."""
        return float(
            self.goods_squared @ good_influence**2 + self.defaults_squared @ default_influence**2
        )

    def take(self, entries: Bools | Ints) -> "ScoreHistogram":
        return ScoreHistogram(self.log_odds[entries], *(sums[entries] for sums in self.sums))

    def merge_bins(self, bins: Ints) -> "ScoreHistogram":
        """Merge each non-empty bin into one entry at its mean PD. `bins` increase with PD."""
        bins = bins - bins.min(initial=0)
        loans = np.bincount(bins, self.loans)
        is_nonempty = loans > 0
        pd = np.bincount(bins, self.loans * self.pd)[is_nonempty] / loans[is_nonempty]
        sums = (np.bincount(bins, sums)[is_nonempty].astype(np.float64) for sums in self.sums)
        return ScoreHistogram(logit(np.minimum(pd, _MAX_PD)), *sums)

    def to_fine_bins(self) -> "ScoreHistogram":
        """Merge the entries into the bins of `assign_fine_bins`."""
        return self.merge_bins(assign_fine_bins(self.log_odds))

    def assign_bands(self, band_count: int) -> Ints:
        """Return each entry's index among `band_count` bands of about equal loan count."""
        middle = (np.cumsum(self.loans) - self.loans / 2) / self.loans.sum()
        bands: Ints = np.minimum((middle * band_count).astype(np.intp), band_count - 1)
        return bands

    def scale_weights(self, goods: Floats | float, defaults: Floats | float) -> "ScoreHistogram":
        """Multiply each outcome's weights by a scalar or by a factor for each entry."""
        factors = (goods, defaults, goods**2, defaults**2)
        return ScoreHistogram(
            self.log_odds, *(s * f for s, f in zip(self.sums, factors, strict=True))
        )

    @property
    def sums(self) -> tuple[Floats, ...]:
        return self.goods, self.defaults, self.goods_squared, self.defaults_squared
