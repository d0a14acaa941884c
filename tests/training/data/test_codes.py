import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from pdscore.training.data.codes import (
    find_category_evidence,
    find_evident_codes,
    find_suspected_codes,
)
from tests.training.datasets import build_frame, train_model

ROW_COUNT = 4_000


def is_category(name, values, log_odds, seed=0):
    defaults = np.random.default_rng([seed, 1]).random(len(values)) < expit(log_odds - 1.5)
    return find_category_evidence(name, values.astype(float), defaults) is not None


@pytest.mark.parametrize(
    "name",
    [
        *("industry", "SIC_CODE", "naics", "loanPurpose", "income_type", "branch_no", "status"),
        *("productid", "county_fips", "sector_l1", "industry_2d", "legal_form", "employer"),
    ],
)
def test_codes_are_detected_by_name(name):
    assert is_category(name, np.arange(ROW_COUNT) % 6, np.zeros(ROW_COUNT))


@pytest.mark.parametrize(
    "name",
    [
        "num_product",
        "delinq_status",
        "job_years",
        "region_rating",
        "late_payments",
        "x",
        "industry_score",
        "time_in_industry",
        "distance_to_branch",
        "years_employer",
    ],
)
def test_amounts_with_similar_names_stay_numeric(name):
    assert not is_category(name, np.arange(ROW_COUNT) % 6, np.zeros(ROW_COUNT))


@pytest.mark.parametrize("seed", range(5))
def test_codes_are_detected_by_frequencies_or_default_rates(seed):
    rng = np.random.default_rng(seed)
    uneven = rng.choice([1, 2, 3, 4], ROW_COUNT, p=[0.3, 0.3, 0.05, 0.35])
    assert is_category("v1", uneven, np.zeros(ROW_COUNT), seed)
    level = rng.integers(30, size=ROW_COUNT)
    codes, effects = rng.choice(9_000, 30, replace=False), rng.normal(0, 0.8, 30)
    assert is_category("v2", codes[level], effects[level], seed)


@pytest.mark.parametrize("seed", range(20))
def test_counts_and_scores_stay_numeric_for_any_curve(seed):
    rng = np.random.default_rng(seed)
    count = rng.poisson(rng.uniform(0.3, 6), ROW_COUNT)
    inflated = np.minimum(count * (rng.random(ROW_COUNT) < 0.4), 5)
    for values in (
        count,
        inflated,
        rng.integers(1, 11, ROW_COUNT),
        rng.integers(100, size=ROW_COUNT),
    ):
        z = (values - values.mean()) / values.std()
        spike = 2.0 * (values == np.median(values))
        for effect in (0 * z, z, np.abs(z), np.sin(2 * z), z / 2 + spike):
            assert not is_category("v", values, effect, seed)


def test_inferred_codes_are_noted_and_can_be_overridden(tmp_path):
    rng = np.random.default_rng(0)
    level, other = rng.integers(4, size=(2, 1_500))
    codes = np.array([4711, 4520, 5610, np.nan])[level]
    frame = build_frame(
        {"industry": codes, "v": other}, np.array([-2, 0, -2, -1])[level] + other / 3
    )
    frame.write_csv(tmp_path / "a.csv", null_value="NA")
    model = train_model(tmp_path / "a.csv", pairs=0)
    assert model.fields[0].levels == ("4520", "4711", "5610")
    as_codes, as_amounts = model.artifact.provenance.notes
    assert "codes, going by the name: industry" in as_codes
    assert "as amounts in v" in as_amounts
    as_text = pl.read_csv(tmp_path / "a.csv", infer_schema=False)
    assert np.array_equal(model.predict_pd(as_text), model.predict_pd(frame))
    assert train_model(frame, fields={"industry": {"type": "number"}}).fields[0].kind == "number"


