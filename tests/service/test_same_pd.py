"""An application gets a bit-identical PD through every interface."""

import asyncio

import polars as pl
import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.model_store import Store
from pdscore.service.routing import ARROW
from pdscore.training import TrainedModel, train
from pdscore.training.data.synthetic import DATE, ID, TARGET, synthetic_book
from tests.service.calling import to_columns
from tests.serving import open_client

pytestmark = pytest.mark.anyio


@pytest.mark.system
async def test_routes_cli_and_python_return_identical_pds(tmp_path):
    store = Store(tmp_path / "models")
    training_frame = synthetic_book(12_000, default_rate=0.3).frame
    assert train(training_frame, TARGET, id=ID, date=DATE).save(store).model.pairs
    model = TrainedModel.load(store)
    frame = synthetic_book(700, seed=1).frame.drop(ID, DATE, TARGET)
    rows = frame.to_dicts()
    single_pds = [model.predict_pd(row) for row in rows]

    for count in (1, 40, len(rows)):
        subset, expected = frame.head(count), single_pds[:count]
        assert model.predict_pd(subset).tolist() == expected
        assert model.decide(subset, threshold=0.3)["pd"].to_list() == expected
        assert score_with_cli(store, subset, tmp_path / str(count)) == expected
        async with open_client(store) as client:
            async for pds in score_on_all_routes(client, subset):
                assert pds == expected


def score_with_cli(store, frame, directory):
    directory.mkdir()
    frame.write_csv(directory / "in.csv")
    arguments = [
        "score",
        directory / "in.csv",
        "--output",
        directory / "out.csv",
        "--store",
        store.path,
    ]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return pl.read_csv(directory / "out.csv")["pd"].to_list()


async def score_on_all_routes(client, frame):
    async def post(path, body):
        return (await client.post(path, json=body)).json()

    rows = frame.to_dicts()
    for path, extra_keys in (("/v1/score", {}), ("/v1/decisions", {"pricing": {"threshold": 0.3}})):
        requests = [{"features": row, **extra_keys} for row in rows]
        singles = await asyncio.gather(*(post(path, request) for request in requests))
        batch = await post(f"{path}/batch", {"applications": requests})
        for results in (singles, batch["results"]):
            yield [result["score"]["pd"] for result in results]
    yield (await post("/v1/score/table", {"columns": to_columns(rows)}))["columns"]["pd"]
    stream = frame.write_ipc_stream(None).getvalue()
    response = await client.post("/v1/score/table", content=stream, headers={"Content-Type": ARROW})
    yield pl.read_ipc_stream(response.content)["pd"].to_list()
