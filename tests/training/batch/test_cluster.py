"""Tests on a local Dask cluster with two worker processes, one of which is killed."""

import json
import os
import signal
import subprocess
import sys
import time

import polars as pl
import pytest

from benchmarks.known_hazards import SCENARIOS, SETTINGS, generate_loans
from pdscore.scoring.errors import SettingsError
from pdscore.training import train
from pdscore.training.batch.cluster import connect, use_cluster
from pdscore.training.data.synthetic import synthetic_book
from pdscore.training.model import TrainedModel
from tests.models import build_artifact, generate_applications
from tests.monthly_models import LOAN, build_monthly_model

PDSCORE = [sys.executable, "-m", "pdscore.cli"]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    from distributed import LocalCluster

    monkeypatch.chdir(tmp_path)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


def run_with_worker_kill(cluster, *arguments):
    """Run the CLI with `arguments`, and kill a busy worker after some tasks have finished."""
    scheduler = cluster.scheduler
    command = [*PDSCORE, *arguments, "--json", "--cluster", cluster.scheduler_address]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            deadline, busy = time.monotonic() + 120, []
            while not busy:
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.005)
                if sum(step[2] == "memory" for step in list(scheduler.transition_log)) > 3:
                    busy = [
                        worker.name
                        for worker in list(scheduler.workers.values())
                        if worker.processing
                    ]
            os.kill(cluster.workers[busy[0]].pid, signal.SIGKILL)
            output = process.communicate(timeout=240)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    return json.loads(output)


@pytest.mark.system
def test_scoring_survives_worker_loss(cluster, store, tmp_path):
    applications = pl.DataFrame(generate_applications(500)).sample(
        400_000, with_replacement=True, seed=0
    )
    (tmp_path / "in").mkdir()
    for number, partition in enumerate(applications.with_row_index("id").iter_slices(10_000)):
        partition.write_parquet(f"in/part.{number}.parquet")
    score = ["score", "in", "--store", store.path, "--threshold", "0.05", "--output"]
    totals = run_with_worker_kill(cluster, *score, "partitions")
    subprocess.run([*PDSCORE, *score, "local.parquet"], check=True)
    single_file_arguments = [*score, "single.parquet", "--cluster", cluster.scheduler_address]
    subprocess.run([*PDSCORE, *single_file_arguments], check=True)
    assert (totals["rows"], len(os.listdir("partitions"))) == (len(applications), 40)
    assert pl.read_parquet("partitions").equals(pl.read_parquet("local.parquet"))
    assert pl.read_parquet("single.parquet").equals(pl.read_parquet("local.parquet"))


@pytest.mark.system
def test_months_are_scored_on_a_cluster(cluster):
    model = TrainedModel(build_artifact(build_monthly_model()))
    model.save("models")
    loans = pl.DataFrame([LOAN | {"age": age} for age in range(70)])
    loans.write_parquet("loans.parquet")
    score = ["score", "loans.parquet", "--output", "scored.parquet", "--months", "24"]
    options = ["--months-on-book", "age", "--cluster", cluster.scheduler_address]
    subprocess.run([*PDSCORE, *score, *options], check=True)
    expected = model.score(loans, months=[24], months_on_book="age")
    assert pl.read_parquet("scored.parquet").equals(expected)


@pytest.mark.system
def test_training_survives_worker_loss(cluster):
    frame = synthetic_book(20_000).frame
    frame.write_parquet("loans.parquet")
    run_with_worker_kill(cluster, "train", "loans.parquet", "--target", "defaulted")
    cluster_model, local_model = TrainedModel.load("models", 1), train(frame, "defaulted")
    assert cluster_model.predict_pd(frame).tolist() == local_model.predict_pd(frame).tolist()


def test_missing_dask_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(SettingsError, match=r"pdscore\[dask\]"), connect("tcp://127.0.0.1:1"):
        pass


@pytest.mark.system
def test_durations_give_the_same_model_on_a_cluster(cluster):
    loans, _ = generate_loans(SCENARIOS["all three"], 8_000)
    with use_cluster(cluster.scheduler_address):
        model = train(loans, **SETTINGS)
    assert model.artifact.model == train(loans, **SETTINGS).artifact.model
