"""The months for which a ledger's reports show what became of its loans.

Defaults are often reported at once, and performing loans only now and then. Counting every default
against the months of the last performing reports would overstate each hazard.
"""

import numpy as np
from numpy.typing import NDArray

from pdscore.scoring.target import Days, Event, Target, count_months
from pdscore.scoring.values import Bools, Ints

MIN_COVERAGE = 0.9
COVERAGE_HINT = (
    f"A month counts once {MIN_COVERAGE:.0%} of a vintage's open offers have a report for it, so "
    "report performing loans and offers that were not taken."
)


def build_reported_target(outcome: NDArray[np.object_], start: Days, report_date: Days) -> Target:
    """Return the target that each loan's effective report gives.

    A performing loan is censored at `report_date`. Any other `outcome` than `default`, `repaid` or
    `performing` has a duration of 0.
    """
    event = np.select([outcome == "default", outcome == "repaid"], [Event.DEFAULT, Event.REPAID])
    is_reported = (outcome == "performing") | (event != Event.CENSORED)
    end = np.where(is_reported, np.maximum(report_date, start), start)
    return Target.from_dates(event.astype(np.uint8), start, end)


def censor_to_reported_months(
    target: Target,
    start: Days,
    as_of: np.datetime64,
    terms: Ints | None = None,
    min_coverage: float = MIN_COVERAGE,
    *,
    is_booked: Bools | None = None,
) -> Target:
    """Return `target` within the months for which each vintage's exposure is known.

    A vintage is the loans of one calendar month. Its window ends before the first month of age for
    which under `min_coverage` of the loans that may still be open have a report. Later events are
    censored. A loan whose last report is earlier counts as performing to the end of the window,
    since its default would have been counted. An offer that is not booked keeps a duration of 0.

    Args:
        target: From `build_reported_target`, for every offer that is not reported as not taken.
        start: Each loan's first day.
        as_of: No month that is incomplete on this day is counted.
        terms: Each loan's term in months, after which it needs no report.
        min_coverage: A fraction above 0, and at most 1.
        is_booked: Which offers have a report. By default, those with a duration above 0.
    """
    assert target.duration is not None
    duration, is_open = target.duration, target.event == Event.CENSORED
    if terms is not None:
        is_open &= duration < terms
    vintages, vintage = np.unique(start.astype("M8[M]"), return_inverse=True)
    # Vintages × months of age. Column m describes month m + 1, for which a duration of m is short.
    counts = np.zeros((2, len(vintages), duration.max(initial=0) + 1))
    np.add.at(counts, (is_open.astype(np.intp), vintage, duration), 1)
    known = counts.sum(axis=(0, 2))[:, None] - counts.sum(axis=0).cumsum(axis=1)
    unknown = counts[1].cumsum(axis=1)
    is_covered = (known > 0) & (known >= min_coverage * (known + unknown))
    window = np.minimum(is_covered.argmin(axis=1)[vintage], count_months(start, as_of).clip(0))
    is_extended = is_open & (duration > 0 if is_booked is None else is_booked)
    end = window if terms is None else np.minimum(window, terms)
    return Target(target.event, np.where(is_extended, end, duration)).censor(window)
