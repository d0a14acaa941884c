"""`pdscore score --months` and `--months-on-book`."""

from pathlib import Path

import polars as pl
import pytest

from pdscore.model_store import Store
from tests.models import build_artifact
from tests.monthly_models import LOAN, build_monthly_model, generate_loans

SCORE = ("score", "open.csv", "--output", "scored.csv")


@pytest.fixture(autouse=True)
def _save_versions(pdscore):
    for model in (build_monthly_model(), build_monthly_model(term_structure=None)):
        Store().save(build_artifact(model))
    pl.DataFrame(generate_loans(18)).with_columns(age=5).write_csv("open.csv")


def test_months_add_columns_and_totals(pdscore):
    assert "mean lifetime PD" in pdscore(*SCORE, "--months", 6)
    totals = pdscore(*SCORE, "--months", 36, "--months", 24, "--months", 36, "--json")
    scored = pl.read_csv("scored.csv")
    added = ["pd_36", "pd_24", "lifetime_pd", "first_extrapolated_month"]
    assert scored.columns[4:] == ["horizon_months", *added, "warnings", "error"]
    assert (totals["horizon_months"], totals["extrapolated"]) == (12, 6)
    for name in ("pd", "pd_24", "lifetime_pd"):
        assert totals[f"mean_{name}"] == pytest.approx(scored[name].mean())


def test_invalid_months_on_book_get_row_errors(pdscore):
    ages = ["7", "", "-1", "new", "601", "7%", "inf"]
    pl.DataFrame([LOAN | {"age": age} for age in ages]).write_csv("open.csv")
    pdscore(*SCORE, "--months-on-book", "age", "--keep", "age", code=3)
    scored = pl.read_csv("scored.csv")
    message = "months_on_book (column age) must be a number of months from 0 to 600"
    assert scored["error"].to_list() == [None, *[message] * 6]
    for name in ("pd", "horizon_months", "pd_12", "lifetime_pd", "first_extrapolated_month"):
        assert scored[name].is_not_null().to_list() == [True, *[False] * 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--version", 2, "--months", 24), "Cannot compute a PD for 24 months"),
        (("--version", 2, "--months-on-book", "age"), "12 months only"),
        (("--months", 0), "from 1 to 600; got 0"),
        (("--months-on-book", "mob"), "mob"),
    ],
)
def test_invalid_options_write_nothing(pdscore, options, message):
    assert message in pdscore(*SCORE, *options, code=1)
    assert not Path("scored.csv").exists()


def test_single_horizon_model_accepts_its_horizon(pdscore):
    pdscore(*SCORE, "--version", 2, "--months", 12)
    scored = pl.read_csv("scored.csv")
    assert scored["pd_12"].to_list() == scored["pd"].to_list()
    assert "lifetime_pd" not in scored
