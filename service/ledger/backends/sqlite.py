"""The SQLite backend."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from itertools import chain, compress, count, islice
from pathlib import Path

import msgspec

from pdscore.scoring.errors import LedgerError
from pdscore.service.ledger.backends.database import (
    ROWS_PER_STATEMENT,
    Database,
    Location,
    Mode,
    Row,
    build_values_clause,
)
from pdscore.service.ledger.backends.sqlite_file import (
    SQLiteFile,
    get_file_id,
    open_file,
    reject_stale_wal,
)
from pdscore.service.ledger.backends.unused_space import zero_unused_space

MIN_SQLITE_VERSION = (3, 35)
READER_TIMEOUT_SECONDS = 10.0
"""How long a purge waits for a reader that still sees the deleted rows."""

_LOCK_TIMEOUT_SECONDS = 4
_SETUP_TIMEOUT_SECONDS = 3600
_STATEMENT_CACHE_SIZE = 4 * ROWS_PER_STATEMENT
_PRAGMAS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;  -- On macOS a plain fsync stops at the drive's cache.
PRAGMA secure_delete = ON;
PRAGMA wal_autocheckpoint = 0;  -- See `_lock_and_checkpoint`.
PRAGMA journal_size_limit = 67108864;
SELECT json_array();  -- Fails in a build without JSON, which `IN ?` needs.
"""
# Writers wait for a checkpoint, so each is kept to a few milliseconds' work.
_ROWS_PER_CHECKPOINT = 2000
_COMMIT_COST_IN_ROWS = 8


