"""Recent events in the cluster, found by comparing what the workers report from one moment to the next."""

import time
from collections import Counter, deque
from typing import NamedTuple

from petalgate.pool.node_tracker import NodeTracker, host_of
from petalgate.pool.registry import NodeReport, WorkerRegistry
from petalgate.pool.worker_client import WorkerClient
from petalgate_common.version import VERSION
from petalgate_proto.v1 import worker_pb2 as pb

_MAX_EVENTS = 100
_NODE_TEXTS = {"joined": "Node {} joined", "lost": "Lost node {}", "stopped": "Node {} stopped"}


class ClusterEvent(NamedTuple):
    time: float
    kind: str
    text: str


class _Worker(NamedTuple):
    client: WorkerClient
    # As of the last update.
    state: pb.WorkerState


class EventLog:
    """The events of /admin/status. `WorkerPool` updates it a few times a second, on the event loop."""

    def __init__(self) -> None:
        self.entries: deque[ClusterEvent] = deque(maxlen=_MAX_EVENTS)
        # Streams moved since the last update, by the address of the worker that they left.
        self.moved: Counter[str] = Counter()
        self.node_tracker = NodeTracker()
        # Those that are connected, by id.
        self._workers: dict[str, _Worker] = {}
        self._draining = False
        self._append("gateway_started", f"The gateway started, at version {VERSION or 'unknown'}")
        self.started_at = self.entries[0].time

    def update(self, registry: WorkerRegistry, *, draining: bool = False) -> None:
        if draining and not self._draining:
            self._append("gateway_draining", "The gateway began to shut down")
        workers = {c.state.id: _Worker(c, c.state) for c in registry.distinct() if c.state and c.connected}
        self._note_workers(workers)
        states = [worker.state for worker in workers.values()]
        for change, node in self.node_tracker.update(registry.nodes(), states, time.monotonic()):
            self._append(f"node_{change}", _NODE_TEXTS[change].format(_describe_node(node)))
        for key in workers.keys() & self._workers.keys():
            self._note_reroutes(self._workers[key], workers[key])
        for address, count in self.moved.items():
            left = _describe_worker(
                address, client.state if (client := registry.clients.get(address)) else None
            )
            self._append("stream_moved", f"{_streams(count)} moved from worker {left}")
        self._workers, self._draining, self.moved = workers, draining, Counter()

    def _note_workers(self, workers: dict[str, _Worker]) -> None:
        for key in self._workers.keys() - workers.keys():
            client, state = self._workers[key]
            # Its client may have had one more report since.
            state = client.state if client.state and client.state.id == key else state
            name = _describe_worker(client.address, state)
            if state.phase != pb.PHASE_DRAINING:
                self._append("worker_lost", f"Lost worker {name}")
                continue
            self._append("worker_stopped", f"Worker {name} stopped")
            if not any(other.state.model == state.model for other in workers.values()):
                self.node_tracker.release(state.model)
        for key in workers.keys() - self._workers.keys():
            client, state = workers[key]
            self._append("worker_joined", f"Worker {_describe_worker(client.address, state)} joined")

    def _note_reroutes(self, before: _Worker, now: _Worker) -> None:
        old, new = before.state.counts, now.state.counts
        if (unnamed := new.reroutes - old.reroutes) <= 0:
            return
        for peer, count in (
            Counter(dict(new.reroutes_by_node)) - Counter(dict(old.reroutes_by_node))
        ).items():
            node = self.node_tracker.nodes.get(peer)
            name = _describe_node(node.report) if node else _short_id(peer)
            self._append("stream_rerouted", f"{_streams(count)} of worker {now.state.id} left node {name}")
            unnamed -= count
        # A worker of the first release does not say which node.
        if unnamed > 0:
            worker = _describe_worker(now.client.address, now.state)
            self._append("stream_rerouted", f"{_streams(unnamed)} of worker {worker} left a node")

    def _append(self, kind: str, text: str) -> None:
        self.entries.append(ClusterEvent(time.time(), kind, text))


def _describe_worker(address: str, state: pb.WorkerState | None) -> str:
    # The folder of a Unix socket is the same for all of a machine's workers.
    place = address.rpartition("/")[2]
    return f"{state.id} at {place} ({state.model})" if state else place


def _describe_node(node: NodeReport) -> str:
    state = node.state
    place = f" at {host}" if (host := host_of(state.address)) else ""
    return (
        f"{_short_id(state.peer_id)}{place} (blocks {state.blocks.start}:{state.blocks.end} of {node.model})"
    )


def _short_id(peer_id: str) -> str:
    # Peer ids begin alike.
    return f"…{peer_id[-6:]}"


def _streams(count: int) -> str:
    return "1 stream" if count == 1 else f"{count} streams"
