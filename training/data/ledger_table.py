"""Adapt a version's settings to a table of the ledger's loans."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import polars as pl

from pdscore.model_store import Artifact, Version
from pdscore.scoring.errors import SettingsError
from pdscore.scoring.fields import Field, NumberField, UnusedInput, normalize_level
from pdscore.training.data import kept_out
from pdscore.training.data.loans import Loans, read_loans
from pdscore.training.io.names import filter_matching_names, find_matching_column, format_list
from pdscore.training.io.numbers import format_numbers
from pdscore.training.options import DEFAULT_HORIZON_MONTHS
from pdscore.training.settings import Settings

LEDGER_NAME = "the ledger"
_APPROVED_ONLY_CAUTION = (
    "These loans were all approved. Nothing shows how declined applicants would have repaid, so "
    "their PDs are extrapolated, and may be too low."
)
_OUTCOME_SETTINGS = (
    *("target", "bad", "good", "prepaid", "id", "date", "duration", "end_date", "default_date"),
    *("as_of", "term_structure"),
)
_SAMPLE_SETTINGS = ("weight", "weight_kind", "fit_only", "base_rate", "allow_leak")


@runtime_checkable
class LedgerTable(Protocol):
    """The result of `pdscore.service.read_ledger_table`."""

    @property
    def frame(self) -> pl.DataFrame: ...

    @property
    def columns(self) -> Mapping[str, str]: ...

    @property
    def version(self) -> Version: ...

    @property
    def notes(self) -> Sequence[str]: ...


def inherit_settings(table: LedgerTable) -> dict[str, Any]:
    """Return the settings of `table.version` that apply to `table`, and those of its outcomes."""
    model, names = table.version.model, table.frame.columns
    values = Settings.model_validate(table.version.provenance.settings).model_dump(
        exclude_defaults=True, exclude={*_OUTCOME_SETTINGS, *_SAMPLE_SETTINGS}
    )
    for key in ("exclude", "allow", "include", "audit"):
        values[key] = filter_matching_names(names, values.get(key, ()))
    for key in ("group", "age"):
        values[key] = values.get(key) and find_matching_column(names, values[key])
    reading = values.get("reading", {})
    values["reading"] = {x: reading[x] for x in ("decimal", "percent", "missing") if x in reading}
    declared = {find_matching_column(names, x): y for x, y in values.get("fields", {}).items()}
    values["fields"] = {
        column.name: _declare_input(column, declared.get(column.name, {}), table.frame[column.name])
        for column in (*model.fields, *model.unused)
    }
    values.setdefault("horizon_months", DEFAULT_HORIZON_MONTHS)
    return values | _get_outcome_settings(table)


def read_ledger_loans(table: LedgerTable, settings: Settings) -> Loans:
    """Read the loans of `table`. Raise `SettingsError` if `settings` redefine its outcomes."""
    expected = Settings.model_validate(_get_outcome_settings(table))
    for name in _OUTCOME_SETTINGS:
        if getattr(settings, name) != getattr(expected, name):
            raise SettingsError(
                f"The ledger gives the outcomes and their dates, so {name} cannot be set. Remove "
                "it from the flags or the config."
            )
    loans = read_loans(_restore_units(table, settings), settings)
    notes = [
        *table.notes,
        f"All were approved. The settings start from version {table.version.number}'s.",
    ]
    if not settings.term:
        notes.append("With no term, every repaid loan is a prepayment. --term names its input.")
    return replace(loans, name=LEDGER_NAME, notes=(*notes, *loans.notes))


def complete_artifact(artifact: Artifact, table: LedgerTable) -> Artifact:
    """Add the caution on approved loans, and accept the inputs that never varied among them."""
    model, metrics, previous = artifact.model, artifact.metrics, table.version.model
    reasons, cautions = artifact.provenance.kept_out, [_APPROVED_ONLY_CAUTION]
    invariant = {x for x in reasons if reasons[x] in (kept_out.EMPTY, kept_out.CONSTANT)}
    if lost := [field.name for field in previous.fields if field.name in invariant]:
        cautions.append(
            f"No PD depends on {format_list(lost)} any more, for lack of variation in these loans."
        )
    unused = [
        UnusedInput.model_validate(column.model_dump(include={*UnusedInput.model_fields}))
        for column in (*previous.fields, *previous.unused)
        if column.name in invariant
    ]
    return replace(
        artifact,
        model=model.model_copy(update={"unused": (*model.unused, *unused)}),
        metrics=metrics.model_copy(update={"cautions": (*cautions, *metrics.cautions)}),
    )


def _restore_units(table: LedgerTable, settings: Settings) -> pl.DataFrame:
    """Return the frame with each field's unit in its cells, since a lost unit breaks callers."""
    return table.frame.with_columns(
        format_numbers(table.frame[field.name], settings.reading.decimal) + field.unit
        for field in table.version.model.fields
        if isinstance(field, NumberField) and field.unit
    )


def _get_outcome_settings(table: LedgerTable) -> dict[str, Any]:
    # Without `prepaid`, a loan that is labelled repaid before its term is a prepayment.
    return {**table.columns, "bad": "default"}


def _declare_input(
    column: Field | UnusedInput, declared: dict[str, Any], cells: pl.Series
) -> dict[str, Any]:
    """Keep the type and special codes of `column`, and drop reasons for levels not in `cells`."""
    declared = declared | {"type": column.kind}
    if isinstance(column, NumberField):
        declared["special"] = column.special
    if column.kind == "category" and (texts := declared.get("reasons", {}).get("values")):
        levels = set(map(normalize_level, cells.drop_nulls().unique()))
        texts = {level: text for level, text in texts.items() if normalize_level(level) in levels}
        declared["reasons"] = declared["reasons"] | {"values": texts}
    return declared
