"""Validates and prices many applications' terms as columns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Self

import numpy as np

from pdscore.scoring.pricing import (
    FRACTION_KEYS,
    MONTH_KEYS,
    PRICING_BOUNDS,
    ZERO_COSTS_MESSAGE,
    Pricing,
    PricingInput,
    Terms,
    drop_null_keys,
    find_kind,
    get_kind,
)
from pdscore.scoring.values import Bools, Floats


@dataclass(slots=True)
class PricingColumns:
    """The validated pricing of many applications."""

    groups: list[tuple[type[Pricing], dict[str, Floats]]]
    """Each kind in use, with its terms. They are NaN in invalid rows and other groups' rows."""
    errors: dict[str, Bools] = field(default_factory=dict)
    """From `from_columns`: the rows that each error message applies to."""
    invalid_rows: list[int] = field(default_factory=list)
    """From `from_rows`: the indexes of the invalid pricings."""

    @classmethod
    def from_columns(cls, terms: Mapping[str, Floats], labels: Mapping[str, str]) -> Self:
        """Validate one kind's `terms`. Error messages name the table columns in `labels`."""
        kind, errors, checked = get_kind(terms), {}, {}
        for key, values in terms.items():
            minimum, maximum = PRICING_BOUNDS[key]
            is_valid = (values >= minimum) & (values <= maximum)
            label = f"{key} (column {labels[key]})" if key in labels else key
            unit = "a share" if key in FRACTION_KEYS else "an amount"
            if key in MONTH_KEYS:
                is_valid &= values == np.floor(values)
                unit = "a whole number"
            errors[f"{label} must be {unit} from {minimum:g} to {maximum:g}"] = ~is_valid
            checked[key] = np.where(is_valid, values, np.nan)
        if costs := kind.compute_costs(checked):
            errors[ZERO_COSTS_MESSAGE] = (costs[0] == 0) & (costs[1] == 0)
        is_invalid = np.logical_or.reduce(list(errors.values()))
        for values in checked.values():
            values[is_invalid] = np.nan
        return cls([(kind, checked)], errors)

    @classmethod
    def from_rows(cls, rows: Sequence[Terms | None]) -> Self:
        """Validate each application's own terms, which may be of any kind or None."""
        result = cls([])
        for keys, indexes in _group_by_keys(rows).items():
            if not (kind := find_kind(keys)):
                result.invalid_rows += indexes
                continue
            group_rows: Any = rows if len(indexes) == len(rows) else [rows[i] for i in indexes]
            values = [list(map(itemgetter(key), group_rows)) for key in keys]
            table = np.array(values, np.float64)
            if len(indexes) < len(rows):
                table, group_table = np.full((len(keys), len(rows)), np.nan), table
                table[:, indexes] = group_table
            columns = dict(zip(keys, table, strict=True))
            if not _is_valid_group(kind, columns, values):
                ((_, columns),) = cls.from_columns(columns, {}).groups
                result.invalid_rows += [i for i in indexes if np.isnan(columns[keys[0]][i])]
            result.groups.append((kind, columns))
        return result

    def compute_columns(self, scored: PricingInput) -> dict[str, Floats]:
        """Return the decision columns of all groups, with NaN where a column does not apply."""
        if len(self.groups) == 1:
            kind, terms = self.groups[0]
            return kind.compute_columns(terms, scored)
        merged = {key: np.full(len(scored.scores.pd), np.nan) for key in ("pd", "threshold")}
        for kind, terms in self.groups:
            columns = kind.compute_columns(terms, scored)
            in_group = ~np.isnan(columns["threshold"])
            for name, values in columns.items():
                merged[name] = np.where(in_group, values, merged.get(name, np.nan))
        return merged


def _group_by_keys(rows: Sequence[Any]) -> dict[tuple[str, ...], list[int]]:
    """Return the indexes of the `rows` that have each tuple of keys, ignoring null keys."""
    groups = defaultdict(list)
    for index, terms in enumerate(rows):
        if terms is not None:
            groups[tuple(drop_null_keys(terms) if None in terms.values() else terms)].append(index)
    return groups


def _is_valid_group(
    kind: type[Pricing], columns: Mapping[str, Floats], values: list[list[float]]
) -> bool:
    """Check a group by its extremes, which costs far less than building a mask for each rule."""
    has_zero = False
    for key, key_values in zip(columns, values, strict=True):
        minimum, maximum = PRICING_BOUNDS[key]
        lowest = min(key_values)
        if lowest < minimum or max(key_values) > maximum:
            return False
        if key in MONTH_KEYS and any(value % 1 for value in set(key_values)):
            return False
        has_zero |= lowest <= 0
    costs = kind.compute_costs(columns) if has_zero else None
    return not (costs and ((costs[0] == 0) & (costs[1] == 0)).any())
