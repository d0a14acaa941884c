"""Measures how often training recovers the true fields and shapes of synthetic datasets.

python -m benchmarks.selection [--datasets 50] [--rows 20000]
"""

import argparse

import numpy as np
import polars as pl
from scipy.special import expit

from benchmarks.fit_once import TARGET
from pdscore.scoring.shapes import infer_shapes
from pdscore.training import train

MONOTONE, VALLEY, NEAR_DUPLICATE = ["x00", "x01", "x02", "x03"], "x04", "x05"


def generate_sparse_dataset(rows, seed):
    """Generate 40 correlated fields, 5 with effects. x04 is U-shaped; x05 nearly equals x00."""
    random = np.random.default_rng([seed, 40])
    factors = random.standard_normal((4, rows))
    x = 0.5 * factors[np.arange(40) % 4] + 0.75**0.5 * random.standard_normal((40, rows))
    x[5] = 0.98 * x[0] + (1 - 0.98**2) ** 0.5 * x[5]
    effects = [
        0.6 * x[0],
        -0.7 * np.tanh(x[1]),
        0.5 * np.maximum(x[2], 0),
        -0.2 * x[3],
        0.25 * np.minimum(x[4] ** 2, 6),
    ]
    x[1::3] = np.exp(x[1::3])
    return _build_frame(x, np.sum(effects, axis=0) - 3.3, random)


def generate_wide_dataset(rows, fields, seed=0):
    """Generate clusters of ten fields correlated at 0.7, with 30 fields that have effects."""
    random = np.random.default_rng([seed, fields])
    x, risk = np.empty((fields, rows)), np.full(rows, -3.0)
    common_factor = random.standard_normal(rows)
    for field in range(fields):
        if field % 10 == 0:
            cluster = 0.4 * common_factor + 0.73 * random.standard_normal(rows)
        x[field] = cluster + 0.55 * random.standard_normal(rows)
    for rank, field in enumerate(random.choice(fields, 30, replace=False)):
        effect = (x[field], 1.5 * np.tanh(x[field]), 1.7 * np.maximum(x[field], 0))[rank % 3]
        risk += (-1) ** rank * 0.5 / (1 + rank) ** 0.5 * effect
    for field in range(0, fields, 3):
        x[field] = np.exp(x[field])
    for field in range(0, fields, 7):
        x[field, random.random(rows) < 0.1] = np.nan
    return _build_frame(x, risk, random)


def _build_frame(x, log_odds, random):
    columns = {f"x{field:02}": values for field, values in enumerate(x.round(4, out=x))}
    defaults = (random.random(len(log_odds)) < expit(log_odds)).astype(np.int8)
    return pl.DataFrame({**columns, TARGET: defaults}, nan_to_null=True)


def evaluate_recovery(model):
    shapes = infer_shapes(model.artifact.model)
    valley = shapes.pop(VALLEY, None)
    return {
        "At most 8 fields": len(model.fields) <= 8,
        "Every true field": bool(valley) and shapes.keys() >= set(MONOTONE),
        "The near copy dropped": NEAR_DUPLICATE not in shapes,
        "No false turn": not any(shape.turns or shape.reversed_by for shape in shapes.values()),
        "The valley found": bool(valley)
        and (valley.direction, len(valley.turns), valley.reversed_by) == ("decreasing", 1, ()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--datasets", type=int, default=50)
    parser.add_argument("--rows", type=int, default=20_000)
    options = parser.parse_args()
    datasets = (generate_sparse_dataset(options.rows, seed) for seed in range(options.datasets))
    results = pl.DataFrame([evaluate_recovery(train(dataset, TARGET)) for dataset in datasets])
    results = results.with_columns(pl.all_horizontal(pl.all()).alias("All of these"))
    print(f"| Finding | Data sets, of {options.datasets} |\n|---|--:|")
    for finding in results:
        print(f"| {finding.name} | {finding.sum()} |")


if __name__ == "__main__":
    main()
