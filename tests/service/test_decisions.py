import json
import math

import pytest

from tests.models import APPLICATION, generate_applications
from tests.service.calling import JSON, get_errors, insert_literal

pytestmark = pytest.mark.anyio
COSTS = {"cost_false_negative": 50_000, "cost_false_positive": 500}
REQUEST = {"application_id": "A-17", "features": APPLICATION, "pricing": COSTS}


async def post_decision(client, **changes):
    return await client.post("/v1/decisions", json=REQUEST | changes)


async def test_pricing_sets_threshold_without_changing_score(client):
    score = (await client.post("/v1/score", json={"features": APPLICATION})).json()["score"]
    pricings = [COSTS, {"exposure": 1000, "lgd": 0.5, "profit": 500}, {"threshold": 0.01}]
    payloads = [(await post_decision(client, pricing=pricing)).json() for pricing in pricings]
    assert [payload["score"] for payload in payloads] == [score] * 3
    costs, loan, threshold_only = (payload["decision"] for payload in payloads)
    assert (costs["action"], costs["threshold"]) == ("decline", 500 / 50_500)
    assert costs["expected_cost_approve"] == pytest.approx(score["pd"] * 50_000)
    assert costs["expected_cost_decline"] == pytest.approx((1 - score["pd"]) * 500)
    assert (loan["action"], loan["threshold"], loan["reasons"]) == ("approve", 0.5, [])
    assert loan["expected_loss"] == pytest.approx(score["pd"] * 500)
    assert (threshold_only["action"], threshold_only["expected_cost_approve"]) == ("decline", None)


async def test_pd_equal_to_threshold_is_approved(client):
    pd = (await post_decision(client)).json()["score"]["pd"]
    tie = await post_decision(client, pricing={"threshold": pd})
    assert tie.json()["decision"]["action"] == "approve"


@pytest.mark.parametrize("threshold", [0, 0.02, 0.06])
async def test_decline_reasons_are_sorted_by_contribution(client, threshold):
    rows = [
        {"features": row, "pricing": {"threshold": threshold}} for row in generate_applications(200)
    ]
    response = await client.post("/v1/decisions/batch", json={"applications": rows})
    decisions = [result["decision"] for result in response.json()["results"]]
    declines = [decision for decision in decisions if decision["action"] == "decline"]
    assert declines
    for decision in declines:
        contributions = [reason["contribution"] for reason in decision["reasons"]]
        assert 1 <= len(contributions) <= 4
        assert contributions == sorted(contributions, reverse=True)


@pytest.mark.parametrize(
    ("pricing", "field"),
    [
        (None, "pricing"),
        ({}, "pricing"),
        (COSTS | {"threshold": 0.1}, "pricing"),
        (dict.fromkeys(COSTS, 0), "pricing"),
        ({"exposure": 10, "lgd": 0, "profit": 0}, "pricing"),
        (COSTS | {"cost_false_positive": -1}, "pricing.cost_false_positive"),
        (COSTS | {"cost_false_positive": 2e15}, "pricing.cost_false_positive"),
        ({"cost_false_negative": 1}, "pricing.cost_false_positive"),
        ({"exposure": 10, "lgd": 45, "profit": 1}, "pricing.lgd"),
        ({"threshold": 0.1, "note": 1}, "pricing.note"),
    ],
)
async def test_invalid_pricing_error_names_field(client, pricing, field):
    assert [name for name, _ in get_errors(await post_decision(client, pricing=pricing))] == [field]


@pytest.mark.parametrize("literal", ["NaN", "1e999", "true", '"0.1"', '1, "threshold": 0'])
async def test_threshold_must_be_one_finite_number(client, literal):
    body = insert_literal(REQUEST | {"pricing": {"threshold": "@"}}, literal)
    response = await client.post("/v1/decisions", content=body, headers=JSON)
    assert [name for name, _ in get_errors(response)] == ["pricing.threshold"]


async def test_null_optional_key_is_treated_as_absent(client):
    pricing = dict.fromkeys([*COSTS, "exposure", "lgd", "profit"]) | {"threshold": 0.5}
    payload = (
        await post_decision(client, pricing=pricing, explain=None, application_id=None)
    ).json()
    assert (payload["decision"]["threshold"], "baseline" in payload["score"]) == (0.5, False)
    assert (await client.get(f"/v1/decisions/{payload['id']}")).json()["pricing"] == {
        "threshold": 0.5
    }
    assert get_errors(await post_decision(client, explian=None)) == {("explian", "unknown")}
    assert get_errors(await post_decision(client, features=None)) == {("features", "invalid")}


