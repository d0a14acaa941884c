"""The result of fitting, and the evaluation of its uncollapsed pipeline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pdscore.model_store.pipeline import Calibrator, Pipeline, Selection
from pdscore.scoring.fields import Field
from pdscore.scoring.model import Model
from pdscore.scoring.reference import Reference
from pdscore.scoring.values import Floats, Ints


@dataclass(frozen=True)
class OutOfFold:
    """Training rows, each scored by a model that was fitted without it."""

    rows: Ints
    """Indices into the training rows. For a large dataset they are a subset."""
    raw_log_odds: Floats
    """Before calibration, and without `offset`."""
    offset: Floats
    """The log-odds from fixed points, which calibration leaves unchanged."""
    unknown_rows: int

    def select_loans(self, loan_count: int) -> "OutOfFold":
        """Drop the rows after the loans: with durations, each default is also a row of its own."""
        is_loan = self.rows < loan_count
        arrays = (self.rows[is_loan], self.raw_log_odds[is_loan], self.offset[is_loan])
        return OutOfFold(*arrays, self.unknown_rows)

    def calibrate(self, calibrator: Calibrator) -> Floats:
        """Return the calibrated log-odds, before any shift to a base rate."""
        return calibrator.slope * self.raw_log_odds + calibrator.intercept + self.offset


@dataclass(frozen=True)
class FitResult:
    model: Model
    reference: Reference
    pipeline: Pipeline
    out_of_fold: OutOfFold

    @property
    def selection(self) -> Selection:
        return self.pipeline.selection


def compute_standardized_columns(
    pipeline: Pipeline, fields: Sequence[Field], coded: Floats, dtype: DTypeLike = np.float64
) -> NDArray[Any]:
    """Return the PCA input, applications × columns. It is dense, so bound the rows in `coded`."""
    inputs = {field.name: (field, values) for field, values in zip(fields, coded, strict=True)}
    result = np.empty((len(pipeline.columns), coded.shape[1]), dtype)
    for values, column in zip(result, pipeline.columns, strict=True):
        product = math.prod(factor.evaluate(*inputs[factor.field]) for factor in column.factors)
        values[:] = (product - column.mean) / column.scale
    return result.T
