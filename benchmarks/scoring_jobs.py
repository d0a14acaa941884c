"""The jobs that benchmarks/scoring.py times, each in a separate process.

The peers' jobs run in the "models" environment, so nothing here is imported before it is needed.
"""

import json
import pickle
import statistics
import sys
import time
from pathlib import Path

FIELDS = 25
TRAINING_ROWS = 30_000
PAIRS = 60
MODELS = {1: "default model", 2: f"{FIELDS} fields and {PAIRS} pairs"}
PEERS = ("optbinning", "lightgbm", "ebm_4_bags")
ID, DATE, TARGET = "application_id", "applied_on", "defaulted"


def generate_loans(rows, seed):
    """Generate loans with 25 fields, of which 8 are text: 6 bureau fields become named bands."""
    import numpy as np
    import polars as pl

    from pdscore.training import synthetic_book

    loans = synthetic_book(rows, fields=FIELDS, seed=seed).frame.drop(DATE)
    sample = synthetic_book(TRAINING_ROWS, fields=FIELDS).frame
    for number, levels in enumerate((4, 7, 10, 14, 35, 50), 1):
        name = f"bureau_{number:02}"
        edges = np.quantile(sample[name], np.arange(1, levels) / levels)
        bands = pl.Series(name, [f"Band {band} of {levels}" for band in range(1, levels + 1)])
        loans = loans.with_columns(bands.gather(np.searchsorted(edges, loans[name])))
    return loans


def add_pairs(artifact, count):
    """Pad `artifact` to `count` pairs. The added pairs are unfitted and only for timing."""
    import dataclasses
    import itertools
    import random

    from pdscore.scoring.model import Pair

    model = artifact.model
    sides = random.Random(0).sample(list(itertools.combinations(model.curves, 2)), count)
    added = [Pair(left=left, right=right, weight=0.1, offset=0) for left, right in sides]
    pairs = (*model.pairs, *added)[:count]
    return dataclasses.replace(artifact, model=model.model_copy(update={"pairs": pairs}))


def prepare(directory, *sizes):
    """Write the data, a default model (version 1) and one with all fields and 60 pairs (2)."""
    from pdscore.model_store import Store
    from pdscore.training import train

    loans, store = generate_loans(TRAINING_ROWS, 0), Store(directory / "models")
    loans.write_parquet(directory / "training.parquet")
    every_field = loans.drop(ID, TARGET).columns
    large = train(loans, TARGET, id=ID, include=every_field, shapes="free").artifact
    for artifact in (train(loans, TARGET, id=ID).artifact, add_pairs(large, PAIRS)):
        number, model = store.save(artifact).number, artifact.model
        print(f"Version {number} has {len(model.fields)} fields and {len(model.pairs)} pairs.")
    for rows in set(map(int, sizes)):
        applications = generate_loans(rows, 1).drop(TARGET)
        applications.write_parquet(directory / f"{rows}.parquet")
        applications.write_csv(directory / f"{rows}.csv")


def fit_peers(directory):
    import pandas as pd

    from benchmarks import peer_models

    loans = pd.read_parquet(directory / "training.parquet").drop(columns=ID)
    labels = loans.pop(TARGET)
    for name in PEERS:
        model = getattr(peer_models, f"fit_{name}")(loans, labels)
        (directory / f"{name}.pickle").write_bytes(pickle.dumps(model))


def score_peer_file(directory, name):
    """Score the file `name` with minimal pandas code, writing only the id and the PD."""
    import pandas as pd

    model = pickle.loads((directory / "optbinning.pickle").read_bytes())
    is_csv = name.endswith(".csv")
    frame = (pd.read_csv if is_csv else pd.read_parquet)(directory / name)
    scored = pd.DataFrame({ID: frame.pop(ID), "pd": model.predict_proba(frame)[:, 1]})
    (scored.to_csv if is_csv else scored.to_parquet)(directory / f"peer-{name}", index=False)


def measure_peer_frames(directory, rows):
    import pandas as pd

    frame = pd.read_parquet(directory / f"{rows}.parquet").drop(columns=ID)
    models = {name: pickle.loads((directory / f"{name}.pickle").read_bytes()) for name in PEERS}
    _print_times({name: (model.predict_proba, frame) for name, model in models.items()})


def measure_pdscore_frames(directory, rows):
    import pandas as pd
    import polars as pl

    from pdscore.training.model import TrainedModel

    model = TrainedModel.load(directory / "models", 2)
    polars = pl.read_parquet(directory / f"{rows}.parquet").drop(ID)
    pandas = pd.DataFrame({cells.name: cells.to_numpy() for cells in polars})
    _print_times(
        {
            "pdscore predict_pd, pandas": (model.predict_pd, pandas),
            "pdscore predict_pd, polars": (model.predict_pd, polars),
            "pdscore score, pandas": (model.score, pandas),
        }
    )


def measure_sql(directory, rows):
    """Time the exported query on DuckDB, from one in-memory table into another."""
    import duckdb
    import numpy as np
    import polars as pl

    from pdscore.training import TrainedModel
    from pdscore.training.export.sql import build_scoring_query

    path, database = directory / f"{rows}.parquet", duckdb.connect()
    database.execute("SET enable_progress_bar = false")
    database.execute("CREATE TABLE loans AS SELECT * FROM read_parquet(?)", [str(path)])
    print("\n| Model | Rows a second on DuckDB | Largest difference in PD |\n|---|--:|--:|")
    for version, name in MODELS.items():
        model = TrainedModel.load(directory / "models", version)
        query = build_scoring_query(model.artifact.model, "duckdb", "loans", keep=[ID])
        statement = f"CREATE OR REPLACE TABLE scores AS {query}"
        seconds = statistics.median(_measure_seconds(database.execute, statement) for _ in range(3))
        pds = database.execute(f"SELECT pd FROM scores ORDER BY {ID}").fetchnumpy()["pd"]
        difference = np.abs(pds - model.predict_pd(pl.read_parquet(path).sort(ID))).max()
        print(f"| {name} | {int(rows) / seconds:,.0f} | {difference:.0e} |")


def _print_times(calls):
    """Print the median seconds for a single row (over 300 rows) and for the full frame."""
    times = {}
    for name, (call, frame) in calls.items():
        row_seconds = statistics.median(
            _measure_seconds(call, frame[row : row + 1]) for row in range(300)
        )
        frame_seconds = [_measure_seconds(call, frame)]
        while sum(frame_seconds) < 3 and len(frame_seconds) < 5:
            frame_seconds.append(_measure_seconds(call, frame))
        times[name] = row_seconds, statistics.median(frame_seconds)
    print(json.dumps(times))


def _measure_seconds(call, frame):
    start = time.perf_counter()
    call(frame)
    return time.perf_counter() - start


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
