"""All interfaces give the same PD for generated models and values, in every format and dtype."""

import json
import math
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from typer.testing import CliRunner

from pdscore.cli.main import app
from pdscore.model_store import Store
from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.scoring.model import Curve, Model, Pair
from pdscore.training import TrainedModel, train
from tests.models import build_artifact
from tests.serving import open_client

pytestmark = pytest.mark.anyio

ARROW = "application/vnd.apache.arrow.stream"
REJECTED = None
NUMBERS = [None, "unknown", 0, 3, 12.5, 0.75, -9, 999.99, 50.1, -2.5, 250, "many"]
LEVELS = {
    ("own", "rent"): ["own", "rent", "boat", None, "unknown"],
    ("0.50", "0.1", "12"): [0.5, 0.1, 12, 7, None, "unknown"],
    ("01", "02", "11"): [1, 11, 5, None],
    ("false", "true"): [True, False, None],
}


def generate_model(rng, levels):
    def generate_effects(names):
        return {name: rng.gauss(0, 1) for name in names}

    def generate_options():
        return {"nullable": rng.random() < 0.7, "missing": ("Unknown",)}

    x = Curve(
        field="x", knots=(0, 5, 40), values=(-1, 0.3, 1), named=generate_effects(["-9", "999.99"])
    )
    c = Curve(field="c", named=generate_effects(levels), other=0.4, missing=-0.6)
    return Model(
        fields=(
            NumberField(
                name="x", special=(-9, 999.99), minimum=0, maximum=50.1, **generate_options()
            ),
            CategoryField(
                name="c", levels=levels, pooled=levels[: rng.random() < 0.5], **generate_options()
            ),
        ),
        baseline=-2.0,
        curves=(x.model_copy(update={"missing": 0.8}), c),
        pairs=(Pair(left=x, right=c, weight=0.3, offset=0.05),),
        unknown=rng.choice(["refuse", "average"]),
    )


def list_representations(value, is_level):
    """List the Python objects that represent `value`."""
    if value is None:
        return [None, math.nan, np.float32("nan"), Decimal("NaN"), pd.NA]
    if isinstance(value, bool):
        return [value, np.bool_(value), str(value), str(value).upper()]
    if isinstance(value, str):
        return [value, f" {value.upper()} ", np.str_(value)]
    forms = [value, float(value), Decimal(f"{value:.2f}"), np.float64(value), np.float32(value)]
    forms += [float(np.float32(value))] + [np.int16(value)] * (value == int(value))
    return forms + [f"{value:.2f}", str(value)] * is_level


def to_json(value):
    if isinstance(value, Decimal):
        return None if value.is_nan() else float(value)
    if isinstance(value, np.generic):
        value = value.item()
    return None if value is pd.NA or value != value else value


def score_in_python(model, data):
    try:
        return float(np.ravel(model.predict_pd(data))[0])
    except DataError:
        return REJECTED


async def score_over_http(client, row):
    async def post(path, body):
        response = await client.post(path, json=body)
        assert response.status_code in (200, 422), response.text
        return response.json()

    features = {name: to_json(value) for name, value in row.items()}
    single = await post("/v1/score", {"features": features})
    yield "score", single.get("score", {}).get("pd")
    batch = await post("/v1/score/batch", {"applications": [{"features": features}]})
    yield "batch", batch["results"][0].get("score", {}).get("pd")
    table = await post("/v1/score/table", {"columns": {name: [x] for name, x in features.items()}})
    yield "table", table["columns"]["pd"][0] if "columns" in table else REJECTED
    stream = to_polars_frame(row).write_ipc_stream(None).getvalue()
    response = await client.post("/v1/score/table", content=stream, headers={"Content-Type": ARROW})
    assert response.status_code in (200, 422), response.text
    yield (
        "Arrow",
        pl.read_ipc_stream(response.content)["pd"][0] if response.is_success else REJECTED,
    )


def to_polars_frame(row):
    def to_column(value):
        if isinstance(value, np.number | np.bool_):
            return np.array([value])
        return [value if isinstance(value, Decimal) and not value.is_nan() else to_json(value)]

    return pl.DataFrame({name: to_column(value) for name, value in row.items()})


