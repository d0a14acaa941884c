"""Report sections on the model's fields, field selection, pairs and components."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pdscore.model_store import Artifact, Version
from pdscore.model_store.evidence import FieldBin, Performance, Structure
from pdscore.model_store.pipeline import Pipeline, Selection
from pdscore.scoring.fields import CategoryField, Field, NumberField, normalize_level
from pdscore.scoring.model import Curve, Model
from pdscore.scoring.reasons import create_reason_ranker
from pdscore.scoring.reference import Histogram
from pdscore.scoring.scale import Scale
from pdscore.scoring.scorer import Scorer, group_interactions
from pdscore.scoring.shapes import infer_shapes
from pdscore.scoring.stats.drift import compute_psi
from pdscore.scoring.stats.ranking import estimate_trend
from pdscore.scoring.values import Floats
from pdscore.training.evaluation.field_bins import MISSING
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.report.page import format_short_numbers
from pdscore.training.report.performance_sections import describe_rate

_MAX_LOADINGS = 8
_MIN_TREND_RANGE = 0.1
"""Curves with a smaller range in log-odds are not tested against the observed trend."""
_TREND_SIGNIFICANCE = 0.001
_GRID_SIZE = 5
"""The maximum number of levels or knots per axis of a pair's table."""


def describe_fields(
    version: Version | Artifact, bins: Mapping[str, Sequence[FieldBin]], performance: Performance
) -> list[ReportData]:
    """Return each field's effect, shape, reasons and bins, in descending order of importance."""
    model, effects = version.model, version.evidence.structure.fields
    shapes, codes, offsets = infer_shapes(model), model.reason_codes, model.point_offsets
    selection_reasons = {choice.name: choice.why for choice in version.pipeline.selection.fields}
    reasons: dict[str, dict[str, list[str]]] = {name: {} for name in codes}
    for reason in create_reason_ranker(Scorer(model)).texts:
        reasons[reason.field].setdefault(reason.text, []).append(reason.state)
    rows = [
        {
            **_describe_effect(field, curve, version.reference.fields[field.name]),
            **effects[field.name].model_dump(),
            "why": selection_reasons.get(field.name),
            "shape": shapes[field.name].words,
            "reversed_by": shapes[field.name].reversed_by,
            "reversal_fraction": field.reversal_fraction,
            "reason_code": codes[field.name],
            "reasons": [{"states": x, "text": text} for text, x in reasons[field.name].items()],
            "iv": _compute_information_value(bins[field.name], performance),
            "against_trend": field.opposes_trend or _is_against_trend(bins[field.name]),
            "bins": [
                _describe_bin(field_bin, model.scale, offsets.get(field.name, 0.0))
                for field_bin in bins[field.name]
            ],
        }
        for field, curve in zip(model.fields, model.curves, strict=True)
        if field.name in effects
    ]
    return sorted(rows, key=lambda row: -row["importance"])


def describe_constraints(model: Model, pipeline: Pipeline) -> list[ReportData]:
    """Return each constrained field's settings, in words too, with their rationale and cost."""
    fields = {field.name: field for field in model.fields}
    return [
        {
            "field": cost.field,
            **fields[cost.field].constraints.model_dump(mode="json"),
            "direction": fields[cost.field].direction,
            "description": "; ".join(_iter_constraint_phrases(fields[cost.field])),
            "auc_cost": cost.auc,
            "log_loss_cost": cost.log_loss,
        }
        for cost in pipeline.constraint_costs
    ]


def _iter_constraint_phrases(field: Field) -> Iterator[str]:
    constraints = field.constraints
    if constraints.curve:
        yield "one slope"
    if constraints.knots is not None:
        knots = ", ".join(f"{knot:,.15g}" for knot in constraints.knots)
        yield f"bends only at {knots}" if knots else "no bends"
    for side, limit in (("below", constraints.floor), ("above", constraints.cap)):
        if limit is not None:
            yield f"flat {side} {limit:,.15g}"
    for value, points in constraints.points.items():
        yield f"{points:g} points for {value}".replace("-", "−", points < 0)
    if field.direction:
        yield f"PD never {'falls' if field.direction == 'increasing' else 'rises'} with the value"


def describe_selection(selection: Selection) -> ReportData | None:
    """Return why each column was selected or dropped, or None if there was no selection."""
    if not selection.fields:
        return None
    choices = [choice.model_dump() | {"kept": choice.is_selected} for choice in selection.fields]
    return {
        "kept": sum(choice.is_selected for choice in selection.fields),
        "fields": choices,
        "losses": [trial.model_dump() for trial in selection.losses],
        "free_pairs": selection.free_pairs,
        "free_pairs_gain": selection.free_pairs_gain,
    }


