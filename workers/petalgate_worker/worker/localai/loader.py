"""LocalAI's LoadModel and Free, as calls of the worker's `ModelManager`."""

import asyncio
import logging
import time
from pathlib import Path

from petalgate_common.block_ranges import format_ranges
from petalgate_common.config.settings import WorkerSettings
from petalgate_common.errors import StartupError
from petalgate_common.process import Shutdown
from petalgate_proto.v1 import localai_pb2 as localai
from petalgate_worker.worker.localai.options import model_settings
from petalgate_worker.worker.model_manager import ModelManager

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class LocalAiLoader:
    """Runs loads and unloads one at a time, on the event loop. A model from --model is never unloaded."""

    def __init__(self, manager: ModelManager, settings: WorkerSettings, shutdown: Shutdown) -> None:
        self.failed = False
        self._manager = manager
        self._settings = settings
        self._shutdown = shutdown
        self._lock = asyncio.Lock()

    @property
    def busy(self) -> bool:
        return self._lock.locked()

    def holds(self, name: str) -> bool:
        model = self._manager.model
        return model is not None and _same_model(name, model.settings.model)

    async def load(self, options: localai.ModelOptions) -> localai.Result:
        async with self._lock:
            try:
                await self._load(options)
            except StartupError as error:
                reason = " ".join(str(error).split())
                _log.warning("cannot load %r: %r", options.Model, reason)
                self.failed = True
                return localai.Result(success=False, message=reason)
            self.failed = False
            return localai.Result(success=True, message="loaded")

    async def free(self) -> localai.Result:
        if self._settings.model:
            return localai.Result(success=True, message="kept, since the worker was started with --model")
        async with self._lock:
            await self._unload()
            self.failed = False
        return localai.Result(success=True, message="freed")

    async def _load(self, options: localai.ModelOptions) -> None:
        if self._shutdown.requested.is_set():
            raise StartupError("the worker is shutting down")
        if self._settings.model:
            if options.Model and not self.holds(options.Model):
                raise StartupError(
                    f"this worker serves {self._settings.model}, not {options.Model}; "
                    "name that model, or start a worker without --model"
                )
            await self._wait_for_blocks()
            return
        settings = model_settings(self._settings, options)
        if self._manager.model and self._manager.model.settings == settings:
            await self._wait_for_blocks()
            return
        await self._unload()
        try:
            await self._manager.load(settings)
            await self._wait_for_blocks()
        except StartupError:
            await self._unload()
            raise

    async def _wait_for_blocks(self) -> None:
        deadline = time.monotonic() + self._settings.recovery_timeout
        while self._manager.model and (missing := self._manager.model.service.state().missing_blocks):
            if time.monotonic() > deadline:
                gaps = format_ranges((gap.start, gap.end) for gap in missing)
                raise StartupError(f"no node serves blocks {gaps}; check the peers and the DHT prefix")
            await asyncio.sleep(_POLL_SECONDS)

    async def _unload(self) -> None:
        if self._manager.model:
            _log.info("unloading %s", self._manager.model.settings.model)
            self._manager.model.engine.draining = True
            await self._shutdown.drain(lambda: self._manager.busy, self._settings.grace)
        await self._manager.unload()


def _same_model(one: str, other: str) -> bool:
    try:
        return one == other or Path(one).expanduser().samefile(Path(other).expanduser())
    except (OSError, ValueError, RuntimeError):
        return False
