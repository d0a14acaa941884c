"""Scored files are private, and copy at most one id column."""

import os
import stat
from pathlib import Path

import polars as pl
import pytest

from pdscore.model_store.outputs import OutputKind, open_output_path
from tests.models import generate_applications


@pytest.fixture(autouse=True)
def permissive_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_scores_are_private_when_replacing_readable_file(pdscore, store, output):
    pl.DataFrame(generate_applications(5)).write_csv("in.csv")
    for _ in range(2):
        pdscore("score", "in.csv", "-o", output, "--store", store.path)
        assert get_mode(output) == 0o600
        Path(output).chmod(0o644)


def test_scored_directory_is_private_and_model_export_is_not(pdscore, store):
    pl.DataFrame(generate_applications(5)).write_parquet("in/0.parquet", mkdir=True)
    pdscore("score", "in", "-o", "out", "--store", store.path)
    pdscore("export", "--format", "csv", "--output", "terms.csv", "--store", store.path)
    paths = ["out", *Path("out").iterdir(), "terms.csv"]
    assert list(map(get_mode, paths)) == [0o700, 0o600, 0o644]


def test_output_is_private_before_first_write(tmp_path):
    with open_output_path(tmp_path / "rows.csv", OutputKind("rows")) as partial_path:
        assert get_mode(partial_path) == 0o600


@pytest.mark.parametrize(
    ("id_columns", "expected"),
    [
        pytest.param([], [], marks=pytest.mark.system),
        (["customer_id", "Contract No"], ["Contract No"]),
        pytest.param(["id", "loan_id"], ["loan_id"], marks=pytest.mark.system),
    ],
)
def test_at_most_one_id_column_is_copied(pdscore, id_columns, expected):
    loans = pl.read_csv("loans.csv")
    names = ["first_name", "phone_number", "national_id", *id_columns]
    identifiers = {name: pl.format(name[0] + "x{}", pl.int_range(pl.len())) for name in names}
    loans.with_columns(**identifiers).write_csv("in.csv")
    pdscore("train", "in.csv", "--target", "y", "--pairs", 0)
    pdscore("score", "in.csv", "-o", "out.csv")
    columns = pl.read_csv("out.csv").columns
    assert columns[: columns.index("pd")] == expected
