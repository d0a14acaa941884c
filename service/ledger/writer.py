"""Group commit for the service: writes that arrive during one commit share the next.

The database is accessed from dedicated threads, so that the event loop never blocks on it.
"""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, Self, TypeVar

from pdscore.model_store import Store, Version
from pdscore.scoring.errors import LedgerError
from pdscore.scoring.status import FieldError
from pdscore.service.ledger import decisions, lookups, retries
from pdscore.service.ledger.backends.database import Location
from pdscore.service.ledger.binding import Binding
from pdscore.service.ledger.decisions import Write, WriteResult
from pdscore.service.ledger.ledger import Clock, Ledger
from pdscore.service.ledger.lookups import DecisionRecord
from pdscore.service.ledger.retries import FirstResponse, Retry
from pdscore.service.ledger.schema import Owner
from pdscore.service.scheduling import call_after_turns

# A request takes a few loop iterations from its socket to here. Waiting for requests in flight
# halves the commits under load, and costs microseconds when there are none.
_BATCHING_ITERATIONS = 6

_log = logging.getLogger("pdscore.ledger")
_T = TypeVar("_T")
_PendingWrites = list[tuple[Write, asyncio.Future[bytes | None]]]


class Writer:
    """A worker's asynchronous ledger interface. If `store` is set, the ledger must belong to it."""

    MAX_PENDING_DECISIONS = 20_000
    TIMEOUT_SECONDS = 5.0

    def __init__(
        self, location: Location, clock: Clock = time.time, *, store: Store | None = None
    ) -> None:
        self.location = location
        self.clock = clock
        self._open_ledger = partial(
            Ledger, location, clock, create=True, store=store and Owner(store)
        )
        self._pending_writes: _PendingWrites = []
        self._pending_count = 0
        self._is_committing = False
        self._error_counts: Counter[tuple[str, str, int, str, str]] = Counter()

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        self.binding = binding = Binding.inherit(self.location)
        self._ledger = self._open_ledger(binding=binding)
        self._commit_thread = _LedgerThread(self._ledger)
        self._read_thread = _LedgerThread(self._open_ledger(binding=binding))
        self._lookups = _LookupQueue(self.run)
        self._update_thread = _LedgerThread(self._open_ledger(binding=binding))
        # Connecting now binds the worker to the ledger. A failure is logged, and retried on use.
        self._commit_thread.run(Ledger.connect, self.TIMEOUT_SECONDS).add_done_callback(
            asyncio.Future.exception
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_committing or self._error_counts:
            await self.is_writable()
        for thread in (self._read_thread, self._update_thread, self._commit_thread):
            await thread.stop(self.TIMEOUT_SECONDS)

    def record(
        self, write: Write, future: asyncio.Future[bytes | None] | None = None
    ) -> asyncio.Future[bytes | None]:
        """Queue `write` and return `future`, or a new one, which resolves once it is durable.

        The result is None, or the first response if `write` is a retry. The future fails with
        `LedgerError`, `KeyReusedError`, `ErasedError` or `UnstorableError`.
        """
        future = future or self._loop.create_future()
        pending_count = self._pending_count + len(write.entries)
        if self._pending_count and pending_count > self.MAX_PENDING_DECISIONS:
            future.set_exception(LedgerError("Too many decisions are waiting for the ledger."))
            return future
        self._pending_writes.append((write, future))
        self._pending_count = pending_count
        self._schedule_commit()
        return future

    async def find_first_response(self, retry: Retry) -> bytes | None:
        """Return the stored response for `retry`, or None for a new key, without writing."""

        def read_response(ledger: Ledger) -> FirstResponse:
            with ledger.transaction("read") as database:
                return retries.read_first_response(database, retry)

        response = await self.run(read_response)
        if isinstance(response, Exception):
            raise response
        return response

    def find_decision(
        self, id: str, callers: frozenset[str] | None
    ) -> asyncio.Future[DecisionRecord | None]:
        """Return a future for the decision `id`, or for None unless one of `callers` made it."""
        return self._lookups.add(id, callers)

    async def is_writable(self) -> bool:
        """Return whether a probe write commits. It also flushes the pending error counts."""
        with suppress(LedgerError):
            await self.record(Write(()))
            return True
        return False

    def run(self, operation: Callable[[Ledger], _T], timeout: float = 0) -> asyncio.Future[_T]:
        """Run `operation` on the read connection, so that it does not block commits."""
        return self._read_thread.run(operation, timeout or self.TIMEOUT_SECONDS)

    def update(self, operation: Callable[[Ledger], _T]) -> asyncio.Future[_T]:
        """Run `operation` on the update connection, so that a large upload does not block reads."""
        return self._update_thread.run(operation, 12 * self.TIMEOUT_SECONDS)

    def count_invalid(
        self, version: Version, caller: str, applications: Iterable[Sequence[FieldError]]
    ) -> None:
        """Count invalid `applications` by cause. Omit unknown field names, which may be private."""
        names, counts = set(version.scorer.names), Counter[tuple[str, str]]()
        for errors in applications:
            causes = {(e["field"] if e["field"] in names else "", e["code"]) for e in errors}
            counts.update([*causes, ("", "")])  # The last counts each application once.
        if counts and not self._error_counts:
            self._loop.call_later(1, self._schedule_commit)
        day = self._ledger.get_current_date().isoformat()
        for cause, count in counts.items():
            self._error_counts[day, caller, version.number, *cause] += count

    def _schedule_commit(self) -> None:
        if not self._is_committing:
            self._is_committing = True
            call_after_turns(_BATCHING_ITERATIONS, self._commit)

    def _commit(self) -> None:
        group, self._pending_writes, self._pending_count = self._pending_writes, [], 0
        error_counts, self._error_counts = self._error_counts, Counter()
        self._is_committing = bool(group or error_counts)
        if self._is_committing:
            operation = partial(
                decisions.commit, writes=[write for write, _ in group], error_counts=error_counts
            )
            commit_future = self._commit_thread.run(operation, self.TIMEOUT_SECONDS)
            commit_future.add_done_callback(partial(self._resolve_futures, group))

    def _resolve_futures(
        self, group: _PendingWrites, commit_future: asyncio.Future[list[WriteResult]]
    ) -> None:
        failure = commit_future.exception()
        results = [failure] * len(group) if failure else commit_future.result()
        for (_, future), result in zip(group, results, strict=True):
            _resolve_future(future, result)
        self._is_committing = False
        if self._pending_writes or self._error_counts:
            self._schedule_commit()


_PendingLookups = list[tuple[str, asyncio.Future[DecisionRecord | None]]]


class _LookupQueue:
    """Look-ups that arrive during one query share the next, if they may access the same callers."""

    def __init__(self, run: Callable[[Callable[[Ledger], Any]], asyncio.Future[Any]]) -> None:
        self._run = run
        self._pending: dict[frozenset[str] | None, _PendingLookups] = {}

    def add(self, id: str, callers: frozenset[str] | None) -> asyncio.Future[DecisionRecord | None]:
        future: asyncio.Future[DecisionRecord | None] = asyncio.Future()
        if callers not in self._pending:  # The key exists while a query is scheduled or running.
            self._pending[callers] = []
            self._schedule_query(callers)
        self._pending[callers].append((id, future))
        return future

    def _schedule_query(self, callers: frozenset[str] | None) -> None:
        call_after_turns(_BATCHING_ITERATIONS, partial(self._query, callers))

    def _query(self, callers: frozenset[str] | None) -> None:
        if group := self._pending.pop(callers):
            self._pending[callers] = []
            ids = [id for id, _ in group]
            query_future = self._run(partial(lookups.find_decisions, ids=ids, callers=callers))
            query_future.add_done_callback(partial(self._resolve_futures, callers, group))

    def _resolve_futures(
        self,
        callers: frozenset[str] | None,
        group: _PendingLookups,
        query_future: asyncio.Future[list[DecisionRecord]],
    ) -> None:
        failure = query_future.exception()
        records = {} if failure else {record.id: record for record in query_future.result()}
        for id, future in group:
            _resolve_future(future, failure or records.get(id))
        self._schedule_query(callers)


def _resolve_future(future: asyncio.Future[Any], result: object) -> None:
    """Set `result`, which may be an exception, unless `future` was cancelled."""
    if future.done():
        return
    if isinstance(result, BaseException):
        future.set_exception(result)
    else:
        future.set_result(result)


class _Job(NamedTuple, Generic[_T]):
    operation: Callable[[Ledger], _T]
    future: asyncio.Future[_T]
    timer: asyncio.TimerHandle


class _LedgerThread:
    """Runs jobs on a daemon thread, so that a hung database cannot prevent the process's exit."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[_Job[Any] | None] = SimpleQueue()
        self._is_timed_out = False
        self._last_failure = ""
        threading.Thread(target=self._process_jobs, name="ledger", daemon=True).start()

    def run(self, operation: Callable[[Ledger], _T], timeout: float) -> asyncio.Future[_T]:
        """Queue `operation`. After a timeout, new jobs fail at once until the database responds."""
        future: asyncio.Future[_T] = self._loop.create_future()
        if self._is_timed_out:
            future.set_exception(LedgerError("The ledger is not responding."))
        else:
            timer = self._loop.call_later(timeout, self._handle_timeout, future)
            self._jobs.put(_Job(operation, future, timer))
        return future

    async def stop(self, timeout: float) -> None:
        self._last_failure = ""  # A successful close must not be logged as a recovery.
        with suppress(LedgerError):
            await self.run(Ledger.close, timeout)
        self._jobs.put(None)

    def _process_jobs(self) -> None:
        while job := self._jobs.get():
            result, failure = None, None
            try:
                if not job.future.done():
                    result = job.operation(self._ledger)
            except Exception as error:
                failure = error
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._finish_job, job, result, failure)
        self._ledger.close()

    def _finish_job(self, job: _Job[Any], result: object, failure: Exception | None) -> None:
        self._is_timed_out = False
        job.timer.cancel()
        if job.future.done():
            return
        if isinstance(failure, LedgerError):
            self._log_failure(str(failure))
            job.future.set_exception(LedgerError("The ledger is unavailable."))
        elif failure:
            job.future.set_exception(failure)
        else:
            self._log_failure("")
            job.future.set_result(result)

    def _handle_timeout(self, future: asyncio.Future[Any]) -> None:
        self._is_timed_out = True
        self._log_failure(f"The ledger {self._ledger.location} is not responding.")
        if not future.done():
            future.set_exception(LedgerError("The ledger is not responding."))

    def _log_failure(self, failure: str) -> None:
        """Log `failure` when it changes. Only the log gets it, as it names hosts and paths."""
        if failure != self._last_failure:
            self._last_failure = failure
            _log.log(logging.ERROR if failure else logging.INFO, failure or "The ledger is back.")
