import re
from datetime import date

import numpy as np
import pytest
from scipy.stats import beta
from sklearn.metrics import roc_auc_score

from pdscore.model_store import Store
from pdscore.scoring.fields import UNSEEN, CategoryField
from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.outcomes import Report
from pdscore.service.monitoring.cohorts import format_period
from pdscore.service.monitoring.findings import Query
from pdscore.service.monitoring.ledger_loans import read_ledger_loans
from tests.lender import (
    Lender,
    add_calendar_months,
    build_calibrated_artifact,
    generate_applicants,
    simulate_outcomes,
)
from tests.models import build_artifact, build_small_model
from tests.serving import open_client


@pytest.fixture
def lender(tmp_path, location, request):
    store = Store(tmp_path / "models")
    store.save(build_calibrated_artifact(getattr(request, "param", 12)))
    lender = Lender(store, location)
    with lender.ledger:
        yield lender


def get_alarm_keys(findings):
    return {(alarm["period"], alarm["kind"], alarm["subject"]) for alarm in findings["alarms"]}


def get_caution_keys(findings):
    return {(caution["kind"], caution["subject"]) for caution in findings["cautions"]}


def generate_shifted_applicants(count, random):
    """Generate applicants with `months_employed` 30 higher than in training."""
    coded = generate_applicants(count, random)
    coded[2] += 30
    return coded


def get_first_period(lender, **query):
    return lender.run_monitor(**query)["versions"][0]["periods"][0]


def test_calendar_arithmetic_and_period_labels():
    assert add_calendar_months(date(2023, 8, 31), 6) == date(2024, 2, 29)
    labels = [
        format_period(date(2024, 12, 30), period) for period in ("week", "month", "quarter", "year")
    ]
    assert labels == ["2025-W01", "2024-12", "2024-Q4", "2024"]


def test_empty_or_small_ledger_has_no_verdict(lender):
    assert lender.run_monitor()["verdict"] == "no_verdict"
    lender.lend(
        generate_applicants(50, lender.random) * [[9], [1], [1], [1], [1]], truth=np.ones_like
    )
    lender.wait(13)
    period = get_first_period(lender)
    assert lender.run_monitor()["verdict"] == "no_verdict"
    assert all("too little data" in period[section]["reason"] for section in ("drift", "backtest"))


def test_metrics_match_scipy_and_scikit_learn(lender):
    ids, pds = lender.decide(generate_applicants(12_000, lender.random))
    defaulted = lender.random.random(len(ids)) < pds
    lender.wait(12)
    outcomes = np.where(defaulted, "default", "repaid").tolist()
    lender.report(
        [Report(*row, lender.clock.today) for row in zip(ids.tolist(), outcomes, strict=True)]
    )
    backtest = get_first_period(lender)["backtest"]
    assert backtest["verdict"] == "no_alarm"
    assert backtest["ranking"]["auc"] == pytest.approx(roc_auc_score(defaulted, pds), abs=5e-4)
    grade_e = (pds > 0.02) & (pds <= 0.04)
    tests = {test["grade"]: test for test in [backtest["overall"], *backtest["grades"]]}
    for grade, mask in ((None, pds > 0), ("E", grade_e)):
        loans, defaults = mask.sum(), defaulted[mask].sum()
        assert (tests[grade]["loans"], tests[grade]["defaults"]) == (loans, defaults)
        mean_pd = tests[grade]["mean_pd"]
        assert mean_pd == pytest.approx(pds[mask].mean(), abs=0.05 / loans)
        expected = beta.cdf(mean_pd, defaults + 0.5, loans - defaults + 0.5)
        assert tests[grade]["jeffreys_p"] == pytest.approx(expected)


def test_shift_since_launch_raises_one_alarm_with_direction_and_effect(lender):
    _, before = lender.decide(generate_applicants(2000, lender.random))
    for _ in range(3):
        lender.wait(1)
        _, after = lender.decide(generate_shifted_applicants(2000, lender.random))
    findings = lender.run_monitor()
    [alarm] = findings["alarms"]
    assert (alarm["kind"], alarm["subject"]) == ("field_drift", "months_employed")
    assert (alarm["period"], alarm["periods"]) == ("2024-04", ["2024-02", "2024-03", "2024-04"])
    assert (alarm["role"], alarm["current"]) == ("champion", True)
    assert re.match(r"months_employed is higher than at launch .*: it is above", alarm["message"])
    assert alarm["pd_change"] == pytest.approx(after.mean() - before.mean(), abs=0.004)
    assert not findings["cautions"]
    assert not lender.run_monitor(limits={"psi": 50})["alarms"]


