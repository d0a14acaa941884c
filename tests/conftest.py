from pathlib import Path

import pytest

from pdscore.model_store import Store
from tests.models import build_artifact


@pytest.fixture
def store(tmp_path):
    """A store whose champion is `build_small_model`."""
    store = Store(tmp_path / "models")
    store.save(build_artifact())
    return store


@pytest.fixture(scope="session")
def public_data():
    """The directory of public data sets, which the project does not ship."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return directory
