"""Read JSON Lines in chunks. A key that is absent from a record is a missing value."""

import difflib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import msgspec
import numpy as np
import polars as pl

from pdscore.scoring.errors import DataError
from pdscore.training.io import delimited
from pdscore.training.io.frames import to_text_series
from pdscore.training.io.names import MAX_COLUMNS, build_column_names, normalize_column_name
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.table import ColumnSelection, Table, is_mostly_empty

# Numbers stay as they were written, so that they are typed as a CSV file's would be.
_DECODER = msgspec.json.Decoder(float_hook=str)
_LENIENT_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)
"""A slower decoder that accepts the non-standard NaN that Python writes."""

_Records = dict[int, dict[str, Any]]
"""JSON objects, by the number of their line."""


def read_json_lines(
    open_text: Callable[[], TextIO], options: ReadOptions, selection: ColumnSelection
) -> Iterator[Table]:
    """Yield batches of rows, after a first pass that collects the keys of every record."""
    keys = _find_keys(_iter_chunks(open_text, options), selection)
    key_of = dict(zip(build_column_names(keys), keys, strict=True))
    names, unread = selection.split(list(key_of))
    selected_keys = [key_of[name] for name in names]
    for records in _iter_chunks(open_text, options):
        rows = [tuple(map(record.get, selected_keys)) for record in records.values()]
        cells = list(zip(*rows, strict=True)) or [()] * len(names)
        columns = dict(zip(names, map(to_text_series, cells), strict=True))
        lines = np.array(list(records), np.intp)
        yield Table(pl.DataFrame(columns), lines, "line {}", options, unread=unread)


def _iter_chunks(open_text: Callable[[], TextIO], options: ReadOptions) -> Iterator[_Records]:
    first = 1
    with open_text() as file:
        while lines := file.readlines(delimited.CHUNK_BYTES):
            delimited.convert_to_utf8("".join(lines), first, options)
            numbered = enumerate((line.strip().removeprefix("\ufeff") for line in lines), first)
            yield {
                line_number: _parse_record(line, line_number)
                for line_number, line in numbered
                if line
            }
            first += len(lines)


def _parse_record(line: str, line_number: int) -> dict[str, Any]:
    try:
        try:
            record = _DECODER.decode(line)
        except msgspec.DecodeError:
            record = _LENIENT_DECODER.decode(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        is_array = line.startswith("[")
        hint = " Write each record on a line of its own, with no [ ] around them." * is_array
        raise DataError(f"Line {line_number} is not one JSON object, as JSON Lines needs.{hint}")
    return record


def _find_keys(chunks: Iterator[_Records], selection: ColumnSelection) -> list[str]:
    """Return every key in `chunks`, in order of appearance."""
    keys: dict[str, str] = {}
    first_lines: dict[str, int] = {}
    # A misspelt key would be read as an unused column, and its field as missing. It is detected
    # as a key that is similar to a selected name and never occurs in a record with that name.
    similar_names: dict[str, str] = {}
    row_count = value_count = 0
    for records in chunks:
        for line_number, record in records.items():
            for key in () if record.keys() <= first_lines.keys() else record:
                if (first := keys.setdefault(normalize_column_name(key), key)) != key:
                    raise DataError(f"Line {line_number} spells the key {first} as {key}.")
                if len(keys) > MAX_COLUMNS:
                    raise DataError(
                        f"By line {line_number} it has over {MAX_COLUMNS:,} different keys."
                    )
                if first_lines.setdefault(key, line_number) == line_number and selection.only:
                    similar_names.update(
                        (key, name) for name in _find_similar_names(key, selection)
                    )
            for key in similar_names.keys() & record.keys():
                if keys.get(normalize_column_name(similar_names[key])) in record:
                    del similar_names[key]
            row_count, value_count = row_count + 1, value_count + len(record)
    if not keys:
        raise DataError("It is empty.")
    for key, name in similar_names.items():
        if normalize_column_name(name) in keys:
            line = first_lines[key]
            raise DataError(
                f"Line {line} has {key} but no {name}. Correct it, or add {name}: null."
            )
    if not selection.only and is_mostly_empty(row_count * len(keys), value_count):
        raise DataError(f"Its records share too few of their {len(keys):,} keys to make a table.")
    return list(keys.values())


def _find_similar_names(key: str, selection: ColumnSelection) -> list[str]:
    if normalize_column_name(key) in map(
        normalize_column_name, (*selection.names, *selection.unused)
    ):
        return []
    # Numbered columns, such as late_30 and late_60, are intentionally similar.
    candidates = [x for x in selection.names if re.findall(r"\d+", x) == re.findall(r"\d+", key)]
    return difflib.get_close_matches(key, candidates, 1, 0.85)
