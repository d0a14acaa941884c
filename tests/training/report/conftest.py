import pytest

from pdscore.model_store import Store
from pdscore.training import train
from tests.training.report.datasets import SETTINGS, generate_loans


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """Create loans.csv and models/, where version 1 is the champion and version 2 is weaker."""
    data_directory = tmp_path_factory.mktemp("report")
    generate_loans(0).write_csv(data_directory / "loans.csv")
    train(data_directory / "loans.csv", **SETTINGS, include=["home", "income"]).save(
        data_directory / "models"
    )
    options = {"exclude": ["bureau_score", "utilisation"], "basis": "linear"}
    train(data_directory / "loans.csv", **SETTINGS, **options).save(data_directory / "models")
    return data_directory


@pytest.fixture
def version(data_directory):
    return Store(data_directory / "models").load(1)


@pytest.fixture
def weaker_version(data_directory):
    return Store(data_directory / "models").load(2)
