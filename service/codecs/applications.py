"""Decodes one application from JSON into the coded values that the scorer takes.

The pydantic schema defines what is valid and produces every error. Most applications take a much
faster path: a msgspec decoder derived from that schema.
"""

import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, NotRequired, get_args, get_origin

import msgspec
from msgspec import UNSET
from msgspec.structs import astuple
from pydantic import TypeAdapter

from pdscore.scoring.fields import CategoryField, Field
from pdscore.scoring.pricing import PRICING_KEYS, Terms
from pdscore.scoring.pricing_columns import PricingColumns
from pdscore.scoring.status import FieldError
from pdscore.service.codecs.documents import (
    UNDECODABLE,
    build_body_error,
    find_schema_errors,
    parse,
)
from pdscore.service.errors import MAX_ERRORS, ProblemError
from pdscore.service.limits import MAX_SINGLE_BYTES
from pdscore.service.schemas import RequestModel

MAX_COLONS = 5_000
"""An application or table with more colons skips the msgspec fast path."""

_NEEDS_ESCAPING = re.compile(r'["\\\x00-\x1f]')
_CACHED_LEVELS = 512
_CACHED_PRICINGS = 256


class Application(msgspec.Struct, gc=False):
    """A decoded request for a score or a decision."""

    text: bytes
    """The JSON that was sent."""
    coded: bytes
    """A float64 for each of the model's fields, or nothing if `features` could not be read."""
    missing_canary_fields: Sequence[str] = ()
    """The canary's fields that the request omits."""
    errors: Sequence[FieldError] = ()
    """Schema errors. Errors in feature values are found by the scorer."""
    application_id: str | None = None
    explain: bool = False
    term_structure: bool = False
    pricing: Terms | None = None
    """The pricing terms, which `validate_pricings` validates in bulk."""


class ApplicationDecoder:
    def __init__(
        self, schema: type[RequestModel], fields: Sequence[Field], canary_only: Sequence[str] = ()
    ) -> None:
        """Compile `schema`, from `build_typed_schemas`. `canary_only` names optional inputs."""
        self._schema = schema
        self._fields = fields
        self._field_count = len(fields)
        self._nullable_indices = [
            index for index, f in enumerate(fields) if f.nullable and f.kind == "number"
        ]
        self._pack = struct.Struct(f"{len(fields)}d").pack
        self._encoders = [
            (index, build_level_encoder(field))
            for index, field in enumerate(fields)
            if isinstance(field, CategoryField) or field.aliases
        ]
        keys = dict(schema.model_fields)
        inputs = keys.pop("features").annotation.__annotations__
        self._has_optional = len(inputs) > len(fields)
        self._canary_only = [(list(inputs).index(name), name) for name in canary_only]
        # msgspec checks the features. The few other keys are left to their pydantic validators.
        self._validators = {
            name: TypeAdapter(key.rebuild_annotation()).validator for name, key in keys.items()
        }
        self._is_priced = "pricing" in keys
        self._scalar_validators = [
            pair for pair in self._validators.items() if pair[0] != "pricing"
        ]
        terms = dict[Literal[*PRICING_KEYS], float | None]  # type: ignore[valid-type]
        other_keys = {name: terms if name == "pricing" else NotRequired[Any] for name in keys}
        request = build_struct_type({"features": build_struct_type(inputs), **other_keys})
        self._decode = msgspec.json.Decoder(request).decode

    def decode(self, text: bytes, in_batch: bool = False) -> Application:
        """Decode `text`, and report validation failures in the result's `errors`."""
        if len(text) > MAX_SINGLE_BYTES:
            error = build_body_error("too_large", f"is larger than {MAX_SINGLE_BYTES:,} bytes")
            return Application(text, b"", errors=error.errors)
        try:
            return self._decode_fast(text)
        except (*UNDECODABLE, TypeError):
            pass
        try:
            return self.check(parse(text, is_full_body=not in_batch), text)
        except ProblemError as problem:
            if in_batch and problem.errors[0]["code"] == "malformed":
                raise  # One malformed row makes the other row boundaries unreliable.
            return Application(text, b"", errors=problem.errors)

    def check(self, document: Any, text: bytes) -> Application:
        """Validate and decode `document` with pydantic only.

        Features are coded despite schema errors, so one response can list value errors too.
        """
        application = Application(
            text, b"", errors=find_schema_errors(self._schema, document) or ()
        )
        if not isinstance(document, dict):
            return application
        for name, validator in self._validators.items():
            if document.get(name) is not None and validator.isinstance_python(document[name]):
                value = validator.validate_python(document[name])
                setattr(application, name, vars(value) if name == "pricing" else value)
        features = document.get("features")
        if isinstance(features, dict) and len(application.errors) < MAX_ERRORS:
            coded = [
                field.encode(features[field.name]) if field.name in features else math.nan
                for field in self._fields
            ]
            application.coded = self._pack(*coded)
            application.missing_canary_fields = [
                name for _, name in self._canary_only if name not in features
            ]
        return application

    def validate_pricings(self, applications: Sequence[Application]) -> PricingColumns | None:
        """Validate a group's pricings as columns, and set `errors` where one is invalid."""
        terms = [application.pricing for application in applications]
        if terms.count(None) == len(terms):
            return None
        first_terms = terms[0]
        # 0.0 equals -0.0, so a zero would make an ambiguous cache key.
        if first_terms and terms.count(first_terms) == len(terms) and 0 not in first_terms.values():
            pricing = _validate_shared_pricing(tuple(first_terms.items()), len(terms))
        else:
            pricing = PricingColumns.from_rows(terms)
        for index in pricing.invalid_rows:
            application = applications[index]
            checked = self.check(parse(application.text, is_full_body=False), application.text)
            application.errors, application.coded = checked.errors, checked.coded
            application.pricing = None
        return pricing

    def _decode_fast(self, text: bytes) -> Application:
        """Decode `text` with msgspec, or raise if it may be invalid. Pricing is not validated."""
        # msgspec accepts duplicate keys, and is slow on many. Colons bound the key count.
        if (colon_count := text.count(b":")) > MAX_COLONS:
            raise ValueError
        request = self._decode(text)
        values: Any = astuple(request.features)
        application = Application(text, b"")
        key_count = 1 + len(values)
        if self._has_optional:
            if self._canary_only:
                application.missing_canary_fields = [
                    name for index, name in self._canary_only if values[index] is UNSET
                ]
            key_count -= values[self._field_count :].count(UNSET)
            values = values[: self._field_count]
        if self._encoders or self._nullable_indices:
            values = list(values)
            for index, encode in self._encoders:
                values[index] = encode(values[index])
            for index in self._nullable_indices:
                if values[index] is None:
                    values[index] = math.nan
        try:
            application.coded = self._pack(*values)
        except struct.error:  # A null in a field that had none in training.
            application.coded = self._pack(*[math.nan if v is None else v for v in values])
        if self._is_priced:
            application.pricing = request.pricing
            key_count += 1 + len(request.pricing)
        for name, validator in self._scalar_validators:
            if colon_count == key_count:  # It has no other key.
                return application
            if (value := getattr(request, name)) is not UNSET:
                key_count += 1
                if value is not None:
                    setattr(application, name, validator.validate_python(value))
        if colon_count != key_count and colon_count != key_count + _count_value_colons(
            text, request
        ):
            raise ValueError
        return application


