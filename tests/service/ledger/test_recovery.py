"""Backup, restore and loss of a SQLite ledger, and commands that must not change it."""

import json
import os
import shutil
import signal
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.model_store import Store
from pdscore.scoring.errors import PDScoreError
from tests.models import build_artifact, build_small_model
from tests.service.ledger.helpers import post_keyed_decision
from tests.serving import open_client, run_server, wait_until

pytestmark = pytest.mark.anyio

FROZEN = Path(__file__).parents[2] / "frozen"
LEDGER = "models.ledger.sqlite"


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_command(*arguments):
    return json.loads(
        CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout
    )


def move_ledger(source, destination):
    Path(destination).mkdir(exist_ok=True)
    for path in Path(source).glob(f"{LEDGER}*"):
        path.rename(Path(destination, path.name))


@pytest.fixture
async def first_response(store):
    """Leave one decision in backup.sqlite, two in the ledger, and its live files in crash/."""
    async with open_client(store) as client:
        response = await post_keyed_decision(client, "first")
        assert run_command("backup", "--output", "backup.sqlite")["decisions"] == 1
        await post_keyed_decision(client, "second")
        Path("crash").mkdir()
        for path in Path().glob(f"{LEDGER}*"):
            shutil.copy(path, "crash")
    return response


async def assert_restored(store, first_response):
    async with open_client(store) as client:
        assert (await post_keyed_decision(client, "first")).content == first_response.content
        second = await post_keyed_decision(client, "second")
        assert "idempotent-replayed" not in second.raise_for_status().headers
    assert run_command("replay")["same"] == 2


@pytest.mark.parametrize("crashed", [False, True])
async def test_restore_keeps_the_replaced_ledger(store, first_response, crashed):
    if crashed:
        move_ledger("crash", ".")
    result = run_command("restore", "backup.sqlite")
    assert result["decisions"] == run_command("replay")["same"] == 1
    assert run_command("replay", "--ledger", result["replaced"])["same"] == 2
    assert {stat.S_IMODE(Path(name).stat().st_mode) for name in (LEDGER, "backup.sqlite")} == {
        0o600
    }
    await assert_restored(store, first_response)


@pytest.mark.parametrize("overwritten", [False, True])
async def test_stale_wal_is_rejected_until_restore(store, first_response, overwritten):
    move_ledger("crash", ".")
    Path(LEDGER).unlink()
    if overwritten:
        shutil.copy("backup.sqlite", LEDGER)
    with pytest.raises(PDScoreError, match="pdscore restore"):
        run_command("replay")
    async with open_client(store) as client:
        assert (await client.get("/readyz")).status_code == 503
    run_command("restore", "backup.sqlite")
    await assert_restored(store, first_response)


async def test_restore_replaces_a_corrupt_ledger(store, first_response):
    Path(LEDGER).write_bytes(b"x" * 8192)
    run_command("restore", "backup.sqlite")
    await assert_restored(store, first_response)


async def test_invalid_backups_and_restores_change_nothing(store, first_response):
    Path("truncated").write_bytes(Path("backup.sqlite").read_bytes()[:9000])
    Path("empty").touch()
    Store("other").save(build_artifact(build_small_model(baseline=2.0)))
    for message, *arguments in [
        ("malformed|corrupt", "restore", "truncated"),
        ("no ledger", "restore", "empty"),
        ("no backup", "restore", "missing"),
        ("ledger itself", "restore", LEDGER),
        ("another store", "restore", "backup.sqlite", "--store", "other", "--ledger", LEDGER),
        ("exists already", "backup", "--output", LEDGER),
        ("ledger's own", "backup", "--output", f"{LEDGER}-journal"),
    ]:
        with pytest.raises(PDScoreError, match=message):
            run_command(*arguments)
    assert run_command("replay")["same"] == 2


@pytest.mark.parametrize("replaced", [False, True])
async def test_running_service_rejects_moved_or_replaced_file(store, replaced):
    async with open_client(store) as client:
        first = await post_keyed_decision(client, "first")
        run_command("backup", "--output", "backup.sqlite")
        with pytest.raises(PDScoreError, match="in use"):
            run_command("restore", "backup.sqlite")
        move_ledger(".", "archive")
        if replaced:
            shutil.copy("backup.sqlite", LEDGER)
        assert (await post_keyed_decision(client, "first")).status_code == 503
        for path in ("/readyz", "/v1/monitoring", f"/v1/decisions/{first.json()['id']}"):
            assert (await client.get(path)).status_code == 503
        assert Path(LEDGER).exists() == replaced
        move_ledger("archive", ".")
        assert (await post_keyed_decision(client, "first")).content == first.content


@pytest.mark.system
def test_replacement_worker_creates_no_ledger(store):
    with run_server(store, "--workers", 2) as server:
        server.wait_for_version(1, workers=2)
        run_command("backup", "--output", "backup.sqlite")
        with pytest.raises(PDScoreError, match="in use"):
            run_command("restore", "backup.sqlite")
        move_ledger(".", "archive")
        pid = server.process.pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes():
                os.kill(int(child), signal.SIGKILL)
        wait_until(lambda: "was moved" in server.output.read_text())
        assert server.client.get("/readyz").status_code == 503
        assert not Path(LEDGER).exists()


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_read_only_commands_leave_released_ledger_unchanged(release):
    shutil.copytree(FROZEN / release / "models", "models")
    original = Path(shutil.copy(FROZEN / release / "ledger.sqlite", LEDGER)).read_bytes()
    assert run_command("purge", "--application-id", "A-1", "--dry-run")["decisions"]
    run_command("purge", "--older-than", "400", "--dry-run")
    run_command("monitor")
    run_command("backup", "--output", "backup.sqlite")
    exported = run_command("decisions", "--output", "all.csv")
    assert run_command("replay")["same"] == exported["decisions"]
    assert Path(LEDGER).read_bytes() == original

    run_command("migrate")
    with closing(sqlite3.connect(LEDGER)) as connection:
        assert connection.execute("SELECT count(*) FROM purges").fetchall() == [(0,)]
    incremental = run_command("decisions", "--output", "later.csv", "--after", exported["cursor"])
    assert incremental["decisions"] == 0
