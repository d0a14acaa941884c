"""Replay stored decisions with their original versions (an audit) or with a challenger."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cache, lru_cache
from itertools import starmap
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from pdscore.model_store import Store
from pdscore.scoring.errors import StoreError
from pdscore.scoring.fields import Field, NumberField
from pdscore.scoring.pricing import is_declined
from pdscore.scoring.pricing_columns import PricingColumns
from pdscore.scoring.results import DecisionEngine
from pdscore.scoring.rows import ResultRow
from pdscore.scoring.scorer import Scorer
from pdscore.scoring.status import REJECTED
from pdscore.scoring.values import Floats
from pdscore.service.ledger import reading
from pdscore.service.ledger.ledger import Ledger

_PAGE_SIZE = 1000
_CORRUPT_REQUEST = "the stored request is damaged"

_encode_lines = msgspec.json.Encoder().encode_lines


@dataclass
class Audit:
    decisions: int = 0
    same: int = 0
    different: int = 0
    differences: list[dict[str, Any]] = field(default_factory=list)
    """The first `listed` differences, each with the response keys that differ."""
    not_replayed: Counter[str] = field(default_factory=Counter)
    """Decisions by the reason why their version cannot be loaded."""


@dataclass
class Side:
    """Totals for one model. Cost is evaluated under both PDs, as each model favours its own."""

    approved: int = 0
    approval_rate: float | None = None
    expected_cost_by_recorded_pd: float = 0.0
    expected_cost_by_challenger_pd: float = 0.0


@dataclass
class Challenge:
    version: int
    decisions: int = 0
    compared: int = 0
    priced: int = 0
    """The number of compared decisions that have costs, and not just a threshold."""
    recorded: Side = field(default_factory=Side)
    challenger: Side = field(default_factory=Side)
    newly_approved: int = 0
    newly_declined: int = 0
    changes: list[dict[str, Any]] = field(default_factory=list)
    """The first `listed` decisions whose action changes."""
    not_compared: Counter[str] = field(default_factory=Counter)
    """Decisions by the reason why the challenger cannot score them."""
    lacking_fields: Counter[str] = field(default_factory=Counter)
    """By caller, the decisions whose requests lack one of the challenger's fields."""


class _StoredDecision(msgspec.Struct, gc=False):
    id: str
    application_id: str | None
    caller: str
    version: int
    sha256: str
    pd: float
    approved: int
    request: str
    answer: str


class _StoredRequest(msgspec.Struct, gc=False):
    features: dict[str, Any]
    pricing: dict[str, float | None]
    explain: bool | None = None
    term_structure: bool | None = None


class _Requests(NamedTuple):
    rows: list[_StoredDecision]
    coded: Floats
    prices: PricingColumns
    explain: list[bool]
    term_structure: list[bool]
    unreadable: list[tuple[_StoredDecision, str]]
    """The excluded rows, each with the cause."""


class _ExpectedCosts(msgspec.Struct, gc=False):
    expected_cost_approve: float | None
    expected_cost_decline: float | None


class _StoredResponse(msgspec.Struct, gc=False):
    decision: _ExpectedCosts


_decode_response = msgspec.json.Decoder(_StoredResponse).decode
_decode_request = msgspec.json.Decoder(_StoredRequest).decode


def replay_decisions(
    ledger: Ledger, store: Store, *, since: date | None = None, listed: int = 20
) -> Audit:
    """Score each stored request with its original version, and compare the responses."""

    @cache
    def load_engine(version: int, sha256: str, cite_terms: bool) -> DecisionEngine | StoreError:
        try:
            return DecisionEngine(
                reading.load_version(store, version, sha256).scorer, cite_terms=cite_terms
            )
        except StoreError as error:
            return error

    result = Audit()
    for page in _read_pages(ledger, since):
        result.decisions += len(page)
        by_version = defaultdict(list)
        for row in page:
            # Releases up to 0.2.0 stored no horizon, and never cited a loan's terms.
            by_version[row.version, row.sha256, '"horizon_months":' in row.answer].append(row)
        for version, rows in by_version.items():
            engine = load_engine(*version)
            if isinstance(engine, StoreError):
                result.not_replayed[str(engine)] += len(rows)
                continue
            differences = _find_differences(engine, rows)
            result.different += len(differences)
            result.same += len(rows) - len(differences)
            for row, differing_keys in differences[: listed - len(result.differences)]:
                result.differences.append(_get_identifiers(row) | {"parts": differing_keys})
    return result


