"""The service as real processes on a real socket."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from pdscore.scoring.fields import CategoryField
from tests.models import APPLICATION, build_artifact, build_small_model, generate_applications
from tests.serving import run_cli, run_server, wait_until

SCORE = {"features": APPLICATION}
DECISION = SCORE | {"pricing": {"threshold": 0.01}}
CLOSE = {"Connection": "close"}


def is_port_closed(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx.URL(server.url).port)) != 0


@pytest.mark.system
def test_metrics_aggregate_workers_and_logs_omit_values_and_keys(store):
    with run_server(store, "--workers", 2, keys={"loans": "hush-hush"}) as server:
        server.wait_for_version(1, workers=2)
        unusual_request = DECISION | {"features": APPLICATION | {"region": "atlantis"}}
        with ThreadPoolExecutor(8) as pool:
            calls = [("/v1/score", SCORE)] * 100 + [("/v1/decisions", unusual_request)] * 20
            list(
                pool.map(
                    lambda entry: server.client.post(entry[0], json=entry[1], headers=CLOSE), calls
                )
            )
        rejected = server.client.post("/v1/score", json=unusual_request)
        server.client.get("/v1/decisions/atlantis?x=hush-hush")

        assert server.get_metric_samples("pdscore_requests_total", route="/v1/score") == [100, 1]
        assert server.get_metric_samples("pdscore_request_seconds_count", route="/v1/score") == [
            101
        ]
        assert server.get_metric_samples("pdscore_decisions_total", action="decline") == [20]
        assert server.get_metric_samples("pdscore_warnings_total", code="pooled_level") == [20]
        assert server.get_metric_samples("pdscore_refused_applications_total") == [1]
        assert server.get_metric_samples("pdscore_pd_bucket", le="0.04") == [0]
        assert server.get_metric_samples("pdscore_pd_bucket", le="0.08") == [120]

        id = rejected.headers["x-request-id"]
        [line] = wait_until(
            lambda: [entry for entry in server.read_logs() if entry.get("request_id") == id]
        )
        assert (line["caller"], line["route"], line["status"]) == ("loans", "/v1/score", 422)
        wait_until(lambda: any(entry.get("status") == 404 for entry in server.read_logs()))
        output = server.output.read_text() + server.scrape_metrics()
        assert "atlantis" not in output
        assert "hush-hush" not in output


@pytest.mark.parametrize("promotions", [2, 50])
@pytest.mark.system
def test_promotions_under_load_cause_no_errors_or_version_mismatch(store, promotions):
    rows = generate_applications(400)
    for number in range(promotions):
        store.save(build_artifact(build_small_model(baseline=-2.99 + number / 100)))
    scorers = {number: store.load(number).scorer for number in store.versions()}
    pds = {
        number: scorer.score(scorer.encode(rows)).pd.tolist() for number, scorer in scorers.items()
    }
    stop, seen_versions = threading.Event(), set()

    def send_requests(server, path, body):
        while not stop.is_set():
            response = server.client.post(path, json=body)
            assert response.status_code == 200, response.text
            payload = response.json()
            actual = [result["score"]["pd"] for result in payload.get("results", [payload])]
            assert actual == pds[payload["model"]["version"]][: len(actual)]
            seen_versions.add(payload["model"]["version"])

    scores = [{"features": row} for row in rows]
    decisions = [DECISION | score for score in scores]
    calls = [("/v1/score", scores[0]), ("/v1/decisions", decisions[0])] * 2
    calls += [("/v1/score/batch", {"applications": scores})]
    calls += [("/v1/decisions/batch", {"applications": decisions})]
    with run_server(store, "--workers", 2) as server, ThreadPoolExecutor(len(calls)) as pool:
        futures = [pool.submit(send_requests, server, *call) for call in calls]
        try:
            for number in store.versions():
                store.promote(number)
                server.wait_for_version(number, workers=2)
                wait_until(
                    lambda n=number: n in seen_versions or any(future.done() for future in futures)
                )
            store.rollback()
            server.wait_for_version(promotions, workers=2)
        finally:
            stop.set()
        for future in futures:
            future.result()
    assert seen_versions == set(pds)


@pytest.mark.system
def test_corrupted_champion_leaves_previous_version_serving(store):
    with run_server(store) as server:
        server.process.send_signal(signal.SIGSTOP)
        path = store.path / "2" / "model.json"
        store.save(build_artifact(build_small_model(baseline=-2)))
        store.promote(2)
        original_bytes = path.read_bytes()
        path.chmod(0o600)
        path.write_bytes(original_bytes.replace(b"-2.0", b"-1.0"))
        server.process.send_signal(signal.SIGCONT)

        wait_until(lambda: server.get_metric_samples("pdscore_model_stale") == [1])
        assert server.get_metric_samples("pdscore_model_load_failures_total") == [1]
        assert server.client.post("/v1/score", json=SCORE).json()["model"]["version"] == 1
        assert server.client.get("/readyz").status_code == 200
        [failure] = [line for line in server.read_logs() if line["event"] == "model_load_failed"]
        assert "Version 2" in failure["message"]
        path.write_bytes(original_bytes)
        server.wait_for_version(2)
        assert server.get_metric_samples("pdscore_model_stale") == [0]


@pytest.mark.system
def test_replaced_store_is_served_only_after_adopt(store):
    def fetch_model_sha256(server):
        return server.client.post("/v1/decisions", json=DECISION).json()["model"]["sha256"]

    with run_server(store) as server:
        old_sha256 = fetch_model_sha256(server)
        shutil.rmtree(store.path)
        new_sha256 = store.save(build_artifact(build_small_model(baseline=-2))).sha256
        wait_until(
            lambda: any("pdscore adopt" in entry.get("message", "") for entry in server.read_logs())
        )
        assert (fetch_model_sha256(server), server.get_metric_samples("pdscore_model_stale")) == (
            old_sha256,
            [1],
        )
    result = run_cli("serve", "--store", store.location, "--port", 0)
    assert (result.returncode, "pdscore adopt" in result.stderr) == (1, True)
    assert run_cli("adopt", "--store", store.location).returncode == 0
    with run_server(store) as server:
        assert fetch_model_sha256(server) == new_sha256


@pytest.mark.system
def test_retry_survives_breaking_promotion_and_pinned_service_ignores_it(store):
    fields = list(build_small_model().fields)
    fields[1] = CategoryField(name="home", levels=("mortgage", "own"))
    store.save(build_artifact(build_small_model(fields=tuple(fields))))
    key = {"Idempotency-Key": "once"}
    with run_server(store) as server, run_server(store, env={"PDSCORE_VERSION": "1"}) as pinned:
        first = server.client.post("/v1/decisions", json=DECISION, headers=key)
        store.promote(2, allow_breaking=True)
        server.wait_for_version(2)
        assert server.client.post("/v1/decisions", json=DECISION).status_code == 422
        retry = server.client.post("/v1/decisions", json=DECISION, headers=key)
        assert (retry.status_code, retry.content) == (200, first.content)
        assert server.client.get("/openapi.json").json()["info"]["x-model"]["version"] == 2
        assert pinned.client.get("/v1/model").json()["version"] == 1


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.system)])
def test_sigterm_closes_port_and_drains_requests(store, workers):
    body = json.dumps(DECISION).encode()
    head = (
        "POST /v1/decisions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with run_server(store, "--workers", workers) as server:
        server.wait_for_version(1, workers)
        with server.connect() as connection:
            connection.sendall(head.encode())
            assert b"100 Continue" in connection.recv(1000)
            server.process.terminate()
            wait_until(lambda: is_port_closed(server))
            connection.sendall(body)
            with connection.makefile("rb") as reply:
                payload = json.loads(reply.read().partition(b"\r\n\r\n")[2])
        assert server.process.wait(60) == 0
        assert server.read_logs()[-1]["route"] == "/v1/decisions"
    with run_server(store) as server:
        assert (
            server.client.get(f"/v1/decisions/{payload['id']}").json()["score"] == payload["score"]
        )


@pytest.mark.system
def test_workers_release_port_when_supervisor_is_killed(store):
    with run_server(store, "--workers", 2) as server:
        server.wait_for_version(1, workers=2)
        server.process.kill()
        try:
            wait_until(lambda: is_port_closed(server))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.process.pid, signal.SIGKILL)


def get_worker_pids(server):
    text = server.scrape_metrics()
    return {int(pid) for pid in re.findall(r'pdscore_model_version{worker="(\d+)"', text)}


@pytest.mark.system
def test_failed_worker_is_restarted_until_all_workers_fail(store):
    model_path = store.path / "1" / "model.json"
    original_bytes = model_path.read_bytes()
    model_path.chmod(0o600)
    with run_server(store, "--workers", 2) as server:
        server.wait_for_version(1, workers=2)
        model_path.write_bytes(b"")
        os.kill(get_worker_pids(server).pop(), signal.SIGKILL)
        wait_until(lambda: any(line["event"] == "worker_failed" for line in server.read_logs()))
        assert len(get_worker_pids(server)) == 1
        model_path.write_bytes(original_bytes)
        server.wait_for_version(1, workers=2)

        model_path.write_bytes(b"")
        for pid in get_worker_pids(server):
            os.kill(pid, signal.SIGKILL)
        assert server.process.wait(90) == 1
        assert "No worker could start" in server.output.read_text()
        assert is_port_closed(server)


@pytest.mark.system
def test_startup_failure_reports_cause(store, tmp_path):
    store.save(build_artifact(passes=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for options, variables, cause in (
            (["--store", tmp_path / "none"], {}, "pdscore train"),
            (["--port", listener.getsockname()[1]], {}, "--port"),
            (["--version", 2], {}, "Version 2 failed its checks"),
            (["--workers", 2], {"PDSCORE_VERSION": "2"}, "Version 2 failed its checks"),
            ([], {"PDSCORE_WORKERS": "many"}, "PDSCORE_WORKERS"),
        ):
            variables |= {"PDSCORE_STORE": store.location, "PDSCORE_PORT": "0"}
            result = run_cli("serve", *options, env=variables)
            assert (result.returncode, result.stdout, result.stderr[:7]) == (1, "", "Error: ")
            assert cause in result.stderr


def test_kubernetes_service_variables_are_ignored(store):
    links = {}
    for service in ("PDSCORE", "PDSCORE_LEDGER", "PDSCORE_STORE"):
        links[f"{service}_SERVICE_HOST"] = links[f"{service}_PORT_80_TCP_ADDR"] = "127.0.0.2"
        links[f"{service}_SERVICE_PORT"] = links[f"{service}_PORT_80_TCP_PORT"] = "80"
        links[f"{service}_PORT"] = links[f"{service}_PORT_80_TCP"] = "tcp://127.0.0.2:80"
    with run_server(store, port=None, env=links | {"PDSCORE_HOST": "127.0.0.87"}) as server:
        assert server.url == "http://127.0.0.87:8000"


def test_serving_imports_no_training_library():
    code = (
        "import sys, pdscore.cli.main, pdscore.service.server;"
        "print({'polars', 'scipy', 'sklearn', 'matplotlib', 'psycopg'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
