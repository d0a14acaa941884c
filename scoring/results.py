"""The columnar scoring result, from which JSON, frames, files and the ledger export derive.

To add an output, declare its key in `rows.Score` or `rows.Decision`, and compute its column in
`DecisionEngine.compute_result` or in a pricing's `compute_columns`. A score's key is also listed in
`DecisionEngine._build_scores`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, count, repeat
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import UNSET
from msgspec.structs import fields

from pdscore.scoring.model import MAX_TERM_MONTHS
from pdscore.scoring.monthly_results import MonthlyScorer, MonthSelection
from pdscore.scoring.pricing import COST_COLUMNS, Pricing, PricingInput, is_declined
from pdscore.scoring.pricing_columns import PricingColumns
from pdscore.scoring.pricing_reasons import TERMS_REASON, rank_priced_reasons
from pdscore.scoring.reasons import (
    MAX_REASONS,
    NO_REASON,
    REFERENCES,
    RankedReasons,
    ReasonText,
    create_reason_ranker,
)
from pdscore.scoring.rows import Decision as Decision
from pdscore.scoring.rows import DecisionRecord, ReasonRecord, ResultRecord, ResultRow, ScoreRecord
from pdscore.scoring.rows import Score as Score
from pdscore.scoring.scorer import Scorer, Scores
from pdscore.scoring.status import REJECTED, FieldError
from pdscore.scoring.values import Bools, Floats, Ints


@dataclass(slots=True)
class TextColumn:
    choices: tuple[str, ...]
    picks: Ints
    """An index into `choices` for each row, or -1 for null."""

    def tolist(self) -> list[str | None]:
        choices = (*self.choices, None)
        return [choices[index] for index in self.picks.tolist()]


@dataclass(slots=True)
class IntegerColumn:
    values: Floats
    """Whole numbers, or NaN for null."""

    def tolist(self) -> list[int | None]:
        return [int(value) if value == value else None for value in self.values.tolist()]


Column = Floats | TextColumn | IntegerColumn
Columns = dict[str, Column]
"""Columns by name, with an entry for each application. NaN is null."""


@dataclass(slots=True)
class ScoringResult:
    """The scores of many applications, and their decisions if they have pricing."""

    scores: Scores
    score_columns: Columns
    """Without `horizon_months`, which is the same for all applications."""
    decision_columns: Columns
    declined: Bools | None = None
    reasons: RankedReasons | None = None
    """With a row for each declined application, if there are any."""
    pricing_errors: Sequence[tuple[str, str, Bools]] = ()
    """As `PricingInput.errors`."""


_DECISION_NULLS: dict[str, Any] = {
    field.name: None if field.required else UNSET for field in fields(DecisionRecord)
}
"""The value of each key where its column is null or absent, in the record's order."""


def get_decision_column_name(key: str) -> str:
    """Return the name of a decision's `key` in a flat table, where the score's keys come first."""
    return f"decision_{key}" if key in Score.__annotations__ else key


