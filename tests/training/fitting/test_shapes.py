import numpy as np
import polars as pl
import pytest

from pdscore.scoring.reasons import create_reason_ranker
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.shapes import infer_shapes
from tests.training.datasets import build_frame, generate_loans, train_model

GRADES = list("DBECA")


def get_shapes(model):
    return infer_shapes(model.artifact.model)


def generate_interacting_loans(seed, rows=8_000):
    """Generate loans with effect-reversing pairs, nulls, a special code and ordered levels."""
    rng = np.random.default_rng(seed)
    a, b, c = np.tanh(rng.normal(size=(3, rows)))
    grade, home = rng.integers(5, size=rows), rng.integers(3, size=rows)
    main, paired = rng.choice([-1, 1], size=(2, 4))
    true_log_odds = main @ [a, 0.6 * b, 0.8 * c, 0.25 * (grade - 2)] - 1.5
    true_log_odds += paired @ [1.5 * a * b, b * (grade - 2) / 2, 1.2 * c * (home - 1), a * c]
    b[rng.random(rows) < 0.05] = np.nan
    c[rng.random(rows) < 0.05] = -9
    levels = {"grade": np.array(GRADES)[grade], "home": np.array(["own", "rent", "other"])[home]}
    return build_frame({"a": a, "b": b, "c": c, **levels}, true_log_odds, seed)


def compute_sweep_increments(model, name):
    """Return the log-odds increments along field `name`, for applications with extreme values."""
    rng, fields = np.random.default_rng(0), model.artifact.model.fields
    scorer = Scorer(model.artifact.model.model_copy(update={"unknown": "average"}))
    numbers = np.r_[-1e9, np.linspace(-1, 1, 60), 1e9]
    values = {
        field.name: np.r_[numbers, [np.nan, -9] * 5]
        if field.kind == "number"
        else np.r_[np.arange(len(field.levels)), -1, np.nan]
        for field in fields
    }
    index = scorer.names.index(name)
    sweep = [fields[index].encode(level) for level in GRADES] if name == "grade" else numbers
    coded = np.array([rng.choice(column, 1_500).repeat(len(sweep)) for column in values.values()])
    coded[index] = np.tile(sweep, 1_500)
    return np.diff(scorer.score(coded).log_odds.reshape(1_500, -1))


DECLARED = {"c": {"special": [-9]}, "grade": {"order": GRADES}}


@pytest.mark.parametrize(
    ("seed", "components"),
    [
        (0, None),
        *(
            pytest.param(*case, marks=pytest.mark.system)
            for case in [(1, None), (2, None), (3, 40)]
        ),
    ],
)
def test_monotone_constrains_total_effect(seed, components):
    model = train_model(
        generate_interacting_loans(seed), shapes="monotone", fields=DECLARED, components=components
    )
    assert model.artifact.model.pairs
    for name in ("a", "b", "c", "grade"):
        steps = compute_sweep_increments(model, name)
        assert (steps >= 0).all() or (steps <= 0).all(), name


def test_free_pairs_need_material_gain_and_respect_declared_directions():
    a, b, c = np.tanh(np.random.default_rng(0).normal(size=(3, 8_000)))
    frame = build_frame({"a": a, "b": b, "c": c}, 0.5 * a + 2.5 * a * b + c + 2 * b * c - 1.5)
    model = train_model(frame, fields={"c": {"direction": "increasing"}})
    selection = model.artifact.pipeline.selection
    assert (selection.free_pairs, selection.free_pairs_gain > 0.03) == (True, True)
    assert "b" in get_shapes(model)["a"].reversed_by
    assert ("b", "c") in {(p.left.field, p.right.field) for p in model.artifact.model.pairs}
    assert (compute_sweep_increments(model, "c") >= 0).all()


@pytest.mark.system
def test_weak_reversal_requires_free_shapes():
    a, b, c = np.tanh(np.random.default_rng(0).normal(size=(3, 20_000)))
    frame = build_frame({"a": a, "b": b, "c": c}, a + 0.25 * b + c + 0.6 * a * b - 1.5)
    model = train_model(frame)
    assert model.artifact.model.pairs
    assert not any(shape.reversed_by or shape.turns for shape in get_shapes(model).values())
    assert "a" in get_shapes(train_model(frame, shapes="free"))["b"].reversed_by


