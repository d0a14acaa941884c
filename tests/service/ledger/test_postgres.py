"""PostgreSQL as lenders run it: other encodings, a pooler, replication and a failover."""

import asyncio

import pytest

from pdscore.service.ledger import Ledger, Location
from pdscore.service.ledger.purge import purge_applications
from pdscore.service.ledger.replay import replay_decisions
from tests.models import APPLICATION
from tests.postgres import PASSWORD, execute_sql, start_postgres
from tests.service.ledger.helpers import build_request, read_column
from tests.service.ledger.load import Load
from tests.serving import open_client, run_server, wait_until

pytestmark = pytest.mark.system

OVERRIDE = {"action": "approve", "reason": "Vérifié", "by": "u-204"}


async def exercise_all_tables(store, url, name="Łódź"):
    async with open_client(store, ledger=url) as client:

        async def decide(number):
            headers = {"Idempotency-Key": f"key-{number}"}
            body = build_request(f"{name}-{number}")
            return await client.post("/v1/decisions", json=body, headers=headers)

        async def run_loan_lifecycle(number):
            first, retry = await decide(number), await decide(number)
            assert "idempotent-replayed" in retry.headers.keys() - first.headers.keys()
            assert retry.content == first.content
            path = f"/v1/decisions/{first.json()['id']}"
            (await client.post(f"{path}/overrides", json=OVERRIDE)).raise_for_status()
            day = (await client.get(path)).json()["decided_at"][:10]
            for outcome in ("performing", "default"):
                report = {"id": f"{name}-{number}", "outcome": outcome, "date": day}
                (await client.post("/v1/outcomes", json={"outcomes": [report]})).raise_for_status()
            stored = (await client.get(path)).json()
            assert (stored["application_id"], stored["outcome"]) == (f"{name}-{number}", "default")
            assert stored["overrides"][0]["reason"] == "Vérifié"
            await client.post("/v1/decisions", json=build_request(features={}))

        await asyncio.gather(*map(run_loan_lifecycle, range(20)))
    with Ledger(Location(url)) as ledger:
        ledger.create()
        assert purge_applications(ledger, [f"{name}-3"]).decisions == 1
        assert replay_decisions(ledger, store).same == len(read_column(ledger)) == 19


@pytest.mark.anyio
@pytest.mark.parametrize(("encoding", "name"), [("SQL_ASCII", "Łódź"), ("LATIN1", "Málaga")])
async def test_non_utf8_encodings_are_supported(store, postgres, encoding, name):
    await exercise_all_tables(store, postgres.create_database(encoding), name)


@pytest.mark.anyio
async def test_unencodable_text_fails_only_its_request(store, postgres):
    url, names = (
        postgres.create_database("LATIN1"),
        [f"{'LŁ'[n % 20 == 0]}-{n}" for n in range(100)],
    )
    async with open_client(store, ledger=url) as client:
        posts = (client.post("/v1/decisions", json=build_request(name)) for name in names)
        responses = await asyncio.gather(*posts)
        assert [response.status_code for response in responses] == [
            422 if "Ł" in x else 200 for x in names
        ]
        listing = await client.get("/v1/decisions", params={"application_id": "Ł-0"})
        assert listing.json()["decisions"] == []
        day = (await client.get(f"/v1/decisions/{responses[1].json()['id']}")).json()["decided_at"]
        reports = [{"id": name, "outcome": "repaid", "date": day[:10]} for name in names]
        receipt = (await client.post("/v1/outcomes", json={"outcomes": reports})).json()
        assert (receipt["recorded"], len(receipt["errors"])) == (95, 5)
    assert execute_sql(url, "SELECT count(*) FROM decisions") == [(95,)]


@pytest.mark.anyio
async def test_all_tables_support_logical_replication(store, postgres):
    url = postgres.create_database()
    execute_sql(url, "CREATE PUBLICATION everything FOR ALL TABLES")
    await exercise_all_tables(store, url)
    tables = "FROM pg_class c WHERE relnamespace = 'public'::regnamespace AND relkind = 'r'"
    keyed = "EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)"
    assert execute_sql(url, f"SELECT DISTINCT {keyed} {tables}") == [(True,)]


@pytest.mark.anyio
async def test_pgbouncer_transaction_mode_is_supported(store, postgres):
    with postgres.start_pgbouncer(postgres.create_database()) as url:
        await exercise_all_tables(store, url)
        state_sql = """SELECT name FROM pg_prepared_statements UNION SELECT name FROM pg_settings
            WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')"""
        assert [execute_sql(url, state_sql) for _ in range(4)] == [[]] * 4


@pytest.mark.anyio
async def test_analyze_stores_no_applicant_values(store, postgres):
    url = postgres.create_database()
    await exercise_all_tables(store, url, "marked")
    execute_sql(url, "ANALYZE")
    statistics = str(execute_sql(url, "SELECT s::text FROM pg_stats s WHERE schemaname = 'public'"))
    assert "decided_at" in statistics
    assert not [
        x for x in ("marked", "key-1", str(APPLICATION["income"]) + ",", "u-204") if x in statistics
    ]


def test_purge_warns_if_role_cannot_vacuum(postgres):
    url = postgres.create_database()
    Ledger(Location(url)).create()
    execute_sql(url, f"CREATE ROLE clerk LOGIN PASSWORD '{PASSWORD}'")
    execute_sql(url, "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO clerk")
    for role, expects_warning in (("pdscore", False), ("clerk", True)):
        with Ledger(Location(url.replace("pdscore:", f"{role}:"))) as ledger:
            notes = " ".join(purge_applications(ledger, ["A-1"]).notes)
        assert "VACUUM FULL decisions" in notes
        assert ("may not vacuum" in notes) == expects_warning


def test_failover_routes_decisions_to_new_primary(store):
    load = Load()
    with start_postgres() as first, start_postgres(first) as second:
        url = first.url().replace("/postgres", f",127.0.0.1:{second.port}/postgres")
        execute_sql(first.url(), "ALTER SYSTEM SET synchronous_standby_names = '*'")
        execute_sql(first.url(), "SELECT pg_reload_conf()")
        wait_until(
            lambda: execute_sql(
                first.url(), "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
            )
        )
        with run_server(store, "--ledger", url) as server:
            with load.run_clients(server.url):
                load.wait_for_responses(100)
                first.stop()
                first.demote()
                first.start()
                load.wait_for_responses(10, 503)
                second.promote()
                load.wait_for_responses(100)
            load.resend_failed(server.url)
        with Ledger(Location(second.url())) as ledger:
            load.assert_stored(ledger)
