import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from pdscore.model_store import Store
from pdscore.scoring.errors import StoreError
from pdscore.scoring.odds import sigmoid
from pdscore.scoring.scorer import Scorer
from pdscore.training import train
from pdscore.training.data.synthetic import TARGET, synthetic_book
from pdscore.training.fitting.fitted import compute_standardized_columns

ROWS, TRAINING_ROWS = 3_000, 2_400


@pytest.fixture(scope="module")
def loans():
    """With `date="period"`, exactly the last fifth is held out."""
    frame = synthetic_book(ROWS, default_rate=0.15, fields=5).frame
    return frame.drop("application_id", "applied_on").with_columns(period=np.arange(ROWS))


def train_by_period(frame, **settings):
    return train(frame, target=TARGET, date="period", pairs=0, **settings)


def replace_held_out(name, value):
    return pl.when(pl.col("period") >= TRAINING_ROWS).then(value).otherwise(name).alias(name)


def test_metrics_match_held_out_rows(loans):
    weights = np.random.default_rng(0).uniform(0.5, 2, ROWS)
    model = train_by_period(loans.with_columns(w=weights), weight="w")
    y, pd, held_out_weights = (
        loans[TARGET][TRAINING_ROWS:],
        model.predict_pd(loans[TRAINING_ROWS:]),
        weights[TRAINING_ROWS:],
    )
    actual = model.metrics
    assert (actual.judged_on, actual.rows, actual.defaults) == ("held-out", 600, y.sum())
    assert actual.auc == pytest.approx(metrics.roc_auc_score(y, pd, sample_weight=held_out_weights))
    assert actual.pr_area == pytest.approx(
        metrics.average_precision_score(y, pd, sample_weight=held_out_weights)
    )
    assert actual.log_loss == pytest.approx(metrics.log_loss(y, pd, sample_weight=held_out_weights))
    assert actual.mean_pd == pytest.approx(np.average(pd, weights=held_out_weights))
    assert all(check.passed for check in actual.checks)


def test_calibration_is_untested_without_holdout(loans):
    actual = train_by_period(loans, holdout=0).metrics
    assert actual.judged_on == "out-of-fold"
    assert actual.mean_pd == pytest.approx(actual.observed_rate, rel=0.05)
    assert "not independently tested" in actual.checks[1].detail


def test_unknown_held_out_values_are_averaged_and_counted(loans):
    model = train_by_period(loans.with_columns(replace_held_out("home", pl.lit("boat"))))
    assert (model.metrics.rows, model.metrics.unknown_rows) == (600, 600)
    assert model.artifact.model.unknown == "refuse"


def test_metrics_are_reweighted_to_base_rate(loans):
    shifted = train_by_period(loans, base_rate=0.01)
    y, pd = loans[TARGET][TRAINING_ROWS:].to_numpy(), shifted.predict_pd(loans[TRAINING_ROWS:])
    rate = loans[TARGET][:TRAINING_ROWS].mean()
    weights = np.where(y, 0.01 / rate, 0.99 / (1 - rate))
    assert shifted.metrics.mean_pd == pytest.approx(np.average(pd, weights=weights))
    assert shifted.metrics.pr_area == pytest.approx(
        metrics.average_precision_score(y, pd, sample_weight=weights)
    )
    assert all(check.passed for check in shifted.metrics.checks)
    population = shifted.artifact.evidence.performance.get_population_histogram()
    assert (population.mean_pd, population.observed_rate) == pytest.approx((0.01, 0.01), rel=0.3)


def test_single_outcome_holdout_still_tests_calibration(loans):
    actual = train_by_period(loans.with_columns(replace_held_out(TARGET, 0))).metrics
    assert actual.judged_on == "out-of-fold"
    assert [check.passed for check in actual.checks[:3]] == [True, False, True]


def test_underestimated_pds_require_forced_promotion(tmp_path):
    dataset = synthetic_book(15_000, fields=3)
    period = np.arange(15_000)
    true_pd = dataset.true_pd * np.where(period < 12_000, 1, 2)
    defaults = pl.Series(TARGET, np.random.default_rng(1).random(15_000) < true_pd)
    store = Store(tmp_path)
    train_by_period(dataset.frame.with_columns(defaults, period=period)).save(store)
    assert store.champion() is None
    with pytest.raises(StoreError, match="PDs are too low"):
        store.promote(1)
    assert store.promote(1, force="The downturn has passed.").failed_checks


def test_stability_matches_real_refits():
    """With two collinear fields, the weights are stable with one component but not with two."""
    rng = np.random.default_rng(0)
    common, rows = rng.standard_normal(4_000), 4_000
    frame = pl.DataFrame({name: common + 0.1 * rng.standard_normal(rows) for name in "ab"})
    frame = frame.with_columns(y=rng.random(rows) < sigmoid(common - 1))
    artifact = train(
        frame, target="y", basis="linear", components=1, penalty=1.0, holdout=0
    ).artifact
    coded, pipeline = frame.select("a", "b").to_numpy().T, artifact.pipeline
    columns = compute_standardized_columns(pipeline, artifact.model.fields, coded)
    pd = Scorer(artifact.model).score(coded).pd

    def compute_refit_std(loadings):
        fits = (
            LogisticRegression().fit(columns @ loadings.T, rng.random(rows) < pd) for _ in range(60)
        )
        return np.std([(fit.coef_ @ loadings)[0, 0] for fit in fits])

    effect = artifact.evidence.structure.fields["a"]
    assert effect.spread_with_pca == pytest.approx(
        compute_refit_std(np.array(pipeline.loadings)), rel=0.35
    )
    assert effect.spread_without_pca == pytest.approx(compute_refit_std(np.eye(2)), rel=0.35)
    assert effect.spread_without_pca > 5 * effect.spread_with_pca


def test_evidence_size_is_bounded():
    frame = synthetic_book(60_000, fields=3).frame
    evidence = train(frame, target=TARGET, basis="linear", holdout=0.5).artifact.evidence
    assert len(evidence.model_dump_json()) < 60_000


@pytest.mark.system
def test_checks_pass_valid_models_and_fail_faulty_ones():
    from benchmarks.checks import iter_failed_seeds

    assert len(list(iter_failed_seeds("sound", range(200)))) < 2
    assert len(list(iter_failed_seeds("noise", range(20)))) >= 16
    assert len(list(iter_failed_seeds("half_the_truth", range(5)))) == 5
