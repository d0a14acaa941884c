"""End-to-end tests of `train`, on typical tables and edge cases."""

import inspect

import numpy as np
import polars as pl
import pytest
from scipy.special import logit
from sklearn.metrics import roc_auc_score

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.training import train
from pdscore.training.settings import Settings
from tests.training.datasets import build_frame, generate_loans, mark_slow_cases, train_model

BASES = pytest.mark.parametrize("basis", mark_slow_cases(["linear", "curves"]))


def compute_test_auc(frame, rows, **settings):
    model = train_model(frame[:rows], holdout=0, unknown="average", **settings)
    return roc_auc_score(frame["y"][rows:], model.predict_pd(frame[rows:]))


@BASES
def test_fit_handles_more_columns_than_rows(basis):
    rng = np.random.default_rng(0)
    factor = rng.normal(size=2_000)
    columns = {f"x{j}": 0.5 * factor + rng.normal(size=2_000) for j in range(130)}
    frame = build_frame(columns, 1.5 * factor - 1)
    assert (
        compute_test_auc(frame, 120, basis=basis, include=list(columns))
        > roc_auc_score(frame["y"], factor) - 0.04
    )


def test_fit_handles_heavy_tails_and_extreme_outliers():
    z = np.random.default_rng(0).normal(size=6_000)
    x = np.sinh(8 * z)
    x[:3] = 1.7e308, -1.7e308, 5e-324
    frame = build_frame({"x": x}, 1.2 * z - 2)
    assert compute_test_auc(frame, 3_000) > roc_auc_score(frame["y"][3_000:], z[3_000:]) - 0.01
    with pytest.raises(DataError, match="x has numbers beyond 1e\\+100"):
        train_model(frame, basis="linear")


def test_outlier_does_not_flatten_linear_calibration():
    x = np.random.default_rng(0).normal(size=3_000)
    frame = build_frame({"x": x}, x - 2)
    frame[0, "x"], frame[0, "y"] = 1e4, 1
    frame[1, "x"], frame[1, "y"] = 300, 0
    assert train_model(frame, basis="linear", holdout=0).artifact.pipeline.calibrator.slope > 0.5


def test_spike_at_zero_gets_step_without_exhausting_knots():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(30_000) < 0.85, 0, rng.uniform(1, 100, 30_000))
    model = train_model(build_frame({"x": x}, np.where(x == 0, -1, -3 + 3 * np.sin(x / 32))))
    pds = model.predict_pd(pl.DataFrame({"x": [0.0, 4, 50, 97]}))
    assert logit(pds) == pytest.approx([-1, -2.63, 0, -2.67], abs=0.45)


def test_fit_handles_category_with_1000_levels():
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(3, 1_003)
    level = rng.choice(1_000, 30_000, p=frequencies / frequencies.sum())
    true_log_odds = rng.normal(size=1_000)[level] - 2
    frame = build_frame({"branch": [f"B{index}" for index in level]}, true_log_odds)
    assert compute_test_auc(frame, 15_000) > roc_auc_score(frame["y"], true_log_odds) - 0.07


@BASES
def test_rare_all_default_level_has_elevated_bounded_pd(basis):
    frame = generate_loans()
    rare = (pl.col("y") == 1) & (pl.col("y").cum_sum() <= 12)
    frame = frame.with_columns(purpose=pl.when(rare).then(pl.lit("yacht")).otherwise("purpose"))
    model = train_model(frame, basis=basis, holdout=0)
    yacht = model.predict_pd(frame.with_columns(purpose=pl.lit("yacht")))
    assert model.predict_pd(frame).mean() * 1.3 < yacht.mean() < 0.97


@pytest.mark.parametrize("seed", mark_slow_cases(range(6)))
def test_thirty_defaults_never_invert_the_model(seed):
    frame = generate_loans(1_500, seed=seed, default_rate=0.02)
    model = train_model(frame, unknown="average")
    test_frame = generate_loans(20_000, seed=100, default_rate=0.02)
    pds = model.predict_pd(test_frame)
    assert model.artifact.pipeline.calibrator.slope > 0.4
    assert roc_auc_score(test_frame["y"], pds) > 0.66
    assert pds.mean() == pytest.approx(frame["y"].mean(), rel=0.25)


