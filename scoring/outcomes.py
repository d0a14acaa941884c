"""Reports of loans' outcomes, which the service and outcome files both produce."""

from collections.abc import Sequence
from datetime import date
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pdscore.scoring.values import Ints

Outcome = Literal["default", "performing", "repaid", "not_taken"]
MAX_CORRECTION_NUMBER = 1000


class Report(NamedTuple):
    id: str
    """A decision's id, or an application id."""
    outcome: Outcome
    date: date
    caller: str | None = None
    """The caller that requested the decision, if several have used the application id."""
    correction: bool = False
    correction_number: int = 1
    """Orders the corrections of one date. It is read only if `correction` is true."""


class Reports(NamedTuple):
    """Reports in columnar form."""

    ids: Sequence[str]
    outcomes: NDArray[np.object_]
    dates: NDArray[np.datetime64]
    """In days."""
    callers: Sequence[str | None] = ()
    correction_numbers: Ints | None = None
    """0 for a report that is not a correction."""

    @classmethod
    def from_rows(cls, reports: Sequence[Report]) -> Self:
        ids, outcomes, dates, callers, *_ = zip(*reports, strict=True) if reports else [()] * 4
        numbers = np.array([r.correction * r.correction_number for r in reports], np.intp)
        return cls(ids, np.array(outcomes, object), np.array(dates, "M8[D]"), callers, numbers)
