"""Monitoring of trained models over years of simulated lending."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from pdscore.model_store import Store
from pdscore.service.ledger import Location
from pdscore.training import train
from pdscore.training.data.synthetic import DATE, ID, TARGET, synthetic_book
from tests.lender import (
    START,
    THRESHOLD,
    Clock,
    Lender,
    add_calendar_months,
    lend_over_http,
    post_outcomes,
)
from tests.serving import open_client, run_cli

pytestmark = pytest.mark.system


@pytest.fixture
def anyio_backend():
    return "asyncio"


def train_store(directory, rows, seed):
    dataset = synthetic_book(rows, seed=seed).frame.drop(ID, DATE)
    Store(directory).save(train(dataset, TARGET, horizon_months=12).artifact)
    return Store(directory)


class LendingSimulation:
    """Sends 1,500 applications per month through the service."""

    def __init__(self):
        self.clock, self.random, self.unreported = Clock(), np.random.default_rng(0), []

    async def run_month(self, client, month, factor=1, income=1.0):
        self.clock.today = today = add_calendar_months(START, month)
        dataset = synthetic_book(1500, seed=1 + month)
        dataset = replace(dataset, frame=dataset.frame.with_columns(pl.col("income") * income))
        self.unreported += await lend_over_http(client, dataset, factor, today, self.random)
        await post_outcomes(client, [report for report in self.unreported if report.date <= today])
        self.unreported = [report for report in self.unreported if report.date > today]


async def fetch_alarms(client):
    return (await client.get("/v1/monitoring")).raise_for_status().json()["alarms"]


@pytest.mark.anyio
async def test_drift_is_attributed_and_doubled_default_rate_alarms_after_maturity(tmp_path):
    store, simulation, first_seen = (
        train_store(tmp_path / "models", 20_000, seed=0),
        LendingSimulation(),
        {},
    )
    async with open_client(store, clock=simulation.clock) as client:
        for month in range(21):
            await simulation.run_month(client, month, 1 + (month == 6), 1.5 if month == 18 else 1.0)
            for alarm in await fetch_alarms(client) if month >= 17 else ():
                first_seen.setdefault((alarm["period"], alarm["kind"], alarm["subject"]), month)
    first_seen.pop(("2025-07", "score_drift", None), None)
    assert first_seen == {
        ("2025-07", "field_drift", "income"): 18,
        ("2024-07", "default_rate", None): 18,
    }


@pytest.mark.anyio
async def test_recalibration_clears_default_rate_alarm(tmp_path):
    store, simulation = train_store(tmp_path / "models", 20_000, seed=0), LendingSimulation()
    async with open_client(store, clock=simulation.clock) as client:
        for month in range(21):
            await simulation.run_month(client, month, factor=1 + (month >= 6))
        [alarm] = await fetch_alarms(client)
    assert (alarm["kind"], alarm["period"], alarm["current"]) == ("default_rate", "2024-09", True)
    assert "pdscore recalibrate" in alarm["message"]

    # The CLI uses the system clock, so recent cohorts count as matured but have low coverage.
    for arguments in (["recalibrate"], ["promote", 2]):
        result = run_cli(*arguments, "--store", store.location)
        assert result.returncode == 0, result.stderr
        print(result.stdout)
    async with open_client(store, clock=simulation.clock) as client:
        for month in range(21, 39):
            await simulation.run_month(client, month, factor=2)
        findings = (await client.get("/v1/monitoring")).json()
    assert {(alarm["version"], alarm["role"]) for alarm in findings["alarms"]} == {(1, "other")}
    recalibrated = findings["versions"][1]
    assert [period["backtest"]["verdict"] for period in recalibrated["periods"][:6]] == [
        "no_alarm"
    ] * 6
    print(
        findings["versions"][0]["periods"][8]["backtest"]["overall"],
        recalibrated["matured"]["overall"],
    )


def has_any_alarm(store, location, seed):
    """Return whether quarterly monitoring of a stationary population ever raises an alarm."""
    monthly_count = (150, 400, 1000)[seed % 3]
    dataset = synthetic_book(24 * monthly_count, seed=1000 + seed)
    scorer = store.load().scorer
    coded = scorer.encode(dataset.frame.select(scorer.names).to_dicts())
    lender = Lender(store, location, seed)
    with lender.ledger:
        for month, rows in enumerate(np.split(np.arange(24 * monthly_count), 24)):
            lender.lend(coded[:, rows], THRESHOLD, lambda _, rows=rows: dataset.true_pd[rows])
            lender.wait(1)
            if month % 3 == 2 and (findings := lender.run_monitor())["alarms"]:
                return True
    assert findings["versions"][0]["matured"]["verdict"] == "no_alarm"
    return False


def test_false_alarm_rate_is_at_most_5_percent(tmp_path):
    stores = [train_store(tmp_path / f"models-{seed}", 6000, seed) for seed in range(25)]
    alarmed_seeds = [
        seed
        for seed in range(100)
        if has_any_alarm(stores[seed % 25], Location(str(tmp_path / f"{seed}.sqlite")), seed)
    ]
    print(f"{len(alarmed_seeds)} of 100 alarmed")
    assert len(alarmed_seeds) <= 5


def test_training_on_approved_loans_gives_caution_without_drift_alarm(tmp_path):
    history, store = synthetic_book(20_000, seed=0), Store(tmp_path / "models")
    approved = history.frame.filter(history.true_pd < 0.05).drop(ID, DATE)
    scorer = store.save(train(approved, TARGET, unknown="average").artifact).scorer
    alarm_count = 0
    for seed in range(30):
        lender = Lender(store, Location(str(tmp_path / f"{seed}.sqlite")))
        frame = synthetic_book(12 * (150, 400, 1000)[seed % 3], seed=1 + seed).frame
        with lender.ledger:
            for coded in np.hsplit(scorer.encode(frame.select(scorer.names).to_dicts()), 12):
                lender.decide(coded)
                lender.wait(1)
            findings = lender.run_monitor()
        assert "score_drift" in {caution["kind"] for caution in findings["cautions"]}
        alarm_count += bool(findings["alarms"])
    print(f"{alarm_count} of 30 alarmed")
    assert alarm_count <= 1


def train_on_sample(design, seed):
    """Train on a sample stratified by outcome, as `design` specifies."""
    frame = synthetic_book(40_000, seed=seed, default_rate=0.02).frame.drop(ID, DATE)
    is_default, row = pl.col(TARGET) == 1, pl.int_range(pl.len())
    if design == "defaults weighted":
        frame = synthetic_book(8000, seed=seed, default_rate=0.3).frame.drop(ID, DATE)
        sample = frame.filter(~is_default | (row % 10 == 0))
        settings = {"weight": "weight"}
        sample = sample.with_columns(weight=pl.when(is_default).then(10).otherwise(1))
    elif design == "goods weighted":
        sample, settings = frame.filter(is_default | (row % 50 == 0)), {"weight": "weight"}
        sample = sample.with_columns(weight=pl.when(is_default).then(1).otherwise(50))
    else:
        sample, settings = frame.filter(is_default | (row % 20 == 0)), {"base_rate": 0.02}
    return train(sample, TARGET, horizon_months=12, pairs=0, **settings).artifact


@pytest.mark.parametrize("design", ["goods weighted", "defaults weighted", "base rate"])
def test_alarms_retain_size_and_power_under_outcome_sampling(tmp_path, design):
    rate, alarm_counts = 0.3 if design == "defaults weighted" else 0.02, {1: 0, 2: 0}
    dataset = synthetic_book(20_000, seed=999, default_rate=rate)
    rows = dataset.frame.drop(ID, DATE, TARGET).to_dicts()
    for seed in range(20):
        store = Store(tmp_path / f"models-{seed}")
        scorer = store.save(train_on_sample(design, seed), force="a simulation").scorer
        coded = scorer.encode(rows)
        for odds in alarm_counts:
            true_pd = odds * dataset.true_pd / (1 + (odds - 1) * dataset.true_pd)
            lender = Lender(store, Location(str(tmp_path / f"{seed}-{odds}.sqlite")), seed)
            with lender.ledger:
                lender.lend(coded, truth=lambda _, true_pd=true_pd: true_pd)
                lender.wait(12)
                kinds = {alarm["kind"] for alarm in lender.run_monitor()["alarms"]}
            alarm_counts[odds] += bool(kinds) if odds == 1 else "default_rate" in kinds
    print(f"{design}: of 20, {alarm_counts[1]} false alarms, {alarm_counts[2]} true alarms")
    assert alarm_counts[1] <= 2
    assert alarm_counts[2] >= 18
