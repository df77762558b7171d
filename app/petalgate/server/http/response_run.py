"""One running response: its deltas become events, which are stored before any reader gets them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from petalgate.json_values import Json, dumps
from petalgate.pool.errors import GatewayError, GenerationCancelledError, OverloadedError, UnavailableError
from petalgate.pool.generation import Generation
from petalgate.pool.request import Delta
from petalgate.server.http.reasons import reason_of_error
from petalgate.storage.database import DatabaseAwayError, StorageError
from petalgate.storage.responses import (
    EVENT_BATCH_SIZE,
    Checkpoint,
    Progress,
    ResponseStore,
    StoredEvent,
    TakenOverError,
    number_events,
)

_log = logging.getLogger(__name__)


class EventBuilder(Protocol):
    """Keeps the response object up to date. Each method returns the events that announce the change."""

    response: Json

    def created(self) -> list[Json]: ...
    def started(self) -> list[Json]: ...
    def advance(self, delta: Delta) -> list[Json]: ...
    def finished(self) -> list[Json]: ...
    def ended(self, status: str, error: str | None = None) -> list[Json]: ...


class _HandedOnError(Exception):
    """This gateway cannot go on with the response, and leaves it in the store for a takeover."""


def shutting_down_error(response_id: str) -> UnavailableError:
    return UnavailableError(
        f"the gateway is shutting down; follow {response_id} again from the last event's id"
    )


class ResponseRun:
    """One running response. It owns the generation, and stores each event before any reader gets it.

    With a `checkpoint` it also stores the tokens behind each event, from which another gateway can go on.
    `stored_events` are those of a response that this gateway has taken over.
    """

    def __init__(
        self,
        generation: Generation,
        builder: EventBuilder,
        store: ResponseStore | None,
        ping_seconds: float | None = None,
        checkpoint: Checkpoint | None = None,
        stored_events: Sequence[StoredEvent] = (),
    ) -> None:
        self.generation = generation
        self.response = builder.response
        self.error: GatewayError | None = None
        self.done = False
        # The run is done but not the response, whose further events are in the store.
        self.moved = False
        self.accepted = False
        # For one that was taken over: until this monotonic time, a refusal hands it on again instead of failing it.
        self.retry_until = 0.0
        self._builder = builder
        self._store = store
        self._ping_seconds = ping_seconds
        self._checkpoint = checkpoint
        self._recorded_at = time.monotonic()
        self._events = list(stored_events)
        # Deltas whose text the parser still holds back.
        self._unstored: list[Delta] = []
        self._draining = self._cut_off = False
        self._changed = asyncio.Event()
        # Whether its tokens count against the key's limits here is known only after the last write.
        self._on_end: Callable[[], None] = lambda: None
        if checkpoint and generation.task and not generation.task.done():
            self._on_end, generation.on_end = generation.on_end, self._on_end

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
            elif self._cut_off:
                raise shutting_down_error(self.generation.request.id)
            else:
                await self._changed.wait()
        if isinstance(self.error, StorageError):
            raise self.error

    def drain(self) -> None:
        """From now on, a lack of workers or an abort by the pool hands the response on, if it can be resumed."""
        self._draining = True

    def end_streams(self) -> None:
        """For a run that still waits for the database when the gateway must end."""
        self._cut_off = True
        self._publish([])

    async def run(self, items: bytes) -> None:
        request, has_ended = self.generation.request, False
        try:
            if not self._events:
                events = number_events(self._builder.created(), 0)
                if self._store:
                    body = dumps(self.response)
                    await self._store.create(request.id, request.owner, items, body, events, self._checkpoint)
                self._publish(events)
            await self._record(await self._generate(), last=True)
            has_ended = True
        except TakenOverError as error:
            _log.info("response %s is no longer this gateway's", request.id)
            self.moved, self.error = True, UnavailableError(str(error))
        except _HandedOnError:
            assert self._store
            _log.info("handing on response %s", request.id)
            self.moved = True
            self._store.hand_on(request.id)
        except Exception as error:
            known = error if isinstance(error, StorageError) else None
            _log.error("response %s failed: %s", request.id, error, exc_info=not known)
            self.error = known or StorageError("the response could not be recorded")
            if self._store and self._events:
                # An outage is not the response's fault, so it does not count toward giving it up.
                outage = isinstance(error, DatabaseAwayError)
                (self._store.hand_on if outage else self._store.abandon)(request.id)
        finally:
            self.generation.close()
            if self._checkpoint and not has_ended:
                self.generation.disown()
            self._on_end()
            self._note_reason()
            self.done = True
            self._publish([])

    def _note_reason(self) -> None:
        if self.moved:
            self.generation.stats.fail("moved: another gateway may go on with it")
        elif self.error:
            self.generation.stats.fail(reason_of_error(self.error))
        elif self.response.get("status") == "cancelled":
            self.generation.stats.fail("cancelled")

    async def _generate(self) -> list[Json]:
        """Records all but the closing events, which it returns."""
        resumed_midway = bool(self._events[1:])
        try:
            await self.generation.accepted()
            self.accepted = True
            if not resumed_midway:
                await self._record(self._builder.started())
            deltas = aiter(self.generation)
            while await self._wait_for_delta():
                delta = (await anext(deltas))[0]
                events = self._builder.advance(delta)
                # The last delta is stored with the end, so that what is left to resume always needs a worker.
                if delta.finish:
                    return [*events, *self._builder.finished()]
                if self._checkpoint:
                    self._unstored.append(delta)
                await self._record(events)
        except (StorageError, TakenOverError):
            raise
        except GenerationCancelledError:
            return self._builder.ended("cancelled")
        except GatewayError as error:
            if self._checkpoint and self._may_hand_on(error):
                raise _HandedOnError from error
            self.error = error
            return self._builder.ended("failed", str(error))
        return self._builder.finished()

    def _may_hand_on(self, error: GatewayError) -> bool:
        if not self.accepted and time.monotonic() < self.retry_until:
            return isinstance(error, UnavailableError | OverloadedError)
        return self._draining and isinstance(error, UnavailableError)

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
        if not (events := number_events(unnumbered, len(self._events))):
            return
        generation, progress = self.generation, None
        if self._checkpoint:
            deltas, self._unstored = self._unstored, []
            progress = Progress(deltas, generation.fingerprint, generation.cached_tokens)
        if self._store:
            body = dumps(self.response) if last else None
            usage = generation.usage if last and self._checkpoint else None
            await self._store.append(self.response["id"], events, body, progress=progress, usage=usage)
        self._publish(events)
        self._recorded_at = time.monotonic()

    def _publish(self, events: list[StoredEvent]) -> None:
        self._events += events
        self._changed.set()
        self._changed = asyncio.Event()
