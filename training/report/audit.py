"""Group audit: outcomes for each group of a column, and the fields that are proxies for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl

from pdscore.scoring.errors import SettingsError
from pdscore.scoring.fields import CategoryField, normalize_level
from pdscore.scoring.stats.estimate import Estimate, compute_variance
from pdscore.scoring.stats.ranking import compute_auc
from pdscore.scoring.values import Floats, Ints
from pdscore.training.data.dataset import Outcomes
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.evaluation.sample import Sample
from pdscore.training.evaluation.strategy import Policy
from pdscore.training.io.names import find_matching_column, format_suggestion
from pdscore.training.io.numbers import convert_to_numbers, holds_numbers
from pdscore.training.io.table import Table
from pdscore.training.io.texts import parse_text
from pdscore.training.report.equal_approval import approve_equally, iter_log_odds_without_fields
from pdscore.training.report.performance_sections import describe_estimate, describe_rate

_MAX_GROUPS = 20
MIN_GROUP_ROWS = 30
"""A smaller group is shown, but its impact ratio is not tested, and it gets no proxies."""
MIN_REFERENCE_FRACTION = 0.05
"""The fraction of the loans that the default reference group must have."""
_MAX_PROXIES = 5
_BAND_COUNT = 5
_OTHERS, _MISSING = "(all others)", "(missing)"


@dataclass(frozen=True)
class _Grouping:
    """The groups of one audited column."""

    column: str
    names: list[str]
    row_groups: Ints
    """Each row's index into `names`."""
    large_groups: list[int]
    reference: int
    reference_rule: Literal["chosen", "most approved", "largest"]

    @classmethod
    def from_column(
        cls, sample: Sample, column: str, approvals: Sequence[Floats], reference: str | None
    ) -> "_Grouping":
        """Group the rows by `column`. The default `reference` is the most approved large group."""
        names, groups = _assign_groups(_read_column(sample.loans.table, column).gather(sample.rows))
        sizes, weights = np.bincount(groups), sample.scored.outcomes.loan_weights
        large = [i for i, x in enumerate(names) if sizes[i] >= MIN_GROUP_ROWS and x != _MISSING]
        if reference is not None:
            return cls(
                column, names, groups, large, _find_group(names, reference, column), "chosen"
            )
        totals = np.bincount(groups, weights)
        named = [i for i, name in enumerate(names) if name not in (_OTHERS, _MISSING)] or [0]
        min_total = MIN_REFERENCE_FRACTION * totals.sum()
        if eligible := [i for i in named if i in large and totals[i] >= min_total]:
            rates = np.bincount(groups, weights * np.sum(approvals, axis=0)) / totals
            most_approved = max(eligible, key=lambda index: (rates[index], totals[index]))
            return cls(column, names, groups, large, most_approved, "most approved")
        return cls(column, names, groups, large, max(named, key=totals.__getitem__), "largest")

    def compute_impact(
        self, approved: Floats, weights: Floats
    ) -> tuple[Floats, list[float | None]]:
        """Return each group's approval rate and its ratio to the reference's, where defined."""
        totals = np.bincount(self.row_groups, weights, len(self.names))
        with np.errstate(divide="ignore", invalid="ignore"):
            rates = np.bincount(self.row_groups, weights * approved, len(self.names)) / totals
            ratios = rates / rates[self.reference]
        return rates, [float(ratio) if np.isfinite(ratio) else None for ratio in ratios]

    def describe_ratios(self, approvals: Sequence[Floats], weights: Floats) -> ReportData:
        """Return, for each of `approvals`, every group's ratio and the lowest of a large group."""
        ratios = [self.compute_impact(approved, weights)[1] for approved in approvals]
        compared = [index for index in self.large_groups if index != self.reference]
        lowest = []
        for values in ratios:
            candidates = [(x, self.names[i]) for i in compared if (x := values[i]) is not None]
            ratio, name = min(candidates, default=(None, None))
            lowest.append({"group": name, "impact_ratio": ratio})
        by_group = dict(zip(self.names, map(list, zip(*ratios, strict=True)), strict=True))
        return {"impact_ratios": by_group, "lowest": lowest}


def build_audit_sections(
    sample: Sample,
    references: Mapping[str, str | None],
    policies: Sequence[Policy],
    baseline: Sample | None,
) -> list[ReportData]:
    """Audit each column of `references`, which maps it to its chosen reference group, if any.

    `baseline` is the same table under another version, to compare with at equal approval.
    """
    scored = sample.scored
    weights = scored.outcomes.loan_weights
    approvals = [policy.is_approved(scored.pd).astype(np.float64) for policy in policies]
    groupings = [
        _Grouping.from_column(sample, column, approvals, reference)
        for column, reference in references.items()
    ]
    sections: list[ReportData] = [
        {
            "column": grouping.column,
            "is_field": bool(find_matching_column(sample.version.scorer.names, grouping.column)),
            "has_outcomes": sample.loans.labelled,
            "thresholds": [policy.threshold for policy in policies],
            "approval_rates": [float(np.average(x, weights=weights)) for x in approvals],
            "reference": grouping.names[grouping.reference],
            "reference_rule": grouping.reference_rule,
            "groups": _describe_groups(sample, grouping, approvals),
            "lowest": grouping.describe_ratios(approvals, weights)["lowest"],
            "auc": _compute_model_auc(scored.log_odds, scored.outcomes),
            "against": baseline and _compare_versions(sample, baseline, grouping, policies),
            "without_fields": [],
            "proxies": _find_proxies(sample, grouping),
        }
        for grouping in groupings
    ]
    _add_field_removals(sections, sample, groupings, policies)
    return sections


