import json
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from pdscore.scoring.fields import NumberField
from pdscore.scoring.model import Curve
from pdscore.scoring.status import Status
from pdscore.service.openapi import build_spec
from pdscore.service.openapi.examples import build_examples
from tests.contract.awkward import build_edge_case_model
from tests.models import build_artifact, build_small_model
from tests.serving import open_client

SPEC_DIRECTORY = Path(__file__).parents[2] / "openapi"


@pytest.mark.parametrize(("name", "openapi"), [("3.1", "3.1.0"), ("3.0.3", "3.0.3")])
def test_committed_specs_are_current(name, openapi):
    path = SPEC_DIRECTORY / f"pdscore-{name}.json"
    command = "python -m tests.contract.regenerate"
    assert json.loads(path.read_text()) == build_spec(None, openapi), f"Run: {command}"


@pytest.mark.anyio
async def test_every_example_succeeds(client):
    sent_count, decision_id = 0, None
    for path, operations in (await client.get("/openapi.json")).json()["paths"].items():
        content = operations.get("post", {}).get("requestBody", {}).get("content", {})
        for example in content.get("application/json", {}).get("examples", {}).values():
            response = await client.post(path.format(id=decision_id), json=example["value"])
            decision_id = response.json().get("id") if path == "/v1/decisions" else decision_id
            assert response.status_code == 200
            assert "about:blank" not in response.text
            assert response.json().get("errors", []) == []
            sent_count += 1
    assert sent_count >= 8


@pytest.mark.anyio
async def test_example_response_matches_actual_response(client):
    route = (await client.get("/openapi.json")).json()["paths"]["/v1/decisions"]["post"]
    request = route["requestBody"]["content"]["application/json"]["examples"]["costs"]["value"]
    expected = route["responses"]["200"]["content"]["application/json"]["examples"]["costs"][
        "value"
    ]
    assert (await client.post("/v1/decisions", json=request)).json() | {
        "id": expected["id"]
    } == expected


@pytest.mark.anyio
async def test_spec_security_matches_routes(store):
    async with open_client(store, keys={"tests": "secret"}) as client:
        for path, operations in build_spec()["paths"].items():
            for method, operation in operations.items():
                status = (await client.request(method, path, auth=("no", "key"))).status_code
                assert (status == 401) == bool(operation["security"])
                assert str(status) in operation["responses"]


@pytest.mark.anyio
@pytest.mark.system
async def test_cli_and_service_specs_are_equal(store):
    command = [sys.executable, "-m", "pdscore.cli", "openapi", "--store", store.path]
    result = subprocess.run([*command, "--openapi", "3.0.3"], capture_output=True, check=True)
    training_time = datetime.fromisoformat(store.load().provenance.trained_at).timestamp()
    async with open_client(store, keys={"tests": "secret"}, clock=lambda: training_time) as client:
        served = await client.get("/openapi.json?openapi=3.0.3")
    assert json.loads(result.stdout) == served.json()


def test_field_schemas_match_scorer_types(store):
    fields = build_spec(store.load())["components"]["schemas"]["Features"]["properties"]
    assert fields["home"]["enum"] == ["mortgage", "own", "rent"]
    assert "enum" not in fields["region"]
    assert (fields["income"]["type"], fields["months_employed"]["type"]) == (
        "number",
        ["number", "null"],
    )
    late = fields["late"]
    gaps = [(gap["exclusiveMinimum"], gap["exclusiveMaximum"]) for gap in late["not"]["anyOf"]]
    assert (late["minimum"], late["maximum"], gaps) == (-9, 99, [(-9, -7), (-7, 0)])


def test_openapi_3_0_has_no_null_type(store):
    spec = build_spec(store.load(), "3.0.3")
    assert spec["components"]["schemas"]["Features"]["properties"]["months_employed"]["nullable"]
    assert '"null"' not in json.dumps(spec)


