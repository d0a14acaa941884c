"""Request and response schemas of the scoring routes.

The spec, the decoders and the error messages all derive from these models. `build_typed_schemas`
specializes the requests to the fields of the served model.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import islice
from typing import Annotated, Any, NotRequired, Self

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    StrictBool,
    create_model,
    model_validator,
    with_config,
)
from pydantic import Field as Key
from pydantic_core import PydanticCustomError
from typing_extensions import TypeAliasType, TypedDict

from pdscore.scoring import pricing
from pdscore.scoring.fields import Field, NumberField, UnusedInput
from pdscore.scoring.model import Model
from pdscore.scoring.monthly_results import describe_single_horizon
from pdscore.scoring.pricing import PRICING_KEYS, PRICING_KINDS
from pdscore.scoring.rows import Decision, Score, include_attribute_docstrings
from pdscore.service.errors import (
    ID_PATTERN,
    MAX_ERRORS,
    REPEATED,
    ProblemDetails,
    to_printable_name,
)
from pdscore.service.limits import MAX_BATCH_ROWS, MAX_ID_LENGTH, MAX_TEXT_LENGTH

Identifier = Annotated[
    str, Key(strict=True, min_length=1, max_length=MAX_ID_LENGTH, pattern=ID_PATTERN)
]
IdempotencyKey = Annotated[
    str,
    Key(min_length=1, max_length=MAX_ID_LENGTH, pattern=r"^[\x21-\x7e]([\x20-\x7e]*[\x21-\x7e])?$"),
]
"""Restricted to characters that every HTTP client sends unchanged in a header."""


def _validate_iso_date(value: object) -> object:
    """Require a YYYY-MM-DD string, since pydantic would also accept a Unix timestamp."""
    if not isinstance(value, str) or not re.fullmatch(r"\d{4}-\d\d-\d\d", value):
        raise ValueError("expected a date in YYYY-MM-DD format")
    return value


IsoDate = Annotated[date, BeforeValidator(_validate_iso_date)]
Number = float | None
Scalar = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_LENGTH)] | int | float | bool | None


def _limit_unknown_keys(known_keys: Collection[str], document: Any) -> Any:
    """Drop the unknown keys of `document` beyond `MAX_ERRORS + 1`, to bound the error count."""
    if not isinstance(document, dict):
        return document
    unknown = islice((key for key in document if key not in known_keys), MAX_ERRORS + 1)
    if not (unknown_keys := dict.fromkeys(map(to_printable_name, unknown), True)):
        return document
    return unknown_keys | {key: document[key] for key in known_keys if key in document}


class RequestModel(BaseModel):
    """A request body. Unknown keys are rejected, and a null optional key is treated as absent."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_optional_nulls(cls, document: Any) -> Any:
        keys = cls.__pydantic_fields__
        document = _limit_unknown_keys(keys, document)
        if isinstance(document, dict) and None in document.values():
            return {
                key: value
                for key, value in document.items()
                if value is not None or key not in keys or keys[key].is_required()
            }
        return document


def _validate_pricing(terms: Any) -> pricing.Pricing:
    """Validate `terms` as the only kind that accepts all of its known keys."""
    terms = pricing.drop_null_keys(terms) if isinstance(terms, dict) else {}
    known_keys = terms.keys() & PRICING_KEYS.keys()
    kinds = [kind for kind in PRICING_KINDS if known_keys <= kind.model_fields.keys()]
    if len(kinds) != 1:
        choices = (f"({', '.join(kind.model_fields)})" for kind in PRICING_KINDS)
        raise PydanticCustomError("invalid", f"must hold exactly one of {' or '.join(choices)}")
    return kinds[0].model_validate(_limit_unknown_keys(PRICING_KEYS, terms))


Pricing = TypeAliasType(
    "Pricing",
    Annotated[
        pricing.Pricing, PlainValidator(_validate_pricing, json_schema_input_type=pricing.Pricing)
    ],
)
Features = TypeAliasType("Features", dict[str, Any])
Columns = TypeAliasType("Columns", dict[str, list[Any]])


class ScoreRequest(RequestModel):
    """An application."""

    application_id: Identifier | None = Key(
        None, description="The caller's own name for it, by which a canary's share is chosen."
    )
    features: Features
    explain: StrictBool | None = Key(
        None, description="Add `baseline` and `contributions` to the score."
    )
    term_structure: StrictBool | None = Key(
        None,
        description="Add `lifetime_pd` and the monthly curves to the score. "
        "Only a model that was trained with durations accepts true.",
    )


class DecisionRequest(ScoreRequest):
    """An application, and the pricing that sets its threshold."""

    pricing: Pricing


class ScoreBatchRequest(RequestModel):
    applications: list[ScoreRequest] = Key(max_length=MAX_BATCH_ROWS)


class DecisionBatchRequest(RequestModel):
    applications: list[DecisionRequest] = Key(max_length=MAX_BATCH_ROWS)


class TableRequest(RequestModel):
    columns: Columns


