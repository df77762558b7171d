"""Asks Petals' sequence manager for the quickest path through the nodes that we allow."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

from hivemind.p2p import PeerID
from petals.client.config import ClientConfig
from petals.client.routing.sequence_manager import (
    MissingBlocksError,
    RemoteSequenceManager,
    SequenceManagerState,
)
from petals.data_structures import RemoteModuleInfo, ServerInfo, ServerState

from petalgate_worker.swarm.p2p.peer import Peer


class PathCandidate(NamedTuple):
    blocks: range
    # Blocks per second that one more sequence can expect.
    speed: float
    round_trip_seconds: float


class PathFinder:
    """Feeds the manager from our connections. Its own thread never starts: that would be slow to see a dead node."""

    def __init__(self, peer: Peer, prefix: str, uids: list[str]) -> None:
        self._uids = uids
        config = ClientConfig(initial_peers=(), dht_prefix=prefix, show_route=False)
        self._manager = RemoteSequenceManager(
            config, uids, dht=peer.dht, state=SequenceManagerState(p2p=peer.p2p)
        )

    def find(
        self, candidates: Sequence[PathCandidate], wanted: range | None = None
    ) -> list[tuple[int, range]] | None:
        """The candidates that make the path, by index, each with the blocks that it runs."""
        wanted = wanted or range(len(self._uids))
        # Petals knows one span per peer, and a stock server may be several candidates.
        peers = {PeerID(b"%d" % index): candidate for index, candidate in enumerate(candidates)}
        round_trips = {peer: candidate.round_trip_seconds for peer, candidate in peers.items()}
        # States pass through the worker between two nodes, so the way to a node is the same from any other.
        pings = {peer.to_base58(): 2 * seconds for peer, seconds in round_trips.items()}
        modules = [RemoteModuleInfo(uid, {}) for uid in self._uids]
        for peer, (blocks, speed, _) in peers.items():
            # One entry is enough, since it names its whole span.
            modules[blocks.start].servers[peer] = ServerInfo(
                ServerState.ONLINE, speed, blocks.start, blocks.stop, inference_rps=speed, next_pings=pings
            )
        self._manager.state.sequence_info.update_(modules)
        self._manager.ping_aggregator = SimpleNamespace(to_dict=lambda: round_trips)
        try:
            spans = self._manager._make_sequence_with_min_latency(
                wanted.start, wanted.stop, cache_tokens_needed=None
            )
        except MissingBlocksError:
            return None
        return [(int(span.peer_id.to_bytes()), range(span.start, span.end)) for span in spans]
