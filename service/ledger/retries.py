"""Idempotency keys, which ensure that a repeated request is decided once.

A key's row holds references to the decisions of the first response, not a copy of it. The key is
stored as a hash, as it may identify the applicant and must survive a purge.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import msgspec

from pdscore.scoring.errors import PDScoreError
from pdscore.service.ledger.backends.database import Database, Row
from pdscore.service.ledger.responses import join_batch_response, restore_response

COLUMNS = "retries (key_hash, caller, decided_at, fingerprint, model, results, errors)"
_COLUMN_COUNT = COLUMNS.count(",") + 1

Result = str | tuple[str | None, int] | None
"""A decision's id; an invalid application's id and the index of its error; or None once purged."""

_MAX_SORTED_KEYS = 20_000
"""Sorting more JSON keys would block other requests."""
_ERASED_MESSAGE = "This application was answered, and has since been erased from the ledger."
_ERASED_RESULT = {
    "application_id": None,
    "error": {
        "type": "about:blank",
        "title": "Gone",
        "status": 410,
        "detail": _ERASED_MESSAGE,
        "errors": [],
    },
}
# A string of RFC 8941 that is not empty and has no outer spaces.
_QUOTED_KEY = re.compile(r'"(?! )(?:[ !#-\[\]-~]|\\["\\])+(?<! )"')
_encode = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_decode_results = msgspec.json.Decoder(list[Result]).decode


class KeyReusedError(PDScoreError):
    """An idempotency key was reused with a different body."""


class ErasedError(PDScoreError):
    """An idempotency key was reused after all of its decisions were purged."""


FirstResponse = bytes | KeyReusedError | ErasedError | None
"""A key's first response, the error that prevents replaying it, or None for a new key."""


class Retry(NamedTuple):
    """The idempotency key and body fingerprint that identify a repeated request."""

    caller: str
    key: str
    fingerprint: bytes
    is_quoted: bool = False
    """Whether the header had `key` in quotes. 0.2.0 takes the quotes as part of the key."""
    invalid_digest: str | None = None
    """The digest of a batch's invalid applications, which no decision stores."""

    @classmethod
    def from_body(cls, caller: str, key: str, body: bytes) -> Self:
        return cls.from_header(caller, key, hashlib.sha256(canonicalize_json(body)).digest())

    @classmethod
    def from_header(cls, caller: str, header: str, fingerprint: bytes) -> Self:
        key = unquote_key(header)
        return cls(caller, key, fingerprint, key != header)


class StoredRequest(NamedTuple):
    """The stored form of the request that first used a key."""

    fingerprint: bytes
    is_batch: bool
    applications: list[bytes | None]
    """The JSON of each application, or None if it was invalid or has been purged."""
    invalid_digest: str | None


def canonicalize_json(text: bytes | msgspec.Raw) -> bytes:
    """Return the JSON `text` with sorted keys and no whitespace."""
    return rewrite_json(bytes(text), lambda raw: _encode_sorted(msgspec.json.decode(raw)))


def rewrite_json(text: bytes, rewrite: Callable[[bytes], bytes]) -> bytes:
    """Return `rewrite(text)`, or `text` if it is invalid JSON or has too many keys to sort."""
    if text.count(b":") < _MAX_SORTED_KEYS:
        with suppress(msgspec.MsgspecError, ValueError, RecursionError):
            return rewrite(text)
    return text


def unquote_key(header: str) -> str:
    """Return the key in an `Idempotency-Key` header, which the IETF draft writes in quotes."""
    return json.loads(header) if _QUOTED_KEY.fullmatch(header) else header


def compute_key_hash(caller: str, key: str) -> bytes:
    return hashlib.sha256(f"{caller}\0{key}".encode()).digest()[:16]


def compute_key_hashes(caller: str, key: str) -> tuple[bytes, bytes]:
    """Return the hashes of the bare and the quoted form of `key`. Either may have a row."""
    return compute_key_hash(caller, key), compute_key_hash(caller, json.dumps(key))


