"""Parses `Idempotency-Key`, and finds the response that a retry must get.

The stored fingerprint is the one that 0.2.0 computes, so that both releases can serve one ledger.
A request with another fingerprint is compared with the stored applications before it is rejected.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from hashlib import sha256

import msgspec
from pydantic import TypeAdapter, ValidationError

from pdscore.service.codecs.normalization import normalize_application
from pdscore.service.errors import build_field_error, build_invalid_request_error
from pdscore.service.ledger import KeyReusedError, Ledger, Retry
from pdscore.service.ledger.migrated_fingerprints import compute_schema_1_fingerprints
from pdscore.service.ledger.retries import StoredRequest, read_stored_request, unquote_key
from pdscore.service.limits import MAX_ID_LENGTH
from pdscore.service.routing import RawRequest
from pdscore.service.scheduling import Pacer
from pdscore.service.schemas import IdempotencyKey

KEY_ADAPTER: TypeAdapter[str] = TypeAdapter(IdempotencyKey)


def parse_idempotency_key(headers: dict[bytes, bytes]) -> str | None:
    """Return the validated header as it was sent, with any quotes."""
    header = headers.get(b"idempotency-key")
    if header is None:
        return None
    key = header.decode("latin-1")
    try:
        KEY_ADAPTER.validate_python(unquote_key(key))
    except ValidationError:
        text = f"must be 1 to {MAX_ID_LENGTH} printable ASCII characters"
        raise build_invalid_request_error(
            [build_field_error("Idempotency-Key", "invalid", text)]
        ) from None
    return key


async def hash_applications(request: RawRequest, texts: Iterable[bytes | msgspec.Raw]) -> str:
    """Return a digest of `texts` that does not depend on how they were serialized."""
    digest = sha256()
    async for text in _normalize_all(request, texts):
        digest.update(text + b"\n")
    return digest.hexdigest()


async def find_equivalent_response(
    request: RawRequest, retry: Retry | None, rows: Sequence[msgspec.Raw] | None = None
) -> bytes:
    """Return the first response of a key whose stored fingerprint differs from that of `retry`.

    Args:
        request: The request that may be a retry.
        retry: Its key and fingerprint.
        rows: The applications of a batch, or None for a single decision.

    Raises:
        KeyReusedError: The key was used with a request that is not equivalent.
    """
    assert retry is not None
    async for fingerprint in _generate_fingerprints(request, retry, rows):
        with suppress(KeyReusedError):
            candidate = retry._replace(fingerprint=fingerprint)
            if response := await request.runtime.writer.find_first_response(candidate):
                return response
    raise KeyReusedError


async def _generate_fingerprints(
    request: RawRequest, retry: Retry, rows: Sequence[msgspec.Raw] | None
) -> AsyncIterator[bytes]:
    """Yield the other fingerprints under which the same request may be stored."""

    def read_request(ledger: Ledger) -> StoredRequest | None:
        with ledger.transaction("read") as database:
            return read_stored_request(database, retry)

    stored = await request.runtime.writer.run(read_request)
    if stored and stored.is_batch == (rows is not None):
        texts = [request.body] if rows is None else rows
        if await _is_equivalent(request, stored, texts):
            yield stored.fingerprint
    for fingerprint in await asyncio.to_thread(compute_schema_1_fingerprints, request.body, rows):
        yield fingerprint


async def _is_equivalent(
    request: RawRequest, stored: StoredRequest, texts: Sequence[bytes | msgspec.Raw]
) -> bool:
    if len(texts) != len(stored.applications):
        return False
    invalid_texts, pacer = [], Pacer()
    for text, stored_text in zip(texts, stored.applications, strict=True):
        if stored_text is None:
            invalid_texts.append(text)
        elif len({text async for text in _normalize_all(request, [text, stored_text])}) > 1:
            return False
        if pacer.is_due():
            await pacer.pause()
    return not invalid_texts or (
        await hash_applications(request, invalid_texts) == stored.invalid_digest
    )


async def _normalize_all(
    request: RawRequest, texts: Iterable[bytes | msgspec.Raw]
) -> AsyncIterator[bytes]:
    optional_inputs = {field.name for field in request.runtime.models.champion.inputs.optional}
    pacer = Pacer()
    for text in texts:
        yield normalize_application(bytes(text), optional_inputs)
        if pacer.is_due():
            await pacer.pause()
