import numpy as np
import pandas as pd
import polars as pl
import pytest

from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.scoring.model import Curve, Model
from pdscore.training.model import TrainedModel
from tests.models import APPLICATION, build_artifact, build_small_model, generate_applications
from tests.training.datasets import build_frame, train_model

FRAMES = pytest.mark.parametrize("frame_type", [pl.DataFrame, pd.DataFrame])
PRICINGS = [
    {"threshold": 0.01},
    {"cost_false_negative": 50_000, "cost_false_positive": 2_000},
    {"exposure": 10_000, "lgd": 0.45, "profit": 300},
]


@pytest.fixture(scope="module")
def model():
    return TrainedModel(build_artifact())


@FRAMES
def test_pd_is_identical_for_dicts_and_frames(model, frame_type):
    rows = generate_applications(100)
    expected = [model.score(row)["pd"] for row in rows]
    assert [model.predict_pd(row) for row in rows] == expected
    assert [model.predict_pd(frame_type([row]))[0] for row in rows] == expected
    assert model.predict_pd(frame_type(rows)).tolist() == expected
    assert model.score(frame_type(rows))["pd"].to_list() == expected


def test_multithreaded_scoring_preserves_row_order(model):
    frame = pd.DataFrame(generate_applications(100))
    row_indices = np.random.default_rng(0).integers(100, size=700_000)
    np.testing.assert_array_equal(
        model.predict_pd(frame.iloc[row_indices]), model.predict_pd(frame)[row_indices]
    )
    assert model.score(frame.iloc[row_indices]).equals(model.score(frame).iloc[row_indices])


@pytest.mark.parametrize("pricing", PRICINGS)
def test_frame_decisions_match_single_applications(model, pricing):
    rows = generate_applications(80)
    decided = model.decide(pl.DataFrame(rows), **pricing)
    assert "decline" in decided["action"]
    for row, actual in zip(rows, decided.to_dicts(), strict=True):
        score, decision = model.decide(row, **pricing).values()
        reasons = decision.pop("reasons")
        expected = {name: score[name] for name in ("pd", "log_odds", "points", "grade")} | decision
        for rank in range(4):
            for key in ("field", "code", "text", "contribution"):
                value = reasons[rank][key] if rank < len(reasons) else None
                expected[f"reason_{rank + 1}_{key}"] = value
        assert {name: actual.get(name) for name in expected} == expected


def test_contributions_sum_to_log_odds(model):
    explained = model.explain(pl.DataFrame(generate_applications(50)))
    total = explained.select(pl.sum_horizontal("baseline", pl.col("^contribution_.*$")))
    np.testing.assert_allclose(total.to_series(), explained["log_odds"], atol=1e-12)
    score = model.explain(APPLICATION)
    assert score["baseline"] + sum(score["contributions"].values()) == pytest.approx(
        score["log_odds"]
    )


def test_rejected_row_keeps_position_and_index(model):
    changes = [{}, {"home": "boat", "late": 100}, {"income": True}, {"income": 1e7}]
    frame = pd.DataFrame([APPLICATION | change for change in changes], index=[9, 3, 3, 1])
    scored = model.score(frame.assign(unused=1))
    assert scored.index.tolist() == [9, 3, 3, 1]
    assert scored["pd"].isna().tolist() == [False, True, True, False]
    assert scored["error"].dropna().tolist() == [
        "home is a level not seen in training; late must be at least 0 and at most 99",
        "income must be a finite number",
    ]
    assert scored["warnings"].dropna().tolist() == ["income is outside the range seen in training"]
    with pytest.raises(DataError, match=r"row 1 \(counting from 0\): home is a level"):
        model.predict_pd(frame)


@FRAMES
def test_columns_match_by_name(model, frame_type):
    expected = model.predict_pd(APPLICATION)
    renamed = {name.upper(): value for name, value in reversed(APPLICATION.items())}
    for row in (APPLICATION, renamed, renamed | {"INCOME": "$52,000.00", "REGION": "1.0"}):
        assert model.predict_pd(frame_type([row])).tolist() == [expected]
    with pytest.raises(DataError, match="lacks 4 fields"):
        model.predict_pd(frame_type([{"income": 1}]))
    assert len(model.decide(frame_type([APPLICATION])[:0], threshold=0.5)) == 0


def test_with_reading_sets_decimal_separator(model):
    frame = pl.DataFrame([APPLICATION | {"income": "52,000"}])
    with pytest.raises(DataError, match="--decimal"):
        model.predict_pd(frame)
    assert model.with_reading(decimal=".").predict_pd(frame)[0] == model.predict_pd(APPLICATION)


def test_dict_is_validated_like_request(model):
    with pytest.raises(DataError, match="incom is not a field"):
        model.score(APPLICATION | {"incom": 1})
    with pytest.raises(DataError, match="income must be a finite number"):
        model.score(APPLICATION | {"income": "52000"})


