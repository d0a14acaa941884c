import numpy as np
import pytest

from pdscore.scoring.fields import NumberField
from pdscore.scoring.model import Curve, Pair
from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.scale import Scale
from pdscore.scoring.stats.estimate import Estimate
from pdscore.training.data.dataset import Outcomes
from pdscore.training.evaluation.checks import (
    apply_variance_floor,
    check_age,
    check_calibration,
    check_directions,
    check_ranking,
    iter_calibration_warnings,
)
from pdscore.training.evaluation.metrics import ScoredLoans, compute_performance
from pdscore.training.settings import PassLevels
from tests.models import build_small_model

LEVELS = PassLevels()


def simulate_performance(
    rows, distort=lambda log_odds: log_odds, *, seed=0, copies=1, grouped=True
):
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(-3, 1, rows)
    defaults = rng.random(rows) < sigmoid(log_odds)
    groups = np.repeat(np.arange(rows), copies)
    outcomes = Outcomes(defaults[groups], groups=groups if grouped else None)
    return compute_performance(ScoredLoans(distort(log_odds)[groups], outcomes), Scale())


def run_ranking_check(performance, *arguments):
    return check_ranking(
        apply_variance_floor(performance.ranking.auc, performance.counts.to_histogram()), *arguments
    )


@pytest.mark.parametrize("rows", [100, 1_000, 10_000])
def test_true_pds_pass_calibration_check(rows):
    assert all(
        check_calibration(simulate_performance(rows, seed=seed), LEVELS).passed
        for seed in range(50)
    )


@pytest.mark.parametrize(
    ("distort", "fault"),
    [
        (lambda log_odds: logit(sigmoid(log_odds) / 2), "too low"),
        (lambda log_odds: log_odds + 0.8, "too high"),
        (lambda log_odds: 2.5 * log_odds + 3.2, "too extreme"),
        (lambda log_odds: 0.4 * log_odds - 1.45, "too alike"),
    ],
)
def test_miscalibrated_pds_fail_on_large_sample(distort, fault):
    check = check_calibration(simulate_performance(10_000, distort), LEVELS)
    assert not check.passed
    assert check.detail.startswith(f"PDs are {fault}:")


def test_significant_gap_passes_within_tolerance():
    performance = simulate_performance(200_000, lambda log_odds: log_odds - 0.12)
    assert check_calibration(performance, LEVELS).passed
    assert not check_calibration(performance, PassLevels(level_tolerance=1.02)).passed


def test_grouped_rows_are_not_treated_as_independent():
    original, copied = simulate_performance(400), simulate_performance(400, copies=30)
    assert copied.design_effect == pytest.approx(30, rel=0.02)
    assert copied.ranking.auc.variance == pytest.approx(original.ranking.auc.variance, rel=0.1)

    def count_failures(grouped):
        performances = (
            simulate_performance(200, seed=seed, copies=50, grouped=grouped) for seed in range(20)
        )
        return sum(
            not check_calibration(performance, LEVELS).passed for performance in performances
        )

    assert count_failures(grouped=True) == 0
    assert count_failures(grouped=False) >= 4


def test_ranking_must_beat_chance():
    assert run_ranking_check(simulate_performance(2_000), LEVELS).passed
    assert not run_ranking_check(simulate_performance(2_000), PassLevels(min_auc=0.8)).passed
    assert not run_ranking_check(
        simulate_performance(2_000, lambda log_odds: 0 * log_odds - 3), LEVELS
    ).passed
    assert not run_ranking_check(
        simulate_performance(2_000, lambda log_odds: -6 - log_odds), LEVELS
    ).passed


def test_single_default_fails_ranking_check():
    scored = ScoredLoans(np.arange(100.0) / 50 - 4, Outcomes(np.arange(100) == 85))
    assert not run_ranking_check(compute_performance(scored, Scale()), LEVELS).passed


