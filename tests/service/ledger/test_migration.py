"""Migration of the ledger that 0.1.0 wrote, in both backends."""

import json
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from pdscore.model_store import Store
from pdscore.scoring.errors import LedgerError
from pdscore.service.ledger import Ledger, locate
from pdscore.service.ledger.purge import purge_applications
from pdscore.service.ledger.replay import replay_decisions
from tests.frozen.freeze import KEYS, MATURED, send_call
from tests.postgres import execute_sql
from tests.service.ledger.helpers import read_column
from tests.serving import open_client

FROZEN = Path(__file__).parents[2] / "frozen" / "0.1.0"
STORE = Store(FROZEN / "models")
CALLS = json.loads((FROZEN / "expected.json").read_text())["calls"]
TABLES = ("ledger", "decisions", "retries", "outcome_history", "outcomes", "refusals")
POSTGRES_TYPES = {
    "number INTEGER PRIMARY KEY": "number BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "decision INTEGER": "decision BIGINT",
    "id TEXT": 'id TEXT COLLATE "C"',
    "caller TEXT NOT NULL,\n    idempotency_key TEXT": 'caller TEXT COLLATE "C" NOT NULL,\n'
    'idempotency_key TEXT COLLATE "C"',
    "BLOB": "BYTEA",
}
INTERRUPTED_MIGRATION_SCRIPT = """
import os, sys
from pdscore.service.ledger import Ledger, Location
from pdscore.service.ledger.backends.database import Database
run = Database.run_script
Database.run_script = lambda self, sql: (run(self, sql), "DROP TABLE" in sql and os._exit(9))
Ledger(Location(sys.argv[1])).create()
"""


def query_frozen_ledger(statement):
    path = FROZEN / "ledger.sqlite"
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
        return connection.execute(statement).fetchall()


def execute_raw_sql(location, statement):
    """Run `statement` without opening `location` as a ledger, which would migrate it."""
    if location.is_postgres:
        return execute_sql(location.url, statement)
    with closing(sqlite3.connect(location.url, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def load_into_postgres(url):
    import psycopg

    with psycopg.connect(url, client_encoding="UTF8") as connection:
        for (statement,) in query_frozen_ledger(
            "SELECT sql FROM sqlite_master WHERE sql IS NOT NULL"
        ):
            for sqlite_type, postgres_type in POSTGRES_TYPES.items():
                statement = statement.replace(sqlite_type, postgres_type)
            connection.execute(statement)
        for table in TABLES:
            with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                for row in query_frozen_ledger(f"SELECT * FROM {table}"):
                    copy.write_row(row)
        connection.execute("SELECT setval('decisions_number_seq', max(number)) FROM decisions")
        connection.execute("ANALYZE")
        connection.execute("CREATE PUBLICATION everything FOR ALL TABLES")


@pytest.fixture
def old_location(location):
    """The location of a schema 1 ledger."""
    if not location.is_postgres:
        shutil.copy(FROZEN / "ledger.sqlite", location.url)
        return location
    load_into_postgres(location.url)
    return location


@pytest.mark.anyio
async def test_retries_return_original_0_1_0_bytes(old_location):
    responses = dict(query_frozen_ledger("SELECT idempotency_key, response FROM retries"))
    async with open_client(
        STORE, keys=KEYS, ledger=old_location.url, clock=lambda: MATURED
    ) as client:
        for call in CALLS:
            assert (await send_call(client, call)).text == responses[call["key"]]
        changed = CALLS[0]["body"] | {"explain": False}
        reused = await client.post(
            "/v1/decisions", json=changed, headers={"Idempotency-Key": "one"}
        )
        assert reused.status_code == 422
        await send_call(client, CALLS[0] | {"key": "new"})
        report = {"id": "A-1", "outcome": "performing", "date": "2025-11-30", "correction": True}
        assert (await client.post("/v1/outcomes", json={"outcomes": [report]})).json()["corrected"]
    with Ledger(old_location) as ledger:
        assert (
            replay_decisions(ledger, STORE).same
            == len(query_frozen_ledger("SELECT id FROM decisions")) + 1
        )
        assert not purge_applications(ledger, ["A-5", "A-111"]).unknown_application_ids
        assert "A-111" not in str(read_column(ledger, "results", "retries"))


@pytest.mark.system
@pytest.mark.anyio
async def test_responses_without_decisions_survive_sql_ascii_migration(postgres):
    load_into_postgres(url := postgres.create_database("SQL_ASCII"))
    execute_sql(url, "DELETE FROM decisions")
    responses = dict(query_frozen_ledger("SELECT idempotency_key, response FROM retries"))
    async with open_client(STORE, keys=KEYS, ledger=url) as client:
        for call in CALLS:
            assert (await send_call(client, call)).text == responses[call["key"]]
    with Ledger(locate(url, "")) as ledger:
        purge_applications(ledger, ["A-0", "A-5"])
        stored_errors = str(read_column(ledger, "errors", "retries"))
    assert ['"A-0"' in stored_errors, '"A-5"' in stored_errors, '"A-6"' in stored_errors] == [
        False,
        False,
        True,
    ]


def test_concurrent_replicas_migrate_once(old_location):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Ledger.create, [Ledger(old_location, store=STORE) for _ in range(4)]))
    assert execute_raw_sql(old_location, "SELECT schema_version FROM ledger") == [(2,)]
    for table in TABLES:
        assert execute_raw_sql(
            old_location, f"SELECT count(*) FROM {table}"
        ) == query_frozen_ledger(f"SELECT count(*) FROM {table}")


def test_kill_or_wrong_store_leaves_ledger_unchanged(old_location, store):
    assert (
        subprocess.run(
            [sys.executable, "-c", INTERRUPTED_MIGRATION_SCRIPT, old_location.url]
        ).returncode
        == 9
    )
    with pytest.raises(LedgerError, match="another store"):
        Ledger(old_location, store=store).create()
    for table in TABLES:
        assert set(execute_raw_sql(old_location, f"SELECT * FROM {table}")) == set(
            query_frozen_ledger(f"SELECT * FROM {table}")
        )
    Ledger(old_location, store=STORE).create()


def test_migrated_schema_matches_new_schema(old_location, tmp_path, request):
    url = (
        request.getfixturevalue("postgres").create_database() if old_location.is_postgres else None
    )
    new_location = locate(url, tmp_path / "new")
    columns = "SELECT m.name, c.* FROM sqlite_master m LEFT JOIN pragma_table_info(m.name) c"
    if old_location.is_postgres:
        columns = """SELECT relname, attname, atttypid, attcollation, attstattarget
            FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
            WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'"""
    for location in (old_location, new_location):
        Ledger(location).create()
    assert set(execute_raw_sql(old_location, columns)) == set(
        execute_raw_sql(new_location, columns)
    )
    if old_location.is_postgres:
        assert "A-1" not in str(execute_raw_sql(old_location, "SELECT s::text FROM pg_stats s"))


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE ledger SET probes = probes + 1",
        "SELECT fingerprint, response FROM retries",
        "DELETE FROM retries WHERE (caller, idempotency_key) = ('loans', 'one')",
        "SELECT date, outcome FROM outcome_history ORDER BY number",
    ],
)
def test_schema_1_statements_fail_after_migration(old_location, statement):
    Ledger(old_location).create()
    with pytest.raises(Exception, match="column"):
        execute_raw_sql(old_location, statement)
