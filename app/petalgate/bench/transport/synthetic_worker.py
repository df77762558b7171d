"""A worker with no model, run as a process of its own. It streams `max_tokens` equal tokens."""

import asyncio
import contextlib
import functools
import queue
import secrets
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import uvloop

from petalgate.bench.settings import MAX_STREAMS, MAX_TOKENS
from petalgate.bench.transport.token_schedule import MODEL, TOKEN_TEXT, TokenSchedule
from petalgate_common.rpc.channel_options import SERVER_OPTIONS
from petalgate_common.rpc.exchange import Send, serve_exchange
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_proto.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server

_STATE_SECONDS = 0.25
_DEFAULT_TOKENS = 16


def worker_command(address: str, schedule: TokenSchedule, io_mode: str = "async") -> list[str]:
    """It prints "listening on ADDRESS". Only the async server keeps to a rate."""
    arguments = [address, io_mode, str(schedule.tokens_per_second), str(schedule.tokens_per_write)]
    return [sys.executable, "-P", "-u", "-m", __name__, *arguments]


@functools.lru_cache(256)
def _response(tokens: int, *, last: bool) -> pb.GenerateResponse:
    finish = pb.FINISH_REASON_LENGTH if last else pb.FINISH_REASON_UNSPECIFIED
    delta = pb.Delta(token_ids=[1000] * tokens, text=TOKEN_TEXT * tokens, finish_reason=finish)
    return pb.GenerateResponse(deltas=[delta])


def _length(request: pb.GenerateRequest) -> int:
    return request.prompts[0].max_tokens or _DEFAULT_TOKENS


def _tokenized(request: pb.TokenizeRequest) -> pb.TokenizeResponse:
    return pb.TokenizeResponse(results=[pb.TokenIds(token_ids=[1000]) for _ in request.inputs])


class _Worker:
    def __init__(self, schedule: TokenSchedule) -> None:
        self.schedule = schedule
        self.state = pb.WorkerState(
            id=secrets.token_hex(6),
            model=MODEL,
            fingerprint=MODEL,
            phase=pb.PHASE_READY,
            window=2 * MAX_TOKENS,
            vocab_size=2**16,
            max_active=MAX_STREAMS,
        )

    def __getattr__(self, method: str) -> Any:
        """The calls that a benchmark never makes answer UNIMPLEMENTED."""
        return functools.partial(getattr(WorkerServicer, method), self)


class _AsyncWorker(_Worker):
    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        await context.write(pb.GenerateResponse())
        left = _length(request)
        async for size in self.schedule.writes(left):
            left -= size
            await context.write(_response(size, last=not left))

    async def Exchange(self, orders: AsyncIterator[pb.Orders], context: Any) -> None:
        await serve_exchange(orders, context.write, self._generate)

    async def _generate(self, request: pb.GenerateRequest, send: Send) -> tuple[int, str]:
        """As in a real worker, tokens that come while a message is on its way go out together."""
        sent = send(pb.GenerateResponse())
        left, waiting = _length(request), 0
        async for size in self.schedule.writes(left):
            left, waiting = left - size, waiting + size
            if sent.done() or not left:
                sent, waiting = send(_response(waiting, last=not left)), 0
        return 0, ""

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        return _tokenized(request)

    async def WatchState(self, request: pb.WatchStateRequest, context: Any) -> None:
        while True:
            await context.write(self.state)
            await asyncio.sleep(_STATE_SECONDS)


class _SyncWorker(_Worker):
    def Generate(self, request: pb.GenerateRequest, context: Any) -> Iterator[pb.GenerateResponse]:
        yield pb.GenerateResponse()
        left = _length(request)
        for size in self.schedule.sizes(left):
            left -= size
            yield _response(size, last=not left)

    def Exchange(self, messages: Iterator[pb.Orders], context: Any) -> Iterator[pb.Reports]:
        """Each message has the next response of every call."""
        orders: queue.SimpleQueue[pb.Order | None] = queue.SimpleQueue()

        def listen() -> None:
            with contextlib.suppress(grpc.RpcError):
                for order in (order for message in messages for order in message.orders):
                    orders.put(order)
            orders.put(None)

        threading.Thread(target=listen, daemon=True).start()
        calls: dict[int, Iterator[pb.GenerateResponse]] = {}
        while True:
            while not calls or not orders.empty():
                if (order := orders.get()) is None:
                    return
                if not calls.pop(order.call, None) and order.HasField("request"):
                    calls[order.call] = self.Generate(order.request, context)
            step = {call: next(responses, None) for call, responses in calls.items()}
            calls = {call: calls[call] for call in step if step[call] is not None}
            reports = [pb.Report(call=c, response=r, code=None if c in calls else 0) for c, r in step.items()]
            yield pb.Reports(reports=reports)

    def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        return _tokenized(request)

    def WatchState(self, request: pb.WatchStateRequest, context: Any) -> Iterator[pb.WorkerState]:
        while context.is_active():
            yield self.state
            time.sleep(_STATE_SECONDS)


def _bind(worker: Any, server: Any, address: str) -> str:
    add_WorkerServicer_to_server(worker, server)
    port = server.add_insecure_port(address)
    return address if address.startswith("unix:") else f"{address.rpartition(':')[0]}:{port}"


async def _serve(address: str, io_mode: str, tokens_per_second: str, tokens_per_write: str) -> None:
    schedule = TokenSchedule(float(tokens_per_second), int(tokens_per_write))
    if io_mode == "sync":
        # Threads start only as they are needed.
        sync_server = grpc.server(ThreadPoolExecutor(2 * MAX_STREAMS), options=SERVER_OPTIONS)
        bound = _bind(_SyncWorker(schedule), sync_server, address)
        sync_server.start()
    else:
        server = grpc.aio.server(options=SERVER_OPTIONS)
        bound = _bind(_AsyncWorker(schedule), server, address)
        await server.start()
    print("listening on", bound)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(*sys.argv[1:]))
