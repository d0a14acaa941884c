"""Routes that record what happens after a decision: an override, and the loan's outcome."""

from functools import partial

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, field_validator
from pydantic_core import to_json

from pdscore.scoring.outcomes import MAX_CORRECTION_NUMBER, Outcome, Report, Reports
from pdscore.service import tracing
from pdscore.service.context import get_context
from pdscore.service.errors import ProblemError, describe_error_responses
from pdscore.service.ledger import outcomes
from pdscore.service.ledger.outcomes import OutcomeReceipt
from pdscore.service.ledger.overrides import Override, OverrideConflictError, record_override
from pdscore.service.ledger.reading import Action, StoredOverride
from pdscore.service.limits import MAX_BATCH_ROWS, MAX_OUTCOMES_BYTES
from pdscore.service.routes.decisions import KEY_PARAMETER, REPLAYED, RETRY_HEADERS
from pdscore.service.routes.idempotency import parse_idempotency_key
from pdscore.service.routes.stored_decisions import DecisionId, build_not_found_error
from pdscore.service.routing import (
    CurrentCaller,
    CurrentRuntime,
    RawResponse,
    StrictJsonRoute,
    rules,
)
from pdscore.service.schemas import Identifier, IsoDate, RequestModel

MAX_REASON_LENGTH = 4000
MAX_OVERRIDE_BYTES = 2**16

router = APIRouter(prefix="/v1", route_class=StrictJsonRoute)


class OverrideRequest(RequestModel):
    """A person's decision in place of the model's."""

    model_config = ConfigDict(
        str_strip_whitespace=True,
        json_schema_extra={
            "examples": [{"action": "approve", "reason": "Income verified by phone", "by": "u-204"}]
        },
    )

    action: Action
    reason: str = Field(
        strict=True,
        min_length=1,
        max_length=MAX_REASON_LENGTH,
        pattern=r"^[^\x00]*$",
        description="Why the model's decision does not stand.",
    )
    by: Identifier = Field(description="Who made the override.")


class OutcomeReport(RequestModel):
    """What was true of a loan on a date."""

    id: Identifier = Field(description="A decision's `id`, or an `application_id`.")
    outcome: Outcome
    date: IsoDate
    caller: Identifier | None = Field(
        None, description="Who asked for the decision, if several callers have used the id."
    )
    correction: bool = Field(
        False,
        strict=True,
        description="Replaces the loan's other reports of this date, even a `default`.",
    )
    correction_number: int = Field(
        1,
        strict=True,
        ge=1,
        le=MAX_CORRECTION_NUMBER,
        description="With `correction`: a higher number replaces an earlier correction.",
    )

    @field_validator("correction_number", mode="before")
    @classmethod
    def _convert_integral_float(cls, value: object) -> object:
        """Convert an integral float to int, since JSON Schema treats 2.0 as an integer."""
        return int(value) if isinstance(value, float) and value.is_integer() else value


class OutcomesRequest(RequestModel):
    """Outcome reports, which may include duplicates."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"outcomes": [{"id": "A-17", "outcome": "repaid", "date": "2026-11-30"}]}]
        }
    )

    outcomes: list[OutcomeReport] = Field(max_length=MAX_BATCH_ROWS, fail_fast=True)


@router.post(
    "/decisions/{id}/overrides",
    operation_id="overrideDecision",
    tags=["decisions"],
    summary="Override a decision",
    response_model=StoredOverride,
    responses={200: {"headers": RETRY_HEADERS}, **describe_error_responses(404, 409, 503)},
    openapi_extra=rules(scope="overrides", max_bytes=MAX_OVERRIDE_BYTES)
    | {"parameters": [KEY_PARAMETER]},
)
async def override_decision(
    id: DecisionId,
    body: OverrideRequest,
    request: Request,
    caller: CurrentCaller,
    runtime: CurrentRuntime,
) -> Response:
    """Stored alongside the model's decision, which never changes. The last override applies,
    and a duplicate is stored once."""
    record = partial(
        record_override,
        id=id,
        override=Override(body.action, body.reason, body.by),
        caller=caller.name,
        key=parse_idempotency_key(get_context(request.scope).headers),
        callers=caller.accessible_callers,
    )
    try:
        recorded = await tracing.await_in_span("ledger commit", runtime.writer.update(record))
    except OverrideConflictError as error:
        raise ProblemError(409, str(error)) from None
    if recorded is None:
        raise build_not_found_error()
    get_context(request.scope).decision_id = id
    stored, is_new = recorded
    return RawResponse(to_json(stored), () if is_new else REPLAYED)


@router.post(
    "/outcomes",
    operation_id="reportOutcomes",
    tags=["monitoring"],
    summary="Report loan outcomes",
    responses=describe_error_responses(503),
    openapi_extra=rules(scope="outcomes", max_bytes=MAX_OUTCOMES_BYTES),
)
async def report_outcomes(
    body: OutcomesRequest, caller: CurrentCaller, runtime: CurrentRuntime
) -> OutcomeReceipt:
    """Invalid, ambiguous and conflicting reports are listed, and the rest are stored."""
    reports = Reports.from_rows([Report(**vars(report)) for report in body.outcomes])
    attach = partial(
        outcomes.record_outcomes,
        sender=caller.name,
        reports=reports,
        callers=caller.accessible_callers,
    )
    return await tracing.await_in_span("ledger commit", runtime.writer.update(attach))
