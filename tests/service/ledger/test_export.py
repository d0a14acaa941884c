import json
import time
from datetime import UTC, date, datetime
from types import SimpleNamespace

import polars as pl
import psycopg
import pytest

from pdscore.scoring.errors import SettingsError
from pdscore.scoring.fields import UnusedInput
from pdscore.service.ledger.schema import ADDED_TABLES
from tests.models import APPLICATION, build_artifact, build_small_model
from tests.postgres import execute_sql
from tests.service.ledger.helpers import build_request, build_varied_requests, read_column
from tests.service.ledger.load import Load
from tests.serving import open_client, run_server

READERS = {".parquet": pl.read_parquet, ".csv": pl.read_csv, ".jsonl": pl.read_ndjson}
OVERRIDE = {"action": "approve", "reason": '=HYPERLINK("x"),\nverified', "by": "@ann"}


@pytest.fixture
def export(run, tmp_path):
    """Return a function that runs an export and returns its rows and cursor."""

    def export(*options, suffix=".parquet"):
        path = tmp_path / f"decisions{suffix}"
        result = run("decisions", "--output", path, "--json", *options)
        rows = READERS[suffix](path).to_dicts()
        assert len(rows) == result["decisions"]
        return rows, result["cursor"]

    return export


def get_ids(rows):
    return [row["id"] for row in rows]


@pytest.mark.parametrize("suffix", READERS)
def test_row_includes_inputs_override_and_outcome(export, decide, post, suffix):
    requests = build_varied_requests(30)
    responses = decide(requests)
    post(f"/v1/decisions/{responses[1]['id']}/overrides", OVERRIDE)
    post("/v1/outcomes", {"outcomes": [{"id": "A-1", "outcome": "default", "date": "2024-01-15"}]})
    export(suffix=suffix)
    rows, _ = export(suffix=suffix)  # An export may replace an earlier one.

    assert get_ids(rows) == get_ids(responses)
    for row, request, response in zip(rows, requests, responses, strict=True):
        decision = response["decision"]
        assert (row["pd"], row["action"]) == (response["score"]["pd"], decision["action"])
        assert (
            row.items() >= (request["pricing"] | {"income": request["features"]["income"]}).items()
        )
        codes = [row[f"reason_{number}_code"] for number in (1, 2, 3, 4)]
        assert list(filter(None, codes)) == [reason["code"] for reason in decision["reasons"]]
    row, escape_prefix = rows[1], "'" * (suffix == ".csv")
    assert (row["override_reason"], row["override_by"]) == (
        escape_prefix + OVERRIDE["reason"],
        escape_prefix + "@ann",
    )
    assert json.loads(row["overrides"])[0].items() >= OVERRIDE.items()
    assert (row["final_action"], row["outcome"]) == ("approve", "default")
    assert str(row["outcome_date"]) == "2024-01-15"
    assert datetime.fromisoformat(str(row["decided_at"])) == datetime(2024, 1, 15, 12, tzinfo=UTC)


def test_unused_inputs_with_special_names_get_columns(export, decide, store):
    names = ("ID", "^a.*$", "*", 'a "b"')
    unused = tuple(UnusedInput(name=name, kind="category") for name in names)
    store.promote(store.save(build_artifact(build_small_model(unused=unused))).number)
    decide(
        [build_request(features=APPLICATION | dict(zip(names, ("x", 1, True, "é"), strict=True)))]
    )
    [row], _ = export()
    assert [row[name] for name in ("input_ID", *names[1:])] == ["x", "1", "true", "é"]


@pytest.mark.anyio
@pytest.mark.parametrize("number", ["1" + "0" * 40, "1e-99999999999999999999", "0." + "3" * 30])
async def test_extreme_numbers_round_trip(export, run, store, ledger, number):
    text = json.dumps(build_request(features=APPLICATION | {"income": "@"})).replace('"@"', number)
    async with open_client(store, ledger=ledger.location.url) as client:
        headers = {"Content-Type": "application/json", "Idempotency-Key": "k"}
        response = await client.post("/v1/decisions", content=text, headers=headers)
        stored = await client.get(f"/v1/decisions/{response.json()['id']}")
    assert float(stored.json()["features"]["income"]) == float(number)
    [row], _ = export()
    assert (row["income"], row["home"]) == (float(number), APPLICATION["home"])
    assert run("replay", "--json")["same"] == 1


