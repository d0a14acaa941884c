"""The table of each field: its ranges, levels, special codes and nulls, with the loans in each."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from pdscore.model_store.evidence import FieldBin
from pdscore.scoring.fields import UNSEEN, CategoryField, Field, NumberField
from pdscore.scoring.model import Curve, Model
from pdscore.scoring.reference import Histogram, Reference
from pdscore.scoring.values import Floats, Ints
from pdscore.training.evaluation.metrics import ScoredLoans

MISSING = "(missing)"
_MAX_EFFECT_RANGE = 0.35
"""A range over which the curve varies by more than this, in log-odds, is split at a knot."""
_UNITS = ((1e6, "m"), (1e9, "bn"))
_MAX_EXTRA_EDGES = 5
_MAX_RANGES = 14


@dataclass(frozen=True)
class _Bin:
    label: str
    kind: Literal["range", "level", "code", "missing", "unknown"]
    example: float
    """A coded value in the bin, which gives its effect if no loan falls in it."""
    low: float | None = None
    high: float | None = None


def compute_field_bins(
    model: Model, reference: Reference, coded: Floats, scored: ScoredLoans
) -> dict[str, tuple[FieldBin, ...]]:
    """Bin `coded` by field. The bins depend only on the version, so files are comparable."""
    return {
        field.name: _build_field_table(field, curve, reference.fields[field.name], values, scored)
        for field, curve, values in zip(model.fields, model.curves, coded, strict=True)
    }


def _build_field_table(
    field: Field, curve: Curve, histogram: Histogram, values: Floats, scored: ScoredLoans
) -> tuple[FieldBin, ...]:
    if isinstance(field, CategoryField):
        bins, index = _build_level_bins(field, curve, values)
    else:
        bins, index = _build_number_bins(field, curve, histogram, values)
    if field.nullable:
        index[np.isnan(values)] = len(bins)
        bins.append(_Bin(MISSING, "missing", math.nan))
    weights, effects = scored.outcomes.loan_weights, curve.evaluate(field, values)
    if (unknown := index < 0).any():
        index[unknown], effects[unknown] = len(bins), 0.0
        bins.append(_Bin("(never seen in training)", "unknown", math.nan))
    sums = np.bincount(index, weights * effects, len(bins))
    fallback_effects = curve.evaluate(field, np.array([definition.example for definition in bins]))
    return tuple(
        FieldBin(
            label=definition.label,
            kind=definition.kind,
            low=definition.low,
            high=definition.high,
            effect=total / rate.loans if rate.loans else effect,
            rate=rate,
        )
        for definition, rate, total, effect in zip(
            bins, scored.compute_rates(index, len(bins)), sums, fallback_effects, strict=True
        )
    )


def _build_level_bins(
    field: CategoryField, curve: Curve, values: Floats
) -> tuple[list[_Bin], Ints]:
    """Return the bins and each value's bin index, which is -1 for a null or unseen value."""
    pooled, code = set(field.pooled), {level: i for i, level in enumerate(field.levels)}
    safest_first = sorted(field.levels, key=lambda level: curve.named.get(level, curve.other))
    unpooled = [
        level for level in dict.fromkeys((*field.order, *safest_first)) if level not in pooled
    ]
    bins = [_Bin(level, "level", code[level]) for level in unpooled]
    # The negative codes wrap round to the two entries after the levels.
    bin_indices = np.full(len(code) + 2, len(bins) if pooled else -1)
    bin_indices[[code[level] for level in unpooled]] = np.arange(len(unpooled))
    if pooled:
        rare = field.pooled[0] if len(pooled) == 1 else f"{len(pooled):,} rare levels"
        bins.append(_Bin(f"({rare}, and any new level)", "level", UNSEEN))
    return bins, np.where(np.isnan(values), -1, bin_indices[np.nan_to_num(values).astype(np.intp)])


def _build_number_bins(
    field: NumberField, curve: Curve, histogram: Histogram, values: Floats
) -> tuple[list[_Bin], Ints]:
    lowest, highest = field.training_range or (0.0, 0.0)
    edges = _choose_edges(field, curve, histogram)
    bins = [
        _Bin(
            _format_range(low, high),
            "range",
            _avoid_special_codes(field, (start + end) / 2),
            low,
            high,
        )
        for (low, high), (start, end) in zip(
            pairwise([None, *edges, None]), pairwise([lowest, *edges, highest]), strict=True
        )
    ]
    index = np.searchsorted(edges, values)
    index[np.isnan(values) | np.isin(values, field.unseen_special)] = -1
    for code in field.special:
        if code not in field.unseen_special:
            index[values == code] = len(bins)
            bins.append(_Bin(f"code {code:.15g}", "code", code))
    return bins, index


def _choose_edges(field: NumberField, curve: Curve, histogram: Histogram) -> list[float]:
    """Return the training deciles, split further where `curve` is steep, and rounded."""
    lowest, highest = field.training_range or (0.0, 0.0)
    knots = np.array([knot for knot in curve.knots if lowest < knot < highest])
    edges = sorted({edge for edge in histogram.edges if edge < highest})

    def evaluate_curve(numbers: list[float] | Floats) -> Floats:
        return curve.evaluate(
            field, np.array([_avoid_special_codes(field, number) for number in numbers])
        )

    for _ in range(min(_MAX_EXTRA_EDGES, _MAX_RANGES - len(edges) - 1)):
        unused_knots = knots[~np.isin(knots, edges)]
        # Cut at the knot that is furthest in effect from both ends of its range, added together.
        ends, range_indices = (
            evaluate_curve([lowest, *edges, highest]),
            np.searchsorted(edges, unused_knots),
        )
        below, above = (
            np.abs(evaluate_curve(unused_knots) - ends[range_indices + side]) for side in (0, 1)
        )
        if (below + above).max(initial=0) <= _MAX_EFFECT_RANGE:
            break
        gain = np.where(
            below + above > _MAX_EFFECT_RANGE, below + above + np.minimum(below, above), 0
        )
        edges = sorted([*edges, float(unused_knots[gain.argmax()])])
    if not edges and lowest < highest:  # At least 90% of values equal the maximum, as in a flag.
        edges = [max([lowest, *knots.tolist()])]
    return _round_edges(edges, spikes=histogram.states)


def _round_edges(edges: list[float], spikes: tuple[float, ...]) -> list[float]:
    """Round the edges to the fewest digits, from three, that keep them apart. Spikes stay exact."""
    gaps = np.diff([-math.inf, *edges, math.inf])
    rounded = []
    for edge, gap in zip(edges, np.minimum(gaps[:-1], gaps[1:]).tolist(), strict=True):
        candidates = (float(f"{edge:.{digits}g}") for digits in range(3, 18))
        close = (number for number in candidates if abs(number - edge) <= gap / 4)
        rounded.append(edge if edge in spikes else next(close))
    return rounded


def _avoid_special_codes(field: NumberField, number: float) -> float:
    """Return `number`, or the next float if it is a special code with a separate effect."""
    return math.nextafter(number, math.inf) if number in field.special else number


def _format_range(low: float | None, high: float | None) -> str:
    if low is None:
        return "any number" if high is None else f"up to {_format_number(high)}"
    return f"over {_format_number(low)}" + ("" if high is None else f" to {_format_number(high)}")


def _format_number(value: float) -> str:
    """Format `value` exactly, in millions or billions where that is shorter."""
    units = [f"{value / size:,.15g}{unit}" for size, unit in _UNITS if abs(value) >= size]
    return min((f"{value:z,.15g}", *units), key=len)
