"""Training settings, from flags, a config file or keywords.

`pdscore.training.train` documents each setting.
"""

import datetime
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, PositiveFloat, PositiveInt, model_validator

from pdscore.scoring.errors import SettingsError
from pdscore.scoring.fields import ReasonTexts
from pdscore.scoring.model import Unknown
from pdscore.scoring.scale import Grade, Scale
from pdscore.scoring.values import Frozen
from pdscore.training.field_settings import FieldSettings, Strings, to_strings
from pdscore.training.io.names import format_suggestion
from pdscore.training.io.options import ReadOptions
from pdscore.training.io.vocabulary import validate_terms
from pdscore.training.options import (
    DEFAULT_HORIZON_MONTHS,
    MAX_PAIRS,
    OPTIONS,
    Basis,
    Resample,
    Shapes,
)

WeightKind = Literal["sampling", "counts"]
TIMING_ROLES = ("default_date", "end_date", "duration")
MIN_GAP_FRACTION = 0.02
"""The smallest gap that fails the term-structure check, as a fraction of all expected events."""


def _parse_date(value: object) -> datetime.date:
    """Parse an ISO date. pydantic would read 20240630 as seconds, and 01/06/2024 is ambiguous."""
    try:
        return datetime.datetime.fromisoformat(str(value).strip()).date()
    except ValueError:
        raise ValueError(f"{value} is not a date written like 2024-06-30") from None


IsoDate = Annotated[datetime.date, BeforeValidator(_parse_date)]


class PassLevels(Frozen):
    """The `[checks]` table of the training config."""

    min_auc: float = pydantic.Field(0.5, ge=0.5, lt=1)
    """The AUC must be significantly above this."""
    ranking_significance: float = pydantic.Field(0.05, gt=0, le=0.5)
    level_tolerance: float = pydantic.Field(1.25, ge=1)
    """The factor by which the odds of default may differ from the mean PD's, either way."""
    slope_tolerance: float = pydantic.Field(1.5, ge=1)
    """The factor by which the calibration slope may differ from 1, either way."""
    calibration_significance: float = pydantic.Field(0.001, gt=0, le=0.5)

    def describe(self) -> dict[str, str]:
        """Return each check's pass criterion, by check name."""
        return {
            "ranking": f"AUC above {self.min_auc:g}, at p ≤ {self.ranking_significance:g}",
            "calibration": (
                f"Odds of default within a factor of {self.level_tolerance:g} of the mean PD’s, "
                f"and a slope from {1 / self.slope_tolerance:.2f} to {self.slope_tolerance:g}. "
                f"Fails only if outside at p ≤ {self.calibration_significance:g}"
            ),
            "term_structure": (
                "Defaults by age and by grade, and prepayments by age, within a factor of "
                f"{self.level_tolerance:g} of those expected. Fails only if outside at "
                f"p ≤ {self.calibration_significance:g}, with a gap of at least "
                f"{MIN_GAP_FRACTION:.0%} of all that are expected"
            ),
            "directions": "Each declared direction holds for every possible application",
        }


class FitSettings(Frozen):
    """The settings of the fit, given its rows and candidate fields."""

    max_fields: PositiveInt | None = None
    include: Strings = ()
    """Fields forced into the model. `fit` requires the dataset's exact field names."""
    shapes: Shapes = OPTIONS["shapes"].default
    basis: Basis = OPTIONS["basis"].default
    pairs: int | None = pydantic.Field(None, ge=0, le=MAX_PAIRS)
    components: PositiveInt | None = None
    penalty: PositiveFloat | None = None
    resample: Resample = OPTIONS["resample"].default
    base_rate: float | None = pydantic.Field(None, gt=0, lt=1)
    unknown: Unknown = OPTIONS["unknown"].default
    seed: int = pydantic.Field(OPTIONS["seed"].default, ge=0, lt=2**32)
    scale: Scale = Scale()
    horizon_months: PositiveInt | None = pydantic.Field(None, le=1_200)
    term: str | None = None