@lru_cache(_CACHED_PRICINGS)
def _validate_shared_pricing(items: tuple[tuple[str, Any], ...], row_count: int) -> PricingColumns:
    """Validate one pricing for `row_count` rows. Cached, since callers reuse a few pricings."""
    return PricingColumns.from_rows([dict(items)] * row_count)


def _count_value_colons(text: bytes, request: Any) -> int:
    """Count the colons in string values, or return 0 if `text` may contain an escaped colon."""
    values = (*astuple(request), *astuple(request.features))
    return 0 if b"\\u003" in text else sum(v.count(":") for v in values if type(v) is str)


def build_level_encoder(field: Field) -> Callable[[Any], float]:
    """Return `field.encode` with an LRU cache, since levels recur. It accepts only scalars."""
    return lru_cache(_CACHED_LEVELS, typed=True)(field.encode)


def build_struct_type(keys: Mapping[str, Any]) -> Any:
    """Build a msgspec struct type with exactly `keys`, which are annotated as in a TypedDict.

    msgspec cannot match a key that JSON escapes. In that case the type matches nothing, so decoding
    falls back to pydantic.
    """
    if any(map(_NEEDS_ESCAPING.search, keys)):
        return Annotated[str, msgspec.Meta(pattern="(?!)")]
    names = {key if _is_attribute(key) else f"_{index}": key for index, key in enumerate(keys)}
    fields: list[Any] = [
        (name, get_args(kind)[0], UNSET) if get_origin(kind) is NotRequired else (name, kind)
        for name, kind in zip(names, keys.values(), strict=True)
    ]
    return msgspec.defstruct(
        "Object", fields, rename=names, kw_only=True, forbid_unknown_fields=True, gc=False
    )


def _is_attribute(key: str) -> bool:
    return key.isidentifier() and not key.startswith("_")
