"""Two replicas that share a bucket and a database, as real processes."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from pdscore.model_store import Store
from pdscore.training.data.synthetic import DATE, ID, TARGET, synthetic_book
from tests.minio import start_minio
from tests.models import APPLICATION, build_artifact, build_small_model
from tests.platform.manifests import get_service_container
from tests.postgres import start_postgres
from tests.serving import run_cli, run_server, wait_until

pytestmark = pytest.mark.system

SCORE = {"features": APPLICATION}
DECISION = SCORE | {"pricing": {"threshold": 0.1}}


@pytest.fixture
def minio(monkeypatch):
    with start_minio() as server:
        server.use(monkeypatch)
        yield server


@contextmanager
def send_continuous_requests(replicas, paths):
    """Request each of `paths` on each replica until exit. Yield a list of (path, status)."""
    stop, statuses = threading.Event(), []

    def poll_path(server, path):
        while not stop.wait(0.01):
            body = {"/v1/score": SCORE, "/v1/decisions": DECISION}.get(path)
            response = server.client.request("POST" if body else "GET", path, json=body)
            statuses.append((path, response.status_code))

    with ThreadPoolExecutor(len(replicas) * len(paths)) as pool:
        futures = [pool.submit(poll_path, server, path) for server in replicas for path in paths]
        try:
            yield statuses
        finally:
            stop.set()
        for future in futures:
            future.result()


def test_replicas_follow_promotion_and_survive_bucket_and_database_outages(minio):
    store = Store(minio.create_store_url())
    for baseline in (-3, -2):
        store.save(build_artifact(build_small_model(baseline=baseline)))
    paths = [
        "/v1/score",
        "/v1/decisions",
        get_service_container()["readinessProbe"]["httpGet"]["path"],
    ]

    def wait_for_replicas(condition):
        wait_until(lambda: all(map(condition, replicas)))

    def fetch_deciding_version(server):
        response = server.client.post("/v1/decisions", json=DECISION)
        statuses.append(("/v1/decisions", response.status_code))
        return response.is_success and response.json()["model"]["version"]

    with start_postgres() as postgres:
        environment = {
            "PDSCORE_STORE": store.location,
            "PDSCORE_LEDGER": postgres.create_database(),
        }
        with (
            run_server(store, env=environment) as first_replica,
            run_server(store, env=environment) as second_replica,
            send_continuous_requests(
                replicas := (first_replica, second_replica), paths
            ) as statuses,
        ):
            assert run_cli("promote", 2, env=environment).returncode == 0
            wait_for_replicas(lambda server: fetch_deciding_version(server) == 2)
            first_replica.client.get("/v1/monitoring").raise_for_status()

            minio.stop()
            wait_for_replicas(
                lambda server: server.get_metric_samples("pdscore_model_stale") == [1]
            )
            assert [fetch_deciding_version(server) for server in replicas] == [2, 2]
            id = first_replica.client.post("/v1/decisions", json=DECISION).json()["id"]
            second_replica.client.get(f"/v1/decisions/{id}").raise_for_status()
            outcome = {"id": id, "outcome": "repaid", "date": str(datetime.now(UTC).date())}
            second_replica.client.post(
                "/v1/outcomes", json={"outcomes": [outcome]}
            ).raise_for_status()
            assert "Cannot read the store" in run_cli("rollback", env=environment).stderr
            minio.start()
            assert run_cli("rollback", env=environment).returncode == 0
            wait_for_replicas(lambda server: fetch_deciding_version(server) == 1)
            wait_for_replicas(
                lambda server: server.get_metric_samples("pdscore_model_stale") == [0]
            )
            assert {status for _, status in statuses} == {200}

            postgres.stop()
            wait_for_replicas(lambda server: server.client.get("/readyz").status_code == 503)
            wait_for_replicas(lambda server: not fetch_deciding_version(server))
            store.promote(2)
            wait_for_replicas(
                lambda server: server.get_metric_samples("pdscore_model_version") == [2]
            )
            postgres.start()
            wait_for_replicas(lambda server: fetch_deciding_version(server) == 2)

        counts = Counter(statuses)
        assert {key for key in counts if key[1] != 200} == {("/v1/decisions", 503)}
        replayed = run_cli("replay", "--json", env=environment)
        assert replayed.returncode == 0, replayed.stderr
        # A decision may be committed but get 503, if the outage lost the acknowledgement.
        assert json.loads(replayed.stdout)["decisions"] >= counts["/v1/decisions", 200]


def test_concurrent_trainings_get_distinct_versions(minio, tmp_path):
    url = minio.create_store_url()
    synthetic_book(4000).frame.write_csv(tmp_path / "loans.csv")
    command = ["train", tmp_path / "loans.csv", "--target", TARGET, "--id", ID, "--date", DATE]
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(lambda seed: run_cli(*command, "--store", url, "--seed", seed), (1, 2))
        assert [(run.returncode, url in run.stdout) for run in runs] == [(0, True)] * 2
    store = Store(url)
    assert sorted(store.load(number).provenance.seed for number in store.versions()) == [1, 2]
    assert [change.version for change in store.history()] == [1]

    result = run_cli("serve", "--store", url, "--port", 0)
    assert (result.returncode, "--ledger" in result.stderr) == (1, True)
