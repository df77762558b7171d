"""Responses while they run. Each is a task that stores an event and only then lets its readers have it."""

import asyncio
import logging
from collections.abc import AsyncIterator

from petalgate.api.encoding import dumps
from petalgate.api.responses.events import Json, Narrator
from petalgate.api.responses.store import EVENTS_AT_ONCE, Event, Store
from petalgate.database import StorageError
from petalgate.pool.errors import GatewayError, GenerationCancelledError
from petalgate.pool.generation import Generation

_log = logging.getLogger(__name__)

# For a response that another gateway runs.
_POLL_SECONDS = 0.2


class Run:
    def __init__(self, generation: Generation, narrator: Narrator, store: Store | None) -> None:
        self.generation = generation
        self.response = narrator.response
        self.error: GatewayError | None = None
        self.over = False
        self._narrator = narrator
        self._store = store
        self._events: list[Event] = []
        self._changed = asyncio.Event()

    async def begun(self) -> None:
        """Waits until the response exists."""
        while not self._events:
            if self.error:
                raise self.error
            await self._changed.wait()

    async def ended(self) -> None:
        while not self.over:
            await self._changed.wait()

    async def follow(self, after: int) -> AsyncIterator[list[Event]]:
        while not self.over or after + 1 < len(self._events):
            if events := self._events[after + 1 : after + 1 + EVENTS_AT_ONCE]:
                after = events[-1].number
                yield events
            else:
                await self._changed.wait()
        if isinstance(self.error, StorageError):
            raise self.error

    async def run(self, items: bytes) -> None:
        try:
            events = self._numbered(self._narrator.created())
            if self._store:
                await self._store.create(
                    self.response["id"], self.generation.request.owner, items, dumps(self.response), events
                )
            self._publish(events)
            await self._record(await self._narrate(), last=True)
        except Exception as error:
            _log.error(
                "response %s failed: %s",
                self.response["id"],
                error,
                exc_info=not isinstance(error, StorageError),
            )
            self.error = (
                error
                if isinstance(error, StorageError)
                else StorageError("the response could not be recorded")
            )
            if self._store and self._events:
                self._store.abandon(self.response["id"])
        finally:
            self.generation.close()
            self.over = True
            self._publish([])

    async def _narrate(self) -> list[Json]:
        """Records all but the closing events, which it returns."""
        try:
            await self.generation.accepted()
            await self._record(self._narrator.started())
            async for (delta,) in self.generation:
                await self._record(self._narrator.advance(delta))
        except StorageError:
            raise
        except GenerationCancelledError:
            return self._narrator.ended("cancelled")
        except GatewayError as error:
            self.error = error
            return self._narrator.ended("failed", str(error))
        return self._narrator.finished()

    async def _record(self, told: list[Json], *, last: bool = False) -> None:
        if events := self._numbered(told):
            if self._store:
                await self._store.append(self.response["id"], events, dumps(self.response) if last else None)
            self._publish(events)

    def _numbered(self, told: list[Json]) -> list[Event]:
        numbered = enumerate(told, len(self._events))
        return [
            Event(number, event["type"], dumps({**event, "sequence_number": number}))
            for number, event in numbered
        ]

    def _publish(self, events: list[Event]) -> None:
        self._events += events
        self._changed.set()
        self._changed = asyncio.Event()


class Runs:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._running: dict[str, tuple[Run, asyncio.Task[None]]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._running)

    def start(self, generation: Generation, narrator: Narrator, items: bytes, *, stored: bool) -> Run:
        """The run lasts until the generation ends or is closed."""
        run = Run(generation, narrator, self.store if stored else None)
        task = asyncio.create_task(run.run(items))
        self._running[generation.request.id] = run, task
        task.add_done_callback(lambda _: self._running.pop(generation.request.id))
        return run

    def find(self, response_id: str) -> Run | None:
        return self._running[response_id][0] if response_id in self._running else None

    async def settle(self, seconds: float) -> None:
        if self._running:
            await asyncio.wait([task for _, task in self._running.values()], timeout=seconds)

    async def follow(self, response_id: str, after: int) -> AsyncIterator[list[Event]]:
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
