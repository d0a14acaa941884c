"""Constraints and stated directions hold on generated models, as the scorer computes them."""

import math
import sqlite3
from contextlib import closing
from itertools import pairwise

import numpy as np
import polars as pl
import pytest

from pdscore.model_store import Store
from pdscore.scoring.errors import SettingsError
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.shapes import infer_shapes
from pdscore.training import recalibrate
from pdscore.training.export.sql import build_scoring_query
from tests.training.datasets import build_frame, mark_slow_cases, train_model

GRADES, JOBS = list("ABCDE"), ["office", "sales", "self", "other"]
POINTS_PER_LOG_ODDS = 20 / math.log(2)


def generate_loans(seed, rows=3_000):
    """Generate loans in which every field has a curved effect and takes part in an interaction."""
    rng = np.random.default_rng(seed)
    a, b, c, d, e = np.tanh(rng.normal(size=(5, rows)))
    grade, job = rng.integers(5, size=rows), rng.integers(4, size=rows)
    signs = rng.choice([-1, 1], size=5)
    log_odds = signs @ [a + a**2, b**3 + b, c, np.abs(d), e] + 0.3 * (grade - 2) + 0.3 * job - 2.5
    log_odds += 2 * a * b + 1.5 * c * (job - 1.5) + d * (grade - 2) + 2 * e * a
    c[rng.random(rows) < 0.05] = np.nan
    d[rng.random(rows) < 0.05] = -9
    levels = {"grade": np.array(GRADES)[grade], "job": np.array(JOBS)[job]}
    return build_frame({"a": a, "b": b, "c": c, "d": d, "e": e, **levels}, log_odds, seed)


def generate_constraints(seed):
    rng = np.random.default_rng([seed, 1])
    knots = np.sort(rng.uniform(-0.6, 0.6, 2)).round(2).tolist()
    limits = [{}, {"floor": -0.5}, {"cap": 0.5}, {"floor": -0.5, "cap": 0.5}][seed % 4]
    return {
        "a": {"knots": knots, "floor": -0.8, "cap": 0.7, "rationale": "Committee <b>"},
        "b": {"curve": "linear", **limits},
        "c": {"points": {"missing": float(rng.integers(-9, 9))}, "cap": 0.9},
        "d": {"special": [-9], "points": {-0.5: 0, 0.5: -float(rng.integers(5, 30)), -9: 4}},
        "grade": {"order": GRADES, "points": {"b": 10, "D": -15}},
        "job": {"points": {"office": 0, "Sales": float(rng.integers(-20, 20))}},
    }


def sweep_points(model, frame, name, values):
    """Return loans × values: the points of 100 loans, with field `name` set to each value."""
    dtype = frame[name].dtype
    scores = [
        model.score(frame[:100].with_columns(pl.lit(x, dtype).alias(name)))["log_odds"]
        for x in values
    ]
    return -POINTS_PER_LOG_ODDS * np.array(scores).T


def assert_constraints_hold(model, frame, fields):
    def sweep(name, values):
        return sweep_points(model, frame, name, values)

    edges = [-0.8, *fields["a"]["knots"], 0.7]
    for low, high in pairwise(edges):
        assert np.diff(sweep("a", np.linspace(low, high, 5)), 2) == pytest.approx(0, abs=1e-9)
    for name in "abc":
        for key, sign in (("floor", -1), ("cap", 1)):
            if limit := fields[name].get(key):
                points = sweep(name, [limit, limit + 0.05 * sign, 1e6 * sign])
                assert np.diff(points) == pytest.approx(0, abs=1e-9)
    span = np.linspace(fields["b"].get("floor", -50), fields["b"].get("cap", 50), 9)
    steps = np.diff(sweep("b", span))
    assert steps == pytest.approx(steps[0, 0], abs=1e-7)
    assert abs(steps[0, 0]) > 0.01
    for name in ("d", "grade", "job"):
        values, points = zip(*fields[name]["points"].items(), strict=True)
        assert np.ptp(sweep(name, values) - points, axis=1) == pytest.approx(0, abs=1e-9)
    assert (np.diff(sweep("grade", GRADES)) <= 1e-9).all()


@pytest.mark.parametrize("seed", mark_slow_cases(range(4)))
def test_constraints_hold_with_pairs(seed):
    frame, fields = generate_loans(seed), generate_constraints(seed)
    options = [{}, {"shapes": "free"}, {"components": 12}, {"base_rate": 0.03}][seed]
    model = train_model(frame, fields=fields, pairs=10, **options)
    assert model.artifact.model.pairs
    assert_constraints_hold(model, frame, fields)
    metrics = model.metrics
    assert metrics.mean_pd == pytest.approx(metrics.observed_rate, rel=0.15)


