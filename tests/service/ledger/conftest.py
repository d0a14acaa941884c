import asyncio
import json
from datetime import date

import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.service.ledger import Ledger, locate
from tests.lender import Clock
from tests.postgres import execute_sql, start_postgres
from tests.serving import open_client


@pytest.fixture(scope="session")
def postgres():
    with start_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.system)])
def location(request, tmp_path):
    """The location for a new ledger, in each backend."""
    if request.param == "sqlite":
        return locate(None, tmp_path / "models")
    url = request.getfixturevalue("postgres").url()  # Faster than creating a database.
    execute_sql(url, "DROP PUBLICATION IF EXISTS everything; DROP SCHEMA public CASCADE")
    execute_sql(url, "CREATE SCHEMA public")
    return locate(url, tmp_path / "models")


@pytest.fixture
def ledger(location):
    with Ledger(location, create=True) as ledger:
        ledger.create()
        yield ledger


@pytest.fixture
def run(store, ledger):
    def run(*arguments, exit_code=0):
        options = ["--store", str(store.path), "--ledger", ledger.location.url]
        result = CliRunner().invoke(app, [*map(str, arguments), *options], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


@pytest.fixture
def post(store, ledger):
    """Send one request to a service that is started for it."""

    async def post(path, body, day, key, caller):
        keys = {caller: "s" * 32} if caller else None
        settings = {"keys": keys, "clock": Clock(day), "ledger": ledger.location.url}
        async with open_client(store, **settings) as client:
            return await client.post(
                path, json=body, headers={"Idempotency-Key": key} if key else {}
            )

    def run(path, body, day=date(2024, 1, 15), key=None, caller=None):
        return asyncio.run(post(path, body, day, key, caller))

    return run


@pytest.fixture
def decide(post):
    def decide(requests, *arguments, **options):
        response = post("/v1/decisions/batch", {"applications": requests}, *arguments, **options)
        return response.raise_for_status().json()["results"]

    return decide


@pytest.fixture
def anyio_backend():
    return "asyncio"
