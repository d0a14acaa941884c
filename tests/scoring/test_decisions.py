import math

import numpy as np
import pytest

from pdscore.scoring.pricing import (
    CostPricing,
    LoanPricing,
    ThresholdPricing,
    compute_expected_costs,
    compute_threshold,
    parse_pricing,
)
from pdscore.scoring.pricing_columns import PricingColumns
from pdscore.scoring.results import DecisionEngine
from pdscore.scoring.scorer import Scorer
from tests.models import APPLICATION, build_small_model, generate_applications
from tests.monthly_models import LOAN, build_monthly_model

ENGINE = DecisionEngine(Scorer(build_small_model()))
BEST_APPLICATION = {"income": 1e5, "home": "own", "months_employed": 60, "late": 0, "region": "1"}


def decide(application, pricing, engine=ENGINE):
    return engine.build_rows(engine.scorer.encode([application]), [pricing], [True])[0]


def decide_with_threshold(threshold, application=APPLICATION):
    return decide(application, ThresholdPricing(threshold=threshold))


def test_costs_and_threshold_match_manual_calculation():
    pricing = CostPricing(cost_false_negative=50_000, cost_false_positive=500)
    assert compute_threshold(*pricing.costs) == 500 / 50_500 < 0.031
    assert compute_expected_costs(0.031, *pricing.costs) == pytest.approx((1_550, 484.5))
    assert (
        compute_threshold(*CostPricing(cost_false_negative=7, cost_false_positive=7).costs) == 0.5
    )


@pytest.mark.parametrize("costs", [(-1, 5), (5, -1), (0, 0), (math.nan, 1), (2e15, 1), (True, 1)])
def test_invalid_costs_are_rejected(costs):
    with pytest.raises(ValueError, match="validation error"):
        CostPricing(cost_false_negative=costs[0], cost_false_positive=costs[1])


def test_loan_terms_give_costs_and_expected_loss():
    score, decision, _ = decide(APPLICATION, LoanPricing(exposure=10_000, lgd=0.45, profit=500))
    assert decision["threshold"] == 0.1
    assert decision["expected_loss"] == pytest.approx(score["pd"] * 4_500)
    assert score == decide_with_threshold(0.5).score


def test_mixed_pricings_are_validated_as_columns():
    costs = {"cost_false_negative": 9, "cost_false_positive": 1}
    loan = {"exposure": 10, "lgd": 0.5, "profit": 5, "threshold": None}
    invalid = [dict.fromkeys(costs, 0), loan | {"lgd": 2}, {"lgd": 1}]
    pricing = PricingColumns.from_rows([costs, loan, {"threshold": 0.2}, None, *invalid])
    results = ENGINE.build_rows(ENGINE.scorer.encode([APPLICATION] * 7), pricing, [False] * 7)
    decisions = [result.decision for result in results]
    assert sorted(pricing.invalid_rows) == [4, 5, 6]
    assert [decision["threshold"] for decision in decisions[:3]] == [0.1, 0.5, 0.2]
    assert ["expected_loss" in decision for decision in decisions[:3]] == [False, True, False]
    assert decisions[3:] == [None] * 4


def test_tie_is_approved():
    pd = decide_with_threshold(0.5).score["pd"]
    assert decide_with_threshold(pd).decision["action"] == "approve"
    assert decide_with_threshold(pd).decision["reasons"] == []
    assert decide_with_threshold(math.nextafter(pd, 0)).decision["action"] == "decline"


def test_decision_minimizes_expected_cost():
    random = np.random.default_rng(0)
    for application in generate_applications(200):
        costs = random.lognormal([7, 4], 1).tolist()
        pricing = CostPricing(cost_false_negative=costs[0], cost_false_positive=costs[1])
        decision = decide(application, pricing).decision
        cheaper = decision["expected_cost_decline"] < decision["expected_cost_approve"]
        assert (decision["action"] == "decline") == cheaper


def test_average_reference_ranks_largest_contributions():
    worst = {"income": 1e4, "home": "rent", "months_employed": 0, "late": 5, "region": "01"}
    score, decision, _ = decide_with_threshold(0.1, worst)
    assert decision["reason_reference"] == "average"
    fields = [reason["field"] for reason in decision["reasons"]]
    assert fields == ["late", "income", "months_employed", "home"]
    assert [r["contribution"] for r in decision["reasons"]] == [
        score["contributions"][field] for field in fields
    ]
    assert decision["reasons"][1]["code"] == "INC"


def test_low_threshold_uses_threshold_reference():
    halfway = 1 / (1 + math.exp(4.3)) / 2 + 1 / (1 + math.exp(3.5)) / 2
    decision = decide_with_threshold(halfway).decision
    assert decision["reason_reference"] == "threshold"
    assert decision["reasons"][0]["field"] == "months_employed"
    assert decision["reasons"][0]["contribution"] == pytest.approx(0.5 + 0.15)


def test_reference_falls_back_to_best_values():
    engine = DecisionEngine(Scorer(build_small_model(bands=())))
    assert decide(BEST_APPLICATION, ThresholdPricing(threshold=0), engine).decision["reasons"] == []
    decision = decide(
        BEST_APPLICATION | {"home": "mortgage"}, ThresholdPricing(threshold=0), engine
    ).decision
    assert decision["reason_reference"] == "best"
    (reason,) = decision["reasons"]
    assert (reason["field"], reason["contribution"]) == ("home", pytest.approx(0.2))


def test_improvable_decline_has_reasons():
    random = np.random.default_rng(1)
    for application in generate_applications(300, seed=1):
        score, decision, _ = decide_with_threshold(
            float(random.choice([0, 0.005, 0.02, 0.05, 0.1])), application
        )
        if (
            decision["action"] == "decline"
            and score["pd"] > decide_with_threshold(0, BEST_APPLICATION).score["pd"]
        ):
            contributions = [reason["contribution"] for reason in decision["reasons"]]
            assert 1 <= len(contributions) <= 4
            assert contributions == sorted(contributions, reverse=True)
            assert contributions[-1] > 0


def test_keys_keep_the_order_of_stored_responses():
    pricing = PricingColumns.from_rows([{"exposure": 9000, "lgd": 0.6, "profit": 300}])
    (record,) = ENGINE.build_records(ENGINE.scorer.encode([APPLICATION]), pricing, [True])
    record.score.warnings_omitted = 1
    score, decision, _ = record.to_row()
    assert " ".join(score) == (
        "pd horizon_months log_odds points grade warnings baseline contributions warnings_omitted"
    )
    assert " ".join(decision) == (
        "action pd horizon_months threshold expected_cost_approve expected_cost_decline "
        "reasons reason_reference expected_loss"
    )


def test_annuity_with_zero_costs_is_approved():
    """At a PD of 1, a loan with no interest and no loss has two costs of exactly 0."""
    engine = DecisionEngine(Scorer(build_monthly_model(baseline=60)))
    rates = {"annual_rate": 0, "lgd": 0, "discount_rate": 0}
    pricing = parse_pricing({"amount": 1_000, "term_months": 1, **rates})
    (row,) = engine.build_rows(engine.scorer.encode([LOAN | {"term": 1}]), [pricing], [False])
    assert (row.decision["action"], row.decision["threshold"]) == ("approve", 1)
