"""Generate synthetic loans with a known true PD, for the demo, tests and benchmarks."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.optimize import brentq

from pdscore.scoring.odds import sigmoid
from pdscore.scoring.target import Days, count_months
from pdscore.scoring.values import Floats, Ints

TARGET = "defaulted"
ID = "application_id"
DATE = "applied_on"
STATUS = "status"
DURATION = "months_observed"
TERM = "term_months"
INTEREST_RATE = "interest_rate"
HORIZON_MONTHS = 12

_HOME_EFFECTS = {"mortgage": 0.0, "own": -0.25, "rent": 0.3}
_PURPOSE_EFFECTS = {
    "car": -0.2,
    "consolidation": 0.1,
    "education": 0.0,
    "home": -0.1,
    "business": 0.55,
}
_BUREAU_FACTORS = 4
_PEAK_HAZARD_MONTH = 14
_AS_OF = np.datetime64("2025-12-31")
_OBSERVED_DAYS = (31, 4 * 365)


@dataclass(frozen=True)
class SyntheticDataset:
    frame: pl.DataFrame
    """The id, the date, the fields and the outcome."""
    true_pd: Floats
    """With durations, the PD within `HORIZON_MONTHS`."""


def synthetic_book(
    rows: int = 20_000,
    *,
    seed: int = 0,
    default_rate: float = 0.06,
    fields: int = 12,
    durations: bool = False,
) -> SyntheticDataset:
    """Generate loans from a population that does not depend on `seed`.

    Args:
        rows: The number of loans.
        seed: The seed of the sample.
        default_rate: The population's mean PD.
        fields: The number of fields. Any after the first 12 are correlated bureau attributes.
        durations: Generate four years of loans, most of them still open. `status` (default,
            prepaid, matured or open) and `months_observed` replace `defaulted`, `term_months` and
            the annual `interest_rate` are always present, and PDs are those within 12 months.

    Returns:
        The table as `frame`, and the PD from which each outcome was drawn as `true_pd`.
    """
    rng = np.random.default_rng(seed)
    columns, risk, terms = _generate_population(rng, rows, fields)
    _, reference_risk, _ = _generate_population(np.random.default_rng(2**32), 50_000, fields)
    mean_risk = reference_risk.mean()

    def compute_pd(values: Floats, shift: float) -> Floats:
        if not durations:
            return sigmoid(values + shift)
        return _compute_horizon_pd(values + shift, _compute_prepayment_hazard(values - mean_risk))

    shift = brentq(lambda x: compute_pd(reference_risk, x).mean() - default_rate, -50, 50)
    true_pd = compute_pd(risk, shift)
    if durations:
        dates, outcomes = _draw_histories(rng, risk + shift, risk - mean_risk, terms)
    else:
        days = np.sort(rng.integers(0, 3 * 365, rows)).astype("timedelta64[D]")
        dates = np.datetime64("2022-01-01") + days
        outcomes = {TARGET: pl.Series(rng.random(rows) < true_pd).cast(pl.Int8)}
    frame = pl.DataFrame({DATE: dates, **columns, **outcomes}, nan_to_null=True).select(
        ("SYNTHETIC-" + pl.int_range(1, rows + 1).cast(pl.String).str.zfill(7)).alias(ID),
        pl.all(),
    )
    return SyntheticDataset(frame, true_pd)


def _compute_default_hazard(peak_log_odds: Floats, month: int) -> Floats:
    """Return the hazard in `month`, which rises to `peak_log_odds` and then falls."""
    relative_age = month / _PEAK_HAZARD_MONTH
    return sigmoid(peak_log_odds + np.log(relative_age) + 1 - relative_age)


def _compute_prepayment_hazard(centred_risk: Floats) -> Floats:
    """Return the monthly hazard among loans that do not default. Safer borrowers prepay more."""
    return sigmoid(-4.6 - 0.25 * centred_risk)


def _compute_horizon_pd(peak_log_odds: Floats, prepayment_hazard: Floats) -> Floats:
    pd, survival = np.zeros(len(peak_log_odds)), np.ones(len(peak_log_odds))
    for month in range(1, HORIZON_MONTHS + 1):
        default_hazard = _compute_default_hazard(peak_log_odds, month)
        pd += survival * default_hazard
        survival *= (1 - default_hazard) * (1 - prepayment_hazard)
    return pd


def _draw_histories(
    rng: np.random.Generator, peak_log_odds: Floats, centred_risk: Floats, terms: Ints
) -> tuple[Days, dict[str, pl.Series]]:
    """Return the start dates, and the columns of each loan's price and of its state at `_AS_OF`."""
    rows, (min_days, max_days) = len(terms), _OBSERVED_DAYS
    # Lending grows over time, so recent loans outnumber old ones.
    ages = np.sort(rng.triangular(min_days, min_days, max_days, rows))[::-1]
    dates = _AS_OF - ages.astype("timedelta64[D]")
    months = np.minimum(count_months(dates, _AS_OF), terms)
    status = np.where(months == terms, "matured", "open")
    prepayment_hazard = _compute_prepayment_hazard(centred_risk)
    for month in range(1, months.max(initial=0) + 1):
        default_draws, prepayment_draws = rng.random((2, rows))
        defaults = default_draws < _compute_default_hazard(peak_log_odds, month)
        prepays = (prepayment_draws < prepayment_hazard) & (month < terms)
        ends = (defaults | prepays) & (month <= months)
        status[ends], months[ends] = np.where(defaults[ends], "default", "prepaid"), month
    rates = 0.06 + 0.24 * sigmoid(0.8 * centred_risk + 0.5 * rng.standard_normal(rows) - 0.7)
    columns = {TERM: terms, INTEREST_RATE: rates.round(4), STATUS: status, DURATION: months}
    return dates, {name: pl.Series(values) for name, values in columns.items()}


