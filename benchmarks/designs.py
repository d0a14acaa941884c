"""Measures the coverage, size and power of each interval and test under each sampling design.

Loans come from one known population, with a default rate near 2%, and are scored by their true
PDs. No model is trained, so a thousand samples of a design take seconds.
"""

import argparse
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import expit, ndtr

from pdscore.scoring.scale import Scale
from pdscore.scoring.stats import ranking
from pdscore.training.data.dataset import Outcomes
from pdscore.training.evaluation.checks import check_calibration
from pdscore.training.evaluation.metrics import ScoredLoans, compute_performance
from pdscore.training.settings import PassLevels

MEAN, STANDARD_DEVIATION = -4.5, 1.2
"""Parameters of the normal distribution of the true log-odds."""
GRADE = 3
"""The grade whose interval is tested: PDs from 1% to 2%."""
LOAN_COUNT = 19_000
"""Gives about 380 defaults."""


@dataclass(frozen=True)
class Design:
    """How a sample is drawn from the population."""

    keep: tuple[float, float] = (1.0, 1.0)
    """The sampling probabilities of a good loan and of a default."""
    by_base_rate: bool = False
    """The sample has no weights, and is evaluated with a shift to the base rate."""
    uneven: bool = False
    """Each sampling probability is also multiplied by an independent random factor."""
    group_size: int = 1
    correlation: float = 0.0
    """Within-group correlation of the scores and of the latent outcome noise."""
    loans: int = LOAN_COUNT

    def draw(self, seed: int, odds: float = 1.0) -> tuple[ScoredLoans, float]:
        """Draw loans whose default odds are `odds` times their PD's, with the base-rate shift."""
        random = np.random.default_rng(seed)
        groups = np.arange(self.loans) // self.group_size
        shared, individual = random.standard_normal((2, 2, self.loans))
        score, latent_noise = (
            self.correlation**0.5 * shared[:, groups] + (1 - self.correlation) ** 0.5 * individual
        )
        log_odds = MEAN + STANDARD_DEVIATION * score
        defaults = ndtr(latent_noise) < expit(log_odds + np.log(odds))
        probability = np.where(defaults, self.keep[1], self.keep[0])
        if self.uneven:
            probability = probability * random.choice([0.1, 0.3, 1.0], self.loans)
        rows = np.flatnonzero(random.random(self.loans) < probability)
        weights = None if self.by_base_rate or (probability == 1).all() else 1 / probability
        outcomes = Outcomes(defaults, weights, groups=groups if self.group_size > 1 else None)
        shift = np.log(self.keep[0] / self.keep[1]) if self.by_base_rate else 0.0
        return ScoredLoans(log_odds, outcomes).take(rows), shift


DESIGNS = {
    "Every loan": Design(),
    "Good loans weighted 50": Design(keep=(0.02, 1)),
    "The same sample, with a base rate": Design(keep=(0.02, 1), by_base_rate=True),
    "Defaults weighted 10": Design(keep=(1, 0.1)),
    "Weights of 1, 3 and 10": Design(uneven=True),
    "Each loan five times, in groups": Design(group_size=5, correlation=1, loans=5 * LOAN_COUNT),
    "38 groups of 500": Design(group_size=500, correlation=0.02),
    "Groups of 10, good loans weighted 10": Design(keep=(0.1, 1), group_size=10, correlation=0.3),
}


@cache
def compute_true_values() -> tuple[float, float, float]:
    """Compute the population's default rate, that of `GRADE`, and the AUC, by quadrature."""
    score = np.linspace(-8, 8, 400_001)
    pd, density = expit(MEAN + STANDARD_DEVIATION * score), np.exp(-(score**2) / 2)
    graded = Scale().find_grade_indices(pd) == GRADE
    goods = density * (1 - pd)
    auc = np.average((np.cumsum(goods) - goods / 2) / goods.sum(), weights=density * pd)
    return np.average(pd, weights=density), np.average(pd, weights=density * graded), auc


def run_trial(design: Design, seed: int) -> dict[str, bool]:
    """Run every test on one sample with true PDs and on one with doubled odds."""
    (sample, shift), (doubled, _) = design.draw(seed), design.draw(seed, odds=2)
    metrics, doubled_metrics = (
        compute_performance(loans, Scale(), shift) for loans in (sample, doubled)
    )
    rate, grade_rate, auc = compute_true_values()
    outcomes = sample.adjust_to_base_rate(shift).outcomes
    noise = np.random.default_rng([seed, 1]).standard_normal((2, len(sample)))
    first, second = sample.log_odds + STANDARD_DEVIATION * noise

    def contains(interval: tuple[float, float], value: float) -> bool:
        return interval[0] <= value <= interval[1]

    def is_auc_different(scores: np.ndarray, others: np.ndarray) -> bool:
        arguments = (outcomes.defaults, outcomes.weights, outcomes.groups)
        return (
            ranking.estimate_auc_difference(scores, others, *arguments).compute_p_two_sided(0)
            < 0.05
        )

    return {
        "Rate covered": contains(metrics.overall.compute_interval(), rate),
        "A grade’s rate covered": contains(
            metrics.rates.grades[GRADE].compute_interval(), grade_rate
        ),
        "AUC covered": contains(metrics.ranking.auc.compute_interval(), auc),
        "Slope covered": contains(metrics.slope.compute_interval(), 1.0),
        "True PDs, p < 0.05": metrics.overall.compute_p_too_low() < 0.05,
        "True PDs stopped": not check_calibration(metrics, PassLevels()).passed,
        "Equal scores told apart": is_auc_different(first, second),
        "Doubled odds, p < 0.05": doubled_metrics.overall.compute_p_too_low() < 0.05,
        "Doubled odds stopped": not check_calibration(doubled_metrics, PassLevels()).passed,
        "A weaker score told apart": is_auc_different(sample.log_odds, first),
    }


def estimate_event_rates(design: Design, samples: int) -> dict[str, float]:
    trials = [run_trial(design, seed) for seed in range(samples)]
    return {name: float(np.mean([result[name] for result in trials])) for name in trials[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000)
    samples = parser.parse_args().samples
    for row, (name, design) in enumerate(DESIGNS.items()):
        rates = estimate_event_rates(design, samples)
        if not row:
            print(f"| Design | {' | '.join(rates)} |\n|---{'|--:' * len(rates)}|")
        print(f"| {name} | {' | '.join(f'{x:.1%}' for x in rates.values())} |", flush=True)


if __name__ == "__main__":
    main()
