"""Read a table with each loan's outcome, weight, date and group."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.target import Target
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data import vintages
from pdscore.training.data.dataset import Outcomes
from pdscore.training.data.durations import apply_terms, read_target, reject_open_loans
from pdscore.training.data.fingerprints import hash_files, hash_frame
from pdscore.training.data.inferred import draw_event_times, has_event_times, read_fit_only_mask
from pdscore.training.data.labels import Labels, has_labels, read_labels
from pdscore.training.data.target import build_target, has_matured, iter_cure_notes
from pdscore.training.io.names import find_matching_column, format_count
from pdscore.training.io.numbers import convert_to_numbers, holds_numbers
from pdscore.training.io.reading import Source, read_table
from pdscore.training.io.table import Table
from pdscore.training.io.texts import is_opaque, parse_text
from pdscore.training.settings import TIMING_ROLES, Settings

_MAX_EXPANDED_ROWS = 200_000
_MAX_EXPANDED_CELLS = 20_000_000
_MAX_COUNT_TABLE_COLUMNS = 12


@dataclass(frozen=True)
class Loans:
    """The rows of a table that have an outcome."""

    table: Table
    outcomes: Outcomes
    name: str | None
    """The file's name, or None for a frame."""
    sha256: str
    notes: tuple[str, ...]
    id_column: str | None = None
    timeline: vintages.Timeline | None = None
    from_counts: bool = False
    """The table had aggregated counts, so identical rows are not duplicates."""
    labelled: bool = True
    """False for applicants with no outcomes yet, none of whom is marked as a default."""
    open_fraction: float = 0.0
    """The fraction of loans left out as still open, not counting those younger than the horizon."""
    inferred: "Loans | None" = None
    """The training rows that `fit_only` marks. They are not in `table` or `outcomes`."""
    unlabelled: Table | None = None
    """The rows that were left out for a blank or other outcome, except running loans."""

    @property
    def is_weighted(self) -> bool:
        return self.outcomes.weights is not None or self.from_counts

    def take(self, rows: Ints) -> "Loans":
        table = replace(self.table, frame=self.table.frame[rows], lines=self.table.lines[rows])
        return replace(self, table=table, outcomes=self.outcomes.take(rows))

    def add_notes(self, *notes: str) -> "Loans":
        return replace(self, notes=(*self.notes, *notes))

    def append_inferred(self, settings: Settings) -> "Loans":
        """Return these loans and then `inferred`, which `outcomes.fit_only` marks."""
        if not self.inferred:
            return self
        table = self.table.append(self.inferred.table)
        observed, inferred = self.outcomes, self.inferred.outcomes
        count, durations = len(inferred.defaults), None
        if observed.target.duration is not None:
            durations = np.r_[observed.target.duration, inferred.target.duration]
        groups = observed.groups
        if settings.group:
            groups = _encode_groups(table, table.find(settings.group), allow_blank=True)
        elif groups is not None:
            groups = np.r_[groups, groups.max() + 1 + np.arange(count)]
        is_weighted = observed.weights is not None or inferred.weights is not None
        outcomes = replace(
            observed,
            target=Target(np.r_[observed.target.event, inferred.target.event], durations),
            weights=np.r_[observed.loan_weights, inferred.loan_weights] if is_weighted else None,
            dates=None if observed.dates is None else np.r_[observed.dates, np.full(count, np.nan)],
            groups=groups,
            fit_only=np.arange(len(table)) >= len(self.table),
        )
        return replace(self, table=table, outcomes=outcomes, inferred=None)

    def replace_outcomes(self, **changes: object) -> "Loans":
        return replace(self, outcomes=replace(self.outcomes, **changes))  # type: ignore[arg-type]


def read_loans(source: Source, settings: Settings) -> Loans:
    """Read the training loans from `source`."""
    if settings.has_durations and settings.base_rate:
        raise SettingsError(
            "--base-rate cannot correct a sample with durations. Give each loan's --weight."
        )
    table = _read_source(source, settings, ())
    labels = read_labels(table, settings, all_must_occur=True)
    is_inferred = _find_inferred_rows(table, labels, settings)
    loans = _build_loans(source, table, labels, is_inferred, settings)
    if is_inferred.any():
        inferred = Outcomes(labels.defaults[is_inferred])
        loans = _add_inferred(loans, table.filter(is_inferred), inferred, settings)
    if not (settings.weight or settings.allow_leak) and (
        name := find_count_column(loans, settings)
    ):
        raise DataError(
            "The table has a row of defaults and a row of good loans for each set of values, "
            f"and {name} looks like the number of loans in each. Give --weight {name}. If each "
            "row is one loan, set allow_leak = true in the config."
        )
    return loans


