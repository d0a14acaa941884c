"""Reads and writes Arrow IPC streams.

nanoarrow is used because it validates every length, whereas one corrupt byte can make polars abort
the process. It is also a tenth of the size.
"""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import nanoarrow as na
import numpy as np
from nanoarrow.ipc import InputStream, StreamWriter
from numpy.typing import NDArray

from pdscore.scoring.fields import Field
from pdscore.scoring.values import Bools, Floats
from pdscore.service.codecs.arrow_size import MAX_HEADER_BYTES, iter_messages
from pdscore.service.codecs.bulk import TableDecoder, build_row_limit_error
from pdscore.service.codecs.documents import build_body_error, build_object, find_schema_errors
from pdscore.service.errors import ProblemError, build_field_error, build_invalid_request_error
from pdscore.service.limits import (
    MAX_TABLE_ROWS,
    MAX_TEXT_LENGTH,
    MAX_UNPACKED_BYTES,
)
from pdscore.service.scheduling import Pacer

# Keyed by the format strings of Arrow's C data interface, which differ from numpy's type codes.
_NUMERIC_DTYPES = dict(zip("cCsSiIlLefg", map(np.dtype, "bBhHiIqQefd"), strict=True))
_TEXT_OFFSETS: dict[str, np.dtype[Any]] = {"u": np.dtype(np.int32), "U": np.dtype(np.int64)}
_OTHER_FORMATS = {*_TEXT_OFFSETS, "vu", "b", "n", "d"}
_VALUES_PER_CHUNK = 256
_CACHED_VALUES = 512

_PD, _TEXT = na.c_schema(na.float64()), na.c_schema(na.string())
_RESPONSE_SCHEMA = na.c_schema(
    na.struct({"pd": _PD, "error": _TEXT, "warning": _TEXT}, nullable=False)
)


class _CodeCache(dict[object, float]):
    """Caches the codes of a column's recent values. Lookups are twice as fast as `lru_cache`."""

    def __init__(self, field: Field) -> None:
        self._field = field

    def __missing__(self, raw_value: object) -> float:
        value = raw_value.decode() if isinstance(raw_value, bytes) else raw_value
        if isinstance(value, str) and len(value) > MAX_TEXT_LENGTH:  # Many rows may reference it.
            text = f"holds a text of more than {MAX_TEXT_LENGTH:,} characters"
            raise build_invalid_request_error(
                [build_field_error(self._field.name, "too_large", text)]
            )
        if len(self) >= _CACHED_VALUES:
            self.clear()
        return self.setdefault(raw_value, self._field.encode(value))


class _ArrowColumn(NamedTuple):
    """Maps a model field to its column in a stream."""

    field: Field
    column_index: int
    dtype: np.dtype[Any] | None
    """The column's dtype, if the field is numeric and the column is not dictionary-encoded."""
    codes: _CodeCache


async def read_table(body: bytes, table: TableDecoder) -> Floats:
    """Decode the stream in `body` into a coded matrix of shape (fields, applications)."""
    try:
        schema, decompressed_bytes, pacer = b"", 0, Pacer()
        for end, size in iter_messages(body):
            if (decompressed_bytes := decompressed_bytes + size) > MAX_UNPACKED_BYTES:
                raise _build_size_error()
            schema = schema or body[:end]
            if pacer.is_due():
                await pacer.pause()
        if len(schema) > MAX_HEADER_BYTES:
            raise ValueError
        decoder = _StreamDecoder(_resolve_columns(schema, table), pacer)
        with na.c_array_stream(InputStream.from_readable(body)) as stream:
            return await decoder.decode(stream)
    except (RuntimeError, ValueError, LookupError, ArithmeticError, MemoryError):
        raise build_body_error(
            "malformed", "is not a whole Arrow IPC stream, or its schema is too large"
        ) from None


