"""Refits a version's calibration intercept and slope to newer loans.

The new log-odds are slope × the parent's + intercept, so fields, shapes and ranking are unchanged.
With durations, the line follows from the refitted hazards.
"""

from dataclasses import dataclass, replace
from importlib import metadata

import numpy as np

from pdscore.model_store import Artifact, Version
from pdscore.model_store.evidence import Check, Metrics, Structure
from pdscore.model_store.history import get_timestamp
from pdscore.model_store.pipeline import Calibrator
from pdscore.model_store.provenance import Provenance, Recalibration, Split, TrainedRows
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.model import Band, Curve, Model
from pdscore.scoring.odds import compute_base_rate_shift, logit, sigmoid
from pdscore.scoring.reference import Reference
from pdscore.scoring.values import Bools, Floats
from pdscore.training.data.dataset import Dataset
from pdscore.training.data.fingerprints import build_row_record
from pdscore.training.data.split import hold_out
from pdscore.training.evaluation.assess import build_averaging_scorer
from pdscore.training.fitting.calibration import fit_calibrator
from pdscore.training.io.names import find_matching_column
from pdscore.training.recalibration.dataset import (
    RecalibrationDataset,
    require_min_loans,
    select_usable_loans,
)
from pdscore.training.recalibration.evaluation import count_evaluable_months, evaluate_recalibration
from pdscore.training.recalibration.hazards import fit_hazard_levels
from pdscore.training.settings import Settings

_HOLDOUT_FRACTION = 0.2
_INHERITED_PREFIX = "as found in version"


@dataclass(frozen=True)
class _AffineMap:
    """New log-odds = slope × old log-odds + intercept."""

    slope: float
    intercept: float

    def transform_log_odds(self, log_odds: float) -> float:
        return self.slope * log_odds + self.intercept

    def transform_pd(self, pd: Floats) -> Floats:
        return sigmoid(self.slope * logit(pd) + self.intercept)


def fit_recalibration(
    parent: Version,
    dataset: RecalibrationDataset,
    *,
    level_only: bool = False,
    base_rate: float | None = None,
) -> Artifact:
    """Fit a recalibrated artifact, and evaluate it on a held-out fifth of the loans.

    Args:
        parent: The version to recalibrate.
        dataset: The loans. Those that `parent` was fitted to are excluded.
        level_only: Refit the intercept, and keep the slope.
        base_rate: A long-run default rate to shift the PDs to, instead of the observed rate.
    """
    if base_rate is not None and not 0 < base_rate < 1:
        raise SettingsError(
            f"The base rate must be from 0 to 1, not {base_rate:g}. For 3%, give 0.03."
        )
    settings = Settings.model_validate(parent.provenance.settings)
    usable, notes = select_usable_loans(parent, dataset, base_rate)
    loans = dataset.loans.take(np.flatnonzero(usable))
    if base_rate or not parent.model.term_structure:
        is_known, loans = _label_at_horizon(loans, settings.horizon_months or 0)
        usable[usable] = is_known
    require_min_loans(loans, notes)
    # Split randomly even with dates: the latest loans best estimate the current default rate.
    is_held_out = hold_out(replace(loans.outcomes, dates=None), _HOLDOUT_FRACTION, settings.seed)
    training, held_out = (loans.take(np.flatnonzero(rows)) for rows in (~is_held_out, is_held_out))
    if not all(0 < subset.outcomes.defaults.sum() < len(subset) for subset in (training, held_out)):
        raise DataError("The loans are in too few groups to hold out some with each outcome.")

    outcomes, model = training.outcomes, parent.model
    if model.point_offsets and not level_only:
        level_only = True
        notes += (
            "Only the level was refitted: another slope would change the fixed points of "
            f"{', '.join(model.point_offsets)}.",
        )
    if outcomes.target.duration is None:
        weights = None if outcomes.weights is None else outcomes.weights / outcomes.weights.mean()
        fitted = fit_calibrator(
            build_averaging_scorer(model).score(training.coded).log_odds,
            replace(outcomes, weights=weights),
            slope=1.0 if level_only else None,
        )
    else:
        hazards = fit_hazard_levels(model, training, level_only=level_only)
        fitted, model = hazards.line, model.model_copy(update={"term_structure": hazards.structure})
        notes += hazards.notes
    shift = compute_base_rate_shift(outcomes.rate, base_rate) if base_rate else 0.0
    affine_map = _AffineMap(fitted.slope, fitted.intercept + shift)
    model = _transform_model(model, affine_map)
    reference = Reference(
        pd=parent.reference.pd.transform(affine_map.transform_pd), fields=parent.reference.fields
    )
    structure = _transform_structure(parent.evidence.structure, affine_map)
    metrics, evidence = evaluate_recalibration(
        model, reference, structure, training, held_out, settings, shift
    )

    parent_calibrator = parent.pipeline.calibrator
    calibrator = Calibrator(
        slope=affine_map.slope * parent_calibrator.slope,
        intercept=affine_map.slope
        * (parent_calibrator.intercept + parent_calibrator.base_rate_shift)
        + fitted.intercept,
        base_rate_shift=shift,
    )
    fitted_rows = usable.copy()
    fitted_rows[usable] = ~is_held_out
    return Artifact(
        model=model,
        reference=reference,
        pipeline=parent.pipeline.model_copy(update={"calibrator": calibrator}),
        metrics=_merge_parent_checks(metrics, parent, dataset),
        evidence=evidence,
        provenance=_build_provenance(
            parent, dataset, affine_map, base_rate, _describe_split(training, held_out), notes
        ),
        trained_rows=_append_trained_rows(parent.trained_rows, dataset, fitted_rows),
    )


