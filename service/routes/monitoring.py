"""The route that reports drift and back-tests.

The computation runs in a subprocess, so it shares neither the GIL nor memory with scoring.
"""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from threading import BoundedSemaphore
from typing import Annotated

import fastapi
from fastapi import APIRouter, Response

from pdscore.scoring.errors import LedgerError, StoreError
from pdscore.service.errors import build_unavailable_error, describe_error_responses
from pdscore.service.ledger.binding import Binding
from pdscore.service.logging import log
from pdscore.service.monitoring.findings import Monitoring, Period, Query
from pdscore.service.routing import CurrentCaller, CurrentRuntime, RawResponse, rules
from pdscore.service.schemas import IsoDate

MAX_QUEUED_REQUESTS = 8
TIMEOUT_SECONDS = 600

router = APIRouter(prefix="/v1", tags=["monitoring"])

_executor = ThreadPoolExecutor(1, "monitoring")
_queue_slots = BoundedSemaphore(MAX_QUEUED_REQUESTS)


@router.get(
    "/monitoring",
    operation_id="getMonitoring",
    summary="Drift and back-tests",
    response_model=Monitoring,
    responses=describe_error_responses(503),
    openapi_extra=rules(scope="monitoring"),
)
async def get_monitoring(
    caller: CurrentCaller,
    runtime: CurrentRuntime,
    period: Annotated[Period, fastapi.Query(description="The length of a cohort.")] = "month",
    version: Annotated[int | None, fastapi.Query(ge=1, description="Only this version.")] = None,
    since: Annotated[
        IsoDate | None,
        fastapi.Query(description="Only the period that contains this day, and later ones."),
    ] = None,
) -> Response:
    """Covers the decisions that the key may access. A million take a few seconds."""
    ledger, store = runtime.writer, runtime.store.location
    await ledger.is_writable()  # Stores the invalid requests that this worker has counted.
    query = Query(period=period, version=version, since=since, callers=caller.accessible_callers)
    if not _queue_slots.acquire(blocking=False):
        raise build_unavailable_error("Too many monitoring requests are waiting.")
    try:
        job = _executor.submit(
            _run_in_subprocess, ledger.binding.copy_identity(), store, query, ledger.clock()
        )
        return RawResponse(await asyncio.wrap_future(job))
    except (LedgerError, StoreError) as error:
        # The cause names hosts and paths, so it goes only to the log.
        log("error", "monitoring_failed", message=str(error))
        source = "ledger" if isinstance(error, LedgerError) else "store of models"
        raise build_unavailable_error(f"The {source} is unavailable.") from None
    finally:
        _queue_slots.release()


def _run_in_subprocess(ledger: Binding, store: str, query: Query, now: float) -> bytes:
    # Unlike multiprocessing, loky does not run the program's main module again in the child.
    from loky import ProcessPoolExecutor

    from pdscore.service.monitoring.monitor import run_monitor_as_json

    with ProcessPoolExecutor(1) as pool:
        if hasattr(os, "nice"):
            pool.submit(os.nice, 5)
        try:
            report_json: bytes = pool.submit(run_monitor_as_json, ledger, store, query, now).result(
                TIMEOUT_SECONDS
            )
        except TimeoutError:
            pool.shutdown(kill_workers=True)
            raise build_unavailable_error(
                f"Monitoring timed out after {TIMEOUT_SECONDS} seconds. Use `pdscore monitor`."
            ) from None
    return report_json
