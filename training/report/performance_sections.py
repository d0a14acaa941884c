"""Report sections on ranking, calibration, decisions and strategy."""

from dataclasses import asdict

import numpy as np

from pdscore.model_store.evidence import CurveEvidence, Performance
from pdscore.model_store.pipeline import Calibrator
from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.scale import Scale
from pdscore.scoring.stats import calibration, ranking
from pdscore.scoring.stats.calibration import DefaultRate
from pdscore.scoring.stats.estimate import Estimate
from pdscore.training.evaluation.curves import compute_ratio_interval
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.evaluation.strategy import Policy, Portfolio

APPROVAL_PERCENTS = (10, 20, 30, 40, *range(50, 101, 5))


def describe_estimate(estimate: Estimate, low: float = -np.inf, high: float = np.inf) -> ReportData:
    """Return the value and 95% interval of `estimate`, clipping the interval to [`low`, `high`]."""
    return {
        "value": estimate.value,
        "interval": np.clip(estimate.compute_interval(), low, high).tolist(),
    }


def describe_rate(rate: DefaultRate) -> ReportData:
    """Return the mean PD and observed default rate, with the Jeffreys interval and p-value."""
    counts = {"loans": rate.loans, "defaults": rate.defaults}
    if not rate.loans:
        return counts | dict.fromkeys(("mean_pd", "observed_rate", "interval", "jeffreys_p"))
    return counts | {
        "mean_pd": rate.mean_pd,
        "observed_rate": rate.rate,
        "interval": rate.compute_interval(),
        "jeffreys_p": rate.compute_p_too_low(),
    }


def describe_policy(policy: Policy) -> ReportData:
    """Return the pricing terms and the threshold, which is None if it varies by loan."""
    return {**policy.terms, "terms": dict(policy.terms), "threshold": policy.threshold}


def describe_ranking(performance: Performance) -> ReportData | None:
    """Return AUC, Gini, KS and the curves, or None if all loans have the same outcome."""
    if not performance.ranking:
        return None
    exact, histogram = performance.ranking, performance.get_population_histogram()
    false_positive_rate, recall = ranking.compute_roc_curve(histogram)
    pr_recall, precision = ranking.compute_pr_curve(histogram)
    return {
        "auc": describe_estimate(exact.auc, 0, 1),
        "gini": 2 * exact.auc.value - 1,
        "ks": exact.ks,
        "pr_area": exact.pr_area,
        "pr_baseline": performance.observed_rate,
        "roc": {"false_positive_rate": false_positive_rate.tolist(), "recall": recall.tolist()},
        "pr": {"recall": pr_recall.tolist(), "precision": precision.tolist()},
    }


def describe_calibration(
    performance: Performance, calibrator: Calibrator, scale: Scale
) -> ReportData:
    """Compare PDs with default rates: overall, by grade, and by decile before/after calibration."""
    rates, histogram = performance.get_default_rates(scale), performance.get_population_histogram()
    rate, shift = performance.observed_rate, calibrator.base_rate_shift
    before = sigmoid((histogram.log_odds - shift - calibrator.intercept) / calibrator.slope + shift)
    # Interpolate each band's sum of uncalibrated PDs from the histogram's cumulative sum.
    sizes = np.array([band.loans for band in rates.bands])
    cumulative_sums = [
        np.r_[0, np.cumsum(x)] for x in (sizes, histogram.loans, histogram.loans * before)
    ]
    bands_before = np.diff(np.interp(*cumulative_sums)) / sizes
    variation, herfindahl = calibration.compute_concentration(
        [grade.loans for grade in rates.grades]
    )
    return {
        **describe_rate(rates.overall),
        "mean_pd_before": float(np.average(before, weights=histogram.loans)),
        "slope": performance.slope and describe_estimate(performance.slope),
        "brier": performance.brier,
        "brier_baseline": rate * (1 - rate),
        "log_loss": performance.log_loss,
        "log_loss_baseline": -sum(float(p * np.log(p)) for p in (rate, 1 - rate) if p > 0),
        "calibrator": calibrator.model_dump(),
        "reliability": [
            describe_rate(band) | {"mean_pd_before": pd}
            for band, pd in zip(rates.bands, bands_before.tolist(), strict=True)
        ],
        "grades": [
            {"grade": grade.name, "max_pd": grade.max_pd} | describe_rate(grade_rate)
            for grade, grade_rate in zip(scale.grades, rates.grades, strict=True)
        ],
        "concentration": {"variation": variation, "herfindahl": herfindahl},
    }


def describe_decisions(portfolio: Portfolio, policy: Policy) -> ReportData:
    """Return the confusion matrix and realised cost of `policy`, and three fixed rules' costs."""
    approved, pd = policy.is_approved(portfolio.pd), portfolio.pd
    confusion = portfolio.compute_confusion(approved)
    fixed_cut_offs = {"half": 0.5, "approve_all": 1.0, "decline_all": -1.0}
    rules = {"threshold": approved} | {
        rule: pd <= cut_off for rule, cut_off in fixed_cut_offs.items()
    }
    return {
        **describe_policy(policy),
        **asdict(confusion),
        "precision": confusion.precision,
        "recall": confusion.recall,
        "specificity": confusion.specificity,
        "f1": confusion.f1,
        "approval_rate": portfolio.summarize_approvals(approved).approval_rate,
        "cost_per_loan": policy.costs
        and {
            rule: portfolio.compute_cost_per_loan(rows, policy.costs)
            for rule, rows in rules.items()
        },
    }


def describe_strategy(portfolio: Portfolio, policy: Policy | None, scale: Scale) -> ReportData:
    """Return a row per approval rate, ascending. The row for `policy` has `priced` set."""
    costs, cut_offs = policy.costs if policy else None, portfolio.compute_cut_offs(portfolio.pd)
    pds = dict.fromkeys(
        cut_offs.find_by_approval_rate(percent / 100) for percent in APPROVAL_PERCENTS
    )
    rules = [(pd, portfolio.pd <= pd, False) for pd in pds]
    priced = [(policy.threshold, policy.is_approved(portfolio.pd), True)] if policy else []
    rows = [
        {
            "cut_off": pd,
            "points": float(scale.compute_points(logit(pd))) if pd and pd < 1 else None,
            "priced": is_priced,
            **asdict(portfolio.summarize_approvals(approved, costs)),
        }
        for pd, approved, is_priced in (*rules, *priced)
    ]
    return {
        "pricing": policy and describe_policy(policy),
        "has_outcomes": portfolio.has_outcomes,
        "has_profit": bool(costs),
        "rows": sorted(rows, key=lambda row: row["approval_rate"] or 0.0),
    }


def describe_curves(evidence: CurveEvidence, observed_months: int) -> ReportData:
    """Return the term structure's section. Months after `observed_months` are extrapolated."""
    counts = {
        name: [
            count.model_dump()
            | {"ratio": count.actual / count.expected, "interval": compute_ratio_interval(count)}
            for count in value
        ]
        for name, value in evidence
        if "_by_" in name
    }
    horizons = [
        describe_rate(horizon.rate)
        | {
            "months": horizon.months,
            "known_loans": horizon.known_loans,
            "auc": horizon.auc and describe_estimate(horizon.auc, 0, 1),
            "brier": describe_estimate(horizon.brier, 0, 1),
        }
        for horizon in evidence.horizons
    ]
    details = {"horizons": horizons, "observed_months": observed_months}
    return evidence.model_dump(mode="json") | counts | details