def describe_pairs(model: Model, structure: Structure) -> list[ReportData]:
    """Return an odds-ratio table per field pair, in descending order of importance."""
    fields = {field.name: field for field in model.fields}
    interactions, tables = group_interactions(model), []
    for first, second, importance in sorted(structure.pairs, key=lambda pair: -pair[2]):
        if isinstance(fields[second], CategoryField):  # Long names fit better as row labels.
            first, second = second, first
        interaction = interactions[first][second]
        rows = _select_grid_values(interaction.field, interaction.curves)
        columns = _select_grid_values(interaction.partner, interaction.partner_curves)
        x, y = np.array(list(rows.values())), np.array(list(columns.values()))
        ratios = _to_odds_ratios(interaction.evaluate(x[:, None], y) - interaction.offset)
        extremes = {
            name: {"values": [list(rows)[i], list(columns)[j]], "odds_ratio": float(ratios[i, j])}
            for name, cell in (("highest", ratios.argmax()), ("lowest", ratios.argmin()))
            for i, j in [divmod(int(cell), len(columns))]
        }
        tables.append(
            {
                "fields": [first, second],
                "terms": len(interaction.pairs),
                "importance": importance,
                "rows": list(rows),
                "columns": list(columns),
                "odds_ratios": ratios.tolist(),
                **extremes,
            }
        )
    return tables


def describe_components(pipeline: Pipeline, structure: Structure) -> ReportData | None:
    """Return the variance, signal and loadings of each principal component."""
    if not pipeline.weights:
        return None
    eigenvalues, component_count = np.array(pipeline.eigenvalues), len(pipeline.weights)
    # Scores are uncorrelated, so the variance of the log-odds splits exactly among them.
    signal = _to_fractions(np.square(pipeline.weights) * eigenvalues[:component_count])
    variance = _to_fractions(eigenvalues)
    needed = np.minimum(np.cumsum(variance).searchsorted([0.90, 0.95]) + 1, len(variance))
    losses: dict[int, float] = {}
    for trial in sorted(pipeline.search, key=lambda trial: (trial.components, trial.log_loss)):
        losses.setdefault(trial.components, trial.log_loss)
    return {
        "columns": len(pipeline.columns),
        "kept": component_count,
        "penalty": pipeline.penalty,
        "needed_for_90": int(needed[0]),
        "needed_for_95": int(needed[1]),
        "eigenvalues": pipeline.eigenvalues,
        "variance_shares": variance.tolist(),
        "signal_shares": signal.tolist(),
        "validation": [{"components": k, "log_loss": loss} for k, loss in losses.items()],
        "loadings": _aggregate_loadings(pipeline),
        "biplot": [cell.model_dump() for cell in structure.cells],
    }


def _describe_bin(field_bin: FieldBin, scale: Scale, point_offset: float) -> ReportData:
    return {
        **field_bin.model_dump(exclude={"rate", "effect"}),
        **describe_rate(field_bin.rate),
        "odds_ratio": float(_to_odds_ratios(field_bin.effect)),
        "points": point_offset - field_bin.effect * scale.points_per_log_odds,
    }


def _compute_information_value(bins: Sequence[FieldBin], performance: Performance) -> float | None:
    """Compute IV as the PSI between good loans and defaults."""
    weighted = np.array(
        [
            (field_bin.rate.loans - field_bin.rate.defaults, field_bin.rate.defaults)
            for field_bin in bins
        ]
    ).T
    if not weighted.any(axis=1).all():
        return None
    # Rescale to row counts, so that the 0.5 pseudocount is independent of the weights' scale.
    rows = np.array([[performance.rows - performance.defaults], [performance.defaults]])
    return compute_psi(*(weighted * rows / weighted.sum(axis=1, keepdims=True)))


def _is_against_trend(bins: Sequence[FieldBin]) -> bool:
    """Return whether the curve is significantly opposed to the observed default rates of `bins`.

    That can be correct, conditional on the other fields, but the report must flag it.
    """
    ranges = [field_bin for field_bin in bins if field_bin.kind == "range" and field_bin.rate.loans]
    sizes = np.array([field_bin.rate.effective_loans for field_bin in ranges])
    effects, rates = (
        np.array([(field_bin.effect, field_bin.rate.rate) for field_bin in ranges]).reshape(-1, 2).T
    )
    if len(ranges) < 2 or np.ptp(effects) < _MIN_TREND_RANGE:
        return False
    observed = estimate_trend(effects, sizes, sizes * rates)
    return observed.variance > 0 and observed.compute_p_below(0.0) < _TREND_SIGNIFICANCE


