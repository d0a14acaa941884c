"""Evaluate a term structure on censored loans: actual against expected, and metrics by horizon."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import scipy

from pdscore.model_store.evidence import Check, CurveEvidence, EventCount, HorizonMetrics
from pdscore.scoring.model import MAX_TERM_MONTHS, Model
from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.stats.censoring import estimate_cumulative_incidence
from pdscore.scoring.stats.estimate import compute_variance, estimate_weighted_mean
from pdscore.scoring.target import Event
from pdscore.scoring.term_structure import TermScorer
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.dataset import Outcomes, create_generator
from pdscore.training.data.vintages import build_periods
from pdscore.training.evaluation.metrics import ScoredLoans
from pdscore.training.fitting.hazards import count_observed_months
from pdscore.training.settings import MIN_GAP_FRACTION, PassLevels

_MAX_LOANS = 100_000
_AGE_BANDS = np.array([3, 6, 12, 18, 24, 36, 48, 60, 120, 240, 600])
"""The last month of each band."""
_HORIZONS = (6, 12, 24, 36, 48, 60, 120)
_EVENTS = (Event.DEFAULT, Event.PREPAID)
_MAX_VINTAGES = 24


def measure_curves(model: Model, coded: Floats, scored: ScoredLoans) -> CurveEvidence | None:
    """Compare `model`'s curves with the loans in `scored`. None if either lacks durations."""
    if model.term_structure is None or scored.outcomes.target.duration is None or not len(scored):
        return None
    if len(scored) > _MAX_LOANS:
        rows = create_generator("curves").choice(len(scored), _MAX_LOANS, replace=False)
        scored, coded = scored.take(rows), coded.take(rows, axis=1)
    outcomes, term_scorer = scored.outcomes, TermScorer(model)
    target, weights = outcomes.target, outcomes.loan_weights / outcomes.loan_weights.mean()
    assert target.duration is not None
    observed_months = count_observed_months(target)
    horizons = sorted(x for x in {*_HORIZONS, model.horizon_months or 0} if x <= observed_months)
    month_count = min(int(term_scorer.read_terms(coded).max()), 2 * int(target.duration.max()))
    months = np.arange(month_count + 1)
    has_prepayments = bool(np.any(target.event == Event.PREPAID))
    agrees_on_prepayment = has_prepayments == (model.term_structure.prepayment is not None)
    is_repaid = np.isin(target.event, (Event.REPAID, Event.PREPAID))
    uncensored = np.pad(target.estimate_uncensored(weights), (0, MAX_TERM_MONTHS))

    # Events × age bands × loans: each loan's hazards, summed over the months that it was at risk.
    expected = np.empty((len(_EVENTS), len(_AGE_BANDS), len(scored)))
    pds, mean_curves = np.empty((len(horizons), len(scored))), np.zeros((2, len(months)))
    for rows, curves in term_scorer.iter_curves(coded, scored.log_odds):
        cumulative = np.stack([curves.default, curves.prepayment])
        last_month = len(curves.default) - 1
        is_at_risk = np.arange(last_month)[:, None] < target.duration[rows]
        if agrees_on_prepayment:
            hazards = curves.compute_hazards() * is_at_risk
        else:
            # Use Fine and Gray's subdistribution hazard, which needs no prepayment times: a repaid
            # loan stays at risk, weighted by the probability that it would still be observed.
            retained = uncensored[1 : last_month + 1, None] / uncensored[target.duration[rows]]
            hazards = replace(curves, prepayment=np.zeros_like(curves.default)).compute_hazards()
            hazards *= np.where(is_at_risk, 1, retained * is_repaid[rows])
        totals = hazards.cumsum(axis=1)[:, np.minimum(_AGE_BANDS, last_month) - 1]
        expected[..., rows] = np.diff(totals, axis=1, prepend=0)
        pds[:, rows] = curves.default[np.minimum(horizons, last_month).astype(np.intp)]
        mean_curves += cumulative[:, np.minimum(months, last_month)] @ weights[rows] / len(scored)

    counter, bands = (
        _EventCounter(weights, outcomes.groups),
        _AGE_BANDS.searchsorted(target.duration),
    )
    by_age = [
        tuple(
            counter.count(
                _label_band(band, int(target.duration.max())),
                (target.event == event) & (bands == band),
                values,
            )
            for band, values in enumerate(by_band)
            if values.any()
        )
        for event, by_band in zip(_EVENTS, expected, strict=True)
    ]

    def count_defaults(bins: Ints, labels: Sequence[str]) -> tuple[EventCount, ...]:
        totals = expected[0].sum(axis=0)
        return tuple(
            counter.count(
                labels[index], target.defaults * (bins == index), totals * (bins == index)
            )
            for index in np.unique(bins)
        )

    by_vintage: tuple[EventCount, ...] = ()
    if outcomes.dates is not None:
        starts, labels = build_periods(outcomes.dates, outcomes.has_calendar_dates, _MAX_VINTAGES)
        by_vintage = count_defaults(starts.searchsorted(outcomes.dates, "right") - 1, labels)
    grades = [grade.name for grade in model.scale.grades]
    observed_curves = estimate_cumulative_incidence(target, weights)[:, : observed_months + 1]
    return CurveEvidence(
        loans=len(scored),
        open_loans=int(np.sum(target.event == Event.CENSORED)),
        defaults_by_age=by_age[0],
        prepayments_by_age=by_age[1],
        defaults_by_grade=count_defaults(model.scale.find_grade_indices(scored.pd), grades),
        defaults_by_vintage=by_vintage,
        observed_pd=observed_curves[0].tolist(),
        observed_prepayment=observed_curves[1].tolist(),
        mean_pd=mean_curves[0].tolist(),
        mean_prepayment=mean_curves[1].tolist(),
        horizons=tuple(map(_measure_horizon, [outcomes] * len(horizons), horizons, pds)),
    )


