import shutil
from dataclasses import replace
from datetime import date

import numpy as np
import pytest

from benchmarks.known_hazards import SETTINGS, Scenario, generate_loans
from pdscore.model_store import Store
from pdscore.scoring.target import Event, Target, add_months
from pdscore.service.monitoring.findings import TEST_FAMILY_COUNT, AlarmLimits
from pdscore.service.monitoring.reading import VersionPage
from pdscore.service.monitoring.vintages import EarlyDefaultEvaluator, LoanMonthCounts
from pdscore.training import train
from tests.cli.simulated_ledger import SimulatedLedger

CALIBRATED = Scenario(is_humped=True, prepayment_effect=0.3)
VINTAGE_SIZE, CHANGE_MONTH = 1_500, 12


def train_store(directory, seed=0):
    store = Store(directory / "models")
    store.save(
        train(generate_loans(CALIBRATED, 12_000, 1_000 + seed)[0], **SETTINGS, pairs=0).artifact
    )
    return store


@pytest.fixture(scope="module")
def trained_store(tmp_path_factory):
    return train_store(tmp_path_factory.mktemp("store"))


@pytest.fixture
def portfolio(trained_store, tmp_path):
    return SimulatedLedger(Store(shutil.copytree(trained_store.path, tmp_path / "models")))


@pytest.mark.parametrize(("factor", "exit_code"), [(1, 0), (3, 3)])
def test_young_loans_are_compared_with_the_hazards(portfolio, tmp_path, pdscore, factor, exit_code):
    default_counts, true_counts = [], []
    for month, age in enumerate((8, 7, 6)):
        loans, true_pd = generate_loans(
            replace(CALIBRATED, default_factor=factor), 2_000, month, age
        )
        portfolio.lend(loans, month, age, performing_age=1)
        default_counts.append((loans["status"] == "default").sum())
        true_counts.append(true_pd[age].sum() / factor)
    findings = portfolio.run_monitor(month=8)
    (version,) = findings["versions"]
    vintages, months = version["early_defaults"].values()
    assert [row["defaults"] for row in vintages] == default_counts
    assert sum(row["defaults"] for row in months) == sum(default_counts)
    assert [row["period"] for row in months] == [f"2020-{x:02}" for x in range(2, 10)]
    assert [row["expected_defaults"] for row in vintages] == pytest.approx(true_counts, rel=0.2)
    assert [len(row["default_curve"]) for row in vintages] == [8, 7, 6]
    assert all(row["coverage"] < 0.3 for row in vintages)
    assert version["matured"]["verdict"] == "no_verdict"
    subjects = {alarm["subject"] for alarm in findings["alarms"] if alarm["current"]}
    assert subjects == ({"vintages", "calendar_months"} if exit_code else set())

    output = pdscore("monitor", "--output", "page.html", "--json", code=exit_code)
    assert output["versions"][0]["early_defaults"]["vintages"]
    assert "Vintage curves" in (tmp_path / "page.html").read_text()
    assert "Expected" in pdscore("monitor", code=exit_code)


@pytest.mark.parametrize(
    ("factor", "reported_fraction", "expected_kinds"),
    [(1, 1, set()), (2.5, 0.4, {"coverage"}), (1, 0, {"overstated"}), (0.3, 1, {"overstated"})],
)
def test_missing_reports_raise_caution(portfolio, factor, reported_fraction, expected_kinds):
    loans, _ = generate_loans(replace(CALIBRATED, default_factor=factor), 4_000, 0, 10)
    reported_count = int(reported_fraction * len(loans))
    if reported_count:
        portfolio.lend(loans[:reported_count], 0, 10)
    if reported_count < len(loans):
        portfolio.decide(loans[reported_count:].drop("status", "months").to_dicts(), 0)
    findings = portfolio.run_monitor(month=10)
    assert not findings["alarms"]
    assert {(x["kind"], x["subject"]) for x in findings["cautions"] if x["current"]} == {
        (kind, subject) for kind in expected_kinds for subject in ("vintages", "calendar_months")
    }


def find_first_alarm(version, seed, change, last_month):
    """Return the first month with an alarm, for a lender that monitors every month."""
    generator = np.random.default_rng(seed)
    months = np.repeat(np.arange(last_month), VINTAGE_SIZE)
    loans, true_pd = generate_loans(CALIBRATED, len(months), seed, 60)
    duration, status = loans["months"].to_numpy(), loans["status"].to_numpy()
    event = np.where(status == "default", Event.DEFAULT, Event.REPAID).astype(np.uint8)
    if change:  # A second, independent default time, from the same curve, nearly doubles them.
        first_age = np.maximum(CHANGE_MONTH - months, 0)
        threshold = true_pd[first_age, np.arange(len(months))] + generator.random(len(months))
        second = (true_pd < threshold).sum(axis=0)
        is_hit = (second < duration) & ((months >= CHANGE_MONTH) | (change == "whole book"))
        duration, event = np.where(is_hit, second, duration), np.where(is_hit, Event.DEFAULT, event)
    day = add_months(np.full(len(months), np.datetime64("2020-01-01")), months)
    coded = np.array([[*map(x.encode, loans[x.name])] for x in version.model.fields])
    pd, is_true = version.scorer.score(coded).pd, np.ones(len(months), bool)
    # Odd seeds get reports up to 3 months late, and none for a third of the performing loans.
    delay = generator.integers(0, 4, len(months)) * (seed % 2)
    is_silent = (generator.random(len(months)) < 1 / 3) & bool(seed % 2)
    for month in range(1, last_month + 1):
        reported_age = (month - months - delay * (event != Event.DEFAULT)).clip(0)
        target = Target(event.astype(np.uint8), duration).censor(reported_age)
        is_unreported = is_silent & (target.event == Event.CENSORED)
        target = Target(target.event, np.where(is_unreported, 0, target.duration))
        flags = is_true, is_true, ~is_true, ~is_unreported, target.defaults, ~is_true
        counts, limits = LoanMonthCounts(), AlarmLimits()
        today = date(2020 + month // 12, month % 12 + 1, 1)
        counts.add(VersionPage(version, day, is_true, coded, pd, *flags, target), today)
        alpha = limits.significance / (TEST_FAMILY_COUNT + 1)
        result, _ = EarlyDefaultEvaluator(version, counts, limits, alpha).evaluate()
        if any(row["verdict"] == "alarm" for rows in result.values() for row in rows):
            return month
    return None


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [train_store(tmp_path_factory.mktemp("store"), seed).load() for seed in range(10)]


@pytest.mark.system
@pytest.mark.parametrize(("change", "deadline"), [("new loans", 6), ("whole book", 2)])
def test_doubled_hazard_is_found_within_months(versions, change, deadline):
    last_month = CHANGE_MONTH + deadline
    months = [find_first_alarm(versions[x % 10], x, change, last_month) for x in range(20)]
    delays = [month - CHANGE_MONTH for month in months if month and month > CHANGE_MONTH]
    print(f"\n{change}: months to the alarm {sorted(delays)}")
    assert len(delays) >= 18


@pytest.mark.system
def test_calibrated_lenders_rarely_get_an_alarm(versions):
    alarm_count = sum(bool(find_first_alarm(versions[x // 10], x, None, 18)) for x in range(100))
    print(f"\nRuns with an alarm: {alarm_count} of 100")
    assert alarm_count <= 3
