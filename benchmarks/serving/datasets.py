"""Trains the models, and draws the applications that are sent to them."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.datasets import TARGET, load_public_dataset
from benchmarks.peers import ensure_peer_python
from benchmarks.serving.servers import CANARY, EARLIER, PEERS, build_environment
from pdscore.model_store import Store
from pdscore.training import train
from pdscore.training.data import synthetic

APPLICATION_COUNT = 10_000
CANARY_FRACTION = 0.1
DURATIONS = "lendingclub_durations"
"""The dataset whose model has a term structure."""
_DURATION_OPTIONS = {
    "bad": "default",
    "prepaid": "prepaid",
    "good": ["open", "matured"],
    "duration": "months_observed",
    "term": "term_months",
    "horizon_months": 12,
}


@dataclass(frozen=True)
class Dataset:
    applications: pl.DataFrame
    pds: list[float]
    """The expected PD of each application."""
    shape: str


def prepare_dataset(
    name: str, data: Path, stores: Path, directory: Path, earlier: str | None
) -> Dataset:
    """Train on the public or synthetic dataset `name`, and copy its store to `directory`.

    Requests hold every input, used or not, and the peers use them all. The dataset `EARLIER`
    is taiwan, trained by the program `earlier`.
    """
    options = {}
    if name == DURATIONS:
        frame = pl.read_parquet(data / f"{name}.parquet").rename({"status": TARGET})
        frame, options = frame.drop("origination_date", "end_date"), _DURATION_OPTIONS
    elif name.startswith("synthetic-"):
        frame = synthetic.synthetic_book(fields=int(name.partition("-")[2])).frame
    else:
        frame = load_public_dataset(data, "taiwan" if name == EARLIER else name)
    store = Store(stores / f"{name}-store")
    if not store.versions() and name == EARLIER:
        frame.write_csv(directory / "loans.csv")
        command = [
            earlier,
            "train",
            directory / "loans.csv",
            "--target",
            TARGET,
            "--store",
            store.path,
        ]
        environment = build_environment(is_earlier=True)
        for _ in ("champion", "canary"):
            subprocess.run(command, check=True, capture_output=True, env=environment)
    elif not store.versions():
        trained = train(frame, TARGET, **options)
        trained.save(store, force="a benchmark")
        trained.save(store)  # The canary.
    shutil.copytree(store.path, directory / name)
    with_canary = Store(shutil.copytree(store.path, directory / f"{name}{CANARY}"))
    with_canary.start_canary(2, CANARY_FRACTION, force="a benchmark")
    scorer = store.load().scorer
    inputs = (*scorer.names, *(unused.name for unused in scorer.model.unused))
    names = tuple(name for name in frame.columns if name in inputs)
    frame = frame.sample(APPLICATION_COUNT + 500, shuffle=True, seed=0)
    pds = scorer.score(scorer.encode(frame.select(scorer.names).to_dicts())).pd
    frame = frame.filter(~np.isnan(pds))[:APPLICATION_COUNT]
    if name == "taiwan":
        _fit_peers(frame, names, directory)
    shape = f"{len(scorer.names)} fields of {len(names)} inputs, {len(scorer.model.pairs)} pairs"
    return Dataset(frame.select(names), pds[~np.isnan(pds)][:APPLICATION_COUNT].tolist(), shape)


def _fit_peers(frame: pl.DataFrame, names: tuple[str, ...], directory: Path) -> None:
    (directory / "names.json").write_text(json.dumps(names))
    np.savez(directory / "dataset.npz", values=frame.select(names).to_numpy(), labels=frame[TARGET])
    subprocess.run([ensure_peer_python("serving"), PEERS / "fit.py"], cwd=directory, check=True)
