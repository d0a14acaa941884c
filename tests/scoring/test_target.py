import numpy as np
import pandas as pd

from pdscore.scoring.target import Event, Target, add_months, count_months


def generate_periods(count=2_000):
    random = np.random.default_rng(0)
    start = np.datetime64("2019-01-01") + random.integers(0, 800, count).astype("m8[D]")
    return start, start + random.integers(0, 900, count).astype("m8[D]")


def add_months_with_pandas(days, months):
    return (pd.DatetimeIndex(days) + pd.DateOffset(months=months)).to_numpy().astype("M8[D]")


def test_month_arithmetic_matches_pandas():
    start, end = generate_periods()
    for months in (1, 12, 13):
        expected = add_months_with_pandas(start, months)
        assert np.array_equal(add_months(start, months), expected)
        assert np.array_equal(count_months(start, end) >= months, expected <= end)


def test_horizon_includes_its_last_day():
    start, end = generate_periods()
    event = np.arange(len(start), dtype=np.uint8) % 3
    target, horizon_end = Target.from_dates(event, start, end), add_months_with_pandas(start, 12)
    expected_defaults = (event == Event.DEFAULT) & (end <= horizon_end)
    assert np.array_equal(target.censor(12).defaults, expected_defaults)
    assert np.array_equal(target.is_known_at(12), (event != Event.CENSORED) | (end >= horizon_end))
