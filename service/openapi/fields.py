"""A model's inputs as JSON Schema, in forms that client generators support.

Each input has a single type, so that it becomes a simple property. Constraints beyond a type and a
range go under `not`, which validators enforce and generators ignore.
"""

import re
import unicodedata
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from pdscore.scoring.fields import UNSEEN, CategoryField, Field, NumberField, UnusedInput
from pdscore.scoring.model import Unknown
from pdscore.service.description import FieldDescription, describe_field
from pdscore.service.limits import MAX_TABLE_ROWS
from pdscore.service.schemas import Inputs

Schema = dict[str, Any]

_MAX_LISTED_LEVELS = 50
_NOT_BLANK = r"[^\s\x1c-\x1f\x85]"  # A blank is a null, and Python strips more than \s.
# openapi-generator writes these into Java's strings as HTML entities, or leaves them unescaped.
_MISQUOTED = re.compile(r"""["'`&<>=\\$]""")
# Generated classes have members and local variables of these names.
_RESERVED_NAMES = {"", "cast", "cls", "d", "fielddict", "fromdict", "sb", "todict"}
_SIGNS = {"+": " plus ", "<": " below ", ">": " above ", "=": " or equal "}


def build_reference(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _hide_from_generators(schema: Schema) -> Schema:
    """Wrap `schema` in a double negation, which validators enforce and generators ignore."""
    return {"not": {"not": schema}}


def build_input_schemas(inputs: Inputs | None, unknown: Unknown = "refuse") -> dict[str, Schema]:
    """Build the `Features` and `Columns` schemas, typed to `inputs` unless it is None."""
    features = "A value for every field of the model, and for any of its unused inputs."
    columns = "Arrays of one length, for every field of the model and any of its unused inputs."
    if inputs is None:
        value = {"description": "A number, a level or null. `/v1/model` lists the fields."}
        return {
            name: {"description": text, "type": "object", "additionalProperties": value_schema}
            for name, text, value_schema in (
                ("Features", features, value),
                ("Columns", columns, _build_array_schema(value)),
            )
        }
    typed = {field.name: _build_field_schema(field, unknown) for field in inputs.required}
    required = list(typed)
    typed |= {field.name: _build_unused_schema(field) for field in inputs.optional}
    levels = {}
    for number, (name, schema) in enumerate(typed.items(), 1):
        if "enum" in schema and not _is_valid_class_name(name):
            levels[f"Field{number}Level"], typed[name] = (
                schema,
                build_reference(f"Field{number}Level"),
            )
    arrays = {name: _build_array_schema(typed[name]) for name in required}
    # The values of an unused column are never read.
    unused_column = {"type": ["array", "null"], "x-unused": True}
    arrays |= {field.name: _build_array_schema({}) | unused_column for field in inputs.optional}
    return levels | {
        "Features": _build_object_schema(typed, required, features),
        "Columns": _build_object_schema(arrays, required, columns),
    }


def _build_array_schema(items: Schema) -> Schema:
    return {"type": "array", "items": items, "maxItems": MAX_TABLE_ROWS}


def _build_object_schema(
    inputs: dict[str, Schema], required: list[str], description: str
) -> Schema:
    """Build an object schema for `inputs`. Unusable names become additional properties."""
    properties = {name: inputs[name] for name in _select_attribute_names(inputs)}
    keyed = {name: schema for name, schema in inputs.items() if name not in properties}
    schema = {"type": "object", "properties": properties, "required": required}
    if not keyed:
        return {"description": description, **schema, "additionalProperties": False}
    return {
        "description": f"{description} Set these as additional properties: {', '.join(keyed)}.",
        **schema,
        "maxProperties": len(inputs),
        "additionalProperties": True,
        **_hide_from_generators({"properties": keyed}),
    }


def _build_unused_schema(field: Field | UnusedInput) -> Schema:
    """Build a schema for any scalar. It omits `type`, so generators emit an untyped property."""
    sentences = [field.description.rstrip(". ") + "."] if field.description else []
    usage = "Optional: the champion does not use it. Any number, text, boolean or null is accepted."
    return {
        "description": " ".join([*sentences, f"A {field.kind} in training.", usage]),
        "not": {"anyOf": [{"type": "object"}, {"type": "array", "items": {}}]},
        "x-unused": True,
    }


def _build_field_schema(field: Field, unknown: Unknown) -> Schema:
    metadata = describe_field(field, unknown)
    schema: Schema = {"description": metadata.description}
    if isinstance(field, CategoryField):
        schema |= _build_category_schema(field, metadata)
    else:
        schema |= _build_number_schema(field, metadata)
    if metadata.nullable:
        schema["type"] = [schema["type"], "null"]
        if "enum" in schema:
            schema["enum"].append(None)
    if not all(_is_safe_literal(level) for level in schema.get("enum", ()) if level):
        del schema["x-enum-varnames"]
        schema |= _hide_from_generators({"enum": schema.pop("enum")})
    return schema


def _build_category_schema(field: CategoryField, metadata: FieldDescription) -> Schema:
    if field.is_boolean:
        unseen = [value for value in (False, True) if field.encode(value) == UNSEEN]
        rejects_unseen = unseen and not metadata.accepts_other_levels
        return {"type": "boolean"} | ({"not": {"enum": unseen}} if rejects_unseen else {})
    schema: Schema = {"type": "string"}
    if field.other_types:
        schema["x-other-types"] = list(field.other_types)
    if not metadata.accepts_other_levels:
        levels = list(field.levels)
        return schema | {"enum": levels, "x-enum-varnames": _build_constant_names(levels)}
    suffix = ", and more that `/v1/model` lists" if len(field.levels) > _MAX_LISTED_LEVELS else ""
    seen = f"Training saw {', '.join(field.levels[:_MAX_LISTED_LEVELS])}{suffix}."
    schema["description"] = f"{metadata.description} {seen} Any other is scored with a warning."
    return schema if metadata.nullable else schema | {"pattern": _NOT_BLANK}


def _build_number_schema(field: NumberField, metadata: FieldDescription) -> Schema:
    schema: Schema = {"type": "number", "format": "double"}
    if field.unit:
        schema["x-unit"] = field.unit
    codes, low, high = metadata.special or (), field.minimum, field.maximum
    gaps: list[tuple[float, float]] = []
    if low is not None:
        boundaries = sorted({low, *(code for code in codes if code < low)})
        schema["minimum"] = boundaries[0]
        gaps += pairwise(boundaries)
    if high is not None:
        boundaries = sorted({high, *(code for code in codes if code > high)})
        schema["maximum"] = boundaries[-1]
        gaps += pairwise(boundaries)
    exclusions: list[Schema] = [
        {"type": "number", "exclusiveMinimum": a, "exclusiveMaximum": b} for a, b in gaps
    ]
    if unseen := [code for code in field.special if code not in codes]:
        exclusions.append({"type": "number", "enum": unseen})
    return schema | {"not": {"anyOf": exclusions}} if exclusions else schema


def _select_attribute_names(names: Iterable[str]) -> list[str]:
    """Return the `names` usable as attributes. On a collision (`a b`, `aB`), the first is used."""
    used_keys, usable = set(_RESERVED_NAMES), []
    for name in names:
        letters = "".join(filter(str.isalnum, name))
        key = unicodedata.normalize("NFKC", letters).casefold()
        is_valid = (
            name.isprintable() and f"_{letters}".isidentifier() and not _MISQUOTED.search(name)
        )
        if is_valid and key not in used_keys:
            used_keys.add(key)
            usable.append(name)
    return usable


def _is_valid_class_name(name: str) -> bool:
    """Return whether a generator can name an enum class after the field `name`."""
    return name.isascii() and name[0].isalpha()


def _is_safe_literal(level: str) -> bool:
    """Return False for line breaks and comment delimiters, which generators rewrite in strings."""
    return level.isprintable() and "*/" not in level and "/*" not in level


def _build_constant_names(levels: Iterable[str]) -> list[str]:
    """Return a unique constant name per level. Generators would map both `A+` and `A-` to `A`."""
    names: dict[str, None] = {}
    for level in levels:
        text = unicodedata.normalize("NFKD", re.sub(r"^-|-$", " minus ", level).upper())
        expanded = (_SIGNS.get(c, c) for c in text if not unicodedata.combining(c))
        sanitized = "".join(
            c if c.isalnum() and f"_{c}".isidentifier() else " " for c in "".join(expanded)
        )
        tokens = sanitized.upper().split()
        stem = "_".join(tokens if tokens and tokens[0][0].isalpha() else ["LEVEL", *tokens])
        name, count = stem, 1
        while name in names:
            count += 1
            name = f"{stem}_{count}"
        names[name] = None
    return list(names)
