import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from pdscore.scoring.errors import SettingsError
from tests.training.datasets import build_frame, generate_loans, mark_slow_cases, train_model


def generate_sparse_loans(rows=6_000, noise=12, seed=0):
    """Generate three predictive fields of decreasing strength, a near-duplicate and noise."""
    x = np.random.default_rng(seed).normal(size=(4 + noise, rows))
    columns = {"strong": x[0], "middle": x[1], "weak": x[2], "twin": x[0] + 0.15 * x[3]}
    columns |= {f"noise_{number}": values for number, values in enumerate(x[4:])}
    return build_frame(columns, 1.2 * x[0] - 0.7 * x[1] + 0.4 * x[2] - 2.2, seed)


def get_field_choices(model):
    return {choice.name: choice for choice in model.artifact.pipeline.selection.fields}


def get_field_names(model):
    return [field.name for field in model.fields]


def test_selection_keeps_predictive_fields_and_explains_every_column():
    frame = generate_sparse_loans()
    model = train_model(frame)
    choices = get_field_choices(model)
    assert get_field_names(model)[:3] == list(choices)[:3] == ["strong", "middle", "weak"]
    assert len(model.fields) <= 5
    assert {name for name, choice in choices.items() if choice.is_selected} == set(
        get_field_names(model)
    )
    assert choices.keys() == set(frame.columns) - {"y"}
    assert (choices["twin"].cause, choices["twin"].redundant_with) == ("redundant", "strong")
    assert {choice.cause for choice in choices.values()} == {
        "selected",
        "redundant",
        "adds nothing",
    }
    losses = {trial.fields: trial.log_loss for trial in model.artifact.pipeline.selection.losses}
    assert losses[1] > losses[2] > losses[3] < losses[max(losses)]


def test_stated_drop_cost_matches_refit():
    frame = generate_sparse_loans(noise=0).drop("twin")

    def compute_training_loss(model):
        pds = model.predict_pd(frame.select(get_field_names(model)))
        return -np.log(np.where(frame["y"] == 1, pds, 1 - pds)).mean()

    full_model, reduced_model = (
        train_model(table, holdout=0) for table in (frame, frame.drop("middle"))
    )
    stated = float(get_field_choices(full_model)["middle"].why.split("about ")[1].split("%")[0])
    actual = compute_training_loss(reduced_model) / compute_training_loss(full_model) - 1
    assert stated == pytest.approx(100 * actual, rel=0.2)


def test_only_one_exact_duplicate_is_selected():
    frame = generate_sparse_loans(noise=0).drop("twin")
    grade = (pl.col("strong") * 2).round().clip(-4, 4)
    frame = frame.with_columns(
        strong=grade / 3, double=grade / 1.5, band="band " + grade.cast(pl.Int8).cast(pl.String)
    )
    assert len({"strong", "double", "band"} & set(get_field_names(train_model(frame)))) == 1


@pytest.mark.parametrize("correlation", mark_slow_cases([0.99, 0.92]))
def test_correlated_fields_with_predictive_difference_are_selected(correlation):
    first, other, *noise = np.random.default_rng(0).normal(size=(8, 4_000))
    second = correlation * first + (1 - correlation**2) ** 0.5 * other
    columns = {"a": first, "b": second} | {f"noise_{i}": x for i, x in enumerate(noise)}
    model = train_model(build_frame(columns, (first - second) / (first - second).std() - 2))
    assert {"a", "b"} <= set(get_field_names(model))
    assert model.metrics.auc > 0.7


@pytest.mark.parametrize(
    "settings", mark_slow_cases([{}, {"shapes": "monotone"}, {"basis": "linear"}])
)
def test_max_fields_keeps_strongest_and_counts_included_fields(settings):
    frame = generate_sparse_loans(3_000, noise=3).drop("twin")
    model = train_model(frame, max_fields=2, **settings)
    assert (get_field_names(model), get_field_choices(model)["weak"].cause) == (
        ["strong", "middle"],
        "over max_fields",
    )
    model = train_model(frame, max_fields=2, include=["noise_1"], **settings)
    assert (get_field_names(model), get_field_choices(model)["noise_1"].cause) == (
        ["strong", "noise_1"],
        "forced",
    )


