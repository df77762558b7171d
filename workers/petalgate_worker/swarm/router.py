"""Routes through a swarm: which nodes Petals may use, and how sequences spread over its paths."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping

from petalgate_proto.settings import WorkerSettings
from petalgate_proto.tasks import race
from petalgate_proto.v1 import worker_pb2 as pb
from petalgate_worker.engine.route import Coverage, Hop, Route
from petalgate_worker.model.architecture import Architecture
from petalgate_worker.swarm.link import Link, NodeHop
from petalgate_worker.swarm.links import AnyLink, Links
from petalgate_worker.swarm.naming import block_uids, dht_prefix
from petalgate_worker.swarm.paths import Offer, PathFinder
from petalgate_worker.swarm.peer import Peer, open_peer
from petalgate_worker.swarm.stock.link import StockHop, StockLink

# What one more sequence adds to a step, as a share of a step for one. Batching makes it small, so a
# replica that is k times slower gets its first sequence when the fast one has 4(k - 1), and 1/k as many
# from then on.
_SEQUENCE_COST = 0.25
# A stock server runs each sequence alone.
_STOCK_SEQUENCE_COST = 1.0
# Round trips closer than this are noise, and must not outweigh load.
_ROUND_TRIP_GRAIN_SECONDS = 0.005


class SwarmRouter:
    def __init__(self, peer: Peer, links: Links, paths: PathFinder, num_blocks: int) -> None:
        self._peer = peer
        self._links = links
        self._paths = paths
        self._num_blocks = num_blocks

    async def run(self) -> None:
        await race(self._peer.stay_joined(), self._links.run())

    def watch(self, on_change: Callable[[], None]) -> None:
        self._links.on_change = on_change

    def choose(self, tokens: int, load: Mapping[Route, int], shunned: Collection[Hop] = ()) -> Route | None:
        ours: Counter[AnyLink] = Counter()
        for route, sequences in load.items():
            ours.update(dict.fromkeys(_links_of(route), sequences))
        barred = _links_of(shunned)
        usable = [
            link
            for link in self._links.live.values()
            if link.alive and link not in barred and link.longest_tokens >= tokens
        ]
        lasting = [link for link in usable if not link.status.draining]
        roomy = [link for link in lasting if link.has_room(tokens)]
        for allowed in {len(group): group for group in (roomy, lasting, usable)}.values():
            parts = _parts(allowed)
            if path := self._paths.find([_offer(link, blocks, ours[link]) for link, blocks in parts]):
                return tuple(_hop(parts[index][0], span) for index, span in path)
        return None

    def coverage(self) -> Coverage:
        room = [0] * self._num_blocks
        for link in self._links.live.values():
            for block in link.blocks:
                room[block] = max(room[block], link.longest_tokens)
        served = {block for block, tokens in enumerate(room) if tokens}
        return Coverage(tuple(_gaps(range(self._num_blocks), served)), min(room))

    def nodes(self) -> list[pb.NodeState]:
        return [
            pb.NodeState(
                peer_id=str(node),
                blocks=pb.BlockRange(start=link.blocks.start, end=link.blocks.stop),
                pid=link.welcome.pid if link.welcome.HasField("pid") else None,
                active=link.status.active,
                kv_used_tokens=link.status.kv_used_tokens,
                kv_capacity_tokens=link.welcome.kv_capacity_tokens,
                speed=link.status.speed,
                round_trip_seconds=link.round_trip_seconds,
                draining=link.status.draining,
                address=self._peer.address_of(node),
                step_seconds=link.step_times.mean,
                stock=isinstance(link, StockLink),
            )
            for node, link in self._links.live.items()
        ]


def _parts(links: list[AnyLink]) -> list[tuple[AnyLink, range]]:
    """Our nodes batch and stock servers do not, so those get only the blocks that ours leave."""
    nodes = [link for link in links if isinstance(link, Link)]
    served = {block for link in nodes for block in link.blocks}
    parts: list[tuple[AnyLink, range]] = [(link, link.blocks) for link in nodes]
    for link in links:
        parts += [(link, gap) for gap in _gaps(link.blocks, served)]
    return parts


def _links_of(hops: Collection[Hop]) -> set[AnyLink]:
    return {hop.link for hop in hops if isinstance(hop, NodeHop | StockHop)}


def _hop(link: AnyLink, span: range) -> Hop:
    return StockHop(link, span) if isinstance(link, StockLink) else NodeHop(link, span)


def _gaps(blocks: range, served: Collection[int]) -> list[range]:
    runs = [list(run) for held, run in itertools.groupby(blocks, served.__contains__) if not held]
    return [range(run[0], run[-1] + 1) for run in runs]


def _offer(link: AnyLink, blocks: range, ours: int) -> Offer:
    status = link.status
    sequences = ours + max(status.active - status.yours, 0)
    speed = status.speed if 0 < status.speed < 1e12 else 1.0
    round_trip = link.round_trip_seconds // _ROUND_TRIP_GRAIN_SECONDS * _ROUND_TRIP_GRAIN_SECONDS
    cost = _STOCK_SEQUENCE_COST if isinstance(link, StockLink) else _SEQUENCE_COST
    return Offer(blocks, speed / (1 + cost * sequences), round_trip)


@contextlib.asynccontextmanager
async def open_swarm_router(
    settings: WorkerSettings, architecture: Architecture
) -> AsyncIterator[SwarmRouter]:
    prefix = dht_prefix(settings, architecture)
    uids = block_uids(prefix, range(architecture.num_blocks))
    shards = await asyncio.to_thread(architecture.checkpoint.digests)
    async with open_peer(settings) as peer:
        links = Links(peer, uids, architecture, shards, settings.step_timeout)
        yield SwarmRouter(peer, links, PathFinder(peer, prefix, uids), architecture.num_blocks)
