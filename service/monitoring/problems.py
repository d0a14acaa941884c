"""Merge the findings of cohorts into alarms and cautions, and order them by urgency."""

from collections import defaultdict
from collections.abc import Iterator

from pdscore.service.monitoring.findings import Alarm, Caution, Finding, Role, Severity

POOLED_PERIOD = "all matured"


def needs_action(problem: Alarm | Caution) -> bool:
    """Return whether `problem` is current and concerns the champion or the canary."""
    return problem["current"] and problem["role"] != "other"


def merge_findings(
    findings: dict[str, list[Finding]], version: int, role: Role
) -> Iterator[tuple[Severity, Caution]]:
    """Merge the chronological `findings` into one problem per kind and subject."""
    by_problem: dict[tuple[str, str | None], dict[Severity, dict[str, Finding]]]
    by_problem = defaultdict(lambda: defaultdict(dict))
    for period, period_findings in findings.items():
        for finding in period_findings:
            by_problem[finding.kind, finding.subject][finding.severity][period] = finding
    has_default_rate_alarm = bool(by_problem["default_rate", None]["alarm"])

    def build_problem(
        by_severity: dict[Severity, dict[str, Finding]], severity: Severity
    ) -> Caution:
        periods, unproven = by_severity[severity], by_severity["unproven"]
        tested_periods = [
            label
            for label in findings
            if label != POOLED_PERIOD and label not in by_severity["untested"]
        ]
        period = next(
            (period for period in reversed(periods) if period != POOLED_PERIOD), POOLED_PERIOD
        )
        latest_finding = periods[period]
        # A pooled alarm persists after its cause ends, so require it in one of the last 3 cohorts.
        recent_periods = tested_periods[-3:] if POOLED_PERIOD in periods else tested_periods[-1:]
        is_current = any(label in periods or label in unproven for label in recent_periods)
        is_current |= POOLED_PERIOD in periods and (
            period == POOLED_PERIOD or latest_finding.severity == "caution"
        )
        return {
            "version": version,
            "period": period,
            "kind": latest_finding.kind,
            "subject": latest_finding.subject,
            "message": latest_finding.message,
            "role": role,
            "periods": list(periods),
            "current": is_current,
            "pd_change": latest_finding.pd_change,
        }

    for (kind, _), by_severity in by_problem.items():
        # Cohorts with too many defaults also raise the pooled rates of their grades.
        if (
            kind == "grade"
            and has_default_rate_alarm
            and list(by_severity["alarm"]) == [POOLED_PERIOD]
        ):
            continue
        alarm = build_problem(by_severity, "alarm") if by_severity["alarm"] else None
        caution = build_problem(by_severity, "caution") if by_severity["caution"] else None
        if alarm:
            yield "alarm", alarm
        if caution and (not alarm or (caution["current"] and not alarm["current"])):
            yield "caution", caution


def build_persistent_caution(
    kind: str, message: str, version: int | None = None, role: Role | None = None
) -> Caution:
    return {
        "version": version,
        "period": None,
        "kind": kind,
        "subject": None,
        "message": message,
        "role": role,
        "periods": [],
        "current": True,
        "pd_change": None,
    }


def sort_by_urgency(problems: list[Caution]) -> list[Caution]:
    def get_sort_key(problem: Caution) -> tuple[bool, str, bool, str, float]:
        latest_period, first_period = (
            problem["period"] or POOLED_PERIOD,
            min(problem["periods"], default=""),
        )
        is_champion = problem["role"] == "champion"
        return (
            needs_action(problem),
            latest_period,
            is_champion,
            first_period,
            abs(problem["pd_change"] or 0),
        )

    return sorted(problems, key=get_sort_key, reverse=True)
