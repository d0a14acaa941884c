"""Verifies a case's responses, and measures its throughput and latency with wrk."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import polars as pl

from benchmarks.serving.cases import Case, RequestFormat
from benchmarks.serving.datasets import Dataset
from benchmarks.serving.servers import KEY, LOAD_CORE, RunningServer

_AUTHORIZATION = {"Authorization": f"Bearer {KEY}"}
_MAX_BODIES = 500
_START_TIMEOUT_SECONDS = 60


class Timing(NamedTuple):
    rows_per_second: float
    p50_ms: float
    p99_ms: float
    cpu_us_per_row: float


class Load:
    def __init__(self, case: Case, dataset: Dataset, directory: Path, client: httpx.Client) -> None:
        self.case = case
        self._client = client
        rows = case.request_format.rows
        slices = list(dataset.applications.iter_slices(rows))[:_MAX_BODIES]
        self._bodies = list(map(case.request_format.encode, slices))
        self._pds = dataset.pds if case.server.store else np.load(directory / "pds.npy")
        self._file = directory / f"{id(self)}.bodies"
        self._write_requests(self._bodies)
        if case.background:
            repeated = pl.concat(
                [dataset.applications] * (case.background.rows // len(dataset.pds) + 1)
            )
            self._background_body = case.background.encode(repeated[: case.background.rows])

    def wait_until_ready(self, server: RunningServer) -> float:
        """Poll `server` until it responds, and return the seconds since its process started."""
        while (waited := time.perf_counter() - server.started) < _START_TIMEOUT_SECONDS:
            try:
                self._post(server, self.case.request_format, self._bodies[0])
                return time.perf_counter() - server.started
            except (httpx.TransportError, _UnexpectedStatusError):
                time.sleep(0.003)
        raise RuntimeError(f"{self.case.server.name} did not respond within {waited:.0f} s")

    def verify(self, server: RunningServer) -> None:
        """Check PDs exactly for pdscore, and to a tolerance for peers (ONNX uses float32)."""
        request_format = self.case.request_format
        responses = [self._post(server, request_format, body) for body in self._bodies]
        if self.case.is_lookup:
            paths = [f"{request_format.path}/{json.loads(text)['id']}" for text in responses]
            self._write_requests([path.encode() for path in paths])
            responses = [
                self._client.get(server.url + path, headers=_AUTHORIZATION).content
                for path in paths
            ]
        if request_format.pds:
            pds = [pd for response in responses for pd in request_format.pds(response)]
            assert len(pds) == len(responses) * request_format.rows
            tolerance = 0 if self.case.server.store else 1e-4
            np.testing.assert_allclose(pds, self._pds[: len(pds)], rtol=0, atol=tolerance)

    def measure(self, server: RunningServer, seconds: int) -> Timing:
        case, request_format = self.case, self.case.request_format
        command = ["taskset", "-c", LOAD_CORE, "wrk", "-t1", f"-c{case.connections}"]
        command += [f"-d{seconds}", "--timeout", "20", "-s", Path(__file__).with_name("load.lua")]
        command += [
            server.url + request_format.path,
            "--",
            self._file,
            request_format.media_type,
            KEY,
            "GET" if case.is_lookup else "POST",
        ]
        before = server.read_cpu_seconds()
        with ThreadPoolExecutor() as pool:
            wrk = pool.submit(subprocess.check_output, list(map(str, command)))
            while case.background and not wrk.done():
                self._post(server, case.background, self._background_body)
        response_count, duration_us, rejected, failed, p50, p99 = map(
            float, wrk.result().split()[-6:]
        )
        if failed or rejected != (0 if request_format.status == 200 else response_count):
            raise RuntimeError(f"{case.name}: {failed:.0f} failed and {rejected:.0f} were rejected")
        rows, cpu_seconds = response_count * request_format.rows, server.read_cpu_seconds() - before
        # wrk leaves requests in progress, which would take the core from the next case.
        self._post(server, request_format, self._bodies[0])
        return Timing(rows / duration_us * 1e6, p50 / 1e3, p99 / 1e3, cpu_seconds / rows * 1e6)

    def _write_requests(self, items: list[bytes]) -> None:
        """Write the bodies or paths that `load.lua` sends."""
        self._file.write_bytes(b"".join(b"%d\n%b" % (len(item), item) for item in items))

    def _post(self, server: RunningServer, request_format: RequestFormat, body: bytes) -> bytes:
        headers = {"Content-Type": request_format.media_type, **_AUTHORIZATION}
        response = self._client.post(
            server.url + request_format.path, content=body, headers=headers
        )
        if response.status_code != request_format.status:
            raise _UnexpectedStatusError(f"{self.case.name}: {response.text[:500]}")
        return response.content


class _UnexpectedStatusError(Exception):
    pass
