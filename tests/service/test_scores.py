import asyncio
import json
import math

import pytest

from pdscore.model_store import Store
from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.scoring.model import Curve
from pdscore.scoring.scorer import Scorer
from pdscore.service import create_app
from pdscore.service.limits import MAX_BATCH_ROWS, MAX_TABLE_ROWS
from pdscore.service.schemas import ScoreRequest
from pdscore.service.settings import ServiceSettings
from tests.contract.changes import add_fields
from tests.models import APPLICATION, build_artifact, build_small_model, generate_applications
from tests.service.calling import JSON, get_errors, insert_literal, to_columns
from tests.serving import open_client

pytestmark = pytest.mark.anyio


async def test_every_route_matches_scorer_pd(client, store):
    on_knots = [APPLICATION | {"income": income} for income in (2e4, 5e4, 1e5)]
    rows = on_knots + generate_applications(800)
    scorer = store.load().scorer
    expected = scorer.score(scorer.encode(rows)).pd.tolist()
    priced = [{"features": row, "pricing": {"threshold": 0.05}} for row in rows]
    unpriced = [{"features": row} for row in rows]
    for path, requests in (("/v1/score", unpriced), ("/v1/decisions", priced)):
        batch = await client.post(f"{path}/batch", json={"applications": requests})
        assert [result["score"]["pd"] for result in batch.json()["results"]] == expected
        responses = await asyncio.gather(
            *(client.post(path, json=request) for request in requests[:40])
        )
        assert [response.json()["score"]["pd"] for response in responses] == expected[:40]
        assert (await client.post(path, json=requests[0])).json()["score"]["pd"] == expected[0]
    table = await client.post("/v1/score/table", json={"columns": to_columns(rows)})
    assert table.json()["columns"]["pd"] == expected


async def test_score_matches_manual_calculation(client, store):
    request = {"features": APPLICATION, "explain": True}
    payload = (await client.post("/v1/score", json=request)).json()
    log_odds = -3 - 0.024 + 0.25 + 0.5 - 0.2 - 0.05 + (-0.5 * 0.3 * 0.6 - 0.01)
    score = payload["score"]
    assert payload["model"] == {"version": 1, "sha256": store.load().sha256}
    assert score["pd"] == pytest.approx(1 / (1 + math.exp(-log_odds)))
    assert score["points"] == pytest.approx(600 + 20 * math.log2(math.exp(-log_odds) / 50))
    assert (score["grade"], score["warnings"]) == ("F", [])
    assert score["baseline"] + sum(score["contributions"].values()) == pytest.approx(log_odds)


@pytest.mark.parametrize(
    "features",
    [
        dict(reversed(APPLICATION.items())),
        APPLICATION | {"region": "1"},
        APPLICATION | {"region": 1.0},
        APPLICATION | {"home": "  RENT "},
        APPLICATION | {"income": 52000.0},
    ],
)
async def test_formatting_and_key_order_do_not_change_score(client, features):
    expected = await client.post("/v1/score", json={"features": APPLICATION})
    assert (await client.post("/v1/score", json={"features": features})).json() == expected.json()


async def test_null_special_codes_and_padded_level_have_distinct_effects(client):
    changes = [{}, {"late": -9}, {"late": -7}, {"months_employed": 0}, {"region": "01"}]
    rows = [{"features": APPLICATION | change} for change in changes]
    results = (await client.post("/v1/score/batch", json={"applications": rows})).json()["results"]
    assert len({result["score"]["pd"] for result in results}) == len(changes)


async def test_unusual_values_are_scored_with_warning(client):
    features = APPLICATION | {"income": 1e300, "region": "a:\0b"}
    score = (await client.post("/v1/score", json={"features": features})).json()["score"]
    warnings = [(warning["field"], warning["code"]) for warning in score["warnings"]]
    assert warnings == [("income", "outside_training_range"), ("region", "pooled_level")]
    table = await client.post("/v1/score/table", json={"columns": to_columns([features])})
    assert table.json()["columns"]["pd"] == [score["pd"]]
    assert "region is a level not seen" in table.json()["columns"]["warning"][0]


NOT_NUMBERS = [
    "true",
    '"42"',
    "NaN",
    "Infinity",
    "-Infinity",
    "1e999",
    "9" * 400,
    "9" * 9000,
    "[1]",
]


