"""Route declarations, which the middleware and the spec builder read.

A route is an ordinary FastAPI route whose `openapi_extra` comes from `rules`:

    @router.get("/v1/model", operation_id="getModel", openapi_extra=rules(scope="any"))
"""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, cast

import msgspec
from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute, RouteContext, iter_route_contexts
from starlette.routing import BaseRoute, Match
from starlette.types import Receive, Scope

from pdscore.service.auth import Caller, KeyScope
from pdscore.service.codecs.documents import parse
from pdscore.service.context import JSON as JSON
from pdscore.service.context import BodyFormat, RequestContext, get_context
from pdscore.service.context import RouteRules as RouteRules
from pdscore.service.errors import ProblemError
from pdscore.service.runtime import Runtime

ARROW = b"application/vnd.apache.arrow.stream"
_MIN_THREADED_JOIN_BYTES = 8 * 2**20

encode = msgspec.json.Encoder().encode


def rules(
    *, scope: KeyScope | Literal["any"] | None = None, public: bool = False, max_bytes: int = 0
) -> dict[str, Any]:
    """Declare a route's access rules and body limit, which the middleware enforces.

    Args:
        scope: The scope that a key needs, or "any" for every valid key. If None, the route
            accepts only keys that list no scopes.
        public: Whether the route can be called without a key.
        max_bytes: The maximum size of the request body. If 0, no limit is applied.

    Returns:
        The value for the route's `openapi_extra`.
    """
    extensions = {"x-scope": scope, "x-public": public, "x-max-bytes": max_bytes}
    return {key: value for key, value in extensions.items() if value}


# These are coroutines because FastAPI would run a synchronous function in a thread.


