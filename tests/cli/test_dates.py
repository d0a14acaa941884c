"""A date column gives the right dates or an error, in every file format."""

from datetime import date, datetime, timedelta

import pandas as pd
import polars as pl
import pyreadstat
import pytest

from pdscore.model_store import Store
from tests.models import APPLICATION

WRITERS = {"dta": pyreadstat.write_dta, "xpt": pyreadstat.write_xport, "sav": pyreadstat.write_sav}
SAS_DAYS = (date(2024, 7, 1) - date(1960, 1, 1)).days
SPSS_SECONDS = (date(2024, 7, 1) - date(1582, 10, 14)) / timedelta(seconds=1)


def train_on_dates(pdscore, path, *flags):
    """Return the error of a training run in which no loan has matured."""
    horizon = "--as-of", "1972-01-01", "--horizon-months", 12
    return pdscore("train", path, "--target", "y", "--date", "opened", *horizon, *flags, code=1)


def build_loans(opened):
    return pd.DataFrame({"opened": opened, "ratio": range(200), "y": [0, 1] * 100})


def write_loans(suffix, opened, display_format=None):
    formats = {"opened": display_format} if display_format else None
    WRITERS[suffix](build_loans(float(opened)), f"in.{suffix}", variable_format=formats)
    return f"in.{suffix}"


@pytest.mark.parametrize(
    ("suffix", "display_format", "value"),
    [
        *(("dta", name, SAS_DAYS) for name in ("%tdDD/NN/CCYY", "%-td", "%dM_d,_CY")),
        ("dta", "%tcCCYY-NN-DD_HH:MM", SAS_DAYS * 86_400_000),
        ("dta", "%tw", 64 * 52 + 26),
        ("dta", "%tmMon_CCYY", 64 * 12 + 6),
        ("dta", "%tq", 64 * 4 + 2),
        ("dta", "%th", 64 * 2 + 1),
        *(("xpt", name, SAS_DAYS) for name in ("MONYY7.", "YYMMN6.", "YYQ6.", "NLDATE20.")),
        *(("xpt", name, SAS_DAYS * 86_400) for name in ("DTMONYY7.", "E8601DN10.", "DATETIME22.3")),
        *(("sav", name, SPSS_SECONDS) for name in ("QYR8", "MOYR8", "WKYR10", "YMDHMS20")),
    ],
)
def test_statistical_date_formats(pdscore, store, suffix, display_format, value):
    frame = pd.DataFrame(APPLICATION | {"months_employed": 1, "opened": [float(value), None]})
    WRITERS[suffix](frame, f"in.{suffix}", variable_format={"opened": display_format})
    pdscore("score", f"in.{suffix}", "-o", "out.parquet", "--keep", "opened")
    opened = pl.read_parquet("out.parquet")["opened"]
    assert opened.cast(pl.Datetime).to_list() == [datetime(2024, 7, 1), None]


@pytest.mark.parametrize(("suffix", "display_format"), [("xpt", None), ("dta", "%tbbank")])
def test_statistical_day_numbers_are_not_spreadsheet_dates(pdscore, suffix, display_format):
    assert "is not a date" in train_on_dates(pdscore, write_loans(suffix, 27_000, display_format))


@pytest.mark.parametrize(
    ("cell", "flags", "year"),
    [
        ("13/01/19", ["--date-format", "%d/%m/%Y"], 19),
        ("13/01/67", [], 2067),
        ("1900-01-01", [], 1900),
        (SAS_DAYS, [], 1964),
        (date(9999, 12, 31), [], 9999),
    ],
)
def test_implausible_year_is_rejected(pdscore, cell, flags, year):
    pl.DataFrame(build_loans(cell).to_dict("list")).write_parquet("in.parquet")
    assert f"is read as the year {year}," in train_on_dates(pdscore, "in.parquet", *flags)


def test_implausible_numeric_year_is_rejected(pdscore):
    assert "the year 1900," in train_on_dates(pdscore, write_loans("dta", 1900_01_01))


@pytest.mark.parametrize(("value", "year"), [(930705, "1993"), (50705, "2005")])
def test_six_digit_date_error_suggests_working_format(pdscore, value, year):
    path = write_loans("dta", value)
    assert "%y%m%d" in train_on_dates(pdscore, path)
    flags = "--date", "opened", "--date-format", "%y%m%d", "--horizon-months", 12
    loans = pl.read_csv("loans.csv").with_columns(opened=value + pl.int_range(pl.len()) % 20 * 1.0)
    loans.write_parquet("in.parquet")
    pdscore("train", "in.parquet", "--target", "y", *flags, "--as-of", f"{int(year) + 1}-12-31")
    assert f"{year}-07" in Store("models").load().provenance.model_dump_json()
