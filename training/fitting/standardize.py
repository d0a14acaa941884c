"""The model's standardized columns, and their implicit design matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg import block_diag

from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.fitting.encoding import Encoding
from pdscore.training.fitting.sparse_basis import Matrix, SparseBasis
from pdscore.training.options import Basis

_MIN_SCALE = 0.15
"""Without a floor, scaling would inflate a rare level's column and weaken its penalty."""
_MAX_DENSE_CELLS = 2_000_000
"""The maximum number of matrix cells to materialize at a time."""
_MAX_DENSE_COLUMNS_PER_FIELD = 40
"""With more, as when categories have many levels, sparse products are quicker than dense."""
_MAX_GRAM_OPERATIONS = 200_000_000
"""Rows × columns² beyond which a Hessian comes from a sample."""


@dataclass(frozen=True)
class Product:
    """A pair's column: the product of two fields' curves, each given at its field's nodes."""

    fields: tuple[int, int]
    factors: tuple[Floats, Floats]
    sign: float = 1.0
    """The required sign of its weight, if a field's shape constrains it."""


@dataclass(frozen=True)
class Columns:
    """Every field's columns in turn and then the products, entering as (x − mean) / scale."""

    encodings: tuple[Encoding, ...]
    mean: Floats
    scale: Floats
    products: tuple[Product, ...] = ()

    def __len__(self) -> int:
        return len(self.mean)

    @cached_property
    def spans(self) -> list[slice]:
        """The column slice of each field."""
        ends = np.cumsum([0, *(len(encoding.columns) for encoding in self.encodings)])
        return [slice(*ends[field : field + 2]) for field in range(len(self.encodings))]

    @property
    def main_effect_count(self) -> int:
        """The number of columns that belong to a single field."""
        return len(self) - len(self.products)

    @cached_property
    def field_indices(self) -> Ints:
        return np.repeat(np.arange(len(self.spans)), [s.stop - s.start for s in self.spans])

    @cached_property
    def node_values(self) -> list[Floats]:
        """Each field's standardized columns × nodes. A node never seen gets the average, 0."""
        return [
            (encoding.columns - self.mean[span, None])
            / self.scale[span, None]
            * encoding.nodes.seen
            for encoding, span in zip(self.encodings, self.spans, strict=True)
        ]

    def compute_curves(self, weights: Floats) -> list[Floats]:
        """Return each field's main effect at its nodes."""
        return [
            weights[span] @ node_values
            for span, node_values in zip(self.spans, self.node_values, strict=True)
        ]

    @property
    def names(self) -> list[str]:
        """The names of the fields."""
        return [encoding.name for encoding in self.encodings]

    @cached_property
    def field_column_mask(self) -> Bools:
        """Fields × columns: true for a field's own columns and for its products."""
        result = np.zeros((len(self.encodings), len(self)), bool)
        result[self.field_indices, np.arange(self.main_effect_count)] = True
        for column, product in enumerate(self.products, self.main_effect_count):
            result[list(product.fields), column] = True
        return result

    def select_fields(self, fields: Ints, column_mask: Bools) -> "Columns":
        """Keep the sorted `fields`, and the columns and products in `column_mask`."""
        new_indices = {int(field): index for index, field in enumerate(fields)}
        products = tuple(
            replace(
                product, fields=(new_indices[product.fields[0]], new_indices[product.fields[1]])
            )
            for product in compress(self.products, column_mask[self.main_effect_count :])
        )
        encodings = tuple(self.encodings[field] for field in fields)
        return Columns(encodings, self.mean[column_mask], self.scale[column_mask], products)

    def add_products(self, products: Sequence[Product], mean: Floats, scale: Floats) -> "Columns":
        return replace(
            self,
            products=(*self.products, *products),
            mean=np.r_[self.mean, mean],
            scale=np.r_[self.scale, scale],
        )


def fit_scales(
    encodings: Sequence[Encoding], encoded: SparseBasis, weights: Floats, basis: Basis
) -> Columns:
    """Compute the weighted mean and scale of every field's columns."""
    means, variances = [], []
    for field, encoding in enumerate(encodings):
        node, fraction = encoded.get_field_nodes(field)
        node_fractions, first_moment, second_moment = (
            np.bincount(node, row_values, len(encoding.nodes)) / weights.sum()
            for row_values in (weights, weights * fraction, weights * fraction * fraction)
        )
        increments = np.diff(encoding.columns, append=0.0)
        mean = encoding.columns @ node_fractions + increments @ first_moment
        centred = encoding.columns - mean[:, None]
        means.append(mean)
        variances.append(
            centred**2 @ node_fractions
            + 2 * (centred * increments) @ first_moment
            + increments**2 @ second_moment
        )
    variance = np.concatenate(variances)
    if basis == "curves":
        scale = np.sqrt(variance + _MIN_SCALE**2)
    else:
        scale = np.sqrt(np.where(variance > 1e-24, variance, 1.0))
    return Columns(tuple(encodings), np.concatenate(means), scale)


