"""`pdscore canary`, `versions`, `promote`, `rollback` and `check --store`."""

import json

import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.scoring.errors import SettingsError
from tests.models import build_artifact
from tests.serving import run_server


@pytest.fixture
def run_command(empty_store):
    for _ in range(2):
        empty_store.save(build_artifact())

    def run_command(line):
        arguments = [*line.split(), "--store", empty_store.location]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run_command


def test_versions_shows_canary_lifecycle(run_command):
    assert "Version 2 is a shadow" in run_command("canary 2 --share 0")
    assert "Version 2 is the canary, for 7% of" in run_command("canary 2 --share 0.07")
    assert "2 canary 7%" in run_command("versions")
    listing = json.loads(run_command("versions --json"))
    assert (listing["champion"], listing["canary"]) == (1, {"version": 2, "share": 0.07})
    assert [change.get("share") for change in listing["history"]] == [None, 0, 0.07]

    assert json.loads(run_command("canary --stop --json"))["champion"] == 1
    assert json.loads(run_command("versions --json"))["canary"] is None
    assert "stopped the canary, version 2" in run_command("versions")
    assert run_command("promote 2") == "Version 2 is the champion.\n"
    assert run_command("rollback") == "Version 1 is the champion.\n"


@pytest.mark.parametrize("arguments", ["", "2", "--share 0.1", "2 --share 0.1 --stop", "1 --stop"])
def test_invalid_canary_arguments_change_nothing(run_command, empty_store, arguments):
    run_command("canary 2 --share 0.5")
    with pytest.raises(SettingsError):
        run_command(f"canary {arguments}")
    assert empty_store.read_deployment().share == 0.5


@pytest.mark.system
def test_check_accepts_both_storage_backends(run_command, empty_store, tmp_path):
    with run_server(empty_store, "--ledger", tmp_path / "ledger.sqlite") as server:
        assert "all 32 reference cases match" in run_command(f"check {server.url}")
