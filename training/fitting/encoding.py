"""Encode each field as columns: ramps or the raw number, and indicators.

A field's values map to nodes: its knots, its named states (levels or special codes), "other" and
"missing". A number between two knots is interpolated linearly. Every column, pair factor and fitted
curve is then a vector with one value for each node.
"""

from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import Literal

import numpy as np

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.fields import MISSING_KEY, CategoryField, Field, NumberField, normalize_level
from pdscore.scoring.model import Curve
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.dataset import RARE, Dataset
from pdscore.training.options import Basis

# PCA's cost is cubic in the column count, so the fields divide a fixed column budget.
_TOTAL_INTERVALS, _MIN_INTERVALS, _MAX_INTERVALS = 560, 3, 14
"""The intervals between knots for all numbers together, and the limits for one number."""
_TOTAL_LEVELS, _MIN_LEVELS = 1200, 30
"""The number of unpooled levels over all large categories, and the minimum for each category."""
_MAX_MAGNITUDE, _MIN_KNOT_GAP = 1e100, 1e-100
"""Limits on numbers and on the gaps between knots, which keep their squares finite."""
_TAIL_QUANTILES = np.array([0.005, 0.02])
"""The quantiles, from each end, that get extra knots."""
_MIN_ZERO_SPIKE_FRACTION, _MIN_SPIKE_FRACTION = 0.05, 0.2
"""Zero, or another value, with more than this fraction of the loans gets a knot on each side.

Round amounts are common too, but differ from their neighbours in no way that deserves a step."""

OTHER, MISSING = -2, -1


class Kind(IntEnum):
    """A column type. Columns of one kind share a prior variance for their weights."""

    RAMP = 0
    TREND = 1
    LEVEL = 2
    STATE = 3


@dataclass(frozen=True)
class Nodes:
    field: Field
    knots: Floats
    named: tuple[str, ...]
    is_linear: bool = False
    """Whether to extrapolate linearly beyond the two knots, up to any floor or cap."""

    def __len__(self) -> int:
        return len(self.knots) + len(self.named) + 2

    @property
    def seen(self) -> Bools:
        """False for the nodes that training rows never reached."""
        pooled = isinstance(self.field, CategoryField) and bool(self.field.pooled)
        return np.append(np.ones(len(self) - 2, bool), [pooled, self.field.nullable])

    @property
    def ordered(self) -> int:
        """The number of leading nodes that are ordered, and so can have a shape constraint."""
        if isinstance(self.field, CategoryField):
            return len(set(self.field.order) & set(self.named))
        return len(self.knots)

    def locate(self, coded: Floats) -> tuple[Ints, Floats]:
        """Return each value's node index, and its interpolation fraction towards the next node."""
        states = {name: node for node, name in enumerate(self.named, len(self.knots))}
        other, missing = len(self) + OTHER, len(self) + MISSING
        if isinstance(self.field, CategoryField):
            nodes = [*(states.get(level, other) for level in self.field.levels), missing, other]
            # A null becomes index -2 ("missing"), and the unseen code -1 indexes "other".
            return np.array(nodes)[np.fmax(coded, -2).astype(np.intp)], np.zeros(len(coded))
        node, fraction = self._locate_between_knots(coded, other)
        state_masks = [(np.isnan(coded), missing)]
        state_masks += [
            (coded == c, states.get(normalize_level(c), other)) for c in self.field.special
        ]
        for rows, state in state_masks:
            node[rows], fraction[rows] = state, 0.0
        return node, fraction

    def sum_weights(self, coded: Floats, weights: Floats) -> Floats:
        """Sum `weights` at each node, dividing a number between its two knots."""
        node, fraction = self.locate(coded)
        totals = np.bincount(node, weights * (1 - fraction), len(self)).astype(np.float64)
        totals[1:] += np.bincount(node, weights * fraction, len(self))[:-1]
        return totals

    def _locate_between_knots(self, coded: Floats, other: int) -> tuple[Ints, Floats]:
        if not len(self.knots):
            return np.full(len(coded), other), np.zeros(len(coded))
        if self.is_linear:
            fraction = (coded.clip(*_get_limits(self.field)) - self.knots[0]) / np.diff(self.knots)
            return np.zeros(len(coded), np.intp), fraction
        position = np.fmax(np.interp(coded, self.knots, np.arange(len(self.knots))), 0.0)
        node = position.astype(np.intp)
        return node, position - node

    def build_curve(self, values: Floats) -> Curve:
        """Build the curve with `values` at the nodes, omitting the knots of its flat ends."""
        knot_count, other = len(self.knots), float(values[OTHER])
        slope, first, last = 0.0, 0, min(knot_count, 1)
        flat_side: Literal["below", "above"] | None = None
        if self.is_linear:
            slope = float((values[1] - values[0]) / (self.knots[1] - self.knots[0]))
            if self.field.constraints.floor is not None:
                flat_side = "below"
            elif self.field.constraints.cap is not None:
                flat_side, first, last = "above", 1, 2
        elif len(sloped_segments := np.flatnonzero(np.diff(values[:knot_count]))):
            first, last = sloped_segments[0], sloped_segments[-1] + 2
        distinct_states = np.flatnonzero(values[knot_count:OTHER] != other)
        return Curve(
            field=self.field.name,
            knots=self.knots[first:last].tolist(),
            values=values[first:last].tolist(),
            slope=slope,
            flat_side=flat_side,
            named={self.named[index]: values[knot_count + index] for index in distinct_states},
            other=other,
            missing=values[MISSING],
        )


