"""Unlabelled applicants are compared with the range of the training rows."""

import numpy as np
import polars as pl
import pytest

from pdscore.model_store import Store
from pdscore.training.report.validation import validate
from pdscore.training.report.validation_page import render_validation_page
from tests.training.datasets import build_frame, train_model

BANKRUPT = "<i>bankrupt"
IS_DECLINED = (pl.col("score") < -1) | (pl.col(BANKRUPT) == 1) | (pl.col("home") == "boat")


def generate_applicants(seed, rows=3_000):
    rng = np.random.default_rng(seed)
    columns = {
        "score": rng.normal(size=rows).round(3),
        "home": rng.choice(["own", "rent", "boat"], rows, p=[0.5, 0.45, 0.05]),
        BANKRUPT: (rng.random(rows) < 0.04).astype(int),
    }
    return build_frame(columns, -columns["score"] - 1.5 + (columns["home"] == "rent"), seed)


def count_outside_rows(applicants, approved):
    outside = applicants.select(
        ~pl.col("score").is_between(approved["score"].min(), approved["score"].max()),
        pl.col("home") == "boat",
        pl.col(BANKRUPT) == 1,
    )
    return outside.sum().row(0, named=True), int(outside.to_numpy().any(axis=1).sum())


@pytest.mark.parametrize("from_file", [False, True])
def test_declined_applicants_outside_the_training_range_are_counted(tmp_path, from_file):
    frame = generate_applicants(0).with_columns(
        y=pl.when(~IS_DECLINED).then("y"), cause=pl.when(IS_DECLINED).then(pl.lit("policy"))
    )
    frame.write_csv(tmp_path / "loans.csv")
    model = train_model(tmp_path / "loans.csv" if from_file else frame, holdout=0, pairs=0)
    approved, declined = frame.filter(~IS_DECLINED), frame.filter(IS_DECLINED)
    counts, total = count_outside_rows(declined, approved)
    coverage = model.artifact.provenance.unlabelled
    assert (coverage.rows, coverage.outside_rows) == (len(declined), total)
    assert {x.field: x.outside_rows for x in coverage.fields} == counts | {"cause": len(declined)}
    cautions = [text for text in model.metrics.cautions if "no outcome" in text]
    assert f"{total:,} (100.0%) lie outside the training range, on score" in cautions[0]
    assert cautions[1].startswith("Constant in training")
    assert BANKRUPT in cautions[1]
    assert not any("cause" in text for text in cautions)

    model.save(tmp_path / "models")
    applicants = generate_applicants(1).drop("y")
    report = validate(Store(tmp_path / "models").load(1), applicants)
    counts, total = count_outside_rows(applicants, approved)
    unlabelled = report["file"]["unlabelled"]
    assert (unlabelled["rows"], unlabelled["outside_rows"]) == (len(applicants), total)
    assert {field["field"]: field["outside_rows"] for field in unlabelled["fields"]} == counts
    report_cautions = [text for text in report["verdict"]["cautions"] if "no outcome" in text]
    assert report_cautions[:2] == cautions
    assert len(report_cautions) == 4
    page = render_validation_page(report)
    assert "no: constant" in page
    assert BANKRUPT not in page


def test_unlabelled_rows_from_the_same_population_raise_nothing():
    rng = np.random.default_rng(0)
    frame = generate_applicants(0).with_columns(
        y=pl.when(pl.int_range(pl.len()) < 300).then("y"),
        **{f"noise_{index}": rng.normal(size=3_000) for index in range(20)},
    )
    model = train_model(frame, pairs=0)
    provenance = model.artifact.provenance
    assert provenance.unlabelled.outside_rows > 0
    assert not any("training range" in x for x in (*model.metrics.cautions, *provenance.notes))


def test_running_loans_are_not_counted_as_applicants():
    frame = generate_applicants(0)
    status = (
        pl.when(pl.col("score") > 1)
        .then(pl.lit("Current"))
        .when(pl.col("score") < -1)
        .then(pl.lit("Declined"))
        .otherwise(pl.col("y").replace_strict({0: "Paid", 1: "Default"}))
    )
    model = train_model(frame.with_columns(y=status), bad="Default", good="Paid", pairs=0)
    assert model.artifact.provenance.unlabelled.rows == (frame["score"] < -1).sum()
