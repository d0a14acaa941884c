"""Summarizes the validation report as a verdict with plain-language findings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict

from pdscore.model_store.provenance import Coverage
from pdscore.training.data.coverage import TRAINING_SUBJECT, describe_coverage
from pdscore.training.evaluation.checks import SIGNIFICANCE, describe_p
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.io.names import format_count, format_list
from pdscore.training.report.comparison import get_significant_lead

FOUR_FIFTHS = 0.8
"""The adverse impact ratio below which a group's approval rate is flagged."""
_IMPACT_SIGNIFICANCE = 0.01
"""Bonferroni-corrected across a column's groups and thresholds."""
_MATERIAL_AUC_GAP = 0.02
"""Stored AUCs allow only an unpaired test, which can miss a gap as large as this."""
_MAX_DRIFT_CAUTIONS = 3

_Sections = Mapping[str, Any]


class Verdict(TypedDict):
    """The report's summary. Each list holds sentences."""

    level: Literal["passed", "caution", "failed"]
    headline: str
    failures: list[str]
    cautions: list[str]
    """Warnings that fail no check. With any, the level is not `passed`."""
    findings: list[str]
    """The failures, the cautions, and then the other main results."""
    filters: list[str]
    """The rows that were excluded, and why."""


def build_verdict(report: _Sections, measured_cautions: Sequence[str]) -> Verdict:
    """Summarize `report`; `measured_cautions` come from the checks that training also runs."""
    failed = [check for check in report["checks"] if not check["passed"]]
    failures = [f"The {check['name']} check failed: {check['detail']}." for check in failed]
    coverage_cautions, coverage_notes = _describe_unlabelled_rows(report)
    cautions = [
        *dict.fromkeys((*measured_cautions, *coverage_cautions)),
        *_iter_comparison_cautions(report),
        *_iter_drift_cautions(report),
        *_iter_audit_cautions(report),
        *_iter_data_cautions(report),
    ]
    data, subject = report["data"], f"Version {report['version']}"
    location = f" on {data['name'] or 'this data'}" if data["judged_on"] == "file" else ""
    level: Literal["passed", "caution", "failed"]
    if failed:
        names = f"{' and '.join(check['name'] for check in failed)} check{'s' * (len(failed) > 1)}"
        level, headline = "failed", f"{subject} fails the {names}{location}."
    elif cautions:
        level = "caution"
        headline = (
            f"{subject} passes its checks{location}, with {format_count(len(cautions), 'caution')}."
        )
    else:
        level, headline = "passed", f"{subject} passes its checks{location}."
    results = [
        finding
        for iter_findings in (
            _iter_unlabelled_findings,
            _iter_performance_findings,
            _iter_comparison_findings,
            _iter_audit_findings,
            _iter_stability_findings,
            _iter_shape_findings,
        )
        for finding in iter_findings(report)
    ]
    return Verdict(
        level=level,
        headline=headline,
        failures=failures,
        cautions=cautions,
        findings=[*failures, *cautions, *results, *coverage_notes],
        filters=list(_iter_filter_notes(report)),
    )


def _describe_unlabelled_rows(report: _Sections) -> tuple[list[str], list[str]]:
    """Return the cautions and notes on the unlabelled rows of the training table and of DATA."""
    cautions, notes = [], []
    sources = [(report["provenance"], TRAINING_SUBJECT)]
    if file := report["file"]:
        sources.append((file, f"with no outcome in {file['name'] or 'the data'}"))
    for source, subject in sources:
        coverage = source["unlabelled"] and Coverage.model_validate(source["unlabelled"])
        source_cautions, source_notes = describe_coverage(coverage, subject)
        cautions += source_cautions
        notes += source_notes
    return cautions, notes


def _iter_performance_findings(report: _Sections) -> Iterator[str]:
    if report["ranking"]:
        auc = report["ranking"]["auc"]["value"]
        yield (
            f"It gives a default a higher PD than a good loan {auc:.0%} of the time "
            f"(AUC {auc:.3f}); chance would manage 50%."
        )
    calibration, data = report["calibration"], report["data"]
    # A larger gap is already among the failures or the cautions.
    if SIGNIFICANCE / 2 <= calibration["jeffreys_p"] <= 1 - SIGNIFICANCE / 2:
        yield (
            f"Its mean PD is {calibration['mean_pd']:.2%}, and "
            f"{calibration['observed_rate']:.2%} of the loans defaulted"
            f"{' once reweighted to the base rate' * bool(data['base_rate_shift'])}"
            f"{': a gap that chance can explain' * (data['judged_on'] != 'out-of-fold')}."
        )
    if report["lacks"]:
        yield f"It comes from an earlier release, and lacks {'; and '.join(report['lacks'])}."
    if recalibration := report["provenance"]["recalibration"]:
        yield f"It was recalibrated from version {recalibration['parent']}, and ranks as that does."