class Settings(FitSettings):
    """`FitSettings`, plus the settings for reading loans and evaluating the model."""

    model_config = pydantic.ConfigDict(coerce_numbers_to_str=True)

    target: str
    bad: Strings = ()
    good: Strings = ()
    prepaid: Strings = ()
    id: str | None = None
    date: str | None = None
    group: str | None = None
    weight: str | None = None
    weight_kind: WeightKind | None = None
    fit_only: str | None = None
    as_of: IsoDate | None = None
    default_date: str | None = None
    end_date: str | None = None
    duration: str | None = None
    term_structure: bool = True
    """Whether `default_date` with `as_of` gives durations, or labels at the horizon alone."""
    exclude: Strings = ()
    allow: Strings = ()
    audit: Strings = ()
    age: str | None = None
    holdout: float = pydantic.Field(OPTIONS["holdout"].default, ge=0, lt=1)
    allow_leak: bool = False
    default_definition: str | None = None
    checks: PassLevels = PassLevels()
    reading: ReadOptions = ReadOptions()
    fields: dict[str, FieldSettings] = {}
    vocabulary: Annotated[dict[str, Strings], AfterValidator(validate_terms)] = {}
    """Extra terms for the lists of `vocabulary.toml`."""

    @property
    def has_durations(self) -> bool:
        has_default_dates = self.default_date and self.as_of and not self.base_rate
        return bool(self.duration or self.end_date or (has_default_dates and self.term_structure))

    @property
    def forced_fields(self) -> tuple[str, ...]:
        return (*self.include, self.term) if self.term else self.include

    def get_columns(self, *roles: str) -> list[str]:
        """Return the column names that are set for `roles`, such as "weight"."""
        return [name for role in roles if (name := getattr(self, role))]

    @model_validator(mode="before")
    @classmethod
    def _set_default_horizon(cls, values: dict[str, Any]) -> dict[str, Any]:
        has_durations = values.get("duration") or values.get("end_date")
        return {"horizon_months": DEFAULT_HORIZON_MONTHS, **values} if has_durations else values

    @model_validator(mode="after")
    def _check_durations(self) -> Self:
        if self.duration and (self.end_date or self.default_date):
            raise ValueError("give either --duration or dates (--end-date, --default-date)")
        if self.end_date and not self.date:
            raise ValueError("--end-date needs --date, the column of the dates when loans began")
        if (self.duration or self.end_date) and not self.term_structure:
            raise ValueError("term_structure = false cannot go with --duration or --end-date")
        if self.prepaid and not (self.duration or self.end_date):
            raise ValueError(
                "--prepaid needs --duration or --end-date. Or give its label to --good"
            )
        if self.term and not (self.duration or self.end_date or self.default_date):
            raise ValueError(
                "--term needs durations: --duration, or --date, --end-date and --as-of"
            )
        return self

    @model_validator(mode="after")
    def _check_dependencies(self) -> Self:
        for flag, value in (("--as-of", self.as_of), ("--default-date", self.default_date)):
            if value and not self.date:
                raise ValueError(f"{flag} needs --date, the column of the dates when loans began")
            if value and not self.horizon_months:
                raise ValueError(f"{flag} needs --horizon-months, or horizon_months in the config")
        if self.weight_kind and not self.weight:
            raise ValueError("weight_kind needs --weight, the column of weights")
        return self


def load_settings(
    config: str | os.PathLike[str] | None = None,
    inherited: Mapping[str, object] | None = None,
    /,
    **overrides: object,
) -> Settings:
    """Apply the TOML file `config` to `inherited`, and then the `overrides` that are not None.

    `exclude` and `allow` extend earlier lists. Otherwise excluding one more column would restore
    the leaks that the file excludes.
    """
    try:
        values = tomllib.loads(Path(config).read_text("utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read the config {config}: {error}") from error
    merged = dict(inherited or {})
    for layer in (values, overrides):
        for name in ("exclude", "allow"):
            if layer.get(name) is not None:
                layer[name] = to_strings(merged.get(name, ())) + to_strings(layer[name])
        merged = _merge_overrides(merged, layer)
    return _validate_settings(merged)


def load_evaluation_settings(
    training_settings: Mapping[str, object], **overrides: object
) -> Settings:
    """Adapt `training_settings` to another table, and apply the `overrides` that are not None.

    `as_of` is reset, since it would exclude every newer loan. `weight_kind` is reset if the weight
    column changes. `duration` and `end_date` replace each other.
    """
    inherited = {**training_settings, "as_of": None}
    if overrides.get("duration"):
        inherited |= {"end_date": None, "default_date": None}
    elif overrides.get("end_date"):
        inherited["duration"] = None
    if overrides.get("weight") not in (None, training_settings.get("weight")):
        inherited["weight_kind"] = None
    return _validate_settings(_merge_overrides(inherited, overrides))


def load_reading(overrides: Mapping[str, object]) -> ReadOptions:
    try:
        return ReadOptions.model_validate(overrides)
    except pydantic.ValidationError as error:
        raise to_settings_error(error) from error


def to_settings_error(error: pydantic.ValidationError) -> SettingsError:
    """Convert `error` to one sentence per problem, with a suggestion for each unknown setting."""
    schemas = (Settings, FieldSettings, ReasonTexts, ReadOptions, PassLevels, Scale, Grade)
    setting_names = [name for schema in schemas for name in schema.model_fields]
    lines = []
    for detail in error.errors():
        location = ".".join(map(str, detail["loc"]))
        if detail["type"] == "extra_forbidden":
            hint = format_suggestion(str(detail["loc"][-1]), setting_names)
            lines.append(f"{location} is not a setting.{hint}")
        elif detail["type"] == "missing":
            hint = ": give --target, the column of outcomes" * (location == "target")
            lines.append(f"{location} must be set{hint}.")
        else:
            message = detail["msg"].removeprefix("Value error, ")
            lines.append(f"{location}: {message}." if location else f"{message}.")
    return SettingsError("\n".join(lines))


def _validate_settings(values: Mapping[str, object]) -> Settings:
    try:
        return Settings.model_validate(values)
    except pydantic.ValidationError as error:
        raise to_settings_error(error) from error


def _merge_overrides(
    values: Mapping[str, Any], overrides: Mapping[str, object]
) -> dict[str, object]:
    merged = dict(values)
    for name, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(merged.get(name, {}), Mapping):
            merged[name] = _merge_overrides(merged.get(name, {}), value)
        elif value is not None:
            merged[name] = value
    return merged
