"""Scopes, grants and the key file, on a real service."""

import asyncio
import re
from datetime import UTC, datetime

import httpx
import pytest
from fastapi import WebSocket

from pdscore.scoring.errors import SettingsError
from pdscore.service import create_app
from pdscore.service.auth import SCOPES
from pdscore.service.routing import RouteTable
from pdscore.service.settings import ServiceSettings
from tests.models import APPLICATION
from tests.serving import METRICS_KEY, run_server, wait_until

DECISION = {"application_id": "1001", "features": APPLICATION, "pricing": {"threshold": 0.9}}
# The documented scopes, by "METHOD path" pattern. A route that matches none fails the test.
REQUIRED_SCOPES = {
    r"POST /v1/score.*": "score",
    r"POST /v1/decisions(/batch)?": "decide",
    r"GET /v1/decisions.*": "explain",
    r"POST /v1/outcomes": "outcomes",
    r"POST /v1/decisions/\{id\}/overrides": "overrides",
    r"GET /v1/monitoring": "monitoring",
    r"GET /metrics": "metrics",
    r"GET /(v1/model|openapi\.json)": "any key",
    r"GET /(healthz|readyz|docs.*|openapi-generic\.json|)": "no key",
}


def send_request(server, secret, method, path, **arguments):
    headers = {"Authorization": f"Bearer {secret}"}
    return server.client.request(method, path, headers=headers, **arguments)


@pytest.mark.system
def test_scopes_are_enforced_on_every_route(store):
    keys = {scope: f"{scope}-secret {scope}" for scope in SCOPES}
    keys |= {"plain": "plain-secret", "two": "two-secret score metrics"}
    routes = [rules.route for rules in RouteTable(create_app(_build_settings(store)).routes)]
    operations = [(method, route.path) for route in routes for method in route.methods]
    covered_scopes = set()
    with run_server(store, keys=keys) as server:
        for method, path in operations:
            [required_scope] = (
                scope
                for pattern, scope in REQUIRED_SCOPES.items()
                if re.fullmatch(pattern, f"{method} {path}")
            )
            covered_scopes.add(required_scope)
            # An invalid body and query keep each route from doing any work.
            url = re.sub(r"\{\w+\}", "x", path) + "?period=never"
            body = {"json": []} if method == "POST" else {}
            for request_method in (method, "HEAD") if method == "GET" else (method,):
                unauthenticated = send_request(server, "wrong", request_method, url, **body)
                assert (unauthenticated.status_code == 401) == (required_scope != "no key"), (
                    request_method,
                    path,
                )
                for entry in keys.values():
                    secret, *scopes = entry.split()
                    is_default = not scopes and required_scope != "metrics"
                    allowed = is_default or required_scope in (*scopes, "any key", "no key")
                    status = send_request(server, secret, request_method, url, **body).status_code
                    assert status in ((200, 307, 404, 422) if allowed else (403,)), (path, entry)
    assert covered_scopes == set(REQUIRED_SCOPES.values())


def test_access_to_other_callers_decisions_requires_grant(store):
    keys = {
        "web": "web",
        "high street": "branch",
        "broker": "broker",
        "complaints": "complaints explain grant=web 'grant=high street'",
        "servicing": "servicing explain outcomes overrides grant=*",
    }
    with run_server(store, keys=keys) as server:
        ids = {
            secret: send_request(server, secret, "POST", "/v1/decisions", json=DECISION).json()[
                "id"
            ]
            for secret in ("web", "branch", "broker")
        }
        for secret, visible_owners in (
            ("web", {"web"}),
            ("complaints", {"web", "branch"}),
            ("servicing", set(ids)),
        ):
            statuses = {
                owner: send_request(server, secret, "GET", f"/v1/decisions/{id}").status_code
                for owner, id in ids.items()
            }
            assert statuses == {owner: 200 if owner in visible_owners else 404 for owner in ids}
            listing = send_request(server, secret, "GET", "/v1/decisions?application_id=1001").text
            assert {owner for owner, id in ids.items() if id in listing} == visible_owners

        today = datetime.now(UTC).date().isoformat()
        outcomes = {"outcomes": [{"id": ids["broker"], "outcome": "repaid", "date": today}]}
        override = {"action": "decline", "reason": "Income not verified", "by": "underwriter"}
        for secret, allowed in (("web", False), ("servicing", True)):
            response = send_request(server, secret, "POST", "/v1/outcomes", json=outcomes)
            assert response.json()["recorded"] == allowed
            path = f"/v1/decisions/{ids['branch']}/overrides"
            assert send_request(server, secret, "POST", path, json=override).is_success == allowed


