"""A loan priced over its whole term, through every interface."""

import json

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from benchmarks.known_hazards import SCENARIOS, SETTINGS, generate_loans
from pdscore.cli.main import app
from pdscore.model_store import Store
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.training import TrainedModel, train
from pdscore.training.report.validation import validate
from tests.models import APPLICATION
from tests.serving import open_client

LOANS, _ = generate_loans(SCENARIOS["all three"], 6_000)
NEW_LOANS, _ = generate_loans(SCENARIOS["all three"], 1_000, seed=1)
FEATURES = NEW_LOANS.drop("status", "months")
RATES = {"annual_rate": 0.148, "lgd": 0.6, "discount_rate": 0.06, "cost": 150}
LOAN = {"amount": 12_000, "term_months": 60, **RATES}
FRAME_PRICING = LOAN | {"term_months": "term"}
APPLICANT = FEATURES.row(0, named=True) | {"term": 60}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def model():
    return train(LOANS, **SETTINGS)


@pytest.fixture
def term_store(model, tmp_path):
    model.save(tmp_path / "term-models")
    return Store(tmp_path / "term-models")


def run_cli(store, *arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--store", str(store.location)])
    assert result.exit_code == 0, (result.output, result.exception)
    return result.stdout


def compute_profit_and_loss(score, amount, term_months, annual_rate, lgd, discount_rate, cost):
    rate, balance = annual_rate / 12, amount
    instalment = amount * rate / (1 - (1 + rate) ** -term_months) if rate else amount / term_months
    profit, loss, survival = -amount - cost, 0.0, 1.0
    defaults, prepayments = (
        np.diff([0, *score[key]]) for key in ("cumulative_pd", "cumulative_prepayment")
    )
    for month in range(term_months):
        discount = (1 + discount_rate / 12) ** -(month + 1)
        loss += discount * defaults[month] * lgd * balance
        profit += discount * defaults[month] * (1 - lgd) * balance
        balance = balance * (1 + rate) - instalment
        profit += discount * (
            (survival - defaults[month]) * instalment + prepayments[month] * balance
        )
        survival -= defaults[month] + prepayments[month]
    return profit, loss


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"annual_rate": 0.0},
        {"lgd": 0.0, "annual_rate": 1.5},
        {"cost": 5_000},
        {"term_months": 1},
    ],
)
def test_decision_follows_from_the_returned_curves(model, changes):
    loan = LOAN | changes
    for features in FEATURES.head(20).with_columns(term=loan["term_months"]).to_dicts():
        score, decision = model.decide(features, term_structure=True, **loan).values()
        profit, loss = compute_profit_and_loss(score, **loan)
        assert decision["expected_profit"] == pytest.approx(profit, abs=1e-6)
        assert decision["expected_loss"] == pytest.approx(loss, abs=1e-6)
        assert decision["pd"] == pytest.approx(score["lifetime_pd"])
        assert decision["horizon_months"] == loan["term_months"]
        assert 0 <= decision["threshold"] <= 1
        is_declined = decision["action"] == "decline"
        assert is_declined == (profit < 0) == (decision["pd"] > decision["threshold"])
        break_even = loan | {"annual_rate": decision["break_even_rate"]}
        assert compute_profit_and_loss(score, **break_even)[0] == pytest.approx(0, abs=1e-4)


def test_model_without_a_term_field_takes_the_term_from_the_pricing():
    model = train(LOANS, **SETTINGS | {"term": None}, exclude="term", pairs=0)
    features = {field.name: APPLICANT[field.name] for field in model.fields}
    for loan in (LOAN | {"term_months": 6}, LOAN | {"term_months": 36}):
        score, decision = model.decide(features, term_structure=True, **loan).values()
        assert decision["expected_profit"] == pytest.approx(
            compute_profit_and_loss(score, **loan)[0]
        )


