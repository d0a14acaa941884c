"""A term structure's parameters and formulas, for the scorecard and the table of terms."""

from collections.abc import Iterator
from typing import NamedTuple

from pdscore.scoring.fields import CategoryField
from pdscore.scoring.model import MAX_TERM_MONTHS, Hazard, Model, TermStructure
from pdscore.scoring.term_structure import FINAL_PHASE, MAX_SCORE, TermScorer

_SCORE_PARTS = {
    "default_score": "Multiplies the default score",
    "default_score_log_age": "Multiplies the default score × log age",
    "prepayment_score": "Multiplies the prepayment score",
    "prepayment_score_log_age": "Multiplies the prepayment score × log age",
}
_TERM_PARTS = {
    "log_term": "Multiplies ln(term / median_term), with the term limited to min_term and max_term",
    "elapsed_fraction": "Multiplies month / term",
    "final_phase": f"Multiplies max(month / term − {FINAL_PHASE:g}, 0) / {1 - FINAL_PHASE:g}",
    "last_month": "Added when the month equals the term",
}
PART_DESCRIPTIONS = {
    "horizon_months": "The months within which the PD counts a default",
    "observed_months": "Later months are extrapolated",
    "baseline": "The log-odds at the base points",
    "score_scale": "The default score is this × (log-odds − baseline)",
    "median_term": "The median term in training",
    "min_term": "The shortest term in training",
    "max_term": "The longest term in training",
    "level_months": "The term that this level stands for",
    "age": "The log-odds in this month",
    **_SCORE_PARTS,
    **_TERM_PARTS,
}


class Parameter(NamedTuple):
    """A row of the table of terms."""

    term: str
    part: str
    value: float
    field: str | None = None
    at: str | None = None
    x: int | None = None
    level: str | None = None


def iter_parameters(model: Model) -> Iterator[Parameter]:
    """Yield every parameter of the term structure of `model`, except its prepayment curves."""
    structure, name = TermScorer(model).structure, "term structure"
    yield Parameter(name, "horizon_months", model.horizon_months or 0)
    yield Parameter(name, "observed_months", structure.observed_months)
    yield Parameter(name, "baseline", model.baseline)
    yield Parameter(name, "score_scale", structure.score_scale)
    if term := structure.term:
        yield Parameter(name, "median_term", term.median, term.name)
        yield Parameter(name, "min_term", term.training_range[0], term.name)
        yield Parameter(name, "max_term", term.training_range[1], term.name)
        field = next(field for field in model.fields if field.name == term.name)
        if isinstance(field, CategoryField):
            for level, months in zip(field.levels, term.level_months, strict=True):
                yield Parameter(name, "level_months", months, term.name, "level", level=level)
    yield from _iter_coefficients("default hazard", structure.default, structure)
    if structure.prepayment:
        yield from _iter_coefficients("prepayment hazard", structure.prepayment, structure)


def _iter_coefficients(name: str, hazard: Hazard, structure: TermStructure) -> Iterator[Parameter]:
    for age, log_odds in zip(structure.age_knots, hazard.age_log_odds, strict=True):
        yield Parameter(name, "age", log_odds, at="knot", x=age)
    parts = [*_SCORE_PARTS, *(_TERM_PARTS if structure.term else ())]
    weights = (*hazard.default_score, *hazard.prepayment_score, *hazard.term_weights)
    for part, weight in zip(parts, weights, strict=True):
        yield Parameter(name, part, weight)


def iter_formulas(structure: TermStructure) -> Iterator[tuple[str, str]]:
    """Yield the title and text of each step that `TermScorer` takes, for the Read me sheet."""
    yield (
        "1. Term",
        f"The term is the field {structure.term.name}, rounded up to whole months. A missing "
        f"value, a code, an unlisted level or a number that is not above 0 and at most "
        f"{MAX_TERM_MONTHS} takes median_term from the Hazards sheet."
        if structure.term
        else f"The model has no term field, so every term is {MAX_TERM_MONTHS} months.",
    )
    prepayment_score = (
        "the sum over the fields on the Prepayment sheet, which is read like the Points sheet"
        if structure.prepayment_curves
        else "0"
    )
    yield (
        "2. Scores",
        "The default score is score_scale × (ln(PD / (1 − PD)) − baseline), from the Hazards "
        f"sheet. The prepayment score is {prepayment_score}. Limit each to ±{MAX_SCORE:g}.",
    )
    yield (
        "3. Hazards",
        f"Log age is ln(min(month, {structure.age_knots[-1]})). For each month from 1 to the term, "
        "a hazard's log-odds are its age rows, interpolated in a straight line in log age, plus "
        "its other parts on the Hazards sheet. The hazard is 1 / (1 + exp(−log-odds)): h for "
        "default and q for prepayment. "
        + ("In the last month, q is 0." if structure.prepayment else "In this model, q is 0."),
    )
    yield (
        "4. Accumulation",
        "S(0) = 1, and S(t) = S(t − 1) × (1 − h) × (1 − q). D(t) is the sum of S(t − 1) × h up to "
        "month t, and P(t) is the sum of S(t − 1) × (1 − h) × q.",
    )
    yield (
        "5. Anchoring",
        "With H the shorter of the horizon and the term, k = PD / (1 − PD) × (1 − D(H)) / D(H). "
        "The cumulative PD is k × D(t) / (k × D(t) + 1 − D(t)), which equals the PD at H. The "
        "cumulative prepayment is P(t) / (k × D(term) + 1 − D(term)).",
    )
