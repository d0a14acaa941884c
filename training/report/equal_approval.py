"""Alternative scores for the audit, and their decisions at a version's approval rates."""

from collections.abc import Iterator, Sequence

import numpy as np

from pdscore.scoring.odds import logit
from pdscore.scoring.scorer import group_interactions
from pdscore.scoring.status import AVERAGED
from pdscore.scoring.values import Floats
from pdscore.training.evaluation.metrics import ScoredLoans
from pdscore.training.evaluation.sample import Sample
from pdscore.training.evaluation.strategy import Policy

_DECIMALS = 9
"""Subtracting a term leaves rounding errors that depend on the field, and would break ties."""
_MIN_THRESHOLD = 1e-12


def approve_equally(
    log_odds: Floats, scored: ScoredLoans, policies: Sequence[Policy]
) -> list[Floats]:
    """Return each row's approved fraction if `log_odds` approve as many loans as `scored` does.

    The result has an array for each of `policies`. Rows that tie at the cut-off share it. If each
    loan has its own threshold, loans are ranked by their distance from it.
    """
    weights, approvals = scored.outcomes.loan_weights, []
    shared_ranks = np.unique(log_odds, return_inverse=True)[1]
    for policy in policies:
        ranks = shared_ranks
        if policy.threshold is None:
            limits = logit(policy.thresholds.clip(_MIN_THRESHOLD, 1 - _MIN_THRESHOLD))
            ranks = np.unique(log_odds - limits, return_inverse=True)[1]
        totals, approved = np.bincount(ranks, weights), weights @ policy.is_approved(scored.pd)
        approvals.append(((approved - totals.cumsum() + totals) / totals).clip(0, 1)[ranks])
    return approvals


def iter_log_odds_without_fields(sample: Sample) -> Iterator[tuple[str, Floats]]:
    """Yield each field's name, and the log-odds with its curve and pairs at their average of 0."""
    model = sample.version.model
    coded = dict(zip(sample.version.scorer.names, sample.coded, strict=True))
    # The scorer has already left out the terms of a value that it averages.
    is_scored = dict(zip(coded, sample.scores.status[:, sample.rows] < AVERAGED, strict=True))
    interactions = group_interactions(model)
    for field, curve in zip(model.fields, model.curves, strict=True):
        name = field.name
        effect = curve.evaluate(field, coded[name])
        for partner, interaction in interactions[name].items():
            terms = interaction.evaluate(coded[name], coded[partner]) - interaction.offset
            effect += np.where(is_scored[partner], terms, 0.0)
        log_odds = sample.scored.log_odds - np.where(is_scored[name], effect, 0.0)
        yield name, log_odds.round(_DECIMALS)
