import asyncio
import gzip
import json
import random
from collections import Counter

import polars as pl
import pytest

from pdscore.model_store import Store
from pdscore.service import limits
from pdscore.service.codecs.documents import iter_punctuation
from pdscore.service.errors import MAX_BULK_ERRORS, MAX_ERRORS
from tests.models import APPLICATION, build_artifact
from tests.service import fuzz
from tests.service.calling import ARROW, JSON, get_errors
from tests.serving import open_client

pytestmark = pytest.mark.anyio


@pytest.fixture
async def wide_client(tmp_path):
    store = Store(tmp_path / "wide")
    store.save(build_artifact(fuzz.WIDE))
    async with open_client(store) as client:
        yield client


@pytest.mark.system
async def test_mutated_requests_get_consistent_responses_and_never_500(tmp_path):
    store = Store(tmp_path / "fuzzed")
    store.save(build_artifact(fuzz.MODEL))
    rng, streams = random.Random(0), fuzz.build_arrow_streams()
    async with open_client(store) as client:
        json_statuses = Counter([await fuzz.fuzz_json(client, rng) for _ in range(700)])
        arrow_statuses = Counter([await fuzz.fuzz_arrow(client, rng, streams) for _ in range(300)])
    assert (
        min(json_statuses[200], json_statuses[422], arrow_statuses[200], arrow_statuses[422]) > 50
    )


async def test_costly_requests_get_bounded_responses(wide_client):
    for name, path, body in fuzz.generate_costly_requests(scale=0.01):
        response = await fuzz.send_request(wide_client, name, path, body)
        assert response.status_code in (200, 413, 422), name
        assert len(response.content) < 500_000 + 12 * len(body), name


def test_punctuation_is_detected_across_chunk_boundaries():
    rng = random.Random(0)
    texts = ["".join(rng.choices('\\"[]{},a', k=rng.randrange(40))) for _ in range(20_000)]
    items = [json.dumps(rng.choice([text, [text, {text: 1}]])).encode() for text in texts]
    body = b"[" + b",".join(items) + b"]"
    chunks = list(iter_punctuation(body))
    commas = [
        index for indices, depths, is_comma in chunks for index in indices[is_comma & (depths == 1)]
    ]
    assert len(chunks) > 5
    assert [body[a + 1 : b] for a, b in zip([0, *commas], [*commas, -1], strict=True)] == items


async def test_error_list_is_truncated_with_count(wide_client):
    problem = (await wide_client.post("/v1/score", json={"features": {}})).json()
    assert len(problem["errors"]) == MAX_ERRORS
    assert problem["detail"].endswith("x99 is absent; and 100 more")


async def test_bulk_errors_are_limited_to_one_per_row_after_budget(wide_client):
    batch = {"applications": [{"features": {}}] * 100}
    results = (await wide_client.post("/v1/score/batch", json=batch)).json()["results"]
    counts = [len(result["error"]["errors"]) for result in results]
    assert counts == [MAX_ERRORS] * (detailed_count := MAX_BULK_ERRORS // MAX_ERRORS) + [1] * (
        100 - detailed_count
    )

    nulls = pl.select(*(pl.repeat(None, 2000).alias(field.name) for field in fuzz.WIDE.fields))
    stream = nulls.write_ipc_stream(None).getvalue()
    response = await wide_client.post("/v1/score/table", content=stream, headers=ARROW)
    errors = pl.read_ipc_stream(response.content)["error"]
    assert errors[-1] == "x0 needs a value: it was never missing in training; and 199 more"
    assert (errors.null_count(), errors[0].count(";")) == (0, MAX_ERRORS)


async def test_long_text_error_names_field(client):
    for length, code in ((300, "not_a_level"), (limits.MAX_TEXT_LENGTH + 1, "too_large")):
        features = APPLICATION | {"region": "\u0301" * length}
        assert get_errors(await client.post("/v1/score", json={"features": features})) == {
            ("region", code)
        }


async def test_long_key_is_truncated_in_error(client):
    for path in fuzz.VALID:
        response = await client.post(path, json=fuzz.VALID[path] | {"k" * 100_000: [0] * 1000})
        assert ("k" * 200, "unknown") in get_errors(response)


@pytest.mark.parametrize("path", ["/v1/score/batch", "/v1/decisions/batch"])
@pytest.mark.parametrize("other", ["1", "NaN"])
async def test_single_size_limit_applies_inside_batch(client, path, other):
    row = {"features": APPLICATION} | ({"pricing": {"threshold": 1}} if "decis" in path else {})
    padded = json.dumps(row)[:-1].ljust(limits.MAX_SINGLE_BYTES) + "}"
    body = f'{{"applications": [{padded}, {json.dumps(row)}, {other}]}}'
    large, normal, _ = (await client.post(path, content=body, headers=JSON)).json()["results"]
    assert (large["error"]["errors"][0]["code"], "score" in normal) == ("too_large", True)


async def test_compressed_body_gets_415(client):
    for path, document in fuzz.VALID.items():
        body = gzip.compress(json.dumps(document).encode())
        response = await client.post(
            path, content=body, headers=JSON | {"Content-Encoding": "gzip"}
        )
        get_errors(response, 415)
        assert response.headers["accept-encoding"] == "identity"


@pytest.mark.parametrize(("limit", "value"), [("MAX_BULK_HELD", 3), ("MAX_BULK_HELD_BYTES", 50)])
async def test_concurrent_batches_are_limited(client, monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    started, finish = asyncio.Semaphore(0), asyncio.Event()

    async def generate_slow_body():
        yield b'{"applications":'
        started.release()
        await finish.wait()
        yield b"[]}"

    def post(content):
        return client.post("/v1/score/batch", content=content, headers=JSON)

    slow_tasks = [asyncio.create_task(post(generate_slow_body())) for _ in range(3)]
    for _ in slow_tasks:
        await started.acquire()
    rejected = await post(b'{"applications": []}')
    get_errors(rejected, 503)
    assert rejected.headers["retry-after"] == "1"
    assert (await client.post("/v1/score", json={"features": APPLICATION})).is_success
    monkeypatch.undo()
    assert (await post(b'{"applications": []}')).is_success  # Slow uploads do not block others.
    finish.set()
    assert [response.status_code for response in await asyncio.gather(*slow_tasks)] == [200] * 3
    monkeypatch.setattr(limits, limit, value)
    assert (await post(b'{"applications": []}')).is_success
