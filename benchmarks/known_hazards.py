"""Synthetic loans with known monthly hazards of default and prepayment."""

from dataclasses import dataclass

import numpy as np
import polars as pl

MAX_AGE = 60
SETTINGS = {
    "target": "status",
    "bad": "default",
    "prepaid": "prepaid",
    "good": ["open", "matured"],
    "duration": "months",
    "term": "term",
}


@dataclass(frozen=True)
class Scenario:
    """The features of a population's hazards."""

    is_humped: bool = False
    """The default hazard peaks in month 14, instead of being constant."""
    fading: float = 0.0
    """The fraction of the risk's effect that is lost per unit of ln(age)."""
    prepayment_effect: float = 0.0
    """The log hazard ratio of prepayment per standard deviation of `savings`."""
    default_factor: float = 1.0
    """Multiplies every default hazard."""
    prepayment_factor: float = 1.0


SCENARIOS = {
    "constant": Scenario(),
    "humped": Scenario(is_humped=True),
    "fading": Scenario(fading=0.2),
    "prepayment depends on a field": Scenario(prepayment_effect=0.6),
    "all three": Scenario(True, 0.2, 0.6),
}


def generate_loans(scenario, row_count, seed=0, observed_months=None):
    """Return loans of the last four years, and their true cumulative PDs (months × loans).

    `observed_months` gives every loan the same observation period.
    """
    generator = np.random.default_rng([seed, row_count])
    score, income, savings, noise = generator.standard_normal((4, row_count))
    is_renter = generator.random(row_count) < 0.4
    terms = generator.choice([24, 36, 60], row_count, p=[0.2, 0.5, 0.3])
    risk = -0.6 * score - 0.4 * np.tanh(income) + 0.35 * is_renter + 0.2 * (terms == 60)
    ages = np.arange(1, MAX_AGE + 1)[:, None]
    level = 0.009 * ages / 14 * np.exp(1 - ages / 14) if scenario.is_humped else 0.006
    default = level * np.exp(risk * (1 - scenario.fading * np.log(ages / 6))) * (ages <= terms)
    prepayment = 0.015 * np.exp(scenario.prepayment_effect * savings) * (ages < terms)
    default, prepayment = scenario.default_factor * default, scenario.prepayment_factor * prepayment
    exited = 1 - np.cumprod(1 - default - prepayment, axis=0)
    survival = np.vstack([np.ones(row_count), 1 - exited[:-1]])
    true_pd = np.vstack([np.zeros(row_count), np.cumsum(survival * default, axis=0)])

    exit_index = (exited < generator.random(row_count)).sum(axis=0)
    cell = np.minimum(exit_index, MAX_AGE - 1), np.arange(row_count)
    is_default = generator.random(row_count) * (default + prepayment)[cell] < default[cell]
    observed_months = observed_months or generator.integers(1, 49, row_count)
    months = np.minimum(np.minimum(exit_index + 1, terms), observed_months)
    has_exited = exit_index < months
    status = np.select(
        [has_exited & is_default, has_exited, months == terms],
        ["default", "prepaid", "matured"],
        "open",
    )
    columns = {
        "score": (680 + 50 * score).round(),
        "income": np.exp(10.8 + 0.5 * income).round(-2),
        "savings": np.exp(8 + savings).round(),
        "noise": noise.round(3),
        "home": np.where(is_renter, "rent", "own"),
        "term": terms,
        "months": months,
        "status": status,
    }
    return pl.DataFrame(columns), true_pd
