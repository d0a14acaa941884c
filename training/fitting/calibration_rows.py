"""The rows to which the final calibrator is fitted."""

from dataclasses import replace

import numpy as np

from pdscore.scoring.odds import logit
from pdscore.scoring.values import Floats, Ints
from pdscore.training.data.dataset import Dataset, Outcomes
from pdscore.training.fitting.fitted import OutOfFold
from pdscore.training.fitting.sparse_basis import encode
from pdscore.training.fitting.standardize import Columns, standardize


def align_rebalanced_folds(
    out_of_fold: OutOfFold, outcomes: Outcomes, folds: list[Ints]
) -> OutOfFold:
    """Shift each fold's raw log-odds to the level of a fit that rebalances all of `outcomes`.

    Rebalancing lowers the log-odds by the logit of the training rows' default rate. That rate
    differs between a fold and the final fit, because every fold trains on all the fit-only rows.
    """
    rows, shifts = np.arange(len(outcomes.defaults)), np.zeros(len(outcomes.defaults))
    for fold in folds:
        shifts[fold] = logit(outcomes.take(np.delete(rows, fold)).rate) - logit(outcomes.rate)
    return replace(out_of_fold, raw_log_odds=out_of_fold.raw_log_odds + shifts[out_of_fold.rows])


def build_calibration_rows(
    out_of_fold: OutOfFold, dataset: Dataset, columns: Columns, coefficients: Floats
) -> tuple[Floats, Floats, Outcomes]:
    """Return the raw log-odds, offsets and outcomes of out-of-fold rows, then of fit-only rows.

    A calibrator of observed loans alone would restore their level and slope, and so undo reject
    inference. No fold contains fit-only rows, so the final fit's `coefficients` score them.
    """
    outcomes = dataset.outcomes
    if outcomes.fit_only is None:
        return out_of_fold.raw_log_odds, out_of_fold.offset, outcomes.take(out_of_fold.rows)
    inferred_rows, weights = np.flatnonzero(outcomes.fit_only), outcomes.loan_weights
    design = standardize(encode(dataset.take(inferred_rows), columns.encodings), columns)
    # In a large table, the folds cover only a fraction of the observed loans.
    fraction = weights[out_of_fold.rows].sum() / weights[~outcomes.fit_only].sum()
    outcomes = replace(outcomes, weights=np.where(outcomes.fit_only, fraction * weights, weights))
    return (
        np.r_[out_of_fold.raw_log_odds, design.multiply(coefficients)],
        np.r_[out_of_fold.offset, np.broadcast_to(design.offset, len(inferred_rows))],
        outcomes.take(np.r_[out_of_fold.rows, inferred_rows]),
    )
