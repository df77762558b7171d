"""The one thread of a process that runs torch, so that the event loop never waits for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from petalgate_common.async_tasks import Watchdog, race
from petalgate_common.errors import StartupError
from petalgate_worker.model.cores import CoreShare

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")


class ComputeThread:
    """Owns the thread. The event loop submits calls, which run and end in the order of submission."""

    def __init__(self, cores: CoreShare | None, timeout_seconds: float) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="compute")
        self._cores = cores
        self._watchdog = Watchdog(timeout_seconds)
        self._working = False

    def __call__(self, function: Callable[[*_Args], _T], *args: *_Args) -> asyncio.Future[_T]:
        return asyncio.get_running_loop().run_in_executor(self._executor, self._run, function, args)

    async def watch(self) -> None:
        """Ends the process if a call hangs. Otherwise its heartbeats would go on, and it would be sent more work."""
        self._watchdog.feed()
        try:
            await self._watchdog.watch_while(lambda: self._working)
        except TimeoutError as error:
            raise StartupError(
                f"a step has been {error}; check the device, or raise --step-timeout"
            ) from error

    async def wait_idle(self) -> None:
        """Waits for the calls made so far, each for at most the timeout."""
        await race(self(lambda: None), self.watch())

    def _run(self, function: Callable[[*_Args], _T], args: tuple[*_Args]) -> _T:
        self._watchdog.feed()
        self._working = True
        try:
            if self._cores:
                self._cores.take()
            return function(*args)
        finally:
            self._working = False
            if self._cores:
                self._cores.leave()
