"""The curves of one representative loan for each grade and common term."""

from collections.abc import Iterator

import numpy as np

from pdscore.model_store import Version
from pdscore.scoring.fields import CategoryField
from pdscore.scoring.odds import logit
from pdscore.scoring.reference import BIN_COUNT
from pdscore.scoring.term_structure import Curves, TermScorer


def iter_grade_curves(version: Version) -> Iterator[Curves]:
    """Yield months × grades for each common term, shortest first.

    A grade's PD at the horizon is the midpoint of its range. Only the term field contributes to
    the prepayment score: every other curve is at its training average of 0.
    """
    model = version.model
    structure = TermScorer(model).structure
    bounds = np.array([0.0, *(grade.max_pd for grade in model.scale.grades)])
    log_odds = logit((bounds[:-1] + bounds[1:]) / 2)
    index = version.scorer.names.index(structure.term.name) if structure.term else 0
    field = model.fields[index]
    curves = structure.prepayment_curves[index : index + 1] if structure.term else ()
    term_only = {
        "fields": (field,),
        "curves": (model.curves[index],),
        "term_structure": structure.model_copy(update={"prepayment_curves": curves}),
    }
    scorer = TermScorer(model.model_copy(update=term_only))
    if structure.term is None:
        month_count = max(structure.observed_months, model.horizon_months or 0)
        result = scorer.predict_curves(np.zeros((1, len(log_odds))), log_odds)
        months = slice(month_count + 1)
        yield Curves(result.default[months], result.prepayment[months], result.terms)
        return
    histogram = version.reference.fields[field.name]
    # A category's states are its most frequent levels, and a number's edges are its deciles.
    values = histogram.states[:BIN_COUNT] if isinstance(field, CategoryField) else histogram.edges
    _, first_indices = np.unique(scorer.read_terms(np.array([values])), return_index=True)
    for value in np.take(values, first_indices):
        yield scorer.predict_curves(np.full((1, len(log_odds)), value), log_odds)