def _label_at_horizon(loans: Dataset, months: int) -> tuple[Bools, Dataset]:
    """Return a mask of the `loans` whose outcome within `months` is known, and those loans."""
    if count_evaluable_months(loans.outcomes, months) < months:
        raise DataError(
            f"Too few loans have reached the horizon of {months} months. Younger loans are used "
            "only for a model with a term structure, and without --base-rate."
        )
    rows, outcomes = loans.outcomes.to_horizon(months)
    return loans.outcomes.target.is_known_at(months), replace(loans.take(rows), outcomes=outcomes)


def _transform_model(model: Model, affine_map: _AffineMap) -> Model:
    """Apply `affine_map` to `model`. Terms are only scaled, so their training means stay zero."""
    slope = affine_map.slope

    def scale_curve(curve: Curve) -> Curve:
        scaled = {
            "values": tuple(slope * value for value in curve.values),
            "slope": slope * curve.slope,
            "named": {name: slope * value for name, value in curve.named.items()},
            "other": slope * curve.other,
            "missing": slope * curve.missing,
        }
        return curve.model_copy(update=scaled)

    pairs = (
        pair.model_copy(update={"weight": slope * pair.weight, "offset": slope * pair.offset})
        for pair in model.pairs
    )
    bands = (
        Band(
            log_odds=affine_map.transform_log_odds(band.log_odds),
            contributions=tuple(slope * value for value in band.contributions),
        )
        for band in model.bands
    )
    structure = model.term_structure
    return model.model_copy(
        update={
            # The hazards' default score must not change with the slope.
            "term_structure": structure
            and structure.model_copy(update={"score_scale": structure.score_scale / slope}),
            "baseline": affine_map.transform_log_odds(model.baseline),
            "curves": tuple(map(scale_curve, model.curves)),
            "pairs": tuple(pairs),
            "bands": tuple(bands),
        }
    )


def _transform_structure(structure: Structure, affine_map: _AffineMap) -> Structure:
    effects = {
        name: effect.model_copy(update={key: affine_map.slope * spread for key, spread in effect})
        for name, effect in structure.fields.items()
    }
    pairs = tuple(
        (left, right, affine_map.slope * spread) for left, right, spread in structure.pairs
    )
    means = affine_map.transform_pd(np.array([cell.mean_pd for cell in structure.cells])).tolist()
    cells = tuple(
        cell.model_copy(update={"mean_pd": pd})
        for cell, pd in zip(structure.cells, means, strict=True)
    )
    return structure.model_copy(update={"fields": effects, "pairs": pairs, "cells": cells})


