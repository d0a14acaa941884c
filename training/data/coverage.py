"""Count the unlabelled applicants whose values no training row has."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import scipy

from pdscore.model_store.provenance import Coverage, FieldCoverage, FieldRole
from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.reference import Reference
from pdscore.scoring.values import Bools, Floats
from pdscore.training.data.dataset import Dataset
from pdscore.training.io.coding import encode_column
from pdscore.training.io.names import find_matching_column, format_count, format_list
from pdscore.training.io.numbers import MISSING
from pdscore.training.io.table import Table
from pdscore.training.io.texts import map_distinct, parse_text

TRAINING_SUBJECT = "with no outcome in the training table"
_SIGNIFICANCE = 0.01
"""Bonferroni-corrected across the fields."""
_MATERIAL_FRACTION, _MATERIAL_CONSTANT_FRACTION = 0.05, 0.01
"""The fractions of the rows from which a finding is a caution. A constant has no effect at all."""
_RANGE_END_COUNT = 2


@dataclass(frozen=True)
class TrainingRange:
    """The values that one column had in the training rows."""

    field: Field
    role: FieldRole
    row_count: float
    unique_row_count: float
    """The rows that lie outside the range of the others, which gives the rate due to chance."""

    @classmethod
    def from_values(cls, field: Field, role: FieldRole, coded: Floats) -> "TrainingRange":
        values = coded[~np.isnan(coded)]
        # No PD depends on an unused field, so its nulls need no fitted effect.
        update: dict[str, object] = {"nullable": role == "unused" or len(values) < len(coded)}
        if isinstance(field, CategoryField):
            unique_count = int(np.sum(np.unique(values, return_counts=True)[1] == 1))
        else:
            amounts, unique_count = values[~np.isin(values, field.special)], _RANGE_END_COUNT
            update["training_range"] = (amounts.min(), amounts.max()) if len(amounts) else None
            update["unseen_special"] = tuple(x for x in field.special if x not in values)
        return cls(field.model_copy(update=update), role, len(coded), unique_count)

    def find_outside_rows(self, table: Table) -> Bools:
        """Return a mask of the rows with an unseen level, code or null, or an outlying number."""
        field = self.field
        if not (name := find_matching_column(table.names, field.name)):
            return np.zeros(len(table), bool)
        if self.role in ("constant", "blank"):
            coded = map_distinct(parse_text(table, name), field.encode)
        else:
            coded = encode_column(table, name, field, errors={})
        if isinstance(field, CategoryField):
            is_seen = coded >= 0
        else:
            low, high = field.training_range or (np.inf, -np.inf)
            is_seen = ((coded >= low) & (coded <= high)) | np.isin(coded, field.special)
            is_seen &= ~np.isin(coded, field.unseen_special)
        return np.where(np.isnan(coded), not field.nullable, ~is_seen)

    def compute_p_value(self, outside_count: int, row_count: int) -> float:
        """Test whether `outside_count` of `row_count` new rows is more than chance explains."""
        new_fraction = row_count / (row_count + self.row_count)
        return float(scipy.special.betainc(outside_count, self.unique_row_count + 1, new_fraction))

    def describe(self) -> str:
        field = self.field
        if not isinstance(field, CategoryField):
            bounds = field.training_range
            text = f"{bounds[0]:,.10g} to {bounds[1]:,.10g}" if bounds else "no amounts"
        elif len(field.levels) > 1:
            text = format_count(len(field.levels), "level")
        else:
            text = f'"{field.levels[0]}"' if field.levels else "blank"
        return text if field.nullable else f"{text}, never blank"


def list_candidate_ranges(candidates: Dataset, fields: Sequence[Field]) -> list[TrainingRange]:
    """Return the range of each of `candidates`, of which the model uses `fields`.

    Unused candidates count, since a policy that truncates a field can make it look useless.
    """
    names = {field.name for field in fields}
    return [
        TrainingRange.from_values(field, "field" if field.name in names else "unused", coded)
        for field, coded in zip(candidates.fields, candidates.coded, strict=True)
    ]


def list_model_ranges(fields: Sequence[Field], reference: Reference) -> list[TrainingRange]:
    """Return the ranges that a stored model records for its `fields`."""
    return [
        TrainingRange(
            field,
            "field",
            sum(reference.pd.counts),
            reference.fields[field.name].seen_once
            if isinstance(field, CategoryField)
            else _RANGE_END_COUNT,
        )
        for field in fields
    ]


def list_constant_ranges(
    constants: Mapping[str, str | None], row_count: int, missing: Sequence[str]
) -> list[TrainingRange]:
    """Return the ranges of columns with one value, or None for blank, in `row_count` rows."""
    tokens = (*MISSING, *missing)
    return [
        TrainingRange(
            CategoryField(
                name=name, levels=(value,) if value else (), nullable=True, missing=tokens
            ),
            "constant" if value else "blank",
            row_count,
            0,
        )
        for name, value in constants.items()
    ]


def measure_coverage(table: Table, ranges: Sequence[TrainingRange]) -> Coverage:
    """Compare the applicants in `table` with `ranges`."""
    is_outside, is_differing = np.zeros((2, len(table)), bool)
    fields = []
    for training_range in ranges:
        with suppress(DataError):  # Rows that are not fitted may hold anything.
            rows, role = training_range.find_outside_rows(table), training_range.role
            if not (count := int(rows.sum())):
                continue
            p_value = training_range.compute_p_value(count, len(table))
            is_significant = p_value < _SIGNIFICANCE / len(ranges)
            if role == "unused" and not is_significant:
                continue
            if role != "blank":  # Often a column such as the reason for a decline.
                is_outside |= rows
                is_differing |= rows & is_significant
            fields.append(
                FieldCoverage(
                    field=training_range.field.name,
                    role=role,
                    training_values=training_range.describe(),
                    outside_rows=count,
                    is_significant=is_significant,
                )
            )
    return Coverage(
        rows=len(table),
        outside_rows=int(is_outside.sum()),
        differing_rows=int(is_differing.sum()),
        fields=tuple(sorted(fields, key=lambda field: -field.outside_rows)),
    )


def describe_coverage(coverage: Coverage | None, subject: str) -> tuple[list[str], list[str]]:
    """Return the cautions and the notes on `coverage`. `subject` follows "the 100 rows"."""
    findings = list(_iter_findings(coverage, subject)) if coverage else []
    return (
        [text for text, is_material in findings if is_material],
        [text for text, is_material in findings if not is_material],
    )


def _iter_findings(coverage: Coverage, subject: str) -> Iterator[tuple[str, bool]]:
    """Yield each finding, and whether it is material."""
    population = f"the {format_count(coverage.rows, 'row')} {subject}"
    if coverage.differing_rows:
        fields = (field for field in coverage.fields if field.role != "blank")
        yield (
            f"Of {population}, {coverage.outside_rows:,} "
            f"({coverage.outside_rows / coverage.rows:.1%}) lie outside the training range, on "
            f"{_format_row_counts(fields)}. No outcome shows how such applicants repay.",
            coverage.differing_rows >= _MATERIAL_FRACTION * coverage.rows,
        )
    if constants := [field for field in coverage.fields if field.role == "constant"]:
        yield (
            f"Constant in training, and so left out of the model, but not among {population}: "
            f"{_format_row_counts(constants)}. No PD allows for the other values: keep any "
            "policy rule that declines them, or exclude a column that applications do not have.",
            constants[0].outside_rows >= _MATERIAL_CONSTANT_FRACTION * coverage.rows,
        )
    if blanks := [field for field in coverage.fields if field.role == "blank"]:
        yield (
            f"Blank in training, and so left out of the model, but not among {population}: "
            f"{_format_row_counts(blanks)}.",
            False,
        )


def _format_row_counts(fields: Iterable[FieldCoverage]) -> str:
    return format_list([f"{x.field} ({format_count(x.outside_rows, 'row')})" for x in fields])
