"""Read the ledger incrementally for a warehouse, resuming each export from a cursor."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple, Self

from pdscore.scoring.errors import SettingsError
from pdscore.service.ledger import reading
from pdscore.service.ledger.backends.database import Row
from pdscore.service.ledger.checksums import (
    EVENT_TABLES,
    compute_decision_checksum,
    compute_event_checksum,
)
from pdscore.service.ledger.ledger import Ledger, read_counter
from pdscore.service.ledger.reading import Callers, StoredOverride

_DECISION_COLUMNS = (
    *("number", "id", "decided_at", "caller", "application_id", "idempotency_key"),
    *("request_id", "trace_id", "version", "sha256", "request", "answer", "outcome", "date"),
)
COLUMNS = (*_DECISION_COLUMNS, "purged_at")
_PAGE_SIZE = 5000
_RESTART_HINT = "Export everything again, without --after, and replace the warehouse's rows."


class Cursor(NamedTuple):
    """A position in a ledger, before which every decision and event has committed."""

    ledger: str
    number: int
    revision: int
    """The next export with `updates` includes the changes after this revision."""
    observed_revision: int
    """The latest revision that an exported row may reflect."""
    decision_checksum: str
    """The checksum of the decisions up to `number`."""
    event_checksum: str
    """The checksum of the events up to `observed_revision`."""

    def __str__(self) -> str:
        return "-".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> Self:
        pattern = "([0-9a-f]+)" + "-([0-9]{1,18})" * 3 + "-([0-9a-f]{16})" * 2
        match = re.fullmatch(pattern, text.strip())
        if not match:
            raise SettingsError(
                "--after requires the full cursor that an earlier export printed. A cursor from "
                f"pdscore 0.2.0 has no checksum to detect a restore with. {_RESTART_HINT}"
            )
        return cls(match[1], int(match[2]), int(match[3]), int(match[4]), match[5], match[6])


class Page(NamedTuple):
    rows: list[Row]
    """One value for each of `COLUMNS`."""
    overrides: dict[int, list[StoredOverride]]
    """By decision number, oldest first."""


def read_end_cursor(ledger: Ledger, after: Cursor | None = None) -> Cursor:
    """Return the end cursor. Raise `SettingsError` if the history does not include `after`."""
    with ledger.transaction("read") as database:
        [(id, max_number)] = database.execute(
            "SELECT id, (SELECT coalesce(max(number), 0) FROM decisions) FROM ledger"
        )
        number = max(max_number, read_counter(database, "highest_purged"))
        revision = read_counter(database, "revision")
        database.wait_for_writers()
        decision_checksum = compute_decision_checksum(database, number)
        event_checksum = compute_event_checksum(database, revision)
        if after and (
            after.ledger != id
            or after.number > number
            or after.observed_revision > revision
            or after.decision_checksum != compute_decision_checksum(database, after.number)
            or after.event_checksum != compute_event_checksum(database, after.observed_revision)
        ):
            raise _build_history_error(ledger, after)
    return Cursor(id, number, revision, revision, decision_checksum, event_checksum)


def finalize_cursor(ledger: Ledger, after: Cursor | None, end: Cursor, *, updates: bool) -> Cursor:
    """Return the cursor to print once all pages between `after` and `end` have been read.

    Pages may reflect events later than `end`, so its checksum is extended to cover them. Without
    `updates`, the changes since `after` remain pending.
    """
    with ledger.transaction("read") as database:
        revision = read_counter(database, "revision")
        if revision != end.revision:
            if compute_event_checksum(database, end.revision) != end.event_checksum:
                raise _build_history_error(ledger, end)
            checksum = compute_event_checksum(database, revision)
            end = end._replace(observed_revision=revision, event_checksum=checksum)
    return end._replace(revision=after.revision) if after and not updates else end


def _build_history_error(ledger: Ledger, cursor: Cursor) -> SettingsError:
    return SettingsError(
        f"The cursor {cursor} does not match the history of {ledger.location}. It is from another "
        "ledger, or this one was restored from an earlier backup, lost commits in a failover, or "
        f"had decisions deleted with no record, as by pdscore 0.2.0. {_RESTART_HINT}"
    )


def read_pages(
    ledger: Ledger,
    after: Cursor | None,
    end: Cursor,
    *,
    updates: bool = False,
    since: date | None = None,
    callers: Callers = None,
) -> Iterator[Page]:
    """Yield pages of the decisions between the cursors `after` and `end`.

    With `updates`, earlier decisions come first if they were purged or have a new event.
    """
    first_number = reading.read_number_range(ledger).start
    start = max(first_number, after.number + 1) if after else first_number
    scans = [(range(start, end.number + 1), "TRUE")]
    if after and updates:
        # OFFSET keeps PostgreSQL from reading a whole table for each page.
        change_filter = " OR ".join(
            f"""EXISTS (SELECT 1 FROM {table}
            WHERE {table}.decision = number AND revision > {after.revision:d} LIMIT 1 OFFSET 0)"""
            for table in EVENT_TABLES
        )
        scans.insert(0, (range(first_number, start), f"({change_filter})"))
        yield from _read_purged_pages(ledger, after, end, callers)
    columns = ", ".join((*_DECISION_COLUMNS, "NULL"))
    for numbers, where in scans:
        for rows in reading.read_pages(ledger, columns, numbers, since, _PAGE_SIZE, callers, where):
            yield Page(rows, _group_overrides(ledger, rows[0][0], rows[-1][0]))


def _read_purged_pages(
    ledger: Ledger, after: Cursor, end: Cursor, callers: Callers
) -> Iterator[Page]:
    """Yield a tombstone row for each decision up to `after` that was purged before `end`."""
    caller_filter, caller_values = reading.build_caller_filter(callers)
    columns = ", ".join(x if x in ("id", "caller", "purged_at") else "NULL" for x in COLUMNS)
    last_key = (after.revision + 1, 0)
    while True:
        with ledger.transaction("read") as database:
            if not database.has_table("purged_decisions"):
                return
            rows = database.execute(
                f"""SELECT revision, decision, {columns} FROM purged_decisions
                WHERE (revision, decision) > (?, ?) AND revision <= ? AND decision + 0 <= ?
                AND {caller_filter} ORDER BY revision, decision LIMIT ?""",
                [*last_key, end.revision, after.number, *caller_values, _PAGE_SIZE],
            )
        if not rows:
            return
        yield Page([row[2:] for row in rows], {})
        last_key = rows[-1][:2]


def _group_overrides(
    ledger: Ledger, first_number: int, last_number: int
) -> dict[int, list[StoredOverride]]:
    overrides = defaultdict(list)
    with ledger.transaction("read") as database:
        for record in reading.read_overrides(database, first_number, last_number):
            overrides[record.decision].append(record.to_response())
    return overrides
