"""A private MinIO server on a free loopback port."""

import os
import subprocess
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from tests.postgres import find_free_port
from tests.serving import wait_until

USER, SECRET = "made-up-user", "made-up-secret"
BUCKET = "lender"


class Minio:
    def __init__(self, directory):
        self._directory = directory
        self._address = f"127.0.0.1:{find_free_port()}"
        self._process = None
        (directory / "data" / BUCKET).mkdir(parents=True)
        # Given an endpoint and keys, the client skips endpoint and credential discovery.
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": USER,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "NO_PROXY": "127.0.0.1",
        }

    def start(self):
        settings = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._directory),
            "MINIO_ROOT_USER": USER,
            "MINIO_ROOT_PASSWORD": SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        command = [
            "minio",
            "server",
            "--quiet",
            "--address",
            self._address,
            self._directory / "data",
        ]
        self._process = subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL)
        wait_until(self._is_ready)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def create_store_url(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex}/models"

    def use(self, monkeypatch):
        """Point this process and its children at the server, and at no real account."""
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in self.environment.items():
            monkeypatch.setenv(name, value)

    def _is_ready(self):
        assert self._process.poll() is None, "MinIO did not start"
        with suppress(httpx.TransportError):
            url = f"http://{self._address}/minio/health/cluster"
            return httpx.get(url, trust_env=False, verify=False).is_success


@contextmanager
def start_minio():
    with tempfile.TemporaryDirectory(prefix="pdscore-minio-") as directory:
        server = Minio(Path(directory))
        server.start()
        try:
            yield server
        finally:
            server.stop()
