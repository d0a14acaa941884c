"""Storage backends for a store: a directory, or an S3 bucket.

A store consists of immutable numbered directories. Both backends use the same layout, so a store
can be copied from one to the other file by file.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Protocol

from pdscore.scoring.errors import StoreError

_PROBE_PATH = ".conditional-write-test"
_WRITE_ID = "pdscore-write-id"
"""The metadata key that distinguishes two writes of the same content."""
_MAX_PUT_ATTEMPTS = 4


class StorageError(StoreError):
    """The storage is unreachable or denies access. Its files may be intact."""


class Storage(Protocol):
    location: str
    """The directory's path or the bucket's URL."""
    poll_seconds: float
    """The interval at which a service should poll for changes."""

    def list_numbers(self, parent: str, last_file: str) -> list[int]:
        """List the numbered directories in `parent`, sorted. `last_file` marks completion."""

    def read(self, path: str) -> bytes | None:
        """Return the content of the file at `path`, or None if it does not exist."""

    def publish(self, parent: str, number: int, files: Mapping[str, bytes]) -> bool:
        """Create directory `number` atomically. Return False if it exists already."""


def open_storage(location: str | os.PathLike[str]) -> Storage:
    text = os.fspath(location)
    if re.match(r"s3://[^/]", text):
        return BucketStorage(text)
    if re.match(r"s3:/|\w{2,}://", text):
        raise StoreError("A store must be a directory path, or a URL like s3://bucket/prefix.")
    return DirectoryStorage(Path(text))


class DirectoryStorage:
    """Publishes by renaming a staging directory, which fails if the target exists."""

    poll_seconds = 0.25

    def __init__(self, root: Path) -> None:
        self.root = root
        self.location = str(root)

    def list_numbers(self, parent: str, last_file: str) -> list[int]:
        with self._translate_errors("read"), suppress(FileNotFoundError):
            names = os.listdir(self.root / parent)
            return sorted(int(name) for name in names if name.isascii() and name.isdigit())
        return []

    def read(self, path: str) -> bytes | None:
        with self._translate_errors("read"), suppress(FileNotFoundError):
            return (self.root / path).read_bytes()
        return None

    def publish(self, parent: str, number: int, files: Mapping[str, bytes]) -> bool:
        target = self.root / parent / str(number)
        staging_path = target.with_name(f".staging-{uuid.uuid4().hex}")
        with self._translate_errors("write to"):
            try:
                _write_durably(staging_path, files)
                staging_path.rename(target)
            except OSError:
                if target.exists():
                    return False
                raise
            finally:
                shutil.rmtree(staging_path, ignore_errors=True)
            _sync_directory(target.parent)
        return True

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
            raise StorageError(f"Cannot {action} the store {self.location}. {cause}.") from error


def _write_durably(directory: Path, files: Mapping[str, bytes]) -> None:
    directory.mkdir(parents=True)
    for name, content in files.items():
        with (directory / name).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        (directory / name).chmod((directory / name).stat().st_mode & 0o444)
    _sync_directory(directory)


def _sync_directory(directory: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class BucketStorage:
    """Publishes by conditional writes, since S3 cannot rename.

    The first file claims the number, and the directory is listed only once the last file exists.
    The endpoint, region and credentials come from the standard `AWS_*` variables.
    """

    poll_seconds = 3.0

    def __init__(self, url: str) -> None:
        try:
            from obstore.store import S3Store
        except ImportError as error:
            raise StoreError("A store in S3 needs an extra: pip install 'pdscore[s3]'") from error
        self.location = url.rstrip("/")
        with self._translate_errors("open"):
            self._bucket = S3Store.from_url(
                self.location,
                # Plain HTTP is used only if the endpoint that the user gives starts with http://.
                client_options={"allow_http": True},
                # The library's default retries for three minutes before it reports an outage.
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
            )

    def list_numbers(self, parent: str, last_file: str) -> list[int]:
        with self._translate_errors("read"):
            paths = [entry["path"] for entry in self._bucket.list(parent or None).collect()]
        pattern = re.compile(re.escape(parent) + r"/?([0-9]+)/" + re.escape(last_file))
        return sorted(int(match[1]) for match in map(pattern.fullmatch, paths) if match)

    def read(self, path: str) -> bytes | None:
        with self._translate_errors("read"), suppress(FileNotFoundError):
            return bytes(self._bucket.get(path).bytes())
        return None

    def publish(self, parent: str, number: int, files: Mapping[str, bytes]) -> bool:
        directory = f"{parent}/{number}".lstrip("/")
        with self._translate_errors("write to"):
            self._require_conditional_writes()
            if self._bucket.list(directory).collect():  # Possibly an interrupted upload.
                return False
            return all(
                self._create(f"{directory}/{name}", content) for name, content in files.items()
            )

    def _require_conditional_writes(self) -> None:
        """Raise StorageError if the server accepts If-None-Match but ignores it."""
        if all(self._create(_PROBE_PATH, uuid.uuid4().bytes) for _ in range(2)):
            raise StorageError(
                f"The server of {self.location} ignores conditional writes (If-None-Match), so one "
                "writer could overwrite another's version. Nothing is saved. Upgrade the server, "
                "or keep the store in a directory and copy that to the bucket."
            )

    def _create(self, path: str, content: bytes) -> bool:
        """Write `path` unless it exists. Return False if another writer created it."""
        from obstore.exceptions import AlreadyExistsError, GenericError

        write_id = uuid.uuid4().hex
        for _ in range(_MAX_PUT_ATTEMPTS):
            try:
                self._bucket.put(path, content, mode="create", attributes={_WRITE_ID: write_id})
            except (AlreadyExistsError, GenericError) as error:
                # The PUT may have been stored although its response was a 5xx or was lost. The
                # library's retry then gets 412, so only the stored object identifies the writer.
                with suppress(FileNotFoundError):
                    stored = self._bucket.get(path)
                    stored_id = stored.attributes.get(_WRITE_ID, write_id)
                    return stored_id == write_id and bytes(stored.bytes()) == content
                last_error = error
            else:
                return True
        raise last_error

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            # Strip debugging detail, timings and ids, so that one outage has one message.
            cause = re.sub(r" in [\d.]+\w?s\b", "", str(error).partition("\n\nDebug source")[0])
            cause = re.sub(r"(?s)<\?xml.*<Code>(\w+)</Code>.*", r"\1", cause)
            raise StorageError(f"Cannot {action} the store {self.location}. {cause}") from error
