"""Schemathesis hooks: the only permitted deviations of the service from its spec.

A failure is suppressed only if a rule accounts for it. test_exceptions.py tests the rules directly.
"""

import jsonschema_rs
import schemathesis
from schemathesis.core.failures import AcceptedNegativeData
from schemathesis.openapi.checks import RejectedPositiveData

from pdscore.cli.client.differences import Rule
from pdscore.scoring.fields import MAX_LEVEL_LENGTH, normalize_level

BATCH_SCHEMAS = {"/v1/score/batch": "ScoreRequest", "/v1/decisions/batch": "DecisionRequest"}
SINGLE_SCHEMAS = {"/v1/score": "ScoreRequest", "/v1/decisions": "DecisionRequest"}


@schemathesis.hook
def filter_failure(context, failure, case, response):
    if isinstance(failure, RejectedPositiveData) and response.status_code == 422:
        errors, body = response.json()["errors"], case.body if isinstance(case.body, dict) else {}
        features = case.operation.schema.raw_schema["components"]["schemas"]["Features"]
        if features["additionalProperties"]:  # Some inputs are set by key.
            inputs = {*features["properties"], *features["not"]["not"]["properties"]}
            errors = [e for e in errors if e["code"] != "unknown" or e["field"] in inputs]
        return not all(any(rule(body, error) for rule in RULES_OUTSIDE_SCHEMA) for error in errors)
    if isinstance(failure, AcceptedNegativeData) and _is_only_body_invalid(case):
        return not Contract(case.operation.schema.raw_schema).allows_deviation(
            case.path, case.body, response.json()
        )
    return True


def is_key_reused(body, error):
    return (error["field"], error["code"]) == ("Idempotency-Key", "reused")


def has_unequal_columns(body, error):
    lengths = {len(column) for column in body.get("columns", {}).values() if column is not None}
    return len(lengths) > 1 and "where others have" in error["message"]


def is_loss_underflow(body, error):
    loan = body.get("pricing", {})
    is_zero = loan.get("profit") == 0 and loan["exposure"] * loan["lgd"] == 0
    return error["field"] == "pricing" and is_zero and loan["exposure"] > 0 < loan["lgd"]


def is_horizon_unavailable(body, error):
    is_months = error["field"] in ("pricing.horizon_months", "pricing.term_months")
    return is_months and any(x in error["message"] for x in ("term structure", "equal the field"))


def is_text_too_long(body, error):
    value = body.get("features", {}).get(error["field"])
    return isinstance(value, str) and len(value) > MAX_LEVEL_LENGTH


def is_unknown_cursor(body, error):
    return error["field"] == "after" and "`next`" in error["message"]


RULES_OUTSIDE_SCHEMA = (
    is_key_reused,
    is_horizon_unavailable,
    has_unequal_columns,
    is_loss_underflow,
    is_text_too_long,
    is_unknown_cursor,
)


class Contract:
    def __init__(self, spec):
        self.spec = spec
        self.fields = Rule.from_schema(spec, spec["components"]["schemas"]["Features"]).properties
        self.unused = {name for name, rule in self.fields.items() if rule.schema.get("x-unused")}
        kind = jsonschema_rs.Draft202012Validator
        self.validators = {
            name: kind({"$ref": f"#/components/schemas/{name}", "components": spec["components"]})
            for name in SINGLE_SCHEMAS.values()
        }

    def allows_deviation(self, path, body, response_body):
        """Return whether each row that violates the spec is rejected or a permitted deviation."""
        if path in SINGLE_SCHEMAS:
            return self._allows(SINGLE_SCHEMAS[path], body)
        if path in BATCH_SCHEMAS and list(body) == ["applications"]:
            rows = zip(body["applications"], response_body["results"], strict=True)
            return all(
                "error" in result or self._allows(BATCH_SCHEMAS[path], row) for row, result in rows
            )
        if path == "/v1/score/table" and list(body) == ["columns"]:
            columns = {k: v for k, v in body["columns"].items() if k not in self.unused}
            rows = zip(*columns.values(), response_body["columns"]["error"], strict=True)
            return columns.keys() == self.fields.keys() - self.unused and all(
                error
                or self._allows("ScoreRequest", {"features": dict(zip(columns, row, strict=True))})
                for *row, error in rows
            )
        return False

    def _allows(self, name, request):
        features = {
            field: resolve_level(self.fields[field], value)
            for field, value in request["features"].items()
        }
        if "pricing" in request:
            terms = request["pricing"].items()
            request = request | {"pricing": {k: v for k, v in terms if v is not None}}
        return self.validators[name].is_valid(request | {"features": features})


def resolve_level(rule, value):
    """Map a variant of a level (case, whitespace, type) to the level, and a blank to None."""
    if rule.kind in ("number", "any type") or not isinstance(value, str | int | float):
        return value
    kind = {str: "string", bool: "boolean"}.get(type(value), "number")
    if kind not in ("string", rule.kind, *rule.schema.get("x-other-types", ())):
        return value
    key = normalize_level(value)
    levels = [False, True] if rule.kind == "boolean" else rule.levels or []
    return {normalize_level(level): level for level in levels}.get(key, key or None)


def _is_only_body_invalid(case):
    negative = {
        location.value
        for location, component in case.meta.components.items()
        if component.mode.is_negative
    }
    return negative == {"body"}
