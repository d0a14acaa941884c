"""The synthetic loans with durations follow their stated distribution."""

import polars as pl
import pytest

from pdscore.training import synthetic_book

STATUS, MONTHS, TERM = pl.col("status"), pl.col("months_observed"), pl.col("term_months")


@pytest.fixture(scope="module")
def dataset():
    return synthetic_book(60_000, default_rate=0.1, fields=3, durations=True)


def test_true_pd_matches_defaults_within_twelve_months(dataset):
    assert dataset.true_pd.mean() == pytest.approx(0.1, rel=0.02)
    rates = (
        dataset.frame.with_columns(pd=dataset.true_pd)
        .filter(pl.col("applied_on").dt.year() < 2025)
        .group_by(is_risky=pl.col("pd") > 0.1)
        .agg(pl.mean("pd"), observed=((STATUS == "default") & (MONTHS <= 12)).mean())
    )
    assert rates["observed"].to_list() == pytest.approx(rates["pd"].to_list(), rel=0.07)


def test_most_loans_are_open_and_only_matured_or_defaulted_loans_reach_term(dataset):
    frame = dataset.frame
    assert (frame["status"] == "open").mean() > 0.5
    assert frame.select(MONTHS.is_between(1, TERM).all()).item()
    assert set(frame.filter(MONTHS == TERM)["status"]) == {"matured", "default"}
    assert set(frame.filter(MONTHS < TERM)["status"]) == {"open", "prepaid", "default"}


def test_default_hazard_is_humped(dataset):
    early, peak, late = (
        dataset.frame.filter(month <= MONTHS)
        .select(((STATUS == "default") & (month == MONTHS)).mean())
        .item()
        for month in (2, 13, 36)
    )
    assert peak > 1.5 * max(early, late)
