"""This process as a peer of a swarm: its libp2p daemon, its DHT node, and how it rejoins after a loss."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

from hivemind.dht import DHTNode
from hivemind.dht.protocol import ValidationError
from hivemind.dht.routing import DHTID
from hivemind.p2p import PeerID
from hivemind.proto import dht_pb2
from hivemind.utils.multiaddr import Multiaddr

from petalgate_common.async_tasks import race
from petalgate_common.config.settings import SwarmSettings
from petalgate_common.config.values import is_loopback
from petalgate_common.errors import StartupError
from petalgate_worker.swarm.p2p.daemon import P2PDaemon, open_daemon
from petalgate_worker.swarm.p2p.dht import LoopDHT
from petalgate_worker.swarm.p2p.identity import NodeIdentity
from petalgate_worker.swarm.p2p.peer_dir import PeerDir

_log = logging.getLogger(__name__)

_MAX_KNOWN_PEERS = 64
_DIAL_TIMEOUT_SECONDS = 4
_PROBE_SECONDS = 2
_PERIOD_SECONDS = 0.5


class Peer:
    """Keeps the process in the DHT by dialling the peers of --peer, --peer-dir and earlier runs, on the event loop.

    Nodes are DHT servers, which store records. Workers are DHT clients, which only ask.
    """

    def __init__(
        self, settings: SwarmSettings, identity: NodeIdentity | None, p2p: P2PDaemon, node: DHTNode
    ) -> None:
        self.p2p = p2p
        self.membership = p2p.membership
        self.dht = LoopDHT(node)
        self.addresses: list[str] = []
        # Called when a new DHT server answers.
        self.on_new_peer: Callable[[], None] = lambda: None
        self._settings = settings
        self._identity = identity
        self._folder = PeerDir(settings.peer_dir, str(p2p.peer_id)) if settings.peer_dir else None
        self._connected: dict[PeerID, str] = {}
        # Least recently seen first.
        self._known: dict[PeerID, str] = {_peer_id(a): a for a in (identity.peers if identity else ())}
        self._pinged: set[PeerID] = set()
        self._dht_servers: set[PeerID] = set()
        self._dials: dict[PeerID, asyncio.Task[None]] = {}
        self._failures: dict[PeerID, int] = {}
        self._warned: set[PeerID] = set()

    async def join(self) -> None:
        """Tries every known peer once. Those that do not answer are left to `stay_joined`."""
        visible = [str(address) for address in await self.p2p.get_visible_maddrs()]
        self.addresses = [address for address in visible if not is_loopback(address.split("/")[2])] or visible
        if self._identity and self._folder:
            try:
                # Not every NAT lets the processes behind it reach each other at its outer address.
                self._folder.publish(list(dict.fromkeys([*visible, self.p2p.local_address])))
            except OSError as error:
                raise StartupError(f"cannot write to --peer-dir: {error}") from error
        await self._dial_missing_peers()
        if self._dials:
            await asyncio.wait(self._dials.values(), timeout=_DIAL_TIMEOUT_SECONDS)

    def leave(self) -> None:
        if self._folder:
            self._folder.withdraw()

    async def list_connections(self) -> dict[PeerID, str]:
        self._connected = {
            info.peer_id: f"{info.addrs[0]}/p2p/{info.peer_id}" for info in await self.p2p.list_peers()
        }
        return self._connected

    def address_of(self, peer: PeerID) -> str:
        """As of the last listing."""
        return self._connected.get(peer, "")

    @property
    def isolated(self) -> bool:
        """Peers were named, and no DHT server of their swarm has answered yet."""
        return bool(self._settings.peer) and not self._dht_servers

    async def stay_joined(self) -> None:
        async def keep_dialling() -> None:
            while True:
                await asyncio.sleep(_PERIOD_SECONDS)
                await self._dial_missing_peers()

        try:
            await race(keep_dialling(), self.p2p._child.wait())
        finally:
            for dial in self._dials.values():
                dial.cancel()
        raise StartupError("the libp2p daemon, p2pd, has ended; start this process again")

    async def _dial_missing_peers(self) -> None:
        connected = await self.list_connections()
        self._pinged &= connected.keys()
        # Workers too: after a restart, our call reaches them sooner than libp2p lets them dial again.
        for peer in filter(self.membership.admits, connected):
            self._known.pop(peer, None)
            self._known[peer] = connected[peer]
        self._known = dict(list(self._known.items())[-_MAX_KNOWN_PEERS:])
        dht_servers = {peer for peer in connected if peer in self.dht.node.protocol.routing_table}
        if dht_servers - self._dht_servers:
            self.on_new_peer()
        self._dht_servers = dht_servers

        wanted: dict[PeerID, list[str]] = {peer: [address] for peer, address in self._known.items()}
        for address in (*self._settings.peer, *await asyncio.to_thread(self._sync_files)):
            wanted.setdefault(_peer_id(address), []).append(address)
        wanted.pop(self.p2p.peer_id, None)
        self._dials = {peer: dial for peer, dial in self._dials.items() if not dial.done()}
        self._failures = {peer: count for peer, count in self._failures.items() if peer in wanted}
        self._warned &= wanted.keys()
        for peer in wanted.keys() - self._pinged - self._dials.keys():
            self._dials[peer] = asyncio.create_task(self._dial(peer, wanted[peer]))
        # The DHT forgets a server that missed one answer, so it must be pinged again.
        self._pinged -= {peer for peer in self._pinged - dht_servers if self._failures.get(peer) == 0}

    def _sync_files(self) -> list[str]:
        if self._identity:
            self._identity.remember(self.p2p.port, list(self._known.values()))
        return list(filter(_is_address, self._folder.read())) if self._folder else []

    async def _dial(self, peer: PeerID, addresses: list[str]) -> None:
        node = self.dht.node
        try:
            # Each failed dial makes libp2p refuse the next for longer, up to five minutes.
            if self._failures.get(peer) and peer not in self._connected:
                await _probe_ports(addresses)
            async with asyncio.timeout(_DIAL_TIMEOUT_SECONDS):
                await self.p2p._client.connect(peer, [Multiaddr(a.rpartition("/p2p/")[0]) for a in addresses])
                node_id = await node.protocol.call_ping(peer, validate=True)
            if node_id is not None:
                self._pinged.add(peer)
                self._failures[peer] = 0
                node.blacklist.register_success(peer)
                await node.find_nearest_nodes([node.node_id])
                self._dht_servers.add(peer)
                self.on_new_peer()
                return
        except Exception as error:
            named = any(address in self._settings.peer for address in addresses)
            if (named or isinstance(error, ValidationError)) and peer not in self._warned:
                self._warned.add(peer)
                reason = str(error) or "no answer"
                _log.warning("cannot join through %s, and will keep trying: %s", addresses[-1], reason)
        # A worker ends up here too: it accepts the connection, but answers no DHT ping.
        self._failures[peer] = self._failures.get(peer, 0) + 1
        await asyncio.sleep(min(0.25 * 2 ** min(self._failures[peer], 8), 10))


@contextlib.asynccontextmanager
async def open_peer(settings: SwarmSettings, identity: NodeIdentity | None = None) -> AsyncIterator[Peer]:
    """With an identity the peer is a DHT server, and without one a client."""
    for address in settings.peer:
        _peer_id(address)
    async with open_daemon(settings, identity) as p2p:
        node = await DHTNode.create(
            p2p=p2p,
            node_id=DHTID.generate(p2p.peer_id.to_bytes()),
            client_mode=identity is None,
            wait_timeout=2,
            backoff_rate=1,
            cache_locally=False,
            cache_nearest=0,
            cache_on_store=False,
        )
        if identity is None and not p2p.membership.open:
            await p2p.add_protobuf_handler("DHTProtocol.rpc_ping", _refuse_ping, dht_pb2.PingRequest)
        peer = Peer(settings, identity, p2p, node)
        try:
            await peer.join()
            yield peer
        finally:
            peer.leave()


async def _refuse_ping(request: Any, context: Any) -> Any:
    """A worker is no DHT server. The daemon has checked the caller's proof by now, so the worker will dial it.

    That is how a node joins through a worker's address when no other node is left.
    """
    raise ConnectionRefusedError("this peer is a worker")


async def _probe_ports(addresses: list[str]) -> None:
    """Raises if all of them are TCP addresses, and none accepts a connection."""

    async def opens(address: str) -> bool:
        match address.split("/")[2:]:
            case [host, "tcp", port, "p2p", _]:
                try:
                    async with asyncio.timeout(_PROBE_SECONDS):
                        _, writer = await asyncio.open_connection(host, int(port))
                except OSError:
                    return False
                writer.close()
        return True

    if not any(await asyncio.gather(*map(opens, set(addresses)))):
        raise ConnectionError("its port cannot be reached")


@functools.lru_cache(maxsize=1024)
def _peer_id(address: str) -> Any:
    try:
        return PeerID.from_base58(Multiaddr(address)["p2p"])
    except Exception as error:
        raise StartupError(
            f"{address} is not a node's address ({error}); copy the one that it prints"
        ) from error


def _is_address(text: str) -> bool:
    with contextlib.suppress(StartupError):
        return bool(_peer_id(text))
    return False
