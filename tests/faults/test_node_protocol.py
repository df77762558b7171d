"""A real node, spoken to frame by frame over libp2p."""

import asyncio
import contextlib
import struct

import pytest
import torch

from petalgate_common.config.settings import WorkerSettings
from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.model.rows import Outcome, Row
from petalgate_worker.swarm.client.connection import NodeConnection
from petalgate_worker.swarm.naming import PROTOCOL_VERSION, STREAM_PROTOCOL
from petalgate_worker.swarm.p2p.framing import FrameStream
from petalgate_worker.swarm.p2p.peer import _peer_id, open_peer
from tests.support import rpc
from tests.support.cluster import multiaddr
from tests.support.processes import free_port


@pytest.fixture(scope="module")
def node(module_launch, tiny):
    node = module_launch.role("node", model=tiny, blocks="1:3", kv_memory=64 * 512, max_step_tokens=100)
    node.wait_for_log("serving blocks")
    return node


@pytest.fixture
def connect(node, tiny):
    address = multiaddr(node)

    @contextlib.asynccontextmanager
    async def connect(version=PROTOCOL_VERSION, fingerprint=None):
        async with asyncio.timeout(60), open_peer(WorkerSettings(peer=[address])) as peer:
            _, reader, writer = await peer.p2p.call_binary_stream_handler(_peer_id(address), STREAM_PROTOCOL)
            stream = FrameStream(reader, writer, 10)
            stream.max_states_bytes = 2**20
            hello = pb.Hello(
                version=version, fingerprint=fingerprint or SafetensorsSource(str(tiny)).config_fingerprint
            )
            stream.send(pb.Frame(hello=hello))
            yield stream
            stream.abort()

    return connect


async def receive(stream, kind):
    while (frame := await stream.receive())[0].WhichOneof("kind") != kind:
        pass
    return frame


def send(stream, *rows, tokens=None, blocks=(1, 3)):
    rows = [pb.Row(**row) for row in rows]
    step = pb.Step(first_block=blocks[0], end_block=blocks[1], dtype=pb.DTYPE_BFLOAT16, rows=rows)
    stream.send(
        pb.Frame(step=step), torch.ones(tokens or sum(row.length for row in rows), 64, dtype=torch.bfloat16)
    )


async def test_each_row_gets_its_own_answer_and_sequences_end_with_their_stream(connect):
    async with connect() as stream:
        welcome = (await receive(stream, "welcome"))[0].welcome
        assert (welcome.first_block, welcome.end_block, welcome.kv_capacity_tokens) == (1, 3, 64)
        send(stream, {"sequence": 1, "length": 20})
        await receive(stream, "result")
        send(
            stream,
            {"sequence": 1, "start": 18, "length": 1, "outputs": 1},
            {"sequence": 2, "start": 17, "length": 2, "outputs": 2, "parent": 1},
            {"sequence": 3, "start": 4, "length": 1, "outputs": 1},
            {"sequence": 4, "length": 30, "outputs": 1},
        )
        frame, states = await receive(stream, "result")
        answers = [(pb.Outcome.Name(answer.outcome), answer.cached) for answer in frame.result.answers]
        assert answers == [
            ("OUTCOME_DONE", 19),
            ("OUTCOME_DONE", 19),
            ("OUTCOME_MISS", 0),
            ("OUTCOME_FULL", 0),
        ]
        assert len(states) == 3 * 64 * 4
    async with connect() as stream:
        while (await receive(stream, "status"))[0].status.kv_used_tokens:
            pass


def test_a_workers_state_describes_its_nodes(launch, tiny):
    node, address = launch.role("node", model=tiny, threads=1), f"127.0.0.1:{free_port()}"
    launch.role("worker", model=tiny, peer=multiaddr(node), addr=address, threads=1)
    with rpc.connect(address) as stub:
        rpc.wait_ready(stub)
        assert rpc.state(stub).nodes[0].step_seconds == 0
        rpc.collect(stub.Generate(rpc.request([5], 20)))
        [state] = rpc.state(stub).nodes
    assert (state.stock, state.address, state.step_seconds > 0) == (False, multiaddr(node), True)


async def test_a_step_at_the_limit_is_taken(connect):
    async with connect() as stream:
        step = pb.Step(first_block=1, end_block=3, dtype=pb.DTYPE_FLOAT32, rows=[pb.Row(length=100)])
        stream.send(pb.Frame(step=step), torch.ones(100, 64))
        # More than this node's cache holds, which is an answer and not a refusal.
        assert (await receive(stream, "result"))[0].result.answers[0].outcome == pb.OUTCOME_FULL


async def test_a_huge_step_is_cut_off_before_the_node_holds_it(connect, node):
    family, piece = node.family(), bytes(2**20)
    peak = before = sum(process.memory_info().rss for process in family)
    async with connect() as stream:
        await receive(stream, "welcome")
        stream._writer.write(struct.pack("<II", 0, 2**30))
        with pytest.raises((ConnectionError, RuntimeError)):
            for _ in range(2**10):
                stream._writer.write(piece)
                await stream._writer.drain()
                peak = max(peak, sum(process.memory_info().rss for process in family))
    assert peak - before < 64 * 2**20
    node.wait_for_log("1073741824 bytes of states are too large")


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (lambda stream: send(stream, {"length": 1}, blocks=(0, 2)), "not within 1:3"),
        (lambda stream: send(stream, {"length": 101}), "1 to 100 tokens, the node's --max-step-tokens"),
        (lambda stream: send(stream, *[{}] * 20_000, {"length": 1}), "1 to 100 tokens"),
        (lambda stream: send(stream, {"length": 2}, tokens=3), "not the states of 2 tokens"),
        (lambda stream: send(stream, {"length": 1}, {"length": 1}), "two rows"),
        (lambda stream: send(stream, {"length": 1, "outputs": 2}), "more states"),
        # These two send only the lengths: the refusal does not wait for the rest.
        (lambda stream: stream._writer.write(struct.pack("<II", 0, 100 * 64 * 4 + 1)), "the limit is 25600"),
        (lambda stream: stream._writer.write(struct.pack("<II", 2**20 + 1, 0)), "the limit is 1048576"),
        (lambda stream: stream._writer.write(struct.pack("<II", 1, 0) + b"\xff"), "malformed"),
    ],
)
async def test_a_bad_frame_is_refused_with_its_reason(connect, act, reason):
    async with connect() as stream:
        await receive(stream, "welcome")
        act(stream)
        assert reason in (await receive(stream, "refusal"))[0].refusal


@pytest.mark.parametrize(
    ("hello", "reason"),
    [
        ({"version": 99}, "protocol"),
        ({"fingerprint": "x"}, "another model"),
        ({"fingerprint": "x" * 1024}, "the limit is 1024"),
    ],
)
async def test_a_hello_that_does_not_fit_is_refused(connect, hello, reason):
    async with connect(**hello) as stream:
        assert reason in (await stream.receive())[0].refusal


async def test_a_probe_for_bad_values_keeps_the_order_of_steps(connect):
    async with connect() as stream:
        welcome = (await receive(stream, "welcome"))[0].welcome
        connection, ended = NodeConnection(stream, welcome, 64, 60, lambda: None), []
        running = asyncio.create_task(connection.run())

        async def step(sequence, value):
            result = await connection.step(range(1, 3), [Row(sequence, 0, 1, 1)], torch.full((1, 64), value))
            ended.append(result.answers[0].outcome)

        await asyncio.gather(step(1, float("nan")), step(2, 1.0))
        running.cancel()
    assert ended == [Outcome.BROKEN, Outcome.DONE]
