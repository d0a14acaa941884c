"""HTTP protocol handling, before routing."""

import json
import mmap
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from pdscore.model_store import Store
from tests.models import APPLICATION, build_artifact
from tests.serving import run_server

SCORE = {"features": APPLICATION}
GET = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n"
POST = b"POST /v1/score HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("protocol") / "models")
    store.save(build_artifact())
    return store


@pytest.fixture(scope="module")
def server(store):
    with run_server(store) as server:
        yield server


@pytest.fixture(scope="module")
def short_timeout_server(store):
    with run_server(store, "--request-timeout", 0.3) as server:
        yield server


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(65536):
            received += chunk
    return received


def send_and_receive(server, data):
    with server.connect() as connection:
        with suppress(ConnectionError):
            connection.sendall(data)
        return read_until_closed(connection)


@pytest.mark.parametrize(
    "oversized_head",
    [
        GET + b"X-Long: " + b"a" * 2**20,
        GET + b"ab:cd\r\n" * 2**17,
        b"GET /" + b"a" * 2**20,
        b"\r\n" * 2**19,
        CHUNKED + b"1\r\n{\r\n0\r\n" + b"ab:cd\r\n" * 2**17,
    ],
    ids=["one header", "many headers", "URL", "blank lines", "trailers"],
)
def test_oversized_head_gets_431(server, oversized_head):
    head, _, body = send_and_receive(server, oversized_head).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431")
    assert json.loads(body)["status"] == 431


def test_head_limit_applies_per_request_and_excludes_body(server):
    padded = json.dumps(SCORE) + " " * 500_000
    headers = {"X-Long": "a" * 60_000, "Content-Type": "application/json"}
    for _ in range(3):
        assert server.client.post("/v1/score", content=padded, headers=headers).status_code == 200
    assert server.client.get("/healthz", headers={"X-Long": "a" * 66_000}).status_code == 431


def test_pipelining_is_bounded(server):
    final_request = GET + b"Connection: close\r\n\r\n"
    assert send_and_receive(server, (GET + b"\r\n") * 500 + final_request).count(b"200 OK") == 501
    assert (
        send_and_receive(server, (GET + b"\r\n") * 50_000 + final_request).count(b"200 OK") < 10_000
    )


@pytest.mark.parametrize("data", [b"nonsense\r\n\r\n", b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"])
def test_malformed_request_gets_400(server, data):
    assert send_and_receive(server, data).startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(
    "unfinished",
    [GET, POST + b"Content-Length: 9\r\n\r\n{", GET + b"\r\n" + CHUNKED + b"1\r\n{\r\n"],
    ids=["head", "body", "after another request"],
)
def test_incomplete_request_gets_408(short_timeout_server, unfinished):
    assert b"HTTP/1.1 408" in send_and_receive(short_timeout_server, unfinished)
    assert not [line for line in short_timeout_server.read_logs() if line["level"] == "error"]


def test_slow_bytes_do_not_extend_deadline(short_timeout_server):
    with short_timeout_server.connect() as connection:
        connection.sendall(GET + b"X-Slow: ")
        connection.settimeout(0.05)
        for _ in range(1000):
            with suppress(TimeoutError):
                response = connection.recv(1000)
                break
            connection.sendall(b"a")
    assert response.startswith(b"HTTP/1.1 408")


def test_silent_connection_times_out_but_keep_alive_does_not(short_timeout_server):
    with short_timeout_server.connect() as connection:
        connection.sendall(GET + b"\r\n")
        assert (
            send_and_receive(short_timeout_server, b"") == b""
        )  # Blocks until the request timeout.
        connection.sendall(GET + b"Connection: close\r\n\r\n")
        assert read_until_closed(connection).count(b"200 OK") == 2


def test_http2_upgrade_is_ignored_with_pending_requests(server):
    upgrade_headers = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAE",
    }
    headers = upgrade_headers | {"Content-Type": "application/json"}
    body = json.dumps(SCORE).encode()
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    packet = f"POST /v1/score HTTP/1.1\r\n{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
    expected = server.client.post("/v1/score", json=SCORE).content
    with server.connect() as pending_connection:
        pending_connection.sendall(packet[:-1])
        for content in (body, iter([body[:9], body[9:]])):
            response = server.client.post("/v1/score", content=content, headers=headers)
            assert response.content == expected
        assert server.client.head("/healthz", headers=upgrade_headers).status_code == 200
        pending_connection.sendall(packet[-1:] + packet.replace(b"Upgrade, ", b"Upgrade, close, "))
        with pending_connection.makefile("rb") as reader:
            assert reader.read().count(expected) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the memory from /proc.")
@pytest.mark.parametrize(
    ("path", "size", "count", "closed"),
    [("/v1/score/batch", 8 * 2**20, 20, False), ("/v1/score", 10**6, 150, True)],
)
@pytest.mark.system
def test_request_body_is_freed_after_response(store, path, size, count, closed):
    body = json.dumps({"applications": [SCORE]} if "batch" in path else SCORE).encode().ljust(size)
    head = POST.replace(b"/v1/score", path.encode()) + b"Content-Length: %d\r\n\r\n" % size

    def get_rss_megabytes():
        pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
        return int(pages) * mmap.PAGESIZE / 2**20

    with run_server(store) as server, ExitStack() as connections:
        before = get_rss_megabytes()
        for _ in range(count):
            connection = connections.enter_context(server.connect())
            connection.sendall(head + body)
            assert connection.recv(65536).startswith(b"HTTP/1.1 200")
            if closed:
                connection.close()
        assert get_rss_megabytes() - before < 80
