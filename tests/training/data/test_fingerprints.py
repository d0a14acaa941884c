import numpy as np
import polars as pl
import pytest

from pdscore.model_store.provenance import TrainedRows
from pdscore.training.data.fingerprints import build_row_record, recognise_rows
from pdscore.training.io.coding import encode_table
from pdscore.training.io.reading import read_table
from tests.training.datasets import build_frame, generate_loans, train_model


def match_training_rows(model, source):
    table = read_table(source)
    return recognise_rows(model.artifact.trained_rows, encode_table(table, model.fields), table)


def shuffle_rows(frame):
    return frame.sample(fraction=1, shuffle=True, seed=0)


@pytest.mark.system
def test_training_rows_match_in_any_format(tmp_path):
    frame = generate_loans(3_000).with_row_index("when")
    frame[:2_000].write_csv(tmp_path / "first.csv")
    model = train_model(
        tmp_path / "first.csv",
        date="when",
        pairs=0,
        max_fields=5,
        include=["income", "utilisation", "loan_amount"],
    )
    longer = shuffle_rows(frame)
    narrow = longer.select(field.name for field in model.fields)
    longer.with_columns(extra=1).write_parquet(tmp_path / "a.parquet")
    narrow.cast({pl.Float64: pl.Float32}).write_parquet(tmp_path / "b.parquet")
    narrow.rename(str.upper).write_csv(tmp_path / "c.csv", separator=";", decimal_comma=True)
    longer.write_excel(tmp_path / "d.xlsx")
    for name in ("a.parquet", "b.parquet", "c.csv", "d.xlsx"):
        assert (
            match_training_rows(model, tmp_path / name).tolist()
            == (longer["when"] < 1_600).to_list()
        )


def generate_coarse_loans(levels):
    rng = np.random.default_rng(0)
    a, b = rng.integers(levels, size=(2, 2_000))
    frame = build_frame({"a": a / 2, "b": b / 2, "noise": rng.random(2_000)}, 3 * (a - b) / levels)
    return frame.with_columns(id=pl.int_range(2_000) + 10**9)


def test_collisions_are_resolved_by_id_or_other_inputs():
    frame = generate_coarse_loans(3)
    model = train_model(frame[:1_000], holdout=0, max_fields=2, pairs=0)
    shuffled = shuffle_rows(frame)
    expected = (shuffled["id"] < 10**9 + 1_000).to_list()
    renumbered = shuffled.with_columns(id=pl.int_range(2_000))
    revised = shuffled.with_columns(pl.col("noise") + 1)
    for table in (
        revised,
        shuffled,
        shuffled.drop("id"),
        shuffled.drop("noise"),
        shuffled.cast(pl.String),
        renumbered,
    ):
        assert match_training_rows(model, table).tolist() == expected
    assert match_training_rows(model, shuffled.select("a", "b")) is None


def test_colliding_row_counts_as_training_row():
    frame = generate_coarse_loans(100).drop("noise")
    model = train_model(frame[:1_000], holdout=0, pairs=0)
    renumbered = frame.with_columns(pl.col("id").reverse())
    matches = match_training_rows(model, renumbered)
    assert matches[:1_000].all()
    assert 0 < matches[1_000:].mean() < 0.2


def test_records_combine_and_no_records_returns_none():
    coded = np.random.default_rng(0).normal(size=(3, 300))
    records = (build_row_record(coded[:, :100]), build_row_record(coded[:, 100:200]))
    assert recognise_rows(TrainedRows(records=records), coded).tolist() == [1] * 200 + [0] * 100
    assert recognise_rows(TrainedRows(), coded) is None


def test_record_is_compact_with_few_false_matches():
    coded = np.random.default_rng(0).normal(size=(2, 400_000))
    trained = TrainedRows(records=(build_row_record(coded[:, :200_000]),))
    assert len(trained.model_dump_json()) < 5 * 200_000
    matches = recognise_rows(trained, coded)
    assert matches[:200_000].all()
    assert matches[200_000:].sum() == pytest.approx(0, abs=3)


def test_hash_format_is_stable():
    """The record is of the rows (1.5, 2), (null, 3) and (0, 1e300)."""
    hashes = {
        "columns": (),
        "modulus": 3145728,
        "lookalike_share": 0.0,
        "packed": "eAFjOml2eZIOrxwDEAAAGPYCvg==",
    }
    stored = TrainedRows(records=[{"salt": 93334703379896, "hashes": [hashes]}])
    rows = np.array([[-0.0, 1.5, -np.nan, 1.5], [1e300, 2, 3, 3]])
    assert recognise_rows(stored, rows).tolist() == [True, True, True, False]


@pytest.mark.parametrize("levels", [2, 3, 10])
def test_renumbered_ids_do_not_hide_training_rows(levels):
    frame = generate_coarse_loans(levels).drop("noise")
    model = train_model(frame[:1_000], holdout=0, pairs=0, include=["a", "b"])
    assert match_training_rows(model, shuffle_rows(frame).with_columns(frame["id"])) is None
    assert match_training_rows(model, frame).tolist() == [True] * 1_000 + [False] * 1_000
    assert not match_training_rows(model, frame[1_000:]).any()