@pytest.mark.anyio
async def test_interfaces_agree_and_decisions_replay(model, term_store, tmp_path):
    features = FEATURES.head(40)
    requests = [
        {"features": row, "pricing": LOAN | {"term_months": row["term"]}}
        for row in features.to_dicts()
    ]
    others = [
        {"threshold": 0.1},
        {"exposure": 1e4, "lgd": 0.6, "profit": 900, "horizon_months": 36.0},
    ]
    batch = [*requests, *({"features": APPLICANT, "pricing": pricing} for pricing in others)]
    async with open_client(term_store) as client:
        results = (await client.post("/v1/decisions/batch", json={"applications": batch})).json()[
            "results"
        ]
        single = (await client.post("/v1/decisions", json=requests[0])).json()
        stored = (await client.get(f"/v1/decisions/{single['id']}")).json()
    *decisions, at_horizon, at_36_months = (result["decision"] for result in results)
    assert single["decision"] == decisions[0] == stored["decision"]
    assert stored["pricing"] == requests[0]["pricing"]
    assert (at_horizon["pd"], at_horizon["horizon_months"]) == (model.predict_pd(APPLICANT), 12)
    assert at_36_months["horizon_months"] == 36
    assert [at_36_months["pd"]] == pytest.approx(
        model.predict_cumulative_pd(APPLICANT, months=[36])
    )

    features.write_csv(tmp_path / "in.csv")
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in FRAME_PRICING.items()]
    run_cli(term_store, "score", tmp_path / "in.csv", "--output", tmp_path / "out.parquet", *flags)
    run_cli(term_store, "decisions", "--output", tmp_path / "export.parquet")
    export = pl.read_parquet(tmp_path / "export.parquet").head(40)
    assert export["pricing_term_months"].to_list() == features["term"].to_list()
    tables = (
        model.decide(features, **FRAME_PRICING),
        pl.read_parquet(tmp_path / "out.parquet"),
        export,
    )
    for table in tables:
        for key in ("action", "threshold", "expected_profit", "expected_loss", "break_even_rate"):
            assert table[key].to_list() == [decision[key] for decision in decisions]
        for key in ("pd", "horizon_months"):
            assert table[f"decision_{key}"].to_list() == [decision[key] for decision in decisions]

    assert json.loads(run_cli(term_store, "replay", "--json"))["same"] == 43
    challenge = json.loads(run_cli(term_store, "replay", "--version", 1, "--json"))
    assert (challenge["compared"], challenge["priced"]) == (43, 42)
    assert challenge["recorded"] == challenge["challenger"]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"term_months": 36}, "term_months"),
        ({"term_months": 60.5}, "term_months"),
        ({"annual_rate": 14.8}, "annual_rate"),
        ({"amount": 0}, "amount"),
    ],
)
async def test_invalid_loan_is_rejected(term_store, changes, key):
    async with open_client(term_store) as client:
        response = await client.post(
            "/v1/decisions", json={"features": APPLICANT, "pricing": LOAN | changes}
        )
    assert response.status_code == 422
    assert [error["field"] for error in response.json()["errors"]] == [f"pricing.{key}"]


@pytest.mark.anyio
async def test_single_horizon_model_rejects_other_horizons(store):
    horizon = store.load().model.horizon_months or 12
    async with open_client(store) as client:
        for pricing in (LOAN, {"threshold": 0.1, "horizon_months": horizon + 1}):
            response = await client.post(
                "/v1/decisions", json={"features": APPLICATION, "pricing": pricing}
            )
            assert response.status_code == 422
            assert "needs a model with a term structure" in response.json()["detail"]
    with pytest.raises(SettingsError, match="trained without durations"):
        TrainedModel.load(store).decide(pl.DataFrame([APPLICATION]), **LOAN)


def test_contradictory_term_is_a_row_error(model):
    result = model.decide(FEATURES, **LOAN)
    assert (result["error"].is_null() == (FEATURES["term"] == 60)).all()
    assert set(result["error"].drop_nulls()) == {"term_months must equal the field term"}
    with pytest.raises(DataError, match="must equal the field term"):
        model.decide(APPLICANT | {"term": 36}, **LOAN)


@pytest.mark.parametrize(
    "pricing",
    [
        {"exposure": 12_000, "lgd": 0.6, "profit": 0},
        {"exposure": 12_000, "lgd": 0.6, "profit": -50},
        {"exposure": 12_000, "lgd": 0.0, "profit": -50},
        {"exposure": 12_000, "lgd": 0.6, "profit": 1},
        FRAME_PRICING | {"annual_rate": 0.05},
    ],
)
def test_unprofitable_terms_are_the_only_reason(model, pricing):
    result = model.decide(FEATURES, **pricing)
    assert result.select("action", "reason_1_code", "reason_2_code").unique().rows() == [
        ("decline", "TERMS", None)
    ]
    assert result["pd"].to_list() == model.predict_pd(FEATURES).tolist()


def test_term_is_cited_only_if_a_shorter_one_raises_the_profit(model):
    features, cited_counts = FEATURES.with_columns(term=60), []
    cites_term = pl.any_horizontal(pl.col(r"^reason_\d_field$") == "term").fill_null(False)
    for changes in ({}, {"amount": 1_000, "annual_rate": 0.25}):
        pricing = FRAME_PRICING | changes
        result, *shorter = (
            model.decide(features.with_columns(term=term), **pricing) for term in (60, 36, 24)
        )
        is_cited = result.select(cites_term).to_series().to_numpy()
        can_improve = (
            np.max([other["expected_profit"] for other in shorter], axis=0)
            > result["expected_profit"].to_numpy()
        )
        assert can_improve[is_cited].all()
        assert (result["reason_1_code"].is_null() == (result["action"] == "approve")).all()
        cited_counts.append(
            (is_cited.sum(), np.sum(~can_improve & (result["action"] == "decline").to_numpy()))
        )
    assert np.all(np.sum(cited_counts, axis=0) > 0)


def test_report_strategy_matches_the_decisions(model, term_store):
    loans = NEW_LOANS.filter(pl.col("months") >= 12)  # None needs a censoring weight.
    report = validate(term_store.load(), loans, pricing=FRAME_PRICING)
    (row,) = (row for row in report["strategy"]["rows"] if row["priced"])
    profits = model.decide(loans, **FRAME_PRICING)["expected_profit"]
    assert row["approval_rate"] == pytest.approx((profits >= 0).mean())
    assert row["expected_profit"] == pytest.approx(profits.clip(0).mean())
