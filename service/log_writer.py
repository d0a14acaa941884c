"""Writes log lines to stderr from a thread, so that a stalled reader cannot block a request."""

import os
import sys
import threading
from contextlib import suppress

_MAX_PENDING_BYTES = 2**20
_ATOMIC_WRITE_BYTES = 4096
_FLUSH_TIMEOUT_SECONDS = 1.0


class LogWriter:
    """A bounded buffer in front of stderr.

    Attributes:
        dropped_line_count: Lines that did not fit in the buffer, or whose write failed.
    """

    def __init__(self) -> None:
        self._reset_state()

    def write(self, lines: bytes) -> None:
        """Buffer newline-terminated `lines` without blocking, or drop them if it is full."""
        if self._pid != os.getpid():  # A forked child inherits no thread.
            self._reset_state()
        with self._condition:
            if len(self._pending) >= _MAX_PENDING_BYTES:
                self.dropped_line_count += lines.count(b"\n")
                return
            self._pending += lines
            self._condition.notify_all()
            if self._thread.ident is None:
                self._thread.start()

    def flush(self) -> None:
        """Wait until the buffer is empty, for at most `_FLUSH_TIMEOUT_SECONDS`."""
        with self._condition:
            self._condition.wait_for(lambda: not self._pending, _FLUSH_TIMEOUT_SECONDS)

    def _reset_state(self) -> None:
        self.dropped_line_count = 0
        self._pid = os.getpid()
        self._pending = bytearray()
        self._condition = threading.Condition()
        self._thread = threading.Thread(target=self._drain_buffer, name="pdscore-log", daemon=True)

    def _drain_buffer(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._pending)
                # A small write to a pipe is atomic, so the lines of several workers do not mix.
                end = self._pending.rfind(b"\n", 0, _ATOMIC_WRITE_BYTES) + 1
                chunk = self._pending[: end or self._pending.index(b"\n") + 1]
            unwritten = _write_stderr(bytes(chunk))
            with self._condition:
                self.dropped_line_count += unwritten.count(b"\n")
                del self._pending[: len(chunk)]
                self._condition.notify_all()


def _write_stderr(data: bytes) -> bytes:
    """Write `data`, and return the suffix that a full disk or a closed pipe left unwritten.

    A thread blocked in `sys.stderr.write` would hold a lock that the interpreter needs to exit.
    """
    with suppress(OSError, ValueError):
        while data and sys.__stderr__:
            data = data[os.write(sys.__stderr__.fileno(), data) :]
    return data


log_writer = LogWriter()
