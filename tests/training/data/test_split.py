"""Test splits, resampling, and the isolation of evaluation rows from fitting."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.training import pipeline, synthetic_book, train
from pdscore.training.data.dataset import Dataset, Outcomes
from pdscore.training.data.prepare import PreparedData
from pdscore.training.data.split import build_validation_folds, hold_out
from pdscore.training.fitting.resample import resample
from tests.training.datasets import generate_loans, train_model

SLOW_MODES = [
    pytest.param(mode, marks=pytest.mark.system) for mode in ("none", "weights", "over", "smote")
]


def generate_panel(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(np.arange(400), rng.integers(1, 20, 400))
    dates = rng.integers(0, 30, 400)[groups] + np.arange(len(groups)) - groups.searchsorted(groups)
    last = np.diff(groups, append=-1) != 0
    return Outcomes(last & (rng.random(len(groups)) < 0.3), None, dates.astype(float), groups)


def generate_noise(seed):
    rng = np.random.default_rng(seed)
    frame = pl.DataFrame(rng.normal(size=(1_000, 50)))
    return frame.with_columns(y=(rng.permutation(1_000) < 50).astype(int))


def test_stratified_split_preserves_default_rate():
    defaults = np.arange(1_000) < 50
    held_out = hold_out(Outcomes(defaults), 0.2, seed=0)
    assert (held_out.sum(), defaults[held_out].sum()) == (200, 10)


def test_date_split_holds_out_latest_periods():
    outcomes = generate_panel(0)
    held_out = hold_out(Outcomes(outcomes.defaults, dates=outcomes.dates), 0.2, seed=0)
    assert outcomes.dates[held_out].min() > outcomes.dates[~held_out].max()
    assert held_out.mean() == pytest.approx(0.2, abs=0.02)
    with pytest.raises(DataError, match="same date"):
        hold_out(Outcomes(outcomes.defaults, dates=0 * outcomes.dates), 0.2, seed=0)


@pytest.mark.parametrize("seed", range(5))
def test_groups_never_span_partitions(seed):
    dated = generate_panel(seed)
    undated, groups = Outcomes(dated.defaults, groups=dated.groups), dated.groups
    masks = [hold_out(dated, 0.2, seed), hold_out(undated, 0.2, seed)]
    masks += [np.isin(np.arange(len(groups)), rows) for rows in build_validation_folds(dated, seed)]
    for mask in masks:
        assert not set(groups[mask]) & set(groups[~mask])
        assert mask.mean() == pytest.approx(0.2, abs=0.03)
    first = dated.dates[groups.searchsorted(groups)]
    assert first[masks[0]].min() > first[~masks[0]].max()


def test_fold_count_decreases_with_default_count():
    counts = [
        len(build_validation_folds(Outcomes(np.arange(50_000) < n), 0))
        for n in (900, 5_000, 10_000)
    ]
    assert counts == [3, 2, 1]


def test_grouped_period_overlap_is_noted():
    frame = generate_loans().with_columns(
        who=pl.int_range(3_000) // 3, when=pl.int_range(3_000) // 100
    )
    assert "overlap" in train_model(frame, group="who", date="when").artifact.provenance.notes[-1]


@pytest.mark.parametrize("mode", ["none", pytest.param("smote", marks=pytest.mark.system)])
def test_held_out_rows_do_not_affect_model(mode):
    frame = generate_loans().with_columns(
        when=pl.int_range(3_000) // 100, rare=pl.lit(None, pl.Float64)
    )
    others = generate_loans(600, seed=1).with_columns(
        pl.col("utilisation") * 1e6,
        y=1 - pl.col("y"),
        home=pl.lit("boat"),
        purpose=pl.col("purpose").str.to_uppercase(),
        income=pl.lit(None, pl.Float64),
        when=frame["when"][2_400:],
        rare=pl.col("income"),
    )
    before, after = (
        train_model(table, date="when", resample=mode).artifact.serialize_files()
        for table in (frame, pl.concat([frame[:2_400], others]))
    )
    assert [before[name] == after[name] for name in ("model.json", "pipeline.json")] == [True] * 2
    assert before["metrics.json"] != after["metrics.json"]


@pytest.mark.system
@pytest.mark.parametrize("mode", ["over", "smote"])
@pytest.mark.parametrize("holdout", [0.3, 0])
def test_resampled_noise_has_no_signal(mode, holdout):
    aucs = [
        train_model(generate_noise(s), resample=mode, holdout=holdout, basis="linear").metrics.auc
        for s in range(6)
    ]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.08)


@pytest.mark.system
def test_noise_has_signal_only_if_resampled_before_folds(
    monkeypatch,
):
    def compute_out_of_fold_auc(seed):
        return train_model(
            generate_noise(seed), resample="smote", holdout=0, allow_leak=True
        ).metrics.auc

    assert np.mean([compute_out_of_fold_auc(seed) for seed in range(3)]) == pytest.approx(
        0.5, abs=0.1
    )
    original_split = pipeline.split_and_screen

    def split_with_leak(loans, settings):
        prepared = original_split(loans, settings)
        copied = resample(prepared.screened.training, "smote", np.random.default_rng(0))
        return replace(prepared, screened=replace(prepared.screened, training=copied))

    monkeypatch.setattr(pipeline, "split_and_screen", split_with_leak)
    monkeypatch.setattr(PreparedData, "tiebreakers", [])
    assert compute_out_of_fold_auc(0) > 0.9


def test_smote_generates_valid_values():
    rng = np.random.default_rng(0)
    amount = rng.choice([np.nan, -9, 1, 1, 1], 600) * 1.0
    amount[amount == 1] = rng.uniform(10, 20, (amount == 1).sum())
    coded = np.array([amount, rng.integers(0, 9, 600), rng.choice([0, 4], 600)])
    fields = (
        NumberField(name="amount", special=(-9,)),
        NumberField(name="count"),
        CategoryField(name="kind", levels=tuple("abcde")),
    )
    dataset = resample(Dataset(fields, coded, Outcomes(np.arange(600) < 60)), "smote", rng)
    amount, count, kind = dataset.coded[:, 600:]
    assert (len(dataset), dataset.outcomes.rate) == (1_080, pytest.approx(0.5))
    assert (np.isnan(amount) | (amount == -9) | ((amount >= 10) & (amount <= 20))).all()
    assert len(set(amount[amount > 0]) - set(coded[0])) > 100
    assert (set(count) <= set(range(9)), set(kind)) == (True, {0, 4})


@pytest.mark.parametrize("mode", ["under", *SLOW_MODES])
def test_resampling_preserves_calibration_at_low_default_rate(mode):
    dataset, test_dataset = (
        synthetic_book(n, seed=n, default_rate=0.02) for n in (100_000, 60_000)
    )
    pds = train(dataset.frame, "defaulted", resample=mode).predict_pd(test_dataset.frame)
    assert pds.mean() == pytest.approx(test_dataset.true_pd.mean(), rel=0.1)
    # Each loan enters as both outcomes, weighted by its true PD, so the slope has no noise.
    slope = LogisticRegression(C=1e9).fit(
        np.tile(logit(pds), 2)[:, None],
        np.repeat([1, 0], len(pds)),
        np.r_[test_dataset.true_pd, 1 - test_dataset.true_pd],
    )
    assert 0.9 < slope.coef_[0, 0] < 1.1
