"""Delete data from the ledger by age, decision id or application id."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from pdscore.scoring.errors import SettingsError
from pdscore.service.ledger import retries
from pdscore.service.ledger.backends.database import Database
from pdscore.service.ledger.checksums import preserve_event_checksums
from pdscore.service.ledger.ledger import (
    Ledger,
    add_to_counter,
    read_counter,
    to_epoch_milliseconds,
)
from pdscore.service.ledger.reading import Callers, build_caller_filter, match_decisions

MIN_RETENTION_DAYS = 365
"""A more recent cut-off is more often a typing error than a retention policy."""

_ROWS_PER_COMMIT = 500
_DECISION_TABLES = ("overrides", "outcomes", "outcome_history", "outcome_corrections")
"""The tables whose rows are deleted with the decision in their `decision` column."""
# OFFSET keeps PostgreSQL from reading a whole table for each page.
_INACTIVE_FILTER = """
NOT EXISTS (SELECT 1 FROM overrides WHERE decision = number AND recorded_at >= ? LIMIT 1 OFFSET 0)
AND NOT EXISTS (SELECT 1 FROM outcome_history
    WHERE decision = number AND date >= ? LIMIT 1 OFFSET 0)
"""

PurgeHook = Callable[[date | None], None]
"""Called with the cut-off, if any, after validation and before the first deletion."""


@dataclass
class PurgeResult:
    decisions: int = 0
    dry_run: bool = False
    unknown_application_ids: list[str] = field(default_factory=list)
    unknown_decision_ids: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Notes on remnants that only the database's operator can remove."""


def purge_before(
    ledger: Ledger,
    day: date,
    callers: Callers = None,
    *,
    dry_run: bool = False,
    allow_recent: bool = False,
    before_delete: PurgeHook = lambda cutoff: None,
) -> PurgeResult:
    """Delete the decisions whose last activity is before `day`, and older keys and error counts.

    Activity is the decision itself, an override, or the date of an outcome report. `day` must not
    be in the future, nor within `MIN_RETENTION_DAYS` of today unless `allow_recent` is set.
    """
    _validate_cutoff(day, ledger.get_current_date(), allow_recent=allow_recent)
    caller_filter, caller_values = build_caller_filter(callers)
    age_filter, values = (
        f"decided_at < ? AND {caller_filter}",
        [to_epoch_milliseconds(day), *caller_values],
    )
    expiry_filter = f"{age_filter} AND {_INACTIVE_FILTER}"
    expired_values = [*values, to_epoch_milliseconds(day), day.isoformat()]
    result = PurgeResult(dry_run=dry_run)
    expired_pages = _read_key_pages(ledger, "number", 0, "decisions", expiry_filter, expired_values)
    if dry_run:
        result.decisions = sum(map(len, expired_pages))
    else:
        before_delete(day)
        purge_revision = _record_purge(ledger, "age", callers, day)
        for numbers in expired_pages:
            with _open_throttled_transaction(ledger) as database:
                # An outcome or an override may have committed since the page was read.
                rows = database.execute(
                    f"SELECT number FROM decisions WHERE number IN ? AND {expiry_filter}",
                    [numbers, *expired_values],
                )
                result.decisions += _delete_decisions(
                    database, [number for (number,) in rows], purge_revision, ledger.get_timestamp()
                )
        for hashes in _read_key_pages(ledger, "key_hash", b"", "retries", age_filter, values):
            with _open_throttled_transaction(ledger) as database:
                database.execute(
                    f"DELETE FROM retries WHERE key_hash BETWEEN ? AND ? AND {age_filter}",
                    [hashes[0], hashes[-1], *values],
                )
        with _open_throttled_transaction(ledger) as database:
            database.execute(
                f"DELETE FROM refusals WHERE day < ? AND {caller_filter}",
                [day.isoformat(), *caller_values],
            )
        result.notes = _scrub_ledger(ledger)
    return result


def _validate_cutoff(day: date, today: date, *, allow_recent: bool) -> None:
    age_days = (today - day).days
    if age_days < 0:
        raise SettingsError(
            f"--before {day} is in the future: today is {today} in UTC. Nothing is deleted."
        )
    if age_days < MIN_RETENTION_DAYS and not allow_recent:
        raise SettingsError(
            f"The cut-off {day} would keep only {age_days} days of decisions; the minimum is "
            f"{MIN_RETENTION_DAYS}. Nothing is deleted. If that is intended, add --allow-recent."
        )


def purge_decisions(
    ledger: Ledger,
    ids: Sequence[str],
    callers: Callers = None,
    *,
    dry_run: bool = False,
    before_delete: PurgeHook = lambda cutoff: None,
) -> PurgeResult:
    """Delete the decisions with these `ids`, and their entries in keyed batches."""
    with ledger.transaction("read") as database:
        matches = match_decisions(database, "id", list(ids), callers)
    numbers = {match.key: match.number for match in matches}
    unknown_ids = [id for id in dict.fromkeys(ids) if id not in numbers]
    result = PurgeResult(len(numbers), dry_run, unknown_decision_ids=unknown_ids)
    if not dry_run:
        before_delete(None)
        result.decisions = _erase_quotes(ledger, sorted(numbers.values()), "decision_id", callers)
        result.notes = _scrub_ledger(ledger)
    return result


