import pytest

from pdscore.model_store import Store
from pdscore.scoring.fields import NumberField
from pdscore.scoring.model import Curve, Model
from tests.models import build_artifact

pytestmark = pytest.mark.anyio
FIELD_NAMES = [f"field_{index}" for index in range(120)]


@pytest.fixture
def store(tmp_path):
    fields = tuple(NumberField(name=name, training_range=(0, 1)) for name in FIELD_NAMES)
    curves = tuple(Curve(field=name, knots=(0, 1), values=(0, 0.01)) for name in FIELD_NAMES)
    store = Store(tmp_path / "models")
    store.save(build_artifact(Model(fields=fields, baseline=-3.0, curves=curves)))
    return store


@pytest.mark.parametrize(
    ("path", "pricing"), [("/v1/score", {}), ("/v1/decisions", {"pricing": {"threshold": 0.5}})]
)
async def test_warnings_over_limit_are_counted(client, path, pricing):
    request = {"features": dict.fromkeys(FIELD_NAMES, 50)} | pricing
    single = (await client.post(path, json=request)).json()
    batch = (await client.post(f"{path}/batch", json={"applications": [request] * 25})).json()
    scores = [result["score"] for result in (single, *batch["results"])]
    counts = [(len(score["warnings"]), score["warnings_omitted"]) for score in scores]
    assert counts == [(100, 20)] * 21 + [(1, 119)] * 5
