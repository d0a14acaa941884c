"""Screen a wide table down to its strongest fields, in time linear in its cell count.

Each field gets a few cheap columns. Least-squares forward selection then adds fields by their gain
given those already selected, so it skips near-duplicates and finds suppressor fields.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular
from scipy.special import ndtri

from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.dataset import Dataset, Outcomes
from pdscore.training.fitting.resample import draw_by_outcome
from pdscore.training.fitting.sparse_basis import Matrix

SCREENING_THRESHOLD = 80
"""A table with more fields than this is screened."""
_MIN_FIELDS, _DEFAULTS_PER_FIELD = 30, 8
"""The minimum shortlist length, and the defaults required per field of a longer one."""
_MIN_ROWS, _MAX_ROWS, _ROWS_PER_DEFAULT = 10_000, 40_000, 6
"""The size of the sample that screening uses."""
_BIN_COUNT, _MAX_STATES = 32, 12
_BATCH_SIZE, _POOL_SIZE = 10, 50
"""The fields added per batch, and the size of the candidate pool for a batch."""
_VARIANCE_JITTER = 1e-3
"""Added to a column's residual variance, so that a duplicate's rounding error is not signal."""


@dataclass(frozen=True)
class FieldScreen:
    """Screening columns. They do not depend on the outcome, so all folds can reuse them."""

    names: list[str]
    rows: Ints
    """The sample's row indices in the dataset."""
    outcomes: Outcomes
    columns: Matrix
    """Columns × loans. Those of one field are uncorrelated, with unit variance."""
    field_indices: Ints

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "FieldScreen":
        minority_count = int(np.bincount(dataset.outcomes.defaults).min())
        size = min(max(_ROWS_PER_DEFAULT * minority_count, _MIN_ROWS), _MAX_ROWS)
        rows = draw_by_outcome(dataset.outcomes, size)[0]
        order = sorted(range(len(dataset.fields)), key=lambda field: dataset.fields[field].name)
        binned = [
            _bin_field(dataset.fields[field], dataset.coded[field].take(rows)) for field in order
        ]
        field_indices = np.repeat(np.arange(len(order)), [len(table) for table, _ in binned])
        columns = np.empty((len(field_indices), len(rows)), np.float32)
        starts = np.searchsorted(field_indices, np.arange(len(order)))
        for start, (table, bins) in zip(starts, binned, strict=True):
            columns[start : start + len(table)] = table.take(bins, axis=1)
        names = [dataset.fields[field].name for field in order]
        return cls(names, rows, dataset.outcomes.take(rows), columns, field_indices)

    def select_fields(
        self, validation_rows: Ints, forced: Collection[str], max_fields: int
    ) -> set[str]:
        """Return the `forced` fields and the best others, ignoring `validation_rows`."""
        defaults = self.outcomes.defaults
        # With few defaults, a long list would consist mostly of false positives.
        size = min(int(np.bincount(defaults).min()) // _DEFAULTS_PER_FIELD, SCREENING_THRESHOLD)
        size = max(size, _MIN_FIELDS, min(max_fields, 2 * SCREENING_THRESHOLD)) + len(forced)
        weights = self.outcomes.loan_weights * ~np.isin(self.rows, validation_rows)
        # With the outcomes balanced, least squares comes close to logistic regression.
        weights = weights / (2 * np.bincount(defaults, weights))[defaults.astype(int)]
        residuals = weights * (defaults - 0.5)
        search = _ForwardSelection(self, weights, residuals)
        is_selected = np.isin(self.names, list(forced))
        search.add_fields(np.flatnonzero(is_selected))
        while (remaining_count := min(size, len(is_selected)) - is_selected.sum()) > 0:
            batch = search.choose_batch(is_selected, min(remaining_count, _BATCH_SIZE))
            is_selected[batch] = True
            search.add_fields(batch)
        return {name for name, selected in zip(self.names, is_selected, strict=True) if selected}


class _ForwardSelection:
    def __init__(self, screen: FieldScreen, weights: Floats, residuals: Floats) -> None:
        self._screen, self._weights = screen, weights.astype(np.float32)
        columns = screen.columns
        self._noise = residuals @ residuals
        self._gradient = (columns @ residuals.astype(np.float32)).astype(np.float64)
        self._squares = np.einsum("ij,ij,j->i", columns, columns, self._weights).astype(np.float64)
        # Each column's coordinates in an orthonormal basis of the intercept and selected fields.
        self._explained = (columns @ self._weights).astype(np.float64)[:, None]

    def choose_batch(self, is_selected: Bools, count: int) -> Ints:
        """Choose `count` fields greedily from the pool, each conditional on those before it."""
        field_indices = self._screen.field_indices
        residual_variance = self._squares - np.einsum("ij,ij->i", self._explained, self._explained)
        z_scores = self._compute_z_scores(
            self._gradient, residual_variance, field_indices, is_selected
        )
        pool = np.flatnonzero(
            np.isin(field_indices, np.argsort(-z_scores, kind="stable")[:_POOL_SIZE])
        )
        gram, gradient, is_selected = (
            self._compute_residual_covariance(pool, pool),
            self._gradient[pool],
            is_selected.copy(),
        )
        batch = []
        for _ in range(count):
            z_scores = self._compute_z_scores(
                gradient, np.diag(gram), field_indices[pool], is_selected
            )
            batch.append(np.flatnonzero(~is_selected)[z_scores[~is_selected].argmax()])
            is_selected[batch[-1]] = True
            for column in np.flatnonzero(field_indices[pool] == batch[-1]):
                projection = gram[column] / (max(gram[column, column], 0.0) + _VARIANCE_JITTER)
                gradient = gradient - projection * gradient[column]
                gram = gram - np.outer(projection, gram[column])
        return np.array(batch)

    def add_fields(self, fields: Ints) -> None:
        new_columns = np.flatnonzero(np.isin(self._screen.field_indices, fields))
        if len(new_columns):
            covariance = self._compute_residual_covariance(slice(None), new_columns)
            cholesky_factor = np.linalg.cholesky(
                covariance[new_columns] + _VARIANCE_JITTER * np.eye(len(new_columns))
            )
            explained = solve_triangular(cholesky_factor, covariance.T, lower=True).T
            self._gradient -= explained @ solve_triangular(
                cholesky_factor, self._gradient[new_columns], lower=True
            )
            self._explained = np.hstack([self._explained, explained])

    def _compute_residual_covariance(
        self, first_columns: Ints | slice, second_columns: Ints
    ) -> Floats:
        """Return the covariance of two column sets, conditional on the selected fields."""
        columns = self._screen.columns
        moments = columns[first_columns] @ (columns[second_columns] * self._weights).T
        result: Floats = (
            moments - self._explained[first_columns] @ self._explained[second_columns].T
        )
        return result

    def _compute_z_scores(
        self, gradient: Floats, variance: Floats, field_indices: Ints, is_selected: Bools
    ) -> Floats:
        """Return each field's score statistic, standardized under the null hypothesis."""
        squares = gradient**2 / (variance.clip(0) + _VARIANCE_JITTER) / self._noise
        chi2, freedom = (np.bincount(field_indices, x, len(is_selected)) for x in (squares, None))
        z_scores = (chi2 - freedom) / np.sqrt(2 * freedom.clip(1))
        return np.where(is_selected | (freedom == 0), -np.inf, z_scores)


def _bin_field(field: Field, coded: Floats) -> tuple[Matrix, NDArray[np.integer]]:
    """Return the columns × bins of `field`, and each loan's bin index.

    A number gets its normal score and that squared. Nulls, codes and common levels get indicators.
    """
    if isinstance(field, CategoryField):
        bins, numeric_bin_count = np.fmax(coded + 1, 0).astype(np.int32), 0
    else:
        states = [np.isnan(coded), *(coded == code for code in field.special)]
        regular_values = np.sort(coded[~np.any(states, axis=0)])
        edges = (
            np.unique(regular_values[np.arange(_BIN_COUNT) * len(regular_values) // _BIN_COUNT])
            if len(regular_values)
            else regular_values
        )
        bins, numeric_bin_count = (
            np.add.reduce(coded > edges[:, None], dtype=np.uint8),
            len(edges) + 1,
        )
        for state, rows in enumerate(states, numeric_bin_count):
            bins[rows] = state
    fractions = np.bincount(bins, minlength=numeric_bin_count) / len(bins)
    numeric_fractions = fractions[:numeric_bin_count] / (fractions[:numeric_bin_count].sum() or 1.0)
    score = np.zeros(len(fractions))
    score[:numeric_bin_count] = ndtri(
        (np.cumsum(numeric_fractions) - numeric_fractions / 2).clip(1e-3, 1 - 1e-3)
    )
    common = (
        numeric_bin_count + np.argsort(-fractions[numeric_bin_count:], kind="stable")[:_MAX_STATES]
    )
    table = np.vstack(
        [np.ones(len(fractions)), score, score**2, np.arange(len(fractions)) == common[:, None]]
    )
    return _orthonormalize(table, fractions)[1:].astype(np.float32), bins


def _orthonormalize(table: Floats, fractions: Floats) -> Floats:
    """Apply weighted Gram–Schmidt to the rows of `table`, omitting linearly dependent rows."""
    basis = np.empty((0, len(fractions)))
    for row in table:
        residual = row - (basis * fractions) @ row @ basis
        if (variance := residual**2 @ fractions) > 1e-8:
            basis = np.vstack([basis, residual / np.sqrt(variance)])
    return basis