class SQLite(Database):
    DIALECT = {
        "serial": "INTEGER PRIMARY KEY",
        "number": "INTEGER",
        "name": "TEXT",
        "bytes": "BLOB",
        "clustered": "WITHOUT ROWID",
    }
    # To be able to undo a plain INSERT alone, SQLite copies the pages that it changes to a
    # temporary file. Any failure here undoes the whole transaction, so that is not needed.
    INSERT = "INSERT OR FAIL"
    ERROR = sqlite3.Error
    DATA_ERROR = sqlite3.DataError

    def __init__(self, location: Location, *, create: bool, read_only: bool) -> None:
        if sqlite3.sqlite_version_info < MIN_SQLITE_VERSION:
            raise LedgerError(
                f"The ledger needs SQLite 3.35 or later, and this Python has "
                f"{sqlite3.sqlite_version}. Use a newer Python, or a PostgreSQL ledger."
            )
        self.location = location
        path = Path(location.url)
        reject_stale_wal(location.url)
        if create:
            # An existing file must not be opened: closing it would drop this process's locks.
            with suppress(FileExistsError):
                path.touch(mode=0o600, exist_ok=False)
        elif not path.exists():
            raise LedgerError(
                f"There is no ledger at {location}. `pdscore serve` makes one; "
                "to use another, give --store or --ledger."
            )
        self._file: SQLiteFile | None = open_file(location.url)
        self._read_only = read_only
        self._connection = self._connect()
        self._was_in_wal_mode = self._file.is_in_wal_mode()
        self._checkpointer: sqlite3.Connection | None = None
        self._change_count = self._rows_since_checkpoint = 0

    def execute(self, sql: str, values: Sequence[object] = ()) -> list[Row]:
        if "IN ?" in sql:
            sql = sql.replace("IN ?", "IN (SELECT value FROM json_each(?))")
            values = [msgspec.json.encode(x).decode() if type(x) is list else x for x in values]
        return self._connection.execute(sql, values).fetchall()

    def has_table(self, name: str) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [name]))

    def is_current(self) -> bool:
        """Return False if the file was deleted, replaced or overwritten, which SQLite ignores."""
        try:
            return (
                self._file is not None
                and self._file.id == get_file_id(self.location.url)
                and self._file.is_in_wal_mode() == self._was_in_wal_mode
            )
        except OSError:
            return False

    def switch_to_temporary_copy(self) -> None:
        """Run all later statements on a private copy, which SQLite deletes on `close`."""
        with closing(self._connection) as original:
            self._connection = sqlite3.connect("", isolation_level=None)
            original.backup(self._connection)

    def scrub(self) -> list[str]:
        """Erase what `secure_delete` misses: the write-ahead log and the unused space in pages."""
        [(page_count, page_size, auto_vacuum)] = self.execute(
            "SELECT * FROM pragma_page_count, pragma_page_size, pragma_auto_vacuum"
        )
        # The file is closed last, since that drops this process's locks on it.
        with open(self.location.url, "r+b", buffering=0) as file:
            try:
                if (
                    auto_vacuum or page_count >= 2**25
                ):  # Other pages can then begin like a b-tree's.
                    self.execute("VACUUM")
                else:
                    zero_unused_space(
                        file, page_size, self._lock_after_checkpoint, self._write_probe
                    )
                self._truncate_wal()
            finally:
                self.close()  # The page cache is now stale.
        return []

    def close(self) -> None:
        if self._checkpointer:
            self._checkpointer.close()
        self._connection.close()
        self._file = None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{Path(self.location.url).absolute().as_uri()}?mode=rw",  # Never creates the file.
            timeout=_LOCK_TIMEOUT_SECONDS,
            isolation_level=None,
            cached_statements=_STATEMENT_CACHE_SIZE,
            uri=True,
        )
        if self._read_only:  # `_PRAGMAS` would change a backup's journal mode.
            return connection
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while True:
            try:
                connection.executescript(_PRAGMAS)
                return connection
            except sqlite3.Error as error:
                # SQLite does not wait for another process that is switching to WAL.
                if error.sqlite_errorname != "SQLITE_BUSY" or time.monotonic() > deadline:
                    connection.close()
                    raise
                time.sleep(0.02)

    def _begin(self, mode: Mode) -> None:
        if mode == "setup":
            with self._override_busy_timeout(_SETUP_TIMEOUT_SECONDS):
                self.execute("BEGIN IMMEDIATE")
        else:
            self.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")

    def _append(self, target: str, rows: Sequence[Row]) -> None:
        """Insert `rows`. Bind constant columns once, since binding takes half of the time."""
        columns = list(zip(*rows, strict=True))
        is_constant = tuple(c[0] is c[-1] and c.count(c[0]) == len(c) for c in columns)
        is_constant = (False, *is_constant[1:])  # VALUES needs a column.
        constants = [column[0] for column in compress(columns, is_constant)]
        varying = [
            # sqlite3 binds a bytearray faster than bytes. No BLOB column holds nulls.
            map(bytearray, column) if type(column[0]) is bytes else column
            for column, constant in zip(columns, is_constant, strict=True)
            if not constant
        ]
        values = chain.from_iterable(zip(*varying, strict=True))
        for start in range(0, len(rows), ROWS_PER_STATEMENT):
            row_count = min(len(rows) - start, ROWS_PER_STATEMENT)
            sql = _build_insert_statement(target, row_count, is_constant)
            self._connection.execute(sql, [*constants, *islice(values, row_count * len(varying))])

    def _commit(self) -> None:
        self.execute("COMMIT")
        previous_count, self._change_count = self._change_count, self._connection.total_changes
        if self._change_count > previous_count:
            self._rows_since_checkpoint += (
                self._change_count - previous_count + _COMMIT_COST_IN_ROWS
            )
            if self._rows_since_checkpoint >= _ROWS_PER_CHECKPOINT:
                # The rows are safe in the log whether or not this succeeds.
                with (
                    suppress(sqlite3.OperationalError),
                    self._override_busy_timeout(0.01),
                    self._lock_and_checkpoint(),
                ):
                    self._rows_since_checkpoint = 0

    @contextmanager
    def _override_busy_timeout(self, seconds: float) -> Iterator[None]:
        self.execute(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")
        try:
            yield
        finally:
            self.execute(f"PRAGMA busy_timeout = {_LOCK_TIMEOUT_SECONDS * 1000}")

    @contextmanager
    def _lock_and_checkpoint(self) -> Iterator[bool]:
        """Take the write lock, checkpoint the WAL, and yield whether the checkpoint completed.

        SQLite's automatic checkpoints run without that lock. Up to 3.51.2, a concurrent commit can
        then corrupt the file (the "WAL-reset bug").
        """
        self._checkpointer = self._checkpointer or self._connect()
        self.execute("BEGIN IMMEDIATE")
        try:
            [(busy, wal_frames, copied_frames)] = self._checkpointer.execute(
                "PRAGMA wal_checkpoint(PASSIVE)"
            )
            yield not busy and wal_frames == copied_frames
        finally:
            self._connection.commit()

    @contextmanager
    def _lock_after_checkpoint(self) -> Iterator[None]:
        """Hold the write lock at a moment when the file has the latest version of every page."""
        deadline = time.monotonic() + READER_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with self._lock_and_checkpoint() as is_complete:
                if is_complete:
                    yield
                    return
            time.sleep(0.1)
        raise _build_busy_error(self.location)

    def _truncate_wal(self) -> None:
        """Truncate the WAL once no reader lags, since TRUNCATE blocks writers while it waits."""
        deadline = time.monotonic() + READER_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            self._write_probe()
            with self._lock_after_checkpoint():
                pass
            with self._override_busy_timeout(0.1):
                [(busy, _, _)] = self.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if not busy:
                return
        raise _build_busy_error(self.location)

    def _write_probe(self) -> None:
        self.execute("UPDATE counters SET value = value + 1 WHERE name = 'probes'")


@lru_cache(_STATEMENT_CACHE_SIZE)
def _build_insert_statement(target: str, row_count: int, is_constant: tuple[bool, ...]) -> str:
    """Build an INSERT whose parameters are the constants, then each row's other values."""
    column_numbers = count(1)
    selected = ",".join(
        "?" if constant else f"column{next(column_numbers)}" for constant in is_constant
    )
    values = build_values_clause(row_count, is_constant.count(False))
    return f"{SQLite.INSERT} INTO {target} SELECT {selected} FROM ({values})"


def _build_busy_error(location: Location) -> LedgerError:
    return LedgerError(
        f"The rows are deleted, but their values are still in the files of {location}: another "
        "program, such as a backup or a query, is reading it. Run purge again when that has ended."
    )
