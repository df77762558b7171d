"""What LoadModel and Free do to the worker's slot. They take turns, and finish even if their caller leaves."""

import asyncio
import logging
import time
from pathlib import Path

from petalgate_proto.process import Shutdown, StartupError
from petalgate_proto.settings import WorkerSettings
from petalgate_proto.v1 import localai_pb2 as localai
from petalgate_worker.localai.options import model_settings
from petalgate_worker.slot import Slot

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class Loader:
    def __init__(self, slot: Slot, settings: WorkerSettings, shutdown: Shutdown) -> None:
        self.failed = False
        self._slot = slot
        self._own = settings
        self._shutdown = shutdown
        self._turn = asyncio.Lock()

    @property
    def busy(self) -> bool:
        return self._turn.locked()

    def holds(self, name: str) -> bool:
        model = self._slot.model
        return model is not None and _same_model(name, model.settings.model)

    async def load(self, options: localai.ModelOptions) -> localai.Result:
        async with self._turn:
            try:
                await self._load(options)
            except StartupError as error:
                reason = " ".join(str(error).split())
            else:
                self.failed = False
                return localai.Result(success=True, message="loaded")
            _log.warning("cannot load %r: %r", options.Model, reason)
            self.failed = True
            return localai.Result(success=False, message=reason)

    async def free(self) -> localai.Result:
        if self._own.model:
            return localai.Result(success=True, message="kept, since the worker was started with --model")
        async with self._turn:
            await self._unload()
            self.failed = False
        return localai.Result(success=True, message="freed")

    async def _load(self, options: localai.ModelOptions) -> None:
        if self._shutdown.asked.is_set():
            raise StartupError("the worker is shutting down")
        if self._own.model:
            if options.Model and not self.holds(options.Model):
                raise StartupError(
                    f"this worker serves {self._own.model}, not {options.Model}; "
                    "name that model, or start a worker without --model"
                )
            await self._wait_for_blocks()
            return
        settings = model_settings(self._own, options)
        if self._slot.model and self._slot.model.settings == settings:
            await self._wait_for_blocks()
            return
        await self._unload()
        try:
            await self._slot.fill(settings)
            await self._wait_for_blocks()
        except StartupError:
            await self._unload()
            raise

    async def _wait_for_blocks(self) -> None:
        deadline = time.monotonic() + self._own.recovery_timeout
        while self._slot.model and (missing := self._slot.model.service.state().missing_blocks):
            if time.monotonic() > deadline:
                gaps = ", ".join(f"{gap.start}:{gap.end}" for gap in missing)
                raise StartupError(f"no node serves blocks {gaps}; check the peers and the DHT prefix")
            await asyncio.sleep(_POLL_SECONDS)

    async def _unload(self) -> None:
        if self._slot.model:
            _log.info("unloading %s", self._slot.model.settings.model)
            self._slot.model.engine.draining = True
            await self._shutdown.drain(lambda: self._slot.busy, self._own.grace)
        await self._slot.empty()


def _same_model(one: str, other: str) -> bool:
    try:
        return one == other or Path(one).expanduser().samefile(Path(other).expanduser())
    except (OSError, ValueError, RuntimeError):
        return False
