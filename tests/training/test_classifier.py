import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from pdscore.training import PDClassifier
from tests.training.datasets import generate_loans, train_model

EXPECTED_FAILURES = {"check_sample_weight_equivalence_on_dense_data": "the inner folds differ"}


@pytest.fixture(scope="module")
def table():
    frame = pd.DataFrame(generate_loans(1_500).to_dict(as_series=False))
    return frame.drop(columns="y"), frame["y"].to_numpy()


@parametrize_with_checks([PDClassifier()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("basis", ["curves", "linear"])
def test_integer_weights_equal_repeated_rows_before_calibration(table, basis):
    x, y = table
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    copies = np.repeat(np.arange(len(y)), weights)

    def fit_raw_log_odds(*arguments):
        fixed = {"include": list(x.columns), "shapes": "free", "pairs": 0, "penalty": 50}
        estimator = PDClassifier(basis=basis, components=12, **fixed).fit(*arguments)
        calibrator = estimator.pipeline_.calibrator
        return (estimator.decision_function(x) - calibrator.intercept) / calibrator.slope

    assert fit_raw_log_odds(x, y, weights) == pytest.approx(
        fit_raw_log_odds(x.iloc[copies], y[copies]), abs=1e-5
    )


@pytest.mark.system
def test_predictions_are_invariant_to_weight_scale(table):
    weights = np.random.default_rng(0).uniform(0.5, 2, len(table[1]))
    small, large = (PDClassifier().fit(*table, weights * unit) for unit in (2**-10, 2**14))
    assert np.array_equal(small.predict_proba(table[0]), large.predict_proba(table[0]))


@pytest.mark.system
def test_predictions_match_train(table):
    expected = train_model(generate_loans(1_500), holdout=0).predict_pd(generate_loans(1_500))
    assert np.array_equal(PDClassifier().fit(*table).predict_proba(table[0])[:, 1], expected)


@pytest.mark.system
def test_supports_cross_validation_and_grid_search(table):
    assert cross_val_score(PDClassifier(), *table, cv=3, scoring="roc_auc").min() > 0.7
    grid = {"components": np.array([1, 15])}
    search = GridSearchCV(PDClassifier(basis="linear"), grid, cv=3, scoring="neg_log_loss")
    assert search.fit(*table).best_params_ == {"components": 15}


def test_refitted_estimator_uses_new_model(table):
    X, y = table
    estimator = PDClassifier(basis="linear").fit(X, y)
    before = estimator.predict_proba(X)
    after = estimator.fit(X, 1 - y).predict_proba(X)
    assert after[:, 0] == pytest.approx(before[:, 1], abs=0.1)


def test_fit_does_not_mutate_frame():
    frame = generate_loans(500).drop("y").rename({"income": " income "})
    names = frame.columns
    PDClassifier().fit(frame, generate_loans(500)["y"]).predict(frame)
    assert frame.columns == names


def test_unseen_level_raises_or_warns(table):
    unseen_level = table[0].assign(home="boat")
    with pytest.raises(ValueError, match="home is a level not seen in training"):
        PDClassifier(pairs=0, include=["home"]).fit(*table).predict_proba(unseen_level)
    with pytest.warns(UserWarning, match="home .* scored at the field's average"):
        PDClassifier(pairs=0, include=["home"], unknown="average").fit(*table).predict_proba(
            unseen_level
        )


def test_array_fields_are_declared_by_position():
    frame = generate_loans().select("income", pl.col("term_months"), "y")
    fields = {"x0": {"direction": "decreasing"}, "x1": {"type": "category"}}
    model = PDClassifier(fields=fields).fit(frame.drop("y").to_numpy(), frame["y"]).model_
    assert (model.fields[0].direction, model.fields[1].levels) == ("decreasing", ("24", "36", "60"))


@pytest.mark.system
def test_object_columns_of_numbers_stay_numeric(table):
    x, y = table[0].dropna(axis=1), table[1]
    expected = PDClassifier(pairs=0).fit(x, y).predict_proba(x)
    imputer = SimpleImputer(strategy="most_frequent").set_output(transform="pandas")
    pipeline = make_pipeline(imputer, PDClassifier(pairs=0)).fit(x, y)
    assert np.array_equal(pipeline.predict_proba(x), expected)
    as_text = x.astype({"utilisation": str})
    assert np.array_equal(PDClassifier(pairs=0).fit(as_text, y).predict_proba(as_text), expected)


def test_placeholder_in_numeric_column_is_rejected_by_name(table):
    filled = table[0].astype(object).fillna("filler")
    with pytest.raises(ValueError, match=r'months_employed: "filler" is not a finite number'):
        PDClassifier().fit(filled, table[1])


def test_capped_estimator_accepts_unused_columns(table):
    x, y = table
    estimator = PDClassifier(max_fields=2, shapes="monotone", include=["Purpose"]).fit(x, y)
    names = [field.name for field in estimator.model_.fields]
    assert (len(names), "purpose" in names, len(estimator.model_.unused)) == (2, True, 10)
    exported = PDClassifier.from_model(estimator.model_)
    for columns in (x, x[names]):
        assert np.array_equal(exported.predict_proba(columns), estimator.predict_proba(x))
