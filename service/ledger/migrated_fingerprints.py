"""The request fingerprints of schema 1, which the idempotency keys migrated from it still have."""

import json
from collections.abc import Sequence
from hashlib import sha256

import msgspec
from pydantic_core import from_json

from pdscore.service.ledger.retries import rewrite_json
from pdscore.service.limits import MAX_SINGLE_BYTES

_CHUNK_ROWS = 100


def compute_schema_1_fingerprints(body: bytes, rows: Sequence[msgspec.Raw] | None) -> list[bytes]:
    """Return the fingerprints that schema 1 may have stored for `body`.

    `rows` are the applications of a batch, or None for a single decision. A batch was hashed in
    chunks or, if it held a NaN or a byte order mark, as a whole.
    """
    if rows is None:
        return [sha256(_canonicalize(body)).digest()]
    texts = [_canonicalize(bytes(row)) if len(row) <= MAX_SINGLE_BYTES else b"" for row in rows]
    chunks = [
        b"[%b]" % b", ".join(texts[start : start + _CHUNK_ROWS])
        for start in range(0, len(texts), _CHUNK_ROWS)
    ]
    variants = chunks, [b'{"applications": [%b]}' % b", ".join(texts)], [body]
    digests = (
        msgspec.json.encode([sha256(chunk).digest() for chunk in variant]) for variant in variants
    )
    return [sha256(_canonicalize(digest)).digest() for digest in digests]


def _canonicalize(text: bytes) -> bytes:
    return rewrite_json(text, lambda raw: json.dumps(from_json(raw), sort_keys=True).encode())
