"""Select candidate fields and infer their types, from training rows only."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.fields import (
    NOT_A_LEVEL,
    CategoryField,
    Field,
    NumberField,
    UnusedInput,
)
from pdscore.scoring.model import MAX_TERM_MONTHS, Model
from pdscore.scoring.values import Bools, Floats
from pdscore.training.data import codes, kept_out
from pdscore.training.data.dataset import RARE, Dataset
from pdscore.training.data.field_notes import iter_level_notes
from pdscore.training.data.loans import Loans
from pdscore.training.field_settings import FieldSettings
from pdscore.training.io.coding import encode_column
from pdscore.training.io.names import format_list
from pdscore.training.io.numbers import (
    MISSING,
    Numbers,
    convert_to_numbers,
    holds_numbers,
)
from pdscore.training.io.table import Table
from pdscore.training.io.texts import count_levels, is_opaque, parse_text
from pdscore.training.io.vocabulary import Vocabulary
from pdscore.training.settings import Settings

EXCLUDED = "excluded"
_UNDECLARED = FieldSettings()
_CODE_OVERRIDE_KEYS = {"special", "minimum", "maximum", "direction"}
"""Declaring any of these keys disables special code detection for the field."""


@dataclass(frozen=True)
class ScreenedFields:
    """The encoded candidate fields of each partition, and the excluded columns."""

    training: Dataset
    held_out: Dataset
    kept_out: dict[str, str]
    """The exclusion reason of each column that is not a candidate."""
    constants: dict[str, str | None]
    """The value of each constant column in `kept_out`, and None for each empty one."""
    accepted: tuple[UnusedInput, ...]
    """The columns in `kept_out` that a request may still include."""
    notes: tuple[str, ...]
    words: dict[str, list[str]]
    """The non-numeric values in each numeric field, if they were tolerated."""


def screen_columns(
    loans: Loans,
    held_out: Bools,
    settings: Settings,
    *,
    is_distinct: Bools | bool = True,
    tolerate_non_numeric: bool = False,
) -> ScreenedFields:
    """Find the candidate fields. `tolerate_non_numeric` reads non-numeric values as missing.

    Types are inferred from the training rows in `is_distinct`, since copies disguise identifiers.
    """
    table, screener = loans.table, _Screener(loans, ~held_out & is_distinct, settings)
    fields = tuple(field for name in table.names if (field := screener.screen_column(name)))
    if not fields:
        exclusions = format_list(
            [f"{name} ({reason})" for name, reason in screener.reasons.items()]
        )
        raise DataError(f"No column can be a field. Kept out: {exclusions or 'none'}.")
    partition_rows = [np.flatnonzero(~held_out), np.flatnonzero(held_out)]
    training, evaluation = (
        Dataset(fields, np.empty((len(fields), len(rows))), loans.outcomes.take(rows))
        for rows in partition_rows
    )
    non_numeric = {}
    for index, field in enumerate(fields):
        coded = encode_column(table, field.name, field)
        if isinstance(field, NumberField) and (is_invalid := np.isinf(coded)).any():
            invalid_cells = parse_text(table, field.name).filter(is_invalid)
            non_numeric[field.name] = invalid_cells.unique(maintain_order=True).to_list()
            coded = np.where(is_invalid, np.nan, coded)
        check_values(table, field, coded)
        for dataset, rows in zip((training, evaluation), partition_rows, strict=True):
            coded.take(rows, out=dataset.coded[index], mode="clip")
    if non_numeric and not tolerate_non_numeric:
        _reject_non_numeric(
            table, next(field for field in fields if field.name in non_numeric), non_numeric
        )
    return ScreenedFields(
        training,
        evaluation,
        screener.reasons,
        screener.constants,
        tuple(screener.accepted),
        screener.build_notes(),
        non_numeric,
    )


def check_values(table: Table, field: Field, coded: Floats) -> None:
    """Raise DataError for the first cell in `coded` that `field` would reject."""
    name = field.name
    if isinstance(field, CategoryField):
        table.reject_cells(
            name, coded == NOT_A_LEVEL, "cannot be a level", "Correct or empty the cell."
        )
        return
    table.reject_cells(
        name,
        np.isinf(coded),
        f"is not a finite number{f' in {field.unit}' if field.unit else ''}",
        "Correct the cell, or give --missing with its text if it means missing, or --decimal if "
        "its "
        f'mark is misread. If {name} is a category, set type = "category" for it in the config.',
    )
    limits = (
        ("below the minimum", field.minimum, np.less),
        ("above the maximum", field.maximum, np.greater),
    )
    for description, limit, exceeds in limits:
        if limit is not None:
            table.reject_cells(
                name,
                exceeds(coded, limit) & ~np.isin(coded, field.special),
                f"is {description} of {limit:.15g}",
                "Correct the cell, widen the range or, if it is a code, list it under `special`.",
            )


def add_unused_inputs(
    model: Model, candidates: Dataset, accepted: Sequence[UnusedInput] = ()
) -> Model:
    """Return `model`, accepting the unselected `candidates` and `accepted` as unused inputs."""
    used = {field.name for field in model.fields}
    dropped = [
        UnusedInput(
            name=field.name,
            kind=field.kind,
            description=field.description,
            levels=_get_closed_levels(field, coded, model),
        )
        for field, coded in zip(candidates.fields, candidates.coded, strict=True)
        if field.name not in used
    ]
    return model.model_copy(update={"unused": (*dropped, *accepted)})


def _get_closed_levels(field: Field, coded: Floats, model: Model) -> tuple[str, ...]:
    """Return the levels of `field` if, as a model field, it would have rejected any others."""
    if not isinstance(field, CategoryField):
        return ()
    has_rare_levels = np.bincount(coded[coded >= 0].astype(np.intp)).min() < RARE
    is_closed = model.unknown == "refuse" and not has_rare_levels
    return field.levels if is_closed or field.is_boolean else ()


class _Screener:
    """Screens the training rows one column at a time, and collects reasons and notes."""

    def __init__(self, loans: Loans, training: Bools, settings: Settings) -> None:
        table = self._table = loans.table
        self._training, self._defaults = training, loans.outcomes.defaults[training]
        self._training_target = loans.outcomes.target.take(training)
        self._term = settings.term and table.find(settings.term, "--term")
        self._vocabulary = Vocabulary(settings.vocabulary)
        self._missing = settings.reading.missing
        self._detects_codes = settings.basis == "curves" and settings.shapes != "monotone"
        self._target = table.find(settings.target)
        self._roles = _get_column_roles(table, settings)
        self._included = {table.find(name, "include") for name in settings.forced_fields}
        self._allowed = self._included | {table.find(name, "allow") for name in settings.allow}
        self._age = table.find(settings.age, "age") if settings.age else None
        self._declared = {
            table.find(x, "under [fields]"): settings.fields[x] for x in settings.fields
        }
        if len(self._declared) < len(settings.fields):
            raise SettingsError("Two entries under [fields] name the same column. Merge them.")
        for name in sorted(self._included & {self._target, *self._roles}):
            role = self._roles.get(name, "the target")
            raise SettingsError(f"{name} is in `include`, but cannot be a field: it is {role}.")
        if self._term:
            self._declare_term(self._term)
        self.reasons: dict[str, str] = {}
        self.constants: dict[str, str | None] = {}
        self.accepted: list[UnusedInput] = []
        self._read_as_codes: dict[str, list[str]] = {}
        self._could_be_codes: list[str] = []
        self._field_notes: list[str] = []

    def _declare_term(self, name: str) -> None:
        """Limit a numeric term to the months that a term structure covers."""
        declared = self._declared.get(name, _UNDECLARED)
        if declared.kind != "category" and holds_numbers(self._table, name):
            maximum = min(declared.maximum or np.inf, float(MAX_TERM_MONTHS))
            limits = {"minimum": declared.minimum or 1.0, "maximum": maximum}
            self._declared[name] = declared.model_copy(update=limits)

    def screen_column(self, name: str) -> Field | None:
        """Return the field for column `name`, or record the exclusion reason and return None."""
        if name == self._target:
            return None
        declared = self._declared.get(name, _UNDECLARED)
        column = self._table.select_column(name).filter(self._training)
        result = self._roles.get(name) or self._infer_field(column, declared)
        if not isinstance(result, str):
            return result
        if declared.points:
            raise SettingsError(f"fields.{name} has fixed points, but is kept out: {result}.")
        if declared.has_curve_constraints:
            self._field_notes.append(
                f"The constraints of fields.{name} have no effect, since it is kept out: {result}."
            )
        if name in self._roles:
            self.reasons[name] = result
            return None
        if result != kept_out.UNNAMED or len(self._table.get_cells(name).drop_nulls().drop_nans()):
            self.reasons[name] = result
        if result == kept_out.CONSTANT:
            self.constants[name] = parse_text(column, name)[0]
        elif result == kept_out.EMPTY:
            self.constants[name] = None
        is_serial_number = result == kept_out.IDENTIFIER and not kept_out.is_identifier_name(name)
        if kept_out.may_be_sent(result) or is_serial_number:
            kind = declared.kind or ("number" if holds_numbers(column, name) else "category")
            if kind == "number" or not is_serial_number:
                self.accepted.append(
                    UnusedInput(name=name, kind=kind, description=declared.description)
                )
        return None

    def build_notes(self) -> tuple[str, ...]:
        notes = [
            f"Whole numbers read as a category's codes, going by {evidence}: "
            f"{format_list(names)}. If one is "
            'an amount or a count, set type = "number" for it in the config.'
            for evidence, names in self._read_as_codes.items()
        ]
        if self._could_be_codes:
            notes.append(
                f"A few whole numbers are read as amounts in {format_list(self._could_be_codes)}. "
                'If one holds codes, set type = "category" for it in the config.'
            )
        return (*notes, *self._field_notes)

    def _infer_field(self, column: Table, declared: FieldSettings) -> Field | str:
        """Return the field for the single-column table `column`, or the exclusion reason."""
        (name,) = column.names
        cells = column.get_cells(name)
        if name not in self._allowed:
            if name == self._age:
                return kept_out.AGE
            if reason := kept_out.find_reason_by_name(name, self._vocabulary):
                return reason
        if is_opaque(cells):
            return f"holds {cells.dtype.base_type()} values"
        if not cells.count():
            return kept_out.EMPTY
        if declared.kind == "number" or (declared.kind is None and holds_numbers(column, name)):
            return self._infer_from_numbers(column, declared)
        if name not in self._allowed and (
            reason := kept_out.find_reason_by_levels(cells, self._vocabulary)
        ):
            return reason
        return self._build_category(column.fill_missing_levels(cells), declared)

    def _infer_from_numbers(self, column: Table, declared: FieldSettings) -> Field | str:
        (name,) = column.names
        numbers = convert_to_numbers(column, name)
        values = numbers.values
        if np.isnan(values).all():
            return kept_out.EMPTY
        if name not in self._included and np.isfinite(values[0]) and np.all(values == values[0]):
            return kept_out.CONSTANT
        if name != self._term and kept_out.is_duration_copy(values, self._training_target):
            if name in self._included:
                raise SettingsError(f"{name} is in `include`, but {kept_out.DURATION}.")
            return kept_out.DURATION
        if name not in self._allowed and (
            reason := kept_out.find_reason_by_numbers(name, values, self._vocabulary)
        ):
            return reason
        is_undeclared = declared.kind is None and not (
            declared.reasons.high or declared.reasons.low
        )
        if is_undeclared and not numbers.units and not np.isinf(values).any():
            if evidence := codes.find_category_evidence(name, values, self._defaults):
                self._read_as_codes.setdefault(evidence, []).append(name)
                cells = pl.Series(name, values, nan_to_null=True)
                return self._build_category(column.fill_missing_levels(cells), declared)
            if codes.could_be_codes(name, values):
                self._could_be_codes.append(name)
        if self._detects_codes and not declared.model_fields_set & _CODE_OVERRIDE_KEYS:
            declared = declared.model_copy(update={"special": codes.find_evident_codes(values)})
        if coded_column := column.get_coded_column(name):
            special = coded_column.add_special_codes(declared.special)
            declared = declared.model_copy(update={"special": special})
        return declared.build_number_field(
            name, _detect_unit(column, numbers, declared.special), self._missing
        )

    def _build_category(self, cells: pl.Series, declared: FieldSettings) -> Field | str:
        name, counts, missing = cells.name, count_levels(cells), self._missing
        if not counts or (declared.kind is None and all(x.lower() in MISSING for x in counts)):
            return kept_out.EMPTY
        if list(counts.values()) == [len(cells)] and name not in self._included:
            return kept_out.CONSTANT
        if len(counts) > kept_out.MAX_LEVELS:
            if name not in self._allowed:
                return kept_out.IDENTIFIER
            raise DataError(
                f"{name} has {len(counts):,} levels, and a field may have {kept_out.MAX_LEVELS:,}. "
                "Group them, or exclude it."
            )
        if cells.dtype.is_numeric():
            # A file may have written its nulls as NA, which a category would take for a level.
            missing += tuple(filter(None, MISSING)) if sum(counts.values()) < len(cells) else ()
        else:
            is_declared = declared.kind is not None or cells.dtype in (pl.Categorical, pl.Enum)
            self._field_notes += iter_level_notes(name, list(counts), is_declared)
        return declared.build_category_field(name, tuple(counts), missing)


def _get_column_roles(table: Table, settings: Settings) -> dict[str, str]:
    roles = {table.find(name, "--exclude"): EXCLUDED for name in settings.exclude}
    roles |= {table.find(name, "audit"): "for audit only" for name in settings.audit}
    for role in ("weight", "group", "default_date", "end_date", "duration", "date", "id"):
        if name := getattr(settings, role):
            roles[table.find(name, role)] = f"the {role.replace('_', ' ')} column"
    if settings.fit_only:
        roles[table.find(settings.fit_only, "--fit-only")] = "marks the fit-only rows"
    return roles


def _detect_unit(column: Table, numbers: Numbers, special: tuple[float, ...]) -> str | None:
    """Return the percent or currency sign of `column`. Raise DataError if units are mixed."""
    if not numbers.units:
        return None
    (name,) = column.names
    unit, *others = sorted(numbers.units, key=lambda unit: -numbers.units[unit].sum())
    for other in others:
        problem = f"is in {other}, where other cells are in {unit}"
        column.reject_cells(name, numbers.units[other], problem, "Convert them to one unit.")
    if unit == "%" and column.options.percent is None:
        has_unit = numbers.units[unit]
        has_no_unit = (
            ~has_unit & np.isfinite(numbers.values) & ~np.isin(numbers.values, (0, *special))
        )
        column.reject_cells(
            name,
            has_no_unit if has_no_unit.sum() <= has_unit.sum() else has_unit,
            "differs from the other cells in its percent sign",
            "Correct it, or give --percent points if 50% is 50, or --percent fraction if it is "
            "0.5.",
        )
    return None if unit == "%" and column.options.percent == "fraction" else unit


def _reject_non_numeric(
    table: Table, first_field: Field, non_numeric: dict[str, list[str]]
) -> None:
    """Raise DataError for the first non-numeric cell, and list the others in the message."""
    try:
        check_values(table, first_field, encode_column(table, first_field.name, first_field))
    except DataError as error:
        if sum(map(len, non_numeric.values())) == 1:
            raise
        lines = [
            f"  {name}: {format_list(values)}" for name, values in list(non_numeric.items())[:50]
        ]
        raise DataError("\n".join([str(error), "Non-numeric values by column:", *lines])) from None
