"""The stored form of a decision's response."""

from collections.abc import Sequence

import msgspec

RESPONSE_VERSION = 2


class StoredResponse(msgspec.Struct, omit_defaults=True, gc=False):
    """The `answer` column. Its parts stay encoded, so that a retry returns the same bytes.

    Version 1 stored the whole response. Version 2 stores `score` and `decision`, and leaves the
    rest to other columns. Neither writes `version`, since 0.2.0 returns every stored key.
    """

    score: msgspec.Raw
    decision: msgspec.Raw
    version: int = RESPONSE_VERSION
    id: str | None = None
    """Only in version 1."""


class _Response(msgspec.Struct, gc=False):
    id: str
    application_id: str | None
    model: object
    score: msgspec.Raw
    decision: msgspec.Raw


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(StoredResponse).decode


def decode_stored_response(stored_json: str) -> StoredResponse:
    stored = _decode(stored_json)
    if stored.id is not None:
        stored.version = 1
    return stored


def encode_response(
    id: str, application_id: str | None, model: object, score: object, decision: object
) -> tuple[bytes, str]:
    """Return the response body of a new decision, and the JSON of its `StoredResponse`."""
    score_json, decision_json = msgspec.Raw(_encode(score)), msgspec.Raw(_encode(decision))
    body = _encode(_Response(id, application_id, model, score_json, decision_json))
    return body, _encode(StoredResponse(score_json, decision_json)).decode()


def restore_response(
    id: str, application_id: str | None, version: int, sha256: str, stored_json: str
) -> bytes:
    """Return the response body that was first sent, from the columns of its decision."""
    stored = decode_stored_response(stored_json)
    if stored.version == 1:
        return stored_json.encode()
    model = {"version": version, "sha256": sha256}
    return _encode(_Response(id, application_id, model, stored.score, stored.decision))


def join_batch_response(model: bytes, results: Sequence[bytes]) -> bytes:
    return b'{"model":%b,"results":[%b]}' % (model, b",".join(results))
