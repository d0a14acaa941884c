from datetime import date, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

from benchmarks import maturity
from pdscore.scoring.errors import DataError
from pdscore.training.data.loans import read_loans
from pdscore.training.settings import load_settings
from tests.training.datasets import train_model

AS_OF = date(2024, 12, 31)
HORIZON = {"date": "began", "horizon_months": 12}


@pytest.fixture(scope="module")
def portfolio():
    """Three years of loans as of `AS_OF`, with a 10% default rate in both year 1 and year 2."""
    rng, rows = np.random.default_rng(0), 9_000
    began = np.datetime64(AS_OF) - rng.integers(0, 3 * 365, rows).astype("m8[D]")
    x = rng.uniform(0.2, 1.8, rows)
    ended = began + rng.integers(1, 731, rows).astype("m8[D]")
    defaulted = (rng.random(rows) < 0.2 * x) & (ended <= np.datetime64(AS_OF))
    frame = pl.DataFrame({"x": x, "began": began, "ended": ended, "y": defaulted.astype(int)})
    return frame.with_columns(ended=pl.when(pl.col("y") == 1).then("ended"))


def get_maturity_check(model):
    return next(check for check in model.metrics.checks if check.name == "maturity")


def build_loans(columns, **options):
    return read_loans(
        pl.DataFrame(columns),
        load_settings(None, target="y", term_structure=False, **HORIZON | options),
    )


def test_pd_matches_default_rate_within_horizon(portfolio):
    options = {"as_of": AS_OF, "default_date": "ended", "holdout": 0, **HORIZON}
    with_young_loans = train_model(portfolio, **options)
    # The hazard drops to 0 after month 24. The smooth age curve spreads that step over months.
    pds = with_young_loans.predict_cumulative_pd({"x": 1.0}, months=[12, 35])
    assert np.ravel(pds) == pytest.approx([0.1, 0.2], rel=0.1)
    assert with_young_loans.artifact.provenance.split.training_rows > 0.95 * len(portfolio)

    model = train_model(portfolio, term_structure=False, **options)
    assert model.predict_pd({"x": 1.0}) == pytest.approx(0.1, abs=0.012)
    assert get_maturity_check(model).passed
    assert model.kept_out["ended"] == "the default date column"

    frame = pd.DataFrame(portfolio.to_dict(as_series=False))
    began = pd.to_datetime(frame["began"])
    end = began + pd.DateOffset(months=12)
    within = (pd.to_datetime(frame["ended"]) <= end)[end <= pd.Timestamp(AS_OF)]
    expected = within.groupby(began.dt.strftime("%Y-%m")).agg(["size", "sum", "mean"])
    actual = [
        (v.period, v.loans, v.defaults, v.default_rate) for v in model.artifact.provenance.vintages
    ]
    assert actual == list(expected.itertuples(name=None))


def test_immature_vintages_fail_maturity_check(portfolio):
    model = train_model(portfolio, exclude="ended", date="began")
    assert not get_maturity_check(model).passed
    assert "--as-of" in get_maturity_check(model).detail
    vintages = model.artifact.provenance.vintages
    assert (vintages[0].immature, vintages[-1].immature) == (False, True)
    assert (
        sum(vintage.held_out for vintage in vintages)
        == model.artifact.provenance.split.held_out_rows
    )


def test_unresolved_recent_loans_fail_maturity_check(portfolio):
    rng = np.random.default_rng(1)
    age = (AS_OF - pl.col("began")).dt.total_days()
    running = pl.Series(rng.uniform(0, 700, len(portfolio))) > age
    label = pl.Series(
        np.where(rng.random(len(portfolio)) < 0.2 * portfolio["x"].to_numpy(), "bad", "paid")
    )
    frame = portfolio.select(
        "x", "began", y=pl.when(running).then(pl.lit("current")).otherwise(label)
    )
    check = get_maturity_check(train_model(frame, bad="bad", good="paid", date="began"))
    assert not check.passed
    assert "have no outcome yet" in check.detail


def test_horizon_boundaries_are_inclusive():
    began = [date(2023, 2, 28)] * 3 + [date(2023, 3, 1)] * 2
    ended = [date(2024, 2, 28), date(2024, 2, 29), None, date(2023, 4, 1), None]
    columns = {"began": began, "ended": ended, "y": [1, 1, 0, 1, 0]}
    loans = build_loans(columns, as_of="2024-02-29", default_date="ended")
    assert loans.outcomes.defaults.tolist() == [True, False, False]
    assert loans.notes[-2:] == (
        "Left out 2 loans too young to have been watched for 12 months by 2024-02-29, "
        "1 default among them.",
        "Counted 1 default after the first 12 months as good.",
    )


