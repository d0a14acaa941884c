import math

import numpy as np
import pytest

from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import CategoryField, NumberField
from pdscore.scoring.model import Curve, Model, Pair
from pdscore.scoring.odds import compute_base_rate_shift, logit, sigmoid
from pdscore.scoring.scale import Grade, Scale
from pdscore.scoring.scorer import Scorer
from tests.models import APPLICATION, build_small_model, generate_applications


def score_application(model=None, **changes):
    scorer = Scorer(model or build_small_model())
    scores = scorer.score(scorer.encode([APPLICATION | changes]), explain=True)
    contributions = dict(zip(scorer.names, scores.contributions[:, 0], strict=True))
    codes = {notice["field"]: notice["code"] for notice in scorer.get_messages(scores, 0)}
    return scores.log_odds[0], contributions, codes


def generate_model(random, field_count=30, pair_count=60):
    names = [f"x{index}" for index in range(field_count)]

    def generate_curve(name):
        knots = np.sort(random.normal(size=random.integers(1, 15))) * 10 ** random.uniform(-2, 2)
        values = random.normal(size=len(knots))
        return Curve(field=name, knots=knots, values=values, missing=random.normal())

    sides = [random.choice(names, 2, replace=False) for _ in range(pair_count)]
    return Model(
        fields=[NumberField(name=name, nullable=True) for name in names],
        baseline=-2.0,
        curves=map(generate_curve, names),
        pairs=[
            Pair(left=generate_curve(a), right=generate_curve(b), weight=0.1, offset=0.02)
            for a, b in sides
        ],
    )


def test_logit_matches_known_values():
    assert logit([0.9, 0.1]) == pytest.approx([2.1972, -2.1972], abs=5e-5)


@pytest.mark.parametrize(("before", "after"), [(0.5, 0.5987), (0.99, 0.9933)])
def test_weight_multiplies_odds(before, after):
    moved = sigmoid(logit(before) + 0.4)
    assert moved == pytest.approx(after, abs=5e-5)
    assert moved / (1 - moved) / (before / (1 - before)) == pytest.approx(1.4918, abs=5e-5)


def test_extreme_log_odds_give_finite_pd():
    assert sigmoid([-1e300, 1e300]) == pytest.approx([0, 1], abs=1e-300)


def test_base_rate_shift_maps_sample_rate_to_rate():
    assert sigmoid(logit(0.3) + compute_base_rate_shift(0.3, 0.02)) == pytest.approx(0.02)


def test_score_matches_manual_calculation():
    log_odds, contributions, codes = score_application(income=35_000)
    pair = -0.5 * -0.2 * 0.6 - 0.01
    expected = [0.4 + pair / 2, 0.25 + pair / 2, 0.5, -0.2, -0.05]
    assert list(contributions.values()) == pytest.approx(expected, abs=1e-15)
    assert log_odds == pytest.approx(-3 + sum(expected), abs=1e-15)
    assert not codes


@pytest.mark.parametrize("seed", range(3))
def test_random_models_match_interpolation(seed):
    random = np.random.default_rng(seed)
    model = generate_model(random)
    coded = random.normal(size=(30, 700)) * 10 ** random.uniform(-2, 2, 700)
    coded[random.random(coded.shape) < 0.05] = np.nan
    coded[:, 0] = [curve.knots[-1] for curve in model.curves]

    def interpolate(curve):
        x = coded[int(curve.field[1:])]
        return np.where(np.isnan(x), curve.missing, np.interp(x, curve.knots, curve.values))

    expected = -2 + sum(map(interpolate, model.curves))
    expected += sum(
        0.1 * interpolate(pair.left) * interpolate(pair.right) - 0.02 for pair in model.pairs
    )
    scorer = Scorer(model)
    all_scores = scorer.score(coded, explain=True)
    assert all_scores.log_odds == pytest.approx(expected, abs=1e-11)
    assert -2 + all_scores.contributions.sum(axis=0) == pytest.approx(expected, abs=1e-11)
    for size in (1, 2, 7, 33, 300):
        for start in range(0, 100, max(size, 9)):
            rows = slice(start, start + size)
            batch_scores = scorer.score(coded[:, rows], explain=True)
            assert np.array_equal(batch_scores.pd, all_scores.pd[rows])
            assert np.array_equal(batch_scores.contributions, all_scores.contributions[:, rows])


