"""Collapse the fitted steps into curves and pairs that give the same log-odds."""

import numpy as np

from pdscore.model_store.pipeline import Calibrator, Column
from pdscore.scoring.model import Band, Curve, Model, Pair
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.values import Floats
from pdscore.training.data.dataset import Dataset
from pdscore.training.fitting.fixed_points import locate_fixed_nodes, pin_node
from pdscore.training.fitting.shapes import ShapeConstraints, remove_rounding_steps
from pdscore.training.fitting.standardize import Columns, Product
from pdscore.training.settings import FitSettings

_BAND_EDGES = np.r_[0.002, 0.005, 0.01, 0.02, np.arange(0.05, 1, 0.05)]
"""The quantiles of the score at which the population is cut into bands."""
_MIN_BAND_ROWS = 10
"""With fewer rows, applicants could be re-identified from a band's means."""


def collapse(
    columns: Columns,
    shapes: ShapeConstraints,
    coefficients: Floats,
    calibrator: Calibrator,
    population: Dataset,
    settings: FitSettings,
) -> Model:
    """Build the model, with every term centred on its mean over `population`.

    `population` must have exactly the model's fields, and determines their order.
    """
    field_indices = {field.name: index for index, field in enumerate(population.fields)}
    fields = tuple(encoding.nodes.field for encoding in columns.encodings)
    weights = calibrator.slope * coefficients[1:]
    baseline = (
        calibrator.slope * coefficients[0] + calibrator.intercept + calibrator.base_rate_shift
    )

    def evaluate_curve(field: int, curve: Curve) -> Floats:
        return curve.evaluate(fields[field], population.coded[field_indices[curve.field]])

    def compute_mean(values: Floats) -> float:
        return float(np.average(values, weights=population.outcomes.weights))

    curves = []
    for field, values in enumerate(columns.compute_curves(weights)):
        nodes = columns.encodings[field].nodes
        if shape := shapes.get(nodes.field.name):
            values = remove_rounding_steps(values, columns, weights, field, shape)
        if (offset := columns.encodings[field].offset) is not None:
            values = values + offset
        mean = compute_mean(evaluate_curve(field, nodes.build_curve(values)))
        values = values - mean
        if len(nodes.field.constraints.points) == 1:  # The population may differ from the rows.
            (node,), (log_odds,) = locate_fixed_nodes(nodes, settings.scale)
            indicator = nodes.build_curve(np.eye(len(nodes))[node])
            values = pin_node(
                values, node, compute_mean(evaluate_curve(field, indicator)), log_odds
            )
        curves.append(nodes.build_curve(values * nodes.seen))
        baseline += mean
    pairs = []
    for index, product in enumerate(columns.products, columns.main_effect_count):
        left, right = _build_factor_curves(columns, product)
        weight = weights[index] / columns.scale[index]
        mean = weight * compute_mean(
            evaluate_curve(product.fields[0], left) * evaluate_curve(product.fields[1], right)
        )
        pairs.append(Pair(left=left, right=right, weight=weight, offset=mean))
        baseline += mean - weight * columns.mean[index]
    return Model(
        fields=tuple(sorted(fields, key=lambda field: field_indices[field.name])),
        baseline=baseline,
        curves=tuple(sorted(curves, key=lambda curve: field_indices[curve.field])),
        pairs=tuple(pairs),
        unknown=settings.unknown,
        scale=settings.scale,
    )


def compute_score_bands(model: Model, population: Dataset) -> tuple[tuple[Band, ...], Floats]:
    """Return the mean contributions in each score band of `population`, and each row's PD."""
    scores = Scorer(model).score(population.coded, explain=True)
    assert scores.contributions is not None
    order, weights = np.argsort(scores.log_odds, kind="stable"), population.outcomes.loan_weights
    split_indices = (
        np.unique((_BAND_EDGES * len(order) // _MIN_BAND_ROWS).astype(int)) * _MIN_BAND_ROWS
    )
    bands = []
    for rows in np.split(
        order, split_indices[(split_indices > 0) & (split_indices <= len(order) - _MIN_BAND_ROWS)]
    ):
        means = np.average(scores.contributions[:, rows], axis=1, weights=weights[rows])
        bands.append(Band(log_odds=model.baseline + means.sum(), contributions=means.tolist()))
    return tuple(bands), scores.pd


def describe_columns(columns: Columns) -> tuple[Column, ...]:
    described: list[tuple[str, tuple[Curve] | tuple[Curve, Curve]]] = [
        (name, (encoding.nodes.build_curve(values),))
        for encoding in columns.encodings
        for name, values in zip(encoding.names, encoding.columns, strict=True)
    ]
    for number, product in enumerate(columns.products, 1):
        left, right = _build_factor_curves(columns, product)
        described.append((f"{left.field} × {right.field} (pair {number})", (left, right)))
    return tuple(
        Column(name=name, factors=factors, mean=mean, scale=scale)
        for (name, factors), mean, scale in zip(described, columns.mean, columns.scale, strict=True)
    )


def _build_factor_curves(columns: Columns, product: Product) -> tuple[Curve, Curve]:
    left, right = (
        columns.encodings[field].nodes.build_curve(factor)
        for field, factor in zip(product.fields, product.factors, strict=True)
    )
    return left, right
