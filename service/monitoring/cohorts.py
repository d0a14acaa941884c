"""Cohorts: each version's applications by period, counted in one pass over the ledger.

The ledger is read one page at a time, and a cohort's memory use is independent of its loan count.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import reduce
from operator import add

import numpy as np

from pdscore.model_store import Version
from pdscore.scoring.fields import Field
from pdscore.scoring.odds import logit
from pdscore.scoring.reference import Histogram
from pdscore.scoring.scale import Scale
from pdscore.scoring.stats.drift import Profile, compute_psi
from pdscore.scoring.stats.histogram import ScoreHistogram
from pdscore.scoring.target import add_months
from pdscore.scoring.values import Bools
from pdscore.service.monitoring.findings import Period, Query
from pdscore.service.monitoring.reading import VersionPage, recode_field
from pdscore.service.monitoring.vintages import LoanMonthCounts

LAUNCH_APPLICATIONS = 1_000
"""The size of a launch: a version's first applications, which are its drift baseline."""
_CONTRIBUTION_SAMPLE_SIZE = 1_000
"""The number of applications per page over which contributions are averaged."""


def format_period(day: date, period: Period) -> str:
    """Return the label of the `period` that contains `day`. Labels sort chronologically."""
    year, week, _ = day.isocalendar()
    return {
        "week": f"{year}-W{week:02}",
        "month": f"{day:%Y-%m}",
        "quarter": f"{day.year}-Q{(day.month + 2) // 3}",
        "year": f"{day.year}",
    }[period]


def get_period_start(day: date, period: Period) -> date:
    """Return the first day of the `period` that contains `day`."""
    return {
        "week": day - timedelta(day.weekday()),
        "month": day.replace(day=1),
        "quarter": date(day.year, day.month - (day.month - 1) % 3, 1),
        "year": date(day.year, 1, 1),
    }[period]


def pool_profiles(profiles: Iterable[Profile | None]) -> Profile | None:
    present = [profile for profile in profiles if profile]
    return reduce(add, present) if present else None


class LoanCounts:
    """Outcome counts of a cohort's offers. Loans with a known outcome are binned by PD."""

    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        self.not_taken = 0
        self.no_outcome = 0
        self.by_grade = np.zeros((3, len(scale.grades)))
        """Rows: loan count, default count and sum of PDs. Columns: grades."""
        self.overridden = np.zeros(3)
        """The same three totals, for loans that an underwriter approved against the model."""
        self.histogram = ScoreHistogram.from_rows(np.empty(0), np.empty(0, bool))

    @property
    def known_count(self) -> int:
        return int(self.by_grade[0].sum())

    @property
    def coverage(self) -> float | None:
        loans = self.known_count + self.no_outcome
        return self.known_count / loans if loans else None

    def add(self, page: VersionPage) -> None:
        is_known = page.is_known
        self.not_taken += int((page.offered & page.not_taken).sum())
        self.no_outcome += int((page.is_loan & ~is_known).sum())
        if is_known.any():
            pd, defaults = page.pd[is_known], page.defaulted[is_known]
            grades, grade_count = self.scale.find_grade_indices(pd), len(self.scale.grades)
            self.by_grade += [
                np.bincount(grades, weights, grade_count) for weights in (None, defaults, pd)
            ]
            overridden = (page.offered & ~page.approved)[is_known]
            self.overridden += overridden.sum(), defaults[overridden].sum(), pd[overridden].sum()
            self._merge(ScoreHistogram.from_rows(logit(pd.clip(1e-12, 1 - 1e-12)), defaults))

    def pool(self, other: "LoanCounts") -> None:
        self.not_taken += other.not_taken
        self.no_outcome += other.no_outcome
        self.by_grade += other.by_grade
        self.overridden += other.overridden
        if other.known_count:
            self._merge(other.histogram)

    def _merge(self, histogram: ScoreHistogram) -> None:
        counts = np.hstack(
            [
                (source.log_odds, source.goods, source.defaults)
                for source in (self.histogram, histogram)
            ]
        )
        self.histogram = ScoreHistogram.from_counts(*counts[:, counts[0].argsort()]).to_fine_bins()


@dataclass(frozen=True)
class FieldBaseline:
    """One field of an earlier version's launch, in that version's bins."""

    version: Version
    field: Field
    launch: Profile

    @property
    def training_histogram(self) -> Histogram:
        return self.version.reference.fields[self.field.name]

    @property
    def training_psi(self) -> float:
        """The PSI of the launch against the version's training population."""
        return compute_psi(
            self.training_histogram.counts, self.launch.fields[self.field.name].counts
        )

    @property
    def excess_rate(self) -> float:
        """The launch's unknown-value rate, plus the excess of its null rate over training's."""
        name, launch = self.field.name, self.launch
        null_excess = float(launch.fields[name].fractions[0] - self.training_histogram.fractions[0])
        return max(null_excess, 0) + launch.unknown[name] / launch.applications


