"""Inspect a SQLite ledger's file without releasing this process's locks on it."""

import os
import threading
import weakref
from pathlib import Path

from pdscore.scoring.errors import LedgerError

FileId = tuple[int, int]
"""The device and inode numbers."""

_WRITE_VERSION_OFFSET = 18
_WAL_WRITE_VERSION = b"\x02"


class SQLiteFile:
    """A read-only descriptor that all of this process's connections to one file share.

    Closing any descriptor releases the process's POSIX locks on the file. Each connection
    therefore references this object, and the descriptor closes with the last reference.
    """

    def __init__(self, path: str) -> None:
        self.id = get_file_id(path)
        self._descriptor = os.open(path, os.O_RDONLY)
        self._lock = threading.Lock()
        weakref.finalize(self, os.close, self._descriptor)

    def is_in_wal_mode(self) -> bool:
        """Return True for a ledger that was written in place, and False for a backup."""
        with self._lock:
            os.lseek(self._descriptor, _WRITE_VERSION_OFFSET, os.SEEK_SET)
            return os.read(self._descriptor, 1) == _WAL_WRITE_VERSION


_open_files = weakref.WeakValueDictionary[FileId, SQLiteFile]()
_open_files_lock = threading.Lock()


def open_file(path: str) -> SQLiteFile:
    """Return the shared descriptor of the file at `path`."""
    with _open_files_lock:
        file = _open_files.get(get_file_id(path)) or SQLiteFile(path)
        _open_files[file.id] = file
        return file


def get_file_id(path: str) -> FileId:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def has_stale_wal(path: str) -> bool:
    """Return True if a write-ahead log remains from a file that is no longer at `path`."""
    try:
        if not os.path.getsize(f"{os.path.realpath(path)}-wal"):
            return False
    except FileNotFoundError:
        return False
    return not (Path(path).exists() and open_file(path).is_in_wal_mode())


def reject_stale_wal(path: str) -> None:
    """Raise `LedgerError` where SQLite would apply or delete another file's write-ahead log."""
    if has_stale_wal(path):
        raise LedgerError(
            f"{path}-wal belongs to a ledger file that was moved, deleted or overwritten. "
            "Move that file back, or run `pdscore restore BACKUP`."
        )
