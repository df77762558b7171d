"""A worker's end of its stream to one node."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from petalgate_common.async_tasks import Watchdog, race
from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.engine.route import HopLostError, mark_broken_rows
from petalgate_worker.model.rows import Answer, Outcome, Row
from petalgate_worker.model.runner import StepResult
from petalgate_worker.swarm.client.base_connection import Connection, RemoteHop
from petalgate_worker.swarm.p2p import framing
from petalgate_worker.swarm.p2p.framing import FrameStream, ProtocolError

SILENCE_SECONDS = 5
_PING_SECONDS = 1
# The scheduler never gives a sequence this id.
_PROBE_SEQUENCE = 0


class _PendingStep(NamedTuple):
    id: int
    rows: Sequence[Row]
    result: asyncio.Future[StepResult]


class NodeConnection(Connection):
    """Sends steps to one node, matches its results to them, and notices when the node hangs or misbehaves."""

    def __init__(
        self,
        stream: FrameStream,
        welcome: pb.Welcome,
        hidden_size: int,
        step_timeout: float,
        on_drain: Callable[[], None],
    ) -> None:
        super().__init__(range(welcome.first_block, welcome.end_block), welcome, hidden_size)
        self._stream = stream
        self._on_drain = on_drain
        self._ids = itertools.count()
        self._pending: deque[_PendingStep] = deque()
        self._in_flight = asyncio.Semaphore(framing.MAX_STEPS_IN_FLIGHT)
        # Held while a result is checked, so that no later step ends during a probe.
        self._checking = asyncio.Lock()
        self._progress = Watchdog(step_timeout)
        stream.max_states_bytes = welcome.max_step_tokens * hidden_size * 4

    def hop(self, span: range) -> "NodeHop":
        return NodeHop(self, span)

    async def run(self) -> None:
        silence = self._stream.watchdog.watch()
        try:
            await race(self._failure, self._receive_frames(), self._ping(), silence, self._watch_progress())
        finally:
            self.alive = False
            for sent in self._pending:
                if not sent.result.done():
                    sent.result.set_exception(HopLostError())

    async def step(self, span: range, rows: Sequence[Row], hidden: torch.Tensor) -> StepResult:
        started = time.monotonic()
        result = await self._exchange(span, rows, hidden)
        self.step_times.add_since(started)
        async with self._checking:
            if not self.alive:
                raise HopLostError
            return await self._check(span, rows, result)

    async def _check(self, span: range, rows: Sequence[Row], result: StepResult) -> StepResult:
        finite = framing.finite_rows(result.hidden)
        if finite.all():
            self.steps += 1
            return result
        # One request can overflow a 16-bit type; only a node that fails a harmless row too is at fault.
        probe_row = Row(_PROBE_SEQUENCE, 0, 1, 1)
        probe = await self._exchange(span, [probe_row], torch.ones(1, self._hidden_size))
        self.release([_PROBE_SEQUENCE])
        if not framing.finite_rows(probe.hidden).all():
            self._fail(ProtocolError("its states hold a NaN or an infinity"))
            raise HopLostError
        return mark_broken_rows(rows, result, finite.tolist())

    async def _exchange(self, span: range, rows: Sequence[Row], hidden: torch.Tensor) -> StepResult:
        async with self._in_flight:
            if not self.alive:
                raise HopLostError
            sent = _PendingStep(next(self._ids), rows, asyncio.get_running_loop().create_future())
            self._pending.append(sent)
            frame = pb.Frame()
            step = frame.step
            step.id, step.dtype = sent.id, framing.dtype_code(hidden)
            step.first_block, step.end_block = span.start, span.stop
            for sequence, start, length, outputs, parent, reserve, arrived, _ in rows:
                step.rows.add(
                    sequence=sequence,
                    start=start,
                    length=length,
                    outputs=outputs,
                    parent=parent,
                    reserve=reserve,
                    arrived=arrived,
                )
            self._stream.send(frame, hidden)
            return await sent.result

    def release(self, sequences: Sequence[int], evictable: Sequence[int] = ()) -> None:
        self._stream.send(pb.Frame(release=pb.Release(sequences=sequences, parked=evictable)))

    def shorten(self, lengths: Mapping[int, int]) -> None:
        self._stream.send(pb.Frame(release=pb.Release(shortened=lengths)))

    async def _receive_frames(self) -> None:
        while True:
            frame, states = await self._stream.receive()
            match frame.WhichOneof("kind"):
                case "result":
                    self._on_result(frame.result, states)
                case "status":
                    was_draining, self.status = self.status.draining, frame.status
                    if self.status.draining != was_draining:
                        self._on_drain()
                case "ping":
                    self._round_trips.add_since(frame.ping.sent)
                case "refusal":
                    raise ProtocolError(f"it says {frame.refusal[:500]!r}")

    def _on_result(self, result: pb.Result, states: bytearray) -> None:
        sent = self._pending[0] if self._pending else None
        if not sent or (result.id, len(result.answers)) != (sent.id, len(sent.rows)):
            raise ProtocolError("its answer does not match the step")
        try:
            answers = [Answer(Outcome(answer.outcome), answer.cached) for answer in result.answers]
        except ValueError as error:
            raise ProtocolError("its answer has an unknown outcome") from error
        rows = zip(sent.rows, answers, strict=True)
        tokens = sum(row.outputs for row, answer in rows if answer.outcome is Outcome.DONE)
        hidden = framing.decode_states(states, result.dtype, tokens, self._hidden_size)
        self._progress.feed()
        self._pending.popleft()
        if not sent.result.done():
            sent.result.set_result(StepResult(answers, hidden))

    async def _ping(self) -> None:
        for count in itertools.count():
            self._stream.send(pb.Frame(ping=pb.Ping(sent=time.monotonic())))
            if not self._pending:
                self._progress.feed()
            # Quickly at first, to learn the round trip.
            await asyncio.sleep(_PING_SECONDS if count > 4 else _PING_SECONDS / 20)

    async def _watch_progress(self) -> None:
        try:
            await self._progress.watch_while(lambda: self._pending)
        except TimeoutError as error:
            raise ProtocolError(f"it sends heartbeats, but its step has been {error}") from error


class NodeHop(RemoteHop[NodeConnection]):
    rewinds = True

    @property
    def max_step_tokens(self) -> int:
        return self.connection.welcome.max_step_tokens

    def release(self, sequences: Sequence[int], evictable: Sequence[int] = ()) -> None:
        self.connection.release(sequences, evictable)

    @property
    def capacity_tokens(self) -> int:
        return self.connection.welcome.kv_capacity_tokens

    def shorten(self, lengths: Mapping[int, int]) -> None:
        self.connection.shorten(lengths)
