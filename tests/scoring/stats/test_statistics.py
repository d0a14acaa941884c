import math

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from statsmodels.stats.contingency_tables import Table

from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.stats import calibration, ranking
from pdscore.scoring.stats.drift import compute_psi, compute_psi_noise_floor
from pdscore.scoring.stats.estimate import Estimate, estimate_weighted_mean
from pdscore.scoring.stats.histogram import ScoreHistogram


def generate_loans(row_count=600, seed=0, decimals=1):
    """Generate scores with many ties, outcomes and unequal weights."""
    random = np.random.default_rng(seed)
    log_odds = random.normal(-1.5, 1, row_count).round(decimals)
    return log_odds, random.random(row_count) < sigmoid(log_odds), random.uniform(0, 3, row_count)


def compute_delong_covariance(scores, defaults):
    """Compute the covariance of several scores' AUCs by brute force over all pairs."""
    wins = (np.sign(scores[:, defaults, None] - scores[:, None, ~defaults]) + 1) / 2
    return np.cov(wins.mean(2)) / defaults.sum() + np.cov(wins.mean(1)) / (~defaults).sum()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_scikit_learn(seed, weighted):
    log_odds, y, weights = generate_loans(seed=seed)
    weights = weights if weighted else None
    histogram, pd = ScoreHistogram.from_rows(log_odds, y, weights), sigmoid(log_odds)
    options = {"sample_weight": weights}
    regression = LogisticRegression(C=np.inf, tol=1e-10).fit(log_odds[:, None], y, **options)
    assert ranking.compute_auc(log_odds, y, weights) == pytest.approx(
        metrics.roc_auc_score(y, pd, **options)
    )
    assert ranking.estimate_auc(histogram).value == pytest.approx(
        metrics.roc_auc_score(y, pd, **options)
    )
    assert ranking.compute_pr_area(histogram) == pytest.approx(
        metrics.average_precision_score(y, pd, **options)
    )
    assert calibration.compute_log_loss(log_odds, y, weights) == pytest.approx(
        metrics.log_loss(y, pd, **options)
    )
    assert calibration.compute_brier_score(histogram) == pytest.approx(
        metrics.brier_score_loss(y, pd, **options)
    )
    assert calibration.estimate_calibration_slope(histogram).value == pytest.approx(
        regression.coef_[0, 0], abs=1e-5
    )


def test_ks_matches_scipy():
    log_odds, y, _ = generate_loans()
    expected = stats.ks_2samp(log_odds[y], log_odds[~y]).statistic
    assert ranking.compute_ks(ScoreHistogram.from_rows(log_odds, y)) == pytest.approx(expected)


def test_auc_variance_and_paired_test_match_delong():
    log_odds, y, noise = generate_loans()
    other_scores = (log_odds + noise).round(1)
    covariance = compute_delong_covariance(np.stack([log_odds, other_scores]), y)
    assert ranking.estimate_auc(ScoreHistogram.from_rows(log_odds, y)).variance == pytest.approx(
        covariance[0, 0]
    )
    difference = ranking.estimate_auc_difference(log_odds, other_scores, y)
    assert difference.value == pytest.approx(
        ranking.compute_auc(log_odds, y) - ranking.compute_auc(other_scores, y)
    )
    assert difference.variance == pytest.approx([1, -1] @ covariance @ [1, -1])
    z = abs(difference.value) / math.sqrt(difference.variance)
    assert difference.compute_p_two_sided(0) == pytest.approx(2 * stats.norm.sf(z))
    assert ranking.estimate_auc_difference(log_odds, log_odds, y).compute_p_two_sided(0) == 1


def test_duplicate_rows_in_group_keep_variance():
    log_odds, y, noise = generate_loans()
    original = ranking.estimate_auc_difference(log_odds, log_odds + noise, y)
    groups = np.repeat(np.arange(len(y)), 8)
    copied = ranking.estimate_auc_difference(
        log_odds[groups], (log_odds + noise)[groups], y[groups], groups=groups
    )
    assert copied.variance == pytest.approx(original.variance, rel=0.02)


def test_variances_match_weighted_simulation():
    histograms = [ScoreHistogram.from_rows(*generate_loans(seed=seed)) for seed in range(300)]
    for statistic in (ranking.estimate_auc, calibration.estimate_calibration_slope):
        actual = [statistic(histogram) for histogram in histograms]
        spread = np.var([estimate.value for estimate in actual])
        assert np.mean([estimate.variance for estimate in actual]) == pytest.approx(spread, rel=0.2)


