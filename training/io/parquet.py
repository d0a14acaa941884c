"""Read a Parquet file, or a directory of them, in batches."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import polars as pl
import polars.selectors as cs

from pdscore.scoring.errors import DataError
from pdscore.training.io.frames import detect_decimal_mark
from pdscore.training.io.names import build_column_names, filter_matching_names
from pdscore.training.io.options import Mark, ReadOptions
from pdscore.training.io.table import ColumnSelection, Table
from pdscore.training.io.texts import is_text

SUFFIXES = (".parquet", ".pq", ".parq")
_SIDECAR_NAME = re.compile(
    r"(?i)(readme|license|manifest|metadata|schema)(\.\w+)?|.*\.(crc|md)|thumbs\.db|desktop\.ini"
)
"""Files that accompany a data set and hold no rows."""
_CELLS_PER_BATCH = 2_000_000
_MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 5_000, 100_000
"""The maximum bounds the memory of a narrow table's results, which have many more columns."""
_TABLE_FORMATS = {
    "_delta_log": "a Delta Lake table",
    ".hoodie": "a Hudi table",
    "metadata/*.metadata.json*": "an Iceberg table",
    "snapshot/LATEST": "a Paimon table",
    "_spark_metadata": "the output of a Spark stream",
}
"""Each format's name, by the glob of the log that lists its current files."""


def list_parquet_files(directory: Path) -> list[Path]:
    """Return the Parquet files under `directory` in natural order, with part-10 after part-9."""

    def get_sort_key(path: Path) -> list[str]:
        return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), entry) for entry in path.parts]

    files = sorted(_list_data_files(directory), key=get_sort_key)
    parquet_paths = [path for path in files if _is_parquet(path)]
    if not parquet_paths:
        raise DataError(f"The directory {directory} holds no Parquet file.")
    _reject_table_formats(
        {parent for entry in parquet_paths for parent in entry.absolute().parents}
    )
    for path in sorted(set(files).difference(parquet_paths)):
        if path.stat().st_size and not _SIDECAR_NAME.fullmatch(path.name):
            raise DataError(
                f"{path} is not a Parquet file, so any rows in it would be omitted. "
                "Convert it, move it, or start its name with _ to skip it."
            )
    return parquet_paths


def _list_data_files(directory: Path) -> Iterator[Path]:
    """Yield files recursively, following links and skipping the names that Hive and Spark skip."""
    for path in directory.iterdir():
        is_partition = "=" in path.name and path.is_dir()
        if path.name.startswith(".") or (path.name.startswith("_") and not is_partition):
            continue
        yield from _list_data_files(path) if path.is_dir() else [path]


def _is_parquet(path: Path) -> bool:
    """Check the suffix, or else the magic number: Hive and Trino write parts with no suffix."""
    if path.suffix.lower() in SUFFIXES:
        return True
    if not path.stat().st_size:
        return False
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _reject_table_formats(directories: set[Path]) -> None:
    for directory in sorted(directories):
        for log, kind in _TABLE_FORMATS.items():
            if any(directory.glob(log)):
                raise DataError(
                    f"{directory} is {kind}, a table format that is not read: its Parquet files "
                    "can hold deleted and outdated rows. Export the table as plain Parquet or CSV."
                )


def read_parquet(
    paths: list[Path], options: ReadOptions, selection: ColumnSelection, root: Path | None = None
) -> Iterator[Table]:
    """Yield batches from `paths`. Hive partition directories under `root` become columns."""

    @cache
    def get_decimal_mark() -> Mark | None:
        all_paths = list_parquet_files(root) if root else paths
        texts = (
            _iter_batches(path, options, selection, root, only_text=True) for path in all_paths
        )
        return detect_decimal_mark(
            (batch.frame for batch in chain.from_iterable(texts)), options, selection
        )

    for path in paths:
        for batch in _iter_batches(path, options, selection, root):
            numbers = (
                filter_matching_names(batch.names, selection.numbers)
                if selection.only
                else batch.names
            )
            has_text = any(is_text(batch.get_cells(name)) for name in numbers)
            yield replace(batch, decimal=get_decimal_mark()) if has_text else batch


def _iter_batches(
    path: Path,
    options: ReadOptions,
    selection: ColumnSelection,
    root: Path | None,
    only_text: bool = False,
) -> Iterator[Table]:
    scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    location = "row {}"
    if root:
        location += " of " + str(path.relative_to(root)).replace("{", "{{").replace("}", "}}")
        for directory in path.relative_to(root).parts[:-1]:
            name, is_partition, value = map(unquote, directory.partition("="))
            if is_partition and name not in scan.collect_schema():
                cell = None if value == "__HIVE_DEFAULT_PARTITION__" else value
                scan = scan.with_columns(pl.lit(cell, pl.String).alias(name))
    schema = scan.collect_schema()
    index_by_name = {name: index for index, name in enumerate(build_column_names(schema.names()))}
    names, unread = selection.split(list(index_by_name))
    scan = scan.select(pl.nth(index_by_name[name]).alias(name) for name in names)
    row_count = scan.select(pl.len()).collect().item()
    batch_size = min(max(_CELLS_PER_BATCH // max(len(names), 1), _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)
    batch_size = max(batch_size, row_count * selection.all_rows)
    if only_text:
        scan = scan.select(pl.col(pl.String), cs.categorical(), cs.enum())
    # Slices, because polars' own batches are read far ahead, in memory that grows with the file.
    for start in range(0, max(row_count, 1), batch_size):
        frame = scan.slice(start, batch_size).collect()
        lines = np.arange(len(frame)) + start + 1
        yield Table(frame, lines, location, options, options.decimal or ".", unread=unread)
