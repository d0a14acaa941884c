"""Choose the number of principal components, and score the folds with that number.

The criterion is validation log-loss, not explained variance: PCA is unsupervised, so the signal can
lie in the smallest component.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pdscore.scoring.values import Floats
from pdscore.training.fitting.candidate import CandidateFit, fit_logistic, select_training_rows
from pdscore.training.fitting.cross_validation import (
    MIN_MATERIAL_GAIN,
    MULTIPLE_TEST_Z,
    NEGLIGIBLE_GAIN,
    CrossValidation,
    Stage,
    is_significantly_lower,
)
from pdscore.training.fitting.fitted import OutOfFold
from pdscore.training.fitting.pca import Rotation, fit_pca
from pdscore.training.fitting.shapes import get_declared_shapes
from pdscore.training.fitting.sparse_basis import encode
from pdscore.training.fitting.standardize import standardize
from pdscore.training.settings import FitSettings

_COMPONENT_FRACTIONS = (1.0, 0.8, 0.6, 0.4, 0.2, 0.05)
"""The fractions of all components to evaluate, in order."""


@dataclass(frozen=True)
class Truncation:
    """A stage's fits, each restricted to its leading components."""

    fits: list[CandidateFit]
    counts: list[int]
    scores: list[Floats]
    """The validation scores of each fold."""
    losses: Floats


class ComponentSearch:
    def __init__(self, folds: CrossValidation, stage: Stage, settings: FitSettings) -> None:
        self._folds, self._stage, self._settings = folds, stage, settings

    @cached_property
    def _rotations(self) -> list[Rotation]:
        return self._folds.map(_fit_rotation, self._stage.fits[1:])

    def run(self) -> tuple[Truncation, list[Truncation]]:
        """Return the chosen truncation, and all that were evaluated."""
        if self._settings.components:
            fixed = self._evaluate_fixed_count(self._settings.components)
            return fixed, [fixed]
        if self._settings.basis == "curves":
            # Each field's columns are already shrunk by their own evidence, which truncation lacks.
            fits = self._stage.fits
            scores = [fit.predict_validation() for fit in fits[1:]]
            complete = Truncation(
                fits, [len(fit.columns) for fit in fits], scores, self._stage.losses
            )
            return complete, [complete]
        truncations = self._evaluate_decreasing_counts()
        return truncations[
            _choose_truncation_index([truncation.losses for truncation in truncations])
        ], truncations

    def predict_out_of_fold(self, chosen: Truncation) -> OutOfFold:
        scores = [
            self._predict_after_full_refit(chosen, fold)
            if chosen.fits[fold].sampled
            else fold_scores
            for fold, fold_scores in enumerate(chosen.scores, 1)
        ]
        unknown_rows = sum(fit.unknown_rows for fit in chosen.fits)
        offset = np.concatenate(
            [
                np.broadcast_to(fit.validation.offset, len(fit.validation.encoded))
                for fit in chosen.fits
                if fit.validation
            ]
        )
        return OutOfFold(self._folds.rows, np.concatenate(scores) - offset, offset, unknown_rows)

    def _evaluate_decreasing_counts(self) -> list[Truncation]:
        """Evaluate decreasing fractions of the components until the loss rises significantly."""
        fits, truncations = self._stage.fits, []
        for fraction in _COMPONENT_FRACTIONS:
            counts = [max(round(fraction * len(fit.columns)), 1) for fit in fits]
            truncations.append(self._evaluate_truncation(fits, counts))
            if is_significantly_lower(self._stage.losses, truncations[-1].losses, z_score=1):
                break
        return truncations

    def _evaluate_fixed_count(self, count: int) -> Truncation:
        """Evaluate `count` components, dropping automatic shapes if that is materially better.

        A small subspace may contain no useful solution that satisfies every shape.
        """
        fits = self._stage.fits
        counts = [min(count, len(fit.columns)) for fit in fits]
        constrained = self._evaluate_truncation(fits, counts)
        if self._settings.shapes != "auto":
            return constrained
        fits = [replace(fit, shapes=get_declared_shapes(fit.columns)) for fit in fits]
        relaxed = self._evaluate_truncation(fits, counts)
        is_better = relaxed.losses.sum() < (1 - MIN_MATERIAL_GAIN) * constrained.losses.sum()
        return relaxed if is_better else constrained

    def _evaluate_truncation(self, fits: list[CandidateFit], counts: list[int]) -> Truncation:
        scores = self._folds.map(_predict_truncated, fits[1:], self._rotations, counts[1:])
        return Truncation(fits, counts, scores, self._folds.compute_losses(scores))

    def _predict_after_full_refit(self, chosen: Truncation, fold: int) -> Floats:
        """Refit `fold` on all its training rows and predict: sampling noise biases the slope."""
        fit = chosen.fits[fold]
        dataset = self._folds.dataset.select(
            [encoding.nodes.field for encoding in fit.columns.encodings]
        )
        dataset = select_training_rows(
            dataset, self._folds.validation_rows[fold], self._settings, fold
        )
        encoded, outcomes = encode(dataset, fit.columns.encodings), dataset.outcomes
        del dataset  # Free this copy before the products are allocated.
        fit = replace(fit, design=standardize(encoded, fit.columns), outcomes=outcomes)
        if chosen.counts[fold] == len(fit.columns):
            return fit.refit().predict_validation()
        rotation = self._rotations[fold - 1]
        return fit.predict_validation(fit_logistic(fit, rotation, chosen.counts[fold]))


def _fit_rotation(fit: CandidateFit) -> Rotation:
    return fit_pca(fit.design, fit.outcomes.loan_weights)


def _predict_truncated(fit: CandidateFit, rotation: Rotation, count: int) -> Floats:
    if count >= len(rotation.loadings):
        return fit.predict_validation()  # Ridge regression is invariant to a full rotation.
    return fit.predict_validation(fit_logistic(fit, rotation, count))


def _choose_truncation_index(losses: list[Floats]) -> int:
    """Return the index of a significantly best loss, or else of the last unchanged loss."""
    best = int(np.argmin([row_losses.sum() for row_losses in losses]))
    if is_significantly_lower(losses[best], losses[0], z_score=MULTIPLE_TEST_Z):
        return best
    # Also compare by row, since gains and losses can cancel by chance.
    changes = [row_losses - losses[0] for row_losses in losses]
    has_changed = [
        max(change.sum(), np.linalg.norm(change)) > NEGLIGIBLE_GAIN / 2 for change in changes
    ]
    return [*has_changed, True].index(True) - 1
