"""Encodes an in-memory frame for a model, in chunks."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import TypeVar

import numpy as np
import polars as pl

from pdscore.scoring.scorer import Scorer
from pdscore.scoring.values import Bools, Floats
from pdscore.training.batch.results import map_in_threads
from pdscore.training.io.coding import encode_table, find_field_columns, iter_chunks, select_columns
from pdscore.training.io.frames import FRAME_LOCATION, Frame, extract_small_frame
from pdscore.training.io.months import TableMonths
from pdscore.training.io.names import build_column_names
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.pricing import TablePricing
from pdscore.training.io.reading import read_batches
from pdscore.training.io.table import Table

_Result = TypeVar("_Result")
_ChunkFunction = Callable[[Table, Floats, dict[str, Bools]], _Result]
"""A function of a table chunk, its coded values, and a row mask for each parsing error."""

NO_COLUMNS = pl.DataFrame()


class FrameEncoder:
    def __init__(self, scorer: Scorer, options: ReadOptions) -> None:
        self._scorer, self._fields, self._options = scorer, scorer.model.fields, options

    def map_chunks(
        self,
        process_chunk: _ChunkFunction[_Result],
        frame: Frame,
        pricing: TablePricing | None = None,
        months: TableMonths | None = None,
    ) -> list[_Result]:
        """Apply `process_chunk` to each chunk of `frame`, in threads, and in order of rows."""
        fields, options = self._fields, self._options
        columns = (*(pricing.columns if pricing else ()), *(months.columns if months else ()))
        coded = None if columns else self._encode_small_frame(frame)
        if coded is not None:
            table = Table(NO_COLUMNS, np.arange(len(frame)), FRAME_LOCATION, options)
            return [process_chunk(table, coded, {})]

        def encode_and_process(chunk: Table) -> _Result:
            errors: dict[str, Bools] = {}
            return process_chunk(chunk, encode_table(chunk, fields, errors), errors)

        batches = read_batches(frame, options, select_columns(fields, columns))
        chunks = iter_chunks(batches, len(fields) + (len(months.months) if months else 0))
        return list(map_in_threads(encode_and_process, chunks))

    def _encode_small_frame(self, frame: Frame) -> Floats | None:
        """Encode a small `frame` cell by cell, which is much faster than by column.

        Return None if `frame` is too long or has cells that need parsing, such as "$5".
        """
        small_frame, scorer = extract_small_frame(frame, self._has_categories), self._scorer
        if small_frame is None or not set(self._options.missing).issubset(self._fields[0].missing):
            return None
        labels, rows = small_frame
        field_columns = zip(self._fields, _find_column_indices(labels, scorer.names), strict=True)
        coded = np.array(
            [field.encode(row[index]) for field, index in field_columns for row in rows]
        )
        coded = coded.reshape(-1, len(rows))
        return None if (coded == self._invalid_type_codes).any() else coded

    @cached_property
    def _has_categories(self) -> bool:
        return any(field.kind == "category" for field in self._fields)

    @cached_property
    def _invalid_type_codes(self) -> Floats:
        """Each field's code for a value of the wrong type."""
        return np.array([[field.encode(object())] for field in self._fields])


@lru_cache(maxsize=16)
def _find_column_indices(labels: tuple[object, ...], fields: tuple[str, ...]) -> list[int]:
    """Return the index in `labels` of each field's column."""
    names = build_column_names(labels)
    return list(map(names.index, find_field_columns(names, fields)))
