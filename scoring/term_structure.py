"""Cumulative PD and prepayment by month, from an application's log-odds.

With monthly hazards h of default and p of prepayment, S(t) = S(t − 1)(1 − h − p), and the
cumulative PD is Σ S(t − 1) h. Each curve is then shifted in log-odds to pass through the PD at the
horizon. Arrays are months × applications, and row 0 is month 0.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pdscore.scoring.errors import SettingsError
from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.model import MAX_TERM_MONTHS, Hazard, Model, TermField, TermStructure
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.values import Floats, Ints

MAX_SCORE = 10.0
"""Centred scores are clipped to this magnitude before they enter a hazard."""
MAX_LOG_ODDS = 40.0
MIN_SURVIVAL = 1e-15
FINAL_PHASE = 0.75
"""The fraction of the term after which a hazard may change its slope."""
_CHUNK_CELLS = 32_000


@dataclass(slots=True)
class Curves:
    """Cumulative probabilities. Each is constant after its application's term."""

    default: Floats
    prepayment: Floats
    terms: Ints

    def get_default_at(self, months: int | Ints) -> Floats:
        """Return the cumulative PD at `months`, one value for all applications or one for each."""
        return self.default[np.minimum(months, self.terms), np.arange(len(self.terms))]

    def compute_hazards(self) -> Floats:
        """Return the hazards of default and of prepayment: 2 × months from 1 × applications."""
        cumulative = np.stack([self.default, self.prepayment])
        survival = np.maximum(1 - cumulative.sum(axis=0), MIN_SURVIVAL)
        hazards: Floats = np.diff(cumulative, axis=1) / survival[:-1]
        return hazards

    def compute_remaining_pd(self, months_on_book: Ints, months: int) -> Floats:
        """Return the PD within the next `months`, for loans that are open after `months_on_book`.

        A loan that is open at or after its term is treated as being in its last month.
        """
        age = np.minimum(months_on_book, self.terms - 1)
        past_pd = self.get_default_at(age)
        survival = 1 - past_pd - self.prepayment[age, np.arange(len(age))]
        remaining_pd = self.get_default_at(age + months) - past_pd
        return np.minimum(remaining_pd / np.maximum(survival, MIN_SURVIVAL), 1.0)


class TermScorer:
    """Computes the curves of a model that has a term structure."""

    def __init__(self, model: Model) -> None:
        if model.term_structure is None or model.horizon_months is None:
            horizon = f"{model.horizon_months} months" if model.horizon_months else "one horizon"
            raise SettingsError(
                f"The model gives a PD for {horizon} only, because it was trained without "
                "durations. Train with --duration or --end-date to get a PD for every month."
            )
        self.structure, self._horizon_months = model.term_structure, model.horizon_months
        self._fields, self._baseline = model.fields, model.baseline
        curves = self.structure.prepayment_curves
        prepayment_model = Model(fields=model.fields, baseline=0, curves=curves or model.curves)
        self._prepayment_scorer = (
            Scorer(prepayment_model.model_copy(update={"unknown": "average"})) if curves else None
        )

    def read_terms(self, coded: Floats) -> Ints:
        """Return each application's term, or `MAX_TERM_MONTHS` if the model has no term field."""
        return read_terms(self.structure.term, self._fields, coded)

    def predict_curves(self, coded: Floats, log_odds: Floats, terms: Ints | None = None) -> Curves:
        """Return the curves of a few applications. They are NaN where `log_odds` is.

        Args:
            coded: Fields × applications.
            log_odds: The log-odds of default within the horizon.
            terms: The loans' terms in months. By default, those in the model's term field.
        """
        terms = self.read_terms(coded) if terms is None else terms
        return self._anchor(self._predict_unanchored(coded, log_odds, terms), log_odds)

    def iter_curves(
        self, coded: Floats, log_odds: Floats, terms: Ints | None = None
    ) -> Iterator[tuple[Ints, Curves]]:
        """Yield row indices and `predict_curves` of those rows, in chunks of bounded memory."""
        terms = self.read_terms(coded) if terms is None else terms
        scores = self._compute_scores(coded, log_odds)
        for rows in split_by_term(terms):
            curves = self._accumulate(scores[0][rows], scores[1][rows], terms[rows])
            yield rows, self._anchor(curves, log_odds[rows])

    def predict_pd(self, coded: Floats, log_odds: Floats, months: Sequence[int] | Ints) -> Floats:
        """Return applications × `months` cumulative PDs. `MAX_TERM_MONTHS` gives the lifetime PD.

        `months` may also be a matrix with a row for each application.
        """
        result = np.empty((len(log_odds), np.shape(months)[-1]))
        month_matrix = np.broadcast_to(months, result.shape)
        for rows, curves in self.iter_curves(coded, log_odds):
            result[rows] = curves.get_default_at(month_matrix[rows].T).T
        return result

    def predict_unanchored_pd(self, coded: Floats, log_odds: Floats) -> Floats:
        """Return the PD at the horizon that the hazards alone give."""
        curves = self._predict_unanchored(coded, log_odds, self.read_terms(coded), is_short=True)
        pd: Floats = curves.default[-1]
        return pd

    def _predict_unanchored(
        self, coded: Floats, log_odds: Floats, terms: Ints, is_short: bool = False
    ) -> Curves:
        month_count = self._horizon_months if is_short else None
        return self._accumulate(*self._compute_scores(coded, log_odds), terms, month_count)

    def _compute_scores(self, coded: Floats, log_odds: Floats) -> tuple[Floats, Floats]:
        scorer = self._prepayment_scorer
        prepayment_score = scorer.score(coded).log_odds if scorer else np.zeros(len(log_odds))
        default_score = (log_odds - self._baseline) * self.structure.score_scale
        return clip_score(default_score), clip_score(prepayment_score)

    def _accumulate(
        self,
        default_score: Floats,
        prepayment_score: Floats,
        terms: Ints,
        month_count: int | None = None,
    ) -> Curves:
        months = slice((month_count or int(terms.max(initial=1))) + 1)
        by_term, default_slopes, prepayment_slopes = self._tables
        odds = default_slopes[:, months] * default_score
        # `take` would first copy a slice of both hazards, because it is not contiguous.
        for hazard_odds, table in zip(odds, by_term, strict=True):
            hazard_odds += table[months].take(terms, axis=1)
        odds += prepayment_slopes[:, months] * prepayment_score
        default_odds, prepayment_odds = np.exp(odds, out=odds)
        # Prepayment's odds are those among loans that do not default in the month.
        survival = np.reciprocal((1 + default_odds) * (1 + prepayment_odds))
        np.multiply.accumulate(survival, out=survival)
        prepayment_odds *= survival
        default_odds *= survival + prepayment_odds
        default, prepayment = np.add.accumulate(odds, axis=1, out=odds)
        return Curves(default, prepayment, terms)

    def _anchor(self, curves: Curves, log_odds: Floats) -> Curves:
        """Scale the odds of default by one factor for each application.

        Prepayment is scaled as the probability of never defaulting is, so the sum stays within 1.
        """
        default = curves.default
        no_default = np.maximum(1 - default, MIN_SURVIVAL)
        month = min(self._horizon_months, len(default) - 1)  # A curve is constant after its term.
        odds = np.exp(np.minimum(np.maximum(log_odds, -MAX_LOG_ODDS), MAX_LOG_ODDS))
        factor = odds * no_default[month] / default[month]
        curves.prepayment /= factor * default[-1] + no_default[-1]
        default[1:] = np.reciprocal(1 + no_default[1:] / (factor * default[1:]))
        np.minimum(curves.prepayment, 1 - default[-1], out=curves.prepayment)
        return curves

    @cached_property
    def _tables(self) -> tuple[Floats, ...]:
        """Both hazards' log-odds by month and term, and their two slopes by month."""
        tables = [
            tabulate_hazard(self.structure, hazard, is_default=hazard is self.structure.default)
            for hazard in (self.structure.default, self.structure.prepayment)
        ]
        by_term, default_slopes, prepayment_slopes = map(np.stack, zip(*tables, strict=True))
        return by_term, default_slopes[..., None], prepayment_slopes[..., None]


