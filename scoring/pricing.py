"""The priced decision: approving costs PD × C_FN, and declining (1 − PD) × C_FP.

Each kind of pricing is a class in `Pricing`. Request schemas, the spec, CLI options, files and
replay derive their keys from these classes.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self, TypedDict, TypeVar, get_args

import numpy as np
import pydantic
from pydantic import BeforeValidator, ConfigDict, model_validator

from pdscore.scoring.cash_flows import iter_cash_flows
from pdscore.scoring.errors import SettingsError
from pdscore.scoring.model import MAX_TERM_MONTHS
from pdscore.scoring.odds import logit, sigmoid
from pdscore.scoring.scorer import Scorer, Scores
from pdscore.scoring.term_structure import TermScorer
from pdscore.scoring.values import Bools, Floats, Frozen, Ints

MAX_AMOUNT = 1e15
MAX_ANNUAL_RATE = 2
"""Low enough to catch most rates that are sent in per cent."""
COST_COLUMNS = ("cost_false_negative", "cost_false_positive")
ZERO_COSTS_MESSAGE = "a default and a lost loan cannot both cost nothing"

Terms = Mapping[str, Any]
"""A pricing's values by key: floats, or arrays with an entry for each application."""
Amount = Annotated[float, pydantic.Field(ge=0, le=MAX_AMOUNT)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Months = Annotated[
    int,
    pydantic.Field(ge=1, le=MAX_TERM_MONTHS),
    # JSON Schema counts 36.0 as an integer.
    BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x),
]
_N = TypeVar("_N", float, Floats)


def compute_threshold(cost_false_negative: _N, cost_false_positive: _N) -> _N:
    """Return the PD at which approving and declining cost the same."""
    return cost_false_positive / (cost_false_positive + cost_false_negative)


def compute_expected_costs(
    pd: _N, cost_false_negative: _N, cost_false_positive: _N
) -> tuple[_N, _N]:
    """Return the expected costs of approving (the expected loss) and of declining."""
    return pd * cost_false_negative, (1 - pd) * cost_false_positive


def convert_thresholds(thresholds: Floats, decision_pd: Floats, pd: Floats) -> Floats:
    """Return the thresholds on `pd` that leave the margin, in log-odds, of `decision_pd`."""
    pds = np.minimum(np.maximum((pd, decision_pd), 1e-15), 1 - 1e-15)
    offset = np.subtract(*logit(pds))
    is_unchanged = (offset == 0) | (thresholds == 0)
    return np.where(is_unchanged, thresholds, sigmoid(logit(thresholds) + offset))


def is_declined(pd: _N, threshold: _N | float) -> Any:
    """Return whether `pd` exceeds `threshold`. A tie is approved."""
    return pd > threshold


@dataclass
class PricingInput:
    """The scored applications to price. Pricing adds the `errors` that depend on the model."""

    scorer: Scorer
    term_scorer: TermScorer | None
    coded: Floats
    scores: Scores
    errors: list[tuple[str, str, Bools]] = field(default_factory=list)
    """The pricing key, the message, and the rows that it applies to."""

    @cached_property
    def terms(self) -> Ints:
        """As `TermScorer.read_terms`, for a model that has a term structure."""
        assert self.term_scorer is not None
        return self.term_scorer.read_terms(self.coded)

    def reject_rows(self, key: str, message: str, is_invalid: Bools) -> None:
        if np.count_nonzero(is_invalid):
            self.errors.append((key, message, is_invalid))

    def reject_other_horizons(self, key: str, is_invalid: Bools) -> None:
        months = self.scorer.model.horizon_months
        horizon = f"{months} months" if months else "an unstated horizon"
        message = f"needs a model with a term structure; this one gives a PD for {horizon} only"
        self.reject_rows(key, message, is_invalid)

    def predict_pd(self, months: Floats) -> Floats:
        """Return each application's PD within its `months`, or NaN if the model has none."""
        is_other = (months != (self.scorer.model.horizon_months or 0)) & ~np.isnan(months)
        pd = np.where(is_other, np.nan, self.scores.pd)
        if self.term_scorer is None:
            self.reject_other_horizons("horizon_months", is_other)
        elif len(rows := np.flatnonzero(is_other)):
            inputs = self.coded.take(rows, axis=1), self.scores.log_odds[rows]
            pd[rows] = self.term_scorer.predict_pd(*inputs, months[rows, None].astype(np.intp))[
                :, 0
            ]
        return pd


