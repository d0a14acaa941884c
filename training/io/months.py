"""Read the periods for which a table's rows get cumulative probabilities."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from pdscore.scoring.errors import SettingsError
from pdscore.scoring.model import MAX_TERM_MONTHS, Model
from pdscore.scoring.monthly_results import MonthSelection, require_term_structure, validate_months
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.io.numbers import convert_to_numbers
from pdscore.training.io.table import Table

_RANGE_MESSAGE = f"must be a number of months from 0 to {MAX_TERM_MONTHS}"


class TableMonths:
    """Validated `months` and `months_on_book` for a whole table."""

    def __init__(
        self,
        model: Model,
        months: Iterable[int] | int | None,
        months_on_book: ArrayLike | None,
        row_count: int = 0,
    ) -> None:
        """Raise SettingsError if `model` cannot give these periods.

        Args:
            model: The model that scores the table.
            months: The length of each period. If None, the model's horizon.
            months_on_book: A column name, one number for all rows, or a number for each row.
            row_count: The number of rows, if `months_on_book` has a number for each.
        """
        if months_on_book is not None:
            require_term_structure(model, "a PD from months on book")
        months = model.horizon_months if months is None else months
        self.months = validate_months(model, months if isinstance(months, Iterable) else [months])
        self.columns = (months_on_book,) if isinstance(months_on_book, str) else ()
        has_values = months_on_book is not None and not self.columns
        self._values = _to_float_array(months_on_book, row_count) if has_values else None

    def select(self, table: Table, errors: dict[str, Bools]) -> MonthSelection:
        """Return the periods of `table`'s rows. Add the mask of invalid rows to `errors`."""
        label = "months_on_book"
        if self.columns:
            name = table.find(self.columns[0], label)
            numbers, label = convert_to_numbers(table, name), f"{label} (column {name})"
            has_unit = np.logical_or.reduce(list(numbers.units.values()))
            values = np.where(has_unit, np.nan, numbers.values)
        elif self._values is None:
            return MonthSelection(self.months)
        elif self._values.ndim:
            values = self._values[table.lines]
        else:
            values = np.full(len(table), self._values)
        is_valid = _is_in_range(values)
        errors[f"{label} {_RANGE_MESSAGE}"] = ~is_valid
        complete_months: Ints = np.where(is_valid, values, 0).astype(np.intp)
        return MonthSelection(self.months, complete_months)


def _to_float_array(months_on_book: ArrayLike | None, row_count: int) -> Floats:
    try:
        values = np.asarray(months_on_book, np.float64)
    except (TypeError, ValueError):
        raise SettingsError(
            "months_on_book must be a column name, a number, or a number for each row."
        ) from None
    if values.shape not in ((), (row_count,)):
        raise SettingsError(f"months_on_book has shape {values.shape}; expected ({row_count},).")
    if not values.ndim and not _is_in_range(values):
        raise SettingsError(f"months_on_book {_RANGE_MESSAGE}; got {months_on_book!r}.")
    return values


def _is_in_range(months: Floats) -> Bools:
    return (months >= 0) & (months <= MAX_TERM_MONTHS)
