"""Bind a running service to the ledger that it first opened."""

import json
import os
from dataclasses import dataclass
from typing import Self

from pdscore.scoring.errors import LedgerError
from pdscore.service.ledger import schema
from pdscore.service.ledger.backends.database import Database, Location
from pdscore.service.ledger.backends.sqlite_file import FileId, SQLiteFile, open_file

_ENVIRONMENT_VARIABLE = "_PDSCORE_LEDGER_BINDING"


@dataclass
class Binding:
    """The identity that every connection of one service must find at `location`."""

    location: Location
    ledger_id: str | None = None
    file_id: FileId | None = None
    _file: SQLiteFile | None = None
    """Kept open so that its inode number is not reused."""

    @classmethod
    def inherit(cls, location: Location) -> Self:
        """Return the binding that `export` recorded for `location`, or else an empty one."""
        bindings = json.loads(os.environ.get(_ENVIRONMENT_VARIABLE, "{}"))
        ledger_id, file_id = bindings.get(str(location), (None, None))
        return cls(location, ledger_id, file_id and tuple(file_id))

    def copy_identity(self) -> "Binding":
        """Return a copy without the open file, which can be sent to a child process."""
        return Binding(self.location, self.ledger_id, self.file_id)

    def export(self) -> None:
        """Pass the binding to this process's workers, including those started later."""
        identity = self.ledger_id, self.file_id
        os.environ[_ENVIRONMENT_VARIABLE] = json.dumps({str(self.location): identity})

    def record(self, database: Database) -> None:
        """Bind to the ledger in `database`."""
        if not self.location.is_postgres:
            self._file = open_file(self.location.url)
            self.file_id = self._file.id
        self.ledger_id = schema.read_ledger_id(database)

    def verify_file(self) -> None:
        """Raise `LedgerError` if the bound file is missing, replaced or overwritten."""
        if self.file_id:
            file = open_file(self.location.url) if os.path.exists(self.location.url) else None
            if not (file and file.id == self.file_id and file.is_in_wal_mode()):
                raise self._build_error()

    def verify_ledger(self, database: Database) -> None:
        """Raise `LedgerError` unless `database` holds the bound ledger."""
        if self.ledger_id and schema.read_ledger_id(database) != self.ledger_id:
            raise self._build_error()

    def _build_error(self) -> LedgerError:
        return LedgerError(
            f"The ledger {self.location} was moved, deleted or replaced while the service ran. "
            "Put it back, or stop the service, restore a backup and start the service again."
        )
