import copy

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn import metrics

from pdscore.model_store.provenance import TrainedRows
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.training import train
from pdscore.training.data.synthetic import TARGET
from pdscore.training.report.validation import validate
from pdscore.training.report.validation_page import render_validation_page
from tests.training.report.datasets import PRICING, SETTINGS, generate_loans, predict_pds


@pytest.mark.system
def test_versions_are_compared_on_same_rows(version, weaker_version, data_directory):
    new_loans = generate_loans(1)
    y, version_pd, baseline_pd = (
        new_loans[TARGET].to_numpy(),
        predict_pds(version, new_loans),
        predict_pds(weaker_version, new_loans),
    )
    report = validate(version, new_loans, against=weaker_version, champion=version, pricing=PRICING)
    against = report["against"]
    lead = metrics.roc_auc_score(y, version_pd) - metrics.roc_auc_score(y, baseline_pd)
    assert against["auc_lead"]["value"] == pytest.approx(lead)
    losses = [-np.log(np.where(y, pd, 1 - pd)) for pd in (baseline_pd, version_pd)]
    assert against["log_loss_lead"]["interval"] == pytest.approx(
        stats.ttest_rel(*losses).confidence_interval(), rel=1e-3
    )
    assert any("ranks better than version 2" in x for x in report["verdict"]["findings"])
    declined, swap = (
        (version_pd > 0.125) & (baseline_pd <= 0.125),
        against["swaps"][0]["newly_declined"],
    )
    assert (swap["rows"], swap["defaults"]) == (declined.sum(), y[declined].sum())
    page = render_validation_page(report)
    assert f"On 2,500 rows with {y.sum()} defaults" in page
    assert "<b>Version 1</b> (champion)" in page
    assert (
        validate(version, data_directory / "loans.csv", against=weaker_version)["against"]["rows"]
        == 500
    )


def test_retrained_version_is_compared_on_rows_new_to_both(tmp_path):
    """The split is random here, so version 2 holds out rows that version 1 was trained on."""
    frame, settings = generate_loans(0).drop("period", "sex"), {"target": TARGET, "basis": "linear"}
    first, second = (train(rows, **settings).save(tmp_path) for rows in (frame[:2_000], frame))
    report = validate(second, frame, against=first)
    assert report["data"]["rows"] == 500
    # Of version 2's 500, a fifth are new loans, and version 1 held out a fifth of the others.
    assert 130 < report["against"]["rows"] < 260
    assert validate(first, frame, against=second)["against"]["rows"] == report["against"]["rows"]
    assert validate(first, frame)["data"]["rows"] == 2_500 - 1_600


@pytest.mark.system
def test_unknown_training_rows_give_no_winner(version, weaker_version, data_directory):
    legacy_version = copy.copy(weaker_version)
    legacy_version.trained_rows = TrainedRows()
    for candidate, baseline in ((version, legacy_version), (legacy_version, version)):
        report = validate(candidate, generate_loans(1), against=baseline)
        assert report["against"]["p"] is report["against"]["auc_lead"] is None
        assert any("names no winner" in text for text in report["verdict"]["cautions"])
        assert not any("ranks" in text for text in report["verdict"]["findings"])
        assert "neither was trained on" not in render_validation_page(report)
    assert (
        validate(version, data_directory / "loans.csv", against=legacy_version)["against"]["p"]
        < 0.05
    )


def test_self_comparison_raises(version):
    with pytest.raises(SettingsError, match="compared with itself"):
        validate(version, generate_loans(1), against=version)


@pytest.mark.parametrize("data", [None, generate_loans(1)])
def test_worse_than_champion_is_caution(version, weaker_version, data):
    verdict = validate(weaker_version, data, champion=version)["verdict"]
    assert verdict["level"] == "caution"
    assert any("the champion, version 1" in x for x in verdict["cautions"])


def test_champion_scoring_failure_is_reported(version, weaker_version):
    findings = validate(weaker_version, generate_loans(1).drop("bureau_score"), champion=version)[
        "verdict"
    ]["findings"]
    assert any("not compared with the champion" in x and "bureau_score" in x for x in findings)


@pytest.mark.system
def test_different_base_rates_are_aligned(version, data_directory, tmp_path):
    settings = SETTINGS | {"include": ["home", "income"], "base_rate": 0.02}
    shifted = train(data_directory / "loans.csv", **settings).save(tmp_path)
    against = validate(version, data_directory / "loans.csv", against=shifted)["against"]
    assert against["mean_pd"] == pytest.approx(against["own"]["mean_pd"])
    longer = pl.concat(
        [generate_loans(0), generate_loans(1).with_columns(pl.col("period") + 2_500)]
    )
    retrained = train(longer, **settings | {"id": None}).save(tmp_path)
    for candidate, baseline in ((retrained, shifted), (shifted, retrained)):
        against = validate(candidate, longer, against=baseline)["against"]
        assert against["mean_pd"] == pytest.approx(against["own"]["mean_pd"], rel=0.25)