def _find_differences(
    engine: DecisionEngine, rows: list[_StoredDecision]
) -> list[tuple[_StoredDecision, list[str]]]:
    requests = _read_requests(engine.scorer, rows)
    differences = [(row, [cause]) for row, cause in requests.unreadable]
    if requests.rows:
        records = engine.build_records(
            requests.coded,
            requests.prices,
            requests.explain,
            requests.term_structure if engine.scorer.model.term_structure else (),
        )
        lines = _encode_lines([{"score": x.score, "decision": x.decision} for x in records])
        texts = lines.decode().split("\n")[:-1]
        for row, record, text in zip(requests.rows, records, texts, strict=True):
            score, decision = record.score, record.decision
            # On one machine, the response is almost always byte-identical.
            if (
                text == row.answer
                and score
                and decision
                and (score.pd, decision.action == "approve") == (row.pd, row.approved)
            ):
                continue
            if differing_keys := _find_differing_keys(row, record.to_row()):
                differences.append((row, differing_keys))
    return differences


def _find_differing_keys(row: _StoredDecision, result_row: ResultRow) -> list[str]:
    if result_row.errors:
        return [result_row.errors[0]["message"]]
    if result_row.decision is None:
        return [_CORRUPT_REQUEST]
    try:
        stored = msgspec.json.decode(row.answer)
        recorded = {"score": dict(stored["score"]), "decision": dict(stored["decision"])}
    except (msgspec.MsgspecError, ValueError, LookupError, TypeError):
        return ["the stored answer is damaged"]
    replayed: dict[str, Any] = {"score": result_row.score, "decision": result_row.decision}
    if "horizon_months" not in recorded["score"]:  # Releases up to 0.2.0 did not store it.
        recorded["score"]["horizon_months"] = replayed["score"]["horizon_months"]
        recorded["decision"] |= {key: replayed["decision"][key] for key in ("pd", "horizon_months")}
    omitted_count = recorded["score"].get("warnings_omitted")
    if isinstance(omitted_count, int) and omitted_count > 0:  # The response reached its limit.
        warnings = replayed["score"]["warnings"][:-omitted_count]
        replayed["score"] = replayed["score"] | {
            "warnings": warnings,
            "warnings_omitted": omitted_count,
        }
    # Monitoring reads these columns, so they are audited too.
    recorded["ledger"] = {"pd": row.pd, "approved": row.approved}
    replayed["ledger"] = {
        "pd": replayed["score"]["pd"],
        "approved": replayed["decision"]["action"] == "approve",
    }
    if recorded == replayed:
        return []
    return [
        f"{name}.{key}"
        for name, section in replayed.items()
        for key in section
        if not _is_close(recorded[name].get(key), section[key])
    ]


def _is_close(recorded: Any, replayed: Any) -> bool:
    """Compare recursively with a float tolerance, since exp differs between processors."""
    if isinstance(recorded, float) and isinstance(replayed, float):
        return math.isclose(recorded, replayed, rel_tol=1e-9, abs_tol=1e-15)
    if isinstance(recorded, dict) and isinstance(replayed, dict):
        return recorded.keys() == replayed.keys() and all(
            _is_close(recorded[key], replayed[key]) for key in replayed
        )
    if isinstance(recorded, list) and isinstance(replayed, list):
        return len(recorded) == len(replayed) and all(map(_is_close, recorded, replayed))
    return bool(recorded == replayed)


def replay_with_version(
    ledger: Ledger, store: Store, version: int, *, since: date | None = None, listed: int = 20
) -> Challenge:
    """Score the stored requests, unused inputs included, with `version` and compare actions."""
    engine, result = DecisionEngine(store.load(version).scorer), Challenge(version)
    for page in _read_pages(ledger, since):
        result.decisions += len(page)
        requests = _read_requests(engine.scorer, page)
        for row, cause in requests.unreadable:
            result.not_compared[cause] += 1
            if cause != _CORRUPT_REQUEST:
                result.lacking_fields[row.caller] += 1
        if requests.rows:
            _compare_challenger(result, engine, requests, listed)
    for side in (result.recorded, result.challenger):
        side.approval_rate = side.approved / result.compared if result.compared else None
    return result


