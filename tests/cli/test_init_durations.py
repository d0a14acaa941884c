"""`pdscore init` finds the columns and labels for training on durations."""

from datetime import date

import polars as pl
import pytest

from pdscore.training import synthetic_book, train
from pdscore.training.settings import load_settings

AS_OF = date(2025, 12, 31)
STATUS, MONTHS, START = pl.col("status"), pl.col("months_observed"), pl.col("applied_on")
END_DATE = pl.when(STATUS != "open").then(START.dt.offset_by(pl.format("{}mo", MONTHS)))


@pytest.fixture(scope="module")
def loans():
    return synthetic_book(2_000, fields=3, durations=True).frame.drop("application_id")


@pytest.fixture
def run_init(pdscore):
    """A function that runs `init` on a frame, and returns the settings and the printed text."""

    def run(frame, *flags):
        frame.write_csv("in.csv")
        output = pdscore("init", "in.csv", "--target", "status", *flags)
        return load_settings("pdscore.toml"), output

    return run


def get_columns(settings):
    return settings.date, settings.duration, settings.end_date, settings.term


def test_duration_is_chosen_and_end_date_excluded(run_init, loans):
    settings, output = run_init(loans.with_columns(end_date=END_DATE))
    assert get_columns(settings) == ("applied_on", "months_observed", None, "term_months")
    assert (settings.bad, settings.prepaid) == (("default",), ("prepaid",))
    assert (set(settings.good), settings.exclude) == ({"open", "matured"}, ("end_date",))
    assert "Durations come from months_observed" in output
    assert train("in.csv", config="pdscore.toml", pairs=0).artifact.model.term_structure


def test_columns_with_unknown_names_are_found_by_values(run_init, loans):
    names = {"applied_on": "a", "months_observed": "b", "term_months": "c"}
    settings, _ = run_init(loans.with_columns(z=END_DATE).rename(names))
    assert (get_columns(settings), settings.exclude) == (("a", "b", None, "c"), ("z",))


def test_german_names_and_labels_give_durations_from_dates(run_init, loans):
    labels = {
        "default": "Ausfall",
        "prepaid": "vorzeitig getilgt",
        "matured": "getilgt",
        "open": "laufend",
    }
    frame = loans.select(
        "income",
        STATUS.replace(labels),
        Enddatum=END_DATE,
        Auszahlung=START,
        Laufzeit=pl.format("{} Monate", "term_months"),
    )
    settings, _ = run_init(frame)
    assert get_columns(settings) == ("Auszahlung", None, "Enddatum", "Laufzeit")
    assert (settings.bad, settings.prepaid) == (("Ausfall",), ("vorzeitig getilgt",))
    assert settings.as_of == frame["Enddatum"].max()
    assert train("in.csv", config="pdscore.toml", pairs=0).artifact.model.term_structure


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"months_observed": "duration"}, (None, "duration", None, "term_months")),
        ({"term_months": "duration"}, (None, "months_observed", None, "duration")),
        ({"term_months": "term_years"}, (None, "months_observed", None, None)),
    ],
)
def test_ambiguous_names_are_resolved_without_dates(run_init, loans, names, expected):
    assert get_columns(run_init(loans.drop("applied_on").rename(names))[0]) == expected


@pytest.mark.parametrize(
    ("column", "note"),
    [
        (START.dt.offset_by(pl.format("{}mo", 6)).alias("end_date"), "scheduled maturities"),
        (((AS_OF - START).dt.total_days() // 30.44).alias("mob"), "does not stop at a default"),
    ],
    ids=["scheduled end date", "age at extraction"],
)
def test_misleading_column_gives_no_durations(run_init, loans, column, note):
    frame = loans.with_columns(column).drop("months_observed")
    settings, output = run_init(frame, "--good", "matured", "--good", "prepaid")
    assert not settings.has_durations
    assert note in output


@pytest.mark.parametrize(("flags", "expected"), [((), None), (("--duration", "mob"), "mob")])
def test_loan_age_without_open_labels_needs_flag(run_init, loans, flags, expected):
    frame = loans.with_columns(STATUS == "default").rename({"months_observed": "mob"})
    assert run_init(frame, *flags)[0].duration == expected


def test_unknown_label_is_not_left_out_silently(pdscore, loans):
    loans.with_columns(STATUS.replace("matured", "sold")).write_csv("in.csv")
    assert "Give --good" in pdscore("init", "in.csv", "--target", "status", code=1)


def test_invalid_duration_is_reported_by_line(pdscore, loans):
    loans.with_columns(loans["months_observed"].clone().scatter(3, -2)).write_csv("in.csv")
    output = pdscore("init", "in.csv", "--target", "status", code=1)
    assert 'Line 5, column months_observed: "-2" is a negative duration' in output


@pytest.mark.system
@pytest.mark.parametrize("lender", ["lendingclub", "bondora"])
def test_unedited_config_trains_on_public_durations(pdscore, public_data, lender):
    data = public_data / f"{lender}_durations.parquet"
    pdscore("init", data, "--target", "status")
    expected = ("origination_date", "months_observed", None, "term_months")
    assert get_columns(load_settings("pdscore.toml")) == expected
    model = train(data, config="pdscore.toml", pairs=0)
    assert all(check.passed for check in model.metrics.checks)


def test_copy_of_duration_is_no_field_even_if_allowed(run_init, loans):
    run_init(loans.with_columns(x=MONTHS * 30))
    model = train("in.csv", config="pdscore.toml", allow="x", pairs=0)
    assert model.kept_out["x"] == "reveals how long the loan lasted"


def test_fit_only_rows_need_no_dates_or_durations(run_init, loans):
    inferred = loans.filter(STATUS != "open")[:400].with_columns(
        pl.col("income") + 1, months_observed=None, applied_on=None, inferred=True
    )
    frame = pl.concat([loans.with_columns(inferred=False), inferred], how="vertical_relaxed")
    settings, _ = run_init(frame, "--fit-only", "inferred")
    assert get_columns(settings) == ("applied_on", "months_observed", None, "term_months")
    assert (settings.fit_only, "inferred" in settings.fields) == ("inferred", False)