class _BasePricing(Frozen):
    """A kind of pricing. Its fields are its keys, and its class methods are vectorised."""

    model_config = ConfigDict(strict=True)

    zero_cost_keys: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """The sets of keys that must not all be 0, because both costs would then be 0."""

    @classmethod
    def compute_costs(cls, terms: Terms) -> tuple[Any, Any] | None:
        """Return the costs of approving a default and declining a good loan, if they are fixed."""
        return None

    @classmethod
    def compute_columns(cls, terms: Terms, scored: PricingInput) -> dict[str, Floats]:
        """Return the decision's columns, and `COST_COLUMNS` if the kind has costs.

        `pd` is the PD that is compared with `threshold`. By default it is the score's.
        """
        columns = {"pd": scored.scores.pd}
        if (months := terms.get("horizon_months")) is not None:
            columns = {"pd": scored.predict_pd(months), "horizon_months": months}
        if costs := cls.compute_costs(terms):
            return columns | compute_cost_columns(columns["pd"], *costs)
        return columns | {"threshold": terms["threshold"]}

    @property
    def costs(self) -> tuple[float, float] | None:
        return self.compute_costs(vars(self))

    @model_validator(mode="after")
    def _check_costs(self) -> Self:
        if (costs := self.costs) and not any(costs):
            raise ValueError(ZERO_COSTS_MESSAGE)
        return self


def compute_cost_columns(
    pd: Floats, default_cost: Floats, lost_profit: Floats
) -> dict[str, Floats]:
    """Return the threshold and expected costs.

    If a cost is negative, or both are 0, the threshold is 0 or 1.
    """
    approve_cost, decline_cost = compute_expected_costs(pd, default_cost, lost_profit)
    if np.fmin.reduce(np.minimum(default_cost, lost_profit), initial=1) <= 0:
        has_cut_off = ~((default_cost < 0) | (lost_profit < 0)) & (default_cost + lost_profit != 0)
        threshold = (decline_cost >= approve_cost).astype(np.float64)
        np.divide(lost_profit, lost_profit + default_cost, threshold, where=has_cut_off)
    else:
        threshold = compute_threshold(default_cost, lost_profit)
    return {
        "threshold": threshold,
        "expected_cost_approve": approve_cost,
        "expected_cost_decline": decline_cost,
        COST_COLUMNS[0]: default_cost,
        COST_COLUMNS[1]: lost_profit,
    }


def _declare_horizon() -> Any:
    description = "The months of the PD to use. By default, the model's horizon."
    return pydantic.Field(None, description=description)


class CostPricing(_BasePricing):
    """The cost of each kind of mistake, over the PD's horizon."""

    cost_false_negative: Amount = pydantic.Field(description="Lost by approving a default.")
    cost_false_positive: Amount = pydantic.Field(description="Lost by declining a good loan.")
    horizon_months: Months | None = _declare_horizon()

    zero_cost_keys = (("cost_false_negative", "cost_false_positive"),)

    @classmethod
    def compute_costs(cls, terms: Terms) -> tuple[Any, Any]:
        return terms["cost_false_negative"], terms["cost_false_positive"]


class LoanPricing(_BasePricing):
    """The loan's exposure and profit, over the PD's horizon."""

    exposure: Amount = pydantic.Field(description="The amount owed at default.")
    lgd: Fraction = pydantic.Field(description="The share of the exposure that a default loses.")
    profit: float = pydantic.Field(
        ge=-MAX_AMOUNT, le=MAX_AMOUNT, description="Earned if the loan is repaid."
    )
    horizon_months: Months | None = _declare_horizon()

    zero_cost_keys = (("profit", "exposure"), ("profit", "lgd"))

    @classmethod
    def compute_costs(cls, terms: Terms) -> tuple[Any, Any]:
        return terms["exposure"] * terms["lgd"], terms["profit"]

    @classmethod
    def compute_columns(cls, terms: Terms, scored: PricingInput) -> dict[str, Floats]:
        columns = super().compute_columns(terms, scored)
        expected_loss = columns["expected_cost_approve"].copy()  # A frame may share this memory.
        return columns | {"exposure": terms["exposure"], "expected_loss": expected_loss}


class ThresholdPricing(_BasePricing):
    """A cut-off that the caller has priced already."""

    threshold: Fraction = pydantic.Field(description="A PD above this is declined.")
    horizon_months: Months | None = _declare_horizon()


