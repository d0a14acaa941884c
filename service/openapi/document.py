"""Builds the spec from the routes, and adds the middleware's security and error responses."""

import asyncio
import json
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime
from functools import lru_cache
from importlib.metadata import version as get_package_version
from typing import Any

from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema
from starlette.routing import BaseRoute

from pdscore.model_store import Version
from pdscore.model_store.compatibility import Outputs
from pdscore.scoring.model import Model
from pdscore.scoring.pricing import MONTH_KEYS, PRICING_KINDS
from pdscore.service.errors import CODES, describe_error_responses
from pdscore.service.openapi.dialects import (
    remove_null_type,
    rewrite_schemas,
    simplify_schema,
    to_openapi_3_0,
    to_request_schema,
    to_response_schema,
)
from pdscore.service.openapi.examples import add_examples, build_examples
from pdscore.service.openapi.fields import Schema, build_input_schemas, build_reference
from pdscore.service.routes import ROUTERS
from pdscore.service.routing import JSON, RouteRules, RouteTable
from pdscore.service.runtime import ActiveModels, Runtime
from pdscore.service.schemas import Inputs

_DESCRIPTION = """\
Calibrated probabilities of default (PDs), and decisions at a threshold that each request prices.

Types are strict: `true` and `"42"` are not numbers. A level is matched whatever its letter case \
and outer spaces, and `1`, `1.0` and `"1"` are one level. An optional key that is null counts as \
absent. Every error is `application/problem+json`, names the invalid fields, and repeats no \
applicant's values."""

_TAGS = {
    "scores": "PDs, with nothing stored.",
    "decisions": "Priced decisions, each stored in the ledger.",
    "monitoring": "What became of the loans, and whether the model still holds.",
    "service": "The model, health and metrics.",
}
_KEY_SCHEME = {
    "type": "http",
    "scheme": "bearer",
    "description": "The secret of an API key. A route's `x-scope` names the scope that it needs.",
}
_ERROR_HEADERS = {
    "401": ("WWW-Authenticate", "`Bearer`."),
    "405": ("Allow", "The route's method."),
    "503": ("Retry-After", "Seconds to wait."),
}
# Generated clients name their classes after the schemas, so a published name never changes.
_PUBLISHED_NAMES = {"FieldWarning": "Notice", "FieldError": "Notice"}
_FASTAPI_ERRORS = ("HTTPValidationError", "ValidationError")
_REFERENCE = re.compile(r'(?<="\$ref": "#/components/schemas/)[^"]+')


class AppSpecs:
    """The specs of a running app, built lazily and cached."""

    def __init__(
        self, routes: Sequence[BaseRoute], runtime: Runtime, *, has_api_keys: bool
    ) -> None:
        self._routes = routes
        self._runtime = runtime
        self._has_api_keys = has_api_keys
        self._build_cached = lru_cache(maxsize=4)(self._build)
        self._build_lock = asyncio.Lock()

    def get_spec(self, openapi: str = "3.1.0", *, typed: bool = True) -> Schema:
        if not typed:
            return self._build_cached(None, openapi, None, len(self._routes))
        today = datetime.fromtimestamp(self._runtime.writer.clock(), UTC).date()
        return self._build_cached(self._runtime.models, openapi, today, len(self._routes))

    async def get_spec_async(self, openapi: str, *, typed: bool) -> Schema:
        async with self._build_lock:
            return await asyncio.to_thread(self.get_spec, openapi, typed=typed)

    def _build(
        self, models: ActiveModels | None, openapi: str, today: date | None, _route_count: int
    ) -> Schema:
        version, deployed = (models.champion.version, models.deployed) if models else (None, [])
        return build_spec(
            version,
            openapi,
            deployed=deployed,
            routes=self._routes,
            has_api_keys=self._has_api_keys,
            today=today,
        )


