import json
import random
import re
import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from glob import glob

import pytest

from pdscore.scoring.errors import LedgerError, SettingsError
from pdscore.service.ledger import Ledger, decisions, locate
from pdscore.service.ledger.backends import sqlite
from pdscore.service.ledger.decisions import Write
from pdscore.service.ledger.purge import purge_applications
from tests.models import APPLICATION
from tests.service.ledger.helpers import (
    build_entries,
    build_request,
    build_varied_requests,
    read_column,
)
from tests.service.ledger.load import Load
from tests.serving import run_cli, run_server

TABLES = (
    "decisions",
    "retries",
    "overrides",
    "outcomes",
    "outcome_history",
    "refusals",
    "purges",
    "purged_decisions",
    "purged_events",
)
OVERRIDE = {"action": "decline", "reason": "forged payslips", "by": "u-204"}
only_sqlite = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


def read_ledger_files(ledger):
    """Read the files in a subprocess, since closing them here would release this one's locks."""
    return subprocess.check_output(["cat", *glob(f"{ledger.location.url}*")])


def dump_ledger_bytes(ledger):
    """Return all rows of `TABLES` and, for SQLite, the contents of the files."""
    with ledger.transaction("read") as database:
        rows = repr([database.execute(f"SELECT * FROM {table}") for table in TABLES]).encode()
    return rows if ledger.location.is_postgres else rows + read_ledger_files(ledger)


@pytest.mark.system
def test_application_purge_leaves_no_trace(run, post, decide, ledger):
    marked = build_request("forget-me", APPLICATION | {"income": 76543.21})
    [first, _] = decide([marked, build_request("A-1")], key="one")
    decide(
        [build_request("forget-me", APPLICATION | {"Jane Doe": 1}), build_request("A-2")], key="two"
    )
    post("/v1/decisions", marked, key="key-of-forget-me").raise_for_status()
    post(f"/v1/decisions/{first['id']}/overrides", OVERRIDE).raise_for_status()
    report = {"id": first["id"], "outcome": "repaid", "date": "2024-01-16"}
    assert post("/v1/outcomes", {"outcomes": [report]}).json()["recorded"] == 1
    correction = report | {"outcome": "default", "correction": True}
    post("/v1/outcomes", {"outcomes": [correction]}).raise_for_status()
    assert read_column(ledger, "count(*)", "outcome_corrections") == [1]
    traces = ["forget-me", "76543.21", "Jane Doe", "forged", "2024-01-16"]

    purge = ("purge", "--application-id", "forget-me", "--application-id", "A-9", "--json")
    assert run(*purge, "--dry-run")["decisions"] == 2
    before = dump_ledger_bytes(ledger)
    assert all(trace.encode() in before for trace in traces)
    assert run(*purge).items() >= {"decisions": 2, "unknown_application_ids": ["A-9"]}.items()
    after = dump_ledger_bytes(ledger)
    assert [trace for trace in traces if trace.encode() in after] == []
    assert sorted(read_column(ledger, "application_id")) == ["A-1", "A-2"]
    assert read_column(ledger, "count(*)", "outcome_corrections") == [0]


def test_retry_after_purge_stores_nothing(run, post, decide, ledger):
    batch = [
        build_request("A-1"),
        build_request("gone"),
        build_request("invalid", {}),
        build_request("A-2", {}),
    ]
    first = decide(batch, key="many")
    post("/v1/decisions", build_request("gone"), key="one").raise_for_status()
    run("purge", "--application-id", "gone", "--application-id", "invalid")

    retained, *erased, invalid = decide(batch, key="many")
    assert (retained, invalid) == (first[0], first[3])
    assert [(result["application_id"], result["error"]["status"]) for result in erased] == [
        (None, 410)
    ] * 2
    assert post("/v1/decisions", build_request("gone"), key="one").status_code == 410
    assert read_column(ledger, "application_id") == ["A-1"]


def test_shared_id_is_purged_only_for_named_callers(run, decide, ledger):
    for caller in ("web", "broker", "branch"):
        decide([build_request("1001")], caller=caller)
    with pytest.raises(SettingsError, match=r"branch, broker, web\. Nothing is deleted"):
        run("purge", "--application-id", "1001")
    output = run("purge", "--application-id", "1001", "--caller", "wbe")
    assert "No decision of the caller wbe has the application id 1001." in output
    run("purge", "--application-id", "1001", "--caller", "web", "--caller", "branch")
    assert read_column(ledger, "caller") == ["broker"]


def test_purge_by_age_deletes_expired_rows(run, decide, ledger):
    decide([*build_varied_requests(600), {}], date(2024, 1, 31), key="old")
    decide([{}], date(2024, 1, 31), key="all refused")
    decide(build_varied_requests(2), date(2024, 2, 1))
    with pytest.raises(SettingsError, match="exactly one"):
        run("purge")
    assert run("purge", "--older-than", 36_500, "--json")["decisions"] == 0
    assert run("purge", "--before", "2024-02-01", "--json")["decisions"] == 600
    assert read_column(ledger, "caller", "retries") == read_column(ledger, "day", "refusals") == []
    assert run("purge", "--older-than", 30, "--allow-recent", "--json")["decisions"] == 2


