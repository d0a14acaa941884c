"""Find the products of two fields' curves that best explain the model's residuals.

The gradient for all products is one matrix, with a block for each two fields. A shape-constrained
pair takes its factors from a short list: segments of each field's main effect, and its states. A
free pair takes the block's leading singular vectors, which can have any shape. Forward selection
then adds candidates by their gain given the existing columns.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solve_triangular

from pdscore.scoring.values import Floats, Ints
from pdscore.training.fitting.candidate import CandidateFit
from pdscore.training.fitting.encoding import Kind
from pdscore.training.fitting.logistic import add_penalty
from pdscore.training.fitting.pca import compute_svd
from pdscore.training.fitting.standardize import Design, Product, evaluate_products

_MAX_FIELDS, _MAX_COLUMNS, _MAX_STATES = 64, 20, 6
"""The limits on fields that may form pairs, and on the columns and states tried for each."""
_SPLIT_FRACTIONS = np.array([0.25, 0.5, 0.75])
"""The split points of a curve, as fractions of its total variation."""
_RAMP_QUANTILES = ((0, 1), (0, 0.5), (0.5, 1), (0.25, 0.75))
"""The quantile ranges over which a factor may be a linear ramp."""
_MAX_CANDIDATES_PER_BLOCK = 3
"""The maximum number of candidates from two fields in one round."""
_NOISE_CHI2 = 25.0
"""A squared z-score that the best of many noise candidates rarely reaches."""
_MIN_GAIN, _MIN_FREE_GAIN = 7.0, 2.0
"""The χ² that a pair must gain. Free pairs are for tables where many small ones add up."""


@dataclass(frozen=True)
class _FactorBasis:
    """The curves from which one field's factor of a product is selected or combined."""

    field: int
    curves: Floats
    """Curves × nodes, each centred and divided by its noise."""
    penalty_scales: Floats
    """Each curve's scale in the ridge penalty."""

    def combine_curves(self, coefficients: Floats) -> Floats:
        curve: Floats = (
            coefficients @ self.curves / np.linalg.norm(coefficients * self.penalty_scales)
        )
        return curve if curve[np.abs(curve).argmax()] > 0 else -curve


def add_pairs(fit: CandidateFit, max_pairs: int, *, free: bool) -> CandidateFit:
    """Add pairs to `fit`, up to `max_pairs` in total, and refit."""
    design, count = fit.design, max_pairs - len(fit.columns.products)
    penalty, min_gain = _compute_pair_penalty(fit, free), _MIN_FREE_GAIN if free else _MIN_GAIN
    rows, row_weights = design.select_informative_rows(fit.curvature)
    bases = _build_factor_bases(fit, rows, row_weights, penalty, free)
    candidates = _propose_products(design, bases, fit.residuals, 2 * count + 30, free)
    if not candidates:
        return fit

    values, weights = evaluate_products(candidates, design.encoded), fit.outcomes.loan_weights
    means = values @ (weights / weights.sum()).astype(np.float32)
    gradient = values @ fit.residuals.astype(np.float32) - means * fit.residuals.sum()
    candidates = [
        replace(product, sign=-1.0 if slope < 0 else 1.0)
        for product, slope in zip(candidates, gradient, strict=True)
    ]
    augmented = np.vstack([design.to_dense(rows), values.take(rows, axis=1) - means[:, None]])
    augmented *= np.sqrt(row_weights, dtype=np.float32)
    hessian = (augmented @ augmented.T).astype(np.float64)
    chosen, variances = _select_products(
        fit, hessian, gradient, penalty, count, min_gain * fit.dispersion
    )
    if not len(chosen):
        return fit

    scale, existing_count = (variances * fit.penalty) ** -0.5, len(fit.coefficients)
    columns = fit.columns.add_products(
        [candidates[index] for index in chosen], means[chosen], scale
    )
    indices, multipliers = (
        np.r_[np.arange(existing_count), existing_count + chosen],
        np.r_[np.ones(existing_count), 1 / scale],
    )
    return replace(
        fit.replace_columns(columns, values[chosen]),
        coefficients=np.pad(fit.coefficients, (0, len(scale))),
        hessian=hessian[np.ix_(indices, indices)] * np.outer(multipliers, multipliers),
    ).refit()


