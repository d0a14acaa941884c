"""The routes that compute PDs and store nothing."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Annotated, Any, NamedTuple

import numpy as np
from fastapi import APIRouter, Depends, Response
from numpy.typing import NDArray

from pdscore.model_store import Version
from pdscore.scoring.fields import Field
from pdscore.scoring.status import REJECTED, FieldError, Status, build_field_message
from pdscore.scoring.values import Bools, Floats
from pdscore.service import schemas
from pdscore.service.codecs.bulk import split_batch
from pdscore.service.codecs.documents import locate_syntax_errors
from pdscore.service.errors import (
    ErrorBudget,
    build_invalid_request_error,
    describe_error_responses,
    limit_single_warnings,
    summarize_errors,
)
from pdscore.service.limits import MAX_BULK_BYTES, MAX_SINGLE_BYTES
from pdscore.service.metrics import ServiceMetrics
from pdscore.service.routing import (
    ARROW,
    JSON,
    RawBody,
    RawRequest,
    RawResponse,
    encode,
    encode_batch_response,
    rules,
)
from pdscore.service.runtime import ScoredApplication
from pdscore.service.scheduling import Pacer
from pdscore.service.schemas import ScoreBatchRequest, ScoreRequest, TableRequest

_VALUES_PER_CHUNK = 30_000
_MAX_CHUNK_ROWS = 2_048
_VERSION_HEADERS = {
    "X-Model-Version": {
        "description": "The version that scored the table.",
        "schema": {"type": "string"},
    },
    "X-Model-SHA256": {
        "description": "The hash of its `model.json`.",
        "schema": {"type": "string"},
    },
}

router = APIRouter(prefix="/v1", tags=["scores"])


@router.post(
    "/score",
    operation_id="score",
    summary="Score an application",
    response_model=schemas.ScoreResponse,
    openapi_extra=rules(scope="score", max_bytes=MAX_SINGLE_BYTES),
)
async def score(request: Annotated[RawRequest, Depends(RawBody(ScoreRequest))]) -> Response:
    """Returns its PD, and stores nothing."""
    models, caller = request.runtime.models, request.caller.name
    result = await models.score_single(ScoreRequest, request.body, caller, _set_result)
    if isinstance(result, Response):
        return result
    raise build_invalid_request_error(result)


def _set_result(
    scored: ScoredApplication, future: asyncio.Future[Response | Sequence[FieldError]]
) -> None:
    """Set the response or the errors. A traceback would keep the whole group's bodies in memory."""
    score, errors = scored.result.score, scored.result.errors
    limit_single_warnings(score)
    future.set_result(errors or RawResponse(encode({"model": scored.model.label, "score": score})))


@router.post(
    "/score/batch",
    operation_id="scoreBatch",
    summary="Score several applications",
    response_model=schemas.ScoreBatchResponse,
    responses=describe_error_responses(503),
    openapi_extra=rules(scope="score", max_bytes=MAX_BULK_BYTES),
)
async def score_batch(
    request: Annotated[RawRequest, Depends(RawBody(ScoreBatchRequest))],
) -> Response:
    """An invalid application gets an `error` as its result."""
    models, error_budget, chunks = request.runtime.models, ErrorBudget(), []
    warning_budget = ErrorBudget()
    with locate_syntax_errors(request.body):
        rows = await split_batch(request.body, ScoreBatchRequest)
        async for scored_chunk in models.score_batch(ScoreRequest, rows, request.caller.name):
            results: list[dict[str, Any]] = []
            for scored in scored_chunk:
                score = scored.result.score
                warning_budget.limit_warnings(score)
                if errors := scored.result.errors:
                    results.append({"error": error_budget.build_details(errors)})
                elif models.canary_fraction:
                    results.append({"score": score, "model": scored.model.label})
                else:
                    results.append({"score": score})
            chunks.append(encode(results)[1:-1])
    return RawResponse(await encode_batch_response(models.champion.label, chunks))


