"""Chooses a route through the swarm for each sequence, by the servers' speed, distance and load."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping

from petalgate_common.async_tasks import race
from petalgate_common.block_ranges import uncovered_ranges
from petalgate_common.config.settings import WorkerSettings
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.route import Coverage, Hop, Route
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.swarm.client.base_connection import Connection, RemoteHop
from petalgate_worker.swarm.client.connection import NodeConnection
from petalgate_worker.swarm.client.connection_manager import ConnectionManager
from petalgate_worker.swarm.client.path_finder import PathCandidate, PathFinder
from petalgate_worker.swarm.client.petals_connection import PetalsConnection
from petalgate_worker.swarm.naming import block_uids, dht_prefix
from petalgate_worker.swarm.p2p.peer import Peer, open_peer

# What one more sequence adds to a step, as a share of a step for one. Batching makes it small, so a
# replica that is k times slower gets its first sequence when the fast one has 4(k - 1), and 1/k as many
# from then on.
_SEQUENCE_COST = 0.25
# A stock server runs each sequence alone.
_STOCK_SEQUENCE_COST = 1.0
# Round trips closer than this are noise, and must not outweigh load.
_ROUND_TRIP_GRAIN_SECONDS = 0.005
_MAX_VERSION_CHARACTERS = 64


class SwarmRouter:
    """The engine's `Router` for a swarm. It runs the peer and its connections, on the event loop."""

    def __init__(
        self,
        peer: Peer,
        connections: ConnectionManager,
        paths: PathFinder,
        num_blocks: int,
        settings: WorkerSettings | None = None,
    ) -> None:
        self._peer = peer
        self._connections = connections
        self._paths = paths
        self._num_blocks = num_blocks
        self._settings = settings

    async def run(self) -> None:
        await race(self._peer.stay_joined(), self._connections.run())

    def watch(self, on_change: Callable[[], None]) -> None:
        self._connections.on_change = on_change

    def choose(self, tokens: int, load: Mapping[Route, int], excluded: Collection[Hop] = ()) -> Route | None:
        return self._choose(range(self._num_blocks), tokens, load, _connections_of(excluded))

    def choose_span(
        self, blocks: range, tokens: int, load: Mapping[Route, int], excluded: Collection[Hop]
    ) -> Route | None:
        draining = {each for each in self._connections.live.values() if each.status.draining}
        return self._choose(blocks, tokens, load, _connections_of(excluded) | draining)

    def _choose(
        self, blocks: range, tokens: int, load: Mapping[Route, int], barred: set[Connection]
    ) -> Route | None:
        ours: Counter[Connection] = Counter()
        for route, sequences in load.items():
            ours.update(dict.fromkeys(_connections_of(route), sequences))
        live = [each for each in self._connections.live.values() if each.alive and each not in barred]
        usable = [each for each in live if each.max_sequence_tokens >= tokens]
        not_draining = [each for each in usable if not each.status.draining]
        with_room = [each for each in not_draining if each.has_room(tokens)]
        # Prefer servers with room, then those that are not draining, then any. Each group contains the one before,
        # so a group of the same size is skipped.
        for allowed in {len(group): group for group in (with_room, not_draining, usable)}.values():
            spans = [
                (each, part) for each, span in _usable_spans(allowed) if (part := _overlap(span, blocks))
            ]
            if path := self._paths.find([_candidate(each, span, ours[each]) for each, span in spans], blocks):
                return tuple(spans[index][0].hop(span) for index, span in path)
        return None

    def coverage(self) -> Coverage:
        serving = [each for each in self._connections.live.values() if each.max_sequence_tokens]
        room = [0] * self._num_blocks
        for connection in serving:
            for block in connection.blocks:
                room[block] = max(room[block], connection.max_sequence_tokens)
        return Coverage(tuple(_uncovered(range(self._num_blocks), serving)), min(room))

    def swarm(self) -> pb.SwarmState:
        return pb.SwarmState(
            addresses=self._peer.addresses,
            dht_prefix=(self._settings and self._settings.dht_prefix) or "",
            revision=(self._settings and self._settings.revision) or "",
            stopped_nodes=self._connections.stopped,
        )

    def nodes(self) -> list[pb.NodeState]:
        return [
            pb.NodeState(
                peer_id=str(node),
                blocks=pb.BlockRange(start=connection.blocks.start, end=connection.blocks.stop),
                pid=connection.welcome.pid if connection.welcome.HasField("pid") else None,
                active=connection.status.active,
                kv_used_tokens=connection.status.kv_used_tokens,
                kv_capacity_tokens=connection.welcome.kv_capacity_tokens,
                speed=connection.status.speed,
                round_trip_seconds=connection.round_trip_seconds,
                draining=connection.status.draining,
                address=self._peer.address_of(node),
                step_seconds=connection.step_times.mean,
                stock=isinstance(connection, PetalsConnection),
                device=connection.welcome.device,
                kernels=connection.welcome.kernels,
                kernels_left_out=connection.welcome.kernels_left_out,
                version=connection.welcome.version[:_MAX_VERSION_CHARACTERS],
            )
            for node, connection in self._connections.live.items()
        ]


def _usable_spans(connections: list[Connection]) -> list[tuple[Connection, range]]:
    """Our nodes batch and stock servers do not, so those get only the blocks that ours leave."""
    nodes: list[Connection] = [each for each in connections if isinstance(each, NodeConnection)]
    stock = [each for each in connections if isinstance(each, PetalsConnection)]
    spans = [(node, node.blocks) for node in nodes]
    return spans + [(server, gap) for server in stock for gap in _uncovered(server.blocks, nodes)]


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _connections_of(hops: Collection[Hop]) -> set[Connection]:
    return {hop.connection for hop in hops if isinstance(hop, RemoteHop)}


def _uncovered(blocks: range, connections: list[Connection]) -> list[range]:
    covered = [(each.blocks.start, each.blocks.stop) for each in connections]
    return [range(*gap) for gap in uncovered_ranges(covered, blocks.stop, blocks.start)]


def _candidate(connection: Connection, blocks: range, ours: int) -> PathCandidate:
    status = connection.status
    sequences = ours + max(status.active - status.yours, 0)
    speed = status.speed if 0 < status.speed < 1e12 else 1.0
    round_trip = connection.round_trip_seconds // _ROUND_TRIP_GRAIN_SECONDS * _ROUND_TRIP_GRAIN_SECONDS
    cost = _STOCK_SEQUENCE_COST if isinstance(connection, PetalsConnection) else _SEQUENCE_COST
    return PathCandidate(blocks, speed / (1 + cost * sequences), round_trip)


@contextlib.asynccontextmanager
async def open_swarm_router(
    settings: WorkerSettings, architecture: Architecture
) -> AsyncIterator[SwarmRouter]:
    prefix = dht_prefix(settings, architecture)
    uids = block_uids(prefix, range(architecture.num_blocks))
    shards = await asyncio.to_thread(architecture.checkpoint.digests)
    async with open_peer(settings) as peer:
        connections = ConnectionManager(peer, uids, architecture, shards, settings.step_timeout)
        yield SwarmRouter(
            peer, connections, PathFinder(peer, prefix, uids), architecture.num_blocks, settings
        )
