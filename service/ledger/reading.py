"""Match stored decisions by id, and read them in pages.

Each page has its own transaction, since SQLite's WAL grows while a read is open.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import date, datetime
from itertools import starmap
from typing import Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypedDict

from pdscore.model_store import Store, Version
from pdscore.scoring.errors import StoreError
from pdscore.scoring.values import Bools, Floats
from pdscore.service.ledger.backends.database import Database, Row
from pdscore.service.ledger.ledger import DAY, Ledger, to_datetime, to_epoch_milliseconds

Callers = Collection[str] | None
"""The callers whose decisions are accessible. None means all callers."""
Action = Literal["approve", "decline"]

BYTE_ORDER_MARK = "\ufeff"
"""A request that schema 1 stored may begin with this."""
LAST_OVERRIDE = """(SELECT action FROM overrides WHERE overrides.decision = number
    ORDER BY revision DESC LIMIT 1)"""
"""SQL for the action of a decision's last override, or null."""

is_decision_id = re.compile("[0-9a-f]{32}").fullmatch
_PAGE_SIZE = 10_000
# Ranks an application's quotes, from highest to lowest: booked, approved by an underwriter,
# offered and not taken, approved by the model.
_RANK = f"""CASE coalesce((SELECT outcome FROM outcomes WHERE decision = number), '')
        WHEN '' THEN 0 WHEN 'not_taken' THEN 2 WHEN 'default' THEN 16 ELSE 8 END
    + CASE coalesce({LAST_OVERRIDE}, '') WHEN '' THEN approved WHEN 'approve' THEN 4 ELSE 0 END"""


class StoredOverride(TypedDict):
    """A person's decision in place of the model's, with who sent it and when."""

    action: Action
    reason: str
    by: str
    caller: str
    recorded_at: datetime


class OverrideRecord(msgspec.Struct, gc=False):
    """A row of `overrides`."""

    decision: int
    revision: int
    action: Action
    reason: str
    made_by: str
    caller: str
    recorded_at: int
    idempotency_key: str | None

    def to_response(self) -> StoredOverride:
        return StoredOverride(
            action=self.action,
            reason=self.reason,
            by=self.made_by,
            caller=self.caller,
            recorded_at=to_datetime(self.recorded_at),
        )


OVERRIDE_COLUMNS = ", ".join(OverrideRecord.__struct_fields__)


class DecisionMatch(msgspec.Struct, gc=False):
    """A decision that was looked up by `key`, which is its id or its application id."""

    key: str
    number: int
    caller: str
    decided_at: int


class RefusalRecord(NamedTuple):
    """A count of invalid applications. The record with no `cause` counts each of them once."""

    day: date
    version: int
    field: str
    cause: str
    applications: int


def build_caller_filter(callers: Callers) -> tuple[str, list[object]]:
    """Return a SQL condition that selects the rows of `callers`, and its parameters."""
    return ("TRUE", []) if callers is None else ("caller IN ?", [list(callers)])


def match_decisions(
    database: Database, column: Literal["id", "application_id"], keys: list[str], callers: Callers
) -> list[DecisionMatch]:
    """Return the decisions of `callers` whose `column` holds one of `keys`."""
    caller_filter, values = build_caller_filter(callers)
    keys = list(filter(is_decision_id, keys)) if column == "id" else database.filter_storable(keys)
    rows = database.execute(
        f"""SELECT {column}, number, caller, decided_at FROM decisions
        WHERE {column} IN ? AND {caller_filter}""",
        [keys, *values],
    )
    return list(starmap(DecisionMatch, rows))


def read_overrides(database: Database, first_number: int, last_number: int) -> list[OverrideRecord]:
    """Return the overrides of decisions `first_number` to `last_number`, in revision order."""
    rows = database.execute(
        f"""SELECT {OVERRIDE_COLUMNS} FROM overrides
        WHERE decision BETWEEN ? AND ? ORDER BY decision, revision""",
        [first_number, last_number],
    )
    return list(starmap(OverrideRecord, rows))


def read_number_range(ledger: Ledger) -> range:
    """Return the range from the lowest to the highest stored decision number."""
    with ledger.transaction("read") as database:
        [(first_number, last_number)] = database.execute(
            "SELECT (SELECT min(number) FROM decisions), (SELECT max(number) FROM decisions)"
        )
    return range(first_number or 1, (last_number or 0) + 1)


