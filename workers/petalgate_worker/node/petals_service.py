"""What a node answers to stock Petals clients: `rpc_info` and `rpc_inference`. It refuses all training calls."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

import torch
from hivemind.proto import runtime_pb2
from hivemind.utils.serializer import MSGPackSerializer
from hivemind.utils.tensor_descr import BatchTensorDescriptor

from petalgate_worker.model.runner import ModelRunner
from petalgate_worker.node.petals_session import PetalsSession
from petalgate_worker.node.step_queue import StepQueue
from petalgate_worker.swarm.naming import SERVER_VERSION, block_uids
from petalgate_worker.swarm.p2p.framing import ProtocolError
from petalgate_worker.swarm.petals_compat import stream as petals_stream
from petalgate_worker.swarm.petals_compat.stream import ProtobufStream, RemoteError, handler_name

_log = logging.getLogger(__name__)

MAX_SESSIONS = 256
# Petals' default for --step_timeout.
_IDLE_SECONDS = 300
_LINGER_SECONDS = 2
_NO_TRAINING = (
    "this Petalgate node serves inference sessions only, as in generate(); "
    "forward and backward passes, deep prompts and adapters need a stock Petals server"
)


class PetalsService:
    """Serves Petals' protocol for one span, on the event loop. It owns a task for each client's session."""

    def __init__(
        self,
        runner: ModelRunner,
        queue: StepQueue,
        prefix: str,
        max_tokens: int,
        draining: Callable[[], bool],
    ) -> None:
        self._draining = draining
        self._runner = runner
        self._queue = queue
        self._uids = block_uids(prefix, runner.span)
        self._max_tokens = min(max_tokens, runner.capacity_tokens)
        self._sessions: set[asyncio.Task[Any]] = set()

    @contextlib.asynccontextmanager
    async def registered(self, p2p: Any) -> AsyncIterator[None]:
        calls = {
            "rpc_info": (self._info, runtime_pb2.ExpertUID),
            "rpc_forward": (_refuse_call, runtime_pb2.ExpertRequest),
            "rpc_backward": (_refuse_call, runtime_pb2.ExpertRequest),
        }
        streams = {
            "rpc_inference": self._serve_session,
            "rpc_forward_stream": _refuse_stream,
            "rpc_backward_stream": _refuse_stream,
        }
        for method, (call, request_type) in calls.items():
            await p2p.add_protobuf_handler(handler_name(method), call, request_type)
        for method, serve in streams.items():
            await p2p.add_binary_stream_handler(handler_name(method), serve)
        yield
        # After an error the process ends, and p2pd may already have.
        for method in calls:
            await p2p.remove_protobuf_handler(handler_name(method))
        for method in streams:
            await p2p.remove_binary_stream_handler(handler_name(method))
        for task in self._sessions:
            task.cancel()

    async def _info(self, request: Any, context: Any) -> Any:
        states = BatchTensorDescriptor(1, self._runner.hidden_size, dtype=self._runner.placement.dtype)
        info = {
            "version": SERVER_VERSION,
            "dht_client_mode": False,
            "cache_tokens_available": self._runner.free_tokens * len(self._uids),
            "inference_schema": ((states, states, BatchTensorDescriptor((), dtype=torch.int64)), {}),
            # Without these a client that trains would fail before it could hear why.
            "forward_schema": ((states,), {}),
            "outputs_schema": (states,),
            "keyword_names": (),
        }
        return runtime_pb2.ExpertInfo(serialized_info=MSGPackSerializer.dumps(info))

    async def _serve_session(
        self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        stream = ProtobufStream(reader, writer)
        task = asyncio.create_task(self._run_session(stream))
        self._sessions.add(task)
        try:
            await task
        except ProtocolError as error:
            _log.warning("refused stock client %s: %s", info.peer_id, error)
            await stream.refuse(str(error), _LINGER_SECONDS)
        except (OSError, RemoteError, asyncio.CancelledError) as error:
            _log.debug("the session of stock client %s has ended: %r", info.peer_id, error)
        finally:
            self._sessions.remove(task)
            stream.abort()

    async def _run_session(self, stream: ProtobufStream) -> None:
        if self._draining():
            raise ProtocolError("the node is leaving")
        if len(self._sessions) > MAX_SESSIONS:
            raise ProtocolError(f"the node already serves {MAX_SESSIONS} stock sessions")
        session = None
        try:
            while (request := await self._receive(stream)).tensors:
                metadata, states, hypo_ids = self._parse(request)
                session = session or self._admit(request.uid, metadata.get("max_length"), len(states))
                output = petals_stream.encode_states(await session.step(states, hypo_ids))
                async with asyncio.timeout(_IDLE_SECONDS):
                    await stream.send(runtime_pb2.ExpertResponse(tensors=[output]))
        finally:
            if session:
                session.close()

    async def _receive(self, stream: ProtobufStream) -> Any:
        try:
            async with asyncio.timeout(_IDLE_SECONDS):
                max_bytes = self._max_tokens * self._runner.hidden_size * 4
                return await stream.receive(runtime_pb2.ExpertRequest, max_bytes)
        except TimeoutError as error:
            raise ProtocolError(f"the session was idle for {_IDLE_SECONDS} s") from error

    def _parse(self, request: Any) -> tuple[dict[str, Any], torch.Tensor, list[int]]:
        try:
            metadata = dict(MSGPackSerializer.loads(request.metadata)) if request.metadata else {}
        except Exception as error:
            raise ProtocolError("a step's metadata is malformed") from error
        if len(request.tensors) != 3:
            raise ProtocolError("a step holds three tensors: states, prompts and hypo_ids")
        states, prompts, hypo_ids = request.tensors
        if 0 not in prompts.size or metadata.get("active_adapter"):
            raise ProtocolError(_NO_TRAINING)
        if "start_from_position" in metadata:
            raise ProtocolError("start_from_position is not supported; use a client of Petals 2.2.0")
        if hypo_ids.dtype != "int64" or len(hypo_ids.size) != 1 or hypo_ids.size[0] > self._max_tokens:
            raise ProtocolError("hypo_ids must be a vector of int64, as long as the batch")
        hidden = petals_stream.decode_states(states, self._runner.hidden_size, self._max_tokens)
        return metadata, hidden, petals_stream.decode_tensor(hypo_ids).tolist() if hypo_ids.size[0] else []

    def _admit(self, uid: str, max_length: object, batch_size: int) -> PetalsSession:
        uids, served = uid.split(" "), self._runner.span
        first = self._uids.index(uids[0]) if uids[0] in self._uids else 0
        if uids != self._uids[first : first + len(uids)]:
            raise ProtocolError(f"the node serves {self._uids[0]} to {self._uids[-1]}, not {uid[:200]!r}")
        if not isinstance(max_length, int) or max_length < 0:
            raise ProtocolError("a session needs max_length, a number of tokens")
        if not 0 < batch_size <= self._queue.max_step_tokens:
            raise ProtocolError(f"a batch holds 1 to {self._queue.max_step_tokens} sequences")
        if batch_size * max_length > self._runner.free_tokens:
            raise ProtocolError(
                f"no room for {batch_size} x {max_length} tokens: "
                f"{self._runner.free_tokens} of the node's {self._runner.capacity_tokens} are free"
            )
        return PetalsSession(self._queue, served[first : first + len(uids)], batch_size, max_length)


async def _refuse_call(request: Any, context: Any) -> NoReturn:
    raise NotImplementedError(_NO_TRAINING)


async def _refuse_stream(info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    stream = ProtobufStream(reader, writer)
    await stream.refuse(_NO_TRAINING, _LINGER_SECONDS)
    stream.abort()
