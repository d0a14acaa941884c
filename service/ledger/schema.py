"""The ledger's current tables, and which store they belong to.

Times are milliseconds since 1970 and dates are ISO text, both in UTC.
"""

from pathlib import Path

from pdscore.model_store import Store
from pdscore.scoring.errors import LedgerError
from pdscore.service.ledger.backends.database import Database

VERSION = 2

ADDED_TABLES = {
    path.stem: path.read_text() for path in sorted(Path(__file__).parent.glob("additions/*.sql"))
}
"""Scripts by table name. 0.2.0 ignores these tables, so adding one leaves `VERSION` unchanged."""

# A migration alters these two in place, so that it is quick and analysts keep their grants.
IN_PLACE_TABLES = """
CREATE TABLE decisions (
    number {serial},
    id {name} NOT NULL UNIQUE,
    decided_at BIGINT NOT NULL,
    caller {name} NOT NULL,
    idempotency_key {name},
    application_id {name},
    version INTEGER NOT NULL,
    sha256 TEXT NOT NULL,
    pd DOUBLE PRECISION NOT NULL,
    approved SMALLINT NOT NULL,
    coded {bytes} NOT NULL,
    request TEXT NOT NULL,
    answer TEXT NOT NULL,
    request_id TEXT,
    trace_id TEXT
);

CREATE TABLE outcomes (
    decision {number} PRIMARY KEY,
    outcome TEXT NOT NULL,
    date TEXT NOT NULL
)
"""
REBUILT_SCHEMA = """
CREATE INDEX quotes ON decisions (application_id, number) WHERE application_id IS NOT NULL;

CREATE TABLE retries (
    key_hash {bytes} PRIMARY KEY,
    caller {name} NOT NULL,
    decided_at BIGINT NOT NULL,
    fingerprint {bytes} NOT NULL,
    model TEXT,
    results TEXT NOT NULL,
    errors TEXT
) {clustered};

CREATE TABLE overrides (
    decision BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    action TEXT NOT NULL,
    reason TEXT NOT NULL,
    made_by TEXT NOT NULL,
    caller TEXT NOT NULL,
    recorded_at BIGINT NOT NULL,
    idempotency_key TEXT,
    PRIMARY KEY (decision, revision)
) {clustered};

CREATE TABLE outcome_history (
    decision BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    outcome TEXT NOT NULL,
    date TEXT NOT NULL,
    caller TEXT NOT NULL,
    recorded_at BIGINT NOT NULL,
    PRIMARY KEY (decision, revision)
) {clustered};

CREATE TABLE refusals (
    day TEXT NOT NULL,
    caller TEXT NOT NULL,
    version INTEGER NOT NULL,
    field TEXT NOT NULL,
    cause TEXT NOT NULL,
    applications BIGINT NOT NULL,
    PRIMARY KEY (day, caller, version, field, cause)
);

CREATE TABLE counters (name TEXT PRIMARY KEY, value BIGINT NOT NULL);
INSERT INTO counters VALUES ('probes', 0), ('revision', 0), ('highest_purged', 0)
"""
LEDGER_TABLE = """
CREATE TABLE ledger (schema_version INTEGER PRIMARY KEY, id TEXT NOT NULL, store TEXT)
"""

PRIVATE_COLUMNS = {
    "decisions": "id idempotency_key application_id pd coded request answer request_id trace_id",
    "retries": "fingerprint results errors",
    "overrides": "reason made_by idempotency_key",
    "outcomes": "date",
    "outcome_history": "date",
}
"""ANALYZE would copy samples of these into `pg_stats`, where no purge could reach them."""


class Owner:
    """A store's identity and hashes, read once so that a store outage does not block the ledger."""

    def __init__(self, store: Store) -> None:
        self.location = store.location
        self.identity = store.read_identity()
        self.hashes = set(store.read_hashes())


def verify(database: Database, store: Owner | None) -> int:
    """Return the schema version. Raise `LedgerError` for no ledger, or another `store`'s."""
    with database.transaction("read"):
        version = read_version(database)
        if version is None:
            raise LedgerError(f"{database.location} holds no ledger. `pdscore serve` makes one.")
        if store and version == VERSION:
            is_claimed_by(database, store)
    return version


def read_ledger_id(database: Database) -> str | None:
    """Return None unless `database` holds a ledger with the current schema."""
    with database.transaction("read"):
        if read_version(database) != VERSION:
            return None
        return str(database.execute("SELECT id FROM ledger")[0][0])


def assign(database: Database, store: Owner) -> None:
    """Record `store` as the ledger's owner."""
    database.execute("UPDATE ledger SET store = ?", [store.identity])


def read_version(database: Database) -> int | None:
    """Return the schema version, or None if `database` holds no ledger."""
    if not database.has_table("ledger"):
        return None
    [(version,)] = database.execute("SELECT schema_version FROM ledger")
    if version > VERSION:
        raise LedgerError(
            f"The ledger {database.location} has schema {version}, which is newer than this "
            f"pdscore reads ({VERSION}). Upgrade pdscore to use it."
        )
    return int(version)


def is_claimed_by(database: Database, store: Owner) -> bool:
    """Return True if `store` owns the ledger, or False if it has no owner yet.

    Raise `LedgerError` if it belongs to another store. The last decision's model also proves
    ownership, since a store's earliest version may have been removed.
    """
    [(recorded_identity,)] = database.execute("SELECT store FROM ledger")
    last_rows = database.execute("SELECT sha256 FROM decisions ORDER BY number DESC LIMIT 1")
    known_hashes = [
        sha256 for sha256 in (recorded_identity, last_rows and last_rows[0][0]) if sha256
    ]
    if known_hashes and store.hashes.isdisjoint(known_hashes):
        raise LedgerError(
            f"The ledger {database.location} belongs to another store than {store.location}. "
            "Each product needs its own: give another --ledger. If this store replaces the "
            "earlier one, `pdscore adopt` hands the ledger over to it."
        )
    # By the next connection, the last decision may be from a newer version.
    store.hashes.update(known_hashes[:1])
    return recorded_identity is not None


def configure_postgres(database: Database) -> None:
    """Set the tables' autovacuum and statistics options, which SQLite does not have."""
    if database.location.is_postgres:
        # By default each vacuum waits for the table to grow by a fifth, so each is longer.
        database.execute(
            """ALTER TABLE decisions SET (autovacuum_vacuum_insert_scale_factor = 0,
            autovacuum_vacuum_insert_threshold = 100000)"""
        )
        for table, columns in PRIVATE_COLUMNS.items():
            changes = ", ".join(f"ALTER {column} SET STATISTICS 0" for column in columns.split())
            database.execute(f"ALTER TABLE {table} {changes}")
