"""Clients are generated from the typed spec, compiled unedited, and run against a live service."""

import json
import shutil
import uuid
from pathlib import Path

import pytest

from pdscore.scoring.term_structure import read_terms
from tests.contract.programs import TOOLS, add_libraries, run

pytestmark = pytest.mark.system

BUILD_AND_CALL = {
    "python": """
        openapi-python-client generate --path spec.json --meta none --fail-on-warning \\
            --output-path pdscore_client >&2
        python call.py""",
    "typescript": """
        openapi-typescript spec.json --output pdscore.d.ts >&2
        tsc --strict --module nodenext --target es2022 --types node call.ts >&2
        node call.js""",
    "java": """
        openapi-generator-cli generate -g java --library native -i spec.json -o client \\
            -p openApiNullable=false,useJakartaEe=true >/dev/null
        javac -proc:none -d classes Call.java $(find client/src/main -name '*.java')
        java -cp "classes:$CLASSPATH" Call""",
}
# Their HTTP libraries exist only on Maven, so their models are sent with the JDK's client.
BUILD_MODELS_AND_CALL = {
    "kotlin": """
        openapi-generator-cli generate -g kotlin -i spec.json -o client --global-property models \\
            -p serializationLibrary=jackson >/dev/null
        kotlinc -nowarn -cp "$CLASSPATH" -include-runtime -d call.jar Call.kt client/src/main >&2
        java -cp "call.jar:$CLASSPATH" CallKt""",
    "spring": """
        openapi-generator-cli generate -g spring -i spec.json -o client --global-property models \\
            -p openApiNullable=false,useSpringBoot3=true >/dev/null
        # Debian's Spring is older than this annotation.
        echo 'package org.springframework.lang; public @interface Nullable {}' > Nullable.java
        CLASSPATH+=:/usr/share/java/spring3-context.jar:/usr/share/java/jakarta-validation-api.jar
        javac -proc:none -d classes SpringCall.java Nullable.java \\
            $(find client/src/main -name '*.java')
        java -cp "classes:$CLASSPATH" SpringCall""",
}
PRICINGS = {
    "costs": {"cost_false_negative": 50_000, "cost_false_positive": 5},
    "loan": {"exposure": 20_000, "lgd": 0.45, "profit": 1_200},
    "threshold": {"threshold": 1},
}


@pytest.mark.parametrize(
    ("deployment", "openapi"),  # docs/reference/clients.md covers 3.0.3.
    [("awkward", "3.0.3"), ("awkward", "3.1.0"), ("trained", "3.1.0")],
    indirect=["deployment"],
    scope="module",
)
@pytest.mark.parametrize("language", BUILD_AND_CALL)
def test_generated_client_matches_direct_http(language, openapi, deployment, tmp_path):
    inputs = build_inputs(deployment.version)
    responses = run_client(language, deployment.fetch_spec(openapi), deployment, inputs, tmp_path)

    def post(path, **body):
        return drop_empty_values(deployment.server.client.post(path, json=body).json())

    valid, nulls, bad = inputs["plain"], inputs["nulls"], inputs["bad"]
    assert responses["score"] == post(
        "/v1/score", features=valid, explain=True, term_structure=inputs["curves"]
    )
    assert ("cumulative_pd" in responses["score"]["score"]) == inputs["curves"]
    assert responses["nulls"] == post("/v1/score", features=nulls)
    assert responses["nulls"]["score"]["pd"] != responses["score"]["score"]["pd"]
    assert responses["refused"] == post("/v1/score", features=bad)
    assert responses["refused"]["status"] == 422
    scored = [{"score": responses["nulls"]["score"]}]
    assert responses["batch"]["results"][1:] == [{"error": responses["refused"]}, *scored]
    assert responses["table"]["columns"]["pd"] == [case.pd for case in deployment.version.cases]
    for name, pricing in PRICINGS.items():
        expected = post("/v1/decisions", features=valid, pricing=pricing, application_id="A-17")
        assert responses[name] == expected | {"id": responses[name]["id"]}
    request = {"features": valid, "pricing": inputs["annuity"], "application_id": "A-17"}
    expected = post("/v1/decisions", **request)
    assert ("decision" in expected) == inputs["curves"]
    if language == "python":
        assert responses["annuity"] | {"id": None} == expected | {"id": None}
    assert responses["costs"]["decision"]["reasons"]
    assert responses["retried"] == responses["costs"]
    decided, rejected = responses["decisions"]["results"]
    assert (decided["decision"], rejected["error"]) == (
        responses["loan"]["decision"],
        responses["refused"],
    )
    assert responses["stored"]["features"] == drop_empty_values(valid)
    assert responses["stored"]["pricing"] == PRICINGS["costs"]
    assert responses["outcomes"]["recorded"] + responses["outcomes"]["repeated"] == 1
    assert responses["stored"]["outcome"] == "performing"
    assert responses["monitoring"]["versions"][0]["periods"][0]["decisions"] > 0
    assert responses["model"] == drop_empty_values(deployment.server.client.get("/v1/model").json())


