"""Reference cases: synthetic applications whose PDs every load of a version must reproduce."""

from collections.abc import Sequence

import numpy as np

from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.model import Curve
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.term_structure import TermScorer
from pdscore.scoring.values import Frozen

CASE_COUNT = 32
TOLERANCE = 1e-9
"""Processors differ in the last bits of `exp`."""
_ABSOLUTE_TOLERANCES = {"pd": 0.0, "lifetime_pd": 1e-12, "lifetime_prepayment": 1e-12}
"""The curves' formulas subtract from 1, so small values have no relative accuracy."""

Value = bool | float | str | None


class Case(Frozen):
    features: dict[str, Value]
    pd: float
    lifetime_pd: float | None = None
    """The last value of the cumulative PD, which depends on the hazards of every month. None if
    the model has no term structure."""
    lifetime_prepayment: float | None = None


def make_cases(scorer: Scorer) -> tuple[Case, ...]:
    """Generate cases by sampling each field independently, so that none is an applicant's row.

    The first has no null or special code, and is used as the example request.
    """
    random = np.random.default_rng(0)
    applications: list[dict[str, Value]] = [{} for _ in range(CASE_COUNT)]
    for field, curve in zip(scorer.model.fields, scorer.model.curves, strict=True):
        ordinary, special = _list_candidate_values(field, curve)
        choices = ordinary + special
        applications[0][field.name] = ordinary[len(ordinary) // 2] if ordinary else special[0]
        for application, index in zip(
            applications[1:],
            np.resize(random.permutation(len(choices)), CASE_COUNT - 1),
            strict=True,
        ):
            application[field.name] = choices[index]
    outputs = _compute_outputs(scorer, applications)
    return tuple(
        Case(features=features, **{key: values[index] for key, values in outputs.items()})
        for index, features in enumerate(applications)
    )


def can_reproduce_pds(scorer: Scorer, cases: tuple[Case, ...]) -> bool:
    """Return whether `scorer` gives every probability that `cases` store, and no other."""
    outputs = _compute_outputs(scorer, [case.features for case in cases])
    for key, absolute_tolerance in _ABSOLUTE_TOLERANCES.items():
        stored = np.array([getattr(case, key) for case in cases], float)
        actual = outputs.get(key, np.nan)
        if not np.allclose(actual, stored, TOLERANCE, absolute_tolerance, equal_nan=True):
            return False
    return True


def _compute_outputs(
    scorer: Scorer, applications: Sequence[dict[str, Value]]
) -> dict[str, list[float]]:
    coded = scorer.encode(applications)
    scores = scorer.score(coded)
    outputs = {"pd": scores.pd}
    if scorer.model.term_structure:
        curves = TermScorer(scorer.model).predict_curves(coded, scores.log_odds)
        outputs |= {"lifetime_pd": curves.default[-1], "lifetime_prepayment": curves.prepayment[-1]}
    return {key: values.tolist() for key, values in outputs.items()}


def _list_candidate_values(field: Field, curve: Curve) -> tuple[list[Value], list[Value]]:
    null: list[Value] = [None] if field.nullable else []
    if isinstance(field, CategoryField):
        levels = [level for level in field.levels if level in curve.named] or field.levels
        return [x.casefold() == "true" if field.is_boolean else x for x in levels], null
    codes = [code for code in field.special if code not in field.unseen_special]
    if field.training_range is None and (codes or null):
        return [], [*codes, *null]
    span = np.clip(curve.knots or (0.0, 1.0), field.minimum, field.maximum).tolist()
    low, high = field.training_range or (span[0], span[-1])
    knots = np.unique([low, *curve.knots, high])
    midpoints = knots[:-1] / 2 + knots[1:] / 2
    if np.all(knots == knots.round()):
        midpoints = midpoints.round()
    numbers = {min(max(float(f"{x:.4g}"), low), high) for x in (*knots, *midpoints)}
    return [*sorted(numbers - set(field.special))], [*codes, *null]
