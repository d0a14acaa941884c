"""`term_structure` over HTTP: responses, limits, canaries, retries and replay."""

import json
import sqlite3
from contextlib import closing

import polars as pl
import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.model_store import Store
from pdscore.service.limits import MAX_BATCH_CURVE_MONTHS
from pdscore.training import TrainedModel
from tests.models import build_artifact
from tests.monthly_models import LOAN, OBSERVED_MONTHS, build_monthly_model, generate_loans
from tests.service.calling import get_errors
from tests.serving import open_client

pytestmark = pytest.mark.anyio
REQUEST = {"features": LOAN, "term_structure": True}
PRICING = {"pricing": {"threshold": 0.05}}
KEY = {"Idempotency-Key": "quote-1"}


@pytest.fixture
def store(tmp_path):
    """Version 1, the champion, has a term structure. Version 2 has a single horizon."""
    store = Store(tmp_path / "models")
    for model in (build_monthly_model(), build_monthly_model(term_structure=None)):
        store.save(build_artifact(model))
    return store


async def post_batch(client, path, requests):
    response = await client.post(f"{path}/batch", json={"applications": requests})
    return response.raise_for_status().json()["results"]


def invoke_cli(store, *arguments):
    arguments = [*map(str, arguments), "--store", str(store.path), "--json"]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


async def test_every_interface_agrees(client, store, tmp_path):
    loans, model = generate_loans(72), TrainedModel.load(store)
    expected = [model.score(loan, term_structure=True) for loan in loans]
    for path, pricing in (("/v1/score", {}), ("/v1/decisions", PRICING)):
        requests = [REQUEST | pricing | {"features": loan} for loan in loans]
        assert [result["score"] for result in await post_batch(client, path, requests)] == expected
        for request, score in zip(requests[:9], expected, strict=False):
            assert (await client.post(path, json=request)).json()["score"] == score

    frame, data, output = pl.DataFrame(loans), tmp_path / "loans.csv", tmp_path / "scored.csv"
    frame.write_csv(data)
    invoke_cli(store, "score", data, "--output", output, "--months", 24)
    pd_24 = [score["cumulative_pd"][:24][-1] for score in expected]
    for scored in (pl.read_csv(output), model.score(frame, months=[24])):
        assert scored["pd_24"].to_list() == pd_24
        for key in ("pd", "horizon_months", "lifetime_pd", "first_extrapolated_month"):
            assert scored[key].to_list() == [score[key] for score in expected]
    assert model.predict_cumulative_pd(frame, [24])[:, 0].tolist() == pd_24
    assert model.predict_cumulative_prepayment(frame, [24])[:, 0].tolist() == [
        score["cumulative_prepayment"][:24][-1] for score in expected
    ]


async def test_only_applications_that_ask_get_curves(client):
    requests = [REQUEST | {"term_structure": value} for value in (False, True, None, 1)]
    invalid = REQUEST | {"features": LOAN | {"term": "long"}}
    results = await post_batch(client, "/v1/score", [invalid, *requests, {"features": LOAN}])
    errors = [result.pop("error")["errors"][0]["field"] for result in (results[0], results[4])]
    assert errors == ["term", "term_structure"]
    plain = results[-1]["score"]
    assert list(plain) == ["pd", "horizon_months", "log_odds", "points", "grade", "warnings"]
    assert results[1]["score"] == results[3]["score"] == plain
    assert results[2]["score"].items() > plain.items()


async def test_single_horizon_model_rejects_term_structure(store):
    store.promote(2, allow_breaking=True)
    async with open_client(store) as client:
        for path, request in (("/v1/score", REQUEST), ("/v1/decisions", REQUEST | PRICING)):
            response = await client.post(path, json=request)
            assert get_errors(response) == {("term_structure", "unsupported")}
            assert "12 months only, because it was trained without durations" in response.text
            requests = [request, request | {"term_structure": False}]
            rejected, scored = await post_batch(client, path, requests)
            assert (rejected["error"], scored["score"]["horizon_months"]) == (response.json(), 12)
        assert (await client.get("/v1/model")).json()["term_structure"] is None