def test_including_more_than_max_fields_is_rejected():
    with pytest.raises(SettingsError, match=r"constraints force 2 fields .* max_fields is 1"):
        train_model(generate_sparse_loans(500), max_fields=1, include=["weak", "twin"])


def test_linear_basis_keeps_every_field():
    frame = generate_sparse_loans(1_000)
    assert get_field_names(train_model(frame, basis="linear")) == frame.columns[:-1]


@pytest.mark.parametrize(
    "settings", mark_slow_cases([{"max_fields": 4}, {}, {"resample": "smote"}])
)
def test_predictions_are_invariant_to_column_order(settings):
    frame = generate_loans().with_columns(copy=pl.col("utilisation"))
    model, reversed_model = train_model(frame, **settings), train_model(frame[:, ::-1], **settings)
    assert get_field_names(model) == get_field_names(reversed_model)[::-1]
    assert model.predict_pd(frame) == pytest.approx(reversed_model.predict_pd(frame), abs=1e-12)


def test_sampling_weights_do_not_suppress_weak_fields():
    frame = generate_sparse_loans(3_000).with_columns(weight=50 - 49 * pl.col("y"))
    assert {"middle", "weak"} <= set(get_field_names(train_model(frame, weight="weight")))


@pytest.mark.system
def test_selection_on_noise_does_not_inflate_out_of_fold_auc():
    def compute_out_of_fold_auc(seed):
        x = np.random.default_rng(seed).normal(size=(300, 600))
        frame = build_frame(
            {f"x{i}": values for i, values in enumerate(x)}, np.full(600, -1.0), seed
        )
        return train_model(frame, holdout=0).metrics.auc

    assert np.mean([compute_out_of_fold_auc(seed) for seed in range(3)]) == pytest.approx(
        0.5, abs=0.05
    )


@pytest.mark.system
def test_screening_finds_every_effect_type_in_wide_table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 6_000))
    x[1:30] = x[0] + 0.1 * x[1:30]  # Near-duplicates must not displace the other fields.
    x[31] = 0.92 * x[30] + 0.39 * x[31]
    absent, level = rng.random(6_000) < 0.1, rng.choice(list("abcde"), 6_000)
    true_log_odds = (
        x[0] + 4 * (x[30] - x[31]) + 0.3 * x[32] ** 2 + absent + 0.8 * (level == "c") - 3.3
    )
    x[33, absent] = np.nan
    frame = build_frame(
        {f"x{i}": values for i, values in enumerate(x)} | {"kind": level}, true_log_odds
    )
    model = train_model(frame[:4_000], holdout=0, include=["x199"])
    assert {"x30", "x31", "x32", "x33", "kind", "x199"} <= set(get_field_names(model))
    assert len(model.fields) < 12
    assert sum(choice.cause == "screened out" for choice in get_field_choices(model).values()) > 100
    best = roc_auc_score(frame["y"][4_000:], true_log_odds[4_000:])
    assert roc_auc_score(frame["y"][4_000:], model.predict_pd(frame[4_000:])) > best - 0.025


@pytest.mark.parametrize(
    "settings", [{}, {"include": ["flag"]}, {"include": ["flag"], "max_fields": 1}]
)
@pytest.mark.parametrize("seed", range(3))
def test_flag_unseen_by_one_fold_does_not_stop_training(settings, seed):
    x = np.random.default_rng(seed).normal(size=(3, 200))
    columns = {"a": x[0], "b": x[1], "c": x[2], "flag": (np.arange(200) == 0).astype(int)}
    frame = build_frame(columns, np.full(200, -1.0), seed)
    model = train_model(frame, holdout=0, **settings)
    assert model.predict_pd(frame).mean() == pytest.approx(frame["y"].mean(), abs=0.03)
    assert ("flag" in get_field_names(model)) == bool(settings)


def test_number_is_kept_over_a_category_that_bins_it():
    rate = np.random.default_rng(0).normal(size=6_000)
    grade = [f"G{index}" for index in np.digitize(rate, np.linspace(-2, 2, 34))]
    model = train_model(build_frame({"rate": rate, "grade": grade}, 0.5 * rate - 2), holdout=0)
    assert [field.name for field in model.fields] == ["rate"]