def test_baseline_from_other_table_is_compared_as_served(tmp_path):
    """One version is trained on an outcome-based sample, and the other on a full population."""
    first, population = (generate_loans(seed, 6_000).drop("period", "sex") for seed in (0, 1))
    sample = first.filter((pl.col(TARGET) == 1) | (pl.int_range(pl.len()) % 5 == 0))
    sampled = train(sample, TARGET, basis="linear", base_rate=0.15).save(tmp_path)
    population_version = train(population, TARGET, basis="linear").save(tmp_path)
    for candidate, baseline, data in (
        (population_version, sampled, population),
        (sampled, population_version, population),
        (sampled, population_version, sample),
    ):
        against = validate(candidate, data, against=baseline)["against"]
        assert against["mean_pd"] == pytest.approx(0.15, abs=0.02)
        assert abs(against["log_loss_lead"]["value"]) < 0.01


def test_irreproducible_split_is_ignored(tmp_path):
    """A different seed simulates a release that holds out different rows of the same count."""
    frame = generate_loans(0).drop("period", "sex")
    version = train(frame, target=TARGET, basis="linear").save(tmp_path)
    expected = validate(version, frame, audit=["home"])["audit"]
    settings = version.provenance.settings | {"seed": 1}
    version.provenance = version.provenance.model_copy(update={"settings": settings})
    assert validate(version, frame, audit=["home"])["audit"] == expected


@pytest.mark.system
def test_incumbent_direction_is_inferred(version):
    new_loans = generate_loans(1)
    score = -np.log(predict_pds(version, new_loans)) + np.random.default_rng(0).normal(
        0, 1.5, len(new_loans)
    )
    new_loans = new_loans.with_columns(safety=score, risk=-score)
    new_loans[0, "safety"] = new_loans[0, "risk"] = None
    safety, risk = (validate(version, new_loans, incumbent=name) for name in ("safety", "risk"))
    incumbent = safety["incumbent"]
    y, pd, score = new_loans[TARGET].to_numpy()[1:], predict_pds(version, new_loans)[1:], score[1:]
    assert (incumbent["higher_is"], risk["incumbent"]["higher_is"]) == ("safer", "riskier")
    assert (
        incumbent["auc"]
        == risk["incumbent"]["auc"]
        == pytest.approx(metrics.roc_auc_score(y, -score))
    )
    assert incumbent["unscored_rows"] == 1
    assert any("ranks better than the incumbent" in x for x in safety["verdict"]["findings"])
    for swap in incumbent["swaps"]:
        before = score >= swap["incumbent"]["cut_off"]
        same_size, same_risk = (pd <= swap[x]["cut_off"] for x in ("equal_approval", "equal_risk"))
        assert same_size.sum() == before.sum()
        running_rate = np.cumsum(y[pd.argsort()]) / np.arange(1, len(y) + 1)
        assert same_risk.sum() == 1 + np.flatnonzero(running_rate <= y[before].mean()).max()
        for match, approved in (("equal_approval", same_size), ("equal_risk", same_risk)):
            for name, moved in (
                ("newly_approved", approved & ~before),
                ("newly_declined", before & ~approved),
            ):
                cell = swap[match][name]
                assert (cell["rows"], cell["defaults"]) == (moved.sum(), y[moved].sum())
    assert "Swap sets at equal risk" in render_validation_page(safety)


@pytest.mark.parametrize("scale", [list("ABCDEF"), ["AAA", "AA-", "A+", "A", "BBB", "B"]])
def test_incumbent_accepts_letter_grades_only(weaker_version, version, scale):
    new_loans = generate_loans(1)
    grade = np.searchsorted([0.03, 0.06, 0.1, 0.2, 0.4], predict_pds(version, new_loans))
    new_loans = new_loans.with_columns(grade=pl.Series(np.array(scale)[grade]))
    report = validate(weaker_version, new_loans, incumbent="grade")
    assert report["incumbent"]["auc"] == pytest.approx(
        metrics.roc_auc_score(new_loans[TARGET], grade)
    )
    assert {swap["incumbent"]["cut_off"] for swap in report["incumbent"]["swaps"]} <= set(scale)
    assert any("ranks worse than the incumbent" in x for x in report["verdict"]["cautions"])
    with pytest.raises(DataError, match="is not a score"):
        validate(weaker_version, new_loans, incumbent="home")


def test_challengers_require_training_data_and_are_competitive(version, data_directory):
    with pytest.raises(DataError, match="trained on, unchanged"):
        validate(version, generate_loans(1), challengers=True)
    with pytest.raises(SettingsError, match="give DATA"):
        validate(version, challengers=True)
    challengers = validate(version, data_directory / "loans.csv", challengers=True)["challengers"]
    assert [challenger["training_rows"] for challenger in challengers] == [2_000] * 4
    for challenger in challengers:
        assert challenger["auc"] == pytest.approx(version.metrics.auc, abs=0.05)
        assert challenger["log_loss"] == pytest.approx(version.metrics.log_loss, rel=0.08)
