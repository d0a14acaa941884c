"""No row of a Parquet directory is omitted silently."""

from pathlib import Path

import polars as pl
import pytest

from tests.models import generate_applications

ROWS = pl.DataFrame(generate_applications(10))


@pytest.mark.parametrize("name", ["000000_0", "a=1/2024_x.gz", "_batch=2/0.parquet"])
def test_partitions_are_read_regardless_of_name(pdscore, store, name):
    for path in ("0.parquet", name):
        ROWS.write_parquet(Path("in", path), mkdir=True)
    for sidecar in ("_SUCCESS", ".0.parquet.crc", "README.md"):
        Path("in", sidecar).write_text("no rows")
    assert pdscore("score", "in", "-o", "out.csv", "--store", store.path, "--json")["rows"] == 20


def test_symlinked_partition_is_read(pdscore, store):
    for path in ("in/0.parquet", "archive/0.parquet"):
        ROWS.write_parquet(path, mkdir=True)
    Path("in/year=2020").symlink_to("../archive")
    assert pdscore("score", "in", "-o", "out.csv", "--store", store.path, "--json")["rows"] == 20


@pytest.mark.parametrize("name", ["000001_0", "late.csv"])
def test_non_parquet_partition_is_rejected(pdscore, store, name):
    ROWS.write_parquet("in/0.parquet", mkdir=True)
    ROWS.write_csv(Path("in", name))
    message = pdscore("score", "in", "-o", "out.csv", "--store", store.path, code=1)
    assert f"{name} is not a Parquet file" in message
