"""A model's input fields, and the encoding of numbers, nulls, special codes and levels.

Every interface encodes its values here, so that a file, a frame, a dict, JSON and Arrow agree.
Encoded applications are a float matrix with a row for each field and a column for each
application. A null is NaN. A number is itself, or infinity if the value is not numeric.
A category is its index in `levels`, `UNSEEN` or `NOT_A_LEVEL`.
"""

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from functools import cached_property
from numbers import Integral, Real
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import pydantic
from numpy.typing import NDArray

from pdscore.scoring.values import Floats, Frozen

UNSEEN = -1.0
NOT_A_LEVEL = -2.0
MAX_SPECIAL_CODES = 50
MISSING_KEY = "(missing)"
"""The key of null in `Constraints.points`."""
MAX_LEVEL_LENGTH = 256
"""Longer text is `NOT_A_LEVEL`, because Unicode normalization can take quadratic time."""

Direction = Literal["increasing", "decreasing"]
_Key = TypeVar("_Key")

_TRAILING_ZEROS = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+|(\.[0-9]*[1-9])0+)")
# A comma before three digits may separate thousands, so it is not read as a decimal mark.
_NUMERAL = re.compile(r"[-+]?(?=[.,]?[0-9])[0-9]*(\.[0-9]*|,(?![0-9]{3}$)[0-9]+)?(e[-+]?[0-9]+)?")


def normalize_level(value: str | float | bool) -> str:
    """Return the canonical text of `value`, which is equal for values of the same level.

    "Rent" equals "rent ", and 0.5 equals "0.50". "01" and "1" differ, as they often do in codes.
    """
    if isinstance(value, str):
        text = _fold_text(value)
        match = len(text) <= MAX_LEVEL_LENGTH and _TRAILING_ZEROS.fullmatch(text)
        return match[1] + (match[2] or "") if match else text
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    return str(int(value)) if value == int(value) else repr(float(value))


class ReasonTexts(Frozen):
    """The lender's reason text for each state of a field's value."""

    high: str | None = None
    """For a number above its best value."""
    low: str | None = None
    missing: str | None = None
    values: dict[str, str] = {}
    """For each level, or each special code."""


class Constraints(Frozen):
    """The lender's constraints on a field's effect. They hold exactly, including pairs."""

    knots: tuple[float, ...] | None = None
    """The only values within the training range at which a number's effect may bend."""
    floor: float | None = None
    cap: float | None = None
    """A number below `floor` or above `cap` is scored as that limit, with no warning."""
    curve: Literal["linear"] | None = None
    """One slope, which continues beyond the training range."""
    points: dict[str, float] = {}
    """Fixed points by level, number, special code or `MISSING_KEY`. Several values fix their
    differences. A single value is measured from the average applicant."""
    rationale: str = ""


class _Field(Frozen):
    name: str
    description: str = ""
    nullable: bool = False
    """The training data had nulls, so null has a fitted effect."""
    missing: tuple[str, ...] = ()
    """Tokens that are encoded as null."""
    reason_code: str | None = None
    reason_text: str | None = None
    """For an ordinary number or any level, where `reasons` has no text."""
    reasons: ReasonTexts = ReasonTexts()
    constraints: Constraints = Constraints()
    opposes_trend: bool = False
    """The field's curve runs against its own default rates, given the other fields."""
    reversal_fraction: float | None = None
    """The fraction of training loans for which pairs reverse the curve. None if not measured."""

    @cached_property
    def _null_tokens(self) -> frozenset[str]:
        return frozenset(map(_fold_text, ("", *self.missing)))


