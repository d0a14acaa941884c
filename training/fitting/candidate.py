"""A candidate model on one set of training rows: a fold's, or the full dataset's."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy.linalg.lapack import dtrtri

from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.dataset import Dataset, Outcomes, create_generator
from pdscore.training.fitting.encoding import Encoding, fit_encodings
from pdscore.training.fitting.fixed_points import apply_fixed_points
from pdscore.training.fitting.logistic import (
    BINDING_SLACK,
    SEARCH_TOLERANCE,
    RidgeLogistic,
    add_penalty,
    compute_covariance,
    solve,
)
from pdscore.training.fitting.pca import ComponentScores, Rotation
from pdscore.training.fitting.resample import draw_by_outcome, resample
from pdscore.training.fitting.shapes import (
    NodeCounts,
    ShapeConstraint,
    ShapeConstraints,
    build_constraints,
    choose_signs,
    get_declared_shapes,
)
from pdscore.training.fitting.sparse_basis import Matrix, encode
from pdscore.training.fitting.standardize import Columns, Design, fit_scales, standardize
from pdscore.training.settings import FitSettings

_INITIAL_PENALTY = 100.0
"""The ridge penalty of the first fit, from which a better one is estimated."""
_MAX_SEARCH_CELLS, _MIN_SEARCH_ROWS = 3_000_000, 20_000
"""The search samples a larger dataset down to this many cells, subject to a minimum row count."""
_DEFAULT_PRIOR_VARIANCE, _MAX_PRIOR_VARIANCE = 0.01, 25.0
"""The default and the maximum prior variance of a weight."""
_SHRINKAGE_PSEUDOCOUNT = 8.0
"""A field's prior variance is shrunk towards that of all fields, as if by this many weights."""
_EVIDENCE_ITERATIONS = 6


