"""The steps of "Changing fields" in docs/reference/contract.md, on two replicas under load."""

import json
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.models import build_artifact, generate_applications
from tests.service.test_canary import build_model_with_age
from tests.serving import run_cli, run_server, wait_until

KEYS = {"web": "web-secret", "broker": "broker-secret"}
ROWS = generate_applications(500)


class Callers:
    """Callers that continuously send each application to both replicas."""

    def __init__(self, servers):
        self.servers = servers
        self.migrated = set()
        self.step = None
        self.stop = threading.Event()
        self.pairs = defaultdict(list)
        """By step and caller: the two versions that scored each application."""

    def call(self, caller, thread):
        headers = {"Authorization": f"Bearer {KEYS[caller]}"}
        decision_count = 0
        with httpx.Client(headers=headers, timeout=60, trust_env=False) as client:
            while not self.stop.is_set():
                step, number = self.step, decision_count // 2
                age = {"age": 20 + number % 60} if caller in self.migrated else {}
                request = {
                    "application_id": f"{caller}-{thread}-{number}",
                    "features": ROWS[number % len(ROWS)] | age,
                    "pricing": {"threshold": 0.06},
                }
                responses = [
                    client.post(f"{s.url}/v1/decisions", json=request) for s in self.servers
                ]
                pair = [
                    response.raise_for_status().json()["model"]["version"] for response in responses
                ]
                decision_count += 2
                if step == self.step:
                    self.pairs[step, caller].append(tuple(pair))
        return decision_count


@pytest.mark.system
def test_adding_and_rolling_back_field_fails_no_request(store):
    def run_command(*arguments):
        result = run_cli(*arguments, "--store", store.location)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def apply_deployment(command_line, champion, canary=None, fraction=None):
        def get_deployment(server):
            model = server.client.get("/v1/model").json()
            canary_info = model["canary"] or {}
            return (model["version"], canary_info.get("version"), canary_info.get("share"))

        run_command(*command_line.split())
        wait_until(
            lambda: all(get_deployment(s) == (champion, canary, fraction) for s in callers.servers)
        )

    def collect_version_pairs(step):
        """Return each caller's set of version pairs after `step` has taken effect."""
        callers.step = step
        wait_until(
            lambda: (
                any(job.done() for job in jobs)
                or all(len(callers.pairs[step, caller]) >= 40 for caller in KEYS)
            )
        )
        callers.step = None
        assert [job.result() for job in jobs if job.done()] == []
        return [set(callers.pairs[step, caller]) for caller in KEYS]

    old, new = {(1, 1)}, {(2, 2)}
    with run_server(store, keys=KEYS) as first, run_server(store, keys=KEYS) as second:
        callers = Callers([first, second])
        with ThreadPoolExecutor(4) as pool:
            jobs = [pool.submit(callers.call, name, n) for name in KEYS for n in range(2)]
            try:
                store.save(build_artifact(build_model_with_age()))
                apply_deployment("canary 2 --share 0", 1, 2, 0)
                callers.migrated.add("web")
                assert collect_version_pairs("shadow") == [old, old]
                apply_deployment("canary 2 --share 0.5", 1, 2, 0.5)
                assert collect_version_pairs("one caller has moved") == [old | new, old]
                missing_field_metric = (
                    'pdscore_canary_missing_fields_total{caller="broker",field="age"}'
                )
                assert missing_field_metric in first.scrape_metrics()
                callers.migrated.add("broker")
                assert collect_version_pairs("both have moved") == [old | new, old | new]
                apply_deployment("promote 2 --allow-breaking", 2)
                assert collect_version_pairs("promoted") == [new, new]
                apply_deployment("rollback", 1)
                assert collect_version_pairs("rolled back") == [old, old]
            finally:
                callers.stop.set()
        decision_count = sum(job.result() for job in jobs)
    replayed = json.loads(run_command("replay", "--json"))
    assert (replayed["decisions"], replayed["same"]) == (decision_count, decision_count)
