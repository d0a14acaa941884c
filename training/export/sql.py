"""Exports a model as one SQL SELECT.

The query is built as a sqlglot tree, never by string concatenation, so names and levels are escaped
in every dialect. Its steps mirror the scorer's: values, errors, contributions, log-odds, PD, points
and grade. `sql_term_structure` adds the steps of a term structure.
"""

import csv
import math
from collections.abc import Iterable, Sequence

import numpy as np
from sqlglot import exp

from pdscore.scoring.errors import SettingsError
from pdscore.scoring.fields import MAX_LEVEL_LENGTH, UNSEEN, CategoryField, Field, NumberField
from pdscore.scoring.model import MAX_TERM_MONTHS, Curve, Model, Pair, TermField, TermStructure
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.slots import Slots
from pdscore.scoring.status import AVERAGED, REJECTED, Status, build_field_message
from pdscore.scoring.term_structure import read_terms
from pdscore.training.export.sql_expressions import (
    RESULT_COLUMNS,
    Sql,
    apply_aliases,
    build_case,
    build_clip,
    build_coalesce,
    build_piecewise_linear,
    build_ratio,
    cast_double,
    select_step,
    sum_terms,
    to_column,
    to_integer,
    to_literal,
)
from pdscore.training.export.sql_inputs import (
    NOT_A_NUMBER,
    InputParser,
    get_canonical_level,
    to_input_column,
)
from pdscore.training.export.sql_term_structure import (
    PREPAYMENT_SCORE_COLUMN,
    TERM_COLUMN,
    TermStructureBuilder,
)
from pdscore.training.io.names import format_suggestion

DIALECTS = ("duckdb", "postgres", "sqlite", "bigquery", "databricks", "snowflake", "spark", "tsql")
_DIALECT_ALIASES = {"postgresql": "postgres", "sqlserver": "tsql", "mssql": "tsql"}
_MAX_IDENTIFIER_BYTES = 63
"""PostgreSQL truncates longer identifiers."""


def build_scoring_query(
    model: Model,
    dialect: str,
    table: str,
    keep: Sequence[str] = (),
    known: Iterable[str] = (),
    *,
    months: Sequence[int] = (),
    by_month: bool = False,
) -> str:
    """Build the query that scores each row of `table`.

    The query passes through the columns in `keep`, or all columns if `keep` is empty. In that case,
    if a name in `known` collides with a result column, it passes through only the model's fields,
    because duplicate column names are ambiguous in SQL.

    Each of `months` adds the column `pd_N`. `by_month` gives a row for each loan and month.
    """
    dialect = _DIALECT_ALIASES.get(dialect.lower(), dialect.lower())
    if dialect not in DIALECTS:
        hint = format_suggestion(dialect, list(DIALECTS))
        raise SettingsError(f"--dialect must be one of {', '.join(DIALECTS)}.{hint}")
    builder = _SelectBuilder(model, dialect, months, by_month)
    if not keep and builder.has_result_named(known):
        keep = [field.name for field in model.fields]
    return builder.select(_parse_table_name(table), list(dict.fromkeys(keep))).sql(
        dialect, pretty=True
    )


