"""Odd and damaged messages into every parser of the swarm, with real blocks behind them.

FUZZ_EXAMPLES sets the length of a run. Each test also checks that some examples got past the parser.
"""

import asyncio
import contextlib
import os
import socket
import struct
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.engine.route import HopLostError
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.model.compute import ComputeThread
from petalgate_worker.model.device import Placement
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.model.rows import Outcome, Row
from petalgate_worker.model.runner import ModelRunner
from petalgate_worker.node.petals_service import PetalsService
from petalgate_worker.node.server import NodeServer
from petalgate_worker.node.step_queue import StepQueue
from petalgate_worker.swarm.client.connection import NodeConnection
from petalgate_worker.swarm.client.petals_connection import PetalsConnection
from petalgate_worker.swarm.naming import PROTOCOL_VERSION
from petalgate_worker.swarm.p2p.framing import FrameStream, ProtocolError
from petalgate_worker.swarm.p2p.membership import Membership
from petalgate_worker.swarm.p2p.peer import _is_address

# isort: split
from hivemind.compression import serialize_torch_tensor
from hivemind.p2p import PeerID
from hivemind.proto import runtime_pb2
from hivemind.utils.serializer import MSGPackSerializer
from hivemind.utils.tensor_descr import BatchTensorDescriptor

WIDTH = 64
PEER = SimpleNamespace(peer_id=PeerID(b"peer"))
ADDRESS = b"/ip4/127.0.0.1/tcp/1/p2p/QmYyQSo1c1Ym7orWxLYvCrM2EmxFTANf8wXmmE7DWjhx5N"
ODD_NUMBERS = [0, 1, 2, 3, 15, 16, 17, 64, 65, 2**16, 2**31 - 1, 2**31, 2**32 - 1]
ODD_VALUES = [*ODD_NUMBERS, -1, 2**64 - 1, 0.5, float("nan"), float("inf"), True, None, "", "x", b"", [], {}]


def fuzz(test):
    examples = int(os.environ.get("FUZZ_EXAMPLES", "300"))
    settings(max_examples=examples)(given(st.randoms(use_true_random=True).map(Dice))(test))()


class Dice:
    """Mostly gives what is right, so that one odd value meets a message that is otherwise sound."""

    def __init__(self, random):
        self.pick = random.choice
        self._random = random

    def __repr__(self):
        return repr(self._random)

    def odd(self, right, others=ODD_NUMBERS):
        return self.pick(others) if self._random.random() < 0.05 else right

    def damage(self, data):
        data = bytearray(data)
        while self._random.random() < 0.15:
            # Most of a message is states, and its structure is at the ends.
            at = self._random.randrange(min(len(data) + 1, self.pick([16, 64, 2**20])))
            at = self.pick([at, at, len(data) - at])
            size = self.pick([0, 1, 1, 1, 4])
            data[at : at + self.odd(size)] = self._random.randbytes(size)
        return bytes(data)

    def frame(self, frame, tokens=0):
        header = self.damage(frame.SerializeToString())
        states = self.odd(b"\x3c", [b"\xff", b"\x7f"]) * (min(tokens, 100) * WIDTH * 4)
        return self.damage(struct.pack("<II", len(header), len(states)) + header + states)

    def tensor(self, tensor):
        compression = self.odd(0, range(5)) if tensor.is_floating_point() and tensor.numel() else 0
        message = serialize_torch_tensor(tensor, compression)
        message.compression = self.odd(compression, range(7))
        message.dtype = self.odd(message.dtype, ["bfloat16", "float16", "float64", "int64", "bool", "nn", ""])
        message.size[:] = self.odd([self.odd(size) for size in tensor.shape], [[], [0], [1] * 70])
        return message

    def stock_message(self, message):
        data = self.damage(message.SerializeToString())
        return self.damage(struct.pack(">BQ", self.odd(0, [1, 2]), len(data)) + data)


@contextlib.asynccontextmanager
async def stream():
    """What it reads is fed by hand, so that a test knows when that has been dealt with."""
    near, far = socket.socketpair()
    with far:
        reader, (_, writer) = asyncio.StreamReader(), await asyncio.open_connection(sock=near)
        yield reader, writer
        writer.transport.abort()


