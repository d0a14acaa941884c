"""Selects the loans to recalibrate on, from a file or the ledger."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from pdscore.model_store import Version
from pdscore.model_store.evidence import Check
from pdscore.scoring.errors import DataError
from pdscore.scoring.model import Model
from pdscore.scoring.scorer import Scores
from pdscore.scoring.status import AVERAGED, REJECTED, Status, build_field_message
from pdscore.scoring.target import Event, Target
from pdscore.scoring.term_structure import TermScorer
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.dataset import Dataset, Outcomes
from pdscore.training.data.duplicates import group_duplicates
from pdscore.training.data.durations import limit_to_terms
from pdscore.training.data.fingerprints import (
    exceeds_collision_rate,
    hash_columns,
    hash_rows,
    recognise_rows,
)
from pdscore.training.data.ledger_table import LEDGER_NAME
from pdscore.training.data.loans import Loans
from pdscore.training.evaluation.assess import EvaluationRows, build_averaging_scorer
from pdscore.training.evaluation.maturity import check_maturity
from pdscore.training.evaluation.sample import Sample, read_sample
from pdscore.training.io.names import filter_matching_names, format_count, format_list
from pdscore.training.io.reading import Source
from pdscore.training.io.table import Table
from pdscore.training.recalibration.change_points import (
    MIN_CHANGE_RATIO,
    EventSeries,
    find_last_change_point,
)
from pdscore.training.recalibration.hazards import sample_loan_months
from pdscore.training.settings import Settings

_MIN_LOANS_PER_OUTCOME = 25
_MAX_REJECTED_FRACTION = 0.2
_OVERRIDE_HINT = "give --one-loan-a-row"


@dataclass(frozen=True)
class RecalibrationDataset:
    """Labelled loans, from a file or from the ledger, coded for the version to recalibrate."""

    loans: Dataset
    trained_on: Bools | None
    """Mask of the loans that the version was fitted to, or None if unknown."""
    name: str | None
    sha256: str
    notes: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    """Checks of the labels, such as whether the latest loans have matured."""
    table: Table | None = None
    is_missing_sample_weights: bool = False
    """Whether the loans have no weights but include the model's weighted training sample."""

    @classmethod
    def from_file(
        cls, source: Source, parent: Version, settings: Settings, *, one_loan_a_row: bool = False
    ) -> "RecalibrationDataset":
        """Read `source` with `settings`, which come from `load_evaluation_settings` for `parent`.

        `one_loan_a_row` disables the detection of counts, weights and duplicate loans.
        """
        sample = read_sample(source, parent, settings)
        loans, trained_on = sample.loans, sample.trained_on
        if not loans.labelled:
            raise DataError(
                f"{loans.name or 'The table'} has no outcomes in a column {settings.target}. If "
                "they are in another, name it with --target."
            )
        for role in ("weight", "date", "default_date", "end_date", "duration"):
            # Columns inherited from training are optional; explicitly named ones are required.
            if (name := getattr(settings, role)) not in (
                None,
                parent.provenance.settings.get(role),
            ):
                loans.table.find(name, f"--{role.replace('_', '-')}")
        if not one_loan_a_row and (name := sample.likely_weight):
            raise DataError(
                f"{name} looks like the number of loans that each row represents, and leaving it "
                f"out would distort every PD. Give --weight {name}. If it is not, {_OVERRIDE_HINT}."
            )
        if trained_on is None and sample.is_training_data:
            trained_on = np.ones(len(sample.dataset), bool)
        if not (one_loan_a_row or loans.from_counts):
            loans = _group_duplicate_loans(sample, trained_on)
        maturity, _ = check_maturity(loans, sample.settings)
        return cls(
            replace(sample.dataset, outcomes=loans.outcomes),
            trained_on,
            loans.name,
            loans.sha256,
            loans.notes,
            checks=(maturity,) if maturity else (),
            table=loans.table,
            is_missing_sample_weights=sample.is_missing_sample_weights,
        )

    @classmethod
    def from_ledger_loans(
        cls, loans: Dataset, decided_by: Ints, parent: Version, notes: Sequence[str]
    ) -> "RecalibrationDataset":
        """Build a dataset from `loans`; `decided_by` holds each decision's version number."""
        # A version cannot have been fitted to a loan that it, or a later version, decided.
        trained_on, earlier = np.zeros(len(loans), bool), decided_by < parent.number
        known = recognise_rows(parent.trained_rows, loans.coded[:, earlier])
        if known is not None:
            trained_on[earlier] = known
        digest = hashlib.sha256(np.vstack([loans.coded, loans.outcomes.defaults]).tobytes())
        is_unknown = known is None and earlier.any()
        return cls(
            loans, None if is_unknown else trained_on, LEDGER_NAME, digest.hexdigest(), (*notes,)
        )

    @property
    def from_ledger(self) -> bool:
        return self.table is None


