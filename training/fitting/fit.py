"""Fit a model to training rows: a cross-validated search, then a final fit on all rows."""

from dataclasses import replace

import numpy as np
from joblib import Parallel, cpu_count, parallel_config
from threadpoolctl import threadpool_limits

from pdscore.model_store.pipeline import Calibrator, Pipeline
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.fields import Constraints, Field
from pdscore.scoring.model import Model
from pdscore.scoring.odds import compute_base_rate_shift
from pdscore.scoring.reference import describe_population
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.shapes import measure_reversal_fractions
from pdscore.scoring.target import Event
from pdscore.scoring.values import Floats, Ints
from pdscore.training.data.dataset import Dataset
from pdscore.training.data.split import build_validation_folds
from pdscore.training.fitting.calibration import fit_calibrator
from pdscore.training.fitting.calibration_rows import align_rebalanced_folds, build_calibration_rows
from pdscore.training.fitting.candidate import CandidateFit, fit_logistic, select_training_rows
from pdscore.training.fitting.collapse import collapse, compute_score_bands, describe_columns
from pdscore.training.fitting.constraint_costs import measure_constraint_costs
from pdscore.training.fitting.cross_validation import CrossValidation
from pdscore.training.fitting.encoding import check_limits
from pdscore.training.fitting.fitted import FitResult
from pdscore.training.fitting.fixed_points import check_monotone_points
from pdscore.training.fitting.hazards import build_risk_rows, compute_exposure
from pdscore.training.fitting.logistic import FINAL_TOLERANCE
from pdscore.training.fitting.pca import Rotation, fit_pca
from pdscore.training.fitting.prepayment import find_prepayment_fields, fit_prepayment_model
from pdscore.training.fitting.resample import scale_to_effective_size
from pdscore.training.fitting.search import Progress, Search, SearchResult
from pdscore.training.fitting.sparse_basis import encode
from pdscore.training.fitting.standardize import standardize
from pdscore.training.fitting.term_structure import fit_term_structure, validate_horizon
from pdscore.training.settings import FitSettings

MAX_FIELDS = 2_000
"""The maximum number of fields in a model. A table may have more, since screening comes first."""
_MAX_POPULATION_ROWS = 100_000
"""The maximum number of rows for computing averages and the drift baseline."""
_MAX_REVERSAL_ROWS = 5_000
_MIN_PARALLEL_CELLS = 25_000
"""Above this cell count, the folds are fitted in parallel."""


def fit(
    dataset: Dataset, settings: FitSettings, progress: Progress = lambda step: None
) -> FitResult:
    """Select fields by cross-validation and fit `dataset`, preserving its field order.

    If its loans have durations, the model gets a term structure.
    """
    has_durations = dataset.outcomes.target.duration is not None
    if has_durations:
        validate_horizon(dataset, settings.term, settings.horizon_months or 0)
    check_limits(dataset)
    constrained = (field.name for field in dataset.fields if _has_forcing_constraints(field))
    settings = settings.model_copy(update={"include": (*settings.include, *constrained)})
    # One BLAS thread per job avoids oversubscription, and makes results independent of core count.
    with threadpool_limits(1, "blas"):
        search_result, chosen = _search(dataset, settings, progress)
        prepayment_model = fit_prepayment_model(chosen) if has_durations else None
        if prepayment_model:
            spare_count = (settings.max_fields or len(dataset.fields)) - len(chosen.fields)
            if names := find_prepayment_fields(dataset, prepayment_model, spare_count):
                settings = settings.model_copy(update={"include": (*settings.include, *names)})
                search_result, chosen = _search(dataset, settings, progress)
                prepayment_model = fit_prepayment_model(chosen)
        costs = measure_constraint_costs(
            dataset,
            search_result,
            lambda lifted: _search(lifted, settings, lambda step: None)[0],
            settings.horizon_months,
            progress,
        )
        progress("Fitting all training rows")
        result = _fit_final_model(chosen, search_result, prepayment_model, settings)
    return replace(result, pipeline=result.pipeline.model_copy(update={"constraint_costs": costs}))


