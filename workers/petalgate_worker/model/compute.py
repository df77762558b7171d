"""The one thread of a process that runs torch, so that the event loop never waits for it."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from petalgate_proto.process import StartupError
from petalgate_proto.tasks import Watchdog, race
from petalgate_worker.model.cores import Cores

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")


class Compute:
    """Calls run, and end, in the order in which they were made."""

    def __init__(self, cores: Cores | None, timeout_seconds: float) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="compute")
        self._cores = cores
        self._watchdog = Watchdog(timeout_seconds)
        self._working = False

    def __call__(self, function: Callable[[*_Args], _T], *args: *_Args) -> asyncio.Future[_T]:
        return asyncio.get_running_loop().run_in_executor(self._executor, self._run, function, args)

    async def watch(self) -> None:
        """Ends the process if a call hangs. Its heartbeats would go on, and keep drawing work to it."""
        self._watchdog.feed()
        while True:
            try:
                await self._watchdog.watch()
            except TimeoutError as error:
                if self._working:
                    raise StartupError(
                        f"a step has been {error}; check the device, or raise --step-timeout"
                    ) from error
                self._watchdog.feed()

    async def settle(self) -> None:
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