def test_row_includes_raw_request_if_version_is_missing(export, decide, store):
    decide([build_request("A-1")])
    store.path.rename(store.path.with_name("elsewhere"))
    [row], _ = export()
    assert json.loads(row["request"]) == build_request("A-1")


def test_cursor_resumes_after_purge(export, run, decide):
    rows, start = export()
    assert rows == []
    first = decide(build_varied_requests(3))
    rows, cursor = export("--after", start)
    assert get_ids(rows) == get_ids(first)
    run("purge", "--application-id", "A-2")
    assert export("--after", cursor)[0] == []
    second = decide(build_varied_requests(2), date(2024, 2, 1), caller="web")
    assert get_ids(export("--after", cursor)[0]) == get_ids(second)
    assert (
        get_ids(export("--since", "2024-02-01")[0])
        == get_ids(export("--caller", "web")[0])
        == get_ids(second)
    )
    for invalid_cursor in ("17", "0" + cursor, cursor.replace("-3-", "-99-")):
        with pytest.raises(SettingsError, match="cursor"):
            export("--after", invalid_cursor)


def test_updates_include_changed_decisions(export, decide, post):
    responses = decide(build_varied_requests(4))
    post(f"/v1/decisions/{responses[0]['id']}/overrides", OVERRIDE)
    _, cursor = export()
    post(f"/v1/decisions/{responses[1]['id']}/overrides", OVERRIDE)
    post("/v1/outcomes", {"outcomes": [{"id": "A-3", "outcome": "repaid", "date": "2024-01-15"}]})
    new = decide([build_request()])
    assert get_ids(export("--after", cursor)[0]) == get_ids(new)
    rows, cursor = export("--after", cursor, "--updates")
    assert get_ids(rows) == get_ids([responses[1], responses[3], *new])
    assert export("--after", cursor, "--updates")[0] == []


@pytest.fixture
def create_backup(ledger):
    """Copy all tables with plain SQL, and return a function that restores the copy."""

    def create_backup():
        tables = ("decisions", "overrides", "outcomes", "outcome_history", "counters")
        with ledger.transaction("read") as database:
            backup = {
                table: database.execute(f"SELECT * FROM {table}")
                for table in (*tables, *ADDED_TABLES)
            }

        def restore_backup():
            with ledger.transaction() as database:
                for table, rows in backup.items():
                    database.execute(f"DELETE FROM {table}")
                    database.insert(table, rows)
                if ledger.location.is_postgres:
                    database.execute(
                        "SELECT setval('decisions_number_seq', max(number)) FROM decisions"
                    )

        return restore_backup

    return create_backup


@pytest.mark.parametrize(
    "lost_change",
    [
        "override",
        *(
            pytest.param(name, marks=pytest.mark.system)
            for name in ("decision", "outcome", "purge")
        ),
    ],
)
def test_cursor_is_rejected_after_restore(export, run, decide, post, create_backup, lost_change):
    decision_ids = get_ids(decide(build_varied_requests(4)))

    def apply_change(index):
        id = decision_ids[index]
        if lost_change == "decision":
            decide([build_request()])
        elif lost_change == "override":
            post(f"/v1/decisions/{id}/overrides", OVERRIDE).raise_for_status()
        elif lost_change == "outcome":
            report = {"id": id, "outcome": "repaid", "date": "2024-01-15"}
            post("/v1/outcomes", {"outcomes": [report]}).raise_for_status()
        else:
            run("purge", "--decision-id", id)

    _, backup_cursor = export()
    restore_backup = create_backup()
    apply_change(0)
    _, cursor = export()
    restore_backup()
    for index in (1, 2, 3):  # The counters are behind the cursor, equal to it, and then ahead.
        with pytest.raises(SettingsError, match="Export everything again"):
            export("--after", cursor, "--updates")
        apply_change(index)
    assert len(export("--after", backup_cursor, "--updates")[0]) == 3
    run("purge", "--before", "2024-02-01")
    with pytest.raises(SettingsError, match="Export everything again"):
        export("--after", cursor, "--updates")


