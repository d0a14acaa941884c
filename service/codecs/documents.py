"""Strict JSON parsing, and scanning of JSON structure without parsing.

Parsing creates a Python object per value and cannot be interrupted, so a body with millions of
small values is measured or split first.
"""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
from pydantic import BaseModel, ValidationError

from pdscore.scoring.status import FieldError
from pdscore.scoring.values import Bools, Ints
from pdscore.service.errors import (
    REPEATED,
    ProblemError,
    build_field_error,
    build_invalid_request_error,
    convert_field_errors,
)
from pdscore.service.limits import MAX_JSON_VALUES, MAX_SINGLE_BYTES

UNDECODABLE = (msgspec.MsgspecError, ValueError, RecursionError)
"""The exceptions from a msgspec decoder that trigger the fallback to pydantic."""

_MAX_FLOAT_DIGITS = 310
_CHUNK_BYTES = 2**17
_QUOTE, _COMMA = b'",'
_IS_PUNCTUATION = np.isin(np.arange(256), list(b'"[]{},'))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def parse(text: bytes, *, is_full_body: bool = True) -> Any:
    """Parse JSON `text`, mapping NaN, Infinity and numbers that overflow a float to infinity.

    Parsers disagree on duplicate keys, so their value is `REPEATED`, which no schema accepts. A
    syntax error includes its position only if `is_full_body` is true.
    """
    if len(text) > MAX_JSON_VALUES and _exceeds_value_limit(text):
        raise build_body_error("too_large", f"holds more than {MAX_JSON_VALUES:,} values")
    try:
        return _PARSER.decode(text.decode())
    except UnicodeDecodeError:
        cause = "is not UTF-8"
    except json.JSONDecodeError as error:
        cause = f"is not JSON: {error if is_full_body else error.msg}"
    except RecursionError:
        cause = "is nested too deeply"
    raise build_body_error("malformed", cause)


@contextmanager
def locate_syntax_errors(body: bytes) -> Iterator[None]:
    """On a syntax error in a chunk, reparse a small `body` to report the line and column."""
    try:
        yield
    except ProblemError as problem:
        malformed = [error for error in problem.errors if error["code"] == "malformed"]
        if malformed and len(body) <= MAX_SINGLE_BYTES and not _exceeds_value_limit(body):
            parse(body)
        raise


def find_schema_errors(schema: type[BaseModel], document: Any) -> list[FieldError]:
    try:
        schema.model_validate(document)
    except ValidationError as error:
        return convert_field_errors(error.errors(include_url=False, include_context=False))
    return []


def build_body_error(code: str, text: str) -> ProblemError:
    return build_invalid_request_error([build_field_error("body", code, text)])


def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        document.clear()
        for key, value in pairs:
            document[key] = REPEATED if key in document else value
    return document


_PARSER = json.JSONDecoder(
    object_pairs_hook=build_object,
    parse_constant=lambda _: math.inf,
    parse_int=lambda digits: int(digits) if len(digits) < _MAX_FLOAT_DIGITS else math.inf,
)


def iter_punctuation(text: bytes) -> Iterator[tuple[Ints, Ints, Bools]]:
    """Scan `text` for brackets and commas outside strings, in chunks of 1 to 2 ms.

    Yield three arrays per chunk: the offsets, the depths of the enclosing arrays or objects, and a
    mask of the commas.
    """
    start = depth = quote_count = 0
    while start < len(text):
        chunk = text[start : start + _CHUNK_BYTES].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        chunk = chunk.removesuffix(b"\\") or chunk  # Defer a split escape to the next chunk.
        codes = np.frombuffer(chunk, np.uint8)
        offsets = np.flatnonzero(_IS_PUNCTUATION.take(codes))
        is_quote = codes.take(offsets) == _QUOTE
        offsets = offsets[((is_quote.cumsum() + quote_count) & 1 == 0) & ~is_quote]
        punctuation = codes.take(offsets)
        changes = _DEPTH_CHANGE.take(punctuation)
        yield offsets + start, changes.cumsum() + depth + (changes < 0), punctuation == _COMMA
        start += len(chunk)
        depth += int(changes.sum())
        quote_count += int(np.count_nonzero(is_quote))


def count_character(text: bytes | msgspec.Raw, character: bytes) -> int:
    """Count `character` in `text`, ten times as fast as `bytes.count` on long input."""
    codes, count = np.frombuffer(text, np.uint8), 0
    for start in range(0, len(codes), _CHUNK_BYTES):
        count += int(np.count_nonzero(codes[start : start + _CHUNK_BYTES] == ord(character)))
    return count


def _exceeds_value_limit(text: bytes) -> bool:
    if sum(count_character(text, character) for character in (b",", b"[", b"{")) <= MAX_JSON_VALUES:
        return False
    count = 0
    for offsets, _, is_comma in iter_punctuation(text):
        comma_count = int(np.count_nonzero(is_comma))
        count += comma_count + (len(offsets) - comma_count) // 2
        if count > MAX_JSON_VALUES:
            return True
    return False
