"""Migrations of stored JSON to the current format. They run on load and never write files."""

import json
import math
from collections.abc import Callable
from typing import Any

from pdscore.model_store.artifact import EVIDENCE, FILES, MODEL, PROVENANCE, ROWS

_Document = dict[str, Any]
_Reader = Callable[[str], bytes]
_RATE_TOLERANCE = 1e-6
_FORMAT_2_PAIR_LIMIT = 100


def list_stored_files(stored_format: int) -> tuple[str, ...]:
    """Return the names of the files that a version in `stored_format` contains."""
    return tuple(name for name in FILES if name != ROWS or stored_format > 1)


def migrate_file(name: str, stored_format: int, read: _Reader) -> bytes:
    """Return file `name` in the current format. `read` returns a file's stored content."""
    content = read(name) if name in list_stored_files(stored_format) else b"{}"
    for source_format, file_name, migrate in _MIGRATIONS:
        if file_name == name and stored_format <= source_format:
            document = json.loads(content)
            migrate(document, read)
            content = json.dumps(document).encode()
    return content


def _add_missing_tokens_and_reason_rules(document: _Document, read: _Reader) -> None:
    """Format 1 stored the null tokens in the settings, and has its own reason rules."""
    reading = json.loads(read(PROVENANCE))["settings"].get("reading") or {}
    for field in document["model"]["fields"]:
        field["missing"] = [str(token) for token in reading.get("missing") or ()]
    document["model"]["reason_rules"] = 1


def _add_recalibration_weighting(document: _Document, read: _Reader) -> None:
    """Infer weighting from a held-out default rate that differs from the rate by row count."""
    if not document.get("recalibration"):
        return
    split, performance = document["split"], json.loads(read(EVIDENCE))["performance"]
    defaults = split["held_out_defaults"] * math.exp(performance["base_rate_shift"])
    unweighted_rate = defaults / (defaults + split["held_out_rows"] - split["held_out_defaults"])
    relative_difference = abs(performance["observed_rate"] / unweighted_rate - 1)
    document["recalibrated_with_weights"] = relative_difference > _RATE_TOLERANCE


def _add_horizon(document: _Document, read: _Reader) -> None:
    document["model"]["horizon_months"] = json.loads(read(PROVENANCE))["horizon_months"]


def _disable_term_structure(document: _Document, read: _Reader) -> None:
    """Record that default dates and an as-of date gave a single horizon."""
    document["settings"]["term_structure"] = False


def _clear_default_pair_limit(document: _Document, read: _Reader) -> None:
    """Format 2 stored its default limit of 100 pairs, which is still that of constrained shapes."""
    settings = document["settings"]
    if settings.get("pairs") == _FORMAT_2_PAIR_LIMIT and settings.get("shapes") != "free":
        settings["pairs"] = None


_MIGRATIONS = (
    (1, MODEL, _add_missing_tokens_and_reason_rules),
    (2, PROVENANCE, _add_recalibration_weighting),
    (2, PROVENANCE, _disable_term_structure),
    (2, PROVENANCE, _clear_default_pair_limit),
    (2, MODEL, _add_horizon),
)
"""The source format, the file, and the function that converts it to the next format."""