@dataclass(frozen=True)
class CandidateFit:
    design: Design
    outcomes: Outcomes
    validation: Design | None
    """The fold's validation rows."""
    penalty: float
    coefficients: Floats
    """The intercept, then a weight for each standardized column."""
    hessian: Floats
    """The Hessian of the log-loss, from a fit near this one."""
    sampled: bool
    """Whether it is fitted to only a sample of its training rows."""
    shapes: ShapeConstraints = field(default_factory=dict)

    @property
    def columns(self) -> Columns:
        return self.design.columns

    @property
    def ridge(self) -> Floats:
        return np.append(0.0, np.full(len(self.columns), self.penalty))

    @cached_property
    def constraints(self) -> Floats:
        return build_constraints(self.columns, self.shapes)

    @property
    def binding(self) -> Bools:
        """A mask of the active constraints."""
        return self.constraints @ self.coefficients[1:] <= 1e4 * BINDING_SLACK

    @cached_property
    def log_odds(self) -> Floats:
        return self.design.multiply(self.coefficients) + self.design.offset

    @property
    def residuals(self) -> Floats:
        return self.outcomes.loan_weights * (self.outcomes.defaults - sigmoid(self.log_odds))

    @property
    def curvature(self) -> Floats:
        pd = sigmoid(self.log_odds)
        return self.outcomes.loan_weights * pd * (1 - pd)

    @property
    def loss(self) -> float:
        """The total training log-loss."""
        negative_margins = np.where(self.outcomes.defaults, -self.log_odds, self.log_odds)
        return float(self.outcomes.loan_weights @ np.logaddexp(0.0, negative_margins))

    @property
    def dispersion(self) -> float:
        """The factor by which sampling weights or groups inflate a χ² statistic."""
        residuals, weights = self.residuals, self.outcomes.loan_weights
        groups = self.outcomes.groups
        group_residuals = residuals if groups is None else np.bincount(groups, residuals)
        independent_variance = float(residuals**2 @ (1 / np.maximum(weights, 1e-300)))
        return max(
            float(group_residuals @ group_residuals) / max(independent_variance, 1e-300), 1.0
        )

    @property
    def unknown_rows(self) -> int:
        """The number of validation rows with an unseen value, which is scored at the average."""
        if self.validation is None:
            return 0
        unseen = np.concatenate([~encoding.nodes.seen for encoding in self.columns.encodings])
        return int(np.count_nonzero(self.validation.encoded.multiply(unseen.astype(np.float64))))

    def predict_validation(self, coefficients: Floats | None = None) -> Floats:
        """Return the validation rows' raw log-odds under `coefficients`, by default the fit's."""
        if self.validation is None:
            return np.empty(0)
        coefficients = self.coefficients if coefficients is None else coefficients
        return self.validation.multiply(coefficients) + self.validation.offset

    def count_nodes(self) -> list[NodeCounts]:
        loans, sum_by_node = self.outcomes.loan_weights, self.design.encoded.sum_by_node
        defaults = loans * self.outcomes.defaults
        counts = list(map(NodeCounts, sum_by_node(loans), sum_by_node(defaults)))
        for index, encoding in enumerate(self.columns.encodings):
            if encoding.nodes.is_linear:  # Extrapolation would give a node negative counts.
                node, fraction = self.design.encoded.get_field_nodes(index)
                upper = fraction.clip(0, 1)
                at_knots = np.array([(node == 0) - upper, upper])
                counts[index] = NodeCounts(at_knots @ loans, at_knots @ defaults)
        return counts

    def find_opposing_fields(self) -> set[str]:
        """Return the fields whose fitted curve runs against their own default rates."""
        encodings, curves = (
            self.columns.encodings,
            self.columns.compute_curves(self.coefficients[1:]),
        )
        return {
            encoding.name
            for encoding, counts, curve in zip(encodings, self.count_nodes(), curves, strict=True)
            if not encoding.nodes.field.direction
            and encoding.offset is None
            and counts.is_opposed_by(curve[: encoding.nodes.ordered])
        }

    def build_problem(self) -> RidgeLogistic:
        defaults, weights = self.outcomes.defaults, self.outcomes.loan_weights
        return RidgeLogistic(
            self.design, defaults, weights, self.penalty, self.constraints, self.design.offset
        )

    def refit(self) -> "CandidateFit":
        return replace(
            self, coefficients=solve(self.build_problem(), self.coefficients, self.hessian)
        )

    def update_hessian(self) -> "CandidateFit":
        return replace(self, hessian=self.design.compute_gram(self.curvature))

    def replace_columns(self, columns: Columns, products: Matrix | None = None) -> "CandidateFit":
        """Return a copy with rescaled `columns` or additional `products`, without refitting."""
        design = replace(self.design, columns=columns)
        if products is not None:
            design = replace(design, products=np.vstack([design.products, products]))
        validation = self.validation and standardize(self.validation.encoded, columns)
        return replace(self, design=design, validation=validation)

    def select_fields(
        self, names: Collection[str], products: Bools | bool = True
    ) -> "CandidateFit":
        """Keep the fields in `names` and their pairs in the `products` mask, without refitting."""
        field_mask = np.array([name in names for name in self.columns.names])
        column_mask = ~self.columns.field_column_mask[~field_mask].any(axis=0)
        column_mask[self.columns.main_effect_count :] &= products
        fields, coefficient_mask = np.flatnonzero(field_mask), np.r_[True, column_mask]
        return replace(
            self,
            design=self.design.select_fields(fields, column_mask),
            validation=self.validation and self.validation.select_fields(fields, column_mask),
            coefficients=self.coefficients[coefficient_mask],
            hessian=self.hessian[np.ix_(coefficient_mask, coefficient_mask)],
        )

    def drop_pairs(self) -> "CandidateFit":
        return self.select_fields(self.columns.names, products=False).refit().update_hessian()

    def free_paired_fields(self) -> "CandidateFit":
        """Refit without the shapes of the fields in a pair, except for declared directions."""
        names = self.columns.names
        paired = {names[index] for product in self.columns.products for index in product.fields}
        shapes = {name: shape for name, shape in self.shapes.items() if name not in paired}
        return replace(self, shapes=shapes | get_declared_shapes(self.columns)).refit()

    def apply_shapes(
        self, *, turns: bool, binds_pairs: bool = True, may_oppose: bool = True
    ) -> "CandidateFit":
        """Refit with each ordered field constrained to the shape that a free fit supports.

        Unless `binds_pairs`, only declared directions constrain the pairs too. Unless `may_oppose`,
        no curve may run against its field's own default rates.
        """
        covariance = compute_covariance(self.hessian, self.ridge)
        gradient = self.design.multiply_transposed(self.residuals) - self.ridge * self.coefficients
        unconstrained = self.coefficients + covariance @ gradient
        signs = choose_signs(
            self.columns,
            unconstrained[1:],
            self.dispersion * covariance[1:, 1:],
            self.count_nodes(),
            turns=turns,
            may_oppose=may_oppose,
        )
        shapes = {
            name: ShapeConstraint(field_signs, binds_pairs) for name, field_signs in signs.items()
        }
        return replace(self, shapes=shapes | get_declared_shapes(self.columns)).refit()


def select_training_rows(
    dataset: Dataset, validation_rows: Ints, settings: FitSettings, fold: int
) -> Dataset:
    """Drop `validation_rows` from `dataset`, and apply `settings.resample`."""
    rng = create_generator("resample", settings.seed, fold)
    return resample(dataset.drop_rows(validation_rows), settings.resample, rng)


