"""Shape constraints on field effects, and the linear inequalities that enforce them.

A field's ordered nodes (knots or declared levels) divide it into segments. A shape is a sign for
each segment: 1 where the log-odds may not decrease, and -1 where they may not increase.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, combinations

import numpy as np
from scipy.optimize import nnls

from pdscore.scoring.stats.ranking import estimate_trend
from pdscore.scoring.values import Floats
from pdscore.training.fitting.standardize import Columns, Product

_TURN_PENALTY = 10.0
"""The χ² that a turn must gain."""
_PROHIBITIVE_PENALTY = 1e12
_MIN_TAIL_FRACTION, _TAIL_TURN_PENALTY = 0.05, 20.0
"""A turn with less than this fraction of the loans beyond it incurs this extra χ² penalty."""
_MIN_TREND_Z = 3.0
"""The z-score beyond which a field's default rates clearly rise or fall."""
_MAX_TURNS = 2
_MIN_STEP = 1e-6
"""A smaller change in log-odds between two nodes is the solver's rounding error."""
_MARGIN = 1e-10
"""The slack by which a shape is kept, so that rounding in the scorer cannot break it."""

_Pattern = tuple[Floats, float]
"""A sign for each segment, and the pattern's χ² penalty."""


@dataclass(frozen=True)
class ShapeConstraint:
    signs: Floats
    binds_pairs: bool = True
    """Whether the shape constrains the field's total effect, not only its main effect."""


ShapeConstraints = Mapping[str, ShapeConstraint]
"""The shape of each field that has one, by name. Any other field is free."""


def get_declared_shapes(columns: Columns) -> dict[str, ShapeConstraint]:
    shapes = {}
    for encoding in columns.encodings:
        nodes = encoding.nodes
        signs = {"increasing": {1.0}, "decreasing": {-1.0}, None: set()}[nodes.field.direction]
        if not signs and encoding.offset is not None:  # Monotone points imply a direction.
            steps = np.diff(encoding.offset[: nodes.ordered])
            signs = set(np.sign(steps[abs(steps) > _MARGIN]))
        if len(signs) == 1 and nodes.ordered > 1:
            shapes[encoding.name] = ShapeConstraint(np.full(nodes.ordered - 1, signs.pop()))
    return shapes


@dataclass(frozen=True)
class NodeCounts:
    """The weight of the loans, and of the defaults, at each of a field's nodes."""

    loans: Floats
    defaults: Floats

    def is_opposed_by(self, curve: Floats) -> bool:
        """Return whether default rates clearly fall where `curve`, at the leading nodes, rises.

        A monotone curve is also compared with the trend across all loans' ranks.
        """
        loans, defaults, steps = (
            self.loans[: len(curve)],
            self.defaults[: len(curve)],
            np.diff(curve),
        )
        signs = np.unique(np.sign(steps[abs(steps) > _MIN_STEP]))
        if not len(signs):
            return False
        ranks = [signs[0] * (np.cumsum(loans) - loans / 2)] if len(signs) == 1 else []
        trends = [estimate_trend(scores, loans, defaults) for scores in (curve, *ranks)]
        return any(trend.value < -_MIN_TREND_Z * abs(trend.variance) ** 0.5 for trend in trends)


def choose_signs(
    columns: Columns,
    weights: Floats,
    covariance: Floats,
    counts: list[NodeCounts],
    *,
    turns: bool,
    may_oppose: bool,
) -> dict[str, Floats]:
    """Choose the lowest-cost shape for each ordered field with no declared direction.

    `weights` and `covariance` are those of a fit with no shapes. A shape that opposes the field's
    own default rates is penalized like a turn if it `may_oppose` them, and is otherwise excluded.
    """
    shapes = {}
    for field, (encoding, span) in enumerate(zip(columns.encodings, columns.spans, strict=True)):
        nodes = encoding.nodes
        steps = np.diff(columns.node_values[field][:, : nodes.ordered]).T
        is_linear_basis = nodes.is_linear and not nodes.field.constraints.curve
        if steps.any() and not is_linear_basis and not nodes.field.direction:
            increments = steps @ weights[span]
            patterns = chain(
                ((np.full(len(steps), sign), 0.0) for sign in (1.0, -1.0)),
                _iter_turning_patterns(increments, counts[field].loans[: nodes.ordered])
                if turns
                else (),
            )
            shapes[encoding.name] = _choose_pattern(
                patterns,
                increments,
                steps @ covariance[span, span] @ steps.T,
                counts[field],
                _TURN_PENALTY if may_oppose else _PROHIBITIVE_PENALTY,
            )
    return shapes