@pytest.fixture(scope="module")
def node(tiny):
    architecture, placement = (
        Architecture(SafetensorsSource(str(tiny))),
        Placement(torch.device("cpu"), torch.float32),
    )
    blocks, compute = ModelRunner(architecture, range(1, 3), placement, 128 * 512), ComputeThread(None, 60)

    class Queue(StepQueue):
        def _run(self, batch):
            seen["failed"] += 1
            results = super()._run(batch)
            seen["failed"] -= 1
            seen.update(answer.outcome for result in results for answer in result.answers)
            return results

    async def converse(make_handler, messages):
        queue = Queue(blocks, compute, 32)
        running = asyncio.create_task(queue.run())
        async with asyncio.timeout(60), stream() as (reader, writer):
            serving = asyncio.create_task(make_handler(blocks, queue)(PEER, reader, writer))
            for message in messages:
                reader.feed_data(message)
                for _ in range(3):
                    await compute(int)
            reader.feed_eof()
            await serving
        await compute(int)
        assert running.cancel()
        assert not seen["failed"]
        assert blocks.occupancy == (Counter(), 0)

    seen = Counter()
    return SimpleNamespace(converse=lambda *args: asyncio.run(converse(*args)), seen=seen)


def test_a_node_reads_frames(node):
    def server(blocks, queue):
        return NodeServer(blocks, queue, "model", {}, Membership(None, PEER.peer_id)).serve_stream

    def step(dice, number):
        rows = [
            pb.Row(
                sequence=dice.odd(sequence),
                start=dice.odd(dice.pick([0, 0, 1, 5])),
                length=dice.odd(dice.pick([1, 2, 10])),
                outputs=dice.odd(dice.pick([0, 1])),
                parent=dice.odd(dice.pick([None, None, 0, 1])),
                reserve=dice.odd(0),
                arrived=dice.odd(number, [-1, 1e308, float("nan"), float("inf")]),
            )
            for sequence in dice.odd(dice.pick([[0], [1], [0, 1], [2, 1, 0]]), [[], range(40)])
        ]
        blocks = {"first_block": dice.odd(1), "end_block": dice.odd(3)}
        step = pb.Step(id=dice.odd(number), dtype=dice.odd(1, range(6)), rows=rows, **blocks)
        return dice.frame(pb.Frame(step=step), dice.odd(sum(row.length for row in rows)))

    def others(dice):
        release = pb.Release(sequences=[dice.odd(0)], parked=[dice.odd(1)])
        kinds = [{"release": release}, {"ping": {}}, {"welcome": {}}, {"hello": {}}, {}]
        return dice.frame(pb.Frame(**dice.pick(kinds)))

    @fuzz
    def _(dice):
        hello = pb.Frame(hello=pb.Hello(version=PROTOCOL_VERSION, fingerprint="model"))
        frames = [dice.pick([step(dice, number)] * 3 + [others(dice)]) for number in range(6)]
        node.converse(server, [dice.frame(hello), *frames])

    assert all(node.seen.pop(outcome, 0) for outcome in (Outcome.DONE, Outcome.MISS, Outcome.FULL))


def test_a_node_reads_a_stock_clients_steps(node):
    def service(blocks, queue):
        return PetalsService(blocks, queue, "tiny", 100, lambda: False)._serve_session

    def step(dice, batch):
        states = torch.ones(dice.odd(batch, range(4)), dice.pick([0, 1, 1, 3, 20]), WIDTH)
        beams = dice.pick([[], [dice.odd(dice.pick(range(batch)), [-1, 9]) for _ in range(batch)]])
        tensors = [*map(dice.tensor, [states, torch.empty(0), torch.tensor(beams, dtype=torch.int64)])]
        metadata = dice.odd({"max_length": dice.odd(40, ODD_VALUES)}, ODD_VALUES)
        request = runtime_pb2.ExpertRequest(
            uid=dice.odd("tiny.1 tiny.2", ["", " ", "tiny.2", "tiny.2 tiny.3", "tiny.1 tiny.1"]),
            tensors=dice.odd(tensors, [[], tensors[:1], tensors[::-1], tensors * 2]),
            metadata=dice.damage(MSGPackSerializer.dumps(metadata)),
        )
        return dice.stock_message(request)

    @fuzz
    def _(dice):
        batch = dice.pick([1, 2, 3])
        node.converse(service, [step(dice, batch) for _ in range(4)])

    assert node.seen.pop(Outcome.DONE, 0)


