import shutil
from dataclasses import dataclass

import pytest

from pdscore.model_store import Store, Version
from pdscore.training import train
from pdscore.training.data import synthetic
from tests.contract.awkward import build_edge_case_model
from tests.models import build_artifact
from tests.monthly_models import build_term_structure
from tests.serving import Server, run_server


@dataclass
class Deployment:
    version: Version
    server: Server
    key: str

    def fetch_spec(self, openapi="3.1.0"):
        return self.server.client.get("/openapi.json", params={"openapi": openapi}).json()


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    """A directory with the demo's `loans.csv` and `models`. Copy it before modifying it."""
    directory = tmp_path_factory.mktemp("demo")
    synthetic.synthetic_book().frame.write_csv(directory / "loans.csv")
    model = train(
        directory / "loans.csv",
        synthetic.TARGET,
        id=synthetic.ID,
        date=synthetic.DATE,
        horizon_months=12,
    )
    model.save(directory / "models")
    return directory


@pytest.fixture(scope="module", params=["awkward", "trained"])
def deployment(request, tmp_path_factory):
    """A live service with an API key."""
    store = Store(tmp_path_factory.mktemp(request.param) / "models")
    if request.param == "trained":
        shutil.copytree(request.getfixturevalue("demo_directory") / "models", store.path)
    else:
        structure = build_term_structure("loan amount")
        store.save(
            build_artifact(build_edge_case_model(horizon_months=12, term_structure=structure))
        )
    key = "contract-test-key"
    with run_server(store, "--no-access-log", keys={"tests": key}) as server:
        yield Deployment(store.load(), server, key)
