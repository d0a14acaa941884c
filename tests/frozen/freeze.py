"""Freezes a store and a ledger as this release writes them: `python -m tests.frozen.freeze`.

Run it when a stored format changes. The directories of earlier releases stay as they are.
"""

import asyncio
import json
import os
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import polars as pl
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.model_store import Store
from pdscore.training import train
from pdscore.training.data.synthetic import TARGET, synthetic_book
from tests.serving import open_client

KEYS = {"loans": "secret"}
DECISION_TIME = datetime(2025, 3, 3, tzinfo=UTC).timestamp()
MATURED = datetime(2026, 6, 1, tzinfo=UTC).timestamp()

PRICINGS = (
    {"threshold": 0.6},
    {"cost_false_negative": 1_000, "cost_false_positive": 500},
    {"exposure": 12_000, "lgd": 0.6, "profit": 900},
)
FIELDS = {
    "bureau_score": {"direction": "decreasing", "minimum": 300, "reason_code": "B1"},
    "months_since_late": {"special": [-9]},
}
CONSTRAINTS = {
    "utilisation": {"curve": "linear", "floor": 0.1},
    "income": {"knots": [30_000], "cap": 90_000, "rationale": "Credit committee"},
    "home": {"points": {"own": 0, "rent": -10}},
}
CHAMPION_FIELDS = ["bureau_score", "utilisation", "term_months", "months_since_late", "purpose"]
"""The champion's fields. Its dataset has one more column, which becomes an unused input."""
CANARY_FIELD = "income"
OVERRIDE = {"action": "decline", "reason": "Payslips do not match", "by": "u-204"}


def generate_loans(row_count, seed):
    is_rare, is_missing = pl.int_range(row_count) % 4_000 == 7, pl.int_range(row_count) % 25 == 3
    return synthetic_book(row_count, seed=seed, default_rate=0.25).frame.select(
        pl.when(~is_missing).then("bureau_score"),
        "utilisation",
        "term_months",
        "enquiries",
        "income",
        pl.col("months_since_late").fill_null(-9),
        pl.when(~is_rare).then("purpose").otherwise(pl.lit("boat")),
        TARGET,
    )


async def freeze(directory):
    os.environ["LOGNAME"] = "modeller"  # The store's history names its user.
    store = Store(directory / "models")
    settings = {"fields": FIELDS, "pairs": 2, "horizon_months": 12, "shapes": "free"}
    champion_loans = generate_loans(30_000, 0).drop(CANARY_FIELD)
    train(
        champion_loans, TARGET, include=CHAMPION_FIELDS, max_fields=len(CHAMPION_FIELDS), **settings
    ).save(store)
    train(generate_loans(30_000, 0), TARGET, include=[CANARY_FIELD], **settings).save(store)
    loans = generate_loans(112, 1)
    requests = [
        {"application_id": f"A-{number}", "features": row, "pricing": PRICINGS[number % 3]}
        for number, row in enumerate(loans.drop(TARGET, CANARY_FIELD).to_dicts())
    ]
    requests[0]["explain"] = True
    requests[1]["features"]["purpose"] = "wedding"
    requests[-1]["features"]["bureau_score"] = 0
    calls = [
        {"path": "/v1/decisions", "key": "one", "body": requests[0]},
        {"path": "/v1/decisions/batch", "key": "many", "body": {"applications": requests[1:]}},
    ]
    with_income = [
        {"application_id": f"B-{number}", "features": row, "pricing": PRICINGS[0]}
        for number, row in enumerate(generate_loans(12, 2).drop(TARGET).to_dicts())
    ]
    calls.append({"path": calls[1]["path"], "key": "canary", "body": {"applications": with_income}})
    outcomes = [
        {
            "id": f"A-{number}",
            "outcome": "default" if is_default else "repaid",
            "date": "2025-11-30",
        }
        for number, is_default in enumerate(loans[TARGET])
    ]
    correction = outcomes[0] | {"outcome": "not_taken", "correction": True}

    store.start_canary(2, 0.5, allow_breaking=True)
    ledger = str(directory / "ledger.sqlite")
    async with open_client(store, keys=KEYS, ledger=ledger, clock=lambda: DECISION_TIME) as client:
        for call in calls:
            call["pds"] = get_pds_by_id(await send_call(client, call))
        for request in (requests[2], requests[-1]):  # A second quote, and an invalid one.
            await client.post("/v1/decisions", json=request)
    async with open_client(store, keys=KEYS, ledger=ledger, clock=lambda: MATURED) as client:
        for reports in (outcomes, [correction]):
            (await client.post("/v1/outcomes", json={"outcomes": reports})).raise_for_status()
        path = f"/v1/decisions/{next(iter(calls[0]['pds']))}"
        (await client.post(f"{path}/overrides", json=OVERRIDE)).raise_for_status()
        first = (await client.get(path)).json()
        counts = extract_metrics((await client.get("/v1/monitoring")).json())
    decision_count = sum(len(call["pds"]) for call in calls) + 1
    assert counts["decisions"] < decision_count, "the canary must have served some decisions"
    assert store.load().model.unused
    expected = {"calls": calls, "first": first, "monitoring": counts, "decisions": decision_count}
    (directory / "expected.json").write_text(json.dumps(expected) + "\n")


