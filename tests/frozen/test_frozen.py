"""Files stored by each release must open in every later one, with the same PDs.

If a test fails, fix the code: lenders hold such files, and cannot regenerate them.
"""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.model_store import Store
from pdscore.model_store.cases import TOLERANCE
from pdscore.training import TrainedModel
from tests.frozen.freeze import (
    CONSTRAINTS,
    KEYS,
    MATURED,
    extract_metrics,
    get_pds_by_id,
    send_call,
)
from tests.serving import open_client

RELEASES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/expected.json"))
assert "0.1.0" in RELEASES
RELEASE_PARAMS = [
    RELEASES[0],
    *(pytest.param(release, marks=pytest.mark.system) for release in RELEASES[1:]),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=RELEASES)
def expected(request, tmp_path, monkeypatch):
    """The release's recorded responses. A copy of its files is the working directory."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def invoke_cli(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_store_loads_and_gives_same_pds(expected):
    model = TrainedModel.load()
    artifact, (score, *_, late, purpose) = model.artifact, model.fields
    assert all((artifact.model.pairs, score.direction, late.special, purpose.pooled))
    assert len(artifact.pipeline.loadings) == artifact.provenance.components
    assert [change.action for change in Store().history()] in (["promote"], ["promote", "canary"])
    batch = expected["calls"][1]
    pds = [
        model.predict_pd(application["features"])
        for application in batch["body"]["applications"][:-1]
    ]
    assert pds == pytest.approx(list(batch["pds"].values()), rel=TOLERANCE)


@pytest.mark.parametrize("expected", RELEASE_PARAMS, indirect=True)
def test_report_builds_from_stored_evidence(expected):
    invoke_cli("report", "--output", "report.html")
    assert f"{Store().load().metrics.auc:.3f}" in Path("report.html").read_text("utf-8")


def test_decisions_replay_unchanged(expected):
    audit = json.loads(invoke_cli("replay", "--ledger", "ledger.sqlite", "--json"))
    assert audit["same"] == expected.get("decisions", expected["monitoring"]["decisions"])


def test_decisions_can_be_exported_and_purged(expected):
    ledger = ("--ledger", "ledger.sqlite", "--json")
    exported = json.loads(invoke_cli("decisions", "--output", "all.parquet", *ledger))
    purged = json.loads(invoke_cli("purge", "--older-than", "0", "--allow-recent", *ledger))
    assert exported["decisions"] == purged["decisions"] >= expected["monitoring"]["decisions"]
    assert b"A-1" not in Path("ledger.sqlite").read_bytes()


def test_outcomes_load_into_unmigrated_ledger(expected):
    Path("outcomes.csv").write_text(
        f"id,outcome,date\n{expected['first']['id']},default,2026-03-01"
    )
    receipt = json.loads(
        invoke_cli("outcomes", "outcomes.csv", "--ledger", "ledger.sqlite", "--json")
    )
    assert receipt["recorded"] == 1


@pytest.mark.anyio
@pytest.mark.parametrize("expected", RELEASE_PARAMS, indirect=True)
async def test_service_resumes_from_ledger(expected):
    settings = {"keys": KEYS, "ledger": "ledger.sqlite", "clock": lambda: MATURED}
    async with open_client(Store(), **settings) as client:
        for call in expected["calls"]:
            assert get_pds_by_id(await send_call(client, call)) == call["pds"]
        first = expected["first"]
        decision = (await client.get(f"/v1/decisions/{first['id']}")).json()
        assert decision.items() >= first.items()
        assert (decision["outcome"], len(decision["outcome_history"])) == ("not_taken", 2)
        monitoring = (await client.get("/v1/monitoring")).json()
        actual, frozen = extract_metrics(monitoring), dict(expected["monitoring"])
        tolerance = 0.05 / frozen["applications"]  # Monitoring rounds the sum of PDs to 0.1.
        assert actual.pop("mean_pd") == pytest.approx(frozen.pop("mean_pd"), abs=tolerance)
        assert actual == pytest.approx(frozen)
        [new] = get_pds_by_id(
            await send_call(client, expected["calls"][0] | {"key": "new"})
        ).items()
        assert new[0] != first["id"]
        assert new[1] == pytest.approx(first["score"]["pd"], rel=TOLERANCE)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "directory", sorted(Path(__file__).parent.glob("*/term-structure")), ids=lambda x: x.parent.name
)
async def test_priced_loans_retry_replay_and_score_unchanged(directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(directory, tmp_path / "copy"))
    call = json.loads(Path("expected.json").read_text())
    results = call["response"]["results"]
    audit = json.loads(invoke_cli("replay", "--ledger", "ledger.sqlite", "--json"))
    assert audit["same"] == len(results)
    async with open_client(Store(), keys=KEYS, ledger="ledger.sqlite") as client:
        assert (await send_call(client, call)).json() == call["response"]
    model, request = TrainedModel.load(), call["body"]["applications"][0]
    score = model.score(request["features"], term_structure=True)
    for key in ("cumulative_pd", "cumulative_prepayment"):
        assert score[key] == pytest.approx(results[0]["score"][key], rel=TOLERANCE)
    assert len(model.artifact.pipeline.constraint_costs) == len(CONSTRAINTS)
