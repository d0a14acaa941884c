"""Read a file of outcome reports, for the ledger to store."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import polars as pl

from pdscore.scoring.outcomes import MAX_CORRECTION_NUMBER, Outcome, Reports
from pdscore.training.io.dates import parse_dates
from pdscore.training.io.names import find_matching_column
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.reading import read_table
from pdscore.training.io.table import Table
from pdscore.training.io.texts import parse_labels, parse_text

_OUTCOMES = get_args(Outcome)
_OUTCOME_ALIASES = {name: name for name in _OUTCOMES} | {"defaulted": "default"}
_ID_COLUMNS = ("decision_id", "application_id", "id")
_CORRECTION_FLAGS = dict.fromkeys(("true", "t", "yes", "y", "1"), 1) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), 0
)


class OutcomeFile(NamedTuple):
    reports: Reports
    table: Table
    """The source of `reports`, row for row, with its line numbers and notes."""


def read_outcome_file(
    path: Path,
    options: ReadOptions | None = None,
    *,
    id_column: str | None = None,
    outcome_column: str = "outcome",
    date_column: str = "date",
    caller_column: str | None = None,
) -> OutcomeFile:
    """Parse the reports in `path`. Raise `DataError` if any cell is invalid.

    `id_column` defaults to the first of decision_id, application_id and id that exists, and
    `caller_column` to caller, if it exists.
    """
    table = read_table(path, options or ReadOptions(), expect=[outcome_column, date_column])
    detected = filter(None, (find_matching_column(table.names, name) for name in _ID_COLUMNS))
    id_column = table.find(id_column or next(detected, "id"), "--id")
    outcome_column = table.find(outcome_column, "--outcome")
    date_column = table.find(date_column, "--date")

    ids = parse_text(table, id_column)
    labels = parse_labels(table, outcome_column).str.replace_all("[ -]", "_")
    outcomes = labels.replace_strict(
        _OUTCOME_ALIASES, default=None, return_dtype=pl.Enum(_OUTCOMES)
    )
    dates = parse_dates(table, date_column).dt.date()
    table.reject_cells(
        id_column, ids.str.contains("\x00").fill_null(True).to_numpy(), "is not an id"
    )
    hint = f"Use one of {', '.join(_OUTCOMES)}."
    table.reject_cells(outcome_column, outcomes.is_null().to_numpy(), "is not an outcome", hint)
    table.reject_cells(date_column, dates.is_null().to_numpy(), "is not a date")
    name = caller_column or find_matching_column(table.names, "caller")
    reports = Reports(
        ids.to_list(),
        np.array(_OUTCOMES, object)[outcomes.to_physical()],
        dates.to_numpy(),
        parse_text(table, table.find(name, "--caller-column")).to_list() if name else (),
        _read_correction_numbers(table).to_numpy(),
    )
    return OutcomeFile(reports, table)


def _read_correction_numbers(table: Table) -> pl.Series:
    """Return each row's `correction_number`, or 0 if the row is not marked as a correction."""

    def parse_column(name: str, values: Mapping[str, int], default: int, hint: str) -> pl.Series:
        column = find_matching_column(table.names, name)
        if column is None:
            return pl.repeat(default, table.frame.height, dtype=pl.Int64, eager=True)
        labels = parse_labels(table, column).fill_null(str(default))
        parsed = labels.replace_strict(values, default=None, return_dtype=pl.Int64)
        table.reject_cells(column, parsed.is_null().to_numpy(), f"is not a valid {name}", hint)
        return parsed

    numbers = {str(number): number for number in range(1, MAX_CORRECTION_NUMBER + 1)}
    flags = parse_column("correction", _CORRECTION_FLAGS, 0, "Use true, false or a blank.")
    hint = f"Use an integer from 1 to {MAX_CORRECTION_NUMBER}, or a blank."
    return flags * parse_column("correction_number", numbers, 1, hint)
