"""Keep the reasons of a priced decline true, where the loan rather than the applicant causes it."""

from collections.abc import Mapping

import numpy as np

from pdscore.scoring.cash_flows import iter_cash_flows
from pdscore.scoring.fields import CategoryField
from pdscore.scoring.pricing import (
    AnnuityPricing,
    PricingInput,
    Terms,
    convert_thresholds,
)
from pdscore.scoring.pricing_columns import PricingColumns
from pdscore.scoring.reasons import NO_REASON, REFERENCES, RankedReasons, ReasonRanker, ReasonText
from pdscore.scoring.values import Bools, Floats, Ints

TERMS_REASON = ReasonText(
    "pricing", "TERMS", "We cannot offer a loan on the requested terms", "unprofitable terms"
)
"""Its index is `len(ranker.texts)`."""


def rank_priced_reasons(
    ranker: ReasonRanker,
    pricing: PricingColumns,
    scored: PricingInput,
    columns: Mapping[str, Floats],
    rows: Ints,
    *,
    cite_terms: bool = True,
) -> RankedReasons:
    """Rank the reasons of the declined `rows`, whose decision `columns` came from `pricing`.

    With `cite_terms`, a loan that would be declined for any applicant gets `TERMS_REASON` alone.
    """
    thresholds = columns["threshold"].take(rows)
    if "horizon_months" in columns:
        thresholds = convert_thresholds(thresholds, columns["pd"][rows], scored.scores.pd[rows])
    reasons = ranker.rank(scored.coded, scored.scores, rows, thresholds)
    if not cite_terms or "expected_cost_decline" not in columns:
        return reasons
    is_unprofitable = thresholds <= ranker.min_approvable_threshold
    is_unprofitable &= ~np.isnan(columns["expected_cost_decline"].take(rows))
    term = scored.term_scorer and scored.term_scorer.structure.term
    if term and "expected_profit" in columns:
        term_index = scored.scorer.names.index(term.name)
        cites_term = (ranker.field_of_text[reasons.texts] == term_index).any(axis=1)
        needs_test = cites_term & ~is_unprofitable
        for kind, terms in pricing.groups:
            if kind is not AnnuityPricing:
                continue
            indices = np.flatnonzero(needs_test & ~np.isnan(terms["amount"][rows]))
            if len(indices):
                profit = columns["expected_profit"][rows[indices]]
                indices = indices[~_has_better_term(scored, terms, rows[indices], profit)]
            if len(indices):
                inputs = scored.coded, scored.scores, rows[indices], thresholds[indices]
                other = ranker.rank(*inputs, omitted=term_index)
                reasons.texts[indices], reasons.shortfalls[indices] = other.texts, other.shortfalls
                reasons.reference[indices] = other.reference
                is_unprofitable[indices] = other.texts[:, 0] == NO_REASON
    if np.count_nonzero(is_unprofitable):
        reasons.texts[is_unprofitable], reasons.shortfalls[is_unprofitable] = NO_REASON, 0.0
        reasons.texts[is_unprofitable, 0] = len(ranker.texts)
        reasons.reference[is_unprofitable] = REFERENCES.index("best")
    return reasons


def _has_better_term(scored: PricingInput, terms: Terms, rows: Ints, profit: Floats) -> Bools:
    """Return whether a common term that lowers the PD would also raise the expected `profit`."""
    assert scored.term_scorer is not None
    term, scorer = scored.term_scorer.structure.term, scored.scorer
    assert term is not None
    field_index = scorer.names.index(term.name)
    field, curve = scorer.model.fields[field_index], scorer.model.curves[field_index]
    months = values = np.array(term.common_terms, np.float64)
    if isinstance(field, CategoryField):
        values = np.array([*map(term.level_months.index, term.common_terms)], np.float64)
    is_safer = curve.evaluate(field, values)[:, None] < curve.evaluate(
        field, scored.coded[field_index, rows]
    )
    candidates, indices = is_safer.nonzero()
    coded = scored.coded.take(rows[indices], axis=1)
    coded[field_index] = values[candidates]
    loans = {key: column[rows[indices]] for key, column in terms.items()}
    loans["term_months"], has_better_term = months[candidates], np.zeros(len(rows), bool)
    log_odds = scorer.score(coded).log_odds
    for chunk, cash_flows in iter_cash_flows(scored.term_scorer, coded, log_odds, loans):
        unit_profit = cash_flows.compute_value(loans["annual_rate"][chunk]).expected_profit
        is_better = unit_profit * loans["amount"][chunk] > profit[indices[chunk]]
        has_better_term[indices[chunk][is_better]] = True
    return has_better_term
