"""Service behaviour that a schema cannot express. exceptions.py suppresses only these cases."""

import pytest

from tests.models import APPLICATION
from tests.serving import open_client

pytestmark = pytest.mark.anyio

PRICED = {"features": APPLICATION, "pricing": {"threshold": 0.1}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def post(store):
    async with open_client(store) as client:

        async def post(path, body, status, headers=None):
            response = await client.post(path, json=body, headers=headers)
            assert response.status_code == status
            return response.json()

        yield post


@pytest.mark.parametrize(
    ("path", "row"), [("/v1/score", {"features": APPLICATION}), ("/v1/decisions", PRICED)]
)
async def test_invalid_batch_row_gets_same_error_as_single_request(post, path, row):
    bad = row | {"features": APPLICATION | {"income": "high"}}
    first, second = (await post(f"{path}/batch", {"applications": [bad, row]}, 200))["results"]
    assert (first["error"], "score" in first) == (await post(path, bad, 422), False)
    assert second["score"] == (await post(path, row, 200))["score"]


async def test_invalid_table_row_gets_error_and_no_pd(post):
    columns = {name: [value, value] for name, value in APPLICATION.items()} | {"income": ["x", 1e4]}
    result = (await post("/v1/score/table", {"columns": columns}, 200))["columns"]
    assert [pd is None for pd in result["pd"]] == [True, False]
    assert result["error"] == ["income must be a finite number", None]


@pytest.mark.parametrize(
    ("field", "level", "variant"),
    [("home", "rent", " RENT "), ("region", "1", 1), ("region", "1", 1.0), ("region", "1", "1.0")],
)
async def test_level_variants_are_equivalent(post, field, level, variant):
    expected = await post("/v1/score", {"features": APPLICATION | {field: level}}, 200)
    assert await post("/v1/score", {"features": APPLICATION | {field: variant}}, 200) == expected


async def test_blank_level_is_null(post):
    expected = await post("/v1/score", {"features": APPLICATION | {"region": None}}, 422)
    assert await post("/v1/score", {"features": APPLICATION | {"region": " "}}, 422) == expected


async def test_idempotency_key_reuse_with_different_body_is_rejected(post):
    key = {"Idempotency-Key": "k"}
    await post("/v1/decisions", PRICED, 200, key)
    (error,) = (await post("/v1/decisions", PRICED | {"explain": True}, 422, key))["errors"]
    assert (error["field"], error["code"]) == ("Idempotency-Key", "reused")


async def test_columns_of_unequal_length_are_rejected(post):
    columns = {name: [value] for name, value in APPLICATION.items()} | {"income": [1e4, 2e4]}
    (error,) = (await post("/v1/score/table", {"columns": columns}, 422))["errors"]
    assert error["field"] == "income"


async def test_loss_underflow_with_zero_profit_is_rejected(post):
    pricing = {"exposure": 1e-200, "lgd": 1e-200, "profit": 0}
    (error,) = (await post("/v1/decisions", PRICED | {"pricing": pricing}, 422))["errors"]
    assert error["field"] == "pricing"