@pytest.mark.system
def test_auto_shapes_keep_true_turn_and_remove_noise():
    a, b, c = np.random.default_rng(0).normal(size=(3, 6_000))
    frame = build_frame({"a": a, "b": b, "c": c}, 0.4 * a**2 + 0.3 * b - np.maximum(c, 0) - 2)
    actual = get_shapes(train_model(frame))
    assert [actual[name].direction for name in "abc"] == ["decreasing", "increasing", "decreasing"]
    assert [actual[name].turns for name in "abc"] == [(pytest.approx(0, abs=1),), (), ()]
    assert not any(
        shape.turns for shape in get_shapes(train_model(frame, shapes="monotone")).values()
    )
    assert get_shapes(train_model(frame, shapes="free"))["c"].turns


def test_small_tail_does_not_create_turn():
    months = np.repeat([0, 1, 2, 3, 5], [4_000, 800, 600, 60, 26])
    rates = np.array([0.12, 0.35, 0.7, 0.72, 0, 0.42])[months]
    defaults = (np.arange(len(months)) * 0.618034 % 1 < rates).astype(int)
    frame = pl.DataFrame({"months_late": months, "y": defaults})

    def predict_tail_pds(**settings):
        return train_model(frame, holdout=0, **settings).predict_pd(frame[[4_800, -1]])

    assert np.diff(predict_tail_pds(shapes="free")) < -0.05
    assert np.diff(predict_tail_pds()) >= 0


def generate_correlated_loans(effect):
    """Generate loans whose default rate rises with `late_24m`, whatever its own `effect`."""
    first, other = np.random.default_rng(0).normal(size=(2, 4_000))
    second = 0.8 * first + 0.6 * other
    log_odds = (1 - effect) * first + effect * second - 2
    return build_frame({"late_12m": first, "late_24m": second}, log_odds)


def test_effect_against_trend_is_dropped_unless_material():
    model = train_model(generate_correlated_loans(-0.3), holdout=0)
    assert [field.name for field in model.fields] == ["late_12m"]


def test_material_effect_against_trend_is_a_caution_with_a_neutral_reason():
    frame = generate_correlated_loans(-1.5)
    model = train_model(frame, holdout=0)
    assert get_shapes(model)["late_24m"].direction == "decreasing"
    assert any("late_24m runs against the default rates" in x for x in model.metrics.cautions)
    texts = [reason.text for reason in create_reason_ranker(Scorer(model.artifact.model)).texts]
    assert sorted(texts) == [
        "Late 12m is too high",
        "Late 24m, in relation to other details of the application",
    ]


@pytest.mark.parametrize("basis", ["curves", "linear"])
def test_rare_ordered_levels_stay_monotone(basis):
    grade = np.repeat(range(5), [900, 700, 6, 500, 300])
    frame = build_frame({"grade": np.array(GRADES)[grade]}, np.array([-3, -2, 0, -2.1, -1])[grade])
    model = train_model(frame, basis=basis, holdout=0, fields={"grade": {"order": GRADES}})
    pds = model.predict_pd(pl.DataFrame({"grade": GRADES}))
    assert (np.diff(pds) >= 0).all()
    assert pds[-1] > 3 * pds[0]


@pytest.mark.system
def test_pair_count_is_small_and_stable_across_seeds():
    x = np.tanh(np.random.default_rng(0).normal(size=(6, 15_000)))
    true_log_odds = 0.8 * x.sum(axis=0) + 0.7 * x[0] * x[1] - 0.6 * x[2] * x[3] - 1.5
    frame = build_frame({f"x{i}": column for i, column in enumerate(x)}, true_log_odds)
    for seed in range(3):
        pairs = train_model(frame, seed=seed).artifact.model.pairs
        actual = {(pair.left.field, pair.right.field) for pair in pairs}
        assert actual >= {("x0", "x1"), ("x2", "x3")}
        assert len(pairs) <= 6


def test_auto_shapes_are_dropped_for_small_component_count():
    assert train_model(generate_loans(), components=3).metrics.auc > 0.65


def test_unseen_ordered_level_adds_note():
    rank = np.arange(600) % 3
    frame = build_frame({"grade": np.array(list("ABC"))[rank]}, rank - 2.0)
    fields = {"Grade": {"order": list("ABCD"), "direction": "increasing"}}
    (note,) = train_model(frame, fields=fields, unknown="average").artifact.provenance.notes
    assert note.startswith("No training row has D in grade.")
    assert not train_model(frame, fields=fields).artifact.provenance.notes
