"""Models with generated term structures, and applications that cover their terms."""

import numpy as np

from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.scoring.model import Curve, Hazard, TermField, TermStructure
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.term_structure import TermScorer
from tests.models import build_small_model, generate_applications

VARIANTS = ("numeric term", "text term", "no term", "no prepayment")
OBSERVED_MONTHS = 40


def build_term_model(variant, **changes):
    random, small = np.random.default_rng(VARIANTS.index(variant)), build_small_model()
    term = TermField(name="term", median=36, training_range=(6, 60))
    if variant == "text term":
        levels = ("3 years", "6 months", "60 months")
        field = CategoryField(name="term", levels=levels, nullable=True, pooled=levels[1:2])
        curve = Curve(field="term", named={"60 months": 0.3, "3 years": -0.1}, missing=0.1)
        term = term.model_copy(update={"level_months": (36, 6, 60)})
    else:
        field = NumberField(name="term", nullable=True, special=(99,), training_range=(6, 60))
        curve = Curve(field="term", knots=(6, 60), values=(-0.2, 0.3), named={"99": 0.1})
    has_term, has_prepayment = variant != "no term", variant != "no prepayment"

    def generate_hazard():
        return Hazard(
            age_log_odds=random.normal(-4.5, 0.5, 4).tolist(),
            default_score=random.normal((1, -0.2), 0.05).tolist(),
            prepayment_score=random.normal((0.5, 0), 0.1).tolist(),
            term_weights=random.normal(0, 0.5, 4 * has_term).tolist(),
        )

    income = Curve(field="income", knots=(3e4, 9e4), values=(-0.5, 0.4))
    structure = TermStructure(
        age_knots=(1, 4, 12, 30),
        default=generate_hazard(),
        prepayment=generate_hazard() if has_prepayment else None,
        score_scale=1.1,
        prepayment_curves=(income, *small.curves[1:], curve) if has_prepayment else (),
        term=term if has_term else None,
        observed_months=OBSERVED_MONTHS,
    )
    defaults = {
        "fields": (*small.fields, field),
        "curves": (*small.curves, curve),
        "bands": (),
        "horizon_months": 12,
        "term_structure": structure,
    }
    return build_small_model(**defaults | changes)


def generate_term_applications(variant):
    """Return applications with ordinary and irregular terms, one of them duplicated."""
    terms = [36.0, 60.0, 1.0, 6.0, 12.0, 23.5, 40.0, 41.0, 600.0, 601.0, 0.0, -3.0, 99.0, None]
    if variant == "text term":
        terms = ["3 years", "6 months", "60 months", " 60 MONTHS", "48 months", None]
    applications = [
        application | {"term": term}
        for application, term in zip(generate_applications(len(terms)), terms, strict=True)
    ]
    return [*applications, applications[0]]


def predict_curves(model, applications):
    """Return the curves that `TermScorer` gives, which are NaN for a rejected application."""
    scorer = Scorer(model)
    coded = scorer.encode(applications)
    return TermScorer(model).predict_curves(coded, scorer.score(coded).log_odds)