@pytest.fixture(scope="module")
def constrained(tmp_path_factory):
    frame, fields = generate_loans(1), generate_constraints(1)
    model = train_model(frame, fields=fields, pairs=0)
    return model, frame, fields, model.save(Store(tmp_path_factory.mktemp("store")))


def test_single_fixed_value_is_measured_from_average(constrained):
    model, frame, fields, _ = constrained
    scorer = Scorer(model.artifact.model)
    application = frame.drop("y").row(0, named=True) | {"c": None}
    contributions = scorer.score(scorer.encode([application]), explain=True).contributions
    points = -POINTS_PER_LOG_ODDS * contributions[scorer.names.index("c"), 0]
    assert points == pytest.approx(fields["c"]["points"]["missing"], abs=1e-9)


def test_floor_and_cap_give_no_warning(constrained):
    model, frame, _, _ = constrained
    application = frame.drop("y").row(0, named=True) | {"a": 99.0, "b": -99.0, "e": 99.0}
    assert [warning["field"] for warning in model.score(application)["warnings"]] == ["e"]


def test_curves_show_fixed_points_and_add_up_to_the_score(constrained):
    model, frame, fields, _ = constrained
    curves = model.get_curves()
    points = dict(curves.filter(field="job").select("level", "points").rows())
    assert [points["office"], points["sales"]] == pytest.approx([*fields["job"]["points"].values()])
    application, total = {}, model.artifact.model.base_points
    for row in curves.filter(pl.col("at").is_in(["knot", "level"])).unique("field").to_dicts():
        application[row["field"]] = row["level"] or row["x"]
        total += row["points"]
    score = model.score(frame.drop("y").row(0, named=True) | application)
    assert score["points"] == pytest.approx(total, abs=0.51)


def test_sql_export_follows_one_sided_slope(constrained):
    model, frame, _, version = constrained
    frame = frame[:50].drop("y").with_columns(pl.col("b") * 5)
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"CREATE TABLE applications ({', '.join(frame.columns)})")
        connection.executemany("INSERT INTO applications VALUES (?,?,?,?,?,?,?)", frame.rows())
        cursor = connection.execute(build_scoring_query(version.model, "sqlite", "applications"))
        index = [column[0] for column in cursor.description].index("pd")
        actual = [row[index] for row in cursor]
    assert actual == pytest.approx(model.predict_pd(frame), abs=1e-10)


def test_recalibration_keeps_fixed_points(constrained):
    _, _, fields, version = constrained
    later = generate_loans(5)
    model = recalibrate(version, later)
    assert_constraints_hold(model, later, fields)
    assert any("fixed points" in note for note in model.artifact.provenance.notes)


def test_report_lists_constraints_with_rationale(constrained):
    page = constrained[0].build_report()
    assert [row["field"] for row in page.data["constraints"]] == [
        "a",
        "b",
        "c",
        "d",
        "grade",
        "job",
    ]
    assert "Committee &lt;b&gt;" in page.text
    assert "flat above 0.7" in page.text


def test_cost_equals_difference_from_unconstrained_model():
    frame = generate_loans(0).select("a", "b", "job", "y")
    fields = {"job": {"points": {"office": -30, "other": 30}}}
    settings = {"holdout": 0, "pairs": 0, "include": ["job"]}
    model, free = train_model(frame, fields=fields, **settings), train_model(frame, **settings)
    (cost,) = model.artifact.pipeline.constraint_costs
    assert cost.auc == pytest.approx(free.metrics.auc - model.metrics.auc, abs=1e-6)
    assert cost.log_loss == pytest.approx(model.metrics.log_loss - free.metrics.log_loss, abs=1e-6)
    assert cost.log_loss > 0.02
    assert model.metrics.mean_pd == pytest.approx(model.predict_pd(frame).mean(), rel=0.02)


