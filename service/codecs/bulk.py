"""Decodes batches and tables from JSON incrementally, so that other requests are not blocked.

msgspec splits a valid body into rows or columns, and decodes a small table in one call. Any other
body is split at its brackets, and pydantic validates the remaining outline: `{"columns": {"income":
[], "home": []}}`.
"""

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NotRequired

import msgspec
import numpy as np
from msgspec import UNSET, Raw
from msgspec.structs import astuple

from pdscore.scoring.fields import Field, NumberField
from pdscore.scoring.values import Floats
from pdscore.service.codecs.applications import MAX_COLONS, build_level_encoder, build_struct_type
from pdscore.service.codecs.documents import (
    UNDECODABLE,
    build_body_error,
    count_character,
    find_schema_errors,
    iter_punctuation,
    parse,
)
from pdscore.service.errors import ProblemError, build_field_error, build_invalid_request_error
from pdscore.service.limits import (
    MAX_BATCH_ROWS,
    MAX_JSON_VALUES,
    MAX_SINGLE_BYTES,
    MAX_TABLE_ROWS,
    MAX_TEXT_LENGTH,
)
from pdscore.service.scheduling import Pacer
from pdscore.service.schemas import Inputs, Number, RequestModel, Scalar

_MAX_SPLIT_ITEMS = 500_000
"""msgspec splits this many rows in about 20 ms."""
_MAX_DECODE_BYTES = 2**20
"""msgspec decodes a table of this size in about 5 ms."""
_VALUES_PER_CHUNK = 128

_JsonColumn = bytes | list[Any]
"""A JSON array or, from a small table of the expected types, its values."""

_decode_batch = msgspec.json.Decoder(build_struct_type({"applications": list[Raw]})).decode
_decode_numbers = msgspec.json.Decoder(list[Number]).decode
_decode_scalars = msgspec.json.Decoder(list[Scalar]).decode


async def split_batch(body: bytes, schema: type[RequestModel]) -> list[Raw]:
    """Split `body` into the raw JSON of each application."""
    pacer = Pacer()
    if len(body) > _MAX_SPLIT_ITEMS and count_character(body, b",") > _MAX_SPLIT_ITEMS:
        await _find_separators(body, 2, "applications", MAX_BATCH_ROWS, pacer)
    try:
        rows: list[Raw] = _decode_batch(body).applications
        await pacer.pause()
        if len(rows) > MAX_BATCH_ROWS:
            raise build_row_limit_error("applications", MAX_BATCH_ROWS)
        if _has_no_repeated_key(count_character(body, b":"), 1, [b"".join(rows)]):
            return rows
    except UNDECODABLE:
        await pacer.pause()
    _, (array,) = await _check_outline(body, 2, schema, pacer)
    return list(map(Raw, await _split_array(array, "applications", MAX_BATCH_ROWS, pacer)))


class TableDecoder:
    def __init__(self, schema: type[RequestModel], inputs: Inputs) -> None:
        """Compile decoders for `inputs`. `schema` comes from `build_typed_schemas`."""
        self.schema = schema
        self.fields = inputs.required
        self._names = [field.name for field in (*inputs.required, *inputs.optional)]
        self._encoders = {field.name: build_level_encoder(field) for field in self.fields}
        self._decode = _build_table_decoder(inputs, Raw, Raw)
        self._decode_values = _build_table_decoder(inputs, list[Number], list[Scalar])

    async def decode(self, body: bytes) -> Floats:
        """Decode `body` into a coded matrix of shape (fields, applications)."""
        pacer = Pacer()
        columns = dict(await self._split_columns(body, pacer))
        coded = {
            f.name: await self._encode_column(f, columns.pop(f.name), pacer) for f in self.fields
        }
        lengths = {name: len(values) for name, values in coded.items()}
        for name, unused in columns.items():
            values, _ = await _decode_column(unused, _decode_scalars, pacer)
            if values:  # Java's generated clients send an empty array for a column that is not set.
                lengths[name] = len(values)
        _check_equal_lengths(lengths)
        return np.array(list(coded.values()))

    async def _split_columns(self, body: bytes, pacer: Pacer) -> Mapping[str, _JsonColumn]:
        colon_count = count_character(body, b":")
        if colon_count <= 1 + len(self._names) and len(body) <= _MAX_DECODE_BYTES:
            with suppress(*UNDECODABLE):
                decoded = self._get_present_columns(self._decode_values(body))
                if colon_count == 1 + len(decoded):  # No key is repeated.
                    return decoded
            await pacer.pause()
        if colon_count <= MAX_COLONS:
            with suppress(*UNDECODABLE):
                raw_columns = {
                    name: bytes(raw)
                    for name, raw in self._get_present_columns(self._decode(body)).items()
                }
                await pacer.pause()
                are_arrays = all(chunk.startswith(b"[") for chunk in raw_columns.values())
                if are_arrays and _has_no_repeated_key(
                    colon_count, 1 + len(raw_columns), raw_columns.values()
                ):
                    return raw_columns
        outline, raw_arrays = await _check_outline(body, 3, self.schema, pacer)
        names = [name for name, column in outline["columns"].items() if column is not None]
        return dict(zip(names, raw_arrays, strict=True))

    def _get_present_columns(self, table: Any) -> dict[str, Any]:
        columns = zip(self._names, astuple(table.columns), strict=True)
        return {name: column for name, column in columns if column is not UNSET}

    async def _encode_column(self, field: Field, column: _JsonColumn, pacer: Pacer) -> Floats:
        is_number = isinstance(field, NumberField)
        decode = _decode_numbers if is_number else _decode_scalars
        values, has_expected_type = await _decode_column(column, decode, pacer)
        if is_number and has_expected_type:
            return field.encode_numbers(_to_float_array(values))
        encode = self._encoders[field.name]
        coded: list[float] = []
        for start in range(0, len(values), _VALUES_PER_CHUNK):
            coded.extend(map(encode, values[start : start + _VALUES_PER_CHUNK]))
            if pacer.is_due():
                await pacer.pause()
        return _to_float_array(coded)