def read_evaluation_loans(
    source: Source, settings: Settings, fields: Sequence[Field], *, outcome_optional: bool = False
) -> Loans:
    """Read loans for evaluation or recalibration. Only `fields` and the target are required.

    `settings` come from `load_evaluation_settings`. Training's other columns are used if present.
    With `outcome_optional`, a table without outcomes returns all its rows, unlabelled.
    """
    table = _read_source(source, settings, fields)
    optional_roles = ("weight", "group", "id", "fit_only", *TIMING_ROLES)
    roles = {role: getattr(settings, role) for role in optional_roles}
    absent = {
        role: column
        for role, column in roles.items()
        if column and not find_matching_column(table.names, column)
    }
    overrides: dict[str, object] = dict.fromkeys(absent)
    labelled = not outcome_optional or has_labels(table, settings)
    if labelled:
        labels = read_labels(table, settings, all_must_occur=False)
    else:
        labels = Labels(np.zeros(len(table), bool), np.ones(len(table), bool), ())
        overrides |= dict.fromkeys(("as_of", "fit_only", *TIMING_ROLES))
        overrides["weight_kind"] = "sampling"
    had_durations, settings = settings.has_durations, settings.model_copy(update=overrides)
    is_inferred = _find_inferred_rows(table, labels, settings)
    if labelled and had_durations and not settings.has_durations:
        absent_columns = [absent[role] for role in TIMING_ROLES if role in absent]
        reject_open_loans(table.filter(~is_inferred), settings, absent_columns)
    is_observed = labels.resolved & ~is_inferred
    if not (
        settings.as_of or settings.default_date or _has_every_date(table, is_observed, settings)
    ):
        settings = settings.model_copy(update={"date": None})
    notes = [
        f"Training’s {role.replace('_', ' ')} column, {name}, is absent."
        for role, name in absent.items()
        if role not in ("id", "fit_only")
    ]
    if inferred_count := int(is_inferred.sum()):
        notes.append(
            f"Left out {format_count(inferred_count, 'row')} with an inferred outcome, which "
            f"{settings.fit_only} marks as for fitting only."
        )
    loans = _build_loans(source, table, labels, is_inferred, settings)
    return replace(loans.add_notes(*notes), labelled=labelled)


def _find_inferred_rows(table: Table, labels: Labels, settings: Settings) -> Bools:
    is_inferred = read_fit_only_mask(table, settings) & labels.resolved
    if is_inferred.any() and np.array_equal(is_inferred, labels.resolved):
        raise DataError(
            f"{settings.fit_only} marks every labelled row as for fitting only, which leaves no "
            "observed outcome to evaluate the model on. Check --fit-only."
        )
    return is_inferred


def _add_inferred(loans: Loans, table: Table, outcomes: Outcomes, settings: Settings) -> Loans:
    """Set `loans.inferred` to the rows of `table`, which need no dates or durations."""
    inferred = Loans(table, outcomes, loans.name, loans.sha256, notes=())
    if settings.weight:
        inferred = _apply_weights(inferred, table.find(settings.weight))
    if has_event_times(inferred.table, settings):
        if settings.as_of or settings.default_date:
            no_dates = table.select_column(table.find(settings.date or ""))
            inferred = _apply_dates(inferred, no_dates.filter(np.zeros(len(table), bool)), settings)
        if settings.has_durations:
            inferred = _apply_durations(inferred, settings)
    elif settings.has_durations and len(inferred.table):
        target = draw_event_times(inferred.outcomes.defaults, loans.outcomes, settings)
        target, notes = apply_terms(inferred.table, target, settings)
        inferred = inferred.replace_outcomes(target=target).add_notes(
            "None has a duration, so each label is read as the outcome within the horizon, and "
            "takes its month from a random observed loan with that outcome.",
            *notes,
        )
    loans = loans.add_notes(*(f"Of the fit-only rows: {note}" for note in inferred.notes))
    return replace(loans, inferred=inferred if len(inferred.table) else None)