def check_curves(evidence: CurveEvidence, levels: PassLevels) -> Check:
    """Fail if the events in any age band or grade are materially beyond the tolerance."""
    problems = [
        problem
        for counts, subject in (
            (evidence.defaults_by_age, "defaults in months"),
            (evidence.prepayments_by_age, "prepayments in months"),
            (evidence.defaults_by_grade, "defaults in grade"),
        )
        for problem in _iter_gaps(_select_material_counts(counts), subject, levels)
    ]
    counts = evidence.defaults_by_age
    actual, expected = sum(x.actual for x in counts), sum(x.expected for x in counts)
    summary = f"{actual:,.0f} defaults against {expected:,.0f} expected, and no age is clearly off"
    return Check(name="term_structure", passed=not problems, detail="; ".join(problems) or summary)


def iter_curve_warnings(evidence: CurveEvidence, levels: PassLevels) -> Iterator[str]:
    """Yield a warning for vintages that are clearly off, which a random hold-out would hide."""
    if gaps := list(_iter_gaps(evidence.defaults_by_vintage, "defaults in", levels)):
        yield f"Some vintages differ from the model: {'; '.join(gaps)}."


def compute_ratio_interval(count: EventCount) -> tuple[float, float]:
    """Return the 95% interval of actual / expected, from a scaled Poisson distribution."""
    low, high = scipy.special.gammaincinv(count.actual / count.dispersion + 0.5, [0.025, 0.975])
    scale = count.dispersion / count.expected
    return float(low * scale) if count.actual else 0.0, float(high * scale)


def _select_material_counts(counts: Sequence[EventCount]) -> list[EventCount]:
    """Return the `counts` whose gap is at least `MIN_GAP_FRACTION` of all the expected events."""
    min_gap = MIN_GAP_FRACTION * sum(count.expected for count in counts)
    return [count for count in counts if abs(count.actual - count.expected) >= min_gap]


def _iter_gaps(counts: Sequence[EventCount], subject: str, levels: PassLevels) -> Iterator[str]:
    for count in counts:
        shape, mean = count.actual / count.dispersion, count.expected / count.dispersion
        p_excess = scipy.special.gammainc(shape, mean * levels.level_tolerance) if shape else 1
        p_shortfall = scipy.special.gammaincc(shape + 1, mean / levels.level_tolerance)
        if min(p_excess, p_shortfall) <= levels.calibration_significance:
            actual = f"{count.actual:,.0f} {subject} {count.label}"
            yield f"{actual} against {count.expected:,.0f} expected"


class _EventCounter:
    def __init__(self, weights: Floats, groups: Ints | None) -> None:
        self._weights, self._groups = weights, groups

    def count(self, label: str, actual: Floats | Bools, expected: Floats) -> EventCount:
        """Total each loan's `actual` and `expected` events, and measure their overdispersion."""
        actual, expected = self._weights * actual, self._weights * expected
        dispersion = self._weights @ (actual + expected) / np.sum(actual + expected)
        if self._groups is not None:
            residuals = actual - expected * actual.sum() / expected.sum()
            independent_variance = residuals @ residuals + 1e-12
            dispersion *= max(compute_variance(residuals, self._groups) / independent_variance, 1)
        return EventCount(
            label=label, actual=actual.sum(), expected=expected.sum(), dispersion=dispersion
        )


def _label_band(band: int, max_duration: int) -> str:
    first_month = _AGE_BANDS[band - 1] + 1 if band else 1
    return f"{first_month} to {min(_AGE_BANDS[band], max_duration)}"


def _measure_horizon(outcomes: Outcomes, months: int, pd: Floats) -> HorizonMetrics:
    rows, known = outcomes.to_horizon(months)
    scored = ScoredLoans(logit(pd[rows].clip(1e-15, 1 - 1e-15)), known)
    errors = (sigmoid(scored.log_odds) - known.defaults) ** 2
    (rate,) = scored.compute_rates(np.zeros(len(rows), np.intp), 1)
    return HorizonMetrics(
        months=months,
        known_loans=len(rows),
        rate=replace(rate, mean_pd=float(np.average(pd, weights=outcomes.weights))),
        auc=scored.estimate_auc() if 0 < known.defaults.sum() < len(rows) else None,
        brier=estimate_weighted_mean(errors, known.weights, known.groups),
    )
