"""Background tasks: the ledger writer, and polling of the store and the key file."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from contextvars import Context

from starlette.types import ASGIApp, Receive, Scope, Send

from pdscore.service.auth import Keys
from pdscore.service.runtime import Runtime


class BackgroundRunner:
    def __init__(self, runtime: Runtime, keys: Keys) -> None:
        self.is_running = False
        self._runtime = runtime
        self._keys = keys
        self._task: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def run_lifespan(self, _: object) -> AsyncIterator[None]:
        task = await self.start()
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def start(self) -> asyncio.Task[None]:
        """Start the background task if needed, and return it. It runs until cancelled."""
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run(), context=Context())
        await asyncio.sleep(0)  # Let the task start.
        return self._task

    async def _run(self) -> None:
        async with self._runtime.writer:
            self.is_running = True
            try:
                await asyncio.gather(self._runtime.poll_changes(), self._keys.poll_changes())
            finally:
                self.is_running = False


class LifespanMiddleware:
    """Starts the background tasks on the first request, if no lifespan event has started them.

    A mounted app receives no lifespan event, and most test clients send none.
    """

    def __init__(self, app: ASGIApp, runner: BackgroundRunner) -> None:
        self.app = app
        self._runner = runner

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if self._runner.is_running or scope["type"] == "lifespan":
            return self.app(scope, receive, send)
        return self._start_and_call(scope, receive, send)

    async def _start_and_call(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._runner.start()
        await self.app(scope, receive, send)
