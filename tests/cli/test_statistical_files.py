"""Value labels and user-defined missing values give each row one result."""

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest

from tests.models import APPLICATION

HOME_LABELS = {1: "own", 2: "rent"}


def score_file(pdscore, path, code=0):
    pdscore("score", path, "-o", "out.parquet", code=code)
    return pl.read_parquet("out.parquet")["pd"].to_list()


def write_file(frame, suffix, labels, missing=None):
    if suffix == "sav":
        pyreadstat.write_sav(frame, "in.sav", variable_value_labels=labels, missing_ranges=missing)
    else:
        pyreadstat.write_dta(
            frame, "in.dta", variable_value_labels=labels, missing_user_values=missing
        )
    return f"in.{suffix}"


def build_applications(**columns):
    return pd.DataFrame(APPLICATION | {"months_employed": 12.0} | columns)


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_unlabelled_value_rejects_only_its_row(pdscore, store, suffix):
    build_applications(home=["own", "rent"]).to_csv("in.csv", index=False)
    path = write_file(build_applications(home=[1, 2, 4]), suffix, {"home": HOME_LABELS})
    assert score_file(pdscore, path, code=3) == [*score_file(pdscore, "in.csv"), None]


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_labels_do_not_replace_trained_values(pdscore, store, suffix):
    frame = build_applications(months_employed=[0, 0], region=[2, 2])
    frame.to_csv("in.csv", index=False)
    path = write_file(frame, suffix, {"months_employed": {0: "None"}, "region": {2: "North"}})
    assert score_file(pdscore, path) == score_file(pdscore, "in.csv")


@pytest.mark.parametrize(("suffix", "code"), [("sav", 99), ("dta", "c")])
def test_unknown_missing_code_is_null(pdscore, store, suffix, code):
    build_applications(months_employed=[None, 5]).to_csv("in.csv", index=False)
    frame = build_applications(months_employed=[code, 5])
    path = write_file(frame, suffix, {}, {"months_employed": [code]})
    assert score_file(pdscore, path) == score_file(pdscore, "in.csv")


@pytest.mark.parametrize(("suffix", "codes"), [("sav", [98, 99]), ("dta", ["a", "b"])])
@pytest.mark.parametrize(("name", "labels"), [("score", {}), ("home", HOME_LABELS), ("region", {})])
def test_missing_codes_stay_distinct(pdscore, suffix, codes, name, labels):
    random = np.random.default_rng(0)
    states = np.arange(1_500) % 3
    values = random.integers(1, {"score": 90, "home": 3, "region": 5}[name], len(states))
    cells = [[*codes, int(value)][state] for state, value in zip(states, values, strict=True)]
    default_rates = np.array([0.6, 0.05, 0.25])
    frame = pd.DataFrame(
        {name: cells, "y": 1 * (random.random(len(states)) < default_rates[states])}
    )
    metadata = {name: labels} if labels else {}, {name: codes}
    path = write_file(frame, suffix, *metadata)
    pdscore("train", path, "--target", "y")
    pds = score_file(pdscore, path)
    assert pds[:2] == pytest.approx(default_rates[:2], abs=0.08)
    assert score_file(pdscore, write_file(frame.iloc[1:3], suffix, *metadata)) == pds[1:3]