@lru_cache(maxsize=8)  # A caller sends the same schema every time.
def _resolve_columns(schema: bytes, table: TableDecoder) -> list[_ArrowColumn]:
    """Validate the `schema` message and map fields to columns. Unused inputs are not checked."""
    with na.c_array_stream(InputStream.from_readable(schema)) as stream:
        column_schemas = list(stream.get_schema().children)
    names = [column.name or "" for column in column_schemas]
    errors = find_schema_errors(
        table.schema, {"columns": build_object([(name, []) for name in names])}
    )
    column_indices = {name: column_index for column_index, name in enumerate(names)}
    columns = []
    for field in table.fields:
        if field.name not in column_indices:
            continue
        column = column_schemas[column_indices[field.name]]
        kind = (column.dictionary or column).format.partition(":")[0]
        if kind not in _NUMERIC_DTYPES and kind not in _OTHER_FORMATS:
            errors.append(
                build_field_error(field.name, "invalid", "must hold numbers, text or booleans")
            )
        dtype = (
            _NUMERIC_DTYPES.get(kind) if field.kind == "number" and not column.dictionary else None
        )
        columns.append(_ArrowColumn(field, column_indices[field.name], dtype, _CodeCache(field)))
    if errors:
        raise build_invalid_request_error(errors)
    return columns


class _StreamDecoder:
    def __init__(self, columns: list[_ArrowColumn], pacer: Pacer) -> None:
        self._columns = columns
        self._pacer = pacer
        self._decoded_bytes = 0

    async def decode(self, batches: Iterator[Any]) -> Floats:
        chunks: list[Floats] = []
        total_rows = 0
        for batch in batches:
            row_count = len(batch)
            if (total_rows := total_rows + row_count) > MAX_TABLE_ROWS:
                raise build_row_limit_error("columns", MAX_TABLE_ROWS)
            await self._pacer.pause()
            if not row_count:
                continue
            chunks.append(np.empty((len(self._columns), row_count)))
            views = batch.view()
            for coded, column in zip(chunks[-1], self._columns, strict=True):
                if self._pacer.is_due():
                    await self._pacer.pause()
                if column.dtype is None:
                    await self._encode_column(column, batch.child(column.column_index), coded)
                    continue
                view = views.child(column.column_index)
                coded[:] = column.field.encode_numbers(_read_numbers(view, column.dtype, row_count))
                if view.null_count:
                    coded[~_read_validity_mask(view, row_count)] = math.nan
        if len(chunks) == 1:
            return chunks[0]
        return np.hstack([np.empty((len(self._columns), 0)), *chunks])

    async def _encode_column(self, column: _ArrowColumn, array: Any, coded: Floats) -> None:
        self._count_decoded_bytes(coded.nbytes)
        kind, row_count = array.schema.format, len(coded)
        if not row_count or kind == "n":
            coded[:] = math.nan
        elif kind in _NUMERIC_DTYPES or kind in _TEXT_OFFSETS:
            view = array.view()
            valid = _read_validity_mask(view, row_count) if view.null_count else slice(None)
            coded[:] = math.nan
            if kind in _NUMERIC_DTYPES:
                numbers = _read_numbers(view, _NUMERIC_DTYPES[kind], row_count)[valid]
                coded[valid] = await self._encode_by_index(column, array.dictionary, numbers)
            else:
                self._count_decoded_bytes(view.buffer(2).size_bytes)
                texts = _iter_utf8_values(view, _TEXT_OFFSETS[kind], row_count)
                if not isinstance(valid, slice):  # A null's bytes may be anything.
                    texts = compress(texts, valid.tolist())
                coded[valid] = await self._encode_values(column, texts, len(coded[valid]))
        else:
            coded[:] = await self._encode_values(column, iter(na.Array(array).iter_py()), row_count)

    def _count_decoded_bytes(self, size: int) -> None:
        """Add `size` to the decoded byte count, and raise if it exceeds `MAX_UNPACKED_BYTES`.

        The stream's size does not bound the work: nulls take no space, and many batches can share
        one dictionary.
        """
        self._decoded_bytes += size
        if self._decoded_bytes > MAX_UNPACKED_BYTES:
            raise _build_size_error()

    async def _encode_by_index(
        self, column: _ArrowColumn, dictionary: Any, numbers: NDArray[Any]
    ) -> Floats:
        """Encode each distinct value once. `numbers` are indices into `dictionary`, if any."""
        if dictionary is None:
            distinct, numbers = _factorize_numbers(numbers)
            levels = await self._encode_values(column, iter(distinct), len(distinct))
        else:
            if len(dictionary) > MAX_TABLE_ROWS:
                raise build_row_limit_error("columns", MAX_TABLE_ROWS)
            if np.any(numbers < 0):
                raise IndexError
            levels = np.empty(len(dictionary))
            await self._encode_column(column, dictionary, levels)
        coded: Floats = levels[numbers]
        return coded

    async def _encode_values(
        self, column: _ArrowColumn, values: Iterator[Any], count: int
    ) -> Floats:
        coded, codes = np.empty(count), map(column.codes.__getitem__, values)
        for start in range(0, count, _VALUES_PER_CHUNK):
            chunk = coded[start : start + _VALUES_PER_CHUNK]
            chunk[:] = np.fromiter(codes, np.float64, len(chunk))
            if self._pacer.is_due():
                await self._pacer.pause()
        return coded


