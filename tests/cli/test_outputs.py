"""Every command writes its output atomically, and replaces only a file of the same kind."""

import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.scoring.errors import SettingsError
from pdscore.training import synthetic_book, train
from tests.serving import run_server, wait_until

REPLACING = {
    "score.csv": "score loans.csv --output",
    "score.parquet": "score loans.csv --output",
    "terms.csv": "export --format csv --output",
    "model.joblib": "export --format joblib --output",
    "query.sql": "export --format sql --dialect duckdb --table loans --output",
    "scorecard.xlsx": "export --format scorecard --output",
    "report.html": "report --output",
    "monitor.html": "monitor --output",
    "openapi.json": "openapi --output",
    "decisions.csv": "decisions --output",
    "decisions.parquet": "decisions --output",
    "decisions.jsonl": "decisions --output",
}
COMMANDS = REPLACING | {
    "config.toml": "init loans.csv --target defaulted --output",
    "demo.csv": "demo --data",
}
PDSCORE = [sys.executable, "-B", "-m", "pdscore.cli"]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """A directory with loans, a store, and a ledger that contains one decision."""
    directory = tmp_path_factory.mktemp("lender")
    loans = synthetic_book(2_000, fields=4).frame
    loans.write_csv(directory / "loans.csv")
    model = train(loans, "defaulted", pairs=0)
    model.save(directory / "models", force="a test")
    features = loans.select(field.name for field in model.fields).row(0, named=True)
    with run_server(directory / "models") as server:
        request = {"features": features, "pricing": {"threshold": 0.1}}
        assert server.client.post("/v1/decisions", json=request).is_success
    return directory


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "lender"))


def run(name, output):
    return CliRunner().invoke(app, [*COMMANDS[name].split(), str(output)], catch_exceptions=False)


def snapshot_files():
    """Snapshot all files except the ledger and its sidecar files, which change when opened."""
    paths = (path for path in Path().rglob("*") if ".sqlite" not in path.name)
    return {path: path.is_file() and path.read_bytes() for path in paths}


@pytest.mark.parametrize("name", COMMANDS)
def test_inputs_ledger_and_unrelated_files_are_not_replaced(name):
    suffix = Path(name).suffix
    os.symlink("loans.csv", f"link{suffix}")
    shutil.copy("loans.csv", f"other{suffix}")
    shutil.copy("models.ledger.sqlite", f"ledger{suffix}")
    pl.read_csv("loans.csv").write_parquet("loans.parquet")
    os.mkdir(f"folder{suffix}")
    before = snapshot_files()
    outputs = [f"{stem}{suffix}" for stem in ("link", "other", "ledger", "folder", "models/1/new")]
    outputs += ["loans.csv", "loans.parquet", "models.ledger.sqlite", "models/1/model.json"]
    for output in outputs:
        with pytest.raises(SettingsError):
            run(name, output)
    assert snapshot_files() == before
    assert Path("models.ledger.sqlite").read_bytes().startswith(b"SQLite format 3")


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.system] * x.endswith(".html")) for x in REPLACING],
)
def test_previous_output_is_replaced_and_stays_private(name):
    before = snapshot_files()
    assert run(name, name).exit_code == 0
    os.chmod(name, 0o600)
    previous_stat = os.stat(name)
    assert run(name, name).exit_code == 0
    assert (os.stat(name).st_ino != previous_stat.st_ino, os.stat(name).st_mode & 0o777) == (
        True,
        0o600,
    )
    assert snapshot_files().keys() - before.keys() == {Path(name)}


def test_scores_do_not_overwrite_their_input():
    keep = [argument for name in pl.read_csv("loans.csv").columns for argument in ("--keep", name)]
    CliRunner().invoke(app, ["score", "loans.csv", "-o", "scored.csv", *keep])
    with pytest.raises(SettingsError, match="would overwrite the input"):
        CliRunner().invoke(app, ["score", "scored.csv", "-o", "scored.csv"], catch_exceptions=False)


@pytest.mark.system
@pytest.mark.parametrize("name", COMMANDS)
def test_failed_write_leaves_files_unchanged(name):
    """A file size limit simulates a full disk."""
    run(name, name)
    limit = os.path.getsize(name) // 2
    if name not in REPLACING:
        os.remove(name)
    before = snapshot_files()
    with closing(sqlite3.connect("models.ledger.sqlite")) as ledger:
        ledger.execute("PRAGMA schema_version")  # Create sidecar files before the limit applies.
        result = subprocess.run(
            [*PDSCORE, *COMMANDS[name].split(), name],
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    assert "Cannot write" in result.stderr
    assert snapshot_files() == before


@pytest.mark.system
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "out"])
def test_interrupted_command_leaves_no_file(signal_number, output):
    os.mkdir("book")
    pl.concat([pl.read_csv("loans.csv")] * 100).write_parquet("book/0.parquet")
    for number in range(1, 500):  # Far more than is scored before the signal.
        os.link("book/0.parquet", f"book/{number}.parquet")
    before = set(os.listdir())

    def has_written():
        partials = Path().glob(".*.partial")
        return any(any(x.glob("*.parquet")) if x.is_dir() else x.stat().st_size for x in partials)

    with subprocess.Popen(
        [*PDSCORE, "score", "book", "--output", output, "--explain"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as scoring:
        try:
            wait_until(has_written)
            scoring.send_signal(signal_number)
            errors = scoring.communicate(timeout=60)[1]
        finally:
            scoring.kill()
    assert (scoring.returncode, "Traceback" in errors) == (128 + signal_number, False), errors
    assert set(os.listdir()) == before
