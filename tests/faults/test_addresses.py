"""Ports, announced addresses and the folder of peers, on real daemons."""

import asyncio
import contextlib
import os
import shutil
import socket
import time

import pytest

from petalgate_common.async_tasks import race
from petalgate_common.config.settings import NodeSettings
from petalgate_common.errors import StartupError
from petalgate_worker.swarm.p2p.identity import NodeIdentity
from petalgate_worker.swarm.p2p.peer import open_peer
from petalgate_worker.swarm.p2p.peer_dir import EXPIRY_SECONDS, MAX_ENTRIES, PeerDir


@pytest.fixture
def node(tmp_path):
    """All share one data folder and one role, as the replicas of a compose service do."""

    @contextlib.asynccontextmanager
    async def node(**options):
        identity = NodeIdentity(tmp_path, "role", [])
        try:
            async with open_peer(NodeSettings(**options), identity) as peer:
                yield peer
        finally:
            identity._lock.release()

    return node


@pytest.fixture
def ports():
    """Three free ones in a row, below those that the system hands out."""
    for first in range(20000 + os.getpid() % 1000 * 10, 32000, 3):
        with contextlib.suppress(OSError):
            for port in range(first, first + 3):
                socket.create_server(("127.0.0.1", port)).close()
            return first, first + 2
    pytest.fail("no three ports in a row are free")


async def meet(peer, other):
    async def met():
        while other.p2p.peer_id not in peer.dht.node.protocol.routing_table:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async with asyncio.timeout(60):
        await race(met(), peer.stay_joined())


async def test_peers_that_start_together_share_a_range_but_no_port_and_no_identity(node, ports):
    async with contextlib.AsyncExitStack() as stack:
        starting = [node(port_range=ports), node(port_range=ports), open_peer(NodeSettings(port_range=ports))]
        peers = await asyncio.gather(*map(stack.enter_async_context, starting))
        assert {peer.p2p.port for peer in peers[:2]} == {ports[0], ports[0] + 1}
        assert peers[2].p2p.port == ports[1]
        assert len({peer.p2p.peer_id for peer in peers}) == 3
        with pytest.raises(StartupError, match=r"is free on .*; widen --port-range"):
            await stack.enter_async_context(node(port_range=ports))


async def test_a_node_keeps_its_port_while_it_is_free_and_allowed(node, ports, caplog):
    async with node() as first, open_peer(NodeSettings(peer=first.addresses)) as visitor:
        await meet(visitor, first)
    # As a killed node's daemon would, for a moment.
    lingering = socket.create_server(("127.0.0.1", first.p2p.port))
    asyncio.get_running_loop().call_later(0.5, lingering.close)
    async with node() as again:
        assert again.addresses == first.addresses
    with socket.create_server(("127.0.0.1", first.p2p.port)):
        async with node() as moved:
            assert moved.p2p.port != first.p2p.port
    assert "which this node had before, is taken" in caplog.text
    async with node(port_range=ports) as confined:
        assert confined.p2p.port == ports[0]


@pytest.mark.parametrize(
    ("host", "prefix"), [("127.0.0.1", "/ip4/127.0.0.1"), ("localhost", "/dns/localhost")]
)
async def test_others_come_through_the_announced_address(node, ports, host, prefix):
    async def pipe(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def forward(reader, writer):
        forwarded.set()
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.2", ports[0])
        await asyncio.gather(pipe(reader, inner_writer), pipe(inner_reader, writer))

    forwarded = asyncio.Event()
    async with (
        await asyncio.start_server(forward, "127.0.0.1", ports[1]),
        node(listen=f"127.0.0.2:{ports[0]}", announce=f"{host}:{ports[1]}") as hidden,
        open_peer(NodeSettings(peer=hidden.addresses)) as visitor,
    ):
        assert hidden.addresses == [f"{prefix}/tcp/{ports[1]}/p2p/{hidden.p2p.peer_id}"]
        await meet(visitor, hidden)
        assert forwarded.is_set()


async def test_an_announced_address_takes_the_port_that_is_listened_on_and_the_reverse(node, ports):
    async with node(announce="127.0.0.9") as peer:
        assert f"/ip4/127.0.0.9/tcp/{peer.p2p.port}/" in peer.addresses[0]
    async with node(announce=f"127.0.0.9:{ports[0]}") as peer:
        assert peer.p2p.port == ports[0]
    with pytest.raises(StartupError, match="nobody can reach"):
        async with node(announce="0.0.0.0"):
            pass


async def test_a_neighbour_needs_no_way_to_the_announced_address(node, tmp_path):
    shared = {"peer_dir": tmp_path / "peers"}
    async with node(announce="127.0.0.9", **shared) as peer, open_peer(NodeSettings(**shared)) as visitor:
        await meet(visitor, peer)
        await visitor.list_connections()
        assert visitor.address_of(peer.p2p.peer_id).startswith("/ip4/127.0.0.1/")


async def test_the_entries_of_dead_nodes_expire(node, tmp_path):
    folder, long_ago = tmp_path / "peers", time.time() - EXPIRY_SECONDS - 1
    folder.mkdir()
    for path in [*(folder / f"Qm{index:044}.peer" for index in range(500)), folder / "notes.draft"]:
        path.write_text("an address")
        os.utime(path, (long_ago, long_ago))
    assert PeerDir(folder, "worker").read() == []
    (folder / "damaged.peer").write_bytes(b"\xff /ip4/ /p2p/Qm")

    async with node(peer_dir=folder) as peer, open_peer(NodeSettings(peer_dir=folder)) as visitor:
        await meet(visitor, peer)
        assert {path.stem for path in folder.iterdir()} == {str(peer.p2p.peer_id), "damaged", "notes"}
    assert {path.stem for path in folder.iterdir()} == {"damaged", "notes"}


def test_a_live_entry_is_renewed_and_only_the_freshest_are_read(tmp_path):
    live = PeerDir(tmp_path, "live")
    live.publish(["here"])
    for index, path in enumerate(
        [*(tmp_path / f"{n}.peer" for n in range(MAX_ENTRIES)), tmp_path / "live.peer"]
    ):
        path.write_text(path.stem)
        os.utime(path, (time.time() - 20 - index / 10,) * 2)
    live.read()
    assert PeerDir(tmp_path, "worker").read() == ["here", *map(str, range(MAX_ENTRIES - 1))]


def test_a_nodes_record_of_a_newer_format_is_refused_untouched(tmp_path):
    NodeIdentity(tmp_path / "old", "role", []).remember(1234, [])
    (record,) = shutil.copytree(tmp_path / "old", tmp_path / "new").glob("nodes/*/node.json")
    record.write_text(text := '{"format": 2, "port": "elsewhere"}')
    with pytest.raises(StartupError, match="has format 2, from a newer Petalgate"):
        NodeIdentity(tmp_path / "new", "role", [])
    assert record.read_text() == text
