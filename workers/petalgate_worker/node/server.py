"""A node's end of the workers' streams: the handshake, the checks on each step, and heartbeats."""

import asyncio
import logging
import math
from collections.abc import Mapping
from typing import Any

from petalgate_common.async_tasks import race
from petalgate_common.process import supervised_pid
from petalgate_common.version import VERSION
from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.model.kernels.checks import KERNELS
from petalgate_worker.model.rows import Row
from petalgate_worker.model.runner import ModelRunner, StepInput, StepResult
from petalgate_worker.node.step_queue import QueuedStep, StepQueue
from petalgate_worker.swarm.naming import PROTOCOL_VERSION
from petalgate_worker.swarm.p2p import framing
from petalgate_worker.swarm.p2p.framing import MAX_STEPS_IN_FLIGHT, FrameStream, ProtocolError
from petalgate_worker.swarm.p2p.membership import Membership

_log = logging.getLogger(__name__)

MAX_STREAMS = 256
_HEARTBEAT_SECONDS = 0.25
_SILENCE_SECONDS = 10
# These bound the memory that peers without the cluster secret can take.
_MAX_HELLO_BYTES = 1024
_MAX_BEFORE_HELLO = 64


class NodeServer:
    """Serves `node.proto` for one span, on the event loop. It owns the streams, and frees their sequences."""

    def __init__(
        self,
        runner: ModelRunner,
        queue: StepQueue,
        fingerprint: str,
        shards: Mapping[str, str],
        membership: Membership,
    ) -> None:
        self.speed = 0.0
        self.draining = False
        self._runner = runner
        self._queue = queue
        self._fingerprint = fingerprint
        self._shards = shards
        self._membership = membership
        self._streams: dict[int, FrameStream] = {}
        # Oldest first.
        self._before_hello: dict[int, FrameStream] = {}

    async def serve_stream(
        self, info: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        owner = self._queue.new_owner()
        stream = self._before_hello[owner] = FrameStream(reader, writer, _SILENCE_SECONDS)
        if len(self._before_hello) > _MAX_BEFORE_HELLO:
            # A worker says hello at once, so idle streams cannot keep it out.
            self._before_hello.pop(next(iter(self._before_hello))).abort()
        try:
            await race(self._serve_worker(owner, stream, info.peer_id), stream.watchdog.watch())
        except ProtocolError as error:
            if self._membership.admits(info.peer_id):
                _log.warning("refused worker %s: %s", info.peer_id, error)
            else:
                self._membership.report(info.peer_id, str(error))
            stream.send(pb.Frame(refusal=str(error)))
        except OSError as error:
            level = logging.INFO if owner in self._streams else logging.DEBUG
            _log.log(level, "worker %s has gone: %s", info.peer_id, error)
        finally:
            self._before_hello.pop(owner, None)
            if self._streams.pop(owner, None):
                self._queue.release_owner(owner)
            stream.close()

    def close(self) -> None:
        for stream in (*self._streams.values(), *self._before_hello.values()):
            stream.close()

    async def _serve_worker(self, owner: int, stream: FrameStream, worker: Any) -> None:
        hello = (await stream.receive(_MAX_HELLO_BYTES))[0].hello
        if mismatch := self._membership.check("hello", worker, hello.proof):
            raise ProtocolError(mismatch.explain("the node", "the worker"))
        if hello.version != PROTOCOL_VERSION:
            raise ProtocolError(f"the node speaks protocol {PROTOCOL_VERSION} and the worker {hello.version}")
        if hello.fingerprint != self._fingerprint:
            raise ProtocolError("the node holds another model under the same name")
        if len(self._streams) >= MAX_STREAMS:
            raise ProtocolError(f"the node already serves {MAX_STREAMS} workers")
        self._before_hello.pop(owner, None)
        self._streams[owner] = stream
        stream.max_states_bytes = self._queue.max_step_tokens * self._runner.hidden_size * 4
        welcome = pb.Welcome(
            first_block=self._runner.span.start,
            end_block=self._runner.span.stop,
            shards=self._shards,
            kv_capacity_tokens=self._runner.capacity_tokens,
            max_step_tokens=self._queue.max_step_tokens,
            pid=supervised_pid(),
            status=self._status(owner),
            proof=self._membership.prove("hello", worker),
            device=str(self._runner.placement),
            kernels=KERNELS.in_use,
            kernels_left_out=KERNELS.left_out,
            version=VERSION,
        )
        stream.send(pb.Frame(welcome=welcome))
        await race(self._receive_frames(owner, stream), self._send_heartbeats(owner, stream))

    async def _send_heartbeats(self, owner: int, stream: FrameStream) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            stream.send(pb.Frame(status=self._status(owner)))

    def _status(self, owner: int) -> pb.Status:
        active, used_tokens = self._runner.occupancy
        return pb.Status(
            active=active.total(),
            yours=active[owner],
            kv_used_tokens=used_tokens,
            speed=self.speed,
            draining=self.draining,
        )

    async def _receive_frames(self, owner: int, stream: FrameStream) -> None:
        in_flight: set[int] = set()
        while True:
            frame, states = await stream.receive()
            match frame.WhichOneof("kind"):
                case "step":
                    self._enqueue(owner, stream, frame.step, states, in_flight)
                case "release":
                    self._queue.release(owner, list(frame.release.sequences), list(frame.release.parked))
                    if frame.release.shortened:
                        self._queue.shorten(owner, dict(frame.release.shortened))
                case "ping":
                    stream.send(frame)

    def _enqueue(
        self, owner: int, stream: FrameStream, step: pb.Step, states: bytearray, in_flight: set[int]
    ) -> None:
        if len(in_flight) >= MAX_STEPS_IN_FLIGHT or step.id in in_flight:
            raise ProtocolError(f"at most {MAX_STEPS_IN_FLIGHT} steps, with distinct ids, may be in flight")
        span, rows = parse_step(step, self._runner.span, self._queue.max_step_tokens)
        tokens = sum(row.length for row in rows)
        hidden = framing.decode_states(states, step.dtype, tokens, self._runner.hidden_size)

        def done(result: StepResult) -> None:
            in_flight.remove(step.id)
            reply = pb.Result(id=step.id, dtype=framing.dtype_code(result.hidden))
            for outcome, cached in result.answers:
                reply.answers.add(outcome=pb.Outcome.ValueType(outcome), cached=cached)
            stream.send(pb.Frame(result=reply), result.hidden)

        def failed(error: Exception) -> None:
            stream.send(pb.Frame(refusal=f"a step failed: {type(error).__name__}: {error}"))
            stream.close()

        in_flight.add(step.id)
        self._queue.put(QueuedStep(StepInput(owner, rows, hidden), span, done, failed))


def parse_step(step: pb.Step, served: range, max_tokens: int) -> tuple[range, list[Row]]:
    if not served.start <= step.first_block < step.end_block <= served.stop:
        raise ProtocolError(
            f"blocks {step.first_block}:{step.end_block} are not within {served.start}:{served.stop}"
        )
    if len(step.rows) > max_tokens or not 0 < sum(row.length for row in step.rows) <= max_tokens:
        raise ProtocolError(f"a step holds 1 to {max_tokens} tokens, the node's --max-step-tokens")
    rows = [_parse_row(row) for row in step.rows]
    if len({row.sequence for row in rows}) < len(rows):
        raise ProtocolError("a sequence has two rows in one step")
    if not all(row.length and row.outputs <= row.length and math.isfinite(row.arrived) for row in rows):
        raise ProtocolError("a row is empty, asks for more states than it has, or has no time of arrival")
    return range(step.first_block, step.end_block), rows


def _parse_row(row: pb.Row) -> Row:
    parent = row.parent if row.HasField("parent") else None
    return Row(row.sequence, row.start, row.length, row.outputs, parent, row.reserve, row.arrived)
