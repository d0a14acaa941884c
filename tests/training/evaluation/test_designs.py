"""Intervals and tests under weights, samples drawn by outcome, base rates and groups."""

import pytest

from benchmarks.designs import DESIGNS, estimate_event_rates


@pytest.mark.system
@pytest.mark.parametrize("name", DESIGNS)
def test_intervals_and_tests_keep_level_and_power(name):
    """The limits are about three standard errors from the nominal rates, in 200 samples."""
    rates = estimate_event_rates(DESIGNS[name], 200)
    assert min(rate for statistic, rate in rates.items() if statistic.endswith("covered")) >= 0.90
    assert max(rates["True PDs, p < 0.05"], rates["Equal scores told apart"]) <= 0.10
    assert rates["True PDs stopped"] <= 0.01
    assert rates["Doubled odds, p < 0.05"] >= 0.95
    # Keeping a tenth of the defaults leaves under 40, which can show no more.
    min_power = 0.55 if name == "Defaults weighted 10" else 0.85
    assert min(rates["Doubled odds stopped"], rates["A weaker score told apart"]) >= min_power


def test_weighted_good_loans_do_not_mask_doubled_odds():
    rates = estimate_event_rates(DESIGNS["Good loans weighted 50"], 20)
    assert rates["Doubled odds stopped"] >= 0.85
    assert rates["True PDs stopped"] == 0