def _describe_effect(field: Field, curve: Curve, histogram: Histogram) -> ReportData:
    """Describe `curve` as odds ratios relative to the average training applicant."""
    states = _get_states(field)
    state_ratios = _to_odds_ratios(curve.evaluate(field, np.array(list(states.values()))))
    typical_values, points = histogram.states, np.empty(0)
    if isinstance(field, NumberField):
        typical_values = histogram.edges if len(histogram.edges) > 1 else field.training_range or ()
        points = np.array(curve.knots if len(curve.knots) > 1 else typical_values)
        if curve.flat_side:
            points = np.union1d(points, curve.knots)
        points = points[~np.isin(points, field.special)]
    irregular_values = (
        states.values() if isinstance(field, NumberField) else [math.nan] * field.nullable
    )
    effects = curve.evaluate(field, np.array([*typical_values, *irregular_values]))
    return {
        "field": field.name,
        "kind": field.kind,
        "description": field.description,
        "direction": field.direction,
        "odds_ratio": float(_to_odds_ratios(np.ptp(effects))) if len(effects) else None,
        "odds_ratio_per_unit": float(_to_odds_ratios(curve.slope)) if curve.slope else None,
        "curve": np.column_stack([points, _to_odds_ratios(curve.evaluate(field, points))]).tolist(),
        "states": dict(zip(states, state_ratios.tolist(), strict=True)),
    }


def _get_states(field: Field) -> dict[str, float]:
    """Map labels to coded values for the levels, special codes and null of `field`."""
    if isinstance(field, NumberField):
        seen = (code for code in field.special if code not in field.unseen_special)
        states = {f"code {normalize_level(code)}": code for code in seen}
    else:
        pooled = set(field.pooled)
        states = {
            f"({len(pooled)} rare)" if level in pooled else level: field.encode(level)
            for level in (*field.order, *field.levels)
        }
    return states | ({MISSING: math.nan} if field.nullable else {})


def _select_grid_values(field: Field, curves: Sequence[Curve]) -> dict[str, float]:
    """Map labels to coded values of `field` that represent the shapes of `curves`."""

    def evaluate_curves(coded: Sequence[float]) -> Floats:
        return np.array([curve.evaluate(field, np.array(coded, np.float64)) for curve in curves])

    states = _get_states(field)
    order = evaluate_curves(list(states.values()))[0].argsort()
    count = min(len(order), _GRID_SIZE if isinstance(field, CategoryField) else 2)
    selected = order[np.linspace(0, len(order) - 1, count).round().astype(np.intp)]
    grid = dict(list(states.items())[index] for index in sorted(selected))
    if isinstance(field, CategoryField):
        return grid
    knots = sorted({knot for curve in curves for knot in curve.knots} - set(field.special))
    selected_knots = (
        [knots[index] for index in _select_knots(evaluate_curves(knots))] if knots else []
    )
    return dict(zip(format_short_numbers(selected_knots), selected_knots, strict=True)) | grid


def _select_knots(effects: Floats) -> list[int]:
    """Select both endpoints, then greedily add the index with the largest interpolation error."""
    indices = np.arange(effects.shape[1])
    selected = sorted({0, len(indices) - 1})
    while len(selected) < min(_GRID_SIZE, len(indices)):
        errors = sum(
            np.abs(effect - np.interp(indices, selected, effect[selected])) for effect in effects
        )
        selected = sorted(
            [*selected, int(np.where(np.isin(indices, selected), -1, errors).argmax())]
        )
    return selected


def _aggregate_loadings(pipeline: Pipeline) -> dict[str, list[float]]:
    """Return the norm of each field's entries in each loading, signed as its largest entry.

    A single-column field gets that column's loading. A pair's column is split equally.
    """
    loadings = np.array(pipeline.loadings[:_MAX_LOADINGS]).T
    field_entries: dict[str, list[Floats]] = {}
    for column, entries in zip(pipeline.columns, loadings, strict=True):
        for factor in column.factors:
            field_entries.setdefault(factor.field, []).append(entries / len(column.factors) ** 0.5)
    return {
        name: np.copysign(np.linalg.norm(rows, axis=0), np.max(rows, 0) + np.min(rows, 0)).tolist()
        for name, rows in field_entries.items()
    }


def _to_fractions(amounts: Floats) -> Floats:
    return amounts / (amounts.sum() or 1.0)


def _to_odds_ratios(log_odds: Floats | float) -> Floats:
    ratios: Floats = np.exp(np.clip(log_odds, -700, 700))
    return ratios
