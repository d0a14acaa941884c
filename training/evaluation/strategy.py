"""The effect of a cut-off on approvals, defaults and profit. The positive class is default."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pdscore.scoring.pricing import (
    COST_COLUMNS,
    Pricing,
    compute_cost_columns,
    convert_thresholds,
    is_declined,
)
from pdscore.scoring.stats.histogram import ScoreHistogram
from pdscore.scoring.values import Bools, Floats, Ints

Costs = tuple[Floats, Floats]
"""The costs of approving a default and of declining a good loan: one for all, or one a loan."""


@dataclass(frozen=True)
class Policy:
    """A pricing as it applies to some loans. Each array has one entry, or one for each loan."""

    terms: Mapping[str, float | str]
    """As the user gave them: numbers, or the names of columns."""
    thresholds: Floats
    costs: Costs | None

    @classmethod
    def from_pricing(cls, pricing: Pricing) -> "Policy":
        """Apply the same `pricing` to every loan."""
        terms = pricing.model_dump(exclude_none=True)
        if pricing.costs is None:
            return cls(terms, np.array([terms["threshold"]]), None)
        costs = np.array(pricing.costs[:1]), np.array(pricing.costs[1:])
        return cls(terms, compute_cost_columns(np.ones(1) / 2, *costs)["threshold"], costs)

    @classmethod
    def from_columns(
        cls, terms: Mapping[str, float | str], columns: Mapping[str, Floats], pd: Floats
    ) -> "Policy":
        """Restate each loan's pricing `columns` for `pd`, the PD at the model's horizon.

        A loan that survives that horizon is worth its expected profit over the remaining months.
        This keeps every decision and expected profit, and lets outcomes at the horizon judge them.
        """
        if COST_COLUMNS[0] not in columns:
            return cls(terms, convert_thresholds(columns["threshold"], columns["pd"], pd), None)
        default_cost, profit = (columns[key] for key in COST_COLUMNS)
        profit = profit - (columns["pd"] - pd) * (default_cost + profit) / np.maximum(1 - pd, 1e-15)
        thresholds = compute_cost_columns(pd, default_cost, profit)["threshold"]
        return cls(terms, thresholds, (default_cost, profit))

    @property
    def threshold(self) -> float | None:
        """The threshold that all loans share, or None if each has its own."""
        low, high = self.thresholds.min(), self.thresholds.max()
        return float(low) if np.isclose(low, high, rtol=1e-12, atol=0) else None

    def take(self, rows: Ints) -> "Policy":
        if len(self.thresholds) == 1:
            return self
        costs = self.costs and (self.costs[0][rows], self.costs[1][rows])
        return replace(self, thresholds=self.thresholds[rows], costs=costs)

    def is_approved(self, pd: Floats) -> Bools:
        approved: Bools = ~is_declined(pd, self.thresholds)
        return approved


@dataclass(frozen=True)
class Confusion:
    """Loans by decision and outcome. A rate is None where there is nothing to divide by."""

    true_positives: float
    false_negatives: float
    false_positives: float
    true_negatives: float

    @property
    def recall(self) -> float | None:
        return _compute_fraction(self.true_positives, self.false_negatives)

    @property
    def precision(self) -> float | None:
        return _compute_fraction(self.true_positives, self.false_positives)

    @property
    def specificity(self) -> float | None:
        return _compute_fraction(self.true_negatives, self.false_positives)

    @property
    def f1(self) -> float | None:
        return _compute_fraction(
            2 * self.true_positives, self.false_positives + self.false_negatives
        )


@dataclass(frozen=True)
class Approvals:
    """Metrics of the approved loans. Each is None without the outcomes or costs that it needs."""

    approval_rate: float
    mean_pd: float | None
    """Among the approved, as is `default_rate`."""
    default_rate: float | None
    expected_profit: float | None
    """Per application, approved or not; as is `realised_profit`."""
    realised_profit: float | None


@dataclass(frozen=True)
class Portfolio:
    """Applications, one to an entry or counted in bins."""

    pd: Floats
    loans: Floats
    """A count, or a sum of weights; as is `defaults`."""
    defaults: Floats
    has_outcomes: bool = True

    @classmethod
    def from_histogram(cls, histogram: ScoreHistogram) -> "Portfolio":
        return cls(histogram.pd, histogram.loans, histogram.defaults)

    def summarize_approvals(self, approved: Bools, costs: Costs | None = None) -> Approvals:
        """Summarize `approved` loans. A default loses `costs[0]`; a good loan earns `costs[1]`."""
        total, accepted = self.loans.sum(), self.loans[approved].sum()

        def compute_rate_and_profit(defaults: Floats) -> tuple[float | None, float | None]:
            rate = float(defaults[approved].sum() / accepted) if accepted else None
            if not costs:
                return rate, None
            profits = (self.loans - defaults) * costs[1] - defaults * costs[0]
            return rate, float(profits[approved].sum() / total)

        mean_pd, expected = compute_rate_and_profit(self.loans * self.pd)
        default_rate, realised = (
            compute_rate_and_profit(self.defaults) if self.has_outcomes else (None, None)
        )
        return Approvals(float(accepted / total), mean_pd, default_rate, expected, realised)

    def compute_confusion(self, approved: Bools) -> Confusion:
        class_weights = (self.defaults, self.loans - self.defaults)
        return Confusion(
            *(float(x[rows].sum()) for x in class_weights for rows in (~approved, approved))
        )

    def compute_cost_per_loan(self, approved: Bools, costs: Costs) -> float:
        """Return the mean realised cost of approved defaults and declined good loans."""
        goods = self.loans - self.defaults
        losses = np.where(approved, self.defaults * costs[0], goods * costs[1])
        return float(losses.sum() / self.loans.sum())

    def compute_cut_offs(self, risk: Floats) -> "CutOffs":
        """Evaluate every cut-off on `risk`, a score that increases with risk, such as the PD."""
        values, inverse = np.unique(risk, return_inverse=True)
        loans, defaults = (np.cumsum(np.bincount(inverse, x)) for x in (self.loans, self.defaults))
        return CutOffs(values, loans / loans[-1], defaults / loans)


@dataclass(frozen=True)
class CutOffs:
    """For each distinct score, the result of approving it and all that are lower."""

    scores: Floats
    approval_rates: Floats
    default_rates: Floats

    def find_by_approval_rate(self, rate: float) -> float:
        """Return the cut-off with the approval rate nearest `rate`. Ties are never split."""
        return float(self.scores[np.abs(self.approval_rates - rate).argmin()])

    def find_by_default_rate(self, default_rate: float) -> float:
        """Return the highest cut-off whose approved loans do not exceed `default_rate`."""
        within = self.default_rates <= default_rate * (1 + 1e-12)
        return float(self.scores[within].max(initial=-np.inf))


def _compute_fraction(count: float, other_count: float) -> float | None:
    return count / (count + other_count) if count + other_count else None
