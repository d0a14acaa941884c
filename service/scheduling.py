"""Cooperative scheduling: small requests are batched, and large ones are time-sliced."""

import asyncio
from collections.abc import Callable
from time import perf_counter

_TIME_SLICE_SECONDS = 0.002
_ITERATIONS_PER_REQUEST = 5
"""The event loop iterations that a single score takes, from socket read to response."""


def call_after_turns(iterations: int, callback: Callable[[], None]) -> None:
    """Call `callback` after `iterations` event loop iterations, so in-flight requests can arrive.

    There is no timer: the delay is microseconds on an idle loop, and at most one time slice on a
    busy one.
    """
    loop = asyncio.get_running_loop()
    loop.call_soon(
        _count_down, loop, iterations - 1, perf_counter() + _TIME_SLICE_SECONDS, callback
    )


def _count_down(
    loop: asyncio.AbstractEventLoop, iterations: int, deadline: float, callback: Callable[[], None]
) -> None:
    if iterations and perf_counter() < deadline:
        loop.call_soon(_count_down, loop, iterations - 1, deadline, callback)
    else:
        callback()


class Pacer:
    """Yields to the event loop between the time slices of a long request."""

    def __init__(self) -> None:
        self.deadline = perf_counter() + _TIME_SLICE_SECONDS

    def is_due(self) -> bool:
        return perf_counter() > self.deadline

    async def pause(self) -> None:
        """If the time slice has expired, yield long enough for a single score to complete."""
        if self.is_due():
            for _ in range(_ITERATIONS_PER_REQUEST):
                await asyncio.sleep(0)
            self.deadline = perf_counter() + _TIME_SLICE_SECONDS
