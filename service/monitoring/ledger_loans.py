"""Read the ledger's loans that can recalibrate a version."""

from dataclasses import dataclass, replace
from datetime import date

import numpy as np

from pdscore.model_store import Store, Version
from pdscore.scoring.errors import DataError
from pdscore.scoring.observation import COVERAGE_HINT, censor_to_reported_months
from pdscore.scoring.target import Days, Target, add_months
from pdscore.scoring.term_structure import TermScorer
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.service.ledger import Ledger
from pdscore.service.monitoring.findings import Query
from pdscore.service.monitoring.reading import DecisionReader, VersionPage, recode_field


@dataclass(frozen=True)
class LedgerLoans:
    """Loans with their outcomes, encoded for one version."""

    coded: Floats
    target: Target
    day: Days
    decided_by: Ints
    """The number of the version that made each decision."""
    last_decision: date
    """The day of the ledger's latest decision, whether or not it is among the loans."""
    notes: tuple[str, ...]
    """Descriptions of the excluded loans."""

    def take(self, rows: Bools, exclusion_notes: list[str]) -> "LedgerLoans":
        arrays = self.coded[:, rows], self.target.take(rows), self.day[rows], self.decided_by[rows]
        return LedgerLoans(*arrays, self.last_decision, (*self.notes, *exclusion_notes))


def read_ledger_loans(
    ledger: Ledger, store: Store, version: Version, query: Query, *, with_durations: bool = False
) -> LedgerLoans:
    """Return the loans that can recalibrate `version`, whichever version decided them.

    These are the loans observed for the full horizon or, if `with_durations` is set, all loans
    with a month of known exposure.
    """
    horizon = version.provenance.horizon_months
    if horizon is None:
        raise DataError(
            f"Version {version.number} has no horizon, so no loan in the ledger ever matures. Give "
            "a labelled file, or train again with horizon_months."
        )
    reader, fields = DecisionReader(ledger, store, query), version.model.fields
    since, today = np.datetime64(query.since or date.min), np.datetime64(ledger.get_current_date())
    pages, incompatible_count, last_decision = list[VersionPage](), 0, date.min
    for page in reader.iter_pages(horizon):
        last_decision = max([last_decision, *np.unique(page.day[page.day <= today]).tolist()])
        is_eligible = with_durations or add_months(page.day, horizon) <= today
        page = page.take(page.is_primary & page.is_loan & (page.day >= since) & is_eligible)
        available = {(field.name, field.kind) for field in page.version.model.fields}
        if any((field.name, field.kind) not in available for field in fields):
            incompatible_count += len(page.day)
        elif len(page.day):
            pages.append(replace(page, coded=np.array([recode_field(page, x) for x in fields])))
    notes = [
        f"Left out {count:,} decisions. {reason}"
        for reason, count in reader.excluded_counts.items()
    ]
    if incompatible_count:
        notes.append(f"Left out {incompatible_count:,} loans that were decided on other fields.")
    if not pages and with_durations:
        raise _build_no_exposure_error(notes)
    if not pages:
        message = f"The ledger has no loan whose {horizon} months have passed."
        raise DataError(" ".join([message, *notes, "Wait, or give a labelled file."]))

    coded, day, defaulted, is_known, is_booked = (
        np.concatenate([getattr(page, name) for page in pages], axis=-1)
        for name in ("coded", "day", "defaulted", "is_known", "is_booked")
    )
    event, duration = (
        np.concatenate([getattr(page.target, name) for page in pages])
        for name in ("event", "duration")
    )
    target = Target(event, duration) if with_durations else Target.from_defaults(defaulted)
    decided_by = np.concatenate([np.full(len(page.day), page.version.number) for page in pages])
    loans = LedgerLoans(coded, target, day, decided_by, last_decision, tuple(notes))
    if with_durations:
        return _select_reported_months(loans, is_booked, version, today)
    return _select_covered_vintages(loans, is_known, query.limits.min_coverage)


def _select_reported_months(
    loans: LedgerLoans, is_booked: Bools, version: Version, today: np.datetime64
) -> LedgerLoans:
    """Censor `loans` to the months whose exposure is known, and exclude those with none."""
    terms = TermScorer(version.model).read_terms(loans.coded)
    target = censor_to_reported_months(loans.target, loans.day, today, terms, is_booked=is_booked)
    assert target.duration is not None
    is_observed, notes = target.duration > 0, []
    if omitted_count := int((~is_observed).sum()):
        notes.append(f"Offers left out for lack of a reported month: {omitted_count:,}.")
    if late_count := int((loans.target.defaults & ~target.defaults).sum()):
        notes.append(f"Defaults not counted until other loans are reported: {late_count:,}.")
    if not is_observed.any():
        raise _build_no_exposure_error([*loans.notes, *notes])
    return replace(loans, target=target).take(is_observed, notes)


def _build_no_exposure_error(notes: list[str]) -> DataError:
    return DataError(" ".join(["The ledger has no loan to recalibrate on.", COVERAGE_HINT, *notes]))


def _select_covered_vintages(
    loans: LedgerLoans, is_known: Bools, min_coverage: float
) -> LedgerLoans:
    """Return the loans with a known outcome, in the months that have at least `min_coverage`."""
    _, month_index = np.unique(loans.day.astype("M8[M]"), return_inverse=True)
    coverage = np.bincount(month_index, is_known) / np.bincount(month_index)
    is_covered, notes = coverage[month_index] >= min_coverage, []
    cause = f"under {min_coverage:.0%} of loans have an outcome for the whole horizon"
    if not is_covered.any():
        raise DataError(f"In every matured month, {cause}. Report the rest, good loans included.")
    if not is_covered.all():
        notes.append(f"Left out {(~is_covered).sum():,} loans of months in which {cause}.")
    if unreported_count := int((is_covered & ~is_known).sum()):
        notes.append(
            f"Left out {unreported_count:,} matured loans with no outcome. "
            "If defaults were reported first, the new PDs are too high."
        )
    return loans.take(is_covered & is_known, notes)
