"""The append-only log of champion and canary changes, and the resulting deployment."""

import getpass
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

import pydantic

from pdscore.model_store.storage import Storage
from pdscore.scoring.errors import StoreError
from pdscore.scoring.values import Frozen

_DIRECTORY = "history"
_FILE_NAME = "change.json"


def get_username() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return f"uid {os.getuid()}"


def get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Change(Frozen):
    action: Literal["promote", "rollback", "canary", "stop_canary"]
    version: int
    """The new champion or, for the canary's two actions, the canary."""
    share: float | None = pydantic.Field(default=None, exclude_if=lambda value: value is None)
    """The fraction of applications routed to a new canary."""
    at: str = pydantic.Field(default_factory=get_timestamp)
    by: str = pydantic.Field(default_factory=get_username)
    reason: str | None = None
    failed_checks: tuple[str, ...] = ()
    breaking: tuple[str, ...] = ()
    """The changes that may reject requests that the previous champion accepted."""


@dataclass(frozen=True)
class Deployment:
    """The versions that serve requests."""

    champions: tuple[int, ...] = ()
    """The champions that have not been rolled back, oldest first."""
    canary: int | None = None
    share: float = 0.0
    """The fraction of applications routed to the canary. At 0 it is a shadow."""
    deployed: tuple[int, ...] = ()
    """Every version that has ever been champion or canary, the most recent last."""

    @property
    def champion(self) -> int | None:
        return self.champions[-1] if self.champions else None

    @classmethod
    def apply_changes(cls, changes: Iterable[Change]) -> "Deployment":
        deployment = cls()
        for change in changes:
            deployment = deployment._apply(change)
        return deployment

    def _apply(self, change: Change) -> "Deployment":
        deployed = (*(n for n in self.deployed if n != change.version), change.version)
        match change.action:
            case "promote":
                return Deployment((*self.champions, change.version), deployed=deployed)
            case "rollback":
                return Deployment((*self.champions[:-2], change.version), deployed=deployed)
            case "canary":
                return Deployment(self.champions, change.version, change.share or 0.0, deployed)
            case "stop_canary":
                return replace(self, canary=None, share=0.0)


class History:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._changes: dict[int, Change] = {}

    def read_changes(self) -> dict[int, Change]:
        """Return the changes by number. If none is new, only the last file is read."""
        numbers, cached = self._storage.list_numbers(_DIRECTORY, _FILE_NAME), self._changes
        # The last change is read again because the whole store may have been replaced.
        if numbers != list(cached) or (numbers and self._read(numbers[-1]) != cached[numbers[-1]]):
            self._changes = cached = {number: self._read(number) for number in numbers}
        return cached

    def append(self, change: Change, *, after: Iterable[int]) -> bool:
        """Append `change`. Return False if a change newer than the numbers in `after` exists."""
        content = f"{change.model_dump_json(indent=1)}\n".encode()
        return self._storage.publish(_DIRECTORY, max(after, default=0) + 1, {_FILE_NAME: content})

    def _read(self, number: int) -> Change:
        path = f"{_DIRECTORY}/{number}/{_FILE_NAME}"
        try:
            return Change.model_validate_json(self._storage.read(path) or b"")
        except pydantic.ValidationError as error:
            raise StoreError(
                f"The store's history is damaged: cannot read {self._storage.location}/{path}. "
                "If a newer pdscore wrote it, upgrade this one."
            ) from error
