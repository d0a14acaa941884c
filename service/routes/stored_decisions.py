"""The routes that read stored decisions, with their inputs, overrides and outcomes."""

from datetime import date, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Response
from pydantic_core import to_json
from typing_extensions import TypedDict

from pdscore.scoring.outcomes import Outcome
from pdscore.scoring.pricing import MONTH_KEYS, PRICING_KEYS
from pdscore.service.errors import (
    ProblemError,
    build_field_error,
    build_invalid_request_error,
    describe_error_responses,
)
from pdscore.service.ledger import lookups
from pdscore.service.ledger.reading import Action, StoredOverride
from pdscore.service.routing import (
    CurrentCaller,
    CurrentRuntime,
    RawRequest,
    RawResponse,
    get_bodyless_request,
    rules,
)
from pdscore.service.schemas import (
    DecisionResponse,
    Identifier,
)

MAX_PAGE_SIZE = 100

ID_PARAMETER: dict[str, Any] = {
    "name": "id",
    "in": "path",
    "required": True,
    "description": "The decision's `id`.",
    "schema": {"type": "string"},
}

router = APIRouter(prefix="/v1", tags=["decisions"])

DecisionId = Annotated[str, Path(description=ID_PARAMETER["description"])]


# Java's generated clients can serialize a `oneOf`, but cannot deserialize one.
_PRICING_TYPES = {key: int if key in MONTH_KEYS else float for key in PRICING_KEYS}
StoredPricing = TypedDict("StoredPricing", _PRICING_TYPES, total=False)  # type: ignore[misc]
StoredPricing.__doc__ = "The request's pricing, with the keys of its kind."


class StoredOutcome(TypedDict):
    """One report of an outcome, with who sent it and when."""

    outcome: Outcome
    date: date
    caller: str
    recorded_at: datetime


class StoredDecision(DecisionResponse):
    """A decision as it was returned, with its inputs and the loan's outcome.

    `final_action` is that of the last of the `overrides`, or else the model's.
    """

    decided_at: datetime
    caller: str
    request_id: str | None
    trace_id: str | None
    features: dict[str, Any]
    pricing: StoredPricing
    overrides: list[StoredOverride]
    final_action: Action
    outcome: Outcome | None
    outcome_date: date | None
    outcome_history: list[StoredOutcome]


class DecisionPage(TypedDict):
    """Decisions, oldest first. Unless `next` is null, send it as `after` for more."""

    decisions: list[StoredDecision]
    next: str | None


@router.get(
    "/decisions",
    operation_id="listDecisions",
    summary="Find an application's decisions",
    response_model=DecisionPage,
    responses=describe_error_responses(503),
    openapi_extra=rules(scope="explain"),
)
async def list_decisions(
    application_id: Annotated[Identifier, Query(examples=["A-17"])],
    caller: CurrentCaller,
    runtime: CurrentRuntime,
    after: Annotated[str | None, Query(description="The previous page's `next`.")] = None,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE, description="Decisions in a page.")] = 20,
) -> Response:
    """Lists an application's decisions that the key may access, e.g. to handle a complaint."""
    records = await runtime.writer.run(
        lambda ledger: lookups.find_application(
            ledger, application_id, caller.accessible_callers, after, limit + 1
        )
    )
    if records is None:
        raise build_invalid_request_error(
            [build_field_error("after", "invalid", "is not the `next` of any page")]
        )
    next_cursor = records[limit - 1].id if len(records) > limit else None
    decisions = [record.to_response() for record in records[:limit]]
    return RawResponse(to_json({"decisions": decisions, "next": next_cursor}))


@router.get(
    "/decisions/{id}",
    operation_id="getDecision",
    summary="Read a stored decision",
    response_model=StoredDecision,
    responses=describe_error_responses(404, 503),
    openapi_extra=rules(scope="explain") | {"parameters": [ID_PARAMETER]},
)
async def get_decision(request: Annotated[RawRequest, Depends(get_bodyless_request)]) -> Response:
    """A key can access its caller's decisions, and those of any caller that it is granted."""
    id, callers = request.scope["path_params"]["id"], request.caller.accessible_callers
    record = await request.runtime.writer.find_decision(id, callers)
    if not record:
        raise build_not_found_error()
    return RawResponse(to_json(record.to_response()))


def build_not_found_error() -> ProblemError:
    return ProblemError(404, "No decision that this key may reach has this id.")
