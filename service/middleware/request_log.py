"""Assigns request ids, and records each request in the metrics and the access log."""

import asyncio
import itertools
import logging
import re
import secrets
from collections.abc import Awaitable
from datetime import UTC, datetime
from time import perf_counter

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdscore.service.context import (
    RequestContext,
)
from pdscore.service.log_writer import log_writer
from pdscore.service.logging import JsonHandler, JsonLines
from pdscore.service.metrics import ServiceMetrics
from pdscore.service.tracing import get_active_trace_id

REQUEST_ID = re.compile(rb"[\w.:=+/-]{1,128}")
_LINES_PER_RECORD = 256
_FLUSH_SECONDS = 0.05

_access_logger = logging.getLogger("pdscore.access")


class _AccessLine(msgspec.Struct, gc=False, omit_defaults=True):
    time: datetime
    level: str
    event: str
    request_id: str
    caller: str | None
    method: str
    route: str
    status: int
    microseconds: int
    decision_id: str | None = None
    trace_id: str | None = None


class RequestLogMiddleware:
    """Gives each request an id, counts it in the metrics, and logs a line for it."""

    def __init__(self, app: ASGIApp, metrics: ServiceMetrics, access_log: bool) -> None:
        self.app = app
        self._metrics = metrics
        self._buffer = _AccessBuffer() if access_log else None
        self._new_ids = map(f"{secrets.token_hex(6)}-%x".encode().__mod__, itertools.count())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            if self._buffer:  # The lifespan has ended, and so will the process.
                self._buffer.flush()
            if scope["type"] == "lifespan":
                log_writer.flush()
            return
        start_time, status = perf_counter(), 500
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id")
        if not (request_id and REQUEST_ID.fullmatch(request_id)):
            request_id = next(self._new_ids)
        context = RequestContext(headers, request_id.decode(), get_active_trace_id())
        context.attach_to_scope(scope)

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id)]
            return send(message)

        try:
            await self.app(scope, receive, send_with_id)
        finally:
            seconds = perf_counter() - start_time
            self._metrics.observe_request(context.rules.path, status, seconds)
            if self._buffer:
                self._buffer.add(context, scope["method"], status, seconds)


class _AccessBuffer:
    """Batches access log lines into one record, if every handler is a `JsonHandler`.

    One record and write per request would slow /v1/score noticeably. A user-defined handler still
    receives one record per request.
    """

    def __init__(self) -> None:
        self._lines = JsonLines()
        self._timer: asyncio.TimerHandle | None = None
        handlers = [
            *_access_logger.handlers,
            *logging.getLogger("pdscore").handlers,
            *logging.root.handlers,
        ]
        can_batch = all(isinstance(handler, JsonHandler) for handler in handlers)
        self._lines_per_record = _LINES_PER_RECORD if can_batch else 1

    def add(self, context: RequestContext, method: str, status: int, seconds: float) -> None:
        self._lines.append(
            _AccessLine(
                datetime.now(UTC),
                "info",
                "request",
                context.request_id,
                context.caller.name if context.caller else None,
                method,
                context.rules.path,
                status,
                int(seconds * 1e6),
                context.decision_id,
                context.trace_id,
            )
        )
        if len(self._lines) >= self._lines_per_record:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        lines, self._lines, self._timer = self._lines, JsonLines(), None
        if lines:
            _access_logger.info(lines)
