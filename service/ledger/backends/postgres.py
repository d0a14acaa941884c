"""The PostgreSQL backend, which several replicas can share.

No setting or prepared statement outlives a transaction, so a pooler such as PgBouncer may run each
transaction on a different connection.
"""

import re
import selectors
import time
from collections.abc import Sequence

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pdscore.scoring.errors import LedgerError
from pdscore.service.ledger.backends.database import Database, Location, Mode, Row, UnreachableError

# Without these, an unreachable server blocks a connection for many minutes.
_DEFAULT_OPTIONS = {
    "application_name": "pdscore",
    "connect_timeout": 4,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
# A replica that freezes in a transaction must not hold its locks against the others. Every query
# should follow an index, which the planner cannot tell: applicants' columns have no statistics.
_BEGIN = """
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '4s';
SET LOCAL idle_in_transaction_session_timeout = '5s';
SET LOCAL enable_seqscan = off;
SET LOCAL enable_bitmapscan = off;
SET LOCAL enable_hashagg = off;
SET LOCAL enable_sort = off;
SET LOCAL jit = off;
"""
_FORCE_SYNCHRONOUS_COMMIT = """
SELECT set_config('synchronous_commit', 'on', true)
WHERE current_setting('synchronous_commit') = 'off';
"""
# A pooler can switch servers without closing its client's connection.
_IDENTIFY_SERVER = "SELECT pg_postmaster_start_time()::text || current_database()"
_BEGIN_STATEMENTS = {
    "read": _BEGIN,
    "write": _BEGIN + _FORCE_SYNCHRONOUS_COMMIT + _IDENTIFY_SERVER,
    "setup": f"""
        BEGIN ISOLATION LEVEL READ COMMITTED;
        SET LOCAL statement_timeout = 0;
        SET LOCAL lock_timeout = 0;
        SELECT pg_advisory_xact_lock({int.from_bytes(b"pdscore")});
        SET LOCAL lock_timeout = '30s';
        SET LOCAL idle_in_transaction_session_timeout = '60s';
        {_FORCE_SYNCHRONOUS_COMMIT}""",
}
_ACTIVE_WRITERS = """
SELECT virtualtransaction FROM pg_locks
WHERE relation = 'decisions'::regclass AND mode = 'RowExclusiveLock' AND granted
AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
_WRITER_TIMEOUT_SECONDS = 60
# libpq gives no SQLSTATE for a failed connection.
_CONFIGURATION_ERROR = re.compile("authentication|password|does not exist|pg_hba|invalid|denied")
_SEQUENCE = "pg_get_serial_sequence('decisions', 'number')"
_HIGHEST_NUMBER = """
SELECT greatest((SELECT max(number) FROM decisions), value) FROM counters
WHERE name = 'highest_purged'
"""
_LAST_SEQUENCE_VALUE = f"""
SELECT last_value FROM pg_sequences WHERE format('%I.%I', schemaname, sequencename) = {_SEQUENCE}
"""
_INSERT_PLACEHOLDER = """
INSERT INTO decisions
(id, decided_at, caller, version, sha256, pd, approved, coded, request, answer)
VALUES ('', 0, '', 0, '', 0, 0, '', '', '') ON CONFLICT DO NOTHING RETURNING number
"""
_OUTCOME_GRANTS = """
SELECT privilege_type, grantee::regrole::text
FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
WHERE oid = 'outcomes'::regclass
"""
_PURGED_TABLES = "decisions, retries, overrides, outcomes, outcome_history, outcome_corrections"


class Postgres(Database):
    DIALECT = {
        "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "number": "BIGINT",
        "name": 'TEXT COLLATE "C"',
        "bytes": "BYTEA",
        "clustered": "",
    }
    ERROR = psycopg.Error
    DATA_ERROR = psycopg.DataError

    def __init__(self, location: Location, *, create: bool, read_only: bool) -> None:
        self.location = location
        try:
            options = _DEFAULT_OPTIONS | conninfo_to_dict(location.url)
        except psycopg.Error:  # Its message may quote the password.
            raise LedgerError(
                f"The URL of {location} has an unknown parameter, or a space or % that is not "
                "percent-encoded."
            ) from None
        # After a failover, find the new primary.
        if not read_only or "," in str(options.get("host")):
            options.setdefault("target_session_attrs", "read-write")
        options["client_encoding"] = "UTF8"  # Or a SQL_ASCII database returns text as bytes.
        try:
            self._connection = psycopg.connect(
                autocommit=True,
                prepare_threshold=None,
                **options,  # type: ignore[arg-type]
            )
        except psycopg.OperationalError as error:
            if _CONFIGURATION_ERROR.search(str(error)):
                raise
            cause = str(error).partition("\n")[0]
            raise UnreachableError(f"The ledger {location} is unreachable: {cause}") from None
        self._server: Row | None = None
        self._checked_server: Row | None = None
        encoding = self._connection.info.parameter_status("server_encoding")
        self._supports_all_text = encoding in ("UTF8", "SQL_ASCII")

    def execute(self, sql: str, values: Sequence[object] = ()) -> list[Row]:
        sql = sql.replace("IN ?", "= ANY(?)").replace("?", "%s")
        cursor = self._connection.execute(sql, values or None)
        return cursor.fetchall() if cursor.description else []

    def has_table(self, name: str) -> bool:
        # Unlike to_regclass, a query sees a table that was made while this one waited for a lock.
        sql = "SELECT 1 FROM pg_class WHERE relname = ? AND pg_table_is_visible(oid)"
        return bool(self.execute(sql, [name]))

    def is_current(self) -> bool:
        """Return False if the idle socket is readable, which means the server closed it."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._connection, selectors.EVENT_READ)
            return not selector.select(0)

    def filter_storable(self, texts: list[str]) -> list[str]:
        if self._supports_all_text:
            return texts
        unsupported = {
            c for c in set("".join(texts)) if not c.isascii() and not self._can_encode(c)
        }
        return [text for text in texts if unsupported.isdisjoint(text)]

    def repair_numbering(self, *, force: bool) -> None:
        """Advance a lagging sequence. Logical replication copies rows but not sequences."""
        if self._server == self._checked_server and not force:
            return
        if self._is_sequence_behind():
            self.execute(f"SELECT pg_advisory_xact_lock({int.from_bytes(b'pdnumber')})")
            if self._is_sequence_behind():  # Another replica may have held the lock.
                self._advance_sequence()
        self._checked_server = self._server

    def create_table(self, name: str, script: str) -> None:
        """Create the table `name`, and grant each role the privileges that it has on `outcomes`."""
        try:
            self.run_script(script)
        except psycopg.errors.InsufficientPrivilege:
            raise LedgerError(
                f"The ledger {self.location} lacks the table {name}, which this role may not "
                "create. Run `pdscore migrate` once, with the tables' owner in --ledger. "
                "Running replicas are not affected."
            ) from None
        for privilege, role in self.execute(_OUTCOME_GRANTS):
            grantee = "PUBLIC" if role == "-" else role
            self._connection.execute(f"GRANT {privilege} ON {name} TO {grantee}")

    def wait_for_writers(self) -> None:
        """Wait for transactions with a write lock on `decisions`, which may commit out of order."""
        if self.execute("SELECT pg_is_in_recovery()") == [(True,)]:
            raise LedgerError(
                f"{self.location} is a standby, which cannot see uncommitted transactions. "
                "Export from the primary."
            )
        deadline = time.monotonic() + _WRITER_TIMEOUT_SECONDS
        writers = set(self.execute(_ACTIVE_WRITERS))
        while writers := writers.intersection(self.execute(_ACTIVE_WRITERS)):
            if time.monotonic() > deadline:
                raise LedgerError(
                    f"A write transaction on {self.location} is still open after "
                    f"{_WRITER_TIMEOUT_SECONDS} seconds."
                )
            time.sleep(0.01)

    def scrub(self) -> list[str]:
        """Vacuum the purged tables. PostgreSQL only warns if the role may not vacuum one."""
        severities: list[str | None] = []
        self._connection.add_notice_handler(lambda x: severities.append(x.severity_nonlocalized))
        # Truncation takes an exclusive lock, which would block decisions.
        self._connection.execute(f"VACUUM (TRUNCATE false) {_PURGED_TABLES}")
        notes = [
            "No query can read what was deleted, but its bytes may remain in PostgreSQL's files, "
            "write-ahead log and backups. The tables' owner can rewrite the files, which stops "
            f"decisions while it runs: VACUUM FULL {_PURGED_TABLES};"
        ]
        if "WARNING" in severities:
            notes.append(
                "This role may not vacuum the ledger, so the deleted rows remain intact on disk "
                f"until autovacuum runs, or the tables' owner runs: VACUUM {_PURGED_TABLES};"
            )
        return notes

    def close(self) -> None:
        self._connection.close()

    def _begin(self, mode: Mode) -> None:
        cursor = self._connection.execute(_BEGIN_STATEMENTS[mode])
        if mode == "write":
            self._server = cursor.set_result(-1).fetchone()

    def _is_sequence_behind(self) -> bool:
        [(highest_number,)] = self.execute(_HIGHEST_NUMBER)
        if not highest_number:
            return False
        [(last_value,)] = self._connection.execute(_LAST_SEQUENCE_VALUE)
        if last_value is not None:
            return bool(last_value < highest_number)
        # The sequence is unused, or this role may not read it. Inserting needs no such privilege.
        with self._connection.transaction(force_rollback=True):
            inserted = self.execute(_INSERT_PLACEHOLDER)
        return not inserted or inserted[0][0] <= highest_number

    def _advance_sequence(self) -> None:
        try:
            self.execute(f"SELECT setval({_SEQUENCE}, ({_HIGHEST_NUMBER}))")
        except psycopg.errors.InsufficientPrivilege:
            raise LedgerError(
                f"The sequence of decision numbers in {self.location} is behind the table, and "
                "this role may not advance it. As the tables' owner, run: "
                "GRANT SELECT, UPDATE ON SEQUENCE decisions_number_seq TO the service's role."
            ) from None

    def _append(self, target: str, rows: Sequence[Row]) -> None:
        with self._connection.cursor().copy(f"COPY {target} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def _can_encode(self, character: str) -> bool:
        try:
            with self._connection.transaction():  # A savepoint, inside the caller's transaction.
                self.execute("SELECT ?::text", [character])
        except psycopg.DataError:
            return False
        return True
