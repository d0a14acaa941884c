"""Write a stream of frames as one CSV, TSV, JSON Lines or Parquet file."""

import queue
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

import polars as pl
from polars.io.plugins import register_io_source

from pdscore.scoring.errors import DataError
from pdscore.training.io.parquet import SUFFIXES
from pdscore.training.io.reading import get_first_line
from pdscore.training.io.texts import is_text

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
TABLE_SUFFIXES = (*_SEPARATORS, *SUFFIXES)
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_FORMULA = r"^\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|^[\t\r]"
_NUMBER = r"^[-+]?\d+(\.\d+)?$"


def write_frames(frames: Iterator[pl.DataFrame], path: Path, suffix: str) -> int:
    """Stream one or more frames in the format that `suffix` names, and return the row count."""
    first = next(frames)
    row_count = len(first)

    def conform_frame(frame: pl.DataFrame) -> pl.DataFrame:
        """Cast `frame` to the first schema, since files can differ in pass-through columns."""
        nonlocal row_count
        row_count += len(frame)
        return frame if frame.schema == first.schema else _cast_to_schema(frame, first)

    rest = map(conform_frame, frames)
    try:
        if separator := _SEPARATORS.get(suffix.lower()):
            _write_text(chain([first], rest), path, separator)
        elif suffix.lower() in JSON_LINES_SUFFIXES:
            with path.open("wb") as file:
                for frame in chain([first], rest):
                    frame.write_ndjson(file)
        else:
            _write_parquet(chain([first], rest), path, first.schema)
    except pl.exceptions.PolarsError as error:
        raise DataError(f"Cannot write the output: {get_first_line(error)}") from error
    return row_count


def _cast_to_schema(frame: pl.DataFrame, first: pl.DataFrame) -> pl.DataFrame:
    combined = pl.concat([first.clear(), frame], how="diagonal_relaxed")
    return combined.select(first.columns).cast(first.schema)


def _write_text(frames: Iterator[pl.DataFrame], path: Path, separator: str) -> None:
    """Write each of `frames` on a worker thread while this thread fetches the next."""

    def write_frame(frame: pl.DataFrame, header: bool) -> None:
        _escape_formulas(frame).write_csv(file, include_header=header, separator=separator)

    with path.open("wb") as file, ThreadPoolExecutor(1) as pool:
        future = pool.submit(write_frame, next(frames), True)
        for frame in frames:
            future.result()
            future = pool.submit(write_frame, frame, False)
        future.result()


def _write_parquet(frames: Iterator[pl.DataFrame], path: Path, schema: pl.Schema) -> None:
    """Write `frames` on a worker thread, so that this thread still receives signals."""
    frame_queue: queue.Queue[pl.DataFrame | None] = queue.Queue(1)

    def iter_queued_frames(*_: object) -> Iterator[pl.DataFrame]:
        while (frame := frame_queue.get()) is not None:
            yield frame

    def enqueue_frame(frame: pl.DataFrame | None) -> None:
        while not future.done():
            with suppress(queue.Full):
                frame_queue.put(frame, timeout=0.1)
                return

    with ThreadPoolExecutor(1) as pool:
        sink = register_io_source(iter_queued_frames, schema=schema).sink_parquet
        future = pool.submit(sink, path, compression="snappy")
        try:
            for frame in frames:
                enqueue_frame(frame)
                if future.done():
                    break
        finally:
            enqueue_frame(None)
            with suppress(queue.Full):  # The source of a writer that failed may still be waiting.
                frame_queue.put_nowait(None)
        future.result()


def _escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to any text in `frame` that a spreadsheet would run as a formula."""

    def escape_cells(cells: pl.Series) -> pl.Series:
        cells = cells.cast(pl.String)
        is_formula = cells.str.contains(_FORMULA)
        if not is_formula.any():
            return cells
        is_formula = (is_formula & ~cells.str.contains(_NUMBER)).fill_null(False)
        return ("'" + cells).zip_with(is_formula, cells).alias(cells.name)

    texts = [cells for cells in frame if is_text(cells) and cells.null_count() < len(cells)]
    frame = frame.with_columns(map(escape_cells, texts))
    return frame.rename(
        dict(zip(frame.columns, escape_cells(pl.Series(frame.columns)), strict=True))
    )
