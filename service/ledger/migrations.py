"""Create a ledger's tables, or upgrade those of an earlier release, when a connection opens."""

import logging
import re
from secrets import token_hex

from pdscore.scoring.errors import LedgerError
from pdscore.service.ledger import retries, schema
from pdscore.service.ledger.backends.database import Database
from pdscore.service.ledger.backends.sqlite import SQLite
from pdscore.service.ledger.schema import VERSION, Owner

_log = logging.getLogger("pdscore.ledger")

# Tables are locked in the order in which a running 0.1.0 writes to them. Afterwards each of its
# statements fails, except for storing a decision that has no key, which still succeeds.
_RENAME_SCHEMA_1 = """
ALTER TABLE retries RENAME TO retries_1;
ALTER TABLE decisions ADD COLUMN request_id TEXT;
ALTER TABLE decisions ADD COLUMN trace_id TEXT;
DROP INDEX quotes;
ALTER TABLE outcome_history RENAME TO outcome_history_1;
ALTER TABLE refusals RENAME TO refusals_1
"""
_COPY_SCHEMA_1 = """
INSERT INTO outcome_history
SELECT decision, number, outcome, date, caller, recorded_at FROM outcome_history_1;
UPDATE counters SET value = (SELECT coalesce(max(number), 0) FROM outcome_history_1)
WHERE name = 'revision';
INSERT INTO refusals SELECT day, '', version, field, cause, applications FROM refusals_1;
DROP TABLE retries_1;
DROP TABLE outcome_history_1;
DROP TABLE refusals_1;
DROP TABLE ledger
"""


def prepare(database: Database, store: Owner | None, *, create: bool) -> None:
    """Verify that `database` holds the ledger of `store`, creating or migrating it if needed.

    All changes share one transaction, so an error or a kill leaves the ledger unchanged.
    """
    with database.transaction("read"):
        version = schema.read_version(database)
        is_complete = version == VERSION and not _find_missing_tables(database)
        if is_complete and (store is None or schema.is_claimed_by(database, store)):
            return
    if version is None and not create:
        schema.verify(database, store)  # Raises the error for a missing ledger.
    with database.transaction("setup"):
        version = schema.read_version(database)  # Another replica may have migrated it.
        if version is None:
            database.run_script(
                ";".join((schema.IN_PLACE_TABLES, schema.REBUILT_SCHEMA, schema.LEDGER_TABLE))
            )
            schema.configure_postgres(database)
        elif version == 1:
            _migrate_from_1(database)
        if version != VERSION:
            # A reader's temporary copy must get the same id, so that its cursors stay valid.
            first_rows = database.execute("SELECT id FROM decisions ORDER BY number LIMIT 1")
            ledger_id = first_rows[0][0][-8:] if first_rows else token_hex(4)
            database.execute("INSERT INTO ledger VALUES (?, ?, NULL)", [VERSION, ledger_id])
        for table in _find_missing_tables(database):
            database.create_table(table, schema.ADDED_TABLES[table].strip().removesuffix(";"))
        if store and not schema.is_claimed_by(database, store):
            schema.assign(database, store)


def prepare_for_reading(database: Database, store: Owner | None) -> None:
    """Make `database` readable without changing the ledger. Added tables may be missing."""
    if schema.verify(database, store) == VERSION:
        return
    if not isinstance(database, SQLite):
        raise LedgerError(
            f"The ledger {database.location} has schema 1, and a command that only reads does "
            "not migrate it. Stop every 0.1.0 replica, then run `pdscore migrate`."
        )
    database.switch_to_temporary_copy()
    prepare(database, store, create=False)


def _migrate_from_1(database: Database) -> None:
    _log.info("Migrating the ledger %s to schema %d.", database.location, VERSION)
    database.run_script(f"{_RENAME_SCHEMA_1};{schema.REBUILT_SCHEMA}")
    if database.location.is_postgres:
        database.execute("ALTER TABLE outcomes DROP CONSTRAINT IF EXISTS outcomes_decision_fkey")
        _drop_statistics(database)
    schema.configure_postgres(database)
    _copy_keys(database)
    database.run_script(f"{_COPY_SCHEMA_1};{schema.LEDGER_TABLE}")


def _copy_keys(database: Database) -> None:
    """Convert schema 1's keys, which store full responses. Read large responses one at a time."""
    # In a SQL_ASCII database, 0.1.0 kept a key's response but did not store its decisions.
    may_be_lost = database.location.is_postgres and database.execute(
        "SELECT 1 WHERE current_setting('server_encoding') = 'SQL_ASCII'"
    )
    last_key = ("", "")
    while page := database.execute(
        """SELECT caller, idempotency_key, fingerprint, decided_at,
            CASE WHEN length(response) < 10000 THEN response END
        FROM retries_1 WHERE (caller, idempotency_key) > (?, ?)
        ORDER BY caller, idempotency_key LIMIT 1000""",
        last_key,
    ):
        rows = []
        for caller, key, fingerprint, decided_at, response in page:
            last_key = caller, key
            if response is None:
                [(response,)] = database.execute(
                    "SELECT response FROM retries_1 WHERE caller = ? AND idempotency_key = ?",
                    last_key,
                )
            retry = retries.Retry(caller, key, fingerprint)
            is_lost = may_be_lost and not _has_decisions(database, response)
            build_row = retries.build_key_row_with_responses if is_lost else retries.build_key_row
            rows.append(build_row(retry, decided_at, response.encode()))
        database.insert(retries.COLUMNS, rows)


def _has_decisions(database: Database, response: str) -> bool:
    ids = re.findall(r'\{"id":"(\w+)"', response)
    return bool(database.execute("SELECT 1 FROM decisions WHERE id IN ? LIMIT 1", [ids]))


def _drop_statistics(database: Database) -> None:
    """Drop private columns' statistics by setting their current type, which rewrites no rows."""
    for table in ("decisions", "outcomes"):
        for column, column_type, collation in database.execute(
            """SELECT attname::text, format_type(atttypid, atttypmod),
                nullif(attcollation, 0)::regcollation::text
            FROM pg_attribute WHERE attrelid = ?::regclass AND attname::text IN ?""",
            [table, schema.PRIVATE_COLUMNS[table].split()],
        ):
            collate = f"COLLATE {collation}" if collation else ""
            database.execute(f"ALTER TABLE {table} ALTER {column} TYPE {column_type} {collate}")


def _find_missing_tables(database: Database) -> list[str]:
    return [table for table in schema.ADDED_TABLES if not database.has_table(table)]
