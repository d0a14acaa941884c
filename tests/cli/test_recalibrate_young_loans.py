from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from benchmarks.known_hazards import SETTINGS, Scenario, generate_loans
from pdscore.model_store import Store
from pdscore.scoring.errors import DataError
from pdscore.scoring.term_structure import TermScorer
from pdscore.training import recalibrate, train
from tests.cli.simulated_ledger import SimulatedLedger

BEFORE = Scenario(prepayment_effect=0.3)
DOUBLED = replace(BEFORE, default_factor=2)
MONTHS = [3, 12, 24]


@pytest.fixture(scope="module")
def artifact():
    return train(generate_loans(BEFORE, 12_000)[0], **SETTINGS, pairs=0).artifact


@pytest.fixture
def store(artifact, tmp_path):
    store = Store(tmp_path / "models")
    store.save(artifact)
    return store


def generate_young_loans(scenario, vintage_size=2_500):
    """Return five monthly vintages, oldest first, observed for five months to one."""
    return [generate_loans(scenario, vintage_size, age, age)[0] for age in range(5, 0, -1)]


def predict_curves(version, loans):
    coded = np.array([[*map(x.encode, loans[x.name])] for x in version.model.fields])
    return TermScorer(version.model).predict_curves(coded, version.scorer.score(coded).log_odds)


def assert_matches_scenario(version, scenario):
    """Compare the mean curves with the true PDs, and with simulated prepayments."""
    loans, true_pd = generate_loans(scenario, 8_000, seed=9, observed_months=60)
    curves = predict_curves(version, loans)
    assert curves.default[MONTHS].mean(axis=1) == pytest.approx(
        true_pd[MONTHS].mean(axis=1), rel=0.15
    )
    prepaid = [((loans["status"] == "prepaid") & (loans["months"] <= x)).mean() for x in MONTHS]
    assert curves.prepayment[MONTHS].mean(axis=1) == pytest.approx(prepaid, rel=0.15)


@pytest.mark.parametrize("scenario", [DOUBLED, replace(BEFORE, prepayment_factor=2)])
def test_young_loans_give_the_level_of_both_hazards(store, pdscore, scenario):
    pl.concat(generate_young_loans(scenario)).rename({"months": "age"}).write_csv("young.csv")
    summary = pdscore("recalibrate", "young.csv", "--duration", "age")
    parent, child = store.load(1), store.load(2)
    assert_matches_scenario(child, scenario)
    assert "are for 4 months" in " ".join(summary.split())
    checks = {check.name: check.passed for check in child.metrics.checks}
    assert checks["term_structure"]
    assert all(checks.values())
    loans, _ = generate_loans(scenario, 200)
    before, after = (predict_curves(version, loans).default[12] for version in (parent, child))
    assert np.array_equal(before.argsort(), after.argsort())
    assert child.model.reason_codes == parent.model.reason_codes


def test_slope_is_refitted_only_where_it_is_identified(store):
    few, many = (pl.concat(generate_young_loans(DOUBLED, size)) for size in (300, 3_000))
    # Recording the score with less than its true spread raises its slope.
    many = many.with_columns(score=680 + (pl.col("score") - 680) * 0.6)
    slopes = [
        recalibrate(
            store.load(), loans, level_only=level_only
        ).artifact.provenance.recalibration.slope
        for loans, level_only in ((few, False), (many, True), (many, False))
    ]
    assert slopes[:2] == [1, 1]
    assert slopes[2] > 1.1


def test_older_loans_are_judged_at_the_horizon(store):
    loans, _ = generate_loans(DOUBLED, 5_000, seed=2)
    child = store.save(recalibrate(store.load(), loans).artifact)
    assert_matches_scenario(child, DOUBLED)
    assert not any("horizon" in caution for caution in child.metrics.cautions)
    child = store.save(recalibrate(store.load(), loans, base_rate=0.04).artifact)
    assert predict_curves(child, loans).default[12].mean() == pytest.approx(0.04, rel=0.15)


def test_base_rate_needs_loans_at_the_horizon(store):
    with pytest.raises(DataError, match="reached the horizon of 12 months"):
        recalibrate(store.load(), pl.concat(generate_young_loans(DOUBLED, 500)), base_rate=0.04)


@pytest.mark.system
@pytest.mark.parametrize("affects_all_vintages", [False, True])
def test_ledger_recalibration_follows_the_last_change(store, pdscore, affects_all_vintages):
    """The hazard doubles in month 6 of 12, and performing reports are a month late."""
    simulation = SimulatedLedger(store)
    for month in range(11):
        loans, _ = generate_loans(BEFORE if month < 6 else DOUBLED, 2_000, month + 20, 12 - month)
        if affects_all_vintages and month < 6:
            # A second, independent default time from month 6 on doubles the hazard.
            random, pd = (
                np.random.default_rng(month),
                predict_curves(store.load(), loans).default[1],
            )
            age = pl.Series(6 - month + random.geometric(pd))
            loans = loans.with_columns(
                status=pl.when(age <= pl.col("months")).then(pl.lit("default")).otherwise("status"),
                months=pl.min_horizontal(age, "months"),
            )
        simulation.lend(loans, month, 12 - month, performing_age=11 - month)
    notes = " ".join(pdscore("recalibrate", "--json")["notes"])
    assert "earlier loans, because the level" in notes
    assert "Defaults not counted" in notes
    assert_matches_scenario(store.load(2), DOUBLED)
    assert all(check.passed for check in store.load(2).metrics.checks)
