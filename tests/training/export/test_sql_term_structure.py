"""Tests that the exported query's term structure matches `TermScorer` on real databases."""

import polars as pl
import pytest
import sqlglot
from numpy.testing import assert_allclose

from benchmarks.known_hazards import SCENARIOS, SETTINGS, generate_loans
from pdscore.scoring.errors import SettingsError
from pdscore.scoring.model import Curve
from pdscore.training import train
from pdscore.training.export.sql import DIALECTS, build_scoring_query
from tests.models import APPLICATION, build_small_model
from tests.training.export.term_models import (
    OBSERVED_MONTHS,
    VARIANTS,
    build_term_model,
    generate_term_applications,
    predict_curves,
)

TOLERANCE = {"rtol": 0, "atol": 1e-9}


def run_query(database, model, applications, **options):
    rows = database.run_query(model, pl.DataFrame(applications), keep=["n"], **options)
    return pl.DataFrame(rows, infer_schema_length=None)


def assert_summary_matches(database, model, applications):
    months = [1, 12, 24, 75]
    actual = run_query(database, model, applications, months=months).sort("n")
    expected, structure = predict_curves(model, applications), model.term_structure
    for month in months:
        assert_allclose(actual[f"pd_{month}"], expected.get_default_at(month), **TOLERANCE)
    assert_allclose(actual["pd_12"], actual["pd"], **TOLERANCE)
    if structure.term:
        assert_allclose(actual["lifetime_pd"], expected.default[-1], **TOLERANCE)
    else:
        assert "lifetime_pd" not in actual.columns
    assert set(actual["horizon_months"]) == {12}
    assert actual["first_extrapolated_month"].to_list() == [
        structure.observed_months + 1 if term > structure.observed_months else None
        for term in expected.terms
    ]


def assert_months_match(database, model, applications):
    actual = run_query(database, model, applications, by_month=True).sort("n", "month")
    expected = predict_curves(model, applications)
    terms = expected.terms if model.term_structure.term else [OBSERVED_MONTHS] * len(applications)
    assert actual.select("n", "month").rows() == [
        (index, month) for index, term in enumerate(terms) for month in range(1, term + 1)
    ]
    cells = actual["month"].to_numpy(), actual["n"].to_numpy()
    assert_allclose(actual["cumulative_pd"], expected.default[cells], **TOLERANCE)
    assert_allclose(actual["cumulative_prepayment"], expected.prepayment[cells], **TOLERANCE)


@pytest.mark.parametrize("assert_matches", [assert_summary_matches, assert_months_match])
@pytest.mark.parametrize("variant", VARIANTS)
def test_query_matches_term_scorer(database, variant, assert_matches):
    assert_matches(database, build_term_model(variant), generate_term_applications(variant))


def test_averaged_values_add_nothing_to_prepayment_score(database):
    model = build_term_model("numeric term", unknown="average")
    application = APPLICATION | {"term": 36, "home": "boat", "late": None}
    assert_months_match(database, model, [application, APPLICATION | {"term": 24}])


@pytest.mark.parametrize("assert_matches", [assert_summary_matches, assert_months_match])
def test_extreme_scores_do_not_overflow(database, assert_matches):
    model = build_term_model("numeric term")
    curves = (Curve(field="income", knots=(0,), values=(0,), slope=1), *model.curves[1:])
    applications = [
        APPLICATION | {"income": income, "term": term}
        for income in (-1000, -30, 8, 1000)
        for term in (3, 600)
    ]
    model = model.model_copy(update={"curves": curves})
    assert_matches(database, model, applications)


@pytest.mark.parametrize("by_month", [False, True])
def test_rejected_row_appears_once_with_null_results(database, by_month):
    applications = [APPLICATION | {"term": 60, "home": home} for home in ("boat", "rent")]
    actual = run_query(
        database, build_term_model("numeric term"), applications, months=[24], by_month=by_month
    )
    (rejected,) = actual.filter(n=0).to_dicts()
    assert {name for name, value in rejected.items() if value is not None} == {"n", "error"}
    assert actual.filter(n=1).drop("error").null_count().sum_horizontal().item() == 0


def test_input_columns_named_like_intermediate_steps_pass_through(database):
    inputs = {"term": 2, "term_months": 5, "month": 7, "factor": 8, "curve_id": 9}
    model, frame = build_term_model("numeric term"), pl.DataFrame([APPLICATION | inputs])
    (row,) = database.run_query(model, frame)
    assert inputs.items() <= row.items()
    rows = database.run_query(model, frame, keep=["month"], by_month=True)
    assert sorted((row["input_month"], row["month"]) for row in rows) == [(7, 1), (7, 2)]


@pytest.mark.system
@pytest.mark.parametrize("term_format", [pl.col("term"), pl.format("{} months", "term")])
def test_trained_model_matches_term_scorer(database, term_format):
    loans = generate_loans(SCENARIOS["all three"], 6000)[0].with_columns(term=term_format)
    model = train(loans, **SETTINGS).artifact.model
    applications = loans.select(field.name for field in model.fields).head(500).to_dicts()
    assert_summary_matches(database, model, applications)
    assert_months_match(database, model, applications)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_parses_query_by_month(dialect):
    text = build_scoring_query(
        build_term_model("numeric term"), dialect, "loans", ["id"], months=[24], by_month=True
    )
    (query,) = sqlglot.parse(text, dialect)
    assert {"lifetime_pd", "pd_24", "month", "cumulative_prepayment"} <= set(query.named_selects)


def test_single_horizon_model_accepts_its_horizon(database):
    model, frame = build_small_model(horizon_months=12), pl.DataFrame([APPLICATION])
    (plain,), (row,) = (database.run_query(model, frame, months=x) for x in ([], [12]))
    assert row == plain | {"pd_12": plain["pd"]}
    assert "horizon_months" not in row


@pytest.mark.parametrize("options", [{"months": [12, 24]}, {"by_month": True}])
def test_single_horizon_model_rejects_other_months(options):
    with pytest.raises(SettingsError, match="12 months only"):
        build_scoring_query(build_small_model(horizon_months=12), "duckdb", "loans", **options)


@pytest.mark.parametrize("month", [0, 601])
def test_months_out_of_range_are_rejected(month):
    with pytest.raises(SettingsError, match=f"--months must be from 1 to 600; got {month}"):
        build_scoring_query(build_term_model("no term"), "duckdb", "loans", months=[month])
