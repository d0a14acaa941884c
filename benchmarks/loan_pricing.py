"""Expected and realised profit on Lending Club's test loans, and the cost of pricing a large file.

python -m benchmarks.loan_pricing profit DATA_DIRECTORY
python -m benchmarks.loan_pricing file
"""

import argparse
import contextlib
import multiprocessing
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.known_hazards import SCENARIOS, SETTINGS, generate_loans
from benchmarks.scoring import measure_process
from benchmarks.term_structure import split_table
from pdscore.training import train

LGD, COST, DISCOUNT_RATE = 0.9, 150, 0.06


def compute_present_value(loans, months, defaults):
    """Return the profit of loans that pay for `months`, and then default or repay their balance."""
    amount, rate, term = (loans[name].to_numpy() for name in ("loan_amnt", "annual_rate", "term"))
    rate, discount, months = rate / 12, 1 / (1 + DISCOUNT_RATE / 12), np.minimum(months, term)
    instalment = amount * rate / (1 - (1 + rate) ** -term.astype(float))
    balance = instalment * (1 - (1 + rate) ** (months - term).astype(float)) / rate
    instalments = instalment * discount * (1 - discount**months) / (1 - discount)
    final_payment = balance * discount**months * np.where(defaults, (1 - LGD) * discount, 1)
    return instalments + final_payment - amount - COST


def measure_profit(options):
    training, loans = split_table(options.directory, "lendingclub")
    fields = training.drop("status", "months").columns
    model = train(training, **SETTINGS, holdout=0, unknown="average", allow=fields)
    loans = loans.with_columns(annual_rate=pl.col("int_rate") / 100)
    defaults = (loans["status"] == "default").to_numpy()
    realised = compute_present_value(loans, loans["months"].to_numpy(), defaults)
    pricings = {
        "The hazards": {
            "amount": "loan_amnt",
            "term_months": "term",
            "annual_rate": "annual_rate",
            "discount_rate": DISCOUNT_RATE,
            "cost": COST,
        }
    }
    for name, months in {"the whole term's margin": 600, "one year's margin": 12}.items():
        loans = loans.with_columns(pl.Series(name, compute_present_value(loans, months, False)))
        pricings[f"The 12-month PD against {name}"] = {"exposure": "loan_amnt", "profit": name}
    print(f"| Approving all | 100% | | {realised.mean():.0f} |")
    for title, pricing in pricings.items():
        result = model.decide(loans, lgd=LGD, **pricing)
        approved = (result["action"] == "approve").to_numpy()
        expected = (result["expected_cost_decline"] - result["expected_cost_approve"]).to_numpy()
        profits = (f"{np.mean(approved * profit):.0f} |" for profit in (expected, realised))
        print(f"| {title} | {approved.mean():.0%} |", *profits)


def write_loans(directory, row_count):
    loans, _ = generate_loans(SCENARIOS["all three"], 20_000)
    train(loans, **SETTINGS).save(f"{directory}/models")
    terms = np.random.default_rng(0).integers(12, 361, row_count)
    rows = loans.sample(row_count, with_replacement=True, seed=0).with_columns(term=terms)
    rows.write_parquet(f"{directory}/loans.parquet")


def measure_file(options):
    pricing = (
        "--amount savings --term-months term --annual-rate 0.15 --lgd 0.6 --discount-rate 0.06"
    )
    for row_count in (500_000, 2_000_000):
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            # A child's peak memory starts at its parent's size, so another process writes the file.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(write_loans, (directory, row_count))
            arguments = f"score loans.parquet --output priced.parquet {pricing}".split()
            seconds, megabytes = measure_process([sys.executable, "-m", "pdscore.cli", *arguments])
            print(f"| {row_count:,} | {seconds:.1f} s | {megabytes:.0f} MB |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    profit, file = map(commands.add_parser, ("profit", "file"))
    profit.add_argument("directory", type=Path)
    profit.set_defaults(run=measure_profit)
    file.set_defaults(run=measure_file)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
