"""A worker's end of its stream to one node."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from petalgate_proto.tasks import Watchdog, race
from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.engine.route import HopLostError
from petalgate_worker.model.rows import Answer, Outcome, Row
from petalgate_worker.model.runner import Result
from petalgate_worker.swarm.timings import Timings
from petalgate_worker.swarm.wire import (
    MAX_STEPS_IN_FLIGHT,
    ProtocolError,
    Wire,
    decode_states,
    dtype_code,
    finite_lines,
)

SILENCE_SECONDS = 5
_PING_SECONDS = 1
# A sequence number that the scheduler never uses.
_PROBE = 0


class _Sent(NamedTuple):
    id: int
    rows: Sequence[Row]
    result: asyncio.Future[Result]


class Link:
    def __init__(
        self,
        wire: Wire,
        welcome: pb.Welcome,
        hidden_size: int,
        step_timeout: float,
        on_drain: Callable[[], None],
    ) -> None:
        self.welcome = welcome
        self.status = welcome.status
        self.blocks = range(welcome.first_block, welcome.end_block)
        self.alive = True
        self.steps = 0
        self.step_times = Timings()
        self._fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._wire = wire
        self._hidden_size = hidden_size
        self._on_drain = on_drain
        self._ids = itertools.count()
        self._sent: deque[_Sent] = deque()
        self._room = asyncio.Semaphore(MAX_STEPS_IN_FLIGHT)
        self._progress = Watchdog(step_timeout)
        self._round_trips = Timings()
        wire.max_states_bytes = welcome.max_step_tokens * hidden_size * 4

    @property
    def round_trip_seconds(self) -> float:
        """The least of the recent ones: the rest of a ping's time is other work, not distance."""
        return self._round_trips.least

    @property
    def longest_tokens(self) -> int:
        return self.welcome.kv_capacity_tokens

    def has_room(self, tokens: int) -> bool:
        return tokens <= self.welcome.kv_capacity_tokens - self.status.kv_used_tokens

    async def run(self) -> None:
        """Raises the reason for the link's end."""
        try:
            await race(
                self._fault, self._listen(), self._ping(), self._wire.watchdog.watch(), self._watch_progress()
            )
        finally:
            self.alive = False
            for sent in self._sent:
                if not sent.result.done():
                    sent.result.set_exception(HopLostError())

    async def step(self, span: range, rows: Sequence[Row], hidden: torch.Tensor) -> Result:
        started = time.monotonic()
        result = await self._exchange(span, rows, hidden)
        self.step_times.add_since(started)
        finite = finite_lines(result.hidden)
        if finite.all():
            self.steps += 1
            return result
        # One request can overflow a 16-bit type; only a node that fails a harmless row too is at fault.
        probe = await self._exchange(span, [Row(_PROBE, 0, 1, 1)], torch.ones(1, self._hidden_size))
        self.release([_PROBE])
        if not finite_lines(probe.hidden).all():
            self.alive = False
            if not self._fault.done():
                self._fault.set_exception(ProtocolError("its states hold a NaN or an infinity"))
            raise HopLostError
        answers, line = list(result.answers), 0
        kept: list[int] = []
        for index, row in enumerate(rows):
            if answers[index].outcome is Outcome.DONE:
                if finite[line : line + row.outputs].all():
                    kept += range(line, line + row.outputs)
                else:
                    answers[index] = Answer(Outcome.BROKEN, 0)
                line += row.outputs
        return Result(answers, result.hidden[kept])

    async def _exchange(self, span: range, rows: Sequence[Row], hidden: torch.Tensor) -> Result:
        async with self._room:
            if not self.alive:
                raise HopLostError
            sent = _Sent(next(self._ids), rows, asyncio.get_running_loop().create_future())
            self._sent.append(sent)
            frame = pb.Frame()
            step = frame.step
            step.id, step.first_block, step.end_block, step.dtype = (
                sent.id,
                span.start,
                span.stop,
                dtype_code(hidden),
            )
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
            self._wire.send(frame, hidden)
            return await sent.result

    def release(self, sequences: Sequence[int], parked: Sequence[int] = ()) -> None:
        self._wire.send(pb.Frame(release=pb.Release(sequences=sequences, parked=parked)))

    async def _listen(self) -> None:
        while True:
            frame, states = await self._wire.receive()
            match frame.WhichOneof("kind"):
                case "result":
                    self._accept(frame.result, states)
                case "status":
                    was_draining, self.status = self.status.draining, frame.status
                    if self.status.draining != was_draining:
                        self._on_drain()
                case "ping":
                    self._round_trips.add_since(frame.ping.sent)
                case "refusal":
                    raise ProtocolError(f"it says {frame.refusal[:500]!r}")

    def _accept(self, result: pb.Result, states: bytearray) -> None:
        if not self._sent or (result.id, len(result.answers)) != (self._sent[0].id, len(self._sent[0].rows)):
            raise ProtocolError("its answer does not match the step")
        try:
            answers = [Answer(Outcome(answer.outcome), answer.cached) for answer in result.answers]
        except ValueError as error:
            raise ProtocolError("its answer has an unknown outcome") from error
        rows = zip(self._sent[0].rows, answers, strict=True)
        tokens = sum(row.outputs for row, answer in rows if answer.outcome is Outcome.DONE)
        hidden = decode_states(states, result.dtype, tokens, self._hidden_size)
        self._progress.feed()
        waiter = self._sent.popleft().result
        if not waiter.done():
            waiter.set_result(Result(answers, hidden))

    async def _ping(self) -> None:
        for count in itertools.count():
            self._wire.send(pb.Frame(ping=pb.Ping(sent=time.monotonic())))
            if not self._sent:
                self._progress.feed()
            # Quickly at first, to learn the round trip.
            await asyncio.sleep(_PING_SECONDS if count > 4 else _PING_SECONDS / 20)

    async def _watch_progress(self) -> None:
        while True:
            try:
                await self._progress.watch()
            except TimeoutError as error:
                if self._sent:
                    raise ProtocolError(f"it sends heartbeats, but its step has been {error}") from error
                self._progress.feed()


@dataclass(frozen=True)
class NodeHop:
    """Some or all of a node's blocks, as a hop of a route."""

    link: Link
    span: range
    device = torch.device("cpu")
    rewinds = True

    @property
    def alive(self) -> bool:
        return self.link.alive

    @property
    def draining(self) -> bool:
        return self.link.status.draining

    @property
    def max_step_tokens(self) -> int:
        return self.link.welcome.max_step_tokens

    async def step(self, rows: Sequence[Row], hidden: torch.Tensor) -> Result:
        return await self.link.step(self.span, rows, hidden)

    def release(self, sequences: Sequence[int], parked: Sequence[int] = ()) -> None:
        self.link.release(sequences, parked)
