import numpy as np
import pandas as pd
import polars as pl
import pytest

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.fields import UNSEEN
from pdscore.training.data.loans import read_loans
from pdscore.training.data.screening import screen_columns
from pdscore.training.data.split import hold_out
from pdscore.training.data.synthetic import synthetic_book
from pdscore.training.settings import load_settings

ROW_COUNT = 500
HELD_OUT = np.arange(ROW_COUNT) % 5 == 4
RNG = np.random.default_rng(0)
SECOND_RNG = np.random.default_rng(1)
AMOUNTS = RNG.lognormal(10, 1, ROW_COUNT).round(2)


def repeat_values(*values):
    return [values[row % len(values)] for row in range(ROW_COUNT)]


@pytest.fixture
def run_screening(tmp_path):
    """Return a function that screens columns and one numeric field, through a CSV file."""

    def run(columns, **options):
        frame = pl.DataFrame(
            {"y": repeat_values(0, 0, 1), "plain": AMOUNTS, **columns}, strict=False
        )
        frame.write_csv(tmp_path / "loans.csv")
        settings = load_settings(None, target="y", **options)
        return screen_columns(read_loans(tmp_path / "loans.csv", settings), HELD_OUT, settings)

    return run


EXCLUDED_COLUMNS = {
    "blank": ([None] * ROW_COUNT, "empty"),
    "unknown": (repeat_values("NA", None), "empty"),
    "policy": (repeat_values(1), "constant"),
    "plan": (repeat_values("n", "N "), "constant"),
    "SK_CURR": (range(1000, 1000 + ROW_COUNT), "an identifier"),
    "customerId": (repeat_values(*range(50)), "an identifier"),
    "deal_no": (RNG.choice(10**9, ROW_COUNT, replace=False), "an identifier"),
    "code": ([f"L-{row}" for row in range(ROW_COUNT)], "an identifier"),
    "issued": (repeat_values("Jan-2018", "Feb-2018"), "a date"),
    "opened": (repeat_values(20240131, 20231201), "a date"),
    "applied_on": (repeat_values(45322, 45400), "a date"),
    "memo": ([f"wants a loan for item {row}" for row in range(ROW_COUNT)], "free text"),
    "personal_status_sex": (repeat_values("a", "b"), "its name says sex"),
    "applicantRace1": (repeat_values(1, 2), "its name says race"),
    "Religion": (repeat_values(1, 2), "its name says religion"),
    "country of birth": (repeat_values(1, 2), "its name says nationality"),
    "MARRIAGE": (repeat_values(1, 2), "its name says marital status"),
    "v7": (repeat_values("Female", "Male", None), "its values say sex"),
    "household": (repeat_values("Single", "Married", "Other"), "its values say marital status"),
    "AGE": (repeat_values(1, 2), "its name says age"),
    "person_age": (repeat_values(25, 40), "its name says age"),
    "CustAge": (repeat_values(25, 40), "its name says age"),
    "age_band": (repeat_values("18-25", "26+"), "its name says age"),
    "demo_age_v2": (repeat_values(25, 40), "its name says age"),
    "borrower_age_at_loan": (repeat_values(25, 40), "its name says age"),
    "DAYS_BIRTH": (repeat_values(-9_000, -15_000), "its name says date of birth"),
    "YOB": (repeat_values(19, 60), "its name says date of birth"),
    "dateofbirth": (repeat_values(1961, 1980), "its name says date of birth"),
    "has_disability": (repeat_values(0, 1), "its name says disability"),
    "isPregnant": (repeat_values(0, 1), "its name says pregnancy"),
    "public_assistance_income": (repeat_values(0, 300), "its name says public assistance"),
    "receives_benefits": (repeat_values(0, 1), "its name says public assistance"),
    "hispanic_or_latino": (repeat_values(0, 1), "its name says ethnicity"),
    "ZIP3": (repeat_values(100, 941), "its name says postcode"),
    "Postal Code": (repeat_values("N1", "SW9"), "its name says postcode"),
    "systemloanid": (301_950_000 + RNG.choice(50_000, ROW_COUNT, replace=False), "an identifier"),
    "agreement": (RNG.integers(4 * 10**9, 5 * 10**9, ROW_COUNT), "an identifier"),
    "payment_ref": (RNG.choice(10**6, ROW_COUNT, replace=False), "an identifier"),
    "facilityno": (np.arange(ROW_COUNT) // 3 + 50_000, "an identifier"),
    "age_in_days": (repeat_values(9_000, 15_000), "its name says age"),
    "token": (RNG.integers(2**62, size=ROW_COUNT), "an identifier"),
    "serial": (np.cumsum(RNG.integers(1, 900, ROW_COUNT)), "an identifier"),
    "zip_at_application": (repeat_values(100, 941), "its name says postcode"),
    "billingpostcode": (repeat_values("N1", "SW9"), "its name says postcode"),
    "years_old": (repeat_values(25, 40), "its name says age"),
    "is_elderly": (repeat_values(0, 1), "its name says age"),
    "gendercode": (repeat_values(0, 1), "its name says sex"),
    "benefit_income": (repeat_values(0, 300), "its name says public assistance"),
    "LoanNr_ChkDgt": (SECOND_RNG.integers(10**9, 10**10, ROW_COUNT), "an identifier"),
    "Account #": (SECOND_RNG.choice(10**6, ROW_COUNT, replace=False), "an identifier"),
    "folio": (7_000 + RNG.choice(10 * ROW_COUNT, ROW_COUNT, replace=False), "an identifier"),
}


def test_excluded_columns_have_reasons_and_can_be_restored(run_screening):
    columns = {name: cells for name, (cells, _) in EXCLUDED_COLUMNS.items()}
    result = run_screening(columns)
    assert result.kept_out == {name: reason for name, (_, reason) in EXCLUDED_COLUMNS.items()}
    assert [field.name for field in result.training.fields] == ["plain"]
    restored = run_screening(columns, include=[name.upper() for name in columns])
    assert restored.kept_out == {"blank": "empty", "unknown": "empty"}
    assert run_screening(columns, allow=list(columns)).kept_out.keys() == {*list(columns)[:4]}


def test_similar_columns_are_not_excluded(run_screening):
    columns = {
        "Middlesex": repeat_values(0, 1),
        "trace_count": repeat_values(0, 1, 2),
        "paid": repeat_values(0, 1),
        "balance_in_cents": RNG.choice(10**7, ROW_COUNT, replace=False),
        "flag_or_blank": repeat_values(1, None),
        "dealer": [f"Dealer {n}" for n in RNG.integers(150, size=ROW_COUNT)],
        "months": repeat_values("1-2", "3-6", "7-12"),
        **{f"{thing}_age": repeat_values(20, 45, 70) for thing in ("account", "vehicle", "credit")},
        "age_of_oldest_trade": repeat_values(20, 45, 70),
        "age_months": repeat_values(2, 45, 70),
        "minority_interest": repeat_values(0, 45, 70),
        "CLAGE": repeat_values(20, 45, 70),
        "mortgage": repeat_values(0, 1),
        "average_balance": repeat_values(20, 45, 70),
        "customer_months_on_book": RNG.integers(240, size=ROW_COUNT),
        "years_at_postcode": repeat_values(1, 5),
        "autopay_disabled": repeat_values(0, 1),
        "loannumber": repeat_values(1, 2, 3),
        "bureau_score": RNG.integers(300, 850, ROW_COUNT),
        "amountpaid": RNG.choice(10**6, ROW_COUNT, replace=False),
        "turnover": RNG.integers(10**6, 9 * 10**6, ROW_COUNT),
        "postal_savings_balance": repeat_values(0, 45, 70),
        "pay_frequency": repeat_values("M", "F"),
        "job_age": repeat_values(20, 45, 70),
        "employee_number": SECOND_RNG.lognormal(4, 1.5, ROW_COUNT).round(),
        "collateral": SECOND_RNG.integers(10**7, 9 * 10**7, ROW_COUNT),
        "loan": SECOND_RNG.lognormal(12, 0.6, ROW_COUNT).round(),
        "x9": RNG.lognormal(13, 1, ROW_COUNT).round(),
    }
    assert run_screening(columns).kept_out == {}


def test_high_cardinality_category_is_accepted():
    rng = np.random.default_rng(0)
    dealers = [f"D{n}" for n in rng.integers(1_000, size=4_000)]
    frame = pl.DataFrame({"y": rng.integers(2, size=4_000), "dealer_id": dealers})
    settings = load_settings(None, target="y")
    (field,) = screen_columns(
        read_loans(frame, settings), np.zeros(4_000, bool), settings
    ).training.fields
    assert len(field.levels) > 950


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        (repeat_values("rent", "Own", " RENT", "rent", "own ", "Own", None), ("Own", "rent")),
        (repeat_values("NA", "EU", "None"), ("EU", "NA", "None")),
        (repeat_values("01", "1", "2", "1.0", "A", "B"), ("01", "1", "2", "A", "B")),
        (repeat_values("01001", "20095", "00501"), ("00501", "01001", "20095")),
        (repeat_values("0", "1", "2", "3+"), ("0", "1", "2", "3+")),
        (repeat_values("TRUE", "False"), ("false", "true")),
    ],
)
def test_levels_are_normalized(run_screening, cells, levels):
    assert run_screening({"x": cells}).training.fields[1].levels == levels


