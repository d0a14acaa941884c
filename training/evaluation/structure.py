"""Describe a fitted model's terms on a sample of its training rows."""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve

from pdscore.model_store.evidence import BiplotCell, FieldEffect, Structure
from pdscore.model_store.pipeline import Pipeline
from pdscore.scoring.odds import sigmoid
from pdscore.scoring.scorer import Scorer, list_interactions
from pdscore.scoring.status import REJECTED
from pdscore.scoring.values import Floats
from pdscore.training.data.dataset import Dataset, create_generator
from pdscore.training.fitting.fitted import compute_standardized_columns

_SAMPLE_ROWS = 1_500
_RESAMPLE_COUNT = 40
_GRID_SIZE = 20

# Single precision halves the time, and these metrics are shown to two digits.
Matrix = NDArray[np.float32]


def describe_structure(
    scorer: Scorer, pipeline: Pipeline, training: Dataset, seed: int
) -> Structure:
    """Compute field and pair importances, curve stability, and the biplot's cells."""
    rng = create_generator("structure", seed)
    rows = np.sort(rng.choice(len(training), min(_SAMPLE_ROWS, len(training)), replace=False))
    model, coded = scorer.model, training.coded.take(rows, axis=1)
    scores = scorer.score(coded, explain=True)
    assert scores.contributions is not None
    is_scored = scores.worst < REJECTED
    coded = coded[:, is_scored]
    outcomes, shift = training.outcomes.take(rows[is_scored]), pipeline.calibrator.base_rate_shift
    weights = outcomes.loan_weights * np.exp(shift * outcomes.defaults)
    pd = sigmoid(scores.log_odds[is_scored] - shift)
    columns = compute_standardized_columns(pipeline, model.fields, coded, np.float32)
    loadings = np.array(pipeline.loadings, np.float32)
    changes = _bootstrap_weight_changes(columns, loadings, pd, pipeline.penalty, len(training), rng)
    spreads = _compute_curve_spreads(pipeline, columns, changes)
    effects = {
        field.name: FieldEffect(
            importance=_compute_weighted_std(contributions[is_scored], weights),
            weight=_compute_weighted_std(curve.evaluate(field, values), weights),
            spread_with_pca=spreads.get(field.name, (0, 0))[0],
            spread_without_pca=spreads.get(field.name, (0, 0))[1],
        )
        for field, curve, values, contributions in zip(
            model.fields, model.curves, coded, scores.contributions, strict=True
        )
    }
    cells = _build_biplot_cells(columns @ loadings[:2].T, pd) if len(loadings) > 1 else ()
    by_name, pairs = dict(zip(scorer.names, coded, strict=True)), []
    for interaction in list_interactions(model):
        name, partner = interaction.field.name, interaction.partner.name
        log_odds = interaction.evaluate(by_name[name], by_name[partner])
        pairs.append((name, partner, _compute_weighted_std(log_odds, weights)))
    return Structure(rows=len(pd), fields=effects, pairs=tuple(pairs), cells=cells)


def _compute_weighted_std(values: Floats, weights: Floats) -> float:
    return float(np.sqrt(np.cov(values, aweights=weights, bias=True)))


def _bootstrap_weight_changes(
    columns: Matrix,
    loadings: Matrix,
    pd: Floats,
    penalty: float,
    training_row_count: int,
    rng: np.random.Generator,
) -> Matrix:
    """Return bootstrap changes in the weights, with and without PCA: 2 × columns × resamples.

    Each resample redraws the outcomes from `pd`, and refits by one Newton step. To represent all
    training rows, the Hessian is scaled by the size ratio and the gradient by its square root.
    """
    size_ratio = training_row_count / len(pd)
    information = (pd * (1 - pd) + 1e-12).astype(np.float32)
    centred = columns - information @ columns / information.sum()
    errors = (rng.random((len(pd), _RESAMPLE_COUNT)) < pd[:, None]) - pd[:, None]
    gradients = centred.T @ (errors * size_ratio**0.5).astype(np.float32)
    centred *= np.sqrt(information * size_ratio)[:, None]
    hessian = centred.T @ centred
    if len(loadings) == len(hessian):
        return np.stack([_solve_ridge_step(hessian, gradients, penalty)] * 2)
    rotated = _solve_ridge_step(loadings @ hessian @ loadings.T, loadings @ gradients, penalty)
    return np.stack([loadings.T @ rotated, _solve_ridge_step(hessian, gradients, penalty)])


def _solve_ridge_step(hessian: Matrix, gradients: Matrix, penalty: float) -> Matrix:
    # A penalty below the Hessian's rounding would leave it indefinite.
    hessian[np.diag_indices_from(hessian)] += max(penalty, 1e-6 * hessian.trace())
    factor = cho_factor(hessian.T, overwrite_a=True, check_finite=False)
    step: Matrix = cho_solve(factor, gradients, check_finite=False)
    return step


def _compute_curve_spreads(
    pipeline: Pipeline, columns: Matrix, changes: Matrix
) -> dict[str, list[float]]:
    """Return the root mean square change in each field's curve, with and without PCA."""
    columns_by_field: dict[str, list[int]] = {}
    for index, column in enumerate(pipeline.columns):
        if len(column.factors) == 1:
            columns_by_field.setdefault(column.factors[0].field, []).append(index)
    spreads = {}
    for name, indices in columns_by_field.items():
        covariance = np.atleast_2d(np.cov(columns[:, indices].T, bias=True))
        field_changes = changes[:, indices]
        variances = (field_changes * (covariance @ field_changes)).sum(axis=1).mean(axis=1)
        spreads[name] = np.sqrt(np.maximum(variances, 0.0)).tolist()
    return spreads


def _build_biplot_cells(scores: Matrix, pd: Floats) -> tuple[BiplotCell, ...]:
    """Aggregate `scores` on a grid, with outliers assigned to the edge cells."""
    low, high = np.quantile(scores, [0.005, 0.995], axis=0)
    width = np.maximum(high - low, 1e-6) / _GRID_SIZE
    coordinates = ((scores - low) / width).clip(0, _GRID_SIZE - 1).astype(np.intp)
    cells, cell, rows = np.unique(
        coordinates @ [_GRID_SIZE, 1], return_inverse=True, return_counts=True
    )
    centres = low + (np.column_stack(np.divmod(cells, _GRID_SIZE)) + 0.5) * width
    return tuple(
        BiplotCell(
            first=round(first, 4), second=round(second, 4), rows=count, mean_pd=total / count
        )
        for (first, second), count, total in zip(
            centres.tolist(), rows.tolist(), np.bincount(cell, pd).tolist(), strict=True
        )
    )
