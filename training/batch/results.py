"""Converts result columns to frames, and processes chunks in a thread pool."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import polars as pl

from pdscore.scoring.results import Column, Columns, IntegerColumn, TextColumn
from pdscore.training.io.frames import MAX_SMALL_FRAME_ROWS, Frame

_Chunk = TypeVar("_Chunk")
_Result = TypeVar("_Result")

_MAX_THREADS = 8
"""Each thread holds a chunk in memory, and additional threads only contend for the GIL."""


def to_polars(results: Columns) -> pl.DataFrame:
    return pl.DataFrame([_to_polars_series(name, column) for name, column in results.items()])


def _to_polars_series(name: str, column: Column) -> pl.Series:
    if isinstance(column, IntegerColumn):
        if len(column.values) <= MAX_SMALL_FRAME_ROWS:  # `cast` has a high fixed overhead.
            return pl.Series(name, column.tolist(), pl.Int64)
        return pl.Series(name, column.values, nan_to_null=True).cast(pl.Int64)
    if not isinstance(column, TextColumn):
        return pl.Series(name, column, nan_to_null=True)
    if len(column.picks) <= MAX_SMALL_FRAME_ROWS:  # `gather` has a high fixed overhead.
        return pl.Series(name, column.tolist(), pl.String)
    return pl.Series(name, [*column.choices, None], pl.String).gather(column.picks)


def to_pandas(results: Columns, index: Any) -> Frame:
    columns = {name: _to_pandas_array(column) for name, column in results.items()}
    return import_module("pandas").DataFrame(columns, index=index, copy=False)


def _to_pandas_array(column: Column) -> Any:
    if isinstance(column, TextColumn):
        return _build_pandas_choices(column.choices).take(column.picks)
    if isinstance(column, IntegerColumn):
        is_null = np.isnan(column.values)
        values = np.where(is_null, 0, column.values).astype(np.int64)
        return import_module("pandas").arrays.IntegerArray(values, is_null)
    return column


@lru_cache(maxsize=64)
def _build_pandas_choices(choices: tuple[str, ...]) -> Any:
    """Return `choices` in pandas' string dtype, ending in a null. "" forces dtype inference."""
    return import_module("pandas").Series([*choices, "", None]).array


def map_in_threads(
    function: Callable[[_Chunk], _Result], chunks: Iterable[_Chunk]
) -> Iterator[_Result]:
    """Yield `function(chunk)` in order, consuming `chunks` lazily to bound memory."""
    thread_count = min(pl.thread_pool_size(), _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[_Result]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(function, chunk))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
