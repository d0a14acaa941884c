"""Monitoring's query and result types, which are also the route's schemas."""

from datetime import date
from typing import Annotated, Literal, NamedTuple, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from pdscore.scoring.stats.drift import PSI_LIMIT
from pdscore.scoring.values import Frozen

TEST_FAMILY_COUNT = 5
"""PSI, rates, level, grades and AUC split the significance level. Cautions are not corrected.

Early defaults are one more family, where a version has a term structure."""
MIN_COHORT_COUNT = 12
"""A new ledger is monitored repeatedly, so drift tests divide significance by at least this."""
MIN_DISCLOSED_COUNT = 10
"""A mean or a rate over fewer people is withheld, since it could reveal one of them."""
MIN_DEFAULTS = 5
RECALIBRATION_HINT = "To correct the PDs, run `pdscore recalibrate`."

Period = Literal["week", "month", "quarter", "year"]
Verdict = Literal["alarm", "no_alarm", "no_verdict"]
Severity = Literal["alarm", "caution", "unproven", "untested"]
Role = Literal["champion", "canary", "other"]
AlarmKind = Literal[
    "score_drift", "field_drift", "missing", "unknown", "invalid", "default_rate", "grade", "auc"
]
_Fraction = Annotated[float, Field(gt=0, le=1)]


class AlarmLimits(Frozen):
    """An alarm requires a difference that exceeds its limit and is statistically significant."""

    significance: _Fraction = Field(
        default=0.02, description="The false alarm probability, across all tests."
    )
    psi: float = Field(default=PSI_LIMIT, gt=0, description="The PSI of the score or of a field.")
    rate_rise: _Fraction = Field(
        default=0.03, description="The rise in a field's missing, unknown or invalid rate."
    )
    default_ratio: float = Field(
        default=1.25, ge=1, description="The observed default rate over the mean PD."
    )
    auc_fall: _Fraction = Field(default=0.05, description="The fall in AUC.")
    slope_tolerance: float = Field(
        default=1.25, ge=1, description="For a caution, the calibration slope's factor from 1."
    )
    min_coverage: _Fraction = Field(
        default=0.8, description="The fraction of a cohort's loans that need an outcome."
    )


class Query(Frozen):
    period: Period = "month"
    version: int | None = None
    since: date | None = None
    callers: frozenset[str] | None = None
    """The callers whose decisions are counted. None selects all callers."""
    limits: AlarmLimits = AlarmLimits()


class Finding(NamedTuple):
    """The result of one test on one cohort.

    An `unproven` difference is material but not significant. It is not reported, but keeps an
    earlier alarm current, so that a small new cohort does not clear it. `untested` marks a metric
    that the cohort is too small to estimate, which is no evidence of recovery.
    """

    severity: Severity
    kind: str
    subject: str | None
    message: str = ""
    pd_change: float | None = None


class Alarm(TypedDict):
    """One problem, with the message and metrics of the latest `period` in which it was detected.

    `subject` is a field's or a grade's name; for early defaults, `vintages` or `calendar_months`.
    `periods` lists every cohort with the problem.
    `current` is false once the latest cohorts with a verdict no longer have it. For drift,
    `pd_change` is how much the shift adds to the mean PD.
    """

    version: int
    period: str
    kind: AlarmKind
    subject: str | None
    message: str
    role: Role
    periods: list[str]
    current: bool
    pd_change: float | None


class Caution(TypedDict):
    """A finding below alarm severity, with the same properties as an alarm.

    `kind` is an alarm's kind, or `slope`, `overstated`, `overrides`, `coverage`, `no_horizon`,
    `future` or `left_out`. `version`, `role` and `period` are null where they do not apply.
    """

    version: int | None
    period: str | None
    kind: str
    subject: str | None
    message: str
    role: Role | None
    periods: list[str]
    current: bool
    pd_change: float | None


class Stability(TypedDict):
    """A PSI against training, and the 95th percentile of the PSI under sampling noise alone."""

    psi: float
    noise_floor: float


