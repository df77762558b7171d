"""The place of a worker's one model, which may be filled, emptied and filled again while the process runs."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import torch

from petalgate_proto.process import StartupError
from petalgate_proto.settings import WorkerSettings
from petalgate_proto.tasks import race
from petalgate_worker.engine.engine import Engine
from petalgate_worker.model.device import return_freed_memory
from petalgate_worker.rpc.service import WorkerService

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    settings: WorkerSettings
    service: WorkerService
    engine: Engine
    # Runs for as long as the model is served; if it ends, so does the process.
    run: Callable[[], Awaitable[None]]


class Slot:
    def __init__(self, open_model: Callable[[WorkerSettings], AbstractAsyncContextManager[Model]]) -> None:
        self.model: Model | None = None
        self._open_model = open_model
        self._holder: asyncio.Task[None] | None = None
        self._leave = asyncio.Event()
        self._crash: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def busy(self) -> bool:
        return self.model is not None and self.model.engine.busy

    async def watch(self) -> None:
        """Raises what a model raised while it was being served."""
        await self._crash

    async def fill(self, settings: WorkerSettings) -> None:
        """The slot must be empty, and stays so if this fails."""
        loaded: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._leave.clear()
        self._holder = asyncio.create_task(self._hold(settings, loaded))
        await asyncio.shield(loaded)

    async def empty(self) -> None:
        """Ends the requests that still run, and gives the memory back."""
        if self.model:
            self.model.engine.draining = True
            self.model.engine.abandon()
        self._leave.set()
        if self._holder:
            await self._holder
        gc.collect()
        torch.cuda.empty_cache()
        return_freed_memory()

    async def _hold(self, settings: WorkerSettings, loaded: asyncio.Future[None]) -> None:
        try:
            async with self._open_model(settings) as self.model:
                loaded.set_result(None)
                await race(self.model.run(), self._leave.wait())
        except Exception as error:
            if loaded.done():
                self._crash.set_exception(error)
                return
            if not isinstance(error, StartupError):
                _log.exception("loading %s failed", settings.model)
            # A new error, since the old one's frames would keep the weights that were already loaded.
            loaded.set_exception(StartupError(str(error) or type(error).__name__))
        finally:
            self.model = None
