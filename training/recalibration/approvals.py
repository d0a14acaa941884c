"""Approval rates before and after a recalibration."""

import numpy as np
from typing_extensions import TypedDict

from pdscore.model_store import Version
from pdscore.training.recalibration.dataset import RecalibrationDataset

_THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)


class ApprovalChange(TypedDict):
    threshold: float | None
    """None for a ledger's decisions, each of which has its own pricing."""
    applications: int
    before: float
    after: float


def compare_approval_rates(
    parent: Version, child: Version, dataset: RecalibrationDataset
) -> list[ApprovalChange]:
    """Return the approval rates of `parent` and `child` on `dataset` at fixed PD thresholds."""
    loans = dataset.loans
    # Under a base rate, the defaults are reweighted to represent that population.
    shift = child.pipeline.calibrator.base_rate_shift
    weights = loans.outcomes.loan_weights * np.exp(shift * loans.outcomes.defaults)
    parent_pd, child_pd = (version.scorer.score(loans.coded).pd for version in (parent, child))
    weights *= ~np.isnan(parent_pd)
    return [
        ApprovalChange(
            threshold=threshold,
            applications=int(np.count_nonzero(weights)),
            before=float(np.average(parent_pd <= threshold, weights=weights)),
            after=float(np.average(child_pd <= threshold, weights=weights)),
        )
        for threshold in _THRESHOLDS
        if weights.any()
    ]