def _find_group(names: list[str], value: str, column: str) -> int:
    keys = [normalize_level(name) for name in names]
    if (key := normalize_level(value)) not in keys:
        raise SettingsError(
            f"--reference: {column} has no group {value} among the audited rows."
            f"{format_suggestion(value, names)} Its groups are {', '.join(names)}."
        )
    return keys.index(key)


def _describe_groups(
    sample: Sample, grouping: _Grouping, approvals: Sequence[Floats]
) -> list[ReportData]:
    """Compute approval rates, impact ratios and (if labelled) calibration and AUC by group."""
    scored, names, groups = sample.scored, grouping.names, grouping.row_groups
    impacts = [_estimate_impact_ratios(x, grouping, scored.outcomes) for x in approvals]
    rows = []
    for index, (name, rate) in enumerate(
        zip(names, scored.compute_rates(groups, len(names)), strict=True)
    ):
        group_loans = scored.take(np.flatnonzero(groups == index))
        row = {"group": name, "rows": len(group_loans), **describe_rate(rate), "auc": None}
        if not sample.loans.labelled:
            row |= dict.fromkeys(("defaults", "observed_rate", "interval", "jeffreys_p"))
        elif 0 < group_loans.outcomes.defaults.sum() < len(group_loans):
            row["auc"] = describe_estimate(group_loans.estimate_auc(), 0, 1)
        rows.append(
            row | {key: [impact[index][key] for impact in impacts] for key in impacts[0][index]}
        )
    return rows


def _estimate_impact_ratios(
    approved: Floats, grouping: _Grouping, outcomes: Outcomes
) -> list[ReportData]:
    """Return each group's approval rate and its ratio to that of the reference group.

    The ratios of large groups also get a 95% interval and a p-value against a ratio of 1.
    """
    weights, groups, reference = outcomes.loan_weights, grouping.row_groups, grouping.reference
    rates, ratios = grouping.compute_impact(approved, weights)
    rate_influence = weights * (approved - rates[groups]) / np.bincount(groups, weights)[groups]
    rows = []
    for index, (rate, ratio) in enumerate(zip(rates.tolist(), ratios, strict=True)):
        estimate = None
        if ratio is not None and index in grouping.large_groups:
            contrast = (groups == index) - ratio * (groups == reference)
            influence = rate_influence * contrast / rates[reference]
            estimate = Estimate(ratio, compute_variance(influence, outcomes.groups))
        rows.append(
            {
                "approval_rates": rate,
                "impact_ratios": ratio,
                "impact_intervals": estimate and describe_estimate(estimate, low=0)["interval"],
                "impact_p": estimate and estimate.compute_p_two_sided(1.0),
            }
        )
    return rows


def _compare_versions(
    sample: Sample, baseline: Sample, grouping: _Grouping, policies: Sequence[Policy]
) -> ReportData:
    """Return both versions' ratios on their shared rows, at the approval rates of `sample`."""
    rows, baseline_rows = sample.match_rows(baseline)
    scored, grouping = (
        sample.scored.take(rows),
        replace(grouping, row_groups=grouping.row_groups[rows]),
    )
    policies, weights = [policy.take(rows) for policy in policies], scored.outcomes.loan_weights
    approvals = [policy.is_approved(scored.pd).astype(np.float64) for policy in policies]
    baseline_approvals = approve_equally(baseline.scored.log_odds[baseline_rows], scored, policies)
    return {
        "version": baseline.version.number,
        "rows": len(rows),
        "approval_rates": [float(np.average(x, weights=weights)) for x in approvals],
        "own": grouping.describe_ratios(approvals, weights),
        **grouping.describe_ratios(baseline_approvals, weights),
    }


def _add_field_removals(
    sections: list[ReportData],
    sample: Sample,
    groupings: Sequence[_Grouping],
    policies: Sequence[Policy],
) -> None:
    """Fill each section's `without_fields`, starting with the highest of the lowest ratios."""
    outcomes = sample.scored.outcomes
    for name, log_odds in iter_log_odds_without_fields(sample):
        approvals = approve_equally(log_odds, sample.scored, policies)
        row = {"field": name, "auc": _compute_model_auc(log_odds, outcomes)}
        for section, grouping in zip(sections, groupings, strict=True):
            ratios = grouping.describe_ratios(approvals, outcomes.loan_weights)
            section["without_fields"].append(row | ratios)
    for section in sections:
        section["without_fields"].sort(
            key=lambda row: -sum(lowest["impact_ratio"] or 0 for lowest in row["lowest"])
        )


