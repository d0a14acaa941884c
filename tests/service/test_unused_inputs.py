import json

import jsonschema_rs
import polars as pl
import pytest

from pdscore.model_store import Store
from pdscore.scoring.fields import UnusedInput
from tests.models import APPLICATION, build_artifact, build_small_model
from tests.service.calling import ARROW, JSON, get_errors, insert_literal, to_columns

pytestmark = pytest.mark.anyio
UNUSED = (
    UnusedInput(name="enquiries", kind="number", description="Searches in six months"),
    UnusedInput(name="purpose", kind="category", levels=("car", "home")),
    UnusedInput(name="branch", kind="category"),
    UnusedInput(name="verified", kind="category", levels=("false", "true")),
)
UNUSED_VALUES = [
    {},
    {"enquiries": 2, "purpose": "boat"},
    {"enquiries": None, "branch": "12:30", "verified": True},
]


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "models")
    store.save(build_artifact(build_small_model(unused=UNUSED)))
    return store


@pytest.mark.parametrize("unused_values", UNUSED_VALUES)
async def test_unused_inputs_are_stored_without_changing_pd(client, store, unused_values):
    scorer = store.load().scorer
    (pd,) = scorer.score(scorer.encode([APPLICATION])).pd
    features = unused_values | APPLICATION
    request = {"features": features, "pricing": {"threshold": 0.1}}
    stream = pl.DataFrame([features]).write_ipc_stream(None).getvalue()

    score = await client.post("/v1/score", json={"features": features})
    batch = await client.post("/v1/score/batch", json={"applications": [{"features": features}]})
    table = await client.post("/v1/score/table", json={"columns": to_columns([features])})
    arrow = await client.post("/v1/score/table", content=stream, headers=ARROW)
    decision = await client.post("/v1/decisions", json=request)
    decisions = await client.post("/v1/decisions/batch", json={"applications": [request]})

    decision_results = [decision.json(), *decisions.json()["results"]]
    assert {
        result["score"]["pd"]
        for result in (score.json(), *batch.json()["results"], *decision_results)
    } == {pd}
    assert (
        table.json()["columns"]["pd"] == pl.read_ipc_stream(arrow.content)["pd"].to_list() == [pd]
    )
    for result in decision_results:
        assert (await client.get(f"/v1/decisions/{result['id']}")).json()["features"] == features


async def test_misspelled_unused_input_is_rejected(client):
    features = APPLICATION | {"enquirys": 2}
    stream = pl.DataFrame([features]).write_ipc_stream(None).getvalue()
    for response in (
        await client.post("/v1/score", json={"features": features}),
        await client.post("/v1/score/table", json={"columns": to_columns([features])}),
        await client.post("/v1/score/table", content=stream, headers=ARROW),
    ):
        assert get_errors(response) == {("enquirys", "unknown")}


@pytest.mark.parametrize(
    ("literal", "code"),
    [
        ("NaN", "invalid"),
        ("1e999", "invalid"),
        ("[1]", "invalid"),
        (r'"\ud800"', "invalid"),
        (json.dumps("x" * 5000), "too_large"),
        ('1, "branch": 2', "repeated"),
        (r'"\u003a", "branch": "\u003a"', "repeated"),
    ],
    ids=lambda text: text[:12],
)
async def test_unstorable_unused_value_is_rejected(client, literal, code):
    body = insert_literal({"features": APPLICATION | {"branch": "@"}}, literal)
    assert get_errors(await client.post("/v1/score", content=body, headers=JSON)) == {
        ("branch", code)
    }


async def test_unused_column_must_be_null_empty_or_full_length(client):
    def post(branch):
        columns = to_columns([APPLICATION]) | {"branch": branch}
        return client.post("/v1/score/table", json={"columns": columns})

    assert [(await post(branch)).status_code for branch in (None, [], ["north"])] == [200] * 3
    assert get_errors(await post(["north", "south"])) == {("branch", "invalid")}


async def test_spec_and_model_list_unused_inputs(client):
    features = (await client.get("/openapi.json")).json()["components"]["schemas"]["Features"]
    schemas = {field.name: features["properties"][field.name] for field in UNUSED}
    assert features["required"] == list(APPLICATION)
    assert all(schema["x-unused"] for schema in schemas.values())
    model = (await client.get("/v1/model")).json()
    assert [field["name"] for field in model["unused"]] == list(schemas)
    assert [field["name"] for field in model["fields"]] == list(APPLICATION)
    assert "falls" in model["fields"][0]["shape"]


@pytest.mark.parametrize("name", [unused.name for unused in UNUSED])
async def test_spec_and_service_accept_same_values(client, name):
    components = (await client.get("/openapi.json")).json()["components"]
    features = APPLICATION | {"region": str(APPLICATION["region"])}
    for value in (False, 1, 0.5, "boat", "", None, [], [1], {}):
        score = {"features": features | {name: value}}
        decision = score | {"pricing": {"threshold": 0.1}}
        columns = to_columns([features])
        requests = [
            ("/v1/score", "ScoreRequest", score),
            ("/v1/decisions", "DecisionRequest", decision),
            ("/v1/score/batch", "ScoreBatchRequest", {"applications": [score]}),
            ("/v1/decisions/batch", "DecisionBatchRequest", {"applications": [decision]}),
            ("/v1/score/table", "TableRequest", {"columns": columns | {name: [value]}}),
            ("/v1/score/table", "TableRequest", {"columns": columns | {name: value}}),
        ]
        for path, schema_name, body in requests:
            schema = {"$ref": f"#/components/schemas/{schema_name}", "components": components}
            response = await client.post(path, json=body)
            is_accepted = response.is_success and not any(
                "error" in result for result in response.json().get("results", ())
            )
            assert is_accepted == jsonschema_rs.is_valid(schema, body), (path, body)
