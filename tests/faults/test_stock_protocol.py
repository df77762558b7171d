"""A real node, spoken to message by message in Petals' protocol."""

import asyncio
import contextlib
import struct

import pytest
import torch

from petalgate_common.config.settings import WorkerSettings
from petalgate_worker.swarm.p2p.peer import _peer_id, open_peer
from petalgate_worker.swarm.petals_compat.stream import (
    ProtobufStream,
    RemoteError,
    decode_states,
    handler_name,
)
from tests.support.cluster import multiaddr

# isort: split
from hivemind.compression import serialize_torch_tensor
from hivemind.proto import runtime_pb2
from hivemind.utils.serializer import MSGPackSerializer


@pytest.fixture(scope="module")
def address(module_launch, tiny):
    limits = {"kv_memory": 64 * 512, "max_step_tokens": 8, "max_stock_step_tokens": 20}
    node = module_launch.role("node", model=tiny, blocks="1:3", **limits)
    node.wait_for_log("serving blocks")
    return multiaddr(node)


@pytest.fixture
async def connect(address):
    async with open_peer(WorkerSettings(peer=[address])) as peer:

        @contextlib.asynccontextmanager
        async def connect():
            _, *ends = await peer.p2p.call_binary_stream_handler(
                _peer_id(address), handler_name("rpc_inference")
            )
            stream = ProtobufStream(*ends)
            async with asyncio.timeout(60):
                yield stream
            stream.abort()

        yield connect


async def step(stream, shape=(1, 1, 64), uid="tiny-hf.1 tiny-hf.2", beams=(), compression="NONE", **metadata):
    states = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    others = [torch.empty(0), torch.tensor(beams, dtype=torch.int64)]
    packed = serialize_torch_tensor(states, runtime_pb2.CompressionType.Value(compression))
    await stream.send(
        runtime_pb2.ExpertRequest(
            uid=uid,
            tensors=[packed, *map(serialize_torch_tensor, others)],
            metadata=MSGPackSerializer.dumps({"max_length": 4, **metadata}),
        )
    )
    return await receive(stream)


async def receive(stream):
    return decode_states((await stream.receive(runtime_pb2.ExpertResponse, 2**20)).tensors[0], 64, 64)


async def test_a_session_holds_its_whole_length_until_its_stream_ends(connect):
    async with connect() as holder:
        assert (await step(holder, (1, 0, 64), max_length=64)).shape == (1, 0, 64)
        assert (await step(holder, (1, 20, 64))).shape == (1, 20, 64)
        async with connect() as second:
            with pytest.raises(RemoteError, match="0 of the node's 64 are free"):
                await step(second)
    async with asyncio.timeout(60):
        while True:
            with contextlib.suppress(RemoteError):
                async with connect() as third:
                    await step(third, (1, 0, 64), max_length=64)
                    return


@pytest.mark.parametrize("compression", ["FLOAT16", "MEANSTD_16BIT"])
async def test_compressed_states_are_read(connect, compression):
    async with connect() as plain, connect() as packed:
        torch.testing.assert_close(
            await step(packed, compression=compression), await step(plain), atol=0.05, rtol=0
        )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"uid": "tiny-hf.0"}, "serves tiny-hf.1 to tiny-hf.2"),
        ({"uid": "tiny-hf.2 tiny-hf.1"}, "serves tiny-hf.1 to tiny-hf.2"),
        ({"shape": (1, 1, 32)}, "states, of size 64"),
        ({"shape": (1, 21, 64)}, "at most 20 tokens"),
        ({"shape": (9, 1, 64)}, "1 to 8 sequences"),
        ({"shape": (1, 5, 64)}, "exceed max_length"),
        ({"max_length": None}, "needs max_length"),
        ({"compression": "UNIFORM_8BIT"}, "only NONE, FLOAT16"),
        ({"beams": [1]}, "hypo_ids"),
        ({"active_adapter": "lora"}, "inference sessions only"),
        ({"start_from_position": 0}, "start_from_position"),
    ],
)
async def test_a_bad_step_is_refused_with_its_reason(connect, options, reason):
    async with connect() as stream:
        with pytest.raises(RemoteError, match=reason):
            await step(stream, **options)


@pytest.mark.parametrize(("size", "reason"), [(2**40, "too large"), (1, "malformed")])
async def test_a_bad_message_is_refused_with_its_reason(connect, size, reason):
    async with connect() as stream:
        stream._writer.write(struct.pack(">BQB", 0, size, 255))
        with pytest.raises(RemoteError, match=reason):
            await receive(stream)
