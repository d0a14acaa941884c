"""Variants of `build_small_model` with a term structure, for tests that need no training."""

import numpy as np

from pdscore.scoring.fields import NumberField
from pdscore.scoring.model import Curve, Hazard, TermField, TermStructure
from tests.models import APPLICATION, build_small_model, generate_applications

OBSERVED_MONTHS = 40
TERMS = (1, 6, 12, 13, 36, 40, 41, 60, 360)
LOAN = APPLICATION | {"term": 60}


def build_term_structure(term_field, seed=0, **changes):
    """Build random hazards. With a `term_field` of None, there is no lifetime PD."""
    random = np.random.default_rng(seed)

    def build_hazard(level):
        return Hazard(
            age_log_odds=(level + random.normal(0, 0.7, 3)).tolist(),
            default_score=random.normal([1, -0.1], 0.3).tolist(),
            prepayment_score=random.normal(0, 0.3, 2).tolist(),
            term_weights=random.normal(0, 0.5, 4).tolist() if term_field else (),
        )

    defaults = {
        "age_knots": (1, 12, 36),
        "default": build_hazard(-5.5),
        "prepayment": build_hazard(-4),
        "score_scale": 0.9,
        "term": term_field and TermField(name=term_field, median=36, training_range=(6, 60)),
        "observed_months": OBSERVED_MONTHS,
    }
    return TermStructure(**defaults | changes)


def build_monthly_model(seed=0, *, term_field="term", **changes):
    """Build a model with the extra field `term`, and a horizon of 12 months."""
    model = build_small_model()
    fields = (*model.fields, NumberField(name="term", nullable=True, training_range=(1, 600)))
    curves = (*model.curves, Curve(field="term", knots=(12, 60), values=(-0.2, 0.2)))
    defaults = {
        "fields": fields,
        "curves": curves,
        "bands": (),
        "horizon_months": 12,
        "term_structure": build_term_structure(term_field, seed, prepayment_curves=curves),
    }
    return build_small_model(**defaults | changes)


def generate_loans(count, seed=0):
    """Generate applications that `build_monthly_model` accepts, with each of `TERMS` in turn."""
    return [
        application | {"term": TERMS[index % len(TERMS)]}
        for index, application in enumerate(generate_applications(count, seed))
    ]