def build_spec(
    version: Version | None = None,
    openapi: str = "3.1.0",
    *,
    deployed: Sequence[Model] = (),
    routes: Sequence[BaseRoute] | None = None,
    has_api_keys: bool = True,
    today: date | None = None,
) -> Schema:
    """Build the OpenAPI spec.

    Args:
        version: The version to which inputs and examples are typed. If None, the spec is generic.
        openapi: "3.1.0" or "3.0.3".
        deployed: The models that have been champion or canary, whose inputs are also accepted.
        routes: An app's routes. Defaults to the built-in routes.
        has_api_keys: Whether the service requires API keys.
        today: The date of the example outcome. Defaults to the version's training date.
    """
    routes = routes or [route for router in ROUTERS for route in router.routes]
    spec = get_openapi(
        title="pdscore",
        version=get_package_version("pdscore"),
        openapi_version=openapi,
        description=_DESCRIPTION,
        routes=routes,
        tags=[{"name": name, "description": text} for name, text in _TAGS.items()],
        separate_input_output_schemas=False,
    )
    operations = _list_operations(spec, routes)
    for operation, rules in operations:
        _add_raw_body(operation, rules, typed=version is not None)
        _add_middleware(operation, rules, has_api_keys)
        for parameter in operation.get("parameters", ()):
            parameter["schema"] = remove_null_type(parameter.get("schema", {}))
    inputs = Inputs.from_model(version.model, deployed) if version else None
    features = build_input_schemas(inputs, version.model.unknown if version else "refuse")
    spec["components"] = {"schemas": _build_schemas(spec, operations, features)}
    if has_api_keys:
        spec["components"]["securitySchemes"] = {"apiKey": _KEY_SCHEME}
    examples = build_examples(version, inputs.optional if inputs else (), today)
    for operation, _ in operations:
        add_examples(operation, examples)
    if version:
        spec["info"]["x-model"] = {"version": version.number, "sha256": version.sha256}
        spec["info"]["x-reason-codes"] = version.model.reason_codes
        spec["info"]["x-outputs"] = Outputs.from_model(version.model).model_dump()
        if version.model.term_structure is None:
            for name in ("ScoreRequest", "DecisionRequest"):
                keys = spec["components"]["schemas"][name]["properties"]
                keys["term_structure"]["not"] = {"enum": [True]}
        spec["info"]["description"] += f"\n\nTyped to version {version.number} of the model."
    spec = rewrite_schemas(spec, lambda schema: simplify_schema(_rename_reference(schema)))
    return rewrite_schemas(spec, to_openapi_3_0) if openapi == "3.0.3" else spec


def _list_operations(spec: Schema, routes: Sequence[BaseRoute]) -> list[tuple[Schema, RouteRules]]:
    return [
        (operation, rules)
        for rules in RouteTable(routes)
        if rules.route
        for method, operation in spec["paths"].get(rules.route.path_format, {}).items()
        if method.upper() in (rules.route.methods or ())
    ]


def _add_raw_body(operation: Schema, rules: RouteRules, *, typed: bool) -> None:
    """Add the schema of a `RawBody`, which FastAPI cannot infer, to `operation`."""
    if not rules.raw_body:
        return
    content: Schema = {JSON.decode(): {"schema": build_reference(rules.raw_body.schema.__name__)}}
    operation["requestBody"] = {"required": True, "content": content}
    for media_type in map(bytes.decode, set(rules.media_types) - {JSON}):
        binary = {media_type: {"schema": {"type": "string", "format": "binary"}}}
        operation["requestBody"]["description"] = f"JSON, or `{media_type}`."
        operation["responses"]["200"]["content"] |= binary
        if not typed:  # Generators, which read the typed spec, cannot send this type.
            content |= binary


def _add_middleware(operation: Schema, rules: RouteRules, has_api_keys: bool) -> None:
    responses = operation["responses"]
    statuses = [405, 421, 500]
    operation["security"] = [{"apiKey": []}] if has_api_keys and not rules.public else []
    if not rules.public:
        statuses += [401] if rules.scope == "any" else [401, 403]
    if rules.max_bytes:
        statuses += [413, 415]
    if rules.max_bytes or "422" in responses:
        statuses.append(422)
    responses |= {
        str(status): problem for status, problem in describe_error_responses(*statuses).items()
    }
    for status in _ERROR_HEADERS.keys() & responses.keys():
        name, description = _ERROR_HEADERS[status]
        header = {name: {"description": description, "schema": {"type": "string"}}}
        responses[status] = responses[status] | {"headers": header}
    operation["responses"] = dict(sorted(responses.items()))


