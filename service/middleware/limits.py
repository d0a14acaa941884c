"""Applies each route's body size limit, and bounds the number of concurrent bulk requests."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pdscore.service import limits
from pdscore.service.context import (
    RequestContext,
    find_context,
)
from pdscore.service.errors import build_unavailable_error
from pdscore.service.routing import read_body


class LimitsMiddleware:
    """Reads the body of a route that limits its size. A small `RawBody` is left to its route."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        # One semaphore per key scope, so batches waiting for the ledger do not block scores.
        self._semaphores: dict[str | None, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(limits.MAX_BULK_RUNNING)
        )
        self._pending_count = self._pending_bytes = 0

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Dispatch by the route's limit. Not a coroutine, which saves a frame per request."""
        context = find_context(scope)
        if context is None or not (rules := context.rules).max_bytes:
            return self.app(scope, receive, send)
        if rules.max_bytes >= limits.MAX_BULK_BYTES:
            return self._run_bulk(scope, receive, send, context)
        if rules.raw_body:
            return self.app(scope, receive, send)
        return self._run_buffered(scope, receive, send, context)

    async def _run_buffered(
        self, scope: Scope, receive: Receive, send: Send, context: RequestContext
    ) -> None:
        await read_body(context, receive)
        await self.app(scope, _replay_body(context), send)

    async def _run_bulk(
        self, scope: Scope, receive: Receive, send: Send, context: RequestContext
    ) -> None:
        """Read the body before acquiring the semaphore, so a slow client blocks no others."""
        request_bytes = 0

        def reserve_bytes(size: int) -> None:
            nonlocal request_bytes
            request_bytes += size
            self._pending_bytes += size
            if (
                self._pending_count > limits.MAX_BULK_HELD
                or self._pending_bytes > limits.MAX_BULK_HELD_BYTES
            ):
                raise build_unavailable_error("Too many batches and tables are in progress.")

        self._pending_count += 1
        try:
            await read_body(context, receive, reserve_bytes)
            async with self._semaphores[context.rules.scope]:
                await self.app(scope, _replay_body(context), send)
        finally:
            context.body = None  # The server keeps the scope while the connection is idle.
            self._pending_count -= 1
            self._pending_bytes -= request_bytes


def _replay_body(context: RequestContext) -> Receive:
    async def receive() -> Message:
        return {"type": "http.request", "body": context.body}

    return receive