async def test_single_horizon_canary_gets_no_request_for_curves(store):
    store.start_canary(2, 1.0)
    async with open_client(store) as client:
        results = await post_batch(client, "/v1/score", [REQUEST, {"features": LOAN}])
        description = (await client.get("/v1/model")).json()
    assert [result["model"]["version"] for result in results] == [1, 2]
    assert description["canary"]["term_structure"] is None
    assert description["term_structure"] == {
        "term_field": "term",
        "observed_months": OBSERVED_MONTHS,
        "has_prepayment": True,
    }


async def test_canary_returns_its_own_curves(store):
    store.start_canary(store.save(build_artifact(build_monthly_model(seed=1))).number, 1.0)
    async with open_client(store) as client:
        score = (await client.post("/v1/score", json=REQUEST)).json()["score"]
    assert score == TrainedModel.load(store, 3).score(LOAN, term_structure=True)


async def test_batch_with_too_many_months_is_rejected_and_not_stored(client, store):
    request = REQUEST | PRICING | {"features": LOAN | {"term": 600}}
    batch = {"applications": [request] * (MAX_BATCH_CURVE_MONTHS // 600 + 1)}
    response = await client.post("/v1/decisions/batch", json=batch)
    assert get_errors(response) == {("applications", "too_large")}
    assert invoke_cli(store, "replay")["decisions"] == 0


async def test_retry_returns_the_stored_curves(store):
    request = REQUEST | PRICING
    async with open_client(store) as client:
        first = await client.post("/v1/decisions", json=request, headers=KEY)
        other = await client.post(
            "/v1/decisions", json=request | {"term_structure": False}, headers=KEY
        )
        stored = (await client.get(f"/v1/decisions/{first.json()['id']}")).json()
    assert get_errors(other) == {("Idempotency-Key", "reused")}
    assert stored["score"] == first.json()["score"]
    store.promote(2, allow_breaking=True)
    async with open_client(store) as client:
        retry = await client.post("/v1/decisions", json=request, headers=KEY)
    assert retry.content == first.content


@pytest.mark.parametrize("value", [False, None])
async def test_default_term_structure_is_the_same_request(client, value):
    request = {"features": LOAN} | PRICING
    first = await client.post("/v1/decisions", json=request, headers=KEY)
    retry = await client.post(
        "/v1/decisions", json=request | {"term_structure": value}, headers=KEY
    )
    assert (retry.status_code, retry.content) == (200, first.content)


async def test_replay_audits_curves_and_horizon(store, tmp_path):
    requests = [
        {"features": loan, "term_structure": index % 2 == 0} | PRICING
        for index, loan in enumerate(generate_loans(18))
    ]
    ledger = str(tmp_path / "ledger.sqlite")
    async with open_client(store, ledger=ledger) as client:
        results = await post_batch(client, "/v1/decisions", requests)
    assert invoke_cli(store, "replay", "--ledger", ledger)["same"] == len(requests)
    with closing(sqlite3.connect(ledger)) as database, database:
        for result, path in zip(results[4:], ("cumulative_pd[20]", "horizon_months"), strict=False):
            database.execute(
                "UPDATE decisions SET answer = json_set(answer, ?, 1) WHERE id = ?",
                [f"$.score.{path}", result["id"]],
            )
    differences = invoke_cli(store, "replay", "--ledger", ledger)["differences"]
    assert [x["parts"] for x in differences] == [["score.cumulative_pd"], ["score.horizon_months"]]


async def test_ledger_export_has_horizon_and_lifetime_pd(client, store, tmp_path):
    requests = [REQUEST | PRICING, {"features": LOAN} | PRICING]
    results = await post_batch(client, "/v1/decisions", requests)
    invoke_cli(store, "decisions", "--output", tmp_path / "decisions.parquet")
    exported = pl.read_parquet(tmp_path / "decisions.parquet")
    assert exported.select("horizon_months", "lifetime_pd", "first_extrapolated_month").rows() == [
        (12, results[0]["score"]["lifetime_pd"], OBSERVED_MONTHS + 1),
        (12, None, None),
    ]
