"""Rewrites schemas into the forms that generators handle best, in OpenAPI 3.1 or 3.0.3."""

import json
from collections.abc import Callable
from copy import copy
from typing import Any

from pdscore.service.openapi.fields import Schema

Rewrite = Callable[[Schema], Schema]

_NULL_3_0 = {"type": "object", "nullable": True, "enum": [None]}


def rewrite_schemas(spec: Schema, rewrite: Rewrite) -> Schema:
    """Return a copy of `spec` with `rewrite` applied to every schema, innermost first."""

    def visit_node(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(visit_node, node))
        if not isinstance(node, dict):
            return node
        visitors: dict[str, Callable[[Any], Any]] = {
            "schema": visit_schema,
            "schemas": visit_mapping,
            "examples": copy,
        }
        return {key: visitors.get(key, visit_node)(value) for key, value in node.items()}

    def visit_mapping(schemas: Schema) -> Schema:
        return {name: visit_schema(schema) for name, schema in schemas.items()}

    def visit_schema(schema: Any) -> Any:
        if isinstance(schema, list):
            return list(map(visit_schema, schema))
        if not isinstance(schema, dict):
            return schema
        nested = ("items", "additionalProperties", "not", "anyOf", "oneOf", "allOf")
        visitors = {"properties": visit_mapping, **dict.fromkeys(nested, visit_schema)}
        return rewrite({k: visitors[k](v) if k in visitors else v for k, v in schema.items()})

    rewritten: Schema = visit_node(spec)
    return rewritten


def simplify_schema(schema: Schema) -> Schema:
    """Drop pydantic's titles, which become class names, and give "X or null" a single type."""
    schema.pop("title", None)
    if schema.get("default", ...) is None and "type" not in schema:  # Pydantic's "X or null".
        del schema["default"]
    if schema.get("type") in ("number", ["number", "null"]):
        schema.setdefault("format", "double")  # Else some clients round a PD to 32 bits.
    if "not" in schema:
        _mark_internal(schema["not"])
    match schema.get("anyOf"):
        case [{"type": str(kind)} as other, {"type": "null"}]:
            del schema["anyOf"]
            schema = other | schema | {"type": [kind, "null"]}
            if "enum" in schema:
                schema["enum"] = [*schema["enum"], None]
    return schema


def _mark_internal(rule: Schema) -> None:
    """Mark `rule` as internal, so that openapi-generator emits no class for it."""
    if "properties" in rule or "anyOf" in rule:
        rule["x-internal"] = True
    for subschema in rule.get("anyOf", ()):
        _mark_internal(subschema)


def to_response_schema(schema: Schema) -> Schema:
    """Require the keys that have defaults, and allow the keys that a later release may add."""
    schema.pop("additionalProperties", None)
    for name, field in schema.get("properties", {}).items():
        if "default" in field:
            del field["default"]
            schema.setdefault("required", []).append(name)
        if field.get("type") == "integer":
            field["format"] = "int64"
    return schema


def to_request_schema(schema: Schema) -> Schema:
    """Make keys with defaults nullable, and move each default into the key's description.

    Null means absent, and openapi-typescript treats a key with a default as required.
    """
    for field in schema.get("properties", {}).values():
        if field.get("default") is not None:
            default = json.dumps(field.pop("default"))
            field["description"] = f"{field.get('description', '')} Default: `{default}`.".strip()
            if isinstance(field.get("type"), str):
                field["type"] = [field["type"], "null"]
    return schema


def remove_null_type(schema: Schema) -> Schema:
    """Remove null from a parameter's `schema`, since a URL cannot represent it."""
    first_variant: Schema = schema.get("anyOf", [{}])[0]
    return first_variant | {key: value for key, value in schema.items() if key != "anyOf"}


def to_openapi_3_0(schema: Schema) -> Schema:
    if isinstance(schema.get("type"), list):
        schema |= {"type": schema["type"][0], "nullable": True}
    if {"type": "null"} in schema.get("anyOf", ()):
        # `nullable` has no effect without a sibling `type`, and a reference has none.
        schema["anyOf"] = [
            _NULL_3_0 if variant == {"type": "null"} else variant for variant in schema["anyOf"]
        ]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if exclusive in schema:
            schema |= {bound: schema[exclusive], exclusive: True}
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "examples" in schema:
        schema["example"] = schema.pop("examples")[0]
    if "$ref" in schema and len(schema) > 1:  # 3.0 ignores the siblings of a reference.
        schema["allOf"] = [{"$ref": schema.pop("$ref")}]
    return schema
