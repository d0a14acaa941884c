"""The training artifact and its serialized files.

The files are JSON, never a pickle: loading one runs no code and needs no particular library.
"""

import hashlib
from dataclasses import dataclass, field

from pdscore.model_store.cases import Case, make_cases
from pdscore.model_store.evidence import Evidence, Metrics
from pdscore.model_store.pipeline import Pipeline
from pdscore.model_store.provenance import Provenance, TrainedRows
from pdscore.scoring.model import Model
from pdscore.scoring.reference import Reference
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.values import Frozen

FORMAT = 3

MODEL = "model.json"
PIPELINE = "pipeline.json"
METRICS = "metrics.json"
EVIDENCE = "evidence.json"
PROVENANCE = "provenance.json"
ROWS = "rows.json"
FILES = (MODEL, PIPELINE, METRICS, EVIDENCE, PROVENANCE, ROWS)
HASHES = "SHA256SUMS"


class ModelFile(Frozen):
    """The data that scoring needs. It has no timestamp or path, so it is reproducible."""

    format: int
    model: Model
    reference: Reference
    cases: tuple[Case, ...]


@dataclass(frozen=True)
class Artifact:
    model: Model
    reference: Reference
    pipeline: Pipeline
    metrics: Metrics
    evidence: Evidence
    provenance: Provenance
    trained_rows: TrainedRows = field(default_factory=TrainedRows)

    def serialize_files(self) -> dict[str, bytes]:
        cases = make_cases(Scorer(self.model))
        model = ModelFile(format=FORMAT, model=self.model, reference=self.reference, cases=cases)
        texts = {
            MODEL: model.model_dump_json(indent=1),
            PIPELINE: self.pipeline.model_dump_json(exclude_defaults=True),
            METRICS: self.metrics.model_dump_json(indent=1),
            EVIDENCE: self.evidence.model_dump_json(),
            PROVENANCE: self.provenance.model_dump_json(indent=1),
            ROWS: self.trained_rows.model_dump_json(),
        }
        files = {name: f"{text}\n".encode() for name, text in texts.items()}
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        return files | {HASHES: format_hash_listing(hashes)}


def format_hash_listing(hashes: dict[str, str]) -> bytes:
    """Format `hashes` as the listing that `sha256sum --check` reads."""
    return "".join(f"{hashes[name]}  {name}\n" for name in FILES if name in hashes).encode()
