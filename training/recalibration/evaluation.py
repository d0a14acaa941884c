"""Evaluates a recalibrated model, on loans that may be younger than its horizon."""

from dataclasses import replace

import numpy as np

from pdscore.model_store.evidence import Evidence, Metrics, Structure
from pdscore.scoring.model import Model
from pdscore.scoring.odds import logit
from pdscore.scoring.reference import Reference
from pdscore.scoring.target import Event
from pdscore.scoring.term_structure import TermScorer
from pdscore.training.data.dataset import Dataset, Outcomes
from pdscore.training.evaluation.assess import EvaluationRows, evaluate_model
from pdscore.training.evaluation.curves import check_curves, measure_curves
from pdscore.training.io.names import format_count
from pdscore.training.settings import Settings

_MIN_UNCENSORED_FRACTION = 0.25


def count_evaluable_months(outcomes: Outcomes, horizon_months: int) -> int:
    """Return the last month up to `horizon_months` for which enough loans are not censored."""
    target = outcomes.target
    if target.duration is None:
        return horizon_months
    uncensored = target.estimate_uncensored(outcomes.loan_weights)
    months = int(np.sum(uncensored[1:] >= _MIN_UNCENSORED_FRACTION))
    has_open_loans = np.any((target.event == Event.CENSORED) & (target.duration >= months))
    return min(months, horizon_months) if has_open_loans else horizon_months


def evaluate_recalibration(
    model: Model,
    reference: Reference,
    structure: Structure,
    training: Dataset,
    held_out: Dataset,
    settings: Settings,
    base_rate_shift: float,
) -> tuple[Metrics, Evidence]:
    """Evaluate `model` at its horizon, or else at the last month that enough loans reached."""
    horizon = model.horizon_months or 0
    months = count_evaluable_months(held_out.outcomes, horizon)
    held_out_rows, training_rows = (
        EvaluationRows.from_dataset(model, loans) for loans in (held_out, training)
    )
    is_early = months < horizon
    metrics, evidence = evaluate_model(
        model,
        reference,
        _rescore_at(model, held_out_rows, months) if is_early else held_out_rows,
        settings.checks,
        structure=structure,
        base_rate_shift=base_rate_shift,
        # The map preserves ranking, so its training loans are valid for the ranking check.
        out_of_fold=_rescore_at(model, training_rows, months) if is_early else training_rows,
        age=settings.age,
    )
    if not is_early:
        return metrics, evidence
    curves = measure_curves(model, held_out_rows.coded, held_out_rows.scored)
    assert curves
    caution = (
        f"Few loans, if any, have reached the horizon of {horizon} months. The held-out figures, "
        f"including the report's PDs and thresholds, are for {format_count(months, 'month')}."
    )
    checks = (*metrics.checks, check_curves(curves, settings.checks))
    return (
        metrics.model_copy(update={"checks": checks, "cautions": (caution, *metrics.cautions)}),
        evidence.model_copy(update={"curves": curves}),
    )


def _rescore_at(model: Model, rows: EvaluationRows, months: int) -> EvaluationRows:
    """Return the `rows` whose outcome within `months` is known, with the PDs for that period."""
    pd = TermScorer(model).predict_pd(rows.coded, rows.scored.log_odds, [months])[:, 0]
    scored = replace(rows.scored, log_odds=logit(pd.clip(1e-15, 1 - 1e-15)))
    return replace(rows, scored=scored).to_horizon(months)
