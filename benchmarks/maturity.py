"""Measures how often the maturity check fails on simulated mature and immature datasets.

    python -m benchmarks.maturity

Each dataset has three years of loans, a 6% default rate and a horizon of twelve months.
"""

import numpy as np

from pdscore.training.data.dataset import Outcomes
from pdscore.training.data.vintages import Timeline
from pdscore.training.evaluation.maturity import check_vintages
from pdscore.training.settings import Settings

MONTHS, HORIZON, RATE = 36, 12, 0.06
SETTINGS = Settings(target="y", date="d", horizon_months=HORIZON)

# The multiplier of each month's default rate.
MATURE = {
    "steady": lambda month, random: 1,
    "halving over the three years": lambda month, random: 1.4 * 0.5 ** (month / MONTHS),
    "a season of ±20%": lambda month, random: (
        1 + 0.2 * np.sin(month * np.pi / 6 + draw_phase(random))
    ),
    "each month off by 15%": lambda month, random: random.lognormal(0, 0.15, MONTHS)[month],
    "30% better in the last half year": lambda month, random: np.where(month < 30, 1, 0.7),
}


def draw_phase(random):
    return random.uniform(0, 2 * np.pi)


def is_check_failed(rows, seed, factor=MATURE["steady"], lag_months=HORIZON):
    """Return whether the check fails with outcomes observed `lag_months` after the last loan."""
    random = np.random.default_rng([rows, seed])
    start_months = random.uniform(0, MONTHS, rows)
    will_default = random.random(rows) < RATE * factor(start_months.astype(int), random)
    defaults = will_default & (
        start_months + random.uniform(0, HORIZON, rows) <= MONTHS + lag_months
    )
    outcomes = Outcomes(defaults, dates=19_000 + start_months * 365.25 / 12)
    check, _ = check_vintages(outcomes, Timeline(is_calendar=True), SETTINGS)
    return not check.passed


def main(dataset_count=200, sizes=(2_000, 10_000, 100_000)):
    cases = {f"Outcomes {n} months after the last loan": {"lag_months": n} for n in (0, 3, 6)}
    cases |= {f"Mature, {name}": {"factor": factor} for name, factor in MATURE.items()}
    print("| Book |", " | ".join(f"{rows:,} loans" for rows in sizes), "|")
    for name, case in cases.items():
        failure_rates = [
            np.mean([is_check_failed(rows, seed, **case) for seed in range(dataset_count)])
            for rows in sizes
        ]
        print(f"| {name} |", " | ".join(f"{rate:.1%}" for rate in failure_rates), "|")


if __name__ == "__main__":
    main()
