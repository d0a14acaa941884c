import numpy as np
import pytest
from sklearn import metrics

from pdscore.scoring.pricing import ThresholdPricing
from pdscore.training.evaluation.strategy import Confusion, Policy, Portfolio


def test_confusion_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    pd, weights = rng.random((2, 500))
    y, options = rng.random(500) < pd, {"sample_weight": weights}
    confusion = Portfolio(pd, weights, weights * y).compute_confusion(pd <= 0.3)
    assert confusion.precision == pytest.approx(metrics.precision_score(y, pd > 0.3, **options))
    assert confusion.recall == pytest.approx(metrics.recall_score(y, pd > 0.3, **options))
    assert confusion.f1 == pytest.approx(metrics.f1_score(y, pd > 0.3, **options))


def test_confusion_matches_textbook_values():
    confusion = Confusion(90, 10, 9_999, 989_901)
    assert (confusion.recall, confusion.specificity) == pytest.approx((0.9, 0.99))
    assert confusion.precision == pytest.approx(0.00892, abs=5e-6)
    assert Confusion(1, 0, 99, 0).f1 == pytest.approx(0.0198, abs=5e-5)
    assert Confusion(0, 5, 0, 95).precision is None


@pytest.mark.parametrize(("rate", "precision"), [(0.5, 0.9890), (0.01, 0.4762), (0.0001, 0.0089)])
def test_precision_depends_on_the_base_rate(rate, precision):
    goods, defaults = np.array([99, 1]) * (1 - rate), np.array([10, 90]) * rate
    portfolio = Portfolio(np.array([0.1, 0.9]), goods + defaults, defaults)
    assert portfolio.compute_confusion(portfolio.pd <= 0.5).precision == pytest.approx(
        precision, abs=5e-5
    )


def test_pd_equal_to_threshold_is_approved():
    policy = Policy.from_pricing(ThresholdPricing(threshold=0.5))
    assert policy.is_approved(np.array([0.5, 0.5000001])).tolist() == [True, False]


def test_cut_offs_never_split_tied_scores():
    grades = np.array([1.0, 1, 1, 2, 2, 2, 3, 3])
    defaults = np.array([0.0, 0, 1, 0, 0, 0, 1, 1])
    cut_offs = Portfolio(grades / 10, np.ones(8), defaults).compute_cut_offs(grades)
    assert [cut_offs.find_by_approval_rate(rate) for rate in (0.1, 0.5, 0.7, 1)] == [1, 1, 2, 3]
    assert [cut_offs.find_by_default_rate(rate) for rate in (0.1, 0.2, 0.4)] == [-np.inf, 2, 3]
