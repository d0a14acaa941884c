"""A bucket that stores each conditional PUT and then responds with 500."""

import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pdscore.model_store import Store
from tests.models import build_artifact

pytestmark = pytest.mark.system


@pytest.fixture
def failed_paths(minio, bucket, monkeypatch):
    """Route new stores through a loopback proxy, and list the PUTs that it failed."""
    paths, upstream = [], minio.environment["AWS_ENDPOINT_URL"].removeprefix("http://")

    class ProxyHandler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with closing(HTTPConnection(upstream)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                content, status = response.read(), response.status
            if self.command == "PUT" and status == 200:
                paths.append(self.path)
                status = 500
            self.send_response_only(status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_PUT = forward_request

    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.server_port}")
        yield paths
        proxy.shutdown()


def test_each_write_is_recorded_once_and_reported_as_successful(bucket, failed_paths):
    store = Store(bucket.location)
    assert [store.save(build_artifact()).number for _ in range(2)] == [1, 2]
    store.start_canary(2, 0.1)
    store.promote(2)
    assert store.rollback().version == 1
    actions = [change.action for change in bucket.history()]
    assert actions == ["promote", "canary", "promote", "rollback"]
    assert sum("/history/" in path for path in failed_paths) == 4