def test_ambiguous_levels_are_noted(run_screening):
    notes = run_screening({"x": repeat_values("car", "car.", "n/a", "A+", "A-", "A")}).notes
    assert notes == (
        '"n/a" is a level of x. If it means missing, give --missing "n/a".',
        'In x, these are separate levels: "car" and "car.". If they are one, merge them.',
    )


@pytest.mark.parametrize("row", [0, 4], ids=["training", "held out"])
@pytest.mark.parametrize("values", [AMOUNTS, repeat_values(0, 1, 2)], ids=["amounts", "counts"])
def test_typo_in_numeric_column_is_rejected(run_screening, row, values):
    cells = [str(x) for x in values]
    cells[row] = "1O"
    with pytest.raises(DataError, match=rf'Line {row + 2}, column x: "1O" is not a.*"category"'):
        run_screening({"x": cells})
    assert (
        run_screening({"x": cells}, reading={"missing": ["1O"]}).training.fields[1].kind == "number"
    )


def test_single_leading_zero_stays_numeric(run_screening):
    assert (
        run_screening({"x": ["05", *repeat_values("5", "120")[1:]]}).training.fields[1].kind
        == "number"
    )


def test_units_are_detected_and_must_agree(run_screening):
    result = run_screening(
        {"used": repeat_values("83.70%", "0", "9%"), "fee": repeat_values("$5", "$1,200.50")}
    )
    assert [field.unit for field in result.training.fields] == [None, "%", "$"]
    assert result.training.coded[1:, :2].tolist() == [[83.7, 0], [5, 1200.5]]
    with pytest.raises(DataError, match=r"percent sign.*--percent"):
        run_screening({"used": repeat_values("83.70%", "9%", "0.5")})
    with pytest.raises(DataError, match=r"is in €, where other cells are in \$"):
        run_screening({"fee": repeat_values("$5", "$6", "€5")})
    mixed = run_screening(
        {"used": repeat_values("83.70%", "0.5")}, reading={"percent": "fraction"}
    ).training
    assert (mixed.fields[1].unit, mixed.coded[1, :2].tolist()) == (None, [0.837, 0.5])