@pytest.mark.parametrize("suffix", READERS)
def test_updates_list_purged_decisions(export, run, decide, post, suffix):
    decision_ids = get_ids(decide(build_varied_requests(3)))
    post(f"/v1/decisions/{decision_ids[2]}/overrides", OVERRIDE).raise_for_status()
    post("/v1/outcomes", {"outcomes": [{"id": "A-2", "outcome": "repaid", "date": "2024-01-15"}]})
    _, cursor = export()
    run("purge", "--application-id", "A-2")
    rows, cursor = export("--after", cursor)  # Without --updates, the deletion remains pending.
    assert rows == []
    assert export("--after", cursor, "--updates", "--caller", "other")[0] == []
    [row], cursor = export("--after", cursor, "--updates", suffix=suffix)
    assert row["id"] == decision_ids[2]
    assert {name for name in row if row[name] is not None} == {"id", "caller", "purged_at"}
    assert export("--after", cursor, "--updates")[0] == []


def test_cursor_is_rejected_after_unrecorded_deletion(export, decide, ledger):
    decide(build_varied_requests(3))
    _, cursor = export()
    with ledger.transaction() as database:
        database.execute("DELETE FROM decisions WHERE application_id = 'A-1'")
    with pytest.raises(SettingsError, match="no record"):
        export("--after", cursor, "--updates")


def test_cursor_without_checksums_is_rejected(export):
    with pytest.raises(SettingsError, match=r"0\.2\.0.*Export everything again"):
        export("--after", "0a1b2c3d-50-0")


@pytest.mark.parametrize("suffix", READERS)
def test_export_is_readable_only_by_its_owner(export, decide, tmp_path, suffix):
    decide(build_varied_requests(1))
    export(suffix=suffix)
    assert (tmp_path / f"decisions{suffix}").stat().st_mode & 0o777 == 0o600


def test_read_only_commands_do_not_create_added_tables(export, run, decide, ledger):
    decide(build_varied_requests(2))
    with ledger.transaction() as database:
        for table in ADDED_TABLES:
            database.execute(f"DROP TABLE {table}")
    _, cursor = export()
    assert export("--after", cursor, "--updates")[0] == []
    assert run("replay", "--json")["same"] == 2
    assert run("purge", "--before", "2024-02-01", "--dry-run", "--json")["decisions"] == 2
    with ledger.transaction("read") as database:
        assert not any(map(database.has_table, ADDED_TABLES))
    run("purge", "--application-id", "A-1")
    assert len(export("--after", cursor, "--updates")[0]) == 1


def test_export_does_not_overwrite_other_files(run, ledger, tmp_path):
    (path := tmp_path / "loans.csv").write_text("id,income\n1,2\n")
    with pytest.raises(SettingsError, match="will not be replaced"):
        run("decisions", "--output", path)


@pytest.mark.system
def test_incremental_exports_under_load_match_ledger(export, store, ledger):
    if ledger.location.is_postgres:  # Slow commits end in another order than they began.
        with ledger.transaction() as database:
            database.execute(
                """CREATE FUNCTION add_delay() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN PERFORM pg_sleep(random() / 20); RETURN NULL; END';
                CREATE TRIGGER add_delay AFTER INSERT ON decisions EXECUTE FUNCTION add_delay()"""
            )
    load, options = Load(), ("--ledger", ledger.location.url)
    exported, cursor = export()
    with run_server(store, *options) as first, run_server(store, *options) as second:
        with load.run_clients(first.url, second.url):
            for _ in range(40):
                load.wait_for_responses(5)
                rows, cursor = export("--after", cursor)
                exported += rows
        exported += export("--after", cursor)[0]
    assert (
        sorted(get_ids(exported)) == sorted(read_column(ledger)) == sorted(get_ids(load.decisions))
    )


@pytest.mark.system
@pytest.mark.parametrize("location", ["postgres"], indirect=True)
def test_export_waits_for_out_of_order_commit(export, decide, ledger, monkeypatch):
    decide(build_varied_requests(1))
    _, cursor = export()
    columns = "decided_at, caller, version, sha256, pd, approved, coded, request, answer"
    insert_sql = (
        f"INSERT INTO decisions (id, {columns}) SELECT %s, {columns} FROM decisions LIMIT 1"
    )
    with psycopg.connect(ledger.location.url) as slow_connection:
        slow_connection.execute(insert_sql, ["slow"])
        execute_sql(ledger.location.url, insert_sql % "'quick'")
        clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: slow_connection.commit())
        monkeypatch.setattr("pdscore.service.ledger.backends.postgres.time", clock)
        assert get_ids(export("--after", cursor)[0]) == ["slow", "quick"]
