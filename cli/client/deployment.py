"""HTTP client for `pdscore check`. It requests only the spec and scores, which are not stored."""

import json
import math
import os
import re
import ssl
from collections.abc import Iterator, Mapping
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import httpx

from pdscore.cli.client.differences import Rule, Schema, find_breaking_changes
from pdscore.cli.client.reason_codes import compare_reason_codes, get_reason_codes
from pdscore.model_store import Version
from pdscore.model_store.cases import TOLERANCE
from pdscore.model_store.compatibility import Outputs, find_changed_outputs
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.results import DecisionEngine
from pdscore.scoring.values import Frozen

_TIMEOUT_SECONDS = 30
_STATUS_HINTS = {
    401: "Put a secret that it knows in PDSCORE_API_KEY, without the caller's name.",
    403: "The key needs the `score` scope.",
    404: "Give the service's own URL, without a route.",
    421: "A service without API keys accepts only loopback host names.",
}
_MALFORMED_DOCUMENT_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class Findings(Frozen):
    passed: bool
    model: dict[str, Any]
    """The version and hash that the deployment serves."""
    breaking: list[str]
    changed: list[str]
    """How the reference scores, or else the served model, differ from the version."""
    routes: int
    """The number of routes compared with a pinned spec."""
    examples: int
    cases: int


def read_spec(path: str | os.PathLike[str]) -> Schema:
    """Read the pinned spec at `path`. Raise `DataError` unless it is typed to a model."""
    try:
        spec: Schema = json.loads(Path(path).read_bytes())
        find_breaking_changes(spec, spec)  # Accesses every key that a check needs.
        if (
            spec["openapi"]
            and Rule.from_schema(spec, spec["components"]["schemas"]["Features"]).properties
        ):
            return spec
        cause = "it names no model's fields"
    except json.JSONDecodeError as error:
        cause = f"it is not JSON ({error})"
    except _MALFORMED_DOCUMENT_ERRORS:
        cause = "it is not a spec that pdscore wrote"
    raise DataError(f"Cannot check against {path}: {cause}. Use the output of `pdscore openapi`.")


def check_deployment(
    url: str, pinned: Schema | None, version: Version | None = None, key: str | None = None
) -> Findings:
    """Test `url` against the spec `pinned` (default: the live spec) and `version`'s PDs."""
    try:
        with _create_client(url, key) as client:
            dialect = "3.0.3" if pinned and pinned["openapi"].startswith("3.0") else "3.1.0"
            live = _parse_response(client.get("openapi.json", params={"openapi": dialect}))
            routes = sum(map(len, pinned["paths"].values())) if pinned else 0
            pinned = pinned or live
            examples = _list_examples(pinned)
            breaking = find_breaking_changes(pinned, live)
            breaking += compare_reason_codes(get_reason_codes(pinned), get_reason_codes(live))
            if outputs := _read_outputs(pinned, live):
                breaking += find_changed_outputs(*outputs)
            # Once the specs differ, a rejected example would repeat the same finding.
            breaking = breaking or list(_iter_example_failures(client, pinned, examples))
            changed = list(_compare_scores(client, version)) if version else []
            if version and not changed:
                changed = list(_compare_model(live, version))
            return Findings(
                passed=not (breaking or changed),
                model=live["info"]["x-model"],
                breaking=breaking,
                changed=changed,
                routes=routes,
                examples=len(examples),
                cases=len(version.cases) if version else 0,
            )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SettingsError(f"Cannot reach the service: {error}.") from error
    except SettingsError:
        raise
    except _MALFORMED_DOCUMENT_ERRORS as error:
        raise SettingsError("The server at this URL is not a pdscore service.") from error


def _create_client(url: str, key: str | None) -> httpx.Client:
    if not re.match(r"https?://", url, re.IGNORECASE):
        raise SettingsError("URL must start with http:// or https://, as in http://127.0.0.1:8000.")
    key = (key or "").strip()
    if not re.fullmatch(r"[\x21-\x7e]*", key):  # Otherwise httpx's error would leak the key.
        raise SettingsError("The API key must be ASCII, with no spaces.")
    return httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=_TIMEOUT_SECONDS,
        verify=ssl.create_default_context(),  # The system CA store includes private CAs.
    )


def _parse_response(response: httpx.Response) -> Any:
    if response.status_code == 200:
        return response.json()
    hint = _STATUS_HINTS.get(response.status_code, "")
    message = (
        f"{response.request.url.path} returned {response.status_code} {response.reason_phrase}."
    )
    raise SettingsError(f"{message} {hint}".strip())


def _read_outputs(*specs: Schema) -> list[Outputs]:
    """Return the outputs that `specs` declare, or an empty list if any of them declares none."""
    declared = [spec["info"].get("x-outputs") for spec in specs]
    return list(map(Outputs.model_validate, declared)) if all(declared) else []