@pytest.mark.parametrize(
    ("amounts", "codes"),
    [
        (np.arange(100), [-9, -1]),
        (np.arange(100), [998, 999]),
        (-np.arange(1, 15_000), [365_243]),
        (np.arange(300, 851), [0]),
        (np.arange(5_000) / 7, [88_888]),
        (np.arange(-50, 100), []),
        (np.minimum(np.arange(500), 400), []),
        (np.r_[np.arange(100), 1e6], []),
    ],
)
def test_outliers_are_suspected_codes(amounts, codes):
    assert find_suspected_codes(np.r_[amounts, np.repeat(codes, 200)].astype(float)) == codes


def test_region_amount_is_numeric_and_region_code_is_categorical():
    region, flat = np.arange(ROW_COUNT) % 9, np.zeros(ROW_COUNT)
    assert not is_category("avg_income_region", 40_000 + 1_500 * region, flat)
    assert is_category("sales_region", region, flat)
    assert is_category("sales_region_code", 40_000 + 1_500 * region, flat)


@pytest.mark.parametrize(
    ("amounts", "suspects", "evident"),
    [
        (np.arange(100), [-9, -8, -1], True),
        (np.arange(18), [96, 98], True),
        (-np.arange(1, 15_000), [365_243], True),
        (np.arange(30), [-2, -1], False),
        (np.arange(300, 851), [0], False),
        (np.arange(12, 61, 3), [96], False),
        (np.arange(9), [-1], False),
    ],
)
def test_evident_codes_exclude_possible_amounts(amounts, suspects, evident):
    values = np.r_[amounts, np.repeat(suspects, 200)].astype(float)
    assert find_evident_codes(values) == (tuple(suspects) if evident else ())


def build_scores_with_code():
    score = np.random.default_rng(0).normal(680, 60, ROW_COUNT).round()
    score[::8] = -9
    return build_frame({"score": score}, np.where(score == -9, -1.4, -2 - (score - 680) / 60))


def test_undeclared_code_gets_separate_pd_and_reason():
    frame = build_scores_with_code()
    model = train_model(frame, holdout=0)
    assert model.predict_pd({"score": -9}) == pytest.approx(frame["y"][::8].mean(), abs=0.02)
    (reason,) = model.decide({"score": -9}, threshold=0.1)["decision"]["reasons"]
    assert reason["text"] == "Score is reported as code -9"
    assert "read as special codes" in model.artifact.provenance.notes[0]
    for settings in ({"fields": {"score": {"special": []}}}, {"basis": "linear"}):
        assert train_model(frame, **settings).fields[0].special == ()


@pytest.mark.parametrize(("direction", "noted"), [("increasing", True), ("decreasing", False)])
def test_contradicted_direction_is_noted(direction, noted):
    fields = {"score": {"special": [-9], "direction": direction}}
    notes = train_model(build_scores_with_code(), fields=fields).artifact.provenance.notes
    assert any("goes the other way" in note for note in notes) == noted


@pytest.mark.parametrize(
    ("ordinary", "repeated", "are_codes"),
    [
        (np.arange(300, 851), (1111, 7777, 8888), True),
        (np.arange(300, 851), (1, 1234, 5000), True),
        (np.arange(-50, 100), (-8888,), True),
        (np.arange(10), (777,), True),
        (np.arange(1_000) / 13, (999.99,), True),
        (np.arange(300, 851), (851,), False),
        (np.arange(1_000, 35_000, 25), (50_000, 500_000), False),
        (np.arange(100, 5_000), (50_000,), False),
        (np.arange(6, 61, 3), (84, 120, 360), False),
    ],
)
def test_isolated_values_are_codes_unless_caps_or_round_amounts(ordinary, repeated, are_codes):
    rng = np.random.default_rng(0)
    values = rng.permutation(np.r_[rng.choice(ordinary, 900), np.repeat(repeated, 40)])
    frame = build_frame({"value": values}, rng.normal(-1, 1, len(values)))
    (field,) = train_model(frame, include="value", pairs=0).fields
    assert field.special == (repeated if are_codes else ())