def test_since_excludes_cohorts_but_retains_launch(lender):
    lender.decide(generate_applicants(2000, lender.random))
    lender.wait(1)
    lender.decide(generate_shifted_applicants(2000, lender.random))
    findings = lender.run_monitor(since=date(2024, 2, 1))
    assert [period["period"] for period in findings["versions"][0]["periods"]] == ["2024-02"]
    assert get_alarm_keys(findings) == {("2024-02", "field_drift", "months_employed")}
    assert findings["filter"] == {"version": None, "since": date(2024, 2, 1), "callers": None}


def test_since_does_not_add_drifted_cohorts_to_launch(lender):
    for factor in (1, 2, 2, 2, 2, 1):
        lender.decide(
            generate_shifted_applicants(200, lender.random) * [[1], [1], [factor], [1], [1]]
        )
        lender.wait(1)
    unfiltered, filtered = lender.run_monitor(), lender.run_monitor(since=date(2024, 6, 1))
    assert get_alarm_keys(unfiltered) == {("2024-05", "field_drift", "months_employed")}
    assert filtered["versions"][0]["periods"] == unfiltered["versions"][0]["periods"][-1:]
    assert filtered["verdict"] == "no_alarm"


def test_shift_present_at_launch_is_caution_until_it_changes(lender):
    for _ in range(4):
        lender.decide(generate_shifted_applicants(600, lender.random))
        lender.wait(1)
    findings = lender.run_monitor()
    assert (findings["verdict"], findings["alarms"]) == ("no_alarm", [])
    assert get_caution_keys(findings) == {("field_drift", "months_employed")}
    assert findings["summary"].startswith("1 caution, but no alarm.")
    lender.decide(generate_shifted_applicants(600, lender.random) * [[1], [1], [2], [1], [1]])
    findings = lender.run_monitor()
    assert get_alarm_keys(findings) == {("2024-05", "field_drift", "months_employed")}
    assert not findings["cautions"]
    lender.wait(1)
    lender.decide(generate_shifted_applicants(600, lender.random))
    findings = lender.run_monitor()
    assert [problem["current"] for problem in findings["alarms"] + findings["cautions"]] == [
        False,
        True,
    ]


def test_shift_within_first_period_raises_alarm(lender):
    lender.decide(generate_applicants(1000, lender.random))
    lender.decide(generate_shifted_applicants(1000, lender.random))
    assert get_alarm_keys(lender.run_monitor()) == {("2024-01", "field_drift", "months_employed")}


def test_return_to_training_distribution_raises_no_alarm(lender):
    lender.decide(generate_shifted_applicants(1500, lender.random))
    lender.wait(1)
    lender.decide(generate_applicants(1500, lender.random))
    findings = lender.run_monitor()
    assert not findings["alarms"]
    assert "come back to what training saw" in findings["cautions"][0]["message"]


def test_alarms_are_sorted_by_urgency_then_recency(lender):
    def decide_monthly(*samples):
        for coded in samples:
            lender.decide(coded)
            lender.wait(1)

    def triple_income(coded):
        return coded * [[3], [1], [1], [1], [1]]

    random = lender.random
    with_nulls = triple_income(generate_applicants(2000, random))
    with_nulls[2, :600] = np.nan
    decide_monthly(
        generate_applicants(2000, random),
        generate_shifted_applicants(2000, random),
        triple_income(generate_applicants(2000, random)),
        with_nulls,
    )
    lender.decide(generate_applicants(99, random))  # Too few to clear an alarm.
    alarms = [alarm for alarm in lender.run_monitor()["alarms"] if alarm["subject"]]
    assert [(alarm["kind"], alarm["subject"], alarm["current"]) for alarm in alarms] == [
        ("missing", "months_employed", True),
        ("field_drift", "income", True),
        ("field_drift", "months_employed", False),
    ]


def test_new_nulls_and_levels_raise_one_alarm_each(lender):
    lender.decide(generate_applicants(1000, lender.random))
    lender.wait(1)
    coded = generate_applicants(3000, lender.random)
    coded[2, :900], coded[4, -300:] = np.nan, UNSEEN
    lender.decide(coded)
    findings = lender.run_monitor()
    alarms = {alarm[1:] for alarm in get_alarm_keys(findings) if alarm[2]}
    assert alarms == {("missing", "months_employed"), ("unknown", "region")}
    assert findings["versions"][0]["periods"][1]["drift"]["fields"][4]["unknown_rate"] == 0.1


