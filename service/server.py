"""Runs the app on uvicorn, in this process or in several."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import cast

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors.multiprocess import Multiprocess, Process

from pdscore.model_store import Store, Version
from pdscore.scoring.errors import PDScoreError, SettingsError
from pdscore.service.app import create_app
from pdscore.service.ledger import Location, locate
from pdscore.service.ledger.ledger import prepare_ledger
from pdscore.service.logging import configure_logging, describe_exception, log
from pdscore.service.metrics import SNAPSHOT_DIRECTORY_VARIABLE
from pdscore.service.protocol import HttpProtocol
from pdscore.service.settings import ServiceSettings

SHUTDOWN_TIMEOUT_SECONDS = 30
KEEP_ALIVE_SECONDS = 75
"""Most proxies drop an idle connection after 60 s, and should be the side that closes it."""
HEALTHCHECK_TIMEOUT_SECONDS = 15
"""A worker that is unresponsive for this long is replaced."""


def serve(settings: ServiceSettings, announce: Callable[[str, Version, Location], None]) -> None:
    """Serve until SIGTERM or SIGINT. Call `announce` with the URL once the socket listens."""
    _configure_process_logging()
    # Validate startup here, so that a failure is reported once instead of by each worker.
    store = Store(settings.store)
    version = store.load_servable(settings.version)
    app = create_app(settings, initial_version=version)
    ledger = locate(settings.ledger, store.location)
    # uvicorn raises the signal again once it has stopped, which would skip all clean-up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _create_listener(settings.host, settings.port) as listener, suppress(KeyboardInterrupt):
        prepare_ledger(ledger, store)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        announce(f"http://{host}:{listener.getsockname()[1]}", version, ledger)
        sys.stdout.flush()
        if settings.workers == 1:
            _tune_memory()
            config = _build_config(settings, partial(_skip_outer_middleware, app))
            uvicorn.Server(config).run([listener])
            return
        with tempfile.TemporaryDirectory(prefix="pdscore-metrics-") as snapshot_directory:
            os.environ[SNAPSHOT_DIRECTORY_VARIABLE] = snapshot_directory
            _Supervisor(_build_config(settings, partial(_start_worker, settings)), [listener]).run()


class _Supervisor(Multiprocess):
    """uvicorn's worker supervisor, modified to keep the port open only while a worker serves."""

    _has_startup_failed = False

    def run(self) -> None:
        super().run()
        if self._has_startup_failed:
            raise PDScoreError("No worker could start. See the log for the cause.")

    def keep_subprocess_alive(self) -> None:
        if self.should_exit.is_set():
            return
        super().keep_subprocess_alive()
        # uvicorn exits if any worker fails to start, for example during a store outage.
        if self.should_exit.is_set():
            if any(
                worker.wait_until_ready(HEALTHCHECK_TIMEOUT_SECONDS) for worker in self.processes
            ):
                self.should_exit.clear()
                self.processes = [self._restart_if_failed(worker) for worker in self.processes]
            else:
                self._has_startup_failed = True

    def terminate_all(self) -> None:
        # While any process has the socket open, the OS accepts connections that are not served.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()

    def _restart_if_failed(self, worker: Process) -> Process:
        if worker.exitcode == STARTUP_FAILURE:
            worker = Process(self.config, self.sockets)
            worker.start()
        return worker


def _start_worker(settings: ServiceSettings) -> ASGIApp:
    _configure_process_logging()
    try:
        app = create_app(settings)
    except Exception as error:
        cause = (
            {"message": str(error)}
            if isinstance(error, PDScoreError)
            else describe_exception(error)
        )
        log("error", "worker_failed", **cause)
        sys.exit(STARTUP_FAILURE)
    threading.Thread(target=_stop_with_supervisor, daemon=True).start()
    _tune_memory()
    return _skip_outer_middleware(app)


def _skip_outer_middleware(app: FastAPI) -> ASGIApp:
    """Return `app` with HTTP requests entering at the last middleware that `create_app` added.

    FastAPI's layers around that one handle uncaught errors, its own telemetry and a parent app's
    body limit. None applies to this server, and together they take about 6% of a score's time.
    """
    entry_point: ASGIApp = app

    def capture_entry_point(middleware: ASGIApp) -> ASGIApp:
        nonlocal entry_point
        entry_point = middleware
        return middleware

    def dispatch(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        scope["app"] = app
        return (entry_point if scope["type"] == "http" else app)(scope, receive, send)

    app.add_middleware(capture_entry_point)  # Called when the lifespan starts.
    return dispatch


def _configure_process_logging() -> None:
    configure_logging()
    logging.captureWarnings(True)  # `warnings` writes to stderr directly, which can block.


def _stop_with_supervisor() -> None:
    """Send SIGTERM to this worker when the supervisor exits, so that it releases the port."""
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _tune_memory() -> None:
    gc.freeze()  # A full collection would otherwise walk every imported module.
    gc.set_threshold(20_000)  # A batch allocates thousands of objects, without cycles.
    # glibc returns freed arrays to the OS, and the resulting page faults more than double a table's
    # latency. Freeing a block this large raises its mmap threshold.
    bytes(16 * 2**20)


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise SettingsError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Try another --port or --host."
        ) from error


def _build_config(settings: ServiceSettings, factory: Callable[[], ASGIApp]) -> uvicorn.Config:
    protocol = partial(HttpProtocol, request_timeout=settings.request_timeout)
    return uvicorn.Config(
        factory,
        factory=True,
        workers=settings.workers,
        interface="asgi3",
        lifespan="on",
        http=cast(type[HttpProtocol], protocol),
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        timeout_worker_healthcheck=HEALTHCHECK_TIMEOUT_SECONDS,
    )
