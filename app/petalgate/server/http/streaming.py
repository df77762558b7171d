"""Where a parsed request enters the pool, and its deltas leave as a JSON body or as server-sent events."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

from fastapi import Response
from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from petalgate.auth.quota import Quotas
from petalgate.pool.errors import GatewayError
from petalgate.pool.generation import Generation
from petalgate.pool.pool import WorkerPool
from petalgate.pool.request import Delta, GenerationRequest
from petalgate.server.http.encoding import json_response
from petalgate.server.http.reasons import CLIENT_CLOSED, reason_of_error
from petalgate_common.async_tasks import race

_Respond = Callable[[Generation], Awaitable[Response]]


class Encoder(Protocol):
    """An API's output format: `whole` makes an unstreamed reply, the other methods the bytes of a stream."""

    def whole(self, choices: list[Delta]) -> dict[str, Any]: ...

    def opening(self) -> bytes: ...

    def events(self, deltas: list[Delta]) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def closing(self) -> bytes: ...

    def failure(self, error: GatewayError) -> bytes: ...


async def admit_generation(
    scope: Scope, request: GenerationRequest, *, count_usage: bool = True
) -> Generation:
    """Checks the key's limits on all gateways, and hands the request to the pool. The caller must close it.

    Without `count_usage` its tokens count against the limits, but the caller adds them to the key's usage.
    """
    if (key := scope["state"]["caller"].key) is None:
        return start_generation(scope, request)
    quotas: Quotas = scope["app"].state.authenticator.quotas
    async with quotas.reserve(key):
        return start_generation(scope, request, count_usage=count_usage)


def start_generation(scope: Scope, request: GenerationRequest, *, count_usage: bool = True) -> Generation:
    """Like `admit_generation`, but it does not ask the database what other gateways have admitted."""
    pool: WorkerPool = scope["app"].state.pool
    quotas: Quotas = scope["app"].state.authenticator.quotas
    if (key := scope["state"]["caller"].key) is None:
        return pool.generate(request)
    quotas.admit(key, time.monotonic())
    generation = pool.generate(dataclasses.replace(request, owner=key.digest))
    quotas.open(key, generation)
    generation.on_start = lambda: quotas.start(key, generation, time.monotonic())
    generation.on_end = lambda: quotas.close(key, generation, time.monotonic(), count_usage=count_usage)
    return generation


class GenerationResponse(Response):
    """What a generating route returns. It owns the generation, and closes it however the request ends."""

    def __init__(self, request: GenerationRequest, respond: _Respond) -> None:
        super().__init__()
        self._request = request
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = await admit_generation(scope, self._request)
        try:
            responding = asyncio.ensure_future(self._prepare(generation))
            await race(responding, _wait_for_disconnect(receive))
            if not responding.cancelled():
                await responding.result()(scope, receive, send)
            if not generation.all_read:
                generation.stats.fail(CLIENT_CLOSED)
        except GatewayError as error:
            generation.stats.fail(reason_of_error(error))
            raise
        finally:
            generation.close()

    async def _prepare(self, generation: Generation) -> Response:
        # No header goes out before a worker has accepted, so a refusal keeps its status.
        await generation.accepted()
        return await self._respond(generation)


def encoded_response(
    request: GenerationRequest, encoder: Callable[[Generation], Encoder], ping_seconds: float | None
) -> GenerationResponse:
    """Streams, with keep-alives at that interval, if `ping_seconds` is given. Else it sends one JSON body."""

    async def respond(generation: Generation) -> Response:
        encoding = encoder(generation)
        if ping_seconds:
            ending = asyncio.Event()
            return event_stream(
                _events(generation, encoding, ending), ping_seconds, encoding.keep_alive, ending
            )
        choices = await collect_choices(generation)
        if request.logprobs is None:
            return json_response(encoding.whole(choices))
        # Logprobs can take seconds to encode.
        return await asyncio.to_thread(lambda: json_response(encoding.whole(choices)))

    return GenerationResponse(request, respond)


class _EventStream(EventSourceResponse):
    # Set just before the last events are yielded. No keep-alive may follow them, since one can be an event itself.
    ending: asyncio.Event | None = None
    _ended = False

    async def _send_with_timeout(self, send: Send, message: Message) -> None:
        # The library's cancel scope costs more than encoding the event, and `connection.py` has a send timer.
        if not self._ended:
            self._ended = self.ending is not None and self.ending.is_set()
            await send(message)


def event_stream(
    events: AsyncIterator[bytes],
    ping_seconds: float,
    keep_alive: Callable[[], bytes],
    ending: asyncio.Event | None = None,
) -> Response:
    stream = _EventStream(events, sep="\n", ping=ping_seconds, ping_message_factory=keep_alive)  # type: ignore[arg-type]
    stream.ending = ending
    return stream


async def _events(generation: Generation, encoder: Encoder, ending: asyncio.Event) -> AsyncIterator[bytes]:
    if opening := encoder.opening():
        yield opening
    try:
        async for deltas in generation:
            heavy = any(delta.prompt_logprobs for delta in deltas)
            if data := await asyncio.to_thread(encoder.events, deltas) if heavy else encoder.events(deltas):
                yield data
    except GatewayError as error:
        generation.stats.fail(reason_of_error(error))
        last = encoder.failure(error)
    else:
        last = encoder.closing()
    ending.set()
    yield last


async def collect_choices(generation: Generation) -> list[Delta]:
    choices = [Delta(index) for index in range(generation.request.choices)]
    async for deltas in generation:
        for delta in deltas:
            choices[delta.choice].merge(delta)
    return choices


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
