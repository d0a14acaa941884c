"""Compares accuracy, training time and memory with other models on the same folds.

python -m benchmarks.training accuracy DATA_DIRECTORY [--models A B] [--datasets C D] [--folds 5]
python -m benchmarks.training scale [--models A B] [--rows 100000 1000000]
python -m benchmarks.training wide [--models A B] [--sizes 30000x1000 3000x500]
python -m benchmarks.training command [--size 30000x1000] [--runs 3]

The model "earlier" is the release whose interpreter the variable EARLIER_PYTHON names.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GroupKFold, StratifiedKFold

from benchmarks.datasets import (
    GROUP,
    PUBLIC,
    TARGET,
    load_bondora_wide,
    load_mortgage_panel,
    load_public_dataset,
)
from benchmarks.fit_once import SETTINGS
from benchmarks.peers import ensure_peer_python
from benchmarks.selection import generate_wide_dataset
from pdscore.scoring.odds import logit
from pdscore.scoring.stats.calibration import estimate_calibration_slope
from pdscore.scoring.stats.histogram import ScoreHistogram
from pdscore.training import synthetic_book

PEERS = ["textbook", "textbook_searched", "optbinning_calibrated", "lightgbm", "ebm_4_bags"]
MODELS = [name for name in SETTINGS if name != "earlier"]
LIGHTGBM_SCRIPT = f"""
import sys, pandas
from benchmarks.peer_models import fit_lightgbm
frame = pandas.read_csv(sys.argv[1], engine="pyarrow")
fit_lightgbm(frame.drop(columns="{TARGET}"), frame["{TARGET}"].to_numpy())
"""
METRICS = {
    "AUC": ("{:.4f}", np.mean),
    "Log-loss": ("{:.4f}", np.mean),
    "Mean PD / observed rate": ("{:.2f}", np.mean),
    "Calibration slope": ("{:.2f}", np.mean),
    "Seconds a fit": ("{:.2f}", np.sum),
    "Peak MB": ("{:.0f}", np.max),
    "Fields": ("{:.1f}", np.mean),
    "Pairs": ("{:.1f}", np.mean),
}


def load_dataset(directory, name):
    if name == "mortgage":
        return load_mortgage_panel(directory)
    if name == "bondora_wide":
        return load_bondora_wide(directory)
    if name == "synthetic":
        return generate_synthetic(20_000, fields=25, seed=2027)
    return load_public_dataset(directory, name)


def generate_synthetic(rows, **options):
    return synthetic_book(rows, **options).frame.drop("application_id", "applied_on")


def assign_folds(frame):
    labels, folds = frame[TARGET].to_numpy(), np.empty(len(frame), int)
    if GROUP in frame.columns:
        splits = GroupKFold(5).split(labels, labels, frame[GROUP])
    else:
        splits = StratifiedKFold(5, shuffle=True, random_state=0).split(labels, labels)
    for number, (_, rows) in enumerate(splits):
        folds[rows] = number
    return folds


def measure_model(model, frame, folds):
    """Fit `model` in a subprocess, holding out each fold >= 0, and average the metrics."""
    python = sys.executable if model in SETTINGS else ensure_peer_python("models")
    if model == "earlier":
        python = os.environ["EARLIER_PYTHON"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        for number in range(folds.max() + 1):
            frame.filter(folds != number).write_parquet(
                f"{temporary_directory}/train-{number}.parquet"
            )
            frame.filter(folds == number).write_parquet(
                f"{temporary_directory}/test-{number}.parquet"
            )
        subprocess.run(
            [python, "-m", "benchmarks.fit_once", model, temporary_directory], check=True
        )
        result = json.loads(Path(temporary_directory, "result.json").read_text())
    metrics = []
    for number, (pd, seconds, *size) in enumerate(result["fits"]):
        labels, pd = frame[TARGET].to_numpy()[folds == number], np.clip(pd, 1e-15, 1 - 1e-15)
        slope = estimate_calibration_slope(ScoreHistogram.from_rows(logit(pd), labels == 1)).value
        ranking, loss = roc_auc_score(labels, pd), log_loss(labels, pd)
        level = pd.mean() / labels.mean()
        metrics.append((ranking, loss, level, slope, seconds, result["peak"], *size))
    means = np.mean(metrics, axis=0)
    print(model, len(frame), "rows:", *means.round(4), file=sys.stderr, flush=True)
    return means


def print_table(heading, columns, rows):
    print(f"\n| {heading} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


def measure_accuracy(options):
    results = {}
    for name in options.datasets:
        frame = load_dataset(options.directory, name)
        folds = assign_folds(frame)
        folds[folds >= options.folds] = -1
        results[name] = np.array([measure_model(model, frame, folds) for model in options.models])
    for index, (metric, (template, summary)) in enumerate(METRICS.items()):
        rows = {name: values[:, index] for name, values in results.items()}
        if PUBLIC.keys() <= rows.keys():
            public_rows = {name: rows.pop(name) for name in PUBLIC}
            rows = (
                public_rows
                | {f"**{summary.__name__}**": summary([*public_rows.values()], axis=0)}
                | rows
            )
        cells = {name: map(template.format, values) for name, values in rows.items()}
        print_table(metric, options.models, cells)


def compare_models(generate, sizes, models, test_rows):
    """Train `models` on a synthetic dataset of each size, and test on `test_rows` more rows."""
    rows = {}
    for count, fields in sizes:
        frame = generate(count + test_rows, fields=fields, seed=2027)
        folds = np.where(np.arange(len(frame)) < count, -1, 0)
        for model in models:
            metrics = zip(METRICS.values(), measure_model(model, frame, folds), strict=True)
            rows[f"{model}, {count:,} × {fields:,}"] = [
                template.format(x) for (template, _), x in metrics
            ]
    print_table("Rows × fields", list(METRICS), rows)


def measure_scale(options):
    compare_models(
        generate_synthetic,
        [(rows, options.fields) for rows in options.rows],
        options.models,
        100_000,
    )


def measure_wide(options):
    sizes = [map(int, size.split("x")) for size in options.sizes]
    compare_models(generate_wide_dataset, sizes, options.models, 20_000)


def measure_command(options):
    """Time `pdscore train` and a LightGBM script on one CSV file, from start to exit, in turn."""
    row_count, field_count = map(int, options.size.split("x"))
    seconds = {"pdscore": [], "lightgbm": []}
    with tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/loans.csv"
        frame = generate_wide_dataset(row_count, fields=field_count, seed=2027)
        frame.write_csv(path, float_precision=4)
        train = ["train", path, "--target", TARGET, "--store", f"{directory}/models"]
        commands = {
            "pdscore": [sys.executable, "-m", "pdscore.cli", *train],
            "lightgbm": [ensure_peer_python("models"), "-c", LIGHTGBM_SCRIPT, path],
        }
        for name in [*commands] * options.runs:
            start = time.perf_counter()
            subprocess.run(commands[name], check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - start)
    print_table(options.size, ["Seconds"], {k: [f"{np.median(v):.1f}"] for k, v in seconds.items()})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    accuracy_parser, scale_parser, wide_parser = map(
        commands.add_parser, ("accuracy", "scale", "wide")
    )
    accuracy_parser.add_argument("directory", type=Path)
    accuracy_parser.add_argument(
        "--datasets", nargs="+", default=[*PUBLIC, "mortgage", "bondora_wide", "synthetic"]
    )
    accuracy_parser.add_argument("--models", nargs="+", default=[*MODELS, *PEERS])
    accuracy_parser.add_argument(
        "--folds", type=int, default=5, help="run only the first few of the five"
    )
    scale_parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    scale_parser.add_argument("--fields", type=int, default=50)
    scale_parser.add_argument("--models", nargs="+", default=["pdscore", "optbinning_calibrated"])
    wide_parser.add_argument("--sizes", nargs="+", default=["3000x500", "3000x2000", "30000x1000"])
    wide_parser.add_argument("--models", nargs="+", default=["pdscore", "lightgbm"])
    command_parser = commands.add_parser("command")
    command_parser.add_argument("--size", default="30000x1000")
    command_parser.add_argument("--runs", type=int, default=3)
    command_parser.set_defaults(run=measure_command)
    wide_parser.set_defaults(run=measure_wide)
    accuracy_parser.set_defaults(run=measure_accuracy)
    scale_parser.set_defaults(run=measure_scale)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
