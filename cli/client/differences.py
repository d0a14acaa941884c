"""Detects breaking changes between a pinned OpenAPI spec and a live one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pdscore.model_store.compatibility import AcceptedValues, find_narrowings
from pdscore.scoring.fields import normalize_level

Schema = dict[str, Any]

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


@dataclass(frozen=True)
class Rule:
    """A schema normalized to OpenAPI 3.1, with references resolved and nullability as a flag."""

    spec: Schema
    schema: Schema
    nullable: bool

    @classmethod
    def from_schema(cls, spec: Schema, source: Schema | bool) -> "Rule":
        schema = dict(source) if isinstance(source, dict) else {}
        nullable = schema.pop("nullable", False)
        if {"type": "null"} in schema.get("anyOf", ()):
            nullable, schema["allOf"] = True, schema.pop("anyOf")[:1]
        if "$ref" in schema:
            schema["allOf"] = [spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]]]
        if "allOf" in schema:
            inner = cls.from_schema(spec, schema["allOf"][0])
            return cls(spec, inner.schema, nullable or inner.nullable)
        if isinstance(schema.get("type"), list):
            (schema["type"],) = set(schema["type"]) - {"null"}
            nullable = True
        for bound, exclusive in zip(_BOUNDS, _BOUNDS[2:], strict=False):
            if schema.get(exclusive) is True:
                schema[exclusive] = schema.pop(bound)
        if "not" in schema.get("not", ()):  # Double negation hides a rule from generators.
            negated = schema.pop("not")["not"]
            properties = schema.get("properties", {}) | negated.get("properties", {})
            schema |= negated | {"properties": properties}
        return cls(spec, schema, nullable)

    def resolve(self, schema: Schema | bool) -> "Rule":
        return Rule.from_schema(self.spec, schema)

    @property
    def kind(self) -> str:
        return str(self.schema.get("type", "any type"))

    @property
    def properties(self) -> dict[str, "Rule"]:
        return {
            name: self.resolve(schema) for name, schema in self.schema.get("properties", {}).items()
        }

    @property
    def required(self) -> list[str]:
        return list(self.schema.get("required", ()))

    @property
    def choices(self) -> dict[str, "Rule"]:
        """The alternatives of a `oneOf`, by name."""
        variants = self.schema.get("oneOf", ())
        return {variant["$ref"].rpartition("/")[2]: self.resolve(variant) for variant in variants}

    @property
    def levels(self) -> list[Any] | None:
        values = self.schema.get("enum")
        return None if values is None else [level for level in values if level is not None]

    @property
    def _excluded(self) -> list["Rule"]:
        negated = self.schema.get("not")
        return list(map(self.resolve, negated.get("anyOf", [negated]))) if negated else []

    def allows(self, number: float) -> bool:
        """Return whether `number`, which may be a boolean, satisfies the bounds and exclusions."""
        get_keyword = self.schema.get
        return (
            get_keyword("minimum", -math.inf) <= number <= get_keyword("maximum", math.inf)
            and get_keyword("exclusiveMinimum", -math.inf)
            < number
            < get_keyword("exclusiveMaximum", math.inf)
            and number in get_keyword("enum", [number])
            and not any(rule.allows(number) for rule in self._excluded)
        )

    def find_boundaries(self) -> set[float]:
        """Return the numbers at which the result of `allows` may change."""
        bounds = {self.schema[name] for name in _BOUNDS if name in self.schema}
        return bounds.union(self.levels or (), *(rule.find_boundaries() for rule in self._excluded))

    def to_accepted_values(self) -> AcceptedValues:
        """Convert a scalar rule to the form that model comparison also uses."""
        levels = None
        if self.kind == "boolean":
            levels = [normalize_level(value) for value in (False, True) if self.allows(value)]
        elif self.kind == "string" and self.levels is not None:
            levels = self.levels
        get_keyword = self.schema.get
        values = AcceptedValues(
            self.kind,
            self.nullable,
            get_keyword("x-unit"),
            levels,
            get_keyword("x-other-types", ()),
        )
        if self.kind in ("number", "integer"):
            return replace(values, allows=self.allows, edges=self.find_boundaries())
        return values


def find_breaking_changes(pinned: Schema, live: Schema) -> list[str]:
    """List the changes in `live` that break a caller of `pinned`, deduplicated across routes."""
    routes: dict[str, list[str]] = {}
    for path, operations in pinned["paths"].items():
        for method, old in operations.items():
            new = live["paths"].get(path, {}).get(method)
            differences = (
                _compare_operation(pinned, old, live, new) if new else ["the route is gone"]
            )
            for difference in dict.fromkeys(differences):
                routes.setdefault(difference, []).append(f"{method.upper()} {path}")
    return [
        f"{difference} ({first}{f' and {len(others)} more' if others else ''})"
        for difference, (first, *others) in routes.items()
    ]


def _compare_operation(pinned: Schema, old: Schema, live: Schema, new: Schema) -> Iterator[str]:
    yield from _compare_request(
        Rule.from_schema(pinned, _build_parameter_schema(old)),
        Rule.from_schema(live, _build_parameter_schema(new)),
        "",
    )
    bodies = new.get("requestBody", {}).get("content", {})
    for media_type, body in old.get("requestBody", {}).get("content", {}).items():
        if media_type in bodies:
            live_rule = Rule.from_schema(live, bodies[media_type]["schema"])
            yield from _compare_request(Rule.from_schema(pinned, body["schema"]), live_rule, "body")
        else:
            yield f"{media_type} is no longer accepted"
    for status, response in old["responses"].items():
        live_contents = new["responses"].get(status, {}).get("content", {})
        for media_type, content in response.get("content", {}).items():
            if media_type in live_contents:
                live_rule = Rule.from_schema(live, live_contents[media_type]["schema"])
                yield from _compare_response(
                    Rule.from_schema(pinned, content["schema"]), live_rule, "body"
                )
            elif status == "200":
                yield f"the response is no longer {media_type}"


def _build_parameter_schema(operation: Schema) -> Schema:
    parameters = operation.get("parameters", ())
    return {
        "properties": {parameter["name"]: parameter["schema"] for parameter in parameters},
        "required": [parameter["name"] for parameter in parameters if parameter.get("required")],
    }


def _compare_request(old: Rule, new: Rule, name: str) -> Iterator[str]:
    """Describe requests that are valid under `old` but rejected or misread under `new`."""
    if new.schema.get("x-unused"):  # An unused input takes any value.
        return
    old_values = old.to_accepted_values()
    if (old.kind, new.kind) == ("integer", "number"):
        old_values = replace(old_values, kind=new.kind)
    yield from (
        f"{name} {change}" for change in find_narrowings(old_values, new.to_accepted_values())
    )
    if old_values.kind != new.kind:
        return
    for limit, unit in (("maxItems", "rows"), ("maxLength", "characters")):
        if new.schema.get(limit, math.inf) < old.schema.get(limit, math.inf):
            yield f"{name} takes at most {new.schema[limit]:,} {unit}"
    yield from (f"{key} is a new field" for key in new.required if key not in old.properties)
    for key in old.properties.keys() & set(new.required) - set(old.required):
        yield f"{key} is now required"
    properties = new.properties
    for key, property_rule in old.properties.items():
        if key in properties:
            yield from _compare_request(property_rule, properties[key], key)
        else:
            yield f"{key} is no longer a field"
    for key, choice in old.choices.items():
        if key in new.choices:
            yield from _compare_request(choice, new.choices[key], name)
        else:
            yield f"{name} no longer accepts a {key}"
    if "items" in old.schema:
        yield from _compare_request(
            old.resolve(old.schema["items"]), new.resolve(new.schema["items"]), name
        )


def _compare_response(old: Rule, new: Rule, name: str) -> Iterator[str]:
    """Describe responses that are valid under `new` but not under `old`."""
    if old.kind not in (new.kind, "any type"):
        yield f"the response's {name} changes from {old.kind} to {new.kind}"
        return
    if new.nullable and not old.nullable:
        yield f"the response's {name} may now be null"
    if old.levels is not None:
        for level in new.levels or ["any text"]:
            if level not in old.levels:
                yield f"the response's {name} may now be {level}"
    properties = new.properties
    for key, property_rule in old.properties.items():
        path = key if name == "body" else f"{name}.{key}"
        if key not in properties:
            yield f"the response's {path} is gone"
            continue
        if key in old.required and key not in new.required:
            yield f"the response's {path} may now be absent"
        yield from _compare_response(property_rule, properties[key], path)
    for key in ("items", "additionalProperties"):
        if isinstance(old.schema.get(key), dict):
            yield from _compare_response(
                old.resolve(old.schema[key]), new.resolve(new.schema.get(key, {})), name
            )