def _has_every_date(table: Table, rows: Bools, settings: Settings) -> bool:
    """Return whether each of `rows` has a date, which the optional maturity check needs."""
    if not settings.date or not (name := find_matching_column(table.names, settings.date)):
        return False
    dates = vintages.read_valid_dates(table.select_column(name).filter(rows), name)
    return len(dates) == int(rows.sum())


def _read_source(source: Source, settings: Settings, fields: Sequence[Field]) -> Table:
    role_columns = (
        settings.target,
        settings.id,
        settings.date,
        settings.group,
        settings.default_date,
        settings.end_date,
        settings.fit_only,
    )
    roles = [name for name in role_columns if name]
    categories = [name for name, declared in settings.fields.items() if declared.kind == "category"]
    categories += [field.name for field in fields if isinstance(field, CategoryField)]
    table = read_table(
        source,
        settings.reading,
        expect=[*roles, *settings.fields, *(field.name for field in fields)],
        text=[*roles, *categories, *settings.audit],
    )
    if not len(table):
        raise DataError(f"{_get_path(source) or 'The table'} has no rows.")
    return table


def _get_path(source: Source) -> Path | None:
    return Path(source) if isinstance(source, str | os.PathLike) else None


def _build_loans(
    source: Source, table: Table, labels: Labels, is_inferred: Bools, settings: Settings
) -> Loans:
    """Return the rows of `table` with an observed outcome."""
    path, is_observed = _get_path(source), labels.resolved & ~is_inferred
    loans = Loans(
        table.filter(is_observed),
        Outcomes(labels.defaults[is_observed]),
        name=path.name if path else None,
        sha256=hash_files(path) if path else hash_frame(table.frame),
        notes=table.notes + labels.notes,
        id_column=table.find(settings.id, "--id") if settings.id else None,
        unlabelled=table.filter(labels.is_unlabelled) if labels.is_unlabelled.any() else None,
    )
    if settings.weight:
        loans = _apply_weights(loans, table.find(settings.weight, "--weight"))
    are_counts = _are_counts(loans, settings)
    if settings.date:
        name = table.find(settings.date, "--date")
        loans = _apply_dates(loans, table.select_column(name).filter(~labels.resolved), settings)
    if settings.has_durations:
        loans = _apply_durations(loans, settings)
    loans = replace(loans, open_fraction=_compute_open_fraction(loans, table, labels, settings))
    if settings.group:
        groups = _encode_groups(loans.table, table.find(settings.group, "--group"))
        loans = loans.replace_outcomes(groups=groups)
    return _expand_counts(loans) if are_counts else loans


def _compute_open_fraction(loans: Loans, table: Table, labels: Labels, settings: Settings) -> float:
    if labels.is_open is None or not labels.is_open.any():
        return 0.0
    weights = np.ones(len(table))
    if settings.weight:
        weights = np.nan_to_num(
            convert_to_numbers(table, table.find(settings.weight)).values, nan=1.0
        )
    open_weight = weights[labels.is_open].sum()
    if settings.as_of and settings.date and not settings.has_durations:
        name = table.find(settings.date)
        dates = vintages.read_valid_dates(
            table.select_column(name).filter(labels.is_open), name, need_calendar=True
        )
        open_weight *= has_matured(dates, settings).sum() / labels.is_open.sum()
    return float(open_weight / (open_weight + loans.outcomes.loan_weights.sum()))


def _apply_weights(loans: Loans, name: str) -> Loans:
    weights = convert_to_numbers(loans.table, name).values
    is_valid = np.isfinite(weights) & (weights >= 0)
    loans.table.reject_cells(
        name, ~is_valid, "is not a weight", "Each loan needs a number from 0 up."
    )
    loans = loans.replace_outcomes(weights=weights)
    if zero_count := int(np.sum(weights == 0)):
        note = f"Left out {format_count(zero_count, 'loan')} of weight 0."
        return loans.take(np.flatnonzero(weights)).add_notes(note)
    return loans


