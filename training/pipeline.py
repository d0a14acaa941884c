"""The training pipeline, from a table to a model.

    table → label → split → screen → fit → evaluate → artifact

`training.fitting` has the fit's own steps: select, encode, standardize, PCA, logistic, recalibrate
and collapse.
"""

import datetime
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Never

from pdscore.model_store import Artifact, Version
from pdscore.model_store.evidence import Evidence, Metrics
from pdscore.model_store.history import get_timestamp
from pdscore.model_store.provenance import Coverage, Provenance, Split, TrainedRows, Vintage
from pdscore.scoring.fields import Field, NumberField
from pdscore.scoring.model import Unknown
from pdscore.scoring.scale import Scale
from pdscore.training.data import coverage, kept_out, ledger_table, protected, vintages
from pdscore.training.data.dataset import Dataset
from pdscore.training.data.field_notes import (
    iter_direction_notes,
    iter_field_notes,
    iter_unseen_rank_notes,
)
from pdscore.training.data.geography import iter_geography_cautions
from pdscore.training.data.inferred import iter_fit_only_cautions, iter_fit_only_notes
from pdscore.training.data.loans import read_loans
from pdscore.training.data.prepare import PreparedData, split_and_screen
from pdscore.training.data.screening import add_unused_inputs
from pdscore.training.data.split import get_split_method
from pdscore.training.evaluation import leakage
from pdscore.training.evaluation.assess import evaluate_fit
from pdscore.training.evaluation.maturity import check_maturity
from pdscore.training.field_settings import FieldSettings
from pdscore.training.fitting.fit import fit
from pdscore.training.fitting.fitted import FitResult
from pdscore.training.io.names import filter_matching_names, find_matching_column
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.reading import Source
from pdscore.training.io.vocabulary import Vocabulary
from pdscore.training.keyword_errors import use_keywords_in_errors
from pdscore.training.model import TrainedModel
from pdscore.training.options import Basis, Resample, Shapes
from pdscore.training.recalibration.dataset import RecalibrationDataset
from pdscore.training.recalibration.fit import fit_recalibration
from pdscore.training.settings import (
    PassLevels,
    Settings,
    WeightKind,
    load_evaluation_settings,
    load_settings,
)

Columns = str | Iterable[str]
Label = str | float | bool

_LIBRARIES = ("pdscore", "numpy", "scipy", "polars", "scikit-learn")
_OVERLAP_NOTE = (
    "Whole groups are held out by their first date, so the periods of the two sides overlap."
)