def fit_initial_candidate(
    dataset: Dataset, validation_rows: Ints, settings: FitSettings, fold: int
) -> CandidateFit:
    """Fit every field of `dataset`, with no pairs and only the declared shapes."""
    encodings = _fit_constrained_encodings(dataset.drop_rows(validation_rows), settings)
    # Sort by name, so that the table's column order cannot affect tie-breaking.
    encodings.sort(key=lambda encoding: encoding.name)
    resampled = select_training_rows(dataset, validation_rows, settings, fold)
    training = _sample_if_large(resampled)
    encoded, weights = encode(training, encodings), training.outcomes.loan_weights
    columns = fit_scales(encodings, encoded, weights, settings.basis)
    design, rate = standardize(encoded, columns), training.outcomes.rate
    validation = None
    if len(validation_rows):
        validation = standardize(encode(dataset.take(validation_rows), encodings), columns)
    fit = CandidateFit(
        design,
        training.outcomes,
        validation,
        _INITIAL_PENALTY,
        np.r_[logit(rate), np.zeros(len(columns))],
        design.compute_gram(weights * rate * (1 - rate)),
        sampled=len(training) < len(resampled),
    )
    if not len(columns):
        return fit
    fit = fit.refit()
    fit = replace(fit, hessian=design.compute_exact_gram(fit.curvature))
    return replace(_apply_prior_scales(fit, settings), shapes=get_declared_shapes(columns)).refit()


def fit_logistic(
    fit: CandidateFit, rotation: Rotation, component_count: int, tolerance: float = SEARCH_TOLERANCE
) -> Floats:
    """Regress on the first `component_count` components, and return the column coefficients."""
    scores = ComponentScores(fit.design, rotation.loadings[:component_count])
    problem = replace(
        fit.build_problem(), design=scores, constraints=fit.constraints @ scores.loadings.T
    )
    hessian = scores.rotate(scores.rotate(fit.hessian).T)
    return scores.unrotate(solve(problem, scores.rotate(fit.coefficients), hessian, tolerance))


def _fit_constrained_encodings(dataset: Dataset, settings: FitSettings) -> list[Encoding]:
    encodings, weights = fit_encodings(dataset, settings.basis), dataset.outcomes.loan_weights
    return [
        apply_fixed_points(encoding, coded, weights, settings.scale)
        for encoding, coded in zip(encodings, dataset.coded, strict=True)
    ]


def _sample_if_large(dataset: Dataset) -> Dataset:
    """Sample a large `dataset` for the search. Only the final fits need all rows."""
    max_rows = max(_MAX_SEARCH_CELLS // len(dataset.fields), _MIN_SEARCH_ROWS)
    if len(dataset) <= max_rows:
        return dataset
    rows, weights = draw_by_outcome(dataset.outcomes, max_rows)
    return dataset.take(rows).replace_weights(weights)


def _apply_prior_scales(fit: CandidateFit, settings: FitSettings) -> CandidateFit:
    """Rescale the columns by their prior standard deviations, so that one penalty suits all."""
    columns = fit.columns
    kinds = np.array([kind for encoding in columns.encodings for kind in encoding.kinds], np.intp)
    groups = (
        (kinds, columns.field_indices) if settings.basis == "curves" else (0 * kinds, 0 * kinds)
    )
    variances = _estimate_prior_variances(fit, *groups)
    strength = np.r_[1.0, np.sqrt(variances / variances.mean())]
    return replace(
        fit.replace_columns(replace(columns, scale=columns.scale / strength[1:])),
        penalty=settings.penalty or 1 / variances.mean(),
        coefficients=fit.coefficients / strength,
        hessian=fit.hessian * np.outer(strength, strength),
    )


def _estimate_prior_variances(fit: CandidateFit, kinds: Ints, fields: Ints) -> Floats:
    """Estimate each weight's prior variance, shared by the columns of one kind in one field.

    This is MacKay's evidence update: a group's variance is its sum of squared weights over the
    number of its weights that the data determine.
    """

    def sum_by_group(values: Floats, groups: Ints) -> Floats:
        return np.bincount(groups, values)[groups].astype(np.float64)

    variances = np.full(len(kinds), 1 / fit.penalty)
    groups = fields * (kinds.max() + 1) + kinds
    # Near the fit the log-loss is quadratic, so a pass needs no rows.
    evidence = fit.hessian @ fit.coefficients + fit.ridge * fit.coefficients
    for _ in range(_EVIDENCE_ITERATIONS):
        cholesky_factor = np.linalg.cholesky(add_penalty(fit.hessian, np.r_[0.0, 1 / variances]))
        inverse = dtrtri(cholesky_factor.T, overwrite_c=True)[0]
        squares = (inverse @ (evidence @ inverse))[1:] ** 2
        degrees_of_freedom = np.maximum(
            1 - np.einsum("ij,ij->i", inverse, inverse)[1:] / variances, 0.0
        )
        kind_variances = (sum_by_group(squares, kinds) + _DEFAULT_PRIOR_VARIANCE) / (
            sum_by_group(degrees_of_freedom, kinds) + 1
        )
        variances = (sum_by_group(squares, groups) + _SHRINKAGE_PSEUDOCOUNT * kind_variances) / (
            sum_by_group(degrees_of_freedom, groups) + _SHRINKAGE_PSEUDOCOUNT
        )
        # With separable outcomes, the variances would otherwise diverge.
        variances = np.minimum(variances, _MAX_PRIOR_VARIANCE)
    return variances
