import numpy as np
import pytest

from pdscore.model_store.compatibility import find_changed_reason_codes, inherit_reason_codes
from pdscore.scoring.errors import StoreError
from pdscore.scoring.fields import CategoryField, NumberField, ReasonTexts
from pdscore.scoring.model import Curve, Model, Pair
from pdscore.scoring.pricing import ThresholdPricing
from pdscore.scoring.results import DecisionEngine
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.shapes import infer_shapes
from tests.models import APPLICATION, build_artifact, build_small_model, generate_applications

DECREASING_CURVE = {
    "knots": (500, 800),
    "values": (1.0, -1.0),
    "named": {"-9": 0.7},
    "missing": 0.4,
}


def build_model(*terms, **options):
    """Build a model from `terms`, each a field and its curve's keyword arguments."""
    curves = tuple(Curve(field=field.name, **curve_options) for field, curve_options in terms)
    return Model(fields=tuple(field for field, _ in terms), curves=curves, baseline=-3.0, **options)


def compute_reasons(model, application, threshold=0.0):
    return decide_reasons(DecisionEngine(Scorer(model)), application, threshold)


def decide_reasons(engine, application, threshold=0.0):
    coded = engine.scorer.encode([application])
    (result,) = engine.build_rows(coded, [ThresholdPricing(threshold=threshold)], [False])
    return result.decision["reasons"]


def compute_reason_text(field, curve_options, value):
    (reason,) = compute_reasons(build_model((field, curve_options)), {field.name: value})
    return reason["text"]


def build_bureau_field(**options):
    return NumberField(name="bureau_score", special=(-9,), nullable=True, **options)


def build_linear_term(name, slope=1.0, **options):
    return NumberField(name=name, **options), {"knots": (0, 1), "values": (0.0, slope)}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (520, "Bureau score is too low"),
        (-9, "Bureau score is reported as code -9"),
        (None, "Bureau score is missing"),
    ],
)
def test_reason_text_depends_on_value_state(value, expected):
    assert compute_reason_text(build_bureau_field(), DECREASING_CURVE, value) == expected


def test_u_shape_gives_too_low_and_too_high():
    field, u_shape = NumberField(name="term"), {"knots": (6, 24, 60), "values": (0.5, -0.3, 0.9)}
    assert [compute_reason_text(field, u_shape, x) for x in (3, 70)] == [
        "Term is too low",
        "Term is too high",
    ]


@pytest.mark.parametrize(
    ("name", "description", "expected"),
    [
        ("late_payments", "", "Late payments are too high"),
        ("DEBTINC", "debt to income ratio.", "Debt to income ratio is too high"),
        ("n", "Number of enquiries", "Number of enquiries is too high"),
        ("LOAN_AMOUNT", "", "Loan amount is too high"),
        ("num_late_payments", "", "Number of late payments is too high"),
        ("BILL_AMT1", "", "Bill amount 1 is too high"),
        ("FICOScore", "", "FICO score is too high"),
        ("ltv_ratio", "", "LTV ratio is too high"),
        ("NumberOfTimes90DaysLate", "", "Number of times 90 days late is too high"),
        ("creditStatus", "", "Credit status is too high"),
    ],
)
def test_default_text_is_sentence(name, description, expected):
    assert compute_reason_text(*build_linear_term(name, description=description), 1) == expected


def test_flag_text_is_yes_or_no():
    expected = 'The answer to "Has phone" is no'
    assert (
        compute_reason_text(*build_linear_term("has_phone", -1.0, training_range=(0, 1)), 0)
        == expected
    )
    flag = CategoryField(name="HasPhone", levels=("false", "true"))
    assert compute_reason_text(flag, {"named": {"false": 0.3, "true": -0.2}}, False) == expected
    assert (
        compute_reason_text(*build_linear_term("utilisation", training_range=(0, 1)), 1)
        == "Utilisation is too high"
    )


