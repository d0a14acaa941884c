"""Starts each server on loopback, pinned to one core."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import ensure_peer_python

PEERS = Path(__file__).parent / "peers"
CANARY = "-canary"
"""The name suffix of a store's copy that has a canary."""
EARLIER = "earlier"
"""The name of the store that an earlier release trained."""
STORING_PEER = "FastAPI + ONNX + SQLite"
KEY = secrets.token_hex(16)
SERVER_CORE, LOAD_CORE, *_ = sorted(os.sched_getaffinity(0))

_SCOPES = "score decide explain"
_UVICORN = ["-m", "uvicorn", "--app-dir", PEERS, "--no-access-log", "--host", "127.0.0.1"]


@dataclass(frozen=True)
class Server:
    """One of pdscore's stores with options for `serve`, or else a peer."""

    name: str
    store: str | None = None
    options: tuple[str, ...] = ()
    canary: bool = False
    program: str | None = None
    """Another release of pdscore."""

    def build_command(self, directory: Path, port: int) -> list[object]:
        if self.store:
            pdscore = self.program or Path(sys.executable).with_name("pdscore")
            store = self.store + CANARY * self.canary
            return [pdscore, "serve", "--store", store, "--port", port, *self.options]
        if self.name == "MLServer":
            _configure_mlserver(directory, port)
            return [ensure_peer_python("mlserver").with_name("mlserver"), "start", "."]
        python = ensure_peer_python("serving")
        if self.name == "mosec":
            flags = ["--address", "127.0.0.1", "--port", port, "--log-level", "error"]
            return [python, PEERS / "mosec_app.py", *flags]
        if self.name == "constant":
            return [python, *_UVICORN, "--port", port, "--lifespan", "off", "constant_app:app"]
        module = "decision_app" if self.name == STORING_PEER else "onnx_app"
        return [python, *_UVICORN, "--port", port, f"{module}:app"]


@dataclass(frozen=True)
class RunningServer:
    url: str
    process: subprocess.Popen[bytes]
    started: float

    def read_cpu_seconds(self) -> float:
        """Return the total CPU time of the server's processes."""
        pids = subprocess.check_output(["ps", "-o", "pid=", "--sid", str(self.process.pid)])
        ticks = 0
        for pid in pids.decode().split():
            user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
            ticks += int(user) + int(system)
        return ticks / os.sysconf("SC_CLK_TCK")

    def measure_memory_mb(self) -> float:
        """Return the total resident memory of the server's processes."""
        listing = ["ps", "-o", "rss=", "--sid", str(self.process.pid)]
        return sum(map(int, subprocess.check_output(listing).split())) / 1024


def build_environment(*, is_earlier: bool) -> dict[str, str]:
    """Omit pdscore's settings, and for an earlier release a path that could import this one."""
    prefixes = ("PDSCORE_", "PYTHONPATH") if is_earlier else "PDSCORE_"
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


@contextmanager
def start_server(server: Server, directory: Path) -> Iterator[RunningServer]:
    port = _find_free_port()
    command = list(map(str, server.build_command(directory, port)))
    cores = f"{SERVER_CORE},{LOAD_CORE}" if "--workers" in command else str(SERVER_CORE)
    command = ["taskset", "-c", cores, *command]
    environment = build_environment(is_earlier=bool(server.program))
    environment |= {"PDSCORE_API_KEYS": f"benchmark:{KEY} {_SCOPES}", "ORT_DISABLE_TELEMETRY": "1"}
    with (directory / f"{server.name}.log").open("wb") as log:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield RunningServer(f"http://127.0.0.1:{port}", process, started)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _configure_mlserver(directory: Path, port: int) -> None:
    ports = {"http_port": port, "grpc_port": _find_free_port(), "metrics_port": _find_free_port()}
    settings = {"host": "127.0.0.1", "debug": False, "parallel_workers": 0, **ports}
    model = {
        "name": "pd",
        "implementation": "mlserver_sklearn.SKLearnModel",
        "parameters": {"uri": "model.joblib"},
    }
    (directory / "settings.json").write_text(json.dumps(settings))
    (directory / "model-settings.json").write_text(json.dumps(model))


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
