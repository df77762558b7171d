"""One sequence's cache on a stock server, which lasts as long as its stream."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import torch
from hivemind.proto import runtime_pb2
from hivemind.utils.serializer import MSGPackSerializer

from petalgate_worker.swarm.stock.stream import Stream, decode_states, encode_states
from petalgate_worker.swarm.wire import ProtocolError

_MIN_SPARE_TOKENS = 256
_LINGER_SECONDS = 1
# No deep prompts, and no reordering of beams.
_UNUSED = (runtime_pb2.Tensor(size=[0], dtype="float32"), runtime_pb2.Tensor(size=[0], dtype="int64"))


def session_tokens(length: int, limit: int) -> int:
    """A server sets all of a session aside, so this is not the sequence's limit, which is often the whole window.

    A sequence that outgrows its session is replayed in one twice as long, so all its replays together
    cost less than two prefills of its final length.
    """
    return min(length + max(length, _MIN_SPARE_TOKENS), limit)


class Session:
    def __init__(self, connect: Callable[[], Awaitable[Stream]], uids: Sequence[str], tokens: int) -> None:
        self.tokens = tokens
        # The server counts its cache in tokens of one block.
        self.cost = tokens * len(uids)
        # Counted as steps are asked for, not as they end.
        self.length = 0
        self.answered = False
        self._connect = connect
        self._uid = " ".join(uids)
        self._stream: Stream | None = None
        self._closed = False
        self._turn = asyncio.Lock()

    async def step(self, states: torch.Tensor) -> torch.Tensor | None:
        """None if the session was closed first. Steps run in the order of the calls, and a failure is final."""
        async with self._turn:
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
