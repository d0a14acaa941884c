"""Read CSV and other delimited text in chunks.

polars is fast, but it pads short rows and does not report line numbers. It therefore parses only
chunks with one complete row per line, and the `csv` module parses the others.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, TextIO

import numpy as np
import polars as pl

from pdscore.scoring.errors import DataError
from pdscore.scoring.values import Ints
from pdscore.training.io.layout import (
    FOOT_ROWS,
    HEAD_ROWS,
    describe_footer,
    find_footer,
    find_layout,
)
from pdscore.training.io.names import filter_matching_names, format_count
from pdscore.training.io.numbers import DECIMAL_ROWS, find_decimal
from pdscore.training.io.options import Mark, ReadOptions
from pdscore.training.io.table import ColumnSelection, Table

CHUNK_BYTES = 8_000_000
"""Characters read at a time, for up to `_BASE_COLUMN_COUNT` columns."""
MAX_ROW_LENGTH = 20_000_000
"""Characters in a row that spans lines. A longer one has a quote that was never closed."""

_BASE_COLUMN_COUNT = 500
"""Wider tables use larger chunks, because each column of each chunk has a fixed cost."""
_SEPARATORS = "\t;|,"


def read_delimited(
    open_text: Callable[[], TextIO], options: ReadOptions, selection: ColumnSelection
) -> Iterator[Table]:
    """Yield batches of rows, after a first pass that stops once the decimal mark is known."""
    with open_text() as file:
        decimal = _DelimitedFile(file, options, replace(selection, only=False)).find_decimal()
    with open_text() as file:
        yield from _DelimitedFile(file, options, selection).iter_tables(decimal)


def convert_to_utf8(text: str, first_line: int, options: ReadOptions) -> bytes:
    """Encode `text` as UTF-8, or raise DataError for the first line with an undecoded byte."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise DataError(
            f"Line {line} is not {options.encoding} text. Correct it, or give the file's "
            "--encoding, such as cp1252 (Excel on Windows) or utf-16."
        ) from None