async def _get_runtime(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


async def _get_caller(request: Request) -> Caller:
    return cast(Caller, get_context(request.scope).caller)


CurrentRuntime = Annotated[Runtime, Depends(_get_runtime)]
CurrentCaller = Annotated[Caller, Depends(_get_caller)]


class RawRequest(msgspec.Struct, gc=False):
    """A request with an undecoded body."""

    body: bytes
    caller: Caller
    runtime: Runtime
    headers: dict[bytes, bytes]
    context: RequestContext
    scope: Scope

    @staticmethod
    def from_scope(scope: Scope) -> "RawRequest":
        context, runtime = get_context(scope), scope["app"].state["runtime"]
        assert context.caller is not None  # No public route takes a `RawRequest`.
        return RawRequest(
            context.body or b"", context.caller, runtime, context.headers, context, scope
        )


async def get_bodyless_request(request: Request) -> RawRequest:
    """Return the `RawRequest` of a route that has no body and reads `scope["path_params"]`."""
    return RawRequest.from_scope(request.scope)


async def read_body(
    context: RequestContext, receive: Receive, on_chunk: Callable[[int], None] | None = None
) -> None:
    """Validate the body's media type and size, and store the body in `context.body`.

    `on_chunk` is called with the size of each chunk received.
    """
    headers, rules = context.headers, context.rules
    limit = rules.max_bytes
    media_type = headers.get(b"content-type", b"")
    if media_type not in rules.media_types:
        media_type = media_type.partition(b";")[0].strip().lower()
        if media_type not in rules.media_types:
            accepted = b"` or `".join(rules.media_types).decode()
            raise ProblemError(415, f"Send `Content-Type: {accepted}`.")
    if b"content-encoding" in headers and _is_compressed(headers[b"content-encoding"]):
        detail = "Send the body uncompressed, with no `Content-Encoding`."
        raise ProblemError(415, detail, headers={"accept-encoding": "identity"})
    chunks, size = [], 0
    if int(headers.get(b"content-length", 0)) <= limit:
        while size <= limit:
            message = await receive()
            if message["type"] != "http.request":
                raise ProblemError(400, "The connection closed before the body's end.")
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if on_chunk:
                on_chunk(len(chunks[-1]))
            if size <= limit and not message.get("more_body"):
                context.body = b"".join(chunks).removeprefix(BOM_UTF8)  # Windows adds a BOM.
                context.media_type = media_type
                return
    raise ProblemError(413, f"The body is larger than this route's limit of {limit:,} bytes.")


def _is_compressed(encoding: bytes) -> bool:
    """Return whether `encoding` names a compression. Some clients send their charset instead."""
    return encoding.strip().lower() not in (b"", b"identity", b"utf-8")


class RawBody(BodyFormat):
    """A dependency for a body that the route decodes itself, against the model being served."""

    async def __call__(self, request: Request) -> RawRequest:
        context = get_context(request.scope)
        if context.body is None:
            await read_body(context, request.receive)
        return RawRequest.from_scope(request.scope)


class RawResponse(Response):
    """A response with a pre-encoded body, which skips `Response`'s slower header setup."""

    def __init__(
        self, body: bytes, headers: Sequence[tuple[bytes, bytes]] = (), media_type: bytes = JSON
    ) -> None:
        self.status_code = 200
        self.body = body
        self.background = None
        length = b"%d" % len(body)
        self.raw_headers = [(b"content-type", media_type), (b"content-length", length), *headers]


async def encode_batch_response(model: msgspec.Raw, results: Sequence[bytes]) -> bytes:
    """Join `results`, each the JSON of one or more comma-separated results, into a response."""
    chunks = [b'{"model":%b,"results":[' % bytes(model)]
    for result in results:
        chunks += result, b","
    chunks[max(len(chunks) - 1, 1) :] = [b"]}"]
    if sum(map(len, results)) < _MIN_THREADED_JOIN_BYTES:
        return b"".join(chunks)
    return await asyncio.to_thread(b"".join, chunks)  # `join` releases the GIL.


class StrictJsonRoute(APIRoute):
    """A route whose FastAPI-validated body is parsed with the scoring routes' strict parser."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_strictly(request: Request) -> Response:
            return await handle(_StrictJsonRequest(request.scope, request.receive))

        return handle_strictly


class _StrictJsonRequest(Request):
    async def json(self) -> Any:
        return parse(await self.body())


def _build_rules(route: RouteContext) -> RouteRules:
    if not isinstance(route.original_route, APIRoute):
        return RouteRules(route, route.path or "other", scope=None)
    extra = route.openapi_extra or {}
    dependencies = [dependency.call for dependency in route.dependant.dependencies]
    raw_body = next(
        (dependency for dependency in dependencies if isinstance(dependency, RawBody)), None
    )
    is_direct = dependencies in ([raw_body], [get_bodyless_request]) and _has_single_parameter(
        route
    )
    return RouteRules(
        route,
        route.path or "other",
        scope=extra.get("x-scope"),
        public=extra.get("x-public", False),
        max_bytes=extra.get("x-max-bytes", 0),
        media_types=raw_body.media_types if raw_body else (JSON,),
        raw_body=raw_body,
        direct_endpoint=route.endpoint if is_direct else None,
    )


def _has_single_parameter(route: RouteContext) -> bool:
    code = getattr(route.endpoint, "__code__", None)
    return code is not None and code.co_argcount + code.co_kwonlyargcount == 1


class RouteTable:
    """The rules of an app's routes, including any that are added later."""

    def __init__(self, routes: Sequence[BaseRoute]) -> None:
        self._routes = routes
        self._by_fixed_path: dict[tuple[str, str], RouteRules] = {}
        self._by_method: dict[str, list[tuple[RouteContext, RouteRules]]] = {}

    def __iter__(self) -> Iterator[RouteRules]:
        return map(_build_rules, iter_route_contexts(self._routes))

    def find_rules(self, scope: Scope) -> RouteRules:
        """Return the rules of the route that FastAPI's router would match for `scope`."""
        method = scope["method"]
        if route_rules := self._by_fixed_path.get((method, scope["path"])):
            return route_rules
        if route_rules := self._match_known_routes(scope):
            return route_rules
        partial_matches = []
        for route in iter_route_contexts(self._routes):
            match, _ = route.matches(scope)
            if match == Match.FULL:
                if not route.methods:  # A mounted app accepts any method.
                    return _build_rules(route)
                self._by_method[method] = [
                    (candidate, _build_rules(candidate))
                    for candidate in iter_route_contexts(self._routes)
                    if not candidate.methods or method in candidate.methods
                ]
                return self._match_known_routes(scope) or _build_rules(route)
            if match == Match.PARTIAL:
                partial_matches.append(route)
        if not partial_matches:
            return RouteRules()
        # The router handles HEAD with the path's GET route, and any other method with 405.
        route = max(partial_matches, key=lambda candidate: "GET" in (candidate.methods or ()))
        same_path = [
            candidate for candidate in partial_matches if candidate.path == partial_matches[0].path
        ]
        allowed = {method for candidate in same_path for method in candidate.methods or ()}
        allow = ", ".join(sorted(allowed | {"HEAD"} if "GET" in allowed else allowed))
        return replace(_build_rules(route), max_bytes=0, direct_endpoint=None, allow=allow)

    def _match_known_routes(self, scope: Scope) -> RouteRules | None:
        """Match the routes that accepted the method when it was last indexed, in their order."""
        for route, route_rules in self._by_method.get(scope["method"], ()):
            match, matched = route.matches(scope)
            if match == Match.FULL:
                if route.methods and not route.param_convertors:
                    self._by_fixed_path[scope["method"], scope["path"]] = route_rules
                elif route_rules.direct_endpoint:
                    scope["path_params"] = matched["path_params"]
                return route_rules
        return None
