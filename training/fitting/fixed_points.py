"""Encode a field whose `points` are fixed.

The fixed effect is an offset, which no fit or calibration changes. The field's columns are
restricted to effects that leave it as declared, so the constraint holds for any weights.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress

import numpy as np

from pdscore.scoring.errors import SettingsError
from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.scale import Scale
from pdscore.scoring.values import Floats, Ints
from pdscore.training.fitting.encoding import Encoding, Nodes

_TOLERANCE = 1e-12


def apply_fixed_points(
    encoding: Encoding, coded: Floats, weights: Floats, scale: Scale
) -> Encoding:
    """Return `encoding` with the offset of its field's `points`, given its training values."""
    nodes = encoding.nodes
    if not nodes.field.constraints.points:
        return encoding
    fractions = nodes.sum_weights(coded, weights) / weights.sum()
    fixed, log_odds = locate_fixed_nodes(nodes, scale)
    if len(fixed) == 1:
        centred = encoding.columns - (encoding.columns @ fractions)[:, None]
        columns = pin_node(centred, fixed[0], fractions[fixed[0]], 0.0)
        offset = pin_node(np.zeros(len(nodes)), fixed[0], fractions[fixed[0]], log_odds[0])
    else:
        columns, offset = _tie_nodes(encoding, fixed, log_odds)
    varies = np.ptp(columns[:, nodes.seen], axis=1) > _TOLERANCE
    return replace(
        encoding,
        columns=columns[varies],
        names=tuple(compress(encoding.names, varies)),
        kinds=tuple(compress(encoding.kinds, varies)),
        offset=(offset - offset @ fractions) * nodes.seen,
    )


def check_monotone_points(fields: Iterable[Field]) -> None:
    """Raise `SettingsError` if the fixed points of one of `fields` both rise and fall."""
    for field in fields:
        points = field.constraints.points
        if isinstance(field, CategoryField):
            ordered = [points[level] for level in field.order if level in points]
        else:
            amounts = [
                x for x in field.coded_points if x[0] not in field.special and not np.isnan(x[0])
            ]
            ordered = [value for _, value in sorted(amounts)]
        if ordered not in (sorted(ordered), sorted(ordered, reverse=True)):
            raise SettingsError(
                f"fields.{field.name}: points both rise and fall, which conflicts with --shapes "
                "monotone."
            )


def locate_fixed_nodes(nodes: Nodes, scale: Scale) -> tuple[Ints, Floats]:
    """Return the nodes that have fixed points, in increasing order, and their log-odds."""
    coded, points = np.array(nodes.field.coded_points).T
    fixed = nodes.locate(coded)[0]
    order = fixed.argsort()
    return fixed[order], -points[order] / scale.points_per_log_odds


def pin_node(values: Floats, node: int, fraction: float, target: float) -> Floats:
    """Set `values` at `node` to `target`, and shift the other nodes to preserve the mean.

    `fraction` is the fraction of the loans at `node`.
    """
    change = target - values[..., node]
    pinned: Floats = values - (change * fraction / max(1 - fraction, _TOLERANCE))[..., None]
    pinned[..., node] = target
    return pinned


def _tie_nodes(encoding: Encoding, fixed: Ints, log_odds: Floats) -> tuple[Floats, Floats]:
    """Return columns that are equal at all `fixed` nodes, and the offset.

    Between two fixed ordered nodes the offset is a line, and nothing is fitted.
    """
    nodes, columns = encoding.nodes, encoding.columns.copy()
    offset = np.full(len(nodes), log_odds.mean())
    if (is_ordered := fixed < nodes.ordered).any():
        ordered = fixed[is_ordered]
        positions = nodes.knots if len(nodes.knots) else np.arange(nodes.ordered)
        offset[: nodes.ordered] = np.interp(positions, positions[ordered], log_odds[is_ordered])
        columns[np.ptp(columns[:, ordered[0] : ordered[-1] + 1], axis=1) > _TOLERANCE] = 0.0
    columns[:, fixed] = columns[:, fixed[:1]]
    offset[fixed] = log_odds
    return columns, offset
