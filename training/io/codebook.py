"""The value labels and user-defined missing values of a SAS, Stata or SPSS column."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from string import ascii_lowercase

import numpy as np
import polars as pl

from pdscore.scoring.fields import MAX_SPECIAL_CODES, CategoryField, normalize_level
from pdscore.scoring.values import Floats, Ints

StoredValue = float | str

TAG_CODES = {tag: -9_999_901.0 - index for index, tag in enumerate(ascii_lowercase + "_")}
"""The special codes that represent `.a` to `.z` and `._`. Each is exact in a float32."""
_TAG_NAMES: dict[StoredValue, str] = {code: f".{tag}" for tag, code in TAG_CODES.items()}
_MIN_LABELLED_FRACTION = 0.9


@dataclass(frozen=True)
class CodedColumn:
    """A column as stored. The model's field decides whether its codes or its labels are used."""

    values: pl.Series
    labels: Mapping[StoredValue, str]
    missing_codes: frozenset[StoredValue]
    """The user-defined missing values that occur in the file."""

    def select_rows(self, indices: Ints) -> "CodedColumn":
        return replace(self, values=self.values.gather(indices))

    def get_valid_values(self) -> pl.Series:
        """Return the stored values, with null for each missing code."""
        is_missing = self.values.is_in(list(self.missing_codes)).fill_null(False)
        return self.values.set(is_missing, None)

    def get_amounts(self) -> pl.Series:
        """Return the valid values. A numeric label, as from Stata's `encode`, replaces its code."""
        values = self.get_valid_values()
        if values.dtype == pl.String:
            return values
        amounts = {}
        for code, label in self.labels.items():
            with suppress(ValueError):
                amounts[code] = float(label)
        return values.replace({code: x for code, x in amounts.items() if np.isfinite(x)})

    def infer_cells(self) -> pl.Series:
        """Return labels if nearly all valid values have one, and otherwise the valid values."""
        values = self.get_valid_values()
        is_labelled = values.drop_nulls().is_in(list(self.labels))
        distinct = values.drop_nulls().unique()
        if is_labelled.sum() < _MIN_LABELLED_FRACTION * len(is_labelled) or 2 * distinct.is_in(
            list(self.labels)
        ).sum() <= len(distinct):
            return values
        levels = {code: self._format_level(code, use_labels=True) for code in distinct}
        return values.replace_strict(levels, default=None, return_dtype=pl.String)

    def list_missing_codes(self) -> list[StoredValue]:
        """Return the missing codes that occur in these rows, sorted."""
        return sorted(self.missing_codes.intersection(self.values.unique()))

    def add_special_codes(self, special: tuple[float, ...]) -> tuple[float, ...]:
        """Return `special` and the numeric missing codes, up to `MAX_SPECIAL_CODES` in total."""
        numeric_codes = [code for code in self.list_missing_codes() if not isinstance(code, str)]
        return tuple(dict.fromkeys([*special, *numeric_codes]))[:MAX_SPECIAL_CODES]

    def fill_missing_levels(self, cells: pl.Series) -> pl.Series:
        """Return the category `cells` of these rows, with a level for each missing code."""
        use_labels = cells.dtype == pl.String and not cells.equals(self.get_valid_values())
        levels = {code: self._format_level(code, use_labels) for code in self.list_missing_codes()}
        if not levels:
            return cells
        filled = self.values.replace_strict(levels, default=None, return_dtype=pl.String)
        return cells.cast(pl.String).fill_null(filled)

    def restore_special_codes(self, numbers: Floats, special: tuple[float, ...]) -> Floats:
        """Return `numbers`, with the missing codes that are in `special` in place of NaN."""
        stored = self.values.cast(pl.Float64, strict=False).to_numpy()
        return np.where(np.isnan(numbers) & np.isin(stored, special), stored, numbers)

    def encode_levels(self, field: CategoryField) -> Floats:
        """Return `field.encode` of each row. A missing code that is not a level is null."""
        use_labels = self._is_trained_on_labels(field)

        def encode_value(value: StoredValue) -> float:
            if value not in self.missing_codes:
                return field.encode(self._format_level(value, use_labels))
            codes = (field.encode(self._format_level(value, option)) for option in (True, False))
            return next((code for code in codes if code >= 0), np.nan)

        codes = {value: encode_value(value) for value in self.values.drop_nulls().unique()}
        return self.values.replace_strict(codes, default=np.nan, return_dtype=pl.Float64).to_numpy()

    def _is_trained_on_labels(self, field: CategoryField) -> bool:
        """Decide from the field and the label table only, so that no row affects another."""
        if any(field.encode(label) >= 0 for label in self.labels.values()):
            return True
        if self.values.dtype == pl.String:
            return False
        levels = pl.Series(
            [x for x in field.levels if x not in _TAG_NAMES.values()], dtype=pl.String
        )
        labels = pl.Series(list(self.labels.values()), dtype=pl.String)
        return _are_numerals(labels) or not _are_numerals(levels)

    def _format_level(self, value: StoredValue, use_labels: bool) -> str:
        if use_labels and value in self.labels:
            return self.labels[value]
        return value if isinstance(value, str) else _TAG_NAMES.get(value) or normalize_level(value)


def _are_numerals(texts: pl.Series) -> bool:
    return not texts.cast(pl.Float64, strict=False).has_nulls()