def test_caller_filter_excludes_other_callers(lender):
    lender.decide(generate_applicants(30, lender.random), 1, list("ab") * 15, caller="web")
    _, broker_pds = lender.decide(generate_applicants(20, lender.random), caller="broker")
    assert get_first_period(lender)["decisions"] == 50
    broker_period = get_first_period(lender, callers={"broker"})
    assert (broker_period["decisions"], broker_period["mean_pd"]) == (
        20,
        pytest.approx(broker_pds.mean(), abs=0.05 / 20),
    )
    assert get_first_period(lender, callers={"web"})["applications"] == 2
    assert lender.run_monitor(callers={"stranger"})["versions"] == []
    assert lender.run_monitor(callers=set())["versions"] == []


def collect_floats(value):
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        return [number for child in children for number in collect_floats(child)]
    return [value] if isinstance(value, float) else []


def test_small_cohort_discloses_no_pd_or_value(lender):
    lender.lend(generate_applicants(400, lender.random))
    lender.wait(1)
    ids, [pd] = lender.decide(generate_applicants(1, lender.random))
    lender.unreported += simulate_outcomes(ids.tolist(), [pd], lender.clock.today, lender.random)
    lender.wait(13)
    [version] = lender.run_monitor()["versions"]
    large, tiny = version["periods"]
    assert (tiny["applications"], tiny["mean_pd"], tiny["drift"]["fields"]) == (1, None, [])
    assert set(collect_floats(tiny)) <= {0.0, 1.0}
    assert tiny["overrides"]["rate"] is None
    # The PD cannot be derived by subtraction from the pooled cohorts or the other grades.
    assert version["matured"]["overall"] == large["backtest"]["overall"]
    disclosed_counts = [grade["loans"] for grade in large["backtest"]["grades"]]
    assert min(disclosed_counts) >= 10
    assert not 0 < 400 - sum(disclosed_counts) < 10


def test_doubled_default_rate_raises_alarm_only_after_maturity(lender):
    lender.lend(generate_applicants(3000, lender.random), truth=lambda pd: 2 * pd)
    lender.wait(11)
    backtest = get_first_period(lender)["backtest"]
    assert (backtest["reason"], backtest["overall"]) == ("not matured until 2025-01-15", None)
    lender.wait(1)
    [alarm] = lender.run_monitor()["alarms"]
    assert (alarm["kind"], alarm["periods"]) == ("default_rate", ["2024-01", "all matured"])
    assert "`pdscore recalibrate`" in alarm["message"]


def test_understated_risk_below_limit_is_caution(lender):
    lender.lend(generate_applicants(20_000, lender.random), truth=lambda pd: 1.15 * pd)
    lender.wait(12)
    findings = lender.run_monitor(limits={"default_ratio": 1.4})
    assert not findings["alarms"]
    assert findings["cautions"][0]["message"].startswith("Risk is understated beyond chance")


def test_low_calibration_slope_is_caution(lender):
    centre = logit(0.06)
    lender.lend(
        generate_applicants(10_000, lender.random),
        truth=lambda pd: sigmoid(centre + 0.55 * (logit(pd) - centre)),
    )
    lender.wait(12)
    findings = lender.run_monitor()
    assert ("slope", None) in get_caution_keys(findings)
    assert findings["versions"][0]["matured"]["slope"] == pytest.approx(0.55, abs=0.15)


def test_overrides_are_counted_and_backtested(lender):
    ids, pds = lender.decide(generate_applicants(1000, lender.random), threshold=0.08)
    approved_indices, declined_indices = (
        np.flatnonzero(pds > 0.08)[:60],
        np.flatnonzero(pds <= 0.08)[:40],
    )
    lender.override(ids[approved_indices], "approve")
    lender.override(ids[declined_indices], "decline")
    loan_indices = np.r_[np.flatnonzero(pds <= 0.08)[40:], approved_indices[:50]]
    truth = np.where(pds > 0.08, 1.0, 0.0)
    lender.unreported = simulate_outcomes(
        ids[loan_indices].tolist(), truth[loan_indices], lender.clock.today, lender.random
    )
    lender.wait(12)
    findings = lender.run_monitor()
    [version] = findings["versions"]
    assert version["overrides"] == {"approved": 60, "declined": 40, "rate": 0.1}
    assert version["periods"][0]["approved"] == (pds <= 0.08).sum()
    backtest, overridden = version["matured"], version["matured"]["overridden"]
    assert (backtest["loans"], backtest["no_outcome"]) == (len(loan_indices) + 10, 10)
    assert (overridden["loans"], overridden["default_rate"]) == (50, 1)
    assert overridden["mean_pd"] == pytest.approx(pds[approved_indices[:50]].mean(), abs=0.05 / 50)
    assert ("overrides", None) in get_caution_keys(findings)