@dataclass
class Cohort:
    """One version's applications in one period."""

    version: Version
    loans: LoanCounts
    baselines: dict[str, FieldBaseline]
    """By field name, for the fields that an earlier version shares."""
    baseline_histograms: dict[str, Histogram] = field(default_factory=dict)
    """Application counts in the bins of `baselines`."""
    decisions: int = 0
    applications: int = 0
    approved: int = 0
    overridden_approvals: int = 0
    """Applications that the model approved and an underwriter declined."""
    overridden_declines: int = 0
    pd_sum: float = 0.0
    last_day: date | None = None
    launch_profile: Profile | None = None
    """The cohort's applications that belong to the version's launch."""
    post_launch_profile: Profile | None = None
    invalid_count: int = 0
    error_counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Validation error counts by field and cause."""

    @property
    def matures_on(self) -> date | None:
        horizon = self.version.provenance.horizon_months
        if not (horizon and self.last_day):
            return None
        maturity_date: date = add_months(np.array([self.last_day], "M8[D]"), horizon)[0].item()
        return maturity_date

    def add(self, page: VersionPage, is_launch: Bools) -> None:
        self.applications += len(page.pd)
        self.approved += int(page.approved.sum())
        self.overridden_approvals += int((page.approved & ~page.offered).sum())
        self.overridden_declines += int((page.offered & ~page.approved).sum())
        self.pd_sum += float(page.pd.sum())
        self.last_day = max(self.last_day or date.min, page.day.max().item())
        self.launch_profile = pool_profiles([self.launch_profile, _build_profile(page, is_launch)])
        self.post_launch_profile = pool_profiles(
            [self.post_launch_profile, _build_profile(page, ~is_launch)]
        )
        self.loans.add(page)
        for name, baseline in self.baselines.items():
            counts = baseline.training_histogram.recount(recode_field(page, baseline.field))
            previous = self.baseline_histograms.get(name)
            self.baseline_histograms[name] = previous.add(counts) if previous else counts


@dataclass
class VersionCohorts:
    version: Version
    inherited: dict[str, FieldBaseline]
    stored_launch: Profile | None = None
    by_period: dict[str, Cohort] = field(default_factory=dict)
    future: dict[str, Cohort] = field(default_factory=dict)
    """Cohorts dated after today, by period. They are excluded from the launch and all tests."""
    launch_before_since: dict[str, Cohort] = field(default_factory=dict)
    """Launch applications that the query's `since` excludes, by period."""
    applications_read: int = 0
    loan_months: LoanMonthCounts | None = None
    """None unless the version's early defaults are to be tested."""

    def get_cohort(self, period: str, *, is_future: bool) -> Cohort:
        return self._get_or_create_cohort(self.future if is_future else self.by_period, period)

    def _get_or_create_cohort(self, cohorts: dict[str, Cohort], period: str) -> Cohort:
        if period not in cohorts:
            model = self.version.model
            kinds = {model_field.name: model_field.kind for model_field in model.fields}
            baselines = {
                name: baseline
                for name, baseline in self.inherited.items()
                if kinds.get(name) == baseline.field.kind
            }
            cohorts[period] = Cohort(self.version, LoanCounts(model.scale), baselines)
        return cohorts[period]

    def add(self, page: VersionPage, query: Query, today: date) -> None:
        is_future = page.day > np.datetime64(today)
        is_eligible = page.is_primary & ~is_future
        is_launch = is_eligible & (
            self.applications_read + np.cumsum(is_eligible) <= LAUNCH_APPLICATIONS
        )
        self.applications_read += int(is_eligible.sum())
        is_requested = page.day >= np.datetime64(query.since or date.min)
        if self.loan_months:
            self.loan_months.add(page.take(is_eligible & is_requested), today)
        days, day_index = np.unique(page.day, return_inverse=True)
        labels = [format_period(day, query.period) for day in days.tolist()]
        periods, period_index = np.unique(labels, return_inverse=True)
        is_launch_before_since = is_launch & ~is_requested
        for cohorts, rows in (
            (self.launch_before_since, is_launch_before_since),
            (self.by_period, is_requested & ~is_future),
            (self.future, is_requested & is_future),
        ):
            for index in np.unique(period_index[day_index[rows]]):
                cohort = self._get_or_create_cohort(cohorts, str(periods[index]))
                in_period = rows & (period_index[day_index] == index)
                cohort.decisions += int(in_period.sum())
                if (primary_rows := in_period & page.is_primary).any():
                    cohort.add(page.take(primary_rows), is_launch[primary_rows])


def _build_profile(page: VersionPage, rows: Bools) -> Profile | None:
    if not rows.any():
        return None
    scorer, reference = page.version.scorer, page.version.reference
    coded = page.coded.compress(rows, axis=1)
    return Profile.from_applications(
        scorer, reference, coded, page.pd[rows], explained=_CONTRIBUTION_SAMPLE_SIZE
    )
