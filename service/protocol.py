"""uvicorn's HTTP protocol, with a header size limit and a request timeout.

It also handles upgrade offers and coalesces each response into one write. It uses no private name,
but uvicorn does not document the class, so pyproject.toml caps uvicorn's version.
"""

import asyncio
import weakref
from typing import Any, cast

import httptools
import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from pdscore.service.errors import get_status_title

MAX_HEAD_BYTES = 64 * 2**10
MAX_PIPELINED_REQUESTS = 1000
_MAX_COPY_BYTES = 64 * 2**10


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, *, request_timeout: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._request_timeout = request_timeout
        self._head_bytes = 0
        self._is_receiving = False
        self._receiving_since: float | None = None
        self._idle_since = self.loop.time()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._coalescer = _CoalescingTransport(transport, self)
        self.transport = cast(asyncio.Transport, self._coalescer)
        self._timer: asyncio.Handle = self.loop.call_soon(self._check_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        remaining: bytes | memoryview = data if len(data) < _MAX_COPY_BYTES else memoryview(data)
        while remaining:
            # The parser buffers all non-body bytes, so feed it at most the head's capacity.
            capacity = MAX_HEAD_BYTES - self._head_bytes
            chunk, remaining = remaining[:capacity], remaining[capacity:]
            self._head_bytes += len(chunk)
            self._is_receiving = True
            try:
                self.parser.feed_data(chunk)
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self._reject_request(400, "The service is not a proxy.")
                remaining = self._reset_without_upgrade() + chunk[upgrade.args[0] :] + remaining
            except httptools.HttpParserError:
                return self._reject_request(400, "The request is not valid HTTP/1.1.")
            if self._head_bytes >= MAX_HEAD_BYTES:
                return self._reject_request(
                    431, f"The URL and headers exceed {MAX_HEAD_BYTES:,} bytes."
                )
            if len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                return self.transport.close()
        if self._is_receiving and self._receiving_since is None:
            self._receiving_since = self.loop.time()
        return None

    def on_headers_complete(self) -> None:
        self._head_bytes, self._is_receiving = 0, True
        if not self.parser.should_upgrade():
            HttpToolsProtocol.on_headers_complete(self)

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._is_receiving, self._receiving_since = False, None
            HttpToolsProtocol.on_message_complete(self)

    def on_response_complete(self) -> None:
        """Start the idle period. `_check_timeout` replaces uvicorn's per-request timer."""
        self._idle_since = self.loop.time()
        if self._coalescer.pending_head:  # A HEAD response has no body.
            self._coalescer.flush()
        if self.pipeline:
            super().on_response_complete()
            if self.pipeline:  # Pause reading until the pipelined requests are handled.
                self.flow.pause_reading()
        elif self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()

    def _reset_without_upgrade(self) -> bytes:
        """Reset the parser, and return the request head without its `Upgrade` header.

        Java's HttpClient offers an HTTP/2 upgrade, which makes the parser drop the body.
        """
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([b"%b %b HTTP/%b" % (method, self.url, version), *headers, b"", b""])

    def _check_timeout(self) -> None:
        """Close the connection if it has timed out, or else schedule the next check."""
        now, timeout = self.loop.time(), self._request_timeout
        is_responding = self.cycle and not (self.cycle.more_body or self.cycle.response_complete)
        if is_responding or self.flow.read_paused:  # Server-side delays do not count.
            remaining_seconds = timeout
        elif self._receiving_since is not None:
            remaining_seconds = self._receiving_since + timeout - now
        else:
            remaining_seconds = (
                self._idle_since + (self.timeout_keep_alive if self.cycle else timeout) - now
            )
        if remaining_seconds > 0:
            delay = min(remaining_seconds, timeout, self.timeout_keep_alive)
            self._timer = self.loop.call_later(delay, self._check_timeout)
        elif self._is_receiving:
            self._reject_request(408, f"The request was not sent within {timeout:g} seconds.")
        else:
            self.transport.close()

    def _reject_request(self, status: int, detail: str) -> None:
        """Send a problem response with `status` and `detail`, and close the connection."""
        if not self.transport.is_closing():
            title = get_status_title(status)
            problem = {"type": "about:blank", "title": title, "status": status, "detail": detail}
            body = msgspec.json.encode(problem | {"errors": []})
            head = (
                f"HTTP/1.1 {status} {title}\r\ncontent-type: application/problem+json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
            self.transport.close()


class _CoalescingTransport:
    """A transport that buffers a response's head until its body is written.

    uvicorn writes them separately, and a socket write takes longer than computing a PD.
    """

    def __init__(self, transport: asyncio.Transport, protocol: HttpProtocol) -> None:
        self._transport = transport
        self._protocol = weakref.proxy(protocol)  # A reference cycle would retain the request body.
        self.pending_head = b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        protocol = self._protocol
        if len(data) > _MAX_COPY_BYTES:
            self.flush()
            self._transport.write(data)
        elif self.pending_head:
            self.pending_head += data
            self.flush()
        elif len(protocol.tasks) > 1 and protocol.cycle and protocol.cycle.expected_content_length:
            self.pending_head = data
        else:  # With no concurrent request, sending the head early reduces latency.
            self._transport.write(data)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def flush(self) -> None:
        pending_head, self.pending_head = self.pending_head, b""
        if pending_head and not self.is_closing():
            self._transport.write(pending_head)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
