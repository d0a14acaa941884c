import json

import pytest

from pdscore.cli.client.differences import find_breaking_changes
from pdscore.model_store import Store
from pdscore.service.openapi import build_spec
from tests.contract.awkward import build_edge_case_model
from tests.models import build_artifact

DELETE = object()


@pytest.fixture(scope="module", params=["3.1.0", "3.0.3"])
def pinned(request, tmp_path_factory):
    version = Store(tmp_path_factory.mktemp("models")).save(build_artifact(build_edge_case_model()))
    return build_spec(version, request.param)


def edit_spec(spec, path, value):
    """Copy `spec` with `value` at `path`, which starts at `paths` or at a schema name."""
    spec = json.loads(json.dumps(spec))
    *keys, last_key = path.split("|")
    node = spec if keys[0] == "paths" else spec["components"]["schemas"]
    for key in keys:
        node = node[int(key) if isinstance(node, list) else key]
    if value is DELETE:
        del node[last_key]
    else:
        node[last_key] = value
    return spec


def list_differences(pinned, live):
    return [line.rpartition(" (")[0] for line in find_breaking_changes(pinned, live)]


@pytest.mark.parametrize(
    ("path", "value", "difference"),
    [
        ("Features|properties|âge", DELETE, "âge is no longer a field"),
        ("Features|required", ["pets"], "pets is a new field"),
        ("Features|properties|âge|type", "string", "âge changes from number to string"),
        ("Features|properties|âge|minimum", 18, "âge no longer accepts numbers below 18"),
        ("Features|properties|late|maximum", 100, "late no longer accepts 999"),
        ("Features|properties|âge|x-unit", "%", "âge changes its unit from none to %"),
        ("Features|properties|job", {"type": "string"}, "job no longer accepts null"),
        (
            "Features|properties|home|enum",
            ["OWN", "rent", "rent free"],
            "home loses the levels rent-free",
        ),
        ("Field36Level|enum", ["Москва"], "Город loses the levels Казань"),
        ("Features|properties|is new|not", {"enum": [True]}, "is new loses the levels true"),
        ("Features|not|not|properties|loan_amount", DELETE, "loan_amount is no longer a field"),
        ("ScoreRequest|required", ["features", "explain"], "explain is now required"),
        (
            "ScoreBatchRequest|properties|applications|maxItems",
            5,
            "applications takes at most 5 rows",
        ),
        (
            "LoanPricing|properties|lgd|maximum",
            0.5,
            "lgd no longer accepts numbers above 0.5 and up to 1",
        ),
        (
            "Pricing|oneOf",
            [
                {"$ref": "#/components/schemas/CostPricing"},
                {"$ref": "#/components/schemas/LoanPricing"},
                {"$ref": "#/components/schemas/AnnuityPricing"},
            ],
            "pricing no longer accepts a ThresholdPricing",
        ),
        ("ScoreResponse|properties|score", DELETE, "the response's score is gone"),
        ("ScoreResponse|required", ["model"], "the response's score may now be absent"),
        (
            "Health|properties|status|type",
            "integer",
            "the response's status changes from string to integer",
        ),
        ("Health|properties|status|nullable", True, "the response's status may now be null"),
        ("Monitoring|properties|period|enum", ["day"], "the response's period may now be day"),
        ("paths|/v1/score", DELETE, "the route is gone"),
        ("paths|/v1/decisions|post|parameters|0|required", True, "Idempotency-Key is now required"),
        ("paths|/v1/score|post|requestBody|content", {}, "application/json is no longer accepted"),
        ("paths|/metrics|get|responses|200", {}, "the response is no longer text/plain"),
    ],
)
def test_breaking_difference_is_named(pinned, path, value, difference):
    assert list_differences(pinned, edit_spec(pinned, path, value)) == [difference]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("Features|properties|âge|description", "Training saw 20 to 80."),
        ("Features|properties|âge|nullable", True),
        ("Features|properties|home|enum", DELETE),
        ("Features|properties|late|not", DELETE),
        ("ScoreRequest|properties|verbose", {"type": "boolean"}),
        ("Score|properties|percentile", {"type": "number"}),
        ("Decision|properties|action|enum", ["approve"]),
        ("paths|/v2/score", {"post": {}}),
    ],
)
def test_wider_request_or_extended_response_is_compatible(pinned, path, value):
    assert list_differences(pinned, edit_spec(pinned, path, value)) == []


def test_difference_is_listed_once_with_its_routes(pinned):
    live = edit_spec(pinned, "Features|properties|âge", DELETE)
    assert find_breaking_changes(pinned, live) == [
        "âge is no longer a field (POST /v1/score and 3 more)"
    ]
