"""Out-of-sample performance metrics of a model's PDs."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pdscore.model_store.evidence import Counts, DefaultRates, Performance, Ranking
from pdscore.scoring.odds import sigmoid
from pdscore.scoring.pricing import compute_threshold
from pdscore.scoring.scale import Scale
from pdscore.scoring.scorer import Scores
from pdscore.scoring.stats import calibration, ranking
from pdscore.scoring.stats.calibration import DefaultRate
from pdscore.scoring.stats.estimate import Estimate, compute_variance
from pdscore.scoring.stats.histogram import ScoreHistogram, assign_fine_bins
from pdscore.scoring.status import AVERAGED, REJECTED
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.dataset import Outcomes

COST_RATIOS = (1, 2, 5, 10, 20, 50, 100)
"""The ratios of a default's cost to a declined good loan's cost that the report shows."""


@dataclass(frozen=True)
class ScoredLoans:
    """Loans with their outcomes, and their log-odds as the model serves them."""

    log_odds: Floats
    outcomes: Outcomes
    unknown_rows: int = 0
    """Loans with a value that training never saw, which was scored at its field's average."""

    @classmethod
    def from_scores(
        cls, scores: Scores, outcomes: Outcomes, among: Bools | bool = True
    ) -> "ScoredLoans":
        """Select the loans in the mask `among` that the model did not reject."""
        rows = np.flatnonzero(among & (scores.worst < REJECTED))
        unknown = np.count_nonzero(scores.worst[rows] >= AVERAGED)
        return cls(scores.log_odds[rows], outcomes.take(rows), int(unknown))

    def __len__(self) -> int:
        return len(self.log_odds)

    @cached_property
    def pd(self) -> Floats:
        return sigmoid(self.log_odds)

    def take(self, rows: Ints) -> "ScoredLoans":
        return ScoredLoans(self.log_odds[rows], self.outcomes.take(rows))

    def adjust_to_base_rate(self, shift: float) -> "ScoredLoans":
        """Reweight defaults by exp(`shift`), so that the sample represents the population."""
        if not shift:
            return self
        weights = self.outcomes.loan_weights * np.exp(shift * self.outcomes.defaults)
        return replace(self, outcomes=replace(self.outcomes, weights=weights))

    def to_histogram(self) -> ScoreHistogram:
        return ScoreHistogram.from_rows(
            self.log_odds, self.outcomes.defaults, self.outcomes.weights
        )

    def compute_rates(self, bins: Ints, count: int) -> list[DefaultRate]:
        """Return the default rate in each of `count` bins, given each loan's index in `bins`."""
        outcomes = self.outcomes
        return calibration.compute_row_rates(
            self.pd, outcomes.defaults, outcomes.weights, outcomes.groups, bins, count
        )

    def estimate_auc(self) -> Estimate:
        """Estimate the AUC and its variance. Both outcomes must be present."""
        outcomes = self.outcomes
        value, influence = ranking.compute_auc_influence(
            self.log_odds, outcomes.defaults, outcomes.weights
        )
        return Estimate(value, compute_variance(influence, outcomes.groups))

    def estimate_slope(self) -> Estimate | None:
        """Estimate the calibration slope, or return None if the outcomes are separable."""
        outcomes = self.outcomes
        return calibration.estimate_row_slope(
            self.log_odds, outcomes.defaults, outcomes.weights, outcomes.groups
        )


def compute_performance(
    sample: ScoredLoans, scale: Scale, base_rate_shift: float = 0.0
) -> Performance:
    """Compute the performance metrics of the population that `sample` represents.

    Pass `base_rate_shift` only for rows sampled like the training rows, whose default rate differs
    from the base rate.
    """
    scored = sample.adjust_to_base_rate(base_rate_shift)
    outcomes, histogram = scored.outcomes, scored.to_histogram()
    rates = DefaultRates.from_pds(scored.pd, outcomes.loan_weights, scale, scored.compute_rates)
    independent = calibration.compute_histogram_rates(
        histogram, np.zeros(len(histogram.pd), np.intp), 1
    )[0]
    design_effect = independent.effective_loans_for_test / rates.overall.effective_loans_for_test
    ranks = None
    if histogram.has_both_outcomes:
        ranks = Ranking(
            auc=scored.estimate_auc(),
            pr_area=ranking.compute_pr_area(histogram),
            ks=ranking.compute_ks(histogram),
        )
    return Performance(
        rows=len(scored),
        defaults=int(outcomes.defaults.sum()),
        unknown_rows=scored.unknown_rows,
        ranking=ranks,
        mean_pd=histogram.mean_pd,
        observed_rate=histogram.observed_rate,
        log_loss=calibration.compute_log_loss(scored.log_odds, outcomes.defaults, outcomes.weights),
        brier=calibration.compute_brier_score(histogram),
        # Reweighting by outcome moves only the intercept, and would make the slope less precise.
        slope=sample.estimate_slope(),
        design_effect=1.0 if outcomes.groups is None else design_effect,
        base_rate_shift=base_rate_shift,
        counts=Counts.from_histogram(_merge_into_report_bins(sample.to_histogram(), scale)),
        rates=rates,
    )


def _merge_into_report_bins(histogram: ScoreHistogram, scale: Scale) -> ScoreHistogram:
    """Merge `histogram` into fine bins, split at grade boundaries and cost thresholds."""
    thresholds = np.sort(compute_threshold(np.array(COST_RATIOS, np.float64), np.ones(1)))
    cuts = scale.find_grade_indices(histogram.pd) + thresholds.searchsorted(histogram.pd)
    return histogram.merge_bins(assign_fine_bins(histogram.log_odds) + cuts)