def _iter_shape_findings(report: _Sections) -> Iterator[str]:
    fields = report["fields"]
    if reversible := [field["field"] for field in fields if field["reversed_by"]]:
        yield (
            f"For some applicants, pairs can reverse the effect of {len(reversible)} of its "
            f"{format_count(len(fields), 'field')}: {', '.join(reversible)}."
        )
    elif fields:
        yield (
            f"It uses {format_count(len(fields), 'field')}, and each keeps its stated shape for "
            "every possible application."
        )
    if contrary := [field["field"] for field in fields if field["against_trend"]]:
        yield (
            "Given the other fields, the curve runs against the observed default rates for "
            f"{', '.join(contrary)}. Check that this makes sense, or declare a direction."
        )


def _iter_comparison_findings(report: _Sections) -> Iterator[str]:
    for baseline, name in _iter_tested_baselines(report):
        if get_significant_lead(baseline["auc_lead"], baseline["p"]) >= 0 and baseline["paired"]:
            yield _format_lead(baseline, name)
    if tested := [baseline for baseline in report["challengers"] if baseline["p"] is not None]:
        best = max(tested, key=lambda baseline: baseline["auc"])
        yield _format_lead(
            best, f"the best challenger, {best['name'].lower().replace('pca', 'PCA')}"
        )
    champion = report["champion"]
    if champion and champion["not_compared"]:
        yield (
            f"It was not compared with the champion, version {champion['version']}: "
            f"{champion['not_compared']}"
        )


def _iter_tested_baselines(report: _Sections) -> Iterator[tuple[ReportData, str]]:
    """Yield each tested baseline that the version would replace, with its display name."""
    champion, against, incumbent = report["champion"], report["against"], report["incumbent"]
    baselines = [(incumbent, f"the incumbent score, {incumbent['column']}")] if incumbent else []
    if against:
        title = "the champion, " if champion and champion["version"] == against["version"] else ""
        baselines.append((against, f"{title}version {against['version']}"))
    if champion and champion["comparison"]:
        baselines.append((champion["comparison"], f"the champion, version {champion['version']}"))
    return ((baseline, name) for baseline, name in baselines if baseline["p"] is not None)


def _format_lead(baseline: ReportData, name: str) -> str:
    lead = baseline["auc_lead"]["value"]
    detail = f"(AUC {lead:+z.3f}, {describe_p(baseline['p'])})"
    if not get_significant_lead(baseline["auc_lead"], baseline["p"]):
        return f"Its ranking does not clearly differ from that of {name} {detail}."
    return f"It ranks {'better' if lead > 0 else 'worse'} than {name} {detail}."


def _iter_comparison_cautions(report: _Sections) -> Iterator[str]:
    for baseline, name in _iter_tested_baselines(report):
        if get_significant_lead(baseline["auc_lead"], baseline["p"]) < 0:
            yield _format_lead(baseline, name)
        elif get_significant_lead(baseline.get("log_loss_lead"), baseline.get("log_loss_p")) < 0:
            yield (
                f"Its PDs are less accurate than those of {name} (log-loss "
                f"{-baseline['log_loss_lead']['value']:+.4f}, "
                f"{describe_p(baseline['log_loss_p'])})."
            )
    stored = report["champion"] and report["champion"]["comparison"]
    is_inconclusive = stored and not stored["paired"] and stored["p"] >= SIGNIFICANCE
    if is_inconclusive and (lead := stored["auc_lead"]["value"]) <= -_MATERIAL_AUC_GAP:
        yield (
            f"Its AUC is {-lead:.3f} below that of the champion, version "
            f"{report['champion']['version']}. Give the training data for a paired test."
        )
    if report["against"] and (unknown := report["against"]["training_rows_unknown"]):
        yield (
            f"It cannot be known which rows version {' or '.join(map(str, unknown))} was trained "
            "on, so the comparison names no winner."
        )


def _iter_drift_cautions(report: _Sections) -> Iterator[str]:
    shifted = [shift for shift in report["drift"] if shift["shifted"]]
    shifted.sort(key=lambda shift: (shift["field"] is not None, -shift["psi"]))
    yield from (f"{shift['description']}." for shift in shifted[:_MAX_DRIFT_CAUTIONS])
    if remaining := shifted[_MAX_DRIFT_CAUTIONS:]:
        names = format_list([shift["field"] for shift in remaining])
        yield f"Also shifted since training: {names}."


