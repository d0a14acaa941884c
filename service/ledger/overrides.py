"""Store an underwriter's override of a decision idempotently."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import astuple

from pdscore.scoring.errors import PDScoreError
from pdscore.service.ledger import reading
from pdscore.service.ledger.ledger import Ledger, add_to_counter
from pdscore.service.ledger.reading import Action, Callers, OverrideRecord, StoredOverride
from pdscore.service.ledger.retries import KeyReusedError, unquote_key

MAX_OVERRIDES = 100
"""The limit per decision."""


class Override(NamedTuple):
    action: Action
    reason: str
    by: str


class OverrideConflictError(PDScoreError):
    """An override conflicts with the decision's stored overrides."""


def record_override(
    ledger: Ledger,
    id: str,
    override: Override,
    caller: str,
    *,
    key: str | None = None,
    callers: Callers = None,
) -> tuple[StoredOverride, bool] | None:
    """Store an override once. Return it and whether it is new, or None for an unknown id."""
    with ledger.transaction() as database:
        revision = add_to_counter(database, "revision", 1)
        matches = reading.match_decisions(database, "id", [id], callers)
        if not matches:
            return None
        number = matches[0].number
        history = reading.read_overrides(database, number, number)
        original = _find_original(history, override, caller, key)
        if original is None and len(history) >= MAX_OVERRIDES:
            original = OverrideConflictError(
                f"A decision can have at most {MAX_OVERRIDES} overrides."
            )
        if original is None:
            record = OverrideRecord(
                number, revision, *override, caller, ledger.get_timestamp(), key
            )
            database.insert("overrides", [astuple(record)])
            return record.to_response(), True
    if isinstance(original, Exception):
        raise original
    return original.to_response(), False


def _find_original(
    history: Sequence[OverrideRecord], override: Override, caller: str, key: str | None
) -> OverrideRecord | PDScoreError | None:
    """Return the record in `history` that `override` repeats, a conflict error, or None if new.

    A late retry must not undo a newer override.
    """
    repeats = [row for row in history if (row.action, row.reason, row.made_by) == override]
    if key:
        for row in history:
            stored_key = row.idempotency_key
            if row.caller == caller and stored_key and unquote_key(stored_key) == unquote_key(key):
                return row if row in repeats else KeyReusedError()
        return None
    if repeats and repeats[-1] is history[-1]:
        return history[-1]
    if repeats:
        return OverrideConflictError(
            "This override was recorded before, and a later one has replaced it. "
            "To make it again, give another reason or a new Idempotency-Key."
        )
    return None