class LedgerLoans(Protocol):
    """Arrays of loans; `coded` is fields × loans, and `day` is the decision date."""

    @property
    def coded(self) -> Floats: ...

    @property
    def day(self) -> NDArray[np.datetime64]: ...

    @property
    def decided_by(self) -> Ints: ...

    @property
    def notes(self) -> Sequence[str]: ...

    @property
    def target(self) -> Target: ...


def select_ledger_loans(
    parent: Version, source: LedgerLoans, *, all_periods: bool
) -> RecalibrationDataset:
    """Select loans since the last change in the level of events, or all if `all_periods`."""
    model, target, target_notes = parent.model, source.target, list[str]()
    if target.duration is not None:
        # `limit_to_terms` turns a prepayment at the term back into a repayment.
        events = target.event.copy()
        events[events == Event.REPAID] = Event.PREPAID
        terms = TermScorer(model).read_terms(source.coded)
        target, target_notes = limit_to_terms(
            replace(target, event=events), terms, model.horizon_months or 0
        )
    loans = Dataset(model.fields, source.coded, Outcomes(target))
    months = source.day.astype("M8[M]").astype(np.intp)
    start = months.min()
    if not all_periods:
        start = find_last_change_point(_build_event_series(model, loans, months))
    rows = np.flatnonzero(months >= start)
    days = source.day[rows]
    period = f"The loans were decided from {days.min()} to {days.max()}."
    notes = [period, *source.notes, *target_notes]
    if excluded_count := len(loans) - len(rows):
        subject = "defaults" if target.duration is None else "defaults or prepayments"
        notes.append(
            f"Left out {excluded_count:,} earlier loans, because the level of {subject} changed in "
            f"{np.datetime64(int(start), 'M')}. --since chooses another start."
        )
    return RecalibrationDataset.from_ledger_loans(
        loans.take(rows), source.decided_by[rows], parent, notes
    )


def _build_event_series(model: Model, loans: Dataset, vintages: Ints) -> list[EventSeries]:
    scores = build_averaging_scorer(model).score(loans.coded)
    if loans.outcomes.target.duration is None:
        defaults = loans.outcomes.defaults.astype(np.float64)
        return [EventSeries(vintages, vintages, defaults, np.nan_to_num(scores.pd))]
    return [
        series
        for months in sample_loan_months(model, EvaluationRows.from_dataset(model, loans))
        for series in months.to_event_series(vintages[scores.worst < REJECTED])
    ]


def _group_duplicate_loans(sample: Sample, trained_on: Bools | None) -> Loans:
    """Group loans that are equal in every candidate field, used or not, as training does."""
    loans, parent = sample.loans, sample.version
    is_new = np.ones(len(loans.table), bool) if trained_on is None else ~trained_on
    if not is_new.any():
        return loans
    unused = [
        column.name
        for column in parent.model.unused
        if column.name not in parent.provenance.kept_out
    ]
    hashes = hash_rows(sample.dataset.coded, np.zeros(len(is_new), np.uint64))
    hashes = hash_columns(hashes, loans.table, filter_matching_names(loans.table.names, unused))
    hint = f"copies of defaults would raise every PD. If all are different loans, {_OVERRIDE_HINT}"
    return group_duplicates(loans, hashes, is_new, hint) or loans


def select_usable_loans(
    parent: Version, dataset: RecalibrationDataset, base_rate: float | None
) -> tuple[Bools, list[str]]:
    """Return a mask of valid loans that `parent` was not fitted to, and notes on exclusions."""
    notes, number = list(dataset.notes), parent.number
    scores = build_averaging_scorer(parent.model).score(dataset.loans.coded)
    usable = scores.worst < REJECTED
    notes += _iter_value_notes(parent.model, scores, dataset)
    seen = usable & (False if dataset.trained_on is None else dataset.trained_on)
    if seen.any():
        notes.append(f"Left out {seen.sum():,} loans that version {number} was fitted to.")
        usable &= ~seen
    if not base_rate:
        _reject_biased_remainder(parent, dataset, seen, usable)
        if parent_base_rate := parent.provenance.settings.get("base_rate"):
            notes.append(
                f"These loans' own default rate replaces the base rate of {parent_base_rate}."
            )
    return usable, notes


