"""Shares metric values between worker processes, through one snapshot file per worker.

prometheus-client's multiprocess mode maps sparse files into memory, which raises SIGBUS on a full
disk. These files are preallocated and overwritten in place, and a failed write is an `OSError`.
"""

import asyncio
import logging
import os
import struct
import tempfile
import zlib
from pathlib import Path

import msgspec

_HEADER = struct.Struct("<II")
"""The payload's length and CRC-32. All zeros is a valid header for an empty payload."""
_PREALLOCATED_BYTES = 2**16
_SUFFIX = ".pdscore-metrics"
_READ_ATTEMPTS = 10
_RETRY_SECONDS = 0.005

_logger = logging.getLogger("pdscore.metrics")

Series = tuple[str, tuple[str, ...]]
"""A metric's name and its label values."""


class Snapshot(msgspec.Struct):
    """One worker's metric values. Gauges are keyed by name."""

    pid: int = 0
    counters: dict[Series, float] = {}
    gauges: dict[str, float] = {}


class SnapshotDirectory:
    """The directory at `path`, in which every worker of one service publishes its snapshot."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptors: dict[int, int] = {}  # By PID, since a server may fork after start-up.
        self._is_failing = False

    def write(self, snapshot: Snapshot) -> None:
        """Publish `snapshot`. A failure is logged once, and leaves the previous one in place."""
        payload = msgspec.msgpack.encode(snapshot)
        record = _HEADER.pack(len(payload), zlib.crc32(payload)) + payload
        try:
            descriptor = self._open_file(snapshot.pid)
            while (size := os.fstat(descriptor).st_size) < len(record):
                os.pwrite(descriptor, bytes(_PREALLOCATED_BYTES), size)
            os.pwrite(descriptor, record, 0)
        except OSError as error:
            if not self._is_failing:
                _logger.error("Cannot write metrics to %s: %s.", self._path, error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False

    async def read_all(self) -> list[Snapshot]:
        """Return every worker's snapshot. A worker that has exited keeps only its counters."""
        return [await _read_snapshot(path) for path in self._path.glob(f"*{_SUFFIX}")]

    def _open_file(self, pid: int) -> int:
        if pid not in self._descriptors:
            self._descriptors[pid], _ = tempfile.mkstemp(_SUFFIX, dir=self._path)
            _acquire_lock(self._descriptors[pid], is_shared=False)  # Held until the process exits.
        return self._descriptors[pid]


async def _read_snapshot(path: Path) -> Snapshot:
    for _ in range(_READ_ATTEMPTS):
        record = path.read_bytes().ljust(_HEADER.size, b"\0")
        length, checksum = _HEADER.unpack_from(record)
        payload = record[_HEADER.size : _HEADER.size + length]
        if not payload:
            break
        if zlib.crc32(payload) == checksum:
            snapshot = msgspec.msgpack.decode(payload, type=Snapshot)
            return snapshot if _is_locked(path) else Snapshot(counters=snapshot.counters)
        await asyncio.sleep(_RETRY_SECONDS)  # The read overlapped a write.
    return Snapshot()


def _acquire_lock(descriptor: int, *, is_shared: bool) -> None:
    """Lock `descriptor`. On contention, raise `BlockingIOError` if `is_shared`, else block."""
    import fcntl  # POSIX only, and a single worker does not need it.

    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB if is_shared else fcntl.LOCK_EX)


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            _acquire_lock(file.fileno(), is_shared=True)
        except BlockingIOError:
            return True
    return False