def _merge_parent_checks(
    metrics: Metrics, parent: Version, dataset: RecalibrationDataset
) -> Metrics:
    """Add the parent's training-data checks, such as leakage, and the cautions for `dataset`."""
    checks = {check.name: check for check in (*metrics.checks, *dataset.checks)}
    rerun = {check.name for check in metrics.checks}
    for check in parent.metrics.checks:
        if check.name not in rerun and (check.name not in checks or not check.passed):
            checks[check.name] = _mark_as_inherited(check, parent.number)
    cautions = list(metrics.cautions)
    if dataset.trained_on is None:
        cautions.append(
            f"It cannot be known which of these loans version {parent.number} was fitted to. Any "
            "that it was make the figures look better than they are."
        )
    if parent.provenance.split.fit_only_rows:
        cautions.append(
            f"Version {parent.number} was fitted to inferred outcomes too. A recalibration uses "
            "observed loans alone, so it undoes the inference's effect on the PDs of such loans."
        )
    if dataset.from_ledger:
        cautions.append(
            "A ledger's outcomes cover approved loans only. The figures say nothing of declined "
            "applicants, whose PDs move by the same rule."
        )
    return metrics.model_copy(
        update={"checks": tuple(checks.values()), "cautions": tuple(cautions)}
    )


def _mark_as_inherited(check: Check, parent_number: int) -> Check:
    """Prefix `check.detail` with the version whose loans it describes, unless it has the prefix."""
    if check.detail.startswith(_INHERITED_PREFIX):
        return check
    detail = f"{_INHERITED_PREFIX} {parent_number}'s data: {check.detail}"
    return check.model_copy(update={"detail": detail})


def _append_trained_rows(
    trained: TrainedRows, dataset: RecalibrationDataset, rows: Bools
) -> TrainedRows:
    """Append a record of `rows` to `trained`, unless the parent's training rows are unknown."""
    if not trained.records:
        return trained
    table = None if dataset.table is None else dataset.table.filter(rows)
    names = [] if table is None else table.names
    column_sets = [
        [match for column in hashes.columns if (match := find_matching_column(names, column))]
        for hashes in trained.records[0].hashes
        if hashes.columns
    ]
    record = build_row_record(dataset.loans.coded[:, rows], table, list(filter(None, column_sets)))
    return TrainedRows(records=(*trained.records, record))


def _describe_split(training: Dataset, held_out: Dataset) -> Split:
    return Split(
        method="stratified" if training.outcomes.groups is None else "group",
        training_rows=len(training),
        training_defaults=int(training.outcomes.defaults.sum()),
        held_out_rows=len(held_out),
        held_out_defaults=int(held_out.outcomes.defaults.sum()),
    )


def _build_provenance(
    parent: Version,
    dataset: RecalibrationDataset,
    affine_map: _AffineMap,
    base_rate: float | None,
    split: Split,
    notes: list[str],
) -> Provenance:
    parent_provenance, weights = parent.provenance, dataset.loans.outcomes.loan_weights
    recalibration = Recalibration(
        parent=parent.number,
        parent_sha256=parent.sha256,
        source="ledger" if dataset.from_ledger else "file",
        slope=affine_map.slope,
        intercept=affine_map.intercept,
    )
    return parent_provenance.model_copy(
        update={
            "trained_at": get_timestamp(),
            "data_name": dataset.name,
            "data_sha256": dataset.sha256,
            "settings": parent_provenance.settings | {"base_rate": base_rate},
            "libraries": {name: metadata.version(name) for name in parent_provenance.libraries},
            "split": split,
            "notes": tuple(notes),
            "vintages": (),
            "recalibration": recalibration,
            "recalibrated_with_weights": bool(np.ptp(weights)),
        }
    )