class FieldDrift(TypedDict):
    """Rates are fractions of the period's applications, including invalid ones.

    `stability` compares with training, and `psi_since_launch` with the version's first
    applications. `pd_change` is how much the field adds to the mean PD, compared with training.
    """

    field: str
    stability: Stability | None
    psi_since_launch: float | None
    pd_change: float | None
    missing_rate: float
    training_missing_rate: float
    unknown_rate: float
    invalid_rate: float


class RefusalCount(TypedDict):
    """`field` is null for an error outside the model's fields."""

    field: str | None
    cause: str
    applications: int


class Drift(TypedDict):
    """Applications against the training population. `reason` explains a lack of verdict."""

    verdict: Verdict
    reason: str | None
    score: Stability | None
    score_psi_since_launch: float | None
    fields: list[FieldDrift]
    refusals: list[RefusalCount]


class DefaultTest(TypedDict):
    """`jeffreys_p` is small if the PD is too low. `grade` is null for all grades together."""

    grade: str | None
    loans: int
    defaults: int
    mean_pd: float
    default_rate: float
    jeffreys_p: float


class AucTest(TypedDict):
    """`reference` is the AUC at training, reweighted to these loans' mix of PDs."""

    auc: float
    reference: float
    p_value: float


class Backtest(TypedDict):
    """PDs against outcomes, which exist only for loans that were made.

    `loans` excludes offers that were not taken. `coverage` is the fraction with an outcome.
    `slope` is the calibration slope, which is below 1 if the PDs are too extreme. `overridden`
    tests only the loans that an underwriter approved after the model had declined them.
    """

    verdict: Verdict
    reason: str | None
    matures_on: date | None
    loans: int
    not_taken: int
    no_outcome: int
    coverage: float | None
    overall: DefaultTest | None
    grades: list[DefaultTest]
    ranking: AucTest | None
    slope: float | None
    overridden: DefaultTest | None


class OverrideCounts(TypedDict):
    """Applications that an underwriter approved, or declined, against the model's decision.

    `rate` is the fraction of applications with either.
    """

    approved: int
    declined: int
    rate: float | None


class PeriodMonitoring(TypedDict):
    """An application that was quoted several times counts once, except in `decisions`.

    `approved` counts the model's approvals. Means and rates over fewer than ten people are null.
    """

    period: str
    decisions: int
    applications: int
    approved: int
    refused: int
    mean_pd: float | None
    overrides: OverrideCounts
    drift: Drift
    backtest: Backtest


class MonthlyDefaults(TypedDict):
    """Defaults in the complete months that loans were at risk, beside the sum of their hazards.

    `coverage` is the fraction of `loan_months` that a report confirms. The others count as
    performing. `verdict` also covers the windows of 3 and of 6 months that end with `period`.
    """

    period: str
    verdict: Verdict
    loan_months: int
    coverage: float
    defaults: int
    expected_defaults: float


class VintageDefaults(MonthlyDefaults):
    """The loans of one month. Each curve is a cumulative fraction of `loans`, from month 1."""

    loans: int
    default_curve: list[float]
    expected_curve: list[float]


class EarlyDefaults(TypedDict):
    """Loans of every age against the term structure. Vintages under ten loans are excluded."""

    vintages: list[VintageDefaults]
    calendar_months: list[MonthlyDefaults]


class VersionMonitoring(TypedDict):
    """`matured` pools the cohorts that have matured and have enough coverage.

    `early_defaults` is present for a version with a term structure.
    """

    version: int
    role: Role
    horizon_months: int | None
    overrides: OverrideCounts
    periods: list[PeriodMonitoring]
    matured: Backtest
    early_defaults: NotRequired[EarlyDefaults]


class MonitoringFilter(TypedDict):
    """The filters on the decisions counted. Null means no filter."""

    version: int | None
    since: date | None
    callers: list[str] | None


class Monitoring(TypedDict):
    """Drift and back-tests, by version and period.

    `alarms` and `cautions` start with the current ones of the champion and the canary, newest
    first. `left_out` counts the decisions whose version cannot be loaded, and a caution says why.
    """

    as_of: date
    period: Period
    verdict: Verdict
    summary: str
    alarms: list[Alarm]
    cautions: list[Caution]
    left_out: int
    notes: list[str]
    limits: AlarmLimits
    filter: MonitoringFilter
    champion: int | None
    canary: int | None
    canary_share: float | None
    versions: list[VersionMonitoring]