@router.post(
    "/score/table",
    operation_id="scoreTable",
    summary="Score a table",
    response_model=schemas.TableResponse,
    responses={200: {"headers": _VERSION_HEADERS}, **describe_error_responses(503)},
    openapi_extra=rules(scope="score", max_bytes=MAX_BULK_BYTES),
)
async def score_table(
    request: Annotated[RawRequest, Depends(RawBody(TableRequest, (JSON, ARROW)))],
) -> Response:
    """Accepts JSON columns of equal length or an Arrow IPC stream, and responds in that format.
    An invalid row gets an `error` instead of a `pd`. The champion scores every row."""
    champion, metrics = request.runtime.models.champion, request.runtime.metrics
    version = champion.version
    headers = (
        (b"x-model-version", b"%d" % version.number),
        (b"x-model-sha256", version.sha256.encode()),
    )
    if request.context.media_type == ARROW:
        from pdscore.service.codecs import arrow  # Imported lazily.

        table = await _score_rows(
            version, await arrow.read_table(request.body, champion.table_decoder), metrics
        )
        return RawResponse(arrow.write_table(*table), headers, ARROW)
    with locate_syntax_errors(request.body):
        coded = await champion.table_decoder.decode(request.body)
    table = await _score_rows(version, coded, metrics)
    columns = {
        "pd": table.pd.tolist(),  # NaN is written as null.
        "error": _to_dense_column(table.errors, len(table.pd)),
        "warning": _to_dense_column(table.warnings, len(table.pd)),
    }
    return RawResponse(encode({"model": champion.label, "columns": columns}), headers)


class _ScoredTable(NamedTuple):
    pd: Floats
    errors: dict[int, str]
    warnings: dict[int, str]
    """Like `errors`, keyed by row index and limited to the rows that have a message."""


async def _score_rows(version: Version, coded: Floats, metrics: ServiceMetrics) -> _ScoredTable:
    field_count, row_count = coded.shape
    pd, pacer = np.empty(row_count), Pacer()
    errors = _RowMessages(version.model.fields, REJECTED)
    warnings = _RowMessages(version.model.fields, 1)
    chunk_rows = min(_VALUES_PER_CHUNK // field_count + 1, _MAX_CHUNK_ROWS)
    for start in range(0, row_count, chunk_rows):
        await pacer.pause()
        scores = version.scorer.score(coded[:, start : start + chunk_rows])
        pd[start : start + chunk_rows] = scores.pd
        is_rejected = scores.worst >= REJECTED
        errors.add(scores.status, is_rejected, start)
        chunk_warnings = warnings.add(scores.status, (scores.worst > 0) & ~is_rejected, start)
        metrics.observe_scores(
            version.number,
            scores.pd[~is_rejected],
            chunk_warnings,
            int(np.count_nonzero(is_rejected)),
        )
    await pacer.pause()
    return _ScoredTable(pd, errors.texts, warnings.texts)


class _RowMessages:
    """Formats the errors, or the warnings, of a table's rows."""

    def __init__(self, fields: tuple[Field, ...], min_status: int) -> None:
        self.texts: dict[int, str] = {}
        self._min_status = min_status
        self._budget = ErrorBudget()
        self._fields = fields

    @cached_property
    def _message_builder(self) -> Callable[[int, int], FieldError]:
        return cache(partial(_build_message, self._fields))

    def add(self, status: NDArray[np.uint8], row_mask: Bools, first_row: int) -> list[FieldError]:
        """Set `texts` for the rows in `row_mask`, and return all of their messages."""
        (rows,) = row_mask.nonzero()
        if not len(rows):
            return []
        status = status.T[rows]
        is_reported = status >= self._min_status
        messages = list(
            map(
                self._message_builder,
                is_reported.nonzero()[1].tolist(),
                status[is_reported].tolist(),
            )
        )
        start = 0
        for row, count in zip(rows.tolist(), is_reported.sum(axis=1).tolist(), strict=True):
            listed = messages[start : start + self._budget.allocate(count)]
            self.texts[first_row + row] = summarize_errors(listed, count)
            start += count
        return messages


def _build_message(fields: tuple[Field, ...], index: int, status: int) -> FieldError:
    return build_field_message(fields[index], Status(status))


def _to_dense_column(texts: Mapping[int, str], row_count: int) -> list[str | None]:
    column: list[str | None] = [None] * row_count
    for row, text in texts.items():
        column[row] = text
    return column
