"""Dask cluster execution. Only this module requires the `dask` extra."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from typing import Any, TypeVar

import joblib

from pdscore.scoring.errors import SettingsError

_Shared = TypeVar("_Shared")
_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

_WORKER_TIMEOUT_SECONDS = 60


@contextmanager
def connect(address: str) -> Iterator[Any]:
    """Yield a client of the scheduler at `address`, after waiting for at least one worker."""
    try:
        import distributed
    except ImportError as error:
        raise SettingsError("--cluster needs Dask: pip install 'pdscore[dask]'") from error
    dask: Any = distributed  # Its types are partial.
    try:
        client = dask.Client(address)
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise SettingsError(f"The Dask scheduler at {address} has no workers.") from error
        try:
            yield client
        except (dask.KilledWorker, dask.client.CancelledError, dask.comm.CommClosedError) as error:
            raise SettingsError(f"The cluster at {address} did not finish: {error}") from error


@contextmanager
def use_cluster(address: str) -> Iterator[None]:
    """Run joblib tasks on the cluster at `address` for the duration of the context."""
    with connect(address) as client, warnings.catch_warnings():
        # The warning recommends `scatter`, but scattered data is lost with its worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        thread_count = sum(client.nthreads().values())
        with joblib.parallel_config(
            _ExecutorBackend(client.get_executor(pure=False), thread_count)
        ):
            yield


def map_on_cluster(
    address: str,
    function: Callable[[_Shared, _Task], _Result],
    shared: _Shared,
    tasks: Sequence[_Task],
) -> Iterator[_Result]:
    """Yield `function(shared, task)` for each task, in order. Dask retries after worker loss."""
    with connect(address) as client:
        # Unlike scattered data, a task's result is recomputed if its worker is lost.
        shared_future = client.submit(lambda: shared, pure=False)
        futures = client.map(function, [shared_future] * len(tasks), tasks, pure=False)
        while futures:
            yield futures.pop(0).result()


class _ExecutorBackend(joblib.ParallelBackendBase):  # type: ignore[misc]  # joblib ships no types.
    """A joblib backend over a Dask client's executor.

    joblib's own Dask backend scatters large arguments to workers, and fails when one is lost.
    Arguments serialized in the task are retained by the scheduler, which can retry the task.
    """

    supports_retrieve_callback = True

    def __init__(self, executor: Executor, job_count: int) -> None:
        super().__init__(nesting_level=0)
        self._executor, self._job_count = executor, job_count

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Return at least 2, because joblib runs a single job in the calling process."""
        return max(self._job_count, 2)

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], None]) -> Future[Any]:
        future = self._executor.submit(func)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()