def _are_counts(loans: Loans, settings: Settings) -> bool:
    """Return whether the weights are frequency counts rather than sampling weights.

    A sampled row is one observation whatever its weight. A count of 500 is 500 observations.
    """
    weights = loans.outcomes.weights
    if weights is None or not settings.weight or settings.weight_kind:
        return weights is not None and settings.weight_kind == "counts"
    roles = {loans.table.find(settings.target), loans.table.find(settings.weight)}
    others = [cells for cells in loans.table.frame if cells.name not in roles]
    cardinalities = [
        (cells, cells.n_unique() / len(cells)) for cells in others if not is_opaque(cells)
    ]
    # Row numbers and totals differ between the two rows of a set, and so on all or most rows.
    paired_fraction = max(
        _compute_paired_fraction(
            [cells for cells, distinct_fraction in cardinalities if distinct_fraction < limit],
            loans.outcomes.defaults,
        )
        for limit in (0.9, 1)
    )
    if np.all(weights % 1 == 0):
        return bool(paired_fraction and weights.max() > 1)
    if paired_fraction < 0.9:  # Such as rejected applicants, entered once with each outcome.
        return False
    raise SettingsError(
        "The table has a row of defaults and a row of good loans for each set of values, but its "
        f"weights in {settings.weight} are not whole numbers. If they are numbers of loans, set "
        'weight_kind = "counts". If each row is one loan, set weight_kind = "sampling".'
    )


def find_count_column(loans: Loans, settings: Settings) -> str | None:
    """Return the count column, if the table has one row for each set of values and outcome.

    Read as one loan per row, such a table has a default rate near 0.5.
    """
    table, defaults = loans.table, loans.outcomes.defaults
    if len(table.names) > _MAX_COUNT_TABLE_COLUMNS or defaults.mean() < 0.25:
        return None
    skipped = {table.find(settings.target), loans.id_column}
    columns = [cells for cells in table.frame if cells.name not in skipped and not is_opaque(cells)]
    for cells in columns:
        if not holds_numbers(table, cells.name):
            continue
        values = convert_to_numbers(table, cells.name).values
        others = [other for other in columns if other is not cells]
        if not np.all(np.isfinite(values) & (values == np.rint(values)) & (values >= 0)):
            continue
        is_imbalanced = values[~defaults].sum() > 2 * values[defaults].sum()
        if is_imbalanced and _compute_paired_fraction(others, defaults) > 0.5:
            return cells.name
    return None


def _compute_paired_fraction(columns: list[pl.Series], defaults: Bools) -> float:
    """Return the fraction of rows that match exactly one row with the opposite outcome.

    Return 0 if that could be coincidence: coincidental matches agree in outcome at least half the
    time.
    """
    hashes = np.zeros(len(defaults), np.uint64)
    for cells in columns:
        hashes = hashes * np.uint64(31) + cells.hash().to_numpy()
    pair_count = len(np.intersect1d(hashes[defaults], hashes[~defaults]))
    repeat_count = len(hashes) - len(np.unique(hashes)) - pair_count
    is_significant = pair_count >= min(20, len(hashes) / 4) and repeat_count <= pair_count / 10
    return 2 * pair_count / len(hashes) if is_significant else 0.0