class NumberField(_Field):
    kind: Literal["number"] = "number"
    unit: str | None = None
    """The unit symbol in the training data: with "%", a cell `83.70%` is sent as 83.7."""
    special: tuple[float, ...] = pydantic.Field((), max_length=MAX_SPECIAL_CODES)
    """Codes such as -9 that are states, not amounts. The valid range does not apply to them."""
    unseen_special: tuple[float, ...] = ()
    """The `special` codes absent from the training data, which have no fitted effect."""
    minimum: float | None = None
    maximum: float | None = None
    training_range: tuple[float, float] | None = None
    """None if training saw no ordinary number."""
    direction: Direction | None = None
    """Whether the lender declared that PD may only rise or only fall as the number rises."""

    @property
    def coded_points(self) -> list[tuple[float, float]]:
        """The coded value and the points of each entry of `constraints.points`."""
        entries = self.constraints.points.items()
        return [(math.nan if key == MISSING_KEY else float(key), x) for key, x in entries]

    @cached_property
    def aliases(self) -> dict[float, float]:
        """Float32-rounded codes and limits, mapped to exact ones: 999.989990234375 to 999.99.

        These are the only floats that `encode` changes, and most fields have none.
        """
        rounded = self._build_aliases(np.float32)
        return {alias: exact for alias, exact in rounded.items() if not alias.is_integer()}

    def encode(self, value: object) -> float:
        """Encode `value`. Text other than a null token is invalid: file readers parse it first."""
        if type(value) is float:
            return self.aliases.get(value, value)
        if isinstance(value, np.float32 | np.float16):
            return float(self.encode_numbers(np.array([value]))[0])
        if type(value) is not int:
            if _is_null(value):
                return math.nan
            if isinstance(value, str):
                return math.nan if _fold_text(value) in self._null_tokens - {""} else math.inf
            if isinstance(value, bool) or not isinstance(value, Real | Decimal):
                return math.inf
        try:
            number = float(value)
        except OverflowError:
            return math.inf
        return self.aliases.get(number, number)

    def encode_numbers(self, numbers: NDArray[Any]) -> Floats:
        """Encode an integer or float array. The result may share memory with `numbers`."""
        is_low_precision = numbers.dtype.char in "ef"  # float16 or float32
        aliases = self._build_aliases(numbers.dtype.type) if is_low_precision else self.aliases
        coded = numbers.astype(np.float64, copy=bool(aliases))
        for alias, exact in aliases.items():
            coded[coded == alias] = exact
        return coded

    def _build_aliases(self, dtype: type[np.floating[Any]]) -> dict[float, float]:
        """Map codes and limits rounded to `dtype` to exact ones, or to infinity if ambiguous."""
        limits = {
            _round_to_dtype(x, dtype): x for x in (self.minimum, self.maximum) if x is not None
        }
        codes = _build_unique_mapping(
            ((_round_to_dtype(x, dtype), x) for x in self.special), math.inf
        )
        return {a: x for a, x in (limits | codes).items() if a != x and math.isfinite(a)}


