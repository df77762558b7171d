"""A worker's use of one stock server: a session per sequence, and a poll in place of heartbeats."""

import asyncio
import contextlib
import re
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from hivemind.proto import runtime_pb2
from hivemind.utils.serializer import MSGPackSerializer

from petalgate_proto.tasks import Watchdog, nap, race
from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.engine.route import HopLostError
from petalgate_worker.model.rows import Answer, Outcome, Row
from petalgate_worker.model.runner import Result
from petalgate_worker.swarm.stock.session import Session, session_tokens
from petalgate_worker.swarm.stock.stream import RemoteError, Stream, handler_name, join_states
from petalgate_worker.swarm.timings import Timings
from petalgate_worker.swarm.wire import ProtocolError, finite_lines

_SILENCE_SECONDS = 10
_POLL_SECONDS = 1
_FIRST_POLLS = 4
# The lower of Petals' two defaults for --max_batch_size.
_MAX_STEP_TOKENS = 2048
# What Petals assumes of a server that announces no speed, in blocks per second.
_DEFAULT_SPEED = 300
# A server's errors reach us only as text.
_FULL = "Could not allocate"
_TOO_LONG = re.compile(r"Cannot allocate KV cache for \d+ tokens, max = (\d{1,18})")

_Reply = tuple[Outcome, torch.Tensor | None]


