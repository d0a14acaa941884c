"""Monitoring's entry point: count the ledger's cohorts, evaluate each, and list the problems."""

from collections.abc import Collection, Sequence
from datetime import date
from typing import cast

from pydantic_core import to_json

from pdscore.model_store import Store
from pdscore.model_store.history import Deployment
from pdscore.service.ledger import Ledger
from pdscore.service.ledger.binding import Binding
from pdscore.service.monitoring.backtest import BacktestEvaluator, build_untested_backtest
from pdscore.service.monitoring.cohorts import (
    Cohort,
    LoanCounts,
    VersionCohorts,
    get_period_start,
)
from pdscore.service.monitoring.disclosure import quantize_mean_pd
from pdscore.service.monitoring.drift import DriftEvaluator
from pdscore.service.monitoring.findings import (
    MIN_COHORT_COUNT,
    MIN_DISCLOSED_COUNT,
    TEST_FAMILY_COUNT,
    Alarm,
    AlarmLimits,
    Backtest,
    Caution,
    Drift,
    Finding,
    Monitoring,
    OverrideCounts,
    PeriodMonitoring,
    Query,
    Role,
    Severity,
    VersionMonitoring,
)
from pdscore.service.monitoring.launches import count_cohorts, evaluate_drift
from pdscore.service.monitoring.problems import (
    POOLED_PERIOD,
    build_persistent_caution,
    merge_findings,
    sort_by_urgency,
)
from pdscore.service.monitoring.summary import build_summary
from pdscore.service.monitoring.vintages import EarlyDefaultEvaluator

_FUTURE_REASON = "dated in the future"
_NO_HORIZON_REASON = "no horizon is stated: set horizon_months when training"
_LOW_COVERAGE_REASON = "low coverage"
_SELECTION_BIAS_NOTE = (
    "Outcomes exist only for loans that were made, so back-tests say nothing of declined "
    "applicants."
)


def monitor(ledger: Ledger, store: Store, query: Query) -> Monitoring:
    """Return the drift, back-tests and alarms of the decisions that `query` selects."""
    if query.since:
        query = query.model_copy(update={"since": get_period_start(query.since, query.period)})
    version_cohorts, excluded_counts = count_cohorts(ledger, store, query, with_loan_months=True)
    deployment = store.read_deployment()
    evaluator = _VersionEvaluator(
        version_cohorts, deployment, query.limits, ledger.get_current_date()
    )
    versions = [evaluator.evaluate_version(cohorts) for cohorts in version_cohorts]
    notes = [
        f"{count:,} decisions are left out. {reason}" for reason, count in excluded_counts.items()
    ]
    alarms = cast(list[Alarm], sort_by_urgency(evaluator.problems["alarm"]))
    cautions = [build_persistent_caution("left_out", note) for note in notes]
    cautions += sort_by_urgency(evaluator.problems["caution"])
    verdict, summary = build_summary(versions, alarms, cautions)
    return {
        "as_of": evaluator.today,
        "period": query.period,
        "verdict": verdict,
        "summary": summary,
        "alarms": alarms,
        "cautions": cautions,
        "left_out": excluded_counts.total(),
        "notes": [*notes, _SELECTION_BIAS_NOTE],
        "limits": query.limits,
        "filter": {
            "version": query.version,
            "since": query.since,
            "callers": None if query.callers is None else sorted(query.callers),
        },
        "champion": deployment.champion,
        "canary": deployment.canary,
        "canary_share": deployment.share if deployment.canary else None,
        "versions": versions,
    }


def run_monitor_as_json(binding: Binding, store: str, query: Query, now: float) -> bytes:
    """Open the ledger and the store, and return `monitor` as JSON. Runs in a child process."""
    with Ledger(binding.location, lambda: now, binding=binding) as ledger:
        return to_json(monitor(ledger, Store(store), query))


