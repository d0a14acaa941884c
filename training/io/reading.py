"""Read a table, entirely or in batches, from a file of any supported format or from a frame."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, TextIO

import numpy as np
import polars as pl

from pdscore.scoring.errors import DataError
from pdscore.training.io import parquet
from pdscore.training.io.delimited import read_delimited
from pdscore.training.io.frames import Frame, read_frame
from pdscore.training.io.json_lines import read_json_lines
from pdscore.training.io.layout import reject_repeated_header
from pdscore.training.io.names import filter_matching_names
from pdscore.training.io.numbers import is_separator_ambiguous, parse_numbers
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.statistical import STATISTICAL_READERS, read_statistical
from pdscore.training.io.table import ColumnSelection, Table
from pdscore.training.io.texts import is_text
from pdscore.training.io.workbook import read_workbook

Source = str | os.PathLike[str] | Frame

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_WORKBOOKS = (".xlsx", ".xlsm")
_COMPRESSED: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_UNSUPPORTED_SUFFIXES = {
    "Save it as .xlsx or CSV first.": ".xls .xlsb .ods .numbers",
    "Unpack it first: the compressions read are .gz, .bz2, .xz and .zip.": (
        ".zst .7z .rar .tar .tgz .lz4 .snappy"
    ),
    "Save it as CSV or Parquet first.": (
        ".arff .rds .rda .rdata .mat .por .feather .arrow .ipc .avro .orc .h5 .hdf5 .npy .npz .pkl "
        ".pickle .joblib .db .sqlite .sqlite3 .duckdb .mdb .accdb .dbf .xml .html .htm .pdf .docx"
    ),
}
_CORRUPTION_ERRORS = (EOFError, NotImplementedError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def read_table(
    source: Source,
    options: ReadOptions | None = None,
    *,
    expect: Sequence[str] = (),
    text: Sequence[str] | None = None,
) -> Table:
    """Read all of `source`. The names in `expect` help to locate a header below a title.

    If `text` lists the columns that must stay text, any other column of unformatted numbers is
    stored as floats, in half the memory.
    """
    options, selection = options or ReadOptions(), ColumnSelection(tuple(expect), all_rows=True)
    if text is None or not isinstance(source, str | os.PathLike):
        return _concatenate_batches(list(read_batches(source, options, selection)))
    as_text: set[str] = set()
    while True:
        batches, as_floats = [], set[str]()
        selection.plain_numbers.clear()
        for batch in read_batches(source, options, selection):
            as_text.update(filter_matching_names(batch.names, text))
            batches.append(_parse_float_columns(batch, as_text, as_floats))
            if not options.missing:  # A marker such as 1e9 is matched as text.
                selection.plain_numbers.update(as_floats)
                selection.plain_numbers.difference_update(as_text)
        # Otherwise a column had its first non-numeric cell in a late batch: reread it as text.
        if not as_text & as_floats:
            return _concatenate_batches(batches)


def read_batches(
    source: Source, options: ReadOptions, selection: ColumnSelection, root: Path | None = None
) -> Iterator[Table]:
    """Yield at least one batch of bounded size. A frame or a sheet is a single batch.

    `root` is the Parquet directory that contains `source`, if any.
    """
    if not isinstance(source, str | os.PathLike):
        yield _nullify_missing_markers(read_frame(source, options, selection))
        return
    path = Path(source)
    try:
        for batch in _read_file(path, options, selection, root):
            reject_repeated_header(batch)
            yield _nullify_missing_markers(batch)
    except UnicodeError as error:
        raise DataError(f"Cannot read {path}. It is not {options.encoding} text.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (DataError, pl.exceptions.PolarsError, *_CORRUPTION_ERRORS) as error:
        raise DataError(f"Cannot read {path}. {get_first_line(error)}") from error


def get_first_line(error: BaseException) -> str:
    """Return the first line of `error`, omitting the query plans and hints that polars appends."""
    return str(error).partition("\n")[0]


def _read_file(
    path: Path, options: ReadOptions, selection: ColumnSelection, root: Path | None
) -> Iterator[Table]:
    suffix = path.suffix.lower()
    path.stat()  # An absent file is reported as that, whatever its format.
    if path.is_dir():
        yield from parquet.read_parquet(parquet.list_parquet_files(path), options, selection, path)
    elif not path.is_file():  # A pipe, which cannot be read twice.
        with tempfile.NamedTemporaryFile(suffix=suffix) as copy, path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
            copy.flush()
            yield from _read_file(Path(copy.name), options, selection, root)
    elif suffix in parquet.SUFFIXES:
        yield from parquet.read_parquet([path], options, selection, root)
    elif suffix in _WORKBOOKS:
        yield read_workbook(path, options, selection)
    elif suffix in STATISTICAL_READERS:
        yield read_statistical(path, options, selection)
    else:
        inner = _get_text_suffix(path)
        read = read_json_lines if inner in _JSON_LINES else read_delimited
        yield from read(partial(_open_text, path, options.encoding), options, selection)


def _get_text_suffix(path: Path) -> str:
    """Return the suffix of the text file `path`, ignoring any compression suffix."""
    name, suffix = path.name, path.suffix.lower()
    if suffix in _COMPRESSED:
        name = path.stem
    elif suffix == ".zip":
        name = _get_only_member(path)
    suffix = Path(name).suffix.lower()
    if suffix in (*parquet.SUFFIXES, *_WORKBOOKS, *STATISTICAL_READERS):
        raise DataError("Unpack it first: only text is read from a compressed file.")
    for hint, suffixes in _UNSUPPORTED_SUFFIXES.items():
        if suffix in suffixes.split():
            raise DataError(f"The {suffix} format is not supported. {hint}")
    return suffix


def _get_only_member(path: Path) -> str:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1 or archive.getinfo(names[0]).flag_bits & 1:
            raise DataError("A zip archive must hold one file, with no password. Unpack it first.")
    return names[0]


def _open_text(path: Path, encoding: str) -> TextIO:
    """Open `path`, preserving undecodable bytes so that the reader can report their line."""
    suffix = path.suffix.lower()
    stream: IO[bytes]
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            stream = archive.open(_get_only_member(path))
    else:
        stream = _COMPRESSED[suffix](path) if suffix in _COMPRESSED else path.open("rb")
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def _nullify_missing_markers(table: Table) -> Table:
    """Return `table` with null for each marker in `options.missing`."""
    if not table.options.missing:
        return table
    markers = [marker.strip().lower() for marker in table.options.missing]
    # Floats format infinities as inf and -inf, so those markers apply to float columns too.
    infinities = bool({"inf", "-inf"} & set(markers))
    names = [x.name for x in table.frame if is_text(x) or (infinities and x.dtype.is_float())]
    cells = pl.col(names)
    is_missing = cells.cast(pl.String).str.strip_chars().str.to_lowercase().is_in(markers)
    return replace(table, frame=table.frame.with_columns(pl.when(~is_missing).then(cells)))


def _parse_float_columns(table: Table, as_text: set[str], as_floats: set[str]) -> Table:
    """Parse unformatted numeric columns, and add each text column to `as_text` or `as_floats`.

    The columns are concatenated for parsing, so that a wide table costs no more than a long one.
    """
    columns = table.frame.to_dict()
    for name in as_floats & columns.keys():  # The reader parsed these, with null for a blank.
        if columns[name].dtype == pl.Float64 and columns[name].has_nulls():
            columns[name] = pl.Series(name, columns[name].to_numpy())
    names = [x for x, cells in columns.items() if cells.dtype == pl.String and x not in as_text]
    if not names:
        return replace(table, frame=pl.DataFrame(list(columns.values()))) if as_floats else table
    cells = pl.concat([columns[name] for name in names], rechunk=True)
    numbers = parse_numbers(cells, table.decimal or ".")
    needs_text = cells.str.contains(r"^\s*0\d")
    if table.decimal is None:
        needs_text |= is_separator_ambiguous(cells, ".,")
    text_masks = [needs_text.fill_null(False).to_numpy(), np.isinf(numbers.values)]
    shape = len(names), len(table)
    numeric_mask = ~np.logical_or.reduce([*text_masks, *numbers.units.values()]).reshape(shape).any(
        axis=1
    )
    for name, is_numeric, values in zip(
        names, numeric_mask, numbers.values.reshape(shape), strict=True
    ):
        (as_floats if is_numeric else as_text).add(name)
        if is_numeric:
            columns[name] = pl.Series(name, values)
    return replace(table, frame=pl.DataFrame(list(columns.values())))


def _concatenate_batches(batches: list[Table]) -> Table:
    if len(batches) == 1:
        return batches[0]
    frames = [batch.frame for batch in batches]
    has_same_schema = len({(*frame.columns, *frame.dtypes) for frame in frames}) == 1
    table = replace(
        batches[0],
        frame=pl.concat(frames, how="vertical" if has_same_schema else "diagonal_relaxed"),
        lines=np.concatenate([batch.lines for batch in batches]),
        # A Parquet part that holds no text is not given the data set's decimal mark.
        decimal=next((batch.decimal for batch in batches if batch.decimal != "."), "."),
        notes=tuple(note for batch in batches for note in batch.notes),
    )
    if len({batch.location for batch in batches}) > 1:
        return replace(table, lines=np.arange(len(table)) + 1, location="row {} of the data set")
    return table