def test_field_settings_are_applied(run_screening):
    late = {"special": [-9], "minimum": 0, "direction": "increasing", "reason_code": "L1"}
    columns = {"Times Late": repeat_values(-9, 0, 3), "rate": repeat_values("1.50", "2")}
    fields = {"times_late": late, "RATE": {"type": "category", "reason_text": "Rate"}}
    _, times, rate = run_screening(columns, fields=fields).training.fields
    assert (times.special, times.minimum, times.direction) == ((-9,), 0, "increasing")
    assert (times.reason_code, rate.levels, rate.reason_text) == ("L1", ("1.5", "2"), "Rate")
    with pytest.raises(
        DataError, match=r'Line 2, column Times Late: "-9" is below the minimum of 0'
    ):
        run_screening(columns, fields={"times_late": {"minimum": 0}})
    with pytest.raises(DataError, match=r"no column rat .*Did you mean rate"):
        run_screening(columns, fields={"rat": {}})


def test_role_columns_are_excluded(run_screening):
    columns = dict.fromkeys("abcdef", repeat_values(1, 2, 3))
    roles = {"id": "a", "date": "b", "group": "c", "weight": "d", "exclude": "e", "audit": "f"}
    assert run_screening(columns, **roles).kept_out.keys() == columns.keys()
    with pytest.raises(SettingsError, match=r"f is in `include`.*audit"):
        run_screening(columns, **roles, include="f")
    with pytest.raises(DataError, match=r"No column can be a field.*plain \(excluded\)"):
        run_screening({}, exclude="plain")


def test_held_out_rows_do_not_affect_screening(run_screening):
    columns = {
        "home": repeat_values("own", "rent"),
        "same": repeat_values(1),
        "blank": [None] * ROW_COUNT,
    }
    columns |= {"fee": repeat_values("5", "6", "NA")}
    changes = {"home": "OWN", "same": 2, "blank": "x", "fee": "$07"}
    changed = {
        name: [
            changes[name] if is_held_out else x
            for x, is_held_out in zip(cells, HELD_OUT, strict=True)
        ]
        for name, cells in columns.items()
    }
    changed["home"][4] = "boat"
    before, after = run_screening(columns), run_screening(changed)
    assert (before.training.fields, before.kept_out) == (after.training.fields, after.kept_out)
    np.testing.assert_array_equal(before.training.coded, after.training.coded)
    assert after.held_out.coded[1, :2].tolist() == [UNSEEN, 0]


