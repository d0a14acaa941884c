"""The maturity check: whether the labels describe the same span of time for every loan."""

import datetime

import numpy as np
import scipy  # Loads `special` on first use, which scoring a file never makes.

from pdscore.model_store.evidence import Check
from pdscore.scoring.target import Event
from pdscore.scoring.values import Bools, Floats
from pdscore.training.data.dataset import Outcomes
from pdscore.training.data.loans import Loans
from pdscore.training.data.vintages import DAYS_PER_MONTH, EPOCH, Timeline
from pdscore.training.settings import Settings

_DEFAULT_HORIZON_MONTHS = 12
_WINDOW_FRACTIONS = (1 / 4, 1 / 2)
"""The windows tested for a shortfall, as fractions of the horizon before the latest loan."""
_MIN_RATE_RATIO = 0.5
_SIGNIFICANCE = 0.004
_MAX_UNRESOLVED_INCREASE = 0.25
_MAX_PD_INFLATION = 1.25
"""The factor by which the choice of loans or labels may raise the mean PD."""
_MAX_OPEN_FRACTION = 1 - 1 / _MAX_PD_INFLATION
_MIN_YOUNG_FRACTION = 0.05
_YOUNGEST_FRACTIONS = (0.5, 0.25, 0.1, 0.05)

PASS_LEVEL = (
    f"At most {_MAX_OPEN_FRACTION:.0%} of the loans are left out as open. With an as-of date and "
    f"no default dates, the default rate is not {_MAX_PD_INFLATION:g} times the youngest loans’. "
    "With no as-of date, the latest loans’ default rate is not under "
    f"{_MIN_RATE_RATIO:.0%} of earlier loans’ (p < {_SIGNIFICANCE}), and their share with no "
    f"outcome is not {100 * _MAX_UNRESOLVED_INCREASE:.0f} points above the oldest loans’"
)
DURATIONS_PASS_LEVEL = (
    f"At most {_MAX_OPEN_FRACTION:.0%} of the loans are left out as open. With dates, at least "
    f"{_MIN_YOUNG_FRACTION:.0%} of the latest loans are open"
)


def check_maturity(loans: Loans, settings: Settings) -> tuple[Check | None, float | None]:
    """Return the check, if it applies, and the date from which the loans look immature."""
    check, start = None, None
    if settings.has_durations:
        check = _check_open_loans_are_present(loans)
    elif loans.timeline and loans.timeline.is_calendar:
        check, start = check_vintages(loans.outcomes, loans.timeline, settings)
    if loans.open_fraction > _MAX_OPEN_FRACTION and (check is None or check.passed):
        hint = (
            "Add their label to --good"
            if settings.as_of or settings.has_durations
            else "Give --duration, or --date, --end-date and --as-of, and add their label to --good"
        )
        detail = (
            f"{loans.open_fraction:.0%} of the loans are left out as still open, and loans that "
            f"have closed default far more often than all do. {hint}. If those rows are not open "
            "loans, remove them from the table"
        )
        check = Check(name="maturity", passed=False, detail=detail)
    return check, start


def _check_open_loans_are_present(loans: Loans) -> Check:
    """Fail if nearly all loans have ended, although the latest are too young for that."""
    target, dates = loans.outcomes.target, loans.outcomes.dates
    assert target.duration is not None
    is_open = target.event == Event.CENSORED
    if dates is not None and loans.timeline and loans.timeline.is_calendar:
        start_months = dates / DAYS_PER_MONTH
        ages = np.quantile(start_months + target.duration, 0.99) - start_months
        is_young = ages < np.median(target.duration[ages >= np.quantile(ages, 0.75)])
        if is_young.mean() > _MIN_YOUNG_FRACTION and is_open[is_young].mean() < _MIN_YOUNG_FRACTION:
            detail = (
                f"only {is_open[is_young].mean():.0%} of the latest loans are open, so the table "
                "seems to hold closed loans alone, which raises every PD. Add the open loans"
            )
            return Check(name="maturity", passed=False, detail=detail)
    detail = f"{is_open.mean():.0%} of the loans are open, and count for the months observed"
    return Check(name="maturity", passed=True, detail=detail)


def check_vintages(
    outcomes: Outcomes, timeline: Timeline, settings: Settings
) -> tuple[Check, float | None]:
    """Compare the default rates of recent and earlier loans, which must have calendar dates."""
    assert outcomes.dates is not None
    dates = np.floor(outcomes.dates)
    if settings.as_of:
        return _check_labels_within_horizon(outcomes, dates, settings), None
    horizon = (settings.horizon_months or _DEFAULT_HORIZON_MONTHS) * DAYS_PER_MONTH
    horizon = min(horizon, 2 / 3 * np.ptp(dates))
    for fraction in reversed(_WINDOW_FRACTIONS):
        start = dates[dates >= dates.max() - fraction * horizon].min()
        symptom = _detect_default_shortfall(outcomes, dates, start) or _detect_unresolved_excess(
            dates, timeline, start
        )
        if symptom:
            detail = (
                f"the latest vintages look immature: of the loans since {_to_date(start)}, "
                f"{symptom}. Give --as-of with the date of the outcomes, and a horizon, to leave "
                "out the loans that are too young"
            )
            return Check(name="maturity", passed=False, detail=detail), start
    return Check(name="maturity", passed=True, detail="the latest vintages look mature"), None


