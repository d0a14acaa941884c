"""Fits one model to each train-N.parquet in a directory, and scores the matching test-N.parquet.

A fit returns its predictor and its numbers of fields and of pairs, which are not counted for peers.
It runs in the product's environment or in the peers'. Each fit is timed from a frame in memory.
"""

import json
import re
import sys
import time
import warnings
from pathlib import Path

TARGET, GROUP = "defaulted", "borrower"
SETTINGS = {
    "pdscore": {},
    "earlier": {},
    "pdscore_ten": {"max_fields": 10},
    "pdscore_ten_monotone": {"max_fields": 10, "shapes": "monotone"},
    "pdscore_free": {"shapes": "free"},
    "pdscore_no_pairs": {"pairs": 0},
    "pdscore_linear": {"basis": "linear"},
}


def load_pdscore_backend(name):
    import polars as pl

    from pdscore.training import train

    def fit(frame):
        group = GROUP if GROUP in frame.columns else None
        fields = [column for column in frame.columns if column not in (TARGET, GROUP)]
        settings = {"holdout": 0, "unknown": "average", "group": group, "allow": fields}
        model = train(frame, TARGET, **settings, **SETTINGS[name])
        return model.predict_pd, len(model.fields), len(model.artifact.model.pairs)

    return pl.read_parquet, fit


def load_peer_backend(name):
    import pandas as pd

    from benchmarks import peer_models

    warnings.simplefilter("ignore")

    def select_fields(frame):
        return frame.drop(columns=[TARGET, GROUP], errors="ignore")

    def fit(frame):
        model = getattr(peer_models, f"fit_{name}")(select_fields(frame), frame[TARGET].to_numpy())
        return (
            lambda test: model.predict_proba(select_fields(test))[:, 1],
            select_fields(frame).shape[1],
            0,
        )

    return pd.read_parquet, fit


def main(name, directory):
    read, fit = (load_pdscore_backend if name in SETTINGS else load_peer_backend)(name)
    run_warmup(fit, read(directory / "test-0.parquet"))
    fits = []
    for path in sorted(directory.glob("train-*")):
        frame = read(path)
        start = time.perf_counter()
        predict, *size = fit(frame)
        seconds = time.perf_counter() - start
        del frame
        pds = predict(read(str(path).replace("train-", "test-")))
        fits.append((pds.tolist(), seconds, *size))
    # Unlike getrusage, this does not inherit the peak of the process that started this one.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    (directory / "result.json").write_text(json.dumps({"fits": fits, "peak": peak}))


def run_warmup(fit, frame):
    """Run a small untimed fit to load libraries and start workers."""
    fields = [name for name in frame.columns if name not in (TARGET, GROUP)]
    fit(frame[[TARGET, *fields[:2]]][:: 1 + len(frame) // 2_000])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
