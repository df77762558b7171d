"""Small asyncio patterns that all three roles use."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

_TICK_SECONDS = 0.5


async def race(*awaitables: Awaitable[Any]) -> None:
    """Runs until the first one ends, cancels the rest, and raises what the first raised."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        if task in done:
            task.result()


async def wait_and_clear(wake: asyncio.Event, seconds: float | None) -> None:
    """Sleeps until `wake` is set or the time is up, and clears it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await wake.wait()
    wake.clear()


class Watchdog:
    """Times out a silent peer. It counts ticks, not time, so a pause of this process is not taken for silence."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._ticks = 0

    def feed(self) -> None:
        self._ticks = 0

    async def watch(self) -> None:
        while self._ticks * _TICK_SECONDS < self._seconds:
            await asyncio.sleep(_TICK_SECONDS)
            self._ticks += 1
        raise TimeoutError(f"silent for {self._seconds:g} s")

    async def watch_while(self, busy: Callable[[], object]) -> None:
        """As `watch`, but silence with no work under way is no timeout."""
        while True:
            try:
                await self.watch()
            except TimeoutError:
                if busy():
                    raise
                self.feed()