class _SelectBuilder:
    def __init__(self, model: Model, dialect: str, months: Sequence[int], by_month: bool) -> None:
        self._model, self._dialect = model, dialect
        self._parser = InputParser(dialect)
        self._term_builder = None
        self._term_columns = [f"pd_{month}" for month in dict.fromkeys(months)]
        if model.term_structure or by_month or set(months) - {model.horizon_months}:
            self._term_builder = TermStructureBuilder(model, dialect, months, by_month)
            self._term_columns = self._term_builder.column_names
        self._slots = {slots.field.name: slots for slots in Scorer(model).slots}
        self._value_columns = _build_column_names("value", self._slots)
        self._contribution_columns = _build_column_names("contribution", self._slots)
        self._pairs = {f"pair_{number}": pair for number, pair in enumerate(model.pairs, 1)}
        results = (
            *RESULT_COLUMNS,
            *self._term_columns,
            *self._pairs,
            *self._value_columns.values(),
            *self._contribution_columns.values(),
        )
        self._reserved_names = {name.lower() for name in results}

    def has_result_named(self, names: Iterable[str]) -> bool:
        return any(name.lower() in self._reserved_names for name in names)

    def select(self, table: exp.Table, keep: list[str]) -> exp.Select:
        model, contributions = self._model, self._contribution_columns
        passthrough = {
            f"input_{x}" if self.has_result_named([x]) else x: to_input_column(x) for x in keep
        }
        steps = {
            "values": passthrough
            | {self._value_columns[f.name]: self._parser.read_field(f) for f in model.fields},
            "errors": {"error": self._build_error()},
            "pairs": {name: self._build_pair(pair) for name, pair in self._pairs.items()},
            "contributions": {
                contributions[c.field]: self._build_contribution(c) for c in model.curves
            },
            "log_odds": {
                "log_odds": sum_terms(
                    [to_literal(model.baseline), *map(to_column, contributions.values())]
                )
            },
            "pd": {"pd": _build_pd()},
        }
        if model.term_structure:
            steps["term_inputs"] = self._build_term_inputs(model.term_structure)
        else:
            steps["horizon"] = {name: to_column("pd") for name in self._term_columns}
        source: Sql = exp.alias_(table, "t", table=True)
        ctes: dict[str, exp.Query] = {}
        for step, columns in steps.items():
            if columns:
                has_star = not (keep and step == "values")
                ctes[f"pdscore_{step}"] = select_step(source, columns, self._dialect, has_star)
                source = exp.table_(f"pdscore_{step}")
        if self._term_builder:
            ctes |= self._term_builder.build_steps(source.name)
        names = [
            *passthrough,
            "error",
            *contributions.values(),
            "log_odds",
            "pd",
            *self._term_columns,
        ]
        final_columns = apply_aliases(
            {"points": self._build_points(), "grade": self._build_grade()}
        )
        query = exp.select(
            *(map(to_column, names) if keep else [exp.Star()]), *final_columns
        ).from_([*ctes][-1])
        for name, select in ctes.items():
            query = query.with_(name, select, copy=False)
        return query

    def _match_state(self, field: Field, state: float) -> Sql:
        """Build the condition that `field` equals `state`, a value from `_list_states`."""
        value = to_column(self._value_columns[field.name])
        if math.isnan(state):
            return value.is_(exp.null())
        if isinstance(field, NumberField):
            return value.eq(to_literal(state))
        level = get_canonical_level(field, field.levels[int(state)])
        return exp.EQ(this=value, expression=self._parser.to_string_literal(level))

    def _build_error(self) -> Sql:
        """Build the error message of the first field whose value the scorer rejects."""
        messages = []
        for name, slots in self._slots.items():
            field, value = slots.field, to_column(self._value_columns[name])
            statuses: list[tuple[Sql, Status]]
            if isinstance(field, NumberField):
                statuses = [
                    (self._match_state(field, x), _get_status(slots, x))
                    for x in _list_states(field)
                ]
                statuses.append((value >= to_literal(NOT_A_NUMBER), Status.NOT_A_NUMBER))
                if field.minimum is not None:
                    statuses.append((value < to_literal(field.minimum), Status.OUT_OF_RANGE))
                if field.maximum is not None:
                    statuses.append((value > to_literal(field.maximum), Status.OUT_OF_RANGE))
            else:
                levels = (
                    self._parser.to_string_literal(get_canonical_level(field, level))
                    for level in field.levels
                )
                statuses = [
                    (value.is_(exp.null()), _get_status(slots, math.nan)),
                    (value.isin(*levels), Status.OK),
                    (exp.Length(this=value) > MAX_LEVEL_LENGTH, Status.NOT_A_LEVEL),
                ]
            default = Status.OK if isinstance(field, NumberField) else _get_status(slots, UNSEEN)
            branches = [(when, self._build_message(field, status)) for when, status in statuses]
            messages.append(build_case(branches, self._build_message(field, default)))
        return build_coalesce(messages)

    def _build_message(self, field: Field, status: Status) -> Sql:
        return (
            self._parser.to_string_literal(build_field_message(field, status)["message"])
            if status >= REJECTED
            else exp.null()
        )

    def _build_pair(self, pair: Pair) -> Sql:
        product = (
            to_literal(pair.weight) * self._build_curve(pair.left) * self._build_curve(pair.right)
        )
        return self._guard_term(product - to_literal(pair.offset))

    def _build_contribution(self, curve: Curve) -> Sql:
        """Build the sum of `curve` and half of each pair term of its field."""
        halves = [
            to_literal(0.5) * to_column(name)
            for name, pair in self._pairs.items()
            if curve.field in (pair.left.field, pair.right.field)
        ]
        return sum_terms([self._guard_term(self._build_curve(curve)), *halves])

    def _guard_term(self, log_odds: Sql) -> Sql:
        """Wrap `log_odds`: NULL if the row has an error, and 0 for an averaged unknown value."""
        if self._model.unknown == "average":
            log_odds = build_coalesce([log_odds, to_literal(0)])
        return build_case([(to_column("error").is_(exp.null()), cast_double(log_odds))], exp.null())

    def _build_curve(self, curve: Curve) -> Sql:
        """Build the value of `curve`, which is NULL for values unseen in training."""
        slots = self._slots[curve.field]
        field, value = slots.field, to_column(self._value_columns[curve.field])

        def evaluate_states(states: Sequence[float]) -> list[Sql]:
            effects = zip(states, curve.evaluate(field, np.array(states, float)), strict=True)
            return [
                to_literal(y) if _get_status(slots, x) < AVERAGED else exp.null()
                for x, y in effects
            ]

        states = _list_states(field)
        results = dict(zip(states, evaluate_states(states), strict=True))
        if isinstance(field, CategoryField):
            (default,) = evaluate_states([UNSEEN])
            listed = {x: y for x, y in results.items() if math.isnan(x) or y != default}
            return build_case(
                [(self._match_state(field, x), y) for x, y in listed.items()], default
            )
        branches = [(self._match_state(field, x), y) for x, y in results.items()]
        return build_piecewise_linear(value, curve, branches)

    def _build_term_inputs(self, structure: TermStructure) -> dict[str, Sql]:
        """Build the term and the prepayment score, which with the log-odds determine the curves."""
        effects = [self._guard_term(self._build_curve(x)) for x in structure.prepayment_curves]
        term = self._build_term(structure.term) if structure.term else to_integer(MAX_TERM_MONTHS)
        return {
            TERM_COLUMN: term,
            PREPAYMENT_SCORE_COLUMN: sum_terms(effects or [cast_double(to_literal(0))]),
        }

    def _build_term(self, term: TermField) -> Sql:
        field, value = self._slots[term.name].field, to_column(self._value_columns[term.name])
        states = _list_states(field)
        branches = [
            (self._match_state(field, state), to_integer(months))
            for state, months in zip(
                states, read_terms(term, [field], np.array([states])), strict=True
            )
        ]
        if isinstance(field, NumberField):
            is_valid = exp.and_(value > 0, value <= MAX_TERM_MONTHS)
            branches.append((is_valid, exp.cast(exp.Ceil(this=value), "int")))
        return build_case(branches, to_integer(term.median))

    def _build_points(self) -> Sql:
        intercept, unit_points = self._model.scale.compute_points(np.array([0.0, 1.0]))
        return to_literal(intercept) - to_literal(intercept - unit_points) * to_column("log_odds")

    def _build_grade(self) -> Sql:
        grades = self._model.scale.grades
        branches = [
            (to_column("pd") <= to_literal(x.max_pd), self._parser.to_string_literal(x.name))
            for x in grades
        ]
        return build_case(branches, exp.null())