async def freeze_term_structure(directory):
    """Freeze a constrained model with a term structure, its priced loans, and a purge."""
    store, ledger = Store(directory / "models"), str(directory / "ledger.sqlite")
    names = ["bureau_score", "utilisation", "income", "home", "term_months"]
    loans = synthetic_book(8_000, durations=True).frame.select(*names, "status", "months_observed")
    labels = {"bad": "default", "prepaid": "prepaid", "good": ["open", "matured"]}
    settings = {"duration": "months_observed", "term": "term_months", "fields": CONSTRAINTS}
    train(loans, "status", **labels, **settings, pairs=0).save(store)
    terms = {"amount": 12_000, "annual_rate": 0.12, "lgd": 0.6, "discount_rate": 0.06}
    requests = [
        {
            "application_id": f"A-{number}",
            "features": row,
            "pricing": terms | {"term_months": row["term_months"]},
            "term_structure": number < 3,
        }
        for number, row in enumerate(loans[:30].select(names).to_dicts())
    ]
    call = {"path": "/v1/decisions/batch", "key": "loans", "body": {"applications": requests[:-1]}}
    async with open_client(store, keys=KEYS, ledger=ledger, clock=lambda: DECISION_TIME) as client:
        call["response"] = (await send_call(client, call)).json()
        purged_id = (await client.post("/v1/decisions", json=requests[-1])).json()["id"]
    options = ["--decision-id", purged_id, "--store", store.location, "--ledger", ledger]
    assert CliRunner().invoke(app, ["purge", *options]).exit_code == 0
    assert len({result["decision"]["action"] for result in call["response"]["results"]}) == 2
    (directory / "expected.json").write_text(json.dumps(call) + "\n")


async def send_call(client, call):
    headers = {"Idempotency-Key": call["key"]}
    return (await client.post(call["path"], json=call["body"], headers=headers)).raise_for_status()


def get_pds_by_id(response):
    body = response.json()
    return {item["id"]: item["score"]["pd"] for item in body.get("results", [body]) if "id" in item}


def extract_metrics(monitoring):
    [period] = next(item for item in monitoring["versions"] if item["version"] == 1)["periods"]
    return {
        **{name: period[name] for name in ("decisions", "applications", "refused", "mean_pd")},
        **{name: period["backtest"]["overall"][name] for name in ("loans", "defaults")},
        **{item["field"]: item["stability"]["psi"] for item in period["drift"]["fields"]},
    }


if __name__ == "__main__":
    release = Path(__file__).with_name(version("pdscore"))
    release.mkdir()
    asyncio.run(freeze(release))
    asyncio.run(freeze_term_structure(release / "term-structure"))
