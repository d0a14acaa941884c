"""Match each outcome report to a decision, by decision id or by application id."""

from collections.abc import Sequence
from datetime import date
from itertools import repeat
from operator import attrgetter
from typing import Literal, NamedTuple, NotRequired

import numpy as np
from typing_extensions import TypedDict

from pdscore.scoring.outcomes import Reports
from pdscore.scoring.values import Bools, Ints
from pdscore.service.ledger.backends.database import Database
from pdscore.service.ledger.ledger import DAY, to_epoch_milliseconds
from pdscore.service.ledger.reading import Callers, DecisionMatch, match_decisions

Cause = Literal["unknown_id", "before_decision", "in_future"]
"""Generated clients reject a new value, so `OutcomeError` gives details in optional keys."""

_TIME_ZONE_TOLERANCE = DAY
"""A report's date may be this far from UTC's."""
_MAX_BACKDATING = DAY + _TIME_ZONE_TOLERANCE
"""A day that began this long before a decision had ended by then, in every time zone."""
_AMBIGUOUS_MESSAGE = (
    "several callers have used this application id: name the caller, or the decision's id"
)
_ERRORS: tuple[tuple[Cause, str], ...] = (
    ("unknown_id", "no decision has this id or application id"),
    ("unknown_id", "no decision of this caller has this id or application id"),
    ("unknown_id", _AMBIGUOUS_MESSAGE),
    ("before_decision", "the date is before the decision"),
    ("in_future", "the date is in the future"),
)


class OutcomeError(TypedDict):
    """A report that was not stored. `index` counts from 0."""

    index: int
    code: Cause
    message: str
    decision_ids: NotRequired[list[str]]
    conflicts_with: NotRequired[str]


class MatchedReports(NamedTuple):
    """Columns of valid reports."""

    indices: list[int]
    numbers: list[int]
    """The decision's number, or that of the application's first quote."""
    outcomes: list[str]
    dates: list[str]
    correction_numbers: list[int]
    candidates: dict[int, list[int]]
    """By index, the numbers of the quotes made by the report's date, if there are several."""


class Matches:
    """The matched decision or the validation error of each report."""

    def __init__(self, reports: Reports, callers: Callers, today: date) -> None:
        self._reports = reports
        self._callers = callers
        self._max_timestamp = to_epoch_milliseconds(today) + _TIME_ZONE_TOLERANCE
        self._numbers = np.zeros(len(reports.ids), np.int64)
        self._error_codes = np.zeros(len(reports.ids), np.int8)
        """0 for a valid report, or else its 1-based index in `_ERRORS`."""
        self._candidates: dict[int, list[int]] = {}

    def match_chunk(self, database: Database, chunk: Ints) -> None:
        """Look up the decisions of the reports at the indices in `chunk`."""
        reports, positions = self._reports, chunk.tolist()
        ids = [reports.ids[index] for index in positions]
        matches = list(map(_find_decisions(database, ids, self._callers).get, ids, repeat(())))
        is_unknown = np.fromiter(map(len, matches), np.intp, len(matches)) == 0
        if reports.callers:
            report_callers = (reports.callers[index] for index in positions)
            matches = [
                [row for row in rows if row.caller == caller] if caller else rows
                for rows, caller in zip(matches, report_callers, strict=True)
            ]
        counts = np.fromiter(map(len, matches), np.intp, len(matches))
        decided_at = np.array([rows[0].decided_at if rows else 0 for rows in matches])
        days = reports.dates[chunk].astype(np.int64) * DAY
        deadlines, is_ambiguous = days + _MAX_BACKDATING, np.zeros(len(chunk), bool)
        for index in self._candidates.keys() & positions:
            del self._candidates[index]
        for offset in np.flatnonzero(counts > 1).tolist():
            rows = matches[offset]
            is_ambiguous[offset] = any(row.caller != rows[0].caller for row in rows)
            candidates = [row.number for row in rows if row.decided_at < deadlines[offset]]
            if len(candidates) > 1:
                self._candidates[positions[offset]] = candidates
        self._numbers[chunk] = [rows[0].number if rows else 0 for rows in matches]
        causes = [
            is_unknown,
            counts == 0,
            is_ambiguous,
            deadlines <= decided_at,
            days > self._max_timestamp,
        ]
        self._error_codes[chunk] = np.select(causes, [1, 2, 3, 4, 5])

    def has_several_quotes(self) -> Bools:
        """Return, for each report, whether more than one quote was made by its date."""
        mask = np.zeros(len(self._numbers), bool)
        mask[list(self._candidates)] = True
        return mask

    def split_by_decision(self, mask: Bools, chunk_size: int) -> list[Ints]:
        """Split the indices of the valid reports in `mask` into chunks of about `chunk_size`.

        A decision's reports stay in one chunk, in their original order.
        """
        valid = np.flatnonzero(mask & (self._error_codes == 0))
        valid = valid[self._numbers[valid].argsort(kind="stable")]
        numbers = self._numbers[valid]
        starts = np.unique(numbers.searchsorted(numbers[::chunk_size]))
        return np.split(valid, starts)[1:]

    def get_reports(self, chunk: Ints) -> MatchedReports:
        """Return the valid reports among the indices in `chunk`."""
        reports, chunk = self._reports, chunk[self._error_codes[chunk] == 0]
        indices, corrections = chunk.tolist(), reports.correction_numbers
        days, inverse = np.unique(reports.dates[chunk], return_inverse=True)
        return MatchedReports(
            indices,
            self._numbers[chunk].tolist(),
            reports.outcomes[chunk].tolist(),
            days.astype(str).astype(object)[inverse].tolist(),
            [0] * len(chunk) if corrections is None else corrections[chunk].tolist(),
            {index: self._candidates[index] for index in self._candidates.keys() & indices},
        )

    def get_errors(self) -> list[OutcomeError]:
        invalid = np.flatnonzero(self._error_codes)
        causes = (_ERRORS[error - 1] for error in self._error_codes[invalid].tolist())
        return [
            {"index": index, "code": code, "message": message}
            for index, (code, message) in zip(invalid.tolist(), causes, strict=True)
        ]


def _find_decisions(
    database: Database, ids: list[str], callers: Callers
) -> dict[str, Sequence[DecisionMatch]]:
    """Map a decision id to that decision, and an application id to its quotes, oldest first."""
    decisions = {match.key: [match] for match in match_decisions(database, "id", ids, callers)}
    application_ids = [id for id in ids if id not in decisions]
    quotes = match_decisions(database, "application_id", application_ids, callers)
    for quote in sorted(quotes, key=attrgetter("decided_at", "number")):
        decisions.setdefault(quote.key, []).append(quote)
    return dict(decisions)
