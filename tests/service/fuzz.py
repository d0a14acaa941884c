"""Seeded fuzzing of the request decoders, and the costliest requests that the limits allow.

The tests run a short sample. For a long run under a memory limit, which also prints how long each
costly request blocked the event loop: `python -m tests.service.fuzz SECONDS [SEED]`.
"""

import asyncio
import gc
import json
import random
import re
import resource
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

from pdscore.model_store import Store
from pdscore.scoring.fields import CategoryField, NumberField, UnusedInput
from pdscore.service.limits import MAX_BULK_BYTES, MAX_OUTCOMES_BYTES, MAX_SINGLE_BYTES
from tests.contract.changes import add_fields
from tests.models import build_artifact, build_small_model, generate_applications
from tests.service.calling import ARROW, JSON, to_columns
from tests.serving import open_client

MODEL = build_small_model(unused=(UnusedInput(name="note", kind="category"),))
WIDE = add_fields(
    *(NumberField(name=f"x{n}", training_range=(0, 1)) for n in range(199)),
    CategoryField(name="level", levels=("a", "b"), pooled=("b",)),
)
ROWS = [row | {"note": 'a:"[,\\'} for row in generate_applications(3)]
DECISIONS = [
    {"features": row, "pricing": {"threshold": 0.1}, "application_id": "A"} for row in ROWS
]
VALID = {
    "/v1/score": {"features": ROWS[0], "explain": True},
    "/v1/decisions": DECISIONS[0],
    "/v1/score/batch": {"applications": [{"features": row} for row in ROWS]},
    "/v1/decisions/batch": {"applications": DECISIONS},
    "/v1/score/table": {"columns": to_columns(ROWS)},
    "/v1/outcomes": {"outcomes": [{"id": "A", "outcome": "repaid", "date": "2020-01-31"}]},
}
TOKENS = rb"""null {} [[]] [] true NaN -Infinity -1e999 "\udc00" "" "\u0000" 1e308 5e-324 -0 ":" 7
    {"a":1,"a":2} "\\" "\"" "\u003a" , : [ ] { } " \
    "own" "features" "income" "columns" 0.5""".split()
TOKENS += [b"9" * 350, b'"\xff"', b"", b" "]
TOKENS += [b'"' + b"x" * 5000 + b'"', b"[" * 1200 + b"]" * 1200]
_TOKEN = re.compile(rb'"(?:[^"\\]|\\.)*"|[\w.-]+|.', re.DOTALL)


def mutate_json(text, rng):
    tokens = _TOKEN.findall(text)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        value_indices = [index for index, token in enumerate(tokens) if token not in b"[]{},: "]
        index = (
            rng.choice(value_indices)
            if value_indices and rng.random() < 0.7
            else rng.randrange(len(tokens))
        )
        if rng.random() < 0.1:
            tokens[index:index] = tokens[
                index : index + rng.choice([2, 6])
            ]  # This can repeat a key.
        else:
            tokens[index] = rng.choice(TOKENS)
    return b"".join(tokens)


async def fuzz_json(client, rng):
    """Post a mutated body, and check that each bulk row gets the same PD as a single request."""
    path = rng.choice(list(VALID))
    body = mutate_json(json.dumps(VALID[path]).encode(), rng)
    response = await client.post(path, content=body, headers=JSON)
    assert response.status_code in (200, 422), (path, body)
    assert len(response.content) < 10_000, (path, body)
    payload = response.json()
    if response.status_code != 200 or not path.endswith(("batch", "table")) or b"[" * 999 in body:
        return response.status_code
    document = json.loads(body.decode(), object_pairs_hook=_Pairs)  # Status 200 implies valid JSON.
    ((_, rows),) = document
    if path.endswith("table"):
        pds, columns = payload["columns"]["pd"], {k: v for k, v in rows if k != "note"}
        rows = [
            _Pairs([("features", _Pairs(zip(columns, row, strict=True)))])
            for row in zip(*columns.values(), strict=True)
        ]
    else:
        pds = [result.get("score", {}).get("pd") for result in payload["results"]]
    for row, pd in zip(rows, pds, strict=True):
        single_response = await client.post(
            path.rpartition("/")[0], content=_to_json(row), headers=JSON
        )
        assert single_response.json().get("score", {}).get("pd") == pd, (path, body)
    return 200


class _Pairs(list):
    """A JSON object as key-value pairs, which preserves duplicate keys."""


