import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import NumberField
from pdscore.training.data.dataset import Dataset, Outcomes
from pdscore.training.evaluation.leakage import measure_field_strengths
from tests.training.datasets import build_frame, generate_loans, train_model

NOISE = pl.lit(pl.Series(np.random.default_rng(5).normal(size=3_000)))
Y = pl.col("y")


def run_leak_check(frame, **settings):
    checks = train_model(frame, pairs=0, **settings).metrics.checks
    return next(check for check in checks if check.name == "leaks")


def test_leaking_field_stops_training():
    frame = generate_loans().with_columns(recovered=pl.col("y") * pl.col("loan_amount"))
    with pytest.raises(DataError, match=r"(?s)Probable leak.*recovered \(1\.000\)"):
        train_model(frame)
    assert train_model(frame, allow_leak=True).metrics.auc > 0.99


def test_leak_across_two_fields_stops_training():
    frame = generate_loans().with_columns(paid=pl.col("loan_amount") * (1.2 - 0.7 * pl.col("y")))
    with pytest.raises(DataError, match=r"(?s)Probable leak\. The model.*paid"):
        train_model(frame)


@pytest.mark.parametrize(
    ("name", "column", "expected_detail"),
    [
        ("score_today", NOISE - 2.2 * Y, "AUC 0.9"),
        ("fee", Y * (NOISE > 0.3) * pl.col("loan_amount"), "that good loans do not"),
        (
            "stage",
            pl.when(Y * (NOISE > 0) == 1).then(pl.lit("legal")),
            "good loans do not",
        ),
        ("total_pymnt", NOISE - 0.7 * Y, "named like what follows a loan"),
        ("sample_weight", 1 + (NOISE > Y) * 4, "give --weight sample_weight"),
    ],
)
def test_suspected_leak_fails_check_until_excluded_or_confirmed(name, column, expected_detail):
    frame = generate_loans().select("y", "income", "bureau_score", "loan_amount", **{name: column})
    check = run_leak_check(frame)
    assert not check.passed
    assert f"{name} (" in check.detail
    assert expected_detail in check.detail
    for remedy in ({"exclude": name}, {"allow": name.upper()}, {"allow_leak": True}):
        assert run_leak_check(frame, **remedy).passed


def test_strong_valid_fields_and_prior_charge_offs_are_not_suspected():
    assert run_leak_check(
        generate_loans().with_columns(score=NOISE - 1.5 * Y, prior_charge_off=NOISE.reverse() + Y)
    ).passed


@pytest.mark.parametrize("name", ["weight", "factor"])
def test_leak_error_suggests_sampling_weight(name):
    frame = generate_loans().with_columns((4.75 - 3.75 * Y).alias(name))
    with pytest.raises(DataError, match=f"give `weight=` {name}"):
        train_model(frame)
    model = train_model(frame, weight=name, pairs=0)
    assert model.metrics.mean_pd == pytest.approx(np.average(frame["y"], weights=frame[name]), 0.1)


def test_excluded_weight_adds_note():
    model = train_model(
        generate_loans().with_columns(weight=4.75 - 3.75 * Y), exclude="weight", pairs=0
    )
    assert any("give it as --weight" in note for note in model.artifact.provenance.notes)


@pytest.mark.parametrize(("rows", "rate"), [(2_000, 0.3), (50_000, 0.01), (50_000, 0.5)])
def test_field_auc_approximates_exact_auc(rows, rate):
    rng = np.random.default_rng(0)
    defaults = rng.random(rows) < rate
    coded = rng.normal(size=(5, rows)) + np.outer([0, 1, -2, 3, 20], defaults)
    fields = tuple(NumberField(name=str(index)) for index in range(5))
    for strength in measure_field_strengths(Dataset(fields, coded, Outcomes(defaults)), seed=0):
        exact = roc_auc_score(defaults, coded[int(strength.name)])
        assert strength.auc == pytest.approx(
            max(exact, 1 - exact), abs=0.04 if exact < 0.95 else 0.01
        )


@pytest.mark.parametrize("name", ["charged_off_accounts", "total_payment_monthly", "expected_lgd"])
def test_application_time_names_are_not_suspected(name):
    assert run_leak_check(generate_loans().select("y", "income", **{name: NOISE + Y})).passed


@pytest.mark.parametrize("name", ["smp_wt", "factor"])
def test_leak_error_suggests_variable_weight(name):
    frame = generate_loans().with_columns((1 + (1 - Y) * (5 + NOISE.abs())).alias(name))
    with pytest.raises(DataError, match=f"give `weight=` {name}"):
        train_model(frame)


def test_rare_value_with_good_loans_is_not_suspected():
    defaults = np.arange(100_000) < 400
    flag = np.isin(np.arange(100_000), [*range(100), *range(500, 510)]).astype(float)
    dataset = Dataset((NumberField(name="bankrupt"),), flag[None], Outcomes(defaults))
    assert measure_field_strengths(dataset, seed=0)[0].suspicion is None


def build_ratio_leak(noise):
    """Return loans in which only `amount_due / amount` is a leak, blurred by `noise`."""
    rng = np.random.default_rng(0)
    columns = {f"signal_{index}": rng.normal(size=2_000) for index in range(6)}
    frame = build_frame(columns, -2 + 0.6 * sum(columns.values()))
    amount = rng.uniform(1_000, 4_000, len(frame))
    ratio = 1.1 + 0.2 * frame["y"].to_numpy() + rng.normal(0, noise, len(frame))
    return frame.with_columns(amount=amount, amount_due=amount * ratio)


def test_ratio_leak_error_names_only_its_columns():
    with pytest.raises(DataError, match=r"amount(_due)? / amount(_due)? has AUC") as error:
        train_model(build_ratio_leak(noise=0))
    assert "signal" not in str(error.value)


def test_noisy_ratio_leak_fails_check():
    frame = build_ratio_leak(noise=0.09)
    check = run_leak_check(frame)
    assert not check.passed
    assert "amount_due (" in check.detail
    assert "signal" not in check.detail
    assert run_leak_check(frame, exclude="amount_due").passed
