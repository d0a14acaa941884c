"""Read pricing terms from the columns of a table."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pdscore.scoring.model import Model
from pdscore.scoring.monthly_results import require_term_structure, validate_months
from pdscore.scoring.pricing import FRACTION_KEYS, MONTH_KEYS, parse_pricing
from pdscore.scoring.pricing_columns import PricingColumns
from pdscore.scoring.values import Floats
from pdscore.training.io.numbers import convert_to_numbers, holds_numbers
from pdscore.training.io.table import Table
from pdscore.training.io.terms import parse_terms


class TablePricing:
    """Pricing for a whole table: each term is one number for all rows, or the name of a column."""

    def __init__(self, terms: Mapping[str, float | str]) -> None:
        self._terms = terms = {key: term for key, term in terms.items() if term is not None}
        self._column_of = {name: term for name, term in terms.items() if isinstance(term, str)}
        self.columns = tuple(self._column_of.values())
        # 1 is a placeholder for each column, whose cells are validated row by row.
        self.constant = parse_pricing(
            {n: 1.0 if isinstance(x, str) else x for n, x in terms.items()}
        )

    @property
    def has_months(self) -> bool:
        """Whether the pricing states its own horizon or term."""
        return not self._terms.keys().isdisjoint(MONTH_KEYS)

    def validate(self, model: Model) -> None:
        """Raise SettingsError if `model` could price no row."""
        if "term_months" in self._terms:
            require_term_structure(model, "the cash flows of a loan")
        elif not isinstance(months := self._terms.get("horizon_months", ""), str):
            validate_months(model, [int(months)])

    def price(self, table: Table) -> PricingColumns:
        columns = {name: table.find(column, name) for name, column in self._column_of.items()}
        terms = {
            name: _read_term(table, name, columns[name])
            if name in columns
            else np.full(len(table), term, np.float64)
            for name, term in self._terms.items()
        }
        return PricingColumns.from_columns(terms, columns)


def _read_term(table: Table, term: str, column: str) -> Floats:
    """Parse `column`: 45% for a fraction, or $500 for an amount. The wrong unit gives NaN."""
    if term in MONTH_KEYS and not holds_numbers(table, column):
        return parse_terms(table, column)
    options = table.options.model_copy(update={"percent": "fraction"})
    numbers = convert_to_numbers(replace(table, options=options), column)
    values = numbers.values
    for unit, has_unit in numbers.units.items():
        if (unit == "%") != (term in FRACTION_KEYS):
            values = np.where(has_unit, np.nan, values)
    return values
