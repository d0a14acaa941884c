import shutil
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pdscore.model_store import Store
from pdscore.scoring.errors import LedgerError, SettingsError
from pdscore.service.ledger import Ledger, locate
from tests.models import build_artifact, build_small_model
from tests.postgres import PASSWORD
from tests.service.ledger.helpers import build_request, read_column

STORE = Path("/srv/cards")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, "/srv/cards.ledger.sqlite"),
        ("/data/l.db", "/data/l.db"),
        ("sqlite:////data/l.db", "/data/l.db"),
        ("postgresql://me:se:cret@db:5432/loans", "postgresql://me@db:5432/loans"),
        ("postgres://db:5432/loans?password=secret", "postgres://db:5432/loans"),
    ],
)
def test_location_string_omits_password(setting, expected):
    location = locate(setting, STORE)
    assert str(location) == expected
    assert "cret" not in repr(location)


@pytest.mark.parametrize(
    "setting",
    [
        "mysql://me:secret@db/loans",
        "host=db password=secret",
        "postgresql://me:se@cret@db/loans",
        "postgresql://me:se/cret@db/loans",
        ":memory:",
    ],
)
def test_invalid_setting_error_omits_password(setting):
    with pytest.raises(SettingsError) as exception_info:
        locate(setting, STORE)
    assert "cret" not in str(exception_info.value)


def test_malformed_url_error_omits_password():
    with pytest.raises(LedgerError, match="percent-encoded") as exception_info:
        Ledger(locate("postgresql://me:se%cret@127.0.0.1:1/loans", STORE)).create()
    assert "cret" not in str(exception_info.value)


@pytest.mark.system
def test_authentication_error_omits_password(postgres):
    url = postgres.create_database().replace(PASSWORD, "secret")
    with pytest.raises(LedgerError, match="password authentication failed") as exception_info:
        Ledger(locate(url, STORE)).create()
    assert "secret" not in str(exception_info.value)


def test_ledger_files_are_owner_only(tmp_path):
    with Ledger(locate(None, tmp_path / "models"), create=True) as ledger:
        assert read_column(ledger) == []
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert modes == {f"models.ledger.sqlite{suffix}": 0o600 for suffix in ("", "-wal", "-shm")}


def test_reading_does_not_create_ledger(location, tmp_path):
    with Ledger(location) as ledger, pytest.raises(LedgerError, match="no ledger"):
        read_column(ledger)
    assert not list(tmp_path.iterdir())


def test_non_database_file_is_rejected_and_unchanged(tmp_path):
    (path := tmp_path / "loans.csv").write_text("id,income\n" * 100)
    with pytest.raises(LedgerError, match="not a database"):
        Ledger(locate(str(path), STORE)).create()
    assert path.read_text() == "id,income\n" * 100


def test_newer_schema_is_rejected(ledger):
    with ledger.transaction() as database:
        database.execute("UPDATE ledger SET schema_version = 99")
    with pytest.raises(LedgerError, match=r"schema 99.*Upgrade"):
        ledger.create()


def test_old_sqlite_version_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(LedgerError, match=r"SQLite 3\.35 or later"):
        Ledger(locate(None, tmp_path / "models")).create()


def test_bucket_store_has_no_default_ledger():
    with pytest.raises(SettingsError, match="Give --ledger"):
        locate(None, "s3://bucket/cards")


def test_ledger_accepts_only_its_store_and_copies(run, post, store, ledger, tmp_path):
    first = post("/v1/decisions", build_request(), key="k").json()
    copy = Store(shutil.copytree(store.path, tmp_path / "copy"))
    Ledger(ledger.location, store=copy).create()

    shutil.rmtree(store.path)
    store.save(build_artifact(build_small_model(baseline=2.0)))
    with pytest.raises(LedgerError, match=r"another store.*pdscore adopt"):
        Ledger(ledger.location, store=store).create()
    assert post("/v1/decisions", build_request(), key="k").status_code == 503

    run("adopt")
    assert post("/v1/decisions", build_request()).json()["model"] != first["model"]
    with pytest.raises(LedgerError, match="another store"):
        Ledger(ledger.location, store=copy).create()


def test_concurrent_replicas_create_one_ledger(location):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Ledger.create, [Ledger(location) for _ in range(4)]))
    with Ledger(location) as ledger:
        assert read_column(ledger, "schema_version", "ledger") == [2]
