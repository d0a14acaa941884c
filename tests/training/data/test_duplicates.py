import numpy as np
import polars as pl
import pytest

from pdscore.scoring.errors import DataError
from tests.training.datasets import build_frame, generate_loans, train_model

FAST_SETTINGS = {"pairs": 0, "penalty": 10, "components": 3}


@pytest.fixture(scope="module")
def loans():
    return generate_loans(1_000).with_row_index("loan_id")


@pytest.mark.system
def test_duplicate_rows_are_grouped(loans):
    doubled = pl.concat([loans, loans])
    model = train_model(doubled, **FAST_SETTINGS)
    assert "every field" in model.artifact.provenance.notes[0]
    assert model.metrics == train_model(doubled, group="loan_id", **FAST_SETTINGS).metrics
    assert (
        train_model(doubled, allow_leak=True, **FAST_SETTINGS).artifact.provenance.split.method
        == "stratified"
    )
    with pytest.raises(DataError, match="Probable leak"):
        train_model(doubled.with_row_index("row"), group="row", **FAST_SETTINGS)


def test_oversampled_defaults_are_rejected(loans):
    with pytest.raises(DataError, match="resample="):
        train_model(pl.concat([loans, *[loans.filter(y=1)] * 3]), **FAST_SETTINGS)


def test_snapshots_with_final_outcome_are_grouped_by_id(loans):
    snapshot = loans.with_columns(pl.col("income") + 1, pl.col("loan_amount") - 100)
    model = train_model(pl.concat([loans, snapshot]), id="loan_id", **FAST_SETTINGS)
    assert (
        model.metrics
        == train_model(pl.concat([loans, snapshot]), group="loan_id", **FAST_SETTINGS).metrics
    )
    # A loan that defaults in one period only does not leak into the others.
    assert train_model(
        pl.concat([loans.with_columns(y=0), snapshot], how="vertical_relaxed"),
        id="loan_id",
        **FAST_SETTINGS,
    ).fields


def test_rare_duplicates_are_accepted(loans):
    assert train_model(pl.concat([loans, loans[:20]]), id="loan_id", **FAST_SETTINGS).fields


@pytest.mark.parametrize("levels", [2, 6, 15])
@pytest.mark.parametrize("intercept", [-3, 0, 3])
def test_coincidental_matches_are_not_duplicates(levels, intercept):
    a, b, c = np.random.default_rng(0).integers(levels, size=(3, 3_000))
    frame = build_frame({"a": a, "b": b, "c": c}, intercept + 4 * (a - b) / levels)
    assert train_model(frame, **FAST_SETTINGS).artifact.provenance.split.method == "stratified"