def test_column_pricing_is_validated_per_row(model):
    frame = pl.DataFrame([APPLICATION] * 4).with_columns(
        loss=pl.Series(["45%", "45", "0", None]), profit=pl.Series([550, 550, 0, 550])
    )
    decided = model.decide(frame, exposure=1_000, lgd="Loss", profit="profit")
    assert decided["threshold"].to_list() == [0.55, None, None, None]
    assert decided["pd"].count() == 1
    assert decided["error"][1] == "lgd (column loss) must be a share from 0 to 1"
    assert "cannot both cost nothing" in decided["error"][2]


@pytest.mark.parametrize(
    ("pricing", "message"),
    [
        ({}, "exactly one of"),
        ({"threshold": 0.1, "lgd": 0.4}, "exactly one of"),
        ({"threshold": 2}, "threshold: Input should be less than or equal to 1"),
        ({"threshold": float("nan")}, "finite"),
        ({"cost_false_negative": 0, "cost_false_positive": 0}, "cannot both cost nothing"),
        ({"threshold": "income"}, "numbers, not columns"),
    ],
)
def test_invalid_pricing_is_rejected(model, pricing, message):
    with pytest.raises(SettingsError, match=message):
        model.decide(APPLICATION, **pricing)


def test_save_and_load_round_trip(model, tmp_path):
    version = model.save(tmp_path)
    loaded = TrainedModel.load(tmp_path)
    assert loaded.artifact == model.artifact
    assert loaded.save(tmp_path).sha256 == version.sha256


@FRAMES
@pytest.mark.parametrize("rows", [1, 100])
def test_unused_inputs_change_no_pd(frame_type, rows):
    model = TrainedModel(
        build_artifact(build_small_model(unused=[{"name": "branch", "kind": "category"}]))
    )
    assert [unused.name for unused in model.unused] == ["branch"]
    expected = model.predict_pd(APPLICATION)
    for application in (APPLICATION, APPLICATION | {"branch": "north"}):
        assert model.predict_pd(application) == expected
        assert model.predict_pd(frame_type([application] * rows)).tolist() == [expected] * rows


@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("code", [999.99, 99_999_999])
def test_special_code_matches_in_float32_column(rows, code):
    curve = Curve(field="x", knots=(0, 1), values=(0, 1), named={str(code): -3})
    fields = [NumberField(name="x", special=(code,))]
    model = TrainedModel(build_artifact(Model(fields=fields, baseline=0, curves=[curve])))
    cells = {"x": np.full(rows, code, np.float32)}
    for frame in (pl.DataFrame(cells), pd.DataFrame(cells), pd.DataFrame(cells, dtype="Float32")):
        assert model.score(frame)["log_odds"].to_list() == [-3] * rows


@pytest.mark.parametrize("dtype", ["float32", "Float32", "int64", "Int64", "category"])
@pytest.mark.parametrize("shop", [["a"], pd.Categorical(["a"]), [2**60 + 1], [True], [None]])
def test_single_row_of_mixed_dtypes_matches_batch(dtype, shop):
    levels = (str(2**60), str(2**60 + 1), "a", "true")
    fields = [
        NumberField(name="x", special=(99_999_999,)),
        CategoryField(name="shop", levels=levels, nullable=True),
    ]
    curves = [
        Curve(field="x", knots=(0, 1), values=(0, 1), named={"99999999": -3}),
        Curve(
            field="shop", named={level: index / 8 for index, level in enumerate(levels)}, missing=-1
        ),
    ]
    model = TrainedModel(build_artifact(Model(fields=fields, baseline=0, curves=curves)))
    single_row = pd.DataFrame(
        {"x": pd.Series([99_999_999], dtype=dtype), "shop": shop, "other": 0.5}
    )
    batch_log_odds = model.score(pd.concat([single_row] * 100))["log_odds"].to_list()
    assert batch_log_odds == model.score(single_row)["log_odds"].to_list() * 100
    assert batch_log_odds[0] < -2


def test_saved_model_adopts_store_reason_codes(tmp_path):
    TrainedModel(build_artifact()).save(tmp_path)
    model = TrainedModel(
        build_artifact(build_small_model(unused=[{"name": "a", "kind": "number"}]))
    )
    before = model.decide(APPLICATION, threshold=0)
    stored = TrainedModel.from_version(model.save(tmp_path))
    assert (
        before != model.decide(APPLICATION, threshold=0) == stored.decide(APPLICATION, threshold=0)
    )


def test_decide_works_without_any_reason():
    x = np.arange(400) + 0.5
    frame = build_frame({"x": x}, (x - 300) / 80)
    model = train_model(frame, fields={"x": {"direction": "decreasing"}})
    decided = model.decide(frame, threshold=0.01)
    assert set(decided["action"]) == {"decline"}
    assert decided["reason_1_text"].null_count() == 400
