import hashlib

import numpy as np
import pandas as pd
import polars as pl
import pytest

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.fields import NumberField
from pdscore.training.data.loans import read_evaluation_loans, read_loans
from pdscore.training.settings import load_evaluation_settings, load_settings
from tests.training.datasets import build_frame, train_model

STATUSES = ["Charged Off", "Fully Paid", " charged  OFF", "Current", "Not Charged Off", "", None]


def build_loans(labels, columns=(), **settings):
    frame = pl.DataFrame({"Loan Status": labels, "x": range(len(labels)), **dict(columns)})
    return read_loans(frame, load_settings(None, target="loan_status", **settings))


@pytest.mark.parametrize(
    "labels",
    [[0, 1], [0.0, 1.0], [".00", "1.00"], ["0,0", "1,0"], [False, True], ["FALSE", "True"]],
)
def test_binary_labels_need_no_setting(labels):
    assert build_loans(labels).outcomes.defaults.tolist() == [False, True]


def test_unresolved_loans_are_dropped_and_counted():
    loans = build_loans(STATUSES, bad="charged off", good="Fully Paid")
    assert loans.outcomes.defaults.tolist() == [True, False, True]
    assert loans.table.get_cells("x").to_list() == [0, 1, 2]
    assert loans.notes[0] == "Left out 2 unresolved loans: Current (1), Not Charged Off (1)."


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (STATUSES, {"bad": "Charged Off"}, r"Off \(2\), Current \(1\), Fully Paid \(1\).*--good"),
        ([0, 1, 2], {"bad": 1}, "Give --good"),
        ([1, 2, 2], {}, r"Give --bad.*are 2 \(2\), 1 \(1\)"),
        (STATUSES, {"good": "Fully Paid"}, "Give --bad"),
        (STATUSES, {"bad": ["Charged Off", "Curent"]}, "label Curent. Did you mean Current"),
        (["Charged Off", "Paid", "Charged-Off."], {"bad": "Charged Off"}, "Row 2.*nearly a --bad"),
        (["", "NA"], {}, "blank in every row"),
        ([0, 1], {"bad": 1, "good": "1.0"}, "both --bad and --good"),
        ([0, 1], {"date": "xx"}, r"no column xx \(--date\). Did you mean x"),
    ],
)
def test_ambiguous_labels_and_columns_are_rejected(labels, settings, message):
    with pytest.raises((DataError, SettingsError), match=message):
        build_loans(labels, **settings)


def test_evaluation_table_may_omit_label():
    settings = load_settings(None, target="y", bad=["lost", "late"])
    frame = pl.DataFrame({"y": ["paid", "lost"], "x": [1, 2]})
    loans = read_evaluation_loans(frame, settings, [NumberField(name="x")])
    assert loans.outcomes.defaults.sum() == 1


def test_weights_dates_and_groups_are_parsed():
    columns = {
        "w": ["2", "0", "1.5", "1"],
        "d": ["Mar-2018", "Jan-2018", "Dec-2017", "Jan-2018"],
        "period": ["10", "1", "9", "-2"],
        "g": ["07", "x", "7", " 07"],
    }
    outcomes = build_loans([0, 1, 1, 0], columns, weight="W", date="d", group="g").outcomes
    assert outcomes.weights.tolist() == [2, 1.5, 1]
    assert (outcomes.dates - outcomes.dates.min()).tolist() == [90, 0, 31]
    assert outcomes.groups.tolist() == [0, 1, 0]
    assert build_loans([0, 1, 1, 0], columns, date="period").outcomes.dates.tolist() == [
        10,
        1,
        9,
        -2,
    ]


@pytest.mark.parametrize("role", ["weight", "date", "group"])
def test_missing_weight_date_or_group_is_rejected(role):
    with pytest.raises(DataError, match=r"Row 1 \(counting from 0\), column c: an empty cell"):
        build_loans([0, 1], {"c": [1, None]}, **{role: "c"})


def test_sha256_covers_file_bytes_or_frame_values(tmp_path):
    settings, columns = load_settings(None, target="y"), {"y": [0, 1], "x": ["a", None]}
    (tmp_path / "a.csv").write_bytes(b"y,x\n0,a\n1,\n")
    loans = read_loans(tmp_path / "a.csv", settings)
    assert (loans.name, loans.sha256) == ("a.csv", hashlib.sha256(b"y,x\n0,a\n1,\n").hexdigest())
    frames = pl.DataFrame(columns), pd.DataFrame(columns), pl.DataFrame(columns | {"x": ["a", "b"]})
    polars_hash, pandas_hash, changed_hash = (
        read_loans(frame, settings).sha256 for frame in frames
    )
    assert polars_hash == pandas_hash != changed_hash


