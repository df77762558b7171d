"""Loads and unloads a worker's one model while the process runs."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import torch

from petalgate_common.async_tasks import race
from petalgate_common.config.settings import WorkerSettings
from petalgate_common.errors import StartupError
from petalgate_worker.engine.engine import Engine
from petalgate_worker.model.device import return_freed_memory
from petalgate_worker.pooling.engine import PoolingEngine
from petalgate_worker.worker.pooling_service import PoolingService
from petalgate_worker.worker.rpc.service import WorkerService

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    settings: WorkerSettings
    service: WorkerService | PoolingService
    engine: Engine | PoolingEngine
    # Runs for as long as the model is served; if it ends, so does the process.
    run: Callable[[], Awaitable[None]]


class ModelManager:
    """Owns the task that keeps the model open and serves it. Called on the event loop."""

    def __init__(
        self, open_model: Callable[[WorkerSettings], AbstractAsyncContextManager[LoadedModel]]
    ) -> None:
        self.model: LoadedModel | None = None
        self._open_model = open_model
        self._task: asyncio.Task[None] | None = None
        self._unloading = asyncio.Event()
        self._crash: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def busy(self) -> bool:
        return self.model is not None and self.model.engine.busy

    async def watch(self) -> None:
        """Raises what a model raised while it was being served."""
        await self._crash

    async def load(self, settings: WorkerSettings) -> None:
        """No model may be loaded yet, and none is if this fails."""
        loaded: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._unloading.clear()
        self._task = asyncio.create_task(self._serve(settings, loaded))
        await asyncio.shield(loaded)

    async def unload(self) -> None:
        """Ends the requests that still run, and gives the memory back."""
        if self.model:
            self.model.engine.draining = True
            self.model.engine.abort_all()
        self._unloading.set()
        if self._task:
            await self._task
        gc.collect()
        torch.cuda.empty_cache()
        return_freed_memory()

    async def _serve(self, settings: WorkerSettings, loaded: asyncio.Future[None]) -> None:
        try:
            async with self._open_model(settings) as self.model:
                loaded.set_result(None)
                await race(self.model.run(), self._unloading.wait())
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
