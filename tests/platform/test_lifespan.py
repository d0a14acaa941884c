"""The app embedded in a host application, which may send it no lifespan events."""

import asyncio
import threading

import httpx
from fastapi import FastAPI

from pdscore.service import create_app
from pdscore.service.settings import ServiceSettings
from tests.models import APPLICATION, build_artifact
from tests.serving import TIMEOUT_SECONDS, wait_until

DECISION = {"features": APPLICATION, "pricing": {"threshold": 0.1}}


def create_client(app, path=""):
    return httpx.AsyncClient(
        transport=httpx.ASGITransport(app),
        base_url=f"http://localhost{path}",
        headers={"Authorization": "Bearer secret"},
    )


def test_mounted_app_decides_and_reloads_store_and_keys(store, tmp_path):
    key_file = tmp_path / "keys"
    key_file.write_text("web:secret")
    host_app = FastAPI()
    host_app.mount("/pd", create_app(ServiceSettings(store=store.location, api_keys_file=key_file)))

    async def exercise_app():
        async with asyncio.timeout(TIMEOUT_SECONDS), create_client(host_app, "/pd") as client:
            requests = [client.post("/v1/decisions", json=DECISION) for _ in range(5)]
            for response in await asyncio.gather(*requests):
                assert (await client.get(f"/v1/decisions/{response.json()['id']}")).is_success
            store.promote(store.save(build_artifact()).number)
            while (await client.get("/v1/model")).json()["version"] != 2:
                await asyncio.sleep(0.02)
            key_file.write_text("")
            while (await client.get("/v1/model")).status_code != 401:
                await asyncio.sleep(0.02)

    asyncio.run(exercise_app())


def test_requests_can_use_separate_event_loops(store):
    app = create_app(ServiceSettings(store=store.location))

    async def decide():
        async with create_client(app) as client:
            return await client.post(
                "/v1/decisions", json=DECISION, headers={"Idempotency-Key": "k"}
            )

    before = set(threading.enumerate())
    first, second = (asyncio.run(decide()).raise_for_status() for _ in range(2))
    assert first.json() == second.json()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_host_startup_and_shutdown_handlers_run(store):
    app, events = create_app(ServiceSettings(store=store.location)), []
    app.router.add_event_handler("startup", lambda: events.append("started"))
    app.router.add_event_handler("shutdown", lambda: events.append("stopped"))

    async def run_lifespan():
        async with app.router.lifespan_context(app):
            events.append("serving")

    asyncio.run(run_lifespan())
    assert events == ["started", "serving", "stopped"]
