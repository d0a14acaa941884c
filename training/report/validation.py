"""Builds the validation report's data."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import TypedDict, cast

from pdscore.model_store import Version
from pdscore.scoring.errors import SettingsError
from pdscore.scoring.pricing import Pricing
from pdscore.scoring.stats.drift import MIN_APPLICATIONS, compare_with_training
from pdscore.training.data.geography import iter_geography_cautions
from pdscore.training.evaluation import checks, leakage, maturity
from pdscore.training.evaluation.assess import run_checks
from pdscore.training.evaluation.curves import check_curves, iter_curve_warnings
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.evaluation.sample import Sample, read_sample
from pdscore.training.evaluation.strategy import Policy
from pdscore.training.io.names import filter_matching_names, find_column
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.reading import Source
from pdscore.training.io.vocabulary import Vocabulary
from pdscore.training.report import comparison, model_sections, performance_sections
from pdscore.training.report.audit import build_audit_sections
from pdscore.training.report.baselines import (
    compare_challengers,
    compare_other_versions,
    is_same_version,
)
from pdscore.training.report.evaluation_set import EvaluationSet
from pdscore.training.report.options import (
    filter_set_options,
    format_flag,
    select_audit_columns,
    validate_column_options,
    validate_options,
)
from pdscore.training.report.policies import apply_pricing, build_cost_policies, describe_pricing
from pdscore.training.report.verdict import Verdict, build_verdict
from pdscore.training.settings import Settings, load_evaluation_settings

_AUDIT_COST_RATIOS = (5, 10, 20)


class ValidationReport(TypedDict):
    """The validation report as JSON-serializable values, as `--json` prints it."""

    verdict: Verdict
    version: int
    sha256: str
    provenance: ReportData
    changed_settings: ReportData
    lacks: list[str]
    """What a version from an earlier release did not record."""
    target: str
    data: ReportData
    """The loans used for `checks`, `ranking`, `calibration`, `decisions` and the fields' tables."""
    file: ReportData | None
    """The input table, used for `drift`, `audit` and the comparisons."""
    checks: list[ReportData]
    checks_at_training: list[ReportData]
    pass_levels: ReportData
    ranking: ReportData | None
    calibration: ReportData
    term_structure: ReportData | None
    decisions: list[ReportData]
    strategy: ReportData
    champion: ReportData | None
    """Null if the champion was not given, or is this version."""
    is_champion: bool
    against: ReportData | None
    incumbent: ReportData | None
    challengers: list[ReportData]
    drift: list[ReportData]
    enough_for_drift: bool
    audit: list[ReportData]
    age: ReportData | None
    base_points: float
    """The score to which the points of fields and pairs are added."""
    constraints: list[ReportData]
    fields: list[ReportData]
    selection: ReportData | None
    pairs: list[ReportData]
    pca: ReportData | None