def _build_schemas(
    spec: Schema, operations: list[tuple[Schema, RouteRules]], features: dict[str, Schema]
) -> dict[str, Schema]:
    bodies = [rules.raw_body.schema for _, rules in operations if rules.raw_body]
    _, raw = models_json_schema(
        [(body, "validation") for body in bodies], ref_template=build_reference("{model}")["$ref"]
    )
    schemas: dict[str, Schema] = spec["components"]["schemas"] | raw["$defs"] | features
    schemas |= _build_pricing_schemas(schemas)
    schemas["Provenance"]["properties"]["settings"]["additionalProperties"] = True
    schemas["Notice"] = _build_notice_schema(schemas["FieldError"])
    requests = _find_reachable_schemas(
        [operation.get("requestBody") for operation, _ in operations], schemas
    )
    return {
        name: to_request_schema(schema) if name in requests else to_response_schema(schema)
        for name, schema in sorted(schemas.items())
        if name not in (*_FASTAPI_ERRORS, *_PUBLISHED_NAMES, "JsonValue")
    }


def _find_reachable_schemas(start: Any, schemas: dict[str, Schema]) -> set[str]:
    """Return the names of the schemas that `start` references, directly or transitively."""
    reachable: set[str] = set()
    while new_names := set(_REFERENCE.findall(json.dumps(start))) - reachable:
        reachable |= new_names
        start = [schemas.get(name) for name in new_names]
    return reachable


def _rename_reference(schema: Schema) -> Schema:
    name = schema.get("$ref", "").rpartition("/")[2]
    return schema | build_reference(_PUBLISHED_NAMES[name]) if name in _PUBLISHED_NAMES else schema


def _build_pricing_schemas(schemas: dict[str, Schema]) -> dict[str, Schema]:
    """Build pricing schemas that express the constraints of the pydantic validators."""
    description = "Sets the threshold. Under the first two kinds, some mistake must cost something."
    kinds = {
        kind.__name__: _build_pricing_kind(
            schemas[kind.__name__], [_build_zero_constraint(*keys) for keys in kind.zero_cost_keys]
        )
        for kind in PRICING_KINDS
    }
    return kinds | {
        "Pricing": {"description": description, "oneOf": list(map(build_reference, kinds))}
    }


def _build_pricing_kind(schema: Schema, forbidden: list[Schema]) -> Schema:
    """Make the keys of `schema` required for validators, but optional for generators.

    Kotlin's generator merges the kinds into one class, and would require every key. So a required
    key is optional with a null default, which TypeScript's generator still treats as required.
    """
    keys, required = schema["properties"], schema["required"]
    complete = {"required": required, "properties": {key: {"type": "number"} for key in required}}
    # An optional key has the form anyOf [number, null].
    numbers = {key: {**value, **value.get("anyOf", [{}])[0]} for key, value in keys.items()}
    return {key: value for key, value in schema.items() if key != "required"} | {
        "properties": {
            key: {name: value for name, value in number.items() if name not in ("anyOf", "default")}
            | {"type": ["integer" if key in MONTH_KEYS else "number", "null"]}
            | ({"default": None} if key in required else {})
            for key, number in numbers.items()
        },
        "not": {"anyOf": [{"not": complete}, *forbidden]},
    }


def _build_notice_schema(field_error: Schema) -> Schema:
    """Build `Notice`. `code` is not an enum, since generated clients would reject new codes."""
    codes = "\n".join(f"- `{code}`: {description}" for code, description in CODES.items())
    descriptions = {
        "field": "An input's name, another key's path such as `pricing.lgd`, or `body`.",
        "code": f"What a program can branch on. A later release may add more.\n\n{codes}",
        "message": "For people. Its wording may change.",
    }
    return field_error | {
        "description": "An error or a warning about one field. It never repeats the value.",
        "properties": {
            key: field_error["properties"][key] | {"description": text}
            for key, text in descriptions.items()
        },
    }


def _build_zero_constraint(*names: str) -> Schema:
    return {"properties": {name: {"maximum": 0} for name in names}}
