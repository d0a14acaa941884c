"""Atomic, guarded writing of output files.

An output may replace only an earlier output of the same kind, so a mistake such as
`--output loans.csv` cannot destroy data, a ledger or a store.
"""

import os
import re
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pdscore.scoring.errors import SettingsError

_SAMPLE_BYTES = 1 << 20
_STOP_SIGNALS = [signum for signum in signal.Signals if signum.name in ("SIGTERM", "SIGHUP")]


@dataclass(frozen=True)
class OutputKind:
    """A type of output, and how to recognise an existing file of that type."""

    name: str
    """For messages, such as "an HTML page"."""
    suffixes: tuple[str, ...] = ()
    """The allowed file name suffixes. If empty, any name is allowed."""
    signature: bytes | None = None
    """A regular expression that matches in the first or last megabyte of such a file.

    Without one, an existing file is never replaced.
    """
    is_private: bool = True
    """Only the owner can read it, as for the ledger. False if it holds no applicant's row."""
    is_directory: bool = False


HTML_PAGE = OutputKind(
    "an HTML page", (".html", ".htm"), rb"(?i)\A\s*<(!doctype )?html", is_private=False
)
OPENAPI_SPEC = OutputKind(
    "an OpenAPI spec", (".json", ".yaml", ".yml"), rb'\A\s*\{\s*"openapi"', is_private=False
)
NEW_FILE = OutputKind("a new file", is_private=False)


@contextmanager
def open_output_path(
    path: Path, kind: OutputKind, inputs: Iterable[Path | None] = ()
) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block raises no error.

    `path` is checked on entry, so slow work inside the block is not wasted on a bad name.
    `inputs` are the files and directories that the command reads. A private output has its final
    mode before the block starts. An error, Ctrl-C or SIGTERM removes the temporary path.
    """
    target = Path(os.path.realpath(path))
    _check_destination(path, target, kind, inputs)
    _check_replaceable(path, kind)
    temporary_path = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex}.partial")
    with _exit_on_stop_signals():
        try:
            if kind.is_directory:
                temporary_path.mkdir(0o700 if kind.is_private else 0o777)
            elif kind.is_private:
                temporary_path.touch(0o600)
            elif target.exists():  # Results that were private stay private.
                temporary_path.touch(target.stat().st_mode & 0o777 | 0o600)
            yield temporary_path
            if temporary_path.is_file():
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
            _check_replaceable(path, kind)
            temporary_path.replace(target)
        except OSError as error:
            if error.filename not in (None, str(temporary_path)):
                raise
            raise SettingsError(f"Cannot write {path}: {error.strerror or error}.") from error
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)
            if temporary_path.exists():
                temporary_path.unlink()


def _check_destination(
    path: Path, target: Path, kind: OutputKind, inputs: Iterable[Path | None]
) -> None:
    for source in inputs:
        if source is None or not source.exists():
            continue
        if target.exists() and target.samefile(source):
            raise SettingsError(f"The output would overwrite the input {source}. Use another path.")
        if source.resolve() in target.parents:
            raise SettingsError(f"The output would be inside the input {source}. Use another path.")
    if kind.suffixes and path.suffix.lower() not in kind.suffixes:
        suffixes = " or ".join(kind.suffixes)
        raise SettingsError(f"The output must end in {suffixes}, and {path} does not.")
    if re.search(r"\.sqlite(-wal|-shm|-journal)?$", target.name):
        raise SettingsError(f"{path} has the name of a ledger. Use another output path.")
    if not target.parent.is_dir():
        raise SettingsError(f"Cannot write {path}: there is no directory {path.parent}.")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise SettingsError(f"Cannot write {path}: permission denied.")
    in_store = any((target.parent / name).exists() for name in ("model.json", "change.json"))
    if in_store and target.parent.name.isdigit():
        raise SettingsError(f"{path} is inside a model store. Use another output path.")


def _check_replaceable(path: Path, kind: OutputKind) -> None:
    if not path.exists():
        return
    if kind.signature is None or not path.is_file():
        raise SettingsError(f"{path} exists already. Remove it, or use another output path.")
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
        file.seek(max(file.tell(), path.stat().st_size - _SAMPLE_BYTES))
        sample += file.read()
    if sample and not re.search(kind.signature, sample):
        raise SettingsError(
            f"{path} exists and is not {kind.name}, so it will not be replaced. "
            "Remove it, or use another output path."
        )


@contextmanager
def _exit_on_stop_signals() -> Iterator[None]:
    """Convert SIGTERM and SIGHUP to `SystemExit`, so that `finally` clauses run."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signums = [
        signum
        for signum in _STOP_SIGNALS
        if is_main_thread and signal.getsignal(signum) == signal.SIG_DFL
    ]
    for signum in signums:
        signal.signal(signum, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for signum in signums:
            signal.signal(signum, signal.SIG_DFL)
