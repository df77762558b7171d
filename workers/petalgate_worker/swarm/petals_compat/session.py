"""One sequence's cache on a stock server, which lasts as long as its stream."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import torch
from hivemind.proto import runtime_pb2
from hivemind.utils.serializer import MSGPackSerializer

from petalgate_worker.swarm.p2p.framing import ProtocolError
from petalgate_worker.swarm.petals_compat.stream import ProtobufStream, decode_states, encode_states

_MIN_SPARE_TOKENS = 256
_LINGER_SECONDS = 1
# No deep prompts, and no reordering of beams.
_UNUSED = (runtime_pb2.Tensor(size=[0], dtype="float32"), runtime_pb2.Tensor(size=[0], dtype="int64"))


def session_tokens(length: int, limit: int) -> int:
    """The `max_length` to ask for. A server reserves all of it, and `limit` is often the whole context length.

    A sequence that outgrows its session is replayed in one twice as long, so all its replays together
    cost less than two prefills of its final length.
    """
    return min(length + max(length, _MIN_SPARE_TOKENS), limit)


class RemoteSession:
    """An `rpc_inference` call, opened at its first step. It owns the stream, and the event loop calls it."""

    def __init__(
        self, connect: Callable[[], Awaitable[ProtobufStream]], uids: Sequence[str], tokens: int
    ) -> None:
        self.tokens = tokens
        # The server counts its cache in tokens of one block.
        self.cost = tokens * len(uids)
        # In tokens, counted when a step is queued and not when it ends.
        self.length = 0
        self.answered = False
        self._connect = connect
        self._uid = " ".join(uids)
        self._stream: ProtobufStream | None = None
        self._closed = False
        self._lock = asyncio.Lock()

    async def step(self, states: torch.Tensor) -> torch.Tensor | None:
        """None if the session was closed first. Steps run in the order of the calls, and a failure is final."""
        async with self._lock:
            if self._closed:
                return None
            try:
                return await self._exchange(states)
            except BaseException:
                self.abort()
                raise

    def close(self) -> None:
        if self._stream and not self._closed:
            self._stream.finish(runtime_pb2.ExpertRequest(), _LINGER_SECONDS)
        self._closed = True

    def abort(self) -> None:
        self._closed = True
        if self._stream:
            self._stream.abort()

    async def _exchange(self, states: torch.Tensor) -> torch.Tensor | None:
        request = runtime_pb2.ExpertRequest(uid=self._uid, tensors=[encode_states(states[None]), *_UNUSED])
        if self._stream is None:
            self._stream = await self._connect()
            if self._closed:
                self._stream.abort()
                return None
            request.metadata = MSGPackSerializer.dumps({"max_length": self.tokens, "alloc_timeout": 0})
        await self._stream.send(request)
        response = await self._stream.receive(runtime_pb2.ExpertResponse, 4 * states.numel())
        if not response.tensors:
            raise ProtocolError("its answer holds no states")
        output = decode_states(response.tensors[0], states.shape[1], len(states))
        if output.shape[:2] != (1, len(states)):
            raise ProtocolError("its answer does not match the step")
        self.answered = True
        return output[0]
