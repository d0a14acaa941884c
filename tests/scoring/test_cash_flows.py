import numpy as np
import pytest

from pdscore.scoring.cash_flows import CashFlows


def build_cash_flows(default, prepayment, terms, lgd, discount_rate, cost=0.0):
    """Build cash flows from hazards, months × loans."""
    survival = np.cumprod(1 - default - prepayment, axis=0) / (1 - default - prepayment)
    curves = (
        np.pad(np.cumsum(survival * x, axis=0), ((1, 0), (0, 0))) for x in (default, prepayment)
    )
    ones = np.ones(default.shape[1])
    return CashFlows(*curves, np.atleast_1d(terms), lgd * ones, discount_rate * ones, cost * ones)


def find_break_even_rate(cash_flows, rate):
    return cash_flows.find_break_even_rate(rate, cash_flows.compute_value(rate).expected_profit)


@pytest.mark.parametrize(("prepayment", "term"), [(0.0, 12), (0.02, 60), (0.1, 360), (0.0, 1)])
def test_break_even_rate_under_constant_hazards(prepayment, term):
    hazards = np.full((term, 1), 0.005), np.full((term, 1), prepayment)
    cash_flows = build_cash_flows(*hazards, term, lgd=0.6, discount_rate=0.06)
    rate = find_break_even_rate(cash_flows, np.array([0.15]))
    assert rate == pytest.approx(0.096482, abs=5e-7)


def test_defaulted_balance_matches_the_standard_formulas():
    """The Bond Market Association's example SF-30."""
    default, prepayment = np.full((2, 360, 1), 0.01)
    default[-12:] = 0
    cash_flows = build_cash_flows(default, prepayment, 360, lgd=1.0, discount_rate=0.0)
    loss = cash_flows.compute_value(np.array([0.08])).expected_loss
    assert round(1e8 * loss[0]) == 47_576_640


def test_expected_profit_and_loss_match_simulated_cash_flows():
    generator, loan_count, term, rate = np.random.default_rng(0), 200_000, 48, 0.148 / 12
    default, prepayment = generator.uniform(0, 0.03, (2, term, 1))
    instalment, balance = rate / (1 - (1 + rate) ** -term), 1.0
    profits, losses = np.full(loan_count, -1.02), np.zeros(loan_count)
    is_open, has_defaulted = np.ones(loan_count, bool), np.zeros(loan_count, bool)
    for month in range(term):
        draw, discount = generator.random(loan_count), 1.005 ** -(month + 1)
        defaults = is_open & (draw < default[month])
        prepays = is_open & (draw > 1 - prepayment[month])
        losses += defaults * discount * 0.6 * balance
        profits += defaults * discount * 0.4 * balance
        balance = balance * (1 + rate) - instalment
        profits += discount * ((is_open & ~defaults) * instalment + prepays * balance)
        is_open &= ~defaults & ~prepays
        has_defaulted |= defaults
    cash_flows = build_cash_flows(default, prepayment, term, 0.6, 0.06, cost=0.02)
    value = cash_flows.compute_value(np.array([0.148]))
    simulated = (has_defaulted, profits, losses, profits * has_defaulted)
    for expected, outcomes in zip(value, simulated, strict=True):
        assert expected == pytest.approx(outcomes.mean(), abs=4 * outcomes.std() / loan_count**0.5)


def test_profit_is_zero_at_the_break_even_rate():
    generator, loan_count = np.random.default_rng(1), 500
    default = np.tile(10 ** generator.uniform(-5, -0.3, loan_count), (360, 1))
    prepayment = (1 - default) * 10 ** generator.uniform(-4, -0.5, loan_count)
    lgd, discount_rate, cost, rate = generator.random((4, loan_count)) ** 3
    terms = generator.integers(1, 361, loan_count)
    cash_flows = build_cash_flows(default, prepayment, terms, lgd, discount_rate, cost)
    profit = cash_flows.compute_value(find_break_even_rate(cash_flows, rate)).expected_profit
    assert abs(profit).max() < 1e-8
