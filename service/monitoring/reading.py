"""Read the ledger's decisions with their outcomes, for monitoring and recalibration."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from datetime import date

import numpy as np

from pdscore.model_store import Store, Version
from pdscore.model_store.storage import StorageError
from pdscore.scoring.errors import StoreError
from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.observation import build_reported_target
from pdscore.scoring.target import Days, Event, Target, add_months
from pdscore.scoring.values import Bools, Floats
from pdscore.service.ledger import Ledger
from pdscore.service.ledger.reading import (
    DecisionArrays,
    RefusalRecord,
    load_version,
    read_decision_arrays,
    read_refusals,
)
from pdscore.service.monitoring.findings import Query

# Lenders report at month ends, so the last report inside the horizon may be this much before it.
_REPORTING_GAP = np.timedelta64(31, "D")


@dataclass(frozen=True)
class VersionPage:
    """A page of one version's decisions, as arrays with one entry per decision."""

    version: Version
    day: Days
    is_primary: Bools
    """Whether it is the one decision that counts for its application."""
    coded: Floats
    """Fields × decisions."""
    pd: Floats
    approved: Bools
    """Approved by the model."""
    offered: Bools
    """Approved after any override."""
    not_taken: Bools
    is_booked: Bools
    """Whether a report shows that the loan was made."""
    defaulted: Bools
    """Defaulted within the horizon."""
    is_known: Bools
    """Whether the outcome within the horizon is known."""
    target: Target
    """Not limited to the horizon. A performing loan is censored at its last report, and a
    decision without a reported loan has a duration of 0."""

    @property
    def is_loan(self) -> Bools:
        """Whether it is booked, or is an offer that is not reported as not taken."""
        return self.is_booked | (self.offered & ~self.not_taken)

    def take(self, rows: Bools) -> "VersionPage":
        arrays = {field.name: getattr(self, field.name)[..., rows] for field in fields(self)[1:-1]}
        return replace(self, target=self.target.take(rows), **arrays)


class DecisionReader:
    """Reads the decisions that `query` selects, and counts those whose version cannot be loaded."""

    def __init__(self, ledger: Ledger, store: Store, query: Query) -> None:
        self.excluded_counts: Counter[str] = Counter()
        """Counts of excluded decisions, by load error."""
        self._ledger, self._store, self._query = ledger, store, query
        self._versions: dict[tuple[int, str | None], Version | str] = {}

    def iter_pages(
        self, horizon_months: int | None = None, *, all_versions: bool = False
    ) -> Iterator[VersionPage]:
        """Yield pages of decisions, including those before `since`, which may contain a launch.

        `horizon_months` replaces that of the version that made each decision. `all_versions`
        includes the versions that the query excludes, whose launches are baselines too.
        """
        since = np.datetime64(self._query.since or date.min)
        for columns in read_decision_arrays(self._ledger, callers=self._query.callers):
            is_requested = self._query.version in (None, columns.version)
            if not (is_requested or all_versions):
                continue
            version = self.load_version(columns.version, columns.sha256)
            if isinstance(version, Version):
                yield _build_page(
                    version, columns, horizon_months or version.provenance.horizon_months
                )
            elif is_requested and (decision_count := int((columns.day >= since).sum())):
                self.excluded_counts[version] += decision_count

    def iter_invalid_counts(self) -> Iterator[tuple[Version, RefusalRecord]]:
        """Yield each count of invalid applications whose version is requested and can be loaded."""
        for record in read_refusals(self._ledger, self._query.callers, self._query.since):
            if self._query.version in (None, record.version):
                version = self.load_version(record.version, None)
                if isinstance(version, Version):
                    yield version, record

    def load_version(self, number: int, sha256: str | None) -> Version | str:
        """Return the version, or the reason why it cannot be loaded."""
        if (number, sha256) not in self._versions:
            store = self._store
            try:
                version = load_version(store, number, sha256) if sha256 else store.load(number)
                self._versions[number, sha256] = self._versions[number, None] = version
            except StorageError:  # A storage outage does not imply that the version is missing.
                raise
            except StoreError:  # Its message has the store's path, which callers must not see.
                self._versions[number, sha256] = (
                    f"Version {number} is missing, is damaged or has another hash: "
                    "`pdscore replay` says which."
                )
        return self._versions[number, sha256]


def _build_page(version: Version, columns: DecisionArrays, horizon: int | None) -> VersionPage:
    outcome, day, report_date = columns.outcome, columns.day, columns.outcome_date
    target = labels = build_reported_target(outcome, day, report_date)
    is_performing = outcome == "performing"
    is_booked = is_known = is_performing | (target.event != Event.CENSORED)
    if horizon is not None:
        labels, is_known = target.censor(horizon), target.is_known_at(horizon)
        is_open = is_performing & ~is_known
        is_known[is_open] = (
            add_months(day[is_open], horizon) <= report_date[is_open] + _REPORTING_GAP
        )
    return VersionPage(
        version,
        day,
        columns.is_primary,
        columns.coded,
        columns.pd,
        columns.approved,
        columns.final_approved,
        outcome == "not_taken",
        is_booked,
        labels.defaults,
        is_known,
        target,
    )


def recode_field(page: VersionPage, field: Field) -> Floats:
    """Return the page's values in the coding of `field`, which belongs to another version."""
    source_fields = page.version.model.fields
    row = [source.name for source in source_fields].index(field.name)
    source = source_fields[row]
    values: Floats = page.coded[row].copy()
    if isinstance(source, CategoryField):
        is_level = values >= 0
        codes = np.array([field.encode(level) for level in source.levels])
        values[is_level] = codes[values[is_level].astype(np.intp)]
    return values
