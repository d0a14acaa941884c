import io
import math
from datetime import date

import nanoarrow as na
import numpy as np
import polars as pl
import pytest
from nanoarrow.ipc import StreamWriter

from pdscore.service.limits import MAX_TABLE_ROWS
from tests.models import APPLICATION, generate_applications
from tests.service.calling import get_errors, to_columns

pytestmark = pytest.mark.anyio
ARROW = "application/vnd.apache.arrow.stream"
FRAME = pl.DataFrame(generate_applications(300))


def to_stream(frame, **options):
    return frame.write_ipc_stream(None, **options).getvalue()


async def post_table(client, body):
    return await client.post("/v1/score/table", content=body, headers={"Content-Type": ARROW})


async def score_stream(client, body):
    response = await post_table(client, body)
    assert response.headers["content-type"] == ARROW, response.text
    assert response.headers["x-model-version"] == "1"
    return pl.read_ipc_stream(response.content).to_dict(as_series=False)


@pytest.mark.parametrize(
    "body",
    [
        to_stream(FRAME),
        to_stream(FRAME, compat_level=pl.CompatLevel.oldest()),
        to_stream(FRAME, compression="zstd"),
        to_stream(FRAME, compression="lz4"),
        to_stream(FRAME.select(reversed(FRAME.columns))),
        to_stream(
            FRAME.cast({"home": pl.Categorical, "late": pl.Int8, "months_employed": pl.UInt16})
        ),
        to_stream(FRAME.cast({"income": pl.Decimal(12, 2), "months_employed": pl.Float32})),
        to_stream(pl.concat([FRAME[:7], FRAME[7:]], rechunk=False)),
    ],
    ids=len,
)
async def test_arrow_response_matches_json(client, body):
    json_response = await client.post(
        "/v1/score/table", json={"columns": to_columns(FRAME.to_dicts())}
    )
    assert await score_stream(client, body) == json_response.json()["columns"]


def build_home_stream(content, offsets, valid, offset_type=np.int32):
    """Build a stream in pyarrow's string layout, from the three buffers of the `home` column."""
    rows = len(valid)
    text = na.string() if offset_type is np.int32 else na.large_string()
    buffers = [np.packbits(valid, bitorder="little"), np.array(offsets, offset_type), content]
    types = {
        name: na.string() if type(value) is str else na.float64()
        for name, value in APPLICATION.items()
    }
    columns = {name: na.c_array([value] * rows, types[name]) for name, value in APPLICATION.items()}
    columns["home"] = na.c_array_from_buffers(text, rows, buffers)
    schema = na.struct(types | {"home": text}, nullable=False)
    table = na.c_array_from_buffers(schema, rows, [None], children=columns.values())
    StreamWriter.from_writable(output := io.BytesIO()).serialize_stream(table)
    return output.getvalue()


@pytest.mark.parametrize("offset_type", [np.int32, np.int64])
async def test_string_offsets_are_decoded_per_row(client, offset_type):
    random = np.random.default_rng(0)
    levels = ["own", "rent", "mortgage", "", None, "\uff32ENT", "łódź", "own\0"]
    homes = [levels[index] for index in random.integers(len(levels), size=700)]
    homes += [f"new {index}" for index in range(600)] + homes
    # A slice starts past the first byte, and a null's bytes may be anything.
    chunks = [b"skipped", *(b"\xff" if home is None else home.encode() for home in homes)]
    valid = [home is not None for home in homes]
    body = build_home_stream(
        b"".join(chunks), np.cumsum(list(map(len, chunks))), valid, offset_type
    )
    columns = to_columns([APPLICATION | {"home": home} for home in homes])
    json_response = await client.post("/v1/score/table", json={"columns": columns})
    assert await score_stream(client, body) == json_response.json()["columns"]