def test_auc_decline_and_miscalibrated_grade_raise_alarms(lender):
    lender.lend(
        generate_applicants(8000, lender.random), truth=lambda pd: np.full_like(pd, pd.mean())
    )
    lender.wait(12)
    assert {("2024-01", "auc", None), ("2024-01", "grade", "E")} <= get_alarm_keys(
        lender.run_monitor()
    )


def test_auc_alarm_stays_current_until_testable_cohort(lender):
    def is_current():
        [alarm] = (alarm for alarm in lender.run_monitor()["alarms"] if alarm["kind"] == "auc")
        return alarm["current"]

    for count in (2000, 150, 150, 150):
        lender.lend(
            generate_applicants(count, lender.random), truth=lambda pd: np.full_like(pd, pd.mean())
        )
        lender.wait(1)
    lender.wait(12)
    small_backtests = [
        period["backtest"] for period in lender.run_monitor()["versions"][0]["periods"][1:]
    ]
    assert all(
        test["verdict"] != "no_verdict" and test["ranking"] is None for test in small_backtests
    )
    assert is_current()
    lender.lend(generate_applicants(20_000, lender.random))
    lender.wait(12)
    assert not is_current()


def test_low_cutoff_raises_no_auc_alarm(lender):
    lender.lend(generate_applicants(30_000, lender.random), threshold=0.035)
    lender.wait(12)
    findings = lender.run_monitor()
    ranking = findings["versions"][0]["matured"]["ranking"]
    assert ranking["auc"] < lender.version.evidence.performance.ranking.auc.value - 0.08
    assert ranking["reference"] == pytest.approx(ranking["auc"], abs=0.05)
    assert findings["verdict"] == "no_alarm"


def test_each_loan_is_counted_once_by_outcome(lender):
    outcomes = {
        "in time": ("default", date(2025, 1, 15)),
        "too late": ("default", date(2025, 1, 16)),
        "repaid early": ("repaid", date(2024, 3, 1)),
        "last month end": ("performing", date(2024, 12, 31)),
        "lost from sight": ("performing", date(2024, 6, 30)),
        "walked away": ("not_taken", date(2024, 2, 1)),
    }
    reports = []
    for suffix in "abc":
        names = [f"{name} {suffix}" for name in (*outcomes, "never reported")]
        for _ in range(3):
            ids, _ = lender.decide(generate_applicants(7, lender.random), 1, names)
        reports += [
            Report(str(ids[index]), *outcome) for index, outcome in enumerate(outcomes.values())
        ]
        lender.decide(
            generate_applicants(2, lender.random), 0, [f"declined {suffix}", f"in time {suffix}"]
        )
    lender.wait(14)
    lender.report(reports)
    lender.report([Report("in time c", *outcomes["in time"])])
    period = get_first_period(lender, limits={"min_coverage": 0.5})
    backtest = period["backtest"]
    assert (period["decisions"], period["applications"], period["approved"]) == (69, 24, 21)
    assert (backtest["loans"], backtest["no_outcome"], backtest["not_taken"]) == (18, 6, 3)
    assert (backtest["overall"]["loans"], backtest["overall"]["defaults"]) == (12, 3)


def test_reporting_only_defaults_gives_coverage_caution(lender):
    lender.lend(generate_applicants(3000, lender.random))
    lender.unreported = [report for report in lender.unreported if report.outcome == "default"]
    lender.wait(12)
    assert not lender.run_monitor()["alarms"]
    assert get_first_period(lender)["backtest"]["reason"].startswith("low coverage")
    assert get_caution_keys(lender.run_monitor()) == {("coverage", None)}


def test_late_non_default_reports_raise_no_alarm(lender):
    lender.lend(generate_applicants(30_000, lender.random), truth=lambda pd: 1.15 * pd)
    reports = enumerate(lender.unreported)
    lender.unreported = [
        report for index, report in reports if index % 5 or report.outcome == "default"
    ]
    lender.wait(12)
    backtest = get_first_period(lender)["backtest"]
    assert backtest["overall"]["default_rate"] > 1.3 * backtest["overall"]["mean_pd"]
    assert backtest["verdict"] == "no_alarm"


@pytest.mark.parametrize("lender", [None], indirect=True)
def test_version_without_horizon_is_not_backtested(lender):
    lender.lend(generate_applicants(500, lender.random), truth=np.ones_like)
    lender.wait(24)
    assert not lender.run_monitor()["alarms"]
    assert get_caution_keys(lender.run_monitor()) == {("no_horizon", None)}
    assert "no horizon" in get_first_period(lender)["backtest"]["reason"]


