"""Describe monitoring's result in text, for the terminal and the HTML page."""

from collections.abc import Sequence

from pdscore.service.monitoring.findings import (
    Alarm,
    Caution,
    Monitoring,
    Verdict,
    VersionMonitoring,
)
from pdscore.service.monitoring.problems import needs_action


def build_summary(
    versions: list[VersionMonitoring], alarms: list[Alarm], cautions: list[Caution]
) -> tuple[Verdict, str]:
    periods = [period for version in versions for period in version["periods"]]
    drift_count = sum(period["drift"]["verdict"] != "no_verdict" for period in periods)
    backtest_count = sum(period["backtest"]["verdict"] != "no_verdict" for period in periods)
    has_pooled_backtest = any(version["matured"]["verdict"] != "no_verdict" for version in versions)
    scope = (
        f"Cohorts judged for drift: {drift_count} of {len(periods)}. Back-tested: {backtest_count}"
    )
    scope += ", and all matured ones together." if has_pooled_backtest else "."
    vintage_count = sum(
        row["verdict"] != "no_verdict"
        for version in versions
        if "early_defaults" in version
        for row in version["early_defaults"]["vintages"]
    )
    scope += f" Vintages judged for early defaults: {vintage_count}." * bool(vintage_count)
    caution_text = _format_count(len(cautions), "caution")
    if alarms:
        urgent_count = sum(map(needs_action, alarms))
        headline = _format_count(len(alarms), "alarm")
        if urgent_count < len(alarms):
            headline += f" ({urgent_count or 'none'} to act on now)"
        return "alarm", f"{headline}{f' and {caution_text}' * bool(cautions)}. {scope}"
    if drift_count or has_pooled_backtest or vintage_count:
        return "no_alarm", f"{f'{caution_text}, but no alarm' if cautions else 'No alarm'}. {scope}"
    reason = "there is too little data" if periods else "there are no decisions to judge"
    return "no_verdict", f"No verdict: {reason}.{f' {caution_text}.' * bool(cautions)}"


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def group_problems(findings: Monitoring) -> dict[str, list[tuple[str, str]]]:
    """Return the scope and message of each alarm and caution, by heading."""
    alarms, cautions = findings["alarms"], findings["cautions"]
    groups: dict[str, Sequence[Alarm | Caution]] = {
        "Act now": [alarm for alarm in alarms if needs_action(alarm)],
        "Cautions": [caution for caution in cautions if needs_action(caution)],
        "Earlier alarms": [alarm for alarm in alarms if not needs_action(alarm)],
        "Earlier cautions": [caution for caution in cautions if not needs_action(caution)],
    }
    return {
        heading: [(_describe_scope(problem), problem["message"]) for problem in problems]
        for heading, problems in groups.items()
        if problems
    }


def _describe_scope(problem: Alarm | Caution) -> str:
    if problem["version"] is None:
        return "The ledger"
    role = "not in service" if problem["role"] == "other" else problem["role"]
    scope, periods = f"Version {problem['version']} ({role})", problem["periods"]
    if periods and periods[0] != problem["period"]:
        return f"{scope}, {problem['period']}, first in {periods[0]}"
    return f"{scope}, {problem['period']}" if periods else scope


def describe_filter(findings: Monitoring) -> str:
    """Return a sentence that names the query's filters, or an empty string if it has none."""
    filters = findings["filter"]
    clauses = [
        filters["version"] and f"by version {filters['version']}",
        filters["since"] and f"since {filters['since']}",
        filters["callers"] and f"for {' or '.join(filters['callers'])}",
    ]
    description = " ".join(str(clause) for clause in clauses if clause)
    return description and f"Only decisions made {description} are counted."