def score_files(store, rows, directory):
    """Yield the PDs of `rows` scored as a CSV file and as a JSON Lines file."""
    cells = [["" if x is None else str(x) for x in row.values()] for row in rows]
    (directory / "in.csv").write_text("n,x,c\n" + "".join(f"7,{x},{c}\n" for x, c in cells))
    (directory / "in.jsonl").write_text("".join(json.dumps({"n": 7} | row) + "\n" for row in rows))
    for name in ("in.csv", "in.jsonl"):
        output = directory / f"{name}.parquet"
        arguments = ["score", directory / name, "--output", output, "--store", store.path]
        CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        yield pl.read_parquet(output)["pd"].to_list()


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.system)])
@pytest.mark.parametrize(
    "levels",
    [
        pytest.param(levels, marks=[pytest.mark.system] * (levels != ("0.50", "0.1", "12")))
        for levels in LEVELS
    ],
)
async def test_all_interfaces_give_same_pd_or_reject(levels, seed, tmp_path):
    rng, store = random.Random(f"{levels} {seed}"), Store(tmp_path / "models")
    store.save(build_artifact(generate_model(rng, levels)))
    model = TrainedModel.load(store)
    rows = [{"x": x, "c": rng.choice(LEVELS[levels])} for x in NUMBERS]
    rows += [{"x": 3, "c": level} for level in LEVELS[levels]]
    expected = [score_in_python(model, row) for row in rows]
    assert 3 < expected.count(REJECTED) + 3 < len(rows)

    for pds in score_files(store, rows, tmp_path):
        assert pds == expected
    async with open_client(store) as client:
        for row, expected_pd in zip(rows, expected, strict=True):
            variants = [row | {"x": x} for x in list_representations(row["x"], is_level=False)]
            variants += [row | {"c": c} for c in list_representations(row["c"], is_level=True)]
            for variant in rng.sample(variants, 4):
                actual = {
                    "dict": score_in_python(model, variant),
                    "pandas": score_in_python(model, pd.DataFrame([variant])),
                    "objects": score_in_python(model, pd.DataFrame([variant] * 99, dtype=object)),
                    "polars": score_in_python(model, to_polars_frame(variant)),
                } | {name: value async for name, value in score_over_http(client, variant)}
                assert actual == dict.fromkeys(actual, expected_pd), variant


def generate_dataset():
    generator = np.random.default_rng(0)
    x, is_special = generator.normal(size=1_500), generator.random(1_500) < 0.2
    defaults = generator.random(1_500) < 1 / (1 + np.exp(1.5 - x - 2.5 * is_special))
    return pd.DataFrame({"x": x, "y": defaults}), is_special


def test_special_code_matches_after_float32_training():
    dataset, is_special = generate_dataset()
    dataset["s"] = np.where(is_special, 999.99, np.arange(len(dataset)) % 97)
    fields = {"s": {"special": [999.99]}}
    float64_model = train(dataset, "y", fields=fields)
    float32_model = train(dataset.astype({"s": "float32"}), "y", fields=fields)
    application = {"x": 0, "s": 999.99}
    assert float32_model.predict_pd(application) == pytest.approx(
        float64_model.predict_pd(application)
    )
    assert float64_model.predict_pd(application) > 0.6


def test_number_warns_if_training_had_only_codes_and_nulls():
    dataset, is_special = generate_dataset()
    model = train(
        dataset.assign(s=np.where(is_special, 9999, np.nan)), "y", fields={"s": {"special": [9999]}}
    )
    assert model.score({"x": 0, "s": 9999})["warnings"] == []
    (warning,) = model.score({"x": 0, "s": 5})["warnings"]
    assert (warning["field"], warning["code"]) == ("s", "outside_training_range")


@pytest.mark.parametrize("tokens", [["unknown"], []])
def test_null_token_is_encoded_as_in_training(tokens):
    dataset, is_special = generate_dataset()
    dataset["home"] = np.where(
        is_special, "unknown", np.where(np.arange(len(dataset)) % 2, "own", "rent")
    )
    model = train(dataset, "y", reading={"missing": tokens})
    assert model.predict_pd({"x": 0, "home": "Unknown"}) > 0.6
    assert ("unknown" in model.fields[1].levels) == (not tokens)
