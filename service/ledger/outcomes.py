"""Store outcome reports, and update the `outcomes` table to the state that they imply."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np
from typing_extensions import TypedDict

from pdscore.scoring.outcomes import Reports
from pdscore.scoring.values import Ints
from pdscore.service.ledger.backends.database import Database
from pdscore.service.ledger.ledger import Ledger, add_to_counter, read_counter
from pdscore.service.ledger.matching import MatchedReports, Matches, OutcomeError
from pdscore.service.ledger.quotes import Quote, load_quotes, select_quotes
from pdscore.service.ledger.reading import Callers
from pdscore.service.ledger.timeline import OutcomeEvent, Timeline, load_timelines

_REPORTS_PER_COMMIT = 5000
_MAX_LISTED_QUOTES = 100
_INVALID_REVISION = -1
"""Equals no ledger revision, so it forces reports to be matched again."""


class OutcomeReceipt(TypedDict):
    """Each report is `recorded`, `corrected`, `repeated` or among `errors`.

    `after_default` counts the stored reports that are dated on or after a default, which stands.
    """

    recorded: int
    corrected: int
    repeated: int
    after_default: int
    errors: list[OutcomeError]


@dataclass(slots=True)
class _Changes:
    """The rows to write for a chunk of reports."""

    history: list[tuple[int, str, str]] = field(default_factory=list)
    """The decision's number, outcome and date of each report that is not a repeat."""
    corrections: dict[int, int] = field(default_factory=dict)
    """The `correction_number` of each marked report, by its index in `history`."""
    errors: list[OutcomeError] = field(default_factory=list)
    outcomes: list[tuple[int, str, str]] = field(default_factory=list)
    replaced: list[int] = field(default_factory=list)
    """The decisions among `outcomes` that have an outcome already."""
    corrected: int = 0
    after_default: int = 0


def record_outcomes(
    ledger: Ledger, sender: str, reports: Reports, callers: Callers = None
) -> OutcomeReceipt:
    """Store `reports` in chunks, one commit each. After a failure, resending all is safe.

    Reports are looked up in id order and stored in decision order. In input order, each commit
    could rewrite one page per report.
    """
    matches = Matches(reports, callers, ledger.get_current_date())
    with (
        ledger.acquire_connection() as database,
        database.transaction("read"),
    ):  # Adds missing tables.
        match_revision = read_counter(database, "revision")
    sorted_indices = np.array(sorted(range(len(reports.ids)), key=reports.ids.__getitem__), np.intp)
    for start in range(0, len(sorted_indices), _REPORTS_PER_COMMIT):
        with ledger.transaction("read") as database:
            matches.match_chunk(database, sorted_indices[start : start + _REPORTS_PER_COMMIT])
    stored_count = corrected = after_default = 0
    errors: list[OutcomeError] = []
    deferred = matches.has_several_quotes()  # The other reports can identify their quote.
    for mask in (~deferred, deferred):
        for chunk in matches.split_by_decision(mask, _REPORTS_PER_COMMIT):
            changes, match_revision = _store_chunk(ledger, sender, matches, chunk, match_revision)
            stored_count += len(changes.history)
            corrected += changes.corrected
            after_default += changes.after_default
            errors += changes.errors
        match_revision = _INVALID_REVISION
    errors = sorted(errors + matches.get_errors(), key=itemgetter("index"))
    return OutcomeReceipt(
        recorded=stored_count - corrected,
        corrected=corrected,
        repeated=len(reports.ids) - stored_count - len(errors),
        after_default=after_default,
        errors=errors,
    )


def _store_chunk(
    ledger: Ledger, sender: str, matches: Matches, chunk: Ints, match_revision: int
) -> tuple[_Changes, int]:
    """Store the reports in `chunk`, and return the changes and the next `match_revision`.

    `matches` is valid while the ledger's revision equals `match_revision`, which this upload's
    writes advance. Reads run without the write lock, so that they do not block decisions.
    """
    with ledger.transaction("read") as database:
        read_revision = read_counter(database, "revision")
        if read_revision != match_revision:  # Another upload, override or purge has committed.
            matches.match_chunk(database, chunk)
        changes = _plan_changes(database, matches.get_reports(chunk))
    if not changes.history:
        return changes, match_revision
    with ledger.transaction() as database:
        previous_revision = add_to_counter(database, "revision", len(chunk)) - len(chunk)
        if previous_revision != read_revision:
            matches.match_chunk(database, chunk)
            changes = _plan_changes(database, matches.get_reports(chunk))
        now = ledger.get_timestamp()
        history = [
            (number, revision, outcome, day, sender, now)
            for revision, (number, outcome, day) in enumerate(
                changes.history, previous_revision + 1
            )
        ]
        database.insert("outcome_history", history)
        corrections = [(*history[index][:2], n) for index, n in changes.corrections.items()]
        database.insert("outcome_corrections", corrections)
        database.execute("DELETE FROM outcomes WHERE decision IN ?", [changes.replaced])
        database.insert("outcomes", changes.outcomes)
    return changes, previous_revision + len(
        chunk
    ) if previous_revision == match_revision else match_revision