def _choose_pattern(
    patterns: Iterable[_Pattern],
    increments: Floats,
    covariance: Floats,
    counts: NodeCounts,
    opposing_penalty: float,
) -> Floats:
    """Return the signs that minimise penalties plus χ² distance from `increments`."""
    jitter = 1e-10 * np.trace(covariance) * np.eye(len(increments))
    whiten = np.linalg.inv(np.linalg.cholesky(covariance + jitter))
    best, min_cost = np.ones(len(increments)), np.inf
    for signs, penalty in patterns:
        if penalty >= min_cost:
            continue
        sizes, distance = nnls(whiten * signs, whiten @ increments, maxiter=100 * len(increments))
        cost = penalty + distance**2
        # A flat fit is tested by its signs, which a later fit could use.
        steps = signs * (sizes if sizes.max() > _MIN_STEP else 1.0)
        if cost < min_cost and counts.is_opposed_by(np.r_[0.0, np.cumsum(steps)]):
            cost += opposing_penalty
        if cost < min_cost:
            best, min_cost = signs, cost
    return best


def _iter_turning_patterns(increments: Floats, loans: Floats) -> Iterator[_Pattern]:
    """Yield patterns by increasing turn count, turning only where `increments` change sign."""
    cumulative_fraction = np.cumsum(loans) / (loans.sum() or 1.0)
    turn_indices = np.flatnonzero(np.diff(np.sign(increments))) + 1
    for count in range(1, _MAX_TURNS + 1):
        for turns in combinations(turn_indices.tolist(), count):
            turns_before = np.searchsorted(turns, np.arange(len(increments)), side="right")
            # Loans at the turning node are no evidence about the tail beyond it.
            tail_turn_count = int(cumulative_fraction[turns[0] - 1] < _MIN_TAIL_FRACTION) + int(
                1 - cumulative_fraction[turns[-1]] < _MIN_TAIL_FRACTION
            )
            signs = (-1.0) ** (turns_before + (increments[turns[0] - 1] < 0))
            yield signs, count * _TURN_PENALTY + tail_turn_count * _TAIL_TURN_PENALTY


def build_constraints(columns: Columns, shapes: ShapeConstraints) -> Floats:
    """Return the matrix A of the constraints A @ weights ≥ 0.

    Each segment's main-effect increment must offset the worst case of its pairs. Each pair's weight
    has a fixed sign, which makes that worst case linear in the weights.
    """
    blocks = [np.empty((0, len(columns)))]
    signed = np.zeros(len(columns))
    for field, name in enumerate(columns.names):
        if shape := shapes.get(name):
            block = np.zeros((len(shape.signs), len(columns)))
            node_values = columns.node_values[field][:, : len(shape.signs) + 1]
            block[:, columns.spans[field]] = (shape.signs * np.diff(node_values)).T
            for column, product in _list_constrained_products(columns, field, shape):
                worst = _compute_worst_increments(product, field, shape.signs)
                block[:, column] = product.sign * worst / columns.scale[column]
                signed[column] = product.sign
            blocks.append(block)
    return np.vstack([*blocks, np.diag(signed)[signed != 0]])


def remove_rounding_steps(
    curve: Floats, columns: Columns, weights: Floats, field: int, shape: ShapeConstraint
) -> Floats:
    """Remove from `curve` the violations of `shape` that are within the solver's tolerance."""
    count = len(shape.signs) + 1
    min_increments = np.zeros(count - 1)
    for column, product in _list_constrained_products(columns, field, shape):
        weight = abs(weights[column]) / columns.scale[column]
        min_increments -= weight * _compute_worst_increments(product, field, shape.signs)
    increments = shape.signs * np.diff(curve[:count])
    increments = np.maximum(
        increments * (increments > 100 * _MARGIN), min_increments + _MARGIN * (min_increments > 0)
    )
    return np.concatenate([np.cumsum(np.r_[curve[0], shape.signs * increments]), curve[count:]])


def _list_constrained_products(
    columns: Columns, field: int, shape: ShapeConstraint
) -> list[tuple[int, Product]]:
    products = enumerate(columns.products, columns.main_effect_count)
    return [
        (column, product)
        for column, product in products
        if shape.binds_pairs and field in product.fields
    ]


def _compute_worst_increments(product: Product, field: int, signs: Floats) -> Floats:
    """Return each segment's largest violation of `signs` per unit of `product`, as a value ≤ 0.

    The other field may have any value, or be scored at its average, which leaves the pair out.
    """
    factor, other_factor = product.factors if product.fields[0] == field else product.factors[::-1]
    increments = product.sign * signs * np.diff(factor[: len(signs) + 1])
    worst: Floats = np.minimum(
        increments * other_factor.min(initial=0), increments * other_factor.max(initial=0)
    )
    return worst
