"""Settings that resolve what a file leaves ambiguous."""

import re
from collections.abc import Mapping
from typing import Literal, Self

from pydantic import PositiveInt, PrivateAttr, field_validator

from pdscore.scoring.values import Frozen

Mark = Literal[".", ","]


class ReadOptions(Frozen):
    encoding: str = "utf-8"
    separator: str | None = None
    header_row: PositiveInt | None = None
    sheet: str | None = None
    decimal: Mark | None = None
    percent: Literal["points", "fraction"] | None = None
    """Whether `83.70%` is 83.7 or 0.837, where a field has no unit to say so."""
    missing: tuple[str, ...] = ()
    """Markers of a missing value in every column."""
    date_format: str | None = None
    _default_decimal: Mark | None = PrivateAttr(None)

    @property
    def default_decimal(self) -> Mark | None:
        """The decimal mark set in training, used if a file's numbers do not determine one."""
        return self._default_decimal

    def merge_training_options(self, settings: Mapping[str, object]) -> Self:
        """Return these options merged with the cell parsing options in a version's `settings`.

        Layout and encoding are specific to each file, and are not inherited.
        """
        trained = ReadOptions.model_validate(settings.get("reading", {}))
        merged = self.model_copy(
            update={
                "percent": self.percent or trained.percent,
                "missing": (*trained.missing, *self.missing),
            }
        )
        merged._default_decimal = trained.decimal
        return merged

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"{name} is not an encoding; try cp1252 or utf-16") from None
        return name

    @field_validator("separator")
    @classmethod
    def _validate_separator(cls, value: str | None) -> str | None:
        separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(value or "", value)
        if separator is not None and not re.fullmatch(r"[\x01-\t -!#-~]", separator):
            raise ValueError("must be one ASCII character, tab or space")
        return separator

    @field_validator("missing")
    @classmethod
    def _validate_missing(cls, markers: tuple[str, ...]) -> tuple[str, ...]:
        # An HTTP caller would send the number, and get another PD than the file did.
        if any(re.fullmatch(r"\s*[-+]?[.,]?\d[\d.,]*\s*", marker) for marker in markers):
            raise ValueError("a number that encodes missing belongs in its field's `special`")
        return markers
