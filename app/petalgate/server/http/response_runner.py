"""Runs each Responses API request as a task that can outlive its connection, and fans out its events."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import Protocol

from petalgate.json_values import Json, dumps
from petalgate.pool.errors import GatewayError, GenerationCancelledError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta
from petalgate.storage.database import StorageError
from petalgate.storage.responses import EVENT_BATCH_SIZE, ResponseStore, StoredEvent, number_events

_log = logging.getLogger(__name__)

# How often the store is read for a response that another gateway runs.
_POLL_SECONDS = 0.2


class EventBuilder(Protocol):
    """Keeps the response object up to date. Each method returns the events that announce the change."""

    response: Json

    def created(self) -> list[Json]: ...
    def started(self) -> list[Json]: ...
    def advance(self, delta: Delta) -> list[Json]: ...
    def finished(self) -> list[Json]: ...
    def ended(self, status: str, error: str | None = None) -> list[Json]: ...


class ResponseRun:
    """One running response. It owns the generation, and stores each event before any reader gets it."""

    def __init__(
        self,
        generation: Generation,
        builder: EventBuilder,
        store: ResponseStore | None,
        ping_seconds: float | None = None,
    ) -> None:
        self.generation = generation
        self.response = builder.response
        self.error: GatewayError | None = None
        self.done = False
        self._builder = builder
        self._store = store
        self._ping_seconds = ping_seconds
        self._recorded_at = time.monotonic()
        self._events: list[StoredEvent] = []
        self._changed = asyncio.Event()

    async def wait_created(self) -> None:
        while not self._events:
            if self.error:
                raise self.error
            await self._changed.wait()

    async def ended(self) -> None:
        while not self.done:
            await self._changed.wait()

    async def follow(self, after: int) -> AsyncIterator[list[StoredEvent]]:
        while not self.done or after + 1 < len(self._events):
            if events := self._events[after + 1 : after + 1 + EVENT_BATCH_SIZE]:
                after = events[-1].number
                yield events
            else:
                await self._changed.wait()
        if isinstance(self.error, StorageError):
            raise self.error

    async def run(self, items: bytes) -> None:
        request = self.generation.request
        try:
            events = number_events(self._builder.created(), 0)
            if self._store:
                await self._store.create(request.id, request.owner, items, dumps(self.response), events)
            self._publish(events)
            await self._record(await self._generate(), last=True)
        except Exception as error:
            known = error if isinstance(error, StorageError) else None
            _log.error("response %s failed: %s", request.id, error, exc_info=not known)
            self.error = known or StorageError("the response could not be recorded")
            if self._store and self._events:
                self._store.abandon(request.id)
        finally:
            self.generation.close()
            self.done = True
            self._publish([])

    async def _generate(self) -> list[Json]:
        """Records all but the closing events, which it returns."""
        try:
            await self.generation.accepted()
            await self._record(self._builder.started())
            deltas = aiter(self.generation)
            while await self._wait_for_delta():
                await self._record(self._builder.advance((await anext(deltas))[0]))
        except StorageError:
            raise
        except GenerationCancelledError:
            return self._builder.ended("cancelled")
        except GatewayError as error:
            self.error = error
            return self._builder.ended("failed", str(error))
        return self._builder.finished()

    async def _wait_for_delta(self) -> bool:
        """False at the end. Codex's idle timer ignores SSE comments, so a silence is broken by a real event."""
        while True:
            due = self._ping_seconds and self._recorded_at + self._ping_seconds - time.monotonic()
            if due is None or due > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(due):
                        return await self.generation.readable()
            await self._record(self._builder.started())

    async def _record(self, unnumbered: list[Json], *, last: bool = False) -> None:
        if events := number_events(unnumbered, len(self._events)):
            if self._store:
                await self._store.append(self.response["id"], events, dumps(self.response) if last else None)
            self._publish(events)
            self._recorded_at = time.monotonic()

    def _publish(self, events: list[StoredEvent]) -> None:
        self._events += events
        self._changed.set()
        self._changed = asyncio.Event()


class ResponseRunner:
    """Owns the tasks of this gateway's running responses. Routes call it on the event loop."""

    def __init__(self, store: ResponseStore) -> None:
        self.store = store
        self._running: dict[str, tuple[ResponseRun, asyncio.Task[None]]] = {}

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
    ) -> ResponseRun:
        """The run lasts until the generation ends or is closed."""
        run = ResponseRun(generation, builder, self.store if stored else None, ping_seconds)
        task = asyncio.create_task(run.run(items))
        self._running[generation.request.id] = run, task
        task.add_done_callback(lambda _: self._running.pop(generation.request.id))
        return run

    def find(self, response_id: str) -> ResponseRun | None:
        return self._running[response_id][0] if response_id in self._running else None

    async def wait_idle(self, seconds: float) -> None:
        if self._running:
            await asyncio.wait([task for _, task in self._running.values()], timeout=seconds)

    async def follow(self, response_id: str, after: int) -> AsyncIterator[list[StoredEvent]]:
        if run := self.find(response_id):
            async for events in run.follow(after):
                yield events
            return
        while stored := await self.store.get(response_id):
            while events := await self.store.events(response_id, after):
                after = events[-1].number
                yield events
            if not stored.running:
                return
            await asyncio.sleep(_POLL_SECONDS)