def test_majority_default_label_is_noted():
    (note,) = build_loans([1, 1, 0]).notes
    assert "Most loans are counted as defaults: 1 (2)" in note
    assert build_loans([1, 1, 0], bad=1).notes == build_loans([1, 0, 0]).notes == ()


def test_numeric_names_and_labels_are_accepted():
    frame = pd.DataFrame([[0, 5, 6], [1, 7, 8]])
    options = {"bad": frame[0].max(), "good": frame[0].unique()[:1], "exclude": frame.columns[1:]}
    settings = load_settings(None, target=0, fields={1: {"reason_code": 14}}, **options)
    assert (settings.exclude, settings.fields["1"].reason_code) == (("1", "2"), "14")
    assert read_loans(frame, settings).outcomes.defaults.tolist() == [False, True]


def test_labels_match_exactly_and_blanks_are_dropped():
    loans = build_loans(
        [*STATUSES, "n/a"], bad="Charged Off", good=[STATUSES[i] for i in (1, 3, 4)]
    )
    assert loans.outcomes.defaults.tolist() == [True, False, True, False, False]
    assert loans.notes == ("Left out 3 loans with no label.",)


def test_single_remaining_label_is_inferred_as_good():
    assert build_loans(["a", "b", "c"], bad=["a", "b"]).outcomes.defaults.sum() == 2


def test_evaluation_table_needs_only_fields():
    roles = {"id": "i", "date": "d", "weight": "w", "default_date": "e", "as_of": "2020-01-01"}
    trained = load_settings(None, target="y", horizon_months=12, **roles).model_dump(mode="json")
    settings, fields = load_evaluation_settings(trained), [NumberField(name="x")]
    frame = pl.DataFrame({"y": [0, 1], "x": [1, 2], "d": ["2024-01-01", "2024-02-01"]})
    loans = read_evaluation_loans(frame, settings, fields)
    assert (loans.outcomes.defaults.tolist(), loans.timeline.is_calendar) == ([False, True], True)
    assert "weight column, w, is absent" in loans.notes[0]
    for applicants in (frame.select("x", w="x"), frame.with_columns(y=pl.lit(""))):
        loans = read_evaluation_loans(applicants, settings, fields, outcome_optional=True)
        assert (loans.labelled, len(loans.table)) == (False, 2)


def build_count_table(scores, loans_per_score):
    rates = np.geomspace(0.01, 0.12, scores)
    defaults = np.rint(loans_per_score * rates)
    columns = {"score": np.tile(np.arange(scores) * 1.5, 2), "y": np.repeat([1, 0], scores)}
    return pl.DataFrame({**columns, "loans": np.r_[defaults, loans_per_score - defaults]}), rates


@pytest.mark.parametrize(
    ("scores", "loans_per_score"),
    [(6, 4_000), pytest.param(100, 1_000_000, marks=pytest.mark.system)],
)
def test_count_table_reproduces_default_rates(scores, loans_per_score):
    table, rates = build_count_table(scores, loans_per_score)
    model = train_model(table.with_row_index("id"), weight="loans", holdout=0)
    assert model.predict_pd(table[:scores]) == pytest.approx(rates, rel=0.15)
    assert "read as counts" in model.artifact.provenance.notes[0]


def test_fractional_counts_require_weight_kind():
    table = build_count_table(50, 1_000)[0].with_columns(pl.col("loans") / 7)
    with pytest.raises(SettingsError, match="weight_kind"):
        train_model(table, weight="loans")
    for kind, expanded in (("counts", True), ("sampling", False)):
        loans = read_loans(table, load_settings(None, target="y", weight="loans", weight_kind=kind))
        assert loans.from_counts == expanded
        assert loans.outcomes.rate == pytest.approx(np.average(table["y"], weights=table["loans"]))


@pytest.mark.parametrize("levels", [2, 30, 300, 100_000])
def test_integer_sampling_weights_are_not_counts(levels):
    a, b = np.random.default_rng(0).integers(levels, size=(2, 3_000))
    frame = build_frame({"a": a, "b": b}, a / levels - 1).with_columns(w=50 - 49 * pl.col("y"))
    assert not read_loans(frame, load_settings(None, target="y", weight="w")).from_counts


def test_counts_are_detected_with_sparse_defaults():
    table = build_count_table(2_000, 6)[0].filter(pl.col("loans") > 0)
    assert read_loans(table, load_settings(None, target="y", weight="loans")).from_counts


@pytest.mark.parametrize("settings", [{}, {"exclude": "loans"}])
def test_count_table_without_weight_is_rejected(settings):
    with pytest.raises(DataError, match="Give `weight=` loans"):
        train_model(build_count_table(50, 1_000)[0], **settings)