def _generate_population(
    rng: np.random.Generator, rows: int, fields: int
) -> tuple[dict[str, Floats | pl.Series], Floats, Ints]:
    """Return the first `fields` columns, their total log-odds up to a constant, and the terms."""
    stress, wealth = rng.standard_normal((2, rows))
    named, effects = _generate_named_fields(rng, stress, wealth)
    columns = dict(list(named.items())[:fields])
    risk = np.zeros(rows)
    for names, effect in effects:
        if names <= columns.keys():
            risk += effect
    factors = rng.standard_normal((_BUREAU_FACTORS, rows))
    for number in range(1, fields - len(named) + 1):
        level = 0.3 * stress + 0.6 * factors[number % _BUREAU_FACTORS]
        level += 0.7 * rng.standard_normal(rows)
        risk += 0.35 / number**0.5 * (np.tanh(level), -level / 2, 0 * level)[number % 3]
        columns[f"bureau_{number:02}"] = (np.exp(level + 5) if number % 2 else level * 10).round(2)
    return columns, risk, np.asarray(named[TERM], np.intp)


def _generate_named_fields(
    rng: np.random.Generator, stress: Floats, wealth: Floats
) -> tuple[dict[str, Floats | pl.Series], list[tuple[set[str], Floats]]]:
    rows = len(stress)

    def draw_noise() -> Floats:
        return rng.standard_normal(rows)

    income = np.exp(10.8 + 0.4 * wealth + 0.25 * draw_noise()).round(-2)
    score = (690 - 45 * stress + 10 * wealth + 30 * draw_noise()).clip(300, 850).round()
    utilisation = sigmoid(0.9 * stress + 0.8 * draw_noise() - 0.3).round(3)
    home = np.searchsorted([-0.1, 0.35], 0.7 * draw_noise() - 0.6 * wealth)
    employed = np.exp(3.7 + 0.3 * wealth + 0.9 * draw_noise()).clip(0, 480).round()
    employed[rng.random(rows) < 0.08] = np.nan
    debt = np.exp(-1.4 + 0.25 * stress - 0.15 * wealth + 0.3 * draw_noise()).round(3)
    amount = (income * np.exp(-1.6 + 0.55 * draw_noise())).clip(1000, 60_000).round(-2)
    late = rng.poisson(np.exp(-1.5 + 0.8 * stress))
    since_late = np.where(late > 0, rng.integers(1, 25, rows), np.nan)
    enquiries = rng.poisson(np.exp(0.1 + 0.4 * stress))
    purpose = rng.choice(len(_PURPOSE_EFFECTS), rows, p=[0.22, 0.45, 0.08, 0.17, 0.08])
    term = rng.choice([24, 36, 60], rows, p=[0.2, 0.5, 0.3])
    columns: dict[str, Floats | pl.Series] = {
        "income": income,
        "bureau_score": pl.Series(score).cast(pl.Int64),
        "utilisation": utilisation,
        "home": pl.Series(list(_HOME_EFFECTS)).gather(home),
        "months_employed": employed,
        "debt_to_income": debt,
        "loan_amount": amount,
        "late_payments": pl.Series(late),
        "months_since_late": since_late,
        "enquiries": pl.Series(enquiries),
        "purpose": pl.Series(list(_PURPOSE_EFFECTS)).gather(purpose),
        "term_months": pl.Series(term),
    }
    effects = [
        ({"income"}, -0.55 * np.log(income)),
        ({"bureau_score"}, -0.9 * np.tanh((score - 680) / 80)),
        ({"utilisation"}, 2.2 * (utilisation - 0.3) ** 2),
        ({"home"}, np.array(list(_HOME_EFFECTS.values()))[home]),
        ({"months_employed"}, np.nan_to_num(0.6 * np.exp(-employed / 24), nan=0.55)),
        ({"debt_to_income"}, 2.5 * (debt - 0.3).clip(0, 0.5)),
        ({"loan_amount"}, 0.3 * np.log(amount)),
        ({"late_payments"}, 0.2 * np.minimum(late, 3)),
        ({"months_since_late"}, np.nan_to_num(0.5 * np.exp(-since_late / 8))),
        ({"enquiries"}, 0.1 * np.minimum(enquiries, 6)),
        ({"purpose"}, np.array(list(_PURPOSE_EFFECTS.values()))[purpose]),
        ({"term_months"}, 0.012 * term),
        ({"utilisation", "term_months"}, 1.5 * (utilisation - 0.45) * (term == 60)),
    ]
    return columns, effects
