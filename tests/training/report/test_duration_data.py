"""Reports on files with durations, and on files that lack them."""

import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from benchmarks.known_hazards import SCENARIOS, SETTINGS, generate_loans
from pdscore.cli.main import app
from pdscore.model_store import Store
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.target import add_months
from pdscore.training import recalibrate, train
from pdscore.training.report.validation import validate

AS_OF = "2025-01-01"


def generate_table(row_count, seed, scenario="all three"):
    return generate_loans(SCENARIOS[scenario], row_count, seed)[0]


def censor_table(frame, months):
    """Return `frame` as it was known when each loan was at most `months` old."""
    is_later = pl.col("months") > months
    status = pl.when(is_later).then(pl.lit("open")).otherwise("status")
    return frame.with_columns(status=status, months=pl.min_horizontal("months", months))


def label_at_horizon(frame, months):
    """Return the loans with a known outcome within `months`, labelled in the column `bad`."""
    known = frame.filter((pl.col("status") != "open") | (pl.col("months") >= months))
    is_bad = (pl.col("status") == "default") & (pl.col("months") <= months)
    return known.with_columns(bad=is_bad).drop("status", "months")


def add_dates(frame):
    """Replace `months` with dates that agree with it on `AS_OF`."""
    months, is_open = frame["months"].to_numpy(), (frame["status"] == "open").to_numpy()
    # The generator draws ages uniformly up to 48 months, and a closed loan is at least as old.
    ages = np.where(is_open, months, np.random.default_rng(0).integers(months, 49))
    start = add_months(np.full(len(frame), np.datetime64(AS_OF)), -ages)
    return frame.drop("months").with_columns(start=start, end=add_months(start, months))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Version 1 has a term structure, and version 2 a single horizon of 24 months."""
    directory = tmp_path_factory.mktemp("term")
    generate_table(8_000, 0).write_csv(directory / "loans.csv")
    train(directory / "loans.csv", **SETTINGS, pairs=0).save(directory / "models")
    labelled = label_at_horizon(generate_table(3_000, 9), 24)
    train(labelled, "bad", horizon_months=24, pairs=0).save(directory / "models")
    return directory


@pytest.fixture(scope="module")
def version(directory):
    return Store(directory / "models").load(1)


@pytest.fixture(scope="module")
def single_horizon_version(directory):
    return Store(directory / "models").load(2)


@pytest.fixture(scope="module")
def loans():
    return generate_table(8_000, 1)


def test_every_section_uses_the_outcome_at_the_horizon(version, loans):
    report = validate(version, loans, audit="home", incumbent="score", pricing={"threshold": 0.1})
    expected_rate = report["term_structure"]["observed_pd"][12]
    expected_count = label_at_horizon(loans, 12)["bad"].sum()
    assert report["strategy"]["rows"][-1]["default_rate"] == pytest.approx(expected_rate)
    assert report["data"]["defaults"] == report["incumbent"]["defaults"] == expected_count
    audited_defaults = sum(group["defaults"] for group in report["audit"][0]["groups"])
    assert audited_defaults / len(loans) == pytest.approx(expected_rate)


def test_drift_includes_young_loans(version, loans):
    young = censor_table(generate_table(4_000, 2), 2).with_columns(pl.col("score") - 150)
    report = validate(version, pl.concat([loans, young.filter(pl.col("status") == "open")]))
    assert "score" in [shift["field"] for shift in report["drift"] if shift["shifted"]]


def test_loans_younger_than_the_horizon_are_rejected(version, loans):
    with pytest.raises(DataError, match="observed for the horizon of 12 months"):
        validate(version, censor_table(loans, 8))


def test_labels_without_durations_must_be_named(version, loans):
    closed = loans.filter(pl.col("status") != "open").drop("months")
    for evaluate in (validate, recalibrate):
        with pytest.raises(DataError, match="does not say which defaulted within 12 months"):
            evaluate(version, closed)
    labelled = label_at_horizon(loans, 12)
    report = validate(version, labelled, target="bad", bad=["true"], good=["false"])
    assert report["data"]["defaults"] == labelled["bad"].sum()


def test_training_data_keeps_its_durations(version, directory):
    assert validate(version, directory / "loans.csv", bad=["default"])["file"]["is_training_data"]
    with pytest.raises(SettingsError, match="This is the training data"):
        validate(version, directory / "loans.csv", duration="term")


@pytest.mark.system
def test_versions_trained_on_end_dates_are_compared_on_their_training_file(loans, tmp_path):
    add_dates(loans).write_csv(path := tmp_path / "loans.csv")
    settings = SETTINGS | {"duration": None, "date": "start", "end_date": "end", "as_of": AS_OF}
    first = train(path, **settings, pairs=0).save(tmp_path / "models")
    add_dates(generate_table(3_000, 3)).write_csv(tmp_path / "other.csv")
    second = train(tmp_path / "other.csv", **settings, pairs=0).save(tmp_path / "models")
    assert validate(first, path, against=second)["against"]["rows"] == first.metrics.rows


def test_comparison_is_the_same_in_either_direction(version, single_horizon_version, loans):
    frame = loans.with_columns(bad=pl.col("status") == "default")
    forward = validate(version, frame, against=single_horizon_version)["against"]
    backward = validate(single_horizon_version, frame, against=version)["against"]
    assert forward["horizon_months"] == backward["horizon_months"] == 24
    assert forward["log_loss_lead"]["value"] == pytest.approx(-backward["log_loss_lead"]["value"])


def test_single_horizon_version_uses_durations_only_on_request(single_horizon_version, loans):
    labels = {"target": "status", "bad": ["default"], "good": ["open", "matured", "prepaid"]}
    dated = add_dates(loans)
    options = {"date": "start", "default_date": "end", "as_of": AS_OF}
    report = validate(single_horizon_version, dated, **labels, **options)
    assert (
        report["data"]["rows"] == (dated["start"].to_numpy() <= np.datetime64("2023-01-01")).sum()
    )
    report = validate(single_horizon_version, loans, **labels, duration="months")
    assert report["data"]["rows"] == len(label_at_horizon(loans, 24))
    assert report["term_structure"] is None


def test_report_command_takes_other_duration_columns(directory, version, loans, tmp_path):
    status = pl.col("status").replace("prepaid", "early")
    loans.with_columns(status).rename({"months": "age"}).write_csv(tmp_path / "later.csv")
    arguments = ["report", tmp_path / "later.csv", "--store", directory / "models", "--json"]
    arguments += ["--duration", "age", "--prepaid", "early"]
    report = json.loads(CliRunner().invoke(app, list(map(str, arguments))).stdout)
    expected = validate(version, loans)["term_structure"]
    for key in ("observed_pd", "observed_prepayment"):
        assert report["term_structure"][key] == pytest.approx(expected[key])