def test_statistics_are_invariant_to_weight_scale():
    log_odds, y, weights = generate_loans()
    small, large = (
        ScoreHistogram.from_rows(log_odds, y, weights * factor) for factor in (1e-3, 1e6)
    )
    assert ranking.estimate_auc(small).variance == pytest.approx(
        ranking.estimate_auc(large).variance
    )
    assert small.effective_loans == pytest.approx(large.effective_loans)


def test_scale_weights_equals_weighting_rows():
    log_odds, y, weights = generate_loans()
    by_histogram = ScoreHistogram.from_rows(log_odds, y, weights).scale_weights(1.0, 0.25)
    by_rows = ScoreHistogram.from_rows(log_odds, y, weights * np.where(y, 0.25, 1.0))
    assert by_histogram.observed_rate == pytest.approx(by_rows.observed_rate)
    assert ranking.estimate_auc(by_histogram).variance == pytest.approx(
        ranking.estimate_auc(by_rows).variance
    )


def test_fine_bins_approximate_exact_metrics():
    exact = ScoreHistogram.from_rows(*generate_loans(50_000, decimals=12))
    binned = exact.to_fine_bins()
    assert len(binned.log_odds) < 1000
    assert binned.mean_pd == pytest.approx(exact.mean_pd, rel=1e-12)
    assert ranking.estimate_auc(binned).value == pytest.approx(
        ranking.estimate_auc(exact).value, abs=1e-4
    )
    assert calibration.compute_brier_score(binned) == pytest.approx(
        calibration.compute_brier_score(exact), abs=1e-5
    )


def test_auc_decline_p_value_and_interval_match_scipy():
    assert ranking.compute_auc_decline_p_value(Estimate(0.72, 0.02**2), 0.75) == pytest.approx(
        stats.norm.sf(1.5)
    )
    assert Estimate(0.72, 0.02**2).compute_interval() == pytest.approx(
        stats.norm.interval(0.95, 0.72, 0.02)
    )


def test_log_loss_matches_known_values():
    assert calibration.compute_log_loss(logit([0.9, 0.8, 0.7]), np.ones(3, bool)) == pytest.approx(
        0.2284, abs=5e-5
    )
    assert calibration.compute_log_loss(np.array([1e300, -1e300]), np.array([True, False])) == 0


def test_extreme_scores_stay_finite_in_bins():
    histogram = ScoreHistogram.from_rows(
        np.array([-1e150, 0, 1e150]), np.array([False, True, True])
    ).to_fine_bins()
    assert np.isfinite(histogram.log_odds).all()


@pytest.mark.parametrize("log_odds", [[0, 0, 0, 0], [0, 1, 2, 3], [0, 1, 1, 2], [3, 2, 1, 0]])
def test_slope_is_none_without_overlap(log_odds):
    histogram = ScoreHistogram.from_rows(
        np.array(log_odds, float), np.array([False, False, True, True])
    )
    assert calibration.estimate_calibration_slope(histogram) is None


def test_jeffreys_matches_known_values():
    assert calibration.compute_jeffreys_p_value(1000, 15, 0.01) == pytest.approx(0.063228, abs=5e-7)
    assert calibration.compute_jeffreys_interval(1000, 15) == pytest.approx(
        stats.beta.interval(0.95, 15.5, 985.5)
    )
    assert calibration.compute_jeffreys_interval(10, 0)[0] == 0


def compute_rate(log_odds, y, weights=None, groups=None):
    bins = np.zeros(len(y), np.intp)
    return calibration.compute_row_rates(sigmoid(log_odds), y, weights, groups, bins, 1)[0]


def test_unweighted_rate_uses_jeffreys_on_counts():
    log_odds, y, _ = generate_loans()
    actual, shape = compute_rate(log_odds, y), (y.sum() + 0.5, (~y).sum() + 0.5)
    assert actual.compute_interval() == pytest.approx(stats.beta.interval(0.95, *shape))
    assert actual.compute_p_too_low() == pytest.approx(
        stats.beta.cdf(sigmoid(log_odds).mean(), *shape)
    )
    assert actual.compute_p_too_low() + actual.compute_p_too_high() == pytest.approx(1)


