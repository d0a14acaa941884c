"""Evaluate a model out of sample, and build the evidence stored with its version."""

from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from pdscore.model_store.evidence import Check, Evidence, Metrics, Performance, Structure
from pdscore.scoring.errors import DataError
from pdscore.scoring.model import Model
from pdscore.scoring.reference import Reference
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.status import REJECTED
from pdscore.scoring.values import Floats
from pdscore.training.data.dataset import Dataset
from pdscore.training.evaluation import checks
from pdscore.training.evaluation.curves import check_curves, iter_curve_warnings, measure_curves
from pdscore.training.evaluation.field_bins import compute_field_bins
from pdscore.training.evaluation.metrics import ScoredLoans, compute_performance
from pdscore.training.evaluation.structure import describe_structure
from pdscore.training.fitting.fitted import FitResult
from pdscore.training.settings import PassLevels, Settings


@dataclass(frozen=True)
class EvaluationRows:
    """Scored loans, with the coded values of the model's fields: fields × loans."""

    scored: ScoredLoans
    coded: Floats

    @classmethod
    def from_dataset(cls, model: Model, loans: Dataset) -> "EvaluationRows":
        """Score `loans`, with values unseen in training scored at their field's average."""
        coded = loans.select(model.fields).coded
        scores = build_averaging_scorer(model).score(coded)
        scored = ScoredLoans.from_scores(scores, loans.outcomes)
        return cls(scored, coded.compress(scores.worst < REJECTED, axis=1))

    def to_horizon(self, months: int | None) -> "EvaluationRows":
        """Return the rows whose outcome within `months` is known, with censoring weights."""
        if self.scored.outcomes.target.duration is None:
            return self
        rows, outcomes = self.scored.outcomes.to_horizon(months)
        scored = ScoredLoans(self.scored.log_odds[rows], outcomes, self.scored.unknown_rows)
        return EvaluationRows(scored, self.coded.take(rows, axis=1))


def evaluate_fit(
    fitted: FitResult,
    training: Dataset,
    held_out: Dataset,
    settings: Settings,
) -> tuple[Metrics, Evidence]:
    """Evaluate a newly fitted model on `held_out`, or out of fold if that is empty."""
    model, calibrator, folds = fitted.model, fitted.pipeline.calibrator, fitted.out_of_fold
    training = Dataset(model.fields, training.select(model.fields).coded, training.outcomes)
    log_odds = folds.calibrate(calibrator) + calibrator.base_rate_shift
    out_of_fold = ScoredLoans(log_odds, training.outcomes.take(folds.rows), folds.unknown_rows)
    # The matrices are too small to parallelize, and idle BLAS threads spin.
    with threadpool_limits(1, "blas"):
        scorer = build_averaging_scorer(model)
        structure = describe_structure(scorer, fitted.pipeline, training, settings.seed)
    return evaluate_model(
        model,
        fitted.reference,
        EvaluationRows.from_dataset(model, held_out) if len(held_out) else None,
        settings.checks,
        base_rate_shift=calibrator.base_rate_shift,
        out_of_fold=EvaluationRows(out_of_fold, training.coded.take(folds.rows, axis=1)),
        structure=structure,
        age=settings.age,
    )


def evaluate_model(
    model: Model,
    reference: Reference,
    held_out: EvaluationRows | None,
    levels: PassLevels,
    *,
    structure: Structure,
    base_rate_shift: float = 0.0,
    out_of_fold: EvaluationRows | None = None,
    age: str | None = None,
) -> tuple[Metrics, Evidence]:
    """Measure and check any model, newly trained or recalibrated.

    If `held_out` has only one outcome, it tests calibration and `out_of_fold` gives the metrics.
    """
    curve_rows = held_out if held_out and len(held_out.scored) else out_of_fold
    curves = curve_rows and measure_curves(model, curve_rows.coded, curve_rows.scored)
    held_out = held_out and held_out.to_horizon(model.horizon_months)
    out_of_fold = out_of_fold and out_of_fold.to_horizon(model.horizon_months)
    held_out_performance = None
    if held_out and len(held_out.scored):
        held_out_performance = compute_performance(held_out.scored, model.scale, base_rate_shift)
    rows = held_out if held_out_performance and held_out_performance.ranking else out_of_fold
    if rows is None:
        raise DataError("A model cannot be judged without both defaults and good loans.")
    performance = (
        held_out_performance if held_out_performance and held_out_performance.ranking else None
    )
    performance = performance or compute_performance(rows.scored, model.scale, base_rate_shift)
    assert performance.ranking, "training refuses a table without both outcomes"

    folds = out_of_fold.scored if out_of_fold and rows is held_out else None
    check_results = run_checks(
        model, performance, levels, folds=folds, is_out_of_fold=rows is not held_out
    )
    if rows is not held_out:
        check_results[1] = (
            checks.check_calibration(held_out_performance, levels)
            if held_out_performance
            else checks.NOT_INDEPENDENT
        )
    warnings = (
        list(checks.iter_calibration_warnings(held_out_performance, levels))
        if held_out_performance
        else []
    )
    if age and (warning := checks.check_age(model, age).caution):
        warnings.append(warning)
    warnings += checks.iter_shape_warnings(model)
    if curves:
        check_results.append(check_curves(curves, levels))
        warnings += iter_curve_warnings(curves, levels)
    metrics = Metrics(
        judged_on="held-out" if rows is held_out else "out-of-fold",
        **performance.model_dump(
            include=Metrics.model_fields.keys() & Performance.model_fields.keys()
        ),
        auc=performance.ranking.auc.value,
        pr_area=performance.ranking.pr_area,
        checks=tuple(check_results),
        cautions=tuple(warnings),
    )
    bins = compute_field_bins(
        model, reference, rows.coded, rows.scored.adjust_to_base_rate(base_rate_shift)
    )
    return metrics, Evidence(
        performance=performance, structure=structure, field_bins=bins, curves=curves
    )


def run_checks(
    model: Model,
    performance: Performance,
    levels: PassLevels,
    *,
    folds: ScoredLoans | None = None,
    is_out_of_fold: bool = False,
) -> list[Check]:
    """Check ranking, if the loans have both outcomes; then calibration and directions.

    Out-of-fold scores in `folds` support the ranking of too few held-out loans.
    """
    other_checks = [checks.check_calibration(performance, levels), checks.check_directions(model)]
    if not performance.ranking:
        return other_checks
    histogram = performance.counts.to_histogram()
    auc = checks.apply_variance_floor(
        performance.ranking.auc, histogram, out_of_fold=is_out_of_fold
    )
    ranking = checks.check_ranking(auc, levels)
    if not ranking.passed and folds and (histogram := folds.to_histogram()).has_both_outcomes:
        out_of_fold_auc = checks.apply_variance_floor(
            folds.estimate_auc(), histogram, out_of_fold=True
        )
        ranking = checks.check_ranking(auc, levels, out_of_fold_auc)
    return [ranking, *other_checks]


def build_averaging_scorer(model: Model) -> Scorer:
    """Build a scorer that scores values unseen in training at their field's average."""
    return Scorer(model.model_copy(update={"unknown": "average"}))
