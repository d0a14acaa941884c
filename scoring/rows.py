"""One application's result: its JSON schema, and the records from which that JSON is encoded."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple, NotRequired

import msgspec
from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

from pdscore.scoring.reasons import ReasonReference
from pdscore.scoring.status import FieldError, FieldWarning

include_attribute_docstrings = with_config(ConfigDict(use_attribute_docstrings=True))
"""Puts the docstrings of a TypedDict's keys in the OpenAPI spec."""


@include_attribute_docstrings
class Score(TypedDict):
    """The model's output for an application. It does not depend on pricing."""

    pd: float
    """The probability of default within the model's horizon."""
    horizon_months: NotRequired[int | None]
    """The months within which `pd` counts a default. Null if the model was trained without a
    horizon. Absent only from decisions that pdscore 0.2.0 or earlier stored."""
    log_odds: float
    """ln(pd / (1 − pd))."""
    points: float
    """The PD on the lender's scale, where more is safer."""
    grade: str
    warnings: list[FieldWarning]
    """Values that were scored although training saw nothing like them."""
    warnings_omitted: NotRequired[int]
    """The number of further warnings, if the response reached its limit on those listed."""
    baseline: NotRequired[float]
    """With `explain`: the average log-odds of the training population."""
    contributions: NotRequired[dict[str, float]]
    """With `explain`: each field's log-odds. With the baseline, they add up to `log_odds`."""
    lifetime_pd: NotRequired[float | None]
    """With `term_structure`: the PD within the loan's term. Null if the model has no term field."""
    first_extrapolated_month: NotRequired[int | None]
    """With `term_structure`: the first month that too few training loans reached. Its values and
    later ones are assumptions. Null if the curves end before it."""
    cumulative_pd: NotRequired[list[float]]
    """With `term_structure`: the probability of default by the end of month 1, 2, … to the term."""
    cumulative_prepayment: NotRequired[list[float]]
    """With `term_structure`: the probability of early repayment in full, for the same months."""


@include_attribute_docstrings
class Reason(TypedDict):
    """A field that counted against a declined application."""

    field: str
    """Where fields share a code, the one that counted most."""
    code: str
    """It keeps its meaning from one version to the next."""
    text: str
    """A sentence on the applicant's own state, such as too high, too low or missing."""
    contribution: float
    """The log-odds of this code's fields, above those of the decision's `reason_reference`."""


@include_attribute_docstrings
class Decision(TypedDict):
    """The action that results from the PD and the request's pricing."""

    action: Literal["approve", "decline"]
    pd: NotRequired[float]
    """The PD that was compared with `threshold`. It and `horizon_months` are absent only from
    decisions that pdscore 0.2.0 or earlier stored."""
    horizon_months: NotRequired[int | None]
    """The months within which that PD counts a default."""
    threshold: float
    """A PD above this is declined."""
    expected_cost_approve: float | None
    """PD × the cost of a default. Null under a bare threshold."""
    expected_cost_decline: float | None
    """(1 − PD) × the cost of a lost loan. Null under a bare threshold."""
    expected_loss: NotRequired[float]
    """PD × lgd × exposure; or, for a loan with an `amount`, the present value of its losses."""
    expected_profit: NotRequired[float]
    """For a loan with an `amount`: the present value of its payments, less its amount and cost."""
    break_even_rate: NotRequired[float]
    """For a loan with an `amount`: the `annual_rate` at which `expected_profit` would be 0, if the
    rate changed neither default nor prepayment."""
    first_extrapolated_month: NotRequired[int]
    """The first month that too few training loans reached, if `horizon_months` includes it."""
    reasons: list[Reason]
    """For a decline: up to four, worst first."""
    reason_reference: ReasonReference | None
    """What reasons are measured from: the `average` applicant, applicants at the `threshold`, or
    each field's `best` value. Null for an approval."""


class ResultRow(NamedTuple):
    """A score, with a decision if pricing was given; or else the errors that prevent one."""

    score: Score | None
    decision: Decision | None
    errors: Sequence[FieldError]


def _define_record(schema: Any, always_present: Collection[str] = (), last: str = "") -> Any:
    """Define a struct with the keys of the TypedDict `schema`. An `UNSET` key is not encoded.

    Structs are built and encoded faster than dicts. Replay compares their JSON with the stored
    text, so the order is fixed: required and `always_present` keys, optional keys, and `last`.
    """
    required = {*schema.__required_keys__, *always_present}
    keys = sorted(schema.__annotations__, key=lambda key: (key not in required, key == last))
    fields: list[Any] = [
        (key, Any) if key in required else (key, Any, msgspec.UNSET) for key in keys
    ]
    return msgspec.defstruct(f"{schema.__name__}Record", fields, gc=False)


ScoreRecord = _define_record(Score, ["horizon_months"], last="warnings_omitted")
ReasonRecord = _define_record(Reason)
DecisionRecord = _define_record(Decision, ["pd", "horizon_months"])


class ResultRecord(msgspec.Struct, gc=False):
    """A `ResultRow` with a `ScoreRecord` and a `DecisionRecord` in place of dicts."""

    score: Any
    decision: Any
    errors: Sequence[FieldError] = ()

    def to_row(self) -> ResultRow:
        score, decision = msgspec.to_builtins((self.score, self.decision))
        return ResultRow(score, decision, self.errors)