async def test_pricing_is_required(client):
    response = await client.post("/v1/decisions", json={"features": APPLICATION})
    assert get_errors(response) == {("pricing", "absent")}


@pytest.mark.parametrize("id", ["", "a\0", "a\n", "x" * 256, 17, "\ud800"], ids=ascii)
async def test_unstorable_application_id_is_rejected(client, id):
    body = json.dumps(REQUEST | {"application_id": id})
    response = await client.post("/v1/decisions", content=body, headers=JSON)
    assert get_errors(response) == {("application_id", "invalid")}
    assert "pattern" not in response.text


async def test_ledger_stores_response_with_inputs(client):
    rows = [REQUEST | {"application_id": "urn:é"}, REQUEST | {"pricing": {"threshold": "@"}}]
    payloads = [(await post_decision(client, explain=True)).json()]
    for literal in ("2", "NaN"):
        body = insert_literal({"applications": rows}, literal)
        batch = await client.post("/v1/decisions/batch", content=body, headers=JSON)
        valid, invalid = batch.json()["results"]
        assert (invalid["application_id"], invalid["error"]["status"]) == ("A-17", 422)
        payloads.append(valid)
    for payload in payloads:
        stored = (await client.get(f"/v1/decisions/{payload['id']}")).json()
        assert stored == stored | payload | {"features": APPLICATION, "pricing": COSTS}


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/decisions", REQUEST), ("/v1/decisions/batch", {"applications": [REQUEST, {}]})],
)
async def test_retry_is_replayed_and_different_body_is_rejected(client, path, body):
    key = {"Idempotency-Key": "k 1"}
    first, retry = [await client.post(path, json=body, headers=key) for _ in range(2)]
    assert (retry.content, retry.headers["idempotent-replayed"]) == (first.content, "true")
    assert "idempotent-replayed" not in first.headers
    assert (
        'decisions_total{action="decline",version="1"} 1.0' in (await client.get("/metrics")).text
    )
    reused = await client.post("/v1/decisions", json=REQUEST | {"explain": True}, headers=key)
    assert get_errors(reused) == {("Idempotency-Key", "reused")}
    other_path = "/v1/decisions" if path.endswith("batch") else "/v1/decisions/batch"
    assert get_errors(await client.post(other_path, json=body, headers=key))


async def test_batch_fingerprint_ignores_formatting_but_not_rows(client):
    async def post_batch(rows, **dump_options):
        body = json.dumps({"applications": rows}, **dump_options)
        key = JSON | {"Idempotency-Key": "k"}
        return await client.post("/v1/decisions/batch", content=body, headers=key)

    rows = [REQUEST] * 250
    assert (await post_batch(rows)).content == (
        await post_batch(rows, indent=1, sort_keys=True)
    ).content
    assert get_errors(await post_batch([*rows[1:], REQUEST | {"application_id": "B"}]))


async def test_deep_nesting_never_returns_500(client):
    rows = [REQUEST | {"features": APPLICATION | {"income": "@", "late": math.nan}}]
    for depth in range(850, 1010, 3):
        body = insert_literal({"applications": rows}, "[" * depth + "]" * depth)
        key = JSON | {"Idempotency-Key": str(depth)}
        response = await client.post("/v1/decisions/batch", content=body, headers=key)
        assert response.status_code in (200, 422)


async def test_rejected_request_does_not_consume_idempotency_key(client):
    key = {"Idempotency-Key": "k"}
    assert get_errors(await client.post("/v1/decisions", json={}, headers=key))
    assert (await client.post("/v1/decisions", json=REQUEST, headers=key)).status_code == 200


@pytest.mark.parametrize("key", [b"", b"x" * 256, "é".encode()], ids=len)
async def test_invalid_idempotency_key_is_rejected(client, key):
    response = await client.post("/v1/decisions", json=REQUEST, headers={"Idempotency-Key": key})
    assert get_errors(response) == {("Idempotency-Key", "invalid")}


@pytest.mark.parametrize("id", [None, 'x,"score":{', "é\\", "ends with,"])
async def test_retry_is_byte_identical_for_any_application_id(client, id):
    options = {"json": REQUEST | {"application_id": id}, "headers": {"Idempotency-Key": "k"}}
    first, retry = [await client.post("/v1/decisions", **options) for _ in range(2)]
    assert first.json()["application_id"] == id
    assert (retry.content, retry.headers["idempotent-replayed"]) == (first.content, "true")