def test_level_text_names_level():
    home = CategoryField(name="home", levels=("own", "rent"))
    assert (
        compute_reason_text(home, {"named": {"own": -0.2, "rent": 0.3}}, "RENT") == 'Home is "rent"'
    )


def test_custom_texts_apply_by_state():
    general = build_bureau_field(reason_text="Score is too low")
    assert compute_reason_text(general, DECREASING_CURVE, 520) == "Score is too low"
    assert "too low" not in compute_reason_text(
        general, DECREASING_CURVE, -9
    ) + compute_reason_text(general, DECREASING_CURVE, None)
    custom = build_bureau_field(
        reasons=ReasonTexts(low="Low", missing="Not found", values={"-9": "No file"})
    )
    assert [compute_reason_text(custom, DECREASING_CURVE, x) for x in (520, None, -9)] == [
        "Low",
        "Not found",
        "No file",
    ]


def test_fields_with_same_code_sum_to_one_reason():
    shared = {"reason_code": "DEBT"}
    model = build_model(
        build_linear_term("a", 0.3, **shared),
        build_linear_term("b", 0.4, **shared),
        build_linear_term("c", 0.5),
    )
    reasons = compute_reasons(model, {"a": 1, "b": 1, "c": 1})
    assert [(reason["field"], reason["contribution"]) for reason in reasons] == [
        ("b", 0.7),
        ("c", 0.5),
    ]


def test_small_reason_is_listed_only_without_larger_one():
    model = build_model(build_linear_term("a", 2.0), build_linear_term("b", 0.05))
    assert [reason["field"] for reason in compute_reasons(model, {"a": 1, "b": 1})] == ["a"]
    assert [reason["field"] for reason in compute_reasons(model, {"a": 0, "b": 1})] == ["b"]


def generate_model(random):
    knots = (0, 1, 2, 3)

    def generate_curve(name):
        return Curve(field=name, knots=knots, values=random.normal(size=4).tolist())

    pairs = [
        Pair(
            left=generate_curve(a),
            right=generate_curve(b),
            weight=random.normal() / 3,
            offset=random.normal() / 9,
        )
        for a, b in ("ab", "bc", "ab")
    ]
    fields = [NumberField(name=name, training_range=(0, 3)) for name in "abc"]
    return Model(fields=fields, curves=list(map(generate_curve, "abc")), pairs=pairs, baseline=-2.0)


def score_knots(scorer, application, name):
    """Return the log-odds with field `name` set to each of its knots."""
    return scorer.score(scorer.encode([application | {name: x} for x in range(4)])).log_odds


def test_cited_field_can_improve_in_stated_direction():
    random, cited = np.random.default_rng(0), 0
    for _ in range(40):
        engine = DecisionEngine(Scorer(generate_model(random)))
        for values in random.integers(4, size=(10, 3)).tolist():
            application = dict(zip("abc", values, strict=True))
            for reason in decide_reasons(engine, application):
                value = application[reason["field"]]
                log_odds = score_knots(engine.scorer, application, reason["field"])
                better = log_odds[:value] if "high" in reason["text"] else log_odds[value + 1 :]
                assert better.min() < log_odds[value]
                cited += 1
    assert cited > 300


def test_shape_holds_unless_marked_reversible():
    random, reversals = np.random.default_rng(1), []
    for _ in range(60):
        model = generate_model(random)
        scorer, shape = Scorer(model), infer_shapes(model)["a"]
        increments = [np.diff(score_knots(scorer, {"b": b, "c": 0}, "a")) for b in range(4)]
        signs = np.sign([*increments, np.diff(model.curves[0].values)])
        reversals.append(bool(np.ptp(signs, axis=0).any()))
        assert shape.reversed_by == (("b",) if reversals[-1] else ())
        turns = tuple(1.0 + np.flatnonzero(np.diff(signs[-1])))
        # These models have no measured reversals, so a reversible shape is not stated.
        assert shape.turns == (() if reversals[-1] else turns)
    assert 10 < sum(reversals) < 55