def read_pages(
    ledger: Ledger,
    columns: str,
    numbers: range,
    since: date | None = None,
    page_size: int = _PAGE_SIZE,
    callers: Callers = None,
    where: str = "TRUE",
) -> Iterator[list[Row]]:
    """Yield pages of `columns` for the decisions in `numbers`, joined to their outcomes."""
    caller_filter, values = build_caller_filter(callers)
    for start in numbers[::page_size]:
        bounds = [start, min(start + page_size, numbers.stop)]
        # PostgreSQL does not propagate a range across a join, and would read every outcome.
        rows = ledger.query(
            f"""SELECT {columns} FROM decisions
            LEFT JOIN outcomes ON decision = number AND decision >= ? AND decision < ?
            WHERE number >= ? AND number < ? AND decided_at >= ? AND {caller_filter} AND {where}
            ORDER BY number""",
            [*bounds, *bounds, to_epoch_milliseconds(since or date.min), *values],
        )
        if rows:
            yield rows


@dataclass(slots=True)
class DecisionArrays:
    """A page of one version's decisions, as parallel arrays."""

    version: int
    sha256: str
    day: NDArray[np.datetime64]
    is_primary: Bools
    """False where another quote is the application's primary decision."""
    pd: Floats
    approved: Bools
    """The model's action."""
    final_approved: Bools
    """The last override's action, or else the model's."""
    coded: Floats
    """Fields × decisions."""
    outcome: NDArray[np.object_]
    """An `Outcome`, or an empty string."""
    outcome_date: NDArray[np.datetime64]


def read_decision_arrays(ledger: Ledger, *, callers: Callers = None) -> Iterator[DecisionArrays]:
    """Yield all decisions of `callers` as arrays, for monitoring and recalibration."""
    numbers = read_number_range(ledger)
    is_primary = find_primary_decisions(ledger, numbers, callers)
    columns = f"""version, sha256, number, decided_at / {DAY}, pd, approved,
        CAST({LAST_OVERRIDE} = 'approve' AS INTEGER), coded, coalesce(outcome, ''), date"""
    for page in read_pages(ledger, columns, numbers, callers=callers):
        by_version = defaultdict(list)
        for row in page:
            by_version[row[:2]].append(row)
        for (version, sha256), rows in by_version.items():
            _, _, number, day, pd, action, override, coded, outcome, outcome_date = zip(
                *rows, strict=True
            )
            approved, overridden = np.array(action, bool), np.array(override, np.float64)
            yield DecisionArrays(
                version=version,
                sha256=sha256,
                day=np.array(day).astype("M8[D]"),
                is_primary=is_primary[np.array(number) - numbers.start],
                pd=np.array(pd),
                approved=approved,
                final_approved=np.where(np.isnan(overridden), approved, overridden == 1),
                coded=np.frombuffer(b"".join(coded), "<f8").reshape(len(rows), -1).T,
                outcome=np.array(outcome, object),
                outcome_date=np.array(outcome_date, "M8[D]"),
            )


def find_primary_decisions(ledger: Ledger, numbers: range, callers: Callers) -> Bools:
    """Return, for each of `numbers`, whether it is the decision that counts for its application.

    Among one caller's quotes, that is the one with the highest `_RANK`, and then the last.
    """
    caller_filter, values = build_caller_filter(callers)
    is_primary, after = np.ones(len(numbers), bool), ""
    while rows := ledger.query(
        """SELECT application_id FROM decisions WHERE application_id > ?
        GROUP BY application_id HAVING count(*) > 1 ORDER BY application_id LIMIT 5000""",
        [after],
    ):
        ids = [id for (id,) in rows]
        quotes = ledger.query(
            f"""SELECT {_RANK}, number, application_id, caller FROM decisions
            WHERE application_id IN ? AND {caller_filter}""",
            [ids, *values],
        )
        primary = {(id, caller): number for _, number, id, caller in sorted(quotes)}
        superseded = {number for _, number, _, _ in quotes}.difference(primary.values())
        is_primary[[number - numbers.start for number in superseded if number in numbers]] = False
        after = ids[-1]
    return is_primary


def read_refusals(ledger: Ledger, callers: Callers, since: date | None) -> list[RefusalRecord]:
    """Return the counts of invalid applications. Schema 1's have no caller, and match any."""
    caller_filter, values = build_caller_filter(None if callers is None else [*callers, ""])
    rows = ledger.query(
        f"""SELECT {", ".join(RefusalRecord._fields)} FROM refusals
        WHERE day >= ? AND {caller_filter}""",
        [(since or date.min).isoformat(), *values],
    )
    return [RefusalRecord(date.fromisoformat(day), *rest) for day, *rest in rows]


def load_version(store: Store, number: int, sha256: str) -> Version:
    """Load version `number` and verify its `sha256`, since a recreated store reuses numbers."""
    version = store.load(number)
    if version.sha256 != sha256:
        raise StoreError(
            f"Version {number} in {store.location} is not the model that made these decisions, "
            f"whose SHA-256 is {sha256}."
        )
    return version
