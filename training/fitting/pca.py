"""Principal components of the standardized columns."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from pdscore.scoring.values import Floats
from pdscore.training.fitting.sparse_basis import Matrix
from pdscore.training.fitting.standardize import Design

_MAX_PCA_OPERATIONS = 5e8
"""Rows × columns² beyond which the rotation comes from a sample."""


@dataclass(frozen=True)
class Rotation:
    eigenvalues: Floats
    loadings: Floats
    """Components × columns."""


def compute_svd(matrix: Floats) -> tuple[Floats, Floats, Floats]:
    try:
        return np.linalg.svd(matrix, full_matrices=False)
    except np.linalg.LinAlgError:
        # The gesdd driver can fail to converge when many singular values are zero.
        u, singular, vt = scipy.linalg.svd(matrix, full_matrices=False, lapack_driver="gesvd")
        return u, singular, vt


def compute_principal_components(standardized: Matrix, weights: Floats) -> Rotation:
    """Fit weighted PCA to loans × columns, by SVD of the QR factor for numerical stability."""
    fractions = weights / weights.sum()
    centred = (standardized - fractions @ standardized) * np.sqrt(fractions)[:, None]
    _, singular, loadings = compute_svd(np.asarray(np.linalg.qr(centred, mode="r")))
    # The first entry that is about the largest is made positive, so that ties cannot flip a sign.
    magnitudes = np.abs(loadings)
    leading = (magnitudes >= 0.999 * magnitudes.max(axis=1, keepdims=True)).argmax(axis=1)
    signs = np.sign(loadings[np.arange(len(loadings)), leading])
    return Rotation(singular**2, loadings * signs[:, None])


def fit_pca(design: Design, weights: Floats) -> Rotation:
    column_count = len(design.columns)
    if not column_count:
        return Rotation(np.empty(0), np.empty((0, 0)))
    rows, row_weights = np.arange(len(weights)), weights
    if len(rows) > (max_rows := int(max(_MAX_PCA_OPERATIONS / column_count**2, 3 * column_count))):
        rows, row_weights = design.encoded.draw_rows(weights, max_rows)
    return compute_principal_components(design.to_dense(rows, np.float64)[1:].T, row_weights)


@dataclass(frozen=True)
class ComponentScores:
    """A design matrix projected onto its leading components."""

    design: Design
    loadings: Floats

    def unrotate(self, coefficients: Floats) -> Floats:
        return np.concatenate([coefficients[:1], coefficients[1:] @ self.loadings])

    def rotate(self, values: Floats) -> Floats:
        """Map a vector, or each column of a matrix, from column space to component space."""
        return np.concatenate([values[:1], self.loadings @ values[1:]])

    def multiply(self, coefficients: Floats) -> Floats:
        return self.design.multiply(self.unrotate(coefficients))

    def multiply_transposed(self, row_values: Floats) -> Floats:
        return self.rotate(self.design.multiply_transposed(row_values))

    def compute_gram(self, weights: Floats) -> Floats:
        return self.rotate(self.rotate(self.design.compute_gram(weights)).T)