@pytest.mark.parametrize("literal", NOT_NUMBERS, ids=lambda literal: literal[:9])
async def test_non_numeric_value_is_rejected_on_every_route(client, literal):
    async def post(path, document):
        return await client.post(path, content=insert_literal(document, literal), headers=JSON)

    invalid = APPLICATION | {"months_employed": "@"}
    valid = (await post("/v1/score", {"features": APPLICATION})).json()["score"]
    assert get_errors(await post("/v1/score", {"features": invalid})) == {
        ("months_employed", "not_a_number")
    }
    rows = [{"features": invalid}, {"features": APPLICATION}]
    first, second = (await post("/v1/score/batch", {"applications": rows})).json()["results"]
    assert (first["error"]["errors"][0]["field"], second) == ("months_employed", {"score": valid})
    table = (await post("/v1/score/table", {"columns": to_columns([invalid, APPLICATION])})).json()
    assert table["columns"]["pd"] == [None, valid["pd"]]
    assert table["columns"]["error"] == ["months_employed must be a finite number", None]


@pytest.mark.parametrize(
    ("levels", "unseen", "invalid_values", "types"),
    [
        (("own", "rent"), "7", [7, 0.5, True], "text"),
        (("0.5", "other"), 7, [True], "text or a finite number"),
        (("false", "true"), "perhaps", [1, 0], "a boolean"),
    ],
)
async def test_wrong_type_is_not_treated_as_unseen_level(
    tmp_path, levels, unseen, invalid_values, types
):
    store = Store(tmp_path / "models")
    store.save(
        build_artifact(add_fields(CategoryField(name="x", levels=levels), unknown="average"))
    )
    async with open_client(store) as client:
        for value in invalid_values:
            response = await client.post("/v1/score", json={"features": {"x": value}})
            assert get_errors(response) == {("x", "not_a_level")}
        table = await client.post(
            "/v1/score/table", json={"columns": {"x": [unseen, *invalid_values]}}
        )
    errors = table.json()["columns"]["error"]
    assert errors[0] is None
    assert all(error.startswith(f"x must be {types}, like its levels") for error in errors[1:])


async def test_error_lists_all_fields_without_values(client):
    features = {"incme": 73519, "home": "houseboat", "months_employed": "x7", "late": 4711}
    request = {"features": features | {"region": None}, "explain": 1, "extra": "y8"}
    response = await client.post("/v1/score", json=request)
    assert get_errors(response) == {
        ("income", "absent"),
        ("incme", "unknown"),
        ("home", "unseen_level"),
        ("months_employed", "not_a_number"),
        ("late", "out_of_range"),
        ("region", "unseen_null"),
        ("explain", "invalid"),
        ("extra", "unknown"),
    }
    assert not any(text in response.text for text in ("73519", "houseboat", "x7", "4711", "y8"))


async def test_nullable_field_is_still_required(client):
    features = {name: value for name, value in APPLICATION.items() if value is not None}
    response = await client.post("/v1/score", json={"features": features})
    assert get_errors(response) == {("months_employed", "absent")}


@pytest.mark.parametrize(
    ("path", "document", "key"),
    [
        ("/v1/score", {"features": APPLICATION}, "income"),
        ("/v1/score", {"features": APPLICATION}, "features"),
        ("/v1/score/batch", {"applications": [{"features": APPLICATION}]}, "applications"),
        ("/v1/score/table", {"columns": to_columns([APPLICATION])}, "income"),
        ("/v1/score/table", {"columns": to_columns([APPLICATION])}, "columns"),
    ],
)
async def test_duplicate_key_is_rejected(client, path, document, key):
    value = json.dumps((document | document.get("features", document.get("columns", {})))[key])
    text = json.dumps(document).replace(f'"{key}":', f'"{key}" : {value}, "{key}":')
    assert get_errors(await client.post(path, content=text, headers=JSON)) == {(key, "repeated")}


async def test_invalid_rows_retain_their_batch_indices(client):
    valid = {"features": APPLICATION}
    rows = [valid, 7, {"features": []}, "@", {"features": APPLICATION | {"home": "boat"}}, valid]
    repeated = json.dumps(valid).replace('"late"', '"late": 5, "late"')
    body = insert_literal({"applications": rows}, repeated)
    results = (await client.post("/v1/score/batch", content=body, headers=JSON)).json()["results"]
    error_fields = [result["error"]["errors"][0]["field"] for result in results[1:-1]]
    assert error_fields == ["body", "features", "late", "home"]
    assert results[0] == results[-1] != results[1]


