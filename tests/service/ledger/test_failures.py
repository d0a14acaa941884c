"""Fault injection against real server processes under load."""

import os
import resource
import signal

import pytest

from pdscore.service.ledger import Ledger, locate
from pdscore.service.ledger.replay import replay_decisions
from tests.models import APPLICATION
from tests.postgres import PASSWORD, start_postgres
from tests.service.ledger.helpers import build_request, read_column
from tests.service.ledger.load import Load
from tests.serving import run_server, wait_until

pytestmark = pytest.mark.system


def assert_only_decisions_fail(server):
    response = server.client.post("/v1/decisions", json=build_request())
    assert response.status_code == 503
    assert response.headers["content-type"] == "application/problem+json"
    assert server.client.get("/readyz").status_code == 503
    assert server.client.post("/v1/score", json={"features": APPLICATION}).status_code == 200


def wait_until_ready(server):
    wait_until(lambda: server.client.get("/readyz").status_code == 200)


def test_acknowledged_decisions_survive_20_kills(store, ledger):
    load = Load()
    for iteration in range(21):
        workers = 2 if iteration % 5 == 4 else 1
        with run_server(store, "--ledger", ledger.location.url, "--workers", workers) as server:
            load.resend_failed(server.url)
            if iteration < 20:
                with load.run_clients(server.url):
                    load.wait_for_responses(50 + 7 * iteration)
                    server.kill()
    assert load.statuses.keys() == {200, None}
    load.assert_stored(ledger)
    assert replay_decisions(ledger, store).same == len(read_column(ledger))


def test_replicas_survive_database_restart(store):
    load = Load()
    with start_postgres() as postgres:
        url = postgres.create_database()
        with (
            run_server(store, "--ledger", url) as first,
            run_server(store, "--ledger", url) as second,
        ):
            with load.run_clients(first.url, second.url):
                load.wait_for_responses(200)
                postgres.stop()
                load.wait_for_responses(50, 503)
                for server in (first, second):
                    assert_only_decisions_fail(server)
                assert first.client.get("/v1/monitoring").status_code == 503
                postgres.start()
                for server in (first, second):
                    wait_until_ready(server)
                load.wait_for_responses(200)
            load.resend_failed(second.url)
            assert load.statuses.keys() == {200, 503}

            # A restart between two requests fails neither of them.
            postgres.stop()
            postgres.start()
            assert first.client.post("/v1/decisions", json=build_request()).status_code == 200
            assert PASSWORD not in first.output.read_text()
        with Ledger(locate(url, store.path)) as ledger:
            load.assert_stored(ledger)


def test_hung_database_returns_503_until_resumed(store, postgres):
    url = postgres.create_database()
    with run_server(store, "--ledger", url) as server, Ledger(locate(url, store.path)) as ledger:
        wait_until_ready(server)
        backend_filter = "WHERE datname = current_database() AND pid <> pg_backend_pid()"
        backends = read_column(
            ledger, "pid", f"pg_stat_activity {backend_filter} AND query = 'COMMIT'"
        )
        os.kill(backends[-1], signal.SIGSTOP)
        try:
            assert_only_decisions_fail(server)
        finally:
            os.kill(backends[-1], signal.SIGCONT)
        wait_until_ready(server)


def test_disk_write_failure_returns_503_until_recovered(store):
    load = Load()
    with run_server(store, "--no-access-log") as server:
        with load.run_clients(server.url):
            load.wait_for_responses(200)
            original_limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, original_limits[1]))
            load.wait_for_responses(50, 503)
            assert_only_decisions_fail(server)
            resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, original_limits)
            wait_until_ready(server)
            load.wait_for_responses(200)
        load.resend_failed(server.url)
        assert "disk I/O error" in server.output.read_text()
        assert "The ledger is back" in server.output.read_text()
    assert load.statuses.keys() == {200, 503}
    with Ledger(locate(None, store.path)) as ledger:
        load.assert_stored(ledger)
        assert read_column(ledger, "*", "pragma_integrity_check") == ["ok"]