class _Response(msgspec.Struct, gc=False):
    """The fields that a key's row needs from a response, or from one result in a batch."""

    id: str | None = None
    application_id: str | None = None
    error: msgspec.Raw = msgspec.Raw()


class _BatchResponse(msgspec.Struct):
    model: msgspec.Raw
    id: str | None = None
    results: list[_Response] = []


def build_key_row(retry: Retry, decided_at: int, response: bytes) -> Row:
    """Build the `retries` row for `retry`. Identical errors are stored once.

    If the key was quoted, the hash of its quoted form follows the columns, for `claim_keys`.
    """
    aliases = compute_key_hashes(retry.caller, retry.key)[1:] if retry.is_quoted else ()
    key_columns = (
        compute_key_hash(retry.caller, retry.key),
        retry.caller,
        decided_at,
        retry.fingerprint,
    )
    decoded = msgspec.json.decode(response, type=_BatchResponse)
    if decoded.id:
        return *key_columns, None, _encode([decoded.id]).decode(), None, *aliases
    errors: dict[bytes, int] = {}
    results = [
        result.id or (result.application_id, errors.setdefault(bytes(result.error), len(errors)))
        for result in decoded.results
    ]
    if retry.invalid_digest:  # No result refers to this last item, so `erase_results` removes it.
        errors[_encode(retry.invalid_digest)] = len(errors)
    errors_json = (b"[%b]" % b",".join(errors)).decode() if errors else None
    return (
        *key_columns,
        bytes(decoded.model).decode(),
        _encode(results).decode(),
        errors_json,
        *aliases,
    )


def build_key_row_with_responses(retry: Retry, decided_at: int, response: bytes) -> Row:
    """Build the row for a key whose decisions are not stored. Responses go in `errors`."""
    key_columns = build_key_row(retry, decided_at, response)[:5]
    decoded = msgspec.json.decode(response, type=dict[str, msgspec.Raw])
    raw_results = msgspec.json.decode(
        decoded.get("results", b"[%b]" % response), type=list[msgspec.Raw]
    )
    parsed = [msgspec.json.decode(raw, type=_Response) for raw in raw_results]
    results = [(result.application_id, index) for index, result in enumerate(parsed)]
    payloads = [
        raw if result.id else result.error for raw, result in zip(raw_results, parsed, strict=True)
    ]
    return *key_columns, _encode(results).decode(), _encode(payloads).decode()


def claim_keys(database: Database, rows: Sequence[Row]) -> list[bool]:
    """Insert `rows` and return whether each key is new. The primary key resolves races.

    A quoted key is stored under both of its hashes or neither, so that 0.2.0 finds it too.
    """
    hashes = [(row[0], *row[_COLUMN_COUNT:]) for row in rows]
    first_indices = {key: index for index in reversed(range(len(rows))) for key in hashes[index]}
    # Replicas that claim keys in the same order cannot deadlock.
    sorted_rows = [
        (key, *rows[first_indices[key]][1:_COLUMN_COUNT]) for key in sorted(first_indices)
    ]
    inserted = set(
        database.insert(COLUMNS, sorted_rows, "ON CONFLICT DO NOTHING RETURNING key_hash")
    )
    are_new = [
        all((key,) in inserted and first_indices[key] == index for key in keys)
        for index, keys in enumerate(hashes)
    ]
    for (key,) in inserted:
        if not are_new[first_indices[key]]:
            database.execute("DELETE FROM retries WHERE key_hash = ?", [key])
    return are_new


def _read_key_row(database: Database, retry: Retry) -> Sequence[Row]:
    """Return the key's row, if any, preferring the form in which the key was sent."""
    hashes = compute_key_hashes(retry.caller, retry.key)
    for key in reversed(hashes) if retry.is_quoted else hashes:
        if rows := database.execute(
            "SELECT fingerprint, model, results, errors FROM retries WHERE key_hash = ?", [key]
        ):
            return rows
    return []


