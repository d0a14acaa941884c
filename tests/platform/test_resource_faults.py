"""The service with a stalled log reader, and with a full temporary directory."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.models import APPLICATION
from tests.serving import PROGRAM, TIMEOUT_SECONDS, run_server, wait_until

SCORE = {"features": APPLICATION}
pytestmark = pytest.mark.system


def build_program(setup_command):
    """Return a command that runs pdscore after the shell's `setup_command`."""
    return ("sh", "-c", f'{setup_command} && exec "$@"', "sh", *PROGRAM)


@pytest.mark.parametrize("workers", [1, 2])
def test_stalled_stderr_drops_lines_and_blocks_neither_requests_nor_shutdown(
    store, tmp_path, workers
):
    pipe_path = tmp_path / "stderr"
    os.mkfifo(pipe_path)
    program = build_program(f"exec 2>{shlex.quote(str(pipe_path))}")
    keys = {"x" * 255: "secret"}  # The caller's name lengthens each log line.
    with (
        open(os.open(pipe_path, os.O_RDONLY | os.O_NONBLOCK), "rb"),
        run_server(store, "--workers", workers, program=program, keys=keys) as server,
    ):

        def count_dropped_lines():
            for _ in range(500):
                server.client.post("/v1/score", json=SCORE).raise_for_status()
            return sum(server.get_metric_samples("pdscore_log_lines_dropped_total"))

        assert wait_until(count_dropped_lines) > 0
        server.process.terminate()
        assert server.process.wait(TIMEOUT_SECONDS) == 0


def test_full_temporary_directory_stops_neither_scores_nor_metrics(store, tmp_path):
    unshare = ("unshare", "--map-root-user", "--mount")
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("Mount namespaces are unavailable.")
    mount_point = tmp_path / "tmpfs"
    mount_point.mkdir()
    quoted_path = shlex.quote(str(mount_point))
    setup_command = f"mount -t tmpfs -o size=1m tmpfs {quoted_path} && export TMPDIR={quoted_path}"
    program = (*unshare, *build_program(setup_command))
    with run_server(store, "--workers", 2, program=program) as server:
        server.wait_for_version(1, workers=2)
        filler_path = Path(f"/proc/{server.process.pid}/root{mount_point}/filler")
        with pytest.raises(OSError, match="No space left"):
            filler_path.write_bytes(bytes(2**21))

        # Each combination of route and status adds a series.
        for path in server.client.get("/openapi.json").json()["paths"]:
            for method in ("GET", "POST"):
                server.client.request(method, path, headers={"Connection": "close"})
        for _ in range(20):
            response = server.client.post("/v1/score", json=SCORE, headers={"Connection": "close"})
            assert response.status_code == 200
        assert server.get_metric_samples(
            "pdscore_requests_total", route="/v1/score", status="200"
        ) == [20]
        assert server.get_metric_samples("pdscore_model_version") == [1, 1]
