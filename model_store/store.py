"""The versions of one model, and the rules for making one the champion or the canary."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pdscore.model_store.artifact import HASHES, Artifact
from pdscore.model_store.compatibility import (
    find_breaking_differences,
    find_changed_reason_codes,
    inherit_reason_codes,
)
from pdscore.model_store.history import Change, Deployment, History
from pdscore.model_store.storage import DirectoryStorage, StorageError, open_storage
from pdscore.model_store.version import Version, read_model_sha256
from pdscore.scoring.errors import SettingsError, StoreError
from pdscore.scoring.model import Model


class Store:
    """The versions of one model, and their deployment history.

    It is safe to use from several processes at once, and to kill at any point.

    Args:
        path: A directory, or an `s3://bucket/prefix` URL.

    Raises:
        StoreError: `path` is an unsupported URL, or the `s3` extra is not installed.
    """

    def __init__(self, path: str | os.PathLike[str] = "models") -> None:
        self._storage = open_storage(path)
        self._history = History(self._storage)
        self.location = self._storage.location
        self.poll_seconds = self._storage.poll_seconds

    @property
    def path(self) -> Path:
        """The store's directory. `location` names a store of either kind."""
        if not isinstance(self._storage, DirectoryStorage):
            raise StoreError(f"{self.location} is in a bucket, and has no local path.")
        return self._storage.root

    def versions(self) -> list[int]:
        """Return the version numbers in increasing order."""
        return self._storage.list_numbers("", HASHES)

    def history(self) -> list[Change]:
        """Return all changes of champion or canary, oldest first."""
        return list(self._history.read_changes().values())

    def read_deployment(self) -> Deployment:
        """Read the champion and the canary. This is cheap enough to call every `poll_seconds`."""
        return Deployment.apply_changes(self.history())

    def champion(self) -> int | None:
        """Return the champion's version number, or None if there is no champion."""
        return self.read_deployment().champion

    def read_hashes(self) -> list[str]:
        """Read the SHA-256 of each version's model, oldest first."""
        hashes = (read_model_sha256(self._storage, number) for number in self.versions())
        return [sha256 for sha256 in hashes if sha256]

    def read_identity(self) -> str:
        """Read the hash of the oldest version's model, which is equal in all copies of a store."""
        if hashes := self.read_hashes():
            return hashes[0]
        raise self._build_missing_version_error(None)

    def holds(self, sha256: str) -> bool:
        """Return whether any version's model has the hash `sha256`."""
        return sha256 in self.read_hashes()

    def load(self, version: int | None = None) -> Version:
        """Load a version and verify its hashes and reference cases.

        Args:
            version: The version number. Defaults to the champion.

        Returns:
            The verified version.

        Raises:
            StoreError: The version is missing, corrupt or in a newer format, or `version` is None
                and there is no champion.
        """
        number = self.champion() if version is None else version
        if number is None or number not in self.versions():
            raise self._build_missing_version_error(number)
        return Version(self._storage, number)

    def load_servable(self, version: int | None = None) -> Version:
        """Load `version`, which must have passed its checks or have a recorded override."""
        loaded = self.load(version)
        if loaded.failed_checks and loaded.number not in self.read_deployment().deployed:
            raise StoreError(
                _format_list(f"Version {loaded.number} failed its checks:", loaded.failed_checks)
                + "\nTo serve it anyway, first record why: "
                f'`pdscore promote {loaded.number} --force "your reason"`.'
            )
        return loaded

    def load_deployed_models(self, deployment: Deployment) -> list[Model]:
        """Load the model of every current or past champion or canary, most recent last."""
        return list(self._load_models(deployment.deployed).values())

    def save(self, artifact: Artifact, *, force: str | None = None) -> Version:
        """Add a version. The first becomes champion if it passes its checks, or if forced.

        A field keeps the reason code that it has in the store's earlier versions.

        Args:
            artifact: The trained model and its records.
            force: The reason for promoting a first version that failed its checks.

        Returns:
            The stored version.

        Raises:
            StoreError: The storage cannot be read or written.
        """
        number = 0
        while True:
            earlier = self.versions()
            number = max([number, *earlier]) + 1
            model = inherit_reason_codes(artifact.model, list(self._load_models(earlier).values()))
            if self._storage.publish("", number, replace(artifact, model=model).serialize_files()):
                break
        version = self.load(number)
        failed_checks = version.failed_checks
        if number == 1 and (not failed_checks or (force and force.strip())):
            change = Change(
                action="promote", version=number, reason=force, failed_checks=failed_checks
            )
            self._history.append(change, after=())
        return version

    def promote(
        self, version: int, *, force: str | None = None, allow_breaking: bool = False
    ) -> Change:
        """Make a version the champion, and end any canary.

        Args:
            version: The version's number.
            force: The reason for overriding its failed checks.
            allow_breaking: Proceed even if it rejects requests that the champion accepts.

        Returns:
            The recorded change.

        Raises:
            StoreError: `version` is missing or corrupt, needs `force` or `allow_breaking`, or
                another process changed the deployment concurrently.
        """
        prior_changes, deployment = self._read_state()
        candidate = self.load(version)
        if version == deployment.champion:
            return (
                self.stop_canary()
                if deployment.canary
                else _find_last_promotion(version, prior_changes)
            )
        failed_checks = _require_check_override(candidate, force)
        breaking = self._find_breaking_changes(deployment, candidate)
        _reject_breaking_changes(candidate, breaking, allow_breaking)
        change = Change(
            action="promote",
            version=version,
            reason=force,
            failed_checks=failed_checks,
            breaking=breaking,
        )
        return self._append_change(change, prior_changes)

    def rollback(self) -> Change:
        """End the canary if there is one, and otherwise return to the previous champion.

        Each further call goes one champion further back.

        Returns:
            The recorded change.

        Raises:
            StoreError: There is no canary and no loadable earlier champion, or another process
                changed the deployment concurrently.
        """
        prior_changes, deployment = self._read_state()
        if deployment.canary:
            return self._append_change(
                Change(action="stop_canary", version=deployment.canary), prior_changes
            )
        if len(deployment.champions) < 2:
            raise StoreError(f"{self.location} has no earlier champion to roll back to.")
        earlier = self.load(deployment.champions[-2])
        breaking = self._find_breaking_changes(deployment, earlier)
        change = Change(action="rollback", version=earlier.number, breaking=breaking)
        return self._append_change(change, prior_changes)

    def start_canary(
        self, version: int, share: float, *, force: str | None = None, allow_breaking: bool = False
    ) -> Change:
        """Route a fraction of applications to `version`, replacing any other canary.

        Args:
            version: The version's number.
            share: From 0 to 1. At 0 it serves nothing, but its fields are accepted and stored.
            force: The reason for overriding its failed checks.
            allow_breaking: Proceed even if it rejects values that the champion accepts.

        Returns:
            The recorded change.

        Raises:
            SettingsError: `share` is outside [0, 1].
            StoreError: There is no champion, `version` is the champion, or as for `promote`.
        """
        if not 0 <= share <= 1:
            raise SettingsError(f"The share must be from 0 to 1, not {share:g}. For 5%, give 0.05.")
        prior_changes, deployment = self._read_state()
        candidate = self.load(version)
        if deployment.champion is None:
            raise StoreError(f"{self.location} has no champion, which a canary requires.")
        if version == deployment.champion:
            raise StoreError(f"Version {version} is the champion, so it cannot be the canary.")
        failed_checks = _require_check_override(candidate, force)
        # A request that lacks one of the canary's fields goes to the champion.
        breaking = (
            self._find_breaking_changes(deployment, candidate, new_fields=False) if share else ()
        )
        _reject_breaking_changes(candidate, breaking, allow_breaking)
        change = Change(
            action="canary",
            version=version,
            share=share,
            reason=force,
            failed_checks=failed_checks,
            breaking=breaking,
        )
        return self._append_change(change, prior_changes)

    def stop_canary(self) -> Change:
        """Route all applications to the champion.

        Returns:
            The recorded change.

        Raises:
            StoreError: There is no canary, or another process changed the deployment concurrently.
        """
        prior_changes, deployment = self._read_state()
        if deployment.canary is None:
            raise StoreError(f"{self.location} has no canary to stop.")
        return self._append_change(
            Change(action="stop_canary", version=deployment.canary), prior_changes
        )

    def _read_state(self) -> tuple[dict[int, Change], Deployment]:
        changes = self._history.read_changes()
        return changes, Deployment.apply_changes(changes.values())

    def _append_change(self, change: Change, prior_changes: dict[int, Change]) -> Change:
        if not self._history.append(change, after=prior_changes):
            raise StoreError("The champion or canary was changed by someone else. Try again.")
        return change

    def _find_breaking_changes(
        self, deployment: Deployment, candidate: Version, *, new_fields: bool = True
    ) -> tuple[str, ...]:
        models = self._load_models(deployment.champions)
        # A corrupt champion cannot serve requests, and must not block its successor.
        if deployment.champion is None or deployment.champion not in models:
            return ()
        champion = models.pop(deployment.champion)
        return (
            *find_breaking_differences(champion, candidate.model, new_fields=new_fields),
            *find_changed_reason_codes([*models.values(), champion], candidate.model),
        )

    def _load_models(self, numbers: Iterable[int]) -> dict[int, Model]:
        """Load the models of versions `numbers`, skipping corrupt or deleted ones."""
        models = {}
        for number in numbers:
            try:
                models[number] = Version(self._storage, number).model
            except StorageError:
                raise
            except StoreError:
                continue
        return models

    def _build_missing_version_error(self, number: int | None) -> StoreError:
        numbers = ", ".join(map(str, self.versions()))
        if not numbers:
            problem = "holds no model. Run `pdscore train`, or give --store."
        elif number is None:
            problem = "has no champion. Run `pdscore promote N`, or give --version."
        else:
            problem = f"has no version {number}."
        listing = f" Its versions: {numbers}." if numbers else ""
        return StoreError(f"{self.location} {problem}{listing}")


def _find_last_promotion(champion: int, changes: dict[int, Change]) -> Change:
    return next(change for change in reversed(changes.values()) if change.version == champion)


def _require_check_override(candidate: Version, force: str | None) -> tuple[str, ...]:
    if candidate.failed_checks and not (force and force.strip()):
        raise StoreError(
            _format_list(f"Version {candidate.number} failed its checks:", candidate.failed_checks)
            + '\nTo use it anyway, give --force "your reason".'
        )
    return candidate.failed_checks


def _reject_breaking_changes(candidate: Version, breaking: tuple[str, ...], allowed: bool) -> None:
    if breaking and not allowed:
        heading = f"Version {candidate.number} may break callers that work with the champion:"
        raise StoreError(
            _format_list(heading, breaking)
            + "\nOnce callers are ready for that, give --allow-breaking."
        )


def _format_list(heading: str, items: tuple[str, ...]) -> str:
    return "\n  - ".join((heading, *items))
