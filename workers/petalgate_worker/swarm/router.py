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
from petalgate_worker.swarm.links import Links
from petalgate_worker.swarm.naming import block_uids, dht_prefix
from petalgate_worker.swarm.paths import Offer, PathFinder
from petalgate_worker.swarm.peer import Peer, open_peer

# What one more sequence adds to a step, as a share of a step for one. Batching makes it small, so a
# replica that is k times slower gets its first sequence when the fast one has 4(k - 1), and 1/k as many
# from then on.
_SEQUENCE_COST = 0.25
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
        ours: Counter[Link] = Counter()
        for route, sequences in load.items():
            ours.update({hop.link: sequences for hop in route if isinstance(hop, NodeHop)})
        live = self._links.live
        barred = {hop.link for hop in shunned if isinstance(hop, NodeHop)}
        offers = {
            node: _offer(link, ours[link])
            for node, link in live.items()
            if link.alive and link not in barred and link.welcome.kv_capacity_tokens >= tokens
        }
        lasting = {node: offer for node, offer in offers.items() if not live[node].status.draining}
        roomy = {node: offer for node, offer in lasting.items() if live[node].free_tokens >= tokens}
        for allowed in {len(group): group for group in (roomy, lasting, offers)}.values():
            if path := self._paths.find(allowed):
                return tuple(NodeHop(live[node], span) for node, span in path)
        return None

    def coverage(self) -> Coverage:
        room = [0] * self._num_blocks
        for link in self._links.live.values():
            for block in link.blocks:
                room[block] = max(room[block], link.welcome.kv_capacity_tokens)
        runs = [
            list(run)
            for gap, run in itertools.groupby(range(len(room)), lambda block: not room[block])
            if gap
        ]
        return Coverage(tuple(range(run[0], run[-1] + 1) for run in runs), min(room))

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
            )
            for node, link in self._links.live.items()
        ]


def _offer(link: Link, ours: int) -> Offer:
    status = link.status
    sequences = ours + max(status.active - status.yours, 0)
    speed = status.speed if 0 < status.speed < 1e12 else 1.0
    round_trip = link.round_trip_seconds // _ROUND_TRIP_GRAIN_SECONDS * _ROUND_TRIP_GRAIN_SECONDS
    return Offer(link.blocks, speed / (1 + _SEQUENCE_COST * sequences), round_trip)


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
