"""A worker's connection to one stock Petals server: a session per sequence, and a poll in place of heartbeats."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine, Sequence
from typing import Any

import torch
from hivemind.proto import runtime_pb2
from hivemind.utils.serializer import MSGPackSerializer

from petalgate_common.async_tasks import Watchdog, race
from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.engine.route import HopLostError
from petalgate_worker.model.rows import Answer, Outcome, Row
from petalgate_worker.model.runner import StepResult
from petalgate_worker.swarm.client.base_connection import Connection, RemoteHop
from petalgate_worker.swarm.p2p.framing import ProtocolError, finite_rows
from petalgate_worker.swarm.petals_compat import stream
from petalgate_worker.swarm.petals_compat.session import RemoteSession, session_tokens
from petalgate_worker.swarm.petals_compat.stream import ProtobufStream, RemoteError, handler_name, join_states

_SILENCE_SECONDS = 10
_POLL_SECONDS = 1
_FIRST_POLLS = 4
# The lower of Petals' two defaults for --max_batch_size.
_MAX_STEP_TOKENS = 2048
# What Petals assumes of a server that announces no speed, in blocks per second.
_DEFAULT_SPEED = 300
_INFERENCE = handler_name("rpc_inference")

_Reply = tuple[Outcome, torch.Tensor | None]


class PetalsConnection(Connection):
    """Runs each row of a step in its sequence's session, and infers `welcome` and `status` from the polls."""

    def __init__(self, p2p: Any, span: Any, uids: list[str], hidden_size: int, step_timeout: float) -> None:
        """`span` is the server's announcement, and `uids` are the whole model's."""
        if not span.start < span.end <= len(uids):
            raise ProtocolError("its announcement makes no sense")
        super().__init__(range(span.start, span.end), pb.Welcome(), hidden_size)
        self.status.speed = span.server_info.inference_rps or _DEFAULT_SPEED
        self._p2p = p2p
        self._server = span.peer_id
        self._uids = uids
        self._step_timeout = step_timeout
        self._max_session_tokens = 0
        # A route may come to one server twice, for different blocks.
        self._sessions: dict[tuple[range, int], RemoteSession] = {}
        self._last_step = asyncio.Event()
        self._last_step.set()
        self._watchdog = Watchdog(_SILENCE_SECONDS)

    def hop(self, span: range) -> "PetalsHop":
        return PetalsHop(self, span)

    @property
    def max_sequence_tokens(self) -> int:
        return min(self.welcome.kv_capacity_tokens, self._max_session_tokens)

    def has_room(self, tokens: int) -> bool:
        """For a session with the spare room that a sequence of this length would ask for."""
        return super().has_room(session_tokens(tokens, self.max_sequence_tokens))

    async def handshake(self) -> None:
        """Learns the server's limits. It also runs a step, since the handlers outlive a killed main process."""
        async with asyncio.timeout(_SILENCE_SECONDS):
            await self._ask_info()
            # Only a refusal tells its --inference_max_length.
            refusal = await self._try_session(2**62)
        if not isinstance(refusal, stream.SessionTooLongError):
            raise ProtocolError("it does not say how long a session may be")
        self._max_session_tokens = refusal.max_tokens
        try:
            async with asyncio.timeout(self._step_timeout):
                refusal = await self._try_session(1)
        except TimeoutError as error:
            raise ProtocolError(f"a trial step took more than {self._step_timeout:g} s") from error
        if refusal and not isinstance(refusal, stream.CacheFullError):
            raise ProtocolError(f"it says {str(refusal) or 'no reason'!r}")
        # The first answer of each of its handlers is slow, and would pass for distance.
        async with asyncio.timeout(_SILENCE_SECONDS):
            for _ in range(_FIRST_POLLS):
                await self._ask_info()

    async def run(self) -> None:
        try:
            await race(self._failure, self._poll(), self._watchdog.watch())
        finally:
            self.alive = False
            for session in self._sessions.values():
                session.abort()
            self._sessions.clear()

    async def step(self, span: range, rows: Sequence[Row], hidden: torch.Tensor) -> StepResult:
        if not self.alive:
            raise HopLostError
        started = time.monotonic()
        earlier, ended = self._last_step, asyncio.Event()
        self._last_step = ended
        try:
            inputs = hidden.split([row.length for row in rows])
            calls = [self._start_row(span, row, states) for row, states in zip(rows, inputs, strict=True)]
            replies = await asyncio.gather(*calls)
            await earlier.wait()
        finally:
            ended.set()
        answers, outputs = [], []
        for row, reply in zip(rows, replies, strict=True):
            if reply is None or not self.alive:
                raise HopLostError
            outcome, states = reply
            answers.append(Answer(outcome, 0 if states is None else row.start + row.length))
            if states is not None and row.outputs:
                outputs.append(states[row.length - row.outputs :])
        self.steps += 1
        self.step_times.add_since(started)
        try:
            return StepResult(answers, join_states(outputs) if outputs else hidden[:0])
        except ProtocolError as error:
            self._fail(error)
            raise HopLostError from error

    def release(self, span: range, sequences: Sequence[int]) -> None:
        for sequence in sequences:
            if session := self._sessions.pop((span, sequence), None):
                session.close()
        self.status.active = self.status.yours = len(self._sessions)

    def _start_row(self, span: range, row: Row, states: torch.Tensor) -> Coroutine[Any, Any, _Reply | None]:
        """Not a coroutine itself: the session must count this row before the sequence's next one comes."""
        session = self._sessions.get((span, row.sequence))
        if session is None and not row.start:
            length = max(row.reserve, row.length)
            tokens = session_tokens(length, min(max(row.limit, length), self.max_sequence_tokens))
            session = RemoteSession(self._connect, self._uids[span.start : span.stop], tokens)
            held = sum(other.cost for other in self._sessions.values())
            if held + session.cost > self.welcome.kv_capacity_tokens * len(self.blocks):
                return _refuse(Outcome.FULL)
            self._sessions[span, row.sequence] = session
            self.status.active = self.status.yours = len(self._sessions)
        if session is None or row.start != session.length or row.start + row.length > session.tokens:
            return _refuse(Outcome.MISS)
        session.length += row.length
        return self._run_row(session, states)

    async def _run_row(self, session: RemoteSession, states: torch.Tensor) -> _Reply | None:
        """None if the session is lost."""
        deadline = asyncio.timeout(self._step_timeout)
        try:
            async with deadline:
                output = await session.step(states)
        except ProtocolError as error:
            self._fail(error)
        except stream.CacheFullError:
            return Outcome.FULL, None
        except (stream.StreamEndedError, OSError) as error:
            if deadline.expired():
                self._fail(ProtocolError(f"it answers polls, but a step took {self._step_timeout:g} s"))
            elif session.answered:
                # A healthy server also ends sessions, at its --session_timeout. A poll tells which this is.
                await self._poll_at_once()
            else:
                self._fail(ConnectionError(f"a session would not open: {error!r}"))
        except RemoteError as error:
            self._fail(ProtocolError(f"it says {str(error)!r}"))
        else:
            if output is None:
                return Outcome.MISS, None
            return (Outcome.DONE, output) if finite_rows(output).all() else (Outcome.BROKEN, None)
        return None

    async def _connect(self) -> ProtobufStream:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                _, reader, writer = await self._p2p.call_binary_stream_handler(self._server, _INFERENCE)
        except Exception as error:
            raise ConnectionError(str(error) or "no answer") from error
        return ProtobufStream(reader, writer)

    async def _try_session(self, tokens: int) -> RemoteError | None:
        """Runs one harmless token. Gives the server's refusal, if it has one."""
        uids = self._uids[self.blocks.start : self.blocks.stop]
        with contextlib.closing(RemoteSession(self._connect, uids, tokens)) as session:
            try:
                output = await session.step(torch.ones(1, self._hidden_size))
            except RemoteError as error:
                return error
        if output is None or not finite_rows(output).all():
            raise ProtocolError("its states hold a NaN or an infinity")
        return None

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._ask_info()
            self._watchdog.feed()

    async def _poll_at_once(self) -> None:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                if self.alive:
                    await self._ask_info()
        except (OSError, ProtocolError) as error:
            self._fail(error)

    async def _ask_info(self) -> None:
        started = time.monotonic()
        # With a block named, a server that has moved to other blocks fails the call.
        request = runtime_pb2.ExpertUID(uid=self._uids[self.blocks.start])
        try:
            reply = await self._p2p.call_protobuf_handler(
                self._server, handler_name("rpc_info"), request, runtime_pb2.ExpertInfo
            )
        except Exception as error:
            raise ConnectionError(f"a poll failed: {str(error)[:200]!r}") from error
        self._round_trips.add_since(started)
        try:
            info = MSGPackSerializer.loads(reply.serialized_info)
            hidden_size = int(info["inference_schema"][0][0].size[-1])
            free = min(max(int(info["cache_tokens_available"]), 0) // len(self.blocks), 2**32)
        except Exception as error:
            raise ProtocolError("its rpc_info makes no sense") from error
        if hidden_size != self._hidden_size:
            raise ProtocolError(f"it holds another model under the same name (hidden size {hidden_size})")
        # The server reports only its free tokens, so the most that it has ever reported stands for its capacity.
        self.welcome.kv_capacity_tokens = max(self.welcome.kv_capacity_tokens, free)
        self.status.kv_used_tokens = self.welcome.kv_capacity_tokens - free


async def _refuse(outcome: Outcome) -> _Reply:
    return outcome, None


class PetalsHop(RemoteHop[PetalsConnection]):
    rewinds = False
    max_step_tokens = _MAX_STEP_TOKENS

    def release(self, sequences: Sequence[int], evictable: Sequence[int] = ()) -> None:
        self.connection.release(self.span, [*sequences, *evictable])
