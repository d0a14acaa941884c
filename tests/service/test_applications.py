import json
import random

import pytest

from pdscore.scoring.fields import UnusedInput
from pdscore.scoring.pricing import drop_null_keys
from pdscore.service.codecs.applications import ApplicationDecoder
from pdscore.service.codecs.documents import parse
from pdscore.service.schemas import DecisionRequest, Inputs, ScoreRequest, build_typed_schemas
from tests.models import build_small_model, generate_applications

EDGE_VALUES = [
    None,
    True,
    0,
    -0.0,
    1,
    1.0,
    "1",
    " Own",
    "",
    "a:b",
    "a\n",
    2**63,
    2**53 + 1,
    1e300,
    [],
    {},
]
EDGE_VALUES += ["x" * 5000]


@pytest.mark.parametrize("schema", [ScoreRequest, DecisionRequest])
def test_compiled_decoder_matches_pydantic(schema):
    model = build_small_model(
        unused=[UnusedInput(name=name, kind="number") for name in ("age", "new")]
    )
    decoder = ApplicationDecoder(
        build_typed_schemas(model, Inputs.from_model(model))[schema], model.fields, ["new"]
    )
    pricings = [{"threshold": 0.1}, {"exposure": 9, "lgd": 1, "profit": 2, "threshold": None}]
    accepted_count, rng = 0, random.Random(0)
    for features in generate_applications(2000):
        features |= {rng.choice(["age", "new"]): 1}
        request = {"features": features, "explain": False, "application_id": "urn:A"}
        if schema is DecisionRequest:
            request["pricing"] = dict(rng.choice(pricings))
        target = rng.choice([request, features, request.get("pricing", features)])
        key = rng.choice([*target, "other"])
        target[key] = rng.choice(EDGE_VALUES)
        if rng.random() < 0.1:
            del target[key]
        text = json.dumps(request)
        if rng.random() < 0.1:
            text = text.replace(f'"{key}":', f'"{key}": 1, "{key}":')
        body = text.encode()
        compiled, reference = decoder.decode(body), decoder.check(parse(body), body)
        compiled.missing_canary_fields, reference.missing_canary_fields = (
            list(compiled.missing_canary_fields),
            list(reference.missing_canary_fields),
        )
        decoder.validate_pricings([compiled])
        for application in (compiled, reference):
            application.pricing = application.pricing and drop_null_keys(application.pricing)
        assert compiled == reference
        accepted_count += not reference.errors
    assert 500 < accepted_count < 1500