def _expand_counts(loans: Loans) -> Loans:
    """Expand counts to one row per loan, so that splits and validation operate on loans.

    Above the row limit each row represents several loans, and its weight preserves every rate.
    """
    counts = loans.outcomes.loan_weights
    max_rows = min(_MAX_EXPANDED_ROWS, _MAX_EXPANDED_CELLS // len(loans.table.names))
    copies = np.ceil(counts / max(counts.sum() / max_rows, 1)).astype(np.intp)
    rows = np.repeat(np.arange(len(counts)), copies)
    weights: Floats = (counts / copies)[rows]
    note = (
        f"The weights are read as counts: {len(counts):,} rows hold {counts.sum():,.0f} loans, "
        f"which are spread over {len(rows):,} rows. If each row is one sampled loan, set "
        'weight_kind = "sampling".'
    )
    expanded = loans.take(rows).replace_outcomes(weights=None if np.all(weights == 1) else weights)
    return replace(expanded.add_notes(note), from_counts=True)


def _apply_dates(loans: Loans, unresolved: Table, settings: Settings) -> Loans:
    """Return `loans` with dates and the horizon applied. `unresolved` has the other rows' dates."""
    (name,) = unresolved.names
    has_horizon = bool(settings.as_of or settings.default_date or settings.end_date)
    dates, is_calendar = vintages.read_dates(loans.table, name, need_calendar=has_horizon)
    hint = "Each loan needs one, so that the latest can be held out."
    loans.table.reject_cells(name, ~np.isfinite(dates), "is not a date", hint)
    unresolved_dates = vintages.read_valid_dates(unresolved, name, need_calendar=has_horizon)
    timeline = vintages.Timeline(is_calendar, unresolved_dates)
    loans = replace(
        loans.replace_outcomes(dates=dates, has_calendar_dates=is_calendar), timeline=timeline
    )
    if settings.default_date:
        column = loans.table.find(settings.default_date, "--default-date")
        defaults, horizon = loans.outcomes.defaults, settings.horizon_months or 0
        loans = loans.add_notes(*iter_cure_notes(loans.table, column, dates, defaults, horizon))
    if settings.has_durations:
        return loans
    if settings.as_of:
        mature = has_matured(dates, settings)
        loans, dates = _drop_immature(loans, np.flatnonzero(mature), settings), dates[mature]
        if open_count := int(has_matured(unresolved_dates, settings).sum()):
            loans = loans.add_notes(
                f"Of the loans with no outcome, {open_count:,} are older than the horizon. If they "
                "survived it, add their label to --good: leaving them out raises every PD."
            )
    if settings.default_date:
        column = loans.table.find(settings.default_date, "--default-date")
        target, notes = build_target(loans.table, column, dates, loans.outcomes.defaults, settings)
        loans = loans.replace_outcomes(target=target).add_notes(*notes)
    return loans


def _apply_durations(loans: Loans, settings: Settings) -> Loans:
    outcomes = loans.outcomes
    target, notes = read_target(loans.table, outcomes.defaults, outcomes.dates, settings)
    loans = loans.replace_outcomes(target=target).add_notes(*notes)
    assert target.duration is not None
    if not target.duration.any():
        raise DataError(f"No loan had been watched for a month by {settings.as_of}. Check --as-of.")
    if new_count := int(np.sum(target.duration == 0)):
        note = f"Left out {format_count(new_count, 'loan')} observed for less than a month."
        return loans.take(np.flatnonzero(target.duration)).add_notes(note)
    return loans


def _drop_immature(loans: Loans, mature: Ints, settings: Settings) -> Loans:
    """Keep only the `mature` rows. Keeping immature defaults alone would bias PDs upwards."""
    period_text = (
        f"watched for {format_count(settings.horizon_months or 0, 'month')} by {settings.as_of}"
    )
    if not len(mature):
        raise DataError(f"No loan had been {period_text}. Check --as-of, --date and the horizon.")
    mature_loans = loans.take(mature)
    if immature_count := len(loans.table) - len(mature):
        default_count = int(loans.outcomes.defaults.sum() - mature_loans.outcomes.defaults.sum())
        return mature_loans.add_notes(
            f"Left out {format_count(immature_count, 'loan')} too young to have been "
            f"{period_text}, {format_count(default_count, 'default')} among them."
        )
    return mature_loans


def _encode_groups(table: Table, name: str, *, allow_blank: bool = False) -> Ints:
    """Return group indices in order of appearance, so that the id dtype cannot change a split.

    With `allow_blank`, a row without an id is a group of its own.
    """
    ids = parse_text(table, name).str.to_lowercase()
    if allow_blank:  # An upper-case prefix cannot collide with the lower-case ids.
        ids = ids.fill_null("ROW" + pl.int_range(len(ids), eager=True).cast(pl.String))
    hint = "Each loan needs one, so that no borrower is on both sides of a split."
    table.reject_cells(name, ids.is_null().to_numpy(), "names no group", hint)
    distinct = ids.unique(maintain_order=True)
    numbers = ids.replace_strict(distinct, np.arange(len(distinct)), return_dtype=pl.Int64)
    return numbers.to_numpy().astype(np.intp)
