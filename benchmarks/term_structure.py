"""Accuracy and training time of models with a term structure.

    python -m benchmarks.term_structure real DATA_DIRECTORY
    python -m benchmarks.term_structure synthetic
    python -m benchmarks.term_structure scale [--max-term 360] [--single-horizon]

Set LOKY_MAX_CPU_COUNT=1 and OMP_NUM_THREADS=1 to measure on one core.
"""

import argparse
import resource
import subprocess
import tempfile
import time
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

from benchmarks.known_hazards import SCENARIOS, SETTINGS, generate_loans
from benchmarks.peers import BENCHMARKS_DIRECTORY, ensure_peer_python
from pdscore.scoring.target import count_months
from pdscore.training import synthetic_book, train

# The as-of date of training, the date before which test loans begin, and the horizons.
TABLES = {
    "lendingclub": (date(2012, 6, 1), date.max, [12, 36]),
    "bondora": (date(2025, 3, 1), date(2024, 10, 1), [12, 24]),
}


def split_table(directory, name):
    """Return the even rows as they were known on the as-of date, and the odd rows in full."""
    as_of, test_end, _ = TABLES[name]
    frame = pl.read_parquet(directory / f"{name}_durations.parquet").drop("end_date", strict=False)
    frame = frame.rename({"months_observed": "months", "term_months": "term"})
    frame = frame.with_columns(pl.col("months").clip(1), start=pl.col("origination_date").dt.date())
    ages = count_months(frame["start"].to_numpy(), np.datetime64(as_of))
    training = frame.with_columns(age=ages)[::2].filter(pl.col("age") > 0)
    training = training.with_columns(
        status=pl.when(pl.col("months") > pl.col("age")).then(pl.lit("open")).otherwise("status"),
        months=pl.min_horizontal("months", "age"),
    )
    test = frame[1::2].filter(pl.col("start") < test_end)
    return (
        rows.drop("origination_date", "start", "age", strict=False) for rows in (training, test)
    )


def predict_with_pdscore(training, test, horizons):
    started = time.process_time()
    fields = training.drop("status", "months").columns
    model = train(training, **SETTINGS, holdout=0, unknown="average", allow=fields)
    seconds = time.process_time() - started
    return model.predict_cumulative_pd(test, months=horizons), seconds


def predict_with_lightgbm(training, test, horizons):
    with tempfile.TemporaryDirectory() as directory:
        training.write_parquet(f"{directory}/training.parquet")
        test.write_parquet(f"{directory}/test.parquet")
        script = BENCHMARKS_DIRECTORY / "peer_hazards.py"
        subprocess.run([ensure_peer_python("models"), script, directory], check=True)
        with np.load(f"{directory}/result.npz") as result:
            return result["cumulative_pd"][:, horizons], float(result["seconds"])


def measure_real_tables(options):
    for name, (_, _, horizons) in TABLES.items():
        training, test = split_table(options.directory, name)
        labels = [(test["status"] == "default") & (test["months"] <= month) for month in horizons]
        print(f"| {name}, observed |", *(f"{label.mean():.2%} |" for label in labels))
        for title, predict in {
            "pdscore": predict_with_pdscore,
            "LightGBM": predict_with_lightgbm,
        }.items():
            pds, seconds = predict(training, test, horizons)
            cells = [
                f"{roc_auc_score(label, pd):.4f}, {pd.mean():.2%} |"
                for label, pd in zip(labels, pds.T, strict=True)
            ]
            print(f"| {title} |", *cells, f"{seconds:.1f} s |", flush=True)


def measure_synthetic_tables(options):
    horizons = [6, 12, 24, 36]
    for name, scenario in SCENARIOS.items():
        model = train(generate_loans(scenario, 50_000)[0], **SETTINGS)
        test, true_pd = generate_loans(scenario, 10_000, seed=1)
        errors = abs(model.predict_cumulative_pd(test, months=horizons).T - true_pd[horizons])
        relative_errors = errors.mean(axis=1) / true_pd[horizons].mean(axis=1)
        print(f"| {name} |", *(f"{error:.1%} |" for error in relative_errors), flush=True)


def measure_scale(options):
    """Train on a million loans × 50 fields, with or without their durations."""
    dataset, generator = synthetic_book(1_000_000, fields=50), np.random.default_rng(0)
    frame, settings = dataset.frame.drop("application_id", "applied_on"), {"target": "defaulted"}
    if not options.single_horizon:
        terms = generator.integers(12, options.max_term + 1, len(frame))
        default_months = generator.exponential(-12 / np.log1p(-dataset.true_pd))
        prepayment_months = generator.exponential(80, len(frame))
        ages = generator.integers(1, options.max_term + 1, len(frame))
        months = np.stack([default_months, prepayment_months, terms, ages])
        status = pl.Series(["default", "prepaid", "matured", "open"]).gather(months.argmin(axis=0))
        frame = frame.drop("defaulted", "term_months")
        frame, settings = (
            frame.with_columns(status=status, months=months.min(axis=0), term=terms),
            SETTINGS,
        )
        del months
    started, started_cpu = time.perf_counter(), time.process_time()
    train(frame, **settings)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - started_cpu
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{seconds:.1f} s, {cpu_seconds:.1f} s of processor time, {megabytes:,.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    real, synthetic, scale = map(commands.add_parser, ("real", "synthetic", "scale"))
    real.add_argument("directory", type=Path)
    real.set_defaults(run=measure_real_tables)
    synthetic.set_defaults(run=measure_synthetic_tables)
    scale.add_argument("--max-term", type=int, default=60)
    scale.add_argument("--single-horizon", action="store_true")
    scale.set_defaults(run=measure_scale)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