@pytest.mark.parametrize("deployment", ["trained"], indirect=True)
@pytest.mark.parametrize("language", BUILD_MODELS_AND_CALL)
def test_generated_models_with_explicit_nulls_get_decisions(language, deployment, tmp_path):
    inputs = build_inputs(deployment.version)
    responses = run_client(language, deployment.fetch_spec("3.0.3"), deployment, inputs, tmp_path)
    for name, pricing in PRICINGS.items():
        request = {"features": inputs["nulls"], "pricing": pricing}
        expected = drop_empty_values(
            deployment.server.client.post("/v1/decisions", json=request).json()
        )
        assert responses[name] == expected | {"id": responses[name]["id"]}
        assert responses["score"]["score"] == expected["score"]


@pytest.mark.parametrize("deployment", ["trained"], indirect=True)
@pytest.mark.parametrize("language", BUILD_AND_CALL)
def test_spec_missing_a_field_breaks_client(language, deployment, tmp_path):
    spec = deployment.fetch_spec("3.0.3")
    features = spec["components"]["schemas"]["Features"]
    del features["properties"]["bureau_score"]
    features["required"].remove("bureau_score")
    with pytest.raises(AssertionError, match=r"bureau_score|ProblemDetails"):
        run_client(language, spec, deployment, build_inputs(deployment.version), tmp_path)


@pytest.mark.parametrize("openapi", ["3.0.3", "3.1.0"])
def test_specs_are_valid_openapi(openapi, deployment, tmp_path):
    generic = deployment.server.client.get("/openapi-generic.json", params={"openapi": openapi})
    (tmp_path / "generic.json").write_bytes(generic.content)
    (tmp_path / "typed.json").write_text(json.dumps(deployment.fetch_spec(openapi)))
    assert run("openapi-spec-validator generic.json typed.json", tmp_path).count(": OK") == 2


@pytest.mark.parametrize("dialect", ["OAS30", "OAS31"])
def test_every_example_is_valid_for_its_schema(dialect, deployment, tmp_path):
    spec = deployment.fetch_spec("3.0.3" if dialect == "OAS30" else "3.1.0")
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    shutil.copy(Path(__file__).parent / "clients" / "validate_examples.py", tmp_path)
    python = TOOLS / "python/bin/python"
    assert int(run(f"{python} validate_examples.py {dialect}", tmp_path)) > 100


def build_inputs(version):
    """Build client inputs. `columns` has the reference cases, which cover every level."""
    valid, fields = version.cases[0].features, version.model.fields
    non_nullable_name = next(f.name for f in fields if f.kind == "number" and not f.nullable)
    structure, coded = version.model.term_structure, version.scorer.encode([valid])
    (term,) = read_terms(structure and structure.term, fields, coded).tolist()
    rates = {"annual_rate": 0.148, "lgd": 0.6, "discount_rate": 0.06}
    return {
        "annuity": {"amount": 12_000, "term_months": term, "cost": 150, **rates},
        "plain": valid,
        "nulls": valid | {field.name: None for field in fields if field.nullable},
        "bad": valid | {non_nullable_name: None},
        "columns": {name: [case.features[name] for case in version.cases] for name in valid},
        "curves": version.model.term_structure is not None,
        "retry": str(uuid.uuid4()),
    }


def run_client(language, spec, deployment, inputs, directory):
    shutil.copytree(Path(__file__).parent / "clients", directory, dirs_exist_ok=True)
    add_libraries(directory)
    (directory / "spec.json").write_text(json.dumps(spec))
    (directory / "applications.json").write_text(json.dumps(inputs))
    (directory / "applications.ts").write_text(to_typescript(inputs))
    stdout = run(
        (BUILD_AND_CALL | BUILD_MODELS_AND_CALL)[language],
        directory,
        URL=deployment.server.url,
        KEY=deployment.key,
    )
    return drop_empty_values(json.loads(stdout))


def to_typescript(inputs):
    """Format `inputs` as literals, so the compiler checks them against the generated types."""
    literal = {name: json.dumps(value) for name, value in inputs.items()}
    return f"""
        import type {{ components }} from "./pdscore.js";
        type Schemas = components["schemas"];
        export const plain: Schemas["Features"] = {literal["plain"]};
        export const nulls: Schemas["Features"] = {literal["nulls"]};
        // @ts-expect-error It has a null where none is allowed.
        export const bad: Schemas["Features"] = {literal["bad"]};
        export const columns: Schemas["Columns"] = {literal["columns"]};
        export const curves = {literal["curves"]};
        export const retry = {literal["retry"]};"""


def drop_empty_values(value):
    """Remove nulls and empty collections, which Java clients treat as absent keys."""
    if isinstance(value, dict):
        return {
            key: drop_empty_values(item)
            for key, item in value.items()
            if item not in (None, [], {})
        }
    return list(map(drop_empty_values, value)) if isinstance(value, list) else value