def _compute_model_auc(log_odds: Floats, outcomes: Outcomes) -> float | None:
    defaults = outcomes.defaults
    can_rank = defaults.any() and not defaults.all()
    return compute_auc(log_odds, defaults, outcomes.weights) if can_rank else None


def _find_proxies(sample: Sample, grouping: _Grouping) -> list[ReportData]:
    """Return the fields that best predict membership of a group, with that group and the AUC.

    Membership rates per bin are two-fold cross-validated, so that high-cardinality fields do not
    gain from overfitting.
    """
    group, names = grouping.row_groups, {i: grouping.names[i] for i in grouping.large_groups}
    version, outcomes, group_count = sample.version, sample.scored.outcomes, group.max() + 1
    units = np.arange(len(group)) if outcomes.groups is None else outcomes.groups
    fold = np.random.default_rng(0).permutation(units.max() + 1)[units] % 2
    proxies: list[ReportData] = []
    for field, values in zip(version.model.fields, sample.coded, strict=True):
        if isinstance(field, CategoryField):
            bins = np.unique(values, return_inverse=True)[1]
        else:
            bins = version.reference.fields[field.name].assign_bins(values)
        shape = (2, bins.max() + 1, group_count)
        cells = np.ravel_multi_index((fold, bins, group), shape)
        loans = np.bincount(cells, outcomes.weights, np.prod(shape)).reshape(shape)
        aucs = {
            x: _compute_cross_validated_auc(loans[..., i], loans.sum(axis=2))
            for i, x in names.items()
        }
        if aucs and group_count > 1:
            # With two groups the AUCs are the same, up to rounding: report the first.
            name = max(aucs, key=lambda name: round(aucs[name], 9))
            proxies.append({"field": field.name, "group": name, "auc": aucs[name]})
    return sorted(proxies, key=lambda row: -row["auc"])[:_MAX_PROXIES]


def _compute_cross_validated_auc(members: Floats, loans: Floats) -> float:
    """Return the two-fold AUC for membership. `members` and `loans` are counts, folds × bins."""
    others = np.maximum(loans - members, 0)
    if not (members.any(axis=1) & others.any(axis=1)).all():
        return 0.5
    overall_fractions = np.broadcast_to(
        members.sum(axis=1)[:, None] / loans.sum(axis=1)[:, None], loans.shape
    )
    fractions = np.divide(members, loans, out=overall_fractions.copy(), where=loans > 0)
    is_member = np.repeat([True, False], loans.shape[1])
    aucs = [
        compute_auc(np.tile(fractions[1 - fold], 2), is_member, np.r_[members[fold], others[fold]])
        for fold in (0, 1)
    ]
    return float(np.mean(aucs))


def _read_column(table: Table, name: str) -> pl.Series:
    """Read column `name` as numbers, or as text with case variants merged."""
    if holds_numbers(table, name):
        numbers = convert_to_numbers(table, name).values
        return pl.Series(np.where(np.isfinite(numbers), numbers, np.nan), nan_to_null=True)
    text = parse_text(table, name).rename("text")
    return text.to_frame().select(pl.first().min().over(text.str.to_lowercase())).to_series()


def _assign_groups(column: pl.Series) -> tuple[list[str], Ints]:
    """Return the group names and each row's group index.

    Each distinct value is a group. Above `_MAX_GROUPS` values, numbers are split into quantile
    bands and text is limited to the most frequent levels.
    """
    values = column.drop_nulls()
    if column.dtype.is_numeric() and values.n_unique() > _MAX_GROUPS:
        numbers = column.to_numpy()
        edges = np.nanquantile(numbers, np.arange(1, _BAND_COUNT) / _BAND_COUNT, method="lower")
        band = np.where(np.isnan(numbers), -1, edges.searchsorted(numbers))
        bands = (band == index for index in np.unique(band[band >= 0]))
        groups = {f"{numbers[b].min():.10g} to {numbers[b].max():.10g}": b for b in bands}
    else:
        counts = values.rename("value").value_counts().sort("count", "value")
        groups = {
            f"{value:.15g}" if isinstance(value, float) else str(value): (column == value)
            .fill_null(False)
            .to_numpy()
            for value in counts["value"].tail(_MAX_GROUPS).sort()
        }
    missing = column.is_null().to_numpy()
    is_other = ~np.logical_or.reduce([missing, *groups.values()])
    named = [*groups.items(), (_OTHERS, is_other), (_MISSING, missing)]
    names, members = zip(*((name, rows) for name, rows in named if rows.any()), strict=True)
    return list(names), np.argmax(members, axis=0)