def _iter_audit_cautions(report: _Sections) -> Iterator[str]:
    """Yield, per audited column, the lowest ratio below four fifths and significantly below 1."""
    for audit in report["audit"]:
        test_count = max(len(audit["groups"]) - 1, 1) * len(audit["thresholds"])
        low = [
            (ratio, row["group"], threshold)
            for row in audit["groups"]
            for ratio, p, threshold in zip(
                row["impact_ratios"], row["impact_p"], audit["thresholds"], strict=True
            )
            if p is not None and ratio < FOUR_FIFTHS and p < _IMPACT_SIGNIFICANCE / test_count
        ]
        if low:
            ratio, group, threshold = min(low, key=lambda entry: entry[0])
            cut_off = "as priced" if threshold is None else f"up to a PD of {threshold:.1%}"
            yield (
                f"Approving {cut_off}, the adverse impact ratio of "
                f"{audit['column']} = {group} is {ratio:.2f}, which is under four fifths. The "
                f"reference group is {audit['reference']}."
            )


def _iter_audit_findings(report: _Sections) -> Iterator[str]:
    """Yield, per audited column, both versions' lowest impact ratios at each approval rate."""
    for audit in report["audit"]:
        if not (against := audit["against"]):
            continue
        comparisons = [
            f"{row['impact_ratio']:.2f} against {other['impact_ratio']:.2f} approving {rate:.0%}"
            for row, other, rate in zip(
                against["own"]["lowest"], against["lowest"], against["approval_rates"], strict=True
            )
            if None not in (row["impact_ratio"], other["impact_ratio"])
        ]
        if comparisons:
            yield (
                f"At equal approval, its lowest impact ratio by {audit['column']}, against that of "
                f"version {against['version']}, is {'; '.join(comparisons)}. The reference group "
                f"is {audit['reference']}."
            )


def _iter_data_cautions(report: _Sections) -> Iterator[str]:
    data, file = report["data"], report["file"]
    if not report["ranking"]:
        yield "Ranking cannot be judged: these loans all had the same outcome."
    if data["judged_on"] == "out-of-fold":
        yield "These figures are out-of-fold, so its calibration is not independently tested."
    if data["judged_on"] == "file":
        for check in report["checks_at_training"]:
            if not check["passed"]:
                yield f"At training it failed the {check['name']} check: {check['detail']}."
    if file and file["lacks_sample_weights"]:
        yield (
            "It was fitted to a weighted sample of these loans, and this data is read without "
            "weights, so its default rate may be far from the population’s. If a column holds "
            "them, give it as --weight."
        )
    elif file and (name := file["likely_weight"]):
        yield (
            f"{name} looks like the number of loans that each row represents, and no figure "
            f"allows for it. If it is, give --weight {name}."
        )
    if not file or file["is_training_data"]:
        return
    if file["trained_rows"] is None:
        yield (
            "It cannot be known which of these rows it was trained on. "
            "Any that it was trained on flatter the figures."
        )
    if file["trained_rows"] and file["has_outcomes"] and "base_rate" in report["changed_settings"]:
        yield (
            "It was trained on a sample with its own default rate, so taking its training rows "
            "out of this data may have changed the rate of the rest."
        )
    if file["immature"]:
        yield f"In this data {file['immature']}."
    if file["refused"]:
        yield f"It refused {format_count(file['refused']['rows'], 'row')}, which no figure counts."


def _iter_unlabelled_findings(report: _Sections) -> Iterator[str]:
    file = report["file"]
    if file and not file["has_outcomes"]:
        yield (
            f"{file['name'] or 'The data'} has no outcomes in a column {report['target']}, so it "
            "shows drift, approvals and the audit. Ranking and calibration are those of the "
            f"{report['data']['judged_on']} rows."
        )


def _iter_stability_findings(report: _Sections) -> Iterator[str]:
    if report["drift"] and not any(shift["shifted"] for shift in report["drift"]):
        if report["enough_for_drift"]:
            yield "Neither the PD nor any field has shifted materially since training."
        else:
            yield "There are too few rows for a verdict on drift."


def _iter_filter_notes(report: _Sections) -> Iterator[str]:
    file, notes = report["file"], []
    if report["data"]["judged_on"] != "file":
        notes += report["provenance"]["notes"]
    if file:
        notes += file["notes"]
        if file["trained_rows"] and not file["is_training_data"]:
            rows = format_count(file["trained_rows"], "row")
            yield f"Left out {rows} that this model was trained on."
    yield from dict.fromkeys(note for note in notes if note.startswith("Left out"))