def test_pandas_extension_dtypes_are_screened():
    frame = pd.DataFrame(
        {
            "y": repeat_values(0, 1),
            "band": pd.cut(repeat_values(1, 7), [0, 5, 10]),
            "month": pd.period_range("2000-01", periods=ROW_COUNT, freq="M"),
            "sparse": pd.arrays.SparseArray(repeat_values(0.0, 1.5)),
            "objects": np.array(repeat_values(0.1 + 0.2, None), object),
            "flag": pd.array(repeat_values(True, None), "boolean"),
        }
    )
    settings = load_settings(None, target="y")
    result = screen_columns(read_loans(frame, settings), HELD_OUT, settings)
    assert result.kept_out == {"month": "a date"}
    assert result.training.fields[0].levels == ("(0, 5]", "(5, 10]")
    expected = [[0, 1], [0, 1.5], [0.1 + 0.2, np.nan], [0, np.nan]]
    np.testing.assert_array_equal(result.training.coded[:, :2], expected)


def test_all_formats_give_equal_datasets(tmp_path):
    frame = synthetic_book(400).frame
    settings = load_settings(None, target="defaulted", date="applied_on")

    def build_dataset(source):
        loans = read_loans(source, settings)
        return screen_columns(loans, hold_out(loans.outcomes, 0.2, 0), settings).training

    frame.write_csv(tmp_path / "a.csv")
    frame.write_csv(tmp_path / "b.csv", separator=";", decimal_comma=True, date_format="%d.%m.%Y")
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_ndjson(tmp_path / "a.jsonl")
    frame.write_excel(tmp_path / "a.xlsx")
    expected = build_dataset(frame)
    for actual in map(build_dataset, tmp_path.iterdir()):
        assert actual.fields == expected.fields
        np.testing.assert_array_equal(actual.coded, expected.coded)


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("taiwan.csv", {"target": "default.payment.next.month"}, (30_000, 6_636, 19, 1)),
        ("taiwan_two_headers.csv", {"target": "DEFAULT"}, (2_000, 434, 19, 1)),
        ("german.csv", {"target": "credit_risk", "bad": 2}, (1_000, 300, 5, 12)),
        ("south_german.asc", {"target": "credit_risk", "bad": 0}, (1_000, 300, 8, 9)),
        ("hmeq.csv", {"target": "BAD"}, (5_960, 1_189, 10, 2)),
        ("polish.csv", {"target": "class"}, (5_910, 410, 64, 0)),
        ("thomas.csv", {"target": "BAD"}, (1_225, 323, 11, 2)),
        ("lendingclub.csv", {"target": "loan_status", "bad": "Charged Off"}, (39_786, 5_670, 9, 5)),
        (
            "mortgage_panel.csv.gz",
            {"target": "default_time", "date": "time", "group": "id"},
            (62_178, 1_525, 24, 1),
        ),
    ],
)
def test_public_files_need_no_preprocessing(public_data, name, options, counts):
    settings = load_settings(None, **options)
    loans = read_loans(public_data / name, settings)
    kinds = [
        f.kind
        for f in screen_columns(loans, hold_out(loans.outcomes, 0.2, 0), settings).training.fields
    ]
    actual = (
        len(loans.table),
        loans.outcomes.defaults.sum(),
        *map(kinds.count, ("number", "category")),
    )
    assert actual == counts


def test_error_lists_all_non_numeric_values(run_screening):
    columns = {
        "a": repeat_values(*map(str, range(40)), "New", "LT 1"),
        "b": repeat_values(*map(str, range(40)), "x"),
    }
    with pytest.raises(DataError, match=r"(?s)Line 42, column a.*a: New, LT 1.*b: x"):
        run_screening(columns)


def test_declared_order_matches_normalized_levels(run_screening):
    declared = {"order": ["LOW", "never seen", "mid", "High"], "direction": "increasing"}
    field = run_screening(
        {"x": repeat_values("high", "low", "Mid")}, fields={"x": declared}
    ).training.fields[1]
    assert (field.order, field.direction) == (("low", "Mid", "high"), "increasing")


def test_declared_age_column_is_excluded(run_screening):
    assert list(run_screening({"X5": repeat_values(25, 40)}, age="x5").kept_out) == ["X5"]