def _iter_utf8_values(view: Any, offset_type: np.dtype[Any], row_count: int) -> Iterator[bytes]:
    """Iterate over each row's UTF-8 bytes, five times as fast as nanoarrow's string iterator."""
    offsets = _read_numbers(view, offset_type, row_count + 1)
    content = io.BytesIO(view.buffer(2))
    content.seek(offsets[0])
    return map(content.read, np.diff(offsets).tolist())


def _factorize_numbers(
    numbers: NDArray[Any],
) -> tuple[Sequence[object] | NDArray[Any], NDArray[Any]]:
    """Return a superset of the distinct `numbers`, and the index of each number in it."""
    are_codes = numbers.dtype.kind in "iu" and numbers.min(initial=0) >= 0
    if are_codes and (max_value := int(numbers.max(initial=0))) < _VALUES_PER_CHUNK:
        return range(max_value + 1), numbers  # Sorting them takes five times as long.
    return np.unique(numbers, return_inverse=True)


def _read_numbers(view: Any, dtype: np.dtype[Any], row_count: int) -> NDArray[Any]:
    return np.frombuffer(view.buffer(1), dtype, row_count)


def _read_validity_mask(view: Any, row_count: int) -> Bools:
    bits = np.frombuffer(view.buffer(0), np.uint8)
    return np.unpackbits(bits, count=row_count, bitorder="little").view(np.bool_)


def _build_size_error() -> ProblemError:
    return ProblemError(413, f"The stream unpacks to more than {MAX_UNPACKED_BYTES:,} bytes.")


def write_table(pd: Floats, errors: Mapping[int, str], warnings: Mapping[int, str]) -> bytes:
    row_count = len(pd)
    valid = np.packbits(pd == pd, bitorder="little") if errors else None
    columns = [
        na.c_array_from_buffers(_PD, row_count, [valid, pd], len(errors)),
        _build_string_array(errors, row_count) if errors else _build_null_array(row_count),
        _build_string_array(warnings, row_count) if warnings else _build_null_array(row_count),
    ]
    stream = io.BytesIO()
    response = na.c_array_from_buffers(_RESPONSE_SCHEMA, row_count, [None], 0, children=columns)
    StreamWriter.from_writable(stream).serialize_stream(response)
    return stream.getvalue()


@lru_cache(maxsize=8)
def _build_null_array(row_count: int) -> Any:
    return _build_string_array({}, row_count)


def _build_string_array(texts: Mapping[int, str], row_count: int) -> Any:
    """Build a string array from `texts`, keyed by ascending row index. Other rows are null."""
    encoded = [text.encode() for text in texts.values()]
    ends = np.zeros(row_count + 1, np.int32)
    if texts:
        ends[1:][list(texts)] = list(map(len, encoded))
    buffers = [np.packbits(ends[1:] > 0, bitorder="little"), ends.cumsum(dtype=np.int32)]
    return na.c_array_from_buffers(
        _TEXT, row_count, [*buffers, b"".join(encoded)], row_count - len(texts)
    )
