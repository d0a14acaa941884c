import json
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import APIRouter, FastAPI, HTTPException
from pydantic import BaseModel

from pdscore.scoring.errors import SettingsError
from pdscore.service import create_app
from pdscore.service.limits import MAX_SINGLE_BYTES
from pdscore.service.middleware.fast_path import FastPathMiddleware
from pdscore.service.openapi import build_spec
from pdscore.service.settings import ServiceSettings
from tests.models import APPLICATION
from tests.service.calling import JSON, get_errors, to_columns
from tests.serving import METRICS_SECRET, open_client

pytestmark = pytest.mark.anyio
KEYS = {"loans": "first-secret", "cards": "second:secret"}
OPERATIONS = [
    (method, path) for path, operations in build_spec()["paths"].items() for method in operations
]
POSTS = [path for method, path in OPERATIONS if method == "post"]
DECISION = {"features": APPLICATION, "pricing": {"threshold": 0.1}, "application_id": "A"}


async def test_all_routes_except_public_ones_require_key(store):
    async with open_client(store, keys=KEYS) as client:
        del client.headers["authorization"]
        for invalid_header in ("", "Bearer", "Bearer first", "Basic first-secret", "Bearer loans"):
            open_paths = set()
            for method, path in [*OPERATIONS, ("get", "/docs"), ("get", "/nowhere")]:
                response = await client.request(
                    method, path, headers={"Authorization": invalid_header}
                )
                if response.status_code != 401:
                    open_paths.add(path)
                    assert store.load().sha256 not in response.text
                    assert '"region"' not in response.text
                else:
                    assert response.headers["www-authenticate"] == "Bearer"
            assert open_paths == {"/healthz", "/readyz", "/docs", "/openapi-generic.json"}
        assert (await client.get("/docs/assets/swagger-ui-bundle.js")).status_code == 200
        for valid_header in ("Bearer first-secret", "bearer  second:secret"):
            assert (
                await client.get("/v1/model", headers={"Authorization": valid_header})
            ).is_success


async def test_byte_order_mark_is_ignored(client):
    async def post(path, document):
        response = await client.post(
            path, content=json.dumps(document).encode("utf-8-sig"), headers=JSON
        )
        return response.raise_for_status().json()

    decision = await post("/v1/decisions", DECISION)
    stored = await client.get(f"/v1/decisions/{decision['id']}")
    table = await post("/v1/score/table", {"columns": to_columns([APPLICATION])})
    assert table["columns"]["pd"] == [stored.json()["score"]["pd"]]
    assert (await post("/v1/outcomes", {"outcomes": []}))["errors"] == []


async def test_keyless_service_accepts_only_loopback_hosts(client):
    for host in ("localhost:8000", "LOCALHOST", "127.0.0.1:1", "[::1]:8000"):
        assert (await client.get("/v1/model", headers={"Host": host})).is_success
    for host in ("bank.example", "localhost.example", "127.0.0.1.example", "0.0.0.0", ""):
        for method, path in OPERATIONS:
            get_errors(await client.request(method, path, headers={"Host": host}), 421)


@pytest.mark.parametrize("auth_settings", [{"keys": KEYS}, {"behind_gateway": True}])
async def test_keys_or_gateway_allow_any_host(store, auth_settings):
    async with open_client(store, host="0.0.0.0", **auth_settings) as client:
        assert (await client.get("/v1/model", headers={"Host": "bank.example"})).is_success


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "bank.example"])
def test_non_loopback_bind_requires_authentication(store, host):
    with pytest.raises(SettingsError, match="PDSCORE_API_KEYS"):
        create_app(ServiceSettings(store=store.path, host=host, api_keys=""))


@pytest.mark.parametrize("keys", ["hush", "a:", ":hush", "a:hush,b:hush", "a:hush,", "a:hush x"])
def test_malformed_keys_fail_startup_without_leaking(store, keys):
    with pytest.raises(SettingsError, match="Entry") as exc_info:
        create_app(ServiceSettings(store=store.path, api_keys=keys))
    assert "hush" not in str(exc_info.value)


async def test_invalid_path_method_and_media_type_are_rejected(client):
    get_errors(await client.get("/v1/score/"), 404)
    for _, path in OPERATIONS:
        response = await client.delete(path)
        get_errors(response, 405)
        allowed = [{"get": "GET, HEAD", "post": "POST"}[m] for m, p in OPERATIONS if p == path]
        assert response.headers["allow"] == ", ".join(sorted(allowed))
    for path in POSTS:
        for headers in ({}, {"Content-Type": "text/plain"}):
            get_errors(await client.post(path, content="{}", headers=headers), 415)
        variant_headers = {"Content-Type": "Application/JSON; charset=utf-8"}
        get_errors(await client.post(path, content="{}", headers=variant_headers), 422)


