"""Store decisions idempotently, with many requests in one transaction."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import compress
from typing import NamedTuple

from pdscore.scoring.errors import LedgerError
from pdscore.service.ledger import retries
from pdscore.service.ledger.backends.database import Database, Row, UnstorableError
from pdscore.service.ledger.ledger import Ledger, add_to_counter
from pdscore.service.ledger.retries import FirstResponse, Retry

WriteResult = FirstResponse | UnstorableError | LedgerError
"""None if the write was stored, its key's first response if it is a retry, or else an error."""

ErrorCounts = Mapping[tuple[str, str, int, str, str], int]
"""Invalid applications by day, caller, version, field and cause."""


class Entry(NamedTuple):
    """The columns of one decision."""

    id: str
    caller: str
    application_id: str | None
    version: int
    sha256: str
    pd: float
    approved: int
    """1 or 0. PostgreSQL rejects a bool for this column."""
    request: str
    """The application's JSON as it was sent, with its unused inputs."""
    answer: str
    """The JSON of its `StoredResponse`."""
    coded: bytes
    """The encoded features as float64, so that monitoring parses no JSON."""


_COLUMNS = ", ".join((*Entry._fields, "decided_at", "idempotency_key", "request_id", "trace_id"))


class Write(NamedTuple):
    """One request's decisions, which are stored together or not at all."""

    entries: Sequence[Entry]
    retry: Retry | None = None
    response: bytes = b""
    request_id: str | None = None
    trace_id: str | None = None


def generate_ids(count: int) -> list[str]:
    """Return `count` ids, each a millisecond timestamp followed by 80 random bits.

    They are sorted, so that inserts append to the index.
    """
    now = f"{time.time_ns() // 1_000_000:012x}"
    return [now + random for random in sorted(os.urandom(10 * count).hex(" ", 10).split())]


def commit(ledger: Ledger, writes: Sequence[Write], error_counts: ErrorCounts) -> list[WriteResult]:
    """Store `writes` and `error_counts`. A rejected write does not fail the others."""
    try:
        with ledger.transaction() as database:
            return _store_writes(database, writes, error_counts, ledger.get_timestamp())
    except UnstorableError as error:
        if len(writes) < 2 and not error_counts:
            return [error]
    # Bisect the group to isolate the rejected write. The error counts commit separately.
    with suppress(UnstorableError), ledger.transaction() as database:
        _count_errors(database, error_counts)
    halves = writes[: len(writes) // 2], writes[len(writes) // 2 :]
    return [result for half in halves if half for result in commit(ledger, half, {})]


def _store_writes(
    database: Database, writes: Sequence[Write], error_counts: ErrorCounts, now: int
) -> list[WriteResult]:
    has_probe = not all(write.entries for write in writes)
    database.repair_numbering(force=has_probe)
    key_rows = [
        retries.build_key_row(write.retry, now, write.response) for write in writes if write.retry
    ]
    claims = iter(retries.claim_keys(database, key_rows) if key_rows else ())
    are_new = [not write.retry or next(claims) for write in writes]
    rows: list[Row] = []
    for entries, retry, _, request_id, trace_id in compress(writes, are_new):
        request_columns = now, retry and retry.key, request_id, trace_id
        for entry in entries:
            rows.append(entry + request_columns)
    if rows:
        _insert_decisions(database, rows)
    elif has_probe:
        # An empty write is a readiness probe, so it must reach the disk.
        add_to_counter(database, "probes", 1)
    _count_errors(database, error_counts)
    results: list[WriteResult] = []
    for write, is_new in zip(writes, are_new, strict=True):
        if is_new or not write.retry:
            results.append(None)
        else:
            first_response = retries.read_first_response(database, write.retry)
            results.append(first_response or LedgerError("This key is being purged. Try again."))
    return results


def _insert_decisions(database: Database, rows: list[Row]) -> None:
    """Insert `rows`. Prevent SQLite from reusing purged numbers, which an export would skip."""
    if not database.location.is_postgres:
        for (highest_purged,) in database.execute(
            """SELECT value FROM counters WHERE name = 'highest_purged'
            AND value > (SELECT coalesce(max(number), 0) FROM decisions)"""
        ):
            database.insert(f"decisions (number, {_COLUMNS})", [(highest_purged + 1, *rows.pop(0))])
    database.insert(f"decisions ({_COLUMNS})", rows)


def _count_errors(database: Database, error_counts: ErrorCounts) -> None:
    database.insert(
        "refusals",
        [(*key, count) for key, count in sorted(error_counts.items())],
        """ON CONFLICT (day, caller, version, field, cause)
        DO UPDATE SET applications = refusals.applications + excluded.applications""",
    )
