"""A node's end of its streams: the hello, the checks on each step, and heartbeats."""

import asyncio
import logging
import math
from collections.abc import Mapping
from typing import Any

from petalgate_proto.process import supervised_pid
from petalgate_proto.tasks import race
from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import Job, ModelRunner, Result
from petalgate_worker.swarm.membership import Membership
from petalgate_worker.swarm.naming import PROTOCOL_VERSION
from petalgate_worker.swarm.step_queue import QueuedStep, StepQueue
from petalgate_worker.swarm.wire import MAX_STEPS_IN_FLIGHT, ProtocolError, Wire, decode_states, dtype_code

_log = logging.getLogger(__name__)

MAX_STREAMS = 256
_HEARTBEAT_SECONDS = 0.25
_SILENCE_SECONDS = 10
# All that a stranger can make the node hold.
_MAX_HELLO_BYTES = 1024
_MAX_UNGREETED = 64


class NodeServer:
    def __init__(
        self,
        blocks: ModelRunner,
        queue: StepQueue,
        fingerprint: str,
        shards: Mapping[str, str],
        membership: Membership,
    ) -> None:
        self.speed = 0.0
        self.draining = False
        self._blocks = blocks
        self._queue = queue
        self._fingerprint = fingerprint
        self._shards = shards
        self._membership = membership
        self._max_step_tokens = queue.max_step_tokens
        self._wires: dict[int, Wire] = {}
        # Oldest first.
        self._ungreeted: dict[int, Wire] = {}

    async def serve_stream(
        self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        owner = self._queue.new_owner()
        wire = self._ungreeted[owner] = Wire(reader, writer, _SILENCE_SECONDS)
        if len(self._ungreeted) > _MAX_UNGREETED:
            # A worker says hello at once, so idle streams cannot keep it out.
            self._ungreeted.pop(next(iter(self._ungreeted))).abort()
        try:
            await race(self._converse(owner, wire, info.peer_id), wire.watchdog.watch())
        except ProtocolError as error:
            if self._membership.admits(info.peer_id):
                _log.warning("refused worker %s: %s", info.peer_id, error)
            else:
                self._membership.report(info.peer_id, str(error))
            wire.send(pb.Frame(refusal=str(error)))
        except OSError as error:
            level = logging.INFO if owner in self._wires else logging.DEBUG
            _log.log(level, "worker %s has gone: %s", info.peer_id, error)
        finally:
            self._ungreeted.pop(owner, None)
            if self._wires.pop(owner, None):
                self._queue.forget(owner)
            wire.close()

    def close(self) -> None:
        for wire in (*self._wires.values(), *self._ungreeted.values()):
            wire.close()

    async def _converse(self, owner: int, wire: Wire, worker: Any) -> None:
        hello = (await wire.receive(_MAX_HELLO_BYTES))[0].hello
        if mismatch := self._membership.check("hello", worker, hello.proof):
            raise ProtocolError(mismatch.explain("the node", "the worker"))
        if hello.version != PROTOCOL_VERSION:
            raise ProtocolError(f"the node speaks protocol {PROTOCOL_VERSION} and the worker {hello.version}")
        if hello.fingerprint != self._fingerprint:
            raise ProtocolError("the node holds another model under the same name")
        if len(self._wires) >= MAX_STREAMS:
            raise ProtocolError(f"the node already serves {MAX_STREAMS} workers")
        self._ungreeted.pop(owner, None)
        self._wires[owner] = wire
        wire.max_states_bytes = self._max_step_tokens * self._blocks.hidden_size * 4
        welcome = pb.Welcome(
            first_block=self._blocks.span.start,
            end_block=self._blocks.span.stop,
            shards=self._shards,
            kv_capacity_tokens=self._blocks.capacity_tokens,
            max_step_tokens=self._max_step_tokens,
            pid=supervised_pid(),
            status=self._status(owner),
            proof=self._membership.prove("hello", worker),
        )
        wire.send(pb.Frame(welcome=welcome))
        await race(self._listen(owner, wire), self._beat(owner, wire))

    async def _beat(self, owner: int, wire: Wire) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            wire.send(pb.Frame(status=self._status(owner)))

    def _status(self, owner: int) -> pb.Status:
        active, used_tokens = self._blocks.occupancy
        return pb.Status(
            active=active.total(),
            yours=active[owner],
            kv_used_tokens=used_tokens,
            speed=self.speed,
            draining=self.draining,
        )

    async def _listen(self, owner: int, wire: Wire) -> None:
        in_flight: set[int] = set()
        while True:
            frame, states = await wire.receive()
            match frame.WhichOneof("kind"):
                case "step":
                    self._enqueue(owner, wire, frame.step, states, in_flight)
                case "release":
                    self._queue.release(owner, list(frame.release.sequences), list(frame.release.parked))
                case "ping":
                    wire.send(frame)

    def _enqueue(self, owner: int, wire: Wire, step: pb.Step, states: bytearray, in_flight: set[int]) -> None:
        if len(in_flight) >= MAX_STEPS_IN_FLIGHT or step.id in in_flight:
            raise ProtocolError(f"at most {MAX_STEPS_IN_FLIGHT} steps, with distinct ids, may be in flight")
        span, rows = parse_step(step, self._blocks.span, self._max_step_tokens)
        hidden = decode_states(states, step.dtype, sum(row.length for row in rows), self._blocks.hidden_size)

        def done(result: Result) -> None:
            in_flight.remove(step.id)
            answers = [
                pb.Answer(outcome=pb.Outcome.ValueType(a.outcome), cached=a.cached) for a in result.answers
            ]
            reply = pb.Result(id=step.id, dtype=dtype_code(result.hidden), answers=answers)
            wire.send(pb.Frame(result=reply), result.hidden)

        def failed(error: Exception) -> None:
            wire.send(pb.Frame(refusal=f"a step failed: {type(error).__name__}: {error}"))
            wire.close()

        in_flight.add(step.id)
        self._queue.put(QueuedStep(Job(owner, rows, hidden), span, done, failed))


def parse_step(step: pb.Step, served: range, max_tokens: int) -> tuple[range, list[Row]]:
    if not served.start <= step.first_block < step.end_block <= served.stop:
        raise ProtocolError(
            f"blocks {step.first_block}:{step.end_block} are not within {served.start}:{served.stop}"
        )
    if len(step.rows) > max_tokens or not 0 < sum(row.length for row in step.rows) <= max_tokens:
        raise ProtocolError(f"a step holds 1 to {max_tokens} tokens, the node's --max-step-tokens")
    rows = [
        Row(
            r.sequence,
            r.start,
            r.length,
            r.outputs,
            r.parent if r.HasField("parent") else None,
            r.reserve,
            r.arrived,
        )
        for r in step.rows
    ]
    if len({row.sequence for row in rows}) < len(rows):
        raise ProtocolError("a sequence has two rows in one step")
    if not all(row.length and row.outputs <= row.length and math.isfinite(row.arrived) for row in rows):
        raise ProtocolError("a row is empty, asks for more states than it has, or has no time of arrival")
    return range(step.first_block, step.end_block), rows
