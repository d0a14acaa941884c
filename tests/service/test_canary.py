import asyncio
import shutil

import pytest

from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.scoring.model import Curve
from tests.models import APPLICATION, build_artifact, build_small_model, generate_applications
from tests.service.calling import get_errors, to_columns
from tests.serving import METRICS_KEY, METRICS_SECRET, open_client

pytestmark = pytest.mark.anyio
AGE = NumberField(name="age", training_range=(18, 90))


def build_model_with_age():
    model = build_small_model()
    curve = Curve(field="age", knots=(18, 90), values=(0.5, -0.5))
    return build_small_model(fields=(AGE, *model.fields), curves=(curve, *model.curves), bands=())


def build_model_without_region():
    model = build_small_model()
    return build_small_model(fields=model.fields[:-1], curves=model.curves[:-1], bands=())


async def fetch_versions(client, requests, path="/v1/score"):
    """Post `requests` as a batch, and return the version that scored each."""
    payload = (await client.post(f"{path}/batch", json={"applications": requests})).json()
    return [result.get("model", payload["model"])["version"] for result in payload["results"]]


async def wait_until_serving(client, champion, canary=None):
    async with asyncio.timeout(60):
        while True:
            model = (await client.get("/v1/model")).json()
            if (model["version"], (model["canary"] or {}).get("version")) == (champion, canary):
                return model
            await asyncio.sleep(0.02)


@pytest.fixture
def canary(store):
    version = store.save(build_artifact(build_model_with_age()))
    store.start_canary(2, 0.3)
    return version


async def test_application_id_routes_to_same_version_on_all_routes_and_replicas(store, canary):
    rows = [
        {"application_id": f"A-{index}", "features": features | {"age": 40}}
        for index, features in enumerate(generate_applications(2000))
    ]
    priced = [
        row | {"features": APPLICATION | {"age": 25}, "pricing": {"threshold": 0.1}} for row in rows
    ]
    async with open_client(store) as first, open_client(store) as second:
        versions = await fetch_versions(first, rows)
        assert versions.count(2) / len(versions) == pytest.approx(0.3, abs=0.04)
        assert await fetch_versions(second, priced, "/v1/decisions") == versions
        singles = await asyncio.gather(*(second.post("/v1/score", json=row) for row in rows[:40]))
    for row, number, single in zip(rows, versions, singles, strict=False):
        version = store.load(number)
        features = {name: row["features"][name] for name in version.scorer.names}
        assert single.json()["model"] == {"version": number, "sha256": version.sha256}
        assert (
            single.json()["score"]["pd"]
            == version.scorer.score(version.scorer.encode([features])).pd
        )


async def test_routing_without_id_uses_normalized_features(store, canary):
    rows = [features | {"age": 40} for features in generate_applications(1000)]
    reformatted = [dict(reversed((row | {"home": row["home"].upper()}).items())) for row in rows]
    async with open_client(store) as client:
        versions = await fetch_versions(client, [{"features": row} for row in rows])
        assert await fetch_versions(client, [{"features": row} for row in reformatted]) == versions
    assert versions.count(2) / len(versions) == pytest.approx(0.3, abs=0.05)


async def test_larger_canary_fraction_is_superset_of_smaller(store, canary):
    rows = [
        {"application_id": str(index), "features": APPLICATION | {"age": 40}}
        for index in range(300)
    ]
    versions = []
    for fraction in (0, 0.2, 0.6, 1):
        store.start_canary(2, fraction)
        async with open_client(store) as client:
            versions.append(
                {
                    index
                    for index, version in enumerate(await fetch_versions(client, rows))
                    if version == 2
                }
            )
    assert set() == versions[0] < versions[1] < versions[2] < versions[3] == set(range(300))


async def test_missing_canary_field_falls_back_to_champion_and_counts_caller(store, canary):
    store.start_canary(2, 1)
    async with open_client(store, keys={"web": "a", "broker": "b"} | METRICS_KEY) as client:
        assert await fetch_versions(client, [{"features": APPLICATION | {"age": 40}}] * 2) == [2, 2]
        client.headers["Authorization"] = "Bearer b"
        assert await fetch_versions(client, [{"features": APPLICATION}] * 3) == [1, 1, 1]
        assert await fetch_versions(client, [{"features": APPLICATION | {"age": None}}]) == [1]
        metrics = (
            await client.get("/metrics", headers={"Authorization": f"Bearer {METRICS_SECRET}"})
        ).text
        (new_field,) = (await client.get("/v1/model")).json()["canary"]["new_fields"]
    missing_field_lines = [
        line for line in metrics.splitlines() if line.startswith("pdscore_canary_missing")
    ]
    assert missing_field_lines == [
        'pdscore_canary_missing_fields_total{caller="broker",field="age"} 4.0'
    ]
    assert 'pdscore_pd_count{version="1"} 4.0' in metrics
    assert 'pdscore_pd_count{version="2"} 2.0' in metrics
    assert (new_field["name"], new_field["nullable"]) == ("age", False)


async def test_canary_does_not_change_request_validation(store):
    changed_field = CategoryField(name="home", levels=("boat", "own"))
    model = build_small_model()
    store.save(
        build_artifact(
            build_small_model(fields=(model.fields[0], changed_field, *model.fields[2:]))
        )
    )
    store.start_canary(2, 1, allow_breaking=True)
    async with open_client(store) as client:
        rows = [{"features": APPLICATION | {"home": home}} for home in ("own", "rent")]
        assert await fetch_versions(client, rows) == [2, 1]
        response = await client.post("/v1/score", json={"features": APPLICATION | {"home": "boat"}})
        assert get_errors(response) == {("home", "unseen_level")}


async def test_champion_serves_tables_and_pinned_services(store, canary):
    store.start_canary(2, 1)
    features = APPLICATION | {"age": 40}
    async with open_client(store) as client, open_client(store, version=1) as pinned:
        table = await client.post("/v1/score/table", json={"columns": to_columns([features])})
        assert table.json()["model"]["version"] == 1
        assert await fetch_versions(pinned, [{"features": features}]) == [1]


async def test_field_is_accepted_once_its_version_was_deployed(client, store):
    requests = [{"features": APPLICATION | {"age": 40}}]
    store.save(build_artifact(build_model_with_age()))
    store.save(build_artifact(build_model_without_region()))
    assert get_errors(await client.post("/v1/score", json=requests[0])) == {("age", "unknown")}
    store.start_canary(2, 0)
    await wait_until_serving(client, 1, 2)
    assert await fetch_versions(client, requests) == [1]
    store.promote(3)
    model = await wait_until_serving(client, 3)
    assert {field["name"] for field in model["unused"]} == {"age", "region"}
    assert await fetch_versions(client, requests) == [3]


async def test_corrupted_canary_leaves_champion_serving(store, canary):
    shutil.rmtree(store.path / "2")
    async with open_client(store) as client:
        assert await fetch_versions(client, [{"features": APPLICATION}]) == [1]
        assert "pdscore_model_load_failures_total 1.0" in (await client.get("/metrics")).text
