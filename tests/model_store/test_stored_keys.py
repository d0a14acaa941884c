"""A change to the stored keys requires a migration."""

import json
from pathlib import Path

from pdscore.model_store.artifact import ModelFile
from pdscore.model_store.evidence import Evidence, Metrics
from pdscore.model_store.history import Change
from pdscore.model_store.pipeline import Pipeline
from pdscore.model_store.provenance import Provenance, TrainedRows
from pdscore.training.settings import Settings


def list_stored_keys():
    """Return each record's sorted keys, independent of class names."""
    roots = (ModelFile, Evidence, Metrics, Change, Pipeline, Provenance, TrainedRows, Settings)
    schemas = [root.model_json_schema() for root in roots]
    records = [
        record for schema in schemas for record in (schema, *schema.get("$defs", {}).values())
    ]
    return sorted({" ".join(sorted(record.get("properties", ()))) for record in records} - {""})


def test_stored_keys_match_the_snapshot():
    assert list_stored_keys() == json.loads(
        Path(__file__).with_name("stored_keys.json").read_text()
    )