async def test_lone_surrogate_is_rejected_in_pooled_field(client):
    body = insert_literal({"features": APPLICATION | {"region": "@"}}, r'"\ud800"')
    assert get_errors(await client.post("/v1/score", content=body, headers=JSON)) == {
        ("region", "invalid")
    }


async def test_table_reports_absent_unknown_and_uneven_columns(client):
    columns = to_columns(generate_applications(3)) | {"late": [1], "home": "rent", "x": []}
    uneven = {"columns": columns | {"home": ["rent"] * 3}}
    del uneven["columns"]["x"], columns["region"]
    assert get_errors(await client.post("/v1/score/table", json=uneven)) == {("late", "invalid")}
    assert get_errors(await client.post("/v1/score/table", json={"columns": columns})) == {
        ("home", "invalid"),
        ("x", "unknown"),
        ("region", "absent"),
    }


async def test_empty_batch_and_table_return_no_results(client):
    batch = await client.post("/v1/score/batch", json={"applications": []})
    table = await client.post("/v1/score/table", json={"columns": {n: [] for n in APPLICATION}})
    assert batch.json()["results"] == table.json()["columns"]["pd"] == []


async def test_row_limits_are_inclusive(client):
    for path, limit, build_body in (
        ("batch", MAX_BATCH_ROWS, lambda n: {"applications": [{"features": APPLICATION}] * n}),
        ("table", MAX_TABLE_ROWS, lambda n: {"columns": to_columns([APPLICATION] * n)}),
    ):
        payload = (await client.post(f"/v1/score/{path}", json=build_body(limit))).json()
        rows = payload.get("results") or payload["columns"]["pd"]
        assert rows == rows[:1] * limit
        response = await client.post(f"/v1/score/{path}", json=build_body(limit + 1))
        assert [code for _, code in get_errors(response)] == ["too_large"]


@pytest.mark.parametrize("name", ["a b.c", "été", "class", 'say "x"\\', "a:b", "features"])
async def test_field_names_can_contain_any_character(tmp_path, name):
    curve = Curve(field=name, knots=(0, 1), values=(0, 3))
    field = NumberField(name=name, training_range=(0, 1))
    store = Store(tmp_path / "models")
    store.save(
        build_artifact(build_small_model(fields=(field,), curves=(curve,), pairs=(), bands=()))
    )
    async with open_client(store) as client:
        body = json.dumps({"features": {name: 1}})
        assert (await client.post("/v1/score", content=body, headers=JSON)).json()["score"][
            "pd"
        ] == 0.5
        table = await client.post("/v1/score/table", json={"columns": {name: [1]}})
        assert table.json()["columns"]["pd"] == [0.5]
        assert get_errors(await client.post("/v1/score", json={"features": None}))
        spec = (await client.get("/openapi.json")).json()
        assert spec["components"]["schemas"]["Features"]["required"] == [name]


def set_result(scored, future):
    future.set_result(scored)


async def test_exception_in_a_decoder_or_handler_fails_only_its_request(store):
    models = create_app(ServiceSettings(store=store.path)).state.runtime.models
    body = json.dumps({"features": APPLICATION}).encode()
    futures = [
        models.score_single(ScoreRequest, body, "web", handle)
        for body, handle in ((None, set_result), (body, None), (body, set_result))
    ]
    results = await asyncio.gather(*futures, return_exceptions=True)
    assert [isinstance(result, TypeError) for result in results] == [True, True, False]
    assert results[2].result.score


async def test_cancelled_request_does_not_affect_its_micro_batch(store):
    models = create_app(ServiceSettings(store=store.path)).state.runtime.models
    rows = generate_applications(3)
    cancelled, *others = [
        models.score_single(ScoreRequest, json.dumps({"features": row}).encode(), "web", set_result)
        for row in rows
    ]
    cancelled.cancel()
    scorer = store.load().scorer
    expected = scorer.score(scorer.encode(rows[1:])).pd.tolist()
    assert [(await future).result.score.pd for future in others] == expected


async def test_scoring_exception_returns_500_to_all_pending_requests(client, monkeypatch):
    monkeypatch.setattr(Scorer, "score", None)
    requests = [client.post("/v1/score", json={"features": APPLICATION}) for _ in range(3)]
    assert [response.status_code for response in await asyncio.gather(*requests)] == [500] * 3


async def test_status_titles_are_independent_of_python_version(client):
    responses = [await client.post("/v1/score", json=body) for body in ({}, "x" * 2**20)]
    titles = [response.json()["title"] for response in responses]
    assert titles == ["Unprocessable Entity", "Request Entity Too Large"]
