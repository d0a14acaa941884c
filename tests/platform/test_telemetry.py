"""Exported spans, logs and metrics."""

import json
import logging
import socket
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import httpx
import numpy as np
import pytest
from fastapi import Response
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client import CollectorRegistry, Histogram
from prometheus_client.parser import text_string_to_metric_families

from pdscore.service import create_app
from pdscore.service.metrics import ServiceMetrics
from pdscore.service.settings import ServiceSettings
from tests.models import APPLICATION
from tests.serving import TIMEOUT_SECONDS, open_client, run_server, run_stub_server, wait_until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
PRIVATE_VALUE = "atlantis"
SCORE = {"features": APPLICATION | {"region": PRIVATE_VALUE}}
DECISION = SCORE | {"application_id": PRIVATE_VALUE, "pricing": {"threshold": 0.01}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@contextmanager
def run_collector():
    """Run an OTLP endpoint on loopback. Yield its environment variables and received bodies."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with run_stub_server(Handler) as url:
        yield {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "NO_PROXY": "127.0.0.1"}, bodies


def get_attributes(message):
    return {
        attribute.key: attribute.value.string_value or attribute.value.int_value
        for attribute in message.attributes
    }


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.system)])
def test_spans_continue_caller_trace_and_omit_applicant_values(store, workers):
    with (
        run_collector() as (variables, bodies),
        run_server(store, "--workers", workers, keys={"web": "hush"}, env=variables) as server,
    ):
        response = server.client.post("/v1/decisions", json=DECISION, headers=TRACEPARENT)
        id, request_id = response.json()["id"], response.headers["x-request-id"]
        stored = server.client.get(f"/v1/decisions/{id}").json()
        server.client.post("/v1/score", json=SCORE)
        server.client.post("/v1/score/batch", json={PRIVATE_VALUE: PRIVATE_VALUE})
        server.client.get(f"/v1/decisions?application_id={PRIVATE_VALUE}")
        server.client.get(f"/{PRIVATE_VALUE}", headers={"baggage": f"name={PRIVATE_VALUE}"})
        [line] = wait_until(
            lambda: [entry for entry in server.read_logs() if entry.get("request_id") == request_id]
        )

    assert (stored["request_id"], stored["trace_id"]) == (request_id, TRACE)
    assert (line["decision_id"], line["trace_id"]) == (id, TRACE)
    assert not [body for body in bodies if PRIVATE_VALUE.encode() in body or b"hush" in body]
    batches = [ExportTraceServiceRequest.FromString(body).resource_spans[0] for body in bodies]
    assert {get_attributes(batch.resource)["service.name"] for batch in batches} == {"pdscore"}
    spans = {span.name: span for batch in batches for span in batch.scope_spans[0].spans}
    assert {
        name: get_attributes(span).get("http.response.status_code") for name, span in spans.items()
    } == {
        "GET /healthz": 200,
        "POST /v1/decisions": 200,
        "ledger commit": None,
        "GET /v1/decisions/{id}": 200,
        "POST /v1/score": 200,
        "POST /v1/score/batch": 422,
        "GET /v1/decisions": 200,
        "GET other": 404,
    }
    request, commit = spans["POST /v1/decisions"], spans["ledger commit"]
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, PARENT)
    assert (commit.trace_id, commit.parent_span_id) == (request.trace_id, request.span_id)
    assert get_attributes(request)["pdscore.decision_id"] == id
    assert get_attributes(request)["url.scheme"] == "http"
    assert "error.type" not in get_attributes(spans["POST /v1/score/batch"])
    assert spans["POST /v1/score"].trace_id.hex() != TRACE


@pytest.mark.parametrize(
    ("settings", "events"),
    [
        ({"OTEL_SDK_DISABLED": "true"}, []),
        pytest.param(
            {"OTEL_TRACES_EXPORTER": "absent"}, ["tracing_unavailable"], marks=pytest.mark.system
        ),
    ],
)
def test_decision_stores_trace_id_when_tracing_is_disabled(store, settings, events):
    with (
        run_collector() as (variables, bodies),
        run_server(store, env=variables | settings) as server,
    ):
        id = server.client.post("/v1/decisions", json=DECISION, headers=TRACEPARENT).json()["id"]
        assert server.client.get(f"/v1/decisions/{id}").json()["trace_id"] == TRACE
        assert [line["event"] for line in server.read_logs() if line["level"] != "info"] == events
    assert not bodies


@pytest.mark.anyio
async def test_only_valid_traceparent_is_stored(store):
    valid = [f"00-{TRACE}-{PARENT}-00", f"01-{TRACE}-{PARENT}-01", f"01-{TRACE}-{PARENT}-01-extra"]
    invalid = [
        f"ff-{TRACE}-{PARENT}-01",
        f"00-{'0' * 32}-{PARENT}-01",
        f"00-{TRACE}-{'0' * 16}-01",
        f"00-{TRACE}-",
        f"00-{TRACE}-{PARENT}",
        f"00-{TRACE}-{PARENT}-01-",
        f"00-{TRACE}-{PARENT.upper()}-01",
        f"01-{TRACE}-{PARENT}-01extra",
    ]
    async with open_client(store) as client:
        for header in valid + invalid:
            headers = {"traceparent": header}
            response = await client.post("/v1/decisions", json=DECISION, headers=headers)
            stored = (await client.get(f"/v1/decisions/{response.json()['id']}")).json()
            assert stored.get("trace_id") == (TRACE if header in valid else None), header


@pytest.mark.anyio
async def test_server_error_span_has_error_type(store, monkeypatch):
    with run_collector() as (variables, bodies):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        app = create_app(ServiceSettings(store=store.location))
        app.add_api_route("/unavailable", lambda: Response(status_code=503))
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        async with (
            app.router.lifespan_context(app),
            httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client,
        ):
            await client.get("http://localhost/unavailable")
        wait_until(lambda: bodies)
    [batch] = ExportTraceServiceRequest.FromString(bodies[0]).resource_spans
    assert get_attributes(batch.scope_spans[0].spans[0])["error.type"] == "503"


@pytest.mark.system
@pytest.mark.parametrize("workers", [1, 2])
def test_unresponsive_collector_does_not_block_shutdown(store, workers):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{listener.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600",
            "NO_PROXY": "127.0.0.1",
        }
        with run_server(store, "--workers", workers, env=variables) as server:
            server.process.terminate()
            assert server.process.wait(TIMEOUT_SECONDS) == 0
            assert "spans_dropped" in [line["event"] for line in server.read_logs()]


@pytest.mark.anyio
async def test_host_log_handler_receives_access_records(store, caplog):
    with caplog.at_level(logging.INFO, "pdscore"):
        async with open_client(store, access_log=True) as client:
            for _ in range(3):
                await client.post("/v1/score", json=SCORE)
    lines = [
        json.loads(record.getMessage())
        for record in caplog.records
        if record.name == "pdscore.access"
    ]
    assert [(line["route"], line["status"]) for line in lines] == [("/v1/score", 200)] * 3
    assert PRIVATE_VALUE not in caplog.text


@pytest.mark.anyio
async def test_pd_histogram_matches_prometheus_client():
    metrics, registry = ServiceMetrics(), CollectorRegistry()
    bounds = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64)
    reference = Histogram("pdscore_pd", "", ["version"], buckets=bounds, registry=registry)
    for version, pds in ((1, np.random.default_rng(0).random(300) ** 4), (2, bounds), (1, [])):
        metrics.observe_scores(version, pds, [], 0)
        for pd in pds:
            reference.labels(version).observe(pd)

    def get_sample_values(families):
        samples = [
            sample
            for family in families
            if family.name == "pdscore_pd"
            for sample in family.samples
        ]
        selected = [sample for sample in samples if not sample.name.endswith("_created")]
        return {(sample.name, *sorted(sample.labels.items())): sample.value for sample in selected}

    actual = text_string_to_metric_families((await metrics.render()).decode())
    assert get_sample_values(actual) == pytest.approx(get_sample_values(registry.collect()))
