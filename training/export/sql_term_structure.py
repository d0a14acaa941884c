"""The steps of the exported query that mirror `TermScorer`.

Each distinct (log-odds, prepayment score, term) is expanded to a row for each month, accumulated by
window functions, and joined back to its loans. Unlike recursion, that works in every dialect. A
rejected row has null log-odds, so it joins nothing and stays null.
"""

from collections.abc import Sequence

import numpy as np
from sqlglot import exp

from pdscore.scoring.errors import SettingsError
from pdscore.scoring.model import MAX_TERM_MONTHS, Curve, Hazard, Model, TermField
from pdscore.scoring.term_structure import (
    FINAL_PHASE,
    MAX_LOG_ODDS,
    MAX_SCORE,
    MIN_SURVIVAL,
    TermScorer,
)
from pdscore.training.export.sql_expressions import (
    Sql,
    apply_aliases,
    build_case,
    build_clip,
    build_piecewise_linear,
    build_ratio,
    cast_double,
    select_step,
    sum_terms,
    to_column,
    to_integer,
    to_literal,
)

TERM_COLUMN = "pdscore_term"
PREPAYMENT_SCORE_COLUMN = "pdscore_prepayment_score"
_KEY_COLUMNS = ("log_odds", PREPAYMENT_SCORE_COLUMN, TERM_COLUMN)
_MIN_LOG_SURVIVAL = -300
"""PostgreSQL raises an error on underflow."""

# Operators and builders copy their operands, so these nodes can be shared.
_MONTH, _TERM, _CURVE_ID = map(to_column, ("month", TERM_COLUMN, "curve_id"))
_ZERO, _ONE = to_literal(0), to_literal(1)


