"""Turns a report's pricing into approval policies, and describes their results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pdscore.model_store import Version
from pdscore.scoring.errors import DataError, SettingsError
from pdscore.scoring.pricing import CostPricing, Pricing
from pdscore.scoring.results import DecisionEngine
from pdscore.training.evaluation.assess import build_averaging_scorer
from pdscore.training.evaluation.figures import ReportData
from pdscore.training.evaluation.metrics import COST_RATIOS
from pdscore.training.evaluation.sample import Sample
from pdscore.training.evaluation.strategy import Policy, Portfolio
from pdscore.training.io.names import format_count
from pdscore.training.io.pricing import TablePricing
from pdscore.training.report import performance_sections
from pdscore.training.report.calculator import describe_calculator
from pdscore.training.report.evaluation_set import EvaluationSet


def apply_pricing(
    sample: Sample | None, pricing: Pricing | Mapping[str, float | str] | None
) -> tuple[Sample | None, Policy | None]:
    """Return `sample` without the rows that cannot be priced, and the policy for the remainder."""
    if not pricing:
        return sample, None
    raw_terms = pricing if isinstance(pricing, Mapping) else pricing.model_dump(exclude_none=True)
    terms = TablePricing(raw_terms)
    if not (terms.columns or terms.has_months):
        return sample, Policy.from_pricing(terms.constant)
    if not sample or not len(sample.rows):
        cause = f"by the column {terms.columns[0]}" if terms.columns else "over stated months"
        raise SettingsError(f"Pricing {cause} needs new loans: give DATA.")
    terms.validate(sample.version.model)
    prices, rows, notes = terms.price(sample.loans.table), sample.rows, []
    engine = DecisionEngine(build_averaging_scorer(sample.version.model))
    columns, scored = engine.price(sample.dataset.coded, sample.scores, prices)
    errors = prices.errors | {
        f"{key} {text}": is_invalid for key, text, is_invalid in scored.errors
    }
    if terms.has_months:
        notes.append(
            "The pricing's costs are restated for the model's horizon. Realised profit takes each "
            "loan's outcome within that horizon, and its expected profit after it."
        )
    for message, is_invalid in errors.items():
        if is_invalid[rows].all():
            raise DataError(f"No row can be priced: {message}.")
        if count := int(is_invalid[rows].sum()):
            prefix = f"Left out of the strategy, audit and comparisons {format_count(count, 'row')}"
            notes.append(f"{prefix} that cannot be priced: {message}.")
        rows = rows[~is_invalid[rows]]
    policy = Policy.from_columns(raw_terms, columns, sample.scores.pd).take(rows)
    return replace(sample, loans=sample.loans.add_notes(*notes), rows=rows), policy


def build_cost_policies(ratios: Sequence[int]) -> list[Policy]:
    return [
        Policy.from_pricing(CostPricing(cost_false_negative=x, cost_false_positive=1))
        for x in ratios
    ]


def describe_pricing(
    version: Version, evaluation_set: EvaluationSet, sample: Sample | None, policy: Policy | None
) -> ReportData:
    """Build the strategy section, and the decisions section if the rows have outcomes."""
    sample = sample if sample and len(sample.rows) else None
    stored = evaluation_set.performance.get_population_histogram()
    portfolio = sample.to_portfolio() if sample else Portfolio.from_histogram(stored)
    policies = [policy] if policy else build_cost_policies(COST_RATIOS)
    if not portfolio.has_outcomes:
        policies = []
    strategy = performance_sections.describe_strategy(portfolio, policy, version.model.scale)
    strategy["calculator"] = describe_calculator(stored, sample, version.model.scale)
    return {
        "decisions": [
            performance_sections.describe_decisions(portfolio, candidate) for candidate in policies
        ],
        "strategy": strategy | {"exact": sample is not None},
    }