def _compute_pair_penalty(fit: CandidateFit, free: bool) -> float:
    """Return a pair penalty inversely proportional to the squared variance of the main effects.

    A pair multiplies two effects, hence the square. Free pairs are for tables with strong
    interactions, and get a much lower penalty.
    """
    curves = fit.design.encoded.multiply(
        np.concatenate(fit.columns.compute_curves(fit.coefficients[1:]))
    )
    variance = np.cov(curves, aweights=fit.outcomes.loan_weights, bias=True)
    scale, min_penalty, max_penalty = (150, 1.5, 1000) if free else (4000, 100, 400)
    return float(np.clip(scale / (variance**2 + 1e-9), min_penalty, max_penalty))


def _build_factor_bases(
    fit: CandidateFit, rows: Ints, row_weights: Floats, penalty: float, free: bool
) -> list[_FactorBasis]:
    columns, total = fit.columns, row_weights.sum()
    strength = columns.field_column_mask @ fit.coefficients[1:] ** 2
    main_effects, bases = columns.compute_curves(fit.coefficients[1:]), []
    node_weights = fit.design.encoded.sum_by_node(fit.outcomes.loan_weights)
    fields = [i for i in np.argsort(-strength, kind="stable") if columns.encodings[i].can_pair]
    for field in sorted(fields[:_MAX_FIELDS]):
        encoding = columns.encodings[field]
        if free and not encoding.nodes.field.direction:
            curves = _select_balanced_columns(fit, field)
        else:
            curves = _build_constrained_curves(fit, field, main_effects[field], node_weights[field])
        values = fit.design.encoded.evaluate(field, curves, rows, np.float64)
        centre = values @ row_weights / total
        values -= centre[:, None]
        covariance = (values * row_weights) @ values.T / total
        if np.trace(covariance) < 1e-9:
            continue
        if free:
            variances, axes = np.linalg.eigh(covariance)
            # Indicators have less variance than a set of ramps, and would otherwise be over-
            # penalised.
            axes = axes * np.clip(variances.sum(), 0.25, 1.0) ** -0.5
        else:
            axes = np.diag((np.diag(covariance) + 0.02) ** -0.5)
        variances = np.einsum("ij,ij->j", axes, covariance @ axes).clip(0)
        noise = np.sqrt(np.sqrt(total) * variances + np.sqrt(penalty / 4))
        centred = (curves - centre[:, None]) * encoding.nodes.seen
        bases.append(_FactorBasis(field, (axes / noise).T @ centred, 1 / noise))
    return bases


def _select_balanced_columns(fit: CandidateFit, field: int, states_only: bool = False) -> Floats:
    """Return the ramps and indicators of `field` that split the loans most evenly."""
    encoding, mean = fit.columns.encodings[field], fit.columns.mean[fit.columns.spans[field]]
    excluded_kinds = [Kind.TREND, Kind.RAMP] if states_only else [Kind.TREND]
    usable = np.flatnonzero([kind not in excluded_kinds for kind in encoding.kinds])
    usable = usable[np.argsort(-(mean * (1 - mean))[usable], kind="stable")]
    return encoding.columns[usable[: _MAX_STATES if states_only else _MAX_COLUMNS]]


def _build_constrained_curves(
    fit: CandidateFit, field: int, curve: Floats, node_weights: Floats
) -> Floats:
    """Return factor candidates: the main effect `curve`, its segments, rank ramps and states.

    A segment varies only where `curve` does, so a pair can weaken the effect without reversing it.
    """
    count, curves = fit.columns.encodings[field].nodes.ordered, [curve]
    ordered = np.arange(len(curve)) < count
    if count > 2 and (total := node_weights[ordered].sum()):
        variation = np.r_[0.0, np.cumsum(abs(np.diff(curve[ordered])))]
        for split_node in np.unique(
            abs(variation - _SPLIT_FRACTIONS[:, None] * variation[-1]).argmin(axis=1)
        ):
            for limit in (np.minimum, np.maximum):
                curves.append(
                    np.where(
                        ordered, curve[limit(np.arange(len(curve)), split_node)], curve[split_node]
                    )
                )
        ranks = (np.cumsum(node_weights) - node_weights / 2) / total
        for low, high in _RAMP_QUANTILES:
            ramp = ranks.clip(low, high)
            curves.append(np.where(ordered, ramp, ramp[ordered] @ node_weights[ordered] / total))
    curves = [values / np.ptp(values) for values in curves if np.ptp(values) > 1e-6]
    return np.vstack([*curves, _select_balanced_columns(fit, field, states_only=True)])


