"""Computes the decompressed size of an Arrow IPC stream without decompressing it.

No Arrow library does this, and a few kilobytes can expand to gigabytes: buffers are compressed, and
schema nodes can reference one another. The integer literals below are field indices in the tables
of Arrow's `Message.fbs` and `Schema.fbs`.
"""

from collections.abc import Iterator
from functools import lru_cache

MAX_HEADER_BYTES = 2**20
"""The limit for a message without its buffers. A schema of 2,000 columns is far smaller."""

_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_TIMESTAMP, _UNION = 10, 14
_BYTES_PER_FIELD = 128
"""The size charged for each column or metadata entry, in addition to its text."""


def iter_messages(stream: bytes) -> Iterator[tuple[int, int]]:
    """Yield each message's end offset and decompressed size. Raise `ValueError` if malformed."""
    reader, offset = _Flatbuffer(stream), 0
    while offset < len(stream):
        if (
            reader.read_integer(offset, 4) == -1
        ):  # Writers since 2019 put this marker before the length.
            offset += 4
        if not (length := reader.read_integer(offset, 4)):
            if offset + 4 < len(stream):
                raise ValueError("bytes follow the end of the stream")
            break
        if not 0 < length <= MAX_HEADER_BYTES:
            raise ValueError(f"header length {length} is not in 1..{MAX_HEADER_BYTES}")
        body = offset + 4 + length
        flatbuffer = _Flatbuffer(stream[offset + 4 : body])
        message = flatbuffer.resolve_offset(0)
        kind, size = flatbuffer.read_scalar(message, 1, 1), flatbuffer.read_scalar(message, 3, 8)
        offset = body + size
        if size < 0 or offset > len(stream):
            raise ValueError(f"message body of {size} bytes is truncated")
        header = flatbuffer.find_child(message, 2)
        if kind == _SCHEMA and _compute_schema_size(flatbuffer.content) > MAX_HEADER_BYTES:
            raise ValueError(f"schema exceeds {MAX_HEADER_BYTES} bytes")
        if kind in (_DICTIONARY, _BATCH):
            batch = header if kind == _BATCH else flatbuffer.find_child(header, 1)
            if flatbuffer.find_field(batch, 3):
                # A buffer is an offset and a length, and starts with its decompressed length.
                buffers = (
                    buffer
                    for buffer in flatbuffer.find_items(batch, 2, 16)
                    if flatbuffer.read_integer(buffer + 8, 8)
                )
                size += sum(
                    max(reader.read_integer(body + flatbuffer.read_integer(buffer, 8), 8), 0)
                    for buffer in buffers
                )
        yield offset, size


@lru_cache(maxsize=8)  # A caller sends the same schema every time.
def _compute_schema_size(header: bytes) -> int:
    """Return the expanded size of a schema, counting each column once per reference to it."""
    flatbuffer = _Flatbuffer(header)
    size, pending_tables = 0, [(flatbuffer.find_child(flatbuffer.resolve_offset(0), 2), 1, 2)]
    while pending_tables:
        table, children, metadata = pending_tables.pop()
        size += _BYTES_PER_FIELD * (
            flatbuffer.read_length(table, children) + flatbuffer.read_length(table, metadata)
        )
        if size > MAX_HEADER_BYTES:
            break
        for pair in map(flatbuffer.resolve_offset, flatbuffer.find_items(table, metadata, 4)):
            size += flatbuffer.read_length(pair, 0) + flatbuffer.read_length(pair, 1)
        for field in map(flatbuffer.resolve_offset, flatbuffer.find_items(table, children, 4)):
            size += flatbuffer.read_length(field, 0)
            if flatbuffer.read_scalar(field, 2, 1) in (
                _TIMESTAMP,
                _UNION,
            ):  # Its time zone, or its type ids.
                size += flatbuffer.read_length(flatbuffer.find_child(field, 3), 1)
            pending_tables.append((field, 5, 6))
    return size


class _Flatbuffer:
    def __init__(self, content: bytes) -> None:
        self.content = content

    def read_integer(self, offset: int, width: int, *, signed: bool = True) -> int:
        if not 0 <= offset <= len(self.content) - width:
            raise ValueError(f"offset {offset} is outside the message")
        return int.from_bytes(self.content[offset : offset + width], "little", signed=signed)

    def resolve_offset(self, offset: int) -> int:
        return offset + self.read_integer(offset, 4)

    def find_field(self, table: int, field_index: int) -> int:
        """Return the offset of field `field_index` in `table`, or 0 if it is absent."""
        vtable, entry = table - self.read_integer(table, 4), 4 + 2 * field_index
        if entry >= self.read_integer(vtable, 2, signed=False):
            return 0
        relative_offset = self.read_integer(vtable + entry, 2, signed=False)
        return relative_offset and table + relative_offset

    def read_scalar(self, table: int, field_index: int, width: int) -> int:
        offset = self.find_field(table, field_index)
        return offset and self.read_integer(offset, width)

    def find_child(self, table: int, field_index: int) -> int:
        """Return the offset of a field's table, vector or string, or 0 if it is absent."""
        offset = self.find_field(table, field_index)
        return offset and self.resolve_offset(offset)

    def read_length(self, table: int, field_index: int) -> int:
        offset = self.find_child(table, field_index)
        return offset and self.read_integer(offset, 4, signed=False)

    def find_items(self, table: int, field_index: int, width: int) -> range:
        """Return the offset of each item in a vector field."""
        start = self.find_child(table, field_index) + 4
        return range(start, start + width * self.read_length(table, field_index), width)
