"""The shape of each field's effect on PD, and the fraction of loans for which pairs reverse it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from pdscore.scoring.fields import CategoryField, Direction, Field, NumberField
from pdscore.scoring.model import Curve, Model
from pdscore.scoring.scorer import Interaction, group_interactions
from pdscore.scoring.values import Floats

MAX_REVERSAL_FRACTION = 0.05
"""No direction is stated if it fails for more than this fraction of the loans."""
_TOLERANCE = 1e-7
"""A log-odds increment up to this is the solver's rounding error."""
_MIN_LEVEL_GAP = 0.035
"""Two unordered levels are ranked if their log-odds differ by this, about one point."""
_RELATIVE_RISE = 0.1
_MAX_COMPARED_LEVELS = 20
_MAX_LISTED_NAMES = 4


@dataclass(frozen=True)
class Shape:
    """The effect of a number's ordinary values, or of an ordered category's levels."""

    direction: Direction | None
    """Which way PD moves first. None for a flat effect, for levels with no order, and if pairs
    reverse it too often."""
    turns: tuple[float | str, ...]
    """The values at which the direction changes."""
    reversed_by: tuple[str, ...]
    """The fields whose values can reverse the effect through a pair. If there are none, the
    shape holds for every possible application."""
    words: str


def infer_shapes(model: Model) -> dict[str, Shape]:
    interactions, shapes = group_interactions(model), {}
    for field, curve in zip(model.fields, model.curves, strict=True):
        points, signs, reversed_by = _infer_signs(field, curve, interactions[field.name])
        runs = [next(run) for _, run in groupby(np.flatnonzero(signs), key=signs.__getitem__)]
        direction: Direction | None = None
        turns: tuple[float | str, ...] = ()
        # An earlier release's version has no measurement, so nothing vouches for its direction.
        fraction = 1.0 if field.reversal_fraction is None else field.reversal_fraction
        if reversed_by and fraction > MAX_REVERSAL_FRACTION:
            words = f"It has no single direction: that depends on {_format_names(reversed_by)}."
        else:
            if runs and not _is_unordered(field):
                direction = "increasing" if signs[runs[0]] > 0 else "decreasing"
                turns = tuple(
                    field.levels[int(x)] if isinstance(field, CategoryField) else x
                    for x in points[runs[1:]].tolist()
                )
            words = _describe_shape(field, direction, turns)
            if reversed_by:
                words += f" This can reverse, depending on {_format_names(reversed_by)}."
        if reversed_by and field.reversal_fraction is not None:
            percentage = "under 1%" if fraction < 0.01 else f"{fraction:.0%}"
            words += f" Pairs reverse its curve for {percentage} of training loans."
        words += _describe_states(field, curve)
        shapes[field.name] = Shape(direction, turns, reversed_by, words)
    return shapes


def measure_reversal_fractions(model: Model, coded: Floats, weights: Floats) -> dict[str, float]:
    """Return, by field, the fraction of loans for which pairs move PD against the field's shape.

    A number is raised to its next knot and by a tenth, and an ordered level to the next level. An
    unordered level is replaced by the other common levels, in proportion to their frequencies.
    Loans with a null or a special code in the field are not counted.
    """
    values = dict(zip((field.name for field in model.fields), coded, strict=True))
    interactions, fractions = group_interactions(model), {}
    for field, curve in zip(model.fields, model.curves, strict=True):
        points, signs, reversed_by = _infer_signs(field, curve, interactions[field.name])
        special = field.special if isinstance(field, NumberField) else ()
        rows = np.flatnonzero(
            np.isfinite(values[field.name]) & ~np.isin(values[field.name], special)
        )
        fractions[field.name] = 0.0
        if not reversed_by or not len(rows):
            continue
        current = values[field.name][rows]
        if _is_unordered(field):
            moved, expected, frequencies = _list_level_changes(field, curve, current)
        else:
            moved, expected = _list_rises(field, points, signs, current)
        trials = np.vstack([current, moved])
        log_odds = curve.evaluate(field, trials.ravel()).reshape(trials.shape)
        for partner, interaction in interactions[field.name].items():
            log_odds += interaction.evaluate(trials, values[partner][rows])
        changes = log_odds[1:] - log_odds[0]
        is_reversed = changes * expected < -_TOLERANCE
        if not (signs.any() or _is_unordered(field)):  # The curve is flat, so any change counts.
            is_reversed = abs(changes) > _TOLERANCE
        failures = (
            (is_reversed * frequencies).sum(axis=0)
            if _is_unordered(field)
            else is_reversed.any(axis=0)
        )
        fractions[field.name] = float(np.average(failures, weights=weights[rows]))
    return fractions