def _compare_challenger(
    result: Challenge, engine: DecisionEngine, requests: _Requests, max_changes: int
) -> None:
    scorer, scores = engine.scorer, engine.scorer.score(requests.coded)
    columns, pricing_input = engine.price(requests.coded, scores, requests.prices)
    scored = (scores.worst < REJECTED) & ~np.isnan(columns["threshold"] + columns["pd"])
    is_explained = scored.copy()
    for key, message, is_invalid in pricing_input.errors:
        result.not_compared[f"pricing.{key} {message}"] += int(is_invalid.sum())
        is_explained |= is_invalid
    for index in np.flatnonzero(~is_explained).tolist():
        errors = scorer.get_messages(scores, index) if scores.worst[index] >= REJECTED else None
        result.not_compared[errors[0]["message"] if errors else _CORRUPT_REQUEST] += 1
    recorded = np.array([row.approved for row in requests.rows])
    was_approved, is_approved = recorded == 1, ~is_declined(columns["pd"], columns["threshold"])
    recorded_costs = np.array(list(map(_read_expected_costs, requests.rows)), np.float64).T
    costs = np.array(
        [columns.get(key, scores.pd * np.nan) for key in _ExpectedCosts.__struct_fields__]
    )
    priced = scored & ~np.isnan(recorded_costs[0] + costs[0])
    result.compared += int(scored.sum())
    result.priced += int(priced.sum())
    result.newly_approved += int((scored & is_approved & ~was_approved).sum())
    result.newly_declined += int((scored & was_approved & ~is_approved).sum())
    for side, approved in ((result.recorded, was_approved), (result.challenger, is_approved)):
        by_recorded, by_challenger = (
            float(np.where(approved, approve_cost, decline_cost)[priced].sum())
            for approve_cost, decline_cost in (recorded_costs, costs)
        )
        side.approved += int((approved & scored).sum())
        side.expected_cost_by_recorded_pd += by_recorded
        side.expected_cost_by_challenger_pd += by_challenger
    for index in np.flatnonzero(scored & (was_approved != is_approved))[
        : max_changes - len(result.changes)
    ]:
        row, action = requests.rows[index], "approve" if is_approved[index] else "decline"
        change = {"recorded_pd": row.pd, "challenger_pd": float(scores.pd[index]), "action": action}
        result.changes.append(_get_identifiers(row) | change)


def _read_expected_costs(row: _StoredDecision) -> tuple[float | None, ...]:
    try:
        return msgspec.structs.astuple(_decode_response(row.answer).decision)
    except msgspec.MsgspecError:
        return None, None


def _get_identifiers(row: _StoredDecision) -> dict[str, Any]:
    return {"id": row.id, "application_id": row.application_id, "version": row.version}


def _read_pages(ledger: Ledger, since: date | None) -> Iterator[list[_StoredDecision]]:
    columns = ", ".join(_StoredDecision.__struct_fields__)
    for rows in reading.read_pages(
        ledger, columns, reading.read_number_range(ledger), since, _PAGE_SIZE
    ):
        yield list(starmap(_StoredDecision, rows))


def _read_requests(scorer: Scorer, rows: list[_StoredDecision]) -> _Requests:
    """Decode and encode the requests in `rows` for `scorer`, ignoring inputs it does not use."""
    # With one name, itemgetter would return no tuple.
    get_values = itemgetter(*scorer.names, scorer.names[0])
    valid_rows, values, requests, unreadable = [], [], [], []
    for row in rows:
        try:
            request = _decode_request(row.request.removeprefix(reading.BYTE_ORDER_MARK))
            values.append(get_values(request.features))
        except KeyError as error:
            unreadable.append((row, f"{error.args[0]} is absent"))
        except msgspec.MsgspecError:
            unreadable.append((row, _CORRUPT_REQUEST))
        else:
            valid_rows.append(row)
            requests.append(request)
    coded = np.array(list(map(_encode_field, scorer.model.fields, zip(*values, strict=True))))
    return _Requests(
        valid_rows,
        coded,
        PricingColumns.from_rows([request.pricing for request in requests]),
        [bool(request.explain) for request in requests],
        [bool(request.term_structure) for request in requests],
        unreadable,
    )


def _encode_field(field: Field, values: Sequence[object]) -> Floats:
    value_types = set(map(type, values))
    if isinstance(field, NumberField) and value_types <= {int, float, type(None)}:
        with suppress(OverflowError):
            return field.encode_numbers(np.array(values, np.float64))
    # Levels recur, so each is encoded once.
    encode = (
        field.encode if value_types & {list, dict} else lru_cache(None, typed=True)(field.encode)
    )
    return np.fromiter(map(encode, values), np.float64, len(values))
