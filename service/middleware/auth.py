"""Authorizes requests by API key and scope or, without keys, by loopback address."""

import ipaddress
import re
from collections.abc import Awaitable
from functools import lru_cache

from starlette.types import ASGIApp, Receive, Scope, Send

from pdscore.scoring.errors import SettingsError
from pdscore.service.auth import LOCAL, Caller, Keys
from pdscore.service.context import (
    RouteRules,
    get_context,
)
from pdscore.service.errors import ProblemError
from pdscore.service.routing import RouteTable
from pdscore.service.settings import ServiceSettings

_HOST_PATTERN = re.compile(rb"\[([0-9a-fA-F:.]+)\](?::\d*)?|([\w.]+)(?::\d*)?")


def require_authentication(settings: ServiceSettings, keys: Keys) -> None:
    """Raise `SettingsError` if the service would accept unauthenticated network requests."""
    if not (keys.enabled or settings.behind_gateway or _is_loopback(settings.host)):
        raise SettingsError(
            f"Without API keys the service listens on loopback only, not on {settings.host!r}. "
            "Set PDSCORE_API_KEYS=caller:secret, or give --behind-gateway if a gateway "
            "checks every caller."
        )


class AuthMiddleware:
    """Finds the request's route and caller, and stores both in the `RequestContext`."""

    def __init__(self, app: ASGIApp, routes: RouteTable, keys: Keys, behind_gateway: bool) -> None:
        self.app = app
        self._routes = routes
        self._keys = keys
        self._behind_gateway = behind_gateway

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "http":
            context = get_context(scope)
            rules = context.rules = self._routes.find_rules(scope)
            scope["route"] = rules.route  # Third-party middleware reads this key.
            caller = context.caller = self._identify_caller(scope, context.headers)
            if caller is None or not caller.unrestricted or rules.scope == "metrics":
                self._check_access(caller, rules)
        elif scope["type"] == "websocket" and not self._is_websocket_allowed(scope):
            return send({"type": "websocket.close"})  # The server rejects the handshake with 403.
        return self.app(scope, receive, send)

    def _identify_caller(self, scope: Scope, headers: dict[bytes, bytes]) -> Caller | None:
        if self._keys.enabled:
            return self._keys.find_caller(headers.get(b"authorization", b""))
        is_trusted = self._behind_gateway or _is_local(headers.get(b"host", b"localhost"), scope)
        return LOCAL if is_trusted else None

    def _check_access(self, caller: Caller | None, rules: RouteRules) -> None:
        """Raise `ProblemError` unless `caller` may use the route that `rules` describes."""
        if caller is None and not self._keys.enabled:
            raise ProblemError(421, "Without API keys, the service accepts only a loopback `Host`.")
        if rules.public:
            return
        if caller is None:
            detail = "Send a valid API key as `Authorization: Bearer KEY`."
            raise ProblemError(401, detail, headers={"www-authenticate": "Bearer"})
        if rules.scope != "any" and rules.scope not in caller.scopes:
            requirement = (
                f"the `{rules.scope}` scope" if rules.scope else "a key that lists no scopes"
            )
            raise ProblemError(403, f"This route needs {requirement}.")

    def _is_websocket_allowed(self, scope: Scope) -> bool:
        """Return whether the caller is unrestricted, as any user-added route requires."""
        caller = self._identify_caller(scope, dict(scope["headers"]))
        return caller is not None and caller.unrestricted


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"


def _is_local(host_header: bytes, scope: Scope) -> bool:
    """Return whether both the server address and `host_header` are loopback.

    A server other than `pdscore serve` may listen on any address. A web page can resolve its host
    name to 127.0.0.1 (DNS rebinding), but cannot forge the header.
    """
    address, port = scope.get("server") or (None, None)  # A Unix socket has no port.
    return _are_loopback(host_header, address if port else "localhost")


@lru_cache(maxsize=16)
def _are_loopback(host_header: bytes, address: str) -> bool:
    host = _HOST_PATTERN.fullmatch(host_header)
    return bool(host and _is_loopback((host[1] or host[2]).decode()) and _is_loopback(address))