class DecisionEngine:
    """Computes a `ScoringResult`, and lays it out as JSON rows or as a flat table."""

    def __init__(self, scorer: Scorer, *, cite_terms: bool = True) -> None:
        """Without `cite_terms`, every reason is a field, as in decisions that 0.2.0 stored."""
        self.scorer, self._cite_terms = scorer, cite_terms
        self.reason_ranker = create_reason_ranker(scorer)
        self._reason_texts = (*self.reason_ranker.texts, TERMS_REASON)
        self._reason_table = np.array([text[:3] for text in self._reason_texts], object).T.copy()
        """The field, code and text of each reason, as three rows."""
        self._grades = tuple(grade.name for grade in scorer.model.scale.grades)

    @cached_property
    def monthly_scorer(self) -> MonthlyScorer:
        """Raises SettingsError if the model has no term structure."""
        return MonthlyScorer(self.scorer.model)

    def price(
        self, coded: Floats, scores: Scores, pricing: PricingColumns
    ) -> tuple[dict[str, Floats], PricingInput]:
        """Return the pricing's columns, and its input, which then holds any errors."""
        has_curves = self.scorer.model.term_structure is not None
        term_scorer = self.monthly_scorer.term_scorer if has_curves else None
        scored = PricingInput(self.scorer, term_scorer, coded, scores)
        return pricing.compute_columns(scored), scored

    def compute_result(
        self, coded: Floats, pricing: PricingColumns | None, explain: bool
    ) -> ScoringResult:
        """Score `coded` (fields × applications). An application with a NaN PD is not declined."""
        scale = self.scorer.model.scale
        scores = self.scorer.score(coded, explain=explain or pricing is not None)
        score_columns: Columns = {
            "pd": scores.pd,
            "log_odds": scores.log_odds,
            "points": scale.compute_points(scores.log_odds),
            "grade": TextColumn(self._grades, scale.find_grade_indices(scores.pd)),
        }
        if pricing is None:
            return ScoringResult(scores, score_columns, {})
        priced, scored = self.price(coded, scores, pricing)
        declined = is_declined(priced["pd"], priced["threshold"])
        reasons, (rows,) = None, declined.nonzero()
        if len(rows):
            reasons = rank_priced_reasons(
                self.reason_ranker, pricing, scored, priced, rows, cite_terms=self._cite_terms
            )
        columns: Columns = {"action": TextColumn(("approve", "decline"), declined.view("i1"))}
        columns |= {key: column for key, column in priced.items() if key not in COST_COLUMNS}
        if (months := priced.get("horizon_months")) is not None:
            columns["horizon_months"] = IntegerColumn(months)
            if structure := self.scorer.model.term_structure:
                last_month = structure.observed_months
                first_months = np.where(
                    np.minimum(months, scored.terms) > last_month, last_month + 1, np.nan
                )
                columns["first_extrapolated_month"] = IntegerColumn(first_months)
        return ScoringResult(scores, score_columns, columns, declined, reasons, scored.errors)

    def build_rows(
        self,
        coded: Floats,
        pricings: Sequence[Pricing | None] | PricingColumns,
        explain: Sequence[bool],
        term_structure: Sequence[bool] = (),
    ) -> list[ResultRow]:
        """Return the results of `build_records` as dicts."""
        records = self.build_records(coded, pricings, explain, term_structure)
        return [record.to_row() for record in records]

    def build_records(
        self,
        coded: Floats,
        pricings: Sequence[Pricing | None] | PricingColumns,
        explain: Sequence[bool],
        term_structure: Sequence[bool] = (),
    ) -> list[ResultRecord]:
        """Return a record for each column of `coded`.

        A score has contributions where `explain` is true, and curves where `term_structure` is.
        """
        scorer = self.scorer
        pricing = pricings if isinstance(pricings, PricingColumns) else None
        if not isinstance(pricings, PricingColumns) and any(pricings):
            pricing = PricingColumns.from_rows([vars(item) if item else None for item in pricings])
        result = self.compute_result(coded, pricing, True in explain)
        scores, rows = result.scores, self._build_scores(result)
        decisions = self._build_decisions(result) if pricing else repeat(None)
        results = list(map(ResultRecord, rows, decisions))
        for key, message, is_invalid in result.pricing_errors:
            error = FieldError(
                field=f"pricing.{key}", code="invalid", message=f"pricing.{key} {message}"
            )
            for index in np.flatnonzero(is_invalid).tolist():
                results[index] = ResultRecord(None, None, [error])
        if True in explain:
            assert scores.contributions is not None
            for index in compress(count(), explain):
                contributions = scores.contributions[:, index].tolist()
                rows[index].baseline = scorer.model.baseline
                rows[index].contributions = dict(zip(scorer.names, contributions, strict=True))
        if True in term_structure:
            (indexes,) = np.nonzero(term_structure & (scores.worst < REJECTED))
            inputs = coded[:, indexes], scores.log_odds[indexes], scores.pd[indexes]
            for index, keys in self.monthly_scorer.iter_score_keys(*inputs):
                row = rows[indexes[index]]
                for key, value in keys.items():
                    setattr(row, key, value)
        if any(max_status := scores.worst.tolist()):
            for index in compress(count(), max_status):
                rows[index].warnings = messages = scorer.get_messages(scores, index)
                if max_status[index] >= REJECTED:
                    results[index] = ResultRecord(None, None, messages)
        return results

    def _build_scores(self, result: ScoringResult) -> list[Any]:
        pds, log_odds, points, grades = [x.tolist() for x in result.score_columns.values()]
        months = repeat(self.scorer.model.horizon_months)
        warnings: list[Any] = [[] for _ in pds]
        return list(map(ScoreRecord, pds, months, log_odds, points, grades, warnings))

    def _build_decisions(self, result: ScoringResult) -> list[Any]:
        """Return the decisions as records, with None for an application without valid pricing."""
        columns, values = result.decision_columns, self._build_reasons(result)
        nulls = _DECISION_NULLS | {"horizon_months": self.scorer.model.horizon_months}
        for key in nulls.keys() & columns.keys():
            values[key] = _to_list(columns[key], nulls[key])
        arguments: list[Iterable[Any]] = [values.get(k) or repeat(x) for k, x in nulls.items()]
        return [None if row.threshold is None else row for row in map(DecisionRecord, *arguments)]

    def _build_reasons(self, result: ScoringResult) -> dict[str, list[Any]]:
        """Return the values of `reasons` and `reason_reference` for each application."""
        assert result.declined is not None
        references: list[Any] = [None] * len(result.declined)
        reasons: list[Any] = [[] for _ in references]
        if ranked := result.reasons:
            rows, is_cited = result.declined.nonzero()[0], ranked.texts != NO_REASON
            fields_codes_texts = self._reason_table.take(ranked.texts[is_cited], axis=1).tolist()
            records = map(ReasonRecord, *fields_codes_texts, ranked.shortfalls[is_cited].tolist())
            for row, record in zip(rows[is_cited.nonzero()[0]].tolist(), records, strict=True):
                reasons[row].append(record)
            for row, reference in zip(rows.tolist(), ranked.reference.tolist(), strict=True):
                references[row] = REFERENCES[reference]
        return {"reasons": reasons, "reason_reference": references}

    def build_table(
        self,
        coded: Floats,
        pricing: PricingColumns | None,
        explain: bool,
        errors: Mapping[str, Bools],
        selection: MonthSelection | None = None,
    ) -> Columns:
        """Return flat columns. A row that cannot be scored or priced has nulls and an `error`.

        `errors` maps each message from reading the table to the rows that it applies to.
        `selection` adds a PD for each of its months, which `validate_months` must have accepted.
        """
        scorer, result = self.scorer, self.compute_result(coded, pricing, explain)
        scores, columns = result.scores, dict(result.score_columns)
        horizon_months = scorer.model.horizon_months or np.nan
        columns["horizon_months"] = IntegerColumn(np.full(len(scores.pd), horizon_months, float))
        if selection:
            columns |= self._build_month_columns(coded, scores, selection)
        if pricing:
            decision_columns = result.decision_columns
            decision_columns["pd"] = copy(decision_columns["pd"])  # A frame may share memory.
            decision_columns.setdefault("horizon_months", columns["horizon_months"])
            columns |= {get_decision_column_name(key): x for key, x in decision_columns.items()}
            errors = {**errors, **pricing.errors}
            errors |= {f"{key} {message}": rows for key, message, rows in result.pricing_errors}
        is_rejected = np.logical_or.reduce([scores.worst >= REJECTED, *errors.values()])
        if result.declined is not None:
            columns |= _build_reason_columns(self._reason_texts, result.reasons, result.declined)
        if explain and scores.contributions is not None:
            columns["baseline"] = np.full(len(is_rejected), scorer.model.baseline)
            for name, contributions in zip(scorer.names, scores.contributions, strict=True):
                columns[f"contribution_{name}"] = contributions
        columns["warnings"] = messages = _build_message_column(scorer, scores, errors, is_rejected)
        if is_rejected.any():
            columns = {name: _mask_rows(column, is_rejected) for name, column in columns.items()}
        return columns | {"error": _mask_rows(messages, ~is_rejected)}

    def _build_month_columns(
        self, coded: Floats, scores: Scores, selection: MonthSelection
    ) -> Columns:
        months = {f"pd_{month}": month for month in selection.months}
        if self.scorer.model.term_structure is None:  # The only valid month is the horizon.
            return dict.fromkeys(months, scores.pd.copy())
        monthly_scorer = self.monthly_scorer
        if monthly_scorer.has_lifetime_pd:
            months["lifetime_pd"] = MAX_TERM_MONTHS
        selection = replace(selection, months=tuple(months.values()))
        pds = monthly_scorer.predict_months(coded, scores.log_odds, scores.pd, selection)
        columns: Columns = dict(zip(months, pds.T, strict=True))
        columns.setdefault("lifetime_pd", np.full(len(pds), np.nan))
        first_months = monthly_scorer.find_first_extrapolated_months(coded, selection)
        return columns | {"first_extrapolated_month": IntegerColumn(first_months)}


