"""Detect loans with several rows, which would leak across the split."""

import numpy as np
import polars as pl

from pdscore.scoring.errors import DataError
from pdscore.scoring.values import Bools
from pdscore.training.data.dataset import Outcomes
from pdscore.training.data.fingerprints import Hashes
from pdscore.training.data.loans import Loans
from pdscore.training.io.texts import parse_text

_MIN_DUPLICATES, _MIN_FRACTION, _MIN_AGREEMENT = 20, 0.1, 0.9
_MAX_IMBALANCE = 2


def group_duplicates(loans: Loans, row_hashes: Hashes, row_mask: Bools, hint: str) -> Loans | None:
    """Return `loans` with duplicate rows grouped, or None if the `row_mask` rows have none.

    `row_hashes` hashes each row's candidate fields. `hint` ends the DataError message that is
    raised if the loans are already grouped, or if mainly the minority class is duplicated.
    """
    outcomes = loans.outcomes.take(np.flatnonzero(row_mask))
    keys = {"the value of every field": pl.Series(row_hashes)}
    if loans.id_column:
        keys = {f"their {loans.id_column}": parse_text(loans.table, loans.id_column)} | keys
    for key_description, key in keys.items():
        minority_fraction, majority_fraction = _compute_duplicate_fractions(
            key.filter(row_mask), outcomes
        )
        if not minority_fraction:
            continue
        message = f"Many rows share {key_description}, and their outcome, with another row."
        if (
            loans.outcomes.groups is not None
            or minority_fraction > _MAX_IMBALANCE * majority_fraction
        ):
            raise DataError(
                f"Probable leak. {message} The model would be evaluated on its training loans.\n"
                f"Keep one row a loan; {hint}."
            )
        row = pl.int_range(pl.len())
        first_row = (
            pl.when(pl.col("key").is_null()).then(row).otherwise(pl.col("row").min().over("key"))
        )
        first_rows = key.to_frame("key").with_row_index("row").select(first_row).to_series()
        grouped = loans.replace_outcomes(groups=np.unique(first_rows, return_inverse=True)[1])
        return grouped.add_notes(f"{message} Each such set is kept on one side of every split.")
    return None


def _compute_duplicate_fractions(key: pl.Series, outcomes: Outcomes) -> tuple[float, float]:
    """Return the fractions of the minority and majority class that duplicate another group's row.

    A duplicate has the same `key` and outcome. Both fractions are 0 if duplicates are rare or
    coincidental. Coincidental matches often differ in outcome, most visibly in the minority class.
    """
    is_minority = outcomes.defaults == (outcomes.defaults.mean() <= 0.5)
    groups = np.arange(len(key)) if outcomes.groups is None else outcomes.groups
    duplicates = (
        pl.DataFrame({"key": key, "rare": is_minority, "group": groups})
        .filter(key.is_duplicated() & key.is_not_null())
        .group_by("key")
        .agg(pl.col("rare").sum(), pl.col("group").n_unique(), pl.len())
        .filter(pl.col("group") > 1)
    )
    agreeing = duplicates.filter(pl.col("rare") % pl.col("len") == 0)
    duplicate_count = int(agreeing["rare"].sum())
    if duplicate_count < max(
        _MIN_DUPLICATES,
        _MIN_FRACTION * is_minority.sum(),
        _MIN_AGREEMENT * int(duplicates["rare"].sum()),
    ):
        return 0.0, 0.0
    return duplicate_count / is_minority.sum(), (int(agreeing["len"].sum()) - duplicate_count) / (
        ~is_minority
    ).sum()