def read_stored_request(database: Database, retry: Retry) -> StoredRequest | None:
    """Return the request that first used the key of `retry`, or None for a new key."""
    for fingerprint, model, results_json, errors in _read_key_row(database, retry):
        ids = [
            result if isinstance(result, str) else None for result in _decode_results(results_json)
        ]
        texts = {
            id: text.encode()
            for id, text in database.execute(
                "SELECT id, request FROM decisions WHERE id IN ?", [list(filter(None, ids))]
            )
        }
        last_item = msgspec.json.decode(errors)[-1] if errors else None
        digest = last_item if isinstance(last_item, str) else None
        return StoredRequest(fingerprint, model is not None, list(map(texts.get, ids)), digest)
    return None


def read_first_response(database: Database, retry: Retry) -> FirstResponse:
    key_rows = _read_key_row(database, retry)
    if not key_rows:
        return None
    [(first_fingerprint, model, results_json, errors)] = key_rows
    if first_fingerprint != retry.fingerprint:
        return KeyReusedError() if first_fingerprint else ErasedError(_ERASED_MESSAGE)
    results = _decode_results(results_json)
    responses = {
        id: restore_response(id, application_id, version, sha256, stored_json)
        for id, application_id, version, sha256, stored_json in database.execute(
            "SELECT id, application_id, version, sha256, answer FROM decisions WHERE id IN ?",
            [[result for result in results if isinstance(result, str)]],
        )
    }
    payloads = msgspec.json.decode(errors or "[]", type=list[msgspec.Raw])

    def encode_result(result: Result) -> bytes | None:
        if not isinstance(result, tuple):
            return responses.get(result)
        application_id, index = result
        payload = bytes(payloads[index])
        if payload.startswith(b'{"id"'):  # See `build_key_row_with_responses`.
            return payload
        return _encode({"application_id": application_id, "error": payloads[index]})

    if model is None:
        return encode_result(results[0]) or ErasedError(_ERASED_MESSAGE)
    encoded_results = [encode_result(result) or _encode(_ERASED_RESULT) for result in results]
    return join_batch_response(model.encode(), encoded_results)


def read_invalid_applications(database: Database) -> Iterator[tuple[bytes, str, str]]:
    """Yield the key hash, caller and id of each application that a keyed batch rejected."""
    batches = "SELECT key_hash, caller FROM retries WHERE errors IS NOT NULL"
    for key, caller in database.execute(batches):
        for (results_json,) in database.execute(
            "SELECT results FROM retries WHERE key_hash = ?", [key]
        ):
            for result in _decode_results(results_json):
                if isinstance(result, tuple) and result[0]:
                    yield key, caller, result[0]


def erase_results(
    database: Database,
    key_hash: bytes,
    decision_ids: Collection[str],
    application_ids: Collection[str],
) -> None:
    """Remove `decision_ids` and invalid `application_ids` from a key's row. The key stays used."""
    for first_fingerprint, results_json, errors in database.execute(
        "SELECT fingerprint, results, errors FROM retries WHERE key_hash = ?", [key_hash]
    ):
        stored_errors = msgspec.json.decode(errors or "[]", type=list[msgspec.Raw])
        results = [
            None
            if (
                result[0] in application_ids
                if isinstance(result, tuple)
                else result in decision_ids
            )
            else result
            for result in _decode_results(results_json)
        ]
        # An error may quote a key that the application should not have had.
        used_indices = {result[1] for result in results if isinstance(result, tuple)}
        remaining_errors = [
            error if index in used_indices else None for index, error in enumerate(stored_errors)
        ]
        database.execute(
            "UPDATE retries SET fingerprint = ?, results = ?, errors = ? WHERE key_hash = ?",
            [
                first_fingerprint if any(results) else b"",
                _encode(results).decode(),
                _encode(remaining_errors).decode() if used_indices else None,
                key_hash,
            ],
        )