def test_shape_descriptions():
    grade = CategoryField(name="grade", levels=("a", "b", "c"), order=("c", "b", "a"))
    model = build_model(
        (build_bureau_field(), DECREASING_CURVE),
        (NumberField(name="loan"), {"knots": (1e3, 12_345, 5e4), "values": (0.5, -0.3, 0.9)}),
        (grade, {"named": {"a": -1, "b": 0, "c": 1}}),
    )
    assert [shape.words for shape in infer_shapes(model).values()] == [
        "PD falls as the value rises. Odds of default against the average: ×1.5 for a missing "
        "value, ×2 for code -9.",
        "As the value rises, PD falls until 12,340, then rises.",
        "PD falls from c to a.",
    ]


def test_reasons_are_independent_of_batch():
    engine, rows = DecisionEngine(Scorer(build_small_model())), generate_applications(50)
    batched = engine.build_rows(
        engine.scorer.encode(rows), [ThresholdPricing(threshold=0.02)] * 50, [False] * 50
    )
    unbatched = [decide_reasons(engine, row, 0.02) for row in rows]
    assert [result.decision["reasons"] for result in batched] == unbatched


def test_codes_are_independent_of_column_order():
    terms = [build_linear_term(name) for name in "bca"]
    codes = {"a": "R01", "b": "R02", "c": "R03"}
    assert build_model(*terms).reason_codes == build_model(*reversed(terms)).reason_codes == codes


def test_codes_are_stable_across_versions():
    random = np.random.default_rng(2)
    for _ in range(30):
        versions, fields_by_code = [], {}
        for _ in range(5):
            names = random.permutation(list("abcdefgh"))[: random.integers(1, 7)]
            model = inherit_reason_codes(
                build_model(*map(build_linear_term, names.tolist())), versions
            )
            assert find_changed_reason_codes(versions, model) == []
            versions.append(model)
            for name, code in model.reason_codes.items():
                assert fields_by_code.setdefault(code, name) == name
        assert len(set(fields_by_code.values())) == len(fields_by_code)


def test_store_keeps_codes_and_promote_rejects_reassignment(store):
    first = store.load().model.reason_codes
    reduced = build_small_model(
        fields=build_small_model().fields[:2], curves=build_small_model().curves[:2], bands=()
    )
    assert store.save(build_artifact(reduced)).model.reason_codes.items() <= first.items()

    income, home = reduced.fields
    swapped = (
        income.model_copy(update={"reason_code": "PAY"}),
        home.model_copy(update={"reason_code": "INC"}),
    )
    store.save(build_artifact(reduced.model_copy(update={"fields": swapped})))
    with pytest.raises(StoreError, match="reason code INC meant income, and now means home"):
        store.promote(3)


def test_format_1_keeps_its_reason_rules():
    reasons = compute_reasons(build_small_model(reason_rules=1), APPLICATION)
    assert (reasons[0]["code"], reasons[0]["text"]) == (
        "R03",
        "months_employed raised the risk of default",
    )


def test_gain_equals_single_field_log_odds_change():
    random = np.random.default_rng(3)
    scorer = Scorer(generate_model(random).model_copy(update={"unknown": "average"}))
    coded = np.where(random.random((3, 50)) < 0.3, np.nan, random.uniform(0, 3, (3, 50)))
    target = random.uniform(0, 3, (3, 1))
    gains = scorer.compute_gains(*scorer.evaluate_curves(coded), scorer.evaluate_curves(target)[1])
    for field in range(3):
        moved = coded.copy()
        moved[field] = target[field]
        reduction = scorer.score(coded).log_odds - scorer.score(moved).log_odds
        assert gains[field] == pytest.approx(reduction)


def test_texts_list_only_citable_reasons():
    model = build_model(
        (build_bureau_field(training_range=(400, 900)), DECREASING_CURVE | {"missing": -2.0})
    )
    states = [reason.state for reason in DecisionEngine(Scorer(model)).reason_ranker.texts]
    assert sorted(states) == ["code -9", "too low"]