@use_keywords_in_errors()
def train(
    data: Source | ledger_table.LedgerTable,
    target: str | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    bad: Label | Iterable[Label] | None = None,
    good: Label | Iterable[Label] | None = None,
    prepaid: Label | Iterable[Label] | None = None,
    default_definition: str | None = None,
    horizon_months: int | None = None,
    as_of: datetime.date | str | None = None,
    default_date: str | None = None,
    end_date: str | None = None,
    duration: str | None = None,
    term: str | None = None,
    term_structure: bool | None = None,
    id: str | None = None,
    date: str | None = None,
    group: str | None = None,
    weight: str | None = None,
    weight_kind: WeightKind | None = None,
    fit_only: str | None = None,
    holdout: float | None = None,
    exclude: Columns | None = None,
    allow: Columns | None = None,
    include: Columns | None = None,
    max_fields: int | None = None,
    fields: Mapping[str, FieldSettings | Mapping[str, object]] | None = None,
    shapes: Shapes | None = None,
    basis: Basis | None = None,
    pairs: int | None = None,
    components: int | None = None,
    penalty: float | None = None,
    resample: Resample | None = None,
    base_rate: float | None = None,
    unknown: Unknown | None = None,
    scale: Scale | Mapping[str, object] | None = None,
    allow_leak: bool | None = None,
    checks: PassLevels | Mapping[str, float] | None = None,
    audit: Columns | None = None,
    age: str | None = None,
    reading: ReadOptions | Mapping[str, object] | None = None,
    vocabulary: Mapping[str, Columns] | None = None,
    seed: int | None = None,
    progress: Callable[[str], None] = lambda step: None,
    **unknown_settings: Never,
) -> TrainedModel:
    """Fit a PD model to a table of loans, and evaluate it on held-out rows.

    A setting that is left at None takes its value from `config`, or else the default given here.

    Args:
        data: A file's path, or a pandas or polars frame, with a row for each loan. Or the
            result of `pdscore.service.read_ledger_table`, whose version's settings are then the
            defaults.
        target: The column of outcomes.
        config: A TOML file of these settings, such as `pdscore init` writes.
        bad: The labels that mean default. By default, 1 or true.
        good: The labels that mean repaid. Loans with any other label are left out.
        prepaid: The labels that mean early repayment, which competes with default.
        default_definition: A description of the default event, stored with the model.
        horizon_months: The number of months within which a default counts.
        as_of: When the outcomes were last updated. Loans younger than the horizon are left out.
        default_date: The column of the dates of default. Only those within the horizon count.
        end_date: The column of the dates when loans ended. With `date` and `as_of`, it gives
            durations.
        duration: The column of the months for which each loan was observed. With durations, open
            loans are used too, and the model gives a PD for every month.
        term: The column of each loan's term in months, which becomes a field.
        term_structure: False to have `default_date` and `as_of` give a single horizon.
        id: The column of loan identifiers.
        date: The column of origination dates. The latest loans are held out.
        group: The column of borrower identifiers. A group stays on one side of every split.
        weight: The column of the number of loans that each row represents.
        weight_kind: Whether the weights scale up a sample, or are counts of observed loans. By
            default the table's layout decides.
        fit_only: The column that marks rows with inferred outcomes (reject inference), by 1, true
            or yes. They are fitted, but never held out, validated on or counted in a metric.
        holdout: The fraction of rows held out for evaluation. By default 0.2.
        exclude: Columns that must not be fields.
        allow: Columns to consider although they are kept out by default, or suspected as leaks.
        include: Columns to allow, and also to force into the model.
        max_fields: The maximum number of fields. By default, chosen by cross-validation.
        fields: Declarations by column name: type, special codes, direction, reasons and so on.
        shapes: Whether a numeric field's effect may change direction: on significant evidence
            ("auto", the default), never ("monotone") or without constraint ("free").
        basis: The encoding of numeric fields: piecewise-linear "curves" (the default), or "linear".
        pairs: The maximum number of pair terms, up to 200. By default 100, or 200 with free shapes.
        components: The number of principal components. By default all or, if `basis` is
            "linear", chosen by cross-validation.
        penalty: The ridge penalty, as scikit-learn's 1/C. By default, chosen by cross-validation.
        resample: How to rebalance the training rows. By default "none".
        base_rate: The population's default rate, if the table was sampled by outcome.
        unknown: Whether the model will "refuse", the default, or "average" unseen values.
        scale: Points and grades.
        allow_leak: Continue despite a probable leak or duplicate loans, and confirm every suspect.
        checks: The pass levels of the checks for becoming champion.
        audit: Columns by which the report compares groups. They are never fields.
        age: The column of applicants' ages, if its name does not say so.
        reading: Parsing options for an ambiguous file: encoding, decimal separator and so on.
        vocabulary: Extra terms by which protected attributes, outcomes and labels are recognised.
        seed: The random seed of the split and the folds. By default 0.
        progress: Called with the name of each step as it starts.
        unknown_settings: Any other keyword is rejected, with the name of the nearest setting.

    Returns:
        The trained model, not yet saved.

    Raises:
        SettingsError: A setting is unknown, out of range, or in conflict with another.
        DataError: The table cannot be read or trained on, or has a probable leak.
    """
    keywords = {name: value for name, value in locals().items() if name in Settings.model_fields}
    progress("Reading and splitting the table")
    if isinstance(data, ledger_table.LedgerTable):
        inherited = ledger_table.inherit_settings(data)
        settings = load_settings(config, inherited, **keywords, **unknown_settings)
        loans = ledger_table.read_ledger_loans(data, settings)
    else:
        settings = load_settings(config, **keywords, **unknown_settings)
        loans = read_loans(data, settings)
    prepared = split_and_screen(loans, settings).drop_table()
    del loans  # Frees the table before the fit.
    training = prepared.screened.training

    strengths = leakage.measure_field_strengths(
        training.drop_fit_only(), settings.seed, Vocabulary(settings.vocabulary)
    )
    leakage.stop_on_leaking_field(strengths, settings)
    fitted = fit(training, _resolve_forced_fields(settings, training), progress)
    leakage.stop_on_leaking_model(fitted.out_of_fold, training, strengths, settings)

    progress("Judging the model")
    evaluation = _evaluate_model(fitted, prepared, strengths, settings)
    artifact = _build_artifact(fitted, prepared, evaluation)
    if isinstance(data, ledger_table.LedgerTable):
        artifact = ledger_table.complete_artifact(artifact, data)
    return TrainedModel(artifact)