def test_levels_are_not_enum_when_unknown_is_averaged(store):
    spec = build_spec(store.save(build_artifact(build_small_model(unknown="average"))))
    home = spec["components"]["schemas"]["Features"]["properties"]["home"]
    assert ("enum" in home, home["type"]) == (False, ["string", "null"])
    assert "mortgage, own, rent" in home["description"]


def test_only_names_mangled_by_generators_are_set_by_key(store):
    spec = build_spec(store.save(build_artifact(build_edge_case_model())))
    features = spec["components"]["schemas"]["Features"]
    assert {"loan amount", "bureau.score", "âge", "收入", "class"} < features["properties"].keys()
    assert {"loan_amount", "owner's age"} < features["not"]["not"]["properties"].keys()
    assert features["required"] == [field.name for field in build_edge_case_model().fields]
    grade = features["properties"]["grade"]
    names = dict(zip(grade["enum"], grade["x-enum-varnames"], strict=True))
    assert [names[level] for level in ("A", "A+", "A-")] == ["A", "A_PLUS", "A_MINUS"]


def test_only_request_schemas_forbid_additional_properties():
    schemas = build_spec()["components"]["schemas"]
    closed = [
        name for name, schema in schemas.items() if schema.get("additionalProperties") is False
    ]
    assert "ScoreRequest" in closed
    assert all(name.endswith(("Request", "Pricing", "Report")) for name in closed)


@pytest.mark.parametrize("typed", [False, True])
def test_every_request_and_response_has_example(store, typed):
    for path, operations in build_spec(store.load() if typed else None)["paths"].items():
        for operation in operations.values():
            bodies = [
                *operation["responses"].values(),
                *filter(None, [operation.get("requestBody")]),
            ]
            assert all(next(iter(body["content"].values())).get("examples") for body in bodies), (
                path
            )
            if path == "/v1/decisions" and "requestBody" in operation:
                examples = operation["responses"]["200"]["content"]["application/json"]["examples"]
                actions = [
                    examples[name]["value"]["decision"]["action"]
                    for name in ("approved", "declined")
                ]
                assert actions == ["approve", "decline"]


@pytest.mark.parametrize(("baseline", "is_reachable"), [(0, True), (9, False), (-20, False)])
def test_decision_examples_have_realistic_pds_and_pricing(store, baseline, is_reachable):
    field = NumberField(name="arrears", training_range=(0, 9))
    curve = Curve(field="arrears", knots=(0, 1, 2, 9), values=(-3.3, -1, 4, 5))
    model = build_small_model(
        fields=(field,), curves=(curve,), pairs=(), bands=(), baseline=baseline
    )
    examples = build_examples(store.save(build_artifact(model)), (), None)
    approved, declined, *_ = examples.answers["decide"].values()
    assert [x["decision"]["action"] for x in (approved, declined)] == ["approve", "decline"]
    if is_reachable:
        assert approved["score"]["pd"] < 0.06 < approved["decision"]["threshold"] < 0.15
        assert declined["decision"]["threshold"] == approved["decision"]["threshold"]


def test_every_scorer_status_code_is_documented():
    code = build_spec()["components"]["schemas"]["Notice"]["properties"]["code"]
    assert all(f"`{status.name.lower()}`" in code["description"] for status in Status if status)


def test_openapi_3_0_nullable_schemas_have_type(store):
    nullable = []
    json.loads(
        json.dumps(build_spec(store.load(), "3.0.3")),
        object_hook=lambda schema: (
            nullable.append(schema) if schema.get("nullable") is True else schema
        ),
    )
    assert len(nullable) > 20
    assert [schema for schema in nullable if "type" not in schema and "kind" not in schema] == []


@pytest.mark.anyio
async def test_keyless_service_spec_has_no_security(client):
    for name in ("openapi", "openapi-generic"):
        spec = (await client.get(f"/{name}.json")).json()
        assert "securitySchemes" not in spec["components"]
        assert not any(
            operation["security"]
            for operations in spec["paths"].values()
            for operation in operations.values()
        )