def _has_forcing_constraints(field: Field) -> bool:
    return field.constraints != Constraints(rationale=field.constraints.rationale)


def _build_rows(dataset: Dataset, settings: FitSettings) -> Dataset:
    """Return the rows to which the logistic regression is fitted. The loans come first."""
    if dataset.outcomes.target.duration is not None:
        exposure = compute_exposure(dataset.outcomes, Event.DEFAULT, settings.horizon_months or 0)
        dataset = build_risk_rows(dataset, Event.DEFAULT, exposure)
    # A fixed penalty is relative to the unscaled weights.
    return scale_to_effective_size(dataset) if settings.penalty is None else dataset


def _search(
    dataset: Dataset, settings: FitSettings, progress: Progress
) -> tuple[SearchResult, Dataset]:
    """Return the search's result, and `dataset` with only the selected fields."""
    rows = _build_rows(dataset, settings)
    folds = build_validation_folds(rows.outcomes, settings.seed)
    _check_fields(rows, settings)
    _check_folds(rows, folds)
    jobs = min(cpu_count(), len(folds) + 1) if rows.coded.size > _MIN_PARALLEL_CELLS else 1
    with parallel_config(prefer="threads"), Parallel(jobs) as parallel:
        result = Search(CrossValidation(rows, folds, parallel), settings, progress).run()
    if settings.resample != "none" and rows.outcomes.fit_only is not None:
        aligned = align_rebalanced_folds(result.out_of_fold, rows.outcomes, folds)
        result = replace(result, out_of_fold=aligned)
    del rows  # With durations it is a copy of the whole table.
    names = set(result.fit.columns.names)
    return result, dataset.select([field for field in dataset.fields if field.name in names])


def _fit_final_model(
    dataset: Dataset,
    search_result: SearchResult,
    prepayment_model: Model | None,
    settings: FitSettings,
) -> FitResult:
    rows, out_of_fold = _build_rows(dataset, settings), search_result.out_of_fold
    rotation, coefficients = _fit_coefficients(rows, search_result, settings)
    raw_log_odds, offset, outcomes = build_calibration_rows(
        out_of_fold, rows, search_result.fit.columns, coefficients
    )
    calibrator = fit_calibrator(raw_log_odds, outcomes, offset=offset)
    calibrator = _add_base_rate_shift(calibrator, rows, settings)
    has_durations = dataset.outcomes.target.duration is not None
    population = _sample_population(dataset if has_durations else rows, calibrator)
    del rows

    def build_model(calibrator: Calibrator) -> Model:
        columns, shapes = search_result.fit.columns, search_result.fit.shapes
        model = collapse(columns, shapes, coefficients, calibrator, population, settings)
        return model.model_copy(update={"horizon_months": settings.horizon_months})

    model = build_model(calibrator)
    if has_durations:
        out_of_fold = out_of_fold.select_loans(len(dataset))
        log_odds = Scorer(model).score(dataset.coded).log_odds
        log_odds[out_of_fold.rows] = out_of_fold.calibrate(calibrator)
        structure, anchor = fit_term_structure(
            model, prepayment_model, dataset, log_odds, settings.term
        )
        calibrator = Calibrator(
            slope=anchor.slope * calibrator.slope,
            intercept=anchor.slope * calibrator.intercept + anchor.intercept,
        )
        model = build_model(calibrator).model_copy(update={"term_structure": structure})

    model = _record_directions(model, search_result.fit, coefficients, population)
    bands, pd = compute_score_bands(model, population)
    weights, groups = population.outcomes.weights, population.outcomes.groups
    return FitResult(
        model.model_copy(update={"bands": bands}),
        describe_population(model.fields, population.coded, pd, weights, groups),
        _build_pipeline(search_result, rotation, coefficients, calibrator),
        out_of_fold,
    )