class CategoryField(_Field):
    kind: Literal["category"] = "category"
    levels: tuple[str, ...]
    """Every level seen in training, in the order of their keys."""
    pooled: tuple[str, ...] = ()
    """The rare `levels`, which have one common effect."""
    order: tuple[str, ...] = ()
    """The levels from lowest to highest, as written in `levels`, if the lender declared it."""
    direction: Direction | None = None
    """Whether the lender declared that PD may only rise or only fall along `order`."""

    @property
    def coded_points(self) -> list[tuple[float, float]]:
        """The coded value and the points of each entry of `constraints.points`."""
        entries = self.constraints.points.items()
        return [(math.nan if key == MISSING_KEY else self.encode(key), x) for key, x in entries]

    @cached_property
    def is_boolean(self) -> bool:
        return self._codes_by_text.keys() <= {"false", "true"}

    @cached_property
    def other_types(self) -> tuple[str, ...]:
        """The JSON types, besides text, in which some level can be sent."""
        levels_by_type = {
            "number": self._codes_by_number,
            "boolean": self._codes_by_text.keys() & {"false", "true"},
        }
        return tuple(kind for kind, levels in levels_by_type.items() if levels)

    def encode(self, value: object) -> float:
        """Encode `value`. A type that no level has gives `NOT_A_LEVEL`, not `UNSEEN`."""
        if isinstance(value, str) or type(value) is datetime.date:
            return self._encode_text(str(value))
        if _is_null(value):
            return math.nan
        if isinstance(value, bool | np.bool_):
            kind, text = "boolean", normalize_level(bool(value))
        elif isinstance(value, Real | Decimal) and abs(value) != math.inf:
            kind, text = "number", _format_number(value)
        else:
            return NOT_A_LEVEL
        return self._encode_text(text) if kind in self.other_types else NOT_A_LEVEL

    def encode_numbers(self, numbers: NDArray[Any]) -> Floats:
        """Encode an integer, float or boolean array."""
        distinct, inverse = np.unique(numbers, return_inverse=True)
        return np.array([self.encode(number) for number in distinct], np.float64)[inverse]

    def _encode_text(self, raw_text: str) -> float:
        """Match `raw_text` as text, then numerically: 1 matches "01" if no other level is 1."""
        text = _fold_text(raw_text)
        if text in self._null_tokens:
            return math.nan
        if (code := self._codes_by_text.get(text)) is not None:
            return code
        if len(text) > MAX_LEVEL_LENGTH:
            return NOT_A_LEVEL
        if (code := self._codes_by_text.get(normalize_level(text))) is not None:
            return code
        number = _parse_number(text)
        return UNSEEN if number is None else self._codes_by_number.get(number, UNSEEN)

    @cached_property
    def _codes_by_text(self) -> dict[str, float]:
        normalizers = (normalize_level, _fold_text)
        return {
            key(level): float(index)
            for key in normalizers
            for index, level in enumerate(self.levels)
        }

    @cached_property
    def _codes_by_number(self) -> dict[float, float]:
        numbers = (
            (_parse_number(_fold_text(level)), float(index))
            for index, level in enumerate(self.levels)
        )
        exact = _build_unique_mapping(
            ((x, index) for x, index in numbers if x is not None), NOT_A_LEVEL
        )
        rounded = (
            (_round_to_dtype(x, np.float32), index) for x, index in exact.items() if x != int(x)
        )
        return {**_build_unique_mapping(rounded, NOT_A_LEVEL), **exact}


Field = Annotated[NumberField | CategoryField, pydantic.Field(discriminator="kind")]


class UnusedInput(Frozen):
    """A column that training did not need. It may be sent or left out, and changes no PD."""

    name: str
    kind: Literal["number", "category"]
    description: str = ""
    levels: tuple[str, ...] = ()
    """The levels that the spec would list for a field, so that a generated client compiles."""


def _fold_text(text: str) -> str:
    text = text.strip()
    if len(text) <= MAX_LEVEL_LENGTH:
        text = unicodedata.normalize("NFKC", text).strip()
    return text.casefold()


def _is_null(value: object) -> bool:
    if isinstance(value, Decimal):
        return value.is_nan()
    if isinstance(value, Real):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")  # pandas' nulls.


def _format_number(number: Real | Decimal) -> str:
    if isinstance(number, Integral):
        return str(Decimal(int(number)))  # str rejects an integer of thousands of digits.
    # A float32 prints as the decimal that it was made from.
    return (
        str(number) if isinstance(number, Decimal | np.floating) else normalize_level(float(number))
    )


def _parse_number(text: str) -> float | None:
    """Parse `text` as a finite number, or return None. Integers of any length stay exact."""
    if len(text) > MAX_LEVEL_LENGTH or not _NUMERAL.fullmatch(text):
        return None
    number = int(text) if text.lstrip("+-").isdigit() else float(text.replace(",", "."))
    return number if abs(number) != math.inf else None


def _round_to_dtype(number: float, dtype: type[np.floating[Any]]) -> float:
    with np.errstate(over="ignore"):
        return float(dtype(number))


def _build_unique_mapping(
    pairs: Iterable[tuple[_Key, float]], conflict_value: float
) -> dict[_Key, float]:
    """Build a dict from `pairs`, with `conflict_value` for a key with two distinct values."""
    mapping: dict[_Key, float] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) != value:
            mapping[key] = conflict_value
    return mapping
