"""`pdscore monitor` across purges, promotions and clock steps, and what its runs disclose."""

import json
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.model_store import Store
from pdscore.scoring.reference import describe_population
from pdscore.service.ledger import locate
from tests.lender import SCORER, Lender, build_calibrated_artifact, generate_applicants


@pytest.fixture
def lender(tmp_path):
    store = Store(tmp_path / "models")
    store.save(build_calibrated_artifact())
    simulated = Lender(store, locate(None, store.location))
    with simulated.ledger:
        yield simulated


def run_command(lender, *arguments):
    argv = [*arguments, "--json", "--store", lender.store.location]
    return json.loads(CliRunner().invoke(app, argv, catch_exceptions=False).stdout)


def decide_month(lender, income_factor=1, caller="web", count=1200):
    encoded = generate_applicants(count, lender.random)
    encoded[0] *= income_factor
    lender.decide(encoded, caller=caller)
    lender.wait(1)


def promote_version(lender, artifact):
    lender.version = lender.store.save(artifact)
    lender.store.promote(lender.version.number)


def get_current_alarms(lender, *options):
    alarms = run_command(lender, "monitor", *options)["alarms"]
    return {
        (alarm["version"], alarm["subject"])
        for alarm in alarms
        if alarm["current"] and alarm["role"] == "champion" and alarm["subject"]
    }


@pytest.mark.parametrize("launch_size", [300, 1200])
def test_alarm_survives_purge_of_launch_period(lender, launch_size):
    decide_month(lender, count=launch_size)
    decide_month(lender, 100, "broker")
    decide_month(lender, 100)
    assert run_command(lender, "purge", "--before", "2024-02-01")["decisions"] == launch_size
    assert get_current_alarms(lender) == {(1, "income")}
    assert get_current_alarms(lender, "--caller", "web") == {(1, "income")}
    assert run_command(lender, "monitor", "--caller", "other")["versions"] == []
    decide_month(lender)
    assert get_current_alarms(lender) == set()


def test_alarm_survives_promotions_and_purge(lender):
    decide_month(lender)
    for seed in (1, 2):
        promote_version(lender, build_calibrated_artifact(seed=seed))
        decide_month(lender, 100)
    decide_month(lender, 100)
    assert get_current_alarms(lender) == {(3, "income")}
    assert get_current_alarms(lender, "--version", "3") == {(3, "income")}
    run_command(lender, "purge", "--before", "2024-04-01")
    assert get_current_alarms(lender) == {(3, "income")}
    decide_month(lender)
    assert get_current_alarms(lender) == set()


def test_retraining_on_shifted_population_clears_alarm(lender):
    decide_month(lender)
    decide_month(lender, 3)
    encoded = generate_applicants(20_000, lender.random)
    encoded[0] *= 3
    reference = describe_population(SCORER.model.fields, encoded, SCORER.score(encoded).pd)
    promote_version(lender, replace(build_calibrated_artifact(), reference=reference))
    decide_month(lender, 3)
    assert get_current_alarms(lender) == set()


def test_shift_present_since_launch_raises_no_alarm(lender):
    decide_month(lender, 3)
    promote_version(lender, build_calibrated_artifact(seed=1))
    decide_month(lender, 3)
    assert run_command(lender, "monitor")["verdict"] == "no_alarm"


def test_future_cohorts_are_flagged_and_keep_alarm(lender):
    decide_month(lender)
    decide_month(lender, 100)
    lender.clock.today = date.today() + timedelta(365)
    decide_month(lender)
    findings = run_command(lender, "monitor")
    assert get_current_alarms(lender) == {(1, "income")}
    assert "future" in [warning["kind"] for warning in findings["cautions"]]
    assert findings["versions"][0]["periods"][-1]["drift"]["verdict"] == "no_verdict"


def test_differencing_runs_does_not_disclose_single_pd(lender):
    def sum_pds(*options):
        [version] = run_command(lender, "monitor", "--period", "year", *options)["versions"]
        return sum(period["mean_pd"] * period["applications"] for period in version["periods"])

    lender.decide(generate_applicants(200, lender.random), caller="web")
    sum_before = sum_pds()
    lender.clock.today = date(2024, 1, 10)
    _, [single_pd] = lender.decide(generate_applicants(1, lender.random), caller="broker")
    assert sum_pds("--since", "2024-01-10") == sum_pds("--since", "2024-01-11")
    differences = sum_pds() - np.array([sum_before, sum_pds("--caller", "web")])
    assert differences == pytest.approx(differences.round(1))
    assert not np.isclose(differences, single_pd, rtol=0.01).any()