def test_future_and_recent_cutoffs_are_rejected(run, decide, ledger):
    decide(build_varied_requests(2))
    today = datetime.now(UTC).date()
    for options, message in [
        (("--before", "2972-01-01"), "future"),
        (("--before", today + timedelta(2), "--allow-recent"), "future"),
        (("--before", today), "--allow-recent"),
        (("--older-than", 0), "--allow-recent"),
        (("--older-than", 255, "--dry-run"), "--allow-recent"),
    ]:
        with pytest.raises(SettingsError, match=message):
            run("purge", *options)
    assert len(read_column(ledger)) == 2


def test_age_counts_from_the_last_activity(run, post, decide, ledger):
    responses = decide(build_varied_requests(5), date(2015, 1, 1))
    post(f"/v1/decisions/{responses[0]['id']}/overrides", OVERRIDE).raise_for_status()
    reports = [
        {"id": "A-1", "outcome": "performing", "date": "2020-01-01"},
        {"id": "A-2", "outcome": "default", "date": "2016-01-01"},
        {"id": "A-2", "outcome": "repaid", "date": "2023-01-01"},
        {"id": "A-3", "outcome": "repaid", "date": "2019-12-31"},
    ]
    assert post("/v1/outcomes", {"outcomes": reports}).json()["errors"] == []
    for options in (["--dry-run"], []):
        assert run("purge", "--before", "2020-01-01", "--json", *options)["decisions"] == 2
    assert sorted(read_column(ledger, "application_id")) == ["A-0", "A-1", "A-2"]
    record = "criterion || ' ' || cutoff_date || ' ' || decision_count"
    assert read_column(ledger, record, "purges") == ["age 2020-01-01 2"]


def test_purge_by_decision_id_deletes_only_that_decision(run, decide, ledger):
    batch = [build_request(), build_request("A-1"), build_request("A-1")]
    ids = [response["id"] for response in decide(batch, key="batch")]
    options = [argument for id in (*ids[:2], "typo") for argument in ("--decision-id", id)]
    assert run("purge", *options, "--caller", "other", "--json")["decisions"] == 0
    result = run("purge", *options, "--json")
    assert (result["decisions"], result["unknown_decision_ids"]) == (2, ["typo"])
    assert [response["error"]["status"] for response in decide(batch, key="batch")[:2]] == [
        410,
        410,
    ]
    assert read_column(ledger) == ids[2:]


@only_sqlite
@pytest.mark.system
def test_purge_zeroes_unused_space_in_sqlite_pages(ledger):
    rng = random.Random(0)
    ids = [f"APP-{rng.getrandbits(48):012x}" for _ in range(12_000)]
    with Ledger(ledger.location) as service:
        for start in range(0, len(ids), 100):
            entries = [
                build_entries(1, application_id=id)[0]._replace(
                    request=json.dumps(id * rng.randint(1, 40)).encode()
                )
                for id in ids[start : start + 100]
            ]
            decisions.commit(service, [Write(entries)], {})
        rng.shuffle(ids)
        for purged_ids in (ids[:4000], ids[4000:8000]):
            purge_applications(ledger, purged_ids)
            decisions.commit(service, [Write(build_entries(500, application_id="APP-8"))], {})
        ids_on_disk = set(
            re.findall(r"APP-[0-9a-f]{12}", read_ledger_files(ledger).decode("latin-1"))
        )
    assert ids_on_disk.isdisjoint(ids[:8000])
    assert set(read_column(ledger, "application_id")) == {*ids[8000:], "APP-8"}
    assert read_column(ledger, "*", "pragma_integrity_check") == ["ok"]


@only_sqlite
def test_purge_fails_while_reader_holds_snapshot(run, decide, ledger, monkeypatch):
    monkeypatch.setattr(sqlite, "READER_TIMEOUT_SECONDS", 0.2)
    decide([build_request("forget-me")])
    with closing(sqlite3.connect(ledger.location.url)) as reader:
        reader.executescript("BEGIN; SELECT count(*) FROM decisions")
        with pytest.raises(LedgerError, match="Run purge again"):
            run("purge", "--application-id", "forget-me")
        decide([build_request("A-1")])
        reader.rollback()
        run("purge", "--application-id", "forget-me")
        assert b"forget-me" not in dump_ledger_bytes(ledger)


@pytest.mark.system
def test_purge_under_load_preserves_other_decisions(store):
    load, ledger = Load(), Ledger(locate(None, store.path))
    with run_server(store, "--workers", 2) as server, ledger, load.run_clients(server.url):
        for _ in range(3):
            load.wait_for_responses(300)
            purged_ids = [result["application_id"] for result in load.decisions[::3]]
            flags = [argument for id in purged_ids for argument in ("--application-id", id)]
            assert run_cli("purge", "--store", store.path, *flags).returncode == 0
            ids_on_disk = re.findall(
                r'"application_id":"([^"]+)"', read_ledger_files(ledger).decode("latin-1")
            )
            assert set(ids_on_disk).isdisjoint(purged_ids)
    assert load.statuses.keys() == {200}
    load.decisions = [
        result for result in load.decisions if result["application_id"] not in set(purged_ids)
    ]
    with ledger:
        load.assert_stored(ledger)
        assert read_column(ledger, "*", "pragma_integrity_check") == ["ok"]