@dataclass(frozen=True)
class Inputs:
    """The keys that `features` and `columns` accept."""

    required: tuple[Field, ...]
    """The fields of the model."""
    optional: tuple[Field | UnusedInput, ...]
    """Unused inputs, which may be sent or left out and change no PD."""

    @classmethod
    def from_model(cls, model: Model, deployed: Sequence[Model] = ()) -> Self:
        """Collect the inputs of `model` and of `deployed`: champions and canaries, oldest first."""
        models = [*deployed, model]
        # A `Field` takes precedence over an `UnusedInput`, since it has more metadata.
        inputs: dict[str, Field | UnusedInput] = {i.name: i for m in models for i in m.unused}
        inputs |= {field.name: field for other in models for field in other.fields}
        for field in model.fields:
            del inputs[field.name]
        return cls(model.fields, tuple(inputs.values()))


def build_typed_schemas(
    model: Model, inputs: Inputs
) -> dict[type[RequestModel], type[RequestModel]]:
    """Map each request schema to a subclass that accepts only `inputs`, and `model`'s outputs."""
    value, unused = PlainValidator(_check_value), PlainValidator(_check_unused_value)
    number, level = Annotated[Number, value], Annotated[Scalar, value]
    features = _build_closed_type(
        "Features",
        {f.name: number if isinstance(f, NumberField) else level for f in inputs.required},
        {field.name: Annotated[Scalar, unused] for field in inputs.optional},
    )
    columns = _build_closed_type(
        "Columns",
        {field.name: list[Any] for field in inputs.required},
        {field.name: list[Any] | None for field in inputs.optional},
    )
    application: dict[str, Any] = {"features": features}
    if model.term_structure is None:
        validator = AfterValidator(partial(_reject_term_structure, model))
        application["term_structure"] = (Annotated[StrictBool | None, validator], None)
    keys: dict[type[RequestModel], dict[str, Any]] = {
        ScoreRequest: application,
        DecisionRequest: application,
        TableRequest: {"columns": columns},
    }
    return {
        base: create_model(base.__name__, __base__=base, **fields) for base, fields in keys.items()
    }


def _build_closed_type(name: str, required: dict[str, Any], optional: dict[str, Any]) -> Any:
    """Build a TypedDict that forbids extra keys. Input names need not be identifiers."""
    keys = required | {key: NotRequired[kind] for key, kind in optional.items()}
    typed = with_config(ConfigDict(extra="forbid"))(TypedDict(name, keys))  # type: ignore[operator]
    return Annotated[typed, BeforeValidator(partial(_limit_unknown_keys, keys))]


def _reject_term_structure(model: Model, is_requested: bool | None) -> bool | None:
    if is_requested:
        text = f"is not available: the model {describe_single_horizon(model)}"
        raise PydanticCustomError("unsupported", text)
    return is_requested


def _check_value(value: object) -> object:
    """Reject a repeated key, or oversized or invalid text. The field checks `value`'s type."""
    if value is REPEATED:
        raise ValueError
    if isinstance(value, str):
        if len(value) > MAX_TEXT_LENGTH:
            text = f"must have at most {MAX_TEXT_LENGTH:,} characters"
            raise PydanticCustomError("too_large", text)
        try:
            value.encode()
        except UnicodeEncodeError:  # JSON can encode a lone surrogate.
            raise PydanticCustomError("invalid", "is not valid Unicode") from None
    return value


def _check_unused_value(value: object) -> object:
    if isinstance(value, dict | list) or (isinstance(value, float) and math.isinf(value)):
        raise PydanticCustomError("invalid", "must be a finite number, text, a boolean or null")
    return _check_value(value)


@include_attribute_docstrings
class ModelLabel(TypedDict):
    """The version that computed the result."""

    version: int
    sha256: str
    """The hash of its `model.json`."""


class ScoreResponse(TypedDict):
    model: ModelLabel
    score: Score


@include_attribute_docstrings
class DecisionResponse(TypedDict):
    """A decision, already stored in the ledger."""

    id: str
    """Identifies the decision in the ledger."""
    application_id: str | None
    model: ModelLabel
    score: Score
    decision: Decision


class ScoreResult(TypedDict, total=False):
    """Either `score` or `error`. While a canary receives traffic, a score includes its `model`."""

    score: Score
    error: ProblemDetails
    model: ModelLabel


class DecisionResult(TypedDict):
    """Either a stored decision, or `application_id` and `error`."""

    id: NotRequired[str]
    application_id: str | None
    model: NotRequired[ModelLabel]
    score: NotRequired[Score]
    decision: NotRequired[Decision]
    error: NotRequired[ProblemDetails]


class ScoreBatchResponse(TypedDict):
    """The champion, and a result for each application, in order."""

    model: ModelLabel
    results: list[ScoreResult]


class DecisionBatchResponse(TypedDict):
    """The champion, and a result for each application, in order."""

    model: ModelLabel
    results: list[DecisionResult]


class ScoredColumns(TypedDict):
    """A row has either a `pd` or an `error`."""

    pd: list[float | None]
    error: list[str | None]
    warning: list[str | None]


class TableResponse(TypedDict):
    model: ModelLabel
    columns: ScoredColumns