def _check_labels_within_horizon(outcomes: Outcomes, dates: Floats, settings: Settings) -> Check:
    """Fail if older loans default more, as they do when labels count defaults of any age.

    The youngest loans must be below every quarter of the others, so that a cycle passes.
    """
    detail = f"every loan was at least {settings.horizon_months} months old on {settings.as_of}"
    if settings.default_date:
        detail += ", and only defaults within the horizon count"
        return Check(name="maturity", passed=True, detail=detail)
    order = np.argsort(dates, kind="stable")
    for start in np.quantile(dates, 1 - np.array(_YOUNGEST_FRACTIONS), method="higher"):
        is_young = dates >= start
        older_rows = order[: np.count_nonzero(~is_young)]
        if len(older_rows) < 4:
            continue
        young_rate = outcomes.take(np.flatnonzero(is_young)).rate
        if (
            outcomes.rate > _MAX_PD_INFLATION * young_rate
            and all(outcomes.take(rows).rate > young_rate for rows in np.array_split(older_rows, 4))
            and _compute_shortfall_p_value(outcomes, is_young, ~is_young)
            < _SIGNIFICANCE / len(_YOUNGEST_FRACTIONS)
        ):
            detail = (
                f"the default rate grows with age beyond the horizon: it is {young_rate:.2%} for "
                f"loans since {_to_date(start)} and {outcomes.take(older_rows).rate:.2%} for older "
                "ones. Give --default-date, so that only defaults within the horizon count"
            )
            return Check(name="maturity", passed=False, detail=detail)
    detail += (
        ", and older loans show no clear excess of defaults. Without --default-date, the labels "
        "are assumed to count only defaults within the horizon"
    )
    return Check(name="maturity", passed=True, detail=detail)


def _compute_shortfall_p_value(outcomes: Outcomes, recent: Bools, earlier: Bools) -> float:
    """Test whether the `recent` loans have fewer defaults than their part of the weight implies."""
    weights = outcomes.loan_weights
    defaults = weights * outcomes.defaults
    weight_per_default = np.sum(defaults**2) / defaults.sum()
    recent_fraction = weights[recent].sum() / weights[recent | earlier].sum()
    recent_count, earlier_count = (
        defaults[rows].sum() / weight_per_default for rows in (recent, earlier)
    )
    return float(scipy.special.betainc(earlier_count, recent_count + 1, 1 - recent_fraction))


def _detect_default_shortfall(outcomes: Outcomes, dates: Floats, start: float) -> str | None:
    """Describe a significant, large drop in the default rate since `start`, or return None.

    The baseline is the preceding periods only, so that a steady improvement passes. The rate must
    also be the lowest of any period, so that a cycle passes.
    """
    length = dates.max() - start + np.diff(np.unique(dates)).min(initial=np.ptp(dates) + 1)
    periods_back = ((dates.max() - dates) // length).astype(np.intp)
    latest, before = periods_back == 0, (periods_back >= 1) & (periods_back <= 3)
    if not outcomes.defaults[before].any():
        return None
    weights = outcomes.loan_weights
    defaults = weights * outcomes.defaults
    rate, baseline_rate = (defaults[rows].sum() / weights[rows].sum() for rows in (latest, before))
    p_value = _compute_shortfall_p_value(outcomes, latest, before)
    if rate > _MIN_RATE_RATIO * baseline_rate or p_value > _SIGNIFICANCE:
        return None
    loans = np.bincount(periods_back, weights)
    is_large = loans >= loans[0] / 2
    if np.argmin(np.bincount(periods_back, defaults)[is_large] / loans[is_large]) != 0:
        return None
    return f"{rate:.2%} have defaulted, against {baseline_rate:.2%} of those just before"


def _detect_unresolved_excess(dates: Floats, timeline: Timeline, start: float) -> str | None:
    """Describe an excess of loans with no outcome since `start`, or return None.

    Young loans have an outcome only if they ended early, which biases the sample.
    """
    unresolved = np.floor(timeline.unresolved)
    unresolved = unresolved[(unresolved >= dates.min()) & (unresolved <= dates.max())]
    first_quartile = np.quantile(np.r_[dates, unresolved], 0.25)
    late_count, early_count = np.sum(unresolved >= start), np.sum(unresolved <= first_quartile)
    late_fraction = late_count / (late_count + np.sum(dates >= start))
    early_fraction = early_count / (early_count + np.sum(dates <= first_quartile))
    if late_count < 20 or late_fraction < early_fraction + _MAX_UNRESOLVED_INCREASE:
        return None
    return f"{late_fraction:.0%} have no outcome yet, against {early_fraction:.0%} of the oldest"


def _to_date(days: float) -> datetime.date:
    return EPOCH + datetime.timedelta(days)
