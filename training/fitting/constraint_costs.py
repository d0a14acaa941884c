"""Measure what each field's constraints cost, by repeating the search without them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pdscore.model_store.pipeline import ConstraintCost
from pdscore.scoring.fields import Constraints, Field
from pdscore.scoring.stats.ranking import compute_auc
from pdscore.scoring.values import Floats
from pdscore.training.data.dataset import Dataset, Outcomes
from pdscore.training.fitting.calibration import fit_calibrator
from pdscore.training.fitting.search import Progress, SearchResult


def measure_constraint_costs(
    dataset: Dataset,
    constrained: SearchResult,
    search: Callable[[Dataset], SearchResult],
    horizon_months: int | None,
    progress: Progress,
) -> tuple[ConstraintCost, ...]:
    """Compare `constrained` with a `search` that lifts one field's constraints, out of fold."""
    selected = constrained.fit.columns.names
    fields = [f for f in dataset.fields if f.name in selected and f.constraints != Constraints()]
    if not fields:
        return ()
    auc, log_loss = _measure_out_of_fold(constrained, dataset.outcomes, horizon_months)
    costs = []
    for field in fields:
        progress(f"Measuring the cost of the constraints on {field.name}")
        lifted = tuple(_lift_constraints(f) if f is field else f for f in dataset.fields)
        result = search(replace(dataset, fields=lifted))
        free_auc, free_log_loss = _measure_out_of_fold(result, dataset.outcomes, horizon_months)
        costs.append(
            ConstraintCost(field=field.name, auc=free_auc - auc, log_loss=log_loss - free_log_loss)
        )
    return tuple(costs)


def _lift_constraints(field: Field) -> Field:
    return field.model_copy(update={"constraints": Constraints(), "direction": None})


def _measure_out_of_fold(
    result: SearchResult, outcomes: Outcomes, horizon_months: int | None
) -> tuple[float, float]:
    """Return the AUC and the mean log-loss of the calibrated scores, at the horizon."""
    folds = result.out_of_fold.select_loans(len(outcomes.defaults))
    rows, outcomes = outcomes.take(folds.rows).to_horizon(horizon_months)
    raw_log_odds, offset = folds.raw_log_odds[rows], folds.offset[rows]
    line = fit_calibrator(raw_log_odds, outcomes, offset=offset)
    log_odds: Floats = line.slope * raw_log_odds + line.intercept + offset
    losses = np.logaddexp(0.0, np.where(outcomes.defaults, -log_odds, log_odds))
    return (
        compute_auc(log_odds, outcomes.defaults, outcomes.weights),
        float(np.average(losses, weights=outcomes.weights)),
    )