@pytest.mark.system
def test_key_file_rotates_without_restart(store, tmp_path):
    key_file = tmp_path / "keys"

    def write_keys(text):
        (tmp_path / "new").write_bytes(text.encode("utf-8-sig"))
        (tmp_path / "new").replace(key_file)

    def get_statuses():
        secrets = ("old-secret", "new-secret")
        return [send_request(server, secret, "GET", "/v1/model").status_code for secret in secrets]

    def read_load_failures():
        return [line for line in server.read_logs() if line["event"] == "keys_load_failed"]

    write_keys("# Rotated each quarter\r\n\r\nweb:old-secret\r\n")
    with run_server(store, "--api-keys-file", key_file) as server:
        assert get_statuses() == [200, 401]
        write_keys("web:new-secret score\n")
        wait_until(lambda: get_statuses() == [401, 200])
        write_keys("web:old-secret\nweb mistyped-secret\n")
        assert "Line 2" in wait_until(read_load_failures)[0]["message"]
        assert get_statuses() == [200, 401]
        write_keys("")
        wait_until(lambda: get_statuses() == [401, 401])
        assert httpx.get(f"{server.url}/v1/model", trust_env=False).status_code == 401
        assert "-secret" not in server.output.read_text()


@pytest.mark.system
def test_invalid_key_file_revokes_unlisted_keys_and_grants_nothing(store, tmp_path):
    key_file = tmp_path / "keys"
    valid_lines = [
        b"revoked:revoked",
        b"commented:commented score",
        b"narrowed:narrowed score decide",
        b"widened:widened score",
        b"duplicated:duplicated",
    ]
    invalid_lines = [
        b"commented:commented score  # removed, revoked:revoked",
        b"narrowed:narrowed score typo",
        b"widened:widened score decide 'typo",
        b"duplicated:duplicated",
        b"other:duplicated",
        b"caf\xe9:latin1",
        b"added:added",
    ]
    allowed, score_only, rejected = [200, 200], [200, 403], [401, 401]
    expected = dict.fromkeys(("revoked", "duplicated", "latin1"), rejected)
    expected |= dict.fromkeys(("commented", "narrowed", "widened"), score_only) | {"added": allowed}

    def write_keys(lines):
        (tmp_path / "new").write_bytes(b"\n".join(lines))
        (tmp_path / "new").replace(key_file)

    def get_statuses(secret):
        requests = {"/v1/score": {"features": APPLICATION}, "/v1/decisions": DECISION}
        return [
            send_request(server, secret, "POST", path, json=body).status_code
            for path, body in requests.items()
        ]

    def wait_for_gauge(value):
        wait_until(lambda: server.get_metric_samples("pdscore_key_file_invalid") == [value])

    write_keys(valid_lines)
    with run_server(store, "--api-keys-file", key_file, keys=METRICS_KEY) as server:
        assert get_statuses("revoked") == allowed
        write_keys(invalid_lines)
        wait_for_gauge(1)
        assert {secret: get_statuses(secret) for secret in expected} == expected
        write_keys(valid_lines)
        wait_for_gauge(0)
        assert get_statuses("narrowed") == allowed
        key_file.unlink()
        wait_for_gauge(1)
        assert get_statuses("narrowed") == rejected


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("web:hush scoring", "score, decide"),
        ("web:hush hush", "neither"),
        ("web:hush,prometheus: metrics", "Entry 2 .* where its secret should be"),
        ("risk: grant=* monitoring", "where its secret should be"),
        ("web:hush grant=", "neither"),
        ("web:hush 'grant=a b", "quotation mark"),
        ("web:hush score,decide", "Entry 2 .* separated by spaces"),
        ("web:hush score,web:hush", "other scopes"),
    ],
)
def test_invalid_key_entry_fails_startup_without_leaking(store, keys, cause):
    with pytest.raises(SettingsError, match=cause) as exc_info:
        create_app(_build_settings(store, api_keys=keys))
    assert "hush" not in str(exc_info.value)


def test_missing_key_file_fails_startup(store, tmp_path):
    with pytest.raises(SettingsError, match="Cannot read the key file"):
        create_app(_build_settings(store, api_keys_file=tmp_path / "absent"))


@pytest.mark.parametrize(("address", "status"), [("127.0.0.1", 200), ("192.0.2.1", 421)])
def test_keyless_service_requires_loopback_address(store, address, status):
    transport = httpx.ASGITransport(create_app(_build_settings(store)))  # It opens no socket.
    request = httpx.Request("GET", f"http://{address}:8000/v1/model", headers={"Host": "localhost"})
    assert asyncio.run(transport.handle_async_request(request)).status_code == status


def _build_settings(store, **overrides):
    return ServiceSettings(store=store.location, access_log=False, **overrides)


def test_added_websocket_requires_unscoped_key(store):
    app = create_app(ServiceSettings(store=store.location, api_keys="web:plain,m:scoped metrics"))

    @app.websocket("/feed")
    async def accept_connection(socket: WebSocket):
        await socket.accept()

    def run_handshake(secret):
        incoming, outgoing = asyncio.Queue(), asyncio.Queue()
        incoming.put_nowait({"type": "websocket.connect"})
        headers = [(b"authorization", b"Bearer " + secret)]
        scope = {"type": "websocket", "path": "/feed", "query_string": b"", "headers": headers}
        asyncio.run(app(scope, incoming.get, outgoing.put))
        return outgoing.get_nowait()["type"]

    assert run_handshake(b"plain") == "websocket.accept"
    assert set(map(run_handshake, (b"", b"wrong", b"scoped"))) == {"websocket.close"}
