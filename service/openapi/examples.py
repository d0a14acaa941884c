"""The spec's examples: valid requests and their responses.

Without them a viewer or a mock server generates a PD of −1.8e308. Model-dependent examples are
computed from the version. The rest, and all of the generic spec's, were recorded from a service
with the demo model by `python -m tests.contract.regenerate`.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from importlib.resources import files
from typing import Any

import numpy as np

from pdscore.model_store import Version
from pdscore.model_store.cases import Value
from pdscore.scoring.fields import Field, NumberField, UnusedInput
from pdscore.scoring.odds import logit
from pdscore.scoring.pricing import parse_pricing
from pdscore.scoring.results import DecisionEngine
from pdscore.scoring.term_structure import TermScorer
from pdscore.service.description import describe_version
from pdscore.service.errors import (
    PROBLEM_JSON,
    ProblemError,
    build_field_error,
    build_invalid_request_error,
)
from pdscore.service.openapi.fields import Schema

DECISION_ID = "01a2d55ab8f27006785c60ca4be656f3"
APPLICATION_ID = "example-approved"

_COST_PRICING = {"cost_false_negative": 10_000, "cost_false_positive": 500}
_LOAN_PRICING = {"exposure": 20_000, "lgd": 0.45, "profit": 1_200}
_APPROVED_PD, _DECLINED_PD = 0.04, 0.25
"""The PDs that the example applications aim for, on either side of `_LOAN_PRICING`'s threshold."""
_PD_TOLERANCE = 1.5
_PARAMETERS = {"id": DECISION_ID, "application_id": APPLICATION_ID}


@dataclass
class Examples:
    """Example requests and responses, keyed by operation id and then by example name."""

    requests: dict[str, dict[str, Any]]
    answers: dict[str, dict[str, Any]]


def build_examples(
    version: Version | None, unused: Sequence[Field | UnusedInput], today: date | None
) -> Examples:
    recorded = (files("pdscore.service") / "templates" / "examples.json").read_bytes()
    examples = Examples(**json.loads(recorded))
    if version:
        today = today or datetime.fromisoformat(version.provenance.trained_at).date()
        examples.requests |= _build_requests(version, today)
        examples.answers |= _build_responses(version, examples.requests)
        description = describe_version(version, unused).model_dump(mode="json")
        examples.answers["getModel"] = {"model": description}
    return examples


def add_examples(operation: Schema, examples: Examples) -> None:
    name = operation["operationId"]
    requests = examples.requests.get(name, {})
    if requests:
        _set_examples(operation["requestBody"], requests)
    for status, response in operation["responses"].items():
        if PROBLEM_JSON in response.get("content", ()):
            _set_examples(
                response, {"error": _build_problem(int(status), response, requests).details}
            )
        elif name in examples.answers and "content" in response:
            _set_examples(response, examples.answers[name])
    if name in examples.answers:
        for parameter in operation.get("parameters", ()):
            if parameter["name"] in _PARAMETERS:
                parameter["schema"].pop("examples", None)
                parameter["example"] = _PARAMETERS[parameter["name"]]


def _set_examples(body: Schema, examples: Mapping[str, Any]) -> None:
    """Set `examples` on the first media type of `body`."""
    media_type, content = next(iter(body["content"].items()))
    example_objects = {"examples": {name: {"value": value} for name, value in examples.items()}}
    body["content"] = body["content"] | {media_type: content | example_objects}


def _build_problem(status: int, response: Schema, requests: Mapping[str, Any]) -> ProblemError:
    if status != 422 or not requests:
        return ProblemError(status, response["description"])
    request = next(iter(requests.values()))
    key = next(iter(request.get("features") or request.get("columns") or request))
    return build_invalid_request_error([build_field_error(key, "absent", "is absent")])


def _find_application(version: Version, target_pd: float) -> tuple[dict[str, Value], float]:
    """Return an application with a PD near `target_pd`, and that PD.

    It starts as the version's first case, and takes one ordinary value at a time from the others.
    """
    scorer, cases = version.scorer, version.cases
    features, pd = dict(cases[0].features), cases[0].pd
    coded = scorer.encode([case.features for case in cases])
    is_ordinary = ~np.isnan(coded)
    for index, field in enumerate(version.model.fields):
        if isinstance(field, NumberField):
            is_ordinary[index] &= ~np.isin(coded[index], field.special)
    field_indices, case_indices = np.nonzero(is_ordinary)
    current = coded[:, 0]
    for _ in range(len(features) if len(field_indices) else 0):
        if 1 / _PD_TOLERANCE < pd / target_pd < _PD_TOLERANCE:
            break
        candidates = np.repeat(current[:, None], len(field_indices), axis=1)
        candidates[field_indices, np.arange(len(field_indices))] = coded[is_ordinary]
        scores = scorer.score(candidates)
        best = np.nan_to_num(abs(scores.log_odds - logit(target_pd)), nan=np.inf).argmin()
        if np.array_equal(candidates[:, best], current, equal_nan=True):
            break
        name = scorer.names[field_indices[best]]
        features[name] = cases[case_indices[best]].features[name]
        current, pd = candidates[:, best], float(scores.pd[best])
    return features, pd


