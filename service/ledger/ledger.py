"""Access a ledger through one connection that is reopened after any failure."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta
from typing import Self

from pdscore.model_store import Store
from pdscore.scoring.errors import LedgerError
from pdscore.service.ledger import migrations, schema
from pdscore.service.ledger.backends.database import (
    Database,
    Location,
    Mode,
    Row,
    UnreachableError,
    UnstorableError,
)
from pdscore.service.ledger.backends.sqlite import SQLite
from pdscore.service.ledger.binding import Binding

Clock = Callable[[], float]
"""Seconds since 1970."""

DAY = 86_400_000
"""One day in milliseconds, the ledger's time unit."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_log = logging.getLogger("pdscore.ledger")


class Ledger:
    """A single-threaded ledger handle. If `store` is set, the ledger must belong to it.

    Unless `create` is set, read transactions change nothing: the first write migrates the ledger.
    A `binding` restricts every connection to the ledger that was first opened with it.
    """

    def __init__(
        self,
        location: Location,
        clock: Clock = time.time,
        *,
        create: bool = False,
        store: Store | schema.Owner | None = None,
        binding: Binding | None = None,
    ) -> None:
        self.location = location
        self.clock = clock
        self._create = create
        self._store = schema.Owner(store) if isinstance(store, Store) else store
        self._binding = binding
        self._database: Database | None = None
        self._read_only = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def create(self) -> None:
        """Create the ledger if it does not exist, and verify that it is writable."""
        with (
            Ledger(self.location, create=True, store=self._store, binding=self._binding) as ledger,
            ledger.transaction() as database,
        ):
            add_to_counter(database, "probes", 1)

    def connect(self) -> None:
        """Open the connection for writing, which migrates the ledger."""
        with self.acquire_connection():
            pass

    def assign_store(self, store: Store) -> None:
        """Make `store` the ledger's owner, in place of the store that it replaces."""
        owner = schema.Owner(store)
        with self.transaction() as database:
            schema.assign(database, owner)

    def get_timestamp(self) -> int:
        """Return the current time in epoch milliseconds."""
        return int(self.clock() * 1000)

    def get_current_date(self) -> date:
        return datetime.fromtimestamp(self.clock(), UTC).date()

    @contextmanager
    def acquire_connection(self, mode: Mode = "write") -> Iterator[Database]:
        """Yield the database, reconnecting if needed. Convert driver errors to `LedgerError`."""
        backend = _get_backend_class(self.location)
        read_only = mode == "read" and not self._create
        try:
            database = self._database
            if not (database and database.is_current()) or (self._read_only and not read_only):
                database = self._reconnect(backend, read_only=read_only)
            yield database
        except UnstorableError:
            raise
        except (backend.ERROR, OSError) as error:
            self.close()
            # PostgreSQL's further lines may quote an applicant's row.
            cause = str(error).partition("\n")[0]
            raise LedgerError(f"The ledger {self.location} cannot be used: {cause}") from None
        except BaseException:
            self.close()
            raise

    @contextmanager
    def transaction(self, mode: Mode = "write") -> Iterator[Database]:
        """Yield the database inside a transaction of the given `mode`.

        Keep it short: SQLite has one write lock, and its WAL grows while a read is open.
        """
        with self.acquire_connection(mode) as database, database.transaction(mode):
            yield database

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Row]:
        """Run `sql` with `values` in its own read transaction."""
        with self.transaction("read") as database:
            return database.execute(sql, values)

    def close(self) -> None:
        database, self._database = self._database, None
        if database:
            database.close()

    def _reconnect(self, backend: type[Database], *, read_only: bool) -> Database:
        self.close()
        binding = self._binding or Binding(self.location)
        binding.verify_file()
        create = self._create and binding.ledger_id is None
        self._database = database = backend(self.location, create=create, read_only=read_only)
        self._read_only = read_only
        binding.verify_ledger(database)
        if read_only:
            migrations.prepare_for_reading(database, self._store)
        else:
            migrations.prepare(database, self._store, create=create)
        if self._binding:
            binding.record(database)
        return database


def prepare_ledger(location: Location, store: Store) -> None:
    """Create or migrate `store`'s ledger at `location`, and bind the workers to it.

    If the server is unreachable, each worker does so when it first connects.
    """
    binding = Binding(location)
    try:
        Ledger(location, store=store, binding=binding).create()
    except UnreachableError as error:
        _log.warning("Decisions get 503 until the database is reachable. %s", error)
    binding.export()


def read_counter(database: Database, name: str) -> int:
    [(value,)] = database.execute("SELECT value FROM counters WHERE name = ?", [name])
    return int(value)


def add_to_counter(database: Database, name: str, amount: int) -> int:
    """Add `amount` to the counter `name`, lock it until commit, and return the new value.

    Overrides, outcomes and purges all increment `revision` first, which serializes them.
    """
    [(value,)] = database.execute(
        "UPDATE counters SET value = value + ? WHERE name = ? RETURNING value", [amount, name]
    )
    return int(value)


def to_datetime(milliseconds: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=milliseconds)


def to_epoch_milliseconds(day: date) -> int:
    return (day - _EPOCH.date()).days * DAY


def _get_backend_class(location: Location) -> type[Database]:
    if not location.is_postgres:
        return SQLite
    try:
        from pdscore.service.ledger.backends.postgres import Postgres
    except ImportError:
        raise LedgerError(
            "A PostgreSQL ledger needs its driver: install pdscore with the `postgres` extra."
        ) from None
    return Postgres