def _list_level_changes(
    field: Field, curve: Curve, current: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return common levels × loans, the sign that `curve` gives each change, and its frequency."""
    levels, counts = np.unique(current, return_counts=True)
    common = np.argsort(-counts, kind="stable")[:_MAX_COMPARED_LEVELS, None]
    gaps = curve.evaluate(field, levels)[common] - curve.evaluate(field, current)
    frequencies = counts[common] * (levels[common] != current)
    return (
        np.broadcast_to(levels[common], gaps.shape),
        np.sign(gaps) * (abs(gaps) >= _MIN_LEVEL_GAP),
        frequencies / frequencies.sum(axis=0).clip(1),
    )


def _list_rises(
    field: Field, points: Floats, signs: Floats, current: Floats
) -> tuple[Floats, Floats]:
    """Return rises × loans of higher values, and the sign that the stated shape gives each rise.

    A rise ends at the next turn, if it would cross one.
    """
    if isinstance(field, CategoryField):
        ranks = np.zeros(len(field.levels), np.intp)
        ranks[points.astype(np.intp)] = np.arange(len(points))
        start = ranks[current.astype(np.intp)]
    else:
        start = points.searchsorted(current, side="right") - 1
    # A flat segment has the stated sign of the last sloped one, or else of the first.
    sloped = np.flatnonzero(signs)
    if len(sloped):
        signs = signs[sloped[(sloped.searchsorted(np.arange(len(signs)), "right") - 1).clip(0)]]
    segment = start.clip(0, len(signs) - 1)
    moved = [np.where(start < len(signs), points[(start + 1).clip(max=len(signs))], current)]
    if isinstance(field, NumberField):
        turns = np.r_[points[1:-1][np.diff(signs) != 0], np.inf]
        limit = turns[turns.searchsorted(current, side="right")]
        moved.append(np.minimum(current + _RELATIVE_RISE * abs(current), limit))
        moved[-1] = np.where(np.isin(moved[-1], field.special), current, moved[-1])
    return np.array(moved), signs[segment]


def _is_unordered(field: Field) -> bool:
    return isinstance(field, CategoryField) and not field.order


def _infer_signs(
    field: Field, curve: Curve, interactions: dict[str, Interaction]
) -> tuple[Floats, Floats, tuple[str, ...]]:
    """Return breakpoints, the sign between each two, and the partners that can reverse a sign.

    An unordered category's breakpoints are its levels, from the safest to the riskiest.
    """
    if isinstance(field, CategoryField) and not field.order:
        points = curve.evaluate(field, np.arange(len(field.levels), dtype=np.float64))
        points = points.argsort(kind="stable").astype(np.float64)
    else:
        factors = (x for interaction in interactions.values() for x in interaction.curves)
        points = _list_breakpoints(field, [curve, *factors])
    increments = np.diff(curve.evaluate(field, points))
    # Per partner, the log-odds increments: intervals of `points` × partner values.
    pair_increments = {}
    for name, interaction in interactions.items():
        values = _list_extreme_values(interaction.partner, interaction.partner_curves)
        pair_increments[name] = np.diff(interaction.evaluate(points[:, None], values), axis=0)
    # A partner that is scored at its average adds nothing, so zero is always possible.
    lowest = increments + sum(steps.min(axis=1, initial=0) for steps in pair_increments.values())
    highest = increments + sum(steps.max(axis=1, initial=0) for steps in pair_increments.values())
    can_rise, can_fall = highest > _TOLERANCE, lowest < -_TOLERANCE
    is_reversible = can_rise & can_fall
    signs = np.where(
        is_reversible,
        np.sign(increments) * (abs(increments) > _TOLERANCE),
        can_rise * 1.0 - can_fall,
    )
    reversed_by = tuple(
        name
        for name, steps in pair_increments.items()
        if (abs(steps[is_reversible]) > _TOLERANCE).any()
    )
    return points, signs, reversed_by


def _list_breakpoints(field: Field, curves: list[Curve]) -> Floats:
    """Return increasing coded values between which all `curves` are linear."""
    if isinstance(field, CategoryField):
        return np.array([field.encode(x) for x in field.order if x not in field.pooled], np.float64)
    knots = [knot for curve in curves for knot in curve.knots]
    if any(curve.slope for curve in curves):
        knots += field.training_range or (0.0, 1.0)
    points = np.unique(np.array(knots, np.float64))
    # On a special code a curve gives the code's value, and not the line's.
    return np.where(np.isin(points, field.special), np.nextafter(points, np.inf), points)


def _list_extreme_values(field: Field, curves: list[Curve]) -> Floats:
    """Return coded values that include the extrema of any linear combination of `curves`."""
    null = [np.nan] * field.nullable
    if isinstance(field, CategoryField):
        return np.r_[np.arange(len(field.levels), dtype=np.float64), null]  # type: ignore[no-any-return]
    codes = [code for code in field.special if code not in field.unseen_special]
    return np.concatenate([_list_breakpoints(field, curves), codes, null])


def _describe_shape(
    field: Field, direction: Direction | None, turns: tuple[float | str, ...]
) -> str:
    if _is_unordered(field):
        return "Each level has an effect of its own."
    if direction is None:
        return "PD does not depend on how high it is."
    verbs = ("rises", "falls") if direction == "increasing" else ("falls", "rises")
    axis_text = "as the value rises"
    if isinstance(field, CategoryField):
        axis_text = f"from {field.order[0]} to {field.order[-1]}"
    if not turns:
        return f"PD {verbs[0]} {axis_text}."
    segments = [
        f"{verbs[index % 2]} until {_format_turn(turn)}" for index, turn in enumerate(turns)
    ]
    prefix = axis_text[0].upper() + axis_text[1:]
    return f"{prefix}, PD {', '.join(segments)}, then {verbs[len(turns) % 2]}."


def _format_turn(turn: float | str) -> str:
    return turn if isinstance(turn, str) else f"{float(f'{turn:.4g}'):,.15g}"


def _describe_states(field: Field, curve: Curve) -> str:
    """Describe the effects of null and of special codes, which lie outside the shape."""
    states = {"a missing value": np.nan} if field.nullable else {}
    if isinstance(field, NumberField):
        states |= {f"code {x:.15g}": x for x in field.special if x not in field.unseen_special}
    if not states:
        return ""
    ratios = np.exp(curve.evaluate(field, np.array(list(states.values()))).clip(-700, 700))
    effects = [
        f"×{_format_ratio(ratio)} for {name}" for name, ratio in zip(states, ratios, strict=True)
    ]
    return f" Odds of default against the average: {_format_names(effects)}."


def _format_ratio(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,.15g}"


def _format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + f" and {omitted_count} more" * (omitted_count > 0)