@use_keywords_in_errors()
def recalibrate(
    version: Version,
    data: Source,
    *,
    level_only: bool = False,
    base_rate: float | None = None,
    one_loan_a_row: bool = False,
    **settings: object,
) -> TrainedModel:
    """Refit the level and slope of a stored version to later loans.

    If `version` has a term structure and `data` has durations, loans of every age are used, for
    the level of both hazards.

    Args:
        version: The version to recalibrate, from `Store.load`.
        data: A file's path, or a pandas or polars frame, with the model's fields and outcomes.
        level_only: Refit the intercept, and keep the slope.
        base_rate: A long-run default rate to shift the PDs to.
        one_loan_a_row: Skip the checks for weights, counts and duplicate loans.
        settings: Keywords of `train` in which `data` differs from the training table, such as
            `target` or `as_of`.

    Returns:
        The recalibrated model, not yet saved.

    Raises:
        SettingsError: A setting is unknown or out of range.
        DataError: `data` cannot be read, or has too few loans that are new to `version`.
    """
    data_settings = load_evaluation_settings(version.provenance.settings, **settings)
    dataset = RecalibrationDataset.from_file(
        data, version, data_settings, one_loan_a_row=one_loan_a_row
    )
    return TrainedModel(
        fit_recalibration(version, dataset, level_only=level_only, base_rate=base_rate)
    )


@dataclass(frozen=True)
class _Evaluation:
    metrics: Metrics
    evidence: Evidence
    vintages: tuple[Vintage, ...]
    unlabelled: Coverage | None
    notes: tuple[str, ...]
    settings: Settings
    """The settings, with `age` filled in if the model uses an age."""


def _resolve_forced_fields(settings: Settings, training: Dataset) -> Settings:
    """Replace `settings.include` with the matching field names, which omit empty columns."""
    names = [field.name for field in training.fields]
    include = tuple(filter_matching_names(names, settings.forced_fields))
    term = settings.term and find_matching_column(names, settings.term)
    return settings.model_copy(update={"include": include, "term": term})


def _evaluate_model(
    fitted: FitResult,
    prepared: PreparedData,
    strengths: list[leakage.FieldStrength],
    settings: Settings,
) -> _Evaluation:
    """Compute the model's metrics and checks, and run the leak and maturity checks on its data."""
    loans, fields = prepared.loans, fitted.model.fields
    training = prepared.screened.training.select(fields)
    settings, age_notes = _detect_age_field(settings, training)
    metrics, evidence = evaluate_fit(
        fitted, training, prepared.screened.held_out.select(fields), settings
    )

    field_names = [field.name for field in fields]
    checks = [*metrics.checks, leakage.check_leaks(strengths, field_names, settings)]
    vintage_table: tuple[Vintage, ...] = ()
    maturity, immature_since = check_maturity(loans, settings)
    checks += [maturity] if maturity else []
    if loans.timeline and not settings.has_durations:
        vintage_table = vintages.build_vintage_table(
            loans.outcomes, loans.timeline, prepared.held_out_rows, immature_since
        )
    unlabelled = _measure_unlabelled_rows(prepared, fields, settings)
    coverage_cautions, coverage_notes = coverage.describe_coverage(
        unlabelled, coverage.TRAINING_SUBJECT
    )
    notes = (
        *coverage_notes,
        *iter_field_notes(training, settings),
        *iter_direction_notes(prepared.screened.training.drop_fit_only()),
        *iter_unseen_rank_notes(training, settings),
        *leakage.build_weight_notes(settings),
        *age_notes,
        *iter_fit_only_notes(training, settings),
    )
    cautions = (
        *metrics.cautions,
        *iter_geography_cautions(fields, Vocabulary(settings.vocabulary)),
        *coverage_cautions,
        *iter_fit_only_cautions(training),
    )
    metrics = metrics.model_copy(update={"checks": tuple(checks), "cautions": cautions})
    return _Evaluation(metrics, evidence, vintage_table, unlabelled, notes, settings)


