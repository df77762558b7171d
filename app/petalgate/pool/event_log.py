"""Recent events in the cluster, found by comparing what the workers report from one moment to the next."""

import time
from collections import Counter, deque
from typing import NamedTuple

from petalgate.pool.registry import NodeReport, WorkerRegistry

_MAX_EVENTS = 100


class ClusterEvent(NamedTuple):
    time: float
    kind: str
    text: str


class EventLog:
    """The events of /admin/status. `WorkerPool` updates it a few times a second, on the event loop."""

    def __init__(self) -> None:
        self.entries: deque[ClusterEvent] = deque(maxlen=_MAX_EVENTS)
        # Streams moved since the last update, by the address of the worker that they left.
        self.moved: Counter[str] = Counter()
        # The address and the reroutes of each worker, by id.
        self._workers: dict[str, tuple[str, int]] = {}
        self._nodes: dict[str, NodeReport] = {}

    def update(self, registry: WorkerRegistry) -> None:
        live = [(c.address, c.state) for c in registry.distinct() if c.state and c.connected]
        workers = {state.id: (address, state.counts.reroutes) for address, state in live}
        for worker in self._workers.keys() - workers.keys():
            self._append("worker_lost", f"Lost worker {self._workers[worker][0]}")
        for worker in workers.keys() - self._workers.keys():
            self._append("worker_joined", f"Worker {workers[worker][0]} joined")
        # Nobody reports on the nodes of a model without workers, so they are kept as last seen.
        reported = {state.model for _, state in live}
        nodes = {peer: node for peer, node in self._nodes.items() if node.model not in reported}
        nodes |= registry.nodes()
        for peer in self._nodes.keys() - nodes.keys():
            self._append("node_lost", f"Lost node {_describe(self._nodes[peer])}")
        for peer in nodes.keys() - self._nodes.keys():
            self._append("node_joined", f"Node {_describe(nodes[peer])} joined")
        for worker, (address, reroutes) in workers.items():
            if count := reroutes - self._workers.get(worker, (address, reroutes))[1]:
                self._append("stream_rerouted", f"{_streams(count)} of worker {address} left a node")
        for address, count in self.moved.items():
            self._append("stream_moved", f"{_streams(count)} moved from worker {address}")
        self._workers, self._nodes, self.moved = workers, nodes, Counter()

    def _append(self, kind: str, text: str) -> None:
        self.entries.append(ClusterEvent(time.time(), kind, text))


def _describe(node: NodeReport) -> str:
    return f"…{node.state.peer_id[-6:]} (blocks {node.state.blocks.start}:{node.state.blocks.end})"


def _streams(count: int) -> str:
    return "1 stream" if count == 1 else f"{count} streams"