class TermStructureBuilder:
    def __init__(self, model: Model, dialect: str, months: Sequence[int], by_month: bool) -> None:
        self._structure = structure = TermScorer(model).structure
        if invalid_months := [month for month in months if not 1 <= month <= MAX_TERM_MONTHS]:
            raise SettingsError(
                f"--months must be from 1 to {MAX_TERM_MONTHS}; got {invalid_months[0]}."
            )
        self._baseline, self._horizon_months = model.baseline, model.horizon_months or 0
        self._dialect, self._by_month = dialect, by_month
        self._pd_months = {"lifetime_pd": MAX_TERM_MONTHS} if structure.term else {}
        self._pd_months |= {f"pd_{month}": month for month in months}
        self._last_month = max([self._horizon_months, *self._pd_months.values()])
        if by_month:
            self._last_month = max(self._last_month, structure.observed_months)
        self.column_names = list(self._build_results())

    def build_steps(self, source: str) -> dict[str, exp.Query]:
        """Return the CTEs by name. The last has the columns of `source` and `column_names`."""
        # Prepayment is anchored by the PD at the term, even if later months are not returned.
        month_count = MAX_TERM_MONTHS if self._by_month else self._last_month
        digits = (exp.select(*apply_aliases({"digit": to_integer(x)})) for x in range(10))
        steps: dict[str, exp.Query] = {
            "pdscore_digits": exp.union(*digits, distinct=False),
            "pdscore_months": _select_months(month_count),
        }

        def add_step(name: str, columns: dict[str, Sql]) -> None:
            steps[name] = select_step(exp.table_([*steps][-1]), columns, self._dialect, True)

        last_knot = self._structure.age_knots[-1]
        add_step("pdscore_ages", {"log_age": exp.Ln(this=_clip_to_double(_MONTH, 1, last_knot))})
        add_step("pdscore_age_effects", self._build_age_effects())
        steps["pdscore_profiles"] = self._select_profiles(source)
        steps["pdscore_hazards"] = self._select_hazards()
        add_step("pdscore_log_survival", {"log_survival": _build_log_survival()})
        add_step("pdscore_exits", _build_exits())
        steps["pdscore_totals"] = self._select_totals()
        add_step("pdscore_anchors", {"factor": _build_anchor_factor()})
        steps["pdscore_curves"] = self._select_results(source)
        return steps

    def _list_hazards(self) -> list[tuple[str, Hazard]]:
        hazards = (("default", self._structure.default), ("prepayment", self._structure.prepayment))
        return [(event, hazard) for event, hazard in hazards if hazard]

    def _build_age_effects(self) -> dict[str, Sql]:
        knots = np.log(self._structure.age_knots).tolist()
        return {
            f"{event}_age_effect": build_piecewise_linear(
                to_column("log_age"), Curve(field="log_age", knots=knots, values=x.age_log_odds)
            )
            for event, x in self._list_hazards()
        }

    def _select_profiles(self, source: str) -> exp.Select:
        """Select the distinct keys, numbered because BigQuery cannot partition by a double."""
        log_odds = to_column("log_odds")
        scale, baseline = map(to_literal, (self._structure.score_scale, self._baseline))
        scores = {
            "default_score": (log_odds - baseline) * scale,
            "prepayment_score": to_column(PREPAYMENT_SCORE_COLUMN),
        }
        columns = {
            "curve_id": exp.Window(this=exp.RowNumber(), order=_build_order(log_odds)),
            **{name: build_clip(x, -MAX_SCORE, MAX_SCORE) for name, x in scores.items()},
        }
        return (
            exp.select(*map(to_column, _KEY_COLUMNS), *apply_aliases(columns))
            .from_(source)
            .where(log_odds.is_(exp.null()).not_())
            .group_by(*map(to_column, _KEY_COLUMNS))
        )

    def _select_hazards(self) -> exp.Select:
        """Select both hazards' odds in each month up to the term."""
        odds = {"default_odds": _ZERO.copy(), "prepayment_odds": _ZERO.copy()}
        for event, hazard in self._list_hazards():
            odds[f"{event}_odds"] = exp.Exp(this=self._build_log_odds(event, hazard))
        prepayment_odds = build_case([(_MONTH < _TERM, odds["prepayment_odds"])], _ZERO)
        odds["prepayment_odds"] = cast_double(prepayment_odds)
        select = select_step(
            exp.table_("pdscore_profiles"),
            {name: to_column(name) for name in ("curve_id", *_KEY_COLUMNS, "month")} | odds,
            self._dialect,
            False,
        )
        return select.join("pdscore_age_effects", join_type="cross").where(_MONTH <= _TERM)

    def _build_log_odds(self, event: str, hazard: Hazard) -> Sql:
        terms = [to_column(f"{event}_age_effect")]
        weights = {
            "default_score": hazard.default_score,
            "prepayment_score": hazard.prepayment_score,
        }
        for score, (intercept, slope) in weights.items():
            weight = to_literal(intercept) + to_literal(slope) * to_column("log_age")
            terms.append(weight * to_column(score))
        if term := self._structure.term:
            covariates = zip(hazard.term_weights, _build_term_covariates(term), strict=True)
            terms += [to_literal(weight) * covariate for weight, covariate in covariates]
        return sum_terms(terms)

    def _select_totals(self) -> exp.Select:
        """Select the unanchored cumulative probabilities, for each key or each key and month."""
        pd_months = {"horizon_pd": self._horizon_months, **self._pd_months}
        if self._by_month:
            pd_months["lifetime_pd"] = MAX_TERM_MONTHS
        totals: dict[str, Sql] = {
            name: exp.Sum(this=build_case([(month >= _MONTH, to_column("defaulted"))], _ZERO))
            for name, month in pd_months.items()
        }
        select = exp.select(*map(to_column, _KEY_COLUMNS)).from_("pdscore_exits")
        if not self._by_month:
            return select.select(*apply_aliases(totals)).group_by(*map(to_column, _KEY_COLUMNS))
        columns = {
            **{
                x: exp.Window(this=total, partition_by=[_CURVE_ID.copy()])
                for x, total in totals.items()
            },
            "cumulative_pd": _build_running_sum(to_column("defaulted")),
            "cumulative_prepayment": _build_running_sum(to_column("prepaid")),
        }
        return select.select(_MONTH.copy(), *apply_aliases(columns))

    def _build_results(self) -> dict[str, Sql]:
        def build_integer_if(condition: Sql, value: int) -> Sql:
            return build_case([(condition, to_integer(value))], exp.null())

        term, observed_months = to_column(TERM_COLUMN, "c"), self._structure.observed_months
        results = {
            "horizon_months": build_integer_if(term > 0, self._horizon_months),
            **{name: _build_anchored_pd(name) for name in self._pd_months},
            "first_extrapolated_month": build_integer_if(
                term > observed_months, observed_months + 1
            ),
        }
        if self._by_month:
            prepayment = to_column("cumulative_prepayment", "c")
            results |= {
                "month": to_column("month", "c"),
                "cumulative_pd": _build_anchored_pd("cumulative_pd"),
                "cumulative_prepayment": build_ratio(prepayment, _build_normalizer("lifetime_pd")),
            }
        return results

    def _select_results(self, source: str) -> exp.Select:
        conditions: list[Sql] = [
            to_column(name, "s").eq(to_column(name, "c")) for name in _KEY_COLUMNS
        ]
        if self._by_month and self._last_month < MAX_TERM_MONTHS:
            conditions.append(to_column("month", "c") <= self._last_month)
        source_columns = exp.Column(this=exp.Star(), table=exp.to_identifier("s"))
        return (
            exp.select(source_columns, *apply_aliases(self._build_results()))
            .from_(exp.table_(source, alias="s"))
            .join(
                exp.table_("pdscore_anchors", alias="c"), on=exp.and_(*conditions), join_type="left"
            )
        )


