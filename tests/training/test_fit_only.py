"""Rows with inferred outcomes are fitted, and no figure is judged on them."""

import datetime

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from pdscore.model_store import Store
from pdscore.scoring.errors import DataError
from pdscore.training import recalibrate, synthetic_book, train
from pdscore.training.report.validation import validate
from tests.training.datasets import build_frame, train_model

SETTINGS = {"fit_only": "inferred", "weight": "w", "pairs": 0}


def generate_applicants(seed=0, rows=4_000):
    """Return approved loans, then each declined applicant as a weighted bad and good row."""
    x, z = np.random.default_rng(seed).normal(size=(2, rows))
    columns = {"x": x, "z": z, "day": np.arange(rows), "code": [f"k{i}" for i in range(rows)]}
    frame = build_frame(columns, x + z / 2 - 2, seed)
    is_declined = x + z / 2 > 0.6
    pd = expit(x + z / 2 - 1)[is_declined]
    approved = frame.filter(~is_declined).with_columns(w=1.0, inferred=False)
    copies = [
        frame.filter(is_declined).with_columns(y=label, w=weights, inferred=True)
        for label, weights in ((1, pd), (0, 1 - pd))
    ]
    return pl.concat([approved, *copies], how="vertical_relaxed")


def save_version(model, directory):
    model.save(directory)
    return Store(directory).load(1)


def test_held_out_metrics_are_those_of_the_latest_observed_loans(tmp_path):
    frame = generate_applicants().with_columns(day=pl.when(~pl.col("inferred")).then("day"))
    model = train_model(frame, date="day", **SETTINGS)
    observed, split = frame.filter(~pl.col("inferred")), model.artifact.provenance.split
    assert split.fit_only_rows == len(frame) - len(observed)
    assert split.training_rows + split.held_out_rows == len(observed)
    latest = observed.tail(split.held_out_rows)
    assert model.metrics.auc == pytest.approx(roc_auc_score(latest["y"], model.predict_pd(latest)))
    assert model.kept_out["inferred"] == "marks the fit-only rows"
    assert model.kept_out["code"] == "an identifier"

    version = save_version(model, tmp_path)
    for copy in (frame, frame.reverse()):
        file = validate(version, copy)["file"]
        assert (file["is_training_data"], file["rows"]) == (True, len(latest))
    new_frame = generate_applicants(1)
    new_observed, report = new_frame.filter(~pl.col("inferred")), validate(version, new_frame)
    expected_auc = roc_auc_score(new_observed["y"], model.predict_pd(new_observed))
    assert report["ranking"]["auc"]["value"] == pytest.approx(expected_auc)
    expected_note = f"Left out {new_frame['inferred'].sum():,} rows with an inferred outcome"
    assert any(note.startswith(expected_note) for note in report["verdict"]["filters"])
    renamed = validate(version, new_frame.rename({"inferred": "ri"}), fit_only="ri")
    assert renamed["ranking"] == report["ranking"]


@pytest.mark.parametrize("resample", ["none", "under", "weights"])
def test_calibrator_keeps_the_inference_and_folds_hold_observed_loans(resample):
    frame = generate_applicants().drop("day")
    model = train_model(frame, holdout=0, resample=resample, **SETTINGS)
    observed, inferred = frame.partition_by("inferred")
    assert (model.metrics.rows, model.metrics.defaults) == (len(observed), observed["y"].sum())
    for rows, tolerance in ((frame, 0.03), (inferred, 0.1)):
        mean_pd = np.average(model.predict_pd(rows), weights=rows["w"])
        assert mean_pd == pytest.approx(np.average(rows["y"], weights=rows["w"]), rel=tolerance)


def test_inferred_rows_of_held_out_groups_are_left_out():
    frame = generate_applicants().with_columns(borrower=pl.col("day") // 4)
    frame[-1, "borrower"] = None
    model = train_model(frame, group="borrower", date="day", **SETTINGS)
    observed, inferred = frame.partition_by("inferred")
    split = model.artifact.provenance.split
    held_out_groups = observed.tail(split.held_out_rows)["borrower"].to_list()
    dropped_count = inferred["borrower"].is_in(held_out_groups).sum()
    assert 0 < dropped_count == len(inferred) - split.fit_only_rows


@pytest.mark.parametrize("timing", ["durations", "dates", "blank"])
def test_durations_of_inferred_rows_are_optional(timing):
    frame = synthetic_book(3_000, default_rate=0.1, fields=4, durations=True).frame
    is_inferred, months = pl.int_range(pl.len()) % 4 == 0, pl.col("months_observed")
    frame = frame.drop("applied_on").with_columns(
        inferred=is_inferred,
        status=pl.when(is_inferred & (pl.int_range(pl.len()) % 8 == 0))
        .then(pl.lit("default"))
        .otherwise("status"),
    )
    options = {"duration": "months_observed"}
    if timing == "blank":
        frame = frame.with_columns(months_observed=pl.when(~is_inferred).then(months))
    elif timing == "dates":
        end = pl.lit(datetime.date(2024, 1, 1))
        frame = frame.with_columns(start=end.dt.offset_by(pl.format("-{}mo", months)), end=end)
        options = {"date": "start", "end_date": "end", "as_of": "2024-01-01"}
    options |= {"bad": "default", "term": "term_months", "holdout": 0, "pairs": 0}
    model = train(frame, "status", fit_only="inferred", **options)
    observed = frame.filter(~pl.col("inferred"))
    baseline = train(observed.drop("inferred"), "status", **options)
    assert model.metrics.rows == baseline.metrics.rows
    assert model.metrics.observed_rate == pytest.approx(baseline.metrics.observed_rate)
    assert model.artifact.evidence.curves.loans == len(observed)
    assert model.predict_pd(frame).mean() > 1.3 * baseline.predict_pd(frame).mean()


def test_field_that_identifies_inferred_rows_is_a_caution():
    frame = generate_applicants().drop("day")
    frame = frame.with_columns(rate=pl.when(~pl.col("inferred")).then(pl.col("z").sin()))
    cautions = train_model(frame, include="rate", **SETTINGS).metrics.cautions
    assert any(text.startswith("In rate, the fit-only rows") for text in cautions)


@pytest.mark.parametrize(
    ("value", "message"),
    [("maybe", 'column inferred: "maybe" is not a flag'), ("yes", "marks every labelled row")],
)
def test_invalid_marks_are_rejected(value, message):
    with pytest.raises(DataError, match=message):
        train_model(generate_applicants().with_columns(inferred=pl.lit(value)), **SETTINGS)


def test_recalibration_warns_that_it_undoes_the_inference(tmp_path):
    version = train_model(generate_applicants(), **SETTINGS).save(tmp_path)
    cautions = recalibrate(version, generate_applicants(1)).metrics.cautions
    assert any("undoes the inference" in caution for caution in cautions)
