"""One stored version, verified as it is loaded."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from pdscore.model_store import artifact, migrations
from pdscore.model_store.cases import can_reproduce_pds
from pdscore.model_store.evidence import Evidence, Metrics
from pdscore.model_store.pipeline import Pipeline
from pdscore.model_store.provenance import Provenance, TrainedRows
from pdscore.model_store.storage import Storage
from pdscore.scoring.errors import StoreError
from pdscore.scoring.scorer import Scorer

_Record = TypeVar("_Record", bound=BaseModel)


class _FormatNumber(BaseModel):
    format: int


class Version:
    """A model with its records. Large records that scoring does not need are parsed lazily."""

    def __init__(self, storage: Storage, number: int) -> None:
        self._storage = storage
        self.number = number
        self.store_location = storage.location
        files = {artifact.MODEL: self._read(artifact.MODEL)}
        stored_format = self._parse(artifact.MODEL, files[artifact.MODEL], _FormatNumber).format
        if stored_format > artifact.FORMAT:
            raise StoreError(
                f"Version {number} has format {stored_format}, which is newer than this pdscore "
                f"reads ({artifact.FORMAT}). Upgrade pdscore to use it."
            )
        files |= {
            name: self._read(name) for name in migrations.list_stored_files(stored_format)[1:]
        }
        self._hashes = self._verify(files)
        self.sha256 = self._hashes[artifact.MODEL]
        self._format = stored_format
        stored = self._load(artifact.MODEL, artifact.ModelFile, files.__getitem__)
        self.reference, self.cases = stored.reference, stored.cases
        self.metrics = self._load(artifact.METRICS, Metrics, files.__getitem__)
        self.provenance = self._load(artifact.PROVENANCE, Provenance, files.__getitem__)
        self.model = stored.model
        self.scorer = Scorer(self.model)
        if not can_reproduce_pds(self.scorer, self.cases):
            raise self._build_corruption_error(
                "its reference cases do not get the PDs that were stored with them"
            )

    @cached_property
    def pipeline(self) -> Pipeline:
        return self._load(artifact.PIPELINE, Pipeline, self._read_verified)

    @cached_property
    def evidence(self) -> Evidence:
        return self._load(artifact.EVIDENCE, Evidence, self._read_verified)

    @cached_property
    def trained_rows(self) -> TrainedRows:
        return self._load(artifact.ROWS, TrainedRows, self._read_verified)

    @property
    def failed_checks(self) -> tuple[str, ...]:
        return tuple(f"{c.name}: {c.detail}" for c in self.metrics.checks if not c.passed)

    def is_current(self) -> bool:
        """Return False if this number now has another model, as after the store is replaced."""
        return read_model_sha256(self._storage, self.number) == self.sha256

    def _verify(self, files: dict[str, bytes]) -> dict[str, str]:
        listing = self._read(artifact.HASHES)
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        if listing != artifact.format_hash_listing(hashes):
            changed = [name for name, digest in hashes.items() if digest.encode() not in listing]
            names = ", ".join(changed) or artifact.HASHES
            raise self._build_corruption_error(f"{names} does not match the recorded SHA-256 hash")
        return hashes

    def _read(self, name: str) -> bytes:
        content = self._storage.read(f"{self.number}/{name}")
        if content is None:
            raise self._build_corruption_error(f"{name} is missing")
        return content

    def _read_verified(self, name: str) -> bytes:
        content = self._read(name)
        if hashlib.sha256(content).hexdigest() != self._hashes[name]:
            raise self._build_corruption_error(f"{name} has changed since the version was loaded")
        return content

    def _load(self, name: str, record_type: type[_Record], read: Callable[[str], bytes]) -> _Record:
        try:
            content = migrations.migrate_file(name, self._format, read)
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise self._build_corruption_error(
                f"{name} is not valid in format {self._format}"
            ) from error
        return self._parse(name, content, record_type)

    def _parse(self, name: str, content: bytes, record_type: type[_Record]) -> _Record:
        try:
            return record_type.model_validate_json(content)
        except ValidationError as error:
            raise self._build_corruption_error(f"{name}: {error.errors()[0]['msg']}") from error

    def _build_corruption_error(self, cause: str) -> StoreError:
        return StoreError(
            f"Version {self.number} in {self.store_location} is damaged: {cause}. "
            "Restore it from a backup, or train again."
        )


def read_model_sha256(storage: Storage, number: int) -> str | None:
    """Read the model hash of version `number` from its listing, without loading the model."""
    listing = storage.read(f"{number}/{artifact.HASHES}")
    return listing.partition(b" ")[0].decode("latin-1") if listing else None