def test_special_codes_and_null_have_separate_effects():
    effects = [score_application(late=value)[1]["late"] for value in (-9, -7, 0)]
    assert effects == [0.3, -0.4, -0.2]
    assert score_application(months_employed=None)[1]["months_employed"] == 0.5


@pytest.mark.parametrize(
    ("field", "same", "other"),
    [("region", [1, 1.0, "1", " 1 ", "1.0", np.int8(1)], "01"), ("home", ["rent", " RENT"], "own")],
)
def test_equivalent_level_formats_score_equally(field, same, other):
    assert len({score_application(**{field: value})[0] for value in same}) == 1
    assert score_application(**{field: other})[0] != score_application(**{field: same[0]})[0]


@pytest.mark.parametrize(
    ("field", "value", "code"),
    [
        ("home", "boat", "unseen_level"),
        ("home", None, "unseen_null"),
        ("home", ["rent"], "not_a_level"),
        ("income", None, "unseen_null"),
        ("income", True, "not_a_number"),
        ("income", "42", "not_a_number"),
        ("income", -math.inf, "not_a_number"),
        ("income", 10**400, "not_a_number"),
        ("late", -8, "out_of_range"),
        ("late", math.nextafter(99, 100), "out_of_range"),
    ],
)
def test_rejection_names_field(field, value, code):
    log_odds, _, codes = score_application(**{field: value})
    assert math.isnan(log_odds)
    assert codes == {field: code}


@pytest.mark.parametrize(
    ("field", "value", "code"),
    [("home", "boat", "averaged_level"), ("income", None, "averaged_null")],
)
def test_averaged_value_contributes_zero_and_warns(field, value, code):
    log_odds, contributions, codes = score_application(
        build_small_model(unknown="average"), **{field: value}
    )
    assert contributions[field] == 0
    assert log_odds == pytest.approx(-3 + sum(contributions.values()))
    assert codes == {field: code}


def test_pooled_level_and_out_of_range_value_warn():
    log_odds, _, codes = score_application(region="new", income=1.7e308, late=99)
    assert log_odds == score_application(region="9", income=3e5, late=12)[0]
    assert codes.pop("region") == "pooled_level"
    assert codes == dict.fromkeys(["income", "late"], "outside_training_range")
    assert not score_application(region="9", income=3e5, late=12)[2]


def test_linear_curve_stays_finite_and_precise():
    curve = Curve(field="x", knots=(1e9,), values=(0.0,), slope=1e-3)
    scorer = Scorer(Model(fields=[NumberField(name="x")], baseline=0, curves=[curve]))
    scores = scorer.score(np.array([[1e9 - 1, 1e9 + 1, -5.0, 1.7e308, -1.7e308]]))
    assert scores.log_odds[:3] == pytest.approx([-1e-3, 1e-3, -1000000.005], abs=1e-9)
    assert np.isfinite(scores.log_odds).all()


def test_booleans_are_levels():
    field = CategoryField(name="flag", levels=("false", "true"))
    assert [field.encode(value) for value in (False, np.True_, "TRUE", 1)] == [0, 1, 1, -2]


def test_encode_ignores_key_order_and_rejects_unknown_key():
    scorer = Scorer(build_small_model())
    (application,) = generate_applications(1)
    reordered = dict(reversed(application.items()))
    assert np.array_equal(scorer.encode([application]), scorer.encode([reordered]), equal_nan=True)
    reordered["incme"] = reordered.pop("income")
    with pytest.raises(DataError, match="income is absent; incme is not a field"):
        scorer.encode([reordered])


def test_twenty_points_double_odds():
    points = Scale().compute_points(np.r_[-math.log(50), -math.log(100), logit(0.031)])
    assert points == pytest.approx([600, 620, 586.4], abs=0.05)


def test_boundary_pd_takes_better_grade():
    scale = Scale()
    pds = np.array([0, 0.031, 0.04, math.nextafter(0.04, 1), 1])
    assert [scale.grades[index].name for index in scale.find_grade_indices(pds)] == list("AEEFJ")


def test_grades_must_cover_every_pd():
    with pytest.raises(ValueError, match="end at 1"):
        Scale(grades=[Grade(name="A", max_pd=0.1), Grade(name="B", max_pd=0.5)])