def _build_requests(version: Version, today: date) -> dict[str, dict[str, Any]]:
    (features, low_pd), (risky_features, high_pd) = (
        _find_application(version, pd) for pd in (_APPROVED_PD, _DECLINED_PD)
    )
    rows, score = [features, risky_features], {"features": features}
    # If all of a model's PDs are on one side of the threshold, the profit moves it past them.
    loss, profit = _LOAN_PRICING["exposure"] * _LOAN_PRICING["lgd"], _LOAN_PRICING["profit"]
    low_profit, high_profit = (loss * pd / max(1 - pd, 1e-9) for pd in (low_pd, high_pd))
    pricings: dict[str, Mapping[str, float]] = {
        "approved": _LOAN_PRICING | {"profit": max(profit, math.ceil(1.1 * low_profit))},
        "declined": _LOAN_PRICING | {"profit": min(profit, math.floor(0.9 * high_profit))},
        "costs": _COST_PRICING,
        "threshold": {"threshold": 0.1},
    }
    if version.model.term_structure:
        term_scorer = TermScorer(version.model)
        (term,) = term_scorer.read_terms(version.scorer.encode([features])).tolist()
        loan = {"amount": 12_000, "term_months": term if term_scorer.structure.term else 36}
        rates = {"annual_rate": 0.148, "lgd": 0.6, "discount_rate": 0.06, "cost": 150}
        pricings["annuity"] = loan | rates
    decisions = {
        name: {"application_id": f"example-{name}", **score, "pricing": pricing}
        for name, pricing in pricings.items()
    }
    decisions["declined"]["features"] = risky_features
    # An outcome must match one quote, so the batch does not repeat an application id.
    batch = [
        decisions[name] | {"application_id": f"example-batch-{name}"}
        for name in ("approved", "declined")
    ]
    outcome = {"id": APPLICATION_ID, "outcome": "performing", "date": today.isoformat()}
    scores = {"plain": score, "explained": {**score, "explain": True}}
    if version.model.term_structure:
        scores["term_structure"] = {**score, "term_structure": True}
    return {
        "score": scores,
        "scoreBatch": {"two": {"applications": [{"features": row} for row in rows]}},
        "scoreTable": {"two": {"columns": {name: [row[name] for row in rows] for name in rows[0]}}},
        "decide": decisions,
        "decideBatch": {"two": {"applications": batch}},
        "reportOutcomes": {"performing": {"outcomes": [outcome]}},
    }


def _build_responses(
    version: Version, requests: dict[str, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    engine = DecisionEngine(version.scorer)
    model = {"version": version.number, "sha256": version.sha256}

    def build_response(request: Mapping[str, Any]) -> dict[str, Any]:
        pricing = parse_pricing(request["pricing"]) if "pricing" in request else None
        coded = version.scorer.encode([request["features"]])
        flags = ["explain" in request], ["term_structure" in request]
        ((score, decision, _),) = engine.build_rows(coded, [pricing], *flags)
        if decision is None:
            return {"model": model, "score": score}
        names = {"id": DECISION_ID, "application_id": request["application_id"]}
        return {**names, "model": model, "score": score, "decision": decision}

    scores = [
        build_response(request)["score"]
        for request in requests["scoreBatch"]["two"]["applications"]
    ]
    decisions = list(map(build_response, requests["decideBatch"]["two"]["applications"]))
    columns = {
        "pd": [score["pd"] for score in scores],
        "error": [None] * len(scores),
        "warning": ["; ".join(w["message"] for w in s["warnings"]) or None for s in scores],
    }
    return {
        "score": {name: build_response(request) for name, request in requests["score"].items()},
        "scoreBatch": {"two": {"model": model, "results": [{"score": s} for s in scores]}},
        "scoreTable": {"two": {"model": model, "columns": columns}},
        "decide": {name: build_response(request) for name, request in requests["decide"].items()},
        "decideBatch": {"two": {"model": model, "results": decisions}},
    }