def test_too_few_defaults_are_rejected_with_counts():
    frame = generate_loans(200).with_columns(y=(pl.int_range(200) < 3).cast(int))
    with pytest.raises(DataError, match="3 defaults in 200 rows"):
        train_model(frame, resample="smote")


def test_defaults_in_single_group_are_rejected():
    frame = generate_loans(500).with_columns(who=pl.int_range(500) * (1 - pl.col("y")))
    with pytest.raises(DataError, match="more groups"):
        train_model(frame, group="who", holdout=0)


@BASES
def test_duplicate_included_columns_get_equal_contributions(basis):
    frame = generate_loans(6_000).with_columns(copy="bureau_score", also_home="home")
    model = train_model(frame, basis=basis, pairs=0, include=["copy", "bureau_score"])
    contributions = model.explain(frame.drop("y").row(0, named=True))["contributions"]
    assert contributions["copy"] == pytest.approx(contributions["bureau_score"], abs=1e-6)
    baseline = train_model(frame.drop("copy", "also_home"), basis=basis, pairs=0)
    assert model.metrics.auc == pytest.approx(baseline.metrics.auc, abs=0.004)


def test_every_setting_is_a_documented_keyword():
    keywords = inspect.signature(train).parameters.keys()
    assert (
        keywords - {"data", "config", "progress", "unknown_settings"}
        == Settings.model_fields.keys()
    )
    assert [name for name in keywords if f" {name}: " not in train.__doc__] == []


@pytest.fixture(scope="module")
def personal_data_frame():
    rng = np.random.default_rng(0)
    return generate_loans().with_columns(
        age=-10 * pl.col("y") + pl.Series(rng.integers(28, 80, 3_000)),
        postcode=rng.choice([1010, 2020, 3030], 3_000),
        sex=rng.integers(2, size=3_000),
        ticket=10**8 + rng.choice(10**5, 3_000, replace=False),
        noise=rng.normal(size=3_000),
    )


def test_application_may_include_unused_columns(personal_data_frame):
    model = train_model(personal_data_frame, max_fields=3, pairs=0, exclude="enquiries")
    full_application = personal_data_frame.drop("y", "sex", "enquiries").row(0, named=True)
    minimal_application = {field.name: full_application[field.name] for field in model.fields}
    assert len(minimal_application) == 3
    assert model.predict_pd(full_application) == model.predict_pd(minimal_application)
    for rejected_name in ("sex", "enquiries", "y", "noize"):
        with pytest.raises(DataError, match=rejected_name):
            model.predict_pd(minimal_application | {rejected_name: 1})


@pytest.mark.system
def test_allow_adds_candidate_and_include_forces_field(personal_data_frame):
    def find_used_attributes(**settings):
        model = train_model(personal_data_frame, max_fields=4, pairs=0, **settings)
        return {field.name for field in model.fields} & {"age", "sex"}

    assert find_used_attributes() == set()
    assert find_used_attributes(allow=["age", "sex"]) == {"age"}
    assert find_used_attributes(include="SEX") == {"sex"}


@pytest.mark.system
def test_age_field_is_checked_automatically(personal_data_frame):
    older_is_worse = personal_data_frame.with_columns(pl.col("age") + 20 * pl.col("y"))
    model = train_model(older_is_worse, include="age", pairs=0)
    assert model.artifact.provenance.settings["age"] == "age"
    assert any("62" in warning for warning in model.metrics.cautions)
    birth_year_frame = older_is_worse.with_columns(birth_year=2024 - pl.col("age"))
    notes = train_model(birth_year_frame, include="birth_year", pairs=0).artifact.provenance.notes
    assert any("age-62 check cannot be run" in note for note in notes)


def test_unknown_keyword_error_suggests_nearest_setting():
    with pytest.raises(SettingsError, match=r"holdot is not a setting. Did you mean holdout"):
        train_model(generate_loans(), holdot=0.1)