def _build_table_decoder(
    inputs: Inputs, number_type: Any, scalar_type: Any
) -> Callable[[bytes], Any]:
    """Build a decoder with `number_type` for numeric columns and `scalar_type` for the rest."""
    keys = {
        f.name: number_type if isinstance(f, NumberField) else scalar_type for f in inputs.required
    }
    keys |= {field.name: NotRequired[scalar_type] for field in inputs.optional}
    return msgspec.json.Decoder(build_struct_type({"columns": build_struct_type(keys)})).decode


def build_row_limit_error(key: str, limit: int) -> ProblemError:
    return build_invalid_request_error(
        [build_field_error(key, "too_large", f"must hold at most {limit:,} rows")]
    )


async def _decode_column(
    column: _JsonColumn, decode: Callable[[bytes], list[Any]], pacer: Pacer
) -> tuple[list[Any], bool]:
    """Return the values of `column`, and whether all have the type that `decode` expects."""
    if pacer.is_due():
        await pacer.pause()
    if isinstance(column, list):
        if len(column) > MAX_TABLE_ROWS:
            raise build_row_limit_error("columns", MAX_TABLE_ROWS)
        return column, True
    if len(column) > 2 * MAX_TABLE_ROWS and count_character(column, b",") >= MAX_TABLE_ROWS:
        await _find_separators(column, 1, "columns", MAX_TABLE_ROWS, pacer)
    try:
        return decode(column), True
    except UNDECODABLE:
        values = []
    for item in await _split_array(column, "columns", MAX_TABLE_ROWS, pacer):
        values.append(_parse_scalar(item))
        if pacer.is_due():
            await pacer.pause()
    return values, False


def _parse_scalar(item: bytes) -> object:
    """Parse `item`. Return infinity, which fields reject, if oversized, invalid or non-scalar."""
    value = parse(item, is_full_body=False) if len(item) <= MAX_JSON_VALUES else math.inf
    if isinstance(value, str):
        is_invalid_unicode = value.encode(errors="replace").decode() != value
        return math.inf if is_invalid_unicode or len(value) > MAX_TEXT_LENGTH else value
    return math.inf if isinstance(value, list | dict) else value


def _to_float_array(values: Sequence[Number]) -> Floats:
    """Convert `values` to a float64 array, with NaN for None."""
    try:  # Three times as fast as numpy, where there is no None.
        return np.frombuffer(struct.pack(f"{len(values)}d", *values))
    except struct.error:
        return np.array([math.nan if value is None else value for value in values], np.float64)


def _check_equal_lengths(lengths: dict[str, int]) -> None:
    counts = list(lengths.values())
    if len(set(counts)) > 1:
        expected_count = max(dict.fromkeys(counts), key=counts.count)
        raise build_invalid_request_error(
            [
                build_field_error(
                    name, "invalid", f"has {count:,} values, where others have {expected_count:,}"
                )
                for name, count in lengths.items()
                if count != expected_count
            ]
        )


def _has_no_repeated_key(colon_count: int, key_count: int, chunks: Iterable[bytes]) -> bool:
    """Detect duplicate keys, which msgspec accepts, by counting the colons outside `chunks`."""
    return colon_count == key_count or colon_count == key_count + sum(
        count_character(chunk, b":") for chunk in chunks
    )


async def _check_outline(
    body: bytes, depth: int, schema: type[RequestModel], pacer: Pacer
) -> tuple[Any, list[bytes]]:
    """Validate `body` with its arrays at `depth` emptied. Return that outline and the arrays."""
    brackets: list[int] = []
    for offsets, depths, is_comma in iter_punctuation(body):
        brackets += offsets[(depths == depth) & ~is_comma].tolist()
        if len(brackets) > MAX_JSON_VALUES:
            raise build_body_error("too_large", "holds too many arrays and objects")
        await pacer.pause()
    opening, closing = brackets[::2], brackets[1::2]
    outline_spans = zip(
        [0, *closing], [*(offset + 1 for offset in opening), len(body)], strict=False
    )
    text = b"".join([body[start:end] for start, end in outline_spans])
    if len(text) > MAX_SINGLE_BYTES:
        raise build_body_error("too_large", "holds too much outside its rows")
    outline = parse(text, is_full_body=False)
    await pacer.pause()
    if errors := find_schema_errors(schema, outline):
        raise build_invalid_request_error(errors)
    return outline, [body[start : end + 1] for start, end in zip(opening, closing, strict=True)]


async def _split_array(array: bytes, key: str, limit: int, pacer: Pacer) -> list[bytes]:
    """Split the JSON `array` into the raw JSON of each item."""
    commas = await _find_separators(array, 1, key, limit, pacer)
    items = [array[start + 1 : end] for start, end in pairwise([0, *commas, len(array) - 1])]
    return items if commas or items[0].strip() else []


async def _find_separators(
    text: bytes, depth: int, key: str, limit: int, pacer: Pacer
) -> list[int]:
    """Return the offsets of commas at `depth` or shallower. Raise if rows exceed `limit`."""
    commas: list[int] = []
    for offsets, depths, is_comma in iter_punctuation(text):
        commas += offsets[(depths <= depth) & is_comma].tolist()
        if len(commas) >= limit:
            raise build_row_limit_error(key, limit)
        await pacer.pause()
    return commas
