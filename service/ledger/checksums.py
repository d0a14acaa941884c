"""Checksums of the ledger's history, which a recorded purge preserves and a restore changes.

They are computed from the rows themselves, so they need no cooperation from writers or from the
tool that restores a backup. Each query covers live and purged rows in one statement, because
PostgreSQL takes a new snapshot for each statement.
"""

from hashlib import sha256
from zlib import crc32

from pdscore.service.ledger.backends.database import Database

_EVENT_COLUMNS = {
    "overrides": "revision, decision, recorded_at, action || ' ' || reason AS content",
    "outcome_history": "revision, decision, recorded_at, outcome || ' ' || date AS content",
}
EVENT_TABLES = tuple(_EVENT_COLUMNS)
"""The append-only tables whose rows change a decision's exported values."""

_EVENT_WINDOW = 100
"""Events commit in revision order, so the latest ones identify all earlier ones."""


def compute_decision_checksum(database: Database, max_number: int) -> str:
    """Hash the count, the sum of numbers and the last id of the decisions up to `max_number`.

    The id detects renumbering. The totals detect an unrecorded deletion, and the loss of a
    decision that committed after one with a higher number.
    """
    sources = {"decisions": "number"}
    if database.has_table("purged_decisions"):
        sources["purged_decisions"] = "decision"
    # `+ 0` makes SQLite scan a covering index instead of the table's wide rows.
    rows = database.execute(
        " UNION ALL ".join(
            f"""SELECT count(*), coalesce(sum({column}), 0), coalesce(max({column}), 0),
                (SELECT id FROM {table} WHERE {column} <= ? ORDER BY {column} DESC LIMIT 1)
            FROM {table} WHERE {column} + 0 <= ?"""
            for table, column in sources.items()
        ),
        [max_number] * 2 * len(sources),
    )
    counts, sums, last_numbers, last_ids = zip(*rows, strict=True)
    last_id = last_ids[last_numbers.index(max(last_numbers))]
    return _hash_values(sum(counts), sum(sums), last_id)


def compute_event_checksum(database: Database, max_revision: int) -> str:
    """Hash the latest overrides, outcome reports and deletions up to `max_revision`."""
    sources = {table: f"{columns}, 0" for table, columns in _EVENT_COLUMNS.items()}
    for table, columns in (
        ("purged_decisions", "revision, decision, purged_at, id, 0"),
        ("purged_events", "revision, 0, 0, '', checksum"),
    ):
        if database.has_table(table):
            sources[table] = columns
    latest_events = " UNION ALL ".join(
        f"""SELECT * FROM (SELECT {columns} FROM {table} WHERE revision <= ?
            ORDER BY 1 DESC, 2 DESC LIMIT {_EVENT_WINDOW}) AS latest"""
        for table, columns in sources.items()
    )
    rows = sorted(database.execute(latest_events, [max_revision] * len(sources)))
    return _hash_values(*(row[-1] or _hash_event(*row[:-1]) for row in rows[-_EVENT_WINDOW:]))


def preserve_event_checksums(database: Database, numbers: list[int]) -> None:
    """Store the checksum of each event of the decisions `numbers`, before they are deleted."""
    for table, columns in _EVENT_COLUMNS.items():
        events = database.execute(f"SELECT {columns} FROM {table} WHERE decision IN ?", [numbers])
        database.insert("purged_events", [(event[0], _hash_event(*event)) for event in events])


def _hash_event(*values: object) -> int:
    """Return a positive checksum. At 32 bits it is too short to recover `values` from."""
    return crc32(" ".join(map(str, values)).encode()) + 1


def _hash_values(*values: object) -> str:
    return sha256(" ".join(map(str, values)).encode()).hexdigest()[:16]