def _build_pd() -> Sql:
    """Build the sigmoid. The exponent is clipped, because some databases raise on overflow."""
    exponent = -build_clip(to_column("log_odds"), -700, 700)
    return build_ratio(to_literal(1), to_literal(1) + exp.Exp(this=exponent))


def _list_states(field: Field) -> list[float]:
    """Return the coded values of null and of each special code or level of `field`."""
    named = field.special if isinstance(field, NumberField) else range(len(field.levels))
    return [math.nan, *named]


def _get_status(slots: Slots, coded: float) -> Status:
    slot = 0 if math.isnan(coded) else np.searchsorted(slots.starts[1:], coded, side="right")
    return Status(slots.status[slot])


def _build_column_names(prefix: str, fields: Iterable[str]) -> dict[str, str]:
    """Map `fields` to column names, numbering those that collide by case or truncation."""
    names, used_names = {}, set()
    for number, field in enumerate(fields, 1):
        name = f"{prefix}_{field}"
        while name.encode()[:_MAX_IDENTIFIER_BYTES].lower() in used_names:
            name = name.replace(prefix, f"{prefix}_{number}", 1)
        names[field] = name
        used_names.add(name.encode()[:_MAX_IDENTIFIER_BYTES].lower())
    return names


def _parse_table_name(name: str) -> exp.Table:
    """Parse `[catalog.][schema.]table`. Double quotes escape a dot within a component."""
    components = next(csv.reader([name], delimiter="."), [])
    if not 1 <= len(components) <= 3 or not all(components):
        raise SettingsError(
            f"--table must be TABLE, SCHEMA.TABLE or CATALOG.SCHEMA.TABLE; got {name!r}."
        )
    names = dict(zip(("this", "db", "catalog"), reversed(components), strict=False))
    return exp.Table(
        **{key: exp.to_identifier(component, quoted=True) for key, component in names.items()}
    )
