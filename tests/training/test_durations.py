"""Training on durations: reading them, and the curves that are learned from them."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from statsmodels.duration.survfunc import CumIncidenceRight

from benchmarks.known_hazards import SCENARIOS, SETTINGS, generate_loans
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.target import Event, Target
from pdscore.training import train
from pdscore.training.data.dataset import Outcomes
from tests.training.datasets import mark_slow_cases

HORIZONS = [6, 12, 24, 36]
AS_OF = date(2024, 12, 1)
DATE_SETTINGS = SETTINGS | {"duration": None, "date": "start", "end_date": "end", "as_of": AS_OF}
LOANS, TRUE_PD = generate_loans(SCENARIOS["all three"], 5_000)


@pytest.fixture(scope="module")
def model():
    return train(LOANS, **SETTINGS)


@pytest.fixture(scope="module")
def dated_loans():
    """`LOANS` with dates in place of durations. A closed loan may have begun earlier."""
    is_open, months = pl.col("status") == "open", pl.col("months")
    age = pl.when(is_open).then(months).otherwise(months + pl.int_range(pl.len()) % 9)
    start = pl.lit(AS_OF).dt.offset_by(pl.format("-{}mo", age))
    end = pl.when(~is_open).then(start.dt.offset_by(pl.format("{}mo", months)))
    return LOANS.with_columns(start=start, end=end).drop("months")


def predict(model, frame=LOANS):
    return model.predict_cumulative_pd(frame, months=HORIZONS)


def assert_mean_pd_is_true(model, tolerance=0.15, frame=LOANS):
    expected = TRUE_PD[HORIZONS[1:]].mean(axis=1)
    assert predict(model, frame).mean(axis=0)[1:] == pytest.approx(expected, rel=tolerance)


def set_cells(frame, row, **values):
    is_row = pl.int_range(pl.len()) == row
    return frame.with_columns(
        pl.when(is_row).then(pl.lit(value)).otherwise(name).alias(name)
        for name, value in values.items()
    )


@pytest.mark.system
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_curves_are_within_seven_percent_of_known_hazards(scenario):
    model = train(generate_loans(SCENARIOS[scenario], 50_000, seed=2)[0], **SETTINGS)
    loans, true_pd = generate_loans(SCENARIOS[scenario], 5_000, seed=3)
    errors = abs(predict(model, loans).T - true_pd[HORIZONS]).mean(axis=1)
    assert max(errors / true_pd[HORIZONS].mean(axis=1)) < 0.07


def test_mean_curve_matches_statsmodels_cumulative_incidence(model):
    codes = {"open": 0, "default": 1, "prepaid": 2, "matured": 3}
    estimate = CumIncidenceRight(
        LOANS["months"].to_numpy(), LOANS["status"].replace_strict(codes).to_numpy()
    )
    expected = np.interp(HORIZONS, estimate.times, estimate.cinc[0])
    assert predict(model).mean(axis=0) == pytest.approx(expected, rel=0.08)
    assert all(check.passed for check in model.metrics.checks)


@pytest.mark.parametrize("months", HORIZONS)
def test_censoring_weights_give_aalen_johansen_rate(months):
    codes = {
        "open": Event.CENSORED,
        "default": Event.DEFAULT,
        "prepaid": Event.PREPAID,
        "matured": Event.REPAID,
    }
    events = (
        LOANS["status"].replace_strict({key: int(code) for key, code in codes.items()}).to_numpy()
    )
    durations = LOANS["months"].to_numpy()
    _, outcomes = Outcomes(Target(events, durations)).to_horizon(months)
    estimate = CumIncidenceRight(durations, events)
    assert outcomes.rate == pytest.approx(np.interp(months, estimate.times, estimate.cinc[0]))


def test_field_that_only_moves_prepayment_lowers_later_pds(model):
    assert "savings" in [field.name for field in model.fields]
    low, high = (predict(model, LOANS.with_columns(savings=value)) for value in (500.0, 20_000.0))
    assert high[:, -1].mean() < 0.85 * low[:, -1].mean()


def test_dates_give_the_same_model_as_durations(model, dated_loans):
    dated_model = train(dated_loans, **DATE_SETTINGS)
    assert np.array_equal(predict(dated_model), predict(model))
    assert model.kept_out["months"] == "the duration column"
    assert dated_model.kept_out["end"] == "the end date column"


def test_repayments_before_the_term_compete_without_a_prepaid_label(model):
    labels = {"prepaid": "Fully Paid", "matured": "Fully Paid", "open": "Current"}
    loans = LOANS.with_columns(pl.col("status").replace(labels))
    inferred_model = train(loans, **SETTINGS | {"prepaid": None, "good": None})
    assert np.array_equal(predict(inferred_model), predict(model))


def test_term_may_be_text():
    loans = LOANS.with_columns(term=pl.format(" {} months", "term"))
    pds = predict(train(loans, **SETTINGS), loans)
    assert np.array_equal(pds[:, 2] == pds[:, 3], LOANS["term"] == 24)


def test_term_may_be_constant():
    loans = LOANS.filter(term=36)
    model = train(loans, **SETTINGS)
    pds = model.predict_cumulative_pd(loans, months=[35, 36, 48])
    assert np.all((pds[:, 0] < pds[:, 1]) & (pds[:, 1] == pds[:, 2]))


@pytest.mark.parametrize(
    "options",
    mark_slow_cases(
        [
            {"max_fields": 3},
            {"resample": "under"},
            {"resample": "smote"},
            {"resample": "weights"},
            {"shapes": "free"},
            {"shapes": "monotone"},
            {"basis": "linear"},
            {"penalty": 50.0},
            {"holdout": 0},
            {"horizon_months": 24},
        ]
    ),
)
def test_options_keep_the_curve_calibrated(options):
    model = train(LOANS, **SETTINGS, **options)
    assert len(model.fields) <= options.get("max_fields", 6)
    assert_mean_pd_is_true(model)


def test_weights_undo_a_sample_drawn_by_outcome():
    is_default = pl.col("status") == "default"
    loans = LOANS.filter(is_default | (pl.int_range(pl.len()) % 3 == 0))
    loans = loans.with_columns(weight=pl.when(is_default).then(1).otherwise(3))
    assert_mean_pd_is_true(train(loans, **SETTINGS, weight="weight"))


def test_groups_stay_whole():
    loans = LOANS.with_columns(borrower=pl.int_range(pl.len()) // 4)
    model = train(loans, **SETTINGS, group="borrower")
    split = model.artifact.provenance.split
    assert (split.method, split.held_out_rows % 4) == ("group", 0)
    assert_mean_pd_is_true(model)


@pytest.mark.system
def test_wide_table_keeps_the_true_fields():
    noise = np.random.default_rng(0).standard_normal((len(LOANS), 300)).round(2)
    loans = LOANS.hstack(pl.DataFrame(noise))
    model = train(loans, **SETTINGS)
    assert {"score", "income", "term"} <= {field.name for field in model.fields}
    assert_mean_pd_is_true(model, frame=loans)


def test_default_after_the_term_counts_in_its_last_month():
    row = LOANS.with_row_index().filter(status="matured", term=24)["index"][0]
    late, punctual = (
        train(
            set_cells(LOANS, row, status="default", months=months), **SETTINGS, holdout=0, pairs=0
        )
        for months in (27, 24)
    )
    assert np.array_equal(predict(late), predict(punctual))
    assert "Counted 1 default after the term in its last month." in late.artifact.provenance.notes


def test_closed_loans_alone_fail_the_maturity_check():
    loans = LOANS.with_columns(age=pl.int_range(pl.len()) % 48 + 1)
    loans = loans.filter(pl.col("status") != "open", pl.col("months") <= pl.col("age"))
    start = pl.lit(AS_OF).dt.offset_by(pl.format("-{}mo", "age"))
    loans = loans.with_columns(start=start).drop("age")
    model = train(loans, **SETTINGS | {"good": "matured"}, date="start")
    (check,) = (check for check in model.metrics.checks if check.name == "maturity")
    assert not check.passed
    assert "closed loans alone" in check.detail


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"months": -1}, "column months: .*is a negative duration"),
        ({"months": None}, "column months: .*is not a duration"),
        ({"months": 730}, "column months: .*is too long for months"),
        ({"status": "default."}, "column status: .*is nearly a `bad=` label"),
        ({"term": 0}, "column term: .*is not a term"),
    ],
)
def test_invalid_duration_names_its_line(cells, message, tmp_path):
    set_cells(LOANS, 7, **cells).write_csv(tmp_path / "loans.csv")
    with pytest.raises(DataError, match=f"[Ll]ine 9.*{message}"):
        train(tmp_path / "loans.csv", **SETTINGS)


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (date(2001, 1, 1), "is before the loan began"),
        (date(2025, 1, 1), "puts a default after the as-of date, 2024-12-01"),
        (None, "is not a date"),
    ],
)
def test_invalid_end_date_names_its_line(dated_loans, end, message, tmp_path):
    set_cells(dated_loans, 7, status="default", end=end).write_csv(tmp_path / "loans.csv")
    with pytest.raises(DataError, match=f"[Ll]ine 9.*column end: .*{message}"):
        train(tmp_path / "loans.csv", **DATE_SETTINGS)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"horizon_months": 60, "term": None}, DataError, "observed for the horizon of 60 months"),
        ({"base_rate": 0.05}, SettingsError, "cannot correct a sample with durations"),
        ({"include": "months"}, SettingsError, "it is the duration column"),
        ({"exclude": "term"}, SettingsError, "cannot be a field"),
        ({"duration": None}, SettingsError, "needs `duration=`"),
    ],
)
def test_conflicting_settings_are_rejected(options, error, message):
    with pytest.raises(error, match=message):
        train(LOANS, **SETTINGS | options)
