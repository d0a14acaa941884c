"""OpenTelemetry spans for requests and for the ledger's commits.

FastAPI's own spans are switched off, because they record paths, queries and errors' messages, any
of which can hold an applicant's values. These record only the route, the caller and ids.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

from opentelemetry import trace
from opentelemetry.context import Context
from starlette.types import Scope

from pdscore.service.context import get_context

active_tracer: ContextVar[trace.Tracer | None] = ContextVar("tracer", default=None)
_T = TypeVar("_T")
# W3C Trace Context. Only versions after 00 may have more fields.
_TRACEPARENT = re.compile(
    rb"(?!ff|00-.{53})[0-9a-f]{2}"  # version
    rb"-(?!0{32})([0-9a-f]{32})"  # trace-id
    rb"-(?!0{16})[0-9a-f]{16}"  # parent-id
    rb"-[0-9a-f]{2}(?:-.*)?"  # trace-flags
)


def await_in_span(
    name: str, future: asyncio.Future[_T], get_start_time: Callable[[], int | None] | None = None
) -> Awaitable[_T]:
    """Await `future`. If the request is being traced, record a child span that ends with it.

    Args:
        name: The name of the span.
        future: The result of the operation.
        get_start_time: For an operation that starts after this call, returns `time_ns()` at its
            start, or None if it never started.
    """
    tracer = active_tracer.get()
    return _record_span(tracer, name, future, get_start_time) if tracer else future


async def _record_span(
    tracer: trace.Tracer,
    name: str,
    future: asyncio.Future[_T],
    get_start_time: Callable[[], int | None] | None,
) -> _T:
    start_time = None
    if get_start_time:
        with suppress(Exception):  # The next `await` raises it again, inside the span.
            await future
        if (start_time := get_start_time()) is None:
            return await future
    with start_span(tracer, name, trace.SpanKind.INTERNAL, start_time=start_time):
        return await future


def get_active_trace_id() -> str | None:
    """Return the trace id of the request's span, or None if tracing is off."""
    if (
        active_tracer.get()
        and (span_context := trace.get_current_span().get_span_context()).is_valid
    ):
        return trace.format_trace_id(span_context.trace_id)
    return None


def resolve_trace_id(scope: Scope) -> str | None:
    """Return the request's trace id. With tracing off, set it from the `traceparent` header."""
    context = get_context(scope)
    if context.trace_id is None:
        header = context.headers.get(b"traceparent")
        if header and (match := _TRACEPARENT.fullmatch(header.strip(b" \t"))):
            context.trace_id = match[1].decode()
    return context.trace_id


def record_error(span: trace.Span, error_type: str) -> None:
    span.set_attribute("error.type", error_type)
    span.set_status(trace.StatusCode.ERROR)


@contextmanager
def start_span(
    tracer: trace.Tracer,
    name: str,
    kind: trace.SpanKind,
    parent: Context | None = None,
    start_time: int | None = None,
) -> Iterator[trace.Span]:
    with tracer.start_as_current_span(
        name,
        parent,
        kind,
        start_time=start_time,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span
        except Exception as error:
            record_error(span, type(error).__name__)
            raise
