"""Derive a decision's outcome from the set of its reports.

For each date, the report with the highest rank is effective. `outcome_history` gets a row only when
that rank rises, so a date's last row is always the effective one, as 0.2.0 expects.
"""

from collections import defaultdict
from typing import NamedTuple

from pdscore.service.ledger.backends.database import Database

_PRECEDENCE = {"not_taken": 0, "performing": 1, "repaid": 2, "default": 3}


class OutcomeEvent(NamedTuple):
    """A report without its id. `correction_number` is 0 unless it is marked as a correction."""

    outcome: str
    date: str
    correction_number: int

    @property
    def rank(self) -> tuple[int, int]:
        return self.correction_number, _PRECEDENCE[self.outcome]


class Timeline:
    """One decision's events by date, in ascending rank."""

    def __init__(self) -> None:
        self._events: dict[str, list[OutcomeEvent]] = {}

    def get_event(self, date: str) -> OutcomeEvent | None:
        """Return the effective event for `date`, if any."""
        return self._events[date][-1] if date in self._events else None

    def has_event(self, event: OutcomeEvent) -> bool:
        """Return whether `event` is stored, with the same or a higher `correction_number`."""
        return any(
            stored.outcome == event.outcome and stored.rank >= event.rank
            for stored in self._events.get(event.date, ())
        )

    def add_event(self, event: OutcomeEvent) -> bool:
        """Add `event` if it outranks the other events of its date, and return whether it does."""
        current = self.get_event(event.date)
        if current and current.rank >= event.rank:
            return False
        self._events.setdefault(event.date, []).append(event)
        return True

    def compute_state(self) -> OutcomeEvent | None:
        """Return the first default, else the last booked event, else the last `not_taken`."""
        events = [self._events[date][-1] for date in sorted(self._events)]
        defaults = [event for event in events if event.outcome == "default"]
        booked = [event for event in events if event.outcome != "not_taken"]
        return next(reversed(defaults[:1] or booked or events), None)


def load_timelines(database: Database, numbers: list[int]) -> defaultdict[int, Timeline]:
    """Read the timelines of the decisions with these `numbers`.

    An unmarked row that replaces another is an implicit correction, as 0.2.0 writes them. It gets
    the lowest `correction_number` with which it outranks the row that it replaces.
    """
    timelines: defaultdict[int, Timeline] = defaultdict(Timeline)
    for number, outcome, date, correction_number in database.execute(
        """SELECT decision, outcome, date, (SELECT correction_number FROM outcome_corrections
            WHERE decision = history.decision AND revision = history.revision)
        FROM outcome_history AS history WHERE decision IN ? ORDER BY decision, revision""",
        [numbers],
    ):
        previous = timelines[number].get_event(date)
        if previous and correction_number is None:
            is_outranked = _PRECEDENCE[outcome] < _PRECEDENCE[previous.outcome]
            correction_number = previous.correction_number + is_outranked
        timelines[number].add_event(OutcomeEvent(outcome, date, correction_number or 0))
    return timelines