ROWS = [Row(1, 0, 2, 1, limit=8), Row(2, 0, 1, 1, limit=8)]


async def take_step(link, seen):
    """A step gives the states that it says it has, or the hop is lost for a reason that we expect."""
    running = asyncio.create_task(link.run())
    try:
        async with asyncio.timeout(60):
            answers, hidden = await link.step(range(1), ROWS, torch.ones(3, WIDTH))
    except HopLostError:
        seen["lost"] += 1
    else:
        seen["answered"] += 1
        assert hidden.shape == (sum(answer.outcome is Outcome.DONE for answer in answers), WIDTH)
        assert hidden.dtype in (torch.float32, torch.bfloat16, torch.float16) and hidden.isfinite().all()
    await asyncio.sleep(0)
    running.cancel()
    with contextlib.suppress(ProtocolError, OSError, asyncio.CancelledError):
        await running


def test_a_worker_reads_a_nodes_answers():
    async def converse(dice):
        answers = [pb.Answer(outcome=dice.odd(1, range(7)), cached=dice.odd(1)) for _ in ROWS]
        result = pb.Result(id=dice.odd(0), dtype=dice.odd(1, range(6)), answers=dice.odd(answers, [[]]))
        chatter = dice.pick([{"status": {"draining": True}}, {"ping": {"sent": float("nan")}}, {}])
        async with stream() as (reader, writer):
            link = NodeConnection(
                FrameStream(reader, writer, 60), pb.Welcome(max_step_tokens=32), WIDTH, 60, lambda: None
            )
            reader.feed_data(
                dice.frame(pb.Frame(**chatter)) + dice.frame(pb.Frame(result=result), dice.odd(2))
            )
            reader.feed_eof()
            await take_step(link, seen)

    seen = Counter()
    fuzz(lambda dice: asyncio.run(converse(dice)))
    assert seen["lost"] and seen["answered"]


def test_a_worker_reads_a_stock_servers_answers():
    async def converse(dice):
        async def answer_poll(*_):
            schema = ((BatchTensorDescriptor(1, dice.odd(WIDTH)),), {})
            info = {"inference_schema": schema, "cache_tokens_available": 100}
            info = dice.odd({key: dice.odd(value, ODD_VALUES) for key, value in info.items()}, ODD_VALUES)
            return runtime_pb2.ExpertInfo(serialized_info=dice.damage(MSGPackSerializer.dumps(info)))

        async def open_session(*_):
            reader, writer = await streams.enter_async_context(stream())
            tensors = [dice.tensor(torch.ones(1, next(lengths), WIDTH) * dice.odd(1, [float("nan")]))]
            reader.feed_data(dice.stock_message(runtime_pb2.ExpertResponse(tensors=dice.odd(tensors, [[]]))))
            reader.feed_eof()
            return None, reader, writer

        lengths = (row.length for row in ROWS)
        p2p = SimpleNamespace(call_protobuf_handler=answer_poll, call_binary_stream_handler=open_session)
        span = SimpleNamespace(start=0, end=1, peer_id=None, server_info=SimpleNamespace(inference_rps=None))
        link = PetalsConnection(p2p, span, ["tiny.0"], WIDTH, 60)
        link._max_session_tokens = 100
        async with contextlib.AsyncExitStack() as streams:
            with contextlib.suppress(ProtocolError):
                await link._ask_info()
                await take_step(link, seen)

    seen = Counter()
    fuzz(lambda dice: asyncio.run(converse(dice)))
    assert seen["lost"] and seen["answered"]


def test_a_peer_reads_addresses():
    seen = Counter()
    fuzz(lambda dice: seen.update([_is_address(dice.damage(ADDRESS).decode(errors="replace"))]))
    assert seen[True] and seen[False]
