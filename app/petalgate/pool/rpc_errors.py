"""The gRPC boundary: a call to a worker ends in a result, a gateway error, or a lost worker."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import grpc

from petalgate.pool import errors
from petalgate.pool.exchange import DrainingRpcError
from petalgate.pool.worker_client import WorkerClient
from petalgate_proto.v1.worker_pb2 import PHASE_READY

_Code = grpc.StatusCode
_REFUSALS: dict[grpc.StatusCode, type[errors.GatewayError]] = {
    _Code.INVALID_ARGUMENT: errors.InvalidRequestError,
    _Code.OUT_OF_RANGE: errors.TooLongError,
    _Code.RESOURCE_EXHAUSTED: errors.OverloadedError,
    _Code.FAILED_PRECONDITION: errors.UnavailableError,
}


class WorkerLostError(Exception):
    def __init__(self, reason: str, *, crashed: bool) -> None:
        super().__init__(reason)
        self.crashed = crashed


@contextlib.contextmanager
def translate_errors(client: WorkerClient, call: Any) -> Iterator[None]:
    def lost(reason: str, *, draining: bool = False) -> WorkerLostError:
        client.mark_failing()
        was_ready = client.state is not None and client.state.phase == PHASE_READY
        return WorkerLostError(reason, crashed=was_ready and not draining)

    try:
        with client.track(call):
            yield
    except grpc.aio.AioRpcError as error:
        details = error.details() or error.code().name
        if error.code() in (_Code.UNAVAILABLE, _Code.CANCELLED):
            raise lost(details, draining=isinstance(error, DrainingRpcError)) from error
        raise _REFUSALS.get(error.code(), errors.GenerationFailedError)(details) from error
    except asyncio.CancelledError:
        # gRPC also raises this for a call that `WorkerClient.cancel_calls` cancelled.
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise lost("it went silent or lost its nodes") from None
