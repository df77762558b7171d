"""Finds the model that a request names, and loads it again if it was idle."""

import asyncio
import time

from petalgate.cluster.models.catalog import CatalogEntry
from petalgate.cluster.models.controller import ModelController
from petalgate.pool.errors import OverloadedError, UnavailableError, UnknownModelError
from petalgate.pool.model_kinds import Kinds, choose_model
from petalgate.pool.request_stats import current_stats
from petalgate_common.cluster.model_messages import ModelKind

WAKE_SECONDS = 600
_NOT_WANTED = ("unloaded", "pulling", "removing")


def is_offered(entry: CatalogEntry) -> bool:
    """Whether clients may ask for it: it is loaded, or their request would load it."""
    return (
        entry.step == "loaded"
        or entry.step == "idle"
        or (entry.step != "unloaded" and entry.after_stop == "idle")
    )


class ModelAdmission:
    """The routes that use a model call it first, on the gateway's event loop."""

    def __init__(self, controller: ModelController, max_waiting: int) -> None:
        self._controller = controller
        self._max_waiting = max(max_waiting, 1)
        self._waiting = 0

    async def admit(self, name: str | None, kinds: Kinds) -> str | None:
        """The model's id. A name that is not in the catalog stays as it is, since other workers may serve it."""
        if not (entry := self._controller.find(name) if name else self._only(kinds)):
            return name
        if entry.kind and entry.kind not in kinds:
            # Raises, with the idle models among those that would do.
            choose_model(entry.model, kinds, self._offered_kinds() | {entry.model: entry.kind}, str)
        if entry.step in ("draining", "stopping") and not is_offered(entry):
            raise UnknownModelError(f"{entry.model} is being unloaded", "model")
        if entry.step in ("planning", "loading") and not is_offered(entry):
            raise UnavailableError(f"{entry.model} is still loading")
        if entry.step != "loaded" and is_offered(entry):
            await self._wake(entry.model)
        elif entry.step == "loaded" and not self._controller.has_workers(entry.model):
            raise UnavailableError(f"{entry.model} cannot be served: no worker is connected")
        self._controller.mark_used(entry.model)
        return entry.model

    def _only(self, kinds: Kinds) -> CatalogEntry | None:
        """For a request that names no model. None leaves the choice to the pool.

        A model that is loading or has lost its worker counts too, so that no other kind stands in for it meanwhile.
        """
        entries = [entry for entry in self._controller.entries.values() if entry.step not in _NOT_WANTED]
        for kind in kinds:
            fitting = [entry for entry in entries if entry.kind == kind]
            if len(offered := [entry for entry in fitting if is_offered(entry)]) > 1:
                models = ", ".join(entry.model for entry in offered)
                raise UnknownModelError(f"name a model; the models are: {models}", "model")
            if fitting:
                return (offered or fitting)[0]
        return None

    def _offered_kinds(self) -> dict[str, ModelKind]:
        return {e.model: e.kind for e in self._controller.entries.values() if e.kind and is_offered(e)}

    async def _wake(self, model: str) -> None:
        if self._waiting >= self._max_waiting:
            raise OverloadedError(f"{self._waiting} requests are waiting for a model to load (--max-queued)")
        self._waiting += 1
        stats, started = current_stats(), time.monotonic()
        try:
            async with asyncio.timeout(WAKE_SECONDS):
                was_loading = self._controller.entries[model].step in ("planning", "loading")
                entry = await self._controller.at_rest(model)
                if entry and entry.step == "idle" and not was_loading:
                    entry = await self._controller.at_rest(self._controller.load(model))
        except TimeoutError:
            raise UnavailableError(f"{model} was idle, and is still loading after {WAKE_SECONDS} s") from None
        finally:
            self._waiting -= 1
            stats.queue_seconds = time.monotonic() - started
            if stats.span:
                stats.span.child("load", started).end(time.monotonic())
        if not entry or entry.step != "loaded":
            # The cause names machines and other models, and this caller may be no admin.
            raise UnavailableError(
                f"{model} was idle and could not be loaded; `petalgate models list` says why"
            )
