"""The term structure through `TrainedModel`, and its invariants under random hazards."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.training import TrainedModel
from tests.models import APPLICATION, build_artifact
from tests.monthly_models import (
    LOAN,
    OBSERVED_MONTHS,
    build_monthly_model,
    build_term_structure,
    generate_loans,
)

LOANS = generate_loans(90)
FRAME = pl.DataFrame(LOANS)
ALL_MONTHS = range(1, 601)


def load_model(*arguments, **changes):
    return TrainedModel(build_artifact(build_monthly_model(*arguments, **changes)))


@pytest.fixture(scope="module")
def model():
    return load_model()


@pytest.fixture(
    scope="module",
    params=[(0, -3, "term"), (1, -30, "term"), (2, 4, "term"), (3, 45, "term"), (4, -3, None)],
    ids=str,
)
def random_model(request):
    seed, baseline, term_field = request.param
    return load_model(seed, baseline=baseline, term_field=term_field)


@pytest.mark.parametrize("months_on_book", [None, 5, 30])
def test_curves_never_fall_and_their_sum_never_exceeds_one(random_model, months_on_book):
    default = random_model.predict_cumulative_pd(FRAME, ALL_MONTHS, months_on_book)
    prepayment = random_model.predict_cumulative_prepayment(FRAME, ALL_MONTHS, months_on_book)
    assert default.shape == prepayment.shape == (len(FRAME), 600)
    for curves in (default, prepayment):
        assert (np.diff(curves, prepend=0) >= 0).all()
    assert (default + prepayment <= 1).all()


def test_curve_equals_pd_at_the_horizon(random_model):
    pds = random_model.predict_cumulative_pd(FRAME, [12])[:, 0]
    assert pds.tolist() == random_model.predict_pd(FRAME).tolist()


def test_result_does_not_depend_on_other_rows(random_model):
    months, random = [1, 7, 12, 59, 600], np.random.default_rng(0)
    ages = random.integers(0, 70, len(FRAME))
    for predict in (random_model.predict_cumulative_pd, random_model.predict_cumulative_prepayment):
        expected = predict(FRAME, months, ages)
        for row_count in (2, 17, 400):
            rows = random.integers(len(FRAME), size=row_count)
            assert predict(FRAME[rows], months, ages[rows]).tolist() == expected[rows].tolist()
        singles = [predict(LOANS[row], months, ages[row]).tolist() for row in range(18)]
        assert singles == expected[:18].tolist()


def test_constant_hazards_give_geometric_curves():
    default_hazard, prepayment_hazard = 0.01, 0.02
    survival = (1 - default_hazard) * (1 - prepayment_hazard)
    exits = (1 - survival ** np.arange(1, 41)) / (1 - survival)
    structure, pd_12 = build_term_structure(None), default_hazard * exits[11]
    hazards = {
        name: structure.default.model_copy(
            update={"age_log_odds": (np.log(p / (1 - p)),) * 3, "default_score": (0, 0)}
        )
        for name, p in (("default", default_hazard), ("prepayment", prepayment_hazard))
    }
    baseline = np.log(pd_12 / (1 - pd_12)) - load_model(baseline=0).score(LOAN)["log_odds"]
    model = load_model(baseline=baseline, term_structure=structure.model_copy(update=hazards))
    score = model.score(LOAN, term_structure=True)
    assert score["cumulative_pd"] == pytest.approx(default_hazard * exits)
    expected_prepayment = (1 - default_hazard) * prepayment_hazard * exits
    assert score["cumulative_prepayment"] == pytest.approx(expected_prepayment)
    # Constant hazards are memoryless.
    assert model.predict_cumulative_pd(LOAN, 12, months_on_book=17) == pytest.approx([pd_12])


@pytest.mark.parametrize(("age", "start"), [(0, 0), (20, 20), (20.9, 20), (55, 55), (75, 59)])
def test_months_on_book_conditions_on_survival(model, age, start):
    score = model.score(LOAN, term_structure=True)
    default, prepayment = [0, *score["cumulative_pd"]], [0, *score["cumulative_prepayment"]]
    survival = 1 - default[start] - prepayment[start]
    ends = min(start + 12, 60), 60
    scored = model.score(pl.DataFrame([LOAN | {"age": age}]), months_on_book="age")
    assert scored.select("pd_12", "lifetime_pd").row(0) == pytest.approx(
        [(default[end] - default[start]) / survival for end in ends]
    )
    assert scored["pd"][0] == score["pd"]
    assert model.predict_cumulative_prepayment(LOAN, [12, 600], age) == pytest.approx(
        [(prepayment[end] - prepayment[start]) / survival for end in ends]
    )


@pytest.mark.parametrize(
    ("term", "month_count", "first_extrapolated_month"),
    [(6, 6, None), (40, 40, None), (41, 41, OBSERVED_MONTHS + 1), (None, 36, None)],
)
def test_curves_end_at_the_term(model, term, month_count, first_extrapolated_month):
    score = model.score(LOAN | {"term": term}, term_structure=True)
    assert len(score["cumulative_pd"]) == len(score["cumulative_prepayment"]) == month_count
    assert score["lifetime_pd"] == score["cumulative_pd"][-1]
    assert (score["lifetime_pd"] == score["pd"]) == (month_count <= 12)
    assert score["first_extrapolated_month"] == first_extrapolated_month


@pytest.mark.parametrize(("horizon", "expected"), [(12, (40, None)), (48, (48, 41))])
def test_model_without_term_field_has_no_lifetime_pd(horizon, expected):
    model = load_model(term_field=None, horizon_months=horizon)
    score = model.score(LOAN, term_structure=True)
    assert (len(score["cumulative_pd"]), score["first_extrapolated_month"]) == expected
    assert model.predict_cumulative_pd(LOAN, range(1, 8)).tolist() == score["cumulative_pd"][:7]
    assert model.predict_cumulative_pd(LOAN, 30).tolist() == score["cumulative_pd"][29:30]
    scored = model.score(FRAME.head(2), months=[24], months_on_book=[16, 17])
    assert scored["first_extrapolated_month"].to_list() == [None, 41]
    assert [score["lifetime_pd"], *scored["lifetime_pd"]] == [None] * 3


@pytest.mark.parametrize("row_count", [0, 9, 90])
def test_pandas_and_polars_give_the_same_columns(model, row_count):
    frame = FRAME.head(row_count).with_columns(age=pl.int_range(pl.len()) - 1)
    arguments = {"months": [24, 36], "months_on_book": "age", "threshold": 0.05}
    expected = model.decide(frame, **arguments)
    actual = model.decide(pd.DataFrame(frame.to_dict(as_series=False)), **arguments)
    for name in ("horizon_months", "pd_24", "lifetime_pd", "first_extrapolated_month"):
        assert [None if pd.isna(x) else x for x in actual[name]] == expected[name].to_list()
    assert (actual["horizon_months"].dtype, expected["horizon_months"].dtype) == ("Int64", pl.Int64)


def test_single_horizon_model_accepts_only_its_horizon():
    model = load_model(term_structure=None)
    assert model.horizon_months == model.score(LOAN)["horizon_months"] == 12
    pds = model.predict_pd(FRAME).tolist()
    assert model.predict_cumulative_pd(FRAME, [12])[:, 0].tolist() == pds
    assert model.score(FRAME, months=[12])["pd_12"].to_list() == pds
    for call in (
        lambda: model.predict_cumulative_pd(FRAME, [12, 36]),
        lambda: model.predict_cumulative_pd(LOAN, [12], months_on_book=0),
        lambda: model.predict_cumulative_prepayment(FRAME, [12]),
        lambda: model.explain(FRAME, months=[6]),
        lambda: model.decide(LOAN, threshold=0.1, term_structure=True),
    ):
        with pytest.raises(SettingsError, match=r"12 months only.*without durations"):
            call()


def test_model_without_horizon_has_null_horizon():
    model = TrainedModel(build_artifact())
    assert model.score(APPLICATION)["horizon_months"] is None
    assert model.score(FRAME)["horizon_months"].null_count() == len(FRAME)
    with pytest.raises(SettingsError, match="one horizon only"):
        model.predict_cumulative_pd(APPLICATION, [12])


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        *((FRAME, {"months": [x]}, "integers from 1 to 600") for x in (0, 601, 1.5, True, "12")),
        (FRAME, {"months": []}, "months is empty"),
        (FRAME, {"months_on_book": -1}, "from 0 to 600; got -1"),
        (FRAME, {"months_on_book": [1, 2]}, r"shape \(2,\); expected \(90,\)"),
        (FRAME, {"months_on_book": ["new"]}, "must be a column name"),
        (FRAME, {"term_structure": True}, "For a frame, give months"),
        (LOAN, {"months": [12]}, "For one application, give term_structure"),
    ],
)
def test_invalid_arguments_are_named(model, data, arguments, message):
    with pytest.raises(SettingsError, match=message):
        model.score(data, **arguments)


def test_prediction_raises_for_an_invalid_row(model):
    with pytest.raises(DataError, match=r"row 1 .*months_on_book must be"):
        model.predict_cumulative_pd(FRAME.head(2), [12], [3, None])
    with pytest.raises(DataError, match="the application: home"):
        model.predict_cumulative_pd(LOAN | {"home": "boat"}, [12])
    with pytest.raises(SettingsError, match="takes a number"):
        model.predict_cumulative_pd(LOAN, [12], "age")
