"""A parsed table, with the source location of each row."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from pdscore.scoring.errors import DataError
from pdscore.scoring.values import Bools, Ints
from pdscore.training.io.codebook import CodedColumn
from pdscore.training.io.names import filter_matching_names, find_column
from pdscore.training.io.options import Mark, ReadOptions


@dataclass(frozen=True)
class ColumnSelection:
    """The columns that a caller expects, known before the table is read."""

    names: tuple[str, ...] = ()
    """The expected columns, which identify the header row."""
    only: bool = False
    """Whether to read only the columns in `names`."""
    numbers: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()
    """Columns to keep as text, even if they are also in `numbers`."""
    unused: tuple[str, ...] = ()
    """Optional columns, which are not treated as misspellings of `names`."""
    all_rows: bool = False
    """Whether the caller holds all rows in memory, so that batching has no benefit."""
    plain_numbers: set[str] = field(default_factory=set)
    """The columns that have held only unformatted numbers, which the caller updates per batch."""

    def split(self, columns: list[str]) -> tuple[list[str], tuple[str, ...]]:
        """Split `columns` into those to read (at least one) and those to skip."""
        selected = (
            (filter_matching_names(columns, self.names) or columns[:1]) if self.only else columns
        )
        selected_set = set(selected)
        return selected, tuple(name for name in columns if name not in selected_set)


@dataclass(frozen=True)
class Table:
    frame: pl.DataFrame
    """Cells of text files are text; other sources keep their types."""
    lines: Ints
    location: str
    """The format string for an element of `lines`, such as "line {}"."""
    options: ReadOptions = field(default_factory=ReadOptions)
    decimal: Mark | None = "."
    """The decimal mark. None if the source shows none, and has cells such as 1,234."""
    notes: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()
    """The source's other columns, for messages that suggest a name."""
    from_workbook: bool = False
    coded_columns: Mapping[str, CodedColumn] = field(default_factory=dict)
    """The whole file's columns that have value labels or user-defined missing values."""
    allows_serial_dates: bool = True
    """False for SAS, Stata and SPSS, whose day numbers do not use the spreadsheet epoch."""

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def names(self) -> list[str]:
        return self.frame.columns

    def find(self, name: str, role: str = "") -> str:
        """Return the column that matches `name`, or raise DataError that suggests the closest."""
        if name in self._name_set:
            return name
        return find_column([*self.names, *self.unread], name, role)

    @cached_property
    def _name_set(self) -> frozenset[str]:
        return frozenset(self.names)

    def get_cells(self, name: str) -> pl.Series:
        return self.frame.get_column(name)

    def get_coded_column(self, name: str) -> CodedColumn | None:
        """Return this table's rows of `coded_columns[name]`, or None if there is no such entry."""
        column = self.coded_columns.get(name)
        return column.select_rows(self.lines - 1) if column else None

    def fill_missing_levels(self, cells: pl.Series) -> pl.Series:
        """Return a category's `cells`, with a level for each user-defined missing value."""
        column = self.get_coded_column(cells.name)
        return column.fill_missing_levels(cells) if column else cells

    def describe_row(self, row: int) -> str:
        return self.location.format(self.lines[row])

    def filter(self, mask: Bools) -> "Table":
        if mask.all():
            return self
        # A lone column is filtered without a query plan, which would cost more than the work.
        is_single_column = self.frame.width == 1
        frame = (
            self.frame.to_series().filter(mask).to_frame()
            if is_single_column
            else self.frame.filter(mask)
        )
        return replace(self, frame=frame, lines=self.lines[mask])

    def append(self, other: "Table") -> "Table":
        """Return these rows and then those of `other`, which must come from the same source."""
        frame = pl.concat([self.frame, other.frame], rechunk=True)
        return replace(self, frame=frame, lines=np.r_[self.lines, other.lines])

    def split_rows(self, max_rows: int) -> list["Table"]:
        """Split the table into at least one chunk of at most `max_rows` rows, in order."""
        return [
            replace(
                self,
                frame=self.frame.slice(start, max_rows),
                lines=self.lines[start : start + max_rows],
                notes=() if start else self.notes,
            )
            for start in range(0, max(len(self), 1), max_rows)
        ]

    def select_column(self, name: str) -> "Table":
        return replace(self, frame=self.get_cells(name).to_frame())

    def reject_cells(self, name: str, is_invalid: Bools, cause: str, hint: str = "") -> None:
        """Raise DataError for the first cell of column `name` that `is_invalid` marks, if any."""
        rows = np.flatnonzero(is_invalid)
        if len(rows):
            value = self.get_cells(name)[int(rows[0])]
            text = f"{value:.15g}" if isinstance(value, float) else str(value)[:60]
            cell = "an empty cell" if value is None else f'"{text}"'
            suffix = f" (and {len(rows) - 1:,} more in this column)" if len(rows) > 1 else ""
            location = self.describe_row(rows[0])
            location = location[0].upper() + location[1:]
            message = f"{location}, column {name}: {cell} {cause}{suffix}. {hint}"
            raise DataError(message.rstrip())


def is_mostly_empty(cell_count: float, value_count: int) -> bool:
    """Return whether `cell_count` cells would use excessive memory for `value_count` values."""
    return cell_count > 200_000 + 100 * value_count
