"""The lender's declarations and constraints for one column: a `[fields.NAME]` table."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Annotated, Literal, Self

import numpy as np
import pydantic
from pydantic import BeforeValidator, model_validator

from pdscore.scoring.errors import SettingsError
from pdscore.scoring.fields import (
    MAX_SPECIAL_CODES,
    MISSING_KEY,
    CategoryField,
    Constraints,
    Direction,
    NumberField,
    ReasonTexts,
    normalize_level,
)
from pdscore.scoring.values import Frozen
from pdscore.training.io.names import format_list, format_suggestion


def to_strings(value: object) -> tuple[object, ...]:
    """Convert a scalar or iterable `value` to a tuple, with numbers and booleans as strings."""
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        value = [value]
    return tuple(
        str(item) if isinstance(item, int | float | np.generic) else item for item in value
    )


def _normalize_reason_keys(reasons: object) -> object:
    """Convert the keys of `reasons["values"]` to strings, as in TOML, and drop empty texts."""
    if not isinstance(reasons, Mapping) or not isinstance(values := reasons.get("values"), Mapping):
        return reasons
    return {**reasons, "values": {str(key): text for key, text in values.items() if text}}


def _stringify_keys(points: object) -> object:
    """Convert the keys of `points` to strings, as in TOML. None is the key of null."""
    if not isinstance(points, Mapping):
        return points
    return {MISSING_KEY if key is None else str(key): value for key, value in points.items()}


Strings = Annotated[tuple[str, ...], BeforeValidator(to_strings)]


MAX_KNOTS = 50
_CONSTRAINT_KEYS = set(Constraints.model_fields)


class FieldSettings(Frozen):
    """The lender's declarations for one column."""

    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    type: Literal["number", "category"] | None = None
    description: str = ""
    """What the field is, as a phrase that default reasons can use: "Debt-to-income ratio"."""
    special: tuple[float, ...] = pydantic.Field((), max_length=MAX_SPECIAL_CODES)
    """Sentinel values that encode a state, such as -9 for "no file"."""
    minimum: float | None = None
    maximum: float | None = None
    order: Strings = ()
    """A category's levels from lowest to highest, which gives its effect a shape."""
    direction: Direction | None = None
    """Whether PD may only rise or only fall with the number, or along `order`."""
    reason_code: str | None = None
    reason_text: str | None = None
    reasons: Annotated[ReasonTexts, BeforeValidator(_normalize_reason_keys)] = ReasonTexts()
    knots: tuple[float, ...] | None = pydantic.Field(None, max_length=MAX_KNOTS)
    floor: float | None = None
    cap: float | None = None
    curve: Literal["linear"] | None = None
    points: Annotated[dict[str, float], BeforeValidator(_stringify_keys)] = {}
    rationale: str = ""
    """`Constraints` documents these six."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.minimum is not None and self.maximum is not None and self.minimum > self.maximum:
            raise ValueError(f"minimum is above maximum ({self.minimum} > {self.maximum})")
        if self.order and (self.type == "number" or self._has_number_settings):
            raise ValueError("order is for categories only")
        if self.type == "category" and self._has_number_settings:
            raise ValueError(
                "special, minimum, maximum, knots, floor, cap and curve are for numbers only"
            )
        if self.type == "category" and self.direction and not self.order:
            raise ValueError("a category needs an order before it can have a direction")
        if len(set(map(normalize_level, self.order))) < len(self.order):
            raise ValueError("order names a level twice")
        return self

    @model_validator(mode="after")
    def _check_constraints(self) -> Self:
        if self.floor is not None and self.cap is not None and self.floor >= self.cap:
            raise ValueError(f"floor ({self.floor:.15g}) must be below cap ({self.cap:.15g})")
        if self.curve and self.knots:
            raise ValueError('knots conflicts with curve = "linear", which never bends')
        if any(low >= high for low, high in pairwise(self.knots or ())):
            raise ValueError(
                f"knots must increase: {format_list([f'{x:.15g}' for x in self.knots or ()])}"
            )
        for knot in self.knots or ():
            if conflict := self._find_limit_conflict(knot):
                raise ValueError(f"knots has {knot:.15g}, which is {conflict}")
        for key, limit in (("floor", self.floor), ("cap", self.cap)):
            if limit is not None and (conflict := self._find_limit_conflict(limit)):
                raise ValueError(f"{key} ({limit:.15g}) is {conflict}")
        return self

    def _find_limit_conflict(self, number: float) -> str | None:
        for key in ("minimum", "floor", "maximum", "cap"):
            limit, is_lower = getattr(self, key), key in ("minimum", "floor")
            if limit is not None and (number < limit if is_lower else number > limit):
                return f"{'below' if is_lower else 'above'} {key} ({limit:.15g})"
        return None

    @property
    def has_curve_constraints(self) -> bool:
        return any(value is not None for value in (self.knots, self.floor, self.cap, self.curve))

    @property
    def _has_number_settings(self) -> bool:
        has_range = self.minimum is not None or self.maximum is not None
        return bool(self.special) or has_range or self.has_curve_constraints

    @property
    def kind(self) -> Literal["number", "category"] | None:
        """The type that is declared, or that the other settings imply."""
        if self.order:
            return "category"
        return "number" if self._has_number_settings or self.direction else self.type

    def build_number_field(
        self, name: str, unit: str | None = None, missing: tuple[str, ...] = ()
    ) -> NumberField:
        codes = [normalize_level(code) for code in self.special]
        self._check_reason_values(name, codes, "a code in its `special`")
        declared = self.model_dump(exclude={"type", "order", *_CONSTRAINT_KEYS})
        keys = [self._parse_number_key(name, key) for key in self.points]
        amounts = {key for key in keys if key != MISSING_KEY and float(key) not in self.special}
        constraints = self._build_constraints(name, keys, sorted(amounts, key=float))
        return NumberField(
            name=name, unit=unit, missing=missing, constraints=constraints, **declared
        )

    def build_category_field(
        self, name: str, levels: tuple[str, ...], missing: tuple[str, ...] = ()
    ) -> CategoryField:
        self._check_reason_values(name, levels, "one of its levels in the training rows")
        if (self.reasons.high or self.reasons.low) and not self.order:
            raise SettingsError(
                f"{name} is a category, so it has no high or low reason. Word its levels under "
                '`reasons.values`, or set type = "number".'
            )
        declared = self.model_dump(
            exclude={"type", "order", "special", "minimum", "maximum", *_CONSTRAINT_KEYS}
        )
        order = self._sort_levels(name, levels)
        field = CategoryField(name=name, levels=levels, order=order, missing=missing, **declared)
        keys = [_parse_level_key(field, key) for key in self.points]
        constraints = self._build_constraints(name, keys, [x for x in order if x in keys])
        return field.model_copy(update={"constraints": constraints})

    def _parse_number_key(self, name: str, key: str) -> str:
        """Return the canonical form of `key` of `points`, if the other constraints allow it."""
        if _is_missing_key(key):
            return MISSING_KEY
        try:
            number = float(key)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            conflict: str | None = 'neither a number nor "missing"'
        elif number in self.special:
            conflict = None
        elif self.curve:
            conflict = 'an amount, whose points curve = "linear" fits as one slope'
        elif self.knots is not None and number not in (*self.knots, self.floor, self.cap):
            conflict = "not among its knots"
        else:
            conflict = self._find_limit_conflict(number)
        if conflict:
            raise SettingsError(f"fields.{name}: points has {key}, which is {conflict}.")
        return normalize_level(number)

    def _build_constraints(self, name: str, keys: list[str], ordered: list[str]) -> Constraints:
        """`keys` are those of `points` in canonical form, and `ordered` those on a curve."""
        points = dict(zip(keys, self.points.values(), strict=True))
        if len(points) < len(keys):
            repeated = max(keys, key=keys.count)
            raise SettingsError(f"fields.{name}: points names {repeated} twice.")
        if len(keys) == len(ordered) == 1:
            raise SettingsError(
                f"fields.{name}: points has only {ordered[0]}. Along a curve it fixes differences, "
                "so give at least two values."
            )
        for low, high in pairwise(ordered):
            rise = points[low] - points[high]  # Fewer points mean a higher PD.
            if self.direction and rise * (1 if self.direction == "increasing" else -1) < 0:
                raise SettingsError(
                    f'fields.{name}: points conflicts with direction = "{self.direction}": {low} '
                    f"has {points[low]:g} and {high} has {points[high]:g}, and more points mean a "
                    "lower PD."
                )
        return Constraints(**self.model_dump(include=_CONSTRAINT_KEYS) | {"points": points})

    def _sort_levels(self, name: str, levels: tuple[str, ...]) -> tuple[str, ...]:
        """Sort `levels` by `order`, which may also name levels absent from the training rows."""
        ranks = {normalize_level(level): rank for rank, level in enumerate(self.order)}
        if not ranks:
            return ()
        if unranked := [level for level in levels if normalize_level(level) not in ranks]:
            raise SettingsError(
                f"The order of {name} lacks {format_list(unranked)}. List every level, or give "
                "--missing for one that means missing."
            )
        return tuple(sorted(levels, key=lambda level: ranks[normalize_level(level)]))

    def _check_reason_values(
        self, name: str, valid_values: Iterable[str], expectation: str
    ) -> None:
        by_key = (
            {normalize_level(value): value for value in valid_values} if self.reasons.values else {}
        )
        for value in self.reasons.values:
            if normalize_level(value) not in by_key:
                hint = format_suggestion(value, list(by_key.values()))
                raise SettingsError(
                    f"{name} has a reason for {value}, which is not {expectation}.{hint}"
                )


def _is_missing_key(key: str) -> bool:
    return normalize_level(key) in ("missing", MISSING_KEY)


def _parse_level_key(field: CategoryField, key: str) -> str:
    """Return the level that `key` of `points` names. A level called "missing" precedes null."""
    if (code := field.encode(key)) >= 0:
        return field.levels[int(code)]
    if _is_missing_key(key):
        return MISSING_KEY
    raise SettingsError(
        f"fields.{field.name}: points has {key}, which is not one of its levels in the training "
        f"rows.{format_suggestion(key, list(field.levels))}"
    )