def validate(
    version: Version,
    data: Source | None = None,
    *,
    pricing: Pricing | Mapping[str, float | str] | None = None,
    against: Version | None = None,
    champion: Version | None = None,
    incumbent: str | None = None,
    challengers: bool = False,
    audit: Sequence[str] = (),
    reference: Mapping[str, str | float | bool] | None = None,
    age: str | None = None,
    target: str | None = None,
    bad: Sequence[str] | None = None,
    good: Sequence[str] | None = None,
    weight: str | None = None,
    date: str | None = None,
    as_of: datetime.date | str | None = None,
    default_date: str | None = None,
    duration: str | None = None,
    end_date: str | None = None,
    prepaid: Sequence[str] | None = None,
    fit_only: str | None = None,
    reading: ReadOptions | None = None,
    progress: Callable[[str], None] = lambda step: None,
) -> ValidationReport:
    """Evaluate `version` and return the data of its validation report.

    Args:
        version: The version to evaluate, from `Store.load`.
        data: A file or frame to evaluate it on; its training rows are excluded. Without
            outcomes it shows drift and approvals. Without data, the held-out rows are used.
        pricing: A pricing, or its terms by name, each a number or a column of `data`.
        against: Another version to compare with on `data`. An audit compares their impact ratios
            at equal approval, which needs no outcomes.
        champion: The store's champion, which a different version is compared with.
        incumbent: The column of `data` that holds the score currently in use.
        challengers: Whether to fit challenger models. `data` must be the training data.
        audit: Columns of `data` whose groups are compared, in addition to the config's.
        reference: The reference group of the impact ratios, by audited column. By default, the
            most approved group that has at least 30 rows and 5% of the loans.
        age: The field for the age-62 check, overriding the one detected in training.
        target: The outcome column, if it differs from training's.
        bad: The labels of defaults, if they differ from training's.
        good: The labels of good loans, if they differ from training's.
        weight: The column of loan counts per row, if it differs from training's.
        date: The column of origination dates, if it differs from training's.
        as_of: The date of the outcomes. Without durations, loans younger than the horizon are
            excluded.
        default_date: The column of default dates, used to ignore defaults after the horizon.
        duration: The column of the months observed, if it differs from training's.
        end_date: The column of the dates when loans ended, if it differs from training's.
        prepaid: The labels of early repayment, if they differ from training's.
        fit_only: The column that marks rows with inferred outcomes, which are left out, if it
            differs from training's.
        reading: How to read `data`, if it differs from the training file.
        progress: Called with the name of each step.

    Returns:
        The report, with the same keys and values that `pdscore report --json` prints.

    Raises:
        SettingsError: An option requires `data`, or conflicts with `version` or its training data.
        DataError: `data` has no usable rows, or lacks a column or outcomes that an option requires.
    """
    audit = [audit] if isinstance(audit, str) else audit
    if not isinstance(reference := reference or {}, Mapping):
        raise SettingsError(f'reference must be like {{"sex": "M"}}, not {reference!r}.')
    columns = filter_set_options(
        date=date,
        default_date=default_date,
        duration=duration,
        end_date=end_date,
        fit_only=fit_only,
    )
    label_options = filter_set_options(
        target=target, bad=bad, good=good, prepaid=prepaid, as_of=as_of, **columns
    )
    comparisons = list(
        filter_set_options(against=against, incumbent=incumbent, challengers=challengers)
    )
    if data is None and (
        options := [
            *comparisons,
            *label_options,
            *filter_set_options(weight=weight, audit=audit, reference=reference),
        ]
    ):
        raise SettingsError(f"{format_flag(options[0])} needs rows: give DATA.")
    if against and is_same_version(against, version):
        raise SettingsError(f"Version {version.number} cannot be compared with itself.")
    stored_settings = version.provenance.settings
    if duration or end_date:
        stored_settings = stored_settings | {"term_structure": True}
    training_settings = Settings.model_validate(version.provenance.settings)
    reading = (reading or ReadOptions()).merge_training_options(stored_settings)
    audited = (*training_settings.audit, *audit)
    settings = load_evaluation_settings(
        stored_settings, **label_options, weight=weight, audit=audited, reading=reading
    )

    progress("Measuring")
    sample = None if data is None else read_sample(data, version, settings)
    is_audit_only = False
    if sample:
        has_audit = audit or filter_matching_names(sample.loans.table.names, audited)
        if is_audit_only := bool(against and has_audit and not sample.loans.labelled):
            comparisons.remove("against")
        validate_options(sample, settings, list(label_options), comparisons)
        validate_column_options(sample, weight, columns)
        sample = sample.to_horizon(version.model.horizon_months)
    priced_sample, policy = apply_pricing(sample, pricing)
    evaluation_set = EvaluationSet.from_version(version, sample)
    report = _describe_version(version, training_settings) | _describe_evaluation_set(
        version, evaluation_set, training_settings, age
    )
    report |= describe_pricing(version, evaluation_set, priced_sample, policy) | _describe_file(
        sample, priced_sample, settings
    )
    references = select_audit_columns(
        priced_sample, training_settings.audit, audit, reference, report["data"]["notes"]
    )
    report["audit"] = _build_audits(priced_sample, references, policy, against)
    report |= compare_other_versions(
        version, None if is_audit_only else against, champion, priced_sample, policy
    )
    report["incumbent"] = None
    if priced_sample and incumbent:
        report["incumbent"] = comparison.compare_with_incumbent(priced_sample, incumbent, policy)
    report["challengers"] = compare_challengers(sample, progress) if sample and challengers else []
    return cast(
        "ValidationReport", {"verdict": build_verdict(report, report.pop("cautions"))} | report
    )