class _VersionEvaluator:
    """Splits the significance level among all cohorts (Bonferroni), and collects problems."""

    def __init__(
        self,
        versions: Sequence[VersionCohorts],
        deployment: Deployment,
        limits: AlarmLimits,
        today: date,
    ) -> None:
        self.today = today
        self.problems: dict[Severity, list[Caution]] = {"alarm": [], "caution": []}
        self._limits = limits
        self._roles: dict[int | None, Role] = {
            deployment.canary: "canary",
            deployment.champion: "champion",
        }
        cohorts = [cohort for version in versions for cohort in version.by_period.values()]
        testable_count = sum(not self._get_skip_reason(cohort) for cohort in cohorts)
        curve_count = sum(bool(version.version.model.term_structure) for version in versions)
        alpha = limits.significance / (TEST_FAMILY_COUNT + bool(curve_count))
        self._early_alpha = alpha / max(curve_count, 1)
        self._drift_alpha = alpha / max(len(cohorts), MIN_COHORT_COUNT)
        self._backtest_alpha = alpha / max(testable_count + len(versions), 1)

    def evaluate_version(self, version_cohorts: VersionCohorts) -> VersionMonitoring:
        version = version_cohorts.version
        number, horizon = version.number, version.provenance.horizon_months
        cohorts = dict(sorted(version_cohorts.by_period.items()))
        role = self._roles.get(number, "other")
        drifts, _ = evaluate_drift(version_cohorts, self._limits, self._drift_alpha)
        drift_findings = {
            period: findings
            for period, (drift, findings) in drifts.items()
            if drift["verdict"] != "no_verdict"
        }
        backtests, backtest_findings = self._run_backtests(version_cohorts, cohorts)
        early_defaults, early_findings = None, list[dict[str, list[Finding]]]()
        if loan_months := version_cohorts.loan_months:
            evaluator = EarlyDefaultEvaluator(version, loan_months, self._limits, self._early_alpha)
            early_defaults, early_findings = evaluator.evaluate()
        coverage_findings = self._check_coverage(cohorts)
        for findings in (drift_findings, backtest_findings, coverage_findings, *early_findings):
            for severity, problem in merge_findings(findings, number, role):
                self.problems[severity].append(problem)
        if horizon is None:
            message = f"Its PDs can never be back-tested, because {_NO_HORIZON_REASON}."
            self.problems["caution"].append(
                build_persistent_caution("no_horizon", message, number, role)
            )
        result: VersionMonitoring = {
            "version": number,
            "role": role,
            "horizon_months": horizon,
            "overrides": _count_overrides(cohorts.values()),
            "periods": [
                *(
                    _build_period_result(period, cohort, drifts[period][0], backtests[period])
                    for period, cohort in cohorts.items()
                ),
                *self._report_future_cohorts(version_cohorts, role),
            ],
            "matured": backtests[POOLED_PERIOD],
        }
        if early_defaults:
            result["early_defaults"] = early_defaults
        return result

    def _report_future_cohorts(
        self, version_cohorts: VersionCohorts, role: Role
    ) -> list[PeriodMonitoring]:
        """Add a caution for future-dated records, and return the periods that have only those."""
        future = dict(sorted(version_cohorts.future.items()))
        if future:
            count = sum(cohort.decisions + cohort.invalid_count for cohort in future.values())
            message = (
                f"{count:,} decisions or invalid requests are {_FUTURE_REASON}, "
                f"after {self.today}, and are excluded from every test. "
                "Check the clocks of the service and of this host."
            )
            caution = build_persistent_caution(
                "future", message, version_cohorts.version.number, role
            )
            caution["period"], caution["periods"] = max(future), list(future)
            self.problems["caution"].append(caution)
        periods = []
        for period, cohort in future.items():
            if period not in version_cohorts.by_period:
                drift, _ = DriftEvaluator(cohort, None, self._limits, self._drift_alpha).evaluate()
                drift["verdict"], drift["reason"] = "no_verdict", _FUTURE_REASON
                backtest = build_untested_backtest(cohort.loans, cohort.matures_on, _FUTURE_REASON)
                periods.append(_build_period_result(period, cohort, drift, backtest))
        return periods

    def _run_backtests(
        self, version_cohorts: VersionCohorts, cohorts: dict[str, Cohort]
    ) -> tuple[dict[str, Backtest], dict[str, list[Finding]]]:
        """Return back-tests and findings by period, ending with the pooled matured cohorts."""
        version, backtests, findings = version_cohorts.version, {}, {}

        def run_backtest(period: str, loans: LoanCounts, matures_on: date | None) -> None:
            evaluator = BacktestEvaluator(version, loans, self._limits, self._backtest_alpha)
            backtests[period], period_findings = evaluator.evaluate(matures_on)
            if backtests[period]["verdict"] != "no_verdict":
                findings[period] = period_findings

        matured = []
        for period, cohort in cohorts.items():
            if skip_reason := self._get_skip_reason(cohort):
                backtests[period] = build_untested_backtest(
                    cohort.loans, cohort.matures_on, skip_reason
                )
            else:
                run_backtest(period, cohort.loans, cohort.matures_on)
                matured.append(cohort.loans)
        # Subtracting the disclosed cohorts from the total must not reveal the withheld loans.
        disclosed = [loans for loans in matured if loans.known_count >= MIN_DISCLOSED_COUNT]
        withheld_count = sum(
            loans.known_count for loans in matured if loans.known_count < MIN_DISCLOSED_COUNT
        )
        pooled_loans = LoanCounts(version.model.scale)
        for loans in disclosed if disclosed and withheld_count < MIN_DISCLOSED_COUNT else matured:
            pooled_loans.pool(loans)
        if matured:
            run_backtest(POOLED_PERIOD, pooled_loans, None)
        elif version.provenance.horizon_months:
            backtests[POOLED_PERIOD] = build_untested_backtest(
                pooled_loans, None, "no cohort has matured with enough coverage"
            )
        else:
            backtests[POOLED_PERIOD] = build_untested_backtest(
                pooled_loans, None, _NO_HORIZON_REASON
            )
        return backtests, findings

    def _check_coverage(self, cohorts: dict[str, Cohort]) -> dict[str, list[Finding]]:
        """Return a caution for each matured cohort with too few outcomes to be back-tested."""
        findings = {}
        for period, cohort in cohorts.items():
            if (self._get_skip_reason(cohort) or "").startswith(_LOW_COVERAGE_REASON):
                message = (
                    f"Matured loans cannot be back-tested: only {cohort.loans.coverage:.1%} have "
                    "an outcome for the whole horizon. Report the rest, good loans included."
                )
                findings[period] = [Finding("caution", "coverage", None, message)]
        return findings

    def _get_skip_reason(self, cohort: Cohort) -> str | None:
        """Return why `cohort` cannot be back-tested without bias, or None if it can."""
        matures_on, coverage = cohort.matures_on, cohort.loans.coverage
        if cohort.version.provenance.horizon_months is None:
            return _NO_HORIZON_REASON
        if matures_on is None or coverage is None:
            return "too little data: no loans"
        if self.today < matures_on:
            return f"not matured until {matures_on}"
        if coverage < self._limits.min_coverage:
            return (
                f"{_LOW_COVERAGE_REASON}: "
                f"{coverage:.1%} of loans have an outcome for the whole horizon"
            )
        return None


def _build_period_result(
    period: str, cohort: Cohort, drift: Drift, backtest: Backtest
) -> PeriodMonitoring:
    is_disclosed = cohort.applications >= MIN_DISCLOSED_COUNT
    return {
        "period": period,
        "decisions": cohort.decisions,
        "applications": cohort.applications,
        "approved": cohort.approved,
        "refused": cohort.invalid_count,
        "mean_pd": quantize_mean_pd(cohort.pd_sum, cohort.applications) if is_disclosed else None,
        "overrides": _count_overrides([cohort]),
        "drift": drift,
        "backtest": backtest,
    }


def _count_overrides(cohorts: Collection[Cohort]) -> OverrideCounts:
    approved = sum(cohort.overridden_declines for cohort in cohorts)
    declined = sum(cohort.overridden_approvals for cohort in cohorts)
    applications = sum(cohort.applications for cohort in cohorts)
    rate = (approved + declined) / applications if applications >= MIN_DISCLOSED_COUNT else None
    return {"approved": approved, "declined": declined, "rate": rate}