@dataclass(frozen=True)
class Encoding:
    """One field's columns."""

    nodes: Nodes
    columns: Floats
    """Columns × nodes."""
    names: tuple[str, ...]
    kinds: tuple[Kind, ...]
    offset: Floats | None = None
    """The centred log-odds of the field's fixed points, at its nodes."""

    @property
    def can_pair(self) -> bool:
        """False if a pair would change the field's single slope or its fixed points."""
        return self.offset is None and not self.nodes.field.constraints.curve

    @property
    def name(self) -> str:
        return self.nodes.field.name


def fit_encodings(dataset: Dataset, basis: Basis) -> list[Encoding]:
    # A flag has one interval, so it takes no share of the budget.
    number_field_count = sum(
        isinstance(field, NumberField) and len(np.unique(coded)) > _MIN_INTERVALS
        for field, coded in zip(dataset.fields, dataset.sample(1_000).coded, strict=True)
    )
    intervals = min(
        max(_TOTAL_INTERVALS // max(number_field_count, 1), _MIN_INTERVALS), _MAX_INTERVALS
    )
    large_category_count = sum(
        isinstance(f, CategoryField) and len(f.levels) > _MIN_LEVELS for f in dataset.fields
    )
    max_levels = max(_TOTAL_LEVELS // max(large_category_count, 1), _MIN_LEVELS)
    encodings = []
    for declared, coded in zip(dataset.fields, dataset.coded, strict=True):
        present = ~np.isnan(coded)
        nullable = not present.all() or MISSING_KEY in declared.constraints.points
        field = declared.model_copy(update={"nullable": nullable})
        values, counts = _count_distinct_values(coded, present, dataset.outcomes.weights)
        if isinstance(field, CategoryField):
            encodings.append(_encode_levels(field, values, counts, max_levels, basis))
        else:
            encodings.append(_encode_number(field, values, counts, intervals, basis))
    return encodings


def _count_distinct_values(
    coded: Floats, present: Bools, weights: Floats | None
) -> tuple[Floats, Floats]:
    if weights is None:
        values, counts = np.unique(coded[present], return_counts=True)
        return values, counts.astype(np.float64)
    values, inverse = np.unique(coded[present], return_inverse=True)
    return values, np.bincount(inverse, weights[present]).astype(np.float64)


def _encode_levels(
    field: CategoryField, codes: Floats, counts: Floats, max_levels: int, basis: Basis
) -> Encoding:
    level_weights = {
        field.levels[int(code)]: count for code, count in zip(codes, counts, strict=True)
    }
    fixed = [level for level in field.levels if level in field.constraints.points]
    level_weights |= {level: np.inf for level in fixed if level not in field.order}
    # An ordered level is never pooled, since its neighbours constrain its effect.
    known = set(field.levels)
    ordered = [level for level in field.order if level in known]
    unordered = [level for level in level_weights if level not in field.order]
    frequent_levels = sorted(unordered, key=lambda level: -level_weights[level])[
        : max_levels + len(fixed)
    ]
    unpooled = {level for level in frequent_levels if level_weights[level] >= RARE}
    named = (*ordered, *(level for level in unordered if level in unpooled))
    pooled = tuple(level for level in unordered if level not in unpooled)
    nodes = Nodes(field.model_copy(update={"pooled": pooled}), np.empty(0), named)
    if basis == "linear" or len(ordered) < 2:
        return _add_indicators(nodes, np.empty((0, len(nodes))), [], [])
    node_weights = np.array([level_weights.get(level, 0.0) for level in ordered])
    return _encode_ramps(nodes, ordered, node_weights)


def _encode_number(
    field: NumberField, values: Floats, counts: Floats, intervals: int, basis: Basis
) -> Encoding:
    fixed = [value for value, _ in field.coded_points if not np.isnan(value)]
    unseen = tuple(code for code in field.special if code not in values and code not in fixed)
    named = tuple(normalize_level(x) for x in dict.fromkeys(field.special) if x not in unseen)
    is_regular = ~np.isin(values, field.special)
    values, counts = values[is_regular], counts[is_regular]
    value_range = (float(values[0]), float(values[-1])) if len(values) else None
    field = field.model_copy(update={"unseen_special": unseen, "training_range": value_range})
    amounts = [value for value in fixed if value not in field.special]
    constraints = field.constraints
    is_linear = bool(constraints.curve) or (
        basis == "linear" and constraints.knots is None and not amounts
    )
    if is_linear and value_range and max(map(abs, value_range)) > _MAX_MAGNITUDE:
        setting = 'curve = "linear"' if constraints.curve else "--basis linear"
        raise DataError(
            f"{field.name} has numbers beyond {_MAX_MAGNITUDE:g}, too large for {setting}."
        )
    values = values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    knots = np.union1d(_choose_constrained_knots(field, values, counts, intervals), amounts)
    if len(knots) < 2:
        nodes = Nodes(field, knots, named)
        return _add_indicators(nodes, np.empty((0, len(nodes))), [], [])
    if is_linear:
        if constraints.floor is None or constraints.cap is None:
            return _encode_linear(field, values.clip(*_get_limits(field)), counts, named)
        knots = np.array(_get_limits(field))
    nodes = Nodes(field, knots, named)
    node_weights = nodes.sum_weights(values, counts)[: len(knots)]
    return _encode_ramps(nodes, [f"{knot:.6g}" for knot in knots], node_weights)


def _get_limits(field: Field) -> tuple[float, float]:
    """Return the range to which the numbers of `field` are clipped."""
    floor, cap = field.constraints.floor, field.constraints.cap
    return -_MAX_MAGNITUDE if floor is None else floor, _MAX_MAGNITUDE if cap is None else cap


def check_limits(dataset: Dataset) -> None:
    """Raise `SettingsError` if a floor or a cap leaves all of a field's numbers equal."""
    for field, coded in zip(dataset.fields, dataset.coded, strict=True):
        floor, cap = _get_limits(field)
        if isinstance(field, NumberField) and (floor, cap) != (-_MAX_MAGNITUDE, _MAX_MAGNITUDE):
            amounts = coded[~np.isnan(coded) & ~np.isin(coded, field.special)]
            if len(amounts) and (floor >= amounts.max() or cap <= amounts.min()):
                key, limit = ("floor", floor) if floor >= amounts.max() else ("cap", cap)
                raise SettingsError(
                    f"fields.{field.name}: {key} ({limit:.15g}) would make the field constant: its "
                    f"training values run from {amounts.min():.15g} to {amounts.max():.15g}."
                )


def _choose_constrained_knots(
    field: NumberField, values: Floats, counts: Floats, intervals: int
) -> Floats:
    """Return the declared knots or else chosen ones, with any floor or cap that values reach."""
    if not len(values):
        return values
    floor, cap = _get_limits(field)
    ends = values[[0, -1]].clip(floor, cap)
    if (declared := field.constraints.knots) is not None:
        return np.unique(np.r_[ends, declared].clip(*ends))
    is_inside = (values > floor) & (values < cap)
    knots = _choose_knots(values[is_inside], counts[is_inside], intervals)
    return np.union1d(knots, ends[[values[0] <= floor, values[-1] >= cap]])


def _choose_knots(values: Floats, counts: Floats, intervals: int) -> Floats:
    """Choose knots among sorted, distinct `values`: at quantiles, in the tails and at spikes."""
    knots = values
    if len(values) > intervals + len(_TAIL_QUANTILES) * 2:
        fractions = counts / counts.sum()
        # A spike counts for one interval at most, so that it leaves knots for the other values.
        capped = np.cumsum(np.minimum(fractions, 1 / intervals))
        # The epsilon keeps rounding error in the sums from deciding a tied quantile.
        body = np.searchsorted(capped, np.arange(1, intervals) / intervals * capped[-1] - 1e-9)
        tails = np.searchsorted(
            np.cumsum(fractions), np.r_[_TAIL_QUANTILES, 1 - _TAIL_QUANTILES] - 1e-9
        )
        # Knots on both neighbours let a spike, such as a balance of 0, have a step of its own.
        min_fractions = np.where(values == 0, _MIN_ZERO_SPIKE_FRACTION, _MIN_SPIKE_FRACTION)
        spikes = np.flatnonzero((fractions > min_fractions) & (fractions > 5 / len(values)))
        indices = np.r_[body, tails, spikes - 1, spikes, spikes + 1]
        knots = values[np.unique(indices.clip(0, len(values) - 1))]
    return knots[np.diff(knots, prepend=-np.inf) > _MIN_KNOT_GAP]


def _encode_linear(
    field: NumberField, values: Floats, counts: Floats, named: tuple[str, ...]
) -> Encoding:
    """Encode `field` as one standardized column, with nulls and special codes at the mean."""
    mean = np.average(values, weights=counts)
    std = np.sqrt(np.average((values - mean) ** 2, weights=counts))
    floor, cap = field.constraints.floor, field.constraints.cap
    start = floor if floor is not None else mean if cap is None else cap - std
    end = start + std if cap is None else cap
    knots = np.array([start, max(end, np.nextafter(start, np.inf))])
    nodes = Nodes(field, knots, named, is_linear=True)
    column = np.r_[0.0, 1.0, np.full(len(nodes) - 2, (mean - start) / (knots[1] - start))]
    return _add_indicators(nodes, column[None], [field.name], [Kind.TREND])


def _encode_ramps(nodes: Nodes, labels: list[str], node_weights: Floats) -> Encoding:
    """Encode a ramp from 0 to 1 between each two adjacent ordered nodes."""
    name, count = nodes.field.name, len(labels)
    ramps = np.triu(np.ones((count - 1, len(nodes))), 1)
    # Nulls and codes take each ramp's mean, so that only their indicators carry their effect.
    ramps[:, count:] = (ramps[:, :count] @ node_weights / (node_weights.sum() or 1.0))[:, None]
    names = [f"{name} from {low} to {high}" for low, high in pairwise(labels)]
    # Trend columns give a steady rise, by rank or by value, a lower penalty than an irregular one.
    trends = {}
    if count > 2:
        trends[f"{name}, trend by rank"] = ramps.mean(axis=0)
    if len(gaps := np.diff(nodes.knots)) > 1:
        trends[f"{name}, trend by value"] = gaps @ ramps / gaps.sum()
    kinds = [Kind.RAMP] * len(ramps) + [Kind.TREND] * len(trends)
    columns = np.vstack([ramps, *trends.values()])
    return _add_indicators(nodes, columns, [*names, *trends], kinds, first_node=count)


def _add_indicators(
    nodes: Nodes, columns: Floats, names: list[str], kinds: list[Kind], first_node: int = 0
) -> Encoding:
    """Append to `columns` an indicator for each state seen in training, from `first_node` on."""
    knot_count = len(nodes.knots)
    labels = [*(f"= {name}" for name in nodes.named), "is a rare level", "is missing"]
    named_kind = Kind.LEVEL if isinstance(nodes.field, CategoryField) else Kind.STATE
    state_kinds = [named_kind] * (len(labels) - 1) + [Kind.STATE]
    states = np.flatnonzero(nodes.seen[knot_count:])
    states = states[knot_count + states >= first_node]
    return Encoding(
        nodes,
        np.vstack([columns, np.eye(len(nodes))[knot_count + states]]),
        (*names, *(f"{nodes.field.name} {labels[state]}" for state in states)),
        (*kinds, *(state_kinds[state] for state in states)),
    )
