"""Converts exceptions to `application/problem+json` responses."""

import msgspec
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.utils import is_body_allowed_for_status_code
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from pdscore.scoring.errors import LedgerError
from pdscore.service.context import RequestContext, get_context
from pdscore.service.errors import (
    PROBLEM_JSON,
    ProblemError,
    build_field_error,
    build_invalid_request_error,
    build_unavailable_error,
    convert_field_errors,
)
from pdscore.service.ledger import ErasedError, KeyReusedError, UnstorableError
from pdscore.service.logging import describe_exception, log


class ErrorMiddleware:
    """Converts exceptions from routes and inner middleware to problem responses."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.app(scope, receive, send)
        except Exception as error:
            if scope["type"] != "http":
                raise
            await _build_response(error, scope)(scope, receive, send)


async def handle_error(request: Request, error: Exception) -> Response:
    """Convert `error` to a problem response. FastAPI's default handlers echo input values."""
    return _build_response(error, request.scope)


def _build_response(error: Exception, scope: Scope) -> Response:
    problem = _to_problem(error, get_context(scope))
    if not is_body_allowed_for_status_code(problem.status_code):
        return Response(None, problem.status_code, problem.headers)
    body = msgspec.json.encode(problem.details)
    return Response(body, problem.status_code, problem.headers, PROBLEM_JSON)


def _to_problem(error: Exception, context: RequestContext) -> ProblemError:
    if isinstance(error, ProblemError):
        return error
    if isinstance(error, HTTPException):
        if error.status_code == 405 and (allow := context.rules.allow):
            return ProblemError(405, "This route takes another method.", headers={"allow": allow})
        detail = error.detail if context.rules.route else "No route has this path: see /docs."
        return ProblemError(error.status_code, detail, headers=error.headers)
    if isinstance(error, RequestValidationError):
        # A location starts with "body", "query", "header" or "path".
        return build_invalid_request_error(
            convert_field_errors({**e, "loc": e["loc"][1:]} for e in error.errors())
        )
    if isinstance(error, KeyReusedError):
        text = "was already used with another request"
        return build_invalid_request_error([build_field_error("Idempotency-Key", "reused", text)])
    if isinstance(error, UnstorableError):
        text = "holds a character that the ledger's database cannot store"
        return build_invalid_request_error([build_field_error("body", "invalid", text)])
    if isinstance(error, ErasedError):
        return ProblemError(410, str(error))
    request_id = context.request_id
    if isinstance(error, LedgerError):
        log("error", "ledger_failed", request_id=request_id, message=str(error))
        return build_unavailable_error(str(error))
    log("error", "request_failed", request_id=request_id, **describe_exception(error))
    return ProblemError(500, f"A bug in the service. The log has more, under {request_id}.")
