"""Runs each Responses API request as a task that can outlive its connection, and finds any response's events."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence

from petalgate.pool.errors import GatewayError
from petalgate.pool.generation import Generation
from petalgate.pool.request_stats import current_stats
from petalgate.server.http.errors import NotFoundError
from petalgate.server.http.reasons import reason_of_error
from petalgate.server.http.response_run import EventBuilder, ResponseRun, shutting_down_error
from petalgate.storage.responses import EVENT_BATCH_SIZE, Checkpoint, ResponseStore, StoredEvent
from petalgate_common.async_tasks import race

__all__ = ["EventBuilder", "ResponseRun", "ResponseRunner"]

# How often the store is read for a response that another gateway runs.
_POLL_SECONDS = 0.2
# A gateway that has not acted on a cancellation by then is taken to hang, and the response is ended without it.
_CANCEL_SECONDS = 3


class ResponseRunner:
    """Owns the tasks of this gateway's running responses. Routes call it on the event loop."""

    def __init__(self, store: ResponseStore) -> None:
        self.store = store
        # Set by a `ResponseTakeover`. Without one, nothing would go on from a checkpoint.
        self.keeps_checkpoints = False
        self._running: dict[str, tuple[ResponseRun, asyncio.Task[None]]] = {}
        self._draining = False
        self._closed = asyncio.Event()

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def start(
        self,
        generation: Generation,
        builder: EventBuilder,
        items: bytes,
        *,
        stored: bool,
        ping_seconds: float | None = None,
        checkpoint: Checkpoint | None = None,
        stored_events: Sequence[StoredEvent] = (),
    ) -> ResponseRun:
        """The run lasts until the generation ends or is closed, or another gateway has the response."""
        store = self.store if stored else None
        run = ResponseRun(generation, builder, store, ping_seconds, checkpoint, stored_events)
        if self._draining:
            run.drain()
        task = asyncio.create_task(run.run(items))
        self._running[generation.request.id] = run, task
        task.add_done_callback(lambda _: self._running.pop(generation.request.id))
        generation.stats.hold()
        task.add_done_callback(lambda _: generation.stats.release())
        return run

    def find(self, response_id: str) -> ResponseRun | None:
        return self._running[response_id][0] if response_id in self._running else None

    def drain(self) -> None:
        """For SIGTERM: a background response that cannot be finished here will be handed on."""
        self._draining = True
        for run, _ in self._running.values():
            run.drain()

    def close(self) -> None:
        """For the end of the grace period: ends the streams that read from the store, or wait for it."""
        self._closed.set()
        self.store.stop_waiting()

    async def wait_idle(self, seconds: float) -> None:
        if self._running:
            await asyncio.wait([task for _, task in self._running.values()], timeout=seconds)

    def end_streams(self) -> None:
        for run, _ in self._running.values():
            run.end_streams()

    async def cancel(self, response_id: str) -> None:
        """Returns once the response is over, whichever gateway has it."""
        if run := self.find(response_id):
            run.generation.close()
            await run.ended()
        deadline = time.monotonic() + _CANCEL_SECONDS
        while running := await self.store.request_cancel(response_id):
            if time.monotonic() >= deadline and await self.store.claim(running):
                await self.store.end_claimed(response_id, "cancelled")
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def follow(
        self, response_id: str, after: int, run: ResponseRun | None = None
    ) -> AsyncIterator[list[StoredEvent]]:
        """From memory while this gateway runs the response, and else from the store."""
        stats = current_stats()
        try:
            async for events in self._follow(response_id, after, run):
                yield events
        except GatewayError as error:
            stats.fail(reason_of_error(error))
            raise

    async def _follow(
        self, response_id: str, after: int, run: ResponseRun | None
    ) -> AsyncIterator[list[StoredEvent]]:
        if run := run or self.find(response_id):
            async for events in run.follow(after):
                after = events[-1].number
                yield events
            if not run.moved:
                return
        while (news := await self._read_on(response_id, after)) is not None:
            events, running = news
            if events:
                after = events[-1].number
                yield events
            if not running and not events:
                return
            if running and self._closed.is_set():
                raise shutting_down_error(response_id)
            if running and len(events) < EVENT_BATCH_SIZE:
                await asyncio.sleep(_POLL_SECONDS)
        raise NotFoundError(f"the response {response_id} has been deleted")

    async def _read_on(self, response_id: str, after: int) -> tuple[list[StoredEvent], bool] | None:
        async def closed() -> None:
            await self._closed.wait()
            await asyncio.sleep(_POLL_SECONDS)

        reading = asyncio.ensure_future(self.store.read_on(response_id, after))
        await race(reading, closed())
        if reading.cancelled():
            raise shutting_down_error(response_id)
        return reading.result()