class _DelimitedFile:
    """One pass over a file. Finding the header consumes the file's first lines."""

    def __init__(self, file: TextIO, options: ReadOptions, selection: ColumnSelection) -> None:
        csv.field_size_limit(2**31 - 1)  # polars has no limit, and the two parsers must agree.
        self._file, self._options = file, options
        head_rows = HEAD_ROWS + (options.header_row or 0)
        head = list(islice(file, head_rows + DECIMAL_ROWS))
        head[:1] = [line.removeprefix("\ufeff") for line in head[:1]]
        _reject_binary(head)
        convert_to_utf8("".join(head), 1, options)
        self._separator = options.separator or _find_separator(head[:head_rows])
        self._blank = f' \t\n"{self._separator}'
        reader = _create_csv_reader(head, self._separator)
        rows, ends = [], [0]
        for row in islice(reader, head_rows):
            rows.append([cell.strip() for cell in row])
            ends.append(reader.line_num)
        layout = find_layout(rows, selection.names, options.header_row)
        self._header, self._notes = layout.names, list(layout.notes)
        self._names, self._unread = selection.split(layout.names)
        index_by_name = {name: index for index, name in enumerate(layout.names)}
        self._column_indices = [index_by_name[name] for name in self._names]
        texts = set(filter_matching_names(self._names, selection.texts))
        self._numbers = set(filter_matching_names(self._names, selection.numbers)) - texts
        self._floats: set[str] = set()
        self._plain_numbers = selection.plain_numbers
        self._first_chunk = "".join(head[ends[layout.start] :])
        self._line = ends[layout.start] + 1
        self._unfinished_row = ""
        self._empty_rows = 0

    def find_decimal(self) -> Mark | None:
        commas_between = self._separator == ","
        signs = '."' if commas_between else '.",'

        def iter_frames() -> Iterator[pl.DataFrame]:
            rows = 0
            for chunk, is_last in self._iter_chunks():
                if rows < DECIMAL_ROWS or self._unfinished_row or any(x in chunk for x in signs):
                    frame, _ = self._parse_chunk(chunk, is_last)
                    rows += len(frame)
                    yield frame
                else:
                    self._line += chunk.count("\n")

        return find_decimal(iter_frames(), self._options, assume_point=commas_between)

    def iter_tables(self, decimal: Mark | None) -> Iterator[Table]:
        for chunk, is_last in self._iter_chunks():
            if decimal == "." and self._plain_numbers and not self._has_leading_zero(chunk):
                self._floats |= self._plain_numbers
            frame, lines = self._parse_chunk(chunk, is_last)
            if decimal == ".":
                # Parsing straight to floats halves the time, for columns that were numeric so far.
                self._floats = {
                    name for name in self._numbers if _is_castable_to_float(frame.get_column(name))
                }
            if is_last and self._empty_rows:
                self._notes.append(f"Skipped {format_count(self._empty_rows, 'empty row')}.")
            notes = tuple(self._notes) if is_last else ()
            yield Table(frame, lines, "line {}", self._options, decimal, notes, self._unread)

    def _has_leading_zero(self, chunk: str) -> bool:
        """Return whether a cell such as 007, which may be a code, could be in `chunk`."""
        text = f"\n{self._unfinished_row}{chunk}".encode(errors="replace")
        codes = np.frombuffer(text, np.uint8)
        starts_cell = (codes[:-2] <= ord('"')) | (codes[:-2] == ord(self._separator))
        return bool((starts_cell & (codes[1:-1] == ord("0")) & (codes[2:] - ord("0") < 10)).any())

    def _iter_chunks(self) -> Iterator[tuple[str, bool]]:
        """Yield chunks of complete lines, with an is-last flag. Any footer is in the last chunk."""
        size = CHUNK_BYTES * max(len(self._header), _BASE_COLUMN_COUNT) // _BASE_COLUMN_COUNT
        pending, following, line_count = self._first_chunk, [], 0
        while chunk := self._file.read(size) + self._file.readline():
            following.append(chunk)
            content = chunk.strip(self._blank)
            line_count += content.count("\n") + bool(content)
            if line_count > FOOT_ROWS:
                yield pending, False
                pending, following, line_count = "".join(following), [], 0
        yield pending + "".join(following), True

    def _parse_chunk(self, chunk: str, is_last: bool) -> tuple[pl.DataFrame, Ints]:
        chunk, self._unfinished_row = self._unfinished_row + chunk, ""
        if is_last:
            chunk = self._strip_footer(chunk.removesuffix("\x1a"))
        frame = self._parse_with_polars(chunk)
        if frame is None:
            return self._parse_with_csv(chunk, is_last)
        self._line += len(frame)
        return frame, np.arange(self._line - len(frame), self._line)

    def _strip_footer(self, chunk: str) -> str:
        """Return the last `chunk` without its footer and trailing blank lines."""
        end = chunk.find("\n", len(chunk.rstrip(self._blank))) + 1 or len(chunk)
        lines = chunk[:end].removesuffix("\n").rsplit("\n", FOOT_ROWS)[-FOOT_ROWS:]
        # A line with an odd number of quotes may be part of a cell, and so is no footer.
        rows = [["", "?"] if x.count('"') % 2 else self._split_line(x) for x in lines]
        footer = len(rows) - find_footer(rows, len(self._header))
        body = chunk[:end]
        if footer:
            body = body.removesuffix("\n").removesuffix("\n".join(lines[-footer:]))
            first = self._line + body.count("\n")
            self._notes.append(describe_footer("line", first, footer))
        self._empty_rows += chunk.count("\n", end)
        return body if body.endswith("\n") or not body else body + "\n"

    def _split_line(self, line: str) -> list[str]:
        return [cell.strip() for cell in next(_create_csv_reader([line], self._separator), [])]

    def _parse_with_polars(self, chunk: str) -> pl.DataFrame | None:
        content = convert_to_utf8(chunk, self._line, self._options)
        if not _is_regular(content, self._separator, len(self._header)):
            return None
        for floats in (self._floats, set()) if self._floats else (set(),):
            with suppress(pl.exceptions.PolarsError):
                frame = pl.read_csv(
                    content,
                    has_header=False,
                    separator=self._separator,
                    schema={x: pl.Float64 if x in floats else pl.String for x in self._header},
                    columns=self._column_indices if self._unread else None,
                    # Comparing cells with this doubles the time, and only a quoted "" needs it.
                    null_values="" if b'"' in content else None,
                )
                # polars parses "inf" as a float, but a column that has it is not plain numbers.
                if not any(frame[x].is_infinite().any() for x in floats & self._plain_numbers):
                    return frame
        return None

    def _parse_with_csv(self, chunk: str, is_last: bool) -> tuple[pl.DataFrame, Ints]:
        text = io.StringIO(chunk).readlines()
        reader = _create_csv_reader(text, self._separator, strict=True)
        width, first = len(self._header), self._line
        rows, lines = [], []
        try:
            for row in reader:
                if not "".join(row).strip():
                    self._empty_rows += 1
                elif len(row) == width:
                    rows.append(row)
                    lines.append(self._line)
                else:
                    raise DataError(
                        f"Line {self._line} has {format_count(len(row), 'cell')}, but the header "
                        "has "
                        f"{width}. Correct or remove the line, and quote any cell that holds the "
                        "separator; or give --separator or --header-row."
                    )
                self._line = first + reader.line_num
        except csv.Error as error:
            # A quoted cell may continue in the next chunk. A misplaced quote fails there too.
            self._unfinished_row = "".join(text[self._line - first :])
            if is_last or reader.line_num < len(text) or len(self._unfinished_row) > MAX_ROW_LENGTH:
                raise DataError(
                    f"Line {self._line} has a misplaced quote. A cell that starts with a quote "
                    "must end with one, and any quote within it must be doubled."
                ) from error
        columns = list(zip(*rows, strict=True)) or [()] * width
        named = zip(self._names, self._column_indices, strict=True)
        frame = pl.DataFrame([pl.Series(name, columns[index], pl.String) for name, index in named])
        return frame.select(pl.when(pl.all() != "").then(pl.all())), np.array(lines, np.intp)


