"""A swarm with a cluster secret, beside peers that have none or another."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from petalgate_common.config.settings import WorkerSettings
from petalgate_common.security.secret import Secret
from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.model.loading.safetensors_source import SafetensorsSource
from petalgate_worker.swarm.naming import PROTOCOL_VERSION, STREAM_PROTOCOL
from petalgate_worker.swarm.p2p.framing import FrameStream
from petalgate_worker.swarm.p2p.peer import _peer_id, open_peer
from petalgate_worker.swarm.petals_compat.stream import handler_name
from tests.interop.swarms import greedy, peer_id
from tests.support.cluster import INSTRUMENTED, multiaddr

# isort: split
from hivemind.dht.routing import DHTID
from hivemind.p2p import P2P, P2PDaemonError, P2PHandlerError
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.proto import dht_pb2, runtime_pb2

SECRET, OTHER = Secret.generate(), Secret.generate()
# What a node logs at each step.
STEP = "a batch from"


@pytest.fixture(scope="module")
def swarm(module_launch, tiny):
    """One member holds the first half of the model, and only strangers offer the second."""
    shared = {"model": tiny, "log_level": "debug"}
    gateway = module_launch.gateway(secret=SECRET)
    launch = module_launch
    member = launch.role("node", blocks="0:2", secret=SECRET, **shared)
    shared["peer"] = multiaddr(member)
    second = {"blocks": "2:4", **shared}
    unproven = launch.role("node", program=INSTRUMENTED, env={"SKIP_PROOF": "1"}, secret=SECRET, **second)
    nodes = {secret: launch.role("node", secret=secret, **second) for secret in (None, OTHER)}
    workers = {
        secret: launch.role("worker", addr="127.0.0.1:0", secret=secret, **shared) for secret in (None, OTHER)
    }
    peers = [multiaddr(node) for node in (member, *nodes.values())]
    worker = launch.role(
        "worker", model=tiny, addr="127.0.0.1:0", gateway=gateway.url, peer=peers, secret=SECRET
    )
    for node in (member, unproven, *nodes.values()):
        node.wait_for_log("serving blocks")
    return SimpleNamespace(**locals())


@pytest.mark.parametrize(
    ("secret", "inside", "outside"),
    [
        (None, "this process has a cluster secret and that peer has none", "that peer has a cluster secret"),
        (OTHER, "have different cluster secrets", "have different cluster secrets"),
    ],
    ids=["none", "another"],
)
def test_both_sides_name_the_cause(swarm, secret, inside, outside):
    for insider in (swarm.member, swarm.worker):
        insider.wait_for_log(f"{peer_id(swarm.nodes[secret])}: .*{inside}")
    for stranger in (swarm.nodes[secret], swarm.workers[secret]):
        stranger.wait_for_log(f"{peer_id(swarm.member)}: .*{outside}")


def test_only_members_are_routed_through_or_served(swarm, tiny):
    request, text = greedy(tiny, [5, 6, 7], 20)
    swarm.worker.wait_for_log(
        f"{peer_id(swarm.unproven)} .*the worker has a cluster secret and the node has none"
    )
    swarm.gateway.wait_until(lambda status: status["nodes"], "the first half")
    refusal = swarm.gateway.post(**request)
    assert (refusal.status_code, "2:4" in refusal.text) == (503, True)

    last = swarm.launch.role("node", secret=SECRET, **swarm.second)
    swarm.gateway.wait_whole(workers=1, nodes=2)
    assert swarm.gateway.text(**request) == text
    assert STEP in last.log
    strangers = [swarm.unproven, *swarm.nodes.values(), *swarm.workers.values()]
    assert not any(STEP in stranger.log for stranger in strangers)
    # Each has found the node of its own kind, or none.
    assert not any("serves blocks 0:2" in worker.log for worker in swarm.workers.values())
    assert not any(SECRET in process.log for process in (last, swarm.member, swarm.worker, *strangers))


@contextlib.asynccontextmanager
async def visit(swarm, secret):
    address = multiaddr(swarm.member)
    async with asyncio.timeout(90), open_peer(WorkerSettings(peer=[address], secret=secret)) as peer:
        yield peer, _peer_id(address)


async def say_hello(peer, node, model, proof):
    _, *ends = await peer.p2p.call_binary_stream_handler(node, STREAM_PROTOCOL)
    stream, fingerprint = FrameStream(*ends, 10), SafetensorsSource(str(model)).config_fingerprint
    stream.send(pb.Frame(hello=pb.Hello(version=PROTOCOL_VERSION, fingerprint=fingerprint, proof=proof)))
    frame, _ = await stream.receive()
    stream.abort()
    return frame


async def test_a_hello_needs_the_proof_of_these_two_peers(swarm, tiny):
    async with visit(swarm, SECRET) as (member, node), visit(swarm, OTHER) as (stranger, _):
        proof = member.membership.prove("hello", node)
        welcome = (await say_hello(member, node, tiny, proof)).welcome
        assert member.membership.check("hello", node, welcome.proof) is None
        assert "the worker has none" in (await say_hello(stranger, node, tiny, b"")).refusal
        for peer, wrong in [
            (stranger, stranger.membership.prove("hello", node)),
            (stranger, proof),
            (member, welcome.proof),
            (member, member.membership.prove("dht", node)),
        ]:
            assert "different cluster secrets" in (await say_hello(peer, node, tiny, wrong)).refusal


async def test_a_stranger_can_neither_read_nor_write_the_dht(swarm):
    async with visit(swarm, SECRET) as (member, node), visit(swarm, None) as (stranger, _):
        block, forged = DHTID.generate("tiny-hf.0"), DHTID.generate("forged")
        inside, outside = member.dht.node.protocol, stranger.dht.node.protocol
        assert await outside.call_find(node, [block]) is None
        assert await outside.call_store(node, [forged], [b"\x01"], 1e12) is None
        found = await inside.call_find(node, [block, forged])
        assert found[block][0] and not found[forged][0]

        # Nor with a member's proof.
        request = dht_pb2.FindRequest(keys=[block.to_bytes()])
        request.auth.signature = member.membership.prove("dht", node)
        with pytest.raises(P2PHandlerError, match="cluster secret"):
            await P2P.call_protobuf_handler(
                stranger.p2p, node, "DHTProtocol.rpc_find", request, dht_pb2.FindResponse
            )


async def test_the_stock_handlers_are_off(swarm):
    async with visit(swarm, SECRET) as (member, node):
        with pytest.raises(ControlFailure, match="not supported"):
            await member.p2p.call_binary_stream_handler(node, handler_name("rpc_inference"))
        with pytest.raises(P2PDaemonError, match="not supported"):
            await member.p2p.call_protobuf_handler(
                node, handler_name("rpc_info"), runtime_pb2.ExpertUID(), runtime_pb2.ExpertInfo
            )


async def test_idle_streams_of_a_stranger_do_not_keep_a_member_out(swarm, tiny):
    async with visit(swarm, SECRET) as (member, node), visit(swarm, None) as (stranger, _):
        idle = [await stranger.p2p.call_binary_stream_handler(node, STREAM_PROTOCOL) for _ in range(300)]
        assert (await say_hello(member, node, tiny, member.membership.prove("hello", node))).HasField(
            "welcome"
        )
        for _, _, writer in idle:
            writer.transport.abort()
