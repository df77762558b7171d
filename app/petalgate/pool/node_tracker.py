"""What has become of each node. Only workers report on nodes, so a node without a worker is unknown, not lost."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from petalgate.pool.registry import NodeReport
from petalgate_proto.v1 import worker_pb2 as pb

NodePhase = Literal["live", "unknown", "lost", "stopped"]
NodeChange = Literal["joined", "lost", "stopped"]

# A new worker has this long to reach a node that only an earlier worker reported. It is how long a node's
# announcement lasts by default.
SEARCH_SECONDS = 20
_MAX_ABSENT = 256


@dataclass
class TrackedNode:
    # The last one.
    report: NodeReport
    phase: NodePhase = "live"
    # When it entered that phase.
    since: float = 0.0
    # The ids of the workers that reported it last, and have been serving ever since.
    workers: set[str] = field(default_factory=set)
    # When another worker began to look for it.
    searched_since: float | None = None
    # Its model's last worker was shut down, so it is expected to go too.
    released: bool = False


class NodeTracker:
    """Follows the nodes from one set of the workers' reports to the next. It does no I/O and is given the time."""

    def __init__(self) -> None:
        self.nodes: dict[str, TrackedNode] = {}

    def update(
        self, reports: Mapping[str, NodeReport], workers: Sequence[pb.WorkerState], now: float
    ) -> list[tuple[NodeChange, NodeReport]]:
        """`workers` are those that are connected, and `reports` their nodes by peer id."""
        # A worker that shuts down closes its connections, which says nothing about the nodes.
        serving = [worker for worker in workers if worker.phase != pb.PHASE_DRAINING]
        changes = [*self._note_absent(reports, serving, now), *self._note_live(reports, serving, now)]
        absent = [peer for peer, node in self.nodes.items() if node.phase != "live"]
        for peer in sorted(absent, key=lambda peer: self.nodes[peer].since)[:-_MAX_ABSENT]:
            del self.nodes[peer]
        return changes

    def release(self, model: str) -> None:
        for node in self.nodes.values():
            node.released |= node.report.model == model

    def _note_live(
        self, reports: Mapping[str, NodeReport], serving: Sequence[pb.WorkerState], now: float
    ) -> Iterator[tuple[NodeChange, NodeReport]]:
        for peer, report in reports.items():
            old = self.nodes.get(peer)
            if not old or old.phase in ("lost", "stopped") or old.report.state.blocks != report.state.blocks:
                yield "joined", report
                self._forget_replaced(report)
            self.nodes[peer] = TrackedNode(report, since=old.since if old and old.phase == "live" else now)
        for worker in serving:
            for node in worker.nodes:
                self.nodes[node.peer_id].workers.add(worker.id)

    def _note_absent(
        self, reports: Mapping[str, NodeReport], serving: Sequence[pb.WorkerState], now: float
    ) -> Iterator[tuple[NodeChange, NodeReport]]:
        for peer, node in list(self.nodes.items()):
            if peer in reports or node.phase in ("lost", "stopped"):
                continue
            if node.phase == "live":
                node.phase, node.since = "unknown", now
            searching = [worker for worker in serving if worker.model == node.report.model]
            if not searching or node.searched_since is None:
                node.searched_since = now if searching else None
            overdue = node.searched_since is not None and now - node.searched_since >= SEARCH_SECONDS
            node.workers &= {worker.id for worker in searching}
            if node.report.state.draining or any(peer in worker.swarm.stopped_nodes for worker in searching):
                node.phase, node.since = "stopped", now
                yield "stopped", node.report
            elif overdue and node.released:
                del self.nodes[peer]
            elif overdue or node.workers:
                node.phase, node.since = "lost", now
                yield "lost", node.report

    def _forget_replaced(self, new: NodeReport) -> None:
        for peer, node in list(self.nodes.items()):
            same_place = (node.report.model, node.report.state.blocks) == (new.model, new.state.blocks)
            if same_place and node.phase in ("lost", "stopped"):
                del self.nodes[peer]


def host_of(multiaddr: str) -> str:
    """HOST of /ip4/HOST/tcp/..."""
    return "".join(multiaddr.split("/")[2:3])