def _select_months(month_count: int) -> exp.Select:
    """Select the integers from 1 to `month_count`, because no series function is portable."""
    units, tens, hundreds = (to_column("digit", alias) for alias in "abc")
    month = sum_terms([to_integer(1), units, tens * 10, hundreds * 100])
    return (
        exp.select(*apply_aliases({"month": month}))
        .from_(exp.table_("pdscore_digits", alias="a"))
        .join(exp.table_("pdscore_digits", alias="b"), join_type="cross")
        .join(exp.table_("pdscore_digits", alias="c"), join_type="cross")
        .where(month <= month_count)
    )


def _build_term_covariates(term: TermField) -> list[Sql]:
    """Mirror `build_term_covariates`."""
    fraction = build_ratio(cast_double(_MONTH), _TERM)
    clipped_term = _clip_to_double(_TERM, *term.training_range)
    final_phase = build_clip(fraction - to_literal(FINAL_PHASE), low=0)
    return [
        exp.Ln(this=build_ratio(clipped_term, to_literal(term.median))),
        fraction,
        build_ratio(final_phase, to_literal(1 - FINAL_PHASE)),
        build_case([(_MONTH.eq(_TERM), _ONE)], _ZERO),
    ]


def _build_log_survival() -> Sql:
    """Build the log of the probability that a loan is open at the end of the month."""
    inverse = (_ONE + to_column("default_odds")) * (_ONE + to_column("prepayment_odds"))
    return _build_running_sum(-exp.Ln(this=inverse))


def _build_exits() -> dict[str, Sql]:
    """Build the probabilities that a loan defaults, and that it is prepaid, in the month."""
    survival = exp.Exp(this=build_clip(to_column("log_survival"), low=_MIN_LOG_SURVIVAL))
    default_odds, prepayment_odds = to_column("default_odds"), to_column("prepayment_odds")
    return {
        "defaulted": survival * default_odds * (_ONE + prepayment_odds),
        "prepaid": survival * prepayment_odds,
    }


def _build_anchor_factor() -> Sql:
    odds = exp.Exp(this=build_clip(to_column("log_odds"), -MAX_LOG_ODDS, MAX_LOG_ODDS))
    pd = to_column("horizon_pd")
    return build_ratio(odds * _build_complement(pd), pd)


def _build_anchored_pd(name: str) -> Sql:
    return build_ratio(to_column("factor", "c") * to_column(name, "c"), _build_normalizer(name))


def _build_normalizer(name: str) -> Sql:
    pd = to_column(name, "c")
    return to_column("factor", "c") * pd + _build_complement(pd)


def _build_complement(pd: Sql) -> Sql:
    return build_clip(_ONE - pd, low=MIN_SURVIVAL)


def _build_running_sum(value: Sql) -> Sql:
    frame = exp.WindowSpec(
        kind="ROWS", start="UNBOUNDED", start_side="PRECEDING", end="CURRENT ROW"
    )
    return exp.Window(
        this=exp.Sum(this=value),
        partition_by=[_CURVE_ID.copy()],
        order=_build_order(_MONTH),
        spec=frame,
    )


def _build_order(value: Sql) -> exp.Order:
    """Order by `value`. With nulls first, sqlglot adds no CASE to emulate NULLS LAST."""
    return exp.Order(expressions=[exp.Ordered(this=value.copy(), nulls_first=True)])


def _clip_to_double(value: Sql, low: int, high: int) -> Sql:
    return cast_double(build_clip(value, low, high))