def _measure_unlabelled_rows(
    prepared: PreparedData, fields: Sequence[Field], settings: Settings
) -> Coverage | None:
    """Compare the rows with no outcome, if any, with the training rows of a model of `fields`."""
    table, screened = prepared.loans.unlabelled, prepared.screened
    if table is None:
        return None
    constants = coverage.list_constant_ranges(
        screened.constants, len(screened.training), settings.reading.missing
    )
    candidates = coverage.list_candidate_ranges(screened.training, fields)
    return coverage.measure_coverage(table, [*candidates, *constants])


def _detect_age_field(settings: Settings, training: Dataset) -> tuple[Settings, list[str]]:
    """Set `settings.age` to a model field with ages, or return notes if none can be checked."""
    if settings.age:
        return settings, []
    notes, vocabulary = [], Vocabulary(settings.vocabulary)
    for field, values in zip(training.fields, training.coded, strict=True):
        if isinstance(field, NumberField) and protected.is_age_in_years(
            field.name, values, vocabulary
        ):
            return settings.model_copy(update={"age": field.name}), []
        if kept_out.find_reason_by_name(field.name, vocabulary) in (kept_out.AGE, kept_out.BIRTH):
            notes.append(
                f"{field.name} reveals age, but is no number of years, so the age-62 check cannot "
                "be run on it."
            )
    return settings, notes


def _build_artifact(fitted: FitResult, prepared: PreparedData, evaluation: _Evaluation) -> Artifact:
    screened = prepared.screened
    return Artifact(
        model=add_unused_inputs(fitted.model, screened.training, screened.accepted),
        reference=fitted.reference,
        pipeline=fitted.pipeline,
        metrics=evaluation.metrics,
        evidence=evaluation.evidence,
        provenance=_build_provenance(fitted, prepared, evaluation),
        trained_rows=TrainedRows(records=(prepared.record_training_rows(fitted.model.fields),)),
    )


def _build_provenance(
    fitted: FitResult, prepared: PreparedData, evaluation: _Evaluation
) -> Provenance:
    loans, screened, settings = prepared.loans, prepared.screened, evaluation.settings
    training_defaults = loans.outcomes.defaults[~prepared.held_out_rows]
    split = Split(
        method=get_split_method(loans.outcomes, settings.holdout),
        training_rows=len(training_defaults),
        training_defaults=int(training_defaults.sum()),
        held_out_rows=len(screened.held_out),
        held_out_defaults=int(screened.held_out.outcomes.defaults.sum()),
        fit_only_rows=len(screened.training) - len(training_defaults),
    )
    label_definition = f"{settings.target} is {' or '.join(settings.bad) or '1 or true'}"
    overlap_notes = [_OVERLAP_NOTE] if split.method == "date and group" else []
    return Provenance(
        trained_at=get_timestamp(),
        data_name=loans.name,
        data_sha256=loans.sha256,
        settings=settings.model_dump(mode="json"),
        seed=settings.seed,
        libraries={name: metadata.version(name) for name in _LIBRARIES},
        default_definition=settings.default_definition or label_definition,
        horizon_months=settings.horizon_months,
        id_column=loans.id_column,
        split=split,
        components=len(fitted.pipeline.weights),
        kept_out=screened.kept_out,
        constants=screened.constants,
        unlabelled=evaluation.unlabelled,
        notes=(*loans.notes, *screened.notes, *evaluation.notes, *overlap_notes),
        vintages=evaluation.vintages,
    )