@pytest.mark.parametrize(
    "began",
    [
        [20230101, 20230201],
        ["202301", "202302"],
        ["Jan-2023", "Feb-2023"],
        [44927, 44958],
        [2023, 2024],
    ],
)
def test_common_date_formats_are_parsed(began):
    assert len(build_loans({"began": began, "y": [0, 1]}, as_of=20240115).table) == 1


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"ended": [None, AS_OF]}, "Row 0.*column ended: an empty cell is not a date"),
        ({"ended": [date(2001, 1, 1), None]}, "is before the loan began"),
        ({"began": [AS_OF - timedelta(30)] * 2}, "No loan had been watched for 12 months"),
        ({"began": [1, 2]}, "needs calendar dates"),
    ],
)
def test_invalid_dates_are_rejected(columns, message):
    valid_columns = {
        "y": [1, 0],
        "began": [date(2020, 1, 1)] * 2,
        "ended": [date(2020, 5, 1), None],
    }
    with pytest.raises(DataError, match=message):
        build_loans(valid_columns | columns, as_of=AS_OF, default_date="ended")


def test_numeric_periods_have_vintages_but_no_maturity_check(portfolio):
    model = train_model(
        portfolio.select("x", "y", period=pl.int_range(len(portfolio)) // 100), date="period"
    )
    assert model.artifact.provenance.vintages[0].period == "0 to 1"
    assert "maturity" not in [check.name for check in model.metrics.checks]


def test_maturity_check_has_power_and_few_false_positives():
    def compute_failure_rate(**case):
        return np.mean([maturity.is_check_failed(10_000, seed, **case) for seed in range(40)])

    assert compute_failure_rate(lag_months=0) == 1
    assert compute_failure_rate(lag_months=3) > 0.6
    assert max(compute_failure_rate(factor=factor) for factor in maturity.MATURE.values()) <= 0.1


@pytest.mark.parametrize("filler", ["0", "never", "9999-12-31", "1900-01-01", "2020-02-01"])
def test_default_date_of_good_loan_is_ignored(filler):
    columns = {"y": [1, 0], "began": ["2020-01-01"] * 2, "ended": ["2020-05-01", filler]}
    loans = build_loans(columns, default_date="ended")
    assert loans.outcomes.defaults.tolist() == [True, False]
    assert any("as good by their label" in x for x in loans.notes) == (filler == "2020-02-01")


def assign_open_labels(portfolio, running_label, good_label="repaid", fraction=0.5):
    is_running = pl.Series(np.random.default_rng(2).random(len(portfolio)) < fraction)
    label = pl.when(pl.col("y") == 1).then(pl.lit("bad")).when(is_running)
    label = label.then(pl.lit(running_label, pl.String)).otherwise(pl.lit(good_label))
    return portfolio.with_columns(y=label)


@pytest.mark.parametrize("running_label", ["open", "em andamento", "3", None])
def test_leaving_out_many_open_loans_fails_without_dates(portfolio, running_label):
    frame = assign_open_labels(portfolio, running_label).select("x", "y")
    check = get_maturity_check(train_model(frame, bad="bad", good="repaid"))
    assert not check.passed
    assert "left out as still open" in check.detail


def test_leaving_out_open_loans_older_than_horizon_fails(portfolio):
    frame = assign_open_labels(portfolio, "current")
    options = {"bad": "bad", "as_of": AS_OF, "default_date": "ended", **HORIZON}
    assert "--good" in get_maturity_check(train_model(frame, good="repaid", **options)).detail
    assert get_maturity_check(train_model(frame, good=["repaid", "current"], **options)).passed


@pytest.mark.parametrize(
    ("running_label", "good_label", "fraction"),
    [("open", "repaid", 0.05), ("Declined", "repaid", 0.5), (None, "good", 0.5)],
)
def test_few_open_loans_and_declined_applications_pass(
    portfolio, running_label, good_label, fraction
):
    frame = assign_open_labels(portfolio, running_label, good_label, fraction).select("x", "y")
    model = train_model(frame, bad="bad", good=good_label)
    assert all(check.passed for check in model.metrics.checks)


def test_defaults_after_horizon_fail_without_default_dates(portfolio):
    check = get_maturity_check(train_model(portfolio, as_of=AS_OF, exclude="ended", **HORIZON))
    assert not check.passed
    assert "--default-date" in check.detail


def test_labels_within_horizon_pass_and_state_assumption(portfolio):
    is_within = (pl.col("ended") <= pl.col("began").dt.offset_by("12mo")).fill_null(False)
    frame = portfolio.select("x", "began", y=is_within)
    check = get_maturity_check(train_model(frame, as_of=AS_OF, **HORIZON))
    assert check.passed
    assert "assumed" in check.detail