@dataclass(frozen=True)
class Design:
    """An implicit standardized design matrix, which is never fully materialized."""

    columns: Columns
    encoded: SparseBasis
    products: Matrix
    """Products × loans, before standardizing."""

    @cached_property
    def offset(self) -> Floats | float:
        """Each loan's log-odds from fixed points."""
        encodings = self.columns.encodings
        if all(encoding.offset is None for encoding in encodings):
            return 0.0
        offsets = [np.zeros(len(e.nodes)) if e.offset is None else e.offset for e in encodings]
        return self.encoded.multiply(np.concatenate(offsets))

    def select_fields(self, fields: Ints, column_mask: Bools) -> "Design":
        """Keep `fields`, and the columns in `column_mask`."""
        has_all_fields = len(fields) == len(self.columns.encodings)
        return Design(
            self.columns.select_fields(fields, column_mask),
            self.encoded if has_all_fields else self.encoded.select_fields(fields),
            self.products[column_mask[self.columns.main_effect_count :]],
        )

    def multiply(self, coefficients: Floats) -> Floats:
        columns, weights = self.columns, coefficients[1:]
        total = self.encoded.multiply(np.concatenate(columns.compute_curves(weights)))
        paired = weights[columns.main_effect_count :] / columns.scale[columns.main_effect_count :]
        total += coefficients[0] - paired @ columns.mean[columns.main_effect_count :]
        if len(paired):
            total += paired.astype(np.float32) @ self.products
        return total

    def multiply_transposed(self, row_values: Floats) -> Floats:
        columns, total = self.columns, row_values.sum()
        paired = (
            self.products @ row_values.astype(np.float32)
            - total * columns.mean[columns.main_effect_count :]
        )
        main_effects = map(np.matmul, columns.node_values, self.encoded.sum_by_node(row_values))
        return np.concatenate(
            [[total], *main_effects, paired / columns.scale[columns.main_effect_count :]]
        )

    def compute_gram(self, weights: Floats) -> Floats:
        """Estimate Xᵀ diag(weights) X from a sample, which suffices for preconditioning."""
        return self._compute_gram_of_rows(*self.select_informative_rows(weights))

    def _compute_gram_of_rows(self, rows: Ints, row_weights: Floats) -> Floats:
        total = np.zeros((len(self.columns) + 1,) * 2)
        for chunk in self.split_rows(len(rows)):
            block = self.to_dense(rows[chunk])
            block *= np.sqrt(row_weights[chunk], dtype=np.float32)
            total += block @ block.T
        return total

    def compute_exact_gram(self, weights: Floats) -> Floats:
        """Compute Xᵀ diag(weights) X from every row."""
        columns = self.columns
        is_sparse = len(columns) > _MAX_DENSE_COLUMNS_PER_FIELD * len(columns.encodings)
        if columns.products or not is_sparse or len(weights) < 10 * len(columns):
            return self._compute_gram_of_rows(np.arange(len(weights)), weights)
        # Each loan's weights on the first field's nodes sum to 1, which gives the intercept.
        intercept = np.arange(self.encoded.starts[-1]) < self.encoded.starts[1]
        node_matrix = np.vstack([intercept, block_diag(*columns.node_values)])
        result: Floats = node_matrix @ self.encoded.compute_gram(weights) @ node_matrix.T
        return result

    def select_informative_rows(self, weights: Floats) -> tuple[Ints, Floats]:
        width = len(self.columns) + 1
        return self.encoded.draw_rows(
            weights, max(6_000, 6 * width, _MAX_GRAM_OPERATIONS // width**2)
        )

    def split_rows(self, row_count: int) -> list[slice]:
        size = max(_MAX_DENSE_CELLS // (len(self.columns) + 1), 2_000)
        return [slice(start, start + size) for start in range(0, row_count, size)]

    def to_dense(self, rows: Ints, dtype: DTypeLike = np.float32) -> Matrix:
        """Materialize `rows` as (1 + columns) × rows, with the intercept first."""
        columns = self.columns
        result = np.empty((1 + len(columns), len(rows)), dtype)
        result[0] = 1
        for field, (span, node_values) in enumerate(
            zip(columns.spans, columns.node_values, strict=True)
        ):
            result[1:][span] = self.encoded.evaluate(field, node_values, rows, dtype)
        paired = result[1 + columns.main_effect_count :]
        paired[:] = self.products.take(rows, axis=1)
        paired -= columns.mean[columns.main_effect_count :, None].astype(dtype)
        paired /= columns.scale[columns.main_effect_count :, None].astype(dtype)
        return result


def standardize(encoded: SparseBasis, columns: Columns) -> Design:
    return Design(columns, encoded, evaluate_products(columns.products, encoded))


def evaluate_products(products: Sequence[Product], encoded: SparseBasis) -> Matrix:
    """Return products × loans, evaluating each field's factors together."""
    result = np.ones((len(products), len(encoded)), np.float32)
    by_field: dict[int, dict[int, Floats]] = {}
    for index, product in enumerate(products):
        for field, factor in zip(product.fields, product.factors, strict=True):
            by_field.setdefault(field, {})[index] = factor
    for start in range(0, len(encoded), 20_000):
        chunk = slice(start, start + 20_000)
        for field, factors in by_field.items():
            curves = np.array(list(factors.values()))
            result[list(factors), chunk] *= encoded.evaluate(field, curves, chunk)
    return result
