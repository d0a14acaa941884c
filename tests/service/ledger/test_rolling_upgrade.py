"""Replace 0.2.0 replicas one at a time, under load, on PostgreSQL."""

import json
import shutil
import site
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.postgres import execute_sql
from tests.serving import TIMEOUT_SECONDS, run_cli, run_server, wait_until

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[3]
FROZEN = ROOT / "tests" / "frozen" / "0.2.0"
RELEASE_COMMIT = "f52ca96"
CLIENT_COUNT = 4
LOANS_PER_STAGE = 30


@pytest.fixture
def released_program(tmp_path):
    """Install the release into a virtual environment that borrows this one's dependencies."""
    archive, environment = tmp_path / "release.tar", tmp_path / "venv"
    python = environment / "bin" / "python"
    for command in (
        ["git", "archive", "--prefix", "pdscore/", "--output", archive, RELEASE_COMMIT],
        [sys.executable, "-m", "venv", environment],
        [python, "-I", "-m", "pip", "install", "--quiet", "--no-deps", archive],
    ):
        subprocess.run(command, cwd=ROOT, check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    locate_module = [python, "-I", "-c", "import pdscore.service as m; print(m.__file__)"]
    assert subprocess.check_output(locate_module, text=True).startswith(str(packages))
    return python, "-I", "-m", "pdscore.cli"


class Traffic:
    """Clients that each send a loan's requests to alternate replicas."""

    def __init__(self, replicas):
        self.replicas = replicas
        self.decision_ids = []
        self.stopped = threading.Event()
        self._locks = [threading.Lock() for _ in range(CLIENT_COUNT)]
        self._body = json.loads((FROZEN / "expected.json").read_text())["calls"][0]["body"]

    def run_client(self, index):
        loan_count = 0
        while not self.stopped.wait(0.001):
            loan_count += 1
            with self._locks[index]:
                first, second = self.replicas[:: 1 if loan_count % 2 else -1]
                self._send_loan(f"L-{index}-{loan_count}", first.client, second.client)

    def set_replicas(self, replicas):
        """Route to `replicas`, and wait for requests in flight, as a load balancer does."""
        self.replicas = replicas
        for lock in self._locks:
            with lock:
                pass

    def _send_loan(self, key, first, second):
        body, headers = self._body | {"application_id": key}, {"Idempotency-Key": key}
        response, retry = (
            client.post("/v1/decisions", json=body, headers=headers).raise_for_status()
            for client in (first, second)
        )
        assert retry.content == response.content
        decision_id = response.json()["id"]
        today = datetime.now(UTC).date().isoformat()
        report = {"outcomes": [{"id": decision_id, "outcome": "default", "date": today}]}
        for client in (second, first):
            assert not client.post("/v1/outcomes", json=report).raise_for_status().json()["errors"]
        assert first.get(f"/v1/decisions/{decision_id}").json()["outcome"] == "default"
        self.decision_ids.append(decision_id)


def test_rolling_upgrade_loses_no_request(released_program, postgres, tmp_path):
    store, url = shutil.copytree(FROZEN / "models", tmp_path / "models"), postgres.create_database()
    with ExitStack() as stack:

        def start_replica(**options):
            return stack.enter_context(run_server(store, "--ledger", url, **options))

        def wait_for_loans():
            target = len(traffic.decision_ids) + LOANS_PER_STAGE
            wait_until(
                lambda: len(traffic.decision_ids) >= target or any(c.done() for c in clients)
            )

        traffic = Traffic([start_replica(program=released_program) for _ in range(2)])
        assert execute_sql(url, "SELECT to_regclass('purges')") == [(None,)]
        with ThreadPoolExecutor(CLIENT_COUNT) as pool:
            clients = [pool.submit(traffic.run_client, index) for index in range(CLIENT_COUNT)]
            try:
                for _ in range(2):
                    wait_for_loans()
                    retired, remaining = traffic.replicas
                    traffic.set_replicas([remaining, start_replica()])
                    retired.process.terminate()
                    retired.process.wait(TIMEOUT_SECONDS)
                wait_for_loans()
            finally:
                traffic.stopped.set()
        for client in clients:
            client.result()
    stored = execute_sql(
        url, "SELECT id, outcome FROM decisions LEFT JOIN outcomes ON decision = number"
    )
    assert sorted(stored) == sorted((id, "default") for id in traffic.decision_ids)
    assert execute_sql(url, "SELECT count(*) FROM purges") == [(0,)]
    replay = run_cli("replay", "--store", store, "--ledger", url, "--json")
    assert json.loads(replay.stdout)["same"] == len(stored)