def _list_examples(spec: Schema) -> list[tuple[str, str, object]]:
    """Return (path, name, body) for each example request of the routes that store nothing."""
    return [
        (path, name, example["value"])
        for path in ("/v1/score", "/v1/score/batch", "/v1/score/table")
        if path in spec["paths"]
        for body in spec["paths"][path]["post"]["requestBody"]["content"].values()
        for name, example in body.get("examples", {}).items()
    ]


def _iter_example_failures(
    client: httpx.Client, spec: Schema, examples: list[tuple[str, str, object]]
) -> Iterator[str]:
    """Describe each response that violates `spec`, as a proxy or a bug can cause."""
    for path, name, body in examples:
        response = client.post(path, json=body)
        if response.status_code not in (200, 401, 403):  # 401 and 403 are API key errors.
            yield f"the example `{name}` gets {response.status_code} (POST {path})"
            continue
        payload = _parse_response(response)
        declared_content = spec["paths"][path]["post"]["responses"]["200"]["content"][
            "application/json"
        ]
        for error in _iter_schema_errors(
            Rule.from_schema(spec, declared_content["schema"]), payload, "response"
        ):
            yield f"{error} (POST {path})"


def _iter_schema_errors(rule: Rule, value: Any, name: str) -> Iterator[str]:
    kinds = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}
    kind = "null" if value is None else kinds.get(type(value), "number")
    if kind != rule.kind:
        if (kind, rule.kind) != ("integer", "number") and not (value is None and rule.nullable):
            yield f"{name} is {kind} instead of {rule.kind}"
    elif kind == "array":
        for item in value:
            yield from _iter_schema_errors(rule.resolve(rule.schema["items"]), item, name)
    elif kind == "object":
        yield from (f"{name}.{key} is absent" for key in rule.required if key not in value)
        for key, property_rule in rule.properties.items():
            if key in value:
                yield from _iter_schema_errors(property_rule, value[key], f"{name}.{key}")


def _compare_scores(client: httpx.Client, version: Version) -> Iterator[str]:
    has_curves = version.model.term_structure is not None
    flags = {"explain": True, "term_structure": True} if has_curves else {"explain": True}
    body = {"applications": [{"features": case.features, **flags} for case in version.cases]}
    payload = _parse_response(client.post("v1/score/batch", json=body))
    champion, results = payload["model"], payload["results"]
    encoded = version.scorer.encode([case.features for case in version.cases])
    case_count = len(version.cases)
    expected = DecisionEngine(version.scorer).build_rows(
        encoded, [None] * case_count, [True] * case_count, [has_curves] * case_count
    )
    for number, (case, result) in enumerate(zip(version.cases, results, strict=True), 1):
        if "error" in result:
            yield f"case {number} is refused: {result['error']['detail']}"
            continue
        is_canary = result.get("model", champion) != champion
        pd = _fetch_champion_pd(client, case.features) if is_canary else result["score"]["pd"]
        if not math.isclose(pd, case.pd, rel_tol=TOLERANCE):
            yield f"case {number} gets PD {pd:.10g} instead of {case.pd:.10g}"
        elif not is_canary and (
            differences := list(
                _compare_values(expected[number - 1].score, result["score"], "score")
            )
        ):
            yield f"case {number} gets {'; '.join(differences)}"


def _compare_values(expected: Any, actual: Any, path: str) -> Iterator[str]:
    """Describe where the JSON value `actual` differs from `expected`. Extra keys are allowed."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            yield from _compare_values(value, actual.get(key), f"{path}.{key}")
    elif isinstance(expected, list) and isinstance(actual, list):
        pairs = enumerate(zip_longest(expected, actual))
        differences = (_compare_values(*pair, f"{path}[{index}]") for index, pair in pairs)
        yield from islice(chain.from_iterable(differences), 1)
    elif isinstance(expected, float) and isinstance(actual, int | float):
        if not math.isclose(actual, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
            yield f"{path} {actual:.10g} instead of {expected:.10g}"
    elif actual != expected:
        yield f"{path} {actual!r} instead of {expected!r}"


def _compare_model(live: Schema, version: Version) -> Iterator[str]:
    """Compare reason codes and the model hash, which covers reason texts and rules."""
    yield from compare_reason_codes(version.model.reason_codes, get_reason_codes(live))
    if (sha256 := live["info"]["x-model"]["sha256"]) != version.sha256:
        yield f"the served model has SHA-256 {sha256} instead of {version.sha256}"


def _fetch_champion_pd(client: httpx.Client, features: Mapping[str, object]) -> float:
    """Return the champion's PD from the table route, which is never routed to a canary."""
    table = {"columns": {name: [value] for name, value in features.items()}}
    return float(_parse_response(client.post("v1/score/table", json=table))["columns"]["pd"][0])
