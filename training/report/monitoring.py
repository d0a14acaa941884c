"""Renders the monitoring page from the values that `pdscore monitor --json` prints."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from pdscore.scoring.stats.calibration import compute_jeffreys_interval
from pdscore.training.report.page import render_template
from pdscore.training.report.plots import (
    BLUE,
    GREY,
    HALF_WIDTH,
    ORANGE,
    as_image,
    create_percent_formatter,
    format_label,
)

Values = Mapping[str, Any]

_MAX_TICKS = 4
_MAX_VINTAGE_CURVES = 4


def render_monitoring_page(
    findings: Values, problems: Mapping[str, Sequence[tuple[str, str]]], filter_text: str
) -> str:
    """Render `findings` as HTML. `problems` maps each heading to (location, message) pairs."""
    order = {"champion": 0, "canary": 1, "other": 2}
    versions = sorted(
        findings["versions"], key=lambda version: (order[version["role"]], -version["version"])
    )
    return render_template(
        "monitoring.html",
        **{**findings, "versions": [_describe_version(version, findings) for version in versions]},
        problems=problems,
        filter_text=filter_text,
        stability_text=_describe_stability(findings),
        compute_interval=compute_jeffreys_interval,
        side_by_side=_pair_latest_periods(versions),
    )


def _describe_stability(findings: Values) -> str | None:
    """Return a sentence if drift was tested and none is current, or else None."""
    tested_roles = {
        version["role"]
        for version in findings["versions"]
        for period in version["periods"]
        if period["drift"]["verdict"] != "no_verdict"
    }
    drifts = list(filter(_is_drift, (*findings["alarms"], *findings["cautions"])))
    if tested_roles and not drifts:
        return "Nothing drifted: neither the PD nor any field passed a limit in a judged cohort."
    if tested_roles - {"other"} and not any(x["current"] and x["role"] != "other" for x in drifts):
        return "Nothing is drifting now. Earlier drift is listed below."
    return None


def _describe_version(version: Values, findings: Values) -> Values:
    """Extend `version` with its plots, its field table and the periods that have cautions."""
    periods, limit = version["periods"], findings["limits"].psi
    evaluated = [period for period in periods if period["drift"]["verdict"] != "no_verdict"]
    evaluated = [period for period in evaluated if period["drift"]["fields"]]
    tested = [period for period in periods if period["backtest"]["overall"]]
    scored = [period for period in evaluated if period["drift"]["score"]]
    launched = [
        period for period in scored if period["drift"]["score_psi_since_launch"] is not None
    ]
    alarms, cautions = (
        [problem for problem in findings[kind] if problem["version"] == version["version"]]
        for kind in ("alarms", "cautions")
    )
    early = version.get("early_defaults") or {"vintages": [], "calendar_months": []}
    vintages, months = early["vintages"], early["calendar_months"]
    plots = [
        ("Vintage curves", _plot_vintage_curves(vintages)) if vintages else None,
        ("Defaults by calendar month", _plot_monthly_defaults(months)) if months else None,
        ("Change since launch", _plot_psi(launched, limit, True)) if launched else None,
        ("Difference from training", _plot_psi(scored, limit, False)) if scored else None,
        ("Matured cohorts", _plot_default_rates(tested)) if tested else None,
    ]
    return {
        **version,
        "plots": list(filter(None, plots)),
        "early_tables": {"Vintage": vintages, "Calendar month": months} if vintages else {},
        "latest": evaluated[-1]["period"] if evaluated else None,
        "fields": _describe_fields(evaluated, alarms, cautions),
        "drift_cautions": _collect_periods(cautions, drift=True),
        "backtest_cautions": _collect_periods(cautions, drift=False),
    }


def _is_drift(problem: Values) -> bool:
    return problem["kind"] in ("score_drift", "field_drift", "missing", "unknown", "invalid")


def _collect_periods(problems: Sequence[Values], *, drift: bool) -> set[str]:
    return {
        period
        for problem in problems
        if _is_drift(problem) == drift
        for period in problem["periods"]
    }


def _describe_fields(
    evaluated: Sequence[Values], alarms: Sequence[Values], cautions: Sequence[Values]
) -> list[Values]:
    """Return the fields of the last `evaluated` period, those with a problem first."""
    css_classes = {
        problem["subject"]: css_class
        for css_class, problems in (("caution", cautions), ("bad", alarms))
        for problem in problems
        if problem["current"] and _is_drift(problem)
    }
    fields = evaluated[-1]["drift"]["fields"] if evaluated else []
    rows = [
        field | {"css_class": css_classes.get(field["field"]), "psi": _get_psi(field, False)}
        for field in fields
    ]
    return sorted(rows, key=lambda row: (row["css_class"] or "none", -(row["psi"] or 0)))


def _pair_latest_periods(versions: Sequence[Values]) -> list[tuple[Values, Values]]:
    """Pair the champion and the canary with their latest common period that has applications."""
    serving = [version for version in versions if version["role"] != "other"]
    periods = [
        {row["period"]: row for row in version["periods"] if row["applications"]}
        for version in serving
    ]
    if len(serving) < 2 or not (shared := periods[0].keys() & periods[1].keys()):
        return []
    return [(version, rows[max(shared)]) for version, rows in zip(serving, periods, strict=True)]


def _get_psi(field: Values, since_launch: bool) -> Any:
    if since_launch:
        return field["psi_since_launch"]
    return field["stability"] and field["stability"]["psi"]


@as_image(HALF_WIDTH, "PSI of the PD and of each field, by period")
def _plot_psi(axes: Axes, periods: Sequence[Values], limit: float, since_launch: bool) -> None:
    by_field: dict[str, list[float]] = {}
    for period in periods:
        for field in period["drift"]["fields"]:
            by_field.setdefault(field["field"], []).append(_get_psi(field, since_launch))
    for psis in by_field.values():
        axes.plot(psis, color=GREY, linewidth=0.6, marker=".", markersize=2)
    drifts = [period["drift"] for period in periods]
    scores = [d["score_psi_since_launch"] if since_launch else d["score"]["psi"] for d in drifts]
    worst = max(by_field, key=lambda name: max(by_field[name]))
    lines = axes.plot(scores, "o-", color=BLUE) + axes.plot(by_field[worst], "o-", color=ORANGE)
    lines.append(axes.axhline(limit, color=GREY, linestyle="--", linewidth=1))
    axes.legend(lines, ["PD", format_label(worst, 18), "Limit"], loc="upper left", ncols=3)
    axes.set(ylabel="PSI (other fields in grey)", ylim=(0, 1.25 * axes.get_ylim()[1]))
    _set_period_ticks(axes, periods)


@as_image(HALF_WIDTH, "Default rate and mean PD of each matured cohort")
def _plot_default_rates(axes: Axes, periods: Sequence[Values]) -> None:
    tests = [period["backtest"]["overall"] for period in periods]
    low, high = zip(
        *(compute_jeffreys_interval(t["loans"], t["defaults"]) for t in tests), strict=True
    )
    axes.vlines(range(len(tests)), low, high, color=ORANGE, linewidth=1)
    rates = [test["default_rate"] for test in tests]
    axes.plot(rates, "o", color=ORANGE, label="Default rate, 95% interval")
    axes.plot([test["mean_pd"] for test in tests], "o-", color=BLUE, label="Mean PD")
    axes.legend(loc="upper left", ncols=2)
    axes.set_ylim(0, 1.25 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter(create_percent_formatter())
    _set_period_ticks(axes, periods)


@as_image(HALF_WIDTH, "Cumulative defaults of vintages by age, beside the model's")
def _plot_vintage_curves(axes: Axes, vintages: Sequence[Values]) -> None:
    # The two latest vintages have too few points to show a curve.
    indices = np.linspace(0, max(len(vintages) - 3, 0), _MAX_VINTAGE_CURVES).round().astype(int)
    for vintage in (vintages[index] for index in np.unique(indices)):
        (line,) = axes.plot([0, *vintage["default_curve"]], ".-", label=vintage["period"])
        axes.plot([0, *vintage["expected_curve"]], "--", color=line.get_color(), linewidth=1)
    axes.legend(loc="upper left", ncols=2)
    axes.set(xlabel="Months on book (dashed: expected)", ylim=(0, 1.35 * axes.get_ylim()[1]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(create_percent_formatter())


@as_image(HALF_WIDTH, "Actual and expected defaults in each calendar month")
def _plot_monthly_defaults(axes: Axes, months: Sequence[Values]) -> None:
    axes.plot([month["defaults"] for month in months], "o", color=ORANGE, label="Defaults")
    expected = [month["expected_defaults"] for month in months]
    axes.plot(expected, "o-", color=BLUE, label="Expected")
    axes.legend(loc="upper left", ncols=2)
    axes.set_ylim(0, 1.25 * axes.get_ylim()[1])
    _set_period_ticks(axes, months)


def _set_period_ticks(axes: Axes, periods: Sequence[Values]) -> None:
    indices = range(len(periods) - 1, -1, -math.ceil(len(periods) / _MAX_TICKS))[::-1]
    axes.set_xticks(indices, [periods[index]["period"] for index in indices])
    axes.set_xlim(-0.5, len(periods) - 0.5)
