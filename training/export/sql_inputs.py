"""SQL that parses an input column as the scorer parses a request's value."""

import unicodedata
from collections.abc import Iterable
from functools import reduce

from sqlglot import exp

from pdscore.scoring.fields import CategoryField, Field, NumberField, normalize_level
from pdscore.training.export.sql_expressions import Sql, build_case, cast_double, to_literal
from pdscore.training.io.numbers import MISSING

_WITHOUT_TRY_CAST = ("postgres", "snowflake")
_WHITESPACE_CODE_POINTS = (32, 9, 10, 13, 160)
NOT_A_NUMBER = 1e308
"""Sentinel for a non-numeric cell, because SQL has no portable infinity."""
_DECIMAL_PATTERN = r"^[-+]?([0-9]{1,30}[.]?|[0-9]{0,30}[.][0-9]{1,30})(e[-+]?[0-9]{1,2})?$"
_DOTTED_I = "\u0130"
"""Python lowercases it to i plus a combining dot; most engines lowercase it to i."""

_Branches = list[tuple[Sql, Sql]]
"""The WHEN and THEN of each branch of a CASE."""


class InputParser:
    """Builds the expressions that depend on a dialect's casts, letter case and literals."""

    def __init__(self, dialect: str) -> None:
        self._dialect = dialect

    def read_field(self, field: Field) -> Sql:
        """Convert the column of `field` to a double or a canonical level."""
        if isinstance(field, NumberField):
            return self._read_number(field)
        text = self._normalize_text(field.name)
        names = [
            self.to_string_literal(get_canonical_level(field, level)) for level in field.levels
        ]
        lower = self._to_lowercase(self._cast_text(field.name))  # Fast path without TRIM.
        branches: _Branches = [
            (lower.isin(*names), lower),
            (self._match_texts(text, ["", *field.missing]), exp.null()),
        ]
        numbers: _Branches = []
        for code, (level, name) in enumerate(zip(field.levels, names, strict=True)):
            variants, number = _list_variants(level), _parse_number(level)
            if number is not None and field.encode(f"{number:.17e}") == code:
                numbers.append((self._try_cast_double(text).eq(to_literal(number)), name))
            elif number is not None:  # Both 01 and 1 are levels, and a float column gives 1.0.
                variants |= {f"{level}.0", f"{level}.00"}
            variants = {x for x in variants if field.encode(x) == code}
            variants = {x for x in variants if not (x.isascii() and x.lower() == name.name)}
            if self._dialect in ("sqlite", "tsql") and field.is_boolean:  # They store 1 and 0.
                variants.add(str(int(field.encode(True) == code)))
            if variants:
                branches.append((self._match_variants(text, variants), name))
        return build_case(branches + numbers, text)

    def _read_number(self, field: NumberField) -> Sql:
        column = to_input_column(field.name)
        number = (
            cast_double(column)
            if self._dialect in _WITHOUT_TRY_CAST
            else self._try_cast_double(column)
        )
        branches: _Branches = [(column.is_(exp.null()), exp.null())]
        text, missing_markers = self._normalize_text(field.name), [*field.missing, *MISSING]
        # Test these markers before the cast, which would raise an error or convert a blank to 0.
        precast_markers = field.missing if self._dialect in _WITHOUT_TRY_CAST else ()
        if self._dialect == "tsql":
            precast_markers = ("",)
        if precast_markers:
            branches.append((self._match_texts(text, precast_markers), exp.null()))
        if self._dialect == "bigquery":
            branches.append((exp.IsNan(this=number.copy()), exp.null()))
        elif self._dialect not in ("sqlite", "tsql"):  # Those two have no NaN.
            branches.append((number.eq(cast_double(self.to_string_literal("NaN"))), exp.null()))
        for alias, exact in field.aliases.items():
            branches.append((number.eq(to_literal(alias)), to_literal(min(exact, NOT_A_NUMBER))))
        finite = number.between(to_literal(-NOT_A_NUMBER), to_literal(NOT_A_NUMBER))
        branches.append((finite, number))
        if self._dialect not in _WITHOUT_TRY_CAST:
            branches.append((self._match_texts(text, missing_markers), exp.null()))
        return build_case(branches, to_literal(NOT_A_NUMBER))

    def _try_cast_double(self, cell: Sql) -> Sql:
        """Cast `cell` to a double, or to NULL if it is not numeric."""
        if self._dialect == "sqlite":  # Its CAST converts non-numeric text to 0.
            return build_case([(cast_double(cell).eq(cell), cast_double(cell))], exp.null())
        if self._dialect in _WITHOUT_TRY_CAST:
            is_number = exp.RegexpLike(
                this=cell.copy(), expression=self.to_string_literal(_DECIMAL_PATTERN)
            )
            return build_case([(is_number, cast_double(cell))], exp.null())
        return exp.TryCast(this=cell.copy(), to=exp.DataType.build("double"), safe=True)

    def _cast_text(self, name: str) -> Sql:
        data_type = exp.DataType.build("nvarchar(max)" if self._dialect == "tsql" else "text")
        return exp.Cast(this=to_input_column(name), to=data_type)

    def _normalize_text(self, name: str) -> Sql:
        """Cast column `name` to lowercase text, with surrounding whitespace trimmed."""
        characters: list[Sql] = [
            exp.Chr(expressions=[exp.Literal.number(code)]) for code in _WHITESPACE_CODE_POINTS
        ]
        spaces = reduce(lambda a, b: exp.DPipe(this=a, expression=b), characters)
        return self._to_lowercase(exp.Trim(this=self._cast_text(name), expression=spaces))

    def _to_lowercase(self, text: Sql) -> Sql:
        if self._dialect != "tsql":  # Its REPLACE follows the collation, and could match any i.
            dotted, lowered = (
                self.to_string_literal(_DOTTED_I),
                self.to_string_literal(_DOTTED_I.lower()),
            )
            text = exp.Replace(this=text, expression=dotted, replacement=lowered)
        return exp.Lower(this=text)

    def _match_texts(self, text: Sql, candidates: Iterable[str]) -> Sql:
        return self._match_variants(
            text, {x for candidate in candidates for x in _list_variants(candidate)}
        )

    def _match_variants(self, text: Sql, variants: Iterable[str]) -> Sql:
        """Build `text IN variants`. The engine lowercases non-ASCII literals by its own rules."""
        literals = sorted({x.lower() if x.isascii() else x for x in variants})
        return text.isin(
            *(
                self.to_string_literal(x)
                if x.isascii()
                else self._to_lowercase(self.to_string_literal(x))
                for x in literals
            )
        )

    def to_string_literal(self, text: str) -> Sql:
        text = text.replace("\0", "\ufffd")  # SQL text cannot hold a NUL.
        is_national = self._dialect == "tsql" and not text.isascii()
        return exp.National(this=text) if is_national else exp.Literal.string(text)


def to_input_column(name: str) -> Sql:
    """Reference an input column, qualified since SQLite reads unknown bare names as strings."""
    return exp.column(exp.to_identifier(name, quoted=True), "t")


def get_canonical_level(field: CategoryField, level: str) -> str:
    """Return the form of `level` that the query uses for comparisons."""
    lower = level.strip().lower()
    return lower if field.encode(lower) == field.encode(level) else level


def _list_variants(text: str) -> set[str]:
    """Return the common letter cases and Unicode normal forms of `text`."""
    text = text.strip()
    cases = {text, text.lower(), text.upper(), text.title(), normalize_level(text)}
    return cases | {unicodedata.normalize(form, x) for x in cases for form in ("NFC", "NFD")}


def _parse_number(level: str) -> float | None:
    """Parse `level` as a number; return None if it is not one or its magnitude is ≥ 2**53."""
    try:
        number = float(level.replace(",", "."))
    except ValueError:
        return None
    return number if abs(number) < 2**53 else None
