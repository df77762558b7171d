"""This process as a peer of a swarm: its libp2p daemon, its DHT node, and its way back in after a loss."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any

from hivemind.dht import DHTNode
from hivemind.dht.protocol import ValidationError
from hivemind.dht.routing import DHTID
from hivemind.p2p import P2P, P2PDaemonError, PeerID
from hivemind.utils.multiaddr import Multiaddr

from petalgate_proto.process import StartupError
from petalgate_proto.settings import SwarmSettings
from petalgate_proto.tasks import race
from petalgate_proto.values import split_address
from petalgate_worker.swarm.dht import LoopDHT
from petalgate_worker.swarm.identity import Identity, write_whole

_log = logging.getLogger(__name__)

_MAX_KNOWN_PEERS = 64
_DIAL_TIMEOUT_SECONDS = 4
_PERIOD_SECONDS = 0.5


class Peer:
    def __init__(self, settings: SwarmSettings, identity: Identity | None, p2p: P2P, node: DHTNode) -> None:
        self.p2p = p2p
        self.dht = LoopDHT(node)
        self.addresses: list[str] = []
        # Called when a new member of the DHT is met.
        self.on_meeting: Callable[[], None] = lambda: None
        self._settings = settings
        self._identity = identity
        self._port = 0
        # Least recently seen first.
        self._known: dict[PeerID, str] = {_peer_id(a): a for a in (identity.peers if identity else ())}
        self._met: set[PeerID] = set()
        self._members: set[PeerID] = set()
        self._dials: dict[PeerID, asyncio.Task[None]] = {}
        self._failures: dict[PeerID, int] = {}
        self._warned: set[PeerID] = set()

    async def join(self) -> None:
        """Tries every known peer once. Those that do not answer are left to `stay_joined`."""
        visible = await self.p2p.get_visible_maddrs()
        self.addresses = [str(address) for address in visible]
        self._port = int(visible[0]["tcp"])
        if self._identity and self._settings.peer_dir:
            try:
                self._settings.peer_dir.mkdir(parents=True, exist_ok=True)
                write_whole(self._settings.peer_dir / f"{self.p2p.peer_id}.peer", "\n".join(self.addresses))
            except OSError as error:
                raise StartupError(f"cannot write to --peer-dir: {error}") from error
        await self._dial_strangers()
        if self._dials:
            await asyncio.wait(self._dials.values(), timeout=_DIAL_TIMEOUT_SECONDS)

    @property
    def stranded(self) -> bool:
        """Peers were named, and no member of their swarm has answered yet."""
        return bool(self._settings.peer) and not self._members

    async def stay_joined(self) -> None:
        async def dial_again_and_again() -> None:
            while True:
                await asyncio.sleep(_PERIOD_SECONDS)
                await self._dial_strangers()

        try:
            await race(dial_again_and_again(), self.p2p._child.wait())
        finally:
            for dial in self._dials.values():
                dial.cancel()
        raise StartupError("the libp2p daemon, p2pd, has ended; start this process again")

    async def _dial_strangers(self) -> None:
        connected = {info.peer_id: info for info in await self.p2p.list_peers()}
        self._met &= connected.keys()
        for peer, info in connected.items():
            self._known.pop(peer, None)
            self._known[peer] = f"{info.addrs[0]}/p2p/{peer}"
        self._known = dict(list(self._known.items())[-_MAX_KNOWN_PEERS:])
        members = {peer for peer in connected if peer in self.dht.node.protocol.routing_table}
        if members - self._members:
            self.on_meeting()
        self._members = members

        wanted: dict[PeerID, list[str]] = {peer: [address] for peer, address in self._known.items()}
        for address in (*self._settings.peer, *await asyncio.to_thread(self._sync_files)):
            wanted.setdefault(_peer_id(address), []).append(address)
        wanted.pop(self.p2p.peer_id, None)
        self._dials = {peer: dial for peer, dial in self._dials.items() if not dial.done()}
        self._failures = {peer: count for peer, count in self._failures.items() if peer in wanted}
        for peer in wanted.keys() - self._met - self._dials.keys():
            self._dials[peer] = asyncio.create_task(self._dial(peer, wanted[peer]))
        # The DHT forgets a member that missed one answer, so it must be met again.
        self._met -= {peer for peer in self._met - members if self._failures.get(peer) == 0}

    def _sync_files(self) -> list[str]:
        if self._identity:
            self._identity.remember(self._port, list(self._known.values()))
        found: list[str] = []
        for path in self._settings.peer_dir.glob("*.peer") if self._settings.peer_dir else ():
            with contextlib.suppress(OSError, ValueError, StartupError):
                found += [address for address in path.read_text().split() if _peer_id(address)]
        return found

    async def _dial(self, peer: PeerID, addresses: list[str]) -> None:
        node = self.dht.node
        try:
            async with asyncio.timeout(_DIAL_TIMEOUT_SECONDS):
                await self.p2p._client.connect(peer, [Multiaddr(a.rpartition("/p2p/")[0]) for a in addresses])
                member = await node.protocol.call_ping(peer, validate=True)
            if member is not None:
                self._met.add(peer)
                self._failures[peer] = 0
                node.blacklist.register_success(peer)
                await node.find_nearest_nodes([node.node_id])
                self._members.add(peer)
                self.on_meeting()
                return
        except Exception as error:
            named = any(address in self._settings.peer for address in addresses)
            if (named or isinstance(error, ValidationError)) and peer not in self._warned:
                self._warned.add(peer)
                _log.warning(
                    "cannot join through %s, and will keep trying: %s", addresses[-1], error or "no answer"
                )
        # Also the way of a worker, which is connected but is no member of the DHT.
        self._failures[peer] = self._failures.get(peer, 0) + 1
        await asyncio.sleep(min(0.25 * 2 ** min(self._failures[peer], 8), 10))


@contextlib.asynccontextmanager
async def open_peer(settings: SwarmSettings, identity: Identity | None = None) -> AsyncIterator[Peer]:
    """With an identity the peer stores its part of the DHT; without one it only asks."""
    for address in settings.peer:
        _peer_id(address)
    try:
        # No bootstrap peers, relays or port mapping: hivemind's defaults would reach out to strangers.
        p2p = await P2P.create(
            host_maddrs=[_listen_multiaddr(settings.listen, identity.port if identity else 0)],
            identity_path=str(identity.key_path) if identity else None,
            dht_mode="server" if identity else "client",
            check_if_identity_free=False,
            nat_port_map=False,
            auto_nat=False,
            use_relay=False,
            startup_timeout=60,
        )
    except P2PDaemonError as error:
        raise StartupError(f"cannot start libp2p on {settings.listen}: {error}") from error
    try:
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
        peer = Peer(settings, identity, p2p, node)
        await peer.join()
        yield peer
    finally:
        await p2p.shutdown()


def _peer_id(address: str) -> Any:
    try:
        return PeerID.from_base58(Multiaddr(address)["p2p"])
    except Exception as error:
        raise StartupError(
            f"{address} is not a node's address ({error}); copy the one that it prints"
        ) from error


def _listen_multiaddr(listen: str, last_port: int) -> str:
    host, port = split_address(listen, default_port=0)
    try:
        family, *_, (ip, *_) = min(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM))
        # p2pd would share a busy port without a word.
        try:
            socket.create_server((ip, port or last_port), family=family).close()
            port = port or last_port
        except OSError:
            if port or not last_port:
                raise
            _log.warning("port %d, which this node had before, is taken; using another", last_port)
    except OSError as error:
        raise StartupError(f"cannot listen on {listen}: {error.strerror}; change --listen") from error
    return f"/ip{ipaddress.ip_address(ip).version}/{ip}/tcp/{port}"