def _reject_binary(head: list[str]) -> None:
    """Raise DataError for NUL bytes: UTF-16 has one in line 1, and binary formats have many."""
    if "\0" in "".join(head[:1]) or "".join(head[:10]).count("\0") > 10:
        raise DataError(
            "It is not text. If it is in a format that is not read, save it as CSV or Parquet; "
            "if it is UTF-16 text, give --encoding utf-16."
        )


def _create_csv_reader(lines: Iterable[str], separator: str, *, strict: bool = False) -> Any:
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_separator(head: list[str]) -> str:
    """Return the separator that splits the most lines of `head` into the same number of cells."""
    if head and (hint := re.fullmatch(r'"?sep=([!-~\t])"? *\n?', head[0])):
        return hint[1] if hint[1] != '"' else ","

    def count_consistent_rows(separator: str) -> int:
        widths = Counter(len(row) for row in _create_csv_reader(head, separator) if any(row))
        return max((count for width, count in widths.items() if width > 1), default=0)

    row_counts = {separator: count_consistent_rows(separator) for separator in _SEPARATORS}
    best = max(row_counts, key=row_counts.__getitem__)
    row_count = sum(any(row) for row in _create_csv_reader(head, best))
    # Spaces also occur within cells, so they must score higher, and split the first line too.
    is_space_separated = (
        count_consistent_rows(" ") > max(row_counts[best], 0.9 * row_count)
        and " " in head[0].strip()
    )
    return " " if is_space_separated else best


def _is_regular(content: bytes, separator: str, width: int) -> bool:
    """Return whether each line has `width` cells, is not blank, and is quoted regularly."""
    if separator == " " or not content or content.startswith(b"\xef\xbb\xbf"):
        return False
    escaped = rf"\x{ord(separator):02x}"
    cell = rf'(?:"(?:[^"\n]|"")*"|[^"\n{escaped}]*)'
    text = pl.Series([b"\n" + content]).cast(pl.String)
    if text.str.contains(rf'\n[\s"{escaped}]*\n')[0]:
        return False
    structural_bytes = f'{separator}\n"'.encode()
    outline = content.translate(None, bytes(set(range(256)) - set(structural_bytes)))
    if b'"' in outline:
        if not text.str.contains(rf"\A(?:{cell}[\n{escaped}])*\z")[0]:
            return False
        outline = re.sub(rb'"[^"]*"', b"", outline.replace(b'""', b""))
    row = f"{separator * (width - 1)}\n".encode()
    return outline == row * (len(outline) // len(row))


def _is_castable_to_float(cells: pl.Series) -> bool:
    return cells.cast(pl.Float64, strict=False).null_count() == cells.null_count()
