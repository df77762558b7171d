"""The gRPC boundary: a call to a worker ends in a result, a gateway error, or a lost worker."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

import grpc

from petalgate.pool import errors
from petalgate.pool.member import Member
from petalgate_proto.transport import SHUTTING_DOWN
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
def calling(member: Member, call: Any) -> Iterator[None]:
    def lost(details: str = "it went silent or lost its nodes") -> WorkerLostError:
        member.doubt()
        serving = member.state is not None and member.state.phase == PHASE_READY
        return WorkerLostError(details, crashed=serving and details != SHUTTING_DOWN)

    try:
        with member.track(call):
            yield
    except grpc.aio.AioRpcError as error:
        details = error.details() or error.code().name
        if error.code() in (_Code.UNAVAILABLE, _Code.CANCELLED):
            raise lost(details) from error
        raise _REFUSALS.get(error.code(), errors.GenerationFailedError)(details) from error
    except asyncio.CancelledError:
        # gRPC reports a call that the member cancelled as if our task had been.
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise lost() from None
