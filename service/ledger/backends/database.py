"""Ledger locations, and the interface that the SQLite and PostgreSQL backends implement."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any, ClassVar, Literal

from pdscore.scoring.errors import LedgerError, PDScoreError, SettingsError

Row = tuple[Any, ...]
Mode = Literal["read", "write", "setup"]
"""A transaction's mode. Setup transactions wait for each other beyond the lock timeout."""

_POSTGRES_SCHEMES = ("postgresql://", "postgres://")
ROWS_PER_STATEMENT = 64
"""The driver reacquires the GIL after each statement, and compiles one for each row count."""


@dataclass(frozen=True)
class Location:
    """A file's path or a PostgreSQL URL. It prints without its password."""

    url: str = field(repr=False)

    @property
    def is_postgres(self) -> bool:
        return self.url.startswith(_POSTGRES_SCHEMES)

    def __str__(self) -> str:
        if not self.is_postgres:
            return self.url
        return re.sub(r"(://[^:@]*):.*@", r"\1@", self.url.partition("?")[0])


def locate(setting: str | None, store: str | os.PathLike[str]) -> Location:
    """Return the location in `setting` (`--ledger`), or else the default file beside `store`."""
    if not setting:
        if "://" in str(store):
            raise SettingsError(
                "A store in a bucket has no directory for the default ledger. "
                "Give --ledger, with a file's path or a postgresql:// URL."
            )
        return Location(f"{os.path.abspath(store)}.ledger.sqlite")
    if setting.startswith(_POSTGRES_SCHEMES):
        # libpq would parse the rest of such a password as the host, and quote it in its errors.
        if re.search(r"[@/?].*@", setting.partition("://")[2]):
            raise SettingsError(
                "The ledger's URL is ambiguous. In its user and password, "
                "write @ as %40, / as %2F and ? as %3F."
            )
        return Location(setting)
    path = setting.removeprefix("sqlite:///")
    if "://" in path or "password=" in path or path in ("", ":memory:"):
        raise SettingsError("The ledger must be a file's path or a postgresql:// URL.")
    return Location(os.path.abspath(os.path.expanduser(path)))


class UnstorableError(PDScoreError):
    """The database works, but rejects a value: usually a character that its encoding lacks."""


class UnreachableError(LedgerError):
    """The database server accepts no connection now, but may do so later."""


class Database(ABC):
    """One connection. Every statement runs inside `transaction`."""

    DIALECT: ClassVar[dict[str, str]]
    """The values of the placeholders in the DDL scripts."""
    INSERT: ClassVar[str] = "INSERT"
    ERROR: ClassVar[type[Exception]]
    DATA_ERROR: ClassVar[type[Exception]]
    location: Location

    @abstractmethod
    def __init__(self, location: Location, *, create: bool, read_only: bool) -> None: ...

    @abstractmethod
    def execute(self, sql: str, values: Sequence[object] = ()) -> list[Row]:
        """Run a statement with a `?` for each value. `IN ?` takes a list."""

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    @abstractmethod
    def is_current(self) -> bool:
        """Return whether the connection still reaches the ledger."""

    @abstractmethod
    def scrub(self) -> list[str]:
        """Erase the remnants of deleted rows, and return notes on those that need an operator.

        Call it outside any transaction.
        """

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _begin(self, mode: Mode) -> None: ...

    @abstractmethod
    def _append(self, target: str, rows: Sequence[Row]) -> None:
        """Bulk-insert one or more `rows` into `target`."""

    def filter_storable(self, texts: list[str]) -> list[str]:
        """Return the `texts` that the database's encoding can represent, and so can be queried."""
        return texts

    def repair_numbering(self, *, force: bool) -> None:  # noqa: B027 - only sequences can lag.
        """Make the next decision's number exceed all earlier ones.

        Unless `force` is set, the check runs once for each server that the connection reaches.
        """

    def create_table(self, name: str, script: str) -> None:
        """Add the table `name` to an existing ledger by running `script`."""
        self.run_script(script)

    def run_script(self, script: str) -> None:
        """Run the statements in `script`, with its placeholders filled from `DIALECT`."""
        for statement in script.format_map(self.DIALECT).split(";"):
            self.execute(statement)

    def wait_for_writers(self) -> None:  # noqa: B027 - a no-op if writers are serialized.
        """Return once every transaction that is now inserting decisions has ended."""

    @contextmanager
    def transaction(self, mode: Mode) -> Iterator[None]:
        """Commit on success. After any failure but a rejected value, close the connection."""
        self._begin(mode)
        try:
            yield
        except (self.DATA_ERROR, UnicodeEncodeError):
            self.execute("ROLLBACK")
            raise UnstorableError("The ledger's database cannot store this text.") from None
        self._commit()

    def insert(self, target: str, rows: Sequence[Row], suffix: str = "") -> list[Row]:
        """Insert `rows` into `target`. `suffix` may hold ON CONFLICT and RETURNING clauses."""
        if rows and not suffix:
            self._append(target, rows)
            return []
        returned_rows = []
        for start in range(0, len(rows), ROWS_PER_STATEMENT):
            chunk = rows[start : start + ROWS_PER_STATEMENT]
            values_clause = build_values_clause(len(chunk), len(chunk[0]))
            sql = f"{self.INSERT} INTO {target} {values_clause} {suffix}"
            returned_rows += self.execute(sql, list(chain.from_iterable(chunk)))
        return returned_rows

    def _commit(self) -> None:
        self.execute("COMMIT")


@cache
def build_values_clause(row_count: int, column_count: int) -> str:
    row = f"({','.join('?' * column_count)})"
    return f"VALUES {','.join([row] * row_count)}"
