"""The store's tests run against a directory and, as system tests, against a bucket."""

import pytest

from pdscore.model_store import Store
from tests.minio import start_minio


@pytest.fixture(scope="module")
def minio():
    with start_minio() as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """An empty store in a bucket."""
    minio.use(monkeypatch)
    return Store(minio.create_store_url())


@pytest.fixture(params=["directory", pytest.param("bucket", marks=pytest.mark.system)])
def empty_store(request, tmp_path):
    """An empty store of either kind."""
    is_directory = request.param == "directory"
    return Store(tmp_path / "models") if is_directory else request.getfixturevalue("bucket")
