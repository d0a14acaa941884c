"""Compares a version with a baseline on the same rows: another version or an incumbent score."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import polars as pl

from pdscore.model_store import Version
from pdscore.scoring.errors import DataError
from pdscore.scoring.odds import sigmoid
from pdscore.scoring.stats.calibration import compute_log_loss, compute_log_losses
from pdscore.scoring.stats.estimate import Estimate, estimate_weighted_mean
from pdscore.scoring.stats.ranking import compute_auc, estimate_auc_difference
from pdscore.scoring.values import Bools, Floats, Ints
from pdscore.training.data.dataset import Outcomes
from pdscore.training.evaluation.checks import SIGNIFICANCE
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.evaluation.metrics import ScoredLoans
from pdscore.training.evaluation.sample import Sample
from pdscore.training.evaluation.strategy import Policy, Portfolio
from pdscore.training.io.numbers import convert_to_numbers
from pdscore.training.io.table import Table
from pdscore.training.io.texts import parse_text
from pdscore.training.report.differences import list_differences
from pdscore.training.report.performance_sections import describe_estimate, describe_policy

INCUMBENT_APPROVAL_RATES = (0.5, 0.7, 0.8, 0.9)
_MIN_LEAD = 0.0005
"""A smaller lead in AUC or log-loss is immaterial, regardless of its significance."""
_LETTER_GRADE = r"^[A-Z][0-9]?$"
_AGENCY_SCALE = [
    letters + notch
    for letters in ("AAA", "AA", "A", "BBB", "BB", "B", "CCC", "CC", "C", "D", "E", "F", "G")
    for notch in ("+", "", "-")
]


def compare_with_baseline(
    scored: ScoredLoans, baseline: Floats, *, is_unbiased: bool = True
) -> ReportData:
    """Return the metrics of the `baseline` log-odds, and paired tests of the lead of `scored`.

    The tests are omitted unless `is_unbiased`.
    """
    outcomes = scored.outcomes
    gains = compute_log_losses(baseline, outcomes.defaults) - compute_log_losses(
        scored.log_odds, outcomes.defaults
    )
    lead = estimate_weighted_mean(gains, outcomes.weights, outcomes.groups) if is_unbiased else None
    return _compare_rankings(scored.log_odds, baseline, outcomes, is_unbiased) | {
        "log_loss": compute_log_loss(baseline, outcomes.defaults, outcomes.weights),
        "mean_pd": float(np.average(sigmoid(baseline), weights=outcomes.weights)),
        "log_loss_lead": lead and describe_estimate(lead),
        "log_loss_p": lead and lead.compute_p_two_sided(0.0),
    }


def compare_versions(sample: Sample, baseline: Sample, policies: Sequence[Policy]) -> ReportData:
    """Compare two versions on the rows that both score, excluding known training rows."""
    indices, baseline_indices = sample.match_rows(baseline)
    number = baseline.version.number
    scored, baseline_scored = sample.scored.take(indices), baseline.scored.take(baseline_indices)
    if not np.array_equal(scored.outcomes.defaults, baseline_scored.outcomes.defaults):
        raise DataError(f"Version {number} was trained to read this data’s labels differently.")
    log_odds = baseline_scored.log_odds
    if sample.is_training_data and baseline.is_training_data:
        # Both shifts start from this table's default rate, so the baseline can be moved to this
        # version's base rate. A shift from another table's rate does not apply to this table.
        log_odds = log_odds + sample.base_rate_shift - baseline.base_rate_shift
    unknown_versions = [x.version.number for x in (sample, baseline) if x.trained_on is None]
    metrics = compare_with_baseline(scored, log_odds, is_unbiased=not unknown_versions)
    if (
        sample.likely_weight
        or sample.is_missing_sample_weights
        or baseline.is_missing_sample_weights
    ):
        # These rows' default rate is not the population's, so log-loss would favour wrong PDs.
        metrics |= {"log_loss_lead": None, "log_loss_p": None}
    swaps = [
        describe_policy(shared_policy)
        | _compute_swap_sets(
            shared_policy.is_approved(scored.pd),
            shared_policy.is_approved(baseline_scored.pd),
            scored,
        )
        for shared_policy in (policy.take(indices) for policy in policies)
    ]
    return {
        "version": number,
        "name": f"Version {number}",
        **_count_outcomes(scored),
        "left_out": len(sample.dataset) - len(indices),
        "training_rows_unknown": unknown_versions,
        "own": compare_with_baseline(scored, scored.log_odds, is_unbiased=False),
        **metrics,
        "swaps": swaps,
        "differences": list_differences(sample.version, baseline.version),
    }


def compare_stored_aucs(version: Version, champion: Version) -> ReportData | None:
    """Run an unpaired test of the stored AUCs; return None if their data or outcomes differ."""
    ranking, champion_ranking = (
        candidate.evidence.performance.ranking for candidate in (version, champion)
    )
    labels = [
        [
            candidate.provenance.data_sha256,
            *map(candidate.provenance.settings.get, ("target", "bad", "good")),
            candidate.model.term_structure and candidate.model.horizon_months,
        ]
        for candidate in (version, champion)
    ]
    if not ranking or not champion_ranking or labels[0] != labels[1]:
        return None
    lead = Estimate(
        ranking.auc.value - champion_ranking.auc.value,
        ranking.auc.variance + champion_ranking.auc.variance,
    )
    test = {
        "auc_lead": describe_estimate(lead),
        "p": lead.compute_p_two_sided(0.0),
        "paired": False,
    }
    return {"auc": champion_ranking.auc.value, **test}


def compare_with_incumbent(sample: Sample, column: str, policy: Policy | None) -> ReportData:
    """Compare the version with the score in `column`, whose direction is inferred."""
    name = sample.loans.table.find(column, "--incumbent")
    values, grades = _read_score(sample.loans.table, name, sample.rows)
    rows = np.flatnonzero(~np.isnan(values))
    scored, values = sample.scored.take(rows), values[rows]
    outcomes = scored.outcomes
    if outcomes.defaults.all() or not outcomes.defaults.any():
        raise DataError(f"--incumbent needs both defaults and good loans with a score in {name}.")
    sign = 1 if compute_auc(values, outcomes.defaults, outcomes.weights) >= 0.5 else -1
    loans = outcomes.loan_weights
    portfolio = Portfolio(scored.pd, loans, loans * outcomes.defaults)
    model_cut_offs, incumbent_cut_offs = (
        portfolio.compute_cut_offs(portfolio.pd),
        portfolio.compute_cut_offs(sign * values),
    )
    row_policy = policy.take(rows) if policy else None
    rates = list(INCUMBENT_APPROVAL_RATES)
    if row_policy:
        rates.append(
            portfolio.summarize_approvals(row_policy.is_approved(portfolio.pd)).approval_rate
        )
    costs = row_policy.costs if row_policy else None

    def describe_swap_set(cut_off: float) -> ReportData:
        before = sign * values <= cut_off
        current = portfolio.summarize_approvals(before, costs)
        assert current.default_rate is not None, "a cut-off approves at least its own score"
        matched = {
            "equal_approval": model_cut_offs.find_by_approval_rate(current.approval_rate),
            "equal_risk": max(model_cut_offs.find_by_default_rate(current.default_rate), 0.0),
        }
        label = grades[int(sign * cut_off)] if grades else sign * cut_off
        return {"incumbent": {"cut_off": label, **asdict(current)}} | {
            match: {
                "cut_off": pd,
                **asdict(portfolio.summarize_approvals(portfolio.pd <= pd, costs)),
            }
            | _compute_swap_sets(portfolio.pd <= pd, before, scored)
            for match, pd in matched.items()
        }

    return {
        "column": name,
        "higher_is": "riskier" if sign > 0 else "safer",
        "is_field": name in sample.version.scorer.names,
        **_count_outcomes(scored),
        "unscored_rows": len(sample.rows) - len(rows),
        "own_auc": compute_auc(scored.log_odds, outcomes.defaults, outcomes.weights),
        **_compare_rankings(
            scored.log_odds, sign * values, outcomes, sample.trained_on is not None
        ),
        "swaps": [
            describe_swap_set(cut_off)
            for cut_off in sorted(
                {incumbent_cut_offs.find_by_approval_rate(rate) for rate in rates}
            )
        ],
    }


def get_significant_lead(lead: ReportData | None, p: float | None) -> float:
    """Return the signed `lead` if it is significant and at least `_MIN_LEAD` in size, else 0."""
    if lead is None or p is None or p >= SIGNIFICANCE or abs(lead["value"]) < _MIN_LEAD:
        return 0.0
    return float(lead["value"])


def _compare_rankings(
    log_odds: Floats, baseline: Floats, outcomes: Outcomes, is_unbiased: bool
) -> ReportData:
    defaults, weights = outcomes.defaults, outcomes.weights
    can_rank = defaults.any() and not defaults.all()
    lead = None
    if can_rank and is_unbiased:
        lead = estimate_auc_difference(log_odds, baseline, defaults, weights, outcomes.groups)
    return {
        "auc": compute_auc(baseline, defaults, weights) if can_rank else None,
        "paired": True,
        "auc_lead": lead and describe_estimate(lead),
        "p": lead and lead.compute_p_two_sided(0.0),
    }


def _count_outcomes(scored: ScoredLoans) -> ReportData:
    return {"rows": len(scored), "defaults": int(scored.outcomes.defaults.sum())}


def _compute_swap_sets(
    approved: Bools, previously_approved: Bools, scored: ScoredLoans
) -> ReportData:
    """Describe the loans whose decision differs between two approval masks. Rates are weighted."""
    swaps = {}
    for name, is_swapped in (
        ("newly_approved", approved & ~previously_approved),
        ("newly_declined", previously_approved & ~approved),
    ):
        swapped = scored.take(np.flatnonzero(is_swapped))
        fraction = np.average(is_swapped, weights=scored.outcomes.weights)
        rate = swapped.outcomes.rate if len(swapped) else None
        swaps[name] = _count_outcomes(swapped) | {"share": float(fraction), "default_rate": rate}
    return swaps


def _read_score(table: Table, name: str, rows: Ints) -> tuple[Floats, list[str]]:
    """Return column `name` as numbers or letter-grade ranks, and the ordered grades, if any."""
    values = convert_to_numbers(table, name).values
    unreadable = np.isinf(values)
    if not unreadable.any():
        return values[rows], []
    texts = parse_text(table, name).str.to_uppercase().set(pl.Series(np.isnan(values)), None)
    grades: list[str] = texts.drop_nulls().unique().sort().to_list()
    if set(grades) <= set(_AGENCY_SCALE):
        grades.sort(key=_AGENCY_SCALE.index)
    elif not texts.str.contains(_LETTER_GRADE).all():
        hint = "--incumbent takes numbers, or grades such as A to G, A1 to G5 or AAA to D."
        is_grade = texts.str.contains(_LETTER_GRADE).fill_null(True).to_numpy()
        invalid = unreadable & ~is_grade
        table.reject_cells(name, invalid if invalid.any() else unreadable, "is not a score", hint)
    ranks = texts.replace_strict(grades, range(len(grades)), default=None, return_dtype=pl.Float64)
    return ranks.to_numpy()[rows], grades