def _to_json(value):
    if isinstance(value, _Pairs):
        return "{" + ",".join(f"{json.dumps(k)}:{_to_json(v)}" for k, v in value) + "}"
    return f"[{','.join(map(_to_json, value))}]" if isinstance(value, list) else json.dumps(value)


def build_arrow_streams():
    frame = pl.DataFrame(ROWS)
    cast_frame = frame.cast(
        {"home": pl.Categorical, "income": pl.Decimal(12, 2), "late": pl.Float32}
    )
    return [
        variant.write_ipc_stream(None, compression=compression, compat_level=level).getvalue()
        for variant in (frame, cast_frame, pl.concat([frame, frame], rechunk=False))
        for compression in ("uncompressed", "zstd", "lz4")
        for level in (pl.CompatLevel.oldest(), pl.CompatLevel.newest())
    ]


async def fuzz_arrow(client, rng, streams):
    body = bytearray(rng.choice(streams))
    for _ in range(rng.choice([1, 1, 2, 5])):
        index = rng.randrange(len(body))
        boundary_value = rng.choice([0, 1, -1, -8, 2**15, 2**31 - 1, -(2**31), rng.randrange(256)])
        if rng.random() < 0.5:
            body[index] = boundary_value % 256
        else:
            body[index - index % 4 : index - index % 4 + 4] = boundary_value.to_bytes(
                4, "little", signed=True
            )
    response = await client.post("/v1/score/table", content=bytes(body), headers=ARROW)
    assert response.status_code in (200, 413, 422), body.hex()
    assert len(response.content) < 10_000, body.hex()
    return response.status_code