@pytest.mark.parametrize(("good", "default"), [(50, 1), (1, 10)])
def test_weighted_rate_variance_matches_statsmodels(good, default):
    log_odds, y, base_weights = generate_loans()
    weights = base_weights * np.where(y, default, good)
    fit = sm.WLS(y * 1.0, np.ones(len(y)), weights).fit(cov_type="HC0")
    actual = compute_rate(log_odds, y, weights)
    assert actual.rate == pytest.approx(fit.params[0])
    assert actual.rate * (1 - actual.rate) / actual.effective_loans == pytest.approx(
        fit.bse[0] ** 2
    )
    assert ScoreHistogram.from_rows(log_odds, y, weights).effective_loans == pytest.approx(
        actual.effective_loans
    )


def test_grouped_mean_interval_matches_statsmodels():
    log_odds, y, weights = generate_loans()
    groups = log_odds.argsort().argsort() // 40
    fit = sm.WLS(y * 1.0, np.ones(len(y)), weights).fit(
        cov_type="cluster", cov_kwds={"groups": groups}, use_t=True
    )
    mean = estimate_weighted_mean(y * 1.0, weights, groups)
    assert mean.compute_interval() == pytest.approx(fit.conf_int()[0])
    actual = compute_rate(log_odds, y, weights, groups)
    assert actual.rate * (1 - actual.rate) / actual.effective_loans == pytest.approx(mean.variance)


def test_bin_without_defaults_uses_typical_default_weight():
    """1,000 good loans of weight 1 say little if each default would count as 10."""
    y, bins = np.arange(2_000) >= 1_900, np.arange(2_000) // 1_000
    no_defaults, _, empty = calibration.compute_row_rates(
        np.full(2_000, 0.01), y, 1 + 9.0 * y, None, bins, 3
    )
    assert no_defaults.compute_interval() == pytest.approx((0, stats.beta.ppf(0.975, 0.5, 100.5)))
    assert empty.loans == 0


def test_slope_variance_matches_statsmodels_hc3():
    log_odds, y, weights = generate_loans()
    terms = sm.add_constant(log_odds)
    fit = sm.GLM(y, terms, sm.families.Binomial(), var_weights=weights).fit()
    # At the optimum a GLM is the weighted least squares fit to its working response.
    information = fit.mu * (1 - fit.mu)
    working = terms @ fit.params + (y - fit.mu) / information
    expected = sm.WLS(working, terms, weights * information).fit(cov_type="HC3")
    actual = calibration.estimate_row_slope(log_odds, y, weights, None)
    assert (actual.value, actual.variance) == pytest.approx(
        (fit.params[1], expected.bse[1] ** 2), rel=1e-5
    )


def test_concentration_matches_known_values():
    assert calibration.compute_concentration([5, 5, 5, 5]) == pytest.approx((0, 0))
    assert calibration.compute_concentration([0, 9, 0, 0]) == pytest.approx((math.sqrt(3), 1))
    assert calibration.compute_concentration([7]) == (0, 1)
    fractions = np.array([0.5, 0.3, 0.2])
    expected = (stats.variation(fractions), 1 + math.log((fractions**2).sum()) / math.log(3))
    assert calibration.compute_concentration(fractions * 40) == pytest.approx(expected)


def test_psi_equals_symmetric_divergence():
    expected, actual = [500, 300, 200], [30, 30, 40]
    divergence = stats.entropy(expected, actual) + stats.entropy(actual, expected)
    assert compute_psi(expected, actual) == pytest.approx(divergence)
    assert compute_psi([0, *expected], [0, *actual]) == pytest.approx(divergence)
    assert compute_psi_noise_floor(10, 10_000, 100) == pytest.approx(0.1709, abs=5e-5)


def test_psi_handles_empty_bins():
    assert 0.1 < compute_psi([500, 300, 200], [60, 40, 0]) < 2
    assert compute_psi([0, 5000, 5000], [60, 470, 470]) > 0.25, "newly blank for 6% of rows"
    assert compute_psi([1, 5000, 5000], [0, 50, 50]) < 1e-6, "too rare to be missed in 100 rows"


@pytest.mark.parametrize("seed", range(5))
def test_trend_matches_statsmodels(seed):
    random = np.random.default_rng(seed)
    scores, loan_counts = random.normal(size=6), random.integers(20, 400, 6)
    defaults = random.binomial(loan_counts, 0.2 + 0.03 * scores)
    table = Table(np.column_stack([loan_counts - defaults, defaults]), shift_zeros=False)
    expected = table.test_ordinal_association(row_scores=scores).zscore
    actual = ranking.estimate_trend(scores, loan_counts, defaults)
    # statsmodels takes the permutation variance, which has n - 1 in place of n.
    z = actual.value / np.sqrt(actual.variance * loan_counts.sum() / (loan_counts.sum() - 1))
    assert z == pytest.approx(expected)