def _describe_version(version: Version, settings: Settings) -> ReportData:
    structure = version.evidence.structure
    missing_records = []
    if not version.trained_rows.records:
        missing_records.append(
            "a record of its training rows, so it knows only its exact training file"
        )
    if not version.evidence.field_bins:
        missing_records.append(
            "the reason for each field, the vintages, and each field’s held-out loans"
        )
    return {
        "version": version.number,
        "sha256": version.sha256,
        "provenance": version.provenance.model_dump(mode="json"),
        "changed_settings": settings.model_dump(mode="json", exclude_defaults=True),
        "lacks": missing_records,
        "base_points": version.model.base_points,
        "checks_at_training": [check.model_dump() for check in version.metrics.checks],
        "pass_levels": settings.checks.model_dump(),
        "selection": model_sections.describe_selection(version.pipeline.selection),
        "constraints": model_sections.describe_constraints(version.model, version.pipeline),
        "pairs": model_sections.describe_pairs(version.model, structure),
        "pca": model_sections.describe_components(version.pipeline, structure),
    }


def _describe_evaluation_set(
    version: Version, evaluation_set: EvaluationSet, settings: Settings, age: str | None
) -> ReportData:
    performance, metrics = evaluation_set.performance, version.metrics
    curves, structure = evaluation_set.curves, version.model.term_structure
    check_results, cautions = list(metrics.checks), list(metrics.cautions)
    if evaluation_set.description["judged_on"] == "file":
        check_results, cautions = run_checks(version.model, performance, settings.checks), []
        if curves:
            check_results.append(check_curves(curves, settings.checks))
            cautions += iter_curve_warnings(curves, settings.checks)
    if all(check.passed for check in check_results if check.name == "calibration"):
        cautions += checks.iter_calibration_warnings(performance, settings.checks)
    cautions += checks.iter_shape_warnings(version.model)
    age_check = _check_age(version, age or settings.age)
    if age_check and age_check.caution:
        cautions.append(age_check.caution)
    cautions += iter_geography_cautions(version.model.fields, Vocabulary(settings.vocabulary))
    levels = {"leaks": leakage.PASS_LEVEL, "maturity": maturity.PASS_LEVEL}
    levels |= settings.checks.describe()
    if structure:
        levels["maturity"] = maturity.DURATIONS_PASS_LEVEL
    return {
        "cautions": list(dict.fromkeys(cautions)),
        "age": age_check and asdict(age_check),
        "data": evaluation_set.description,
        "checks": [
            check.model_dump() | {"pass_level": levels.get(check.name)} for check in check_results
        ],
        "ranking": performance_sections.describe_ranking(performance),
        "calibration": performance_sections.describe_calibration(
            performance, version.pipeline.calibrator, version.model.scale
        ),
        "term_structure": curves
        and structure
        and performance_sections.describe_curves(curves, structure.observed_months),
        "fields": model_sections.describe_fields(version, evaluation_set.field_bins, performance),
    }


def _describe_file(
    sample: Sample | None, priced_sample: Sample | None, settings: Settings
) -> ReportData:
    shifts = []
    if sample and not sample.is_training_data:
        # The latest loans have no outcome at the horizon yet, and are the likeliest to drift.
        all_loans = sample.history or sample
        version, outcomes = sample.version, all_loans.scored.outcomes
        shifts = compare_with_training(
            version.scorer, version.reference, all_loans.coded, outcomes.weights, outcomes.groups
        )
    return {
        "target": settings.target,
        "file": sample
        and priced_sample
        and sample.describe() | {"notes": list(priced_sample.loans.notes)},
        "drift": [asdict(shift) | {"description": shift.describe()} for shift in shifts],
        "enough_for_drift": sample is not None and len(sample.rows) >= MIN_APPLICATIONS,
    }


def _build_audits(
    sample: Sample | None,
    references: Mapping[str, str | None],
    policy: Policy | None,
    against: Version | None,
) -> list[ReportData]:
    if not (sample and references):
        return []
    policies = [policy] if policy else build_cost_policies(_AUDIT_COST_RATIOS)
    baseline = sample.rescore(against) if against else None
    return build_audit_sections(sample, references, policies, baseline)


def _check_age(version: Version, name: str | None) -> checks.AgeCheck | None:
    """Run the age check on column `name`. An unknown name raises, so that a typo cannot pass."""
    if not name:
        return None
    unused = [column.name for column in version.model.unused]
    columns = [*version.scorer.names, *unused, *version.provenance.kept_out]
    return checks.check_age(version.model, find_column(columns, name, "--age"))
