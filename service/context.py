"""The typed state of one HTTP request, which middleware and routes share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import msgspec
from fastapi import Response
from fastapi.routing import RouteContext
from pydantic import BaseModel
from starlette.types import Scope

from pdscore.service.auth import Caller

JSON = b"application/json"
_SCOPE_KEY = "pdscore.context"


@dataclass(frozen=True)
class BodyFormat:
    """The schema and media types of a request body that its route decodes."""

    schema: type[BaseModel]
    media_types: tuple[bytes, ...] = (JSON,)


@dataclass(frozen=True, slots=True)
class RouteRules:
    """The access rules and body limits that a route declares."""

    route: RouteContext | None = None
    path: str = "other"
    """The path template, used as a metric label. Request paths have unbounded cardinality."""
    scope: str | None = "any"
    public: bool = False
    max_bytes: int = 0
    media_types: tuple[bytes, ...] = (JSON,)
    raw_body: BodyFormat | None = None
    direct_endpoint: Callable[..., Awaitable[Response]] | None = None
    """The endpoint, if its only parameter is a `RawRequest`."""
    allow: str = ""
    """The `Allow` header value, set if the path matches but the method does not."""


class RequestContext(msgspec.Struct, gc=False):
    """Per-request state. `RequestLogMiddleware` creates it, and inner layers set the defaults."""

    headers: dict[bytes, bytes]
    request_id: str
    trace_id: str | None
    rules: RouteRules = RouteRules()
    caller: Caller | None = None
    body: bytes | None = None
    """None until the body has been read."""
    media_type: bytes = JSON
    decision_id: str | None = None

    def attach_to_scope(self, scope: Scope) -> None:
        scope[_SCOPE_KEY] = self


def get_context(scope: Scope) -> RequestContext:
    """Return the context of an HTTP `scope`."""
    context: RequestContext = scope[_SCOPE_KEY]
    return context


def find_context(scope: Scope) -> RequestContext | None:
    """Return the context of `scope`, or None for a lifespan or WebSocket scope."""
    return scope.get(_SCOPE_KEY)