def _to_list(column: Column, null: object) -> list[Any]:
    """Return the values of `column`, with `null` in place of each null."""
    values: list[Any] = column.tolist()
    if isinstance(column, np.ndarray) and not math.isnan(sum(values)):
        return values
    return [value if value == value and value is not None else null for value in values]


def _mask_rows(column: Column, is_null: Bools) -> Column:
    if isinstance(column, IntegerColumn):
        return IntegerColumn(np.where(is_null, np.nan, column.values))
    if isinstance(column, TextColumn):
        return TextColumn(column.choices, np.where(is_null, -1, column.picks))
    return np.where(is_null, np.nan, column)


def _build_reason_columns(
    texts: tuple[ReasonText, ...], ranked: RankedReasons | None, declined: Bools
) -> Columns:
    indexes = np.full((MAX_REASONS, len(declined)), NO_REASON)
    shortfalls = np.full(indexes.shape, np.nan)
    references = np.full(len(declined), NO_REASON)
    if ranked:
        ranks, rows = ranked.texts.shape[1], np.flatnonzero(declined)
        indexes[:ranks, rows] = ranked.texts.T
        shortfalls[:ranks, rows] = np.where(ranked.texts == NO_REASON, np.nan, ranked.shortfalls).T
        references[rows] = ranked.reference
    columns: Columns = {}
    choices_by_key = {key: tuple(map(attrgetter(key), texts)) for key in ("field", "code", "text")}
    for rank in range(MAX_REASONS):
        for key, choices in choices_by_key.items():
            columns[f"reason_{rank + 1}_{key}"] = TextColumn(choices, indexes[rank])
        columns[f"reason_{rank + 1}_contribution"] = shortfalls[rank]
    return columns | {"reason_reference": TextColumn(REFERENCES, references)}


def _build_message_column(
    scorer: Scorer, scores: Scores, errors: Mapping[str, Bools], is_rejected: Bools
) -> TextColumn:
    """Return each row's errors or else its warnings, formatted once per distinct combination."""
    indexes = np.full(len(is_rejected), NO_REASON)
    rows = np.flatnonzero(scores.worst | is_rejected)
    if not len(rows):
        return TextColumn((), indexes)
    states = np.vstack([scores.status[:, rows], *(mask[rows] for mask in errors.values())])
    combinations = np.ascontiguousarray(states.T).view(f"V{len(states)}")[:, 0]
    _, first_indexes, indexes[rows] = np.unique(
        combinations, return_index=True, return_inverse=True
    )

    def format_row(row: int) -> str:
        omit_warnings = is_rejected[row] and scores.worst[row] < REJECTED
        messages = (
            []
            if omit_warnings
            else [notice["message"] for notice in scorer.get_messages(scores, row)]
        )
        return "; ".join(messages + [message for message, mask in errors.items() if mask[row]])

    return TextColumn(tuple(map(format_row, rows[first_indexes])), indexes)
