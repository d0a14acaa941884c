"""Calls pdscore through a client from openapi-python-client, and prints the responses."""

import json
import os
from pathlib import Path

from pdscore_client import AuthenticatedClient, models
from pdscore_client.api.decisions import decide, decide_batch, get_decision
from pdscore_client.api.monitoring import get_monitoring, report_outcomes
from pdscore_client.api.scores import score, score_batch, score_table
from pdscore_client.api.service import get_model

inputs = json.loads(Path("applications.json").read_bytes())
valid, nulls, bad = (models.Features.from_dict(inputs[name]) for name in ("plain", "nulls", "bad"))
client = AuthenticatedClient(os.environ["URL"], os.environ["KEY"], raise_on_unexpected_status=True)
costs = models.CostPricing(cost_false_negative=50_000, cost_false_positive=5)
loan = models.LoanPricing(exposure=20_000, lgd=0.45, profit=1_200)
threshold = models.ThresholdPricing(threshold=1)


def request_decision(pricing, **headers):
    body = models.DecisionRequest(features=valid, pricing=pricing, application_id="A-17")
    return decide.sync(client=client, body=body, **headers)


first = request_decision(costs, idempotency_key=inputs["retry"])
report = models.OutcomeReport(
    id=first.id,
    outcome=models.OutcomeReportOutcome.PERFORMING,
    date=get_decision.sync(first.id, client=client).decided_at.date(),
)
scores = [models.ScoreRequest(features=features) for features in (valid, bad, nulls)]
decisions = [models.DecisionRequest(features=features, pricing=loan) for features in (valid, bad)]
responses = {
    "score": score.sync(
        client=client,
        body=models.ScoreRequest(features=valid, explain=True, term_structure=inputs["curves"]),
    ),
    "nulls": score.sync(client=client, body=scores[2]),
    "refused": score.sync(client=client, body=scores[1]),
    "batch": score_batch.sync(client=client, body=models.ScoreBatchRequest(applications=scores)),
    "table": score_table.sync(
        client=client, body=models.TableRequest(columns=models.Columns.from_dict(inputs["columns"]))
    ),
    "costs": first,
    "retried": request_decision(costs, idempotency_key=inputs["retry"]),
    "loan": request_decision(loan),
    "annuity": request_decision(models.AnnuityPricing(**inputs["annuity"])),
    "threshold": request_decision(threshold),
    "decisions": decide_batch.sync(
        client=client, body=models.DecisionBatchRequest(applications=decisions)
    ),
    "outcomes": report_outcomes.sync(client=client, body=models.OutcomesRequest(outcomes=[report])),
    "stored": get_decision.sync(first.id, client=client),
    "monitoring": get_monitoring.sync(client=client),
    "model": get_model.sync(client=client),
}
assert isinstance(responses["refused"], models.ProblemDetails)
print(json.dumps({name: response.to_dict() for name, response in responses.items()}))
