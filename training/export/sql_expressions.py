"""Builders of sqlglot expressions that evaluate identically in every dialect."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from sqlglot import exp

from pdscore.scoring.model import Curve

RESULT_COLUMNS = ("pd", "log_odds", "points", "grade", "error")
"""The only column names that are not quoted."""

Sql = exp.Expr


def select_step(source: Sql, columns: dict[str, Sql], dialect: str, has_star: bool) -> exp.Select:
    """Select `columns` from `source`, after all of its own columns if `has_star`."""
    star = [exp.Star()] if has_star else []
    select = exp.select(*star, *apply_aliases(columns), copy=False).from_(source, copy=False)
    if dialect in ("postgres", "sqlite"):
        select = select.offset(0, copy=False)  # Prevents inlining and recomputation.
    return select


def to_column(name: str, table: str | None = None) -> Sql:
    return exp.column(exp.to_identifier(name, quoted=name not in RESULT_COLUMNS), table)


def apply_aliases(columns: dict[str, Sql]) -> list[Sql]:
    return [
        exp.alias_(x, name, quoted=name not in RESULT_COLUMNS, copy=False)
        for name, x in columns.items()
    ]


def to_integer(number: int) -> Sql:
    return exp.Literal.number(int(number))


def to_literal(number: float) -> Sql:
    """Return a literal with an exponent, so that databases type it as double, not decimal."""
    text = repr(abs(float(number))).removesuffix(".0")
    literal = exp.Literal(this=text if "e" in text else f"{text}e0", is_string=False)
    return exp.Neg(this=literal) if number < 0 else literal


def cast_double(value: Sql) -> Sql:
    return exp.cast(value, "double")


def sum_terms(terms: Sequence[Sql]) -> Sql:
    return reduce(lambda total, term: exp.Add(this=total, expression=term), terms)


def build_coalesce(values: Sequence[Sql]) -> Sql:
    """Build a COALESCE of `values`, nested because SQLite allows at most 127 arguments."""
    if len(values) > 100:
        values = [*values[:99], build_coalesce(values[99:])]
    return exp.Coalesce(this=values[0], expressions=values[1:]) if values[1:] else values[0]


def build_case(branches: Sequence[tuple[Sql, Sql]], default: Sql) -> Sql:
    ifs = [exp.If(this=when, true=then.copy()) for when, then in branches]
    return exp.Case(ifs=ifs, default=None if default == exp.null() else default.copy())


def build_ratio(numerator: Sql, denominator: Sql) -> Sql:
    """Build a division, without a cast: one of the operands must be a double."""
    left, right = (
        exp.paren(x) if isinstance(x, exp.Binary) else x.copy() for x in (numerator, denominator)
    )
    return exp.Div(this=left, expression=right, typed=True)


def build_clip(value: Sql, low: float | None = None, high: float | None = None) -> Sql:
    """Limit `value` with a CASE, because dialects differ in how GREATEST treats NULL."""
    below = [] if low is None else [(value < low, to_literal(low))]
    above = [] if high is None else [(value > high, to_literal(high))]
    return build_case(below + above, value)


def build_piecewise_linear(
    value: Sql, curve: Curve, overrides: Sequence[tuple[Sql, Sql]] = ()
) -> Sql:
    """Build `curve` at the number `value`. `overrides` are CASE branches that take precedence."""
    knots = np.array(curve.knots or (0.0,))
    effects = np.array(curve.values or (0.0,)) + curve.slope * (knots - knots[0])
    below_slope, above_slope = curve.outer_slopes
    slopes = [*np.diff(effects) / np.diff(knots), above_slope]

    def build_segment(knot: int, slope: float) -> Sql:
        effect = to_literal(effects[knot])
        return effect + to_literal(slope) * (value - to_literal(knots[knot])) if slope else effect

    segments = [
        build_segment(0, below_slope),
        *(build_segment(knot, slope) for knot, slope in enumerate(slopes)),
    ]
    branches = list(overrides)
    for knot, below, above in zip(knots, segments, segments[1:], strict=False):
        if below != above:
            branches.append((value < to_literal(knot), below))
    return build_case(branches, segments[-1]) if branches else segments[-1]
