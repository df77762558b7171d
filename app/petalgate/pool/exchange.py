"""The gateway's end of the `Exchange` RPC."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

import grpc

from petalgate_common.async_tasks import race
from petalgate_common.rpc.exchange import Outbox
from petalgate_proto.v1 import worker_pb2 as pb

Listener = Callable[[pb.GenerateResponse], None]
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class DrainingRpcError(grpc.aio.AioRpcError):
    """A call failed on a worker that is shutting down."""


class ExchangeClient:
    """Runs all of the gateway's generations on one worker over one stream, which it owns, on the event loop."""

    def __init__(self, stub: Any) -> None:
        self._stream = stub.Exchange()
        self._outbox = Outbox[pb.Order]()
        self._numbers = itertools.count()
        self._calls: dict[int, tuple[Listener, asyncio.Future[None]]] = {}
        self._task = asyncio.create_task(self._run())

    @property
    def closed(self) -> bool:
        return self._task.done() or self._stream.done()

    def generate(self, request: pb.GenerateRequest, listener: Listener) -> asyncio.Future[None]:
        """The future ends as a `Generate` call would, and cancelling it cancels the call."""
        number, ended = next(self._numbers), asyncio.get_running_loop().create_future()
        self._calls[number] = listener, ended
        ordered = self._outbox.put(pb.Order(call=number, request=request))

        def forget(_: object) -> None:
            if self._calls.pop(number, None) and not ordered.cancel():
                self._outbox.put(pb.Order(call=number))

        ended.add_done_callback(forget)
        return ended

    def close(self) -> None:
        self._stream.cancel()

    async def _run(self) -> None:
        details = "it ended its stream"
        try:
            await race(self._listen(), self._send())
        except grpc.aio.AioRpcError as error:
            # Whatever its code, it is about the worker and not about any one request.
            details = error.details() or error.code().name
        finally:
            self._stream.cancel()
            for _, ended in self._calls.values():
                if not ended.done():
                    ended.set_exception(_rpc_error(grpc.StatusCode.UNAVAILABLE, details))

    async def _send(self) -> None:
        try:
            await self._outbox.run(lambda orders: self._stream.write(pb.Orders(orders=orders)))
        except (grpc.aio.AioRpcError, asyncio.InvalidStateError):
            # `_listen` still reads what has arrived, and then raises the stream's real status.
            await asyncio.Event().wait()

    async def _listen(self) -> None:
        async for message in self._stream:
            for report in message.reports:
                if (call := self._calls.get(report.call)) is None or call[1].done():
                    continue
                listener, ended = call
                if not report.HasField("code"):
                    try:
                        listener(report.response)
                    except Exception as error:
                        ended.set_exception(error)
                    continue
                del self._calls[report.call]
                if report.code:
                    code = _CODES.get(report.code, grpc.StatusCode.UNKNOWN)
                    ended.set_exception(_rpc_error(code, report.details, draining=report.draining))
                else:
                    ended.set_result(None)


def _rpc_error(code: grpc.StatusCode, details: str, *, draining: bool = False) -> grpc.aio.AioRpcError:
    kind = DrainingRpcError if draining else grpc.aio.AioRpcError
    return kind(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)
