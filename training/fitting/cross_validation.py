"""Apply a fitting step to all validation folds, and compare the results.

Each fold makes its selections from its training rows, and a step is evaluated on the pooled
validation rows. The fit to all training rows takes the same steps, but does not affect them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from joblib import Parallel, delayed

from pdscore.scoring.values import Floats, Ints
from pdscore.training.data.dataset import Dataset
from pdscore.training.fitting.calibration import compute_calibrated_losses
from pdscore.training.fitting.candidate import CandidateFit

NEGLIGIBLE_GAIN = 1.0
"""A difference in total log-likelihood below this is ignored."""
SINGLE_TEST_Z, MULTIPLE_TEST_Z = 2, 3
"""The z-score that a candidate's gain must exceed, as the only candidate or as one of several."""
MIN_MATERIAL_GAIN = 0.03
"""The relative reduction in validation log-loss that justifies relaxing shape constraints."""

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Stage:
    fits: list[CandidateFit]
    """The fit to all training rows, then one for each validation fold."""
    losses: Floats
    """The log-loss of each validation row."""

    @property
    def loss(self) -> float:
        return float(self.losses.sum())

    @property
    def pairs(self) -> float:
        """The mean number of pairs in a fit."""
        return float(np.mean([len(fit.columns.products) for fit in self.fits]))

    def compute_gain(self, other: "Stage") -> float:
        return 1 - self.loss / other.loss

    def is_better_than(self, other: "Stage", z_score: float) -> bool:
        return is_significantly_lower(self.losses, other.losses, z_score)


class CrossValidation:
    def __init__(self, dataset: Dataset, folds: Sequence[Ints], parallel: Parallel) -> None:
        self.dataset, self.rows, self._parallel = dataset, np.concatenate(folds), parallel
        self.validation_rows = [self.rows[:0], *folds]
        """The rows excluded from each of a stage's fits."""
        self._outcomes = dataset.outcomes.take(self.rows)

    def map(self, job: Callable[..., _Result], *arguments: Sequence[Any]) -> list[_Result]:
        """Map `job` in parallel. It may run on a cluster, so it must not reference `self`."""
        return list(self._parallel(map(delayed(job), *arguments)))

    def apply_step(self, stage: Stage, step: Callable[[CandidateFit], CandidateFit]) -> Stage:
        return self.evaluate(self.map(step, stage.fits))

    def evaluate(self, fits: list[CandidateFit]) -> Stage:
        return Stage(fits, self.compute_losses([fit.predict_validation() for fit in fits]))

    def compute_losses(self, scores: list[Floats]) -> Floats:
        """Return the log-loss of each validation row, given each fold's raw log-odds."""
        return compute_calibrated_losses(np.concatenate(scores), self._outcomes)

    def compute_mean_loss(self, losses: Floats) -> float:
        return float(losses.sum() / self._outcomes.loan_weights.sum())


def is_significantly_lower(losses: Floats, baseline_losses: Floats, z_score: float) -> bool:
    """Return whether `losses` sum to less, both materially and by `z_score` standard errors."""
    gains = baseline_losses - losses
    return bool(gains.sum() > max(NEGLIGIBLE_GAIN, z_score * compute_standard_error(gains)))


def compute_standard_error(differences: Floats) -> float:
    """Return the standard error of the sum of `differences`."""
    return float(differences.std() * len(differences) ** 0.5)
