import numpy as np
import pytest

from pdscore.scoring.observation import build_reported_target, censor_to_reported_months
from pdscore.scoring.target import add_months

HAZARD, LOAN_COUNT, LEDGER_MONTHS = 0.02, 60_000, 24
FIRST_DAY = np.datetime64("2024-01-10")
TODAY = add_months(np.array([FIRST_DAY]), LEDGER_MONTHS)[0]
SCHEDULES = {
    "monthly": lambda age, month, random: True,
    "five months late": lambda age, month, random: month <= LEDGER_MONTHS - 5,
    "patchy": lambda age, month, random: random.random(LOAN_COUNT) < 0.3,
    "on anniversaries": lambda age, month, random: age % 12 == 0,
}


def simulate_reports(is_reported):
    """Return loans whose defaults are reported at once, and performance when `is_reported`."""
    random = np.random.default_rng(0)
    vintage = random.integers(0, LEDGER_MONTHS, LOAN_COUNT)
    default_age, last_age = random.geometric(HAZARD, LOAN_COUNT), np.zeros(LOAN_COUNT, np.intp)
    for month in range(1, LEDGER_MONTHS + 1):
        age = month - vintage
        last_age = np.where((age > 0) & is_reported(age, month, random), age, last_age)
    defaults = vintage + default_age <= LEDGER_MONTHS
    outcome = np.select([defaults, last_age > 0], ["default", "performing"], "").astype(object)
    start = add_months(np.full(LOAN_COUNT, FIRST_DAY), vintage)
    report_date = add_months(start, np.where(defaults, default_age, last_age))
    return build_reported_target(outcome, start, report_date), start


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_hazard_is_unbiased_under_each_reporting_schedule(schedule):
    reported, start = simulate_reports(SCHEDULES[schedule])
    target = censor_to_reported_months(reported, start, TODAY)
    assert target.defaults.sum() / target.duration.sum() == pytest.approx(HAZARD, rel=0.04)
    if schedule == "monthly":
        assert np.array_equal(target.duration, reported.duration)
    else:
        assert reported.defaults.sum() / reported.duration.sum() > 1.15 * HAZARD


def test_defaults_alone_give_no_exposure():
    reported, start = simulate_reports(lambda age, month, random: False)
    target = censor_to_reported_months(reported, start, TODAY)
    assert not target.defaults.any()
    assert not target.duration.any()


def test_loans_at_their_term_need_no_further_report():
    terms, start = np.repeat([6, 24], 10), np.full(20, FIRST_DAY)
    outcome = np.full(20, "performing", object)
    reported = build_reported_target(outcome, start, add_months(start, terms))
    assert np.array_equal(censor_to_reported_months(reported, start, TODAY, terms).duration, terms)
    assert censor_to_reported_months(reported, start, TODAY).duration.max() == 6