class AnnuityPricing(_BasePricing):
    """A loan with equal monthly instalments, priced over its whole term."""

    amount: float = pydantic.Field(ge=0.01, le=MAX_AMOUNT, description="The amount lent.")
    term_months: Months = pydantic.Field(description="The number of monthly instalments.")
    annual_rate: float = pydantic.Field(
        ge=0, le=MAX_ANNUAL_RATE, description="The loan's nominal rate: 0.148 for 14.8%."
    )
    lgd: Fraction = pydantic.Field(description="The share of the exposure that a default loses.")
    discount_rate: Fraction = pydantic.Field(
        description="The nominal annual rate at which payments are discounted."
    )
    cost: Amount | None = pydantic.Field(None, description="Paid to make the loan. By default, 0.")

    @classmethod
    def compute_columns(cls, terms: Terms, scored: PricingInput) -> dict[str, Floats]:
        """Derive both costs from the cash flows: a default's is minus its present value."""
        months, amount = terms["term_months"], terms["amount"]
        is_valid = ~np.isnan(months)
        values = np.full((5, len(months)), np.nan)
        if (term_scorer := scored.term_scorer) is None:
            scored.reject_other_horizons("term_months", is_valid)
        else:
            is_valid &= ~np.isnan(scored.scores.pd)
            if term := term_scorer.structure.term:
                is_different = is_valid & (months != scored.terms)
                scored.reject_rows("term_months", f"must equal the field {term.name}", is_different)
                is_valid &= ~is_different
            rows = is_valid.nonzero()[0]
            loans = {key: column[rows] for key, column in terms.items()}
            inputs = scored.coded.take(rows, axis=1), scored.scores.log_odds[rows], loans
            for chunk, cash_flows in iter_cash_flows(term_scorer, *inputs):
                rate = loans["annual_rate"][chunk]
                value = cash_flows.compute_value(rate)
                break_even_rate = cash_flows.find_break_even_rate(rate, value.expected_profit)
                values[:, rows[chunk]] = (*value, break_even_rate)
            values[1:4] *= amount
        pd, profit, loss, default_profit, break_even_rate = values
        costs = -default_profit / pd, (profit - default_profit) / np.maximum(1 - pd, 1e-15)
        return {
            "pd": pd,
            "horizon_months": months,
            **compute_cost_columns(pd, *costs),
            "expected_loss": loss,
            "expected_profit": profit,
            "break_even_rate": break_even_rate,
        }


class PricingTerms(TypedDict, total=False):
    """Exactly one kind of pricing. For a frame, each term may be the name of a column."""

    cost_false_negative: float | str
    """Lost by approving a default. Give it with `cost_false_positive`."""
    cost_false_positive: float | str
    """Lost by declining a good loan."""
    exposure: float | str
    """The amount owed at default. Give it with `lgd` and `profit`."""
    lgd: float | str
    """The share of the exposure that a default loses."""
    profit: float | str
    """Earned if the loan is repaid."""
    threshold: float | str
    """A PD above this is declined."""
    horizon_months: int | str
    """With any of the above: the months of the PD to use."""
    amount: float | str
    """The amount lent. Give it with `term_months`, `annual_rate`, `lgd` and `discount_rate`."""
    term_months: int | str
    annual_rate: float | str
    discount_rate: float | str
    cost: float | str
    """Paid to make the loan. By default, 0."""


Pricing = CostPricing | LoanPricing | ThresholdPricing | AnnuityPricing
PRICING_KINDS: tuple[type[Pricing], ...] = get_args(Pricing)
PRICING_KEYS = {key: info for kind in PRICING_KINDS for key, info in kind.model_fields.items()}
"""Every kind's keys. Kinds that share a key give it the same bounds."""

_KEY_SCHEMAS = {
    key: schema.get("anyOf", [schema])[0]
    for key, info in PRICING_KEYS.items()
    for schema in [pydantic.TypeAdapter(info.rebuild_annotation()).json_schema()]
}
PRICING_BOUNDS = {
    key: (schema["minimum"], schema["maximum"]) for key, schema in _KEY_SCHEMAS.items()
}
FRACTION_KEYS = tuple(key for key, bounds in PRICING_BOUNDS.items() if bounds[1] <= MAX_ANNUAL_RATE)
"""The keys that a file may write as percentages."""
MONTH_KEYS = tuple(key for key, schema in _KEY_SCHEMAS.items() if schema["type"] == "integer")
_KEY_SETS = {
    kind: ({key for key, info in fields.items() if info.is_required()}, set(fields))
    for kind in PRICING_KINDS
    for fields in [kind.model_fields]
}


def find_kind(keys: Collection[str]) -> type[Pricing] | None:
    """Return the kind that accepts all of `keys` and requires no other."""
    for kind, (required, accepted) in _KEY_SETS.items():
        if required.issubset(keys) and accepted.issuperset(keys):
            return kind
    return None


def drop_null_keys(terms: Terms) -> Terms:
    """Drop null pricing keys, which generated clients with one class for all kinds send."""
    return {k: value for k, value in terms.items() if value is not None or k not in PRICING_KEYS}


def parse_pricing(terms: Mapping[str, float]) -> Pricing:
    """Return the pricing that `terms` define, or raise SettingsError if they are invalid."""
    try:
        return get_kind(terms).model_validate(terms)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = "".join(map(str, first_error["loc"])) or "pricing"
        raise SettingsError(
            f"{location}: {first_error['msg'].removeprefix('Value error, ')}."
        ) from error


def get_kind(keys: Collection[str]) -> type[Pricing]:
    """Return the kind that has `keys`, or raise SettingsError."""
    if kind := find_kind(keys):
        return kind
    *choices, last_choice = (
        f"{first} with {' and '.join(others)}" if others else first
        for first, *others in (
            [key for key, info in kind.model_fields.items() if info.is_required()]
            for kind in PRICING_KINDS
        )
    )
    raise SettingsError(
        f"Pricing is exactly one of: {'; '.join(choices)}; or {last_choice}. "
        f"Given: {', '.join(keys) or 'none'}."
    )
