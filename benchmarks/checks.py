"""Measures how often the promotion checks reject valid and faulty models.

Every dataset is synthetic and seeded, and every model is trained with the default settings.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import polars as pl
from joblib import Parallel, delayed

from pdscore.scoring.odds import logit, sigmoid
from pdscore.training import train
from pdscore.training.data.synthetic import DATE, ID, TARGET, synthetic_book

# (row count, default rate), cycled by seed: from 40 to 1,200 defaults.
SIZES = [(1_000, 0.04), (1_000, 0.1), (1_000, 0.3), (5_000, 0.02), (5_000, 0.06), (20_000, 0.06)]


def generate_valid(seed: int) -> tuple[pl.DataFrame, dict]:
    rows, rate = SIZES[seed % len(SIZES)]
    return synthetic_book(rows, seed=seed, default_rate=rate).frame, {}


def generate_grouped(seed: int) -> tuple[pl.DataFrame, dict]:
    """Repeat each loan five times, which overstates the sample size unless grouped."""
    frame = synthetic_book(1_000, seed=seed, default_rate=0.1).frame
    return pl.concat([frame] * 5), {"group": ID, "id": None}


def generate_noise(seed: int) -> tuple[pl.DataFrame, dict]:
    frame, settings = generate_valid(seed)
    return frame.with_columns(pl.col(TARGET).shuffle(seed)), settings


def generate_underestimated(seed: int) -> tuple[pl.DataFrame, dict]:
    """Generate 20,000 loans, of which the latest 20% default at twice their PD."""
    dataset = synthetic_book(20_000, seed=seed, default_rate=0.04)
    true_pd = dataset.true_pd * np.where(np.arange(20_000) < 16_000, 1, 2)
    defaults = np.random.default_rng([seed, 1]).random(20_000) < true_pd
    return dataset.frame.with_columns(pl.Series(TARGET, defaults)), {"date": DATE}


def generate_weighted(seed: int, odds: float = 1.0) -> tuple[pl.DataFrame, dict]:
    """Sample all defaults and 2% of good loans from 95,000. `odds` scales the latest 20%."""
    dataset = synthetic_book(95_000, seed=seed, default_rate=0.02)
    random = np.random.default_rng([seed, 1])
    shift = np.where(np.arange(95_000) < 76_000, 0, np.log(odds))
    defaults = random.random(95_000) < sigmoid(logit(dataset.true_pd) + shift)
    frame = dataset.frame.with_columns(pl.Series(TARGET, defaults), w=np.where(defaults, 1.0, 50.0))
    return frame.filter(defaults | (random.random(95_000) < 0.02)), {"date": DATE, "weight": "w"}


def generate_weighted_doubled(seed: int) -> tuple[pl.DataFrame, dict]:
    return generate_weighted(seed, odds=2.0)


KINDS = {
    "sound": generate_valid,
    "grouped": generate_grouped,
    "weighted": generate_weighted,
    "noise": generate_noise,
    "half_the_truth": generate_underestimated,
    "weighted_doubled": generate_weighted_doubled,
}


def list_failed_checks(
    generate: Callable[[int], tuple[pl.DataFrame, dict]], seed: int
) -> list[str]:
    frame, settings = generate(seed)
    model = train(frame, target=TARGET, **{"id": ID} | settings)
    return [check.name for check in model.metrics.checks if not check.passed]


def iter_failed_seeds(kind: str, seeds: range) -> Iterator[tuple[int, list[str]]]:
    results = Parallel(-1)(delayed(list_failed_checks)(KINDS[kind], seed) for seed in seeds)
    return ((seed, failed) for seed, failed in zip(seeds, results, strict=True) if failed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.datasets)
    for kind in options.kinds:
        failures = dict(iter_failed_seeds(kind, seeds))
        causes = Counter(name for failed in failures.values() for name in failed)
        print(f"{kind}: {len(failures)} of {len(seeds)} stopped {dict(causes)}", flush=True)


if __name__ == "__main__":
    main()
