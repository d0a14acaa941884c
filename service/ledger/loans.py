"""Read a ledger's booked loans as a table to train on."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic_core import from_json

from pdscore.model_store import Store, Version
from pdscore.scoring.errors import DataError
from pdscore.scoring.fields import Field, UnusedInput
from pdscore.scoring.observation import (
    COVERAGE_HINT,
    build_reported_target,
    censor_to_reported_months,
)
from pdscore.scoring.target import Event
from pdscore.scoring.term_structure import read_terms
from pdscore.scoring.values import Ints
from pdscore.service.ledger import reading
from pdscore.service.ledger.backends.database import locate
from pdscore.service.ledger.ledger import DAY, Ledger

if TYPE_CHECKING:
    import polars as pl

_COLUMNS = {"id": "decision_id", "date": "start_date", "target": "outcome", "duration": "months"}
_IS_OFFER = f"""CASE coalesce(outcome, '') WHEN 'not_taken' THEN FALSE
    WHEN '' THEN coalesce({reading.LAST_OVERRIDE} = 'approve', approved = 1) ELSE TRUE END"""


@dataclass(frozen=True)
class LedgerTable:
    """A ledger's loans, all of which were approved. `pdscore.training.train` accepts it."""

    frame: "pl.DataFrame"
    """A row for each loan: the `columns`, then each field and unused input of `version`."""
    columns: dict[str, str]
    """The name of the column for each of the settings `id`, `date`, `target` and `duration`."""
    version: Version
    notes: tuple[str, ...]
    """The period, and the counts of loans and defaults that were left out."""


def read_ledger_table(
    store: str | os.PathLike[str] | Store = "models",
    ledger: str | os.PathLike[str] | None = None,
    *,
    version: int | None = None,
    since: date | None = None,
    as_of: date | None = None,
) -> LedgerTable:
    """Read the booked quote of each application, with its inputs, outcome and months observed.

    The ledger is not changed. An event counts only in a month whose exposure is known.

    Args:
        store: The model's store, or its directory or URL.
        ledger: A SQLite file or a postgresql:// URL. By default, the file beside the store.
        version: The version whose inputs become columns. By default, the champion.
        since: The earliest decision date, in UTC.
        as_of: The last date on which events count. By default, today.

    Returns:
        The table, with notes on what it omits.

    Raises:
        DataError: No loan has a month of known exposure.
        LedgerError: The ledger cannot be read.
        StoreError: The version cannot be loaded.
    """
    import polars as pl

    store = store if isinstance(store, Store) else Store(store)
    source = store.load(version)
    with Ledger(locate(os.fspath(ledger or ""), store.location)) as connection:
        as_of = min(as_of or date.max, connection.get_current_date())
        pages = list(_iter_offers(connection, source, since, as_of))
    if not pages:
        raise DataError("The ledger has no approved decision in this period.")
    offers, inputs = (pl.concat(frames) for frames in zip(*pages, strict=True))
    start = offers["day"].to_numpy().astype("M8[D]")
    reported = build_reported_target(
        offers["outcome"].to_numpy(), start, offers["date"].to_numpy().astype("M8[D]")
    )
    is_booked = offers["outcome"].is_not_null().to_numpy()
    target = censor_to_reported_months(
        reported, start, np.datetime64(as_of), _read_terms(source, inputs), is_booked=is_booked
    )
    assert target.duration is not None
    is_observed, has_fields = target.duration > 0, offers["has_fields"].to_numpy()
    omitted = {
        "Offers left out because they have no report": ~is_booked,
        "Loans left out because no month's exposure is known yet": is_booked & ~is_observed,
        f"Loans left out because they lack a field of version {source.number}": is_observed
        & ~has_fields,
        "Defaults not counted because other loans' reports do not reach that month": (
            reported.defaults & ~target.defaults
        ),
    }
    notes = [f"{reason}: {rows.sum():,}." for reason, rows in omitted.items() if rows.any()]
    if not (is_selected := is_observed & has_fields).any():
        raise DataError(" ".join(["The ledger has no loan to train on.", COVERAGE_HINT, *notes]))
    labels = np.select(
        [target.defaults, target.event == Event.REPAID], ["default", "repaid"], "performing"
    )
    columns = {role: _find_unused_name(name, inputs.columns) for role, name in _COLUMNS.items()}
    values = (offers["id"], start, labels, target.duration)
    frame = pl.DataFrame(dict(zip(columns.values(), values, strict=True))).hstack(inputs)
    days = start[is_selected]
    period = f"The loans are the ledger's, decided from {days.min()} to {days.max()}."
    return LedgerTable(frame.filter(is_selected), columns, source, (period, *notes))


def _iter_offers(
    ledger: Ledger, version: Version, since: date | None, as_of: date
) -> Iterator[tuple["pl.DataFrame", "pl.DataFrame"]]:
    """Yield the stored columns and the inputs of each page of loans and unreported offers."""
    import polars as pl

    numbers, model = reading.read_number_range(ledger), version.model
    is_primary = reading.find_primary_decisions(ledger, numbers, None)
    field_names = {field.name for field in model.fields}
    schema = {"id": pl.String, "day": pl.Int64, "outcome": pl.String, "date": pl.String}
    columns = f"number, request, id, decided_at / {DAY}, outcome, date"
    where = f"{_IS_OFFER} AND decided_at / {DAY} <= {(as_of - date(1970, 1, 1)).days:d}"
    for page in reading.read_pages(ledger, columns, numbers, since, where=where):
        if not (rows := [row for row in page if is_primary[row[0] - numbers.start]]):
            continue
        requests = [
            from_json(row[1].removeprefix(reading.BYTE_ORDER_MARK)).get("features", {})
            for row in rows
        ]
        offers = pl.DataFrame([row[2:] for row in rows], schema, orient="row").with_columns(
            has_fields=pl.Series([field_names <= request.keys() for request in requests])
        )
        inputs = [
            _build_column(column, [request.get(column.name) for request in requests])
            for column in (*model.fields, *model.unused)
        ]
        yield offers, pl.DataFrame(inputs)


def _build_column(column: Field | UnusedInput, values: Sequence[Any]) -> "pl.Series":
    """Convert JSON `values` to the kind of `column`. An unused input may be sent in any type."""
    import polars as pl

    if column.kind == "number":
        texts = pl.Series(column.name, [x if x is None else str(x) for x in values], pl.String)
        numbers = texts.cast(pl.Float64, strict=False)
        return numbers.set(numbers.is_finite().not_().fill_null(False), None)
    if not isinstance(column, UnusedInput):  # A level has several spellings, such as 1 and "01".
        codes = map(column.encode, values)
        values = [
            column.levels[int(code)] if code >= 0 else value
            for code, value in zip(codes, values, strict=True)
        ]
    levels = [x if x is None or isinstance(x, str) else json.dumps(x) for x in values]
    return pl.Series(column.name, levels, pl.String)


def _read_terms(version: Version, inputs: "pl.DataFrame") -> Ints | None:
    structure = version.model.term_structure
    if not (structure and structure.term):
        return None
    field = next(field for field in version.model.fields if field.name == structure.term.name)
    coded = np.array([[*map(field.encode, inputs[field.name])]])
    return read_terms(structure.term, [field], coded)


def _find_unused_name(name: str, input_names: Sequence[str]) -> str:
    """Prefix `name` until it differs from `input_names` by more than case and separators."""
    keys = {"".join(filter(str.isalnum, text.casefold())) for text in input_names}
    while name.replace("_", "") in keys:
        name = f"ledger_{name}"
    return name