def generate_costly_requests(scale=1.0):
    """Yield (name, path, body) for `WIDE`. With `scale=1`, each request reaches a limit."""

    def fill_to_limit(limit, start, item, end):
        count = int(scale * (limit - len(start) - len(end)) / (len(item) + 1))
        return start + b",".join([item] * count) + end

    def build_keys(limit):
        return b",".join(b'"%x":0' % n for n in range(int(scale * limit / 12)))

    def build_stream(row_count, value, **options):
        columns = (pl.repeat(value, int(scale * row_count)).alias(f.name) for f in WIDE.fields)
        return pl.select(*columns).write_ipc_stream(None, **options).getvalue()

    single_limit, bulk_limit, row_count = MAX_SINGLE_BYTES, MAX_BULK_BYTES, int(scale * 10_000)
    marks = "\u0301" * 128 + "\u0316" * 120
    valid = {field.name: 2 for field in WIDE.fields} | {"level": "a"}
    priced = {"features": valid, "pricing": {"threshold": 0}}

    def build_batch(items):
        return json.dumps({"applications": items}, ensure_ascii=False).encode()

    long_level = {"features": valid | {"level": marks * int(scale * 2000)}}
    yield "a long level", "/v1/score", json.dumps(long_level, ensure_ascii=False).encode()
    yield "tiny values", "/v1/score", fill_to_limit(single_limit, b'{"features":[', b"{}", b"]}")
    yield (
        "values within the limit",
        "/v1/score",
        fill_to_limit(190_000, b'{"features":[', b"1", b"]}"),
    )
    yield "unknown keys", "/v1/score", b'{"features":{%b}}' % build_keys(single_limit)
    long_key = b'{"%b":[' % (b"k" * int(scale * 2e6))
    yield "a long key", "/v1/outcomes", fill_to_limit(MAX_OUTCOMES_BYTES, long_key, b"0", b"]}")
    outcomes = {"outcomes": VALID["/v1/outcomes"]["outcomes"] * row_count}
    yield "outcomes", "/v1/outcomes", json.dumps(outcomes).encode()
    for path in ("/v1/score/batch", "/v1/decisions/batch"):
        start = b'{"applications":['
        yield "tiny rows", path, fill_to_limit(bulk_limit, start, b"1", b"]}")
        yield "empty rows", path, build_batch([priced | {"features": {}}] * row_count)
        yield "one huge row", path, fill_to_limit(bulk_limit, start + b"[", b"1", b"]]}")
        yield (
            "large rows",
            path,
            fill_to_limit(bulk_limit, start, b"[%b1]" % (b"1," * 90_000), b"]}"),
        )
        yield (
            "nested rows",
            path,
            fill_to_limit(bulk_limit // 4, start, b"[" * 500 + b"]" * 500, b'],"x":1}'),
        )
        yield "escapes", path, fill_to_limit(bulk_limit, start + b'NaN,"', b'\\"\\\\' * 999, b'"]}')
    yield (
        "valid rows",
        "/v1/score/batch",
        build_batch([{"features": valid, "explain": True}] * row_count),
    )
    yield "valid rows", "/v1/decisions/batch", build_batch([priced] * row_count)
    table = "/v1/score/table"
    yield "unknown columns", table, b'{"columns":{%b}}' % build_keys(bulk_limit)
    yield (
        "a repeated column",
        table,
        fill_to_limit(bulk_limit, b'{"columns":{', b'"level":[]', b"}}"),
    )
    yield (
        "a repeated array",
        "/v1/score/batch",
        fill_to_limit(bulk_limit, b"{", b'"applications":[]', b"}"),
    )
    yield (
        "a repeated field",
        "/v1/score",
        fill_to_limit(single_limit, b'{"features":{', b'"x9":1', b"}}"),
    )
    other_columns = json.dumps({name: [] for name in list(valid)[:-1]})[1:-1].encode()
    start = b'{"columns":{%b,"level":[' % other_columns
    yield "a long column", table, fill_to_limit(bulk_limit, start, b"1", b"]}}")
    levels = b",".join(f'"{n}{marks}"'.encode() for n in range(int(scale * 20_000)))
    yield "distinct levels", table, start + levels + b"]}}"
    for name, value in (("warnings", 2), ("nulls", None), ("booleans", True)):
        columns = dict.fromkeys(valid, [value] * int(scale * (5_000 if value is True else 25_000)))
        yield name, table, json.dumps({"columns": columns}, separators=(",", ":")).encode()
    yield "Arrow nulls", table, build_stream(50_000, None)
    yield "Arrow constants", table, build_stream(50_000, 2.0, compression="zstd")
    full_stream = build_stream(1 / scale, 2.0)
    schema_length = 8 + int.from_bytes(full_stream[4:8], "little")
    yield (
        "Arrow batches",
        table,
        full_stream[:schema_length] + full_stream[schema_length:-8] * int(scale * 1000),
    )
    compressible = pl.select(
        *((pl.int_range(int(scale * 80_000)) % 97 / 99).alias(name) for name in valid)
    )
    yield "Arrow numbers", table, compressible.write_ipc_stream(None, compression="zstd").getvalue()
    for count in (7_000, 300_000):
        names = (f"{n:x}" for n in range(int(scale * count)))
        yield (
            "Arrow columns",
            table,
            pl.DataFrame(schema=dict.fromkeys(names, pl.Null)).write_ipc_stream(None).getvalue(),
        )


async def send_request(client, name, path, body):
    headers = ARROW if name.startswith("Arrow") else JSON | {"Idempotency-Key": name}
    return await client.post(path, content=body, headers=headers)


async def _measure_max_blocking_time(request):
    """Return the response, and the maximum CPU time of one event loop iteration."""
    task, max_seconds = asyncio.create_task(request), 0
    while not task.done():
        before = time.thread_time()
        await asyncio.sleep(0)
        max_seconds = max(max_seconds, time.thread_time() - before)
    return task.result(), max_seconds


async def _main(directory, seconds, seed):
    resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
    wide_store, small_store = Store(directory / "wide"), Store(directory / "small")
    wide_store.save(build_artifact(WIDE))
    small_store.save(build_artifact(MODEL))
    async with open_client(wide_store) as client:
        gc.freeze()  # As `pdscore serve` does.
        for name, path, body in generate_costly_requests():
            started = time.process_time()
            response, blocking_seconds = await _measure_max_blocking_time(
                send_request(client, name, path, body)
            )
            print(
                f"{path} {name}: {len(body):,} bytes, {response.status_code}, "
                f"{len(response.content):,} back, {time.process_time() - started:.1f} s, "
                f"blocked {blocking_seconds * 1000:.0f} ms"
            )
    rng, streams, round_count, deadline = (
        random.Random(seed),
        build_arrow_streams(),
        0,
        time.monotonic() + seconds,
    )
    async with open_client(small_store) as client:
        while time.monotonic() < deadline:
            await fuzz_json(client, rng)
            await fuzz_arrow(client, rng, streams)
            round_count += 1
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(
        f"{round_count:,} JSON bodies and as many Arrow streams passed. Peak memory: {peak:,} MB."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(_main(Path(directory), float(sys.argv[1]), int((*sys.argv, 1)[2])))