class StockLink:
    """Says of its server what a `Link` says of a node, as far as the server lets it be known."""

    def __init__(self, p2p: Any, span: Any, uids: list[str], hidden_size: int, step_timeout: float) -> None:
        """`span` is the server's announcement, and `uids` are the whole model's."""
        if not span.start < span.end <= len(uids):
            raise ProtocolError("its announcement makes no sense")
        self.blocks = range(span.start, span.end)
        self.welcome = pb.Welcome()
        self.status = pb.Status(speed=span.server_info.inference_rps or _DEFAULT_SPEED)
        self.alive = True
        self.steps = 0
        self.step_times = Timings()
        self._p2p = p2p
        self._server = span.peer_id
        self._uids = uids
        self._hidden_size = hidden_size
        self._step_timeout = step_timeout
        self._max_session_tokens = 0
        # A route may come to one server twice, for different blocks.
        self._sessions: dict[tuple[range, int], Session] = {}
        self._last_step = asyncio.Event()
        self._last_step.set()
        self._fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._poll_now = asyncio.Event()
        self._watchdog = Watchdog(_SILENCE_SECONDS)
        self._round_trips = Timings()

    @property
    def round_trip_seconds(self) -> float:
        return self._round_trips.least

    @property
    def longest_tokens(self) -> int:
        return min(self.welcome.kv_capacity_tokens, self._max_session_tokens)

    def has_room(self, tokens: int) -> bool:
        """For the session of a sequence this long, whose limit is not known."""
        wanted = session_tokens(tokens, self.longest_tokens)
        return wanted <= self.welcome.kv_capacity_tokens - self.status.kv_used_tokens

    async def greet(self) -> None:
        """Learns the server's limits, and that it computes: its handlers outlive a killed main process."""
        async with asyncio.timeout(_SILENCE_SECONDS):
            await self._ask_info()
            # Only a refusal tells its --inference_max_length.
            limit = _TOO_LONG.match(await self._try_session(2**62))
        if limit is None:
            raise ProtocolError("it does not say how long a session may be")
        self._max_session_tokens = int(limit[1])
        try:
            async with asyncio.timeout(self._step_timeout):
                refusal = await self._try_session(1)
        except TimeoutError as error:
            raise ProtocolError(f"a trial step took more than {self._step_timeout:g} s") from error
        if refusal and not refusal.startswith(_FULL):
            raise ProtocolError(f"it says {refusal!r}")
        # The first answer of each of its handlers is slow, and would pass for distance.
        async with asyncio.timeout(_SILENCE_SECONDS):
            for _ in range(_FIRST_POLLS):
                await self._ask_info()

    async def run(self) -> None:
        """Raises the reason for the link's end."""
        try:
            await race(self._fault, self._poll(), self._watchdog.watch())
        finally:
            self.alive = False
            for session in self._sessions.values():
                session.abort()
            self._sessions.clear()

    async def step(self, span: range, rows: Sequence[Row], hidden: torch.Tensor) -> Result:
        if not self.alive:
            raise HopLostError
        started = time.monotonic()
        earlier, ended = self._last_step, asyncio.Event()
        self._last_step = ended
        try:
            inputs = hidden.split([row.length for row in rows])
            calls = [self._place(span, row, states) for row, states in zip(rows, inputs, strict=True)]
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
            return Result(answers, join_states(outputs) if outputs else hidden[:0])
        except ProtocolError as error:
            self._fail(error)
            raise HopLostError from error

    def release(self, span: range, sequences: Sequence[int]) -> None:
        for sequence in sequences:
            if session := self._sessions.pop((span, sequence), None):
                session.close()
        self.status.active = self.status.yours = len(self._sessions)

    def _place(self, span: range, row: Row, states: torch.Tensor) -> Coroutine[Any, Any, _Reply | None]:
        """Decides at once, since the sequence's next row may be placed before this one has run."""
        session = self._sessions.get((span, row.sequence))
        if session is None and not row.start:
            length = max(row.reserve, row.length)
            tokens = session_tokens(length, min(max(row.limit, length), self.longest_tokens))
            session = Session(self._connect, self._uids[span.start : span.stop], tokens)
            held = sum(other.cost for other in self._sessions.values())
            if held + session.cost > self.welcome.kv_capacity_tokens * len(self.blocks):
                return _refuse(Outcome.FULL)
            self._sessions[span, row.sequence] = session
            self.status.active = self.status.yours = len(self._sessions)
        if session is None or row.start != session.length or row.start + row.length > session.tokens:
            return _refuse(Outcome.MISS)
        session.length += row.length
        return self._run_row(session, states)

    async def _run_row(self, session: Session, states: torch.Tensor) -> _Reply | None:
        """None if the session is lost."""
        deadline = asyncio.timeout(self._step_timeout)
        try:
            async with deadline:
                output = await session.step(states)
        except ProtocolError as error:
            self._fail(error)
        except (RemoteError, OSError) as error:
            said = str(error) if isinstance(error, RemoteError) else ""
            if said.startswith(_FULL):
                return Outcome.FULL, None
            if said:
                self._fail(ProtocolError(f"it says {said!r}"))
            elif deadline.expired():
                self._fail(ProtocolError(f"it answers polls, but a step took {self._step_timeout:g} s"))
            elif session.answered:
                # A sound server also ends sessions, at its --session_timeout. The poll tells which this is.
                self._poll_now.set()
            else:
                self._fail(ConnectionError(f"a session would not open: {error!r}"))
        else:
            if output is None:
                return Outcome.MISS, None
            return (Outcome.DONE, output) if finite_lines(output).all() else (Outcome.BROKEN, None)
        return None

    def _fail(self, reason: Exception) -> None:
        self.alive = False
        if not self._fault.done():
            self._fault.set_exception(reason)

    async def _connect(self) -> Stream:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                _, reader, writer = await self._p2p.call_binary_stream_handler(
                    self._server, handler_name("rpc_inference")
                )
        except Exception as error:
            raise ConnectionError(str(error) or "no answer") from error
        return Stream(reader, writer)

    async def _try_session(self, tokens: int) -> str:
        """Runs one harmless token. Gives the server's refusal, if it has one."""
        uids = self._uids[self.blocks.start : self.blocks.stop]
        with contextlib.closing(Session(self._connect, uids, tokens)) as session:
            try:
                output = await session.step(torch.ones(1, self._hidden_size))
            except RemoteError as error:
                return str(error) or "no reason"
        if output is None or not finite_lines(output).all():
            raise ProtocolError("its states hold a NaN or an infinity")
        return ""

    async def _poll(self) -> None:
        while True:
            await nap(self._poll_now, _POLL_SECONDS)
            await self._ask_info()
            self._watchdog.feed()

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
        # It tells only what is free, so its capacity is the most that has ever been.
        self.welcome.kv_capacity_tokens = max(self.welcome.kv_capacity_tokens, free)
        self.status.kv_used_tokens = self.welcome.kv_capacity_tokens - free


async def _refuse(outcome: Outcome) -> _Reply:
    return outcome, None


@dataclass(frozen=True)
class StockHop:
    """Some or all of a stock server's blocks, as a hop of a route."""

    link: StockLink
    span: range
    device = torch.device("cpu")
    rewinds = False
    draining = False
    max_step_tokens = _MAX_STEP_TOKENS

    @property
    def alive(self) -> bool:
        return self.link.alive

    async def step(self, rows: Sequence[Row], hidden: torch.Tensor) -> Result:
        return await self.link.step(self.span, rows, hidden)

    def release(self, sequences: Sequence[int], parked: Sequence[int] = ()) -> None:
        self.link.release(self.span, [*sequences, *parked])
