"""Each version's drift baselines: its own launch, and those inherited from earlier versions."""

from collections import Counter

from pdscore.model_store import Store, Version
from pdscore.scoring.stats.drift import Profile
from pdscore.service.ledger import Ledger
from pdscore.service.monitoring.cohorts import (
    LAUNCH_APPLICATIONS,
    FieldBaseline,
    VersionCohorts,
    format_period,
    pool_profiles,
)
from pdscore.service.monitoring.drift import DriftEvaluator, has_min_applications
from pdscore.service.monitoring.findings import (
    MIN_COHORT_COUNT,
    TEST_FAMILY_COUNT,
    AlarmLimits,
    Drift,
    Finding,
    Query,
)
from pdscore.service.monitoring.launch_counts import read_launches, select_launches
from pdscore.service.monitoring.reading import DecisionReader
from pdscore.service.monitoring.vintages import LoanMonthCounts


def count_cohorts(
    ledger: Ledger, store: Store, query: Query, *, with_loan_months: bool = False
) -> tuple[list[VersionCohorts], Counter[str]]:
    """Return each version's cohorts, and the counts of excluded decisions by load error.

    `with_loan_months` adds the counts for early defaults, which need every loan's hazards.
    """
    reader, today = DecisionReader(ledger, store, query), ledger.get_current_date()
    versions: dict[int, VersionCohorts] = {}

    def get_cohorts(version: Version) -> VersionCohorts:
        if version.number not in versions:
            previous = next(reversed(versions.values()), None)
            inherited = _inherit_baselines(previous, query.limits) if previous else {}
            versions[version.number] = VersionCohorts(version, inherited)
            is_requested = query.version in (None, version.number)
            if with_loan_months and is_requested and version.model.term_structure:
                versions[version.number].loan_months = LoanMonthCounts()
        return versions[version.number]

    for key, launch in select_launches(read_launches(ledger), query.callers).items():
        if isinstance(stored_version := reader.load_version(*key), Version):
            cohorts = get_cohorts(stored_version)
            cohorts.stored_launch, cohorts.applications_read = launch, LAUNCH_APPLICATIONS
    for page in reader.iter_pages(all_versions=True):
        cohorts = get_cohorts(page.version)
        is_requested = query.version in (None, page.version.number)
        if is_requested or cohorts.applications_read < LAUNCH_APPLICATIONS:
            cohorts.add(page, query, today)
    for version, record in reader.iter_invalid_counts():
        period = format_period(record.day, query.period)
        cohort = get_cohorts(version).get_cohort(period, is_future=record.day > today)
        if record.cause:
            cohort.error_counts[record.field, record.cause] += record.applications
        else:
            cohort.invalid_count += record.applications
    requested = [
        cohorts
        for number, cohorts in sorted(versions.items())
        if query.version in (None, number) and (cohorts.by_period or cohorts.future)
    ]
    return requested, reader.excluded_counts


def evaluate_drift(
    cohorts: VersionCohorts, limits: AlarmLimits, significance: float
) -> tuple[dict[str, tuple[Drift, list[Finding]]], Profile | None]:
    """Return the drift and findings of each period in `cohorts`, and the version's launch."""
    results, launch = {}, cohorts.stored_launch
    for period, cohort in sorted((cohorts.launch_before_since | cohorts.by_period).items()):
        results[period] = drift, _ = DriftEvaluator(cohort, launch, limits, significance).evaluate()
        # At low volume a launch spans several periods. Exclude those that have drifted.
        if drift["verdict"] != "alarm" or not has_min_applications(launch):
            launch = pool_profiles([launch, cohort.launch_profile])
    return {period: results[period] for period in sorted(cohorts.by_period)}, launch


def compute_launch(cohorts: VersionCohorts, limits: AlarmLimits) -> Profile | None:
    """Return the version's launch, or None if it has too few applications to be a baseline."""
    significance = limits.significance / TEST_FAMILY_COUNT / MIN_COHORT_COUNT
    _, launch = evaluate_drift(cohorts, limits, significance)
    return launch if has_min_applications(launch) else None


def _inherit_baselines(previous: VersionCohorts, limits: AlarmLimits) -> dict[str, FieldBaseline]:
    """Return the baselines, by field name, for the version launched after `previous`.

    The launch of `previous` replaces a baseline unless it is materially further from training.
    """
    baselines = dict(previous.inherited)
    if launch := compute_launch(previous, limits):
        for field in previous.version.model.fields:
            candidate = FieldBaseline(previous.version, field, launch)
            current = baselines.get(field.name)
            if (
                current is None
                or current.field.kind != field.kind
                or (
                    candidate.training_psi <= current.training_psi + limits.psi
                    and candidate.excess_rate < current.excess_rate + limits.rate_rise
                )
            ):
                baselines[field.name] = candidate
    return baselines
