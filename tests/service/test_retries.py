"""Retries that differ from the first request only in form."""

import json
import sqlite3
from contextlib import closing
from hashlib import sha256

import pytest

from pdscore.model_store import Store
from pdscore.scoring.fields import UnusedInput
from tests.models import APPLICATION, build_artifact, build_small_model
from tests.service.calling import get_errors
from tests.serving import open_client

pytestmark = pytest.mark.anyio
FEATURES = APPLICATION | {"income": 30_000}
REQUEST = {"features": FEATURES, "pricing": {"threshold": 1}}
EQUIVALENT_CHANGES = [
    {"features": FEATURES | {"income": 30_000.0}},
    {"features": FEATURES | {"enquiries": None}},
    {"explain": None, "application_id": None},
    {"explain": False},
    {"pricing": {"threshold": 1.0, "lgd": None}},
]
DIFFERENT_CHANGES = [
    {"features": FEATURES | {"income": 30_000.5}},
    {"features": FEATURES | {"enquiries": 0}},
    {"explain": True},
    {"pricing": {"threshold": True}},
]


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "models")
    store.save(
        build_artifact(build_small_model(unused=(UnusedInput(name="enquiries", kind="number"),)))
    )
    return store


async def post_request(client, request, key="k", row_count=None):
    """Post `request` alone, or in a batch of `row_count` copies and one invalid application."""
    headers = {"Idempotency-Key": key}
    if row_count is None:
        return await client.post("/v1/decisions", json=request, headers=headers)
    body = {"applications": [request] * row_count + [request | {"unknown": 1}]}
    return await client.post("/v1/decisions/batch", json=body, headers=headers)


@pytest.mark.parametrize("row_count", [None, 0, 2, 300])
async def test_only_equivalent_request_is_replayed(client, row_count):
    first = await post_request(client, REQUEST, row_count=row_count)
    assert first.status_code == 200
    for change in EQUIVALENT_CHANGES:
        retry = await post_request(client, REQUEST | change, row_count=row_count)
        assert (retry.content, retry.headers["idempotent-replayed"]) == (first.content, "true")
    for change in DIFFERENT_CHANGES:
        response = await post_request(client, REQUEST | change, row_count=row_count)
        assert get_errors(response) == {("Idempotency-Key", "reused")}


@pytest.mark.parametrize("row_count", [None, 2])
@pytest.mark.parametrize("keys", [("k", '"k"'), ('"k"', "k"), (r'"a\"b\\"', 'a"b\\')])
async def test_quoted_key_equals_bare_key(client, keys, row_count):
    responses = [await post_request(client, REQUEST, key, row_count) for key in keys * 2]
    assert [response.status_code for response in responses] == [200] * 4
    assert len({response.content for response in responses}) == 1


async def test_quoted_key_is_stored_compatibly_with_release_0_2_0(store, tmp_path):
    ledger_path = tmp_path / "ledger.sqlite"
    async with open_client(store, ledger=str(ledger_path)) as client:
        await post_request(client, REQUEST, '"k"')
    with closing(sqlite3.connect(ledger_path)) as connection:
        rows = connection.execute("SELECT caller, key_hash, fingerprint FROM retries").fetchall()
    caller = rows[0][0]
    body = json.dumps(REQUEST, sort_keys=True, separators=(",", ":")).encode()
    assert (caller, sha256(f'{caller}\0"k"'.encode()).digest()[:16], sha256(body).digest()) in rows


async def test_large_batch_retry_is_not_rescored(client):
    for _ in range(2):
        await post_request(client, REQUEST, row_count=300)
    assert 'pdscore_pd_count{version="1"} 300.0' in (await client.get("/metrics")).text
