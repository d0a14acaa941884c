"""Writes the specs in `openapi/`. With --examples, it first records the examples that they show.

Run it as `python -m tests.contract.regenerate` after any change to a route or a schema.
"""

import asyncio
import json
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pdscore.model_store import Store
from pdscore.service.openapi import build_spec
from pdscore.service.openapi.examples import APPLICATION_ID, DECISION_ID, build_examples
from pdscore.training import train
from pdscore.training.data import synthetic
from tests.contract.programs import ROOT
from tests.serving import METRICS_KEY, METRICS_SECRET, open_client

SPECS = {"3.1.0": "pdscore-3.1.json", "3.0.3": "pdscore-3.0.3.json"}
OVERRIDE = {
    "action": "decline",
    "reason": "The income could not be verified",
    "by": "underwriter-7",
}
LOAN_COUNT = 3_000


def write_json(path, document):
    path.write_text(json.dumps(document, indent=2) + "\n")


async def record_examples(store):
    """Record responses for one month of demo decisions, monitored 420 days later."""
    dataset = synthetic.synthetic_book().frame
    settings = {"id": synthetic.ID, "date": synthetic.DATE, "horizon_months": 12, "max_fields": 3}
    model = train(
        synthetic.synthetic_book(durations=True).frame,
        synthetic.STATUS,
        bad="default",
        prepaid="prepaid",
        duration=synthetic.DURATION,
        term=synthetic.TERM,
        exclude=synthetic.INTEREST_RATE,
        **settings,
    )
    version = model.save(store, force="for the examples")
    now = datetime(2026, 1, 15, 9, 30, tzinfo=UTC)
    examples = build_examples(version, version.model.unused, now.date())
    requests, responses = examples.requests, examples.answers

    async with open_client(
        store, keys={"loans": "x"} | METRICS_KEY, clock=lambda: now.timestamp()
    ) as client:

        async def send_request(path, body=None):
            response = await (client.post(path, json=body) if body else client.get(path))
            return response.raise_for_status().json()

        async def record_response(operation, path, body=None):
            text = json.dumps(await send_request(path, body))
            responses[operation] = {"answer": json.loads(text.replace(id, DECISION_ID))}

        id = (await send_request("/v1/decisions", requests["decide"]["approved"]))["id"]
        await record_response(
            "reportOutcomes", "/v1/outcomes", requests["reportOutcomes"]["performing"]
        )
        await record_response("getDecision", f"/v1/decisions/{id}")
        await record_response("listDecisions", f"/v1/decisions?application_id={APPLICATION_ID}")
        requests["overrideDecision"] = {"decline": OVERRIDE}
        await record_response("overrideDecision", f"/v1/decisions/{id}/overrides", OVERRIDE)
        loans = dataset.tail(LOAN_COUNT)
        rows = [
            {"features": features, "pricing": {"threshold": 0.2}}
            for features in loans.select(version.scorer.names).to_dicts()
        ]
        decided = (await send_request("/v1/decisions/batch", {"applications": rows}))["results"]
        now += timedelta(days=420)
        outcomes = [
            {
                "id": result["id"],
                "outcome": "default" if defaulted else "repaid",
                "date": "2026-12-31",
            }
            for result, defaulted in zip(decided, loans[synthetic.TARGET], strict=True)
            if "id" in result and result["decision"]["action"] == "approve"
        ]
        await send_request("/v1/outcomes", {"outcomes": outcomes})
        await record_response("getMonitoring", "/v1/monitoring")
        await record_response("getHealth", "/healthz")
        await record_response("getReadiness", "/readyz")
        lines = (
            await client.get("/metrics", headers={"Authorization": f"Bearer {METRICS_SECRET}"})
        ).text.splitlines(keepends=True)
    responses["getMetrics"] = {
        "answer": "".join(x for x in lines if "pdscore_decisions_total" in x)
    }
    outline = {"openapi": "3.1.0", "info": {"title": "pdscore"}, "paths": {}}
    responses["getSpec"] = responses["getGenericSpec"] = {"outline": outline}
    write_json(
        ROOT / "service/templates/examples.json", {"requests": requests, "answers": responses}
    )


if __name__ == "__main__":
    if "--examples" in sys.argv:
        with tempfile.TemporaryDirectory() as directory:
            asyncio.run(record_examples(Store(Path(directory) / "models")))
    for openapi, name in SPECS.items():
        write_json(ROOT / "openapi" / name, build_spec(None, openapi))