def test_out_of_fold_auc_supports_only_small_holdout():
    folds = Estimate(0.75, 0.01**2)
    small_sample, large_sample = (
        simulate_performance(rows, lambda log_odds: np.roll(log_odds, 1), seed=1)
        for rows in (60, 3_000)
    )
    assert not run_ranking_check(small_sample, LEVELS).passed
    assert run_ranking_check(small_sample, LEVELS, folds).passed
    assert not run_ranking_check(large_sample, LEVELS, folds).passed


@pytest.mark.parametrize(
    ("direction", "curve", "holds"),
    [
        ("decreasing", {"knots": (0, 5, 9), "values": (1, 0, 0), "missing": 3}, True),
        ("increasing", {"knots": (0, 5, 9), "values": (1, 0, 0)}, False),
        ("decreasing", {"knots": (0, 5, 9), "values": (1, 0, 0.001)}, False),
        ("increasing", {"knots": (3,), "values": (0,), "slope": 0.1}, True),
        ("decreasing", {"knots": (3,), "values": (0,), "slope": 0.1}, False),
    ],
)
def test_directions_are_checked_on_collapsed_model(direction, curve, holds):
    fields = (NumberField(name="x", direction=direction),)
    model = build_small_model(
        fields=fields, curves=(Curve(field="x", **curve),), pairs=(), bands=()
    )
    assert check_directions(model).passed == holds


def build_age_model(values, pair_weight=0.0, direction=None):
    """Build a model in which renters' log-odds rise by a further `pair_weight` from 50 to 80."""
    home = build_small_model().fields[1]
    pair = Pair(
        left=Curve(field="home", named={"rent": 1.0}),
        right=Curve(field="age", knots=(50, 80), values=(0, 1)),
        weight=pair_weight,
        offset=0.0,
    )
    return build_small_model(
        fields=(NumberField(name="age", training_range=(18, 90), direction=direction), home),
        curves=(Curve(field="age", knots=(20, 50, 80), values=values), Curve(field="home")),
        pairs=(pair,),
        bands=(),
    )


def test_direction_check_includes_pairs():
    assert check_directions(build_age_model((0.5, 0, -0.4), 0.3, "decreasing")).passed
    assert "age" in check_directions(build_age_model((0.5, 0, -0.4), 0.5, "decreasing")).detail


def test_age_check_finds_worst_odds_ratio():
    assert check_age(build_age_model((0.5, 0, 0)), "age").passed
    assert check_age(build_age_model((0.5, 0, -0.4), pair_weight=0.3), "age").passed
    for model in (build_age_model((0.5, 0, 0.3)), build_age_model((0.5, 0, 0), pair_weight=0.3)):
        age_check = check_age(model, "age")
        assert "age = 80 can have 1.35 times" in age_check.caution
        assert age_check.worst == pytest.approx(
            {"age": 80, "younger_age": 50, "odds_ratio": np.exp(0.3)}
        )
    assert "cannot be run" in check_age(build_age_model((0.5, 0, 0)), "home").caution


@pytest.mark.parametrize(
    ("rows", "distort", "expected_warning"),
    [
        (10_000, lambda log_odds: log_odds - 0.25, "understates the risk"),
        (10_000, lambda log_odds: log_odds + 0.25, "overstates the risk"),
        (1_500, lambda log_odds: (log_odds + 3) / 0.55 - 3.75, "PDs are too extreme"),
        (200, lambda log_odds: log_odds, "the figures are rough"),
    ],
)
def test_miscalibration_that_passes_produces_warning(rows, distort, expected_warning):
    performance = simulate_performance(rows, distort)
    assert check_calibration(performance, LEVELS).passed
    assert any(expected_warning in text for text in iter_calibration_warnings(performance, LEVELS))


def test_true_pds_rarely_produce_warnings():
    performances = (simulate_performance(5_000, seed=seed) for seed in range(100))
    assert (
        sum(
            bool(list(iter_calibration_warnings(performance, LEVELS)))
            for performance in performances
        )
        <= 10
    )
