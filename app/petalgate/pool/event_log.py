"""Recent events in the cluster, found by comparing what the workers report from one moment to the next."""

import time
from collections import Counter, deque
from typing import NamedTuple

from petalgate.pool.roster import Node, Roster

_KEPT = 100


class Entry(NamedTuple):
    time: float
    kind: str
    text: str


class Journal:
    def __init__(self) -> None:
        self.entries: deque[Entry] = deque(maxlen=_KEPT)
        # By the address of the worker that lost them, since the last look.
        self.moved: Counter[str] = Counter()
        # The address and the reroutes of each worker, by id.
        self._workers: dict[str, tuple[str, int]] = {}
        self._nodes: dict[str, Node] = {}

    def look(self, roster: Roster) -> None:
        live = [
            (member.address, member.state)
            for member in roster.distinct()
            if member.state and member.connected
        ]
        workers = {state.id: (address, state.counts.reroutes) for address, state in live}
        for worker in self._workers.keys() - workers.keys():
            self._note("worker_lost", f"Lost worker {self._workers[worker][0]}")
        for worker in workers.keys() - self._workers.keys():
            self._note("worker_joined", f"Worker {workers[worker][0]} joined")
        # A model without workers has nobody to say what became of its nodes.
        seen = {state.model for _, state in live}
        nodes = {peer: node for peer, node in self._nodes.items() if node.model not in seen} | roster.nodes()
        for peer in self._nodes.keys() - nodes.keys():
            self._note("node_lost", f"Lost node {_describe(self._nodes[peer])}")
        for peer in nodes.keys() - self._nodes.keys():
            self._note("node_joined", f"Node {_describe(nodes[peer])} joined")
        for worker, (address, reroutes) in workers.items():
            if count := reroutes - self._workers.get(worker, (address, reroutes))[1]:
                self._note("stream_rerouted", f"{_streams(count)} of worker {address} left a node")
        for address, count in self.moved.items():
            self._note("stream_moved", f"{_streams(count)} moved from worker {address}")
        self._workers, self._nodes, self.moved = workers, nodes, Counter()

    def _note(self, kind: str, text: str) -> None:
        self.entries.append(Entry(time.time(), kind, text))


def _describe(node: Node) -> str:
    return f"…{node.state.peer_id[-6:]} (blocks {node.state.blocks.start}:{node.state.blocks.end})"


def _streams(count: int) -> str:
    return "1 stream" if count == 1 else f"{count} streams"
