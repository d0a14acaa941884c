"""The product as users get it: built, installed outside the checkout, and run from there."""

import json
import os
import re
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[1]


def run_command(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_wheel_contains_only_pdscore_and_demo_serves_printed_request(tmp_path):
    run_command(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packaged_files = {name for name in archive.namelist() if ".dist-info/" not in name}
    packages = ["cli", "model_store", "scoring", "service", "training"]
    assert packaged_files == {
        f"pdscore/{name}" for name in run_command("git", "ls-files", *packages, cwd=ROOT).split()
    }

    run_command(sys.executable, "-m", "venv", tmp_path / "env")
    run_command(tmp_path / "env/bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", wheel)
    command = [tmp_path / "env/bin/pdscore", "demo", "--port", "0"]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    ) as demo:
        try:
            curl = next(line for line in demo.stdout if line.startswith("curl "))
            assert json.loads(run_command("sh", "-c", curl))["decision"]["action"] in (
                "approve",
                "decline",
            )
            curl = next(line for line in demo.stdout if line.startswith("curl "))
            score = json.loads(run_command("sh", "-c", curl))["score"]
            assert score["cumulative_pd"][11] == pytest.approx(score["pd"])
            assert httpx.get(re.search(r"http://[^/]+", curl)[0] + "/docs").is_success
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
    assert not list(tmp_path.glob("pdscore-demo-*"))
