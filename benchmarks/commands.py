"""Times each offline command, and the calls of a trained model, on synthetic tables of many shapes.

python -m benchmarks.commands [--tables A B] [--jobs C D] [--directory DIR] [--program PDSCORE]

`--program` is the `pdscore` of another install, which is timed on the same files. A job that it
does not have, or that fails, is shown as a dash.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

TARGET = "defaulted"
# Row count, numeric fields, text fields, maximum level count, and fraction of null cells.
TABLES = {
    "small.csv": (2_000, 10, 2, 6, 0.05),
    "long.csv": (1_000_000, 16, 4, 50, 0.05),
    "long.parquet": (1_000_000, 16, 4, 50, 0.05),
    "wide.csv": (10_000, 950, 50, 10, 0.05),
    "text.csv": (100_000, 5, 20, 2_000, 0.05),
    "empty.csv": (100_000, 50, 10, 20, 0.8),
    "medium.jsonl": (100_000, 16, 4, 50, 0.05),
    "medium.xlsx": (100_000, 16, 4, 50, 0.05),
}
JOBS = {
    "init": f"init {{loans}} --target {TARGET} --output pdscore.toml",
    "train": f"train {{loans}} --target {TARGET} --unknown average --force benchmark",
    "report": "report",
    "report DATA": "report {new_loans}",
    "challengers": "report {loans} --challengers",
    "score": "score {new_loans} --output scored.csv",
    "decide": "score {new_loans} --output decided.csv --threshold 0.1",
    "recalibrate": "recalibrate {new_loans}",
    "sql": "export --format sql --dialect postgres --table loans",
    "scorecard": "export --format scorecard",
    "csv": "export --format csv",
    "joblib": "export --format joblib",
    "versions": "versions",
    "openapi": "openapi",
    "canary": "canary 2 --share 0.1 --force benchmark",
    "promote": "promote 2 --force benchmark",
    "rollback": "rollback",
    "help": "--help",
}


def generate_loans(row_count, numeric_count, text_count, max_levels, null_fraction, seed):
    """Generate loans with effects that decay by field index, and two interactions."""
    random, effect_random = np.random.default_rng(seed), np.random.default_rng(0)
    values = 0.5 * random.standard_normal(row_count) + random.standard_normal(
        (numeric_count, row_count)
    )
    risk = 0.5 * np.tanh(values[0]) * np.tanh(values[1]) - 3.3
    columns = {}
    for index, column in enumerate(values):
        risk += (-1) ** index * 0.9 / (1 + index) * np.tanh(column)
        columns[f"amount_{index}"] = pl.Series(np.exp(column + 6).round(2))
    for index, count in enumerate(np.geomspace(3, max_levels, text_count).astype(int)):
        level_indices = (count * random.random(row_count) ** 3).astype(int)
        effects = 0.5 / (1 + index) ** 0.5 * effect_random.standard_normal(count)
        risk += effects[level_indices] * (1 + (index == 0) * np.tanh(values[2]))
        columns[f"kind_{index}"] = pl.Series([f"Kind {n}" for n in range(count)]).gather(
            level_indices
        )
    frame = {
        x: column.set(pl.Series(random.random(row_count) < null_fraction), None)
        for x, column in columns.items()
    }
    defaults = random.random(row_count) < 1 / (1 + np.exp(-risk))
    return pl.DataFrame(frame | {TARGET: defaults.astype(np.int8)})


def ensure_table_file(directory, table, seed):
    path = directory / f"{seed}-{table}"
    if not path.exists():
        writer = {".jsonl": "ndjson", ".xlsx": "excel"}.get(path.suffix, path.suffix[1:])
        getattr(generate_loans(*TABLES[table], seed), f"write_{writer}")(path)
    return path


def measure_commands(program, directory, table, jobs):
    """Return the wall-clock seconds of each job. `jobs` share a store, which `train` resets."""
    files = {
        "loans": ensure_table_file(directory, table, 1),
        "new_loans": ensure_table_file(directory, table, 2),
    }
    working_directory, times = directory / f"store-{table}", {}
    if "train" in jobs:
        shutil.rmtree(working_directory, ignore_errors=True)
    working_directory.mkdir(exist_ok=True)
    for job in jobs:
        command = [program, *(argument.format(**files) for argument in JOBS[job].split())]
        start = time.perf_counter()
        result = subprocess.run(
            command, cwd=working_directory, capture_output=True, text=True, check=False
        )
        times[job] = "–" if result.returncode else f"{time.perf_counter() - start:.2f}"
        print(
            table, job, times[job], result.stderr[-200:] * bool(result.returncode), file=sys.stderr
        )
    return times


def measure_calls(store, path):
    """Print each call's milliseconds as JSON. Runs in the interpreter of the timed install."""
    import pandas as pd

    from pdscore.training import TrainedModel

    model, polars = TrainedModel.load(store), pl.read_parquet(path).drop(TARGET)
    pandas = pd.DataFrame({cells.name: cells.to_numpy() for cells in polars})
    inputs = {"A dict": polars.row(0, named=True)}
    for kind, frame in (("pandas", pandas), ("polars", polars)):
        inputs |= {f"{kind}, 1 row": frame[:1], f"{kind}, {len(frame):,} rows": frame}
    calls = {name: getattr(model, name) for name in ("predict_pd", "score", "explain")}
    calls["decide"] = partial(model.decide, threshold=0.1)

    def measure_milliseconds(call, data):
        count = 1 if len(data) > 1_000 else 200
        min_seconds = min(timeit.repeat(partial(call, data), number=count, repeat=5))
        return f"{1e3 * min_seconds / count:.3g}"

    times = {
        name: {label: measure_milliseconds(call, data) for label, call in calls.items()}
        for name, data in inputs.items()
    }
    print(json.dumps(times))


def print_table(heading, columns):
    print(f"\n| {heading} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--jobs", nargs="+", choices=[*JOBS, "calls"], default=[*JOBS, "calls"])
    parser.add_argument("--directory", type=Path, help="keep the tables and stores here, for reuse")
    parser.add_argument("--program", type=Path, default=Path(sys.executable).with_name("pdscore"))
    options = parser.parse_args()
    program, jobs = options.program.absolute(), [job for job in options.jobs if job in JOBS]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (options.directory or Path(temporary_directory)).absolute()
        directory.mkdir(exist_ok=True)
        times = {
            table: measure_commands(program, directory, table, jobs) for table in options.tables
        }
        print_table("Seconds", times)
        if "calls" in options.jobs and "long.parquet" in options.tables:
            paths = (
                directory / "store-long.parquet/models",
                ensure_table_file(directory, "long.parquet", 2),
            )
            code = "import sys, benchmarks.commands as module; module.measure_calls(*sys.argv[1:])"
            output = subprocess.check_output([program.with_name("python"), "-c", code, *paths])
            print_table("Milliseconds", json.loads(output))


if __name__ == "__main__":
    main()
