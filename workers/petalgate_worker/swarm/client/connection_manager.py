"""Keeps a link to every node and stock server that the DHT names. Only a link says that one is alive."""

import asyncio
import contextlib
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from petals.data_structures import ServerState
from petals.utils.dht import compute_spans, get_remote_module_infos

from petalgate_proto.tasks import nap
from petalgate_proto.v1 import node_pb2 as pb
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.swarm.link import SILENCE_SECONDS, Link
from petalgate_worker.swarm.naming import PROTOCOL_VERSION, SERVER_VERSION, STREAM_PROTOCOL
from petalgate_worker.swarm.peer import Peer
from petalgate_worker.swarm.stock.link import StockLink
from petalgate_worker.swarm.wire import ProtocolError, Wire

_log = logging.getLogger(__name__)

MAX_LINKS = 256
_LOOKUP_SECONDS = 3
_URGENT_LOOKUP_SECONDS = 0.3
_REDIAL_SECONDS = 0.3
_MISSES_BEFORE_WARNING = 5
_MAX_BAN_SECONDS = 60
_ACQUITTING_STEPS = 100

AnyLink = Link | StockLink


class Links:
    def __init__(
        self,
        peer: Peer,
        uids: list[str],
        architecture: Architecture,
        shards: Mapping[str, str],
        step_timeout: float,
    ) -> None:
        self.live: dict[Any, AnyLink] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._peer = peer
        self._uids = uids
        self._architecture = architecture
        self._shards = shards
        self._step_timeout = step_timeout
        # Petals' spans by peer, our nodes first.
        self._announced: dict[Any, Any] = {}
        self._kept: set[Any] = set()
        self._bans: dict[Any, int] = {}
        self._misses: Counter[Any] = Counter()
        self._look = asyncio.Event()
        peer.on_meeting = self._look.set

    async def run(self) -> None:
        async with asyncio.TaskGroup() as keepers:
            while True:
                with contextlib.suppress(TimeoutError):
                    modules = await get_remote_module_infos(
                        self._peer.dht, self._uids, latest=True, return_future=True
                    )
                    spans = compute_spans(modules, min_state=ServerState.ONLINE).values()
                    self._announced = {
                        span.peer_id: span
                        for span in sorted(spans, key=_is_stock)
                        # A stock server cannot prove a secret.
                        if self._peer.membership.open or not _is_stock(span)
                    }
                unkept = [node for node in self._announced if node not in self._kept]
                for node in unkept[: MAX_LINKS - len(self._kept)]:
                    self._kept.add(node)
                    keepers.create_task(self._keep(node))
                served = {block for link in self.live.values() for block in link.blocks}
                await nap(
                    self._look, _LOOKUP_SECONDS if len(served) == len(self._uids) else _URGENT_LOOKUP_SECONDS
                )

    async def _keep(self, node: Any) -> None:
        while span := self._announced.get(node):
            try:
                await self._serve(span)
            except ProtocolError as error:
                # A node that answers wrongly would do so again at once; one that was only away may be back.
                ban_seconds = self._bans[node] = min(2 * self._bans.get(node, 1), _MAX_BAN_SECONDS)
                _log.warning("not using node %s for %g s: %s", node, ban_seconds, error)
                await asyncio.sleep(ban_seconds)
            except Exception as error:
                self._misses[node] += 1
                level = logging.WARNING if self._misses[node] == _MISSES_BEFORE_WARNING else logging.DEBUG
                _log.log(
                    level,
                    "%s announces blocks %d:%d and cannot be reached: %r",
                    node,
                    span.start,
                    span.end,
                    error,
                )
                await asyncio.sleep(_REDIAL_SECONDS)
        self._kept.remove(node)
        self._bans.pop(node, None)
        self._misses.pop(node, None)

    async def _serve(self, span: Any) -> None:
        node, kind = span.peer_id, "stock server" if _is_stock(span) else "node"
        async with self._open(span) as link:
            await self._peer.list_connections()
            _log.info("%s %s serves blocks %d:%d", kind, node, link.blocks.start, link.blocks.stop)
            self.live[node] = link
            self._misses.pop(node, None)
            self.on_change()
            try:
                await link.run()
            except OSError as error:
                _log.warning(
                    "lost %s %s, blocks %d:%d: %s", kind, node, link.blocks.start, link.blocks.stop, error
                )
                raise
            finally:
                if link.steps >= _ACQUITTING_STEPS:
                    self._bans.pop(node, None)
                del self.live[node]
                self.on_change()
                self._look.set()

    @contextlib.asynccontextmanager
    async def _open(self, span: Any) -> AsyncIterator[AnyLink]:
        p2p, hidden_size = self._peer.p2p, self._architecture.hidden_size
        if _is_stock(span):
            link = StockLink(p2p, span, self._uids, hidden_size, self._step_timeout)
            await link.greet()
            yield link
            return
        async with asyncio.timeout(SILENCE_SECONDS):
            _, reader, writer = await p2p.call_binary_stream_handler(span.peer_id, STREAM_PROTOCOL)
        wire = Wire(reader, writer, SILENCE_SECONDS)
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                welcome = await self._greet(wire, span.peer_id)
            yield Link(wire, welcome, hidden_size, self._step_timeout, self.on_change)
        finally:
            wire.abort()

    async def _greet(self, wire: Wire, node: Any) -> pb.Welcome:
        membership = self._peer.membership
        fingerprint = self._architecture.checkpoint.config_fingerprint
        proof = membership.prove("hello", node)
        wire.send(pb.Frame(hello=pb.Hello(version=PROTOCOL_VERSION, fingerprint=fingerprint, proof=proof)))
        frame, _ = await wire.receive()
        if frame.HasField("refusal"):
            raise ProtocolError(f"it says {frame.refusal[:500]!r}")
        welcome = frame.welcome
        if mismatch := membership.check("hello", node, welcome.proof):
            raise ProtocolError(mismatch.explain("the worker", "the node"))
        if not (
            welcome.first_block < welcome.end_block <= len(self._uids) and 0 < welcome.max_step_tokens <= 8192
        ):
            raise ProtocolError("its welcome makes no sense")
        for name, digest in welcome.shards.items():
            if name not in self._architecture.checkpoint.shards:
                raise ProtocolError(
                    f"it holds other weights under the same name (ours have no {name[:100]!r})"
                )
            if self._shards.get(name, digest) != digest:
                raise ProtocolError(f"it holds other weights under the same name ({name} differs)")
        return welcome


def _is_stock(span: Any) -> bool:
    return bool(span.server_info.version != SERVER_VERSION)
