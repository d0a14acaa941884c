"""Test parsing of single cells as numbers and dates."""

from datetime import datetime
from math import inf, nan

import numpy as np
import polars as pl
import pytest

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.fields import NumberField
from pdscore.training.io.coding import encode_table
from pdscore.training.io.dates import parse_dates
from pdscore.training.io.numbers import convert_to_numbers
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.reading import read_table
from pdscore.training.settings import load_settings


def build_column(*cells, **options):
    return read_table(pl.DataFrame({"x": cells}), ReadOptions(**options))


@pytest.mark.parametrize(
    ("decimal", "expected"),
    [
        (".", {"2e+05": 2e5, ".00": 0, " +7 ": 7, "1,234": 1234, "12,34,567.5": 1234567.5}),
        (".", {"1'234.5": 1234.5, "−3": -3, "-$5": -5, "US$ 5": 5, "5 EUR": 5, "83.70%": 83.7}),
        (",", {"1.234": 1234, "1,234": 1.234, "1 234,5 €": 1234.5, "12,5 %": 12.5, "2e+05": 2e5}),
        (".", dict.fromkeys(["", " ", "?", "NA", "n/a", "#N/A", "NaN", "null", "-", "."], nan)),
        (
            ".",
            dict.fromkeys(
                ["12,5", "1,23,4", "0,123", "5O0", "1.2.3", "#DIV/0!", "$", "1e999"], inf
            ),
        ),
        (".", dict.fromkeys(["about 5", "5-10", "1 2", "--5", "(-5)", "5%%", "true", "1$5"], inf)),
        (",", dict.fromkeys(["12.5", "0.123", "1,234.5", "1,2,3"], inf)),
    ],
)
def test_formatted_numbers_are_parsed(decimal, expected):
    values = convert_to_numbers(build_column(*expected, decimal=decimal), "x").values
    np.testing.assert_array_equal(values, list(expected.values()))


def test_ambiguous_number_requires_evidence_or_option(tmp_path):
    def read_numbers(content, options=None):
        (tmp_path / "a.csv").write_text(content)
        return convert_to_numbers(read_table(tmp_path / "a.csv", options), "x").values.tolist()

    for content in ("x;y\n52.000;1\n", "x;y\n52,000;1\n", 'x,y\n"52,000",1\n'):
        with pytest.raises(DataError, match=r'Line 2, column x: "52.000" could.*--decimal'):
            read_numbers(content)
    assert read_numbers("x;y\n52.000;0,5\n") == read_numbers('x,y\n"52,000",0.5\n') == [52000]
    assert read_numbers("x;y\n52.000;0.5\n") == read_numbers("x,y\n52.000,1\n") == [52]
    assert read_numbers("x;y\n52.000;1\n", ReadOptions(decimal=",")) == [52000]
    trained = ReadOptions().merge_training_options(
        {"reading": {"decimal": ",", "encoding": "utf-16"}}
    )
    assert read_numbers("x;y\n52.000;1\n", trained) == [52000]
    assert read_numbers("x,y\n52.000,0.5\n", trained) == [52]


def test_percent_sign_is_consistent_with_training():
    def encode_cells(unit, *cells, **options):
        return encode_table(build_column(*cells, **options), [NumberField(name="x", unit=unit)])[
            0
        ].tolist()

    assert encode_cells("%", "83.70%", "83.7", "$83.7") == [83.7, 83.7, inf]
    assert encode_cells("$", "$5", "5", "€5") == [5, 5, inf]
    with pytest.raises(DataError, match="--percent points"):
        encode_cells(None, "83.70%")
    assert encode_cells(None, "83.70%", "0.5", "0.6") == [inf, 0.5, 0.6]
    assert encode_cells(None, "83.70%", percent="points") == [83.7]
    assert encode_cells(None, "83.70%", "1.1%", percent="fraction") == [0.837, 0.011]


def test_boolean_is_not_numeric():
    assert convert_to_numbers(build_column(True, False), "x").values.tolist() == [inf, inf]


@pytest.mark.parametrize(
    "cell",
    [
        *("2024-01-31", "2024/1/31", "31/01/2024", "1/31/2024", "31.01.24", "20240131", "45322"),
        *("31 Jan 2024", "31JAN2024", "31-Jan-24", "January 31, 2024", "2024-01-31 00:00:00"),
        *("2024-01-31T02:00:00+02:00", "1/31/2024 12:00 AM", "31JAN2024:00:00:00", 45322.0),
    ],
)
def test_date_formats_are_parsed(cell):
    assert parse_dates(build_column(cell, None), "x").to_list() == [datetime(2024, 1, 31), None]


@pytest.mark.parametrize("cell", ["Apr-2024", "April 2024", "2024-04", "04/2024", "2024Q2"])
def test_months_and_quarters_parse_to_first_day(cell):
    assert parse_dates(build_column(cell), "x").to_list() == [datetime(2024, 4, 1)]


def test_ambiguous_day_month_order_is_rejected():
    with pytest.raises(DataError, match=r"day or the month first.*--date-format"):
        parse_dates(build_column("01/02/2024", "03/03/2024"), "x")
    with pytest.raises(DataError, match="is not a date"):
        parse_dates(build_column("13/02/2024", "02/13/2024"), "x")
    assert parse_dates(build_column("01/02/2024", "13/02/2024"), "x")[0] == datetime(2024, 2, 1)
    assert parse_dates(build_column("01/02/2024", date_format="%m/%d/%Y"), "x")[0] == datetime(
        2024, 1, 2
    )


@pytest.mark.parametrize(
    ("reading", "message"),
    [
        ({"encoding": "klingon"}, "not an encoding"),
        ({"separator": "::"}, "one ASCII character"),
        ({"missing": ["-999"]}, "special"),
        ({"decimals": ","}, "Did you mean decimal"),
    ],
)
def test_invalid_read_options_are_rejected(reading, message):
    with pytest.raises(SettingsError, match=message):
        load_settings(None, target="y", reading=reading)


@pytest.mark.parametrize("cells", [("1.5", "inf", "-inf"), (1.5, inf, -inf)])
def test_infinity_can_be_missing_marker(cells):
    numbers = convert_to_numbers(build_column(*cells, missing=["inf"]), "x")
    np.testing.assert_array_equal(numbers.values, [1.5, nan, -inf])