def _record_directions(
    model: Model, fit: CandidateFit, coefficients: Floats, population: Dataset
) -> Model:
    """Record on each field whether its curve opposes its trend, and how often pairs reverse it."""
    opposing = replace(fit, coefficients=coefficients).find_opposing_fields()
    sample = population.sample(_MAX_REVERSAL_ROWS)
    fractions = measure_reversal_fractions(model, sample.coded, sample.outcomes.loan_weights)
    fields = tuple(
        field.model_copy(
            update={
                "opposes_trend": field.name in opposing,
                "reversal_fraction": fractions[field.name],
            }
        )
        for field in model.fields
    )
    return model.model_copy(update={"fields": fields})


def _fit_coefficients(
    rows: Dataset, search_result: SearchResult, settings: FitSettings
) -> tuple[Rotation, Floats]:
    training = select_training_rows(rows, np.empty(0, np.intp), settings, fold=0)
    columns, tolerance = search_result.fit.columns, FINAL_TOLERANCE * max(len(training) / 1e3, 1.0)
    design = standardize(encode(training, columns.encodings), columns)
    rotation = fit_pca(design, training.outcomes.loan_weights)
    initial_fit = replace(search_result.fit, design=design, outcomes=training.outcomes)
    return rotation, fit_logistic(initial_fit, rotation, search_result.components, tolerance)


def _check_fields(dataset: Dataset, settings: FitSettings) -> None:
    forced = [field.name for field in dataset.fields if field.name in settings.include]
    if settings.max_fields and len(forced) > settings.max_fields:
        raise SettingsError(
            f"include and constraints force {len(forced):,} fields into the model, but "
            f"max_fields is {settings.max_fields:,}. To make a column a candidate only, list it "
            "under allow."
        )
    if settings.shapes == "monotone":
        check_monotone_points(dataset.fields)
    keeps_all = settings.basis == "linear" and not settings.max_fields
    if (count := len(dataset.fields if keeps_all else forced)) > MAX_FIELDS:
        raise DataError(
            f"The model would have {count:,} fields; the limit is {MAX_FIELDS:,}."
            + " Give --max-fields to have the best chosen." * keeps_all
        )


def _check_folds(dataset: Dataset, folds: list[Ints]) -> None:
    counts = np.bincount(dataset.outcomes.defaults, minlength=2)
    for rows in folds:
        remaining = counts - np.bincount(dataset.outcomes.defaults[rows], minlength=2)
        if remaining.min() < 2:
            kind = "defaults" if remaining[1] < 2 else "good loans"
            raise DataError(
                f"The training rows hold {counts[1]:,} defaults and {counts[0]:,} good loans, and "
                f"a fold would be left with {remaining.min()} {kind}. Validation needs "
                "them spread over more loans, or more groups."
            )


def _add_base_rate_shift(
    calibrator: Calibrator, dataset: Dataset, settings: FitSettings
) -> Calibrator:
    shift = (
        compute_base_rate_shift(dataset.outcomes.rate, settings.base_rate)
        if settings.base_rate
        else 0.0
    )
    return calibrator.model_copy(update={"base_rate_shift": shift})


def _sample_population(dataset: Dataset, calibrator: Calibrator) -> Dataset:
    """Sample `dataset`, reweighted to the calibrator's base rate, to represent applicants."""
    sample = dataset.sample(_MAX_POPULATION_ROWS)
    odds = np.exp(calibrator.base_rate_shift * sample.outcomes.defaults)
    return sample.replace_weights(sample.outcomes.loan_weights * odds)


def _build_pipeline(
    search_result: SearchResult, rotation: Rotation, coefficients: Floats, calibrator: Calibrator
) -> Pipeline:
    loadings = rotation.loadings[: search_result.components]
    return Pipeline(
        columns=describe_columns(search_result.fit.columns),
        eigenvalues=rotation.eigenvalues.tolist(),
        loadings=loadings.tolist(),
        weights=(loadings @ coefficients[1:]).tolist(),
        intercept=coefficients[0],
        penalty=search_result.fit.penalty,
        calibrator=calibrator,
        search=search_result.trials,
        selection=search_result.selection,
        offsets=tuple(
            encoding.nodes.build_curve(encoding.offset)
            for encoding in search_result.fit.columns.encodings
            if encoding.offset is not None
        ),
    )
