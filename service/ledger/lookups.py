"""Look up stored decisions, with their inputs, overrides and outcome history."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import msgspec
from pydantic_core import from_json

from pdscore.service.ledger.backends.database import Database, Row
from pdscore.service.ledger.ledger import Ledger, to_datetime
from pdscore.service.ledger.reading import (
    BYTE_ORDER_MARK,
    LAST_OVERRIDE,
    OVERRIDE_COLUMNS,
    Action,
    Callers,
    OverrideRecord,
    build_caller_filter,
    is_decision_id,
    match_decisions,
)
from pdscore.service.ledger.responses import restore_response


class DecisionRecord(msgspec.Struct, gc=False):
    """A row of `decisions`, with its rows in other tables."""

    number: int
    id: str
    application_id: str | None
    version: int
    sha256: str
    stored_response: str
    request: str
    decided_at: int
    caller: str
    request_id: str | None
    trace_id: str | None
    outcome: str | None
    outcome_date: str | None
    last_override: Action | None
    overrides: list[OverrideRecord] = []
    outcome_history: list[Row] = []

    def to_response(self) -> dict[str, Any]:
        columns = self.id, self.application_id, self.version, self.sha256, self.stored_response
        response = from_json(restore_response(*columns))
        inputs = from_json(self.request.removeprefix(BYTE_ORDER_MARK))
        return {
            **response,
            "decided_at": to_datetime(self.decided_at),
            "caller": self.caller,
            "request_id": self.request_id,
            "trace_id": self.trace_id,
            "features": inputs["features"],
            "pricing": {k: v for k, v in inputs["pricing"].items() if v is not None},
            "overrides": [record.to_response() for record in self.overrides],
            "final_action": self.last_override or response["decision"]["action"],
            "outcome": self.outcome,
            "outcome_date": self.outcome_date,
            "outcome_history": [
                {"outcome": outcome, "date": day, "caller": caller, "recorded_at": to_datetime(ms)}
                for _, outcome, day, caller, ms in self.outcome_history
            ],
        }


def find_decisions(ledger: Ledger, ids: Sequence[str], callers: Callers) -> list[DecisionRecord]:
    """Return the decisions of `callers` that have one of `ids`, in any order."""
    caller_filter, values = build_caller_filter(callers)
    with ledger.transaction("read") as database:
        valid_ids = list(filter(is_decision_id, ids))
        return _read_records(database, f"id IN ? AND {caller_filter}", [valid_ids, *values])


def find_application(
    ledger: Ledger, application_id: str, callers: Callers, after: str | None, limit: int
) -> list[DecisionRecord] | None:
    """Return up to `limit` decisions of `application_id`, oldest first.

    Start after the decision whose id is `after`, and return None if that id is unknown.
    """
    caller_filter, values = build_caller_filter(callers)
    with ledger.transaction("read") as database:
        previous = match_decisions(database, "id", [after], callers) if after else []
        if after and not previous:
            return None
        if not database.filter_storable([application_id]):
            return []
        where = f"""application_id = ? AND number > ? AND {caller_filter}
            ORDER BY application_id, number LIMIT ?"""
        start = previous[0].number if previous else 0
        return _read_records(database, where, [application_id, start, *values, limit])


def _read_records(database: Database, where: str, values: list[object]) -> list[DecisionRecord]:
    rows = database.execute(
        f"""SELECT number, id, application_id, version, sha256, answer, request,
            decided_at, caller, request_id, trace_id, outcome, date, {LAST_OVERRIDE}
        FROM decisions LEFT JOIN outcomes ON decision = number WHERE {where}""",
        values,
    )
    records = {record.number: record for record in starmap(DecisionRecord, rows)}

    def read_events(columns: str, table: str, numbers: list[int]) -> list[Row]:
        sql = f"SELECT {columns} FROM {table} WHERE decision IN ? ORDER BY decision, revision"
        return database.execute(sql, [numbers]) if numbers else []

    overridden = [number for number, record in records.items() if record.last_override]
    for override in starmap(OverrideRecord, read_events(OVERRIDE_COLUMNS, "overrides", overridden)):
        records[override.decision].overrides.append(override)
    reported = [number for number, record in records.items() if record.outcome]
    columns = "decision, outcome, date, caller, recorded_at"
    for row in read_events(columns, "outcome_history", reported):
        records[row[0]].outcome_history.append(row)
    return list(records.values())
