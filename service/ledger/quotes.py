"""Select the quote that a report refers to, when its application id has several."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import NamedTuple

from pdscore.service.ledger.backends.database import Database
from pdscore.service.ledger.ledger import DAY, to_epoch_milliseconds
from pdscore.service.ledger.reading import LAST_OVERRIDE
from pdscore.service.ledger.timeline import OutcomeEvent, Timeline


class Quote(NamedTuple):
    number: int
    id: str
    decided_at: int
    is_approved: bool
    """The last override's action, or else the model's."""


def load_quotes(database: Database, numbers: list[int]) -> dict[int, Quote]:
    """Read the decisions with these `numbers`, keyed by number."""
    rows = database.execute(
        f"""SELECT number, id, decided_at, coalesce({LAST_OVERRIDE} = 'approve', approved = 1)
        FROM decisions WHERE number IN ?""",
        [numbers],
    )
    return {row[0]: Quote(*row) for row in rows}


def select_quotes(
    quotes: Sequence[Quote], event: OutcomeEvent, timelines: Mapping[int, Timeline]
) -> Sequence[Quote]:
    """Return the `quotes` that `event` can refer to. More than one means that it is ambiguous.

    `quotes` were made by the event's date, with the tolerance for time zones, and `timelines` has
    an entry for each.
    """
    if repeats := [quote for quote in quotes if timelines[quote.number].has_event(event)]:
        return repeats[:1]
    if targets := [q for q in quotes if _is_correction_pair(event, timelines[q.number])]:
        return targets

    states = {quote: timelines[quote.number].compute_state() for quote in quotes}
    booked = {q: state for q, state in states.items() if state and state.outcome != "not_taken"}
    quotes = [quote for quote in quotes if quote.is_approved or quote in booked] or quotes
    end_of_day = to_epoch_milliseconds(date.fromisoformat(event.date)) + DAY
    quotes = [quote for quote in quotes if quote.decided_at < end_of_day] or quotes
    if event.correction_number:  # The report that it corrects has yet to identify the quote.
        return quotes

    unreported = [quote for quote in quotes if states[quote] is None]
    if event.outcome == "not_taken":
        return unreported or [quote for quote in quotes if quote not in booked] or quotes
    loans = [quote for quote in quotes if quote in booked]
    active = [q for q in loans if booked[q].outcome != "repaid" or booked[q].date >= event.date]
    return active or loans + unreported or quotes


def _is_correction_pair(event: OutcomeEvent, timeline: Timeline) -> bool:
    """Return whether `event` corrects a report in `timeline`, or is corrected by one."""
    current = timeline.get_event(event.date)
    if current is None:
        return False
    is_corrected = current.correction_number > 0 and event.outcome != "not_taken"
    return event.correction_number > 0 or is_corrected