def test_versions_are_separated_and_unknown_version_is_excluded(lender, tmp_path):
    lender.decide(generate_applicants(10, lender.random))
    lender.version = lender.store.save(build_artifact(build_small_model(baseline=-2.0)))
    lender.decide(generate_applicants(20, lender.random))
    lender.version = Store(tmp_path / "other").save(
        build_artifact(build_small_model(baseline=-1.0))
    )
    lender.decide(generate_applicants(30, lender.random))
    findings = lender.run_monitor()
    assert [version["periods"][0]["decisions"] for version in findings["versions"]] == [10, 20]
    assert findings["cautions"][0]["message"].startswith("30 decisions are left out. Version 1 is")
    assert str(tmp_path) not in str(findings)
    assert [version["version"] for version in lender.run_monitor(version=2)["versions"]] == [2]


def test_champion_and_canary_have_distinct_roles(lender):
    second = lender.store.save(build_calibrated_artifact(seed=1))
    lender.store.start_canary(second.number, 0.2)
    for version in (lender.version, second):
        lender.version = version
        lender.decide(generate_applicants(1000, lender.random))
        lender.decide(generate_shifted_applicants(1000, lender.random))
    findings = lender.run_monitor()
    assert (findings["champion"], findings["canary"], findings["canary_share"]) == (1, 2, 0.2)
    assert [version["role"] for version in findings["versions"]] == ["champion", "canary"]
    lender.store.promote(2)
    findings = lender.run_monitor()
    assert [(alarm["version"], alarm["role"]) for alarm in findings["alarms"]] == [
        (2, "champion"),
        (1, "other"),
    ]
    assert findings["summary"].startswith("2 alarms (1 to act on now).")


def test_matured_loans_are_encoded_for_target_version(lender):
    coded = generate_applicants(200, lender.random)
    lender.lend(coded)
    lender.wait(12)
    home = CategoryField(name="home", levels=("boat", "mortgage", "own", "rent"))
    income, curves = build_small_model().fields[0], build_small_model().curves
    model = build_small_model(fields=(home, income), curves=curves[1::-1], pairs=(), bands=())
    successor = lender.store.save(build_artifact(model))
    loans = read_ledger_loans(lender.ledger, lender.store, successor, Query())
    assert loans.coded.tolist() == [(coded[1] + 1).tolist(), coded[0].tolist()]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("make_invalid", "code"),
    [
        (lambda body: body | {"pricing": {"threshold": 7}}, "invalid"),
        (lambda body: body | {"features": body["features"] | {"branch": 1}}, "unknown"),
    ],
)
@pytest.mark.parametrize(
    ("invalid_count", "expects_alarm"),
    [
        pytest.param(2, False, marks=pytest.mark.system),
        (40, True),
        pytest.param(200, True, marks=pytest.mark.system),
    ],
)
async def test_non_field_errors_raise_alarm(
    store, tmp_path, make_invalid, code, invalid_count, expects_alarm
):
    valid = {"features": store.load().cases[0].features, "pricing": {"threshold": 0.1}}
    batch = {
        "applications": [make_invalid(valid)] * invalid_count + [valid] * (200 - invalid_count)
    }
    async with open_client(store, ledger=str(tmp_path / "ledger.sqlite")) as client:
        await client.post("/v1/decisions/batch", json=batch)
        findings = (await client.get("/v1/monitoring")).json()
    alarms = [(alarm["kind"], alarm["subject"], alarm["message"]) for alarm in findings["alarms"]]
    prefix = f"{invalid_count / 200:.1%} of applications are refused with the error code '{code}'"
    assert [(*alarm[:2], alarm[2].startswith(prefix)) for alarm in alarms] == [
        ("invalid", None, True)
    ] * expects_alarm


@pytest.mark.anyio
async def test_ledger_outage_response_omits_path(store, tmp_path, caplog):
    async with open_client(store, ledger=str(tmp_path / "absent" / "ledger.sqlite")) as client:
        response = await client.get("/v1/monitoring")
    assert (response.status_code, response.json()["detail"]) == (503, "The ledger is unavailable.")
    assert any("monitoring_failed" in line and "absent" in line for line in caplog.messages)


def test_version_with_only_future_decisions_gets_caution(lender):
    lender.wait(2)
    lender.decide(generate_applicants(20, lender.random), 1)
    lender.clock.today = add_calendar_months(lender.clock.today, -2)
    findings = lender.run_monitor()
    assert get_caution_keys(findings) == {("future", None)}
    assert findings["versions"][0]["overrides"] == {"approved": 0, "declined": 0, "rate": None}
