"""Lists what differs between two versions: their data, horizon, fields, shapes and settings."""

import json
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from pdscore.model_store import Version
from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.model import Curve, Model
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.settings import Settings

_MAX_NAMES = 12
_FLAT_TOLERANCE = 1e-9


def list_differences(version: Version, baseline: Version) -> list[ReportData]:
    """Return each `aspect` in which `version` differs from `baseline`, with a `change` in words."""
    changes = [
        *_iter_changes(_describe_provenance(version), _describe_provenance(baseline)),
        *_iter_set_changes("Fields", version.scorer.names, baseline.scorer.names),
        *_iter_changes(_describe_shapes(version.model), _describe_shapes(baseline.model)),
        *_iter_set_changes("Pairs", _list_pairs(version.model), _list_pairs(baseline.model)),
    ]
    settings, baseline_settings = _flatten_settings(version), _flatten_settings(baseline)
    unset = dict.fromkeys(settings | baseline_settings, "not set")
    changes += _iter_changes(unset | settings, unset | baseline_settings)
    return [{"aspect": aspect, "change": change} for aspect, change in changes]


def _iter_changes(
    values: Mapping[str, str], baseline: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    for aspect, value in values.items():
        if baseline.get(aspect, value) != value:
            yield aspect, f"{baseline[aspect]} → {value}"


def _iter_set_changes(
    subject: str, names: Iterable[str], baseline: Iterable[str]
) -> Iterator[tuple[str, str]]:
    current, previous = set(names), set(baseline)
    for action, changed in (("added", current - previous), ("dropped", previous - current)):
        if changed:
            omitted = f", and {len(changed) - _MAX_NAMES} more" * (len(changed) > _MAX_NAMES)
            yield f"{subject} {action}", ", ".join(sorted(changed)[:_MAX_NAMES]) + omitted


def _describe_provenance(version: Version) -> dict[str, str]:
    provenance, model, split = version.provenance, version.model, version.provenance.split
    recalibration = provenance.recalibration
    source = provenance.data_name or "a data frame"
    if recalibration and recalibration.source == "ledger":
        source = "the ledger"
    return {
        "Data": (
            f"{split.training_rows:,} rows of {source} (SHA-256 {provenance.data_sha256[:8]})"
            + ", for recalibration" * bool(recalibration)
        ),
        "Recalibration": (
            f"version {recalibration.parent}’s log-odds × {recalibration.slope:.3f}, "
            f"shifted by {recalibration.intercept:+.3f}"
            if recalibration
            else "none"
        ),
        "Default means": provenance.default_definition,
        "Horizon": f"{model.horizon_months} months" if model.horizon_months else "not stated",
        "Term structure": "a PD for every month" if model.term_structure else "none",
    }


def _describe_shapes(model: Model) -> dict[str, str]:
    return {
        f"Curve of {field.name}": _describe_shape(field, curve)
        for field, curve in zip(model.fields, model.curves, strict=True)
    }


def _describe_shape(field: Field, curve: Curve) -> str:
    """Describe how the log-odds of `curve` alone, without any pair, move as `field` rises."""
    if isinstance(field, CategoryField):
        return f"{len(field.levels)} levels"
    steps = np.diff(curve.values) + curve.slope * np.diff(curve.knots)
    steps = steps if len(steps) else np.array([curve.slope])
    rises, falls = steps.max() > _FLAT_TOLERANCE, steps.min() < -_FLAT_TOLERANCE
    shape = ("flat", "rising", "falling", "rising and falling")[int(rises) + 2 * int(falls)]
    return f"{shape}, linear" if curve.slope else shape


def _list_pairs(model: Model) -> list[str]:
    return [" × ".join(sorted((pair.left.field, pair.right.field))) for pair in model.pairs]


def _flatten_settings(version: Version) -> dict[str, str]:
    """Return the settings as JSON by dotted name, except those that other aspects cover."""

    def iter_settings(prefix: str, values: Mapping[str, object]) -> Iterator[tuple[str, str]]:
        for name, value in values.items():
            if isinstance(value, Mapping):
                yield from iter_settings(f"{prefix}{name}.", value)
            elif value not in (None, "", []):
                yield f"{prefix}{name}", json.dumps(value, ensure_ascii=False)

    settings = Settings.model_validate(version.provenance.settings)
    values = settings.model_dump(mode="json", exclude={"horizon_months", "default_definition"})
    return dict(iter_settings("Setting ", values))
