"""The decision routes. Both respond only after the ledger has committed the decisions."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from itertools import chain, repeat
from operator import attrgetter
from time import time_ns
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Response

from pdscore.service import tracing
from pdscore.service.codecs.bulk import split_batch
from pdscore.service.codecs.documents import locate_syntax_errors
from pdscore.service.errors import (
    ErrorBudget,
    build_invalid_request_error,
    describe_error_responses,
    limit_single_warnings,
)
from pdscore.service.ledger import Entry, KeyReusedError, Retry, Write, generate_ids
from pdscore.service.ledger.responses import encode_response
from pdscore.service.ledger.retries import canonicalize_json
from pdscore.service.limits import MAX_BULK_BYTES, MAX_SINGLE_BYTES
from pdscore.service.routes.idempotency import (
    KEY_ADAPTER,
    find_equivalent_response,
    hash_applications,
    parse_idempotency_key,
)
from pdscore.service.routing import (
    RawBody,
    RawRequest,
    RawResponse,
    StrictJsonRoute,
    encode,
    encode_batch_response,
    rules,
)
from pdscore.service.runtime import ScoredApplication
from pdscore.service.scheduling import Pacer
from pdscore.service.schemas import (
    DecisionBatchRequest,
    DecisionBatchResponse,
    DecisionRequest,
    DecisionResponse,
)

_ID_BATCH_SIZE = 256
_MIN_LOOKUP_BYTES = 2**14
"""For a smaller batch, deciding again costs less than a ledger read before every first attempt."""
_SPAN_NAME = "ledger commit"
REPLAYED = ((b"idempotent-replayed", b"true"),)

KEY_PARAMETER = {
    "name": "Idempotency-Key",
    "in": "header",
    "required": False,
    "description": "A retry with the same key and body gets the first response and stores nothing. "
    "The same key with another body gets 422.",
    "schema": KEY_ADAPTER.json_schema(),
}
RETRY_HEADERS = {
    "Idempotent-Replayed": {
        "description": "`true` on the response to a retry.",
        "schema": {"type": "string"},
    }
}
_STORED_LINK = {
    "stored": {"operationId": "getDecision", "parameters": {"id": "$response.body#/id"}}
}

router = APIRouter(prefix="/v1", tags=["decisions"], route_class=StrictJsonRoute)
_ids = chain.from_iterable(map(generate_ids, repeat(_ID_BATCH_SIZE)))
# These skip the Python-level constructor of a NamedTuple.
_make_entry: Callable[[tuple[Any, ...]], Entry] = partial(tuple.__new__, Entry)
_make_write: Callable[[tuple[Any, ...]], Write] = partial(tuple.__new__, Write)


@router.post(
    "/decisions",
    operation_id="decide",
    summary="Decide on an application",
    response_model=DecisionResponse,
    responses={
        200: {"headers": RETRY_HEADERS, "links": _STORED_LINK},
        **describe_error_responses(410, 503),
    },
    openapi_extra=rules(scope="decide", max_bytes=MAX_SINGLE_BYTES)
    | {"parameters": [KEY_PARAMETER]},
)
async def decide(request: Annotated[RawRequest, Depends(RawBody(DecisionRequest))]) -> Response:
    """Declines if the PD is above the threshold that `pricing` sets. The decision is stored
    before the response is sent."""
    runtime, caller, key = (
        request.runtime,
        request.caller.name,
        parse_idempotency_key(request.headers),
    )
    retry = Retry.from_body(caller, key, request.body) if key else None
    pending = _PendingDecision(request, retry)
    future = runtime.models.score_single(DecisionRequest, request.body, caller, pending.record)
    try:
        first_response = await tracing.await_in_span(_SPAN_NAME, future, pending.get_start_time)
        if retry and not pending.entry:  # An earlier champion may have accepted this body.
            first_response = await runtime.writer.find_first_response(retry)
    except KeyReusedError:
        first_response = await find_equivalent_response(request, retry)
    if first_response:
        request.context.decision_id = msgspec.json.decode(first_response)["id"]
        return RawResponse(first_response, REPLAYED)
    if not (entry := pending.entry):
        errors = pending.scored.result.errors
        runtime.writer.count_invalid(pending.scored.model.version, caller, [errors])
        raise build_invalid_request_error(errors)
    request.context.decision_id = entry.id
    runtime.metrics.observe_decisions(entry.version, entry.approved, 1 - entry.approved)
    return RawResponse(pending.body)


class _PendingDecision:
    """A single decision that goes from scoring to the ledger without resuming its request."""

    __slots__ = ("_request", "_retry", "_start_time", "body", "entry", "scored")
    scored: ScoredApplication
    body: bytes

    def __init__(self, request: RawRequest, retry: Retry | None) -> None:
        self._request, self._retry = request, retry
        self._start_time: int | None = None
        self.entry: Entry | None = None

    def record(self, scored: ScoredApplication, future: asyncio.Future[bytes | None]) -> None:
        """Store the decision, and resolve `future` as `Writer.record` does. Skip an invalid one."""
        self.scored, request = scored, self._request
        if scored.result.errors:
            future.set_result(None)
            return
        limit_single_warnings(scored.result.score)
        self.entry, self.body = _build_decision(request.caller.name, scored)
        self._start_time = time_ns()
        write = _build_write(request, [self.entry], self._retry, self.body)
        request.runtime.writer.record(write, future)

    def get_start_time(self) -> int | None:
        return self._start_time


@router.post(
    "/decisions/batch",
    operation_id="decideBatch",
    summary="Decide on several applications",
    response_model=DecisionBatchResponse,
    responses={200: {"headers": RETRY_HEADERS}, **describe_error_responses(410, 503)},
    openapi_extra=rules(scope="decide", max_bytes=MAX_BULK_BYTES) | {"parameters": [KEY_PARAMETER]},
)
async def decide_batch(
    request: Annotated[RawRequest, Depends(RawBody(DecisionBatchRequest))],
) -> Response:
    """An invalid application gets an `error` as its result. The rest are stored atomically."""
    runtime, caller, key = (
        request.runtime,
        request.caller.name,
        parse_idempotency_key(request.headers),
    )
    models = runtime.models
    with locate_syntax_errors(request.body):
        rows = await split_batch(request.body, DecisionBatchRequest)
        retry = None
        if key:
            retry = Retry.from_header(caller, key, await _compute_batch_fingerprint(rows))
            if len(request.body) >= _MIN_LOOKUP_BYTES:
                try:
                    first_response = await runtime.writer.find_first_response(retry)
                except KeyReusedError:
                    first_response = await find_equivalent_response(request, retry, rows)
                if first_response:
                    return RawResponse(first_response, REPLAYED)
        invalid_texts, warning_budget = [], ErrorBudget()
        entries, results, invalid_errors, error_budget = [], [], [], ErrorBudget()
        async for chunk in models.score_batch(DecisionRequest, rows, caller):
            for scored in chunk:
                if errors := scored.result.errors:
                    error = error_budget.build_details(errors)
                    invalid_errors.append(error["errors"])
                    invalid_texts.append(scored.application.text)
                    application_id = scored.application.application_id
                    results.append(encode({"application_id": application_id, "error": error}))
                else:
                    warning_budget.limit_warnings(scored.result.score)
                    entry, response = _build_decision(caller, scored)
                    entries.append(entry)
                    results.append(response)
    if retry and invalid_texts:
        retry = retry._replace(invalid_digest=await hash_applications(request, invalid_texts))
    body = await encode_batch_response(models.champion.label, results)
    future = runtime.writer.record(_build_write(request, entries, retry, body))
    try:
        first_response = await tracing.await_in_span(_SPAN_NAME, future)
    except KeyReusedError:
        first_response = await find_equivalent_response(request, retry, rows)
    if first_response:
        return RawResponse(first_response, REPLAYED)
    runtime.writer.count_invalid(models.champion.version, caller, invalid_errors)
    counts = Counter(map(attrgetter("version", "approved"), entries))
    for (version, approved), count in counts.items():
        runtime.metrics.observe_decisions(version, approved * count, (1 - approved) * count)
    return RawResponse(body)


def _build_decision(caller: str, scored: ScoredApplication) -> tuple[Entry, bytes]:
    """Return the ledger entry and the response body of a decision."""
    model, application = scored.model, scored.application
    score, decision = scored.result.score, scored.result.decision
    id, application_id, version = next(_ids), application.application_id, model.version
    response, stored_response = encode_response(id, application_id, model.label, score, decision)
    columns = (
        id,
        caller,
        application_id,
        version.number,
        version.sha256,
        score.pd,
        1 if decision.action == "approve" else 0,
        application.text.decode(),
        stored_response,
        application.coded,
    )
    return _make_entry(columns), response


def _build_write(
    request: RawRequest, entries: list[Entry], retry: Retry | None, body: bytes
) -> Write:
    trace_id = tracing.resolve_trace_id(request.scope)
    return _make_write((entries, retry, body, request.context.request_id, trace_id))


async def _compute_batch_fingerprint(rows: Sequence[msgspec.Raw]) -> bytes:
    digest, pacer = sha256(b"batch"), Pacer()
    for row in rows:
        digest.update(canonicalize_json(row) if len(row) <= MAX_SINGLE_BYTES else row)
        digest.update(b"\n")
        if pacer.is_due():
            await pacer.pause()
    return digest.digest()