def _plan_changes(database: Database, reports: MatchedReports) -> _Changes:
    """Compute the rows to write for `reports`, whatever their order."""
    quote_numbers = set().union(*reports.candidates.values())
    numbers = list(quote_numbers.union(reports.numbers))
    timelines = load_timelines(database, numbers)
    is_first_report = not timelines and len(numbers) == len(reports.numbers)
    if is_first_report and not reports.candidates and not any(reports.correction_numbers):
        rows = list(zip(reports.numbers, reports.outcomes, reports.dates, strict=True))
        return _Changes(history=rows, outcomes=rows)

    events = map(OutcomeEvent, reports.outcomes, reports.dates, reports.correction_numbers)
    pending = sorted(zip(reports.indices, reports.numbers, events, strict=True), key=_get_sort_key)
    quotes = load_quotes(database, list(quote_numbers)) if quote_numbers else {}
    planner = _Planner(timelines)
    while True:  # A report that is applied can resolve one that was ambiguous.
        ambiguous, errors = [], []
        for index, number, event in pending:
            candidates = [quotes[n] for n in reports.candidates.get(index, ())]
            selected = select_quotes(candidates, event, timelines) if candidates else ()
            if len(selected) > 1:
                ambiguous.append((index, number, event))
                errors.append(_build_ambiguity_error(index, selected))
            else:
                planner.apply_event(index, selected[0].number if selected else number, event)
        if len(ambiguous) in (0, len(pending)):
            return planner.build_changes(errors)
        pending = ambiguous


def _get_sort_key(report: tuple[int, int, OutcomeEvent]) -> tuple[object, ...]:
    _, number, event = report
    return number, event.date, event.rank


class _Planner:
    """Applies events to `timelines` in memory, and collects the resulting changes."""

    def __init__(self, timelines: defaultdict[int, Timeline]) -> None:
        self._timelines = timelines
        self._reported_numbers = set(timelines)
        self._changes = _Changes()
        self._outranked: list[tuple[int, int, OutcomeEvent]] = []

    def apply_event(self, index: int, number: int, event: OutcomeEvent) -> None:
        """Apply the report at `index` to the decision `number`."""
        timeline, changes = self._timelines[number], self._changes
        if timeline.has_event(event):
            return
        is_replacement = timeline.get_event(event.date) is not None
        if not timeline.add_event(event):
            self._outranked.append((index, number, event))
            return
        if event.correction_number:
            changes.corrections[len(changes.history)] = event.correction_number
        changes.history.append((number, event.outcome, event.date))
        changes.corrected += is_replacement

    def build_changes(self, errors: list[OutcomeError]) -> _Changes:
        """Return the changes, with `errors` and the conflicts that no correction has resolved."""
        changes = self._changes
        changes.errors += errors
        for index, number, event in self._outranked:
            current = self._timelines[number].get_event(event.date)
            if current and current.correction_number == event.correction_number:
                changes.errors.append(_build_conflict_error(index, current))
        default_dates = {}
        for number in dict.fromkeys(map(itemgetter(0), changes.history)):
            if state := self._timelines[number].compute_state():
                changes.outcomes.append((number, state.outcome, state.date))
                if state.outcome == "default":
                    default_dates[number] = state.date
            if number in self._reported_numbers:
                changes.replaced.append(number)
        changes.after_default = sum(
            outcome != "default" and number in default_dates and date >= default_dates[number]
            for number, outcome, date in changes.history
        )
        return changes


def _build_ambiguity_error(index: int, quotes: Sequence[Quote]) -> OutcomeError:
    ids = [quote.id for quote in quotes[:_MAX_LISTED_QUOTES]]
    message = (
        f"{len(quotes)} quotes of this application id match; "
        f"report the outcome by its decision id: {', '.join(ids)}"
    )
    return {"index": index, "code": "unknown_id", "message": message, "decision_ids": ids}


def _build_conflict_error(index: int, current: OutcomeEvent) -> OutcomeError:
    message = f"{current.outcome} stands for {current.date}; to replace it, set correction to true"
    if current.correction_number:
        message += f" and correction_number to {current.correction_number + 1}"
    return {
        "index": index,
        "code": "before_decision",
        "message": message,
        "conflicts_with": current.outcome,
    }
