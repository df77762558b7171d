"""Finds the servers that the DHT names, and keeps a connection to each."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from petals.data_structures import ServerState
from petals.utils.dht import compute_spans

from petalgate_common.async_tasks import wait_and_clear
from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.swarm.client.base_connection import Connection
from petalgate_worker.swarm.client.connection import SILENCE_SECONDS, NodeConnection
from petalgate_worker.swarm.client.petals_connection import PetalsConnection
from petalgate_worker.swarm.naming import PROTOCOL_VERSION, SERVER_VERSION, STREAM_PROTOCOL
from petalgate_worker.swarm.p2p.framing import FrameStream, ProtocolError
from petalgate_worker.swarm.p2p.peer import Peer

_log = logging.getLogger(__name__)

MAX_CONNECTIONS = 256
_MAX_STOPPED = 64
_LOOKUP_SECONDS = 3
_URGENT_LOOKUP_SECONDS = 0.3
_REDIAL_SECONDS = 0.3
_FAILURES_BEFORE_WARNING = 5
_MAX_BAN_SECONDS = 60
# After this many good steps, a server's earlier bans no longer lengthen its next.
_STEPS_TO_RESET_BAN = 100

AnyConnection = NodeConnection | PetalsConnection


class ConnectionManager:
    """Owns a worker's connections, with a task on the event loop for each that redials or bans its server.

    A DHT record outlives its server, so only an open connection, listed in `live`, counts as a sign of life.
    """

    def __init__(
        self,
        peer: Peer,
        uids: list[str],
        architecture: Architecture,
        shards: Mapping[str, str],
        step_timeout: float,
    ) -> None:
        self.live: dict[Any, Connection] = {}
        # The peer ids of the nodes that were draining when their connection ended, and have not returned.
        self.stopped = deque[str](maxlen=_MAX_STOPPED)
        self.on_change: Callable[[], None] = lambda: None
        self._peer = peer
        self._uids = uids
        self._architecture = architecture
        self._shards = shards
        self._step_timeout = step_timeout
        # Petals' spans by peer, our nodes first.
        self._announced: dict[Any, Any] = {}
        self._maintained: set[Any] = set()
        self._look_up_now = asyncio.Event()
        peer.on_new_peer = self._look_up_now.set

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                with contextlib.suppress(TimeoutError):
                    modules = await self._peer.dht.module_infos(self._uids)
                    spans = compute_spans(modules, min_state=ServerState.ONLINE).values()
                    # A stock server cannot prove a secret.
                    allowed = [span for span in spans if self._peer.membership.open or not _is_stock(span)]
                    self._announced = {span.peer_id: span for span in sorted(allowed, key=_is_stock)}
                new = [node for node in self._announced if node not in self._maintained]
                for node in new[: MAX_CONNECTIONS - len(self._maintained)]:
                    self._maintained.add(node)
                    tasks.create_task(self._maintain(node))
                served = {block for connection in self.live.values() for block in connection.blocks}
                period = _LOOKUP_SECONDS if len(served) == len(self._uids) else _URGENT_LOOKUP_SECONDS
                await wait_and_clear(self._look_up_now, period)

    async def _maintain(self, node: Any) -> None:
        ban_seconds, failures = 1, 0
        while span := self._announced.get(node):
            connection = None
            try:
                async with self._open(span) as connection:
                    await self._peer.list_connections()
                    failures = 0
                    await self._use(span, connection)
            except Exception as error:
                if connection and connection.steps >= _STEPS_TO_RESET_BAN:
                    ban_seconds = 1
                # A node that answers wrongly would do so again at once; one that was only away may be back.
                if banned := isinstance(error, ProtocolError):
                    ban_seconds = min(2 * ban_seconds, _MAX_BAN_SECONDS)
                    _log.warning("not using node %s for %g s: %s", node, ban_seconds, error)
                else:
                    failures += 1
                    log = _log.warning if failures == _FAILURES_BEFORE_WARNING else _log.debug
                    blocks = f"{span.start}:{span.end}"
                    log("%s announces blocks %s and cannot be reached: %r", node, blocks, error)
                await asyncio.sleep(ban_seconds if banned else _REDIAL_SECONDS)
        self._maintained.remove(node)

    async def _use(self, span: Any, connection: Connection) -> None:
        """Offers the connection to the router until it fails."""
        node, kind = span.peer_id, "stock server" if _is_stock(span) else "node"
        blocks = f"{connection.blocks.start}:{connection.blocks.stop}"
        _log.info("%s %s serves blocks %s", kind, node, blocks)
        connection.peer_id = str(node)
        if connection.peer_id in self.stopped:
            self.stopped.remove(connection.peer_id)
        self.live[node] = connection
        self.on_change()
        try:
            await connection.run()
        except OSError as error:
            _log.warning("lost %s %s, blocks %s: %s", kind, node, blocks, error)
            raise
        finally:
            if connection.status.draining:
                self.stopped.append(connection.peer_id)
            del self.live[node]
            self.on_change()
            self._look_up_now.set()

    @contextlib.asynccontextmanager
    async def _open(self, span: Any) -> AsyncIterator[AnyConnection]:
        p2p, hidden_size = self._peer.p2p, self._architecture.hidden_size
        if _is_stock(span):
            connection = PetalsConnection(p2p, span, self._uids, hidden_size, self._step_timeout)
            await connection.handshake()
            yield connection
            return
        async with asyncio.timeout(SILENCE_SECONDS):
            _, reader, writer = await p2p.call_binary_stream_handler(span.peer_id, STREAM_PROTOCOL)
        stream = FrameStream(reader, writer, SILENCE_SECONDS)
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                welcome = await self._handshake(stream, span.peer_id)
            yield NodeConnection(stream, welcome, hidden_size, self._step_timeout, self.on_change)
        finally:
            stream.abort()

    async def _handshake(self, stream: FrameStream, node: Any) -> pb.Welcome:
        membership = self._peer.membership
        fingerprint = self._architecture.checkpoint.config_fingerprint
        proof = membership.prove("hello", node)
        stream.send(pb.Frame(hello=pb.Hello(version=PROTOCOL_VERSION, fingerprint=fingerprint, proof=proof)))
        frame, _ = await stream.receive()
        if frame.HasField("refusal"):
            raise ProtocolError(f"it says {frame.refusal[:500]!r}")
        welcome = frame.welcome
        if mismatch := membership.check("hello", node, welcome.proof):
            raise ProtocolError(mismatch.explain("the worker", "the node"))
        in_model = welcome.first_block < welcome.end_block <= len(self._uids)
        if not (in_model and 0 < welcome.max_step_tokens <= 8192):
            raise ProtocolError("its welcome makes no sense")
        other_weights = "it holds other weights under the same name"
        for name, digest in welcome.shards.items():
            if name not in self._architecture.checkpoint.shards:
                raise ProtocolError(f"{other_weights} (ours have no {name[:100]!r})")
            if self._shards.get(name, digest) != digest:
                raise ProtocolError(f"{other_weights} ({name} differs)")
        return welcome


def _is_stock(span: Any) -> bool:
    return bool(span.server_info.version != SERVER_VERSION)
