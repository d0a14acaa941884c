"""Restores, promotions, outages and restricted roles on PostgreSQL."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.models import APPLICATION
from tests.postgres import PASSWORD, execute_sql, start_postgres
from tests.service.ledger.helpers import post_keyed_decision
from tests.service.ledger.test_migration import FROZEN, load_into_postgres
from tests.serving import open_client, run_cli, run_server, wait_until

pytestmark = [pytest.mark.system, pytest.mark.anyio]

NUMBERS = "SELECT number FROM decisions ORDER BY number"


async def store_decisions(store, url, *keys):
    async with open_client(store, ledger=url) as client:
        return [(await post_keyed_decision(client, key)).raise_for_status().json() for key in keys]


def create_service_role(url, role):
    """Return the URL of a new role that may change rows, but owns nothing."""
    execute_sql(url, f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    execute_sql(url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    execute_sql(
        url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    )
    return url.replace("pdscore:", f"{role}:")


async def test_documented_backup_and_restore_commands_work(store, postgres, tmp_path):
    url, restored_url = postgres.create_database(), postgres.url("restored")
    manual = (Path(__file__).parents[3] / "docs" / "reference" / "recovery.md").read_text()
    blocks = re.findall(r"```console\n(.*?)```", manual, re.DOTALL)
    backup_script, restore_script = (block for block in blocks if "ledger.dump" in block)
    environment = os.environ | {"PDSCORE_LEDGER": url, "RESTORED_URL": restored_url}
    responses = []
    for key, script in [("first", backup_script), ("second", restore_script)]:
        responses += await store_decisions(store, url, key)
        subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, check=True)
    first, second = await store_decisions(store, restored_url, "first", "second")
    assert first == responses[0]
    assert second["id"] != responses[1]["id"]
    assert execute_sql(restored_url, NUMBERS) == [(1,), (2,)]


async def test_numbering_continues_on_a_promoted_logical_subscriber(store):
    with start_postgres() as publisher, start_postgres() as subscriber:
        execute_sql(publisher.url(), "ALTER SYSTEM SET wal_level = logical")
        publisher.stop()
        publisher.start()
        url = publisher.url().replace("/postgres", f",127.0.0.1:{subscriber.port}/postgres")
        async with open_client(store, ledger=url) as client:
            responses = [await post_keyed_decision(client, key) for key in "abc"]
            execute_sql(publisher.url(), "DELETE FROM decisions WHERE number = 1")
            definitions = subprocess.check_output(["pg_dump", "--schema-only", publisher.url()])
            subprocess.run(["psql", "-q", subscriber.url()], input=definitions, check=True)
            execute_sql(publisher.url(), "CREATE PUBLICATION ledger FOR ALL TABLES")
            source = f"CONNECTION '{publisher.url()}' PUBLICATION ledger"
            execute_sql(subscriber.url(), "ALTER SYSTEM SET wal_retrieve_retry_interval = '50ms'")
            execute_sql(subscriber.url(), "SELECT pg_reload_conf()")
            execute_sql(subscriber.url(), f"CREATE SUBSCRIPTION ledger {source}")
            pending = "SELECT 1 FROM pg_subscription_rel WHERE srsubstate NOT IN ('s', 'r')"
            wait_until(lambda: not execute_sql(subscriber.url(), pending))
            execute_sql(subscriber.url(), "DROP SUBSCRIPTION ledger")
            publisher.stop()
            assert (await post_keyed_decision(client, "d")).status_code == 200
            assert (await post_keyed_decision(client, "c")).content == responses[2].content
        assert execute_sql(subscriber.url(), NUMBERS) == [(2,), (3,), (4,)]


async def test_lagging_sequence_without_privilege_fails_readiness(store, postgres):
    await store_decisions(store, url := postgres.create_database(), *"abcdefghij")
    async with open_client(store, ledger=create_service_role(url, "numbering")) as client:
        assert (await client.get("/readyz")).status_code == 200
        execute_sql(url, "ALTER TABLE decisions ALTER number RESTART")
        assert (await client.get("/readyz")).status_code == 503
        assert (await post_keyed_decision(client, "k")).status_code == 503
        execute_sql(url, "GRANT SELECT, UPDATE ON SEQUENCE decisions_number_seq TO numbering")
        assert (await post_keyed_decision(client, "k")).status_code == 200
    assert execute_sql(url, NUMBERS)[-1] == (11,)


async def test_running_service_does_not_recreate_dropped_tables(store, postgres):
    async with open_client(store, ledger=(url := postgres.create_database())) as client:
        (await post_keyed_decision(client, "a")).raise_for_status()
        execute_sql(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        assert [(await client.get("/readyz")).status_code for _ in range(2)] == [503, 503]
    assert execute_sql(url, "SELECT to_regclass('decisions')") == [(None,)]


async def test_owner_adds_tables_for_restricted_role(store, postgres):
    await store_decisions(store, url := postgres.create_database(), "a")
    execute_sql(url, "DROP TABLE purges")
    role_url = create_service_role(url, "restricted")
    result = run_cli("serve", "--port", 0, "--store", store.path, "--ledger", role_url)
    assert result.returncode == 1
    assert "pdscore migrate" in result.stderr
    assert run_cli("migrate", "--ledger", url).returncode == 0
    assert run_cli("purge", "--application-id", "a", "--ledger", role_url).returncode == 0
    assert execute_sql(role_url, "SELECT decision_count FROM purges") == [(1,)]


def test_dry_run_rejects_schema_1_without_migrating(postgres):
    load_into_postgres(url := postgres.create_database())
    options = "--store", FROZEN / "models", "--ledger", url
    assert "pdscore migrate" in run_cli("purge", "--older-than", 400, "--dry-run", *options).stderr
    assert execute_sql(url, "SELECT schema_version FROM ledger") == [(1,)]


def test_replica_starts_while_database_is_down(store):
    with start_postgres() as postgres:
        postgres.stop()
        with run_server(store, "--ledger", postgres.url()) as server:
            client = server.client
            assert client.post("/v1/score", json={"features": APPLICATION}).status_code == 200
            assert post_keyed_decision(client, "a").status_code == 503
            assert client.get("/readyz").status_code == 503
            postgres.start()
            wait_until(lambda: client.get("/readyz").status_code == 200)
            assert post_keyed_decision(client, "a").status_code == 200
            assert PASSWORD not in server.output.read_text()