@pytest.mark.parametrize(
    ("name", "constraints", "message"),
    [
        ("a", {"floor": 1, "cap": 0}, "floor .* must be below cap"),
        ("a", {"knots": [0.5], "cap": 0}, "knots has 0.5, which is above cap"),
        ("a", {"knots": [0.5, 0.1]}, "knots must increase"),
        ("a", {"knots": [0], "curve": "linear"}, "knots conflicts with curve"),
        ("a", {"cap": 5, "maximum": 2}, "cap .* is above maximum"),
        ("a", {"floor": 3}, "floor .* would make the field constant"),
        ("a", {"knots": [0], "points": {0: 1, 0.5: 2}}, "0.5, which is not among its knots"),
        ("a", {"curve": "linear", "points": {0: 1, 0.5: 2}}, "one slope"),
        ("a", {"points": {0: 1}}, "at least two values"),
        ("a", {"points": {"high": 1}}, "neither a number"),
        ("a", {"points": {0: 0, 0.5: 9}, "direction": "increasing"}, "conflicts with direction"),
        ("a", {"points": {0: 0, 0.2: 9, 0.5: 0}}, "both rise and fall"),
        ("job", {"points": {"ofice": 1}}, "Did you mean office"),
        ("job", {"points": {"office": 1, "Office": 2}}, "names office twice"),
        ("job", {"type": "category", "cap": 1}, "for numbers only"),
        ("e", {"points": {0: 0, 1: 1}}, "is kept out: excluded"),
    ],
)
def test_conflict_is_refused_by_name(name, constraints, message):
    with pytest.raises(SettingsError, match=message) as error:
        train_model(generate_loans(0), fields={name: constraints}, shapes="monotone", exclude="e")
    assert f"fields.{name}" in str(error.value)


@pytest.mark.parametrize("seed", mark_slow_cases(range(4)))
def test_stated_directions_hold_for_nineteen_loans_in_twenty(seed):
    frame = generate_loans(seed, rows=5_000)
    model = train_model(frame, holdout=0, pairs=25, fields={"d": {"special": [-9]}})
    shapes, pds = infer_shapes(model.artifact.model), model.predict_pd(frame)
    unstated = [name for name in "abcde" if name in shapes and not shapes[name].direction]
    for name in set("abcde") & set(shapes) - set(unstated):
        shape, values = shapes[name], frame[name].to_numpy()
        raised = np.where(values == -9, values, values + 0.1 * np.abs(values))
        turns_before = np.searchsorted(shape.turns, values, side="right")
        sign = (1 if shape.direction == "increasing" else -1) * (-1) ** turns_before
        changes = model.predict_pd(frame.with_columns(pl.Series(name, raised))) - pds
        is_within_run = turns_before == np.searchsorted(shape.turns, raised, side="right")
        assert np.mean(is_within_run & (sign * changes < -1e-7)) <= 0.05, name
    assert unstated
    (caution,) = [text for text in model.metrics.cautions if text.startswith("Pairs reverse")]
    assert all(f" {name} (" in caution for name in unstated)


def test_reversal_of_levels_is_measured():
    rng = np.random.default_rng(0)
    x, is_renter = rng.uniform(-1, 1, 6_000), rng.random(6_000) < 0.5
    columns = {"x": x, "home": np.where(is_renter, "rent", "own")}
    frame = build_frame(columns, (is_renter - 0.5) * (1.5 + 3 * x) - 1)
    model = train_model(frame, holdout=0)
    rent, own = (model.predict_pd(frame.with_columns(home=pl.lit(x))) for x in ("rent", "own"))
    fraction = next(field.reversal_fraction for field in model.fields if field.name == "home")
    assert fraction == pytest.approx(np.mean(rent < own), abs=0.02)
    assert fraction == pytest.approx(0.25, abs=0.08)
    assert infer_shapes(model.artifact.model)["home"].reversed_by == ("x",)


def test_round_amount_gets_no_step():
    rng = np.random.default_rng(0)
    amount = np.where(rng.random(6_000) < 0.08, 12_000, rng.integers(40, 1_400, 6_000) * 25.0)
    frame = build_frame({"amount": amount}, amount / 15_000 - 0.5 * (amount == 12_000) - 2.5)
    model = train_model(frame)
    log_odds = model.score(pl.DataFrame({"amount": [10_000, 11_975, 12_000, 12_025]}))["log_odds"]
    before, *steps = np.diff(log_odds)
    assert max(steps) <= before / 10 + 0.01


def test_constraints_of_a_kept_out_column_are_noted():
    loans = generate_loans(0, 600).select("a", "y", age=pl.col("b") * 20 + 45)
    model = train_model(loans, fields={"age": {"cap": 62}}, pairs=0)
    note = "The constraints of fields.age have no effect, since it is kept out: its name says age."
    assert note in model.artifact.provenance.notes


def test_error_names_points_if_they_fix_every_field():
    loans = generate_loans(0, 600).select("job", "y")
    with pytest.raises(SettingsError, match="nothing to fit: points fixes job,"):
        train_model(loans, fields={"job": {"points": dict(zip(JOBS, range(4), strict=True))}})