def tabulate_hazard(
    structure: TermStructure, hazard: Hazard | None, *, is_default: bool
) -> tuple[Floats, Floats, Floats]:
    """Return `hazard`'s log-odds at zero scores (months × terms), and each score's slope by month.

    The log-odds are −∞ in month 0 and after the term. Repayment in the last month is no prepayment.
    """
    months = np.arange(MAX_TERM_MONTHS + 1)
    log_odds = np.full((len(months), len(months)), -np.inf)
    if hazard is None:
        return log_odds, np.zeros(len(months)), np.zeros(len(months))
    ages, terms = months[1:, None], months[1:]
    log_age = compute_log_age(months, structure.age_knots)
    values = np.interp(log_age[1:, None], np.log(structure.age_knots), hazard.age_log_odds)
    if structure.term:
        covariates = build_term_covariates(ages, terms, structure.term)
        values = sum(map(np.multiply, hazard.term_weights, covariates), values)
    log_odds[1:, 1:] = np.where(ages < terms + is_default, values, -np.inf)
    default_slopes, prepayment_slopes = (
        intercept + slope * log_age
        for intercept, slope in (hazard.default_score, hazard.prepayment_score)
    )
    return log_odds, default_slopes, prepayment_slopes


def compute_log_age(ages: Ints, age_knots: Sequence[int]) -> Floats:
    """Return ln(age), held constant beyond the last knot."""
    log_age: Floats = np.log(np.clip(ages, 1, age_knots[-1]))
    return log_age


def build_term_covariates(ages: Ints, terms: Ints, term: TermField) -> list[Floats]:
    """Return the covariates that `Hazard.term_weights` multiply."""
    fraction = ages / terms
    return [
        np.log(np.clip(terms, *term.training_range) / term.median),
        fraction,
        np.maximum(fraction - FINAL_PHASE, 0) / (1 - FINAL_PHASE),
        (ages == terms).astype(np.float64),
    ]


def clip_score(score: Floats) -> Floats:
    return np.minimum(np.maximum(score, -MAX_SCORE), MAX_SCORE)


def read_terms(term: TermField | None, fields: Sequence[Field], coded: Floats) -> Ints:
    """Return the months in the field `term`. A null, a code or an unseen level gets the median."""
    if term is None:
        return np.full(coded.shape[1], MAX_TERM_MONTHS)
    index = next(index for index, field in enumerate(fields) if field.name == term.name)
    field, values = fields[index], coded[index]
    if isinstance(field, CategoryField):
        months = np.array([*term.level_months, term.median, term.median])
        level_months: Ints = months[np.nan_to_num(values, nan=-1).astype(np.intp)]
        return level_months
    is_valid = (values > 0) & (values <= MAX_TERM_MONTHS)
    if field.special:
        is_valid &= ~np.isin(values, field.special)
    return np.ceil(np.where(is_valid, values, term.median)).astype(np.intp)


def split_by_term(terms: Ints) -> Iterator[Ints]:
    """Yield the indices of rows with similar `terms`, longest first, in cache-sized chunks."""
    order, start = np.argsort(-terms, kind="stable"), 0
    while start < len(order):
        end = start + _CHUNK_CELLS // (terms[order[start]] + 1)
        yield order[start:end]
        start = end
