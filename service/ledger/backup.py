"""Back up and restore a SQLite ledger."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from pdscore.model_store import Store
from pdscore.scoring.errors import LedgerError, SettingsError
from pdscore.service.ledger import schema
from pdscore.service.ledger.backends.database import Location
from pdscore.service.ledger.backends.sqlite import SQLite
from pdscore.service.ledger.backends.sqlite_file import has_stale_wal

_FILE_SUFFIXES = ("-wal", "-shm", "-journal", "")
_LOCK_TIMEOUT_SECONDS = 1


@dataclass(frozen=True)
class RestoreResult:
    decision_count: int
    replaced_path: Path | None
    """The new name of the ledger's previous files, if there were any."""


def back_up_ledger(location: Location, output_path: Path) -> int:
    """Write a snapshot of the ledger to the new file `output_path`; return its decision count."""
    _require_sqlite(location, "pg_dump")
    if os.path.lexists(output_path):
        raise SettingsError(f"{output_path} exists already. Specify another --output.")
    if str(output_path.resolve()) in (os.path.realpath(location.url) + x for x in _FILE_SUFFIXES):
        raise SettingsError(f"--output {output_path} is one of the ledger's own files.")
    if not output_path.parent.is_dir():
        raise SettingsError(f"Cannot write {output_path}: no directory {output_path.parent}.")
    with _create_snapshot(location, output_path.parent) as (snapshot_path, decision_count):
        snapshot_path.rename(output_path)
    return decision_count


def restore_ledger(location: Location, backup_path: Path, store: Store) -> RestoreResult:
    """Replace the ledger at `location` with a copy of `backup_path`, which must be `store`'s."""
    _require_sqlite(location, "pg_restore")
    ledger_path = Path(location.url).resolve()
    if not backup_path.is_file():
        raise SettingsError(f"There is no backup file at {backup_path}.")
    if ledger_path.exists() and ledger_path.samefile(backup_path):
        raise SettingsError(f"{backup_path} is the ledger itself. Specify a backup file.")
    source, owner = Location(str(backup_path.absolute())), schema.Owner(store)
    with _create_snapshot(source, ledger_path.parent, owner) as (snapshot_path, decision_count):
        _require_no_connections(ledger_path)
        replaced_path = _rename_ledger_files(ledger_path)
        snapshot_path.rename(ledger_path)
    return RestoreResult(decision_count, replaced_path)


def _require_sqlite(location: Location, program: str) -> None:
    if location.is_postgres:
        raise SettingsError(
            f"{location} is in PostgreSQL: use {program}, as in docs/reference/recovery.md."
        )


@contextmanager
def _create_snapshot(
    source: Location, directory: Path, store: schema.Owner | None = None
) -> Iterator[tuple[Path, int]]:
    """Yield a verified temporary copy of `source` in `directory`, and its decision count."""
    with TemporaryDirectory(prefix=".pdscore-", dir=directory) as temporary_directory:
        snapshot_path = Path(temporary_directory, "snapshot")
        snapshot_path.touch(0o600)
        try:
            with closing(SQLite(source, create=False, read_only=True)) as database:
                schema.verify(database, store)
                database.execute("VACUUM INTO ?", [str(snapshot_path)])
            with closing(sqlite3.connect(snapshot_path)) as snapshot:
                [(status,)] = snapshot.execute("PRAGMA integrity_check(1)")
                [(decision_count,)] = snapshot.execute("SELECT count(*) FROM decisions")
        except sqlite3.Error as error:
            raise LedgerError(f"Cannot copy {source}: {error}.") from None
        if status != "ok":
            raise LedgerError(f"{source} is corrupt: {status}.")
        _sync_path(snapshot_path)
        yield snapshot_path, decision_count
    _sync_path(directory)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _require_no_connections(ledger_path: Path) -> None:
    """Raise `LedgerError` if another connection has `ledger_path` open.

    In WAL mode even an idle connection holds a shared lock, which blocks an exclusive one.
    """
    if not ledger_path.exists() or has_stale_wal(str(ledger_path)):
        return
    with closing(sqlite3.connect(ledger_path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
        try:
            connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        except sqlite3.DatabaseError as error:  # Any other error means that the file is corrupt.
            if error.sqlite_errorname.startswith("SQLITE_BUSY"):
                raise LedgerError(
                    f"The ledger {ledger_path} is in use. Stop the service and any other "
                    "program that has it open, then restore again."
                ) from None


def _rename_ledger_files(ledger_path: Path) -> Path | None:
    """Rename the ledger with its journals, and return the new path if any of them existed."""
    new_path = Path(f"{ledger_path}.replaced-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}")
    renamed_path = None
    for suffix in _FILE_SUFFIXES:
        with suppress(FileNotFoundError):
            os.rename(f"{ledger_path}{suffix}", f"{new_path}{suffix}")
            renamed_path = new_path
    return renamed_path