async def test_oversized_body_is_rejected_with_or_without_content_length(client):
    async def generate_endless_body():
        while True:
            yield b" " * 2**20

    for path in POSTS:
        get_errors(await client.post(path, content=generate_endless_body(), headers=JSON), 413)
    body = json.dumps({"features": APPLICATION}).ljust(MAX_SINGLE_BYTES)
    assert (await client.post("/v1/score", content=body, headers=JSON)).is_success
    get_errors(await client.post("/v1/score", content=f"{body} ", headers=JSON), 413)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"null",
        b"[]",
        b"{",
        b"\xff\xfe{\0}\0",
        b'{"\\ud800": 1}',
        b'{"a": 1, "a": 1}',
        b"[" * 60_000,
        b'{"applications":' * 600 + b"1" + b"}" * 600,
        b'{"columns": {"income":' + b"[" * 5000 + b"]" * 5000 + b"}}",
        b"1" * 10_000,
    ],
    ids=len,
)
async def test_malformed_body_gets_422_on_every_route(client, body):
    for path in POSTS:
        assert get_errors(await client.post(path, content=body, headers=JSON))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/score/batch", '{"applications": [{},\n{"features": {"income" 1}}]}'),
        ("/v1/decisions/batch", '{"applications": [{},\n{"features": {"income" 1}}]}'),
        ("/v1/score/table", '{"columns": {"income": [1, 2],\n"home": ["own"]        "late": []}}'),
    ],
)
async def test_bulk_syntax_error_reports_position(client, path, body):
    response = await client.post(path, content=body, headers=JSON)
    assert "line 2 column 24" in response.json()["errors"][0]["message"]


async def test_request_id_is_echoed_if_valid_else_generated(client):
    async def fetch_request_id(request_id):
        return (await client.get("/healthz", headers={"X-Request-ID": request_id})).headers[
            "x-request-id"
        ]

    assert await fetch_request_id("trace-1") == "trace-1"
    assert len({await fetch_request_id('a "b"'), await fetch_request_id('a "b"'), 'a "b"'}) == 3


async def test_root_redirects_to_docs(client):
    assert "SwaggerUIBundle" in (await client.get("/", follow_redirects=True)).text


class Limit(BaseModel):
    amount: float
    note: str = "none"


@pytest.fixture
def app(store, monkeypatch):
    monkeypatch.setenv("PDSCORE_STORE", store.location)
    monkeypatch.setenv(
        "PDSCORE_API_KEYS", f"loans:secret,scorer:other score,prometheus:{METRICS_SECRET} metrics"
    )
    monkeypatch.setenv("PDSCORE_ACCESS_LOG", "false")
    return create_app()


@asynccontextmanager
async def open_app_client(app):
    transport, key = httpx.ASGITransport(app), {"Authorization": "Bearer secret"}
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=transport, base_url="http://localhost", headers=key) as client,
    ):
        yield client


async def test_added_middleware_receives_every_request(app):
    recorded = []

    @app.middleware("http")
    async def record_request(request, call_next):
        body = await request.body()
        response = await call_next(request)
        recorded.append((request.url.path, body, response.status_code))
        return response

    assert type(app) is FastAPI
    async with open_app_client(app) as client:
        responses = [await client.post("/v1/decisions", json=DECISION)]
        responses += [await client.post("/v1/score", auth=("no", "key"))]
        responses += [await client.post(path, json={}) for path in POSTS]
        responses += [await client.get("/v1/model"), await client.get("/nowhere")]
    assert recorded == [(r.url.path, r.request.content, r.status_code) for r in responses]
    assert [status for _, _, status in recorded] == [200, 401, *[422] * len(POSTS), 200, 404]


async def test_added_route_has_spec_metrics_and_authentication(app):
    router = APIRouter()

    @router.post("/limits/{name}")
    def set_limit(name: str, limit: Limit) -> str:
        return f"{name} {limit.amount}"

    app.include_router(router, prefix="/bank")
    async with open_app_client(app) as client:

        def post(amount=5, **options):
            return client.post("/bank/limits/cards", json={"amount": amount}, **options)

        assert (await post()).json() == "cards 5.0"
        assert get_errors(await post("much")) == {("amount", "invalid")}
        get_errors(await post(auth=("no", "key")), 401)
        get_errors(await post(headers={"Authorization": "Bearer other"}), 403)
        spec = (await client.get("/openapi.json")).json()
        metrics = await client.get(
            "/metrics", headers={"Authorization": f"Bearer {METRICS_SECRET}"}
        )
    assert spec == app.openapi()
    assert spec["paths"]["/bank/limits/{name}"]["post"]["security"] == [{"apiKey": []}]
    assert spec["components"]["schemas"]["Limit"]["required"] == ["amount"]
    for status in (200, 401):
        assert f'requests_total{{route="/bank/limits/{{name}}",status="{status}"}}' in metrics.text


async def test_added_route_can_raise_any_status(app):
    @app.get("/raises/{status}")
    def raise_status(status: int) -> None:
        raise HTTPException(status, "Told you.")

    async with open_app_client(app) as client:
        nonstandard, unmodified = await client.get("/raises/499"), await client.get("/raises/304")
    assert (nonstandard.status_code, nonstandard.json()["detail"]) == (499, "Told you.")
    assert (unmodified.status_code, unmodified.content) == (304, b"")


async def test_fast_path_matches_standard_routing(app):
    standard_app = create_app()
    standard_app.user_middleware = [
        entry for entry in standard_app.user_middleware if entry.cls is not FastPathMiddleware
    ]
    assert len(standard_app.user_middleware) == len(app.user_middleware) - 1
    row = {"features": APPLICATION}
    async with open_app_client(app) as first, open_app_client(standard_app) as second:
        for path, body in (
            ("/v1/score", row),
            ("/v1/score", {"features": {}}),
            ("/v1/score/batch", {"applications": [row, 7]}),
            ("/v1/score/table", {"columns": to_columns([APPLICATION])}),
            ("/v1/decisions", DECISION),
        ):
            headers = {"Idempotency-Key": "k"}
            fast_response, standard_response = [
                await client.post(path, json=body, headers=headers) for client in (first, second)
            ]
            assert (fast_response.status_code, fast_response.content) == (
                standard_response.status_code,
                standard_response.content,
            )
