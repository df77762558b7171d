"""The `Exchange` RPC, which carries many `Generate` calls on one stream: its batching, and the worker's end."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import Generic, TypeVar

from petalgate_common.async_tasks import race
from petalgate_proto.v1 import worker_pb2 as pb

_T = TypeVar("_T", pb.Order, pb.Report)

MAX_CALLS = 16384
_MESSAGE_BYTES = 2**20
# A message costs the gateway far more than a token does, so the worker pauses after each to fill the next.
# The pause is shorter than a model's step, so it delays only what would have followed at once.
_PAUSE_SECONDS = 0.004
_RESOURCE_EXHAUSTED = 8


class Outbox(Generic[_T]):
    """Sends all waiting items as one message. It needs no bound: a call has at most two items in it."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[_T, asyncio.Future[None]]] = deque()
        self._filled = asyncio.Event()

    def put(self, item: _T) -> asyncio.Future[None]:
        """The future is done once the item is on its way. Cancelling it takes the item back."""
        taken = asyncio.get_running_loop().create_future()
        self._waiting.append((item, taken))
        self._filled.set()
        return taken

    async def run(self, write: Callable[[list[_T]], Awaitable[None]], pause_seconds: float = 0) -> None:
        while True:
            await self._filled.wait()
            items: list[_T] = []
            size = 0
            while self._waiting and size < _MESSAGE_BYTES:
                item, taken = self._waiting.popleft()
                if not taken.cancelled():
                    taken.set_result(None)
                    items.append(item)
                    size += item.ByteSize()
            if not self._waiting:
                self._filled.clear()
            if items:
                await write(items)
            if pause_seconds and size < _MESSAGE_BYTES:
                await asyncio.sleep(pause_seconds)


Send = Callable[[pb.GenerateResponse], asyncio.Future[None]]


async def serve_exchange(
    messages: AsyncIterable[pb.Orders],
    write: Callable[[pb.Reports], Awaitable[None]],
    generate: Callable[[pb.GenerateRequest, Send], Awaitable[tuple[int, str]]],
    is_draining: Callable[[], bool] = lambda: False,
) -> None:
    """`generate` runs one call and returns its status code and reason. Calls end with the stream of orders."""
    outbox = Outbox[pb.Report]()
    calls: dict[int, asyncio.Task[None]] = {}

    async def answer(call: int, request: pb.GenerateRequest) -> None:
        code, details = await generate(
            request, lambda response: outbox.put(pb.Report(call=call, response=response))
        )
        await outbox.put(pb.Report(call=call, code=code, details=details, draining=is_draining()))
        del calls[call]

    async def listen() -> None:
        async with asyncio.TaskGroup() as group:
            async for message in messages:
                for order in message.orders:
                    if running := calls.pop(order.call, None):
                        running.cancel()
                    elif order.HasField("request") and len(calls) >= MAX_CALLS:
                        full = f"a stream holds at most {MAX_CALLS} calls"
                        await outbox.put(pb.Report(call=order.call, code=_RESOURCE_EXHAUSTED, details=full))
                    elif order.HasField("request"):
                        calls[order.call] = group.create_task(answer(order.call, order.request))
            for task in calls.values():
                task.cancel()

    await race(listen(), outbox.run(lambda reports: write(pb.Reports(reports=reports)), _PAUSE_SECONDS))