def _reject_biased_remainder(
    parent: Version, dataset: RecalibrationDataset, seen: Bools, remaining: Bools
) -> None:
    """Raise DataError if excluding an outcome-sampled training set would bias the default rate."""
    settings, defaults = parent.provenance.settings, dataset.loans.outcomes.defaults
    parent_base_rate, rows = settings.get("base_rate"), (dataset.loans.coded, dataset.table)
    if dataset.from_ledger:
        is_sample = (parent_base_rate or settings.get("weight")) and _is_rate_shifted(
            seen, remaining, defaults
        )
    elif parent_base_rate:
        is_sample = exceeds_collision_rate(seen, parent.trained_rows, *rows)
        is_sample = is_sample or _is_rate_shifted(seen, remaining, defaults)
    else:
        is_sample = dataset.is_missing_sample_weights
    if is_sample:
        cause = (
            f"its PDs are shifted to {parent_base_rate}" if parent_base_rate else "they had weights"
        )
        alternative = (
            "--since a later day" if dataset.from_ledger else "a file of later loans alone"
        )
        raise DataError(
            f"These loans include those that version {parent.number} was fitted to, whose default "
            f"rate was not taken at face value: {cause}. Without them, the rate of the rest may "
            f"be far from the population's. Give --base-rate, or {alternative}."
        )


def _is_rate_shifted(seen: Bools, remaining: Bools, defaults: Bools) -> bool:
    """Return whether excluding `seen` shifts the default rate materially and significantly."""
    if not (seen.any() and remaining.any()):
        return False
    overall_rate, remaining_rate = defaults[seen | remaining].mean(), defaults[remaining].mean()
    variance = (
        overall_rate * (1 - overall_rate) * (1 / remaining.sum() - 1 / (seen | remaining).sum())
    )
    return bool(
        abs(remaining_rate - overall_rate)
        > max((MIN_CHANGE_RATIO - 1) * overall_rate, 4 * variance**0.5)
    )


def _iter_value_notes(model: Model, scores: Scores, dataset: RecalibrationDataset) -> Iterator[str]:
    """Yield notes that count the loans with a rejected or unknown value.

    Raise DataError if a file exceeds `_MAX_REJECTED_FRACTION`: rejected loans are rarely a random
    sample, so the remainder would represent a different population.
    """
    is_rejected = scores.status >= REJECTED
    if rejected_count := int(is_rejected.any(axis=0).sum()):
        field = int(is_rejected.sum(axis=1).argmax())
        row = int(is_rejected[field].argmax())
        status = Status(scores.status[field, row])
        cause = build_field_message(model.fields[field], status)["message"]
        loan_count = len(dataset.loans)
        if dataset.table is not None and rejected_count > _MAX_REJECTED_FRACTION * loan_count:
            raise DataError(
                f"The model refuses {rejected_count:,} of the {loan_count:,} loans, and the rest "
                f"may not be typical. Most often, {cause} "
                f"(as on {dataset.table.describe_row(row)}). Correct or remove these loans."
            )
        count = format_count(rejected_count, "loan")
        yield f"Left out {count} with a value that the model refuses: {cause}."
    is_unknown = (scores.status >= AVERAGED) & (scores.worst < REJECTED)
    if unknown_count := int(is_unknown.any(axis=0).sum()):
        names = [model.fields[field].name for field in np.flatnonzero(is_unknown.any(axis=1))]
        yield (
            f"In {format_count(unknown_count, 'loan')}, a value of {format_list(names)} that "
            "training never saw was scored at its field’s average."
        )


def require_min_loans(loans: Dataset, notes: list[str]) -> None:
    goods, defaults = np.bincount(loans.outcomes.defaults, minlength=2)
    if min(goods, defaults) < _MIN_LOANS_PER_OUTCOME:
        problem = (
            f"Too few loans to recalibrate on: {format_count(defaults, 'default')} and "
            f"{format_count(goods, 'good loan')}. At least {_MIN_LOANS_PER_OUTCOME} of each "
            "are needed."
        )
        raise DataError(" ".join([problem, *notes]))
