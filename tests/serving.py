"""The service for tests: a real `pdscore serve` on a free loopback port, or an app in process."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from http.server import HTTPServer
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from pdscore.service.app import create_app
from pdscore.service.settings import ServiceSettings

TIMEOUT_SECONDS = 90
METRICS_SECRET = "scraper-token"
METRICS_KEY = {"test-scraper": f"{METRICS_SECRET} metrics"}
PROGRAM = (sys.executable, "-m", "pdscore.cli")


def wait_until(condition, seconds=TIMEOUT_SECONDS):
    """Poll `condition` for up to `seconds`, and return its first truthy value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {seconds} s"
        time.sleep(0.02)
    return value


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    client: httpx.Client
    """Sends the first of the server's keys, if it has any."""
    output: Path
    """The file that captures stdout and stderr."""

    def read_logs(self):
        lines = self.output.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def scrape_metrics(self):
        headers = {"Connection": "close", "Authorization": f"Bearer {METRICS_SECRET}"}
        return self.client.get("/metrics", headers=headers).raise_for_status().text

    def get_metric_samples(self, name, **labels):
        """Return the values of the series of metric `name` that have `labels`."""
        text = self.scrape_metrics()
        samples = (
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        )
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    def wait_for_version(self, number, workers=1):
        wait_until(lambda: self.get_metric_samples("pdscore_model_version") == [number] * workers)

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), TIMEOUT_SECONDS)

    def kill(self):
        """Send SIGKILL to the server and its workers."""
        _kill_process_group(self.process)


@contextmanager
def run_server(store, *options, keys=None, port=0, env=None, program=PROGRAM, **popen_options):
    """Serve a `Store` or its path. `keys` maps callers to secrets, each with any scopes.

    `METRICS_KEY` is added to any `keys`, for `Server.scrape_metrics`.
    """
    keys = keys and keys | METRICS_KEY
    command = [*program, "serve"]
    command += [] if port is None else ["--port", str(port)]
    command += ["--store", str(getattr(store, "location", store)), *map(str, options)]
    environment = _build_environment({"PDSCORE_API_KEYS": _format_api_keys(keys), **(env or {})})
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory) / "output"
        environment["TMPDIR"] = directory  # So that a killed server leaves nothing behind.
        with output.open("ab") as file:
            process = subprocess.Popen(
                command,
                stdout=file,
                stderr=file,
                env=environment,
                start_new_session=True,
                **popen_options,
            )

        def find_url():
            assert process.poll() is None, output.read_text()
            return re.search(r"at (http://\S+) ", output.read_text())

        try:
            url = wait_until(find_url)[1]
            with httpx.Client(
                base_url=url,
                headers=_build_auth_headers(keys),
                timeout=TIMEOUT_SECONDS,
                trust_env=False,
                verify=False,
            ) as client:
                client.get("/healthz").raise_for_status()
                yield Server(url, process, client, output)
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(TIMEOUT_SECONDS)
            _kill_process_group(process)


@asynccontextmanager
async def open_client(store, *, keys=None, clock=time.time, **settings):
    """Yield an `httpx.AsyncClient` for the in-process app, which starts faster than a server."""
    defaults = {"store": store.location, "api_keys": _format_api_keys(keys), "access_log": False}
    app = create_app(ServiceSettings(**defaults | settings), clock=clock)
    transport = httpx.ASGITransport(app)
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(
            transport=transport, base_url="http://localhost", headers=_build_auth_headers(keys)
        ) as client,
    ):
        yield client


@contextmanager
def run_stub_server(handler):
    """Serve `handler` on a free loopback port, and yield the URL."""
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def run_cli(*arguments, env=None):
    """Run a command to completion, with only the PDSCORE_* variables in `env`."""
    command = [*PROGRAM, *map(str, arguments)]
    return subprocess.run(
        command,
        env=_build_environment(env),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


def _build_environment(overrides):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PDSCORE_", "OTEL_"))}
    return inherited | (overrides or {})


def _kill_process_group(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _format_api_keys(keys):
    return ",".join(f"{caller}:{secret}" for caller, secret in (keys or {}).items())


def _build_auth_headers(keys):
    return {"Authorization": f"Bearer {next(iter(keys.values())).split()[0]}"} if keys else {}
