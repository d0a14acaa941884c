"""Bypasses FastAPI's router, which takes longer than computing a PD, for high-traffic routes."""

from starlette.types import ASGIApp, Receive, Scope, Send

from pdscore.service.context import find_context
from pdscore.service.routing import RawRequest, read_body


class FastPathMiddleware:
    """The innermost middleware. It affects only latency, never the response.

    It calls the endpoints whose only parameter is a `RawRequest`, which need no dependency
    resolution.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = find_context(scope)
        if context is None or (endpoint := context.rules.direct_endpoint) is None:
            await self.app(scope, receive, send)
            return
        if context.rules.raw_body and context.body is None:
            await read_body(context, receive)
        response = await endpoint(RawRequest.from_scope(scope))
        await response(scope, receive, send)
