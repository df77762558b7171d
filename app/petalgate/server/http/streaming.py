"""The response of every generating route. It owns the generation, and closes it however the request ends."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Protocol

from fastapi import Response
from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from petalgate.access.keys import Key
from petalgate.access.quota import Quotas
from petalgate.api.encoding import json_response
from petalgate.pool.errors import GatewayError
from petalgate.pool.generation import Generation
from petalgate.pool.pool import Pool
from petalgate.pool.request import Delta, Request
from petalgate_proto.tasks import race


class Encoder(Protocol):
    def whole(self, choices: list[Delta]) -> dict[str, Any]: ...

    def opening(self) -> bytes: ...

    def events(self, deltas: list[Delta]) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def closing(self) -> bytes: ...

    def failure(self, error: GatewayError) -> bytes: ...


def begin(scope: Scope, request: Request) -> Generation:
    """Starts the generation on the caller's account, or raises. Whoever calls this must close it."""
    pool: Pool = scope["app"].state.pool
    quotas: Quotas = scope["app"].state.authority.quotas
    key: Key | None = scope["state"]["caller"].key
    if key is None:
        return pool.generate(request)
    quotas.admit(key, time.monotonic())
    generation = pool.generate(dataclasses.replace(request, owner=key.digest))
    quotas.open(key, generation)
    generation.on_start = lambda: quotas.start(key, generation, time.monotonic())
    generation.on_end = lambda: quotas.close(key, generation, time.monotonic())
    return generation


class Reply(Response):
    def __init__(self, request: Request, respond: Callable[[Generation], Awaitable[Response]]) -> None:
        super().__init__()
        self._request = request
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = begin(scope, self._request)
        try:
            responding = asyncio.ensure_future(self._prepare(generation))
            await race(responding, _disconnect(receive))
            if not responding.cancelled():
                await responding.result()(scope, receive, send)
        finally:
            generation.close()

    async def _prepare(self, generation: Generation) -> Response:
        # No header goes out before a worker has accepted, so a refusal keeps its status.
        await generation.accepted()
        return await self._respond(generation)


def reply(request: Request, encoder: Callable[[Generation], Encoder], ping_seconds: float | None) -> Reply:
    """Streams if it has `ping_seconds`."""

    async def respond(generation: Generation) -> Response:
        encoding = encoder(generation)
        if ping_seconds:
            return event_stream(_events(generation, encoding), ping_seconds, encoding.keep_alive)
        choices = await collect(generation)
        if request.logprobs is None:
            return json_response(encoding.whole(choices))
        # Logprobs can take seconds to encode.
        return await asyncio.to_thread(lambda: json_response(encoding.whole(choices)))

    return Reply(request, respond)


class _EventStream(EventSourceResponse):
    async def _send_with_timeout(self, send: Send, message: Message) -> None:
        # The library's cancel scope costs more than encoding the event, and the server has a timer of its own.
        await send(message)


def event_stream(
    events: AsyncIterator[bytes], ping_seconds: float, keep_alive: Callable[[], bytes]
) -> Response:
    return _EventStream(events, sep="\n", ping=ping_seconds, ping_message_factory=keep_alive)  # type: ignore[arg-type]


async def _events(generation: Generation, encoder: Encoder) -> AsyncIterator[bytes]:
    if opening := encoder.opening():
        yield opening
    try:
        async for deltas in generation:
            heavy = any(delta.prompt_logprobs for delta in deltas)
            if data := await asyncio.to_thread(encoder.events, deltas) if heavy else encoder.events(deltas):
                yield data
    except GatewayError as error:
        yield encoder.failure(error)
    else:
        yield encoder.closing()


async def collect(generation: Generation) -> list[Delta]:
    choices = [Delta(index) for index in range(generation.request.choices)]
    async for deltas in generation:
        for delta in deltas:
            choices[delta.choice].absorb(delta)
    return choices


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