@pytest.mark.parametrize(
    ("content", "offsets"), [(b"ownrent", [0, 7, 3, 7]), (b"own\xff", [0, 3, 3, 4])]
)
async def test_invalid_string_buffers_are_malformed(client, content, offsets):
    body = build_home_stream(content, offsets, [True] * 3)
    assert get_errors(await post_table(client, body)) == {("body", "malformed")}


async def test_long_stream_preserves_row_order(client):
    single_result = await score_stream(client, to_stream(FRAME))
    assert (await score_stream(client, to_stream(pl.concat([FRAME] * 40).rechunk())))[
        "pd"
    ] == single_result["pd"] * 40


async def test_invalid_cells_fail_only_their_rows(client):
    rows = [
        APPLICATION | {"months_employed": value} for value in (1.0, math.nan, math.inf, None, 999.0)
    ]
    rows += [APPLICATION | {"home": "boat"}, APPLICATION | {"home": None}]
    columns = await score_stream(
        client, to_stream(pl.DataFrame(rows).cast({"home": pl.Categorical}))
    )
    assert [pd is not None for pd in columns["pd"]] == [1, 1, 0, 1, 1, 0, 0]
    assert columns["pd"][1] == columns["pd"][3]  # A NaN is a null, as in a data frame.
    error_fields = [error and error.split()[0] for error in columns["error"]]
    assert error_fields == [None, None, "months_employed", None, None, "home", "home"]
    assert [warning is not None for warning in columns["warning"]] == [0, 0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize("value", [True, "42"])
async def test_booleans_and_text_are_not_numbers(client, value):
    columns = await score_stream(client, to_stream(pl.DataFrame([APPLICATION | {"income": value}])))
    assert columns["error"] == ["income must be a finite number"]


async def test_column_errors_name_columns(client):
    frame = FRAME.rename({"income": "incme"}).with_columns(late=date(2020, 1, 1))
    assert get_errors(await post_table(client, to_stream(frame))) == {
        ("income", "absent"),
        ("incme", "unknown"),
        ("late", "invalid"),
    }


async def test_empty_stream_returns_no_rows(client):
    assert (await score_stream(client, to_stream(FRAME[:0])))["pd"] == []


async def test_decompressed_size_is_limited(client):
    tall = pl.select(*(pl.repeat(None, MAX_TABLE_ROWS + 1).alias(name) for name in APPLICATION))
    assert get_errors(await post_table(client, to_stream(tall))) == {("columns", "too_large")}
    for level in (pl.CompatLevel.oldest(), pl.CompatLevel.newest()):
        long = to_stream(FRAME.with_columns(home=pl.lit("x" * 5000)), compat_level=level)
        assert get_errors(await post_table(client, long)) == {("home", "too_large")}
    compressed = to_stream(pl.select(income=pl.zeros(17_000_000)), compression="zstd")
    assert len(compressed) < 100_000
    get_errors(await post_table(client, compressed), 413)


@pytest.mark.system
async def test_corrupted_stream_never_returns_500(client):
    valid_stream = to_stream(FRAME[:3].cast({"home": pl.Categorical}))
    for body in (
        b"",
        b"{}",
        valid_stream[:-20],
        valid_stream + valid_stream,
        FRAME.write_ipc(None).getvalue(),
    ):
        assert get_errors(await post_table(client, body)) == {("body", "malformed")}
    for index, byte in enumerate(valid_stream):
        corrupted = valid_stream[:index] + bytes([byte ^ 0xC0]) + valid_stream[index + 1 :]
        assert (await post_table(client, corrupted)).status_code in (200, 413, 422), index


@pytest.mark.parametrize("home", ["", None])
async def test_text_column_without_bytes_is_null(client, home):
    frame = FRAME[:3].with_columns(home=pl.lit(home, pl.String))
    json_response = await client.post(
        "/v1/score/table", json={"columns": to_columns(frame.to_dicts())}
    )
    body = to_stream(frame, compat_level=pl.CompatLevel.oldest())
    assert await score_stream(client, body) == json_response.json()["columns"]