def purge_applications(
    ledger: Ledger,
    ids: Sequence[str],
    callers: Callers = None,
    *,
    dry_run: bool = False,
    before_delete: PurgeHook = lambda cutoff: None,
) -> PurgeResult:
    """Delete every quote of these applications, and their entries in keyed batches.

    An id that several callers have used may be several people's, so `callers` must then be given.
    """
    requested = dict.fromkeys(ids)
    with ledger.transaction("read") as database:
        invalid = [
            (key, caller, id)
            for key, caller, id in retries.read_invalid_applications(database)
            if id in requested and (callers is None or caller in callers)
        ]
        quotes = match_decisions(database, "application_id", list(requested), callers)
    callers_by_id = defaultdict(set)
    for quote in quotes:
        callers_by_id[quote.key].add(quote.caller)
    for _, caller, id in invalid:
        callers_by_id[id].add(caller)
    for id, id_callers in callers_by_id.items():
        if callers is None and len(id_callers) > 1:
            raise SettingsError(
                f"Several callers have used the application id {id}, perhaps for different people: "
                f"{', '.join(sorted(id_callers))}. Nothing is deleted. Name each one with --caller."
            )
    result = PurgeResult(len(quotes), dry_run, [id for id in requested if id not in callers_by_id])
    if not dry_run:
        before_delete(None)
        numbers = sorted(quote.number for quote in quotes)
        result.decisions = _erase_quotes(ledger, numbers, "application_id", callers)
        for key in {key for key, _, _ in invalid}:
            with _open_throttled_transaction(ledger) as database:
                retries.erase_results(database, key, (), requested)
        result.notes = _scrub_ledger(ledger)
    return result


def _record_purge(
    ledger: Ledger, criterion: str, callers: Callers, cutoff: date | None = None
) -> int:
    """Insert a row into `purges` and return its revision. The requested ids are not stored."""
    cutoff_date = cutoff.isoformat() if cutoff else None
    caller_names = None if callers is None else json.dumps(sorted(callers))
    with _open_throttled_transaction(ledger) as database:
        revision = read_counter(database, "revision")
        database.insert(
            "purges", [(revision, ledger.get_timestamp(), criterion, cutoff_date, caller_names, 0)]
        )
    return revision


def _erase_quotes(ledger: Ledger, numbers: list[int], criterion: str, callers: Callers) -> int:
    """Record a purge, delete the decisions but keep their keys used, and return their count."""
    purge_revision = _record_purge(ledger, criterion, callers)
    deleted_count = 0
    for start in range(0, len(numbers), _ROWS_PER_COMMIT):
        chunk = numbers[start : start + _ROWS_PER_COMMIT]
        with _open_throttled_transaction(ledger) as database:
            rows = database.execute(
                "SELECT id, caller, idempotency_key FROM decisions WHERE number IN ?", [chunk]
            )
            ids = {row[0] for row in rows}
            keys = {(caller, key) for _, caller, key in rows if key}
            for key_hash in {h for key in keys for h in retries.compute_key_hashes(*key)}:
                retries.erase_results(database, key_hash, ids, ())
            deleted_count += _delete_decisions(
                database, chunk, purge_revision, ledger.get_timestamp()
            )
    return deleted_count


def _delete_decisions(database: Database, numbers: list[int], purge_revision: int, now: int) -> int:
    """Replace the decisions `numbers` with tombstones, and return how many still existed."""
    preserve_event_checksums(database, numbers)
    for table in _DECISION_TABLES:
        database.execute(f"DELETE FROM {table} WHERE decision IN ?", [numbers])
    rows = database.execute(
        "DELETE FROM decisions WHERE number IN ? RETURNING number, id, caller", [numbers]
    )
    revision = read_counter(database, "revision")
    database.insert("purged_decisions", [(revision, *row, now, purge_revision) for row in rows])
    database.execute(
        "UPDATE counters SET value = ? WHERE name = 'highest_purged' AND value < ?",
        [max(numbers, default=0)] * 2,
    )
    database.execute(
        "UPDATE purges SET decision_count = decision_count + ? WHERE revision = ?",
        [len(rows), purge_revision],
    )
    return len(rows)


def _read_key_pages(
    ledger: Ledger, key_column: str, last_key: object, table: str, where: str, values: list[object]
) -> Iterator[list[Any]]:
    """Yield pages of `key_column` for the rows that match `where`, without the write lock."""
    sql = f"SELECT {key_column} FROM {table} WHERE {where} AND {key_column} > ? ORDER BY 1 LIMIT ?"
    while rows := ledger.query(sql, [*values, last_key, _ROWS_PER_COMMIT]):
        yield [value for (value,) in rows]
        last_key = rows[-1][0]


@contextmanager
def _open_throttled_transaction(ledger: Ledger) -> Iterator[Database]:
    """Yield a write transaction, then sleep for its duration if the ledger is SQLite.

    SQLite's lock has no queue, so decisions would otherwise starve.
    """
    with ledger.transaction() as database:
        add_to_counter(database, "revision", 1)
        start_time = time.monotonic()
        yield database
    if not ledger.location.is_postgres:
        time.sleep(time.monotonic() - start_time)


def _scrub_ledger(ledger: Ledger) -> list[str]:
    with ledger, ledger.acquire_connection() as database:
        return database.scrub()