def _propose_products(
    design: Design, bases: list[_FactorBasis], residuals: Floats, count: int, free: bool
) -> list[Product]:
    if len(bases) < 2:
        return []
    gradient = _compute_product_gradient(design, bases, residuals)
    starts = np.cumsum([0, *(len(basis.curves) for basis in bases)])
    reduce = np.add.reduceat if free else np.maximum.reduceat
    strength = reduce(reduce(gradient**2, starts[:-1]), starts[:-1], axis=1)
    left, right = np.triu_indices(len(bases), 1)
    candidates = []
    for pair in np.argsort(-strength[left, right], kind="stable")[:count]:
        a, b = left[pair], right[pair]
        block = gradient[starts[a] : starts[a + 1], starts[b] : starts[b + 1]]
        u, scores, vt = compute_svd(block) if free else _find_largest_entries(block)
        candidates += [
            (score, bases[a], u[:, index], bases[b], vt[index])
            for index, score in enumerate(scores[:_MAX_CANDIDATES_PER_BLOCK])
            if score > 1e-4 * scores[0]
        ]
    candidates.sort(key=lambda candidate: -candidate[0])
    return [
        Product((a.field, b.field), (a.combine_curves(u), b.combine_curves(v)))
        for _, a, u, b, v in candidates[:count]
    ]


def _find_largest_entries(block: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the largest entries of `block` in the layout of an SVD, with one-hot vectors."""
    order = np.argsort(-abs(block), axis=None, kind="stable")[:_MAX_CANDIDATES_PER_BLOCK]
    rows, columns = np.unravel_index(order, block.shape)
    return np.eye(len(block))[:, rows], abs(block[rows, columns]), np.eye(len(block.T))[columns]


def _compute_product_gradient(
    design: Design, bases: list[_FactorBasis], residuals: Floats
) -> Floats:
    """Compute Σ residual × x xᵀ as a difference of two symmetric products, at half the cost."""
    total = np.zeros((sum(len(basis.curves) for basis in bases),) * 2)
    for sign in (1, -1):
        rows = np.flatnonzero(sign * residuals > 0)
        for chunk in design.split_rows(len(rows)):
            block = np.vstack(
                [design.encoded.evaluate(basis.field, basis.curves, rows[chunk]) for basis in bases]
            )
            block *= np.sqrt(sign * residuals[rows[chunk]], dtype=np.float32)
            total += sign * (block @ block.T)
    return total


def _select_products(
    fit: CandidateFit,
    hessian: Floats,
    gradient: Floats,
    penalty: float,
    count: int,
    min_gain: float,
) -> tuple[Ints, Floats]:
    """Run forward selection on the quadratic approximation, refitting every other weight.

    Returns the candidates chosen, and the prior variance of each one's weight.
    """
    existing_count = len(fit.coefficients)
    cholesky_factor = np.linalg.cholesky(
        add_penalty(hessian[:existing_count, :existing_count], fit.ridge)
    )
    explained = solve_triangular(
        cholesky_factor, hessian[:existing_count, existing_count:], lower=True, check_finite=False
    )
    schur_complement = hessian[existing_count:, existing_count:] - explained.T @ explained
    chosen: list[int] = []
    variances = []
    for _ in range(min(count, len(gradient))):
        information = np.maximum(np.diag(schur_complement), 1e-6)
        # A highly significant product gets a larger prior variance, and so a lower penalty.
        estimated_variance = (gradient**2 / (information + 1) - _NOISE_CHI2) / (information + 1)
        variance = np.maximum(1 / penalty, estimated_variance)
        gains = gradient**2 / (information + 1 / variance)
        gains[chosen] = -1.0
        # A linearly dependent candidate leaves only rounding error, which grows with the weights.
        gains[np.diag(schur_complement) < -1 / variance] = -1.0
        best = int(gains.argmax())
        if gains[best] < min_gain:
            break
        chosen.append(best)
        variances.append(variance[best])
        projection = schur_complement[best] / (information[best] + 1 / variance[best])
        gradient = gradient - projection * gradient[best]
        schur_complement = schur_complement - np.outer(projection, schur_complement[best])
    return np.array(chosen, np.intp), np.array(variances)
