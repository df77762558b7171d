"""The response of every generating route. It owns the generation, and closes it however the request ends."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

from fastapi import Response
from sse_starlette import EventSourceResponse
from starlette.types import Receive, Scope, Send

from petalgate.api.encoding import json_response
from petalgate.api.errors import error_response
from petalgate.pool.errors import GatewayError
from petalgate.pool.generation import Generation
from petalgate.pool.pool import Pool
from petalgate.pool.request import Delta, Request
from petalgate_proto.tasks import race


class Encoder(Protocol):
    def opening(self) -> bytes: ...

    def events(self, deltas: list[Delta]) -> bytes: ...

    def keep_alive(self) -> bytes: ...

    def closing(self) -> bytes: ...

    def failure(self, error: GatewayError) -> bytes: ...

    def whole(self, choices: list[Delta]) -> dict[str, Any]: ...


class Reply(Response):
    def __init__(self, request: Request, encoder: Callable[[Generation], Encoder], *, stream: bool) -> None:
        super().__init__()
        self._request = request
        self._encoder = encoder
        self._stream = stream
        self._response: Response | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = scope["app"].state
        pool: Pool = state.pool
        generation = pool.generate(self._request)
        try:
            # No header goes out before a worker has accepted, so a refusal keeps its status.
            await race(self._prepare(generation, state.settings.ping_interval), _disconnect(receive))
            if self._response:
                await self._response(scope, receive, send)
        finally:
            generation.close()

    async def _prepare(self, generation: Generation, ping_seconds: float) -> None:
        try:
            await generation.accepted()
            encoder = self._encoder(generation)
            if self._stream:
                self._response = EventSourceResponse(
                    _events(generation, encoder),
                    sep="\n",
                    ping=ping_seconds,
                    ping_message_factory=encoder.keep_alive,  # type: ignore[arg-type]
                )
            else:
                self._response = json_response(encoder.whole(await _collect(generation)))
        except GatewayError as error:
            self._response = error_response(error)


async def _events(generation: Generation, encoder: Encoder) -> AsyncIterator[bytes]:
    if opening := encoder.opening():
        yield opening
    try:
        async for deltas in generation:
            if data := encoder.events(deltas):
                yield data
    except GatewayError as error:
        yield encoder.failure(error)
    else:
        yield encoder.closing()


async def _collect(generation: Generation) -> list[Delta]:
    choices = [Delta(index) for index in range(generation.request.choices)]
    async for deltas in generation:
        for delta in deltas:
            choices[delta.choice].absorb(delta)
    return choices


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
